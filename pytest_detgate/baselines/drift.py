"""The differences between two runs of one model that another processor explains."""

from dataclasses import replace

import numpy as np

from ..metrics.counts import OperatingPoint
from ..metrics.matching import Pairs, find_overlaps, match_greedily, sort_by_preference
from ..structures.arrays import BoolArray, IndexArray
from ..structures.columns import Detections, Labels
from ..structures.geometry import Geometry
from ..structures.geometry.boxes import BoxIoU
from ..structures.geometry.shapes import get_shape_codec

SCORE_DRIFT = 0.02
PIXEL_DRIFT = 1.0
RELATIVE_SIZE_DRIFT = 0.02  # As a fraction of a side or an area, for large objects.
MIN_NMS_IOU = 0.3  # No common NMS setting suppresses a box below this IoU.
# Only a few detections are close enough to the NMS threshold or to conf for drift to matter.
MAX_BORDERLINE_FRACTION = 0.01
ALLOWED_BORDERLINE_COUNT = 2


def is_within_drift(
    recorded: Detections, current: Detections, min_score: float, operating_point: OperatingPoint, geometry: Geometry
) -> bool:
    """Return whether each detection has a close match or scores near `min_score`, except for a few in each class."""
    labels = replace(Labels.from_boxes(recorded.image, recorded.cls, recorded.boxes), box_area=recorded.box_area)
    overlaps = find_overlaps(current, labels, BoxIoU(), MIN_NMS_IOU, same_class=True)
    is_close = _are_close(current.take(overlaps.detection_indices), recorded.take(overlaps.label_indices), geometry)
    matches = match_greedily(sort_by_preference(overlaps.take(is_close), current.score, labels.ignored), labels.crowd)

    suppressed_classes = []
    reversed_overlaps = Pairs(overlaps.label_indices, overlaps.detection_indices, overlaps.iou)
    for detections, other, matched_rows, (rows, other_rows, _) in (
        (current, recorded, matches.detection_indices, overlaps),
        (recorded, current, matches.label_indices, reversed_overlaps),
    ):
        # An empty box overlaps nothing, so it cannot have a match.
        is_unmatched = (detections.score > min_score + SCORE_DRIFT) & (detections.box_area > 0)
        is_unmatched[matched_rows] = False
        suppressible_rows = rows[other.score[other_rows] >= detections.score[rows] - SCORE_DRIFT]
        if not np.isin(np.flatnonzero(is_unmatched), suppressible_rows).all():
            return False
        suppressed_classes.append(detections.cls[is_unmatched])
    was_kept, is_kept = map(operating_point.compute_keep_mask, (recorded, current))
    is_flipped = was_kept[matches.label_indices] != is_kept[matches.detection_indices]
    flipped_classes = recorded.cls[matches.label_indices[is_flipped]]
    return _are_few(np.concatenate([*suppressed_classes, flipped_classes]), recorded.cls)


def _are_few(borderline_classes: IndexArray, recorded_classes: IndexArray) -> bool:
    counts = np.bincount(borderline_classes)
    totals = np.bincount(recorded_classes, minlength=len(counts))[: len(counts)]
    return bool((counts <= np.maximum(ALLOWED_BORDERLINE_COUNT, MAX_BORDERLINE_FRACTION * totals)).all())


def _are_close(first: Detections, second: Detections, geometry: Geometry) -> BoolArray:
    sides = first.boxes[:, 2:] - first.boxes[:, :2]
    pixel_tolerance = np.maximum(PIXEL_DRIFT, RELATIVE_SIZE_DRIFT * sides.min(axis=1))
    is_close: BoolArray = np.abs(first.score - second.score) <= SCORE_DRIFT
    is_close &= np.abs(first.boxes - second.boxes).max(axis=1) <= pixel_tolerance
    if first.shapes is not None and second.shapes is not None and len(first):
        area_tolerance = RELATIVE_SIZE_DRIFT * first.area + PIXEL_DRIFT
        is_close &= get_shape_codec(geometry).are_close(first, second, pixel_tolerance, area_tolerance)
    return is_close
