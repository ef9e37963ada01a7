"""An evaluation sends nothing, installs nothing and does not modify the user's Ultralytics settings.

No test lets a runtime send: Python's sockets are mocked, and ONNX Runtime is stopped before it can load with telemetry.
"""

import json
import os
import shutil
import subprocess
import sys

import onnxruntime
import pytest

from pytest_detgate import evaluate
from tests.support.datasets import TRAYS_DATA, TRAYS_WEIGHTS, snapshot_directory, write_file

pytestmark = pytest.mark.torch

# As a sitecustomize module, it runs in every child process, Dask's and xdist's workers included.
IMPORT_GUARD = """
import os, sys
REQUIRED = {"onnxruntime": "ORT_DISABLE_TELEMETRY", "ultralytics": "YOLO_OFFLINE"}
LOG_PATH = os.path.join(os.path.dirname(__file__), "imports.log")

def check_import(event, arguments):
    if event == "exec" and getattr(arguments[0], "co_filename", "").endswith("__init__.py"):
        package = os.path.dirname(arguments[0].co_filename)
        name = os.path.basename(package)
        if name in REQUIRED and not os.path.exists(os.path.join(package, "..", "__init__.py")):
            is_disabled = os.environ.get(REQUIRED[name]) in ("1", "true")
            with open(LOG_PATH, "a") as log:
                print(name, is_disabled, file=log)
            if not is_disabled:
                raise ImportError(f"{name} would load without {REQUIRED[name]}")

sys.addaudithook(check_import)
"""


@pytest.fixture
def onnx_path(export):
    return export(imgsz=(256, 320))


def build_environment(home_directory, *removed_prefixes):
    """Return the variables of a user's shell, without the test session's own protections."""
    prefixes = ("YOLO_", "PYTEST", "CI", "XDG_", *removed_prefixes)
    variables = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    return variables | {"HOME": str(home_directory)}


def run_guarded(directory, *arguments):
    """Run Python under `IMPORT_GUARD`, and return the guard's log lines."""
    write_file(directory / "guard/sitecustomize.py", IMPORT_GUARD)
    python_path = os.pathsep.join([str(directory / "guard"), *filter(None, [os.getenv("PYTHONPATH")])])
    environment = build_environment(directory, "ORT_") | {"PYTHONPATH": python_path}
    process = subprocess.run(
        [sys.executable, *arguments], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return (directory / "guard/imports.log").read_text().splitlines()


def test_import_guard_without_the_plugin_stops_onnx_runtime(tmp_path):
    script = "import contextlib\nwith contextlib.suppress(ImportError): import onnxruntime"
    assert run_guarded(tmp_path, "-c", script) == ["onnxruntime False"]


@pytest.mark.parametrize("is_export", [True, False])
def test_evaluate_disables_telemetry_before_loading(tmp_path, onnx_path, is_export):
    model, settings = (onnx_path, "workers=1") if is_export else (TRAYS_WEIGHTS, "engine='onnx'")
    script = f"import sys, pytest_detgate as d; d.evaluate(sys.argv[1], d.load_dataset(sys.argv[2])[:2], {settings})"
    assert run_guarded(tmp_path, "-c", script, model, TRAYS_DATA) == ["ultralytics True", "onnxruntime True"]
    assert not (tmp_path / ".config").exists()


def test_pytest_disables_telemetry_before_conftest_and_latency(tmp_path, onnx_path):
    write_file(tmp_path / "conftest.py", "import onnxruntime")
    write_file(tmp_path / "test_it.py", "import pytest\n@pytest.mark.max_latency(60_000)\ndef test_latency(): ...")
    flags = ["--disable-plugin-autoload", "-pdetgate", f"--detgate-model={onnx_path}", f"--detgate-data={TRAYS_DATA}"]
    assert run_guarded(tmp_path, "-m", "pytest", *flags) == ["onnxruntime True", "ultralytics True"]


DASK_SCRIPT = """
import os, sys
from distributed import LocalCluster

if __name__ == "__main__":
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:  # Before any variable is set.
        import pytest_detgate
        os.environ["YOLO_OFFLINE"], os.environ["YOLO_CONFIG_DIR"] = "true", os.getcwd()
        from ultralytics import YOLO
        dataset = pytest_detgate.load_dataset(sys.argv[2])[:2]
        model = YOLO(sys.argv[1], task="detect")
        assert pytest_detgate.evaluate(model, dataset, scheduler=cluster.scheduler_address).counts().tp
"""


def test_dask_worker_with_a_yolo_object_loads_libraries_offline(tmp_path, onnx_path):
    script = write_file(tmp_path / "script.py", DASK_SCRIPT)
    assert run_guarded(tmp_path, script, onnx_path, TRAYS_DATA) == ["ultralytics True"] * 2 + ["onnxruntime True"]
    assert not (tmp_path / ".config").exists()


@pytest.mark.parametrize("workers", [1, 2])
def test_evaluate_with_onnx_runtime_already_loaded_disables_events_first(onnx_path, six_trays, monkeypatch, workers):
    calls, open_session = [], onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "disable_telemetry_events", lambda: calls.append("disable"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a, **k: calls.append("open") or open_session(*a, **k))
    evaluate(onnx_path, six_trays, workers=workers)
    assert (calls[0], calls[-1]) == ("disable", "open")


SETTINGS_SCRIPT = """
import json, pathlib, sys, pytest_detgate
from pytest_detgate.inference.backends.ultralytics.sandbox import use_sandbox
with use_sandbox():
    import ultralytics
path = pathlib.Path(sys.argv[1])
fonts = [font.name for font in ultralytics.utils.USER_CONFIG_DIR.glob("*.ttf")]
before_update = [ultralytics.settings["datasets_dir"], fonts, path.read_text()]
ultralytics.settings.update(runs_dir="updated")
print(json.dumps([*before_update, json.loads(path.read_text())["runs_dir"]]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses the configuration directory of Linux")
@pytest.mark.parametrize(("variable", "is_outdated"), [("XDG_CONFIG_HOME", False), ("YOLO_CONFIG_DIR", True)])
def test_import_reads_user_settings_without_rewriting_them(tmp_path, variable, is_outdated):
    from ultralytics import settings

    content = json.dumps(
        {**settings, "datasets_dir": "/user/datasets", **({"settings_version": "0.0.1"} if is_outdated else {})}
    )
    path = write_file(tmp_path / "config/Ultralytics/settings.json", content)
    write_file(path.with_name("Arial.ttf"), "font")
    (tmp_path / "tmp").mkdir()
    environment = build_environment(tmp_path) | {variable: str(tmp_path / "config"), "TMPDIR": str(tmp_path / "tmp")}
    output = subprocess.check_output([sys.executable, "-c", SETTINGS_SCRIPT, path], env=environment, text=True)
    datasets_directory, fonts, stored, updated = json.loads(output)
    assert (fonts, stored, updated) == (["Arial.ttf"], content, "updated")
    assert is_outdated or datasets_directory == "/user/datasets"  # Some releases reset outdated settings.
    assert snapshot_directory(tmp_path / "tmp") == {}


MOCKED_SOCKETS_SCRIPT = """
import os, socket, subprocess, sys, threading
def reject_connection(*args, **kwargs):
    print("NETWORK", args, flush=True)
    raise OSError
socket.getaddrinfo = socket.create_connection = socket.socket.connect = socket.socket.connect_ex = reject_connection
import numpy, pytest_detgate
if sys.argv[1] == "ultralytics first":
    import ultralytics.utils.events
    ultralytics.utils.events.events.enabled = True
    print("START")
print_options = numpy.get_printoptions()
for model in sys.argv[3:]:
    print(pytest_detgate.evaluate(model, sys.argv[2], imgsz=320 if model.endswith(".onnx") else None).counts().tp > 150)
from ultralytics import YOLO
customized = YOLO(sys.argv[4])
customized.add_callback("on_predict_end", lambda predictor: None)
print(pytest_detgate.evaluate(customized, sys.argv[2]).counts().tp > 150)
for thread in threading.enumerate()[1:]:
    thread.join(2)
print(numpy.get_printoptions() == print_options, "YOLO_OFFLINE" in os.environ, sys.modules.get("openvino_telemetry"))
"""


@pytest.mark.parametrize("import_order", ["plugin first", "ultralytics first"])
def test_evaluate_with_mocked_sockets_opens_no_connection_and_restores_globals(export, tmp_path, import_order):
    (tmp_path / "the user's").mkdir()
    # Ultralytics strips the apostrophe and renames a YOLOv5 file, and would then download the missing path.
    renamed_weights = shutil.copy(TRAYS_WEIGHTS, tmp_path / "the user's/yolov5n.pt")
    models = [renamed_weights, TRAYS_WEIGHTS, export(dynamic=True), export(format="openvino", imgsz=(256, 320))]
    environment = build_environment(tmp_path, "OPENVINO_")
    command = [sys.executable, "-c", MOCKED_SOCKETS_SCRIPT, import_order, TRAYS_DATA, *models]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    output = process.stdout.rpartition("START")[2]
    assert "NETWORK" not in output
    assert output.split()[-8:] == ["True"] * 6 + ["False", "None"], process.stderr
    assert not (tmp_path / "intel").exists()  # OpenVINO's telemetry stores its client id there.
