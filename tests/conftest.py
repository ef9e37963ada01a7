import compileall
import gc
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from _pytest.pytester import SysModulesSnapshot

import pytest_detgate
from tests.support.datasets import (
    DETECTIONS,
    EXAMPLE_DIRECTORY,
    LABELS,
    ROOT,
    make_scripted_detector,
    write_yolo_dataset,
)
from tests.support.project import Project

# Where Python writes no bytecode, each child process would compile the package again.
compileall.compile_dir(ROOT / "pytest_detgate", quiet=2)

# Tests that call Ultralytics or Transformers themselves, as an oracle or to export, must report nothing either.
# Importing pytest_detgate has disabled the telemetry of ONNX Runtime and OpenVINO.
_CONFIG = tempfile.TemporaryDirectory()
os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": _CONFIG.name}
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# xdist has a worker on each core, so the thread pools of the workers and their child processes would only compete.
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}
os.environ.pop("GITHUB_STEP_SUMMARY", None)

MARKER_OF_FIXTURE = {"example": "torch", "export": "torch", "untrained": "torch", "browser": "browser"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for fixture in MARKER_OF_FIXTURE.keys() & set(item.fixturenames):
            item.add_marker(MARKER_OF_FIXTURE[fixture])
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(value, list) and "-n2" in map(str, value) for value in parameters):
            item.add_marker("slow")
    # The longest test starts first, so that no worker is left alone with it at the end.
    items.sort(key=lambda item: not item.get_closest_marker("download"))


@pytest.fixture(scope="session", autouse=True)
def freeze_heap():
    """Exclude existing objects, such as torch's, from the garbage collections that end each in-process pytest run."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def keep_libraries_imported(tmp_path_factory):
    """Make pytester unload only a project's own modules. torch, NumPy and others cannot be imported twice."""
    temporary_directory = str(tmp_path_factory.getbasetemp())

    def is_library(name):
        return not str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(temporary_directory)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("_pytest.pytester.SysModulesSnapshot", lambda preserve: SysModulesSnapshot(is_library))
        yield


@pytest.fixture(scope="session")
def shared():
    directory = ROOT.parent / "shared/data"
    if not directory.is_dir():
        pytest.skip("the real datasets in ../shared/data are absent")
    return directory


@pytest.fixture(scope="session")
def screws(shared):
    return shared / "screws"


@pytest.fixture
def data(tmp_path):
    return write_yolo_dataset(tmp_path / "data", LABELS)


@pytest.fixture
def report(data):
    return pytest_detgate.evaluate(make_scripted_detector(DETECTIONS), data)


@pytest.fixture(scope="session")
def font():
    """Provide the font that Ultralytics' dataset check would otherwise download."""
    import matplotlib
    from ultralytics.utils import USER_CONFIG_DIR

    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), USER_CONFIG_DIR / "Arial.ttf")


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Tests rewrite files within a second.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return Project(pytester)


@pytest.fixture
def example(project):
    """A copy of the example, with its real weights."""
    for name in ("conftest.py", "tox.ini"):
        (project.path / name).unlink()
    shutil.copytree(
        EXAMPLE_DIRECTORY, project.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "__pycache__")
    )
    return project


@pytest.fixture
def cached_example(example, tmp_path_factory, monkeypatch):
    """The example, with a detection cache that outlasts the test, so that most runs need not load a model."""
    monkeypatch.setenv("PYTEST_ADDOPTS", shlex.quote(f"--detgate-cache-dir={tmp_path_factory.getbasetemp() / 'cache'}"))
    return example
