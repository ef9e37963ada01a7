"""The resolution of whatever a user gives as a model to one value with keys, and the identity of Python objects."""

import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MethodType
from typing import NamedTuple

from ..datasets.files import walk_files
from ..errors import DetgateError
from ..inference.fingerprint import ObjectState, capture_state
from ..inference.lazy_yolo import LazyYOLO
from ..inference.model_file import ModelFile, get_min_score, is_yolo
from ..model import Model, Postprocess
from ..settings import MODEL_SETTINGS, Settings
from ..utils.filesystem import get_stat_signature

MAX_TRACKED_OBJECTS = 8  # In `ignore_side_effects`. An untracked object is at worst evaluated again.
NO_MODEL_MESSAGE = (
    "No model is configured. Set detgate_model or detgate_predictions, or override the yolo_model fixture."
)
_POST_INFERENCE_SETTINGS = ("conf", "class_conf", "class_map")  # Models that differ only in these share inference.


@dataclass(frozen=True, eq=False)
class ResolvedModel:
    source: object  # A ModelFile, a YOLO or a callable. None for saved predictions.
    settings: Settings  # The run's settings, overridden by the model's own.
    own_settings: frozenset[str]  # The names of the model's own settings.
    name: str | None
    postprocess: Postprocess | None
    depends_on: tuple[Path, ...]
    cache_key: object
    path: Path | None  # Of the weights or the predictions.
    source_key: Hashable
    detection_key: str  # With `source_key`, everything that the raw detections depend on.
    postprocess_key: Hashable

    @property
    def key(self) -> Hashable:
        """A value that is equal only for models that are the same in every respect."""
        return self.source_key, self.detection_key, self.description, self.postprocess_key

    @property
    def description(self) -> str:
        return str([self.name, *(getattr(self.settings, name) for name in ("is_conf_default", *MODEL_SETTINGS))])

    def refresh(self, identities: IdentityRegistry) -> ResolvedModel:
        """Return a copy with a current `source_key`, because the source may have changed since it was resolved."""
        return self if self.source is None else replace(self, source_key=_compute_source_key(self.source, identities))


def resolve_model(value: object, run_settings: Settings, identities: IdentityRegistry) -> ResolvedModel:
    """Resolve `value`, a `Model` or the source of one. Without a source, use the model in `run_settings`."""
    model = value if isinstance(value, Model) else Model(value)
    settings, source = run_settings.replace(model.settings), model.source
    if source is not None:
        settings = settings.replace({"predictions": None})
    elif not settings.predictions:
        source = settings.model
        if source is None:
            raise DetgateError(NO_MODEL_MESSAGE)
    if isinstance(source, LazyYOLO):
        source = source.unwrap()
    if isinstance(source, os.PathLike):
        source = ModelFile(source, settings.trust_weights)
    if (model.depends_on or model.cache_key is not None) and (isinstance(source, ModelFile | None) or is_yolo(source)):
        keyword = "depends_on" if model.depends_on else "cache_key"
        target = "predictions" if source is None else "this model"
        raise DetgateError(f"{keyword} applies to a callable, and would be ignored for {target}. Remove it.")

    values = {name: getattr(settings, name) for name in MODEL_SETTINGS}
    source_key: Hashable
    if path := settings.predictions:
        source_key = _format_stat_signatures([path])
    else:
        path = source.path if isinstance(source, ModelFile) else getattr(source, "ckpt_path", None)
        path = Path(os.path.abspath(path)) if isinstance(path, str | os.PathLike) else None
        source_key = _compute_source_key(source, identities)
        values = {name: values[name] for name in values if name not in _POST_INFERENCE_SETTINGS}
        values["min_score"] = get_min_score(source, settings)
    detection_key = f"{values} {_format_stat_signatures(model.depends_on)} {model.cache_key!r}"
    keys = source_key, detection_key, model.postprocess and identities.identify(model.postprocess)
    arguments = model.name, model.postprocess, model.depends_on, model.cache_key
    return ResolvedModel(source, settings, frozenset(model.settings), *arguments, path, *keys)


class Identity(NamedTuple):
    """An object of this process in one state."""

    ids: tuple[int, ...]
    fixture: str
    state: ObjectState


@dataclass
class _RegistryEntry:
    ids: tuple[int, ...]
    value: object  # Keeps the object alive, because its id could otherwise be reused.
    fixture: str = ""
    initial_states: dict[ObjectState, ObjectState] = field(default_factory=dict)  # From after our calls to before.


class IdentityRegistry:
    """The identities of user objects, which change with their state and with the fixture that last returned them."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, ...], _RegistryEntry] = {}  # The most recently used is last.
        self._shared_names: dict[Hashable, str] = {}

    def identify(self, value: object) -> Identity:
        entry, state = self._get_entry(value), capture_state(value)
        return Identity(entry.ids, entry.fixture, entry.initial_states.setdefault(state, state))

    def set_fixture(self, value: object, fixture: str) -> None:
        """Record that `fixture` returned `value`. Two fixtures may configure one object in undetectable ways."""
        self._get_entry(value).fixture = fixture

    @contextmanager
    def ignore_side_effects(self) -> Iterator[None]:
        """Keep identities unchanged by the calls in the block, which may update state such as a call counter."""
        values = [entry.value for entry in list(self._entries.values())[-MAX_TRACKED_OBJECTS:]]
        states = [self.identify(value).state for value in values]
        try:
            yield
        finally:
            for value, state in zip(values, states, strict=True):
                self._get_entry(value).initial_states[capture_state(value)] = state

    def register_shared_name(self, identity: Hashable, name: str) -> None:
        """Register the `name` that other processes also use for `identity`, unless either is already registered."""
        if isinstance(identity, str):
            return
        if isinstance(identity, Identity):
            name = f"{name} {identity.state.digest}"
        if identity not in self._shared_names and name not in self._shared_names.values():
            self._shared_names[identity] = name

    def get_shared_key(self, identities: Iterable[Hashable]) -> str | None:
        """Return a cross-process key for `identities`, or None unless each is a string or has a shared name."""
        names = [identity if isinstance(identity, str) else self._shared_names.get(identity) for identity in identities]
        return None if None in names else "\n".join(map(str, names))

    def _get_entry(self, value: object) -> _RegistryEntry:
        # Every attribute lookup creates a new bound method.
        ids = (id(value.__self__), id(value.__func__)) if isinstance(value, MethodType) else (id(value),)
        self._entries[ids] = self._entries.pop(ids, _RegistryEntry(ids, value))
        return self._entries[ids]


def _compute_source_key(source: object, identities: IdentityRegistry) -> Hashable:
    return str(source.get_stat_signature()) if isinstance(source, ModelFile) else identities.identify(source)


def _format_stat_signatures(paths: Sequence[Path]) -> str:
    """Return a string that changes when any file at or below `paths` is rewritten."""
    file_paths = [file for path in paths for file in (walk_files(path) if path.is_dir() else [str(path)])]
    return str([*map(str, paths), *((file_path, get_stat_signature(file_path)) for file_path in file_paths)])
