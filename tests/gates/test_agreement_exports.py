"""The agreement of real exports with their weights, on images without labels."""

import shutil

import cv2
import numpy as np
import pytest

from pytest_detgate import Model, evaluate
from tests.support.agreement import get_message, get_value, pair_reports
from tests.support.datasets import EXAMPLE_DIRECTORY, TRAYS_WEIGHTS, write_file
from tests.support.exports import convert_to_openvino

pytestmark = pytest.mark.torch


def quantize_onnx(onnx_path, image_paths, name, scale=1 / 255):
    """Quantize the convolutions to INT8. Seven-bit weights prevent saturation on processors without VNNI."""
    from onnxruntime import quantization

    inputs = (
        {"images": cv2.dnn.blobFromImage(cv2.imread(path), scale, (320, 320), swapRB=True)} for path in image_paths
    )

    class CalibrationReader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(inputs, None)

    quantization.quantize_static(
        onnx_path,
        onnx_path.with_name(name),
        CalibrationReader(),
        op_types_to_quantize=["Conv"],
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,
    )
    return onnx_path.with_name(name)


def halve_scores(onnx_path):
    import onnx

    model = onnx.load(onnx_path)
    output_name, last_node = model.graph.output[0].name, model.graph.node[-1]
    last_node.output[0] = "unscaled"
    factors = np.array([1, 1, 1, 1, 0.5, 0.5, 0.5, 0.5], np.float32).reshape(1, 8, 1)  # The box, then four classes.
    model.graph.initializer.append(onnx.numpy_helper.from_array(factors, "factors"))
    model.graph.node.append(onnx.helper.make_node("Mul", ["unscaled", "factors"], [output_name]))
    onnx.save(model, onnx_path.with_name("halved.onnx"))
    return onnx_path.with_name("halved.onnx")


@pytest.fixture(scope="module")
def pair_with_weights(screws, tmp_path_factory):
    image_directory = shutil.copytree(screws / "valid/images", tmp_path_factory.mktemp("screws") / "photos")
    reference = evaluate(screws / "yolo11n-screws.pt", image_directory, engine="native")
    assert not reference.info.dataset.is_labeled
    return lambda model: pair_reports(reference, evaluate(model, reference.info.dataset))


@pytest.fixture(scope="module")
def onnx_path(screws, tmp_path_factory):
    from ultralytics import YOLO

    directory = tmp_path_factory.mktemp("onnx")
    weights = shutil.copyfile(screws / "yolo11n-screws.pt", directory / "yolo11n-screws.pt")
    return directory / YOLO(weights).export(format="onnx", simplify=False)


@pytest.fixture(scope="module")
def calibration_images(screws):
    return sorted(map(str, (screws / "train/images").iterdir()))[::13][:16]


def test_agreement_onnx_and_openvino_exports_match_weights(pair_with_weights, onnx_path):
    for export in (onnx_path, convert_to_openvino(onnx_path)):
        pair = pair_with_weights(export)
        assert get_value(pair) >= 0.98
        assert get_value(pair, "max_score_shift") < 0.02


def test_agreement_int8_export_is_close_with_shifted_scores(pair_with_weights, onnx_path, calibration_images):
    pair = pair_with_weights(quantize_onnx(onnx_path, calibration_images, "int8.onnx"))
    assert get_value(pair) > 0.9
    assert 0.005 < get_value(pair, "max_score_shift") < 0.08


def test_agreement_int8_calibrated_on_unscaled_pixels_fails(pair_with_weights, onnx_path, calibration_images):
    pair = pair_with_weights(quantize_onnx(onnx_path, calibration_images[:2], "unscaled.onnx", scale=1))
    assert get_value(pair) < 0.5
    assert "padding" not in get_message(pair)  # The images are square.


def test_agreement_halved_scores_fail_although_map_is_equal(pair_with_weights, onnx_path, screws):
    halved = halve_scores(onnx_path)
    assert evaluate(halved, screws / "data.yaml", nms_iou=0.7).map() == pytest.approx(0.687, abs=0.005)
    pair = pair_with_weights(halved)
    assert get_value(pair) < 0.95
    assert get_value(pair, "max_score_shift") > 0.3
    assert "to a low score" in get_message(pair)


def test_agreement_different_padding_is_reported_with_working_hint(tmp_path):
    """The example's export has a fixed shape of 256x320, and the cropped images have half of that height."""
    for path in sorted((EXAMPLE_DIRECTORY / "dataset/images/val/day").iterdir()):
        write_file(tmp_path / path.name, cv2.imencode(".jpg", cv2.imread(str(path))[64:192])[1].tobytes())
    export = evaluate(TRAYS_WEIGHTS.with_suffix(".onnx"), tmp_path)

    def make_pair(**settings):
        return pair_reports(evaluate(Model(TRAYS_WEIGHTS, engine="native", **settings), tmp_path), export)

    unaligned, aligned = make_pair(), make_pair(imgsz=(256, 320), predict_args={"rect": False})
    message = get_message(unaligned, "max_score_shift", 0)
    assert "padding differs: trays.onnx pads every image to 256x320" in message
    assert 'give trays.pt as Model(..., imgsz=(256, 320), predict_args={"rect": False})' in message
    assert get_value(aligned, "max_score_shift") < 0.005 < get_value(unaligned, "max_score_shift")
    assert "padding" not in get_message(aligned, "max_score_shift", 0)
    assert "the input size differs" in get_message(make_pair(imgsz=192))
