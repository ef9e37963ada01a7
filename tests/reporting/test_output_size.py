"""The output of a run is bounded, and repeats no object."""

import re

import pytest

from tests.support.datasets import DETECTIONS, write_coco_files

FIVE_TESTS = """
    @pytest.mark.min_recall(0.8, cls="*")
    def test_recall(): ...

    @pytest.mark.min_precision(0.8)
    def test_precision(): ...

    @pytest.mark.min_map50(0.9)
    def test_map(): ...

    @pytest.mark.no_regression
    def test_no_worse(): ...

    @pytest.mark.max_lost(0)
    def test_nothing_lost(): ...
"""


@pytest.mark.torch
def test_output_of_five_tests_on_screws_is_bounded(project, screws, monkeypatch):
    monkeypatch.setenv("CI", "true")
    (project.path / "conftest.py").unlink()
    project.write_ini(f"detgate_model = {screws}/yolo11n-screws.pt", f"detgate_data = {screws}/data.yaml")
    project.write_tests(FIVE_TESTS)
    project.run("--detgate-update-baseline").assert_outcomes(passed=5)
    assert len(project.run("-q").outlines) <= 15
    failed_run = project.run(f"--detgate-model={screws}/yolo11n-screws-early.pt")
    failed_run.assert_outcomes(failed=5)
    assert len(failed_run.outlines) <= 130
    objects = [line for line in failed_run.outlines if re.search(r" at \(.*\): ", line)]
    assert len(objects) == len(set(objects)) > 0


def test_quiet_summary_shows_headline_and_failed_gates(project):
    project.write_gate("min_recall(0.9)", "min_precision(0.1)")
    summary = project.run("-q").text.partition("= detgate =")[2]
    assert "FAIL  recall" in summary
    assert "1 of 2 gates failed" in summary
    assert "precision" not in summary
    assert "day/a.png" not in summary


def test_comparison_markers_have_one_row_and_list_lost_objects_once(project):
    project.write_tests("@pytest.mark.no_regression\ndef test_a(): ...\n@pytest.mark.max_lost(0)\ndef test_b(): ...")
    project.run("--detgate-update-baseline")
    project.write_detections([DETECTIONS[0][1:], *DETECTIONS[1:]])
    result = project.run("--detgate-markdown=r.md")
    markdown = (project.path / "r.md").read_text()
    assert [text.count("bolt at (5, 10, 35, 40)") for text in (result.text, markdown)] == [1, 1]
    assert result.text.count("  FAIL  ") == 2
    assert "2 of 2 gates failed" in result.text
    assert project.run("-v").text.count("  FAIL  ") == 5
    assert markdown.index("recall before") < markdown.index("Failed gates") < markdown.index("<details>")
    assert markdown.count("<details>") == markdown.count("</details>")


@pytest.mark.parametrize("marker", ["max_lost(0, cls='*')", "no_regression", "min_recall(1, cls='*')"])
def test_output_of_thousand_failing_classes_is_bounded(project, marker):
    (project.path / "conftest.py").unlink()
    labels = [{"image_id": n % 40 + 1, "category_id": 2 * n + 1, "bbox": [n % 80, 0, 9, 9]} for n in range(1203)]
    results = [label | {"score": 0.9} for label in labels]
    project.write_ini("detgate_data = labels.json", "detgate_predictions = results.json")
    project.write_gate(marker)
    write_coco_files(project.path, range(1, 41), labels, results, class_count=1203)
    project.run("--detgate-update-baseline").assert_outcomes(passed=1)
    write_coco_files(project.path, range(1, 41), labels, results[:1], class_count=1203)
    result = project.run()
    result.assert_outcomes(failed=1)
    assert len(result.outlines) < 170


def test_headline_names_unrelated_failure(project):
    project.write_tests("@pytest.mark.min_recall(0.1)\ndef test_a(): ...\ndef test_b(): assert False")
    project.run("--detgate-markdown=r.md")
    assert (
        "FAILED: 1 of 1 gates passed; 1 other test failed (test_it.py::test_b)" in (project.path / "r.md").read_text()
    )
