"""COCO's object keypoint similarity (OKS)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...errors import DetgateError
from ..arrays import FloatArray, IndexArray, ShapeArray
from ..columns import Detections, Labels
from . import Geometry
from .boxes import PAIR_BATCH_SIZE, PIXEL_TOLERANCE, compute_bounds
from .similarity import Similarity

COCO_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
BOX_AREA_FACTOR = 0.53  # The conventional estimate of a person's mask area, as a fraction of the box area.


class KeypointSimilarity(Similarity):
    """OKS between labels, with x, y and visibility for each keypoint, and detections, with x and y."""

    geometry = Geometry.KEYPOINTS

    def __init__(self, keypoint_count: int, sigmas: Sequence[float] | None) -> None:
        self._keypoint_count = keypoint_count  # Of the labels; 0 if there are none.
        self._variance = (2 * (COCO_SIGMAS if sigmas is None else np.array(sigmas))) ** 2
        if keypoint_count and len(self._variance) != keypoint_count:
            raise DetgateError(
                f"The labels have {keypoint_count} keypoints, but there are {len(self._variance)} sigmas"
                f"{' (those of COCO)' if sigmas is None else ''}. "
                f"Set detgate_keypoint_sigmas to {keypoint_count} numbers."
            )

    def compute(
        self, detections: Detections, detection_indices: IndexArray, labels: Labels, label_indices: IndexArray
    ) -> FloatArray:
        assert detections.shapes is not None
        similarity = np.empty(len(detection_indices))
        for start in range(0, len(similarity), PAIR_BATCH_SIZE):
            batch = slice(start, start + PAIR_BATCH_SIZE)
            points = detections.shapes.take(detection_indices[batch], axis=0)
            similarity[batch] = self._compute_batch(points, labels, label_indices[batch])
        return similarity

    def compute_extents(
        self, detections: Detections, labels: Labels, min_similarity: float
    ) -> tuple[FloatArray, FloatArray]:
        # OKS is a mean over keypoints, so it reaches `min_similarity` only if at least one keypoint does.
        assert detections.shapes is not None and labels.shapes is not None
        points, is_visible = labels.shapes[..., :2], labels.shapes[..., 2:] > 0
        radius = np.sqrt(-2 * np.log(min_similarity) * self._variance.max() * labels.area.clip(0)) + PIXEL_TOLERANCE
        low = compute_bounds(np.where(is_visible, points, np.inf))[:, :2]
        high = compute_bounds(np.where(is_visible, points, -np.inf))[:, 2:]
        is_empty = ~is_visible.any(axis=(1, 2))
        low[is_empty], high[is_empty] = _expand_boxes(labels.boxes[is_empty])
        return compute_bounds(detections.shapes), np.hstack([low - radius[:, None], high + radius[:, None]])

    def validate_shapes(self, shapes: ShapeArray) -> None:
        count = shapes.shape[1]
        if count == len(self._variance):
            return
        if self._keypoint_count:
            raise DetgateError(
                f"The model returns {count} keypoints, but the labels have {self._keypoint_count}. "
                "Use labels of the same skeleton, or set detgate_geometry=box."
            )
        raise DetgateError(
            f"The model returns {count} keypoints, but there are {len(self._variance)} sigmas. "
            f"Set detgate_keypoint_sigmas to {count} numbers, or set detgate_geometry=box."
        )

    def to_reference_labels(self, labels: Labels) -> Labels:
        """Mark all keypoints as visible, because detections have no visibility."""
        if labels.shapes is None:
            return labels
        points = np.concatenate([labels.shapes[..., :2], np.ones((*labels.shapes.shape[:2], 1))], axis=-1)
        return replace(labels, shapes=points, area=labels.box_area * BOX_AREA_FACTOR)

    def _compute_batch(self, points: FloatArray, labels: Labels, label_indices: IndexArray) -> FloatArray:
        assert labels.shapes is not None
        label_points = labels.shapes.take(label_indices, axis=0)
        is_visible = label_points[..., 2] > 0
        dx, dy = points[..., 0] - label_points[..., 0], points[..., 1] - label_points[..., 1]
        visible_counts = np.einsum("ij->i", is_visible, dtype=float)
        if (is_empty := visible_counts == 0).any():
            low, high = _expand_boxes(labels.boxes[label_indices[is_empty]][:, None])
            distance = np.maximum(low - points[is_empty], 0) + np.maximum(points[is_empty] - high, 0)
            dx[is_empty], dy[is_empty] = distance[..., 0], distance[..., 1]
            is_visible[is_empty], visible_counts[is_empty] = True, is_visible.shape[1]
        exponent = (dx * dx + dy * dy) * (-0.5 / self._variance) / (labels.area[label_indices, None] + np.spacing(1))
        # exp is the slow step, and most keypoints of most pairs are too far apart to contribute.
        terms = np.zeros(exponent.size)
        near_indices = np.flatnonzero(is_visible & (exponent > -40))
        terms[near_indices] = np.exp(exponent.ravel()[near_indices])
        similarity: FloatArray = np.einsum("ij->i", terms.reshape(exponent.shape)) / visible_counts
        return similarity


def _expand_boxes(boxes: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the corners of `boxes` at three times their size, which COCO uses for labels without visible keypoints."""
    return 2 * boxes[..., :2] - boxes[..., 2:], 2 * boxes[..., 2:] - boxes[..., :2]
