"""Gates on slices: `by=`, `meta=`, `region=` and `images=`."""

import pytest

from tests.support.datasets import DETECTIONS, write_file
from tests.support.slices import CAMERAS_CSV, LEFT_REGION, evaluate_coco


@pytest.fixture
def camera_project(project):
    write_file(project.path / "meta.csv", CAMERAS_CSV)
    project.write_ini("detgate_data = data", "detgate_metadata = meta.csv")
    return project


def test_by_checks_each_value_and_reports_skipped_values(camera_project):
    camera_project.write_gate("min_recall(0.7, cls='bolt', by='camera')")
    result = camera_project.run()
    result.assert_outcomes(failed=1)
    assert 'recall of "bolt" (camera=B) is 0.667 (2 of 3)' in result.flat_text
    assert "1 value of camera skipped, with no labels: (no value)" in result.flat_text
    assert "1 of 2 gates failed" in result.flat_text
    camera_project.write_gate("min_recall(0.1, cls='washer', by='camera')")
    assert 'No value of camera has labels of "washer"' in camera_project.run().flat_text


def test_by_value_with_only_false_positives_is_checked(camera_project):
    camera_project.write_gate("max_false_positives(0, cls='nut', by='camera')", "min_labels(1, by='camera')")
    result = camera_project.run()
    assert 'false positives of "nut" (camera=(no value)): 1, above 0' in result.flat_text
    assert "labels (camera=(no value)): 0, below 1" in result.flat_text


@pytest.mark.parametrize("keyword", ["by='camera'", "meta={'camera': 'A'}", f"region={LEFT_REGION}"])
def test_comparison_gates_with_slice_detect_regression(camera_project, keyword):
    camera_project.write_gate(f"no_regression('recall', tolerance=0.3, cls=None, {keyword})", f"max_lost(0, {keyword})")
    camera_project.run("--detgate-update-baseline").assert_outcomes(passed=1)
    camera_project.run().assert_outcomes(passed=1)
    camera_project.write_detections([DETECTIONS[0][1:], *DETECTIONS[1:]])
    assert "2 of 2 gates failed" in camera_project.run().flat_text


def test_title_with_lambda_slice_shows_its_body(project):
    project.write_gate("min_recall(1, images=lambda sample: len(sample.boxes) == 2)")
    assert "recall (images where len(sample.boxes) == 2) is 0.500" in project.run().flat_text


def test_min_recall_failure_names_weakest_slice(project):
    (project.path / "conftest.py").unlink()
    metadata = [{"camera": "west" if index < 20 else "east", "id2": index} for index in range(120)]
    report = evaluate_coco(project.path, metadata, lambda image, _: 11 <= image <= 116)
    assert report.weak_slices()[["key", "value", "misses"]].to_numpy().tolist() == [["camera", "west", 11]]
    project.write_gate("min_recall(0.95)")
    result = project.run("--detgate-data=labels.json", "--detgate-predictions=results.json")
    assert "11 of 14 misses have camera=west (recall 0.45 against 0.97)" in result.flat_text
