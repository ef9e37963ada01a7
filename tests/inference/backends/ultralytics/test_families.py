"""Each model family and task that builds from a YAML file gives the results of `predict()`, on both engines."""

import io
import threading

import cv2
import numpy as np
import pytest
import ultralytics
from packaging.version import Version
from pycocotools import mask as rle
from ultralytics import YOLO
from ultralytics.engine.predictor import BasePredictor
from ultralytics.utils import ROOT, ops

from pytest_detgate import DetgateError, evaluate, load_dataset
from pytest_detgate.inference.backends.ultralytics import forward_pass, installation
from pytest_detgate.inference.backends.ultralytics.predictor import PredictorWrapper
from pytest_detgate.inference.model_file import ModelFile
from pytest_detgate.inference.pipeline import create_detector, start_inference
from pytest_detgate.settings import Settings
from tests.support.datasets import TRAYS_DATA, TRAYS_WEIGHTS, write_file
from tests.support.oracles import count_predict_matches, get_per_image_counts

pytestmark = pytest.mark.torch

CONFIGS = [
    *("yolov3-tiny", "yolov5n", "yolov6n", "yolov8n", "yolov8n-p6", "yolov8n-ghost", "yolov9t", "yolov10n", "yolo12n"),
    *(f"{family}{task}" for family in ("yolo11n", "yolo26n") for task in ("", "-seg", "-pose", "-obb")),
    *("yolov8n-rtdetr", "yolov8n-world", "yolov8n-worldv2", "yoloe-11n", "yoloe-11n-seg", "yoloe-26n-seg"),
]
UNEXPORTABLE_CONFIGS = ("yolov8n-world",)  # Its adaptive pooling has no ONNX form for inputs of any size.
IS_RECENT = Version(ultralytics.__version__) >= Version("8.4.190")


def run_inference(weights, dataset, **settings):
    settings = Settings(settings)
    with start_inference(create_detector(ModelFile(weights), settings), dataset, None, settings) as run:
        return run.finish(io.StringIO())


def assert_equals_predict(predictions, weights, dataset, channels=3, **arguments):
    actual, model = predictions.detections, YOLO(weights)
    for index, sample in enumerate(dataset):
        image = sample.image() if channels == 3 else cv2.cvtColor(sample.image(), cv2.COLOR_BGR2GRAY)[..., None]
        result = model.predict(image, conf=0.001, verbose=False, **arguments)[0]
        expected, rows = result.obb if model.task == "obb" else result.boxes, actual.get_image_rows(index)
        assert len(expected) >= 3
        assert len(actual.score[rows]) == pytest.approx(len(expected), abs=2)  # Rounding can change an NMS decision.
        np.testing.assert_allclose(actual.score[rows][:3], expected.conf[:3], rtol=2e-3)
        # The top detection may be any of those with a tied score.
        tied = np.flatnonzero(
            np.isclose(actual.score[rows], expected.conf[0], rtol=2e-3) & (actual.cls[rows] == int(expected.cls[0]))
        )
        if model.task == "segment":
            expected_mask = ops.scale_masks(result.masks.data[None, :1].float(), image.shape[:2])[0, 0].numpy()
            is_unambiguous = np.abs(expected_mask - 0.5) > 0.01
            error_counts = [
                (rle.decode(mask) != (expected_mask > 0.5))[is_unambiguous].sum() for mask in actual.shapes[rows][tied]
            ]
            # In older releases, scale_masks removes the padding with an error of one pixel.
            assert min(error_counts) <= (0.01 if IS_RECENT else 0.1) * expected_mask.sum()
        else:
            box = expected.xyxy[0].numpy()
            box[2:] = np.maximum(box[:2], box[2:])
            assert np.abs(actual.boxes[rows][tied] - box).max(axis=1).min() < 0.2
        if model.task == "pose":
            assert np.abs(actual.shapes[rows][tied] - result.keypoints.xy[0].numpy()).max(axis=(1, 2)).min() < 0.2


@pytest.mark.parametrize("config", CONFIGS)
def test_family_on_both_engines_equals_predict(untrained, three_shapes, config):
    if "26" in config and not (ROOT / "cfg/models/26").exists():
        pytest.skip("this Ultralytics has no YOLO26")
    weights = untrained(f"{config}.yaml")
    for engine, name in (("native", "torch (3"), ("onnx", "ONNX Runtime")):
        predictions = run_inference(weights, three_shapes, engine=engine)
        assert_equals_predict(predictions, weights, three_shapes)
        assert "predict()" not in predictions.info.engine
        if engine == "native" or (IS_RECENT and config not in UNEXPORTABLE_CONFIGS):
            assert predictions.info.engine.startswith(name)


@pytest.mark.skipif(not IS_RECENT, reason="older releases choose the head by other means")
@pytest.mark.parametrize("engine", ["native", "onnx"])
@pytest.mark.parametrize("config", ["yolo26n.yaml", "yolo26n-seg.yaml"])
def test_nms_free_head_equals_predict(untrained, three_shapes, config, engine):
    arguments = {"nms": False, "max_det": 300}  # The export needs at least max_det anchors at each input shape.
    predictions = run_inference(untrained(config), three_shapes, engine=engine, imgsz=256, predict_args=arguments)
    assert_equals_predict(predictions, untrained(config), three_shapes, imgsz=256, **arguments)
    assert predictions.info.engine == {"native": "torch (3 images run)", "onnx": "ONNX Runtime (3 images run)"}[engine]


@pytest.mark.parametrize("engine", ["native", "onnx"])
def test_model_with_one_channel_equals_predict(untrained, three_shapes, engine):
    weights = untrained("yolo11n.yaml", 1)
    assert_equals_predict(run_inference(weights, three_shapes, engine=engine), weights, three_shapes, channels=1)


def test_model_with_four_channels_raises(untrained, three_shapes):
    with pytest.raises(DetgateError, match="takes images of 4 channels"):
        evaluate(untrained("yolo11n.yaml", 4), three_shapes)


def test_info_of_single_class_checkpoint_reports_it(untrained, three_shapes):
    assert run_inference(untrained("yolo11n.yaml", names=("item",), single_cls=True), three_shapes).info.is_single_class
    assert not run_inference(untrained("yolo11n.yaml"), three_shapes).info.is_single_class


def test_evaluate_single_class_checkpoint_merges_dataset_classes(untrained):
    dataset = load_dataset(TRAYS_DATA)[:2]
    report = evaluate(untrained("yolo11n.yaml", names=("item",), single_cls=True), dataset, conf=0.999)
    assert report.per_class["labels"].to_dict() == {"item": sum(len(sample.boxes) for sample in dataset)}
    assert any('merged into "item"' in note for note in report.info.notes)


def test_info_with_rect_setting_reports_input_size_and_fixed_shape(three_shapes):
    rectangular, square = (
        run_inference(TRAYS_WEIGHTS, three_shapes, predict_args={"rect": rect}).info for rect in (True, False)
    )
    assert (rectangular.input_size, rectangular.fixed_shape, square.fixed_shape) == ([320, 320], None, [320, 320])


def test_auto_engine_above_pixel_threshold_uses_onnx_runtime(monkeypatch):
    dataset = load_dataset(TRAYS_DATA)
    monkeypatch.setattr(forward_pass, "MIN_PIXELS_FOR_EXPORT", 24 * 320 * 320)
    assert evaluate(TRAYS_WEIGHTS, dataset[:23]).info.engine == "torch (23 images run)"
    report = evaluate(TRAYS_WEIGHTS, dataset)
    assert report.info.engine == "ONNX Runtime (24 images run)"
    assert get_per_image_counts(report) == count_predict_matches(TRAYS_WEIGHTS, dataset)


@pytest.mark.parametrize("config", ["yolo11n.yaml", "yolo11n-seg.yaml", "yolo11n-pose.yaml"])
def test_backend_on_simulated_gpu_batches_by_size_in_calling_thread(
    untrained, six_trays, tmp_path, monkeypatch, config
):
    batch_sizes, threads = [], set()
    run_batch, preprocess = forward_pass._run_batch, BasePredictor.preprocess

    def record_batch_size(inference, tensors):
        return run_batch(lambda batch: batch_sizes.append(len(batch)) or inference(batch), tensors)

    monkeypatch.setattr(PredictorWrapper, "is_on_accelerator", True)
    monkeypatch.setattr(forward_pass, "_run_batch", record_batch_size)
    monkeypatch.setattr(installation, "is_patched", lambda: False)
    monkeypatch.setattr(
        BasePredictor, "preprocess", lambda *args: threads.add(threading.current_thread()) or preprocess(*args)
    )
    for index, sample in enumerate(six_trays[:5]):
        image = sample.image()[:, : 128 if index % 2 else None]
        write_file(tmp_path / f"images/val/{index}.png", cv2.imencode(".png", image)[1].tobytes())
        write_file(tmp_path / f"labels/val/{index}.txt", "0 0.5 0.5 0.2 0.2")
    dataset = load_dataset(tmp_path)
    predictions = run_inference(untrained(config), dataset, workers=2)
    assert (predictions.info.engine, set(batch_sizes), threads) == (
        "torch on cpu (5 images run)",
        {2, 3},
        {threading.current_thread()},
    )
    assert_equals_predict(predictions, untrained(config), dataset)
