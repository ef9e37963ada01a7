"""Exact IoU of rotated boxes, each given as four corners."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..arrays import FloatArray, IndexArray
from ..columns import Detections, Labels
from . import Geometry
from .boxes import PAIR_BATCH_SIZE, divide_by_union
from .similarity import Similarity

MIN_AREA = 1e-8  # In square pixels. Rounding errors give a rotated line an area up to this.


class RotatedIoU(Similarity):
    geometry = Geometry.OBB

    def compute(
        self, detections: Detections, detection_indices: IndexArray, labels: Labels, label_indices: IndexArray
    ) -> FloatArray:
        assert detections.shapes is not None and labels.shapes is not None
        first, second = detections.shapes[detection_indices], labels.shapes[label_indices]
        intersection = np.empty(len(first))
        for start in range(0, len(first), PAIR_BATCH_SIZE):
            batch = slice(start, start + PAIR_BATCH_SIZE)
            intersection[batch] = _compute_intersection(first[batch], second[batch])
        detection_area, label_area = compute_areas(first), compute_areas(second)
        intersection = intersection.clip(0, np.minimum(detection_area, label_area))
        return divide_by_union(intersection, detection_area, label_area, labels.crowd[label_indices])


def sort_corners(corners: ArrayLike) -> FloatArray:
    """Sort each box's `corners` by their angle around its center, because files use either winding order."""
    points = np.asarray(corners, np.float64).reshape(-1, 4, 2)
    offset = points - points.mean(axis=1, keepdims=True)
    return np.take_along_axis(points, np.argsort(np.arctan2(offset[..., 1], offset[..., 0]))[..., None], axis=1)


def rotate_box(box: FloatArray, degrees: float) -> FloatArray:
    """Return the corners of the axis-aligned `box` after a clockwise rotation around its center."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    center = (box[:2] + box[2:]) / 2
    offsets = box[[[0, 1], [2, 1], [2, 3], [0, 3]]] - center
    corners: FloatArray = offsets @ np.array([[cos, sin], [-sin, cos]]) + center
    return corners


def compute_areas(corners: FloatArray) -> FloatArray:
    area = _compute_polygon_areas(_to_complex(corners - corners[:, :1]))
    return np.where(area > MIN_AREA, area, 0)


def _to_complex(corners: FloatArray) -> NDArray[np.complexfloating]:
    return corners[..., 0] + 1j * corners[..., 1]


def _compute_polygon_areas(points: NDArray[np.complexfloating]) -> FloatArray:
    area: FloatArray = np.abs((points.conj() * np.roll(points, -1, axis=1)).imag.sum(axis=1)) / 2
    return area


def _compute_intersection(convex: FloatArray, other: FloatArray) -> FloatArray:
    """Return the area of `other` after clipping it by each edge of `convex` (Sutherland-Hodgman).

    A vertex outside an edge is projected onto it, not dropped. That adds no area, and keeps all rows equally long.
    """
    window, points = _to_complex(convex - convex[:, :1]), _to_complex(other - convex[:, :1])
    for corner in range(4):
        start = window[:, corner, None]
        edge = window[:, (corner + 1) % 4, None] - start
        direction = np.divide(edge, np.abs(edge), out=np.zeros_like(edge), where=edge != 0)
        depth = ((points - start) * direction.conj()).imag
        next_points, next_depth = np.roll(points, -1, axis=1), np.roll(depth, -1, axis=1)
        is_crossing = depth * next_depth < 0
        fraction = np.divide(depth, depth - next_depth, out=np.zeros_like(depth), where=is_crossing)
        projected = points - np.minimum(depth, 0) * 1j * direction
        crossings = np.where(is_crossing, points + fraction * (next_points - points), projected)
        points = np.stack([projected, crossings], axis=2).reshape(len(points), -1)
    return _compute_polygon_areas(points)
