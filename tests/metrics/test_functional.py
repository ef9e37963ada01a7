import numpy as np
import pytest

from pytest_detgate import DetgateError, iou, match, precision_recall
from pytest_detgate.metrics import matching
from pytest_detgate.metrics.counts import CountColumns
from pytest_detgate.metrics.definitions import F1
from tests.support.oracles import count_matches

BOX = (40, 40, 140, 120)


@pytest.mark.parametrize(
    ("other", "expected"),
    [((60, 50, 160, 130), 0.538), ((100, 80, 200, 160), 0.111), (BOX, 1), ((200, 150, 250, 200), 0)],
)
def test_iou_known_boxes_returns_expected_value(other, expected):
    assert round(iou(BOX, other), 3) == round(iou(other, BOX), 3) == expected


def test_iou_empty_union_returns_zero():
    assert iou((5, 5, 5, 5), (5, 5, 5, 5)) == 0


@pytest.mark.parametrize("box", [(1, 2, 3), (5, 5, 1, 9), (0, 0, float("nan"), 1)])
def test_iou_invalid_box_raises(box):
    with pytest.raises(DetgateError, match="not a box"):
        iou(BOX, box)


def test_f1_high_precision_and_low_recall_is_low():
    counts = CountColumns(*np.array([[1], [0], [99], [0], [0]]))
    assert round(F1.compute_from_terms(F1.compute_terms(counts))[0], 4) == 0.0198


def test_match_duplicate_detection_is_false_positive():
    assert match([("a", 0.9, BOX), ("a", 0.8, BOX)], [("a", BOX)]) == (1, 1, 0)


def test_match_wrong_class_is_false_positive_and_miss():
    assert match([("b", 0.9, BOX)], [("a", BOX)]) == (0, 1, 1)


def test_match_iou_at_threshold_and_zero_score_is_true_positive():
    assert match([(0, 0.0, (0, 0, 10, 5))], [(0, (0, 0, 10, 10))]) == (1, 0, 0)


def test_match_empty_input_counts_other_side_as_errors():
    assert (match([], []), match([], [(0, BOX)]), match([(0, 1, BOX)], [])) == ((0, 0, 0), (0, 0, 1), (0, 1, 0))


@pytest.mark.parametrize("seed", range(150))
def test_match_random_boxes_equals_sequential_loop(seed, monkeypatch):
    monkeypatch.setattr(matching, "CANDIDATE_BATCH_SIZE", 16)
    monkeypatch.setattr(matching, "MAX_SWEEP_RANGE", [0, 3, 256][seed % 3])
    monkeypatch.setattr(matching, "DETECTION_BATCH_SIZE", 7 + seed % 40)
    rng = np.random.default_rng(seed)
    scale, offset = rng.choice([0.125, 1, 64, 2**19]), rng.choice([-6, 0])

    def generate_box():
        origin = rng.integers(0, 7, 2) + offset
        return tuple(np.concatenate([origin, origin + rng.integers(0, 7, 2)]) * scale)

    detections = [(rng.integers(2), rng.integers(4) / 4, generate_box()) for _ in range(rng.integers(40))]
    labels = [(rng.integers(2), generate_box()) for _ in range(rng.integers(30))]
    threshold = rng.choice([0, 0.05, 0.25, 0.5, 0.75, 1])
    assert match(detections, labels, threshold) == count_matches(detections, labels, threshold)


def test_precision_recall_counts_duplicates_and_ignores_unmatched_detections():
    ious = [[0.9, 0.8, 0, 0], [0, 0, 0.7, 0], [0, 0, 0.5, 0]]
    assert precision_recall(ious, "aab", "aabb") == (2 / 3, 2 / 3)
    assert precision_recall([], [], []) == precision_recall([], ["a"], []) == (0, 0)
    with pytest.raises(DetgateError, match=r"shape \(labels, detections\) = \(4, 3\), but got \(3, 4\)"):
        precision_recall(ious, "aabb", "aab")
