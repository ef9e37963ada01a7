"""The value of the `yolo_model` fixture for a model file."""

import os
from functools import cached_property
from typing import Any

from ..errors import DetgateError
from .model_file import ModelFile

_OWN_ATTRIBUTES = ("path", "trusted", "yolo")


class LazyYOLO(ModelFile):
    """A proxy for the `ultralytics.YOLO` of a model file, loaded on the first call or attribute access."""

    def __init__(self, path: str | os.PathLike[str], trusted: bool = False) -> None:
        vars(self).update(vars(ModelFile(path, trusted)))  # Bypasses `__setattr__`.

    @cached_property
    def yolo(self) -> Any:
        from .backends.ultralytics.loading import load_model

        return load_model(self.path, self.trusted).yolo

    def unwrap(self) -> object:
        """Return the YOLO if it is loaded, because its user may have modified it, and otherwise the path."""
        return vars(self).get("yolo", self.path)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or name in _OWN_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self.yolo, name)

    def __setattr__(self, name: str, value: object) -> None:
        _validate_writable(name)
        setattr(self.yolo, name, value)

    def __delattr__(self, name: str) -> None:
        _validate_writable(name)
        delattr(self.yolo, name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.yolo(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<YOLO {self.path.name}>"


def _validate_writable(name: str) -> None:
    if name in _OWN_ATTRIBUTES:
        raise DetgateError(f"The model's .{name} cannot be changed. Return the other model from the fixture instead.")
