"""Tests of the manual's snippets, which run in a copy of the example, and of its completeness and links."""

import json
import re
import shlex

import pytest

from pytest_detgate.baselines.serialization import read_baseline
from pytest_detgate.gates.markers import MARKERS
from pytest_detgate.plugin.options import SWITCHES
from pytest_detgate.settings import SETTINGS
from tests.support.datasets import ROOT, write_file

pytestmark = pytest.mark.docs

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for pattern in ("README.md", "*/README.md", "docs/*.md")
    for path in sorted(ROOT.glob(pattern))
    if not path.parent.name.startswith(".")
}


def find_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page])


def list_anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def is_detr(block):
    return "transformers" in block or "VOC2012" in block


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(find_code_blocks(page, language) for language in ("python", "sh", "toml"))]
)
def test_page_snippets_in_example_project_run(page, cached_example):
    for index, block in enumerate(block for block in find_code_blocks(page, "python") if not is_detr(block)):
        write_file(cached_example.path / f"test_snippet_{index}.py", block)
    for block in (block for block in find_code_blocks(page, "toml") if not is_detr(block)):
        write_file(cached_example.path / "pyproject.toml", block)
    commands = [
        line for block in find_code_blocks(page, "sh") for line in block.splitlines() if line.startswith("pytest")
    ]
    for command in commands or ["pytest"]:
        result = cached_example.run(*shlex.split(command, comments=True)[1:])
        assert result.ret == ("# fails" in command), command


def test_readme_output_with_small_imgsz_matches_real_run(cached_example):
    printed = cached_example.run("--detgate-imgsz=192", "-k", "bolts").flat_text
    for line in "".join(find_code_blocks("README.md", "text")).splitlines():
        if line.strip() != "...":
            assert f" {' '.join(line.split())} " in printed


def test_getting_started_output_without_its_numbers_matches_real_run(cached_example, monkeypatch):
    def mask_numbers(text):
        return " ".join(re.sub(r"[\d.]*\d", "0", text).split())

    monkeypatch.setenv("COLUMNS", "120")
    for name in ("test_trays.py", "detgate-baseline.json", "detgate-baseline.md"):
        (cached_example.path / name).unlink()
    cached_example.run("--detgate-init")
    actual = mask_numbers((cached_example.path / "test_detector.py").read_text() + cached_example.run().text)
    blocks = [
        block for language in ("python", "text") for block in find_code_blocks("docs/getting-started.md", language)
    ]
    expected_lines = [mask_numbers(line) for line in "".join(blocks).splitlines() if line != "..."]
    assert [line for line in expected_lines if line not in actual] == []


@pytest.mark.download
@pytest.mark.torch
def test_detr_recipe_on_voc_images_passes(project, shared):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("facebook/detr-resnet-50", "model.safetensors")
    except Exception as error:
        pytest.skip(f"facebook/detr-resnet-50 cannot be fetched: {error}")
    for name in ("conftest.py", "tox.ini"):
        (project.path / name).unlink()
    source, label_count = shared / "one-set-many-formats", 0
    for labels in sorted((source / "gts/pascalvoc_format").iterdir())[::4]:  # Each image takes over a second.
        write_file(project.path / "VOC2012/Annotations" / labels.name, labels.read_bytes())
        write_file(
            project.path / f"VOC2012/JPEGImages/{labels.stem}.jpg", (source / f"images/{labels.stem}.jpg").read_bytes()
        )
        label_count += labels.read_text().count("<difficult>0<")
    for name, language in (("test_detr.py", "python"), ("pyproject.toml", "toml")):
        write_file(project.path / name, next(filter(is_detr, find_code_blocks("docs/models.md", language))))
    with pytest.MonkeyPatch.context() as patch:  # pytester moves HOME, and with it the downloaded model.
        from huggingface_hub.constants import HF_HOME

        patch.setenv("HF_HOME", HF_HOME)
        result = project.run(subprocess=True)
    result.assert_outcomes(passed=1)
    assert f"25 images, {label_count} labels" in result.flat_text
    assert "The model lacks" not in result.flat_text


def test_baseline_format_sample_when_read_has_one_image(tmp_path):
    (entry,) = read_baseline(
        write_file(tmp_path / "b.json", find_code_blocks("docs/baseline-format.md", "json")[0])
    ).entries.values()
    assert len(entry.images) == 1


def test_reference_page_for_every_marker_and_setting_has_entry():
    assert [name for name in [*MARKERS, *SETTINGS, *SWITCHES] if f"`{name}" not in PAGES["docs/reference.md"]] == []


def test_reports_page_for_every_json_field_has_entry(cached_example):
    cached_example.run("--detgate-json=r.json", "--detgate-imgsz=192")
    keys = set()
    json.loads((cached_example.path / "r.json").read_text(), object_hook=lambda fields: keys.update(fields))
    causes = set(re.findall(r"`([a-z ]+)`", PAGES["docs/metrics.md"]))
    assert [key for key in keys - causes if f"`{key}" not in PAGES["docs/reports.md"]] == []


@pytest.mark.parametrize("page", PAGES)
def test_page_links_with_or_without_anchor_resolve(page):
    def is_broken(target, anchor):
        path = (ROOT / page).parent / target if target else ROOT / page
        return not path.exists() or (anchor and anchor not in list_anchors(path))

    assert [link for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]) if is_broken(*link)] == []
