"""The baseline file of a run, and the keys of the entries that its tests use."""

from functools import cached_property, partial

import pytest

from ..baselines.schema import EntryKey, format_custom_condition
from ..baselines.store import BaselineStore, EntryQuery
from ..conditions import BuiltInCondition, get_condition_name
from ..evaluation.evaluation import Evaluation
from .inputs import FixtureInfo, FixtureLabels, to_portable_path
from .markers import uses_plugin
from .options import PluginOptions, get_collected_items

_STORE_KEY: pytest.StashKey[BaselineStore] = pytest.StashKey()


def get_store(options: PluginOptions) -> BaselineStore:
    """Return the session's store, which reads each file once."""
    return options.config.stash.setdefault(_STORE_KEY, create_store(options))


def create_store(options: PluginOptions) -> BaselineStore:
    path = options.settings.baseline
    portable_path = to_portable_path(path, options.config.rootpath)
    return BaselineStore(path, portable_path, options.settings.base_ref, options.config_directory)


class EntryKeyResolver:
    def __init__(self, options: PluginOptions) -> None:
        self._config, self._has_data_flag = options.config, options.has_data_flag

    def create_query(
        self, node: pytest.Item | pytest.Session, evaluation: Evaluation, fixtures: FixtureLabels, gate_index: int = 0
    ) -> EntryQuery:
        """Return the keys of `evaluation`. `gate_index` identifies a custom condition among the test's gates."""
        condition, dataset, model_name = evaluation.condition, evaluation.dataset, evaluation.model.name
        source = to_portable_path(dataset.source, self._config.rootpath)
        geometry = evaluation.view.full_table.geometry.value

        def create_key(fixture_text: str, test_id: str, name: str) -> EntryKey:
            under = "" if condition is None else get_condition_name(condition)
            if not isinstance(condition, BuiltInCondition | None):
                under = format_custom_condition(under, gate_index, test_id)
            fields = (source, dataset.split, geometry, fixture_text, under, name, dataset.subset)
            return EntryKey(*map(_escape_surrogates, fields))

        key = unnamed_key = create_key(str(fixtures), node.nodeid, "")
        if model_name is not None:  # Its key has no file locations, so that it survives moving the test.
            ids = fixtures.dataset.partition("::val_dataset")[2]
            key = create_key(f"val_dataset{ids}" if ids else "", getattr(node, "originalname", node.name), model_name)
        return EntryQuery(key, unnamed_key, dataset, partial(self._is_key_in_use, key))

    def _is_key_in_use(self, new_key: EntryKey, key: EntryKey) -> bool:
        """Return True only if it is certain that a test uses `key`. `new_key` is that of the current test."""
        if key.name:  # A model's name is known only after its fixture has run.
            return False
        if (key.fixtures, key.under) == (new_key.fixtures, new_key.under) and not self._has_data_flag:
            return False  # The same fixtures now provide other data, as after the dataset was moved.
        has_test = not key.condition_nodeid or any(item.nodeid == key.condition_nodeid for item in self._items)
        return has_test and key.fixtures in self._fixture_labels

    @cached_property
    def _fixture_labels(self) -> set[str]:
        names = ("yolo_model", "val_dataset")
        labels = (FixtureLabels(*(FixtureInfo(item, name).label for name in names)) for item in self._items)
        return {_escape_surrogates(str(fixtures)) for fixtures in labels}

    @cached_property
    def _items(self) -> list[pytest.Item]:
        return [item for item in get_collected_items(self._config) if uses_plugin(item)]


def _escape_surrogates(text: str) -> str:
    """Replace lone surrogates in `text`, which come from file names that are not UTF-8, with backslash escapes."""
    return text.encode(errors="backslashreplace").decode()
