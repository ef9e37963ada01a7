"""The search for metadata values, attributes and sizes with significantly low recall.

Each slice is compared with all other labels by Fisher's exact test, after dividing the counts by their design effect.
The p-values are Bonferroni-corrected for the number of slices tested.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..structures.arrays import BoolArray, IndexArray, find_rows, find_run_starts, make_mask
from ..structures.metadata import Metadata
from .confidence_bounds import TrialSums
from .counts import OperatingPoint
from .definitions import RatioTerms
from .slicing import COCO_SIZES
from .view import MetricView

ALPHA = 0.05
MIN_IMAGE_COUNT = 3  # Rarer values, such as timestamps, are not tested, so they do not inflate the correction.
WEAK_SLICE_COLUMNS = ("key", "value", "labels", "misses", "recall", "recall_of_rest", "p_value")  # Public names.

type Grouping = tuple[str, list[str], IndexArray]  # A key, its values, and each label's index into the values.


class WeakSlice(NamedTuple):
    key: str
    value: str
    labels: int
    misses: int
    recall: float
    recall_of_rest: float
    p_value: float


def find_weak_slices(view: MetricView, cls: int | None, operating_point: OperatingPoint) -> list[WeakSlice]:
    table = view.table
    rows = table.get_counted_label_rows(cls)
    is_tp = make_mask(table.get_outcome(operating_point, cls).true_positives.label_indices, len(table.labels))[rows]
    if is_tp.all() or not is_tp.any():
        return []
    images = np.cumsum(find_run_starts(table.labels.image[rows])) - 1  # Renumbered to skip images without these labels.
    recall, test_count, candidates = float(is_tp.mean()), 0, []
    for key, values, groups in _iter_groupings(view, rows):
        inside, outside, image_counts = _sum_trials(images, is_tp, groups, len(values))
        is_tested = (image_counts >= MIN_IMAGE_COUNT) & (outside.trials > 0)
        test_count += int(is_tested.sum())
        is_lower = inside.successes * outside.trials < outside.successes * inside.trials
        inside_counts, outside_counts = (_compute_effective_counts(sums, recall) for sums in (inside, outside))
        for index in np.flatnonzero(is_tested & is_lower).tolist():
            labels, tp = int(inside.trials[index]), int(inside.successes[index])
            p_value = _compute_fisher_p_value(*inside_counts[index].tolist(), *outside_counts[index].tolist())
            recall_of_rest = float(outside.successes[index] / outside.trials[index])
            candidates.append(WeakSlice(key, values[index], labels, labels - tp, tp / labels, recall_of_rest, p_value))
    corrected = (candidate._replace(p_value=candidate.p_value * test_count) for candidate in candidates)
    return sorted((weak for weak in corrected if weak.p_value <= ALPHA), key=lambda weak: weak.p_value)


def _iter_groupings(view: MetricView, rows: IndexArray) -> Iterator[Grouping]:
    dataset, labels = view.info.dataset, view.table.labels
    yield from _iter_metadata_groupings(dataset.image_metadata, labels.image[rows], len(dataset))
    if dataset.label_attributes.keys:
        dataset_rows = find_rows(dataset.labels.image, view.image_indices)[rows]
        yield from _iter_metadata_groupings(dataset.label_attributes, dataset_rows, len(dataset.labels))
    yield "size", list(COCO_SIZES), np.searchsorted([high for _, high in COCO_SIZES.values()], labels.area[rows])


def _iter_metadata_groupings(metadata: Metadata, rows: IndexArray, row_count: int) -> Iterator[Grouping]:
    for key in metadata.keys:
        rows_by_value, groups = metadata.group_rows(key), np.zeros(row_count, int)
        for index, members in enumerate(rows_by_value.values()):
            groups[members] = index
        yield key, list(rows_by_value), groups[rows]


def _sum_trials(
    images: IndexArray, is_tp: BoolArray, groups: IndexArray, group_count: int
) -> tuple[TrialSums, TrialSums, IndexArray]:
    """Return, for each group, the sums over the labels inside it and outside it, and its number of images."""
    cells, inverse = np.unique(images.astype(np.int64) * group_count + groups, return_inverse=True)
    cell_images, cell_groups = np.divmod(cells, group_count)
    cell_terms = RatioTerms(np.bincount(inverse, is_tp).astype(int), np.bincount(inverse))
    image_terms = RatioTerms(np.bincount(images, is_tp).astype(int), np.bincount(images))
    tp, labels = image_terms.numerator[cell_images], image_terms.denominator[cell_images]
    remainder_terms = RatioTerms(tp - cell_terms.numerator, labels - cell_terms.denominator)
    all_terms = cell_terms, RatioTerms(tp, labels), remainder_terms
    inside, containing, remainder = (TrialSums.from_terms(terms, cell_groups, group_count) for terms in all_terms)
    # Outside a group: all images, with each image that contains the group replaced by its remaining labels.
    columns = zip(TrialSums.from_terms(image_terms), containing, remainder, strict=True)
    outside = TrialSums(*(total - removed + added for total, removed, added in columns))
    return inside, outside, np.bincount(cell_groups, minlength=group_count)


def _compute_effective_counts(sums: TrialSums, recall: float) -> IndexArray:
    """Return rows of (misses, true positives) divided by the design effect, if every slice had the same `recall`."""
    max_effect = np.maximum(sums.trials_squared / np.maximum(sums.trials, 1), 1)  # An image counts as at least 1 trial.
    effect = np.minimum(sums.compute_design_effect(np.array(recall), 1 - ALPHA), max_effect)
    counts = np.stack([sums.trials - sums.successes, sums.successes], axis=1) / effect[:, None]
    return counts.round().astype(np.int64)


def _compute_fisher_p_value(misses: int, tp: int, other_misses: int, other_tp: int) -> float:
    """Return the probability of at least `misses` misses in the slice. The sum stops early once it exceeds ALPHA."""

    def compute_log_binomial(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    inside, outside, total_misses = misses + tp, other_misses + other_tp, misses + other_misses
    log_total, p_value = compute_log_binomial(inside + outside, total_misses), 0.0
    for count in range(misses, min(inside, total_misses) + 1):
        log_count = compute_log_binomial(inside, count) + compute_log_binomial(outside, total_misses - count)
        p_value += (term := math.exp(log_count - log_total))
        if term <= 1e-9 * p_value or p_value > ALPHA:
            break
    return p_value
