"""The installed Ultralytics: the hash of its source, and whether it is edited on disk or patched in memory."""

import base64
import csv
import hashlib
import os
import sys
from collections.abc import Iterator
from functools import cache, partial, partialmethod
from importlib import metadata
from importlib.util import find_spec
from types import FunctionType
from typing import Any

from ....errors import DetgateError
from ...fingerprint import is_project_file

_BACKEND_DIRECTORY = os.path.dirname(__file__) + os.sep  # The patches defined here do not count as a user's.
_PREDICTION_MODULES = tuple(
    f"ultralytics.{name}"
    for name in ("engine.", "models.", "nn.", "data.augment", "data.loaders", "utils.ops", "utils.nms", "utils.metrics")
)


@cache
def get_package_directory() -> str:
    """Return the directory of the first Ultralytics on `sys.path`, which need not be the one that pip installed."""
    spec = find_spec("ultralytics")
    if spec is None or spec.origin is None:
        raise DetgateError("Ultralytics cannot be imported. Run `pip install ultralytics`.")
    return os.path.dirname(spec.origin) + os.sep


def compute_code_hash() -> str:
    return hashlib.sha256(ascii(sorted(_hash_source_files().items())).encode()).hexdigest()[:32]


@cache
def is_unmodified_release() -> bool:
    """Return whether the source files match the installer's RECORD. An editable install lists none there."""
    for distribution in metadata.distributions(name="ultralytics"):
        recorded = {row[0]: row[1] for row in csv.reader((distribution.read_text("RECORD") or "").splitlines()) if row}
        if all(recorded.get(f"ultralytics/{name}") == digest for name, digest in _hash_source_files().items()):
            return True
    return False


def is_patched() -> bool:
    """Return whether a module that `predict()` uses contains a user-defined function."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith(_PREDICTION_MODULES)]
    members = {id(member): member for module in modules if module for member in list(vars(module).values())}
    return any(map(_is_user_function, _iter_functions(list(members.values()))))


def is_ultralytics_function(function: object) -> bool:
    """Return whether Ultralytics defines `function`, by its code's file, because `functools.wraps` copies names."""
    return isinstance(function, FunctionType) and function.__code__.co_filename.startswith(get_package_directory())


@cache
def _hash_source_files() -> dict[str, str]:
    """Return the digest of each module and of `default.yaml`, in the format of a wheel's RECORD."""
    root, hashes = get_package_directory(), {}
    for parent, directories, names in os.walk(root):
        directories[:] = [name for name in directories if name != "__pycache__"]
        for name in names:
            path = os.path.join(parent, name)
            if (name.endswith(".py") or name == "default.yaml") and os.path.isfile(path):
                with open(path, "rb", buffering=0) as file:
                    digest = base64.urlsafe_b64encode(hashlib.sha256(file.read()).digest()).rstrip(b"=")
                hashes[path.removeprefix(root).replace(os.sep, "/")] = f"sha256={digest.decode()}"
    return hashes


def _iter_functions(members: list[Any]) -> Iterator[FunctionType]:
    """Yield the functions in `members`, the methods of its classes, and the functions that decorators wrap."""
    methods = [method for member in members if isinstance(member, type) for method in vars(member).values()]
    for member in members + methods:
        if type(member) in (staticmethod, classmethod):
            member = member.__func__
        elif type(member) in (partial, partialmethod):
            member = member.func
        while type(member) is FunctionType:
            yield member
            member = getattr(member, "__wrapped__", None)


def _is_user_function(function: FunctionType) -> bool:
    path = function.__code__.co_filename
    is_generated = path.startswith("<") and function.__name__.startswith("_")  # By dataclass or namedtuple.
    is_user_code = is_project_file(path) and not is_generated
    return is_user_code and not path.startswith((get_package_directory(), _BACKEND_DIRECTORY))
