"""Inputs of a model's fingerprint: package versions, and a digest of the state of a Python object."""

import sys
import sysconfig
import time
from collections import deque
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, partial
from importlib import metadata
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128

from .model_file import ModelFile, hash_files, is_yolo

MAX_VISITED_VALUES = 100_000  # In breadth-first order. The largest YOLO has a fifth as many.
_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, range, slice, PurePath, Enum, np.generic)
# Objects of these packages change constantly, and do not affect detections.
_IGNORED_PACKAGES = ("_pytest", "pluggy", "xdist", "logging", "threading", "concurrent", "os", "pytest_detgate")


class ObjectState(NamedTuple):
    """A snapshot of everything that is reachable from an object."""

    digest: str  # Equal in any process for equal values.
    opaque_ids: tuple[int, ...]  # Of the objects that cannot be inspected, such as an ONNX session.


@dataclass(frozen=True)
class FingerprintContext:
    """What the fingerprints of all callables in a session share.

    Running a callable may change its state, such as a call counter, without making it another model.
    `initial_digests` therefore maps the digest of its state after a run to the digest before its first run.
    """

    root_directory: Path = field(default_factory=Path.cwd)
    start_time_ns: int = field(default_factory=time.time_ns)
    initial_digests: dict[str, str] = field(default_factory=dict)


def get_package_versions(*packages: str) -> dict[str, str]:
    """Return the versions of those `packages` that are installed, without importing them."""
    return {package: version for package in packages if (version := _get_version(package))}


def is_project_file(path: str | None) -> bool:
    """Return whether `path` is the user's own code, as opposed to a library's."""
    if not path or path.startswith((*_get_library_directories(), "<frozen")):
        return False
    return "site-packages" not in path and "dist-packages" not in path


def capture_state(root: object, root_directory: Path | None = None) -> ObjectState:
    """Capture the values that are reachable from `root`. Paths below `root_directory` count as relative to it."""
    root_text = ascii(str(root_directory))[1:-1] if root_directory else "<root>"
    digest, opaque_ids, queue = xxh3_128(), [], deque([root])
    visited: dict[int, object] = {}  # Holding each value prevents the reuse of its id.
    for _ in range(MAX_VISITED_VALUES):
        if not queue:
            break
        value = queue.popleft()
        if issubclass(type(value), _SCALAR_TYPES):  # isinstance would read a proxy's `__class__`, which may raise.
            digest.update(value if isinstance(value, bytes) else ascii(value).replace(root_text, "<root>").encode())
            digest.update(b",")  # Otherwise 64, 128 would equal 641, 28.
        elif id(value) not in visited:
            visited[id(value)] = value
            digest.update(type(value).__name__.encode())
            try:
                children = _get_children(value)
            except Exception:  # Inspecting a proxy or a lazy object can raise any exception.
                children = None
            if children is None:
                opaque_ids.append(id(value))
            elif isinstance(children, np.ndarray):
                digest.update(np.ascontiguousarray(children).reshape(-1).view(np.uint8).data)
            elif len(queue) < MAX_VISITED_VALUES:
                queue.extend(children)
    return ObjectState(digest.hexdigest(), tuple(opaque_ids))


def _get_children(value: object) -> Iterable[object] | None:
    """Return the values that `value` consists of, or None if it is opaque."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | deque):
        return [len(value), *value]
    if isinstance(value, set | frozenset):
        return sorted(ascii(item) for item in value if isinstance(item, _SCALAR_TYPES))
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype.hasobject else value
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return np.asarray(value.detach().cpu().reshape(-1).view(torch.uint8).numpy())
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords, vars(value)]
    if isinstance(value, FunctionType):
        return _get_function_children(value)
    if isinstance(value, CodeType):  # A function from a notebook has no source file.
        return [value.co_code, " ".join(value.co_names), *value.co_consts]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if not isinstance(value, type):
        return _get_instance_children(value)
    if not is_project_file(getattr(sys.modules.get(value.__module__), "__file__", None)):
        return [value.__module__, value.__qualname__]
    members = [member for name, member in vars(value).items() if not name.startswith("__") or name == "__call__"]
    return [value.__module__, value.__qualname__, *members, *value.__bases__]


def _get_function_children(function: FunctionType) -> list[object]:
    location = f"{function.__module__}.{function.__qualname__}:{function.__code__.co_firstlineno}"
    children: list[object] = [location, function.__defaults__, function.__kwdefaults__, vars(function)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            children.append(cell.cell_contents)
    if not is_project_file(function.__code__.co_filename):
        return children
    names = _list_referenced_names(function.__code__)
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        children.append(value)
        if isinstance(value, ModuleType) and is_project_file(getattr(value, "__file__", None)):
            children += [vars(value)[name] for name in names if name in vars(value)]  # As in `config.THRESHOLD`.
    return [*children, function.__code__]


def _list_referenced_names(code: CodeType) -> list[str]:
    nested_code = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for nested in nested_code for name in _list_referenced_names(nested))]


def _get_instance_children(instance: object) -> list[object] | None:
    cls = type(instance)
    if isinstance(instance, ModelFile):
        content_hash = _hash_model_files(tuple(instance.list_files()), instance.get_stat_signature())
        return [content_hash, vars(instance).get("yolo")]  # A loaded LazyYOLO has `yolo`.
    if str(cls.__module__).partition(".")[0] in _IGNORED_PACKAGES:
        return []
    fields = getattr(instance, "__dict__", None)
    slots = [name for base in cls.__mro__ for name in vars(base).get("__slots__", ())]
    if not isinstance(fields, dict) and not slots:
        return None
    fields = dict(fields or {})
    if is_yolo(instance):  # Only its predictor's class, arguments and overridden methods affect the next call.
        predictor_class, attributes = type(fields.get("predictor")), getattr(fields.get("predictor"), "__dict__", {})
        overrides = [value for name, value in attributes.items() if hasattr(predictor_class, name)]
        predictor_state = [predictor_class, attributes.get("args"), *overrides]
        fields |= {"predictor": predictor_state, "trainer": None, "metrics": None, "ckpt": None}
    fields = {name: value for name, value in fields.items() if not isinstance(value, dict | set) or value}
    return [cls, " ".join(map(str, fields)), *fields.values(), *(getattr(instance, name, None) for name in slots)]


@cache
def _hash_model_files(paths: tuple[Path, ...], stat_signature: Hashable) -> str:
    """Return the content hash of `paths`. `stat_signature` is only a cache key."""
    return hash_files(paths)


@cache
def _get_library_directories() -> list[str]:
    return [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]


@cache
def _get_version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None
