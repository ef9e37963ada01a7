"""A setting that Ultralytics would accept and not apply is an error, and one that it applies is not."""

import pytest
import ultralytics
from packaging.version import Version
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionPredictor
from ultralytics.utils import DEFAULT_CFG_DICT

from pytest_detgate import DetgateError, Model, evaluate
from tests.support.datasets import TRAYS_WEIGHTS
from tests.support.oracles import count_predict_matches, get_per_image_counts

pytestmark = pytest.mark.torch

FP16_ONNX = TRAYS_WEIGHTS.with_suffix(".onnx")
FIXED_SHAPE = {"imgsz": (256, 320)}
needs_recent_release = pytest.mark.skipif(
    Version(ultralytics.__version__) < Version("8.4.190"),
    reason="older releases treat this argument or export differently",
)
needs_8_4_277 = pytest.mark.skipif("tile" not in DEFAULT_CFG_DICT, reason="older releases lack this argument or value")


@pytest.fixture
def two_trays(six_trays):
    return six_trays[:2]


@pytest.fixture
def get_model(export, untrained):
    builders = {
        "pt": lambda: TRAYS_WEIGHTS,
        "onnx": lambda: export(**FIXED_SHAPE),
        "fp16 onnx": lambda: FP16_ONNX,
        "nms onnx": lambda: export(nms=True),
        "openvino": lambda: export(format="openvino", **FIXED_SHAPE),
        "segment": lambda: Model(untrained("yolo11n-seg.yaml"), geometry="box"),
        "nms-free": lambda: untrained("yolov10n.yaml"),
        "rtdetr": lambda: untrained("yolov8n-rtdetr.yaml"),
    }
    return lambda model_type: builders[model_type]()


@pytest.mark.parametrize(
    ("model_type", "arguments", "reason"),
    [
        pytest.param("pt", "half=True", "runs in FP32 on cpu", marks=needs_recent_release),
        pytest.param("pt", "quantize=8", "runs in FP32 on cpu.*To gate INT8", marks=needs_recent_release),
        pytest.param("pt", "quantize=fp16", "To gate FP16", marks=needs_recent_release),
        pytest.param("fp16 onnx", "quantize=32", "FP16 in its metadata", marks=needs_recent_release),
        pytest.param("pt", "nms=False", "runs with NMS", marks=needs_recent_release),
        pytest.param("onnx", "end2end=True", "runs with NMS", marks=needs_recent_release),
        pytest.param("onnx", "channels_last=True", "is an export", marks=needs_recent_release),
        pytest.param("openvino", "device=npu", "fallen back to the CPU", marks=needs_8_4_277),
        pytest.param("openvino", "device=xpu", "fallen back to the CPU", marks=needs_8_4_277),
        ("pt", "int8=True", "runs in FP32 on cpu.*To gate INT8"),
        ("onnx", "half=True", "FP32 in its metadata"),
        ("openvino", "half=True", "FP32 in its metadata"),
        ("fp16 onnx", "int8=True", "FP16 in its metadata"),
        ("onnx", "augment=True", "no test-time augmentation"),
        ("segment", "augment=True", "no test-time augmentation"),
        ("nms onnx", "agnostic_nms=True", "has NMS built in"),
        ("nms onnx", "iou=0.5", "has NMS built in"),
        ("rtdetr", "iou=0.5", "has no NMS"),
        ("rtdetr", "agnostic_nms=True", "has no NMS"),
        ("onnx", "imgsz=640", "exported for 256x320 only"),
        ("onnx", "rect=True", "one input shape"),
        ("pt", "retina_masks=True", "predicts no masks"),
        ("pt", "dnn=True", "not an ONNX file"),
        ("openvino", "device=intel:npu", "fallen back to the CPU"),
        ("pt", "batch=16", "single images"),
        ("pt", "single_cls=True", "does not use it"),
    ],
)
def test_evaluate_with_ignored_argument_names_it(get_model, two_trays, model_type, arguments, reason):
    with pytest.raises(DetgateError, match=f"^{arguments} in predict_args would be ignored: .*{reason}"):
        evaluate(get_model(model_type), two_trays, predict_args=arguments)


@pytest.mark.parametrize(
    ("model_type", "arguments"),
    [
        ("pt", {"half": False, "int8": False, "augment": False, "batch": 1, "rect": True, "device": "cpu"}),
        ("pt", {"augment": True}),
        pytest.param("fp16 onnx", {"half": True, "rect": False, "imgsz": [256, 320]}, marks=needs_recent_release),
        ("onnx", {"agnostic_nms": True, "iou": 0.3, "classes": [0], "max_det": 50, "imgsz": [256, 320]}),
        pytest.param("pt", {"quantize": "fp32"}, marks=needs_recent_release),
        pytest.param("pt", {"tile": 128, "batch": 4}, marks=needs_8_4_277),
        pytest.param("nms onnx", {"tile": 128, "iou": 0.1, "agnostic_nms": True}, marks=needs_8_4_277),
    ],
)
def test_evaluate_with_applied_arguments_equals_predict(get_model, two_trays, model_type, arguments):
    report = evaluate(get_model(model_type), two_trays, predict_args=arguments)
    assert get_per_image_counts(report) == count_predict_matches(get_model(model_type), two_trays, **arguments)


@needs_recent_release
def test_nms_free_head_applies_agnostic_nms_but_not_nms_iou(get_model, two_trays):
    model = Model(get_model("nms-free"), conf=0.999, predict_args={"nms": False, "agnostic_nms": True})
    assert evaluate(model, two_trays).info.engine == "torch (2 images run)"
    with pytest.raises(DetgateError, match=r"^nms_iou=0.5 would be ignored: yolov10n.pt has no NMS"):
        evaluate(model, two_trays, nms_iou=0.5)


@needs_8_4_277
def test_tiled_segment_model_without_retina_masks_raises(get_model, two_trays):
    with pytest.raises(DetgateError, match=r"^retina_masks=False in predict_args would be ignored: .*with tiling"):
        evaluate(get_model("segment"), two_trays, predict_args={"tile": True, "retina_masks": False})


def test_customized_model_is_checked_after_it_has_run(two_trays):
    model = YOLO(TRAYS_WEIGHTS)
    model.add_callback("on_predict_end", lambda predictor: None)
    with pytest.raises(DetgateError, match="int8=True in predict_args would be ignored"):
        evaluate(model, two_trays, predict_args={"int8": True})


def test_custom_predictor_may_read_any_argument(two_trays):
    class TruncatingPredictor(DetectionPredictor):
        def postprocess(self, *args, **kwargs):
            return [result[: self.args.nbs] for result in super().postprocess(*args, **kwargs)]

    report = evaluate(TRAYS_WEIGHTS, two_trays, predict_args={"predictor": TruncatingPredictor, "nbs": 2})
    assert report.per_image["detections"].tolist() == [2, 2]


def test_dynamic_export_whose_size_is_not_the_default_requires_imgsz(export, two_trays):
    model = export(dynamic=True)
    unconfigured = YOLO(model, task="detect")
    if unconfigured.overrides.pop("imgsz", None):  # Recent releases default to the size of the export.
        assert evaluate(model, two_trays).info.input_size == [320, 320]
    with pytest.raises(DetgateError, match=r"made at 320x320, but predict\(\) runs it at 640x640.*detgate_imgsz"):
        evaluate(unconfigured, two_trays)
    for size in (320, 640):
        assert get_per_image_counts(evaluate(model, two_trays, imgsz=size)) == count_predict_matches(
            model, two_trays, imgsz=size
        )
    configured = YOLO(model, task="detect")
    configured.overrides["imgsz"] = 192
    assert evaluate(configured, two_trays).info.input_size == [192, 192]


def test_dynamic_export_at_the_default_size_equals_plain_predict(export, two_trays):
    model = export(dynamic=True, imgsz=640)
    assert get_per_image_counts(evaluate(model, two_trays)) == count_predict_matches(model, two_trays)


@needs_recent_release
@pytest.mark.parametrize("flags", [[], ["-n2"]])
def test_run_wide_setting_is_an_error_only_if_no_model_applies_it(example, flags):
    example.write_tests("""
        @pytest.mark.parametrize("yolo_model", ["weights/trays.pt", "weights/trays.onnx"], ids=["torch", "export"])
        @pytest.mark.min_recall(0.8)
        def test_gate(): ...
    """)
    arguments = ["test_it.py", "--detgate-predict-args=augment=true", *flags]
    both_models = example.run(*arguments)
    assert both_models.ret == pytest.ExitCode.OK
    assert "do not apply to this model: augment=True in detgate_predict_args." in both_models.flat_text
    export_only = example.run(*arguments, "-k", "export")
    assert export_only.ret == pytest.ExitCode.USAGE_ERROR
    assert "24 cached" in export_only.flat_text
    assert (
        "ERROR: augment=True in detgate_predict_args would be ignored: trays.onnx has no test-time"
        in export_only.flat_text
    )


@needs_recent_release
def test_run_wide_setting_of_a_reference_is_applied_but_a_flag_is_not(example):
    example.write_ini("detgate_data = dataset", "detgate_imgsz = 320")
    (example.path / "pyproject.toml").unlink()
    example.write_tests("""
        @pytest.fixture
        def yolo_model(): return "weights/trays.onnx"

        @pytest.mark.min_agreement(0.9, reference="weights/trays.pt")
        def test_gate(): ...
    """)
    assert example.run("test_it.py").ret == pytest.ExitCode.OK
    flagged = example.run("test_it.py", "--detgate-imgsz=192")
    assert flagged.ret == pytest.ExitCode.USAGE_ERROR
    assert "detgate_imgsz=192 would be ignored: trays.onnx was exported for 256x320 only" in flagged.flat_text


def test_run_wide_argument_dropped_by_own_predict_args_is_an_error(example):
    example.write_tests("""
        from pytest_detgate import Model

        @pytest.fixture
        def yolo_model(): return Model("weights/trays.pt", predict_args={"max_det": 99})

        @pytest.mark.min_recall(0.8)
        def test_gate(): ...
    """)
    example.run("test_it.py", "-o", "detgate_predict_args=max_det=50").assert_outcomes(passed=1)
    result = example.run("test_it.py", "-o", "detgate_predict_args=int8=true")
    result.assert_outcomes(errors=1)
    assert "int8=True in detgate_predict_args would be ignored: trays.pt has its own predict_args" in result.flat_text
