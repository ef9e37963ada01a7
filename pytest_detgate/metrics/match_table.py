"""The match table, from which every count, slice and annotated image is derived, and its confidence curves."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from ..structures import arrays
from ..structures.arrays import BoolArray, FloatArray, IndexArray, RowsByClass, find_rows, find_run_starts, make_mask
from ..structures.columns import Detections, Labels
from ..structures.geometry.similarity import Similarity
from ..utils.concurrency import parallel_map
from .counts import CountColumns, ObjectKeys, OperatingPoint
from .definitions import CountMetric, RatioTerms
from .matching import PairIndex, Pairs, find_overlaps, match_greedily, sort_by_preference
from .slicing import SliceSelection

MIN_PARALLEL_DETECTIONS = 50_000  # Threads are slower for fewer detections.
MIN_NEARBY_IOU = 0.1  # Below this IoU, a detection and a label are unrelated.
# Computed as in pycocotools, so that a value exactly on a threshold compares the same way.
AP_IOU_THRESHOLDS: list[float] = np.linspace(0.5, 0.95, 10).tolist()
AP_RECALL_THRESHOLDS = np.linspace(0, 1, 101)


class LRUMemo[T](LRUCache[Hashable, T]):
    # Not `cachedmethod`: it evicts after computing, and its reference cycle delays freeing the instance.
    def get_or_compute(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the value for `key`. Evict before calling `compute`, so at most `maxsize` values are in memory."""
        if key not in self:
            if len(self) == self.maxsize:
                self.popitem()
            self[key] = compute()
        return self[key]


class Matches(NamedTuple):
    true_positives: Pairs  # At any score, sorted by label.
    ignored_detections: IndexArray  # They matched an ignored label, so they are neither true nor false positives.


class MatchOutcome(NamedTuple):
    true_positives: Pairs
    false_positives: IndexArray  # Rows of the detections.
    misses: IndexArray  # Rows of the labels.


@dataclass(eq=False, repr=False)
class MatchTable:
    """Labels, detections and their matches. Matching is by descending score, so it is valid at every `conf`.

    As in COCO's size ranges, objects outside a slice can still match, but are never errors.
    """

    labels: Labels
    detections: Detections
    class_count: int
    similarity: Similarity
    ap_min_score: float = -np.inf  # AP excludes scores up to this, to compare with a baseline that does not store them.
    slice_masks: tuple[BoolArray, BoolArray] | None = None  # The labels and the detections in the slice.

    def __post_init__(self) -> None:
        labels, detections = self.labels, self.detections
        self.geometry, self.has_ignored_labels = self.similarity.geometry, bool(labels.ignored.any())
        masks: tuple[BoolArray, ...] = self.slice_masks or (np.ones(len(labels), bool), np.ones(len(detections), bool))
        self.labels_in_slice, self.detections_in_slice = masks
        self.counted_mask: BoolArray = self.labels_in_slice & ~labels.ignored
        self.label_counts: IndexArray = np.bincount(labels.cls[self.counted_mask], minlength=self.class_count)
        self._overlaps: dict[float, Pairs] = {}
        self._candidates: dict[float, Pairs] = {}
        self._matches: dict[float, Matches] = {}
        self._ap: dict[float, FloatArray] = {}
        self._outcomes, self._unmatched_masks = LRUMemo[MatchOutcome](2), LRUMemo[BoolArray](1)

    def select(self, selection: SliceSelection) -> MatchTable:
        """Return the table of the slice `selection`. This table must not be a slice itself."""
        labels, detections, label_rows = self.labels, self.detections, selection.label_rows
        has_attributes = np.ones(len(labels), bool) if label_rows is None else make_mask(label_rows, len(labels))
        if selection.image_indices is not None:
            rows = find_rows(labels.image, selection.image_indices)
            labels, has_attributes = labels.take(rows), has_attributes[rows]
            detections = detections.take(find_rows(detections.image, selection.image_indices))
        masks = selection.compute_object_mask(labels) & has_attributes, selection.compute_object_mask(detections)
        table = MatchTable(labels, detections, self.class_count, self.similarity, self.ap_min_score, masks)
        if selection.image_indices is None:  # The rows are unchanged, so the overlaps are too.
            table._overlaps = self._overlaps
        return table

    def get_matches(self, iou: float) -> Matches:
        if iou not in self._matches:
            pairs = match_greedily(self._get_candidates(iou).filter_by_iou(iou), self.labels.crowd)
            is_counted = self.counted_mask[pairs.label_indices]
            self._matches[iou] = Matches(pairs.take(is_counted), pairs.detection_indices[~is_counted])
        return self._matches[iou]

    def get_unmatched_mask(self, iou: float) -> BoolArray:
        """Return which detections are false positives if they score above conf. Do not modify the cached result."""
        return self._unmatched_masks.get_or_compute(iou, lambda: self._compute_unmatched_mask(iou))

    def get_counted_label_rows(self, cls: int | None) -> IndexArray:
        rows = self._get_label_rows(cls)
        return rows[self.counted_mask[rows]]

    def get_ignored_label_rows(self, cls: int | None) -> IndexArray:
        rows = self._get_label_rows(cls)
        return rows[self.labels_in_slice[rows] & self.labels.ignored[rows]]

    def get_detection_rows(self, cls: int | None) -> IndexArray:
        return np.arange(len(self.detections)) if cls is None else self._detections_by_class[cls]

    def get_outcome(self, operating_point: OperatingPoint, cls: int | None = None) -> MatchOutcome:
        key = operating_point, cls
        return self._outcomes.get_or_compute(key, lambda: self._compute_outcome(*key))

    def get_object_keys(self, operating_point: OperatingPoint, cls: int | None = None) -> list[ObjectKeys]:
        """Return the image and class of the objects that each field of `CountColumns` counts."""
        labels, detections = self.labels, self.detections
        true_positives, false_positives, misses = self.get_outcome(operating_point, cls)
        ignored = self.get_matches(operating_point.iou).ignored_detections
        if cls is not None:
            ignored = ignored[detections.cls[ignored] == cls]
        ignored = ignored[self.detections_in_slice[ignored] & operating_point.compute_keep_mask(detections, ignored)]
        outcomes = [(labels, true_positives.label_indices), (detections, false_positives), (labels, misses)]
        outcomes += [(detections, np.sort(ignored)), (labels, self.get_ignored_label_rows(cls))]
        return [(objects.image[rows], objects.cls[rows]) for objects, rows in outcomes]

    def compute_ap(self, iou: float | None) -> FloatArray:
        """Return each class's AP, or NaN if it has no labels. `iou=None` averages over COCO's ten thresholds."""
        thresholds = AP_IOU_THRESHOLDS if iou is None else [iou]
        if uncached := [threshold for threshold in thresholds if threshold not in self._ap]:
            is_large = len(self.detections) > MIN_PARALLEL_DETECTIONS
            # Fill the caches that all thresholds share before the threads read them.
            steps: list[Callable[[], object]] = [lambda: self._ranks, lambda: self._get_candidates(uncached[0])]
            parallel_map(lambda step: step(), steps, enabled=is_large)
            self._ap.update(zip(uncached, parallel_map(self._compute_ap, uncached, enabled=is_large), strict=True))
        return np.array([self._ap[threshold] for threshold in thresholds]).mean(axis=0)

    @cached_property
    def nearby_pairs(self) -> PairIndex:
        """The overlapping pairs of any two classes, for error analysis."""
        return PairIndex(find_overlaps(self.detections, self.labels, self.similarity, MIN_NEARBY_IOU, same_class=False))

    @cached_property
    def _ranks(self) -> IndexArray:
        """Each detection's zero-based rank within its class by descending score. The ranking is stable."""
        cls, order = self.detections.cls, arrays.argsort_descending(self.detections.score)
        order = order[arrays.argsort_by_class(cls[order], self.class_count)]
        sizes, ranks = np.bincount(cls, minlength=self.class_count), np.empty(len(cls), np.int32)
        ranks[order] = np.arange(len(cls)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        return ranks

    @cached_property
    def _labels_by_class(self) -> RowsByClass:
        return RowsByClass(self.labels.cls, self.class_count)

    @cached_property
    def _detections_by_class(self) -> RowsByClass:
        return RowsByClass(self.detections.cls, self.class_count)

    def _get_label_rows(self, cls: int | None) -> IndexArray:
        return np.arange(len(self.labels)) if cls is None else self._labels_by_class[cls]

    def _get_candidates(self, iou: float) -> Pairs:
        """Return a superset of the pairs at `iou`, sorted by preference. Many thresholds share one superset."""
        min_iou, detections = 0.5 if iou >= 0.5 else min(iou, MIN_NEARBY_IOU), self.detections
        if min_iou not in self._overlaps:
            self._overlaps[min_iou] = find_overlaps(detections, self.labels, self.similarity, min_iou, same_class=True)
        if min_iou not in self._candidates:
            overlaps = self._overlaps[min_iou]
            self._candidates[min_iou] = sort_by_preference(overlaps, detections.score, ~self.counted_mask)
        return self._candidates[min_iou]

    def _compute_unmatched_mask(self, iou: float) -> BoolArray:
        true_positives, ignored_detections = self.get_matches(iou)
        mask = self.detections_in_slice.copy()
        mask[true_positives.detection_indices] = mask[ignored_detections] = False
        return mask

    def _compute_outcome(self, operating_point: OperatingPoint, cls: int | None) -> MatchOutcome:
        label_rows, pairs = self.get_counted_label_rows(cls), self.get_matches(operating_point.iou).true_positives
        unmatched = self.get_unmatched_mask(operating_point.iou)
        if cls is None:
            false_positives: IndexArray = np.flatnonzero(unmatched & operating_point.compute_keep_mask(self.detections))
        else:
            rows = self.get_detection_rows(cls)
            false_positives = rows[unmatched[rows] & operating_point.compute_keep_mask(self.detections, rows)]
            pairs = pairs.take(find_rows(pairs.label_indices, label_rows))
        pairs = pairs.take(operating_point.compute_keep_mask(self.detections, pairs.detection_indices))
        misses = np.delete(label_rows, np.searchsorted(label_rows, pairs.label_indices))
        return MatchOutcome(pairs, false_positives, misses)

    def _compute_ap(self, iou: float) -> FloatArray:
        tp_rows, is_ranked = self.get_matches(iou).true_positives.detection_indices, self._compute_unmatched_mask(iou)
        is_ranked[tp_rows] = True
        tp_rows = tp_rows[self.detections.score[tp_rows] > self.ap_min_score]
        ranks = self._ranks[tp_rows]
        if not is_ranked.all():
            ranks = ranks - self._count_higher_ranked(tp_rows, np.flatnonzero(~is_ranked))
        return compute_average_precision(self.detections.cls[tp_rows], ranks, self.label_counts)

    def _count_higher_ranked(self, rows: IndexArray, skipped_rows: IndexArray) -> IndexArray:
        """Return, for each of `rows`, how many `skipped_rows` of the same class have a better rank."""
        cls, ranks = self.detections.cls, self._ranks
        keys = np.sort((cls[skipped_rows].astype(np.int64) << 32) + ranks[skipped_rows])
        class_keys = cls[rows].astype(np.int64) << 32
        return np.searchsorted(keys, class_keys + ranks[rows]) - np.searchsorted(keys, class_keys)


class ConfidenceCurve:
    """A step function with one step for each distinct score, in descending order. Step 0 keeps no detection."""

    def __init__(self, table: MatchTable, cls: int | None, iou: float, min_score: float, image_count: int) -> None:
        detections, (true_positives, ignored_rows) = table.detections, table.get_matches(iou)
        is_tp = make_mask(true_positives.detection_indices, len(detections))
        rows = table.get_detection_rows(cls)
        rows = rows[(is_tp[rows] | table.detections_in_slice[rows]) & (detections.score[rows] > min_score)]
        rows = rows[np.argsort(-detections.score[rows])]
        self._min_score, self._image_count = min_score, image_count
        self._kept_counts: IndexArray = np.append(np.flatnonzero(find_run_starts(detections.score[rows])), len(rows))
        self._scores = detections.score[rows[self._kept_counts[:-1]]]  # The highest score that each step drops.
        self._images, self._is_tp, self._is_ignored = detections.image[rows], is_tp[rows], np.isin(rows, ignored_rows)
        self._label_images = table.labels.image[table.get_counted_label_rows(cls)]
        self._ignored_label_images = table.labels.image[table.get_ignored_label_rows(cls)]
        tp, ignored = self._accumulate(self._is_tp), self._accumulate(self._is_ignored)
        fp, fn = self._kept_counts - tp - ignored, len(self._label_images) - tp
        self.counts = CountColumns(tp, fp, fn, ignored, np.broadcast_to(len(self._ignored_label_images), len(tp)))

    def compute_values(self, metric: CountMetric) -> FloatArray | IndexArray:
        terms = self._sum_image_terms(metric) if metric.is_per_image else metric.compute_terms(self.counts)
        return metric.compute_from_terms(terms)

    def find_step(self, conf: float) -> int:
        return int(np.count_nonzero(self._scores > conf))

    def find_conf(self, step: int) -> float:
        """Return the confidence with the fewest digits that keeps exactly the detections of `step`."""
        low = float(self._scores[step]) if step < len(self._scores) else self._min_score
        high = float(self._scores[step - 1]) if step else max(low, 1.0)
        for digits in range(1, 17):
            for conf in (round((low + high) / 2, digits), math.ceil(low * 10**digits) / 10**digits):
                if conf >= self._min_score and self.find_step(conf) == step:
                    return conf
        return low

    def _accumulate(self, values: IndexArray | BoolArray) -> IndexArray:
        """Return the cumulative sum at each step of `values`, which has one element for each detection."""
        return np.cumulative_sum(values, dtype=np.int64, include_initial=True)[self._kept_counts]

    def _sum_image_terms(self, metric: CountMetric) -> RatioTerms:
        """Accumulate the change that each detection makes to the terms of its image."""
        images, label_images = self._images, (self._label_images, self._ignored_label_images)
        length = max(self._image_count, 1 + max(column.max(initial=0) for column in (images, *label_images)))
        labels, ignored_labels = (np.bincount(column, minlength=length) for column in label_images)
        order = np.argsort(images, kind="stable")
        image_starts = np.searchsorted(images[order], images)

        def count_preceding_in_image(mask: BoolArray) -> IndexArray:
            cumulative = np.cumulative_sum(mask[order], dtype=np.int64, include_initial=True)
            counts = np.empty(len(order), np.int64)
            counts[order] = cumulative[:-1]
            return counts - cumulative[image_starts]

        def compute_terms(tp: IndexArray, fp: IndexArray, ignored: IndexArray) -> RatioTerms:
            return metric.compute_terms(CountColumns(tp, fp, labels[images] - tp, ignored, ignored_labels[images]))

        masks = self._is_tp, ~self._is_tp & ~self._is_ignored, self._is_ignored
        preceding = [count_preceding_in_image(mask) for mask in masks]
        before = compute_terms(*preceding)
        after = compute_terms(*(counts + mask for counts, mask in zip(preceding, masks, strict=True)))
        # Step 0 has the images with labels, padded with empty images to `image_count`.
        labeled = np.flatnonzero(labels + ignored_labels)
        padding, zeros = (0, self._image_count - len(labeled)), np.zeros(self._image_count, int)
        fn, ignored = np.pad(labels[labeled], padding), np.pad(ignored_labels[labeled], padding)
        initial = metric.compute_terms(CountColumns(zeros, zeros, fn, zeros, ignored))
        numerator = initial.numerator.sum() + self._accumulate(after.numerator - before.numerator)
        denominator = initial.denominator.sum() + self._accumulate(after.denominator - before.denominator)
        return RatioTerms(numerator, denominator)


def compute_average_precision(tp_classes: IndexArray, tp_ranks: IndexArray, label_counts: IndexArray) -> FloatArray:
    """Return each class's 101-point AP from the ranks of the true positives, where precision has its local maxima."""
    keys = np.sort((tp_classes.astype(np.int64) << 32) + tp_ranks)
    cls, ranks = keys >> 32, keys & 0xFFFFFFFF
    sizes, bin_count = np.bincount(cls, minlength=len(label_counts)), len(AP_RECALL_THRESHOLDS)
    cumulative_tp = np.arange(1, len(keys) + 1) - (np.cumsum(sizes) - sizes)[cls]
    recall_bins = np.searchsorted(AP_RECALL_THRESHOLDS, cumulative_tp / label_counts[cls], side="right") - 1
    max_precision = np.zeros(len(label_counts) * bin_count)
    np.maximum.at(max_precision, cls * bin_count + recall_bins, cumulative_tp / (ranks + 1))
    envelope = np.maximum.accumulate(max_precision.reshape(-1, bin_count)[:, ::-1], axis=1)
    return np.where(label_counts > 0, envelope.mean(axis=1), np.nan)
