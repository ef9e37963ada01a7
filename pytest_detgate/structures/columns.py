"""The labels and detections of a whole dataset, as columns."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from .arrays import BoolArray, FloatArray, IndexArray, ShapeArray, compute_box_areas, to_box_array, to_index_array


@dataclass(frozen=True, eq=False, repr=False)
class Objects:
    """A table with one row for each object, sorted by image."""

    image: IndexArray
    cls: IndexArray
    boxes: FloatArray  # Pixel x1, y1, x2, y2.
    box_area: FloatArray  # As in the source: COCO's w * h can differ from the corners' product in the last bit.
    area: FloatArray  # The area that size ranges use.
    shapes: ShapeArray | None  # Masks, corners or keypoints; None for boxes.

    def __len__(self) -> int:
        return len(self.image)

    def take(self, rows: IndexArray | BoolArray) -> Self:
        indices = np.flatnonzero(rows) if rows.dtype == bool else rows
        columns = {name: column.take(indices, axis=0) for name, column in vars(self).items() if column is not None}
        return replace(self, **columns)

    def concatenate(self, other: Self) -> Self:
        """Return both tables as one. Within each image, the rows of `other` come last."""
        if not len(self) or not len(other):
            return self if len(self) else other
        order = np.argsort(np.concatenate([self.image, other.image]), kind="stable")
        columns = {
            name: np.concatenate([column, getattr(other, name)]).take(order, axis=0)
            for name, column in vars(self).items()
            if column is not None
        }
        return replace(self, **columns)

    def sort_by_image(self) -> Self:
        """Sort stably, because the order within an image breaks ties in matching."""
        is_sorted = np.all(self.image[:-1] <= self.image[1:])
        return self if is_sorted else self.take(np.argsort(self.image, kind="stable"))

    def get_image_rows(self, image: int) -> slice:
        start, stop = np.searchsorted(self.image, np.array([image, image + 1], self.image.dtype))
        return slice(int(start), int(stop))


@dataclass(frozen=True, eq=False, repr=False)
class Labels(Objects):
    crowd: BoolArray  # A crowd label matches any number of detections.
    ignored: BoolArray  # Neither true positives nor misses: crowds, difficult objects and people without keypoints.

    @staticmethod
    def from_boxes(image: ArrayLike, cls: ArrayLike, boxes: ArrayLike, ignored: ArrayLike | None = None) -> Labels:
        corners = to_box_array(boxes)
        area, crowd = compute_box_areas(corners), np.zeros(len(corners), bool)
        ignored_mask = crowd if ignored is None else np.asarray(ignored, bool)
        return Labels(to_index_array(image), to_index_array(cls), corners, area, area, None, crowd, ignored_mask)


@dataclass(frozen=True, eq=False, repr=False)
class Detections(Objects):
    score: FloatArray  # float32 scores stay float32, so that `score > conf` rounds as it does in predict().

    @staticmethod
    def from_boxes(image: ArrayLike, cls: ArrayLike, score: ArrayLike, boxes: ArrayLike) -> Detections:
        corners = to_box_array(boxes)
        area = compute_box_areas(corners)
        return Detections(to_index_array(image), to_index_array(cls), corners, area, area, None, np.asarray(score))
