"""A model or dataset that is modified in place is evaluated again."""

import functools
import shlex
import types

import numpy as np
import pytest

from pytest_detgate import DetgateError, evaluate
from pytest_detgate.conditions import blur, brightness
from pytest_detgate.inference.fingerprint import capture_state
from tests.support.datasets import DETECTIONS, ROOT

MIN_SCORES = [0.5]


class Detector:
    min_score = 0.5

    def __init__(self):
        self.options = types.SimpleNamespace(sizes=[320], table=np.zeros(3), session=object())

    def __call__(self, image):
        return [row for row in DETECTIONS[image[0, 0, 0]] if row[1] > max(self.min_score, MIN_SCORES[0])]


@pytest.mark.parametrize(
    "change",
    [
        lambda detector, patch: patch.setattr(detector, "min_score", 0.9),
        lambda detector, patch: patch.setattr(Detector, "min_score", 0.9),
        lambda detector, patch: patch.setitem(Detector.__call__.__globals__, "MIN_SCORES", [0.9]),
        lambda detector, patch: detector.options.sizes.append(640),
        lambda detector, patch: detector.options.table.fill(1),
        lambda detector, patch: patch.setattr(detector.options, "session", object()),
    ],
)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda detector: detector,
        lambda detector: detector.__call__,
        functools.partial,
        lambda detector: lambda image: detector(image),
    ],
)
def test_capture_state_change_behind_any_wrapper_is_detected(change, wrap, monkeypatch):
    detector = Detector()
    model = wrap(detector)
    _session = detector.options.session  # Prevents the reuse of its id.
    initial_state = capture_state(model)
    assert capture_state(model) == initial_state
    change(detector, monkeypatch)
    assert capture_state(model) != initial_state


def test_under_changed_model_raises(data):
    detector = Detector()
    report = evaluate(detector, data)
    detector.options.sizes.append(640)
    assert report.under(brightness(1)).counts() == report.counts()
    detector.min_score = 0.95
    with pytest.raises(DetgateError, match="has changed since this report was made"):
        report.under(blur(1))


@pytest.mark.parametrize("flags", [[], ["-n2"]])
@pytest.mark.parametrize(
    ("setup_code", "check_code"),
    [("shared.enabled = {}", "shared.enabled"), ("os.environ['ENABLED'] = '{}'", "is_enabled()")],
)
def test_identity_two_fixtures_configure_one_object_evaluates_both(project, monkeypatch, flags, setup_code, check_code):
    monkeypatch.setenv("ENABLED", "")
    classes = "".join(
        f"""
        class Test{enabled}:
            @pytest.fixture
            def yolo_model(self):
                {setup_code.format(enabled)}
                return shared

            @pytest.mark.min_recall(0.7)
            def test_it(self): ...
        """
        for enabled in (True, False)
    )
    project.write_tests(f"""
        import os, conftest

        is_enabled = lambda: os.getenv("ENABLED") == "True"

        def shared(image):
            return conftest.detect(image) if {check_code} else []
        {classes}""")
    project.run(*flags).assert_outcomes(passed=1, failed=1)


def test_identity_call_counter_does_not_repeat_evaluation(project):
    project.write_tests("""
        import conftest

        CALLS = []
        first = lambda image: CALLS.append(1) or conftest.detect(image)
        second = lambda image: CALLS.append(2) or []

        def test_it(detgate):
            for _ in range(2):
                detgate.evaluate(first).under(brightness(1))
                detgate.evaluate(second)
            assert len(CALLS) == 12
    """)
    project.run().assert_outcomes(passed=1)


@pytest.mark.parametrize("flags", [[], ["-n2"]])
def test_dataset_regenerated_at_same_path_is_reloaded(project, flags):
    project.write_tests("""
        import os, shutil, pathlib

        @pytest.fixture(params=["complete", "without bolts"])
        def val_dataset(request):
            directory = pathlib.Path(f"generated-{os.getpid()}")
            shutil.copytree("data", directory, dirs_exist_ok=True)
            if request.param != "complete":
                (directory / "labels/val/day/b.txt").write_text("")
            return directory

        @pytest.mark.min_labels(7)
        def test_it(): ...
    """)
    project.run(*flags).assert_outcomes(passed=1, failed=1)


def test_dataset_configured_and_modified_is_reloaded(project):
    project.write_tests("""
        @pytest.mark.min_labels(7)
        def test_a():
            open("data/labels/val/day/b.txt", "w").close()

        @pytest.mark.min_labels(7)
        def test_b(): ...
    """)
    project.run().assert_outcomes(passed=1, failed=1)


def test_predictions_rewritten_file_is_reloaded(project):
    project.write_tests("""
        import pathlib

        def test_it(detgate):
            path = pathlib.Path("saved/a.txt")
            path.parent.mkdir()
            for x, expected_tp in ((0.1, 1), (0.9, 0)):
                path.write_text(f"0 {x} 0.25 0.15 0.3 0.9")
                assert detgate.evaluate(predictions="saved").counts().tp == expected_tp
    """)
    project.run().assert_outcomes(passed=1)


def test_yolo_pruned_exported_or_assigned_is_evaluated_again(example):
    example.write_tests("""
        import copy, shutil, torch
        from ultralytics import YOLO
        from tests.support.exports import convert_to_openvino

        def zero_weights(network):
            for parameter in network.parameters():
                parameter.data.zero_()
            for branch in network.model[-1].cv3:
                branch[-1].bias.data.fill_(-20)
            return network

        def test_pruned(detgate):
            model = YOLO("weights/trays.pt")
            report = detgate.evaluate(model)
            assert report.recall() > 0.8 and detgate.evaluate(model) is report
            zero_weights(model.model)
            assert detgate.evaluate(model).recall() == 0

        def test_exported_to_same_directory(detgate):
            for is_intact in (True, False):
                model = YOLO(shutil.copy("weights/trays.pt", "m.pt"))
                if not is_intact:
                    zero_weights(model.model)
                directory = convert_to_openvino(model.export(format="onnx", simplify=False, imgsz=(256, 320)))
                assert (detgate.evaluate(directory).recall() > 0.8) == is_intact

        class TestAssigned:
            @pytest.fixture
            def yolo_model(self, yolo_model):
                yolo_model.model = zero_weights(copy.deepcopy(YOLO("weights/trays.pt").model))
                return yolo_model

            def test_it(self, detection_report):
                assert detection_report.recall() == 0
    """)
    example.run("test_it.py", "-o", f"pythonpath={shlex.quote(str(ROOT))}").assert_outcomes(passed=3)
