"""Resolution of the image names that occur in labels, predictions and metadata.

`NameIndex` resolves names among known files: `ImageIndex` to images of a loaded dataset, and `StemIndex` to paths.
`ImageLocator` searches the disk instead, where a name must match in case and extension.
"""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from unicodedata import normalize
from urllib.parse import unquote

import numpy as np

from ..errors import DetgateError, raise_if_any
from ..structures.arrays import NO_INDEX, IndexArray
from ..utils.formatting import format_list, quote
from .files import fold_filename, list_names, to_posix
from .splits import parse_split

_ABSOLUTE_PATH_PATTERN = re.compile(r"([A-Za-z]:)?/")


class NameIndex[T]:
    """Values by name. `list_aliases` returns the keys that also denote a name, and receives it in folded form."""

    def __init__(self, items: Iterable[tuple[str, T]], list_aliases: Callable[[str], set[str]] | None = None) -> None:
        self.exact: dict[str, list[T]] = {}
        self._folded: dict[str, list[T]] = {}
        for name, value in items:
            self.exact.setdefault(name, []).append(value)
            for key in list_aliases(fold_filename(name)) if list_aliases else [fold_filename(name)]:
                self._folded.setdefault(key, []).append(value)

    def __contains__(self, name: str) -> bool:
        return bool(self.find_matches(name))

    def find_matches(self, name: str) -> list[T]:
        """Return the values with exactly this `name`, or else those that match regardless of case and Unicode form."""
        return self.exact.get(name) or self._folded.get(fold_filename(name), [])


class StemIndex(NameIndex[str]):
    """The files at `paths`, by their path relative to `directory` without the extension."""

    def __init__(self, directory: str | Path, paths: Iterable[str]) -> None:
        self.paths = list(paths)
        super().__init__((get_relative_stem(directory, path), path) for path in self.paths)

    def find_unique(self, stem: str) -> str | None:
        paths = self.find_matches(stem)
        if len(paths) > 1:
            raise DetgateError(f"{paths[0]} and {paths[1]} differ only in extension, so labels fit both. Rename one.")
        return paths[0] if paths else None


class ImageIndex(NameIndex[int]):
    """A dataset's images by name, longest trailing subpath or stem, since tools omit directories and extensions."""

    def __init__(self, names: Sequence[str], paths: Sequence[str | None]) -> None:
        super().__init__(((name, index) for index, name in enumerate(names)), _list_image_aliases)
        self._names, self._paths = names, paths

    @property
    def hint(self) -> str:
        return f"The dataset's images look like: {format_list(self._names, 3)}. Check detgate_data and detgate_split."

    def find_candidates(self, reference: object) -> list[int]:
        path = to_posix(str(reference))
        for subpath in _list_subpaths(path):
            if indices := self.find_matches(subpath):
                indices = [index for index in indices if subpath in self._names[index]] or indices  # Prefer equal case.
                return [index for index in indices if subpath == path or self._is_compatible(index, path, subpath)]
        return []

    def find(self, reference: object) -> int:
        """Return the index of the image that `reference` denotes, or NO_INDEX. Raise if it is ambiguous."""
        indices = self.find_candidates(reference)
        if len(indices) > 1:
            raise DetgateError(
                f"The image {quote(reference)} could mean {format_list(self._names[index] for index in indices)}. "
                "Include the directory and extension in image names, or make the names unique."
            )
        return indices[0] if indices else NO_INDEX

    def find_all(self, references: Iterable[object]) -> IndexArray:
        return np.array([self.find(reference) for reference in references], np.int32)

    def _is_compatible(self, index: int, path: str, subpath: str) -> bool:
        """Return whether the directories of `path` before the matching `subpath` are consistent with image `index`."""
        name = self._names[index]
        if name.count("/") > subpath.count("/") and not _ABSOLUTE_PATH_PATTERN.match(path):
            return False
        splits = {_find_nearest_split(path), _find_nearest_split(to_posix(self._paths[index] or name))}
        return len(splits - {None}) < 2


class ImageLocator:
    """The image files below `roots`, by names that may include the directories of another machine."""

    def __init__(self, roots: Iterable[Path]) -> None:
        self.roots = [root for root in dict.fromkeys(roots) if root.is_dir()]
        self._get_directories, self._get_listing = cache(self._find_directories), cache(_list_directory)

    def find(self, name: str) -> str | None:
        """Return the path of the longest trailing subpath of `name` that exists below a root."""
        for spelling in (name, unquote(name)) if "%" in name else (name,):
            declared_directory, _, file_name = normalize("NFC", to_posix(spelling)).rpartition("/")
            for directory in self._get_directories(declared_directory):
                if path := self._get_listing(directory).get(file_name):
                    return path
        return None

    def find_all(self, names: Sequence[str], source: Path) -> list[str | None]:
        """Return the path for each of the `names` in `source`. Raise if two names resolve to the same file."""
        paths = [self.find(name) for name in names]
        name_by_path: dict[str, str] = {}
        conflicts = [
            f"{name_by_path[path]} and {name} both resolve to {path}"
            for name, path in zip(names, paths, strict=True)
            if path and name_by_path.setdefault(path, name) != name
        ]
        hint = "Set detgate_images to the directory that contains both."
        raise_if_any(conflicts, f"The images of {source} are ambiguous", hint)
        return paths

    def _find_directories(self, declared_directory: str) -> list[str]:
        # Label Studio writes local files as /data/local-files/?d=directory/name.
        subpaths = _list_subpaths(re.sub(r"(/|\?d=)+", "/", f"{declared_directory}/").lstrip("/"))
        directories = [declared_directory] if os.path.isabs(declared_directory) else []
        directories += [os.path.join(root, subpath) for subpath in subpaths for root in self.roots]
        return list(filter(os.path.isdir, directories))


def get_relative_name(directory: str | Path, path: str) -> str:
    return to_posix(path[len(os.path.join(directory, "")) :])


def get_relative_stem(directory: str | Path, path: str) -> str:
    return os.path.splitext(get_relative_name(directory, path))[0]


def _list_subpaths(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _list_image_aliases(name: str) -> set[str]:
    keys = {key for subpath in _list_subpaths(name) for key in (subpath, os.path.splitext(subpath)[0])}
    # `yolo val` and spreadsheets write the stem 000139 as the number 139.
    return keys | {key.lstrip("0") or "0" for key in keys if key.isdecimal()}


def _find_nearest_split(path: str) -> str | None:
    return next(filter(None, map(parse_split, reversed(path.split("/")[-4:-1]))), None)


def _list_directory(directory: str) -> dict[str, str]:
    directory = os.path.normpath(directory)
    return {normalize("NFC", name): os.path.join(directory, name) for name in list_names(directory)}
