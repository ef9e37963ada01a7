"""Array types, and fast sorting and lookup of rows in columns."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type FloatArray = NDArray[np.floating]
type IndexArray = NDArray[np.integer]  # Also for counts and sizes.
type BoolArray = NDArray[np.bool_]
type ImageArray = NDArray[np.uint8]
type ObjectArray = NDArray[np.object_]
type ShapeArray = NDArray[Any]  # The dtype depends on the geometry: RLE objects for masks, and otherwise x, y floats.

NO_INDEX = -1


class RowsByClass:
    def __init__(self, cls: IndexArray, class_count: int) -> None:
        self._order = argsort_by_class(cls, class_count)
        self._starts = np.append(0, np.cumsum(np.bincount(cls, minlength=class_count)))

    def __getitem__(self, cls: int) -> IndexArray:
        return self._order[self._starts[cls] : self._starts[cls + 1]]


def to_index_array(values: ArrayLike) -> IndexArray:
    return np.asarray(values, np.int32)


def to_box_array(values: ArrayLike) -> FloatArray:
    return np.asarray(values, np.float64).reshape(-1, 4)


def to_object_array(items: Collection[object]) -> ObjectArray:
    """Return a one-dimensional array, even if `items` are sequences."""
    return np.fromiter(items, object, len(items))


def compute_box_areas(boxes: FloatArray) -> FloatArray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def sort_order_by_keys(keys: IndexArray, order: IndexArray) -> IndexArray:
    """Stably sort `order` by `keys`, which has one 32-bit integer for each element of `order`.

    Sorting the keys with their index in the low bits is several times faster than a stable argsort.
    """
    return order.take(np.sort((keys.astype(np.int64) << 32) + np.arange(len(keys))) & 0xFFFFFFFF)


def argsort_by_class(cls: IndexArray, class_count: int) -> IndexArray:
    """Return the stable order of `cls`. The sort is fastest on the smallest integer type."""
    return np.argsort(cls.astype(np.min_scalar_type(class_count)), kind="stable")


def argsort_descending(values: FloatArray) -> IndexArray:
    order = np.argsort(-values)
    return np.sort((np.cumsum(find_run_starts(values[order])) << 32) + order) & 0xFFFFFFFF


def find_run_starts(values: NDArray[np.generic]) -> BoolArray:
    """Return a mask of the first element of each run of equal `values`."""
    starts = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=starts[1:])
    return starts


def find_rows(column: IndexArray, values: IndexArray) -> IndexArray:
    """Return the rows of `column` that contain one of `values`. Both must be in ascending order."""
    values = values.astype(column.dtype, copy=False)  # Otherwise NumPy converts the much longer column.
    starts, stops = column.searchsorted(values), column.searchsorted(values, side="right")
    if len(values) == 1:
        return np.arange(starts[0], stops[0])
    lengths = stops - starts
    rows: IndexArray = np.repeat(stops - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
    return rows


def make_mask(rows: IndexArray, length: int) -> BoolArray:
    mask = np.zeros(length, bool)
    mask[rows] = True
    return mask
