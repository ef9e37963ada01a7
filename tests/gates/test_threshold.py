"""Threshold gates: `certainty=`, image-level metrics and ignored labels."""

import json

import pytest

from tests.support.datasets import make_box, write_coco_files, write_yolo_dataset


@pytest.fixture
def error_free_project(project):
    """59 images with one detected bolt each, and 59 images with no labels or detections."""
    labels = {f"{index:03}.png": [(0, make_box(0))] if index < 59 else [] for index in range(118)}
    write_yolo_dataset(project.path / "many", labels)
    project.write_ini("detgate_data = many")
    project.write_detections([[("bolt", 0.9, make_box(0))]] * 59 + [[]] * 59)
    return project


@pytest.mark.parametrize(
    "marker", ["min_recall(0.95", "min_precision(0.95", "max_escape_rate(0.05", "max_overkill_rate(0.05"]
)
def test_certainty_passes_with_59_correct_samples_and_fails_with_58(error_free_project, marker):
    project = error_free_project
    project.write_gate(f"{marker}, certainty=0.95)")
    project.run().assert_outcomes(passed=1)
    project.write_gate(f"{marker}, certainty=0.95, images=lambda sample: sample.name not in ('000.png', '117.png'))")
    result = project.run()
    result.assert_outcomes(failed=1)
    assert "1 more correct sample, each in its own image, would be enough" in result.flat_text
    assert "it takes 59 in total" in result.flat_text


def test_certainty_value_equals_lower_end_of_reported_interval(project):
    project.write_gate("min_recall(0, certainty=0.975)", "min_precision(0, cls='bolt', certainty=0.975)")
    project.run("--detgate-json=r.json").assert_outcomes(passed=1)
    report = json.loads((project.path / "r.json").read_text())
    (evaluation,) = report["evaluations"]
    expected = [evaluation["overall"]["recall_interval"][0], evaluation["classes"][0]["precision_interval"][0]]
    assert [gate["value"] for gate in report["gates"]] == pytest.approx(expected)


def test_image_level_failure_names_images_and_suggests_conf(project):
    project.write_gate("max_escape_rate(0.1, conf=0.35)", "max_overkill_rate(0.1, cls='nut')", "max_count_error(0.25)")
    project.run().stdout.fnmatch_lines(
        [
            "escape rate is 0.333 (1 of 3 bad images not flagged), above 0.1: 1 fewer escape needed  ?conf > 0.35?",
            "  night/c.png  2 missed",
            "  conf=0.2 would meet this gate, with overkill rate 1.000 instead of 1.000",
            'overkill rate of "nut" is 0.500 (1 of 2 good images flagged), above 0.1: 1 fewer flagged image needed*',
            "  night/d.png  1 false positive",
            "  conf=0.6 would meet this gate, with escape rate 0.500 instead of 0.500",
            "count error is 0.500 (off by 2 over 4 images), above 0.25: 1 fewer miscounted object needed*",
        ]
    )


def test_image_level_metrics_without_gate_are_not_in_summary(project):
    project.write_gate("min_recall(0)")
    assert "escape" not in project.run().text.partition("= detgate =")[2]


def test_image_level_limit_above_one_is_valid_only_for_counts(project):
    project.write_gate("max_count_error(1.5)", "max_false_positives_per_image(0.5)", "max_escape_rate(0)")
    project.run().assert_outcomes(passed=1)
    project.write_gate("max_escape_rate(5)")
    assert "write 0.05 for 5%" in project.run().flat_text


def test_min_recall_with_ignored_label_notes_its_count(project):
    (project.path / "conftest.py").unlink()
    label = {"image_id": 1, "category_id": 1, "bbox": list(make_box(0))}
    labels = [label, label | {"image_id": 2}, label | {"iscrowd": 1}]
    write_coco_files(project.path, [1, 2], labels, [label | {"score": 1}])
    project.write_gate("min_recall(0.5)")
    result = project.run("--detgate-data=labels.json", "--detgate-predictions=results.json")
    assert "1 ignored label not counted" in result.flat_text
