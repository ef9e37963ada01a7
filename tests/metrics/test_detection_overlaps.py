"""Detections without area, such as boxes that are clipped at the image's edge, in comparisons of two models."""

import numpy as np
import pytest

from pytest_detgate import Model, evaluate
from tests.support.agreement import get_value, pair_reports, write_images
from tests.support.datasets import DETECTIONS, HEIGHT, WIDTH, make_scripted_detector

LINE, POINT = (WIDTH, 10, WIDTH, 40), (50, 60, 50, 60)
EMPTY_MASK, FULL_MASK = np.zeros((HEIGHT, WIDTH), bool), np.ones((HEIGHT, WIDTH), bool)


def make_corners(x1, y1, x2, y2):
    return [(x1, y1), (x2, y2), (x2, y2), (x1, y1)]


def make_keypoints(*box):
    return np.linspace(box[:2], box[2:], 17)


def evaluate_shape(dataset, geometry, shape, score=0.9):
    return evaluate(Model(make_scripted_detector([[("bolt", score, shape)], [], [], []]), geometry=geometry), dataset)


@pytest.mark.parametrize("iou", [0.5, 1])
@pytest.mark.parametrize(
    ("geometry", "shape", "other_shape"),
    [
        ("box", LINE, (WIDTH, 50, WIDTH, 80)),
        ("box", POINT, (52, 60, 52, 60)),
        ("mask", EMPTY_MASK, FULL_MASK),
        ("obb", make_corners(*LINE), make_corners(WIDTH, 50, WIDTH, 80)),
        ("obb", make_corners(10, 10, 40, 40), [(10, 10), (40, 10), (40, 40), (10, 40)]),
        ("keypoints", make_keypoints(*LINE), make_keypoints(*LINE)[::-1]),
    ],
)
def test_agreement_with_empty_shape_matches_only_the_same_shape(tmp_path, geometry, shape, other_shape, iou):
    dataset = write_images(tmp_path)
    reference = evaluate_shape(dataset, geometry, shape)
    pair = pair_reports(reference, evaluate_shape(dataset, geometry, shape, score=0.7))
    assert (get_value(pair, iou=iou), get_value(pair, "max_score_shift", iou=iou)) == (1, 0.2)
    assert get_value(pair_reports(reference, evaluate_shape(dataset, geometry, other_shape)), iou=iou) == 0


@pytest.mark.parametrize(("geometry", "make_shape"), [("box", lambda *box: box), ("keypoints", make_keypoints)])
def test_agreement_with_empty_box_tolerates_rounding_errors(tmp_path, geometry, make_shape):
    dataset = write_images(tmp_path)
    boxes = LINE, (WIDTH - 0.001, 10.001, WIDTH, 40)
    assert get_value(pair_reports(*(evaluate_shape(dataset, geometry, make_shape(*box)) for box in boxes))) == 1


def test_compare_with_same_empty_box_has_no_new_false_positive(data):
    before, after = (evaluate_shape(data, "box", LINE) for _ in range(2))
    assert repr(after.compare(before)) == "<Comparison: 0 lost, 0 gained, 0 new false positives, 0 gone>"
    assert len(evaluate_shape(data, "box", POINT).compare(before).new_false_positives) == 1


def test_agreement_gates_with_empty_boxes_pass_against_own_baseline(project):
    project.write_detections([*DETECTIONS[:3], [("nut", 0.55, LINE), ("nut", 0.6, POINT)]])
    project.write_gate("min_agreement(1.0)", "max_score_shift(0)")
    project.run("--detgate-update-baseline").assert_outcomes(passed=1)
    project.run().assert_outcomes(passed=1)
