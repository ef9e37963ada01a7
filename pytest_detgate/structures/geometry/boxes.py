"""The IoU of axis-aligned boxes, and the box operations that other geometries share."""

import numpy as np

from ..arrays import BoolArray, FloatArray, IndexArray
from ..columns import Detections, Labels
from . import Geometry
from .similarity import Similarity

PAIR_BATCH_SIZE = 2048
PIXEL_TOLERANCE = 0.01


class BoxIoU(Similarity):
    geometry = Geometry.BOX

    def compute(
        self, detections: Detections, detection_indices: IndexArray, labels: Labels, label_indices: IndexArray
    ) -> FloatArray:
        first, second = detections.boxes.take(detection_indices, axis=0), labels.boxes.take(label_indices, axis=0)
        width = np.minimum(first[:, 2], second[:, 2]) - np.maximum(first[:, 0], second[:, 0])
        height = np.minimum(first[:, 3], second[:, 3]) - np.maximum(first[:, 1], second[:, 1])
        intersection = np.maximum(width, 0) * np.maximum(height, 0)
        detection_area, label_area = detections.box_area[detection_indices], labels.box_area[label_indices]
        return divide_by_union(intersection, detection_area, label_area, labels.crowd[label_indices])

    def compute_extents(
        self, detections: Detections, labels: Labels, min_similarity: float
    ) -> tuple[FloatArray, FloatArray]:
        return detections.boxes, compute_core_boxes(labels, min_similarity * labels.box_area)


def compute_core_boxes(labels: Labels, min_intersection: FloatArray) -> FloatArray:
    """Return the part of each label's box that another box must touch to intersect it by `min_intersection`.

    A crowd keeps its whole box, because a detection may match any small part of it.
    """
    low, high = labels.boxes[:, :2], labels.boxes[:, 2:]
    sides = high - low
    min_sides = np.where(labels.crowd, 0, min_intersection)[:, None] / np.maximum(sides[:, ::-1], PIXEL_TOLERANCE)
    margin = (np.minimum(min_sides, sides / 2) - PIXEL_TOLERANCE).clip(0)
    return np.hstack([low + margin, high - margin])


def divide_by_union(
    intersection: FloatArray, detection_area: FloatArray, label_area: FloatArray, crowd: BoolArray
) -> FloatArray:
    """Return the IoU. For a `crowd` label, as in COCO, the union is the detection alone."""
    union = np.where(crowd, detection_area, detection_area + label_area - intersection)
    iou: FloatArray = np.divide(intersection, union, out=np.zeros_like(intersection), where=union > 0)
    return iou


def compute_bounds(points: FloatArray) -> FloatArray:
    by_point = np.ascontiguousarray(np.moveaxis(points, -2, 0))  # NumPy is slow to reduce along a short axis.
    return np.concatenate([by_point.min(axis=0), by_point.max(axis=0)], axis=-1)


def convert_xywh_to_xyxy(boxes: FloatArray) -> FloatArray:
    """Convert `boxes` in place, and return them."""
    boxes[:, 2] += boxes[:, 0]
    boxes[:, 3] += boxes[:, 1]
    return boxes
