import itertools
import math

import numpy as np
import pytest

from pytest_detgate import evaluate
from pytest_detgate.gates.spec import parse_marker
from pytest_detgate.metrics import significance
from pytest_detgate.metrics.significance import DetectionRanking, compute_p_value, is_significant
from tests.support.datasets import write_random_coco
from tests.support.simulation import is_gate_failing, simulate_models


@pytest.mark.parametrize("seed", range(15))
def test_is_significant_few_images_equals_full_enumeration(seed):
    gains = np.random.default_rng(seed).integers(-4 - 9 * seed, 2 + seed, 11)
    sums = [np.dot(signs, gains) for signs in itertools.product((-1, 1), repeat=len(gains))]
    p_value = np.mean(np.array(sums) <= gains.sum())
    assert is_significant(gains, p_value) == (gains.sum() < 0)
    assert not is_significant(gains, p_value * 0.99)


@pytest.mark.parametrize(("image_count", "worse_count"), [(60, 34), (60, 40), (60, 52), (4000, 2010), (4000, 2170)])
def test_p_value_equal_magnitudes_equals_sign_test(image_count, worse_count):
    expected = sum(math.comb(image_count, count) for count in range(worse_count, image_count + 1)) / 2**image_count
    gains = np.repeat([-3, 3, 0], [worse_count, image_count - worse_count, 7])
    assert compute_p_value(gains) == pytest.approx(expected, rel=1e-5)


def test_p_value_additional_loss_never_increases():
    rng = np.random.default_rng(0)
    for _ in range(20):
        gains = np.append(rng.integers(-2, 3, 30), -70)
        p_values = []
        for image in rng.integers(len(gains), size=12):
            gains[image] -= rng.choice([1, 2, 40])
            p_values.append(compute_p_value(gains))
        assert np.diff(p_values).max() < 1e-13


def test_subset_ap_known_detections_equals_expected_values(report):
    # By descending score, bolts are four true positives, then a false positive and a true positive in night/c.png.
    subsets = np.array([[1, 1, 1, 1], [1, 0, 1, 0], [0, 0, 1, 1], [0, 0, 0, 1]], bool)
    ap = DetectionRanking(report.view, [0.5]).compute_subset_ap([0], report.view.label_counts, subsets)
    assert 5 * ap == pytest.approx([4 + 5 / 6, 2 + 3 / 4, 1 / 2, 0])


@pytest.mark.parametrize("metric", [("recall", "f1"), "precision", "map50", "count_error"])
@pytest.mark.slow
def test_no_regression_with_alpha_rarely_fails_equal_models_and_fails_worse_models(metric):
    gate = parse_marker("no_regression", [metric], {"alpha": 0.05, "max_fall": 1})
    rng = np.random.default_rng(0)
    assert sum(is_gate_failing(gate, simulate_models(rng, 150, 2, 0)) for _ in range(100)) <= 8
    assert all(is_gate_failing(gate, simulate_models(rng, 400, 2, 0.5)) for _ in range(5))


@pytest.mark.parametrize("seed", range(10))
def test_subset_ap_random_data_equals_sequential_loop(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(significance, "CELL_BATCH_SIZE", [100, 10**6][seed % 2])
    labels, results = write_random_coco(tmp_path, seed)
    view, ious = evaluate(None, labels, predictions=results, conf=0.25).view, [0.5, 0.75]
    table, detections, classes = view.table, view.table.detections, view.labeled_classes
    subsets = np.random.default_rng(seed).random((7, len(view.image_indices))) < 0.6
    expected = np.zeros((table.class_count, len(subsets)))
    for iou, cls, (index, subset) in itertools.product(ious, classes, enumerate(subsets)):
        matches = table.get_matches(iou)
        tp_rows, ignored_rows = set(matches.true_positives.detection_indices), set(matches.ignored_detections)
        tp_count = ranked_count = 0
        for row in np.argsort(-detections.score, kind="stable"):
            if detections.cls[row] == cls and subset[detections.image[row]] and row not in ignored_rows:
                ranked_count += 1
                if row in tp_rows:
                    tp_count += 1
                    expected[cls, index] += tp_count / ranked_count / table.label_counts[cls] / len(ious)
    ranking = DetectionRanking(view, ious)
    assert ranking.compute_subset_ap(classes, table.label_counts, subsets) == pytest.approx(expected.sum(axis=0))
    for cls in classes:
        assert ranking.compute_subset_ap([cls], table.label_counts, subsets) == pytest.approx(expected[cls])
