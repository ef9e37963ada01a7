"""A digest of all the code that a callable could import: the project's source files and the installed packages."""

import csv
import json
import os
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from xxhash import xxh3_128, xxh3_128_hexdigest

MAX_DATA_ENTRIES = 1000  # A directory with this many entries other than source files is taken for a dataset.
_SOURCE_SUFFIXES = (".py", ".so", ".pyd")
_IGNORED_NAMES = ("__pycache__", "node_modules")
_IGNORED_DIRECTORY_MARKERS = frozenset(("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"))


class _SourceModifiedError(Exception):
    pass


def hash_source_code(root_directory: Path, start_time_ns: int) -> str | None:
    """Return a digest of the code below `root_directory`, on `sys.path` and in editable installs.

    It is independent of their location, and of which modules are imported. Return None if a file was written after
    `start_time_ns`, because the process may then run an older version of it.
    """
    hasher = _SourceHasher(start_time_ns)
    try:
        digests = [hasher.hash_tree(path) for path in (str(root_directory), *sys.path, *_list_editable_directories())]
    except _SourceModifiedError:
        return None
    return xxh3_128_hexdigest("".join(digests).encode())


class _SourceHasher:
    """A walk over several directory trees, which visits each directory once."""

    def __init__(self, start_time_ns: int) -> None:
        self._start_time_ns = start_time_ns
        stdlib, scripts = sysconfig.get_path("stdlib"), sysconfig.get_path("scripts")
        self._visited = {os.path.realpath(path) for path in (stdlib, os.path.join(stdlib, "lib-dynload"), scripts)}

    def hash_tree(self, path: str) -> str:
        """Return the digest of a directory or zip archive, or "" if it has no code that is not hashed yet."""
        if os.path.isfile(path):
            return self._hash_file(path)
        rows = "\n".join(self._iter_directory_rows(os.path.abspath(path), prefix=""))
        return rows and xxh3_128_hexdigest(os.fsencode(rows))

    def _iter_directory_rows(self, directory: str, prefix: str) -> Iterator[str]:
        """Yield the relative path and digest of each file. `prefix` is the relative path of `directory`."""
        real_path = os.path.realpath(directory)
        if real_path in self._visited or not (entries := _list_entries(directory, is_root=not prefix)):
            return
        self._visited.add(real_path)
        installed_names: set[str] = set()
        for name in sorted(name for name in entries if name.endswith(".dist-info")):
            yield from self._iter_distribution_rows(directory, name, installed_names)
        for name in sorted(entries.keys() - installed_names):
            if name.startswith(".") or name in _IGNORED_NAMES:
                continue
            path = entries[name].path
            if name.endswith(_SOURCE_SUFFIXES) and os.path.isfile(path):
                yield f"{prefix}{name} {self._hash_file(path)}"
            elif _is_directory(entries[name]):
                yield from self._iter_directory_rows(path, f"{prefix}{name}/")

    def _iter_distribution_rows(self, directory: str, name: str, installed_names: set[str]) -> Iterator[str]:
        """Yield the digests in the RECORD of `name`, and add its top-level files to `installed_names`.

        Hashing every library would take seconds, so only a file that was edited after its installation is read.
        """
        record_path = Path(directory, name, "RECORD")
        try:
            install_time_ns = record_path.stat().st_mtime_ns
            rows = sorted(row for row in csv.reader(record_path.read_text("utf-8").splitlines()) if len(row) == 3)
        except OSError, ValueError, csv.Error:
            return  # Its files are then hashed like the project's own.
        installed_names.update(row[0].partition("/")[0] for row in rows)
        for relative_path, digest, _ in rows:
            # Scripts, metadata and the import hooks of editable installs contain absolute paths.
            if relative_path.startswith(("..", name, "__editable__")) or relative_path.endswith(".pth"):
                continue
            if relative_path.endswith(_SOURCE_SUFFIXES):
                path = f"{directory}/{relative_path}"
                if not digest or not 0 <= _get_mtime_ns(path) <= install_time_ns:
                    digest = self._hash_file(path)
            if digest:
                yield f"{relative_path} {digest}"

    def _hash_file(self, path: str) -> str:
        try:
            with open(path, "rb", buffering=0) as file:
                digest = xxh3_128()
                while block := file.read(2**18):
                    digest.update(block)
                mtime_ns = os.fstat(file.fileno()).st_mtime_ns
        except OSError:
            return "unreadable"  # Python cannot import it either.
        if self._start_time_ns < mtime_ns <= time.time_ns():
            raise _SourceModifiedError
        return digest.hexdigest()


def _list_entries(directory: str, is_root: bool) -> dict[str, os.DirEntry[str]]:
    """Return the entries of `directory` by name, or none for an environment, cache or dataset below a root."""
    entries, data_count = {}, 0
    with suppress(OSError), os.scandir(directory) as iterator:
        for entry in iterator:
            entries[entry.name] = entry
            data_count += not entry.name.endswith(_SOURCE_SUFFIXES)
            if data_count == MAX_DATA_ENTRIES and not is_root and not os.path.exists(f"{directory}/__init__.py"):
                return {}
    return entries if is_root or _IGNORED_DIRECTORY_MARKERS.isdisjoint(entries) else {}


def _list_editable_directories() -> list[str]:
    """Return the checkouts of editable installs, which an import hook can provide without an entry in `sys.path`."""
    directories = []
    for distribution in metadata.distributions():
        with suppress(OSError, ValueError, KeyError):
            direct_url = json.loads(distribution.read_text("direct_url.json") or "{}")
            if direct_url["dir_info"]["editable"]:
                directories.append(str(Path.from_uri(direct_url["url"])))
    return sorted(directories)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # `is_dir` raises for a symlink cycle.


def _get_mtime_ns(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return -1
