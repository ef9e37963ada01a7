"""Operating points, and the counts of true positives, false positives and misses at one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..structures.arrays import BoolArray, IndexArray, find_rows
from ..structures.columns import Detections
from ..utils.formatting import format_list, format_number

type ObjectKeys = tuple[IndexArray, IndexArray]  # The image and the class of some objects, sorted by image.


@dataclass(frozen=True)
class OperatingPoint:
    conf: float
    iou: float
    class_conf: tuple[tuple[int, float], ...] = ()  # (class index, conf) overrides, sorted by class index.

    def override(self, conf: float | None = None, iou: float | None = None) -> OperatingPoint:
        """Return a copy with the thresholds that are not None. A new `conf` also replaces `class_conf`."""
        iou = self.iou if iou is None else iou
        return OperatingPoint(self.conf, iou, self.class_conf) if conf is None else OperatingPoint(conf, iou)

    def get_conf(self, cls: int | None) -> float:
        return self.conf if cls is None else dict(self.class_conf).get(cls, self.conf)

    @property
    def min_conf(self) -> float:
        return min([self.conf, *dict(self.class_conf).values()])

    def compute_keep_mask(self, detections: Detections, rows: IndexArray | slice = slice(None)) -> BoolArray:
        """Return which `rows` score above their conf, compared in the dtype of the scores as predict() does."""
        dtype = detections.score.dtype if detections.score.dtype.kind == "f" else float
        max_class = self.class_conf[-1][0] if self.class_conf else -1
        confs = np.full(max_class + 2, self.conf, dtype)
        for cls, conf in self.class_conf:
            confs[cls] = conf
        # The last element is `conf`. It applies to classes above max_class, and to -1 (a class not in the dataset).
        thresholds = confs[np.minimum(detections.cls[rows], max_class + 1)] if self.class_conf else confs[0]
        mask: BoolArray = detections.score[rows] > thresholds
        return mask

    def is_equivalent(self, other: OperatingPoint, detections: Detections) -> bool:
        """Return whether both keep the same `detections`."""
        return self == other or np.array_equal(self.compute_keep_mask(detections), other.compute_keep_mask(detections))

    def format_conf(self, class_names: Sequence[str], cls: int | None = None) -> str:
        """Return text such as "conf > 0.25 (crack 0.1)"."""
        text = f"conf > {format_number(self.get_conf(cls))}"
        if cls is None and self.class_conf:
            overrides = (f"{class_names[index]} {format_number(conf)}" for index, conf in self.class_conf)
            text += f" ({format_list(overrides, 4)})"
        return text


class Counts(NamedTuple):
    tp: int
    fp: int
    fn: int


class CountColumns(NamedTuple):
    """Counts with one row for each image, class or confidence threshold."""

    tp: IndexArray
    fp: IndexArray
    fn: IndexArray
    ignored_detections: IndexArray  # They matched an ignored label, so they are neither true nor false positives.
    ignored_labels: IndexArray

    def take(self, rows: IndexArray | list[int]) -> CountColumns:
        return CountColumns(*(column[rows] for column in self))

    def sum_counts(self) -> Counts:
        return Counts(int(self.tp.sum()), int(self.fp.sum()), int(self.fn.sum()))


@dataclass(frozen=True, eq=False, repr=False)
class OutcomeCounter:
    """Counts for any `image_indices` (None for all), in time proportional to the objects in those images."""

    outcomes: list[ObjectKeys]  # One for each field of `CountColumns`.
    class_count: int
    image_count: int

    def count_by_class(self, image_indices: IndexArray | None) -> CountColumns:
        return CountColumns(*(np.bincount(cls, minlength=self.class_count) for _, cls in self._select(image_indices)))

    def count_by_image(self, cls: int | None, image_indices: IndexArray | None) -> CountColumns:
        columns = (images if cls is None else images[classes == cls] for images, classes in self._select(image_indices))
        if image_indices is None:
            return CountColumns(*(np.bincount(images, minlength=self.image_count) for images in columns))
        rows = (np.searchsorted(image_indices, images) for images in columns)
        return CountColumns(*(np.bincount(column, minlength=len(image_indices)) for column in rows))

    def count_by_class_and_image(self, image_indices: IndexArray | None) -> tuple[IndexArray, CountColumns]:
        """Return the class and the counts of each (image, class) that has any object."""
        codes = [image.astype(np.int64) * self.class_count + cls for image, cls in self._select(image_indices)]
        cells, columns = count_codes(codes)
        return cells % self.class_count, CountColumns(*columns)

    def _select(self, image_indices: IndexArray | None) -> Iterator[ObjectKeys]:
        for image, cls in self.outcomes:
            rows = slice(None) if image_indices is None else find_rows(image, image_indices)
            yield image[rows], cls[rows]


def count_codes(code_arrays: Sequence[IndexArray]) -> tuple[IndexArray, list[IndexArray]]:
    """Return the sorted unique codes of all `code_arrays`, and their number of occurrences in each array."""
    codes, inverse = np.unique(np.concatenate(code_arrays), return_inverse=True)
    parts = np.split(inverse, np.cumsum([len(array) for array in code_arrays[:-1]]))
    return codes, [np.bincount(part, minlength=len(codes)) for part in parts]
