"""`--detgate-init`."""

import errno
import json
import os
import re
import shutil

import numpy as np
import pytest

from pytest_detgate import evaluate
from pytest_detgate.plugin import starter
from tests.support.datasets import EXAMPLE_DIRECTORY, make_box, snapshot_directory, write_file, write_yolo_dataset
from tests.support.repositories import BASE, init_repository, merge_branch
from tests.support.simulation import ViewPair, is_starter_suite_failing, simulate_models

INIT = "--detgate-init"
GENERATED_FILES = ["detgate-baseline.json", "detgate-baseline.md", "test_detector.py"]


@pytest.fixture
def saved_project(project):
    """A project whose saved predictions equal its labels."""
    (project.path / "conftest.py").unlink()
    for path in (project.path / "data/labels/val").rglob("*.txt"):
        rows = [f"{row} 0.9\n" for row in path.read_text().splitlines()]
        write_file(project.path / "predictions" / path.name, "".join(rows))
    project.write_ini("detgate_data = data/data.yaml", "detgate_predictions = predictions")
    return project


def list_generated_files(project):
    return sorted(
        path.name for pattern in ("*detgate-baseline*", "*test_detector*") for path in project.path.glob(pattern)
    )


def test_init_with_only_weights_and_data_writes_working_suite(example):
    for path in [*example.path.glob("detgate-baseline.*"), *example.path.glob("test_*.py")]:
        path.unlink()
    (example.path / "pyproject.toml").unlink()
    flags = ["--detgate-model=weights/trays.pt", "--detgate-data=dataset"]
    init_run = example.run(INIT, *flags, subprocess=True)
    assert init_run.ret == 0
    assert f"pytest {' '.join(flags)}" in init_run.outlines
    assert list_generated_files(example) == GENERATED_FILES
    example.run(*flags).assert_outcomes(passed=5)
    write_file(example.path / "pyproject.toml", re.search(r"(?s)\[tool.*?\n\n", init_run.text)[0])
    example.run().assert_outcomes(passed=5)
    example.run("--detgate-imgsz=160").assert_outcomes(failed=5)
    before = (example.path / "test_detector.py").read_text()
    assert "never overwritten" in example.run(INIT, "-n2").flat_text
    assert (example.path / "test_detector.py").read_text() == before


def test_init_baseline_equals_accepted_baseline(saved_project):
    assert saved_project.run(INIT).ret == 0
    files = [saved_project.path / name for name in GENERATED_FILES[:2]]
    contents = [file.read_bytes() for file in files]
    for file in files:
        file.unlink()
    saved_project.run("--detgate-accept=The first baseline, from --detgate-init").assert_outcomes(passed=4)
    assert [file.read_bytes() for file in files] == contents


def test_init_baseline_passes_as_new_entry_and_lists_later_gate_changes(saved_project):
    init_repository(saved_project.path)
    saved_project.run(INIT)
    first = saved_project.run(BASE)
    assert (first.ret, "new entry accepted" in first.flat_text) == (0, True)
    merge_branch(saved_project.path)
    path = saved_project.path / "test_detector.py"
    path.write_text(path.read_text().replace("tolerance=0.02", "tolerance=0.8"))
    second = saved_project.run(BASE).flat_text
    assert ("1 gate changed" in second, "accepted" in second) == (True, False)


def test_thresholds_are_just_below_lower_bounds(data):
    """With n true positives for n labels, each in its own image, the lower bound is the n-th root of 0.025."""
    write_yolo_dataset(data.parent.with_name("forty"), {f"{number}.png": [(0, make_box(0))] for number in range(40)})
    suite = starter.render_test_file(
        evaluate(lambda image: [(0, 0.9, make_box(0))], data.parent.with_name("forty")).view
    )
    assert int(100 * 0.025 ** (1 / 40)) == 91
    for metric in ("recall", "precision", "map"):
        assert f'min_{metric}(0.89, cls="bolt")  # now 1.000' in suite
    assert "no_regression(tolerance=0.02, alpha=0.05)\n" in suite


@pytest.mark.parametrize(("image_count", "class_count"), [(30, 3), (200, 20)])
@pytest.mark.slow
def test_suite_usually_passes_equal_models_and_fails_worse_ones(image_count, class_count):
    rng = np.random.default_rng(0)
    equal, worse = (
        [
            is_starter_suite_failing(simulate_models(rng, image_count, class_count, decrease, long_tail=True))
            for _ in range(run_count)
        ]
        for decrease, run_count in ((0, 30), (0.3, 3))
    )
    assert sum(equal) <= 3
    assert all(worse)


@pytest.mark.parametrize("split", ["valid", "test"])
@pytest.mark.torch
def test_suite_fails_early_checkpoint(screws, split):
    weights = (next(screws.rglob(f"yolo11n-screws{suffix}.pt")) for suffix in ("", "-early"))
    shipped, early = (evaluate(path, screws, split=split, engine="native").view for path in weights)
    assert is_starter_suite_failing(ViewPair(shipped, early))
    assert not is_starter_suite_failing(ViewPair(shipped, shipped))


def test_unsafe_class_names_are_escaped(project):
    names = ['") or __import__("os")._exit(3) #', "a\nb\\ \x1b[31m\u202e", "볼트", "*", "all classes", "1"]
    labels = {f"{number}.png": [(cls, make_box(cls % 5)) for cls in range(6) if cls or number] for number in range(30)}
    write_yolo_dataset(project.path / "odd", labels, names)
    detections = [[(cls, 0.9, box) for cls, box in rows] for rows in labels.values()]
    project.write_ini("detgate_data = odd")
    project.write_detections(detections)
    view = evaluate(lambda image: detections[image[0, 0, 0]], project.path / "odd").view
    write_file(project.path / "test_it.py", starter.render_test_file(view))
    project.run("--detgate-update-baseline", "--detgate-json=r.json").assert_outcomes(passed=8)
    gates = json.loads((project.path / "r.json").read_text())["gates"]
    assert [gate["cls"] for gate in gates if gate["metric"] == "labels"] == [None, *view.class_names]


@pytest.mark.parametrize("content", ['{"format":"pytest-detgate baseline","version":2,"entries":[]}', "notes", ""])
def test_init_keeps_existing_baseline_file(saved_project, content):
    write_file(saved_project.path / "detgate-baseline.json", content)
    assert "exists, and is left as it is" in saved_project.run(INIT, "--detgate-update-baseline").flat_text
    assert (saved_project.path / "detgate-baseline.json").read_text() == content
    assert list_generated_files(saved_project) == ["detgate-baseline.json", "test_detector.py"]


def test_init_without_true_positives_writes_nothing(saved_project):
    assert "finds none of the labels at conf > 0.95" in saved_project.run(INIT, "--detgate-conf=0.95").flat_text
    assert list_generated_files(saved_project) == []


def test_init_keeps_unrecognized_review_file(saved_project):
    write_file(saved_project.path / "detgate-baseline.md", "notes")
    assert saved_project.run(INIT).ret == pytest.ExitCode.USAGE_ERROR
    assert (saved_project.path / "detgate-baseline.md").read_text() == "notes"
    assert list_generated_files(saved_project) == ["detgate-baseline.md"]


@pytest.mark.parametrize("writable_file_count", range(3))
def test_init_on_full_disk_writes_nothing(saved_project, monkeypatch, writable_file_count):
    remaining_writes = iter(range(writable_file_count))

    def fsync(file):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    result = saved_project.run(INIT)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "were not written: No space left on device" in result.flat_text
    assert list_generated_files(saved_project) == []


def test_init_with_overridden_model_fixture_skips_baseline(saved_project):
    saved_project.pytester.makeconftest("import pytest\n@pytest.fixture\ndef yolo_model(yolo_model): return yolo_model")
    assert "overrides yolo_model" in saved_project.run(INIT).flat_text
    assert list_generated_files(saved_project) == ["test_detector.py"]


@pytest.mark.parametrize("leaked", [False, True])
def test_init_with_training_split_checks_and_gates_leaks(saved_project, leaked):
    data = saved_project.path / "data"
    image_path = data / "images/val/day/a.png" if leaked else EXAMPLE_DIRECTORY / "dataset/images/val/day/tray_000.jpg"
    shutil.copy(image_path, write_file(data / "images/train" / f"t{image_path.suffix}", b""))
    write_file(data / "labels/train/t.txt", "0 0.5 0.5 0.1 0.1")
    write_file(data / "data.yaml", (data / "data.yaml").read_text() + "train: images/train\n")
    before = snapshot_directory(data)
    expected = "Leaks: 1 of the 4 images" if leaked else "No leaks: none of the 4 images"
    assert expected in saved_project.run(INIT).flat_text
    assert snapshot_directory(data) == before
    saved_project.run().assert_outcomes(passed=5 - leaked, failed=int(leaked))


@pytest.mark.parametrize("train", ["", "train: images/gone\n"])
def test_init_without_training_images_reports_unchecked_leaks(saved_project, train):
    write_file(saved_project.path / "data/data.yaml", (saved_project.path / "data/data.yaml").read_text() + train)
    assert "Leaks were not checked" in saved_project.run(INIT).flat_text
    saved_project.run().assert_outcomes(passed=4)


def test_suggested_config_repeats_no_key_and_rejects_misspelled_marker(saved_project):
    ini = saved_project.path / "tox.ini"
    write_file(ini, ini.read_text() + "\n" + re.search(r"(?s)required_plugins.*?\n\n", saved_project.run(INIT).text)[0])
    saved_project.write_gate("slwo")
    assert "'slwo' not found in `markers`" in saved_project.run().flat_text
    (saved_project.path / "test_detector.py").unlink()
    assert "--strict-markers" not in saved_project.run(INIT).flat_text
    (saved_project.path / "test_detector.py").unlink()
    saved_project.write_ini("detgate_data = data/data.yaml", "detgate_predictions = predictions", "addopts = -ra")
    output = saved_project.run(INIT).flat_text
    assert "Add --strict-markers to addopts." in output and "addopts =" not in output
