"""The terminal, Markdown, JSON and CSV reports, and the checks on their paths."""

import csv
import json
import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from pytest_detgate.reporting.terminal import get_display_width
from tests.support.datasets import make_box, write_file, write_yolo_dataset


def get_summary_lines(result):
    return re.search(r"(?s)= detgate =+\n(.*?)\n==", result.text)[1].splitlines()


def test_terminal_summary_shows_tables_and_gates(project):
    project.write_gate("min_recall(0.75, cls='*')")
    project.run().stdout.re_match_lines(
        [
            r"model +detect, callable \(4 images run\)",
            r"data +data/data.yaml \(val\): 4 images, 7 labels",
            "match +boxes at conf > 0.25, IoU >= 0.5",
            r"bolt +5 +4 +1 +1 +0.800 +\S+ +0.800 +\S+ +0.800",
            "image +labels +detections +tp +fp +fn",
            "night/c.png +2 +1 +0 +1 +2",
            r"total \(4 images\) +7 +7 +5 +2 +2",
            r'  pass  recall of "bolt" +0.800 +>= 0.75 +\+0.050',
            '  FAIL  recall of "nut" +0.500 +>= 0.75 +-0.250',
            "1 of 2 gates failed",
        ]
    )


@pytest.mark.parametrize(("table", "rows"), [("worst", 30), ("all", 40), ("none", 0)])
def test_table_setting_limits_image_rows(project, table, rows):
    write_yolo_dataset(project.path / "many", {f"{number}.png": [(0, make_box(0))] for number in range(40)})
    project.write_detections([[]] * 40)
    project.write_gate("min_labels(1)")
    result = project.run("--detgate-data=many", f"--detgate-table={table}")
    assert sum(".png" in line for line in get_summary_lines(result)) == rows


def test_terminal_summary_escapes_and_aligns_unsafe_names(unsafe_names_project):
    result = unsafe_names_project.run()
    assert "\x1b" not in result.text
    lines = get_summary_lines(result)
    assert all(get_display_width(line) <= 80 for line in lines if not re.fullmatch(r"\S+png", line))
    assert len({get_display_width(line) for line in lines if re.search(r" 3 +3 +1 +2 +2$", line)}) == 1
    assert sum(bool(re.search(r"x[12]x", line)) for line in lines) >= 2


def test_report_files_of_failing_run_agree(project, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(write_file(project.path / "step.md", "earlier\n")))
    project.write_gate("min_recall(0.9, cls='bolt')")
    files = [f"--detgate-{kind}=new/r.{kind}" for kind in ("json", "csv", "markdown")]
    project.run(*files, "--junitxml=new/r.xml", "--no-summary", "-W", "error").assert_outcomes(failed=1)
    text = {kind: (project.path / f"new/r.{kind}").read_text() for kind in ("json", "csv", "markdown", "xml")}
    report = json.loads(text["json"], parse_constant=pytest.fail)
    (gate,), (evaluation,) = report["gates"], report["evaluations"]
    assert (report["version"], report["passed"]) == (1, False)
    assert (gate["value"], gate["limit"], gate["passed"]) == (0.8, 0.9, False)
    assert evaluation["classes"][2]["recall"] is None
    assert list(csv.DictReader(text["csv"].splitlines())) == [
        {key: str(value) for key, value in row.items()} for row in evaluation["images"]
    ]
    assert '| recall of "bolt" | FAIL | 0.800 | &gt;= 0.9 | -0.100 |' in text["markdown"]
    assert (project.path / "step.md").read_text() == "earlier\n\n" + text["markdown"]
    assert [node.get("value") for node in ElementTree.fromstring(text["xml"]).iter("property")] == ["0.8", "0.9"]


def test_reports_after_evaluation_error_show_failure(project):
    project.write_gate("min_recall(0.1, cls='blot')")
    project.run("--detgate-markdown=r.md", "--detgate-html=r.html")
    assert "FAILED" in (project.path / "r.md").read_text()
    assert "Did you mean" in (project.path / "r.html").read_text()


def test_markdown_and_csv_escape_unsafe_names(unsafe_names_project):
    unsafe_names_project.run("--detgate-markdown=r.md", "--detgate-csv=r.csv", "--junitxml=r.xml")
    page = MarkdownIt("commonmark").enable("table").render((unsafe_names_project.path / "r.md").read_text())
    assert not re.search("<(img|b|em|a)[ >]|\x1b", page)
    assert '<td style="text-align:left">a|b `c` \\x1b[31m*d*</td>' in page
    assert "@me" not in re.sub(r"(?s)<pre>.*?</pre>", "", page)
    assert "'=1+1.png,3" in (unsafe_names_project.path / "r.csv").read_text()
    assert ElementTree.parse(unsafe_names_project.path / "r.xml").find(".//failure") is not None


def test_reports_accept_non_unicode_file_name(project):
    for kind, suffix in (("images", "png"), ("labels", "txt")):
        directory = project.path / "data" / kind / "val/night"
        (directory / f"c.{suffix}").rename(directory / f"c\udcff.{suffix}")
    project.write_gate("no_regression")
    project.run("--detgate-update-baseline").assert_outcomes(passed=1)
    project.write_gate("no_regression", "min_recall(1)")
    project.run("--detgate-html=r.html", "--detgate-json=r.json").assert_outcomes(failed=1)


def test_markdown_of_large_run_fits_github_comment(project):
    write_yolo_dataset(project.path / "long", {f"{'볼' * 80}{number}.png": [(0, make_box(0))] for number in range(30)})
    project.write_tests("""
        @pytest.mark.parametrize("yolo_model", [lambda image, n=n: [(0, n / 20, (0, 0, 1, 1))] for n in range(20)])
        @pytest.mark.min_recall(1)
        def test_it(): ...
    """)
    project.run("--detgate-data=long", "--detgate-markdown=r.md", "--tb=no")
    text = (project.path / "r.md").read_text("utf-8")
    assert 50_000 < len(text.encode()) < 65_536
    assert "20 of 20 gates failed" in text
    assert "omitted to fit" in text


@pytest.mark.parametrize("path", ["data", "detections.json/r.json", "data/data.yaml"])
def test_unwritable_report_path_fails_before_inference(project, path):
    project.write_gate("min_recall(0)")
    result = project.run(f"--detgate-json={path}")
    assert (result.ret != 0, project.call_count) == (True, 0)
    assert "Choose another path" in result.flat_text


@pytest.mark.parametrize("directory", ["data", "link"])
def test_rejected_report_path_keeps_its_content(project, directory):
    (project.path / "link").symlink_to("data")
    project.write_gate("min_recall(0)")
    dataset = project.path / "data" / "data.yaml"
    before = dataset.read_bytes()
    result = project.run(f"--detgate-json={directory}/data.yaml", "--detgate-markdown=r.md")
    assert dataset.read_bytes() == before
    assert "would overwrite" in result.flat_text
    assert "would overwrite" in (project.path / "r.md").read_text("utf-8")
