"""Reading and writing the baseline file: JSON with one line for each image, so that its diffs are readable."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from ..datasets.files import MAX_JSON_BYTES, UTF8_BOM, read_bytes
from ..errors import DetgateError
from .migration import get_stored_row
from .schema import Baseline, BaselineEntry, GateRecord, RemovedEntry

FORMAT = "pytest-detgate baseline"
VERSION = 3
UPDATE_COMMAND = "`pytest --detgate-update-baseline`"

_FILE_PREFIX = b'{"format":"%s"' % FORMAT.encode()
_FORMAT_FIELD = re.compile(rb'"format"\s*:\s*"%s"' % FORMAT.encode())
_CONFLICT_MARKER = re.compile(rb"^(<{7}|>{7}) ", re.MULTILINE)
_encode_json = msgspec.json.Encoder(order="deterministic").encode


class _FileHeader(msgspec.Struct):
    format: object = msgspec.field(name="format", default=None)
    version: object = msgspec.field(name="version", default=None)


class _FileBody(msgspec.Struct):
    entries: list[BaselineEntry] = msgspec.field(name="entries")
    gates: list[GateRecord] = msgspec.field(name="gates", default_factory=list)
    removed: list[RemovedEntry] = msgspec.field(name="removed", default_factory=list)


class NotABaselineError(DetgateError):
    """A file that is not a baseline, and must not be overwritten."""


class DamagedBaselineError(DetgateError):
    """An unreadable baseline, which an update may replace."""

    @classmethod
    def from_reason(cls, source: str, reason: object) -> DamagedBaselineError:
        hint = f"Restore it from git, or record it again with {UPDATE_COMMAND}."
        return cls(f"The baseline {source} is damaged: {reason}. {hint}")


def read_baseline(path: Path) -> Baseline:
    return deserialize_baseline(read_bytes(path, MAX_JSON_BYTES), str(path)) if path.exists() else Baseline()


def deserialize_baseline(data: bytes, source: str) -> Baseline:
    """Parse a file of any version up to `VERSION`. `source` names it in errors."""
    data = data.removeprefix(UTF8_BOM)
    not_a_baseline = NotABaselineError(
        f"{source} is not a baseline, so it was left unchanged. "
        f"Set detgate_baseline to another file, then run {UPDATE_COMMAND}."
    )
    try:
        header = msgspec.json.decode(data, type=_FileHeader)
        if header.format != FORMAT:
            raise not_a_baseline
        if not isinstance(header.version, int) or header.version < 1:
            raise DamagedBaselineError.from_reason(source, "its version is missing")
        if header.version > VERSION:
            raise DetgateError(
                f"The baseline {source} has format version {header.version}, which is newer than this release reads. "
                f"Upgrade pytest-detgate (`pip install --upgrade`), or delete the file and run {UPDATE_COMMAND}."
            )
        body = msgspec.json.decode(data, type=_FileBody)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        text = data.strip()
        is_truncated = _FILE_PREFIX.startswith(text)
        if not is_truncated and not (text.startswith((b"{", b"<<<<<<< ")) and _FORMAT_FIELD.search(text)):
            raise not_a_baseline from None
        if _CONFLICT_MARKER.search(text):
            raise DamagedBaselineError(
                f"The baseline {source} has merge conflict markers. Take one side with `git checkout --ours` "
                f"(or --theirs) and its path, then run {UPDATE_COMMAND} on the merged model."
            ) from None
        raise DamagedBaselineError.from_reason(source, error) from None
    entries = {entry.key: entry for entry in body.entries}
    if len(entries) < len(body.entries):
        raise DamagedBaselineError.from_reason(source, "two entries have the same key")
    return Baseline(entries, body.gates, {removed.key: removed.accepted for removed in body.removed})


def serialize_baseline(baseline: Baseline) -> Iterator[bytes]:
    """Yield the file in chunks, so that it is never in memory at once. Each field, image and gate has its own line."""
    yield b'%s,"version":%d,"entries":[' % (_FILE_PREFIX, VERSION)
    for index, key in enumerate(sorted(baseline.entries)):
        yield b",\n{" if index else b"\n{"
        yield from _serialize_entry(baseline.entries[key])
    yield b"\n]"
    removed = [RemovedEntry(key, baseline.removed[key]) for key in sorted(baseline.removed)]
    for name, records in ((b"removed", removed), (b"gates", baseline.gates)):
        if records:
            yield from _join_lines(b',"%s":[' % name, map(_encode_json, records), b"]")
    yield b"}\n"


def _serialize_entry(entry: BaselineEntry) -> Iterator[bytes]:
    header = _encode_json(msgspec.structs.replace(entry, anchor=None, images=[]))
    for name, value in msgspec.json.decode(header, type=dict[str, msgspec.Raw]).items():
        if name != "images":
            yield b'"%s":%s,\n' % (name.encode(), bytes(value))
    if anchor := entry.anchor:
        opening = b'"anchor":' + _encode_json(msgspec.structs.replace(anchor, detections={})).removesuffix(b"}}")
        yield from _join_lines(
            opening, (_encode_json(dict([item]))[1:-1] for item in anchor.detections.items()), b"}},\n"
        )
    yield from _join_lines(b'"images":[', (_encode_json(get_stored_row(image)) for image in entry.images), b"]}")


def _join_lines(opening: bytes, lines: Iterable[bytes], closing: bytes) -> Iterator[bytes]:
    yield opening
    for index, line in enumerate(lines):
        yield (b",\n" if index else b"\n") + line
    yield b"\n" + closing
