"""The matcher: find the candidate pairs with a spatial index, then match them greedily by descending score."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from ..structures import arrays
from ..structures.arrays import BoolArray, FloatArray, IndexArray
from ..structures.columns import Detections, Labels, Objects
from ..structures.geometry.similarity import Similarity
from ..utils.concurrency import parallel_map

DETECTION_BATCH_SIZE = 1 << 15
CANDIDATE_BATCH_SIZE = 1 << 16  # Bounds memory in dense scenes, and fits in the CPU cache.
MAX_SWEEP_RANGE = 256  # For a range of more labels, the R-tree is faster than testing each label.
NODE_CAPACITY = 4
MAX_INDEXED_LOOKUPS = 10_000  # For more labels, one scan of the pairs is faster and needs no index.
MAX_IOU_THRESHOLD = 1 - 1e-10  # As in pycocotools, so that identical shapes match at IoU 1 despite rounding.
_PIXEL_BITS = 20

type CandidateBatches = Iterator[tuple[IndexArray, IndexArray]]  # Detection indices and label indices.


class Pairs(NamedTuple):
    detection_indices: IndexArray
    label_indices: IndexArray
    iou: FloatArray

    def take(self, rows: IndexArray | BoolArray) -> Pairs:
        indices = np.flatnonzero(rows) if rows.dtype == bool else rows
        return Pairs(self.detection_indices[indices], self.label_indices[indices], self.iou[indices])

    def filter_by_iou(self, min_iou: float) -> Pairs:
        return self.take(self.iou >= min(min_iou, MAX_IOU_THRESHOLD))


class PairIndex:
    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs

    def get_by_detections(self, rows: IndexArray) -> Pairs:
        return self.pairs.take(arrays.find_rows(self.pairs.detection_indices, rows))

    def get_by_labels(self, rows: IndexArray) -> Pairs:
        if len(rows) > MAX_INDEXED_LOOKUPS:
            return self.pairs.take(np.isin(self.pairs.label_indices, rows))
        order, sorted_labels = self._label_index
        return self.pairs.take(order[arrays.find_rows(sorted_labels, rows)])

    @cached_property
    def _label_index(self) -> tuple[IndexArray, IndexArray]:
        order = arrays.sort_order_by_keys(self.pairs.label_indices, np.arange(len(self.pairs.iou)))
        return order, self.pairs.label_indices[order]


def find_overlaps(
    detections: Detections, labels: Labels, similarity: Similarity, min_iou: float, same_class: bool
) -> Pairs:
    """Return every pair within an image whose similarity is at least `min_iou`, sorted by detection."""
    no_pairs = Pairs(np.zeros(0, np.intp), np.zeros(0, np.intp), np.zeros(0))
    if not len(detections) or not len(labels):
        return no_pairs
    class_count = int(max(detections.cls.max(), labels.cls.max())) + 1 if same_class else 0
    if min_iou > 0:
        detection_boxes, label_boxes = similarity.compute_extents(detections, labels, min(min_iou, MAX_IOU_THRESHOLD))
    else:  # Disjoint objects are pairs too.
        detection_boxes, label_boxes = np.zeros_like(detections.boxes), np.zeros_like(labels.boxes)
    index = SweepIndex(Extents.from_objects(labels, label_boxes, class_count))
    extents = Extents.from_objects(detections, detection_boxes, class_count)

    def find_in_batch(start: int) -> list[Pairs]:
        return [
            Pairs(rows, label_rows, similarity.compute(detections, rows, labels, label_rows)).filter_by_iou(min_iou)
            for rows, label_rows in index.iter_candidates(extents, slice(start, start + DETECTION_BATCH_SIZE))
        ]

    batches = parallel_map(find_in_batch, range(0, len(detections), DETECTION_BATCH_SIZE))
    pairs = Pairs(*map(np.concatenate, zip(no_pairs, *chain.from_iterable(batches), strict=True)))
    is_sorted = np.all(pairs.detection_indices[:-1] <= pairs.detection_indices[1:])
    return pairs if is_sorted else pairs.take(np.argsort(pairs.detection_indices, kind="stable"))


def sort_by_preference(pairs: Pairs, scores: FloatArray, ignored: BoolArray) -> Pairs:
    """Sort as pycocotools does: by descending score, `ignored` labels last, then by descending IoU and label index."""
    starts = arrays.find_run_starts(pairs.detection_indices)
    rank = np.empty(np.count_nonzero(starts), np.int64)
    rank[arrays.argsort_descending(scores[pairs.detection_indices[starts]])] = np.arange(len(rank))
    order = arrays.sort_order_by_keys(len(ignored) - pairs.label_indices, np.arange(len(starts)))
    order = order[arrays.argsort_descending(pairs.iou[order])]
    keys = (2 * rank[np.cumsum(starts) - 1] + ignored[pairs.label_indices])[order]
    return pairs.take(arrays.sort_order_by_keys(keys, order))


def match_greedily(pairs: Pairs, crowd: BoolArray) -> Pairs:
    """Match `pairs`, which come from `sort_by_preference`. A `crowd` label matches any number of detections.

    This is deferred acceptance: all detections propose their first pair at once, each label accepts the earliest
    proposal, and rejected detections propose their next pair. The result equals that of a sequential greedy loop, and
    each pair is visited at most once.
    """
    unassigned = len(pairs.iou)
    is_first = np.append(arrays.find_run_starts(pairs.detection_indices), True)
    accepted = np.full(len(crowd), unassigned)
    proposals, crowd_matches = np.flatnonzero(is_first[:-1]), []
    while len(proposals):
        is_crowd = crowd[pairs.label_indices[proposals]]
        crowd_matches.append(proposals[is_crowd])
        proposals = proposals[~is_crowd]
        label_indices = pairs.label_indices[proposals]
        previous = accepted[label_indices]
        np.minimum.at(accepted, label_indices, proposals)
        rejected = np.where(accepted[label_indices] == proposals, previous, proposals)
        proposals = rejected[rejected != unassigned] + 1
        proposals = proposals[~is_first[proposals]]
    return pairs.take(np.concatenate([accepted[accepted != unassigned], *crowd_matches]))


class Extents(NamedTuple):
    """Two objects can form a pair only if they have the same group and their boxes intersect."""

    group: IndexArray
    boxes: FloatArray

    @staticmethod
    def from_objects(objects: Objects, boxes: FloatArray, class_count: int) -> Extents:
        """Group by (image, class), or by image if `class_count` is 0."""
        image = objects.image.astype(np.int64)
        return Extents(image * class_count + objects.cls if class_count else image, boxes)

    def encode_edges(self, rows: slice) -> tuple[IndexArray, IndexArray]:
        """Return the left and right edges, with the group in the high bits."""
        offset = self.group[rows] << _PIXEL_BITS
        return offset + _to_pixels(self.boxes[rows, 0]), offset + _to_pixels(self.boxes[rows, 2])

    def get_bounds(self, rows: IndexArray) -> tuple[FloatArray, FloatArray]:
        """Return the minimum and the maximum (group, x, y), with one column for each of `rows`."""
        group, (left, top, right, bottom) = self.group[rows], self.boxes[rows].T
        return np.array([group, left, top]), np.array([group, right, bottom])


class SweepIndex:
    """Labels sorted by group and left edge, so that the candidates for a detection are one contiguous range.

    This is fastest in typical scenes. A wide label or a column of labels makes the ranges long, so detections with a
    long range use an R-tree instead.
    """

    def __init__(self, labels: Extents) -> None:
        self._labels = labels
        left, right = labels.encode_edges(slice(None))
        self._order = np.argsort(left, kind="stable")
        self._left = np.append(left[self._order], np.iinfo(np.int64).max)
        self._max_right = np.maximum.accumulate(right[self._order])
        self._top, self._bottom = labels.boxes[self._order, 1], labels.boxes[self._order, 3]

    def iter_candidates(self, detections: Extents, batch: slice) -> CandidateBatches:
        """Yield the intersecting pairs for `detections[batch]`, and possibly pairs that are under a pixel apart."""
        left, right = detections.encode_edges(batch)
        low, high = np.searchsorted(self._max_right, [left.min(), right.max() + 1])
        starts = low + np.searchsorted(self._max_right[low:high], left)
        rows = np.flatnonzero(self._left[starts] <= right)
        starts, high = starts[rows], np.searchsorted(self._left, right.max(), side="right")
        lengths = low + np.searchsorted(self._left[low:high], right[rows], side="right") - starts
        rows += batch.start
        if (is_long := lengths > MAX_SWEEP_RANGE).any():
            yield from self._tree.iter_candidates(detections, rows[is_long])
            rows, starts, lengths = rows[~is_long], starts[~is_long], lengths[~is_long]
        for batch_rows, counts, indices in expand_ranges(rows, starts, lengths):
            top, bottom = (np.repeat(detections.boxes[batch_rows, column], counts) for column in (1, 3))
            intersecting = np.flatnonzero((top <= self._bottom[indices]) & (bottom >= self._top[indices]))
            yield np.repeat(batch_rows, counts)[intersecting], self._order[indices[intersecting]]

    @cached_property
    def _tree(self) -> _RTree:
        return _RTree(self._labels)


class _RTree:
    """A packed R-tree, in which the group is a third dimension. Level 0 holds the labels."""

    def __init__(self, labels: Extents) -> None:
        group, boxes = labels
        # Sorting by size keeps wide labels from enlarging the nodes of their small neighbors.
        size = np.log2(np.maximum(boxes[:, 2:] - boxes[:, :2], 1).max(axis=1)) // 3
        self._order = np.lexsort((_encode_z_order((boxes[:, :2] + boxes[:, 2:]) / 2), size, group))
        self._levels = [labels.get_bounds(self._order)]
        while (node_count := self._levels[-1][0].shape[1]) > 1:
            (low, high), starts = self._levels[-1], np.arange(0, node_count, NODE_CAPACITY)
            self._levels.append((np.minimum.reduceat(low, starts, axis=1), np.maximum.reduceat(high, starts, axis=1)))

    def iter_candidates(self, detections: Extents, rows: IndexArray) -> CandidateBatches:
        query_low, query_high = detections.get_bounds(rows)

        def visit_level(level: int, queries: IndexArray, parents: IndexArray) -> CandidateBatches:
            (low, high), starts = self._levels[level], parents * NODE_CAPACITY
            child_counts = np.minimum(NODE_CAPACITY, low.shape[1] - starts)
            for batch, counts, nodes in expand_ranges(queries, starts, child_counts):
                query, mask = np.repeat(batch, counts), np.ones(len(nodes), bool)
                for axis in range(3):
                    mask &= query_low[axis][query] <= high[axis][nodes]
                    mask &= query_high[axis][query] >= low[axis][nodes]
                if level:
                    yield from visit_level(level - 1, query[mask], nodes[mask])
                else:
                    yield rows[query[mask]], self._order[nodes[mask]]

        return visit_level(len(self._levels) - 1, np.arange(len(rows)), np.zeros(len(rows), np.intp))


def expand_ranges(
    rows: IndexArray, starts: IndexArray, lengths: IndexArray
) -> Iterator[tuple[IndexArray, IndexArray, IndexArray]]:
    """Yield batches of `rows`, with their `lengths` and the concatenation of their index ranges from `starts`."""
    splits = np.searchsorted(np.cumsum(lengths), np.arange(0, lengths.sum(), CANDIDATE_BATCH_SIZE), side="right")
    for start, stop in pairwise([*dict.fromkeys(splits.tolist()), len(rows)]):
        counts = lengths[start:stop]
        offsets = np.repeat(starts[start:stop] - np.cumsum(counts) + counts, counts)
        yield rows[start:stop], counts, offsets + np.arange(len(offsets))


def _encode_z_order(points: FloatArray) -> IndexArray:
    """Interleave the bits of x and y, so that nearby `points` get similar codes."""
    x, y = _to_pixels(points).T
    codes = np.zeros(len(points), np.int64)
    for bit in range(_PIXEL_BITS):
        codes |= (x & (1 << bit)) << bit | (y & (1 << bit)) << (bit + 1)
    return codes


def _to_pixels(coordinates: FloatArray) -> IndexArray:
    return coordinates.clip(0, (1 << _PIXEL_BITS) - 1).astype(np.int64)
