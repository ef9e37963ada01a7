"""Model files on disk: their formats, validation and content hashes."""

import os
import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from ..datasets.files import require_path, validate_not_pointer, walk_files
from ..errors import DetgateError
from ..settings import Settings
from ..structures.predictions import MIN_SCORE
from ..utils.filesystem import get_stat_signature

_ONNX_EXTERNAL_DATA_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")


class ModelFormat(NamedTuple):
    runtime_name: str | None = None  # As reports show it.
    module: str | None = None
    package: str | None = None  # The distribution that provides `module`.


# The key is the end of the lower-case file or directory name.
MODEL_FORMATS = {
    **dict.fromkeys((".pt", ".mlmodel", ".pb", ".tflite", ".xml"), ModelFormat()),
    ".torchscript": ModelFormat("TorchScript"),
    ".onnx": ModelFormat("ONNX Runtime", "onnxruntime", "onnxruntime"),
    ".engine": ModelFormat("TensorRT", "tensorrt", "tensorrt"),
    ".mlpackage": ModelFormat(None, "coremltools", "coremltools"),
    ".mnn": ModelFormat(None, "MNN", "MNN"),
    "_openvino_model": ModelFormat("OpenVINO", "openvino", "openvino"),
    "_ncnn_model": ModelFormat(None, "ncnn", "ncnn"),
    "_paddle_model": ModelFormat(None, "paddle", "paddlepaddle"),
    "_saved_model": ModelFormat(None, "tensorflow", "tensorflow"),
}


def get_model_format(file_name: str) -> ModelFormat:
    """Return the format of `file_name`. All fields are None for an unknown format."""
    return next((value for suffix, value in MODEL_FORMATS.items() if file_name.lower().endswith(suffix)), ModelFormat())


def is_model_path(path: Path) -> bool:
    return path.suffix.lower() in MODEL_FORMATS or path.name.endswith("_model") or path.is_dir()


def normalize_model_path(path: Path) -> Path:
    """Return the export directory if `path` is the .xml file inside one, and otherwise `path`."""
    return path.parent if path.suffix == ".xml" and path.parent.name.endswith("_model") else path


def is_yolo(value: object) -> bool:
    """Return whether `value` is an Ultralytics model, without importing Ultralytics."""
    return any(base.__module__ == "ultralytics.engine.model" for base in type(value).__mro__)


def get_min_score(source: object, settings: Settings) -> float:
    """Return the conf to run `source` at. With tiling it cannot be lowered, because that changes how tiles merge."""
    arguments = (getattr(source, "overrides", {}) if is_yolo(source) else {}) | settings.predict_args
    return settings.min_conf if arguments.get("tile") else min(MIN_SCORE, settings.min_conf)


class ModelFile:
    """A validated weights file or export directory. `trusted` allows running the code that it contains."""

    def __init__(self, path: str | os.PathLike[str], trusted: bool = False) -> None:
        path = require_path(Path(os.path.abspath(path)), "model", "detgate_model")
        self.path, self.trusted = normalize_model_path(path), trusted
        with _wrap_read_errors():
            for file_path in list_files(self.path):
                with open(file_path, "rb") as file:
                    validate_not_pointer(file_path, file.read(64))
        if path.suffix.lower() in (".yaml", ".yml"):
            raise DetgateError(f"{path} describes a network or dataset and has no weights. Set detgate_model to a .pt.")

    def __fspath__(self) -> str:
        return str(self.path)

    def list_files(self) -> list[Path]:
        directory = self.path.parent
        sidecars = [] if self.path.suffix == ".pt" else [directory / "metadata.yaml"]
        if self.path.suffix == ".xml":
            sidecars.append(self.path.with_suffix(".bin"))
        if self.path.suffix == ".onnx":
            sidecars += _find_external_data(self.path, get_stat_signature(self.path))
        return list_files(self.path) + [path for path in sidecars if directory in path.parents and os.path.isfile(path)]

    def get_stat_signature(self) -> Hashable:
        """Return a value that changes whenever one of the files is written, replaced, added or removed."""
        return tuple((str(path), get_stat_signature(path)) for path in self.list_files())

    def compute_content_hash(self) -> str:
        return hash_files(self.list_files())

    @contextmanager
    def ensure_unchanged(self, content_hash: str) -> Iterator[None]:
        """Raise unless the files have `content_hash` for the whole duration of the block."""
        message = f"{self.path} changed during the evaluation. Run again once it is fully written."
        signature = self.get_stat_signature()
        try:
            if self.compute_content_hash() != content_hash:
                raise DetgateError(message)
            yield
        finally:
            if self.get_stat_signature() != signature:
                raise DetgateError(message)


def list_files(path: Path) -> list[Path]:
    """Return the files in the directory `path`, or `path` itself if it is a file."""
    if not path.is_dir():
        return [path]
    return [file_path for file_path in map(Path, walk_files(path)) if "__pycache__" not in file_path.parts]


def hash_files(paths: Iterable[Path]) -> str:
    """Return a digest of the contents of `paths` that is independent of their location and timestamps."""
    digest = xxh3_128()
    with _wrap_read_errors():
        for path in paths:
            digest.update(f"{path.suffix} {path.stat().st_size}".encode())
            with open(path, "rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
    return digest.hexdigest()


@contextmanager
def _wrap_read_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DetgateError(f"The model cannot be read: {error}. Restore it, or fix its permissions.") from None


@lru_cache
def _find_external_data(onnx_path: Path, stat_signature: Hashable) -> list[Path]:
    """Return the files in which a large ONNX model stores its tensors. `stat_signature` is only a cache key."""
    try:
        graph = onnx_path.read_bytes()
    except OSError:
        return []
    matches = _ONNX_EXTERNAL_DATA_LOCATION.finditer(graph)
    names = {graph[match.end() : match.end() + ord(match[1])] for match in matches}
    return [onnx_path.parent / os.fsdecode(name) for name in sorted(names) if b".." not in name]
