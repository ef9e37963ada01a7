"""The HTML report in headless Chromium."""

import re
from html import escape

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect

import pytest_detgate
from pytest_detgate.reporting import gallery_schema
from tests.support.datasets import DETECTIONS, make_box, write_file, write_random_coco
from tests.support.html_report import (
    get_captions,
    get_image_names,
    get_part_selector,
    get_visible_texts,
    select_kind,
    use_random_dataset,
    use_saved_predictions,
)

PHONE_VIEWPORT = {"width": 390, "height": 800}


@pytest.fixture
def regressed_project(project):
    """A project in which the first bolt of day/a.png, a true positive of the baseline, scores below conf."""
    project.write_gate("max_lost(0)")
    project.run("--detgate-update-baseline")
    project.write_detections([[("bolt", 0.2, make_box(0)), *DETECTIONS[0][1:]], *DETECTIONS[1:]])
    return project


def get_link_totals(page, selector):
    """Click each link at `selector`, and return its number with the M of the resulting "N of M objects shown"."""
    return page.evaluate(
        """(selector) => [...document.querySelectorAll(selector)].map((link) => {
            link.click();
            const status = document.querySelector("#images-1 [data-part=status]").textContent;
            const numbers = [link.textContent, status.match(/of (.*?) object/)[1]];
            return numbers.map((text) => parseInt(text.replace(",", "")));
        })""",
        selector,
    )


def test_gallery_filters_select_matching_objects(project, open_report):
    project.write_gate("min_recall(0.9)")
    page = open_report(project)
    assert "1 of 1 gates failed" in page.inner_text("h1")
    assert get_image_names(page) == ["night/c.png", "night/d.png"]
    assert page.inner_text(get_part_selector("status")) == "4 of 4 objects shown."
    select_kind(page, "false positive: background")
    assert get_image_names(page) == ["night/d.png"]
    page.select_option(get_part_selector("class"), "bolt")
    assert get_image_names(page) == []
    select_kind(page, "miss: low score")
    assert get_captions(page) == ["bolt miss: low score (0.1)"]
    page.click(get_part_selector("clear"))
    assert get_image_names(page) == ["night/c.png", "night/d.png"]


def test_count_links_with_small_budget_show_same_total(project, open_report, monkeypatch):
    monkeypatch.setitem(
        gallery_schema.BUDGET_TIERS, "images", {1: gallery_schema.Budget(thumbnails=5, annotations=300)}
    )
    use_random_dataset(project, image_count=120, class_count=23)
    project.write_gate("min_recall(0.1)")
    page = open_report(project)
    counts = "[aria-label^=Classes] :is(tr:first-child, tr:last-child) td:nth-child(-n+5) a"
    cells = ".confusion tr:is(:nth-child(-n+2), :nth-last-child(-n+2)) a"
    for selector in (counts, cells, "dd a[href^='#images']"):
        pairs = get_link_totals(page, selector)
        assert len(pairs) > 7
        assert [total for _, total in pairs] == [number for number, _ in pairs]


def test_wrong_class_filter_includes_low_score_misses(project, open_report):
    box = [10, 10, 30, 30]
    labels = [(0, 0, box), (1, 0, box)]
    use_saved_predictions(project, labels, [(0, 1, box, 0.9), (1, 1, box, 0.8), (1, 0, box, 0.1)])
    project.write_gate("min_recall(0.5)")
    page = open_report(project)
    assert get_link_totals(page, ".confusion .incorrect a") == [[2, 2]]
    page.click(get_part_selector("clear"))
    select_kind(page, "miss: wrong class")
    assert get_captions(page) == [
        "kind 0 miss: wrong class (kind 1)",
        "kind 0 miss: low score (0.1), and wrong class (kind 1)",
    ]
    assert "counts 1 of them under another cause" in page.inner_text(get_part_selector("status"))


def test_search_finds_images_beyond_budget(project, open_report, monkeypatch):
    monkeypatch.setitem(gallery_schema.BUDGET_TIERS, "images", {1: gallery_schema.Budget(thumbnails=1, annotations=1)})
    project.write_gate("min_recall(0.1)")
    page = open_report(project)
    assert (
        page.inner_text(get_part_selector("status")) == "3 of 4 objects shown. The rest exceed the report's size limit."
    )
    page.fill(get_part_selector("name"), "DAY/")
    expect(page.locator(get_part_selector("status"))).to_have_text("2 of 2 matching images shown.")
    assert (
        get_visible_texts(page, ".placeholder p")[0]
        == "3 true positives, 0 missed, 0 false positives. Not drawn: the report reached its size limit."
    )
    page.click("[aria-label^=Images] >> text=night/d.png")
    assert get_image_names(page) == ["night/d.png"]


def test_image_names_in_messages_and_tables_open_viewer(project, open_report):
    project.write_gate("min_recall(0.9)")
    page = open_report(project)
    for container, name in (("pre", "night/c.png"), ("[aria-label^=Images]", "day/b.png")):
        page.click(f"{container} a:text-is('{name}')")
        assert page.inner_text("dialog code") == name
        page.keyboard.press("Escape")
        assert not page.is_visible("dialog")


def test_url_fragment_restores_view_state(project, open_report):
    project.write_gate("min_recall(0.9)", "min_precision(0.9)")
    page = open_report(project)
    page.click("summary:has-text('precision')")
    gate = "#" + page.get_attribute("details[open] .panel", "id")
    page.select_option(get_part_selector("class", gate), "nut")
    page.click(f"{gate} button.frames")

    linked = open_report(project, fragment="#" + page.url.split("#")[1], run=False)
    assert linked.inner_text("dialog code") == "night/d.png"
    linked.click(get_part_selector("close", "dialog"))
    assert get_image_names(linked, gate) == ["night/d.png"]

    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()
    page.go_back()
    expect(page.locator(f"{gate} .card code")).to_have_text(["night/c.png", "night/d.png"])


def test_gate_expanded_by_browser_is_initialized(project, open_report):
    project.write_gate("min_recall(0.9)", "min_precision(0.9)")
    page = open_report(project)
    page.evaluate("location.hash = '#gate-2'; document.querySelector('details').open = true")
    expect(page.locator("#gates details[open]:has(pre a):has(button.frames)")).to_have_count(2)


def test_invalid_url_fragment_is_ignored(project, open_report):
    project.write_gate("min_recall(0.9)")
    project.run("--detgate-html=r.html")
    for fragment in ("#%zz", "#images-1?cell=99-x&class=%22&object=9", "#images-1-curves?conf=x&class=gone&image=a"):
        assert open_report(project, fragment=fragment, run=False).is_visible(get_part_selector("readout", "main"))


def test_curves_of_every_class_match_report(project, open_report):
    use_random_dataset(project, image_count=200, class_count=80, write_images=False)
    project.write_gate("min_recall(0.1)")
    page, curves = open_report(project), "#images-1-curves"
    report = pytest_detgate.evaluate(
        None, project.path / "set/labels.json", predictions=project.path / "set/results.json"
    )
    assert page.locator(f"{get_part_selector('class', curves)} option").count() == 81

    def assert_readout(cls, conf):
        metrics = f"precision {report.precision(cls, conf=conf):.3f}, recall {report.recall(cls, conf=conf):.3f}"
        assert page.inner_text(get_part_selector("readout", curves)).startswith(f"At conf > {conf}: {metrics}")

    page.press(get_part_selector("slider", curves), "ArrowRight")
    assert_readout(None, 0.26)
    assert page.inner_text(".setting") == 'detgate_conf = "0.26"'
    page.select_option(get_part_selector("class", curves), "kind 77")
    page.fill(get_part_selector("conf", curves), "0.433")
    page.keyboard.press("Enter")
    assert_readout("kind 77", 0.433)
    assert page.inner_text(".setting") == 'detgate_class_conf = ["kind 77 = 0.433"]'
    grid = page.locator(f"{get_part_selector('conf-plot', curves)} .grid").first.bounding_box()
    page.mouse.move(grid["x"] + 0.7 * grid["width"], grid["y"] + 50)
    assert_readout("kind 77", 0.7)
    page.click(get_part_selector("best-f1", curves))
    assert f"F1 {report.f1('kind 77', conf=report.best_conf('kind 77')):.3f}" in page.inner_text(
        get_part_selector("readout", curves)
    )


def test_viewer_keyboard_shortcuts_zoom_toggle_and_navigate(project, open_report):
    project.write_gate("min_recall(0.9)", "min_precision(0.9)")
    page = open_report(project)
    page.press("summary:has-text('precision')", "Enter")
    page.press("details[open] button.frames", "Enter")
    assert page.inner_text("dialog code") == "night/c.png"
    box = page.locator("dialog g[data-kind='false positive']")
    width = box.bounding_box()["width"]
    page.keyboard.press("+")
    assert box.bounding_box()["width"] > 1.4 * width
    page.keyboard.press("b")
    assert not box.is_visible()
    page.keyboard.press("ArrowRight")
    assert [page.inner_text(get_part_selector(name, "dialog")) for name in ("name", "position")] == [
        "night/d.png",
        "2 of 2",
    ]
    page.keyboard.press("Escape")
    assert not page.is_visible("dialog")


def test_viewer_stays_open_when_name_is_selected(project, open_report):
    project.write_gate("min_recall(0.9)")
    page = open_report(project, fragment="#images-1?image=night/c.png")
    name = page.locator("dialog code").bounding_box()
    page.mouse.move(name["x"], name["y"] + 5)
    page.mouse.down()
    page.mouse.move(name["x"] + 300, name["y"] + 5)
    page.mouse.up()
    assert page.is_visible("dialog")
    assert page.evaluate("getSelection().toString()") == "night/c.png"


def test_viewer_with_crowded_image_separates_tags_and_highlights(project, open_report):
    labels = [(0, 0, [10 * column, 10 * row, 9, 9]) for row in range(15) for column in range(20)]
    use_saved_predictions(project, labels, [(*label, 0.9) for label in labels[::2]], size=(600, 400))
    project.write_gate("min_recall(0.9)")
    page = open_report(project, fragment="#gate-1?image=i0.png")
    tags = page.evaluate("[...document.querySelectorAll('dialog text')].map((tag) => tag.getBoundingClientRect())")
    assert len(tags) > 20
    for index, a in enumerate(tags):
        assert all(
            a["right"] <= b["left"] or b["right"] <= a["left"] or abs(a["y"] - b["y"]) > 12 for b in tags[:index]
        )

    caption = page.locator("dialog li").nth(11)
    caption.hover()
    assert page.locator("dialog text").all_text_contents() == ["12 kind 0"]
    undimmed = "[...document.querySelectorAll('dialog g[data-kind]')].filter((g) => getComputedStyle(g).opacity > 0.5)"
    assert page.evaluate(f"{undimmed}.map((g) => g.firstChild.getAttribute('d'))") == ["M30 10H39V19H30Z"]
    caption.click()
    box = page.locator("dialog g.highlighted").bounding_box()
    assert box["width"] > 100

    page.mouse.move(box["x"] + 50, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 20, box["y"] + 50)
    page.mouse.up()
    page.mouse.click(box["x"] + 20, box["y"] + 50)
    assert page.inner_text("dialog li.highlighted i") == "12"
    assert page.locator("dialog g.highlighted").bounding_box()["x"] == pytest.approx(box["x"] - 30, abs=1)
    page.mouse.wheel(0, 200)
    page.wait_for_function(
        f"() => document.querySelector('dialog g.highlighted').getBoundingClientRect().width < {box['width'] - 9}"
    )


def test_small_object_in_4k_image_is_shown_at_full_resolution(project, open_report):
    use_saved_predictions(project, [(0, 0, [2000, 1000, 24, 24])], [(0, 0, [0, 0, 9, 9], 0.1)], size=(3840, 2160))
    image = np.full((2160, 3840), 128, np.uint8)
    image[1000:1024, 2000:2024] = np.tile([0, 0, 255, 255], 6)  # Stripes, which downscaling averages to gray.
    write_file(project.path / "set/i0.png", cv2.imencode(".png", image)[1].tobytes())
    project.write_gate("min_recall(0.9)")
    page = open_report(project)

    def measure_center_contrast(selector):
        pixels = cv2.imdecode(np.frombuffer(page.locator(selector).screenshot(), np.uint8), 0)
        row, column = (side // 2 for side in pixels.shape)
        return np.ptp(pixels[row, column - 7 : column + 7])

    assert measure_center_contrast("#gate-1 .crop") > 150
    page.click("#gate-1 .captions button")
    assert measure_center_contrast("dialog .frame") > 150


def test_lost_object_under_filter_is_selected_in_both_panes(regressed_project, open_report):
    page = open_report(regressed_project)
    select_kind(page, "lost: low score", "#gate-1")
    before, after = page.locator("#gate-1 .frame").all()
    assert before.bounding_box()["y"] == after.bounding_box()["y"]
    kinds = [pane.locator("g[data-kind]:not(.context)").get_attribute("data-kind") for pane in (before, after)]
    assert kinds == ["true positive", "lost"]
    assert get_captions(page, "#gate-1") == ["bolt lost: low score (0.2)\nBaseline: bolt true positive: score 0.90"]


def test_change_table_with_passing_gate_links_to_objects(project, open_report):
    project.write_gate("max_lost(0)")
    project.run("--detgate-update-baseline")
    project.write_detections([*DETECTIONS[:2], [("bolt", 0.7, make_box(0))], DETECTIONS[3]])
    page = open_report(project)
    page.click("[aria-label^=Change] a:text-is('bolt')")
    assert get_captions(page, "#changes-1") == ["bolt gained: score 0.70\nBaseline: bolt miss: low score (0.1)"]


def test_layout_on_phone_fits_viewport(regressed_project, open_report):
    page = open_report(regressed_project, viewport=PHONE_VIEWPORT)
    assert page.evaluate(
        "[document.documentElement, document.querySelector('pre')].map((e) => e.scrollWidth - e.clientWidth)"
    ) == [0, 0]
    for panel in ("#gate-1", "#images-1"):
        card_width = page.locator(f"{panel} .background").first.bounding_box()["width"]
        page.click(f"{panel} button.frames")
        assert card_width < page.locator("dialog .background").first.bounding_box()["width"] <= PHONE_VIEWPORT["width"]
        page.click(get_part_selector("close", "dialog"))


def test_report_without_javascript_shows_static_content(regressed_project, open_report):
    page = open_report(regressed_project, java_script_enabled=False)
    assert "lost objects: 1" in page.inner_text("#gates pre")
    assert get_visible_texts(page, "#gates li") == ["bolt lost: low score (0.2)"]
    assert [use.bounding_box()["width"] > 200 for use in page.locator("#gates use").all()] == [True, True]
    assert page.locator("#gates .frame g[data-kind]:not(.context)").count() == 2
    assert page.is_visible(".confusion") and page.is_visible("[aria-label^=Classes]")
    assert get_visible_texts(page, ":is(select, input, button)") == []


def test_unsafe_names_are_escaped(unsafe_names_project, open_report):
    page = open_report(unsafe_names_project, viewport=PHONE_VIEWPORT)
    assert '<img src=x onerror="alert(1)">' in page.inner_text("main")
    for link in page.locator("[aria-label^=Classes] tbody tr:not(:first-child) th a").all():
        link.click()
        assert len(get_image_names(page)) == 5
    page.click("summary")
    for link in page.locator("details[open] pre a").all():
        link.click()
        assert page.inner_text("dialog code") == link.inner_text()
        page.keyboard.press("Escape")
    assert page.locator("details[open] pre a").count() >= 3
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]


def test_report_without_image_files_draws_annotations(project, open_report):
    (project.path / "conftest.py").unlink()
    write_random_coco(project.path, 1)
    project.write_gate("min_map(1)")
    page = open_report(project, "--detgate-data=labels.json", "--detgate-predictions=results.json")
    assert page.locator("image").count() == 0
    assert all(
        page.locator(selector).count() for selector in (".confusion", ".plots polyline", ".card g[data-kind=miss]")
    )
    assert re.search("No thumbnail", page.inner_text("#images-1 .card"))


@pytest.mark.parametrize("source", ["src", "srcdoc"])
def test_report_in_sandboxed_iframe_is_interactive(project, browser, source):
    project.write_gate("min_recall(0.9)")
    project.run("--detgate-html=r.html")
    value = "r.html" if source == "src" else escape((project.path / "r.html").read_text())
    outer = write_file(
        project.path / "outer.html", f'<iframe sandbox="allow-scripts" width=900 height=600 {source}="{value}">'
    )
    with browser.new_page() as page:
        page.goto(outer.as_uri())
        frame = page.frame_locator("iframe")
        frame.locator("body.ready pre a").click()
        expect(frame.locator("dialog code")).to_have_text("night/c.png")
