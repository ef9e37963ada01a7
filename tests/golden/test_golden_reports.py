"""The JSON, CSV and JUnit reports, and the signatures by which earlier reports are recognized."""

import csv
import io
import json
from xml.etree import ElementTree

import pytest

PROSE_KEYS = {"message", "title", "note", "notes", "objects", "headline"}
REPORT_FLAGS = ["--detgate-json=out.json", "--detgate-csv=out.csv", "--junitxml=junit.xml"]

COMPARISON_GATES = """
    @pytest.mark.no_regression(["recall", "map"], cls="bolt")
    @pytest.mark.max_lost(0, images="day/*")
    def test_baseline(): ...
"""
OTHER_GATES = """
    @pytest.mark.min_recall(0.5)
    @pytest.mark.min_precision(0.5, cls="bolt", conf=0.4, iou=0.6)
    @pytest.mark.min_f1(0.1, cls="*")
    @pytest.mark.min_map(0.1)
    @pytest.mark.min_map50(0.1)
    @pytest.mark.min_labels(2)
    @pytest.mark.max_escape_rate(0.5)
    @pytest.mark.max_overkill_rate(0.5)
    @pytest.mark.max_count_error(3)
    @pytest.mark.max_false_positives_per_image(1)
    @pytest.mark.min_recall(0.1, certainty=0.9)
    def test_passes(): ...

    @pytest.mark.min_recall(0.9, cls="nut")
    @pytest.mark.max_false_positives(0)
    def test_fails(): ...

    @pytest.mark.xfail
    @pytest.mark.max_misses(0)
    def test_xfails(): ...

    @pytest.mark.min_recall(0.5, images="night/*")
    @pytest.mark.max_misses(9, size="small")
    @pytest.mark.min_recall(0.5, by="folder")
    @pytest.mark.max_misses(9, meta={"folder": "day"})
    @pytest.mark.max_misses(9, region=[(0, 0), (100, 0), (100, 100), (0, 100)])
    def test_slices(): ...

    @pytest.mark.min_recall(0.1, under=brightness(0.5))
    def test_condition(): ...

    @pytest.mark.no_regression("recall", cls=None, reference=shipped, alpha=0.05)
    @pytest.mark.min_agreement(0.99, reference=shipped)
    @pytest.mark.max_score_shift(0.5, reference=shipped)
    def test_reference(): ...

    @pytest.mark.max_duplicates(9)
    def test_duplicates(): ...

    def test_custom_check(detgate):
        detgate.check("weights in MB", 3.5, at_most=8)

    @pytest.mark.min_recall(0.5, cls="screw")
    def test_error(): ...

    def test_assertion(detection_report):
        assert detection_report.recall() > 1
"""


def replace_prose(value, is_prose=False):
    """Replace free text with its type. Empty text stays empty."""
    if isinstance(value, dict):
        return {key: replace_prose(item, key in PROSE_KEYS) for key, item in value.items()}
    if isinstance(value, list):
        return [replace_prose(item, is_prose) for item in value]
    return "<str>" if is_prose and isinstance(value, str) and value else value


def normalize_evaluation_ids(text):
    """Replace each evaluation id, which is opaque and differs between runs, with its index."""
    for index, evaluation in enumerate(json.loads(text)["evaluations"]):
        text = text.replace(json.dumps(evaluation["id"]), f'"<evaluation {index}>"')
    return json.loads(text)


@pytest.fixture
def regressed_project(golden_project):
    golden_project.write_model_fixture("shipped")
    golden_project.write_tests(COMPARISON_GATES)
    golden_project.run("--detgate-update-baseline").assert_outcomes(passed=1)
    golden_project.write_model_fixture("candidate")
    return golden_project


def test_reports_of_every_gate_match_golden_files(regressed_project, golden):
    regressed_project.write_tests(COMPARISON_GATES + OTHER_GATES)
    regressed_project.run(*REPORT_FLAGS)
    report = normalize_evaluation_ids(regressed_project.read("out.json"))
    golden.assert_json("report.json", replace_prose(report))
    golden.assert_text("report.csv", regressed_project.read("out.csv").replace("\r\n", "<CRLF>\n"))
    properties = {
        case.get("name"): [f"{item.get('name')} = {item.get('value')}" for item in case.iter("property")]
        for case in ElementTree.parse(regressed_project.path / "junit.xml").iter("testcase")
    }
    golden.assert_json("junit-properties.json", properties)


def test_reports_of_accepted_change_match_golden_files(regressed_project, golden):
    regressed_project.run("--detgate-accept=Fewer false positives", *REPORT_FLAGS).assert_outcomes(passed=1)
    report = normalize_evaluation_ids(regressed_project.read("out.json"))
    golden.assert_json("report-accepted.json", replace_prose(report))
    golden.assert_json("report-accepted-csv.json", list(csv.reader(io.StringIO(regressed_project.read("out.csv")))))


@pytest.mark.parametrize(
    ("report_format", "old_content"),
    [
        ("json", '{\n "format": "pytest-detgate report",\n "version": 1,\n'),
        ("html", '<!doctype html>\n<html lang="en">\n<meta name="generator" content="pytest-detgate">\n'),
        ("html", '<!doctype html>\n<html lang="en">\n<title>detgate: passed</title>\n'),
        ("markdown", "## detgate passed: 1 gate held\n"),
        ("markdown", "## detgate FAILED: 1 of 1 gate missed\n"),
        ("csv", "image,labels,detections,tp,fp,fn\r\n"),
        ("csv", "image,labels,detections,tp,fp,fn,evaluation\r\n"),
    ],
)
def test_report_of_earlier_release_is_overwritten(golden_project, report_format, old_content):
    golden_project.write_model_fixture("shipped")
    golden_project.write_tests("@pytest.mark.min_recall(0.1)\ndef test_gate(): ...")
    golden_project.write("out", f"{old_content}stale content")
    for _ in range(2):  # The second run must recognize what the first one wrote.
        result = golden_project.run(f"--detgate-{report_format}=out")
        assert result.ret == pytest.ExitCode.OK
        assert "stale content" not in golden_project.read("out")


def test_baseline_summary_of_earlier_release_is_overwritten(golden_project):
    golden_project.write_model_fixture("shipped")
    golden_project.write_tests(COMPARISON_GATES)
    signature = "<!-- Written by pytest-detgate on every update. Edits are lost, and change no verdict. -->"
    golden_project.write("detgate-baseline.md", f"{signature}\n\nstale content")
    for _ in range(2):
        assert golden_project.run("--detgate-update-baseline").ret == pytest.ExitCode.OK
        assert "stale content" not in golden_project.read("detgate-baseline.md")
        assert [path.name for path in golden_project.path.glob("*.md")] == ["detgate-baseline.md"]
