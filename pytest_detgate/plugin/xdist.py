"""Support for pytest-xdist. Workers share predictions through a temporary directory and a file lock."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import pytest

from ..errors import DetgateError
from .options import OPTIONS_KEY

# The controller imports this module in every xdist run, so third-party libraries are imported on first use.
if TYPE_CHECKING:
    from ..structures.predictions import Predictions

_DIRECTORY_KEY = "detgate_directory"
_CONTROLLER_KEY: pytest.StashKey[_ControllerPlugin] = pytest.StashKey()


class WorkerNode(Protocol):
    """The part of xdist's `WorkerController` that the plugin uses."""

    config: pytest.Config
    workerinput: dict[str, object]


class _ControllerPlugin:
    """The owner of the shared directory. It also registers the reporter when the first results arrive."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._has_reporter = config, config.stash[OPTIONS_KEY].tracks_gates
        self.directory = tempfile.mkdtemp(prefix="detgate-")
        config.add_cleanup(lambda: shutil.rmtree(self.directory, ignore_errors=True))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._has_reporter and hasattr(report, "detgate"):
            from .reporter import register_reporter

            self._has_reporter = True
            # pytest calls a newly registered plugin only for later reports.
            register_reporter(self._config).pytest_runtest_logreport(report)


def configure_worker(node: WorkerNode) -> None:
    """Pass the shared directory to the worker `node`. This runs in the controller."""
    config = node.config
    if _CONTROLLER_KEY not in config.stash:
        config.stash[_CONTROLLER_KEY] = _ControllerPlugin(config)
        config.pluginmanager.register(config.stash[_CONTROLLER_KEY], "detgate-controller")
    node.workerinput[_DIRECTORY_KEY] = config.stash[_CONTROLLER_KEY].directory


def create_coordinator(config: pytest.Config) -> FileCoordinator | None:
    directory = getattr(config, "workerinput", {}).get(_DIRECTORY_KEY)
    return FileCoordinator(Path(directory)) if directory else None


class FileCoordinator:
    """A `WorkerCoordinator` with one lock for all inference, since each evaluation uses every core."""

    def __init__(self, directory: Path) -> None:
        from filelock import FileLock

        directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # A worker on another host needs its own.
        self._directory = directory
        self._lock = FileLock(directory / "lock")  # The operating system releases it if its holder crashes.

    def get_exclusive_lock(self) -> AbstractContextManager[object]:
        return self._lock

    def compute_once(self, key: str | None, requester: str, compute: Callable[[], Predictions]) -> Predictions:
        from xxhash import xxh3_128_hexdigest

        from ..structures.predictions import Predictions

        if key is None:
            with self._lock:
                return compute()
        result_path = self._directory / xxh3_128_hexdigest(ascii(key).encode())
        error_path = result_path.with_suffix(f".{xxh3_128_hexdigest(ascii(requester).encode())}")
        if not result_path.exists():
            with self._lock:
                if error_path.exists():
                    raise DetgateError(error_path.read_text("utf-8"))
                if not result_path.exists():
                    try:
                        predictions = compute()
                    except DetgateError as error:
                        error_path.write_text(str(error), "utf-8")
                        raise
                    temporary_path = result_path.with_suffix(".part")  # Other workers read without the lock.
                    temporary_path.write_bytes(predictions.serialize())
                    temporary_path.replace(result_path)
                    return predictions
        return Predictions.deserialize(result_path.read_bytes())
