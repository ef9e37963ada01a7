"""The overlap search is complete, and its cost is linear in the object count. Cost is counted rather than timed."""

from dataclasses import replace

import numpy as np
import pytest

from pytest_detgate.metrics import matching
from pytest_detgate.metrics.matching import MAX_IOU_THRESHOLD, find_overlaps
from pytest_detgate.structures.arrays import to_object_array
from pytest_detgate.structures.columns import Detections, Labels
from pytest_detgate.structures.geometry import Geometry, masks
from pytest_detgate.structures.geometry.boxes import BoxIoU, compute_bounds
from pytest_detgate.structures.geometry.keypoints import KeypointSimilarity

OBJECT_COUNT = 10_000
MAX_CANDIDATES_PER_DETECTION = 300  # A brute-force search would test OBJECT_COUNT.
FULL_IMAGE_BOXES = [(0, 0, 200_000, 200_000)]
HORIZONTAL_STRIPS = [(0, 97 * index, 200_000, 97 * index + 3) for index in range(20)]
VERTICAL_STRIPS = [(97 * index, 0, 97 * index + 3, 200_000) for index in range(20)]


@pytest.fixture
def candidate_counts(monkeypatch):
    """The number of labels and tree nodes tested in each batch."""
    counts, expand_ranges = [], matching.expand_ranges

    def count_and_expand(rows, starts, lengths):
        counts.append(int(lengths.sum()))
        return expand_ranges(rows, starts, lengths)

    monkeypatch.setattr(matching, "expand_ranges", count_and_expand)
    return counts


def make_grid(column_count):
    """Return disjoint 10-pixel boxes in random order."""
    rng = np.random.default_rng(0)
    cells = rng.permutation(OBJECT_COUNT)
    origins = np.stack([cells % column_count, cells // column_count], axis=1) * 20
    origins = origins + rng.uniform(0, 5, (OBJECT_COUNT, 2))
    return np.hstack([origins, origins + 10])


def make_single_image_objects(detection_boxes, label_boxes):
    detection_zeros, label_zeros = np.zeros(len(detection_boxes), int), np.zeros(len(label_boxes), int)
    detections = Detections.from_boxes(detection_zeros, detection_zeros, np.ones(len(detection_boxes)), detection_boxes)
    return detections, Labels.from_boxes(label_zeros, label_zeros, label_boxes)


def attach_random_masks(objects, rng):
    shapes = []
    for x1, y1, x2, y2 in objects.boxes.astype(int):
        pixels = np.zeros((12, 12), bool)
        pixels[y1:y2, x1:x2] = rng.random((y2 - y1, x2 - x1)) < rng.choice([0.3, 0.8, 1])
        shapes.append(masks.encode_pixels(pixels))
    return replace(objects, shapes=to_object_array(shapes), boxes=masks.compute_bounds(shapes))


def assert_overlaps_equal_brute_force(detections, labels, similarity, min_iou):
    count = len(labels)
    rows, columns = np.divmod(np.arange(count * count), count)
    expected = np.flatnonzero(similarity.compute(detections, rows, labels, columns) >= min(min_iou, MAX_IOU_THRESHOLD))
    pairs = find_overlaps(detections, labels, similarity, min_iou, same_class=True)
    assert len(expected)
    assert np.array_equal(np.sort(pairs.detection_indices * count + pairs.label_indices), expected)


@pytest.mark.parametrize("column_count", [1, 3, 100, OBJECT_COUNT])
@pytest.mark.parametrize(
    "large_boxes", [[], FULL_IMAGE_BOXES, HORIZONTAL_STRIPS + VERTICAL_STRIPS], ids=["none", "full_image", "strips"]
)
@pytest.mark.parametrize("crowd", [False, True])
def test_find_overlaps_wide_boxes_and_tall_columns_has_linear_cost(candidate_counts, column_count, large_boxes, crowd):
    boxes = np.vstack([make_grid(column_count), np.reshape(large_boxes, (-1, 4))])
    detections, labels = make_single_image_objects(boxes, boxes)
    labels = replace(labels, crowd=(np.arange(len(boxes)) >= OBJECT_COUNT) & crowd)
    detection_indices, label_indices, _ = find_overlaps(detections, labels, BoxIoU(), 0.5, same_class=True)
    assert np.array_equal(detection_indices[detection_indices == label_indices], np.arange(len(boxes)))
    assert len(detection_indices) == len(boxes) + (OBJECT_COUNT if crowd and large_boxes is FULL_IMAGE_BOXES else 0)
    assert len(boxes) <= sum(candidate_counts) < MAX_CANDIDATES_PER_DETECTION * len(boxes)


def test_find_overlaps_grid_of_poses_has_linear_cost(candidate_counts):
    boxes = make_grid(100)
    points = boxes[:, None, :2] + np.random.default_rng(1).uniform(0, 10, (OBJECT_COUNT, 17, 2))
    detections, labels = make_single_image_objects(boxes, boxes)
    labels = replace(labels, shapes=np.concatenate([points, np.ones((OBJECT_COUNT, 17, 1))], axis=2))
    pairs = find_overlaps(
        replace(detections, shapes=points), labels, KeypointSimilarity(17, None), 0.5, same_class=True
    )
    assert np.array_equal(pairs.detection_indices, np.arange(OBJECT_COUNT))
    assert sum(candidate_counts) < MAX_CANDIDATES_PER_DETECTION * OBJECT_COUNT


@pytest.mark.parametrize("seed", range(40))
def test_find_overlaps_random_poses_equals_brute_force(seed, monkeypatch):
    monkeypatch.setattr(matching, "MAX_SWEEP_RANGE", [0, 256][seed % 2])
    rng, count, keypoint_count = np.random.default_rng(seed), 60, 1 + seed % 3
    predicted, labeled = rng.uniform(-30, 90, (2, count, 1, 2)) + rng.normal(0, 4, (2, count, keypoint_count, 2))
    detections, labels = make_single_image_objects(compute_bounds(predicted), compute_bounds(labeled))
    visible = rng.random((count, keypoint_count, 1)) < 0.7
    labels = replace(labels, shapes=np.concatenate([labeled * visible, visible], 2), area=rng.uniform(0, 4000, count))
    similarity = KeypointSimilarity(keypoint_count, rng.uniform(0.03, 0.2, keypoint_count))
    min_iou = rng.choice([0.01, 0.1, 0.5, 0.75])
    assert_overlaps_equal_brute_force(replace(detections, shapes=predicted), labels, similarity, min_iou)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("similarity", [BoxIoU(), masks.MaskIoU()], ids=["boxes", "masks"])
def test_find_overlaps_pairs_on_threshold_equals_brute_force(seed, similarity):
    """A coarse grid puts many pairs exactly on the threshold. Some boxes are empty, and some labels are crowds."""
    rng, count = np.random.default_rng(seed), 60
    origins = rng.integers(0, 6, (2, count, 2))
    boxes = np.concatenate([origins, origins + rng.integers(0, 7, (2, count, 2))], axis=2)
    scale = rng.choice([0.001, 0.1, 1, 33.3]) if similarity.geometry is Geometry.BOX else 1
    detections, labels = make_single_image_objects(*boxes * scale)
    labels = replace(labels, crowd=rng.random(count) < 0.1)
    if similarity.geometry is Geometry.MASK:
        detections, labels = attach_random_masks(detections, rng), attach_random_masks(labels, rng)
    assert_overlaps_equal_brute_force(detections, labels, similarity, [0.1, 0.25, 0.5, 0.75, 1][seed % 5])
