"""Paired significance tests over images, which decide whether a regression is more than noise.

Count metrics use an exact sign-flip test. If two models are equally good, each image's gain is equally likely to have
either sign. The p-value is the fraction of sign assignments whose sum is at most the observed sum, which equals the
fraction of image subsets whose gains sum to at least 0. An additional loss lowers the sum of every subset that contains
it, so it never raises the p-value. This monotonicity holds for the exact p-value, but not for an approximation.

AP is not a sum over images, so it uses the subset form of the test: both models are evaluated on random subsets of the
images, and a regression is significant if nearly every subset shows it. The subsets are fixed and an additional loss
raises the AP of no subset, so this test is monotonic too. Like AP, it depends only on the order of each model's scores.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from statistics import NormalDist

import numpy as np

from ..structures import arrays
from ..structures.arrays import BoolArray, FloatArray, IndexArray, make_mask
from ..utils.concurrency import parallel_map
from ..utils.formatting import TOLERANCE, format_count
from .comparison import Comparison
from .counts import CountColumns, count_codes
from .definitions import CountMetric, Metric
from .match_table import AP_IOU_THRESHOLDS, compute_average_precision
from .view import MetricView

MIN_TRANSFORM_MAGNITUDE = 1e-18
MAX_STANDARD_DEVIATIONS = 9  # By Hoeffding's bound, the probability of a larger sum is negligible.
P_VALUE_TOLERANCE = 1e-14
GAIN_SCALE = 32  # The exact test needs integer gains, so a ratio is rounded to a multiple of 1 / GAIN_SCALE.

SUBSET_COUNT = 200
SUBSET_BATCH_SIZE = 50  # The first batch is enough to reject most insignificant regressions.
SUBSET_SEED = 0
MIN_RESOLVABLE_ALPHA = 0.05  # The smallest fraction of SUBSET_COUNT that can be estimated reliably.
CELL_BATCH_SIZE = 2**16  # Subsets times detections, to fit in the CPU cache.


def is_significant(gains: IndexArray, alpha: float) -> bool:
    """Run the sign-flip test on `gains`: one integer for each image, negative where the model got worse."""
    total, min_p_value = int(gains.sum()), 0.5 ** np.count_nonzero(gains < 0)
    if total >= 0 or min_p_value > alpha:
        return False
    hoeffding_bound = math.exp(-(total**2) / (2 * np.square(gains, dtype=float).sum()))
    return hoeffding_bound <= alpha or compute_p_value(gains) <= alpha + P_VALUE_TOLERANCE


def compute_p_value(gains: IndexArray) -> float:
    """Return the p-value of `gains`, whose sum must be negative, from the null distribution's Fourier transform."""
    gains = gains[gains != 0] // np.gcd.reduce(gains)
    magnitudes, counts = np.unique(np.abs(gains), return_counts=True)
    standard_deviation = math.sqrt(np.square(magnitudes, dtype=float) @ counts)
    max_sum = min(int(magnitudes @ counts), math.ceil(MAX_STANDARD_DEVIATIONS * standard_deviation))
    length = 2 ** (2 * max_sum).bit_length()
    transform = np.ones(length // 2 + 1)
    frequencies = np.arange(len(transform))
    for index in np.argsort(-counts):  # The most common magnitude eliminates the most frequencies.
        transform[frequencies] *= np.cos(frequencies * (2 * math.pi * magnitudes[index] / length)) ** counts[index]
        frequencies = frequencies[np.abs(transform[frequencies]) > MIN_TRANSFORM_MAGNITUDE]
    probabilities = np.fft.irfft(transform, length)
    return float(probabilities[-gains.sum() : max_sum + 1].sum())  # The distribution is symmetric.


class PairedCounts:
    """The per-image counts of both models in one slice, with aligned rows."""

    def __init__(self, comparison: Comparison) -> None:
        self._sides = list(zip((comparison.before, comparison.after), comparison.operating_points, strict=True))
        self._class_count, self._image_count = len(comparison.after.class_names), len(comparison.after.info.dataset)

    def count_by_image(self, cls: int | None) -> list[CountColumns]:
        """Return the counts before and after. Images in which neither side has an object of `cls` may be omitted."""
        if cls is None:
            return [view.compute_image_counts(None, operating_point) for view, operating_point in self._sides]
        starts, sides = self._counts_by_class_and_image
        return [CountColumns(*columns[:, starts[cls] : starts[cls + 1]]) for columns in sides]

    @cached_property
    def _counts_by_class_and_image(self) -> tuple[IndexArray, list[IndexArray]]:
        """The first row of each class, and the columns of each side, computed for all classes in one pass."""
        before, after = (view.table.get_object_keys(operating_point) for view, operating_point in self._sides)
        cells, counts = count_codes([cls.astype(np.int64) * self._image_count + image for image, cls in before + after])
        starts = np.searchsorted(cells, np.arange(self._class_count + 1) * self._image_count)
        return starts, np.split(np.array(counts), 2)


class CountRegression:
    def __init__(self, metric: CountMetric, counts: PairedCounts, cls: int | None, value_before: float) -> None:
        self._metric, self._value_before = metric, value_before
        self._before, self._after = counts.count_by_image(cls)
        self._sign = 1 if metric.higher_is_better else -1

    def has_lost_all_true_positives(self) -> bool:
        return bool(self._before.tp.any() and not self._after.tp.any())

    def involves_multiple_objects(self) -> bool:
        """Return whether the regression remains without one miss and one false positive, as one shifted box causes."""
        metric = self._metric
        if metric.is_per_image:  # One object changes the numerator by at most 1.
            old, new = metric.compute_terms(self._before), metric.compute_terms(self._after)
            return bool(self._sign * (new.numerator.sum() - old.numerator.sum()) < -1)
        before, after = self._before.sum_counts(), self._after.sum_counts()
        restored, removed = int(after.tp < before.tp), int(after.fp > before.fp)
        counts = CountColumns(*np.array([[after.tp + restored], [after.fp - removed], [after.fn - restored], [0], [0]]))
        change = metric.compute_from_terms(metric.compute_terms(counts))[0] - self._value_before
        return bool(self._sign * change < -TOLERANCE)

    def is_significant(self, alpha: float) -> bool:
        return is_significant(self._gains, alpha)

    def describe_image_changes(self) -> str:
        worse, better = np.count_nonzero(self._gains < 0), np.count_nonzero(self._gains > 0)
        return f"{format_count(int(worse), 'image')} worse, {better:,} better"

    @cached_property
    def _gains(self) -> IndexArray:
        """The change in `numerator - r * denominator` in each image, whose sum is negative if the ratio is below r."""
        old, new = self._metric.compute_terms(self._before), self._metric.compute_terms(self._after)
        ratio = round(self._value_before * GAIN_SCALE)  # r is fixed, so a loss in one image changes no other gain.
        gains: IndexArray = GAIN_SCALE * (new.numerator - old.numerator) - ratio * (new.denominator - old.denominator)
        return gains if self._metric.higher_is_better else -gains


class DetectionRanking:
    """One model's detections in a slice, sorted by class and descending score, with their outcome at each IoU."""

    def __init__(self, view: MetricView, ious: Sequence[float]) -> None:
        table, detections = view.table, view.table.detections
        order = arrays.argsort_descending(detections.score)
        order = order[detections.score[order] > table.ap_min_score]
        order = arrays.sort_order_by_keys(detections.cls[order], order)
        self._cls = detections.cls[order]
        self._starts = np.searchsorted(self._cls, np.arange(table.class_count + 1))
        self._images = np.searchsorted(view.image_indices, detections.image[order])
        matches = (table.get_matches(iou).true_positives for iou in ious)
        self._is_tp = np.array([make_mask(pairs.detection_indices, len(detections))[order] for pairs in matches])
        is_fp = np.array([table.get_unmatched_mask(iou)[order] for iou in ious])
        self._is_skipped = ~self._is_tp & ~is_fp  # Outside the slice, or matched to an ignored label.
        tp_indices, last_tp = np.flatnonzero(self._is_tp.any(axis=0)), np.full(table.class_count, -1)
        np.maximum.at(last_tp, self._cls[tp_indices], tp_indices)
        self._affects_ap = np.arange(len(order)) <= last_tp[self._cls]  # Rows after the last true positive do not.

    def count_true_positives(self, cls: int) -> int:
        return int(np.count_nonzero(self._is_tp[0, self._starts[cls] : self._starts[cls + 1]]))  # At the lowest IoU.

    def compute_max_object_effect(self, cls: int, label_count: int) -> float:
        """Return the decrease in the AP of `cls` if its highest-scoring true positive were a false positive."""
        rows = slice(self._starts[cls], self._starts[cls + 1])
        ious, indices = np.nonzero(self._is_tp[:, rows])
        ranks = (np.cumsum(~self._is_skipped[:, rows], axis=1) - 1)[ious, indices]
        label_counts, is_not_first = np.full(len(self._is_tp), label_count), np.diff(ious, prepend=-1) == 0
        ap = compute_average_precision(ious, ranks, label_counts)  # Each IoU acts as a class.
        return float(np.mean(ap - compute_average_precision(ious[is_not_first], ranks[is_not_first], label_counts)))

    def compute_subset_ap(self, classes: Sequence[int], label_counts: IndexArray, subsets: BoolArray) -> FloatArray:
        """Return each subset's uninterpolated AP, summed over `classes`: one class, or all that have labels."""
        start, stop = self._starts[classes[0]], self._starts[classes[-1] + 1]
        rows = start + np.flatnonzero(self._affects_ap[start:stop])
        batches = np.array_split(subsets, min(len(subsets), 1 + len(subsets) * len(rows) // CELL_BATCH_SIZE))
        return np.concatenate(parallel_map(partial(self._compute_batch_ap, rows, label_counts), batches))

    def _compute_batch_ap(self, rows: IndexArray, label_counts: IndexArray, subsets: BoolArray) -> FloatArray:
        """Concatenate the rankings of every (subset, class), and process them in one pass."""
        subset_indices, indices = np.nonzero(subsets.take(self._images[rows], axis=1))
        rows = rows[indices]
        cls = self._cls[rows]
        ranks, precision = _index_within_runs(subset_indices * len(label_counts) + cls), np.zeros(len(rows))
        for is_tp, is_skipped in zip(self._is_tp, self._is_skipped, strict=True):
            (tp_indices,), (skipped,) = is_tp[rows].nonzero(), is_skipped[rows].nonzero()
            tp_ranks = ranks[tp_indices]
            ranking_starts = tp_indices - tp_ranks
            if len(skipped):
                tp_ranks -= skipped.searchsorted(tp_indices) - skipped.searchsorted(ranking_starts)
            precision[tp_indices] += (_index_within_runs(ranking_starts) + 1) / (tp_ranks + 1)
        return np.bincount(subset_indices, precision / label_counts[cls], len(subsets)) / len(self._is_tp)


class PairedRankings:
    """The rankings of both models in one slice. `iou=None` selects COCO's ten thresholds."""

    def __init__(self, comparison: Comparison, iou: float | None) -> None:
        ious = AP_IOU_THRESHOLDS if iou is None else [iou]
        self.before, self.after = DetectionRanking(comparison.before, ious), DetectionRanking(comparison.after, ious)
        self.label_counts = comparison.after.label_counts
        shape = SUBSET_COUNT, len(comparison.after.image_indices)
        self._random_bytes = np.random.default_rng(SUBSET_SEED).integers(256, size=shape, dtype=np.uint8)
        self._subsets: dict[float, list[BoolArray]] = {}

    def get_subset_batches(self, alpha: float) -> list[BoolArray]:
        """Return batches of image masks. An `alpha` below MIN_RESOLVABLE_ALPHA uses smaller subsets, not more."""
        # Subsets with a fraction f of the images vary sqrt(1 / f - 1) times as much as the full set does.
        scale = NormalDist().inv_cdf(min(alpha, MIN_RESOLVABLE_ALPHA)) / NormalDist().inv_cdf(MIN_RESOLVABLE_ALPHA)
        fraction = 1 / (1 + scale**2)
        if fraction not in self._subsets:
            batches = np.split(self._random_bytes, SUBSET_COUNT // SUBSET_BATCH_SIZE)
            self._subsets[fraction] = [batch < round(256 * fraction) for batch in batches]
        return self._subsets[fraction]


class APRegression:
    def __init__(self, rankings: PairedRankings, cls: int | None, decrease: float) -> None:
        self._rankings, self._decrease = rankings, decrease
        self._classes: list[int] = np.flatnonzero(rankings.label_counts).tolist() if cls is None else [cls]
        self._tp_before = sum(map(rankings.before.count_true_positives, self._classes))
        self._tp_after = sum(map(rankings.after.count_true_positives, self._classes))

    def has_lost_all_true_positives(self) -> bool:
        return self._tp_before > 0 and self._tp_after == 0

    def involves_multiple_objects(self) -> bool:
        """Return whether two true positives are lost, or the decrease exceeds the effect of any single object."""
        if self._tp_before - self._tp_after > 1:
            return True
        before, label_counts = self._rankings.before, self._rankings.label_counts
        max_effect = max(before.compute_max_object_effect(cls, label_counts[cls]) for cls in self._classes)
        return self._decrease > max_effect / len(self._classes) + TOLERANCE

    def is_significant(self, alpha: float) -> bool:
        rankings = self._rankings
        no_worse_count = 1  # The add-one correction keeps the estimated p-value from being too low.
        for subsets in rankings.get_subset_batches(alpha):
            before = rankings.before.compute_subset_ap(self._classes, rankings.label_counts, subsets)
            after = rankings.after.compute_subset_ap(self._classes, rankings.label_counts, subsets)
            no_worse_count += int(np.count_nonzero(after - before >= -TOLERANCE))
            if no_worse_count > max(alpha, MIN_RESOLVABLE_ALPHA) * (SUBSET_COUNT + 1):
                return False
        return True

    def describe_image_changes(self) -> str:
        return ""  # AP has no per-image value.


def is_significantly_better(before: MetricView, after: MetricView, metric: Metric, alpha: float) -> bool:
    """Return whether a return from `after` to `before` would be a significant regression in the overall `metric`."""
    old, new = (view.compute_metric_or_nan(metric, None) for view in (before, after))
    if not (new > old if metric.higher_is_better else new < old):
        return False
    reverse = Comparison(after, before)
    if isinstance(metric, CountMetric):
        return CountRegression(metric, PairedCounts(reverse), None, new).is_significant(alpha)
    return APRegression(PairedRankings(reverse, metric.fixed_iou), None, new - old).is_significant(alpha)


def _index_within_runs(values: IndexArray) -> IndexArray:
    """Return the zero-based index of each element within its run of equal `values`."""
    indices = np.arange(len(values))
    return indices - np.maximum.accumulate(np.where(arrays.find_run_starts(values), indices, 0))
