"""A model that detects nothing has no false positives, which is not evidence of its quality."""

import json

import pytest

from tests.support.agreement import NO_DETECTIONS
from tests.support.datasets import LABELS, make_box, write_file, write_yolo_dataset

ONLY_LOW_SCORES = [[("bolt", 0.01, make_box(0))], [], [], []]
FALSE_POSITIVE_MARKERS = [
    "max_false_positives(0)",
    "max_false_positives(0, images='night/d.png')",
    "max_false_positives(0, cls='*', by='folder')",
    "max_false_positives_per_image(0)",
    "max_overkill_rate(0)",
    "max_overkill_rate(0.99, certainty=0.9)",
]


def write_gates(project, markers):
    tests = (f"@pytest.mark.{marker}\ndef test_{index}(): ...\n" for index, marker in enumerate(markers))
    project.write_tests("".join(tests))


@pytest.mark.parametrize("detections", [NO_DETECTIONS, ONLY_LOW_SCORES])
def test_false_positive_gates_without_detections_are_errors(project, detections):
    project.write_detections(detections)
    write_gates(project, [*FALSE_POSITIVE_MARKERS, "min_recall(0.1)", "min_precision(0.01)"])
    result = project.run("--detgate-json=r.json", "--detgate-html=r.html", "--detgate-markdown=r.md")
    result.assert_outcomes(errors=len(FALSE_POSITIVE_MARKERS), failed=2)
    assert "detect has no detections at conf > 0.25 in data/data.yaml (val), which has 7 labels" in result.flat_text
    assert not json.loads((project.path / "r.json").read_text())["passed"]


def test_false_positive_gates_with_empty_predictions_file_are_errors(project):
    (project.path / "conftest.py").unlink()
    write_file(project.path / "results.json", "[]")
    write_gates(project, FALSE_POSITIVE_MARKERS)
    result = project.run("--detgate-predictions=results.json")
    result.assert_outcomes(errors=len(FALSE_POSITIVE_MARKERS))
    assert "results.json has no detections" in result.flat_text


def test_no_regression_on_false_positive_metrics_without_detections_is_error(project):
    metrics = ["fp", "false_positives_per_image", "overkill_rate"]
    write_gates(project, [f"no_regression({metric!r}, tolerance=0.9)" for metric in metrics])
    project.run("--detgate-update-baseline").assert_outcomes(passed=len(metrics))
    project.write_detections(NO_DETECTIONS)
    result = project.run()
    result.assert_outcomes(errors=len(metrics))
    assert "detect has no detections" in result.flat_text


def test_false_positive_gates_with_detections_elsewhere_pass(project):
    project.write_detections([[("bolt", 0.6, make_box(0))], [], [], []])
    keywords = ["images='night/*'", "cls='nut'", "conf=0.9"]
    write_gates(project, [f"max_false_positives(0, {keyword})" for keyword in keywords])
    project.run().assert_outcomes(passed=len(keywords))


def test_false_positive_gates_on_background_dataset_without_detections_pass(project):
    write_yolo_dataset(project.path / "data", dict.fromkeys(LABELS, ()))
    project.write_detections(NO_DETECTIONS)
    write_gates(project, ["max_false_positives(0)", "max_false_positives_per_image(0)", "max_overkill_rate(0)"])
    project.run().assert_outcomes(passed=3)
