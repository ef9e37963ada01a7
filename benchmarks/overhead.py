"""The time that the plugin, additional gates, baselines and the HTML report add to a pytest run."""

import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from pytest_detgate import load_dataset

from . import inputs
from .timing import PYTEST_COMMAND, measure_process, time_process

SAVED_PREDICTIONS_COMMAND = [*PYTEST_COMMAND, "--detgate-data=labels.json", "--detgate-predictions=results.json"]
# The machine's speed drifts by more than the plugin's overhead. Two sessions that share one core drift equally.
SESSION_SCRIPT = """
import os, sys, time, pytest
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
start = time.process_time()
pytest.main(["-q", "--disable-plugin-autoload", "-pno:cacheprovider", *sys.argv[1:]])
print(time.process_time() - start)
"""
SESSION_PAIR_COUNT = 21


def _build_test_module(gate_count, threshold):
    markers = [
        f'min_recall({threshold}, cls="kind {index % 80 + 1}", conf={0.1 + index % 50 / 100:.2f})'
        if index % 4
        else f'min_map({threshold}, cls="kind {index % 80 + 1}")'
        for index in range(gate_count)
    ]
    tests = [f"@pytest.mark.{marker}\ndef test_{index}(): ...\n" for index, marker in enumerate(markers)]
    return "import pytest\n" + "".join(tests)


def _time_session_pair(directory):
    """Return the CPU times of two concurrent sessions, with an empty plugin and with pytest-detgate."""
    (directory / "empty_plugin.py").touch()

    def time_session(flags):
        return float(time_process([sys.executable, "-c", SESSION_SCRIPT, *flags], directory)[1].split()[-1])

    with ThreadPoolExecutor(2) as executor:
        return list(executor.map(time_session, [["-p", "empty_plugin"], ["-p", "pytest_detgate.plugin"]]))


def benchmark_plugin(scratch_directory, options):
    yield "case", "added"
    for test_count in (10, 1000):
        (scratch_directory / "test_plain.py").write_text("".join(f"def test_{n}(): ...\n" for n in range(test_count)))
        pairs = [_time_session_pair(scratch_directory) for _ in range(SESSION_PAIR_COUNT)]
        base_seconds, plugin_seconds = np.array(pairs).T
        low, median, high = np.percentile(1000 * (plugin_seconds - base_seconds), [25, 50, 75])
        case = f"the plugin, to {test_count:,} tests without gates ({np.median(base_seconds):.2f} s)"
        yield case, f"{median:.0f} ms (quartiles {low:.0f} and {high:.0f})"
    (scratch_directory / "test_plain.py").unlink()
    inputs.write_coco_files(scratch_directory, 5000, 7, 100, 80)
    for case, threshold in (("passing", 0.01), ("failing", 0.999)):
        seconds = []
        for gate_count in (1, 201):
            (scratch_directory / "test_gates.py").write_text(_build_test_module(gate_count, threshold))
            seconds.append(time_process(SAVED_PREDICTIONS_COMMAND, scratch_directory, 3, exit_codes=(0, 1))[0])
        yield f"200 more {case} gates on 500,000 detections", f"{seconds[1] - seconds[0]:.2f} s"
    command = [*SAVED_PREDICTIONS_COMMAND, "-k", "test_0"]
    threshold_seconds, _ = time_process(command, scratch_directory, 3, exit_codes=(1,))
    (scratch_directory / "test_gates.py").write_text(
        "import pytest\n@pytest.mark.no_regression(alpha=0.05)\ndef test_it(): ..."
    )
    for case, flags in (("recording", ["--detgate-update-baseline"]), ("comparing with", [])):
        added_seconds = time_process(SAVED_PREDICTIONS_COMMAND + flags, scratch_directory, 2)[0] - threshold_seconds
        yield f"{case} a baseline of those detections", f"{added_seconds:.2f} s"


def benchmark_baseline(scratch_directory, options):
    yield "run on 50,000 images and 5,000,000 saved detections", "cost"
    inputs.write_coco_files(scratch_directory, 50_000, 7, 100, 80)
    (scratch_directory / "test_gates.py").write_text(
        "import pytest\n@pytest.mark.min_recall(0.01)\ndef test_threshold(): ...\n"
        "@pytest.mark.no_regression\ndef test_baseline(): ..."
    )
    update = ["-k", "test_baseline", "--detgate-update-baseline"]
    cases = {
        "a fixed threshold alone": ["-k", "test_threshold"],
        "recording the first baseline": update,
        "comparing with it": ["-k", "test_baseline"],
        "recording again, which compares too": update,
    }
    for case, flags in cases.items():
        yield case, str(measure_process(SAVED_PREDICTIONS_COMMAND + flags, scratch_directory))


def benchmark_html(scratch_directory, options):
    yield "input", "added", "size"
    inputs.write_coco_files(scratch_directory, 5000, 7, 100, 80, side=1280)
    source = load_dataset(options.data, options.split)
    encoded_images = [cv2.imencode(".jpg", cv2.resize(sample.image(), (1280, 1280)))[1] for sample in source[:20]]
    for index in range(1, 5001):
        encoded_images[index % len(encoded_images)].tofile(scratch_directory / f"{index}.jpg")
    (scratch_directory / "test_gates.py").write_text(_build_test_module(40, 0.999))
    base_seconds, html_seconds = (
        time_process(SAVED_PREDICTIONS_COMMAND + extra, scratch_directory, 2, exit_codes=(1,))[0]
        for extra in ([], ["--detgate-html=r.html"])
    )
    megabytes = (scratch_directory / "r.html").stat().st_size / 1e6
    yield "5,000 images of 1280x1280, 40 failed gates", f"{html_seconds - base_seconds:.1f} s", f"{megabytes:.1f} MB"
