"""File access for user data, with size limits and detection of Git LFS and DVC pointers."""

import codecs
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from unicodedata import normalize

import msgspec

from ..errors import DetgateError, find_closest_match
from ..utils.filesystem import record_directory, record_file

MB = 2**20
MAX_YAML_BYTES = 2 * MB
MAX_TEXT_BYTES = 128 * MB
MAX_XML_BYTES = 512 * MB
MAX_JSON_BYTES = MAX_IMAGE_BYTES = 2048 * MB
MAX_LINES = 5_000_000
MAX_LINE_LENGTH = 1_000_000
MAX_CLASSES = 100_000
UTF8_BOM = codecs.BOM_UTF8
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_STRING_OR_NAN = re.compile(rb'("[^"\\]*(?:\\.[^"\\]*)*")|NaN', re.DOTALL)
_IGNORED_NAMES = frozenset(("__MACOSX", "@eaDir", "__pycache__"))


def validate_not_pointer(path: str | Path, head: bytes) -> None:
    """Raise if `head`, the first bytes of `path`, belongs to a Git LFS or DVC pointer file."""
    if head.startswith(b"version https://git-lfs"):
        raise DetgateError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`, or enable LFS in CI.")
    if head.startswith((b"outs:", b"md5:")):
        raise DetgateError(f"{path} is a DVC pointer, not the file. Run `dvc pull` and specify the data file.")


def validate_dvc_pulled(path: Path) -> None:
    """Raise if `path` or one of its parents is missing and has a `.dvc` pointer file."""
    for ancestor in (path, *path.parents):
        if ancestor.exists():
            return
        if os.path.exists(f"{ancestor}.dvc"):
            raise DetgateError(f"{ancestor} is missing, and only its DVC pointer exists. Run `dvc pull`.")


def require_path(path: Path, description: str, setting: str) -> Path:
    """Return `path` if it exists. The error calls it `description` and refers the user to `setting`."""
    if os.path.exists(path):
        return path
    validate_dvc_pulled(path)
    similar_name = find_closest_match(path.name, list_names(path.parent), 0.75)
    hint = f"Did you mean {similar_name}? Check {setting}." if similar_name else f"Check {setting}."
    raise DetgateError(f"The {description} {path} does not exist, and nothing is ever downloaded. {hint}")


def read_bytes(path: str | Path, max_bytes: int) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            size = record_file(path, os.fstat(file.fileno())).st_size
            if size > max_bytes:
                problem = f"{path} is {size / MB:,.0f} MB, over the limit of {max_bytes // MB:,} MB for this file type."
                raise DetgateError(f"{problem} Check that it is the correct file, or split it.")
            data = file.read() if size else b""
    except OSError as error:
        raise DetgateError(f"{path} cannot be read: {error.strerror}. Restore it, or fix its permissions.") from None
    validate_not_pointer(path, data[:64])
    return data


def read_text(path: str | Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    try:
        return read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DetgateError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_lines(path: str | Path, max_lines: int = MAX_LINES) -> list[str]:
    text = read_text(path).replace("\r\n", "\n").replace("\r", "\n")
    # Check the limits before parsing, because parsed lines need many times the memory of their text.
    if text.count("\n") > max_lines:
        raise DetgateError(f"{path} has more lines than the limit of {max_lines:,}. Check that it is the correct file.")
    lines = text.split("\n")
    if len(text) > MAX_LINE_LENGTH and max(map(len, lines)) > MAX_LINE_LENGTH:
        hint = "Write one entry per line."
        raise DetgateError(f"{path} has a line longer than the limit of {MAX_LINE_LENGTH:,} characters. {hint}")
    return lines


def read_nonempty_lines(path: str | Path, max_lines: int = MAX_LINES) -> list[str]:
    return [line.strip() for line in read_lines(path, max_lines) if line.strip()]


def read_head(path: str | Path, byte_count: int = 4096) -> bytes:
    with open(path, "rb") as file:
        head = file.read(byte_count)
    validate_not_pointer(path, head)
    return head


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _IGNORED_NAMES


def list_names(directory: str | Path) -> list[str]:
    """Return the sorted visible names in `directory`, or an empty list if it is not a directory."""
    if not os.path.isdir(directory):
        return []
    record_directory(directory)
    return sorted(filter(_is_visible, os.listdir(directory)))


def list_paths(directory: Path, *suffixes: str) -> list[Path]:
    """Return the visible entries of `directory`, restricted to the lowercase `suffixes` if there are any."""
    return [directory / name for name in list_names(directory) if name.lower().endswith(suffixes or "")]


def list_directories(directory: Path) -> list[Path]:
    if not os.path.isdir(directory):
        return []
    with os.scandir(directory) as entries:
        return sorted(Path(entry.path) for entry in entries if entry.is_dir() and _is_visible(entry.name))


def walk_files(directory: str | Path, _ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield every visible file below `directory`, following symlinks and skipping symlink cycles."""
    real_path = os.path.realpath(directory)
    if real_path in _ancestors:
        return
    record_directory(directory)
    with os.scandir(directory) as entries:
        children = sorted((entry.path, entry.is_dir()) for entry in entries if _is_visible(entry.name))
    for path, is_directory in children:
        if is_directory:
            yield from walk_files(path, _ancestors | {real_path})
        else:
            yield path


def to_posix(path: str) -> str:
    return path.replace("\\", "/")


def get_stem(name: str) -> str:
    """Return the last component of the POSIX path `name`, without its extension."""
    return os.path.splitext(name.rpartition("/")[2])[0]


def fold_filename(name: str) -> str:
    """Normalize the case and Unicode form of `name`, both of which some file systems ignore."""
    return normalize("NFC", name).casefold()


def read_json_bytes(path: Path) -> bytes:
    data = read_bytes(path, MAX_JSON_BYTES)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise DetgateError(f"{path} is UTF-16, but JSON must be UTF-8. Save it as UTF-8.")
    return data.removeprefix(UTF8_BOM)


@cache
def get_json_decoder(schema: object) -> msgspec.json.Decoder[Any]:
    """Return a decoder that also accepts numbers written as strings, and integers written as 1.0."""
    return msgspec.json.Decoder(schema, strict=False)


def decode_json[T](path: Path, data: bytes | msgspec.Raw, schema: type[T], expected: str) -> T:
    """Decode `data` as `schema`. `path` and `expected`, a description of `schema`, are for the error message."""
    try:
        value: T = get_json_decoder(schema).decode(data)  # type: ignore[arg-type]  # Types are hashable.
    except DECODE_ERRORS as error:
        offset = re.search(r"\(byte (\d+)\)", str(error))
        excerpt = bytes(data)[int(offset[1]) :][:20] if offset else b""
        if excerpt.startswith(b"NaN"):  # Python's json module writes NaN for a missing value, and pycocotools reads it.
            return decode_json(path, _STRING_OR_NAN.sub(lambda match: match[1] or b"null", data), schema, expected)
        location = f", at {excerpt.decode(errors='replace')!r}" if excerpt else ""
        raise DetgateError(f"{path} cannot be read: {error}{location}. Expected UTF-8 JSON with {expected}.") from None
    return value


def decode_json_items[T](path: Path, items: Sequence[msgspec.Raw], schema: type[list[T]], expected: str) -> list[T]:
    """Decode `items` as one JSON array, which is much faster than decoding them separately."""
    return decode_json(path, b"[%b]" % b",".join(items), schema, expected)
