"""The part of the project's tests that a run covers, which tells a removed gate from an unselected one."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from glob import glob
from pathlib import Path

import msgspec
import pytest

from ..baselines.schema import GateRecord
from ..gates.inventory import GateChange, to_portable_text
from ..gates.markers import COMPARISON_MARKERS, MARKERS
from ..utils.formatting import escape_control_characters, format_list
from .markers import uses_plugin
from .options import PluginOptions

_OUTPUT_KEY = "detgate_tests"
_UNRECORDED_MARKS = frozenset((*MARKERS, "parametrize", "usefixtures", "filterwarnings"))


def get_test_id(nodeid: str) -> str:
    """Return `nodeid` as it is on every machine, and without the suffix of an xdist group."""
    return to_portable_text(escape_control_characters(re.sub(r"@[^\]/:]*$", "", nodeid)))


def list_other_marks(item: pytest.Item) -> tuple[str, ...]:
    return tuple(sorted({mark.name for mark in item.iter_markers()} - _UNRECORDED_MARKS))


class _CollectedTest(msgspec.Struct):
    uses_baseline: bool
    marks: tuple[str, ...]


class SuiteTracker:
    """A plugin in every process. Its results are complete in the main process, at the end of the session."""

    def __init__(self, options: PluginOptions) -> None:
        self._config, self._options = options.config, options
        self._items: list[pytest.Item] = []
        self._collected: dict[str, _CollectedTest] = {}  # Those that use the plugin, selected or not.
        self._started: set[str] = set()
        self._finished: set[str] = set()
        self._skipped: set[str] = set()
        self._skipped_collectors: set[str] = set()
        self._is_incomplete = False

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._is_incomplete |= report.failed
        if report.skipped:
            self._skipped_collectors.add(get_test_id(report.nodeid))

    def pytest_collection_finish(self) -> None:
        for item in filter(uses_plugin, self._items):
            marks = (mark for mark in item.iter_markers() if mark.name in COMPARISON_MARKERS)
            uses_baseline = any(mark.kwargs.get("reference") is None for mark in marks)
            self._collected[get_test_id(item.nodeid)] = _CollectedTest(uses_baseline, list_other_marks(item))
        getattr(self._config, "workeroutput", {})[_OUTPUT_KEY] = msgspec.json.encode(self._collected)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object, error: object) -> None:
        tests = getattr(node, "workeroutput", {}).get(_OUTPUT_KEY)
        self._is_incomplete |= tests is None or error is not None
        self._collected |= msgspec.json.decode(tests or "{}", type=dict[str, _CollectedTest])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._started.add(test := get_test_id(report.nodeid))
        if getattr(report, "detgate_finished", False):
            self._finished.add(test)
        elif report.skipped:
            self._skipped.add(test)

    def find_disabled_gates(self, recorded_gates: list[GateRecord]) -> Iterator[GateChange]:
        """Yield the gates that still exist, but were skipped, or deselected after their test got a new marker."""
        for gate in recorded_gates:
            test = self._collected.get(gate.test)
            if self._is_skipped(gate):
                yield GateChange(gate.test, gate.text, "skipped")
            elif test and gate.test not in self._started and (marks := sorted(set(test.marks) - set(gate.marks))):
                yield GateChange(gate.test, gate.text, f"deselected, and now marked {format_list(marks)}")
        if not recorded_gates:  # The baseline has an earlier format.
            nodeids = [name for name, test in self._collected.items() if test.uses_baseline and name in self._skipped]
            nodeids += sorted(filter(self._may_have_comparison_gate, self._skipped_collectors))
            yield from (GateChange(nodeid, "comparison gates", "skipped") for nodeid in nodeids)

    def covers_gate(self, gate: GateRecord) -> bool:
        """Return whether this run would have evaluated `gate` if it still existed."""
        if gate.test in self._finished:
            return True
        if gate.test in self._collected or self._is_skipped(gate) or self._is_incomplete:
            return False
        path = self._get_path(gate.test)
        if not path.exists() or (self._covers_default_paths and not gate.is_outside_testpaths):
            return True
        return not self._is_collection_limited and any(map(path.is_relative_to, self._argument_paths))

    def covers_files(self, nodeids: Iterable[str]) -> bool:
        """Return False if one of `nodeids` is in a directory that runs only when it is named."""
        directories = [path.parent for path in map(self._get_path, nodeids) if path.exists()]
        return all(
            any(directory.is_relative_to(path) or path.is_relative_to(directory) for path in self._argument_paths)
            for directory in directories
        )

    def is_outside_testpaths(self, test: str) -> bool:
        return not any(map(self._get_path(test).is_relative_to, self._default_paths))

    def is_full_run(self, recorded_gates: Iterable[GateRecord]) -> bool:
        """Return whether every test that may use a baseline entry has finished, of those that `pytest` alone runs."""
        if self._is_incomplete or not self._covers_default_paths:
            return False
        unfinished = [test.uses_baseline for name, test in self._collected.items() if name not in self._finished]
        if self._options.is_plain_update:  # It may record any evaluation.
            return not (unfinished or self._skipped_collectors)
        is_skipped = any(gate.name in COMPARISON_MARKERS and self._is_skipped(gate) for gate in recorded_gates)
        return not (any(unfinished) or is_skipped or any(map(self._may_have_comparison_gate, self._skipped_collectors)))

    def _is_skipped(self, gate: GateRecord) -> bool:
        return gate.test in self._skipped or any(map(gate.test.startswith, self._skipped_collectors))

    def _may_have_comparison_gate(self, nodeid: str) -> bool:
        """Decide by the source of a module or directory that was skipped before pytest could read its markers."""
        path = self._get_path(nodeid)
        files = path.rglob("*.py") if path.is_dir() else [path] if path.is_file() else []
        return any(name.encode() in file.read_bytes() for file in files for name in COMPARISON_MARKERS)

    def _get_path(self, nodeid: str) -> Path:
        return self._config.rootpath / nodeid.partition("::")[0]

    @cached_property
    def _covers_default_paths(self) -> bool:
        is_covered = (any(map(path.is_relative_to, self._argument_paths)) for path in self._default_paths)
        return not self._is_collection_limited and all(is_covered)

    @cached_property
    def _is_collection_limited(self) -> bool:
        """Whether this invocation leaves files out. An `--ignore` in addopts does so in every run."""
        has_ignore_flag = any(str(argument).startswith("--ignore") for argument in self._config.invocation_params.args)
        return has_ignore_flag or bool(self._config.getoption("lf", False))

    @cached_property
    def _argument_paths(self) -> list[Path]:
        return [Path(os.path.abspath(self._config.invocation_params.dir / path)) for path in self._config.args]

    @cached_property
    def _default_paths(self) -> list[Path]:
        patterns, root = self._config.getini("testpaths"), self._config.rootpath
        matches = [path for pattern in patterns for path in glob(pattern, root_dir=root, recursive=True)]
        return [Path(os.path.abspath(root / path)) for path in matches] or [root]
