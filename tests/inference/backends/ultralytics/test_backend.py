"""Real weights and exports give the results of `predict()` on every engine."""

import json
import re
import sys
from functools import partial

import cv2
import numpy as np
import onnx
import pytest
import torch
from ultralytics import YOLO
from ultralytics.utils import DEFAULT_CFG_DICT

from pytest_detgate import DetgateError, Model, Report, evaluate, load_dataset
from pytest_detgate.conditions import blur
from pytest_detgate.evaluation.evaluator import Evaluator
from pytest_detgate.inference.backends.ultralytics import forward_pass
from pytest_detgate.inference.backends.ultralytics.forward_pass import clone_network
from pytest_detgate.inference.backends.ultralytics.predictor import PredictorWrapper
from pytest_detgate.inference.model_file import ModelFile
from pytest_detgate.inference.pipeline import create_detector
from pytest_detgate.settings import Settings
from tests.support.datasets import TRAYS_DATA, TRAYS_WEIGHTS, write_file
from tests.support.oracles import count_predict_matches, get_per_image_counts

pytestmark = pytest.mark.torch

# The counts of each class, mAP50 and mAP, at an NMS IoU of 0.7. The default differs between releases.
EXPECTED_SCREWS_METRICS = {
    ("yolo11n-screws.pt", "val"): ([(16, 3, 0), (8, 2, 1), (9, 1, 2), (17, 2, 0)], 0.964, 0.687),
    ("yolo11n-screws.pt", "test"): ([(13, 1, 0), (6, 3, 1), (6, 1, 2), (11, 1, 0)], 0.927, 0.642),
    ("yolo11n-screws-early.pt", "val"): ([(5, 0, 11), (3, 1, 6), (6, 10, 5), (17, 6, 0)], 0.682, 0.401),
    ("yolo11n-screws-early.pt", "test"): ([(6, 1, 7), (2, 1, 5), (5, 11, 3), (7, 7, 4)], 0.641, 0.355),
}


@pytest.fixture(scope="module")
def expected_counts():
    return count_predict_matches(TRAYS_WEIGHTS, load_dataset(TRAYS_DATA))


@pytest.mark.parametrize(("name", "split"), EXPECTED_SCREWS_METRICS)
def test_evaluate_screws_equals_known_metrics_and_predict(screws, name, split):
    dataset = load_dataset(screws / "data.yaml", split)
    report = evaluate(screws / name, dataset, nms_iou=0.7)
    class_counts = [report.counts(cls) for cls in range(4)]
    assert (class_counts, round(report.map50(), 3), round(report.map(), 3)) == EXPECTED_SCREWS_METRICS[name, split]
    assert get_per_image_counts(report) == count_predict_matches(screws / name, dataset, iou=0.7)


def test_evaluate_screws_is_equal_across_engines_workers_cache_and_export(screws, export, tmp_path):
    model, data = screws / "yolo11n-screws.pt", screws / "data.yaml"
    expected = get_per_image_counts(evaluate(model, data, engine="native", workers=1))
    cached = {"engine": "onnx", "cache_dir": tmp_path}
    for settings, engine in [
        ({"workers": 3}, "torch"),
        (cached, "ONNX Runtime (20 images"),
        (cached, "ONNX Runtime (20 cached"),
    ]:
        report = evaluate(model, data, **settings)
        assert get_per_image_counts(report) == expected
        assert report.info.engine.startswith(engine)
    assert get_per_image_counts(evaluate(export(model), data)) == expected


def test_recall_with_increasing_blur_decreases(screws):
    report = evaluate(screws / "yolo11n-screws.pt", screws / "data.yaml")
    recalls = [report.recall(), *(report.under(blur(sigma)).recall() for sigma in (6, 12, 24))]
    assert recalls == sorted(set(recalls), reverse=True)


@pytest.mark.parametrize(
    "options", [{"imgsz": (256, 320)}, {"dynamic": True}, {"format": "openvino", "imgsz": (256, 320)}]
)
def test_evaluate_export_equals_predict(export, expected_counts, options):
    report = evaluate(export(**options), TRAYS_DATA, imgsz=320 if "dynamic" in options else None)
    assert get_per_image_counts(report) == expected_counts
    assert report.info.engine.startswith("OpenVINO" if "format" in options else "ONNX Runtime")


@pytest.mark.parametrize("fault", ["export", "output"])
def test_onnx_engine_with_failed_export_or_verification_falls_back_to_torch(monkeypatch, expected_counts, fault):
    create_onnx_forward = forward_pass.create_onnx_forward

    def create_inaccurate_forward(network, channels):
        run = create_onnx_forward(network, channels)
        return lambda tensor: run(tensor * 0.98)

    if fault == "export":
        monkeypatch.setattr(forward_pass, "_export_graph", lambda *_: 1 / 0)
    else:
        monkeypatch.setattr(forward_pass, "create_onnx_forward", create_inaccurate_forward)
    report = evaluate(TRAYS_WEIGHTS, TRAYS_DATA, engine="onnx")
    assert get_per_image_counts(report) == expected_counts
    assert "torch (not ONNX Runtime" in report.info.engine


@pytest.mark.parametrize("removed", ["tracer", "exporter module", "dynamo parameter"])
def test_export_without_legacy_exporter_falls_back_and_reports_it(project, monkeypatch, expected_counts, removed):
    if removed == "tracer":
        monkeypatch.delattr(torch.jit, "_get_trace_graph")
    elif removed == "exporter module":
        monkeypatch.setitem(sys.modules, "torch.onnx._internal.torchscript_exporter.utils", None)
    else:
        monkeypatch.setattr(torch.onnx, "export", lambda model, args, f, *, opset_version, input_names: None)
    monkeypatch.setattr(forward_pass, "MIN_PIXELS_FOR_EXPORT", 1)
    (project.path / "conftest.py").unlink()
    project.write_ini(f"detgate_model = {TRAYS_WEIGHTS}", f"detgate_data = {TRAYS_DATA}", "detgate_json = r.json")
    project.write_gate("min_recall(0.9)")
    for summary in ("24 images run", "24 cached"):
        result = project.run()
        result.assert_outcomes(passed=1)
        assert re.search(
            rf"torch \(not ONNX Runtime: the export failed with \w+Error\) \({summary}\)", result.flat_text
        )
        (evaluation,) = json.loads((project.path / "r.json").read_text())["evaluations"]
        assert [(row["tp"], row["fp"], row["fn"]) for row in evaluation["images"]] == expected_counts


def test_export_splits_convolutions_without_modifying_the_network():
    network = YOLO(TRAYS_WEIGHTS).model.fuse().eval()
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    graph = onnx.load_from_string(forward_pass._export_graph(clone_network(network), 3)).graph
    assert any("/halves.1/" in node.name for node in graph.node)
    assert not [node.name for node in graph.node if node.op_type == "Slice" and node.name.startswith("/model.2/")]
    torch.testing.assert_close(dict(network.state_dict()), before, rtol=0, atol=0)
    image = torch.rand(1, 3, 160, 224, generator=torch.Generator().manual_seed(0))
    run = forward_pass.create_onnx_forward(clone_network(network), 3)
    torch.testing.assert_close(run(image), network(image)[0], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("change", ["activation", "forward"])
def test_export_with_modified_c2f_block_equals_torch(change):
    network = YOLO(TRAYS_WEIGHTS).model.fuse().eval()
    block = network.model[2]
    if change == "activation":
        block.cv1.act = torch.nn.PReLU(2 * block.c)
    else:
        block.forward = block.forward_split
    image = torch.rand(1, 3, 160, 224, generator=torch.Generator().manual_seed(0))
    run = forward_pass.create_onnx_forward(clone_network(network), 3)
    torch.testing.assert_close(run(image), network(image)[0], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("engine", "verification_count"), [("native", 1), ("onnx", 2)])
def test_verification_count_with_many_streams_equals_that_of_one(
    monkeypatch, expected_counts, engine, verification_count
):
    trace_predict, calls = PredictorWrapper.trace_predict, []
    monkeypatch.setattr(PredictorWrapper, "trace_predict", lambda *args: calls.append(args) or trace_predict(*args))
    assert get_per_image_counts(evaluate(TRAYS_WEIGHTS, TRAYS_DATA, engine=engine, workers=8)) == expected_counts
    assert len(calls) == verification_count


def test_evaluate_with_predict_settings_equals_predict():
    dataset = load_dataset(TRAYS_DATA)
    report = evaluate(TRAYS_WEIGHTS, dataset, imgsz=256, nms_iou=0.3, predict_args="classes=[0, 2]\nagnostic_nms=true")
    assert get_per_image_counts(report) == count_predict_matches(
        TRAYS_WEIGHTS, dataset, imgsz=256, iou=0.3, classes=[0, 2], agnostic_nms=True
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"max_dett": 5}, "max_det"), ({"conf": 0.5}, "detgate_conf"), ({"save_txt": True}, "Remove")],
)
def test_evaluate_with_invalid_predict_args_raises(arguments, message):
    with pytest.raises(DetgateError, match=message):
        evaluate(TRAYS_WEIGHTS, TRAYS_DATA, predict_args=arguments)


def test_evaluate_after_earlier_call_keeps_arguments_as_predict_does(six_trays):
    model = YOLO(TRAYS_WEIGHTS)
    model.predict(np.zeros((64, 64, 3), np.uint8), classes=[0], imgsz=64, verbose=False)
    detection_counts = list(evaluate(model, six_trays).per_image["detections"])
    assert detection_counts == [len(model.predict(sample.image(), verbose=False)[0]) for sample in six_trays]


@pytest.mark.skipif("tile" not in DEFAULT_CFG_DICT, reason="this Ultralytics has no tiling")
@pytest.mark.parametrize("source", ["overrides", "predict_args"])
def test_evaluate_with_tiling_and_small_first_image_equals_predict(six_trays, tmp_path, source):
    image = six_trays[0].image()
    for scale in (1, 2):  # Both have the same letterboxed shape, but only the second needs several tiles.
        scaled = cv2.resize(image, None, fx=scale, fy=scale)
        write_file(tmp_path / f"images/val/{scale}.png", cv2.imencode(".png", scaled)[1].tobytes())
        write_file(tmp_path / f"labels/val/{scale}.txt", "0 0.5 0.5 0.2 0.2")
    dataset, model, arguments = load_dataset(tmp_path), YOLO(TRAYS_WEIGHTS), {"tile": True, "tile_overlap": 0.3}
    if source == "overrides":
        model.overrides |= arguments
    report = evaluate(model, dataset, predict_args=arguments if source == "predict_args" else {})
    assert report.info.engine == "predict() (2 images run)"
    assert get_per_image_counts(report) == count_predict_matches(TRAYS_WEIGHTS, dataset, **arguments)
    with pytest.raises(DetgateError, match="runs without tiling"):
        evaluate(TRAYS_WEIGHTS, dataset, predict_args={"tile_overlap": 0.3})


@pytest.mark.skipif("tile" not in DEFAULT_CFG_DICT, reason="this Ultralytics has no tiling")
def test_evaluate_with_small_tiles_equals_predict_at_each_conf(six_trays, tmp_path):
    model, dataset = YOLO(TRAYS_WEIGHTS), six_trays[:2]
    model.overrides["tile"] = 128
    for conf in (0.25, 0.6):
        expected = count_predict_matches(TRAYS_WEIGHTS, dataset, tile=128, conf=conf)
        report = evaluate(TRAYS_WEIGHTS, dataset, conf=conf, predict_args={"tile": 128}, cache_dir=tmp_path)
        assert (get_per_image_counts(report), report.info.engine) == (expected, "predict() (2 images run)")
        assert any(f"AP is truncated at conf={conf}" in note for note in report.info.notes)
        assert get_per_image_counts(evaluate(model, dataset, conf=conf)) == expected


@pytest.mark.skipif("tile" not in DEFAULT_CFG_DICT, reason="this Ultralytics has no tiling")
def test_evaluator_with_tiled_models_that_differ_in_conf_runs_each(six_trays):
    evaluator, dataset = Evaluator(Settings({"predict_args": {"tile": 128}})), six_trays[:2]
    for conf in (0.6, 0.25):
        report = Report(evaluator, evaluator.evaluate(Model(TRAYS_WEIGHTS, conf=conf), dataset))
        assert get_per_image_counts(report) == count_predict_matches(TRAYS_WEIGHTS, dataset, tile=128, conf=conf)


def test_evaluate_limited_by_min_score_or_max_det_reports_it():
    with pytest.warns(UserWarning, match="max_det=3 dropped detections above conf on 24 images"):
        report = evaluate(TRAYS_WEIGHTS, TRAYS_DATA, predict_args={"max_det": 3})
    with pytest.raises(DetgateError, match=r"below 0.001"):
        report.recall(conf=0)
    assert evaluate(TRAYS_WEIGHTS, TRAYS_DATA, conf=0.0005).table.detections.score.min() < 0.001


@pytest.mark.parametrize(("options", "threshold"), [({}, 0.25), ({"conf": 0.1}, 0.1)])
def test_evaluate_export_with_nms_below_its_threshold_raises(export, options, threshold):
    report = evaluate(export(nms=True, **options), TRAYS_DATA)
    assert f"stop at {threshold}, which truncates AP" in report.notes[0]
    with pytest.raises(DetgateError, match=f"0.05 is below {threshold}"):
        report.precision(conf=0.05)


def test_evaluate_callable_or_subclass_below_its_threshold_raises():
    class FilteredYOLO(YOLO):
        def predict(self, source, **arguments):
            return super().predict(source, **arguments | {"conf": 0.25})

    yolo = YOLO(TRAYS_WEIGHTS)
    for model in (partial(yolo.predict, verbose=False), FilteredYOLO(TRAYS_WEIGHTS)):
        with pytest.raises(DetgateError, match=r"0.05 is below 0.25"):
            evaluate(model, TRAYS_DATA).precision(conf=0.05)
    unfiltered = evaluate(partial(yolo.predict, conf=0.001, verbose=False), TRAYS_DATA)
    assert unfiltered.precision(conf=0.05) == evaluate(TRAYS_WEIGHTS, TRAYS_DATA).precision(conf=0.05)


def test_evaluate_export_with_own_max_det_warns(export):
    with pytest.warns(UserWarning, match="max_det=4 dropped"):
        evaluate(export(nms=True, max_det=4), TRAYS_DATA, predict_args={"max_det": 1000})


def test_evaluate_export_with_ignored_setting_raises(export):
    for settings in ({"imgsz": 640}, {"nms_iou": 0.5}):
        with pytest.raises(DetgateError, match="would be ignored"):
            evaluate(export(nms=True), TRAYS_DATA, **settings)


def test_evaluate_export_without_class_names_uses_dataset_names(export, tmp_path, expected_counts):
    graph = onnx.load(export(dynamic=True))
    next(entry for entry in graph.metadata_props if entry.key == "names").value = str(
        {n: f"class{n}" for n in range(3)}
    )
    onnx.save(graph, tmp_path / "bare.onnx")
    assert get_per_image_counts(evaluate(tmp_path / "bare.onnx", TRAYS_DATA, imgsz=320)) == expected_counts


def test_evaluate_export_with_missing_runtime_names_install_command(export, monkeypatch):
    model = export(dynamic=True)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(DetgateError, match="pip install onnxruntime"):
        evaluate(model, TRAYS_DATA)


def remove_metadata(onnx_path, directory):
    graph = onnx.load(onnx_path)
    del graph.metadata_props[:]
    onnx.save(graph, directory / "bare.onnx")
    return directory / "bare.onnx"


def test_evaluate_fixed_size_onnx_without_metadata_equals_predict(export, tmp_path, expected_counts):
    report = evaluate(remove_metadata(export(imgsz=(256, 320)), tmp_path), TRAYS_DATA)
    assert get_per_image_counts(report) == expected_counts
    assert "no Ultralytics metadata" in report.info.notes[0]
    with pytest.raises(DetgateError, match="exported for 256x320 only"):
        evaluate(tmp_path / "bare.onnx", TRAYS_DATA, imgsz=640)


def test_evaluate_segment_onnx_without_metadata_raises(export, untrained, tmp_path):
    with pytest.raises(DetgateError, match="no Ultralytics metadata, and its shapes are not those of a detect model"):
        evaluate(remove_metadata(export(untrained("yolo11n-seg.yaml")), tmp_path), TRAYS_DATA)


def test_evaluate_export_opened_as_another_task_raises(export, untrained):
    with pytest.raises(DetgateError, match="is a segment model, but Ultralytics would run it as detect"):
        evaluate(YOLO(export(untrained("yolo11n-seg.yaml")), task="detect"), TRAYS_DATA)


@pytest.mark.parametrize("workers", [1, 2])
def test_openvino_with_bfloat16_default_computes_in_fp32(export, six_trays, monkeypatch, workers):
    import openvino

    model, compiled, compile_model = export(format="openvino", imgsz=(256, 320)), [], openvino.Core.compile_model

    def compile_with_bfloat16_default(core, model, device_name, config):
        compiled.append(compile_model(core, model, device_name, {"INFERENCE_PRECISION_HINT": "bf16"} | config))
        assert config["INFERENCE_PRECISION_HINT"] == "f32"
        return compiled[-1]

    monkeypatch.setattr(openvino.Core, "compile_model", compile_with_bfloat16_default)
    report = evaluate(model, six_trays, workers=workers)
    report.under(blur(1))
    assert [item.get_property("INFERENCE_PRECISION_HINT") for item in compiled] == [openvino.Type.f32]
    assert report.info.engine == "OpenVINO (6 images run)"
    np.testing.assert_allclose(
        report.table.detections.score, evaluate(TRAYS_WEIGHTS, six_trays).table.detections.score, atol=1e-4
    )


def test_onnx_export_under_condition_reuses_its_session(export, six_trays, monkeypatch):
    import onnxruntime

    model, opened, open_session = export(dynamic=True), [], onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a, **k: opened.append(1) or open_session(*a, **k))
    report = evaluate(model, six_trays, imgsz=320, workers=2)
    assert (report.under(blur(1)).info.engine, opened) == ("ONNX Runtime (6 images run)", [1])


@pytest.mark.parametrize("model_format", ["onnx", "openvino"])
def test_open_backend_with_export_runs_one_stream_for_each_worker(export, model_format):
    detector = create_detector(ModelFile(export(format=model_format, imgsz=(256, 320))), Settings({}))
    with detector.open_backend(image_count=10, worker_count=3) as backend:
        assert backend.stream_count == 3
