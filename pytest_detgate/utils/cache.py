"""The on-disk store behind all caches. Any failure here is a cache miss, never an error."""

import os
import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from itertools import batched
from pathlib import Path

from xxhash import xxh3_64_digest

CHECKSUM_LENGTH = 8
QUERY_BATCH_SIZE = 500


class KeyValueStore:
    """An SQLite file of checksummed values, limited to `max_bytes`. If `path` is None, nothing is stored."""

    def __init__(self, path: Path | None, max_bytes: int | None = None) -> None:
        self.path, self._max_bytes = path, max_bytes

    def read(self, keys: Iterable[str]) -> dict[str, bytes]:
        """Return the intact values of `keys`, and mark the file as recently used."""
        values: dict[str, bytes] = {}
        if self.path is None or not os.path.exists(self.path):
            return values
        with self._suppress_errors(), closing(_connect(self.path)) as database:
            for batch in batched(keys, QUERY_BATCH_SIZE, strict=False):
                query = f"SELECT key, CAST(value AS BLOB) FROM entries WHERE key IN ({','.join('?' * len(batch))})"
                for key, stored in database.execute(query, batch):
                    if stored and _add_checksum(self.path, key, stored[CHECKSUM_LENGTH:]) == stored:
                        values[key] = stored[CHECKSUM_LENGTH:]
            os.utime(self.path)
        return values

    def write(self, values: Mapping[str, bytes]) -> None:
        """Store `values`, and then delete the older half of all rows if they exceed the size limit."""
        if self.path is None or not values:
            return
        with self._suppress_errors(), closing(_connect(self.path)) as database, database:
            database.execute("PRAGMA synchronous = OFF")  # The checksums detect corruption after a crash.
            database.execute("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB)")
            rows = ((key, _add_checksum(self.path, key, value)) for key, value in values.items())
            database.executemany("REPLACE INTO entries VALUES (?, ?)", rows)
            if self._max_bytes is not None and _get_used_bytes(database) > self._max_bytes:
                middle = "SELECT (MIN(rowid) + MAX(rowid)) / 2 FROM entries"
                database.execute(f"DELETE FROM entries WHERE rowid <= ({middle})")

    def delete(self) -> None:
        if self.path is not None:
            with suppress(OSError):
                self.path.unlink()

    @contextmanager
    def _suppress_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError, sqlite3.OperationalError:  # The file is read-only or locked, or the disk is full.
            pass
        except sqlite3.DatabaseError, UnicodeDecodeError:  # The file is corrupt.
            self.delete()


def evict_files(directory: Path, pattern: re.Pattern[str], max_bytes: int) -> None:
    """Delete the least recently used files whose names match `pattern`, until the rest fit in `max_bytes`."""
    with suppress(OSError):
        files = [(path.stat(), path) for path in directory.iterdir() if pattern.fullmatch(path.name)]
        total_bytes = 0
        for stat_result, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            if total_bytes + stat_result.st_size > max_bytes:
                path.unlink()
            else:
                total_bytes += stat_result.st_size


def _connect(path: Path) -> sqlite3.Connection:
    if path.is_symlink():
        raise FileExistsError(f"{path} is a symlink, so its target may be a user's file")
    path.parent.mkdir(parents=True, exist_ok=True)
    return sqlite3.connect(path, timeout=2)


def _add_checksum(path: Path, key: str, value: bytes) -> bytes:
    """Prefix `value` with a checksum that also covers the file name and `key`, so that a misplaced value is invalid."""
    return xxh3_64_digest(f"{path.name}{key}".encode() + value) + value


def _get_used_bytes(database: sqlite3.Connection) -> int:
    page_count, free_page_count, page_size = (
        int(database.execute(f"PRAGMA {name}").fetchone()[0]) for name in ("page_count", "freelist_count", "page_size")
    )
    return (page_count - free_page_count) * page_size
