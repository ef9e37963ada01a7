"""Change detection, locking and atomic writes for files."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path

from xxhash import xxh3_64_hexdigest

type StatSignature = tuple[int, int, int, int]  # Size, mtime, ctime and inode.
type FileSignatures = dict[str, StatSignature | str]  # The signature of a directory is a hash of its listing.

_active_signatures: ContextVar[FileSignatures | None] = ContextVar("signatures", default=None)


@contextmanager
def record_signatures() -> Iterator[FileSignatures]:
    """Collect the signatures from every call of `record_file` and `record_directory` in this context."""
    signatures: FileSignatures = {}
    token = _active_signatures.set(signatures)
    try:
        yield signatures
    finally:
        _active_signatures.reset(token)


def record_file(path: str | Path, stat_result: os.stat_result) -> os.stat_result:
    """Record the signature of `path`. Call this before reading, so that a change during the read is detected."""
    signatures = _active_signatures.get()
    if signatures is not None:
        signatures.setdefault(str(path), _to_stat_signature(stat_result))
    return stat_result


def record_directory(directory: str | Path) -> None:
    """Record the listing of `directory`. Its mtime is unreliable, because pytest may create its caches there."""
    signatures = _active_signatures.get()
    if signatures is not None and str(directory) not in signatures:
        signatures[str(directory)] = _hash_listing(directory)


def are_unchanged(signatures: FileSignatures) -> bool:
    try:
        return all(
            signature == (_hash_listing(path) if isinstance(signature, str) else get_stat_signature(path))
            for path, signature in signatures.items()
        )
    except OSError:
        return False


def get_stat_signature(path: str | Path) -> StatSignature | None:
    """Return a value that changes whenever the file `path` is written or replaced, or None if it does not exist."""
    try:
        return _to_stat_signature(os.stat(path))
    except OSError:
        return None


def _hash_listing(directory: str | Path) -> str:
    names = sorted(name for name in os.listdir(directory) if not name.startswith(".") and name != "__pycache__")
    return xxh3_64_hexdigest(os.fsencode("/".join(names)))


def _to_stat_signature(stat_result: os.stat_result) -> StatSignature:
    ctime = 0 if os.name == "nt" else stat_result.st_ctime_ns  # On Windows, stat and fstat disagree about the ctime.
    return stat_result.st_size, stat_result.st_mtime_ns, ctime, stat_result.st_ino


def lock_path(path: Path) -> AbstractContextManager[object]:
    """Return an inter-process lock for `path`. The lock file is in the temporary directory."""
    from filelock import FileLock

    digest = xxh3_64_hexdigest(os.fsencode(path.resolve()))
    return FileLock(Path(tempfile.gettempdir(), f"detgate-{digest}.lock"), mode=0o666)


def write_files_atomically(contents: Mapping[Path, Iterable[bytes]]) -> None:
    """Write all of `contents` to temporary files before any of them replaces its target.

    The caller holds a lock. The temporary names are fixed, so the next call removes the files of a killed process.
    """
    temporary_paths: dict[Path, Path] = {}
    try:
        for path, chunks in contents.items():
            target = path.resolve()  # A symlink stays a symlink.
            temporary_path = temporary_paths[target] = target.with_name(f".{target.name}.tmp")
            target.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.unlink(missing_ok=True)
            with open(temporary_path, "xb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary_path)
        for target, temporary_path in temporary_paths.items():
            temporary_path.replace(target)
    finally:
        for temporary_path in temporary_paths.values():
            temporary_path.unlink(missing_ok=True)
