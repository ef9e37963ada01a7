"""The causes of misses and false positives, and the issues of labels that explain some of them."""

from enum import IntEnum
from functools import cached_property, partial
from itertools import count
from typing import NamedTuple

import numpy as np

from ..structures import arrays
from ..structures.arrays import NO_INDEX, BoolArray, FloatArray, IndexArray, compute_box_areas, make_mask
from ..structures.columns import Detections, Labels, Objects
from ..structures.geometry import Geometry
from ..structures.geometry.similarity import Similarity
from .counts import OperatingPoint
from .match_table import MIN_NEARBY_IOU, MatchOutcome, MatchTable
from .matching import PairIndex, Pairs, find_overlaps, match_greedily, sort_by_preference

MISS_CAUSES = ("low score", "wrong class", "poor box", "not seen", "empty label", "duplicate label", "outside label")
FIRST_LABEL_ISSUE_CAUSE = MISS_CAUSES.index("empty label")  # From this index on, causes are in the order of IssueType.
FALSE_POSITIVE_CAUSES = ("duplicate", "wrong class", "poor box", "background")
# The first three issues are definite, and the others suspected. None changes a count: matching follows pycocotools.
ISSUE_NAMES = ("empty box", "duplicate", "outside", "missing", "wrong class", "loose box")
IssueType = IntEnum("IssueType", ["EMPTY_BOX", "DUPLICATE", "OUTSIDE", "MISSING", "WRONG_CLASS", "LOOSE_BOX"], start=0)

DUPLICATE_IOU = 0.9
MAX_OUTSIDE_FRACTION = 1 / 3  # Of the area. The bounding box of a rotated box cut by a tile loses up to about this.
EDGE_TOLERANCE = 1  # In pixels, because some tools use 1-based coordinates.
MIN_CONFIDENT_SCORE = 0.5
SAME_OBJECT_IOU = 0.5
LOOSE_BOX_IOU = 0.6
_POSITION_BITS = 22


class LabelIssues(NamedTuple):
    """One row for each issue. `cls` and `boxes` come from the label, or from the detection if the label is missing."""

    image: IndexArray
    cls: IndexArray
    boxes: FloatArray
    issue: IndexArray  # IssueType values, which are indices into ISSUE_NAMES.
    score: FloatArray  # The score of the detection behind a suspected issue, or 1 for a definite issue.
    label_rows: IndexArray  # NO_INDEX for a missing label.
    related_rows: IndexArray  # The original label of a duplicate, the detection behind a suspected issue, or NO_INDEX.
    iou: FloatArray  # With the related row. For OUTSIDE, the fraction of the box that is inside the image.

    def take(self, rows: IndexArray | BoolArray) -> LabelIssues:
        return LabelIssues._make(column[rows] for column in self)

    def concatenate(self, *others: LabelIssues) -> LabelIssues:
        return LabelIssues._make(map(np.concatenate, zip(self, *others, strict=True)))


class DetectionErrors(NamedTuple):
    """Misses (rows of the labels) or false positives (rows of the detections), with their causes."""

    rows: IndexArray
    cause: IndexArray  # Indices into MISS_CAUSES or FALSE_POSITIVE_CAUSES.
    related_rows: IndexArray  # The detection that explains a miss or the label that explains a false positive.
    iou: FloatArray  # With the related row, or NaN if that is NO_INDEX.

    def take(self, rows: IndexArray | BoolArray) -> DetectionErrors:
        return DetectionErrors._make(column[rows] for column in self)


NO_ERRORS = DetectionErrors(np.zeros(0, int), np.zeros(0, int), np.zeros(0, int), np.zeros(0))


class ErrorAnalysis:
    def __init__(self, table: MatchTable, operating_point: OperatingPoint, definite_issues: LabelIssues) -> None:
        self.table, self.operating_point = table, operating_point
        self._iou, self._definite_issues = operating_point.iou, definite_issues

    @cached_property
    def outcome(self) -> MatchOutcome:
        return self.table.get_outcome(self.operating_point)

    @cached_property
    def misses(self) -> DetectionErrors:
        return self.explain_misses(None)

    @cached_property
    def false_positives(self) -> DetectionErrors:
        return self.explain_false_positives(None)

    def explain_misses(self, cls: int | None) -> DetectionErrors:
        rows = self.table.get_outcome(self.operating_point, cls).misses
        same_class, other_class = self._split_by_class(self._nearby_pairs.get_by_labels(rows))
        matches = self.table.get_matches(self._iou).true_positives
        low_scores = matches.take(arrays.find_rows(matches.label_indices, rows))
        causes = [low_scores, self._select_false_positives(other_class), same_class.filter_by_iou(MIN_NEARBY_IOU)]
        misses = _assign_causes(rows, [(pairs.label_indices, pairs.detection_indices, pairs.iou) for pairs in causes])
        if len(self._definite_issues.issue):
            issues = attribute_misses(self._definite_issues, make_mask(rows, len(self.table.labels)), self._iou)[rows]
            has_issue = issues != NO_INDEX
            misses.cause[has_issue] = FIRST_LABEL_ISSUE_CAUSE + issues[has_issue]
            misses.related_rows[has_issue], misses.iou[has_issue] = NO_INDEX, np.nan
        return misses

    def explain_false_positives(self, cls: int | None) -> DetectionErrors:
        rows = self.table.get_outcome(self.operating_point, cls).false_positives
        same_class, other_class = self._split_by_class(self._nearby_pairs.get_by_detections(rows))
        causes = [same_class.filter_by_iou(self._iou), other_class, same_class.filter_by_iou(MIN_NEARBY_IOU)]
        return _assign_causes(rows, [(pairs.detection_indices, pairs.label_indices, pairs.iou) for pairs in causes])

    @cached_property
    def misclassified_pairs(self) -> Pairs:
        """Pairs of a false positive and a miss that are one object with the wrong predicted class."""
        table, nearby = self.table, self._nearby_pairs.pairs
        is_missed = make_mask(self.outcome.misses, len(table.labels))
        pairs = self._select_false_positives(self._split_by_class(nearby.take(is_missed[nearby.label_indices]))[1])
        pairs = sort_by_preference(pairs, table.detections.score, ~table.counted_mask)
        return match_greedily(pairs, table.labels.crowd)

    def compute_confusion_pairs(self) -> tuple[IndexArray, IndexArray]:
        """Return the true and the predicted class of every true positive and error. Background is `class_count`."""
        table, outcome, misclassified = self.table, self.outcome, self.misclassified_pairs
        correct = table.labels.cls[outcome.true_positives.label_indices]
        missed = table.labels.cls[np.setdiff1d(outcome.misses, misclassified.label_indices)]
        spurious = table.detections.cls[np.setdiff1d(outcome.false_positives, misclassified.detection_indices)]
        background = partial(np.full, fill_value=table.class_count)
        true = correct, table.labels.cls[misclassified.label_indices], missed, background(len(spurious))
        predicted = correct, table.detections.cls[misclassified.detection_indices], background(len(missed)), spurious
        return np.concatenate(true), np.concatenate(predicted)

    @cached_property
    def _nearby_pairs(self) -> PairIndex:
        table = self.table
        if self._iou >= MIN_NEARBY_IOU:
            return table.nearby_pairs
        return PairIndex(find_overlaps(table.detections, table.labels, table.similarity, self._iou, same_class=False))

    def _select_false_positives(self, pairs: Pairs) -> Pairs:
        return pairs.take(self.table.get_unmatched_mask(self._iou)[pairs.detection_indices])

    def _split_by_class(self, pairs: Pairs) -> tuple[Pairs, Pairs]:
        """Split the `pairs` above conf into same-class pairs, and other-class pairs that reach the IoU threshold."""
        detections, labels = self.table.detections, self.table.labels
        is_kept = self.operating_point.compute_keep_mask(detections, pairs.detection_indices)
        pairs = pairs.take(is_kept & ~labels.crowd[pairs.label_indices])
        is_same = detections.cls[pairs.detection_indices] == labels.cls[pairs.label_indices]
        return pairs.take(is_same), pairs.take(~is_same).filter_by_iou(self._iou)


def find_definite_issues(labels: Labels, image_sizes: IndexArray, similarity: Similarity) -> LabelIssues:
    """Return at most one issue for each label, sorted by label. Ignored labels affect no metric and are skipped."""
    if similarity.geometry in (Geometry.OBB, Geometry.KEYPOINTS):
        is_empty = labels.area <= 0  # A rotated line has a non-empty bounding box, and OKS is scaled by the area alone.
    else:
        is_empty = (labels.boxes[:, 2] <= labels.boxes[:, 0]) | (labels.boxes[:, 3] <= labels.boxes[:, 1])
    is_valid = ~labels.ignored & ~is_empty
    outside_rows, inside_fractions = _find_outside_labels(labels, is_valid, image_sizes, similarity.geometry)
    is_valid[outside_rows] = False
    duplicate_rows, original_rows, iou = _find_duplicate_labels(labels, np.flatnonzero(is_valid), similarity)
    issues = _build_issues(IssueType.EMPTY_BOX, labels, np.flatnonzero(is_empty & ~labels.ignored)).concatenate(
        _build_issues(IssueType.DUPLICATE, labels, duplicate_rows)._replace(related_rows=original_rows, iou=iou),
        _build_issues(IssueType.OUTSIDE, labels, outside_rows)._replace(iou=inside_fractions),
    )
    return issues.take(np.argsort(issues.label_rows))


def attribute_misses(issues: LabelIssues, missed_mask: BoolArray, iou: float) -> IndexArray:
    """Return, for each label, the type of the definite issue that caused it to be missed, or NO_INDEX.

    A model can match only one of a label and its duplicates. If it matches none, one miss is attributed to the model.
    """
    causes = np.full(len(missed_mask), NO_INDEX)
    unmatchable = issues.take((issues.issue != IssueType.OUTSIDE) | (issues.iou < iou))
    causes[unmatchable.label_rows] = unmatchable.issue
    duplicates = issues.take(issues.issue == IssueType.DUPLICATE)
    # The original label is missed if the detection matched its duplicate.
    causes[duplicates.related_rows[~missed_mask[duplicates.label_rows]]] = IssueType.DUPLICATE
    return np.where(missed_mask, causes, NO_INDEX)


def find_suspected_issues(
    labels: Labels, detections: Detections, nearby_pairs: Pairs, true_positives: Pairs, definite_issues: LabelIssues
) -> LabelIssues:
    """Return the issues that confident detections suggest, by descending score. `true_positives` have any score."""
    is_confident = detections.score >= MIN_CONFIDENT_SCORE
    is_unlabeled = is_confident.copy()
    is_unlabeled[nearby_pairs.detection_indices] = is_unlabeled[true_positives.detection_indices] = False
    rows = np.flatnonzero(is_unlabeled)
    missing = _build_issues(IssueType.MISSING, detections, rows)
    missing = missing._replace(label_rows=np.full(len(rows), NO_INDEX), related_rows=rows)

    is_candidate = ~labels.ignored  # Labels with a definite issue are skipped too.
    is_candidate[definite_issues.label_rows] = False
    is_candidate[definite_issues.related_rows[definite_issues.issue == IssueType.DUPLICATE]] = False
    best = nearby_pairs.take(is_confident[nearby_pairs.detection_indices])
    best = best.take(_find_max_iou(best.detection_indices, best.iou))
    best = best.take(_find_max_iou(best.label_indices, best.iou))
    best = best.take(is_candidate[best.label_indices])
    is_same_class = detections.cls[best.detection_indices] == labels.cls[best.label_indices]

    # A label is not suspected if a detection with at least half the score confirms its class and box.
    detection_rows, label_rows, iou = nearby_pairs
    confirms = (detections.cls[detection_rows] == labels.cls[label_rows]) & (iou >= LOOSE_BOX_IOU)
    confirming_scores = np.zeros(len(labels))
    np.maximum.at(confirming_scores, label_rows[confirms], detections.score[detection_rows[confirms]])
    is_unconfirmed = confirming_scores[best.label_indices] < detections.score[best.detection_indices] / 2

    is_wrong_class, parts = ~is_same_class & (best.iou >= SAME_OBJECT_IOU), []
    for issue, mask in ((IssueType.WRONG_CLASS, is_wrong_class), (IssueType.LOOSE_BOX, is_same_class)):
        detection_rows, label_rows, iou = best.take(is_unconfirmed & mask)
        parts.append(_build_issues(issue, labels, label_rows)._replace(related_rows=detection_rows, iou=iou))
    issues = missing.concatenate(*parts)
    issues.score[:] = detections.score[issues.related_rows]
    return issues.take(np.argsort(-issues.score, kind="stable"))


def _build_issues(issue: IssueType, objects: Objects, rows: IndexArray) -> LabelIssues:
    issues, score, related, iou = (np.full(len(rows), value) for value in (issue.value, 1.0, NO_INDEX, np.nan))
    return LabelIssues(objects.image[rows], objects.cls[rows], objects.boxes[rows], issues, score, rows, related, iou)


def _find_max_iou(rows: IndexArray, iou: FloatArray) -> IndexArray:
    """Return the index of the highest `iou` for each unique value of `rows`, in ascending order of `rows`."""
    order = np.lexsort((-iou, rows))
    return order[arrays.find_run_starts(rows[order])]


def _assign_causes(rows: IndexArray, causes: list[tuple[IndexArray, IndexArray, FloatArray]]) -> DetectionErrors:
    """Assign each of `rows` the first of `causes` that contains it, and that cause's related row of highest IoU."""
    count = len(rows)
    errors = DetectionErrors(rows, np.full(count, len(causes)), np.full(count, NO_INDEX), np.full(count, np.nan))
    for cause, (error_rows, related_rows, iou) in reversed(list(enumerate(causes))):
        best = _find_max_iou(error_rows, iou)
        indices = np.searchsorted(rows, error_rows[best])
        errors.cause[indices], errors.related_rows[indices], errors.iou[indices] = cause, related_rows[best], iou[best]
    return errors


def _find_outside_labels(
    labels: Labels, mask: BoolArray, image_sizes: IndexArray, geometry: Geometry
) -> tuple[IndexArray, FloatArray]:
    """Return the rows in `mask` that lie outside their image, and the fraction of each box that is inside."""
    width, height = image_sizes[:, 0][labels.image], image_sizes[:, 1][labels.image]
    left, top, right, bottom = labels.boxes.T
    crosses_edge = (left < 0) | (top < 0) | (right > width) | (bottom > height)
    rows = np.flatnonzero(mask & crosses_edge & (width > 0) & (height > 0))
    boxes, limits = labels.boxes[rows], np.tile(image_sizes[labels.image[rows]], 2)
    areas = np.maximum(compute_box_areas(boxes), np.finfo(float).tiny)
    inside_fractions = compute_box_areas(boxes.clip(0, limits)) / areas
    is_outside = inside_fractions == 0
    # Rotated boxes and keypoints of a truncated object are labeled and predicted in full, so they may cross the edge.
    if geometry not in (Geometry.OBB, Geometry.KEYPOINTS):
        clipped = boxes.clip(-EDGE_TOLERANCE, limits + EDGE_TOLERANCE)
        is_outside |= compute_box_areas(clipped) / areas < 1 - MAX_OUTSIDE_FRACTION
    return rows[is_outside], inside_fractions[is_outside]


def _find_duplicate_labels(labels: Labels, rows: IndexArray, similarity: Similarity) -> Pairs:
    """Pair each of `rows` that duplicates an earlier label of its image and class with the earliest such label."""
    scores = np.ones(len(labels))
    detections = Detections(labels.image, labels.cls, labels.boxes, labels.box_area, labels.area, labels.shapes, scores)
    rows, positions, max_distances = _sort_by_position(labels, rows)
    parents, iou = np.arange(len(labels)), np.ones(len(labels))
    # Each label scans backward only until its first duplicate, so n identical boxes take O(n) time, not O(n^2).
    active = np.arange(len(rows))
    for offset in count(1):
        active = active[active >= offset]
        active = active[positions[active] - positions[active - offset] <= max_distances[active]]
        if not len(active):
            break
        active = active[np.argsort(rows[active])]
        current, previous = rows[active], rows[active - offset]
        pair_iou = similarity.compute(detections, current, labels, previous)
        is_duplicate = pair_iou >= DUPLICATE_IOU
        parents[current[is_duplicate]] = previous[is_duplicate]
        iou[current[is_duplicate]] = iou[previous[is_duplicate]] = pair_iou[is_duplicate]
        active = active[~is_duplicate]
    originals = _find_component_minima(parents)
    duplicates = np.flatnonzero(originals != np.arange(len(labels)))
    return Pairs(duplicates, originals[duplicates], iou[duplicates])


def _sort_by_position(labels: Labels, rows: IndexArray) -> tuple[IndexArray, IndexArray, FloatArray]:
    """Return `rows` sorted by (image, class, projected corner), the sort keys, and the key distance to a duplicate."""
    left, top, right, bottom = labels.boxes.take(rows, axis=0).T
    slope = 0.618  # The projection is oblique, so that objects in a row or a column get different keys.
    corners = (left + slope * top).clip(0, 1 << (_POSITION_BITS - 1)).astype(np.int64)
    groups = labels.image[rows].astype(np.int64) * (labels.cls.max(initial=0) + 1) + labels.cls[rows]
    positions = (groups << _POSITION_BITS) + corners
    max_distances = (1 / DUPLICATE_IOU - 1) * (right - left + slope * (bottom - top)) + 1
    order = np.argsort(positions, kind="stable")
    return rows[order], positions[order], max_distances[order].clip(0, 1 << (_POSITION_BITS - 2))


def _find_component_minima(parents: IndexArray) -> IndexArray:
    """Return, for each row of the forest `parents`, the lowest row in its tree."""
    roots = parents
    while not np.array_equal(roots, ancestors := roots[roots]):
        roots = ancestors
    minima = np.arange(len(parents))
    descendants = np.flatnonzero(roots != minima)
    np.minimum.at(minima, roots[descendants], descendants)
    return minima[roots]
