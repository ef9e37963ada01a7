"""Public functions on plain tuples, for checking a result by hand."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..errors import DetgateError
from ..settings import validate_argument, validate_fraction
from ..structures.arrays import FloatArray
from ..structures.columns import Detections, Labels
from ..structures.geometry.boxes import BoxIoU
from .counts import Counts, OperatingPoint
from .match_table import MatchTable

type BoxCoordinates = Sequence[float]
type DetectionTuple = tuple[Hashable, float, BoxCoordinates]
type LabelTuple = tuple[Hashable, BoxCoordinates]


def iou(a: BoxCoordinates, b: BoxCoordinates) -> float:
    """Return the intersection over union of two `(x1, y1, x2, y2)` boxes, or 0 if their union is empty."""
    detections = Detections.from_boxes([0], [0], [1], _parse_boxes([a]))
    labels, rows = Labels.from_boxes([0], [0], _parse_boxes([b])), np.zeros(1, int)
    return float(BoxIoU().compute(detections, rows, labels, rows)[0])


def match(preds: Iterable[DetectionTuple], gts: Iterable[LabelTuple], thr: float = 0.5) -> Counts:
    """Return `(tp, fp, fn)` for one image's `(cls, score, box)` detections and `(cls, box)` labels, at any score."""
    preds, gts = list(preds), list(gts)
    class_indices = {cls: index for index, cls in enumerate(dict.fromkeys(row[0] for row in [*preds, *gts]))}
    scores = np.array([score for _, score, _ in preds], float)
    if not np.isfinite(scores).all():
        raise DetgateError("A score in preds is NaN or infinite. Expected (cls, score, (x1, y1, x2, y2)) tuples.")
    classes, boxes = [class_indices[cls] for cls, _, _ in preds], _parse_boxes([box for _, _, box in preds])
    detections = Detections.from_boxes([0] * len(preds), classes, scores, boxes)
    classes, boxes = [class_indices[cls] for cls, _ in gts], _parse_boxes([box for _, box in gts])
    table = MatchTable(Labels.from_boxes([0] * len(gts), classes, boxes), detections, len(class_indices), BoxIoU())
    outcome = table.get_outcome(OperatingPoint(-np.inf, validate_argument("thr", validate_fraction, thr)))
    return Counts(len(outcome.true_positives.iou), len(outcome.false_positives), len(outcome.misses))


def precision_recall(
    ious: ArrayLike, gt_classes: Sequence[Hashable], pred_classes: Sequence[Hashable]
) -> tuple[float, float]:
    """Return precision and recall by the textbook rule, from the N labels x M detections matrix `ious`.

    Every pair with IoU > 0.5 is a true positive if the classes agree, and otherwise a false positive. A label in no
    such pair is a false negative. The rule ignores unmatched detections and counts duplicates, so no gate uses it.
    """
    shape, matrix = (len(gt_classes), len(pred_classes)), np.asarray(ious, float)
    if matrix.shape != shape and (matrix.size or all(shape)):
        raise DetgateError(f"ious must have the shape (labels, detections) = {shape}, but got {matrix.shape}.")
    overlaps = matrix.reshape(shape) > 0.5
    tp = sum(gt_classes[row] == pred_classes[column] for row, column in zip(*np.nonzero(overlaps), strict=True))
    pair_count, fn = int(overlaps.sum()), int((~overlaps.any(axis=1)).sum())
    return float(tp / pair_count) if pair_count else 0.0, float(tp / (tp + fn)) if tp + fn else 0.0


def _parse_boxes(boxes: list[BoxCoordinates]) -> FloatArray:
    for box in boxes:
        if len(box) != 4 or not np.isfinite(box).all() or box[2] < box[0] or box[3] < box[1]:
            raise DetgateError(f"{box!r} is not a box. Expected finite (x1, y1, x2, y2) with x1 <= x2 and y1 <= y2.")
    return np.array(boxes, float)
