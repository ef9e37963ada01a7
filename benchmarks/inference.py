"""Whole-process timings with a real model, compared with Ultralytics: first and repeat runs, tasks and conditions."""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import matplotlib

from tests.support.exports import convert_to_openvino

from . import inputs
from .timing import PYTEST_COMMAND, measure_process, time_process

VGA, TWELVE_MP, UHD = (640, 480), (4000, 3000), (3840, 2160)


class Case(NamedTuple):
    name: str
    image_count: int
    size: tuple[int, int]
    imgsz: int
    model_format: str = "pt"


CASES = [
    Case("1,000 images at 320", 1000, VGA, 320),
    Case("200 images at 320", 200, VGA, 320),
    Case("200 images at 640", 200, VGA, 640),
    Case("100 photos of 12 MP at 640", 100, TWELVE_MP, 640),
    Case("your own ONNX, 1,000 images at 320", 1000, VGA, 320, "onnx"),
    Case("your own OpenVINO, 1,000 images at 320", 1000, VGA, 320, "openvino"),
]
TASK_CASES = {
    "segment, 10 images of 4K at 640": ("segment", 10, UHD, 640),
    "segment, 200 images at 320": ("segment", 200, VGA, 320),
    "pose, 200 images at 320": ("pose", 200, VGA, 320),
    "obb, 200 images at 320": ("obb", 200, VGA, 320),
}
# The breakdown of the first run with markers.
PROFILE_HEADINGS = ("start and exit", "the network", "other work on images", "limit")
# OpenVINO would use bfloat16 where the processor supports it. Both sides are timed in fp32.
FP32_PREAMBLE = """
import sys
if any("_openvino_model" in argument for argument in sys.argv):
    import openvino
    compile_model = openvino.Core.compile_model
    openvino.Core.compile_model = lambda core, model, device_name, config: compile_model(
        core, model, device_name, config | {"INFERENCE_PRECISION_HINT": "f32"}
    )
"""
YOLO_COMMAND = [sys.executable, "-c", FP32_PREAMBLE + "from ultralytics.cfg import entrypoint; entrypoint()"]
PREDICT_SCRIPT = """
from ultralytics import YOLO
for result in YOLO(sys.argv[1]).predict("images/val", imgsz=int(sys.argv[2]), stream=True, verbose=False):
    pass
"""
EVALUATE_SCRIPT = """
import sys, pytest_detgate
print(pytest_detgate.evaluate(sys.argv[1], "data.yaml", imgsz=sys.argv[2], cache_dir=".pytest_cache/own").map())
"""
TEST_MODULE = """
import pytest
from pytest_detgate.conditions import blur, brightness, jpeg

@pytest.mark.min_recall(0.0)
@pytest.mark.min_map(0.0)
def test_markers(): ...

def test_fixture(detection_report):
    assert detection_report.map() >= 0

@pytest.mark.min_recall(0.0, under=blur(1))
@pytest.mark.min_recall(0.0, under=brightness(0.8))
@pytest.mark.min_recall(0.0, under=jpeg(70))
def test_conditions(): ...
"""


class Workspace:
    """A directory of datasets and exports, each created once and outside the timings."""

    def __init__(self, scratch_directory, options):
        self.scratch_directory, self.options = scratch_directory, options
        # For this process and its children. They also inherit the telemetry opt-outs that pytest_detgate has set.
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(scratch_directory))
        # `yolo val` would try to download a font for its plots.
        (scratch_directory / "Ultralytics").mkdir()
        shutil.copy(
            Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), scratch_directory / "Ultralytics/Arial.ttf"
        )

    def get_dataset(self, image_count, size, task="detect"):
        directory = self.scratch_directory / f"{task}-{image_count}-{size[0]}"
        if not directory.exists():
            inputs.write_photo_dataset(directory, self.options, image_count, [size], task)
            (directory / "test_gates.py").write_text(TEST_MODULE)
            shutil.copy(Path(__file__).with_name("stopwatch.py"), directory)
            (directory / "pytest.ini").write_text("[pytest]\ntestpaths = test_gates.py\n")
        return directory

    def get_model(self, model_format, imgsz):
        """Return the model's path. ONNX is exported with Ultralytics' defaults, and OpenVINO is converted from it."""
        weights = self.scratch_directory / f"at{imgsz}.pt"
        suffix = {"pt": ".pt", "onnx": ".onnx", "openvino": "_openvino_model"}[model_format]
        model = weights.with_name(weights.stem + suffix)
        if not weights.exists():
            shutil.copyfile(self.options.weights, weights)
        if model_format == "openvino" and not model.exists():
            convert_to_openvino(self.get_model("onnx", imgsz))
        elif not model.exists():
            arguments = [f"model={weights}", f"format={model_format}", f"imgsz={imgsz}"]
            measure_process([*YOLO_COMMAND, "export", *arguments], self.scratch_directory)
        return model

    def measure_val(self, model, directory, imgsz):
        (directory / "labels/val.cache").unlink(missing_ok=True)
        arguments = [f"model={model}", "data=data.yaml", f"imgsz={imgsz}", f"project={self.scratch_directory}"]
        return measure_process([*YOLO_COMMAND, "val", *arguments], directory)

    def measure_predict(self, model, directory, imgsz):
        return measure_process([sys.executable, "-c", FP32_PREAMBLE + PREDICT_SCRIPT, model, str(imgsz)], directory)


def measure_first_run(command, directory):
    shutil.rmtree(directory / ".pytest_cache", ignore_errors=True)
    return measure_process(command, directory)


def build_command(interface, model, imgsz):
    if interface == "evaluate":
        return [sys.executable, "-c", EVALUATE_SCRIPT, model, str(imgsz)]
    flags = [f"--detgate-model={model}", "--detgate-data=data.yaml", f"--detgate-imgsz={imgsz}"]
    return [*PYTEST_COMMAND, *flags, "-k", interface]


def benchmark_first_and_repeat(scratch_directory, options):
    """Yield the table rows. Ratios compare with the faster of `yolo val` and `predict()` on the same file."""
    interfaces = ["markers"] if options.markers_only else ["markers", "fixture", "evaluate"]
    headings = [f"{run}, {interface}" for interface in interfaces for run in ("first run", "repeat")]
    yield "input", "`yolo val`", "`predict()`", "`predict()` on its ONNX export", *headings, *PROFILE_HEADINGS
    workspace = Workspace(scratch_directory, options)
    for case in CASES:
        if options.only not in case.name:
            continue
        rounds = [_time_round(workspace, case, interfaces) for _ in range(options.rounds)]
        best = {name: min(timings[name] for timings in rounds) for name in rounds[0]}
        reference = min(best["val"], best["predict"])
        cells = [f"{best[name]:.1f} s" if name in best else "" for name in ("val", "predict", "exported")]
        for interface in interfaces:
            first, repeat = best[interface], best[f"{interface} repeat"]
            cells += [f"{first:.1f} s ({reference / first:.2f}x)", f"{repeat:.2f} s ({reference / repeat:.0f}x)"]
        fastest = min(rounds, key=lambda timings: timings["markers"])
        total, inference, network = fastest["markers"], fastest["inference"], fastest["network"]
        cells += [f"{seconds:.1f} s" for seconds in (total - inference, network, inference - network)]
        yield case.name, *cells, f"{reference / network:.1f}x"


def _time_round(workspace, case, interfaces):
    """Time each command once, so that drift in the machine's speed affects all of them equally."""
    directory = workspace.get_dataset(case.image_count, case.size)
    model = workspace.get_model(case.model_format, case.imgsz)
    seconds = {
        "val": workspace.measure_val(model, directory, case.imgsz).seconds,
        "predict": workspace.measure_predict(model, directory, case.imgsz).seconds,
    }
    for interface in interfaces:
        command = build_command(interface, model, case.imgsz)
        if interface == "markers":
            seconds[interface] = measure_first_run([*command, "-p", "stopwatch"], directory).seconds
            seconds["inference"], seconds["network"] = json.loads((directory / "stopwatch.json").read_text())
        else:
            seconds[interface] = measure_first_run(command, directory).seconds
        seconds[f"{interface} repeat"] = time_process(command, directory, repeats=3)[0]
    if case.model_format == "pt":
        export = workspace.get_model("onnx", case.imgsz)
        seconds["exported"] = workspace.measure_predict(export, directory, case.imgsz).seconds
    return seconds


def benchmark_tasks(scratch_directory, options):
    yield "input", "`yolo val`", "`predict()`", "first run"
    workspace = Workspace(scratch_directory, options)
    for name, (task, image_count, size, imgsz) in TASK_CASES.items():
        if options.only not in name:
            continue
        directory = workspace.get_dataset(image_count, size, task)
        model = inputs.write_task_weights(options.weights, task, scratch_directory)
        rounds = [
            (
                workspace.measure_val(model, directory, imgsz),
                workspace.measure_predict(model, directory, imgsz),
                measure_first_run(build_command("markers", model, imgsz), directory),
            )
            for _ in range(options.rounds)
        ]
        val, predict, first = map(min, zip(*rounds, strict=True))
        yield name, val, predict, f"{first} ({min(val, predict).seconds / first.seconds:.2f}x)"


def benchmark_conditions(scratch_directory, options):
    yield "200 images at 320", "first run", "with three conditions"
    workspace = Workspace(scratch_directory, options)
    directory = workspace.get_dataset(200, VGA)
    for model_format in ("pt", "onnx"):
        commands = [
            build_command(interface, workspace.get_model(model_format, 320), 320)
            for interface in ("markers", "conditions")
        ]
        rounds = [[measure_first_run(command, directory) for command in commands] for _ in range(options.rounds)]
        yield f".{model_format}", *map(min, zip(*rounds, strict=True))
