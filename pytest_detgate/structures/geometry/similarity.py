"""The interface through which the matcher uses a geometry."""

from abc import ABC, abstractmethod
from typing import ClassVar

from ..arrays import FloatArray, IndexArray, ShapeArray
from ..columns import Detections, Labels
from . import Geometry


class Similarity(ABC):
    """A measure from 0 to 1, such as IoU, of how well a detection fits a label."""

    geometry: ClassVar[Geometry]

    @abstractmethod
    def compute(
        self, detections: Detections, detection_indices: IndexArray, labels: Labels, label_indices: IndexArray
    ) -> FloatArray:
        """Return the similarity of each pair `detections[detection_indices[i]]`, `labels[label_indices[i]]`."""

    def compute_extents(
        self, detections: Detections, labels: Labels, min_similarity: float
    ) -> tuple[FloatArray, FloatArray]:
        """Return a box for each detection and label, such that a pair with disjoint boxes is below `min_similarity`."""
        return detections.boxes, labels.boxes

    def validate_shapes(self, shapes: ShapeArray) -> None:  # noqa: B027
        """Raise an error if a model's `shapes` cannot be compared with the labels."""

    def to_reference_labels(self, labels: Labels) -> Labels:
        """Complete `labels` that were made from a reference model's detections."""
        return labels
