"""The public `Model`: a description of the detector that is deployed."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

from .errors import DetgateError, format_suggestion
from .settings import BOTH_SOURCES_MESSAGE, MODEL_SETTINGS, SETTINGS, parse_setting

type Postprocess = Callable[[list[tuple[str, float, Any]], Any], object]
type PathLike = str | os.PathLike[str]


class _NoModelError(DetgateError, AttributeError):
    """An attribute of a YOLO was requested in a run on saved predictions."""


@dataclass(frozen=True, init=False, repr=False)
class Model:
    """Weights, a `YOLO`, a callable or saved predictions, with the settings that they are deployed with.

    Omitted `settings` default to those of the run. `name` appears in reports and identifies the model's baseline entry.
    `postprocess(detections, sample)` receives one image's `(class name, score, shape)` tuples above the confidence
    threshold, and returns anything that a detector callable may. `depends_on` lists the files that a callable's
    detections depend on, and `cache_key` is a JSON value for its other inputs. Either enables caching for it.
    """

    source: object
    name: str | None
    postprocess: Postprocess | None
    depends_on: tuple[Path, ...]
    cache_key: object = field(hash=False)
    settings: Mapping[str, object] = field(hash=False)

    def __init__(
        self,
        source: object = None,
        *,
        name: str | None = None,
        postprocess: Postprocess | None = None,
        depends_on: PathLike | Iterable[PathLike] | None = None,
        cache_key: object = None,
        **settings: object,
    ) -> None:
        if name is not None and (not isinstance(name, str) or not name.strip()):
            raise DetgateError(f"A model's name must be a non-empty string, but got {name!r}.")
        if postprocess is not None and not callable(postprocess):
            raise DetgateError(f"postprocess must be a function of detections and sample, but got {postprocess!r}.")
        paths, parsed = _parse_depends_on(depends_on), _parse_model_settings(settings)
        cache_key = _parse_cache_key(cache_key)
        if isinstance(source, Model):
            if postprocess and source.postprocess:
                raise DetgateError("The model already has a postprocess. Combine the two functions into one.")
            name, postprocess = name or source.name, postprocess or source.postprocess
            paths, parsed = (*source.depends_on, *paths), {**source.settings, **parsed}
            if source.cache_key is not None:
                cache_key = source.cache_key if cache_key is None else [source.cache_key, cache_key]
            source = source.source
        if isinstance(source, str | Path):
            source = _to_absolute_path(source)
        if source is not None and "predictions" in parsed:
            raise DetgateError(BOTH_SOURCES_MESSAGE)
        values = {"source": source, "name": name, "postprocess": postprocess, "depends_on": paths}
        vars(self).update(values, cache_key=cache_key, settings=MappingProxyType(parsed))

    def __getattr__(self, name: str) -> Any:
        # With saved predictions, the `yolo_model` fixture returns a Model to tests that may expect a YOLO.
        if not name.startswith("_") and "predictions" in vars(self).get("settings", ()):
            raise _NoModelError(
                f"yolo_model has no .{name}: detgate_predictions is set, so there is no model. Set detgate_model."
            )
        raise AttributeError(f"A Model only describes a detector, and has no .{name}. Use .source for the detector.")

    def __repr__(self) -> str:
        keywords = [f"{name}={value!r}" for name, value in _get_keywords(self).items()]
        return f"Model({', '.join([repr(self.source), *keywords])})"


def replace_source(model: Model, source: object) -> Model:
    """Return `model` with another `source`. If that is a Model too, the values of `model` take precedence."""
    return Model(source, **_get_keywords(model))


def _get_keywords(model: Model) -> dict[str, Any]:
    """Return the keyword arguments that `model` was given."""
    keywords: dict[str, Any] = {"name": model.name, "postprocess": model.postprocess}
    keywords |= {"depends_on": model.depends_on or None, "cache_key": model.cache_key, **model.settings}
    return {name: value for name, value in keywords.items() if value is not None}


def _parse_model_settings(settings: Mapping[str, object]) -> dict[str, object]:
    for name in settings:
        if name in SETTINGS and name not in MODEL_SETTINGS:
            raise DetgateError(f"{name} is a setting of the run, not of a model. Set detgate_{name} instead.")
        if name not in MODEL_SETTINGS:
            raise DetgateError(f"A model has no setting {name!r}. {format_suggestion(name, MODEL_SETTINGS)}")
    return {
        name: parse_setting(name, value, display_name=name) for name, value in settings.items() if value is not None
    }


def _parse_depends_on(depends_on: PathLike | Iterable[PathLike] | None) -> tuple[Path, ...]:
    if depends_on is None:
        return ()
    paths = list(depends_on) if isinstance(depends_on, Iterable) and not isinstance(depends_on, str) else [depends_on]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise DetgateError(f"depends_on must be a path or a non-empty list of paths, but got {paths!r}.")
    return tuple(map(_to_absolute_path, paths))


def _parse_cache_key(cache_key: object) -> object:
    """Return a copy of `cache_key` with sorted keys, so that equal values have equal representations."""
    try:
        return json.loads(json.dumps(cache_key, sort_keys=True, allow_nan=False))
    except TypeError, ValueError:
        raise DetgateError(
            f"cache_key must be a JSON value, such as a string, number, list or dict, but got {cache_key!r}."
        ) from None


def _to_absolute_path(path: PathLike) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
