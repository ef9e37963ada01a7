"""The content of the HTML report, read without a browser."""

import re
from collections import Counter

import numpy as np
import pytest

import pytest_detgate
from pytest_detgate.reporting import gallery_schema
from pytest_detgate.reporting.html import page
from tests.support.datasets import write_file
from tests.support.html_report import read_payload, read_thumbnails, use_random_dataset


def write_report(project, *flags, subprocess=False):
    project.run("--detgate-html=r.html", *flags, subprocess=subprocess)
    return project.path / "r.html"


def list_annotations(images):
    return [annotation for image in images for pane in image["panes"] for annotation in pane["annotations"]]


def test_generator_tag_is_in_first_kilobyte(project):
    project.write_gate("min_recall(0.9)")
    assert b'<meta name="generator" content="pytest-detgate">' in write_report(project).read_bytes()[:1000]


@pytest.mark.parametrize("seed", range(3))
def test_confusion_matrix_and_group_counts_match_report(project, seed):
    use_random_dataset(project, image_count=40, class_count=4, seed=seed, write_images=False)
    project.write_gate("min_recall(0.9)")
    gallery = read_payload(write_report(project))["galleries"]["images-1"]
    directory = project.path / "set"
    report = pytest_detgate.evaluate(None, directory / "labels.json", predictions=directory / "results.json")
    assert gallery["confusion"]["counts"] == report.confusion.to_numpy().tolist()

    def get_filter_fields(item):
        return tuple(item.get(name) for name in ("kind", "cls", "cause", "secondary_cause", "cell"))

    drawn = Counter(
        get_filter_fields(annotation)
        for annotation in list_annotations(gallery["images"])
        if annotation.get("is_listed")
    )
    assert drawn == {get_filter_fields(group): group["count"] for group in gallery["groups"]}


def test_gallery_at_budget_keeps_thumbnail_of_every_class_and_cause(project, monkeypatch):
    monkeypatch.setitem(
        gallery_schema.BUDGET_TIERS, "images", {1: gallery_schema.Budget(thumbnails=40, annotations=1_500)}
    )
    use_random_dataset(project, image_count=600, class_count=80)
    project.write_gate("min_recall(0.01)")
    path = write_report(project)
    gallery, thumbnails = read_payload(path)["galleries"]["images-1"], read_thumbnails(path)
    assert len(gallery["images"]) < 300
    with_thumbnail = list_annotations(
        image for image in gallery["images"] if image["panes"][0]["thumbnail"] in thumbnails
    )
    for field in ("cls", "cause"):
        expected = {
            (group["kind"], group.get(field)) for group in gallery["groups"] if group["kind"] != "true positive"
        }
        assert expected <= {(annotation["kind"], annotation.get(field)) for annotation in with_thumbnail}


def test_page_over_size_limit_drops_thumbnails(project, monkeypatch):
    use_random_dataset(project, image_count=60, class_count=3)
    project.write_gate("min_recall(0.9)")
    size = write_report(project).stat().st_size
    monkeypatch.setattr(page, "MAX_BYTES", size - 5_000)
    monkeypatch.setattr(page, "MIN_THUMBNAIL_BYTES", 0)
    path = write_report(project)
    assert path.stat().st_size <= size - 5_000
    assert 10 < len(read_thumbnails(path)) < 60


@pytest.mark.slow
def test_page_under_xdist_is_identical(project):
    """There are more gates than get a budget, so the workers build more galleries than the report keeps."""
    use_random_dataset(project, image_count=300, class_count=35)
    project.write_tests(
        "".join(f"@pytest.mark.min_f1(1, cls='kind {n % 35}')\ndef test_{n}(): ...\n" for n in range(70))
    )
    single_process = write_report(project).read_bytes()
    assert sum(name.startswith("gate") for name in read_payload(project.path / "r.html")["galleries"]) == 60
    assert write_report(project, "-n2").read_bytes() == single_process


def test_thumbnail_under_condition_shows_degraded_image(project):
    project.write_detections([[]] * 256)
    project.write_gate("min_recall(1, under=lambda image: 255 - image)")
    path = write_report(project)
    galleries, thumbnails = read_payload(path)["galleries"], read_thumbnails(path)
    for name, inverted in (("images-1", False), ("gate-1", True), ("condition-1", True)):
        levels = [thumbnails[image["panes"][0]["thumbnail"]].mean() for image in galleries[name]["images"]]
        assert [level > 200 for level in levels] == [inverted] * 3


def test_corrupt_image_loses_only_its_thumbnail(project):
    use_random_dataset(project, image_count=3, class_count=2)
    corrupt = project.path / "set/i1.png"
    write_file(corrupt, corrupt.read_bytes()[:60])
    project.write_gate("min_recall(1)")
    assert len(read_thumbnails(write_report(project))) == 2


def test_mask_is_drawn_as_outline(project):
    use_random_dataset(project, image_count=1, class_count=1)
    labels, results = project.path / "set/labels.json", project.path / "set/results.json"
    triangle = '"segmentation": [[10, 10, 90, 10, 10, 90]], "bbox": [10, 10, 80, 80]'
    for path in (labels, results):
        write_file(path, re.sub(r'"bbox": \[[^]]*]', triangle, path.read_text()))
    project.write_gate("min_recall(1)")
    path = write_report(project, "--detgate-geometry=mask", subprocess=True)
    annotation = list_annotations(read_payload(path)["galleries"]["images-1"]["images"])[0]
    corners = np.array(annotation["outline"].strip("MZ").split(), float).reshape(-1, 2)
    assert np.abs(np.array(sorted(corners.tolist())) - [[10, 10], [10, 90], [90, 10]]).max() <= 2
