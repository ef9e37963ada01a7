"""The baseline file in the working tree and at the base revision, and the lookup of an evaluation's entry in it."""

import os
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from ..datasets.dataset import Dataset
from ..errors import DetgateError
from ..utils.formatting import format_list
from .git import GitRevision
from .schema import Acceptance, Baseline, BaselineEntry, EntryKey
from .serialization import DamagedBaselineError, NotABaselineError, deserialize_baseline, read_baseline

type Role = Literal["baseline", "anchor", "reference"]


class EntryQuery(NamedTuple):
    key: EntryKey
    unnamed_key: EntryKey  # The key without the model's name, so that naming a model keeps its entry.
    dataset: Dataset
    is_key_in_use: Callable[[EntryKey], bool]  # Whether another test certainly uses a key.


class StoredEntry(NamedTuple):
    entry: BaselineEntry
    source: str  # The file name, and the revision if there is one.
    notes: tuple[str, ...] = ()
    role: Role = "baseline"


class BaselineFile(NamedTuple):
    """One version of the baseline. If it is unreadable, `baseline` is empty and `error` gives the cause."""

    baseline: Baseline
    source: str
    error: DetgateError | None = None

    def resolve_key(self, key: EntryKey, unnamed_key: EntryKey) -> EntryKey:
        """Return `key`, unless this file has an entry only for `unnamed_key`."""
        entries = self.baseline.entries
        return unnamed_key if key not in entries and unnamed_key in entries else key

    def find_entry(self, query: EntryQuery) -> StoredEntry | None:
        entry = self.baseline.entries.get(self.resolve_key(query.key, query.unnamed_key))
        return StoredEntry(entry, self.source) if entry else None

    def find_similar_entry(self, query: EntryQuery) -> StoredEntry | None:
        """Return the entry that `query` probably had under an earlier key. It informs, but never lets a gate pass."""
        from difflib import SequenceMatcher

        def compute_similarity(entry: BaselineEntry) -> tuple[bool, float]:
            has_same_ids = entry.key.fixtures.partition("[")[2] == query.unnamed_key.fixtures.partition("[")[2]
            return has_same_ids, SequenceMatcher(None, str(entry.key), str(query.key)).ratio()

        unused = (entry for key, entry in self.baseline.entries.items() if not query.is_key_in_use(key))
        if entry := max((entry for entry in unused if _is_similar(entry, query)), key=compute_similarity, default=None):
            return StoredEntry(entry, self.source, (f"This is the most similar entry, {entry.key}.",))
        return None


class BaselineStore:
    """`portable_path` is `path` as every clone of the project names it."""

    def __init__(self, path: Path, portable_path: str, base_ref: str | None, project_directory: Path) -> None:
        self.path, self._portable_path = path, portable_path
        self._base_ref, self._project_directory = base_ref, project_directory
        self._compute_reference_digest = cache(lambda key: self.reference.baseline.entries[key].compute_digest())

    @cached_property
    def revision(self) -> GitRevision | None:
        return None if self._base_ref is None else GitRevision(self._base_ref, self._project_directory)

    @cached_property
    def working(self) -> BaselineFile:
        return _load_file(lambda: read_baseline(self.path), self.path.name)

    @cached_property
    def reference(self) -> BaselineFile:
        """The file that gates compare with: that of the base revision if there is one, and otherwise `working`."""
        if self.revision is None:
            return self.working
        content, source = self.revision.read_file(self.path), f"{self.path.name} at {self.revision.name}"
        return _load_file(lambda: Baseline() if content is None else deserialize_baseline(content, source), source)

    def get_working_entry(self, query: EntryQuery, update_command: str) -> StoredEntry:
        """Return the working tree's entry for `query`, or raise an error that says how to get one."""
        if not self.path.exists():
            raise DetgateError(f"There is no baseline at {self.path}. Record one with {update_command}, and commit it.")
        if self.working.error:
            raise self.working.error
        if stored := self.working.find_entry(query):
            return stored
        problem = f"{self.path.name} has no entry for {query.key}."
        if not self.revision and (similar := self.working.find_similar_entry(query)):
            old_key, new_key = (msgspec.json.encode(key).decode() for key in (similar.entry.key, query.key))
            raise DetgateError(
                f"{problem}\nIt has one for {similar.entry.key}, which no test of this run uses. If this test was "
                f'moved or renamed, keep that entry by replacing its key in the file:\n  "key":{old_key}\nwith\n  '
                f'"key":{new_key}\nA Model(name=...) keeps its entry wherever its tests are. Only if this evaluation '
                f"is new, record it with {update_command}, which accepts the model without a comparison."
            )
        keys = format_list((f"[{key}]" for key in self.working.baseline.entries), 5)
        raise DetgateError(f"{problem} Record it with {update_command}.\nIt has: {keys or 'none'}")

    def compute_replaced_digest(self, query: EntryQuery) -> str:
        """Return the `replaced_digest` of an acceptance that is valid against the reference file."""
        if replaced := self.reference.find_entry(query):
            return self._compute_reference_digest(replaced.entry.key)
        return self.compute_location_digest(query.key)

    def compute_location_digest(self, key: EntryKey) -> str:
        """Hash the location of a new entry, so that its acceptance is not valid in another file or for another key."""
        return xxh3_64_hexdigest(os.fsencode(self._portable_path) + msgspec.json.encode(key))

    def find_acceptance(self, query: EntryQuery) -> Acceptance | None:
        acceptance = self._find_new_acceptance(query)
        return acceptance if acceptance and acceptance.replaced_digest == self.compute_replaced_digest(query) else None

    def has_stale_acceptance(self, query: EntryQuery) -> bool:
        return bool(self._find_new_acceptance(query)) and not self.find_acceptance(query)

    def _find_new_acceptance(self, query: EntryQuery) -> Acceptance | None:
        """Return the acceptance of the working tree's entry, unless it is an earlier one that the reference has too."""
        working, reference = self.working.find_entry(query), self.reference.find_entry(query)
        if working is None or (reference and reference.entry.accepted == working.entry.accepted):
            return None
        return working.entry.accepted


def _load_file(read: Callable[[], Baseline], source: str) -> BaselineFile:
    try:
        return BaselineFile(read(), source)
    except (DamagedBaselineError, NotABaselineError) as error:
        return BaselineFile(Baseline(), source, error)


def _is_similar(entry: BaselineEntry, query: EntryQuery) -> bool:
    """Return whether `entry` has the geometry and condition of `query`, and shares most of its images."""
    old_key, new_key, dataset = entry.key, query.key, query.dataset
    has_same_condition = old_key.under == new_key.under or bool(old_key.condition_nodeid and new_key.condition_nodeid)
    if old_key.geometry != new_key.geometry or not has_same_condition:
        return False
    names, hashes = set(dataset.image_names), set(dataset.hashes) - {None}
    shared_count = sum(image.name in names or image.content_hash in hashes for image in entry.images)
    return shared_count > min(len(entry.images), len(dataset)) / 2
