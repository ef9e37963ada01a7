"""The changes between two evaluations on the same labels."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ..errors import DetgateError
from ..structures.arrays import IndexArray, make_mask
from ..structures.geometry.boxes import BoxIoU
from .dataframes import build_class_changes_frame, build_false_positives_frame, build_misses_frame
from .detection_overlaps import find_detection_overlaps
from .error_analysis import DetectionErrors, ErrorAnalysis
from .matching import Pairs, match_greedily, sort_by_preference
from .view import MetricView

if TYPE_CHECKING:
    from pandas import DataFrame


class Comparison:
    """Two views, each evaluated at its own operating point unless `conf` or `iou` overrides it."""

    def __init__(
        self, before: MetricView, after: MetricView, conf: float | None = None, iou: float | None = None
    ) -> None:
        after.require_labeled_dataset("a comparison of true positives and errors")
        if not _are_labels_equal(before, after):
            raise DetgateError(
                "The two reports are not on the same images, labels, slice and geometry, so their objects cannot be "
                "compared. Evaluate both models on one dataset, and apply the same where() to both."
            )
        self.before, self.after = before, after
        self.operating_points = [view.info.operating_point.override(conf, iou) for view in (before, after)]

    def __repr__(self) -> str:
        lost, gained, new = len(self.lost_rows), len(self.gained_rows), self.new_false_positive_count
        gone = len(self.before_analysis.outcome.false_positives) - len(self._shared_false_positives.label_indices)
        return f"<Comparison: {lost} lost, {gained} gained, {new} new false positives, {gone} gone>"

    @property
    def per_class(self) -> DataFrame:
        """The value before, the value after and the change, for each class and metric."""
        return build_class_changes_frame(self.before, self.after)

    @property
    def lost(self) -> DataFrame:
        """The objects that were detected before and are missed after, with the cause of the miss."""
        return build_misses_frame(self.after, self.lost_errors)

    @property
    def gained(self) -> DataFrame:
        """The objects that were missed before and are detected after, with the cause of the miss."""
        return build_misses_frame(self.before, self.gained_errors)

    @property
    def new_false_positives(self) -> DataFrame:
        """The false positives after whose box matches no false positive before."""
        return build_false_positives_frame(self.after, self.new_false_positive_errors)

    @property
    def gone_false_positives(self) -> DataFrame:
        """The false positives before that match none after. On images without labels, these are the lost detections."""
        errors, shared = self.before_analysis.false_positives, self._shared_false_positives.label_indices
        return build_false_positives_frame(self.before, errors.take(~make_mask(shared, len(errors.rows))))

    @property
    def before_analysis(self) -> ErrorAnalysis:
        return self.before.analyze_errors(self.operating_points[0])

    @property
    def after_analysis(self) -> ErrorAnalysis:
        return self.after.analyze_errors(self.operating_points[1])

    # The rows and counts avoid computing causes, which is slower.

    @cached_property
    def lost_rows(self) -> IndexArray:
        detected = self.before_analysis.outcome.true_positives.label_indices
        return np.intersect1d(self.after_analysis.outcome.misses, detected, assume_unique=True)

    @cached_property
    def gained_rows(self) -> IndexArray:
        detected = self.after_analysis.outcome.true_positives.label_indices
        return np.intersect1d(self.before_analysis.outcome.misses, detected, assume_unique=True)

    @cached_property
    def lost_counts_by_class(self) -> IndexArray:
        return np.bincount(self.after.table.labels.cls[self.lost_rows], minlength=len(self.after.class_names))

    @property
    def new_false_positive_count(self) -> int:
        return len(self.after_analysis.outcome.false_positives) - len(self._shared_false_positives.detection_indices)

    @cached_property
    def lost_errors(self) -> DetectionErrors:
        return self.after_analysis.misses.take(np.isin(self.after_analysis.misses.rows, self.lost_rows))

    @cached_property
    def gained_errors(self) -> DetectionErrors:
        return self.before_analysis.misses.take(np.isin(self.before_analysis.misses.rows, self.gained_rows))

    @cached_property
    def new_false_positive_errors(self) -> DetectionErrors:
        errors = self.after_analysis.false_positives
        return errors.take(~make_mask(self._shared_false_positives.detection_indices, len(errors.rows)))

    @cached_property
    def _shared_false_positives(self) -> Pairs:
        """The box matches between the false positives after (as detections) and before (as labels)."""
        before = self.before.table.detections.take(self.before_analysis.outcome.false_positives)
        after = self.after.table.detections.take(self.after_analysis.outcome.false_positives)
        pairs = find_detection_overlaps(after, before, BoxIoU(), self.operating_points[1].iou, same_class=True)
        empty_mask = np.zeros(len(before), bool)  # None is ignored or a crowd.
        return match_greedily(sort_by_preference(pairs, after.score, empty_mask), empty_mask)


def _are_labels_equal(before: MetricView, after: MetricView) -> bool:
    old, new = before.full_table, after.full_table
    if before.selection is after.selection and old.labels is new.labels:
        return True
    return (
        before.info.dataset.image_names == after.info.dataset.image_names
        and (old.class_count, old.geometry) == (new.class_count, new.geometry)
        and all(np.array_equal(getattr(old.labels, key), getattr(new.labels, key)) for key in ("image", "cls", "boxes"))
        and np.array_equal(before.image_indices, after.image_indices)
        and np.array_equal(before.table.counted_mask, after.table.counted_mask)
    )
