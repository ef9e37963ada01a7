"""The model and dataset fixtures, and the flags that they must use."""

import pytest

from tests.support.datasets import LABELS, write_random_coco, write_yolo_dataset

EMPTY_DETECTOR_FIXTURE = '@pytest.fixture(scope="{}")\ndef yolo_model(): return lambda image: []\n'


@pytest.mark.parametrize("scope", ["function", "module", "session"])
@pytest.mark.parametrize("flags", [[], ["-n2"]])
def test_detection_report_with_module_override_uses_that_modules_model(project, scope, flags):
    source = "def test_it(detection_report, detgate): \n"
    source += "    assert detection_report is detgate.evaluate() and detection_report.counts().tp == {}"
    project.write_tests(source.format(5), "test_a")
    project.write_tests(EMPTY_DETECTOR_FIXTURE.format(scope) + source.format(0), "test_b")
    project.write_tests(source.format(5), "test_c")
    project.run(*flags).assert_outcomes(passed=3)
    assert project.call_count == 4


@pytest.mark.parametrize("flags", [[], ["-n2"]])
def test_marker_with_parametrized_fixtures_runs_once_per_parameter(project, flags):
    write_yolo_dataset(project.path / "day", dict(list(LABELS.items())[:2]))
    project.write_tests("""
        from conftest import detect

        @pytest.fixture(scope="module", params=[detect, lambda image: []], ids=["good", "empty"])
        def yolo_model(request):
            return request.param

        @pytest.mark.min_recall(0.7)
        def test_marker(): ...

        @pytest.mark.parametrize("val_dataset", ["data", "day"], indirect=True)
        @pytest.mark.min_recall(1)
        def test_indirect(): ...

        @pytest.mark.parametrize("yolo_model", [detect, lambda image: [("bolt", 1, (0, 0, 1, 1))]])
        @pytest.mark.max_false_positives(2)
        def test_direct(): ...
    """)
    result = project.run("-rp", *flags)
    result.assert_outcomes(passed=3, failed=5)
    assert all(
        f"PASSED test_it.py::test_{name}" in result.text
        for name in ("marker[good]", "indirect[good-day]", "direct[detect]")
    )


def test_yolo_model_with_shared_object_is_evaluated_per_parameter(project):
    project.write_tests("""
        import conftest

        def shared(image):
            return conftest.detect(image) if shared.is_enabled else []

        @pytest.fixture(params=[True, False])
        def yolo_model(request):
            shared.is_enabled = request.param
            return shared

        @pytest.mark.parametrize("unrelated", [1, 2])
        @pytest.mark.min_recall(0.7)
        def test_it(unrelated): ...
    """)
    project.run().assert_outcomes(passed=2, failed=2)
    assert project.call_count == 4


def test_parametrized_override_receives_configured_fixture(project):
    (project.path / "conftest.py").unlink()
    write_random_coco(project.path, 1)
    project.write_ini("detgate_data = labels.json", "detgate_predictions = results.json")
    project.write_tests("""
        from pytest_detgate import Model

        @pytest.fixture(params=[0.3, 0.95])
        def yolo_model(request, yolo_model):
            return Model(yolo_model, conf=request.param)

        @pytest.fixture(params=["i*", "*.jpg"])
        def val_dataset(request, val_dataset):
            return val_dataset.where(images=request.param)

        @pytest.mark.max_false_positives(100)
        def test_it(): ...
    """)
    project.run().assert_outcomes(passed=2, failed=2)


def test_split_flag_ignored_by_override_is_error(project):
    project.write_tests("""
        from pytest_detgate import load_dataset

        @pytest.fixture
        def val_dataset(): return load_dataset("data")

        @pytest.mark.min_recall(0)
        def test_it(): ...
    """)
    project.run("--detgate-split=test").assert_outcomes(errors=1)
    project.run("--detgate-split=val").assert_outcomes(passed=1)
    assert "detgate_imgsz=64 would be ignored" in project.run("--detgate-split=val", "--detgate-imgsz=64").flat_text


def test_detgate_evaluate_in_module_fixture_returns_comparable_reports(project):
    project.write_tests("""
        @pytest.fixture(scope="module")
        def changes(detgate):
            return detgate.evaluate(lambda image: []).compare(detgate.evaluate())

        def test_it(changes, val_dataset):
            assert (len(changes.lost), val_dataset.names[0], val_dataset[0].name) == (5, "bolt", "day/a.png")
    """)
    project.run().assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        ("return None", "returned None"),
        ("return 3", "weights path, a YOLO or a callable"),
        ("return 'no.pt'", "does not exist"),
    ],
)
def test_yolo_model_override_with_invalid_value_is_error(project, source, expected_text):
    project.write_tests(f"@pytest.fixture\ndef yolo_model(): {source}\n@pytest.mark.min_recall(0)\ndef test_it(): ...")
    result = project.run()
    result.assert_outcomes(errors=1)
    assert expected_text in result.flat_text


def test_gate_without_configuration_names_missing_setting(project):
    project.write_gate("xfail", "min_recall(0)")
    project.write_ini()
    assert "Set detgate_data" in project.run().flat_text
    (project.path / "conftest.py").unlink()
    result = project.run("--detgate-data=data")
    result.assert_outcomes(errors=1)
    assert "Set detgate_model" in result.flat_text


@pytest.mark.parametrize("flags", [[], ["-n2"]])
def test_model_or_data_flag_ignored_by_override_is_error(project, flags):
    project.write_gate("min_recall(0)")
    result = project.run("--detgate-model=new.pt", *flags)
    result.assert_outcomes(errors=1)
    assert "--detgate-model was given, but no evaluation used it" in result.flat_text
    project.write_tests("def test_it(detgate): detgate.evaluate(dataset='data/data.yaml')")
    result = project.run("--detgate-data=other", *flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "--detgate-data was given" in result.flat_text
