"""Clopper-Pearson lower bounds for rates, corrected for clustering by image, and thresholds derived from them.

Trials in one image are correlated, so their number is divided by a design effect: the variance between images over the
variance of independent trials. Few failures cannot reveal that variance, so the estimate adds the few entirely failed
images that the sample could have missed. Without any failure, images of equal size then count as one trial each. With
one trial in each image, the design effect is exactly 1.
"""

import math
from typing import NamedTuple

import numpy as np

from ..structures.arrays import FloatArray, IndexArray
from .definitions import MAP, PRECISION, RECALL, CountMetric, Metric, RatioTerms
from .view import MetricView

TWO_SIDED_95 = 0.975
RETRAINING_MARGIN = 0.02  # Retrained models differ by about this much, regardless of the size of the dataset.
FAMILY_WISE_ALPHA = 0.075  # Divided among the classes; otherwise one of many classes would usually fail by chance.
_log_gamma = np.vectorize(math.lgamma, otypes=[float])


class TrialSums(NamedTuple):
    """Sums over images of each image's successes and trials, with one element for each rate."""

    successes: FloatArray
    trials: FloatArray
    successes_squared: FloatArray
    cross_products: FloatArray  # successes * trials
    trials_squared: FloatArray

    @staticmethod
    def from_terms(terms: RatioTerms, groups: IndexArray | None = None, group_count: int = 1) -> TrialSums:
        """Sum the per-image `terms`. `groups` has the index of the rate that each row belongs to."""
        successes, trials = terms.numerator.astype(float), terms.denominator.astype(float)
        groups = np.zeros(len(trials), int) if groups is None else groups
        columns = successes, trials, successes * successes, successes * trials, trials * trials
        return TrialSums._make(np.bincount(groups, column, group_count) for column in columns)

    def invert(self) -> TrialSums:
        failures, cross_products = self.trials - self.successes, self.trials_squared - self.cross_products
        failures_squared = self.trials_squared - 2 * self.cross_products + self.successes_squared
        return TrialSums(failures, self.trials, failures_squared, cross_products, self.trials_squared)

    def compute_design_effect(self, rate: FloatArray, confidence_level: float) -> FloatArray:
        """Return how many trials are equivalent to one independent trial if the true rate is `rate`."""
        unobserved = -math.log(1 - confidence_level)  # The number of failed images that the sample could have missed.
        image_size = self.trials_squared / np.maximum(self.trials, 1)  # The expected size of a random trial's image.
        clustered = self.successes_squared - 2 * rate * self.cross_products + rate**2 * self.trials_squared
        independent = self.successes * (1 - rate) ** 2 + (self.trials - self.successes) * rate**2
        ratio = (clustered + unobserved * image_size**2) / np.maximum(independent + unobserved * image_size, 1e-300)
        return np.maximum(ratio, 1)


class SuggestedThreshold(NamedTuple):
    metric: Metric
    value: float
    threshold: float


def compute_lower_bound(sums: TrialSums, confidence_level: float) -> FloatArray:
    effect = sums.compute_design_effect(sums.successes / np.maximum(sums.trials, 1), confidence_level)
    successes, failures = sums.successes / effect, (sums.trials - sums.successes) / effect
    bounds, mask = np.zeros(len(successes)), successes > 0.05  # With fewer successes, the bound is 0 to many decimals.
    bounds[mask] = _compute_beta_quantile(1 - confidence_level, successes[mask], failures[mask] + 1)
    return bounds


def count_required_successes(sums: TrialSums, threshold: float, confidence_level: float) -> int | None:
    """Return how many more images of one successful trial each raise the lower bound to `threshold`, if any do."""
    low, high = 0, 10**8
    while high - low > 1:
        counts = np.unique(np.geomspace(low + 1, high, 32).round())
        is_enough = compute_lower_bound(TrialSums(*(column + counts for column in sums)), confidence_level) >= threshold
        if not is_enough.any():
            return None
        index = int(is_enough.argmax())
        low, high = int(counts[index - 1]) if index else low, int(counts[index])
    return high


def suggest_thresholds(view: MetricView, classes: list[int]) -> dict[int | None, list[SuggestedThreshold]]:
    """Return thresholds that an equally good model would pass, overall (key None) and for each of `classes`."""
    class_level = max(TWO_SIDED_95, 1 - FAMILY_WISE_ALPHA / len(classes))
    thresholds: dict[int | None, list[SuggestedThreshold]] = {cls: [] for cls in [None, *classes]}
    for metric in (RECALL, PRECISION, MAP):
        overall, by_class = _sum_rate_trials(view, metric) if isinstance(metric, CountMetric) else _sum_ap_trials(view)
        bounds = [*compute_lower_bound(overall, TWO_SIDED_95), *compute_lower_bound(by_class, class_level)[classes]]
        for cls, bound in zip(thresholds, bounds, strict=True):
            percent = max(math.floor(100 * (bound - RETRAINING_MARGIN) + 1e-9), 0)
            thresholds[cls].append(SuggestedThreshold(metric, view.compute_metric(metric, cls), percent / 100))
    return thresholds


def _sum_rate_trials(view: MetricView, metric: CountMetric) -> list[TrialSums]:
    operating_point = view.info.operating_point
    classes, counts = view.get_counter(operating_point).count_by_class_and_image(view.selection.image_indices)
    overall = TrialSums.from_terms(metric.compute_terms(view.compute_image_counts(None, operating_point)))
    return [overall, TrialSums.from_terms(metric.compute_terms(counts), classes, len(view.class_names))]


def _sum_ap_trials(view: MetricView) -> list[TrialSums]:
    """Treat AP, a mean of one value from 0 to 1 for each label, as a success rate over independent trials.

    mAP weights classes equally, so its variance is as if each class had the harmonic mean of the label counts.
    """
    label_counts = view.label_counts[view.labeled_classes]
    effective_count = np.array([len(label_counts) ** 2 / np.sum(1 / label_counts)])
    overall = view.compute_metric(MAP, None) * effective_count, effective_count
    by_class = np.nan_to_num(view.compute_ap(None)) * view.label_counts, view.label_counts.astype(float)
    return [TrialSums(successes, trials, successes, successes, trials) for successes, trials in (overall, by_class)]


def _compute_beta_quantile(tail: float, a: FloatArray, b: FloatArray) -> FloatArray:
    """Return the quantile of Beta(a, b) for `tail` <= 0.5. Importing SciPy would double the time of a cached run.

    The logarithm of the tail probability is concave in the log-odds, so Newton's method on them always converges.
    """
    log_beta = _log_gamma(a) + _log_gamma(b) - _log_gamma(a + b)
    log_odds = np.log(a / b) - math.sqrt(-math.log(2 * tail)) * np.sqrt(1 / a + 1 / b)
    for _ in range(50):
        log_x, log_complement = -np.logaddexp(0, -log_odds), -np.logaddexp(0, log_odds)
        tail_over_density = _compute_beta_fraction(np.exp(log_x), a, b) / a
        log_tail = a * log_x + b * log_complement - log_beta + np.log(tail_over_density)
        step = (log_tail - math.log(tail)) * tail_over_density
        log_odds = log_odds - step
        if np.abs(step).max(initial=0) < 1e-7:  # Convergence is quadratic, so the remaining error is about 1e-14.
            break
    return np.exp(-np.logaddexp(0, -log_odds))


def _compute_beta_fraction(x: FloatArray, a: FloatArray, b: FloatArray) -> FloatArray:
    """Evaluate the continued fraction of the incomplete beta function (DLMF 8.17.22) with Lentz's method."""
    value, c, d = np.ones(len(x)), np.ones(len(x)), np.zeros(len(x))
    for m in range(10_000):
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        previous = value
        for term in (odd, even):
            c, d = 1 + term / c, 1 / (1 + term * d)
            value = value * c * d
        if np.abs(value / previous - 1).max(initial=0) < 1e-13:
            break
    return 1 / value
