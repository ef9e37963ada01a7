import pickle
import threading

import numpy as np
import pytest

from pytest_detgate import load_dataset
from pytest_detgate.inference.backend import Backend, ImagePrediction, LocalExecutor
from pytest_detgate.inference.loader import InputImage
from pytest_detgate.inference.pipeline import create_detector
from pytest_detgate.settings import Settings
from pytest_detgate.structures.predictions import NO_DETECTIONS
from tests.support.datasets import write_image


def list_input_images(dataset):
    return [
        InputImage(index, name, dataset.get_image_source(index), None) for index, name in enumerate(dataset.image_names)
    ]


class FileNameBackend(Backend):
    """A backend that reads no pixels, and reports the images of each batch as its engine."""

    batch_size = 2

    @property
    def preprocess(self):
        return lambda image: image.source.path[-5]

    def predict(self, inputs):
        return "".join(inputs)

    def postprocess(self, inputs, output):
        return [ImagePrediction(NO_DETECTIONS, output) for _ in inputs]


@pytest.mark.parametrize(
    ("get_batch_key", "expected"),
    [
        (None, {"a": "ac", "b": "bd", "c": "ac", "d": "bd"}),
        (lambda size: (0, 0), {"a": "ab", "b": "ab", "c": "cd", "d": "cd"}),
    ],
)
def test_local_executor_mixed_sizes_batches_by_key(data, get_batch_key, expected):
    for name in ("day/b.png", "night/d.png"):
        write_image(data.parent / "images/val" / name, size=(400, 200))
    backend = FileNameBackend()
    backend.get_batch_key = get_batch_key or backend.get_batch_key
    results = LocalExecutor(backend, None, 1).run(list_input_images(load_dataset(data)))
    assert {image.name[-5]: prediction.engine for image, prediction in results} == expected


def test_callable_preprocessor_after_pickling_returns_pixels(data):
    dataset = load_dataset(data)
    with create_detector(lambda image: [], Settings({})).open_backend(4, 1) as backend:
        preprocess, image = pickle.loads(pickle.dumps((backend.preprocess, list_input_images(dataset)[2])))
    assert np.array_equal(preprocess(image), dataset[2].image())


@pytest.mark.parametrize("stream_count", [1, 2])
def test_local_executor_closed_early_cancels_images_and_joins_threads(data, stream_count):
    backend, batches, threads = FileNameBackend(), [], set(threading.enumerate())
    backend.stream_count, backend.predict = stream_count, batches.append
    results = LocalExecutor(backend, None, 2).run(list_input_images(load_dataset(data)) * 100)
    next(results)
    results.close()
    assert len(batches) < 20
    assert set(threading.enumerate()) <= threads
