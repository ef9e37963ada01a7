"""Ultralytics without its side effects: no network access, no installs, and no changes to globals or user settings.

Ultralytics reads its environment variables on import, which a user's conftest may already have triggered, so the
safety flags are set on its modules instead.
"""

import atexit
import logging
import os
import pkgutil
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from ....errors import DetgateError
from ....utils.garbage_collection import freeze_imported_objects

SETTINGS_FILE_NAME = "settings.json"
CONFIG_ROOTS = {"win32": "~/AppData/Roaming", "darwin": "~/Library/Application Support"}  # As Ultralytics documents.
SAFETY_FLAGS = (  # The owner, its attribute, the safe value, and the action that this prevents.
    ("ultralytics.utils.checks", "AUTOINSTALL", False, "installing packages"),
    ("ultralytics.utils.events.events", "enabled", False, "sending usage reports"),
    # The original strips apostrophes from a path, renames YOLOv5 files, and downloads a missing file from GitHub.
    ("ultralytics.utils.downloads", "attempt_download_asset", str, "downloading weights"),
)
# Loading and exporting a model patch process-wide state, so only one thread may do either at a time.
MODEL_LOAD_LOCK = threading.RLock()


class PatchStack(ExitStack[None]):
    """An `ExitStack` that reverts its assignments on exit."""

    def set_attribute(self, owner: object, name: str, value: object) -> None:
        original = vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)  # Keeps a `staticmethod`.
        setattr(owner, name, value)
        self.callback(setattr, owner, name, original)

    def set_item(self, mapping: MutableMapping[str, Any], key: str, value: object) -> None:
        if key in mapping:
            self.callback(mapping.update, {key: mapping[key]})
        else:
            self.callback(mapping.pop, key, None)
        mapping[key] = value


class SharedPatches:
    """A decorator that turns `apply_patches` into a context that the first thread enters and the last one exits."""

    def __init__(self, apply_patches: Callable[[PatchStack], None]) -> None:
        self._apply_patches, self._patches = apply_patches, PatchStack()
        self._lock, self._reference_count = threading.RLock(), 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._reference_count:
                with PatchStack() as patches:
                    self._apply_patches(patches)
                    self._patches = patches.pop_all()
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._patches.close()


@SharedPatches
def use_sandbox(patches: PatchStack) -> None:
    """Import Ultralytics if necessary, and disable its side effects and its runtimes' telemetry."""
    if "ultralytics.utils" not in sys.modules:  # It has the side effects, and recent releases import it lazily.
        _import_ultralytics()
    import cv2
    import torch

    logger = logging.getLogger("ultralytics")
    patches.callback(logger.setLevel, logger.level)
    logger.setLevel(logging.ERROR)
    for owner_name, name, safe_value, action in SAFETY_FLAGS:
        if (owner := find_owner(owner_name, name)) is None:
            raise DetgateError(
                f"Ultralytics {getattr(sys.modules['ultralytics'], '__version__', '')} has no {owner_name}.{name}, so "
                f"it cannot be prevented from {action}. Upgrade pytest-detgate, or load the model in the yolo_model "
                "fixture and return a function that calls it."
            )
        patches.set_attribute(owner, name, safe_value)
    if onnxruntime := sys.modules.get("onnxruntime"):  # It may have loaded before ORT_DISABLE_TELEMETRY was set.
        onnxruntime.disable_telemetry_events()
    if "openvino" not in sys.modules:  # openvino-telemetry up to 2025.2 ignores OPENVINO_TELEMETRY_OPTOUT.
        patches.set_item(sys.modules, "openvino_telemetry", None)
    patches.callback(torch.set_num_threads, torch.get_num_threads())
    patches.callback(cv2.setNumThreads, cv2.getNumThreads())


def find_owner(qualified_name: str, attribute: str) -> Any:
    """Import and return the object with `qualified_name` if it exists and defines `attribute`, or else None."""
    with suppress(ImportError, AttributeError):
        owner = pkgutil.resolve_name(qualified_name)
        if attribute in owner.__dict__:
            return owner
    return None


def _import_ultralytics() -> None:
    """Import Ultralytics offline, and restore the print options and thread counts that its import changes."""
    with nullcontext() if "torch" in sys.modules else freeze_imported_objects():
        import numpy
        import torch
    try:
        import cv2
    except ImportError as error:
        hint = "On a slim image, run `apt-get install libgl1 libglib2.0-0`."
        raise DetgateError(f"OpenCV cannot be imported: {error}. {hint}") from None
    default_root = CONFIG_ROOTS.get(sys.platform) or os.getenv("XDG_CONFIG_HOME", "~/.config")
    config_directory = Path(os.path.expanduser(os.getenv("YOLO_CONFIG_DIR") or default_root), "Ultralytics")
    with numpy.printoptions(), PatchStack() as patches:
        patches.set_attribute(torch._tensor_str.PRINT_OPTS, "__dict__", vars(torch._tensor_str.PRINT_OPTS).copy())
        patches.callback(cv2.setNumThreads, cv2.getNumThreads())
        patches.set_item(os.environ, "OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1"))
        patches.set_item(os.environ, "YOLO_OFFLINE", "true")
        _redirect_config_directory(config_directory, patches)
        import_module("ultralytics.utils")
        with suppress(ImportError):  # If it is missing, `use_sandbox` reports that.
            import_module("ultralytics.utils.events")  # It reads YOLO_OFFLINE on import.
    # The user's own code in this process can still update the user's settings.
    sys.modules["ultralytics"].settings.file_path = config_directory / SETTINGS_FILE_NAME


def _redirect_config_directory(user_directory: Path, patches: PatchStack) -> None:
    """Give Ultralytics a copy of the settings and fonts, because its import creates, migrates or resets the former."""
    copy_directory = Path(tempfile.mkdtemp(prefix="detgate-"), user_directory.name)
    atexit.register(shutil.rmtree, copy_directory.parent, ignore_errors=True)
    copy_directory.mkdir()
    patches.callback((copy_directory / SETTINGS_FILE_NAME).unlink, missing_ok=True)  # It can contain API keys.
    for path in (user_directory / SETTINGS_FILE_NAME, *user_directory.glob("*.ttf")):
        with suppress(OSError):
            shutil.copyfile(path, copy_directory / path.name)
    patches.set_item(os.environ, "YOLO_CONFIG_DIR", str(copy_directory.parent))
    patches.set_attribute(logging.getLogger("ultralytics"), "disabled", True)  # It would log the new settings file.
