"""The gallery of each type of gate, label issue and slice, in Chromium."""

import shutil

import numpy as np

import pytest_detgate
from pytest_detgate import Dataset
from tests.support.datasets import DETECTIONS, make_box, make_scripted_detector, write_file
from tests.support.html_report import (
    get_captions,
    get_image_names,
    get_part_selector,
    get_visible_texts,
    read_thumbnails,
    select_kind,
    use_saved_predictions,
)

BOX = [10, 10, 30, 30]


def expand_gate(page, text):
    """Expand the failed gate whose row contains `text`, and return the selector of its gallery."""
    details = page.locator("details", has=page.locator("summary", has_text=text))
    if details.get_attribute("open") is None:
        details.locator("summary").click()
    return "#" + details.locator(".panel").get_attribute("id")


def test_image_level_gates_show_failing_images(project, open_report):
    project.write_gate("max_escape_rate(0, cls='nut')", "max_overkill_rate(0, cls='nut')")
    page = open_report(project)
    for text, image, caption in [
        ("escape rate", "night/c.png", "nut miss: wrong class (bolt)"),
        ("overkill rate", "night/d.png", "nut false positive: background, score 0.55"),
    ]:
        panel = expand_gate(page, text)
        assert (get_image_names(page, panel), get_captions(page, panel)) == ([image], [caption])
        assert page.inner_text(get_part_selector("status", panel)) == "1 of 1 image shown."


def test_leaked_image_is_shown_beside_its_duplicate(project, open_report):
    data = project.path / "data"
    write_file(data / "images/train/clone.png", (data / "images/val/day/b.png").read_bytes())
    write_file(data / "labels/train/clone.txt", (data / "labels/val/day/b.txt").read_bytes())
    write_file(data / "data.yaml", (data / "data.yaml").read_text() + "train: images/train\n")
    project.write_gate("max_leaked(0)")
    for is_enabled in (True, False):
        page = open_report(project, java_script_enabled=is_enabled)
        assert get_image_names(page, "#duplicates-1") == ["day/b.png"]
        assert "Duplicate: clone.png (identical)" in page.inner_text("#duplicates-1 .card")
        original, duplicate = page.locator("#duplicates-1 use").all()
        assert original.get_attribute("href") != duplicate.get_attribute("href")
        assert original.bounding_box()["y"] == duplicate.bounding_box()["y"]
    assert project.call_count == 0


def test_label_issue_links_show_their_labels(project, open_report):
    labels = [(0, 0, BOX), (0, 0, BOX), (1, 0, BOX), (2, 1, BOX)]
    detections = [(0, 0, BOX, 0.9), (1, 1, BOX, 0.8), (2, 1, BOX, 0.9), (2, 0, [60, 60, 30, 30], 0.7)]
    use_saved_predictions(project, labels, detections)
    project.write_gate("min_recall(0.1)")
    page = open_report(project)
    for link, caption in [
        ("1 duplicate", "kind 0 label issue: duplicate"),
        ("1 wrong class", "kind 0 label issue: wrong class (the model predicts kind 1 at 0.80)"),
        ("1 missing", "kind 0 label issue: missing, score 0.70"),
    ]:
        page.click(f"dd a[href^='#labels']:text-is('{link}')")
        assert get_captions(page, "#labels-1") == [caption]
    page.click("[aria-label='Labels to check'] >> text=i1.png")
    assert page.inner_text("dialog code") == "i1.png"


def test_sliced_gate_shows_only_its_slice(project, open_report):
    project.write_detections([[], *DETECTIONS[1:]])
    project.write_gate("min_recall(0.9, images='night/*')")
    assert get_image_names(open_report(project), "#gate-1") == ["night/c.png"]


def test_custom_gate_and_unrelated_failure_are_listed(project, open_report):
    project.write_tests("""
        def test_own(detgate):
            detgate.check("size <in> MB", 12.5, at_most=10)
        def test_unrelated():
            assert False
    """)
    page = open_report(project)
    assert get_visible_texts(page, "summary.gate > span")[2:] == ["12.500", "<= 10", "-2.500"]
    assert "size <in> MB" in page.inner_text("#gates pre")
    assert "test_unrelated" in page.inner_text("h1")


def test_class_conf_applies_to_curves_and_gallery(project, open_report):
    project.write_gate("min_recall(0.1)")
    page = open_report(project, "--detgate-class-conf=bolt=0.05", fragment="#images-1-curves?class=bolt")
    assert page.inner_text(get_part_selector("readout", "main")).startswith(
        "At conf > 0.05: precision 0.833, recall 1.000"
    )
    select_kind(page, "miss")
    assert get_captions(page) == ["nut miss: wrong class (bolt)"]


def test_to_html_without_labels_shows_detections(project, open_report):
    shutil.rmtree(project.path / "data/labels")
    report = pytest_detgate.evaluate(
        make_scripted_detector([[(0, 0.9, make_box(0))], [], [], []]), project.path / "data/images/val"
    )
    report.to_html(project.path / "r.html")
    page = open_report(project, run=False)
    page.click("tfoot a >> nth=0")
    assert get_captions(page) == ["bolt detection: score 0.90"]
    assert page.locator(".confusion, .plots").count() == 0


def test_weak_slice_links_to_its_misses(project, open_report):
    detections = [(image, 0, BOX, 0.9) for image in range(40) if image >= 8]
    use_saved_predictions(project, [(image, 0, BOX) for image in range(40)], detections)
    rows = "".join(f"i{image}.png,{'<i>west' if image < 10 else 'east'}\n" for image in range(40))
    write_file(project.path / "cameras.csv", "image,camera\n" + rows)
    project.write_gate("min_recall(0.1)")
    page = open_report(project, "--detgate-metadata=cameras.csv")
    assert get_visible_texts(page, "[aria-label='Weak slices'] tbody :is(th, td)") == [
        "camera=<i>west",
        "10",
        "8",
        "0.200",
        "1.000",
    ]
    page.click("[aria-label='Weak slices'] a:text-is('8')")
    assert get_image_names(page, "#slice-1") == [f"i{image}.png" for image in range(8)]
    page.click("#slice-1 button.frames")
    assert "camera=<i>west" in page.inner_text("dialog aside")


def test_to_html_of_sliced_arrays_under_condition_shows_degraded_image(project, open_report):
    samples = [
        {"name": name, "image": np.zeros((100, 200, 3), np.uint8), "boxes": [make_box(0)], "classes": [0]}
        for name in "ab"
    ]
    report = pytest_detgate.evaluate(lambda image: [], Dataset.from_samples(samples, ["bolt"]))
    report.where(images="b").under(lambda image: 255 - image).to_html(project.path / "r.html")
    page = open_report(project, run=False)
    assert (get_image_names(page), get_captions(page)) == (["b"], ["bolt miss: not seen"])
    assert [thumbnail.mean() for thumbnail in read_thumbnails(project.path / "r.html").values()] == [255]


def test_disagreement_without_labels_shows_both_models(project, open_report):
    shutil.rmtree(project.path / "data/labels")
    project.write_ini("detgate_data = data/images/val")
    project.write_gate("min_agreement(0.9)")
    project.write_detections([[(0, 0.9, make_box(0)), (0, 0.8, make_box(1)), (0, 0.7, make_box(2))], [], [], []])
    project.run("--detgate-update-baseline")
    project.write_detections([[(0, 0.1, make_box(0)), (1, 0.8, make_box(1)), (0, 0.7, (100, 10, 130, 40))], [], [], []])
    page = open_report(project)
    assert get_captions(page, "#gate-1") == [
        "Baseline: bolt lost: score 0.90\nCandidate: bolt below conf: score 0.10",
        "Baseline: bolt changed class: score 0.80\nCandidate: nut changed class: score 0.80",
        "Baseline: bolt moved: score 0.70\nCandidate: bolt moved: score 0.70",
    ]
    assert page.inner_text(get_part_selector("status", "#gate-1")) == "3 of 3 objects shown."
    select_kind(page, "moved", "#gate-1")
    selected_counts = [
        pane.locator("g[data-kind]:not(.context)").count() for pane in page.locator("#gate-1 .frame").all()
    ]
    assert selected_counts == [1, 1]


def test_accepted_gate_shows_reason_and_objects(project, open_report):
    project.write_gate("max_lost(0)")
    project.run("--detgate-update-baseline")
    project.write_detections([DETECTIONS[0][1:], *DETECTIONS[1:]])
    page = open_report(project, "--detgate-accept=smaller <model>")
    assert get_visible_texts(page, ".status") == ["ACCEPTED"]
    assert "accepted: smaller <model>" in page.inner_text("#gates")
    assert get_captions(page, "#gate-1")[0].startswith("bolt lost: not seen")
