"""Agreement between the detections of two models. It needs no labels."""

from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..structures.arrays import NO_INDEX, BoolArray, FloatArray, IndexArray, find_rows
from ..structures.geometry.boxes import BoxIoU
from ..structures.geometry.similarity import Similarity
from .counts import OperatingPoint
from .detection_overlaps import find_detection_overlaps
from .match_table import MIN_NEARBY_IOU
from .matching import Pairs, match_greedily, sort_by_preference
from .slicing import SliceSelection
from .view import MetricView

CONF_MARGIN = 0.05  # A match may score this far below conf, so that a score that barely crosses conf still agrees.
SCORE_TOLERANCE = 1e-6  # Includes a score of exactly conf - CONF_MARGIN, also in float32.
DIFFERENCE_NAMES = ("lost", "added", "changed class", "moved", "score shift")
DifferenceType = IntEnum("DifferenceType", ["LOST", "ADDED", "CHANGED_CLASS", "MOVED", "SCORE_SHIFT"], start=0)
_NO_ROWS = np.zeros(0, np.intp)

type UnmatchedReasons = tuple[IndexArray, IndexArray]  # `types` and `related_rows` for every detection of one side.


class Differences(NamedTuple):
    view: MetricView
    operating_point: OperatingPoint
    rows: IndexArray  # Rows of `view.full_table.detections`.
    types: IndexArray  # DifferenceType values, which are indices into DIFFERENCE_NAMES.
    related_rows: IndexArray  # The other side's detection of the same object, or NO_INDEX.


class Disagreement(NamedTuple):
    before: Differences
    after: Differences
    image_indices: IndexArray  # Sorted by descending disagreement.

    def describe(self, side: Differences, index: int) -> str:
        """Return the type of difference `index` of `side`, with the class or score on the other side."""
        other = (self.after if side is self.before else self.before).view
        difference, row, detections = int(side.types[index]), side.related_rows[index], other.full_table.detections
        if row == NO_INDEX or difference == DifferenceType.MOVED:
            return DIFFERENCE_NAMES[difference]
        if difference == DifferenceType.CHANGED_CLASS:
            return f"changed class ({other.class_names[detections.cls[row]]} there)"
        return f"{DIFFERENCE_NAMES[difference]} (scores {detections.score[row]:.2f} there)"


class AgreementSide:
    """One model's detections at its operating point. Each array has one element for each detection."""

    def __init__(self, view: MetricView, operating_point: OperatingPoint) -> None:
        self.view, self.operating_point, self.detections = view, operating_point, view.full_table.detections
        self.above_conf = operating_point.compute_keep_mask(self.detections)
        margin = CONF_MARGIN + SCORE_TOLERANCE
        class_conf = tuple((cls, conf - margin) for cls, conf in operating_point.class_conf)
        lowered = OperatingPoint(operating_point.conf - margin, operating_point.iou, class_conf)
        self.is_matchable = lowered.compute_keep_mask(self.detections)
        self.matched_rows: IndexArray = np.full(len(self.detections), NO_INDEX)

    def select_rows(self, selection: SliceSelection) -> IndexArray:
        """Return the rows above conf in `selection`. Their matches may be outside it."""
        if selection.image_indices is None:
            rows: IndexArray = np.flatnonzero(self.above_conf)
        else:
            rows = find_rows(self.detections.image, selection.image_indices)
            rows = rows[self.above_conf[rows]]
        if selection.selects_whole_images:
            return rows
        return rows[selection.compute_object_mask(self.detections.take(rows))]

    def group_by_class(self, rows: IndexArray) -> dict[int, IndexArray]:
        rows = rows[np.argsort(self.detections.cls[rows], kind="stable")]
        classes, starts = np.unique(self.detections.cls[rows], return_index=True)
        return dict(zip(classes.tolist(), np.split(rows, starts)[1:], strict=True))

    def find_unmatched(self, rows: IndexArray, types: IndexArray, related_rows: IndexArray) -> Differences:
        rows = rows[self.matched_rows[rows] == NO_INDEX]
        return Differences(self.view, self.operating_point, rows, types[rows], related_rows[rows])

    def build_score_shifts(self, rows: IndexArray) -> Differences:
        types = np.full(len(rows), DifferenceType.SCORE_SHIFT, int)
        return Differences(self.view, self.operating_point, rows, types, self.matched_rows[rows])


class Agreement:
    """The matches between two views of the same images, classes and geometry, computed once for all slices."""

    def __init__(self, before: MetricView, after: MetricView, conf: float | None, iou: float | None) -> None:
        self.before = AgreementSide(before, before.info.operating_point.override(conf, iou))
        self.after = AgreementSide(after, after.info.operating_point.override(conf, iou))
        self._similarity, self.iou = after.full_table.similarity, self.after.operating_point.iou
        new, old, _ = self._match(self.before.is_matchable, self.after.is_matchable, self._similarity, self.iou)
        self.before.matched_rows[old], self.after.matched_rows[new] = new, old

    def select(self, selection: SliceSelection) -> AgreementSubset:
        return AgreementSubset(self, self.before.select_rows(selection), self.after.select_rows(selection))

    @cached_property
    def unmatched_reasons(self) -> tuple[UnmatchedReasons, UnmatchedReasons]:
        """The reasons before and after. Only those of unmatched detections are meaningful."""
        before, after = self.before, self.after
        old_types = np.full(len(before.detections), DifferenceType.LOST, int)
        new_types = np.full(len(after.detections), DifferenceType.ADDED, int)
        old, new = np.full(len(old_types), NO_INDEX), np.full(len(new_types), NO_INDEX)  # The related rows.

        def find_unexplained(side: AgreementSide, related_rows: IndexArray) -> BoolArray:
            return np.equal(side.matched_rows, NO_INDEX) & np.equal(related_rows, NO_INDEX)

        def record_related(pairs: Pairs) -> None:
            old[pairs.label_indices], new[pairs.detection_indices] = pairs.detection_indices, pairs.label_indices

        # MOVED compares boxes, so that a wrong mask or pose at the right location is not reported as lost and added.
        for difference, similarity, min_iou, same_class in (
            (DifferenceType.CHANGED_CLASS, self._similarity, self.iou, False),
            (DifferenceType.MOVED, BoxIoU(), MIN_NEARBY_IOU, True),
        ):
            old_mask = find_unexplained(before, old) & before.is_matchable
            new_mask = find_unexplained(after, new) & after.is_matchable
            pairs = self._match(old_mask, new_mask, similarity, min_iou, same_class)
            record_related(pairs)
            old_types[pairs.label_indices] = new_types[pairs.detection_indices] = difference
        # The rest remain LOST or ADDED, but the other side may have detected them with a lower score.
        lost, added = find_unexplained(before, old) & before.above_conf, find_unexplained(after, new) & after.above_conf
        record_related(self._match(lost, find_unexplained(after, new), self._similarity, self.iou))
        record_related(self._match(find_unexplained(before, old), added, self._similarity, self.iou))
        return (old_types, old), (new_types, new)

    def _match(
        self, old_mask: BoolArray, new_mask: BoolArray, similarity: Similarity, min_iou: float, same_class: bool = True
    ) -> Pairs:
        """Match the detections after in `new_mask` against those before in `old_mask`, which act as labels."""
        old_rows, new_rows, old = np.flatnonzero(old_mask), np.flatnonzero(new_mask), self.before.detections
        # The matcher breaks IoU ties in favor of the later label, so sort by ascending score.
        old_rows = old_rows[np.lexsort((old.score[old_rows], old.image[old_rows]))]
        old_above_conf, new_above_conf = self.before.above_conf[old_rows], self.after.above_conf[new_rows]
        detections = self.after.detections.take(new_rows)
        pairs = find_detection_overlaps(detections, old.take(old_rows), similarity, min_iou, same_class)
        pairs = pairs.take(old_above_conf[pairs.label_indices] | new_above_conf[pairs.detection_indices])
        pairs = match_greedily(
            sort_by_preference(pairs, detections.score, ~old_above_conf), np.zeros(len(old_rows), bool)
        )
        return Pairs(new_rows[pairs.detection_indices], old_rows[pairs.label_indices], pairs.iou)


class AgreementSubset:
    """The detections above conf in one slice, of one class or of all classes."""

    def __init__(self, agreement: Agreement, before_rows: IndexArray, after_rows: IndexArray) -> None:
        self._agreement, self._before, self._after = agreement, agreement.before, agreement.after
        self.before_rows, self.after_rows = before_rows, after_rows

    def __len__(self) -> int:
        return len(self.before_rows) + len(self.after_rows)

    @cached_property
    def by_class(self) -> dict[int, AgreementSubset]:
        old, new = self._before.group_by_class(self.before_rows), self._after.group_by_class(self.after_rows)
        agreement, classes = self._agreement, sorted({*old, *new})
        return {cls: AgreementSubset(agreement, old.get(cls, _NO_ROWS), new.get(cls, _NO_ROWS)) for cls in classes}

    def select_class(self, cls: int | None) -> AgreementSubset:
        return self if cls is None else self.by_class.get(cls, AgreementSubset(self._agreement, _NO_ROWS, _NO_ROWS))

    @property
    def matched_count(self) -> int:
        rows = np.concatenate([self._before.matched_rows[self.before_rows], self._after.matched_rows[self.after_rows]])
        return int(np.count_nonzero(rows != NO_INDEX))

    @cached_property
    def matched_pairs(self) -> tuple[IndexArray, IndexArray]:
        """The rows before and after of each match that has at least one detection in this subset."""
        is_matched = self._before.matched_rows[self.before_rows] != NO_INDEX
        old = np.union1d(self.before_rows[is_matched], self._after.matched_rows[self.after_rows])
        old = old[old != NO_INDEX]
        return old, self._before.matched_rows[old]

    @cached_property
    def score_shifts(self) -> FloatArray:
        """The score after minus the score before, for each of `matched_pairs`."""
        old, new = self.matched_pairs
        return self._after.detections.score[new].astype(np.float64) - self._before.detections.score[old]

    def find_unmatched(self) -> Disagreement:
        old_reasons, new_reasons = self._agreement.unmatched_reasons
        old = self._before.find_unmatched(self.before_rows, *old_reasons)
        new = self._after.find_unmatched(self.after_rows, *new_reasons)
        images = np.concatenate([self._before.detections.image[old.rows], self._after.detections.image[new.rows]])
        return Disagreement(old, new, _rank_images(images, np.ones(len(images))))

    def find_score_shifts(self, limit: float) -> Disagreement:
        is_shifted = np.abs(self.score_shifts) > limit
        old, new = (rows[is_shifted] for rows in self.matched_pairs)
        images = _rank_images(self._before.detections.image[old], np.abs(self.score_shifts[is_shifted]))
        return Disagreement(self._before.build_score_shifts(old), self._after.build_score_shifts(np.sort(new)), images)


def _rank_images(images: IndexArray, weights: FloatArray) -> IndexArray:
    unique, inverse = np.unique(images, return_inverse=True)
    return unique[np.argsort(-np.bincount(inverse, weights), kind="stable")]
