"""Slices: the arguments `images=`, `size=`, `meta=` and `region=`, and what they select from a dataset."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import translate
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from ..errors import DetgateError, format_suggestion
from ..settings import validate_argument, validate_number
from ..structures.arrays import BoolArray, FloatArray, IndexArray
from ..structures.columns import Labels, Objects
from ..structures.metadata import Metadata
from ..utils.formatting import escape_control_characters, format_count, format_function, format_list, quote

# The callables take a `Sample`, which is defined in a higher layer.
type ImageSelector = str | Iterable[str] | Callable[[Any], object]
type RegionSelector = Sequence[Sequence[float]] | FloatArray | IndexArray | Callable[[Any], ArrayLike]
type SizeSelector = str | tuple[float, float]
type MetaSelector = Mapping[str, object]
type Region = FloatArray | dict[int, FloatArray]  # One polygon, or one for each image index.

COCO_SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, math.inf)}
UNBOUNDED_AREA = (-math.inf, math.inf)


class EvaluationDataset(Protocol):
    source: Path
    image_names: list[str]
    labels: Labels
    unlabeled_reason: str
    has_class_names: bool

    @property
    def title(self) -> str: ...
    @property
    def is_labeled(self) -> bool: ...
    @property
    def sizes(self) -> IndexArray: ...
    @property
    def image_metadata(self) -> Metadata: ...
    @property
    def label_attributes(self) -> Metadata: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[object]: ...
    def __getitem__(self, index: int) -> object: ...


@dataclass(frozen=True, eq=False)
class SliceSpec:
    images: ImageSelector | None = None
    size: SizeSelector | None = None
    meta: MetaSelector | None = None
    region: RegionSelector | None = None

    @staticmethod
    def from_arguments(
        images: object = None, size: object = None, meta: object = None, region: object = None
    ) -> SliceSpec:
        return SliceSpec(
            None if images is None else validate_argument("images", parse_image_selector, images),
            None if size is None else validate_argument("size", _parse_size, size),
            None if meta is None else validate_argument("meta", _parse_meta, meta),
            region if region is None or callable(region) else validate_argument("region", _parse_polygon, region),
        )

    @property
    def selects_all(self) -> bool:
        return self.images is None and self.size is None and self.meta is None and self.region is None

    def __str__(self) -> str:
        """Return the description in gate titles, and thus in JUnit property names."""
        parts = []
        if isinstance(self.images, str):
            parts.append(f"images {quote(self.images)}")
        elif callable(self.images):
            parts.append(f"images where {format_function(self.images)}")
        elif self.images is not None:
            parts.append(format_count(len(list(self.images)), "listed image"))
        parts += [_format_meta_condition(key, condition) for key, condition in (self.meta or {}).items()]
        if isinstance(self.size, str):
            parts.append(f"size {self.size}")
        elif self.size is not None:
            parts.append(f"area {self.size[0]:g} to {self.size[1]:g}")
        if callable(self.region):
            parts.append(f"region {format_function(self.region)}")
        elif self.region is not None:
            parts.append(f"region {format_list((f'({x:g}, {y:g})' for x, y in self.region), 4)}")
        return ", ".join(parts)


@dataclass(frozen=True, eq=False)
class SliceSelection:
    """The part of a dataset that a slice selects, as indices and conditions rather than copies of the objects."""

    image_indices: IndexArray | None = None  # In ascending order, or None for all images.
    area_range: tuple[float, float] = UNBOUNDED_AREA
    regions: tuple[Region, ...] = ()
    label_rows: IndexArray | None = None  # The labels with the selected attributes, or None for all labels.

    @property
    def selects_whole_images(self) -> bool:
        return self.area_range == UNBOUNDED_AREA and not self.regions and self.label_rows is None

    def intersect_images(self, rows: IndexArray) -> Self:
        return replace(self, image_indices=_intersect_rows(self.image_indices, rows))

    def intersect_labels(self, rows: IndexArray) -> Self:
        return replace(self, label_rows=_intersect_rows(self.label_rows, rows))

    def resolve_key(self, dataset: EvaluationDataset, key: str) -> tuple[Metadata, Callable[[IndexArray], Self]]:
        """Return the image metadata, or else the label attributes, with `key`, and the method that selects its rows."""
        if dataset.image_metadata.has_key(key):
            return dataset.image_metadata, self.intersect_images
        if dataset.label_attributes.has_key(key):
            return dataset.label_attributes, self.intersect_labels
        suggestion = format_suggestion(key, [*dataset.image_metadata.keys, *dataset.label_attributes.keys])
        hint = "To add columns, set detgate_metadata to a CSV file."
        raise DetgateError(f"The dataset has no metadata or attribute {quote(key)}. {suggestion} {hint}")

    def apply_spec(self, spec: SliceSpec, dataset: EvaluationDataset, index_by_name: dict[str, int]) -> SliceSelection:
        """Return the intersection with `spec`. `index_by_name` maps the image names of `dataset` to their indices."""
        selection = self
        if spec.images is not None:
            selection = selection.intersect_images(_find_image_indices(spec.images, dataset, index_by_name))
        for key, condition in (spec.meta or {}).items():
            metadata, intersect = selection.resolve_key(dataset, key)
            selection = intersect(np.flatnonzero(metadata.select(key, condition)))
        if spec.size is not None:
            low, high = COCO_SIZES[spec.size] if isinstance(spec.size, str) else spec.size
            selection = replace(selection, area_range=(max(low, self.area_range[0]), min(high, self.area_range[1])))
        if spec.region is not None:
            region = _resolve_region(spec.region, dataset, selection.image_indices)
            selection = replace(selection, regions=(*self.regions, region))
        return selection

    def compute_object_mask(self, objects: Objects) -> BoolArray:
        """Return which `objects` have an area in `area_range` and a center in all `regions`."""
        mask = (objects.area >= self.area_range[0]) & (objects.area <= self.area_range[1])
        for region in self.regions:
            centers = (objects.boxes[:, :2] + objects.boxes[:, 2:]) / 2
            if isinstance(region, dict):
                for image, corners in region.items():
                    rows = objects.get_image_rows(image)
                    mask[rows] &= compute_polygon_mask(centers[rows], corners)
            else:
                mask &= compute_polygon_mask(centers, region)
        return mask


def parse_image_selector(images: object) -> ImageSelector:
    """Validate `images`, and convert an iterable to a tuple so that it can be read more than once."""
    if isinstance(images, os.PathLike):
        return str(images).replace("\\", "/")
    if isinstance(images, str) or callable(images):
        return images
    names = tuple(images) if isinstance(images, Iterable) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise ValueError("must be a glob, a list of image names or a function of the sample")
    return names


def select_images(images: ImageSelector, names: Sequence[str], samples: Iterable[object]) -> BoolArray:
    """Return which of the image `names` the selector `images` matches. Only a callable reads `samples`."""
    if callable(images):
        select = partial(_call_selector, "images", lambda sample: bool(images(sample)), expected="true or false")
        return np.array(list(map(select, samples, names, strict=True)), bool)
    if isinstance(images, str):
        pattern = re.compile(translate(images))
        return np.array([name == images or pattern.match(name) is not None for name in names], bool)
    selected = set(images)
    if unknown := sorted(selected.difference(names)):
        hint = format_suggestion(unknown[0], names)
        raise DetgateError(f"The dataset has no image {format_list(map(quote, unknown))}. {hint}")
    return np.array([name in selected for name in names], bool)


def compute_polygon_mask(points: FloatArray, corners: FloatArray) -> BoolArray:
    """Return which `points` are inside the polygon `corners` by the even-odd rule, or on one of its edges."""
    x, y = points.T
    inside, on_edge = np.zeros(len(points), bool), np.zeros(len(points), bool)
    for (x1, y1), (x2, y2) in zip(corners, np.roll(corners, -1, axis=0), strict=True):
        side = (x2 - x1) * (y - y1) - (y2 - y1) * (x - x1)
        inside ^= ((y1 <= y) != (y2 <= y)) & ((side > 0) == (y2 > y1))
        on_edge |= (side == 0) & (min(x1, x2) <= x) & (x <= max(x1, x2)) & (min(y1, y2) <= y) & (y <= max(y1, y2))
    return inside | on_edge


def _parse_size(size: object) -> SizeSelector:
    """Return a key of COCO_SIZES, or the minimum and maximum area. Both are inclusive, as in pycocotools."""
    expected = '"small", "medium", "large" or (min_area, max_area) in square pixels'
    if isinstance(size, str) and size in COCO_SIZES:
        return size
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise ValueError(f"must be {expected}")
    low = validate_number(size[0], 0, math.inf, expected)
    return low, validate_number(size[1], low, math.inf, expected)


def _parse_polygon(corners: object) -> FloatArray:
    message = "must be a polygon of at least three (x, y) corners in pixels, or a function from a sample to one"
    try:
        points = np.array(corners, float)
    except TypeError, ValueError:
        raise ValueError(message) from None
    if points.ndim != 2 or points.shape[1] != 2 or len(points) < 3 or not np.isfinite(points).all():
        raise ValueError(message)
    if points.max() <= 1:
        raise ValueError("must be in pixels, not in fractions of the image")
    return points


def _parse_meta(meta: object) -> MetaSelector:
    if not isinstance(meta, Mapping) or not meta or not all(isinstance(key, str) for key in meta):
        raise ValueError('must be a dict such as {"camera": "B"}')
    return dict(meta)


def _format_meta_condition(key: str, condition: object) -> str:
    if callable(condition):
        return f"{escape_control_characters(key)} where {format_function(condition)}"
    if isinstance(condition, list | tuple | set | frozenset | range):
        return f"{escape_control_characters(key)} in [{format_list(sorted(map(str, condition)), 4)}]"
    return escape_control_characters(f"{key}={condition}")


def _intersect_rows(current: IndexArray | None, rows: IndexArray) -> IndexArray:
    rows = rows.astype(np.int32)
    return rows if current is None else np.intersect1d(current, rows, assume_unique=True)


def _find_image_indices(images: ImageSelector, dataset: EvaluationDataset, index_by_name: dict[str, int]) -> IndexArray:
    """Look up literal names in `index_by_name`, so that selecting one image does not scan the dataset."""
    if isinstance(images, str) and images in index_by_name and not set(images) & set("*?["):
        return np.array([index_by_name[images]])
    if isinstance(images, tuple) and all(name in index_by_name for name in images):
        return np.array(sorted({index_by_name[name] for name in images}), int)
    return np.flatnonzero(select_images(images, dataset.image_names, dataset))


def _resolve_region(region: RegionSelector, dataset: EvaluationDataset, image_indices: IndexArray | None) -> Region:
    if not callable(region):
        return np.asarray(region, float)
    polygons = {}
    for image in range(len(dataset)) if image_indices is None else image_indices.tolist():
        name = dataset.image_names[image]
        corners = _call_selector("region", region, dataset[image], name, "a polygon")
        polygons[image] = validate_argument(f"The region of {name}", _parse_polygon, corners)
    return polygons


def _call_selector[T](argument: str, function: Callable[[object], T], sample: object, name: str, expected: str) -> T:
    try:
        return function(sample)
    except Exception as error:
        hint = f"It must take a sample and return {expected}."
        raise DetgateError(f"The {argument}= function raised {error!r} on {name}. {hint}") from error
