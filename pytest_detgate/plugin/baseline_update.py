"""An update run: the recording of entries in the test processes, and the writing of the file in the main process."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..baselines.anchor import derive_anchor
from ..baselines.coverage import ImageAlignment, align_slice, compute_group_sizes
from ..baselines.migration import fill_statistics
from ..baselines.pairing import EntryPair
from ..baselines.recording import compute_statistics, record_entry
from ..baselines.schema import (
    Acceptance,
    Baseline,
    BaselineEntry,
    ChangeKind,
    EntryKey,
    SharedStatistics,
    SliceRecord,
)
from ..baselines.serialization import DamagedBaselineError, read_baseline, serialize_baseline
from ..baselines.store import BaselineStore, EntryQuery, StoredEntry
from ..errors import DetgateError
from ..evaluation.evaluation import Evaluation
from ..inference.model_file import is_model_path
from ..reporting.markdown import EntryUpdate, get_review_path, render_review
from ..reporting.schema import ChangeSummary
from ..reporting.tables import describe_change
from ..reporting.writers import validate_writable
from ..settings import Settings
from ..utils.filesystem import write_files_atomically
from ..utils.formatting import format_count, format_list
from .baseline_audit import BaselineAudit
from .options import PluginOptions


class RecordedEntry(msgspec.Struct):
    """A baseline entry that an update run will write, and its difference from the entry that it replaces."""

    entry: BaselineEntry
    update: EntryUpdate
    is_changed: bool  # From the working tree's entry.


class EntryUsage(msgspec.Struct):
    """What one gate of an update run adds to its entry."""

    key: EntryKey
    kinds: tuple[ChangeKind, ...]  # The changes for which the gate would not pass against the replaced entry.
    slices: dict[str, SliceRecord]
    group_sizes: dict[str, dict[str, int]]


def record_evaluation(
    options: PluginOptions,
    store: BaselineStore,
    evaluation: Evaluation,
    query: EntryQuery,
    compare_entry: Callable[[StoredEntry], tuple[EntryPair, ChangeSummary]],
) -> RecordedEntry:
    """Return the entry for `evaluation`. `compare_entry` pairs it with an earlier entry, and reports the change."""
    working, replaced = store.working.find_entry(query), store.reference.find_entry(query)
    entry, update = record_entry(evaluation, query.key, options.has_data_flag), EntryUpdate()
    if earlier := replaced or store.reference.find_similar_entry(query):
        update = EntryUpdate(earlier.entry.summarize())
        with suppress(DetgateError):  # An entry that cannot be compared can still be replaced.
            update = _describe_update(earlier.entry, *compare_entry(earlier))
    is_changed = not working or working.entry.compute_digest() != entry.compute_digest()
    acceptance = working.entry.accepted if working and not is_changed else None
    replaced_digest = store.compute_replaced_digest(query)
    if (reason := options.accept_reason) is not None:
        if acceptance and not store.revision:
            acceptance = replace(acceptance, reason=reason)
        else:
            acceptance = Acceptance(reason, replaced_digest, before=update.previous, shared=update.shared)
    entry = replace(entry, accepted=acceptance)
    if replaced and not (acceptance and acceptance.replaced_digest == replaced_digest):
        entry = replace(entry, anchor=derive_anchor(evaluation, StoredEntry(entry, store.working.source), replaced))
    if working:  # A partial update does not run every gate, so it keeps the slices of the others.
        alignment = ImageAlignment(working.entry.images, evaluation.dataset)
        slices = {scope: align_slice(record, alignment) for scope, record in working.entry.slices.items()}
        group_sizes = compute_group_sizes(evaluation.dataset, working.entry.group_sizes)
        entry = replace(entry, slices=slices, group_sizes=group_sizes)
    return RecordedEntry(entry, update, is_changed)


def validate_update_paths(settings: Settings) -> None:
    """Raise if an update could not write the baseline or its review file."""
    path = settings.baseline
    if is_model_path(path):
        raise DetgateError(f"detgate_baseline is a weights file ({path.name}), so there is no file to update.")
    validate_writable(path, "baseline")
    with suppress(DamagedBaselineError):
        read_baseline(path)
    try:
        review_path = get_review_path(path)
    except OSError as error:
        raise DetgateError(f"An update writes {error.filename}, which cannot be used: {error.strerror}.") from None
    if review_path in (path, *settings.report_paths.values()):
        raise DetgateError(f"An update writes {review_path}. Choose another path for the setting that names it.")


def write_baseline(
    options: PluginOptions, audit: BaselineAudit, all_records: Iterable[RecordedEntry], usages: list[EntryUsage]
) -> list[str]:
    """Write the baseline and its review file, and return the notices to print. The caller holds the lock."""
    records, store, notices = _index_records(all_records), audit.store, []
    path, old = store.path, store.working.baseline
    unused_keys = audit.find_unused_keys(store.working, records)
    removed_keys = audit.find_unused_keys(store.reference, audit.find_compared_keys(store.reference) | records.keys())
    gates = audit.list_gates()
    if not (records or removed_keys or audit.gates or gates != old.gates):
        raise DetgateError("There is nothing to record: no baseline gate ran. Select a test that has one.")
    contents: dict[Path, Iterable[bytes]] = {}
    if store.working.error and (damaged_content := path.read_bytes()):
        backup = _get_backup_path(path)
        contents[backup] = [damaged_content]
        notices.append(f"The old baseline is unreadable, so its entries are not kept. Its backup is {backup.name}.")
    if unused_keys:
        key_list = format_list((f"[{key}]" for key in unused_keys), 5)
        notices.append(f"Dropped {format_count(len(unused_keys), 'entry', 'entries')} that no test uses: {key_list}.")
    entries = {key: entry for key, entry in old.entries.items() if key not in unused_keys}
    for key, record in records.items():
        entry = replace(record.entry, slices={}) if audit.is_full_run else record.entry
        entries[key] = _apply_usages(options, entry, [usage for usage in usages if usage.key == key])

    # Like an entry's acceptance, that of a removal lapses when the model or the dataset changes.
    is_changed = any(record.is_changed for record in records.values())
    removed = {key: acceptance for key, acceptance in old.removed.items() if key not in entries and not is_changed}
    for key in removed_keys if options.accept_reason else ():
        entry = store.reference.baseline.entries[key]
        kinds = (ChangeKind.REMOVED_ENTRY,)
        removed[key] = Acceptance(str(options.accept_reason), entry.compute_digest(), kinds, entry.summarize())
    baseline, review_path = Baseline(entries, gates, removed), get_review_path(path)
    contents[review_path] = [render_review(path, baseline, {key: record.update for key, record in records.items()})]
    contents[path] = serialize_baseline(baseline)
    write_files_atomically(contents)

    entry_count = format_count(len(records), "entry", "entries")
    notices.append(f"Recorded {entry_count} in {path}. Commit it and {review_path.name}.")
    is_blocked = any(usage.kinds and not entries[usage.key].accepted for usage in usages)
    if store.revision and (is_blocked or not removed.keys() >= set(removed_keys)):
        hint = f"To accept the change, run {options.accept_command}."
        notices.append(f"The gates will still not pass against {store.revision.name}. {hint}")
    return notices


def _describe_update(earlier: BaselineEntry, pair: EntryPair, change: ChangeSummary) -> EntryUpdate:
    shared = None
    if change.shared_image_count:
        shared = SharedStatistics(change.shared_image_count, *map(compute_statistics, (pair.before, pair.after)))
    return EntryUpdate(fill_statistics(earlier.summarize(), pair.before), describe_change(change, True), shared)


def _index_records(records: Iterable[RecordedEntry]) -> dict[EntryKey, RecordedEntry]:
    records_by_key: dict[EntryKey, RecordedEntry] = {}
    for record in records:
        if records_by_key.setdefault(record.entry.key, record).entry != record.entry:
            raise DetgateError(
                f"Two different evaluations would share the baseline entry {record.entry.key}. Give each model its own "
                "name, or parametrize their fixture so that each has its own id."
            )
    return records_by_key


def _apply_usages(options: PluginOptions, entry: BaselineEntry, usages: list[EntryUsage]) -> BaselineEntry:
    slices, group_sizes = dict(entry.slices), dict(entry.group_sizes)
    for usage in usages:
        slices |= usage.slices
        group_sizes |= usage.group_sizes
    entry = replace(entry, slices=slices, group_sizes=group_sizes)
    if not (kinds := tuple(kind for kind in ChangeKind if any(kind in usage.kinds for usage in usages))):
        return entry
    if entry.accepted and options.accept_reason:
        entry = replace(entry, accepted=replace(entry.accepted, kinds=kinds))
    # Without a base revision, an update is how a failure is accepted.
    return entry if options.settings.base_ref else replace(entry, anchor=None)


def _get_backup_path(path: Path) -> Path:
    names = (f"{path.name}.damaged" if number == 1 else f"{path.name}.damaged.{number}" for number in count(1))
    return next(backup for backup in map(path.with_name, names) if not os.path.lexists(backup))
