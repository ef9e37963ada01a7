"""Whole pytest processes: real weights, xdist, terminals and signals."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from pytest_detgate import load_dataset
from tests.support.datasets import snapshot_directory, write_file
from tests.support.oracles import count_predict_matches

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")


def extract_summary(result):
    return re.search(r"(?s)= detgate =+\n(.*?)\n=", result.text)[1].strip()


def test_cached_run_imports_no_heavy_library_and_keeps_dataset_unchanged(example):
    write_file(
        example.path / "conftest.py",
        "import sys\ndef pytest_unconfigure(): print('heavy', {'torch', 'pandas', 'cv2'} & {*sys.modules})",
    )
    before = snapshot_directory(example.path / "dataset")
    first, repeat, uncached = (
        example.run("-W", "error", *flags, subprocess=True) for flags in ([], [], ["--detgate-no-cache"])
    )
    assert first.ret == repeat.ret == uncached.ret == 0
    assert "heavy set()" in repeat.text
    assert (
        extract_summary(repeat).replace("24 cached", "24 images run")
        == extract_summary(first)
        == extract_summary(uncached)
    )
    assert snapshot_directory(example.path / "dataset") == before


def test_yolo_model_modified_by_test_body_does_not_affect_gates(example):
    example.write_tests("""
        def test_a(yolo_model, val_dataset):
            assert yolo_model.names[0] == "bolt"
            assert set(yolo_model(val_dataset[0].image(), classes=[0])[0].boxes.cls.tolist()) == {0}
            yolo_model.overrides["imgsz"] = 32

        @pytest.mark.min_recall(0.9, cls="nut")
        @pytest.mark.max_latency(60_000, images="night/*")
        def test_b(): ...

        class TestWrapped:
            @pytest.fixture
            def yolo_model(self, yolo_model):
                return lambda image: yolo_model.predict(image, imgsz=320, classes=[1], verbose=False)

            @pytest.mark.min_recall(0.9, cls="nut")
            def test_c(self): ...

        class TestChanged:
            @pytest.fixture
            def yolo_model(self, yolo_model):
                yolo_model.overrides.update(imgsz=320, classes=[0])
                return yolo_model

            def test_d(self, detection_report):
                assert detection_report.recall("nut") == 0
    """)
    example.run("test_it.py", "--detgate-model=weights/trays.pt", subprocess=True).assert_outcomes(passed=4)


@pytest.mark.torch
def test_screws_summary_is_equal_with_and_without_xdist(project, screws):
    (project.path / "conftest.py").unlink()
    project.write_ini(
        f"detgate_model = {screws}/yolo11n-screws.pt", f"detgate_data = {screws}/data.yaml", "detgate_json = r.json"
    )
    project.write_tests("pytestmark = pytest.mark.min_recall(0.8, cls='*')\ndef test_a(): ...\ndef test_b(): ...")
    serial, distributed = (project.run("--detgate-no-cache", *flags, subprocess=True) for flags in ([], ["-n2"]))
    distributed.assert_outcomes(passed=2)
    assert extract_summary(serial) == extract_summary(distributed)
    counts = count_predict_matches(screws / "yolo11n-screws.pt", load_dataset(screws / "data.yaml"))
    tp, fp, fn = map(sum, zip(*counts, strict=True))
    serial.stdout.re_match_lines([rf"total \(20 images\) +53 +{tp + fp} +{tp} +{fp} +{fn}$"])


@pytest.mark.slow
def test_xdist_evaluates_once_and_writes_identical_files(project):
    project.write_tests("""
        @pytest.mark.parametrize("n", range(8))
        @pytest.mark.min_recall(0.75, cls="*")
        @pytest.mark.min_recall(0.1, under=brightness(0))
        def test_it(n): ...
    """)
    report_flags = [
        f"--detgate-{report_format}=out/r.{report_format}" for report_format in ("json", "csv", "markdown", "html")
    ]
    serial, written = project.run(*report_flags), snapshot_directory(project.path / "out")
    distributed = project.run("-n2", *report_flags)
    distributed.assert_outcomes(failed=8)
    assert project.call_count == 2 * 8
    assert extract_summary(serial) == extract_summary(distributed)
    assert snapshot_directory(project.path / "out") == written


@pytest.mark.slow
def test_invalid_marker_under_xdist_is_test_error(project):
    project.write_gate("xfail", "min_recal(0.1)")
    result = project.run("-n2")
    result.assert_outcomes(errors=1)
    assert "Did you mean min_recall?" in result.flat_text


@needs_posix
@pytest.mark.slow
def test_xdist_with_killed_worker_finishes_other_tests(project):
    project.write_tests("""
        import os, time, conftest

        @pytest.fixture(scope="session")
        def yolo_model():
            def detect(image):
                if not os.path.exists("killed"):
                    open("killed", "w").close()
                    time.sleep(1)
                    os.kill(os.getpid(), 9)
                return conftest.detect(image)
            return detect

        @pytest.mark.parametrize("n", range(4))
        @pytest.mark.min_recall(0.7)
        def test_it(n): ...
    """)
    project.run("-n2", "--detgate-json=r.json").assert_outcomes(passed=3, failed=1)
    report = json.loads((project.path / "r.json").read_text())
    assert (project.call_count, report["passed"], len(report["problems"])) == (4, False, 1)


@pytest.mark.slow
def test_max_latency_under_xdist_excludes_other_workers(project):
    project.write_tests("""
        import os, time

        @pytest.fixture
        def yolo_model():
            def detect(image):
                os.mkdir("busy")
                time.sleep(0.002)
                os.rmdir("busy")
                return []
            return detect

        @pytest.mark.parametrize("n", range(4))
        @pytest.mark.max_latency(60_000)
        def test_it(n): ...
    """)
    project.run("-n2").assert_outcomes(passed=4)


@needs_posix
def test_run_in_terminal_shows_progress_bar_and_stops_on_sigint(project):
    import pty

    project.write_tests("""
        import time

        @pytest.fixture
        def yolo_model():
            return lambda image: time.sleep(600 if image[0, 0, 0] == 2 else 0.4) or []

        @pytest.mark.min_recall(0)
        def test_it(): ...
    """)
    controller_fd, terminal_fd = pty.openpty()
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-pdetgate"]
    default_interrupt = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen(command, stdout=terminal_fd, stderr=terminal_fd, preexec_fn=default_interrupt) as process:
        os.close(terminal_fd)
        output = b""
        while b"2/4" not in output:
            output += os.read(controller_fd, 4096)
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == pytest.ExitCode.INTERRUPTED
    os.close(controller_fd)
    assert re.search(rb"<\d\d:\d\d, +[\d.]+ images/s", output)
