"""`no_regression`, and its noise rule with `alpha` and `max_fall`."""

import json

import numpy as np
import pytest

from pytest_detgate import DetgateError, evaluate, load_dataset
from pytest_detgate.baselines.pairing import EvaluationPair
from pytest_detgate.gates.dispatch import evaluate_gate
from pytest_detgate.gates.spec import GateContext, parse_marker
from pytest_detgate.metrics.definitions import METRICS
from pytest_detgate.reporting.failures import format_message
from pytest_detgate.structures.columns import Detections, Labels
from tests.support.agreement import pair_reports
from tests.support.datasets import DETECTIONS, make_box, make_scripted_detector, write_yolo_dataset
from tests.support.simulation import ViewPair, build_dataset, build_view, is_gate_failing, simulate_models

UPDATE = "--detgate-update-baseline"


def make_gate(*args, **kwargs):
    return parse_marker("no_regression", args, {"alpha": 0.05} | kwargs)


def run_gate(gate, views):
    return evaluate_gate(gate, GateContext(pair=EvaluationPair(*views, "simulated")))


def make_views(label_count, detected_before, detected_after, false_positive_count=0, labels_per_image=1):
    """Return two models that detect the given indices of class 0's labels, and all 100 labels of class 1.

    The second model also has `false_positive_count` false positives of class 0.
    """
    indices = np.arange(label_count + 100)
    image = np.where(indices < label_count, indices // labels_per_image, indices)
    boxes = np.array([make_box(index) for index in indices])
    labels = Labels.from_boxes(image, indices >= label_count, boxes)
    dataset, views = build_dataset(labels, len(indices), 2), []
    for detected, count in ((detected_before, 0), (detected_after, false_positive_count)):
        rows = np.array([*detected, *range(label_count, len(indices))])
        true_positives = Detections.from_boxes(image[rows], labels.cls[rows], 0.9 - rows / 10_000, boxes[rows])
        false_positives = Detections.from_boxes(
            label_count + np.arange(count), [0] * count, [0.95] * count, [make_box(-9)] * count
        )
        views.append(build_view(dataset, true_positives.concatenate(false_positives)))
    return ViewPair(*views)


@pytest.mark.parametrize("metric", ["recall", "f1", "map", "map50", "fn", "escape_rate"])
@pytest.mark.parametrize(
    ("label_count", "detected_count", "passed", "note"),
    [
        (16, 15, True, "not significant at alpha=0.05"),
        (3, 2, True, "not significant at alpha=0.05"),
        (16, 7, False, "more than max_fall=0.2"),
        (4, 2, False, "more than max_fall=0.2"),
        (1, 0, False, "every true positive is lost"),
    ],
)
def test_noise_rule_on_one_class_gives_expected_outcome(metric, label_count, detected_count, passed, note):
    (result,) = run_gate(make_gate(metric, cls=0), make_views(label_count, range(label_count), range(detected_count)))
    assert (result.passed, result.note[: len(note)]) == (passed, note)
    assert result.noise_alpha == (0.05 if passed else None)


def test_noise_rule_five_images_are_significant_but_five_objects_in_one_image_are_not():
    gate = make_gate("recall", cls=0)
    (result,) = run_gate(gate, make_views(50, range(50), range(45)))
    assert (result.passed, result.note) == (False, "significant at alpha=0.05 (5 images worse, 0 better)")
    assert not is_gate_failing(gate, make_views(50, range(50), range(46)))
    assert not is_gate_failing(gate, make_views(50, range(50), range(45), labels_per_image=5))
    assert is_gate_failing(gate, make_views(50, range(50), range(35), labels_per_image=5))


def test_noise_rule_max_fall_and_tolerance_are_inclusive_limits():
    views = make_views(10, range(10), range(8))
    assert not is_gate_failing(make_gate("recall"), views)
    assert is_gate_failing(make_gate("recall", max_fall=0.19), views)
    assert not is_gate_failing(make_gate("recall", max_fall=0.1, tolerance=0.2), views)
    assert not is_gate_failing(make_gate("recall", tolerance=1), make_views(10, range(10), []))
    (result,) = run_gate(make_gate("recall", cls=0), make_views(4, [0, 1, 2], [2, 3]))
    assert result.note.endswith("one object explains it")


@pytest.mark.parametrize("metric", ["precision", "f1", "map", "fp"])
def test_noise_rule_one_false_positive_passes_and_several_fail(metric):
    assert not is_gate_failing(make_gate(metric), make_views(1, [0], [0], false_positive_count=1))
    assert is_gate_failing(make_gate(metric), make_views(3, range(3), range(3), false_positive_count=4))


@pytest.mark.parametrize("metric", ["overkill_rate", "false_positives_per_image", "count_error"])
def test_noise_rule_error_metric_fails_only_on_significant_increase(metric):
    gate = make_gate(metric, cls=0)
    assert not is_gate_failing(gate, make_views(3, range(3), range(3), false_positive_count=4))
    (result,) = run_gate(gate, make_views(3, range(3), range(3), false_positive_count=5))
    assert result.note.startswith("significant")
    assert not is_gate_failing(gate, ViewPair(*reversed(make_views(3, range(3), range(3), false_positive_count=50))))


def test_noise_rule_collapse_of_one_of_80_classes_fails():
    before, _ = simulate_models(np.random.default_rng(0), 1000, 80, 0, long_tail=True)
    detections = before.table.detections
    matched_rows = before.table.get_matches(0.5).true_positives.detection_indices
    cls = int(np.flatnonzero(np.bincount(detections.cls[matched_rows]) == 12)[0])
    lost_rows = matched_rows[detections.cls[matched_rows] == cls][1:]
    after = build_view(before.info.dataset, detections.take(np.delete(np.arange(len(detections)), lost_rows)))
    failed_classes = {result.class_name for result in run_gate(make_gate(), (before, after)) if not result.passed}
    assert failed_classes - {None} == {f"kind {cls}"}


def test_noise_rule_monotonic_score_change_rarely_fails_map():
    rng, failure_count = np.random.default_rng(0), 0
    for _ in range(30):
        views = simulate_models(rng, 200, 2, 0)
        views.after.table.detections.score[:] **= 3
        failure_count += is_gate_failing(make_gate("map50", cls=None), views)
    assert failure_count <= 3


@pytest.mark.parametrize("class_count", [1, 4])
@pytest.mark.parametrize("metric", [name for name in METRICS if name != "count_error"])
@pytest.mark.slow
def test_noise_rule_further_regression_never_turns_failure_into_pass(metric, class_count):
    """This applies to each comparison. count_error is excluded, because a miss can cancel a false positive."""
    rng, new_failure_count = np.random.default_rng(class_count), 0
    for _ in range(4):
        before, after = simulate_models(rng, 40, class_count, 0, objects_per_image=2, long_tail=True)
        dataset, detections, previous_failures = before.info.dataset, after.table.detections, set()
        gate = make_gate(metric, cls="*" if metric == "overkill_rate" else [None, "*"], max_fall=rng.choice([0.2, 1]))
        if metric == "overkill_rate":  # It needs images without the class.
            dataset = build_dataset(dataset.labels, 60, class_count)
            before = build_view(dataset, before.table.detections)
        for _ in range(12):
            detections = degrade_detections(rng, dataset, detections, METRICS[metric])
            results = run_gate(gate, (before, build_view(dataset, detections)))
            failures = {result.title for result in results if not result.passed}
            assert previous_failures <= failures
            new_failure_count += len(failures - previous_failures)
            previous_failures = failures
    assert new_failure_count


def degrade_detections(rng, dataset, detections, metric):
    """Remove true positives, many of them from one image, or add false positives."""
    if metric.penalizes_misses and (not metric.penalizes_false_positives or rng.random() < 0.6):
        # A loose box is a false positive at a high IoU, so removing it may improve mAP.
        matches = build_view(dataset, detections).table.get_matches(0.95 if metric.name == "map" else 0.5)
        rows = matches.true_positives.detection_indices
        is_lost = (rng.random(len(rows)) < 0.08) | (detections.image[rows] == rng.integers(len(dataset)))
        return detections.take(np.delete(np.arange(len(detections)), rows[is_lost]))
    image_count = rng.integers(1, 4)
    image = np.sort(rng.integers(len(dataset), size=image_count)).repeat(rng.integers(1, 4))
    cls, score = rng.integers(len(dataset.names), size=len(image)), rng.uniform(0.3, 1, len(image))
    return detections.concatenate(Detections.from_boxes(image, cls, score, [make_box(-9)] * len(image)))


@pytest.mark.parametrize("seed", range(5))
def test_noise_rule_large_recall_decrease_in_any_class_fails(seed):
    rng = np.random.default_rng(seed)
    for _ in range(20):
        views = simulate_models(rng, rng.integers(5, 40), rng.integers(1, 6), rng.uniform(0, 0.3))
        before, after = (view.compute_class_counts(view.info.operating_point).tp for view in views)
        has_collapsed = (before - after >= 2) & (before - after > 0.2001 * views.before.label_counts)
        assert is_gate_failing(make_gate(), views) or not has_collapsed.any()


@pytest.fixture
def directory_views(tmp_path):
    """Ten directories of ten images, with one bolt each except in the last. `after` loses one in 0 and three in 3."""
    labels = {f"{index // 10}/{index}.png": [(0, make_box(0))] if index < 90 else [] for index in range(100)}
    dataset = load_dataset(write_yolo_dataset(tmp_path, labels))

    def evaluate_detector(indices):
        return evaluate(lambda image: [("bolt", 0.9, make_box(0))] if image[0, 0, 0] in indices else [], dataset).view

    return ViewPair(evaluate_detector(range(90)), evaluate_detector(set(range(90)) - {0, 30, 31, 32}))


def test_no_regression_by_metadata_compares_each_slice_like_separate_gates(directory_views):
    metrics = ["recall", "map", "map50"]
    results = run_gate(make_gate(metrics, cls="bolt", by="folder"), directory_views)
    expected = [
        result
        for index in range(9)
        for result in run_gate(make_gate(metrics, cls="bolt", meta={"folder": str(index)}), directory_views)
    ]
    assert len(results) == 27
    assert [(result.metric, result.before, result.after) for result in results] == [
        (result.metric, result.before, result.after) for result in expected
    ]
    assert {result.title[-10:] for result in results if not result.passed} == {"(folder=3)"}
    assert "over 27 comparisons" in results[0].note and "1 value of folder skipped" in results[0].note
    (explained,) = (result for result in results if result.evidence)
    assert explained.scope == "folder=3"
    assert "3 objects found before and missed now" in format_message(explained)


def test_no_regression_metric_undefined_in_every_slice_raises(directory_views):
    with pytest.raises(DetgateError, match='no labels of "nut"'):
        run_gate(make_gate(["recall", "fp"], cls="nut", by="folder"), directory_views)


def test_no_regression_max_fall_without_alpha_raises():
    with pytest.raises(DetgateError, match="max_fall= has no effect without alpha="):
        parse_marker("no_regression", [], {"max_fall": 0.1})


def test_no_regression_against_reference_does_not_mention_baseline(data):
    reports = [evaluate(make_scripted_detector(DETECTIONS), data, conf=conf) for conf in (0.25, 0.85)]
    gate = parse_marker("no_regression", ["recall"], {"cls": None})
    (result,) = evaluate_gate(gate, GateContext(pair=pair_reports(*reports)))
    assert "the reference at conf > 0.25" in format_message(result)
    assert "baseline" not in format_message(result)


def test_no_regression_without_alpha_notes_regression_within_noise(project):
    project.write_gate("no_regression")
    project.run(UPDATE).assert_outcomes(passed=1)
    project.write_detections([DETECTIONS[0][1:], *DETECTIONS[1:]])
    result = project.run()
    result.assert_outcomes(failed=1)
    assert "this is within noise: with alpha=0.05 the gate would pass" in result.flat_text
    project.write_detections([DETECTIONS[0][2:], *DETECTIONS[1:]])
    result = project.run()
    result.assert_outcomes(failed=1)
    assert "noise" not in result.flat_text.replace(project.path.name, "")


@pytest.mark.parametrize("metric", ["escape_rate", "overkill_rate", "count_error", "false_positives_per_image"])
def test_no_regression_image_level_metric_fails_on_increase(project, metric):
    error_free = [DETECTIONS[0], DETECTIONS[1], [("bolt", 0.9, make_box(0)), ("nut", 0.9, make_box(1))], []]
    project.write_gate(f"no_regression({metric!r})")
    project.run(UPDATE).assert_outcomes(passed=1)
    project.write_detections(error_free)
    project.run().assert_outcomes(passed=1)
    project.run(UPDATE)
    project.write_detections(DETECTIONS)
    result = project.run("--detgate-json=r.json")
    result.assert_outcomes(failed=1)
    assert "increased from 0.000 to" in result.flat_text
    assert not any(gate["at_least"] for gate in json.loads((project.path / "r.json").read_text())["gates"])
