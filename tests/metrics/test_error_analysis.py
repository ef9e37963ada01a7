from dataclasses import replace

import numpy as np
import pytest

from pytest_detgate import load_dataset
from pytest_detgate.datasets.label_geometry import convert_labels
from pytest_detgate.metrics.counts import OperatingPoint
from pytest_detgate.metrics.error_analysis import (
    ISSUE_NAMES,
    attribute_misses,
    find_definite_issues,
    find_suspected_issues,
)
from pytest_detgate.metrics.match_table import MatchTable
from pytest_detgate.structures.arrays import NO_INDEX, to_object_array
from pytest_detgate.structures.columns import Detections, Labels
from pytest_detgate.structures.geometry import masks, rotated
from pytest_detgate.structures.geometry.boxes import BoxIoU, compute_bounds
from pytest_detgate.structures.geometry.keypoints import KeypointSimilarity

IMAGE_SIZES = np.array([[100, 100], [100, 100], [0, 0]])
BOX = [10, 10, 50, 50]


def make_labels(*boxes, image=0, cls=0, ignored=None):
    return Labels.from_boxes(np.broadcast_to(image, len(boxes)), np.broadcast_to(cls, len(boxes)), boxes, ignored)


def list_issues(issues):
    return [(int(row), ISSUE_NAMES[issue]) for row, issue in zip(issues.label_rows, issues.issue, strict=True)]


def list_definite_issues(labels, similarity=None):
    return list_issues(find_definite_issues(labels, IMAGE_SIZES, similarity or BoxIoU()))


def build_table(labels, detections):
    classes, scores, boxes = zip(*detections, strict=True) if detections else ([], [], [])
    return MatchTable(labels, Detections.from_boxes([0] * len(detections), classes, scores, boxes), 2, BoxIoU())


def get_suspected_issues(labels, *detections):
    table, definite = build_table(labels, detections), find_definite_issues(labels, IMAGE_SIZES, BoxIoU())
    true_positives = table.get_matches(0.5).true_positives
    return find_suspected_issues(labels, table.detections, table.nearby_pairs.pairs, true_positives, definite)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (make_labels(), []),
        (make_labels(BOX, [5, 5, 5, 9], [5, 5, 9, 5], [9, 9, 5, 5]), [(row, "empty box") for row in (1, 2, 3)]),
        (make_labels([5, 5, 5, 5], [5, 5, 5, 5]), [(0, "empty box"), (1, "empty box")]),
        (make_labels([11, 11, 51, 51], BOX, BOX), [(1, "duplicate"), (2, "duplicate")]),
        (make_labels(BOX, [14, 10, 54, 50]), []),
        (make_labels(BOX, BOX, cls=[0, 1]), []),
        (make_labels(BOX, BOX, image=[0, 1]), []),
        (make_labels(BOX, BOX, [5, 5, 5, 5], [200, 0, 300, 9], ignored=[0, 1, 1, 1]), []),
        (make_labels([100, 0, 120, 9], [-20, -20, -5, -5], [80, 0, 120, 9]), [(row, "outside") for row in range(3)]),
        (make_labels([0, 0, 100, 100], [99, 99, 101, 101], [60, 0, 110, 9]), []),
        (make_labels([200, 0, 300, 9], image=2), []),
    ],
)
def test_definite_issues_boxes_returns_expected_issues(labels, expected):
    assert list_definite_issues(labels) == expected


def test_definite_issues_rotated_boxes_may_cross_other_boxes_and_image_edge():
    narrow, line, outside = np.array([20, 48, 80, 52]), np.array([20, 50, 80, 50]), np.array([150, 0, 170, 9])
    truncated = narrow + 55 * np.array([1, 0, 1, 0])
    rotations = [(narrow, 45), (narrow, -45), (narrow, 45.1), (line, 30), (truncated, 9), (outside, 9)]
    corners = rotated.sort_corners([rotated.rotate_box(box, degrees) for box, degrees in rotations])
    labels = replace(make_labels(*compute_bounds(corners)), shapes=corners, area=rotated.compute_areas(corners))
    assert list_definite_issues(labels, rotated.RotatedIoU()) == [(2, "duplicate"), (3, "empty box"), (5, "outside")]


def test_definite_issues_different_shapes_with_same_box_are_not_duplicates():
    triangle = np.tri(100)
    shapes = to_object_array([masks.encode_pixels(pixels) for pixels in (triangle, triangle.T, triangle, 0 * triangle)])
    labels = replace(make_labels(*masks.compute_bounds(shapes)), shapes=shapes)
    assert list_definite_issues(labels, masks.MaskIoU()) == [(2, "duplicate"), (3, "empty box")]
    keypoints = np.array([[[12, 12, 2]], [[45, 45, 2]], [[12, 12, 2]]], float)
    labels = replace(make_labels(BOX, BOX, BOX), shapes=keypoints)
    assert list_definite_issues(labels, KeypointSimilarity(1, [0.05])) == [(2, "duplicate")]


@pytest.mark.parametrize("seed", range(5))
def test_definite_issues_random_duplicates_equal_brute_force(seed):
    rng = np.random.default_rng(seed)
    origins, sizes = rng.uniform(2, 50, (60, 2)), rng.uniform(2, 45, (60, 2))
    indices = rng.permutation(120)[:100] // 2
    jitter = rng.uniform(-0.04, 0.04, (100, 4)) * np.tile(sizes[indices], 2)
    boxes = np.hstack([origins, origins + sizes])[indices] + jitter
    labels = make_labels(*boxes)
    rows, columns = np.divmod(np.arange(100 * 100), 100)
    iou = BoxIoU().compute(Detections.from_boxes(labels.image, labels.cls, np.ones(100), boxes), rows, labels, columns)
    issues = find_definite_issues(labels, IMAGE_SIZES, BoxIoU())
    assert {*issues.label_rows, *issues.related_rows} == set(rows[(iou >= 0.9) & (rows != columns)]) != set()
    assert (issues.related_rows < issues.label_rows).all()


def test_definite_issues_many_identical_boxes_avoids_quadratic_search():
    labels = Labels.from_boxes(np.zeros(100_000), np.zeros(100_000), np.tile(BOX, (100_000, 1)))
    assert find_definite_issues(labels, IMAGE_SIZES, BoxIoU()).related_rows.tolist() == [0] * 99_999


@pytest.mark.parametrize(
    ("labels", "boxes", "expected"),
    [
        (make_labels(BOX, BOX), [BOX], ["duplicate"]),
        (make_labels(BOX, [11, 11, 51, 51]), [BOX], ["duplicate"]),
        (make_labels(BOX, BOX, BOX), [BOX], ["duplicate", "duplicate"]),
        (make_labels(BOX, BOX), [BOX, BOX], []),
        (make_labels(BOX, BOX), [], ["model", "duplicate"]),
        (make_labels([5, 5, 5, 9], [90, 0, 130, 9], [76, 20, 116, 29]), [], ["empty box", "outside", "model"]),
    ],
)
def test_attribute_misses_only_unavoidable_miss_is_attributed_to_label(labels, boxes, expected):
    misses = build_table(labels, [(0, 0.9, box) for box in boxes]).get_outcome(OperatingPoint(0.25, 0.5)).misses
    issues = find_definite_issues(labels, IMAGE_SIZES, BoxIoU())
    causes = attribute_misses(issues, np.isin(np.arange(len(labels)), misses), 0.5)
    assert ["model" if cause == NO_INDEX else ISSUE_NAMES[cause] for cause in causes[misses]] == expected
    assert (np.delete(causes, misses) == NO_INDEX).all()


@pytest.mark.parametrize(
    ("detections", "expected"),
    [
        ([], []),
        ([(0, 0.9, BOX)], []),
        ([(0, 0.9, [60, 60, 90, 90])], [(NO_INDEX, "missing")]),
        ([(0, 0.4, [60, 60, 90, 90])], []),
        ([(1, 0.9, BOX)], [(0, "wrong class")]),
        ([(1, 0.9, BOX), (0, 0.1, BOX)], [(0, "wrong class")]),
        ([(1, 0.9, BOX), (0, 0.6, BOX)], []),
        ([(1, 0.9, [20, 20, 40, 40])], []),
        ([(0, 0.9, [20, 20, 40, 40])], [(0, "loose box")]),
        ([(0, 0.9, [15, 15, 45, 45])], [(0, "loose box")]),
        ([(0, 0.9, [20, 20, 40, 40]), (0, 0.8, BOX)], []),
        ([(0, 0.6, [60, 60, 90, 90]), (1, 0.9, BOX)], [(0, "wrong class"), (NO_INDEX, "missing")]),
    ],
)
def test_suspected_issues_one_label_returns_expected_issues(detections, expected):
    assert list_issues(get_suspected_issues(make_labels(BOX), *detections)) == expected


def test_suspected_issues_missing_label_uses_class_and_box_of_detection():
    issues = get_suspected_issues(make_labels(BOX), (1, 0.9, [11, 10, 50, 50]), (1, 0.8, [60, 60, 90, 90]))
    assert (issues.cls.tolist(), issues.score.tolist(), issues.related_rows.tolist()) == ([0, 1], [0.9, 0.8], [0, 1])
    assert issues.boxes.tolist() == [BOX, [60, 60, 90, 90]]
    assert list_issues(get_suspected_issues(make_labels(), (0, 0.9, BOX))) == [(NO_INDEX, "missing")]


def test_suspected_issues_ignored_or_duplicate_labels_are_skipped():
    crowd = replace(make_labels([0, 0, 100, 100], ignored=[True]), crowd=np.array([True]))
    assert list_issues(get_suspected_issues(crowd, (0, 0.9, BOX), (1, 0.9, BOX))) == []
    assert list_issues(get_suspected_issues(make_labels(BOX, BOX), (1, 0.9, BOX))) == []


@pytest.mark.parametrize(
    ("path", "split", "similarity"),
    [
        ("coco-val2014-100/instances_val2014_100.json", "val", BoxIoU()),
        ("dota8", "train", BoxIoU()),
        ("dota8", "train", rotated.RotatedIoU()),
        ("screws", "train", BoxIoU()),
    ],
)
def test_definite_issues_public_datasets_have_none(shared, path, split, similarity):
    dataset = load_dataset(shared / path, split)
    labels = convert_labels(dataset, similarity.geometry)
    assert list_issues(find_definite_issues(labels, dataset.sizes, similarity)) == []
