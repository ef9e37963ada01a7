"""Settings for Ultralytics' predict() are errors with a callable or saved predictions, which cannot apply them."""

import json

import pytest

from pytest_detgate import DetgateError, Model, evaluate
from tests.support.datasets import write_file

SETTINGS = [
    ("imgsz", 320, "imgsz=320"),
    ("nms_iou", 0, "nms_iou=0.0"),
    ("device", "cpu", "device=cpu"),
    ("predict_args", "half=true", "half=True in predict_args"),
]


@pytest.mark.parametrize(("name", "value", "text"), SETTINGS)
def test_evaluate_callable_with_predict_setting_raises_before_running(data, name, value, text):
    with pytest.raises(DetgateError, match=f"^{text} would be ignored: line is not an Ultralytics model"):
        evaluate(Model(lambda image: 1 / 0, name="line"), data, **{name: value})


@pytest.mark.parametrize(("name", "value", "text"), SETTINGS)
def test_evaluate_predictions_with_predict_setting_raises(data, tmp_path, name, value, text):
    saved = write_file(tmp_path / "saved/a.txt", "0 0.1 0.25 0.15 0.3 0.1").parent
    with pytest.raises(DetgateError, match=f"^{text} would be ignored: saved is not an Ultralytics model"):
        evaluate(None, data, predictions=saved, **{name: value})


def test_run_wide_setting_ignored_by_the_only_model_is_a_test_error(project):
    project.write_ini("detgate_data = data", "detgate_imgsz = 320", "detgate_nms_iou = 0.5")
    project.write_gate("xfail", "min_recall(0.1)")
    result = project.run()
    result.assert_outcomes(errors=1)
    assert "detgate_imgsz=320 would be ignored: detect is not an Ultralytics model" in result.flat_text
    assert "detgate_nms_iou=0.5 would be ignored" in result.flat_text
    assert project.call_count == 0


@pytest.mark.parametrize("flags", [[], ["-n2"], ["--detgate-update-baseline"]])
def test_run_wide_setting_ignored_by_all_models_fails_the_session(project, flags):
    project.write_ini("detgate_data = data", "detgate_imgsz = 320", "detgate_json = r.json")
    project.write_tests("""
        from conftest import detect

        @pytest.mark.parametrize("yolo_model", [detect, lambda image: detect(image)])
        @pytest.mark.min_recall(0.1)
        def test_it(): ...
    """)
    result = project.run(*flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert result.flat_text.count("ERROR: detgate_imgsz=320 would be ignored") == 1
    report = json.loads((project.path / "r.json").read_text())
    assert not report["passed"]
    assert ["No other model in this run applies it" in problem["message"] for problem in report["problems"]] == [True]
    assert not (project.path / "detgate-baseline.json").exists()


def test_own_setting_is_an_error_even_if_it_equals_the_run_wide_one(project):
    project.write_ini("detgate_data = data", "detgate_imgsz = 320")
    project.write_tests("""
        def test_inherited(detgate):
            detgate.evaluate()

        def test_own(detgate):
            detgate.evaluate(imgsz=320)
    """)
    result = project.run()
    result.assert_outcomes(passed=1, failed=1)
    assert " imgsz=320 would be ignored" in result.flat_text
