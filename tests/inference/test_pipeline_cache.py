import os
import shutil
import sqlite3
import subprocess
import sys

import cv2
import pytest
import torch

from pytest_detgate import evaluate
from pytest_detgate.conditions import blur
from pytest_detgate.inference import pipeline
from pytest_detgate.inference.backends.ultralytics import backend, detector, forward_pass
from pytest_detgate.inference.loader import InputImage
from tests.support.datasets import TRAYS_DATA, TRAYS_WEIGHTS, write_file
from tests.support.oracles import get_per_image_counts

pytestmark = pytest.mark.torch


class Workspace:
    """A directory with a model, six example images and a cache."""

    def __init__(self, directory, monkeypatch):
        self.directory, self._results = directory, []
        for name in ("images", "labels"):
            shutil.copytree(TRAYS_DATA.parent / name / "val/night", directory / "data" / name / "val")
        shutil.copy(TRAYS_DATA, directory / "data")
        shutil.copy(TRAYS_WEIGHTS, directory / "m.pt")
        convert = backend.convert_ultralytics_results
        monkeypatch.setattr(
            backend, "convert_ultralytics_results", lambda *args: self._results.append(1) or convert(*args)
        )

    def count_inferences(self, condition=None, **settings):
        """Evaluate the model, and return the number of images that it ran on."""
        self._results.clear()
        settings.setdefault("cache_dir", self.directory / "cache")
        self.report = evaluate(self.directory / "m.pt", self.directory / "data", **settings)
        if condition:
            self.report.under(condition)
        return len(self._results)

    def add_image(self):
        first_path = min((self.directory / "data/images/val").iterdir())
        cv2.imwrite(str(first_path.with_name("new.bmp")), cv2.imread(str(first_path))[::-1])
        return first_path.with_name("new.bmp")


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A workspace whose cache is already filled."""
    workspace = Workspace(tmp_path / "a", monkeypatch)
    assert workspace.count_inferences() == 6
    return workspace


def test_cache_new_checkout_label_or_threshold_runs_nothing(workspace, tmp_path):
    scores = workspace.report.table.detections.score
    workspace.directory = shutil.copytree(workspace.directory, tmp_path / "b", copy_function=shutil.copyfile)
    assert workspace.count_inferences() == 0
    assert workspace.report.table.detections.score.tobytes() == scores.tobytes()
    write_file(workspace.directory / "data/labels/val/tray_003.txt", "")
    assert workspace.count_inferences(conf=0.5, match_iou=0.7, workers=3, class_map={"nut": "washer"}) == 0
    assert workspace.report.per_image["labels"][0] == 0


def test_cache_new_or_modified_image_runs_only_that_image(workspace):
    path = workspace.add_image()
    assert workspace.count_inferences() == 1
    stat_result = path.stat()
    write_file(path, path.read_bytes()[:-1] + b"\x01")
    os.utime(path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    assert workspace.count_inferences() == 1


@pytest.mark.parametrize(
    "setting",
    [{"imgsz": 256}, {"nms_iou": 0.5}, {"device": "cpu"}, {"predict_args": {"max_det": 99}}, {"engine": "native"}],
)
def test_cache_predict_setting_has_separate_entry(workspace, setting):
    assert [workspace.count_inferences(**settings) for settings in (setting, setting, {})] == [6, 0, 0]


def test_cache_new_weights_or_library_version_runs_all_images(workspace, monkeypatch):
    checkpoint = torch.load(TRAYS_WEIGHTS, weights_only=False)
    next(checkpoint["model"].parameters()).data *= 1.01
    torch.save(checkpoint, workspace.directory / "m.pt")
    assert workspace.count_inferences() == 6
    monkeypatch.setattr(detector, "get_package_versions", lambda *packages: {"torch": "99"})
    assert workspace.count_inferences() == 6


def test_cache_conditions_stores_only_built_in_ones(workspace):
    conditions = (blur(1), blur(1), blur(2), abs, abs)
    assert [workspace.count_inferences(condition) for condition in conditions] == [6, 0, 6, 6, 6]


def test_cache_corrupt_file_recomputes_same_results(workspace):
    expected = get_per_image_counts(workspace.report)
    (path,) = (workspace.directory / "cache").iterdir()
    with sqlite3.connect(path) as database:
        key, value = database.execute("SELECT * FROM entries WHERE key != 'info'").fetchone()
        database.execute("UPDATE entries SET value = ? WHERE key = ?", (value[:40] + b"\1\2\3\4" + value[44:], key))
    database.close()
    assert workspace.count_inferences() == 1
    for content in (path.read_bytes()[:5000], b"invalid" * 999):
        write_file(path, content)
        assert (workspace.count_inferences(), workspace.count_inferences()) == (6, 0)
        assert get_per_image_counts(workspace.report) == expected


def test_cache_unwritable_recomputes_without_error(workspace, monkeypatch):
    assert workspace.count_inferences(cache_dir=workspace.directory / "m.pt/cache") == 6
    connect = sqlite3.connect

    def connect_to_full_disk(*args, **kwargs):
        database = connect(*args, **kwargs)
        database.execute("PRAGMA max_page_count = 2")
        return database

    monkeypatch.setattr(sqlite3, "connect", connect_to_full_disk)
    assert [workspace.count_inferences(imgsz=size) for size in (256, 256, None)] == [6, 6, 0]


def test_cache_interrupted_run_resumes(workspace, monkeypatch):
    load = InputImage.load

    def interrupt_at_fifth_image(image):
        if image.index == 4:
            raise KeyboardInterrupt
        return load(image)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(InputImage, "load", interrupt_at_fifth_image)
        workspace.count_inferences(imgsz=256)
    assert workspace.count_inferences(imgsz=256) == 2


def test_cache_over_size_limit_evicts_oldest_file(workspace, monkeypatch):
    (oldest_path,) = (workspace.directory / "cache").iterdir()
    monkeypatch.setattr(pipeline, "MAX_CACHE_BYTES", oldest_path.stat().st_size * 1.9)
    workspace.count_inferences(nms_iou=0.69)
    assert (oldest_path.exists(), workspace.count_inferences(nms_iou=0.69)) == (False, 0)


def test_cache_eviction_keeps_unrelated_files(workspace, monkeypatch):
    unrelated_path = write_file(workspace.directory / "cache/detections-2026.sqlite", b"user" * 99)
    monkeypatch.setattr(pipeline, "MAX_CACHE_BYTES", 1)
    workspace.count_inferences(nms_iou=0.69)
    assert list(unrelated_path.parent.iterdir()) == [unrelated_path]


def test_cache_mixed_engines_reports_counts_by_engine(workspace, monkeypatch):
    workspace.add_image()
    monkeypatch.setattr(forward_pass, "MIN_PIXELS_FOR_EXPORT", 1)
    workspace.count_inferences()
    assert workspace.report.info.engine == "ONNX Runtime (1 image run), torch (6 cached)"
    workspace.count_inferences()
    assert workspace.report.info.engine == "ONNX Runtime (1 cached), torch (6 cached)"


def test_cache_concurrent_processes_agree_and_fill_it(workspace):
    script = "import pytest_detgate as d; print(d.evaluate('m.pt', 'data', cache_dir='new').counts())"
    processes = [
        subprocess.Popen([sys.executable, "-c", script], cwd=workspace.directory, stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    assert [process.communicate()[0].splitlines()[-1] for process in processes] == [str(workspace.report.counts())] * 2
    assert workspace.count_inferences(cache_dir=workspace.directory / "new") == 0
