"""The overlaps between the detections of two models. Unlike a label, a detection without area can have a match."""

from dataclasses import replace

import numpy as np

from ..structures.arrays import FloatArray, IndexArray, compute_box_areas
from ..structures.columns import Detections, Labels
from ..structures.geometry.boxes import BoxIoU
from ..structures.geometry.similarity import Similarity
from .matching import Pairs, find_overlaps

MIN_BOX_SIDE = 1.0  # In pixels. A box that is clipped at the edge of the image has a side of 0.


def find_detection_overlaps(
    detections: Detections, references: Detections, similarity: Similarity, min_iou: float, same_class: bool
) -> Pairs:
    """Return the pairs of `find_overlaps`, with `references` in the role of the labels."""
    columns = {name: column for name, column in vars(_pad_boxes(references)).items() if name != "score"}
    labels = Labels(**columns, crowd=np.zeros(len(references), bool), ignored=np.zeros(len(references), bool))
    labels = similarity.to_reference_labels(labels)
    return find_overlaps(_pad_boxes(detections), labels, _BoxFallback(similarity), min_iou, same_class)


class _BoxFallback(Similarity):
    """A similarity that compares two shapes without area by their boxes, because their IoU would be 0 / 0."""

    def __init__(self, similarity: Similarity) -> None:
        self._similarity = similarity

    def compute(
        self, detections: Detections, detection_indices: IndexArray, labels: Labels, label_indices: IndexArray
    ) -> FloatArray:
        values = self._similarity.compute(detections, detection_indices, labels, label_indices)
        is_empty = (detections.area[detection_indices] == 0) & (labels.area[label_indices] == 0)
        values[is_empty] = BoxIoU().compute(detections, detection_indices[is_empty], labels, label_indices[is_empty])
        return values

    def compute_extents(
        self, detections: Detections, labels: Labels, min_similarity: float
    ) -> tuple[FloatArray, FloatArray]:
        return self._similarity.compute_extents(detections, labels, min_similarity)


def _pad_boxes(detections: Detections) -> Detections:
    """Widen each box to `MIN_BOX_SIDE`, and recompute `box_area`, which for a mask is that of the predicted box."""
    low, high = detections.boxes[:, :2], detections.boxes[:, 2:]
    padding = (MIN_BOX_SIDE - (high - low)).clip(0) / 2
    boxes = np.hstack([low - padding, high + padding])
    area = np.where(compute_box_areas(detections.boxes) > 0, detections.area, 0)  # A file may state another area.
    return replace(detections, boxes=boxes, box_area=compute_box_areas(boxes), area=area)
