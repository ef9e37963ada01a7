"""Block a worse object detector from shipping.

Public names are imported on first use, because pytest imports this package on every run.

PYTEST_DONT_REWRITE
"""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .datasets.dataset import Dataset, Sample, load_dataset
    from .errors import DetgateError
    from .metrics.functional import iou, match, precision_recall
    from .model import Model
    from .report import Report, evaluate

# Both runtimes send telemetry by default, and read these variables once, when they load. Setting them on import covers
# every process that runs the plugin, such as a Dask worker, and a conftest.py or callable that loads a runtime itself.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

__all__ = [
    "Dataset",
    "DetgateError",
    "Model",
    "Report",
    "Sample",
    "evaluate",
    "iou",
    "load_dataset",
    "match",
    "precision_recall",
]

_MODULE_BY_NAME = {
    **dict.fromkeys(["Dataset", "Sample", "load_dataset"], ".datasets.dataset"),
    **dict.fromkeys(["iou", "match", "precision_recall"], ".metrics.functional"),
    **dict.fromkeys(["Report", "evaluate"], ".report"),
    "DetgateError": ".errors",
    "Model": ".model",
}


class _BytecodeFinder:
    """A meta path finder that bypasses pytest's assertion rewriting, so that this package loads from pip's bytecode.

    pytest parses every module of an installed plugin, even one that opts out of rewriting. After a fresh install, as in
    CI, that takes almost as long as the rest of a cached run.
    """

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None


if "pytest" in sys.modules:
    sys.meta_path.insert(0, _BytecodeFinder)


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
