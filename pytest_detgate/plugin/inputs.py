"""The model and dataset of each test: the fixtures that they come from, the flags that they use, their evaluator."""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import NamedTuple, TextIO, cast

import pytest
from _pytest.nodes import Node

from ..datasets.dataset import Dataset
from ..datasets.splits import is_same_split
from ..errors import DetgateError
from ..evaluation.evaluator import Evaluator, WorkerCoordinator
from ..evaluation.resolved_model import NO_MODEL_MESSAGE, ResolvedModel
from ..evaluation.setting_audit import SettingAudit
from ..gates.markers import MARKERS
from ..inference.lazy_yolo import LazyYOLO
from ..inference.model_file import is_model_path
from ..model import Model, replace_source
from ..settings import IDENTITY_SETTINGS
from .markers import has_gate
from .options import FLAG_BY_SETTING, PluginOptions, get_collected_items

_SCOPE_TYPES: dict[str, type[Node]] = {"module": pytest.Module, "class": pytest.Class, "package": pytest.Package}
_MODEL_FLAGS = ("model", "predictions")
_DATASET_FLAGS = ("data", "split", "images", "metadata", "ignored_labels")
_FIXTURE_BY_FLAG = dict.fromkeys(_MODEL_FLAGS, "yolo_model") | dict.fromkeys(_DATASET_FLAGS, "val_dataset")


class FixtureLabels(NamedTuple):
    model: str = ""
    dataset: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, self))


class FixtureInfo:
    """The fixture `name` as it applies to `item`. pytest has no public API for this."""

    def __init__(self, item: pytest.Item, name: str) -> None:
        self._item, self.name = item, name
        definitions = _get_definitions(item, name)
        self.definition, overrides = definitions[-1], definitions[1:]
        self.is_overridden = not self.definition.func.__module__.startswith(__package__)
        # pytest itself defines the fixture of a `parametrize` marker.
        self._is_user_defined = self.is_overridden and not self.definition.func.__module__.startswith("_pytest")
        self.extends_plugin_fixture = bool(overrides) and all(name in override.argnames for override in overrides)
        self.override_reads_parameter = any("request" in override.argnames for override in overrides)

    def get_value(self) -> object:
        if not hasattr(self._item, "_request"):
            raise DetgateError("Gates work only on test functions and methods. Move the marker to one.")
        value = self._item._request.getfixturevalue(self.name)
        if value is None:
            raise DetgateError(f"The {self.name} fixture returned None. Return or yield the value to evaluate.")
        return value

    def has_raised(self, error: BaseException) -> bool:
        """Return whether `error` came from this fixture or from one that it depends on."""
        definitions = (definition for name in self._dependencies for definition in _get_definitions(self._item, name))
        results = (definition.cached_result for definition in definitions)
        return any(result and result[2] and result[2][0] is error for result in results)

    @cached_property
    def parameters(self) -> dict[str, object]:
        """The parametrized arguments that the fixture depends on, including itself."""
        values = getattr(getattr(self._item, "callspec", None), "params", {})
        return {dependency: values[dependency] for dependency in self._dependencies if dependency in values}

    @cached_property
    def _dependencies(self) -> list[str]:
        dependencies = [self.name]
        for dependency in dependencies:  # Breadth-first: the list grows during the loop.
            for definition in _get_definitions(self._item, dependency):
                dependencies += [argument for argument in definition.argnames if argument not in dependencies]
        return dependencies

    @cached_property
    def label(self) -> str:
        """The location and parameter ids of the override, equal on every machine. Empty without an override."""
        item, definition = cast(pytest.Function, self._item), self.definition  # Only a function has parameters.
        ids = ",".join(_get_parameter_id(item, parameter) for parameter in self.parameters)
        if not self._is_user_defined:
            location = item.nodeid.partition("[")[0] if self.parameters else ""
        elif ".py" in definition.baseid:
            location = definition.baseid
        else:  # The `baseid` of a conftest.py is only its directory.
            location = to_portable_path(Path(definition.func.__code__.co_filename), item.config.rootpath)
        return f"{location}::{self.name}{f'[{ids}]' if ids else ''}" if location else ""

    @cached_property
    def instance_id(self) -> str:
        """An id that is equal in two processes only if the fixture provides the same value to both."""
        item, scope_id = cast(pytest.Function, self._item), ""
        # A fixture may return another value each time it runs, so an instance is shared only within its scope.
        if self._is_user_defined and self.definition.scope != "session":
            node_type = _SCOPE_TYPES.get(self.definition.scope)
            scope_id = ((node_type and item.getparent(node_type)) or item).nodeid
        indices = [item.callspec.indices[parameter] for parameter in self.parameters]
        return f"{self.label} {self.definition.baseid} {scope_id} {indices}"


class InputResolver:
    """Resolution of a test's model and dataset, from its fixtures or the arguments of `detgate.evaluate`."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._cached_results: dict[tuple[str, str], object] = {}
        self._source_by_instance: dict[str, object] = {}

    def create_fixture_model(self, request: pytest.FixtureRequest) -> object:
        settings = self._evaluator.settings
        if _has_own_parameter(request):
            model = request.param
        elif settings.predictions:
            model = Model(predictions=settings.predictions)
        elif not (model := settings.model):
            raise DetgateError(NO_MODEL_MESSAGE)
        return LazyYOLO(model, settings.trust_weights) if isinstance(model, str | os.PathLike) else model

    def load_fixture_dataset(self, request: pytest.FixtureRequest) -> Dataset:
        return self._evaluator.resolve_dataset(request.param if _has_own_parameter(request) else None)

    def resolve_model(self, item: pytest.Item, model: Model) -> tuple[ResolvedModel, str]:
        """Return the resolved model, and its fixture's label. A `model` without a source modifies `yolo_model`."""
        if model.source is not None or "predictions" in model.settings:
            return self._evaluator.resolve_model(model), ""
        fixture = FixtureInfo(item, "yolo_model")
        resolved = self._evaluator.resolve_model(replace_source(model, self._get_fixture_model(fixture)))
        self._evaluator.identities.register_shared_name(resolved.source_key, fixture.instance_id)
        return resolved, fixture.label

    def resolve_dataset(self, item: pytest.Item, source: object) -> tuple[Dataset, str]:
        """Return the dataset, and its fixture's label. `source` defaults to `val_dataset`."""
        if source is not None:
            return self._evaluator.resolve_dataset(source), ""
        fixture = FixtureInfo(item, "val_dataset")
        source = self._evaluator.get_dataset_path(fixture.get_value())
        dataset = self._evaluator.resolve_dataset(source, check_all_files=self._has_rerun(fixture))
        self._evaluator.share_dataset(dataset, fixture.instance_id)
        return dataset, fixture.label

    def _get_fixture_model(self, fixture: FixtureInfo) -> Model:
        value = fixture.get_value()
        model = Model(value)
        source = model.source
        if isinstance(source, LazyYOLO):
            # An override that loaded the YOLO may have modified it. Its source is decided once per execution of the
            # fixture, so that a test's body cannot affect other tests' gates.
            if fixture.is_overridden and self._has_rerun(fixture):
                self._source_by_instance[fixture.instance_id] = source.unwrap()
            source = self._source_by_instance[fixture.instance_id] if fixture.is_overridden else source.path
        # A fixture that only passes on its parameter has not configured it.
        if callable(source) and not any(value is parameter for parameter in fixture.parameters.values()):
            self._evaluator.identities.set_fixture(source, fixture.label)
        return replace_source(model, source)

    def _has_rerun(self, fixture: FixtureInfo) -> bool:
        """Return whether `fixture` has run since the previous call. Each run creates a new `cached_result`."""
        key, current = (fixture.name, fixture.instance_id), fixture.definition.cached_result
        previous, self._cached_results[key] = self._cached_results.get(key), current
        return current is None or current is not previous


class FlagTracker:
    """Detection of flags that a fixture or a `Model` overrides. The reporter combines the results of all processes."""

    def __init__(self, options: PluginOptions) -> None:
        self._config, self._settings = options.config, options.settings
        self._unused_flags = set(list_tracked_flags(options))
        self.newly_used_flags: list[str] = []  # The collector empties it.

    def track_flags(self, item: pytest.Item, resolved: ResolvedModel | Dataset) -> None:
        """Record the flags that `resolved` uses. Raise for a flag that no later test can use either."""
        for flag in sorted(self._unused_flags):
            if (flag in _DATASET_FLAGS) != isinstance(resolved, Dataset):
                continue
            if self._is_used(flag, item, resolved):
                self._unused_flags.remove(flag)
                self.newly_used_flags.append(flag)
            elif flag in _FIXTURE_BY_FLAG and self._common_labels.get(_FIXTURE_BY_FLAG[flag]):
                raise DetgateError(format_unused_flag(flag))

    @cached_property
    def may_have_multiple_models(self) -> bool:
        """False only if the collected tests evidently have one model, and compare it with no other."""
        items = get_collected_items(self._config)
        marks = (mark for item in items for mark in item.iter_markers())
        return (
            "yolo_model" not in self._common_labels
            or is_model_path(self._settings.baseline)
            or any(FixtureInfo(item, "yolo_model").override_reads_parameter for item in items)
            or any(mark.name in MARKERS and "reference" in mark.kwargs for mark in marks)
        )

    def _is_used(self, flag: str, item: pytest.Item, resolved: ResolvedModel | Dataset) -> bool:
        value = getattr(self._settings, flag)
        if isinstance(resolved, ResolvedModel):
            if flag in _MODEL_FLAGS:
                return resolved.path == value or FixtureInfo(item, "yolo_model").extends_plugin_fixture
            return bool(getattr(resolved.settings, flag) == value)
        if flag == "data":
            is_derived = resolved.load_arguments is None and FixtureInfo(item, "val_dataset").extends_plugin_fixture
            return is_derived or resolved.source in (value, value.parent) or value in resolved.source.parents
        if flag == "split":
            return is_same_split(resolved.split, value)
        if flag == "images":
            return not any(resolved.paths) or any(path and path.startswith(str(value)) for path in resolved.paths)
        return bool(getattr(resolved.load_arguments, flag, None) == value)

    @cached_property
    def _common_labels(self) -> dict[str, str]:
        """The label of each fixture that all tests get from one unparametrized definition."""
        requested = {item: getattr(item, "fixturenames", ()) for item in get_collected_items(self._config)}
        if any("detgate" in names for names in requested.values()):
            return {}
        labels = {}
        for name in ("yolo_model", "val_dataset"):
            fixtures = [FixtureInfo(item, name) for item, names in requested.items() if name in names or has_gate(item)]
            if not any(info.parameters for info in fixtures) and len({info.label for info in fixtures}) == 1:
                labels[name] = fixtures[0].label
        return labels


def list_tracked_flags(options: PluginOptions) -> list[str]:
    return [flag for flag in options.flag_values if flag in _FIXTURE_BY_FLAG or flag in IDENTITY_SETTINGS]


def format_unused_flag(flag: str) -> str:
    prefix = f"{FLAG_BY_SETTING[flag]} was given, but no evaluation used it, because"
    if fixture := _FIXTURE_BY_FLAG.get(flag):
        return f"{prefix} {fixture} is overridden. Omit the flag, or make the overriding fixture request {fixture}."
    return f"{prefix} each model has its own {flag}. Omit the flag, or remove {flag} from the Model."


def create_evaluator(
    options: PluginOptions, coordinator: WorkerCoordinator | None = None, setting_audit: SettingAudit | None = None
) -> Evaluator:
    """Return an evaluator that writes its progress to the terminal and, by default, caches in pytest's cache."""
    config, settings = options.config, options.settings
    if config.option.detgate_no_cache:
        settings.cache_dir = None
    elif settings.cache_dir is None and hasattr(config, "cache"):  # Absent under `-p no:cacheprovider`.
        with suppress(OSError):
            settings.cache_dir = config.cache.mkdir("detgate")
    progress_stream = cast(TextIO, _UncapturedStderr(config))
    return Evaluator(settings, progress_stream, coordinator, setting_audit, root_directory=config.rootpath)


def to_portable_path(path: PurePath, root: Path) -> str:
    """Return `path` relative to `root`, or its last two components if it is outside `root`."""
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else "/".join(path.parts[1:][-2:])


def _has_own_parameter(request: pytest.FixtureRequest) -> bool:
    """Return whether `request.param` is meant for this fixture. pytest also passes that of an overriding fixture."""
    if not hasattr(request, "param"):
        return False
    is_path = isinstance(request.param, str | os.PathLike) and os.path.exists(request.param)
    return is_path or not FixtureInfo(request._pyfuncitem, str(request.fixturename)).override_reads_parameter


def _get_definitions(item: pytest.Item, name: str) -> Sequence[pytest.FixtureDef[object]]:
    """Return the definitions of the fixture `name`, overridden ones first."""
    # Only the item has the definitions that a `parametrize` marker creates.
    item_definitions = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    return item_definitions.get(name) or item.session._fixturemanager.getfixturedefs(name, item) or ()


def _get_parameter_id(item: pytest.Function, name: str) -> str:
    """Return the id of the parameter `name`. pytest stores one id per `parametrize` call, not per argument."""
    first_argument: dict[str, str] = {}
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        names = [part.strip() for part in names.split(",") if part.strip()] if isinstance(names, str) else names
        first_argument |= dict.fromkeys(names, names[0])
    calls = list(dict.fromkeys(first_argument.get(argument, argument) for argument in item.callspec.params))
    ids = item.callspec._idlist
    label = str(ids[calls.index(first_argument.get(name, name))] if len(ids) == len(calls) else item.callspec.id)
    return to_portable_path(PurePath(label), item.config.rootpath) if os.path.isabs(label) else label


class _UncapturedStderr:
    """Standard error, with pytest's output capture suspended for each write."""

    encoding = "ascii"

    def __init__(self, config: pytest.Config) -> None:
        capture_manager = config.pluginmanager.get_plugin("capturemanager")
        self._suspend_capture = capture_manager.global_and_fixture_disabled if capture_manager else nullcontext
        self._needs_newline = True  # pytest has printed the name of the test file.

    def write(self, text: str) -> None:
        with self._suspend_capture():
            sys.stderr.write(f"\n{text}" if self._needs_newline else text)
            sys.stderr.flush()
        self._needs_newline = False

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        with self._suspend_capture():
            return sys.stderr.isatty()
