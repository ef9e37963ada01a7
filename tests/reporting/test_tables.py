"""The wording of gate rows and change tables, which the terminal, Markdown and HTML reports share."""

import html

import pytest

from tests.support.datasets import DETECTIONS, make_box, write_yolo_dataset
from tests.support.html_report import read_payload


def run_all_formats(project, *flags):
    """Return the result, and the text of the terminal, Markdown and HTML reports."""
    result = project.run("--detgate-markdown=r.md", "--detgate-html=r.html", *flags)
    return result, [
        result.flat_text,
        *(html.unescape((project.path / name).read_text()) for name in ("r.md", "r.html")),
    ]


@pytest.mark.parametrize("flags", [[], ["-q"]])
def test_gate_row_within_noise_explains_pass_and_comparisons(project, flags):
    boxes = [(0, make_box(0)), (1, make_box(1))]
    write_yolo_dataset(project.path / "many", {f"{index}.png": boxes for index in range(20)})
    detections = [[(cls, 0.9, box) for cls, box in boxes]] * 20
    project.write_ini("detgate_data = many")
    project.write_detections(detections)
    project.write_gate("no_regression(['recall', 'f1'], alpha=0.05)")
    project.run("--detgate-update-baseline").assert_outcomes(passed=1)
    project.write_detections([detections[0][1:], *detections[1:]])
    result, texts = run_all_formats(project, *flags)
    result.assert_outcomes(passed=1)
    for text in texts:
        assert "passes because the change is within noise: not significant at alpha=0.05" in text
        assert "worst of 6 comparisons (recall and F1; 2 classes and overall)" in text


def test_gate_row_of_sliced_comparison_counts_slices(project):
    project.write_gate("max_lost(0, by='folder')")
    project.run("--detgate-update-baseline").assert_outcomes(passed=1)
    output = project.run().flat_text
    assert "worst of 2 comparisons (2 slices)" in output
    assert "within noise" not in output


@pytest.mark.parametrize("marker", ["max_lost(0, reference=other)", "min_agreement(1, reference=other)"])
def test_reference_model_is_not_called_baseline(project, marker):
    project.write_detections([DETECTIONS[0][1:], *DETECTIONS[1:]])
    project.write_tests(f"""
        def other(image): return {DETECTIONS!r}[image[0, 0, 0]]

        @pytest.mark.{marker}
        def test_gate(): ...
    """)
    result, (terminal, markdown, page) = run_all_formats(project)
    result.assert_outcomes(failed=1)
    for text in (terminal.partition("= FAILURES =")[2], markdown, page.partition("<body>")[2].partition("<script")[0]):
        assert "Changes from the reference other" in text
        assert "baseline" not in text.replace(project.path.name, "").lower()
    panes = read_payload(project.path / "r.html")["galleries"]["gate-1"]["images"][0]["panes"]
    assert [pane["title"] for pane in panes] == ["Reference", "Candidate"]
