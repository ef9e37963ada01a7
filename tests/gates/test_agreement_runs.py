"""Datasets without labels: the agreement gates in real pytest runs, and the errors of everything that needs labels."""

import json

import pytest

from pytest_detgate import DetgateError, evaluate
from pytest_detgate.gates.markers import MARKERS, InputKind
from tests.support.agreement import CANDIDATE, NO_DETECTIONS, REFERENCE, write_images
from tests.support.datasets import LABELS, make_scripted_detector, write_yolo_dataset

REFERENCE_SOURCE = f"""
    def deployed(image):
        return {REFERENCE!r}[image[0, 0, 0]]

"""
REPORT_METHODS = "counts precision recall f1 map map50 escape_rate overkill_rate count_error false_positives_per_image"
REPORT_TABLES = "per_image per_class misses false_positives confusion label_issues"


@pytest.fixture
def unlabeled_project(project):
    write_images(project.path / "production")
    project.write_ini("detgate_data = production")
    project.write_detections(CANDIDATE)
    return project


def write_test_per_marker(project, *markers):
    tests = (f"    @pytest.mark.{marker}\n    def test_{index}(): ...\n" for index, marker in enumerate(markers))
    project.write_tests(REFERENCE_SOURCE + "".join(tests))


@pytest.mark.parametrize("flags", [[], ["-n2"]], ids=["plain", "xdist"])
def test_agreement_gates_with_reference_appear_in_every_report(unlabeled_project, flags):
    write_test_per_marker(
        unlabeled_project,
        "min_agreement(0.9, cls='*', reference=deployed)",
        "min_agreement(0.5, reference=deployed)",
        "max_score_shift(0.1, reference=deployed)",
        "max_score_shift(0.2, by='folder', reference=deployed)",
    )
    report_flags = ["--detgate-html=r.html", "--detgate-json=r.json", "--detgate-markdown=r.md", "--detgate-csv=r.csv"]
    result = unlabeled_project.run(*flags, "--junitxml=r.xml", *report_flags)
    result.assert_outcomes(passed=2, failed=2)
    assert 'agreement of "washer" is 0.000' in result.flat_text
    assert 'also agreement of "nut": 0.400' in result.flat_text
    for name in ("r.html", "r.json", "r.md", "r.xml"):
        assert "score shift is 0.115" in (unlabeled_project.path / name).read_text("utf-8"), name
    assert "night/d.png" in (unlabeled_project.path / "r.csv").read_text("utf-8")
    assert "NaN" not in json.dumps(json.loads((unlabeled_project.path / "r.json").read_text("utf-8")))


@pytest.mark.parametrize("data_path", ["production", "data/data.yaml"])
def test_agreement_gates_with_baseline_detect_changes(unlabeled_project, data_path):
    project = unlabeled_project
    project.write_ini(f"detgate_data = {data_path}")
    project.write_detections(REFERENCE)
    write_test_per_marker(project, "min_agreement(0.9)", "max_score_shift(0.1)", "min_agreement(0.9, cls='nut')")
    project.run("--detgate-update-baseline").assert_outcomes(passed=3)
    project.run().assert_outcomes(passed=3)
    project.write_detections(CANDIDATE)
    result = project.run()
    result.assert_outcomes(failed=3)
    assert "agreement is 0.500" in result.flat_text
    assert "score shift is 0.115" in result.flat_text
    project.write_detections(NO_DETECTIONS)
    result = project.run()
    result.assert_outcomes(failed=2, errors=1)
    assert "against the baseline: 8 lost" in result.flat_text


def test_min_agreement_under_condition_applies_it_to_both_models(unlabeled_project):
    unlabeled_project.write_tests(
        REFERENCE_SOURCE
        + """
    def to_second_image(image):
        return image * 0 + 1

    @pytest.mark.min_agreement(1, under=to_second_image, reference=deployed)
    def test_it(): ...
    """
    )
    result = unlabeled_project.run()
    result.assert_outcomes(failed=1)
    assert "agreement (under to_second_image) is 0.667 (8 of 12 detections matched)" in result.flat_text


def test_label_based_gates_without_labels_raise(unlabeled_project):
    markers = [f"{name}(1)" for name, marker in MARKERS.items() if marker.input_kind is InputKind.VIEW]
    markers += ["no_regression(reference=deployed)", "max_lost(1, reference=deployed)"]
    write_test_per_marker(unlabeled_project, *markers)
    result = unlabeled_project.run("-v")
    result.assert_outcomes(errors=len(markers))
    assert result.flat_text.count("has no labels, so") >= len(markers)


def test_label_based_report_members_without_labels_raise(tmp_path):
    report = evaluate(make_scripted_detector(REFERENCE), write_images(tmp_path / "images"))
    for name in [*REPORT_METHODS.split(), "best_conf", "weak_slices", "to_dict"]:
        with pytest.raises(DetgateError, match="has no labels"):
            getattr(report, name)()
    for name in REPORT_TABLES.split():
        with pytest.raises(DetgateError, match="has no labels"):
            getattr(report, name)
    for name, argument in (("by", "folder"), ("compare", report)):
        with pytest.raises(DetgateError, match="has no labels"):
            getattr(report, name)(argument)
    assert report.detections["outcome"].tolist() == ["no labels"] * 8
    report.to_html(tmp_path / "report.html")
    assert "day/a.png" in (tmp_path / "report.html").read_text("utf-8")


def test_compare_with_empty_labels_lists_gone_false_positives(tmp_path):
    data = write_yolo_dataset(tmp_path, {name: [] for name in LABELS})
    before, after = (evaluate(make_scripted_detector(detections), data) for detections in (REFERENCE, NO_DETECTIONS))
    comparison = after.compare(before)
    assert repr(comparison) == "<Comparison: 0 lost, 0 gained, 0 new false positives, 8 gone>"
    assert len(comparison.gone_false_positives) == 8
