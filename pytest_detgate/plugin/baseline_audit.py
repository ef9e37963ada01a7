"""The comparison of a finished run with what a baseline expects of it: the same gates, and a gate for every entry."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import msgspec

from ..baselines.migration import is_version_1
from ..baselines.schema import Baseline, EntryKey, GateRecord
from ..baselines.store import BaselineFile, BaselineStore
from ..errors import DetgateError
from ..gates.inventory import GateChange, find_gate_changes
from ..utils.formatting import format_list
from .options import PluginOptions, read_ini_content
from .suite import SuiteTracker

# The settings that change both sides of a comparison, or what it compares with, so that no gate fails for them.
_GATE_SETTINGS = ("baseline", "match_iou", "keypoint_sigmas", "ignored_labels")


@dataclass(eq=False)
class BaselineAudit:
    options: PluginOptions
    store: BaselineStore
    suite: SuiteTracker
    gates: list[GateRecord]  # Those that ran.
    used_keys: set[tuple[EntryKey, EntryKey]]  # Of each comparison, with and without the model's name.

    @cached_property
    def is_full_run(self) -> bool:
        return self.suite.is_full_run(self.store.reference.baseline.gates)

    def find_compared_keys(self, file: BaselineFile) -> set[EntryKey]:
        return {file.resolve_key(*keys) for keys in self.used_keys}

    def find_unused_keys(self, file: BaselineFile, used_keys: Collection[EntryKey]) -> list[EntryKey]:
        """Return the keys of `file` that no test uses. Only a full run can tell, and not if a flag selects the data."""
        evaluated_data, unused_keys = {key.data_selection for key in used_keys}, []
        for key, entry in file.baseline.entries.items() if self.is_full_run else ():
            may_be_from_flag = self.options.has_data_flag or entry.chosen_by_flag or is_version_1(entry)
            is_decidable = not (may_be_from_flag and evaluated_data) or key.data_selection in evaluated_data
            nodeids = [text for text in (key.fixtures, key.condition_nodeid) if "::" in text]
            if key not in used_keys and is_decidable and self.suite.covers_files(nodeids):
                unused_keys.append(key)
        return unused_keys

    def check_unused_entries(self) -> list[str]:
        """Raise if either file has an entry that no gate compares with. Return the accepted removals."""
        reference, working, accepted, unaccepted = self.store.reference, self.store.working, [], []
        for key in self.find_unused_keys(reference, self.find_compared_keys(reference)):
            acceptance = working.baseline.removed.get(key)
            if acceptance and acceptance.replaced_digest == reference.baseline.entries[key].compute_digest():
                accepted.append(f"[{key}] {acceptance}")
            else:
                unaccepted.append(f"[{key}]")
        if unaccepted:
            raise DetgateError(
                f"No gate compares with {format_list(unaccepted, 5)} in {reference.source}. Restore the gate or, if "
                f"the removal is intended, run {self.options.accept_command} and commit the baseline."
            )
        if unused_keys := self.find_unused_keys(working, self.find_compared_keys(working)):
            raise DetgateError(
                f"No gate compares with {format_list((f'[{key}]' for key in unused_keys), 5)} in {working.source}, "
                f"which would block the next change. To drop it, run {self.options.update_command}."
            )
        return accepted

    def list_gates(self) -> list[GateRecord]:
        """Return the gates to store: those that ran, and those of the working tree's file that were not selected."""
        kept = [gate for gate in self.store.working.baseline.gates if not self.suite.covers_gate(gate)]
        ran = [
            msgspec.structs.replace(gate, is_outside_testpaths=self.suite.is_outside_testpaths(gate.test))
            for gate in self.gates
        ]
        return sorted([*kept, *ran], key=lambda gate: gate.test)

    def find_gate_changes(self) -> list[GateChange]:
        baseline = self.store.reference.baseline
        changes = list(find_gate_changes(filter(self.suite.covers_gate, baseline.gates), self.gates))
        return [*changes, *self.suite.find_disabled_gates(baseline.gates)] if baseline != Baseline() else []

    def has_unrecorded_gates(self) -> bool:
        """Return whether the working tree's file differs from the gates that ran, other than by their tests."""
        recorded = self.store.working.baseline.gates
        sides = (filter(self.suite.covers_gate, recorded), self.gates), (self.gates, recorded)
        return self.store.path.exists() and any(any(find_gate_changes(old, new)) for old, new in sides)


def find_setting_changes(options: PluginOptions, store: BaselineStore) -> list[GateChange]:
    """Return the `_GATE_SETTINGS` that differ between the config file and its version at the base revision."""
    path, base_content = options.config.inipath, None
    if path and store.revision:
        with suppress(DetgateError):  # The config file need not be in the repository.
            base_content = store.revision.read_file(path)
    if path is None or base_content is None or base_content == (content := path.read_bytes()):
        return []
    old, new = read_ini_content(path.name, base_content), read_ini_content(path.name, content)
    values = ((name, *(str(side.get(name, "(default)")) for side in (old, new))) for name in _GATE_SETTINGS)
    return [GateChange("", f"detgate_{name} = {before}", after) for name, before, after in values if before != after]
