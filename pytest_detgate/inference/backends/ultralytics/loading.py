"""Loading of a model file as a YOLO. Code in the file runs only if the user trusts it."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING, NamedTuple

from ....errors import DetgateError
from ...model_file import get_model_format
from .sandbox import MODEL_LOAD_LOCK, PatchStack, find_owner, use_sandbox

if TYPE_CHECKING:
    from ultralytics import YOLO

_TRUST_HINT = "If you trust its source, set detgate_trust_weights = true."
# Ultralytics looks for a format's suffix anywhere in a name, and ignores a URL's query and whitespace after ".pt".
_PROGRAM_NAME_PATTERN = re.compile(r"\.torchscript|\.pt2", re.IGNORECASE)
_CHECKPOINT_NAME_PATTERN = re.compile(r"\.pt([?%]|\s*$)", re.IGNORECASE)
_LAYER_MODULE_PATTERN = re.compile(r"(torch\.nn\.modules|ultralytics\.nn\.modules)(\.\w+)?|ultralytics\.nn\.tasks")
_TRAINING_MODULES = ("ultralytics.utils.loss", "ultralytics.utils.tal")
_SIZE_SCAN_BYTES = 2**20
_PICKLED_SIZE_PATTERN = re.compile(rb"imgsz(?:q.|r....)M(..)", re.DOTALL)  # The key, a memo opcode and a uint16.
_METADATA_SIZE_PATTERN = re.compile(rb"imgsz\W{1,8}(\d{2,5})\W{1,8}(\d{2,5})")


class LoadedModel(NamedTuple):
    yolo: YOLO
    runs_custom_code: bool


class _UnsafePickleError(Exception):
    """The checkpoint loads only with unrestricted unpickling."""


def load_model(path: Path, trusted: bool) -> LoadedModel:
    """Load `path` with restricted unpickling, and fall back to unrestricted unpickling only if it is `trusted`."""
    model_format, is_program = get_model_format(path.name), bool(_PROGRAM_NAME_PATTERN.search(path.name))
    with use_sandbox(), MODEL_LOAD_LOCK:
        validate_torchscript_support(path.name)
        if is_program and not trusted:
            raise DetgateError(f"{path} is TorchScript or an ExportedProgram, which is executable code. {_TRUST_HINT}")
        try:
            if model_format.module:  # Import the runtime before Ultralytics does, which would install a missing one.
                import_module(model_format.module)
        except ImportError as error:
            message = f"{path.name} needs {model_format.module}, which cannot be imported ({error})."
            raise DetgateError(f"{message} Run `pip install {model_format.package}`.") from None
        try:
            return LoadedModel(_load_yolo(path, allow_pickled_code=False), runs_custom_code=is_program)
        except _UnsafePickleError as error:
            if not trusted:
                message = f"{path} cannot be loaded without running code pickled in it ({error})."
                raise DetgateError(f"{message} {_TRUST_HINT}") from None
        return LoadedModel(_load_yolo(path, allow_pickled_code=True), runs_custom_code=True)


def read_input_size(path: Path) -> tuple[int, int] | None:
    """Return the probable input height and width of a model without importing torch. A wrong value only costs time."""
    path = path / "metadata.yaml" if path.is_dir() else path
    with suppress(OSError), open(path, "rb") as file:
        if path.suffix == ".onnx":  # Its metadata is at the end, whereas a checkpoint starts with its pickle.
            file.seek(max(path.stat().st_size - _SIZE_SCAN_BYTES, 0))
        data = file.read(_SIZE_SCAN_BYTES)
        if match := _PICKLED_SIZE_PATTERN.search(data):
            side = int.from_bytes(match[1], "little")
            return side, side
        if match := _METADATA_SIZE_PATTERN.search(data):
            return int(match[1]), int(match[2])
    return None


def validate_torchscript_support(file_name: str) -> None:
    import torch

    if ".torchscript" in file_name.lower() and not hasattr(torch.jit, "load"):
        raise DetgateError(
            f"{file_name} is TorchScript, which torch {torch.__version__} cannot load, because it has no "
            "torch.jit.load. Install the torch version that you deploy it with, or evaluate an ONNX export."
        )


@contextmanager
def wrap_load_errors(label: str) -> Iterator[None]:
    try:
        yield
    except DetgateError, _UnsafePickleError:
        raise
    except Exception as error:
        if isinstance(error, ImportError) and error.name:
            hint = f"Run `pip install {error.name.partition('.')[0]}`, or make it importable."
            raise DetgateError(f"{label} needs {error.name}, which is not installed. {hint}") from error
        reason = re.sub(r"^ERROR\W*", "", str(error).strip().partition("\n")[0])[:400]
        raise DetgateError(
            f"{label} cannot be loaded: {type(error).__name__}: {reason}\n"
            "Check that it is a complete Ultralytics checkpoint or export, and check the device and predict settings."
        ) from error


def _load_yolo(path: Path, allow_pickled_code: bool) -> YOLO:
    from ultralytics import YOLO

    is_checkpoint = bool(_CHECKPOINT_NAME_PATTERN.search(path.name))
    is_restricted = is_checkpoint and not allow_pickled_code
    with wrap_load_errors(path.name), PatchStack() as patches:
        try:
            _configure_unpickling(path, is_restricted, patches)
            yolo = YOLO(str(path))
        except Exception as error:
            if is_restricted:
                _raise_if_pickle_rejected(path, error)
            raise
    if is_checkpoint and isinstance(yolo.model, str | Path):  # It would be unpickled later, without the restriction.
        raise DetgateError(f"This Ultralytics does not recognize {path.name} as a checkpoint. Rename it to end in .pt.")
    return yolo


def _raise_if_pickle_rejected(path: Path, error: Exception) -> None:
    unpickling_error = error if isinstance(error, UnpicklingError) else error.__cause__
    if not isinstance(unpickling_error, UnpicklingError):
        return
    match = re.search(r"GLOBAL (\S+)", str(unpickling_error))
    if match and match[1].startswith(("models.yolo.", "models.common.")):
        raise DetgateError(
            f"{path.name} comes from the yolov5 repository or a fork of it, whose checkpoints Ultralytics cannot run. "
            "Load it with that repository's code, and return a function that calls it from the yolo_model fixture."
        ) from None
    if match:
        raise _UnsafePickleError(f"it refers to {match[1]}") from error
    if zipfile.is_zipfile(path):
        raise _UnsafePickleError("it contains unknown types") from error


def _configure_unpickling(path: Path, is_restricted: bool, patches: PatchStack) -> None:
    """Enforce the restriction through torch's own variables, so that no change in Ultralytics can disable it."""
    if tasks := find_owner("ultralytics.nn.tasks", "SAFE_LOAD"):
        patches.set_attribute(tasks, "SAFE_LOAD", is_restricted)
    elif is_restricted:
        _allow_standard_types(path, patches)
    if is_restricted:
        patches.set_item(os.environ, "TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
        patches.set_item(os.environ, "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "0")


def _allow_standard_types(path: Path, patches: PatchStack) -> None:
    """Register an allowlist for the standard checkpoint at `path`, for Ultralytics releases that have none."""
    import numpy as np
    import torch

    scalar = np.float64(0).__reduce__()[0]
    allowed: list[object] = [np.dtype, type(np.dtype(np.float64)), (_get_forward_method, "builtins.getattr")]
    allowed += [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    names = []
    with suppress(ValueError, RuntimeError):  # The checkpoint is incomplete, which loading it will report.
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    for name in names:
        if cls := _find_safe_class(name):
            # A constructor may eval() its arguments, so `name` resolves to a stub. The real class must be allowed too,
            # and gets a name with a newline, which no pickle can refer to.
            allowed += [(_create_constructor_stub(cls), name), (cls, f"\n{name}")]
    patches.enter_context(torch.serialization.safe_globals(allowed))


def _find_safe_class(name: str) -> type | None:
    """Return the class with the qualified `name` if it is a layer, a loss or the training arguments."""
    import torch

    module, _, attribute = name.rpartition(".")
    is_layer = _LAYER_MODULE_PATTERN.fullmatch(module)
    if not (is_layer or module in _TRAINING_MODULES or name == "ultralytics.utils.IterableSimpleNamespace"):
        return None
    with suppress(ImportError):
        cls = getattr(import_module(module), attribute, None)
        if isinstance(cls, type) and (issubclass(cls, torch.nn.Module) if is_layer else cls.__module__ == module):
            return cls
    return None


def _create_constructor_stub(target_class: type[object]) -> type:
    """Return a class that, when called, creates an instance of `target_class` without running `__init__`."""

    class ConstructorStub:
        def __new__(cls, *args: object) -> object:  # type: ignore[misc]
            return target_class.__new__(target_class)

    return ConstructorStub


def _get_forward_method(layer: object, name: str) -> object:
    """Replace `getattr`, which the pickle of a fused layer calls, with a version that returns only forward methods."""
    import torch

    if not isinstance(layer, torch.nn.Module) or name not in ("forward", "forward_fuse"):
        raise UnpicklingError(f"GLOBAL getattr({name!r})")
    return getattr(type(layer), name).__get__(layer)
