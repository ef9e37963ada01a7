"""Decoded images are reused within a memory limit, and never when they could be stale."""

import gc
import sys
import threading
import weakref

import cv2
import pytest

from pytest_detgate import evaluate, load_dataset
from pytest_detgate.conditions import blur
from pytest_detgate.evaluation.evaluator import Evaluator
from pytest_detgate.inference import loader
from pytest_detgate.inference.backends.ultralytics.detector import UltralyticsDetector
from pytest_detgate.inference.model_file import ModelFile
from pytest_detgate.inference.pipeline import create_detector
from pytest_detgate.report import Report
from pytest_detgate.settings import Settings
from tests.support.datasets import (
    DETECTIONS,
    HEIGHT,
    TRAYS_WEIGHTS,
    WIDTH,
    make_scripted_detector,
    write_file,
    write_image,
)


class DecoderSpy:
    """A record of the images that OpenCV decodes."""

    def __init__(self, monkeypatch):
        self.references, self.semaphore, imdecode = [], threading.Semaphore(0), cv2.imdecode

        def record_image(*args):
            image = imdecode(*args)
            self.references.append(weakref.ref(image))
            self.semaphore.release()
            return image

        monkeypatch.setattr(cv2, "imdecode", record_image)

    def count_images_in_memory(self):
        gc.collect()
        return sum(reference() is not None for reference in self.references)


@pytest.fixture
def decoder(monkeypatch):
    return DecoderSpy(monkeypatch)


@pytest.fixture
def evaluate_in_session():
    """Like `evaluate`, but with one evaluator for all calls, as in a pytest session."""
    evaluator = Evaluator(Settings({"workers": 2}))
    return lambda model, dataset: Report(evaluator, evaluator.evaluate(model, dataset))


def test_session_condition_and_second_model_decode_images_once(data, decoder, evaluate_in_session):
    def detect_and_overwrite(image):
        detections, image[:] = DETECTIONS[image[0, 0, 0]], 0
        return detections

    assert evaluate_in_session(detect_and_overwrite, data).under(blur(1)).counts() == (5, 2, 2)
    assert evaluate_in_session(make_scripted_detector(DETECTIONS), data).counts() == (5, 2, 2)
    assert len(decoder.references) == 4


@pytest.mark.torch
def test_session_dataset_over_memory_limit_retains_no_images(data, decoder, evaluate_in_session, monkeypatch):
    monkeypatch.setattr(loader, "MAX_DECODED_BYTES", 3 * 3 * WIDTH * HEIGHT)
    evaluate_in_session(TRAYS_WEIGHTS, data).under(blur(1))
    assert decoder.count_images_in_memory() <= 1  # Ultralytics' predictor may keep its last input.
    assert len(decoder.references) == 8


def test_session_second_dataset_releases_images_of_first(data, decoder, evaluate_in_session):
    dataset = load_dataset(data)
    evaluate_in_session(lambda image: [], dataset)
    assert decoder.count_images_in_memory() == 4
    evaluate_in_session(lambda image: [], dataset[:1])
    assert decoder.count_images_in_memory() == 1


def test_session_rewritten_image_is_decoded_again(data, evaluate_in_session):
    dataset, gray_levels = load_dataset(data), []
    evaluate_in_session(lambda image: [], dataset)
    write_image(dataset[0].path, 99)
    evaluate_in_session(lambda image: gray_levels.append(image[0, 0, 0]) or [], dataset)
    assert sorted(gray_levels) == [1, 2, 3, 99]


def test_evaluate_live_report_retains_no_images(data, decoder):
    report = evaluate(make_scripted_detector(DETECTIONS), data)
    assert (report.counts(), len(decoder.references), decoder.count_images_in_memory()) == ((5, 2, 2), 4, 0)


@pytest.mark.parametrize(
    ("config", "guessed_size", "is_reusable"),
    [("yolo11n.yaml", (128, 128), True), ("yolo11n.yaml", (96, 96), False), ("yolov8n-rtdetr.yaml", (128, 128), False)],
)
def test_prefetch_downscaled_images_give_same_detections(
    untrained, three_shapes, tmp_path, monkeypatch, config, guessed_size, is_reusable
):
    for index in range(12):
        write_file(tmp_path / f"images/val/{index}.png", three_shapes[index % 3].path.read_bytes())
        write_file(tmp_path / f"labels/val/{index}.txt", "0 0.5 0.5 0.2 0.2")
    expected = evaluate(untrained(config), tmp_path, workers=1).table.detections
    decoder, open_backend, switch_interval = (
        DecoderSpy(monkeypatch),
        UltralyticsDetector.open_backend,
        sys.getswitchinterval(),
    )

    def open_backend_after_prefetch(*args):
        assert all(decoder.semaphore.acquire(timeout=60) for _ in range(12))
        return open_backend(*args)

    monkeypatch.setattr(loader, "MAX_DECODED_BYTES", 800_000)  # The images fit only when they are downscaled.
    monkeypatch.setattr(UltralyticsDetector, "guess_input_size", lambda self: guessed_size)
    monkeypatch.setattr(UltralyticsDetector, "open_backend", open_backend_after_prefetch)
    report = evaluate(untrained(config), tmp_path, workers=2)
    assert report.table.detections.boxes.tobytes() == expected.boxes.tobytes()
    assert report.info.engine == "torch (12 images run)"
    # Verification against predict() decodes one image of each shape again, and at most one more.
    assert (len(decoder.references) <= 12 + 4) == is_reusable
    assert sys.getswitchinterval() == pytest.approx(switch_interval, rel=0.01)


def test_guess_input_size_checkpoint_or_export_returns_stored_size(export):
    paths = TRAYS_WEIGHTS, export(imgsz=(256, 320)), export(format="openvino", imgsz=(256, 320))
    sizes = [create_detector(ModelFile(path), Settings({})).guess_input_size() for path in paths]
    assert sizes == [(320, 320), (256, 320), (256, 320)]
