import sys
import threading

import numpy as np
import pytest
import supervision
import torch
from ultralytics.engine.results import Results

from pytest_detgate import DetgateError, evaluate
from tests.support.datasets import CLASS_NAMES, DETECTIONS, make_box, make_scripted_detector


def get_columns(image):
    labels, scores, boxes = zip(*DETECTIONS[image[0, 0, 0]], strict=True)
    return np.array([CLASS_NAMES.index(name) for name in labels]), np.array(scores), np.array(boxes, float)


def detect_as_results(image):
    labels, scores, boxes = get_columns(image)
    return [
        Results(
            image, "", dict(enumerate(CLASS_NAMES[::-1])), torch.tensor(np.column_stack([boxes, scores, 2 - labels]))
        )
    ]


DETECTORS = {
    "indices": lambda image: list(zip(*get_columns(image), strict=True)),
    "tensors": lambda image: zip(*map(torch.tensor, get_columns(image)), strict=True),
    "results": detect_as_results,
    "supervision": lambda image: supervision.Detections.from_ultralytics(detect_as_results(image)[0]),
    "supervision ids": lambda image: supervision.Detections(get_columns(image)[2], None, *get_columns(image)[1::-1]),
    "dict": lambda image: dict(zip(("labels", "scores", "boxes"), map(torch.tensor, get_columns(image)), strict=True)),
}


@pytest.mark.parametrize("output_format", DETECTORS)
def test_callable_any_output_format_gives_same_counts(data, output_format):
    report = evaluate(DETECTORS[output_format], data)
    assert (report.counts("bolt"), report.counts("nut")) == ((4, 1, 1), (1, 1, 1))


@pytest.mark.parametrize("output", [[], (), supervision.Detections.empty(), {"boxes": [], "scores": [], "labels": []}])
def test_callable_empty_output_counts_only_misses(data, output):
    assert evaluate(lambda image: output, data).counts() == (0, 0, 7)


@pytest.mark.torch
def test_callable_torchvision_model_reports_its_detections(data):
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3, detections_per_img=5).eval()
    report = evaluate(lambda image: model([torch.from_numpy(image).permute(2, 0, 1) / 255]), data, conf=0)
    assert list(report.per_image["detections"]) == [5] * 4


@pytest.mark.parametrize(
    ("output", "pattern"),
    [
        (None, "None"),
        (np.zeros((2, 6)), "a ndarray"),
        ([("bolt", 0.9)], "the row"),
        ([("bolt", 0.9, (1, 2, 3))], "boxes of shape"),
        ([("bolt", float("nan"), make_box(0))], "NaN"),
        ([("bolt", 0.9, (0, 0, float("inf"), 1))], "NaN or infinity"),
        ([("bolt", 90, make_box(0))], "outside 0 to 1"),
        ([("bolt", "high", make_box(0))], "instead of numbers"),
        ([("bolt", 0.9, (50, 50, 10, 10))], "width, height"),
        ([(0.9, 0, make_box(0))], "neither a name nor an index"),
        ([(-1, 0.9, make_box(0))], "index -1"),
        ({"boxes": [], "labels": []}, "without 'scores'"),
    ],
)
def test_callable_invalid_output_error_names_image(data, output, pattern):
    with pytest.raises(DetgateError, match=f"{pattern}.* for night/c.png"):
        evaluate(make_scripted_detector([[], [], output, []]), data)


@pytest.mark.parametrize(
    "action", [lambda: 1 / 0, lambda: pytest.skip("no GPU"), lambda: sys.exit(0), lambda: next(iter([]))]
)
def test_callable_raises_skips_or_exits_error_names_image(data, action):
    with pytest.raises(DetgateError, match=r"(?s)raised \w+ on day/a.png.*test_callable.py"):
        evaluate(lambda image: action(), data)


def test_callable_test_timeout_is_not_wrapped_or_memoized(project):
    project.write_tests("""
        import time
        delays = [60]

        def detect(image):
            time.sleep(delays.pop() if delays else 0)
            return []

        @pytest.mark.timeout(1, method="signal")
        def test_times_out(detgate):
            detgate.evaluate(detect)

        def test_without_timeout(detgate):
            assert detgate.evaluate(detect).counts() == (0, 0, 7)
    """)
    result = project.run("-ptimeout", subprocess=True)
    result.assert_outcomes(failed=1, passed=1)
    assert "Timeout" in result.text
    assert "The detector raised" not in result.text


def test_callable_without_workers_setting_runs_in_calling_thread(data):
    threads, barrier = set(), threading.Barrier(2, timeout=20)
    evaluate(lambda image: threads.add(threading.current_thread()) or [], data)
    assert threads == {threading.current_thread()}
    assert evaluate(lambda image: [][: barrier.wait()], data, workers=2).counts() == (0, 0, 7)


def test_callable_unnamed_dataset_uses_indices_or_result_names(data):
    data.unlink()
    assert evaluate(DETECTORS["indices"], data.parent).counts(1) == (1, 1, 1)
    assert evaluate(DETECTORS["results"], data.parent).counts("washer") == (0, 0, 5)
