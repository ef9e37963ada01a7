"""A gate is never silently skipped, and a report is never stale or written over another file."""

import json

import pytest

from tests.support.datasets import snapshot_directory, write_file

FORMATS = ("json", "csv", "markdown", "html")
REPORT_FLAGS = [f"--detgate-{report_format}=out/r.{report_format}" for report_format in FORMATS]


@pytest.mark.parametrize(
    ("marker", "expected_text"),
    [
        ("max_false_negatives(0)", "Did you mean max_misses?"),
        ("max_fp(0)", "Did you mean max_false_positives?"),
        ("min_f1_score(0.9)", "Did you mean min_f1?"),
        ("min_accuracy(0.9)", "Did you mean min_f1?"),
        ("max_loss(1)", "Did you mean max_lost?"),
        ("min_zzz(1)", "Valid markers: min_recall"),
    ],
)
def test_unregistered_gate_like_marker_is_error_only_if_plugin_is_used(project, marker, expected_text):
    project.write_gate(marker)
    result = project.run()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert expected_text in result.flat_text
    project.write_ini("detgate_data = data", f"markers = {marker}: mine")
    project.run().assert_outcomes(passed=1)
    project.write_ini()
    project.run().assert_outcomes(passed=1)


@pytest.mark.parametrize("flags", [[], ["-n2"], ["-o", "empty_parameter_set_mark=xfail"]])
def test_yolo_model_with_empty_parameter_set_is_error(project, flags):
    project.write_tests("""
        import glob

        @pytest.fixture(params=glob.glob("weights/*.pt"))
        def yolo_model(request): return request.param

        @pytest.mark.min_recall(0.9)
        def test_marker(): ...

        def test_fixture(detection_report): ...

        @pytest.mark.skipif(True, reason="intentional")
        @pytest.mark.min_recall(0.9)
        def test_skipped(): ...

        @pytest.mark.parametrize("x", [])
        def test_unrelated(x): ...
    """)
    outcomes = project.run(*flags).parseoutcomes()
    assert (outcomes["errors"], outcomes.get("skipped", 0) + outcomes.get("xfailed", 0)) == (2, 2)


def test_failed_gate_with_skipping_body_fails(project):
    project.write_tests("""
        import unittest

        @pytest.mark.min_recall(0.9)
        def test_failing(): pytest.skip("later")

        @pytest.mark.min_recall(0.1)
        def test_passing(): pytest.importorskip("absent")

        def test_check(detgate):
            detgate.check("x", 2, at_most=1)
            pytest.skip("later")

        @pytest.mark.min_recall(0.9)
        class Case(unittest.TestCase):
            def test_failing(self): self.skipTest("later")

            @unittest.skip("intentional")
            def test_never_run(self): ...
    """)
    result = project.run("--detgate-json=r.json")
    result.assert_outcomes(failed=3, skipped=2)
    assert "recall is 0.714 (5 of 7), below 0.9" in result.flat_text
    assert not json.loads((project.path / "r.json").read_text())["passed"]


def test_unevaluable_gate_added_by_fixture_is_error(project):
    project.write_tests("""
        @pytest.fixture
        def add_marker(request): request.applymarker(pytest.mark.min_recall(0.1, cls="blot"))

        @pytest.mark.min_recall(0.1)
        def test_a(): ...
        def test_b(add_marker): ...
    """)
    project.run().assert_outcomes(passed=1, errors=1)


@pytest.mark.parametrize("flags", [[], ["-n2"]])
@pytest.mark.parametrize(
    ("name", "content", "extra_arguments"),
    [
        ("test_it.py", "import absent", []),
        ("conftest.py", "import absent", []),
        ("test_it.py", "import pytest\n@pytest.mark.min_recal(1)\ndef test_it(): ...", []),
        ("test_it.py", "import pytest\n@pytest.mark.skip\n@pytest.mark.min_recall(1)\ndef test_it(): ...", []),
        ("other.txt", "", ["--detgate-conf=80"]),
        ("other.txt", "", ["--detgate-cnof=0.3"]),
        ("other.txt", "", ["--no-such-flag"]),
        ("other.txt", "", ["-k", "nothing"]),
    ],
)
def test_run_without_results_removes_previous_reports(project, flags, name, content, extra_arguments):
    project.write_gate("min_recall(0.1)")
    project.run(*REPORT_FLAGS).assert_outcomes(passed=1)
    previous_reports = set(snapshot_directory(project.path / "out").values())
    write_file(project.path / name, content)
    project.run(*REPORT_FLAGS, *extra_arguments, *flags)
    assert not previous_reports & set(snapshot_directory(project.path / "out").values())


@pytest.mark.parametrize("phase", ["import", "test"])
def test_killed_run_leaves_no_previous_reports(project, phase):
    project.write_gate("min_recall(0.1)")
    project.run(*REPORT_FLAGS).assert_outcomes(passed=1)
    statement = "import os; os.kill(os.getpid(), 9)"
    write_file(project.path / "test_kill.py", statement if phase == "import" else f"def test_kill(): {statement}")
    assert project.run(*REPORT_FLAGS, subprocess=True).ret != 0
    assert not snapshot_directory(project.path / "out")


@pytest.mark.parametrize("flags", [[], ["-n2"]])
def test_run_that_exceeds_max_warnings_is_not_passed_or_recorded(project, flags):
    project.write_tests("import warnings\n@pytest.mark.no_regression\ndef test_it(): warnings.warn('careful')")
    for max_warnings, expected_exit_code in ((0, pytest.ExitCode.MAX_WARNINGS_ERROR), (1, pytest.ExitCode.OK)):
        arguments = ["--detgate-update-baseline", "--detgate-json=r.json", "-Wdefault::UserWarning", *flags]
        assert project.run(f"--max-warnings={max_warnings}", *arguments).ret == expected_exit_code
        passed = json.loads((project.path / "r.json").read_text())["passed"]
        assert passed == (project.path / "detgate-baseline.json").exists() == bool(max_warnings)


@pytest.mark.parametrize("name", ["yolo_model", "val_dataset"])
@pytest.mark.parametrize("statement", ["pytest.importorskip('absent')", "raise __import__('unittest').SkipTest"])
def test_model_or_dataset_fixture_that_skips_is_error(project, name, statement):
    project.write_tests(f"""
        @pytest.fixture(scope="module")
        def runtime(): {statement}

        @pytest.fixture(scope="module")
        def {name}(runtime): ...

        @pytest.mark.min_recall(0.1)
        def test_marker(): ...

        def test_fixture(detection_report): ...

        @pytest.mark.skipif(True, reason="intentional")
        @pytest.mark.min_recall(0.1)
        def test_skipped(): ...

        def test_unrelated(runtime): ...
    """)
    result = project.run()
    result.assert_outcomes(errors=2, skipped=2)
    assert f"The {name} fixture skipped" in result.flat_text


def test_other_fixture_that_skips_skips_gate(project):
    project.write_tests("""
        @pytest.fixture
        def gpu(): pytest.skip("no GPU")

        @pytest.mark.max_latency(5)
        def test_it(gpu): ...
    """)
    project.run().assert_outcomes(skipped=1)


def test_help_and_unrelated_tests_keep_previous_reports(project):
    project.write_ini("detgate_data = data", "detgate_json = r.json")
    project.write_gate("min_recall(0.1)")
    project.write_tests("def test_it(): ...", "test_other")
    for flags in ([], ["--help"], ["--markers"], ["--collect-only"], ["test_other.py"]):
        project.run(*flags)
        assert json.loads((project.path / "r.json").read_text())["gates"]


@pytest.mark.parametrize("report_format", FORMATS)
@pytest.mark.parametrize("name", ["test_it.py", "tox.ini", "data/labels/val/day/a.txt", "detections.json", "meta.csv"])
def test_report_path_of_unrelated_file_is_error(project, report_format, name):
    project.write_gate("min_recall(0.1)")
    write_file(project.path / "meta.csv", "image,labels\n")
    before = (project.path / name).read_bytes()
    result = project.run(f"--detgate-{report_format}={name}")
    assert (result.ret != 0, project.call_count, (project.path / name).read_bytes()) == (True, 0, before)
    assert "would overwrite" in result.flat_text


def test_report_overwrites_empty_file_and_earlier_report_of_same_format(project):
    project.write_gate("min_recall(0.1)")
    signatures = {
        "json": '{\n "format": "pytest-detgate report",\n "version": 1',
        "csv": "image,labels,detections,tp,fp,fn,evaluation\r\n",
        "markdown": "## detgate FAILED: 1 of 1 gates missed\n",
        "html": '<!doctype html>\n<html lang="en">\n<head>\n<title>detgate: no gates</title>',
    }
    for contents in (dict.fromkeys(signatures, ""), signatures, {}):
        for report_format, content in contents.items():
            write_file(project.path / f"out/r.{report_format}", content)
        assert project.run(*REPORT_FLAGS).ret == 0
    assert project.run("--detgate-json=out/r.html").ret != 0


@pytest.mark.parametrize("flags", [[], ["-n2"]])
def test_rerun_measures_latency_again_and_reports_last_attempt(project, flags):
    project.write_tests("""
        import os, time

        @pytest.fixture(scope="session")
        def yolo_model():
            return lambda image: time.sleep(0 if os.path.exists("tried") else 0.011) or []

        @pytest.mark.max_latency(10)
        def test_it(): open("tried", "w").close()
    """)
    result = project.run("-prerunfailures", "--reruns=1", "--detgate-json=r.json", "--junitxml=r.xml", *flags)
    assert (result.ret, result.parseoutcomes()["rerun"]) == (0, 1)
    assert [gate["passed"] for gate in json.loads((project.path / "r.json").read_text())["gates"]] == [True]


def test_timeout_is_not_a_detector_error_and_is_not_cached(project):
    project.write_tests("""
        import os, time, conftest

        @pytest.fixture(scope="session")
        def yolo_model():
            def detect(image):
                if not os.path.exists("tried"):
                    open("tried", "w").close()
                    time.sleep(30)
                return conftest.detect(image)
            return detect

        @pytest.mark.timeout(3)
        @pytest.mark.min_recall(0.1)
        def test_a(): ...

        @pytest.mark.min_recall(0.1)
        def test_b(): ...
    """)
    result = project.run("-ptimeout", subprocess=True)
    result.assert_outcomes(errors=1, passed=1)
    assert "The detector raised" not in result.text


def test_dataset_gates_run_without_model_or_training_labels(project):
    (project.path / "conftest.py").unlink()
    image_bytes = (project.path / "data/images/val/day/a.png").read_bytes()
    write_file(project.path / "data/images/train/copy.png", image_bytes)
    write_file(project.path / "data/data.yaml", "train: images/train\nval: images/val\nnames: [bolt, nut, washer]")
    project.write_gate("max_leaked(0)", "max_leaked(0, images='night/*')", "max_duplicates(0)")
    result = project.run("--detgate-html=r.html", "--detgate-markdown=r.md")
    result.assert_outcomes(failed=1)
    assert "day/a.png = copy.png (identical)" in result.flat_text
    assert "1 of 3 gates failed" in result.flat_text
    project.write_gate("max_leaked(9, against='test')")
    project.run().assert_outcomes(errors=1)
