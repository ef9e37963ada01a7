"""Split names in directories, file names, YAML keys, CVAT subsets and VOC image sets."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Self

from ..errors import DetgateError, raise_if_any
from ..utils.formatting import format_count, format_list, quote
from .files import get_stem, list_directories, list_paths, read_nonempty_lines, to_posix

DEFAULT_SPLIT = "val"
STANDARD_SPLITS = ("train", "val", "test")

_SPLIT_ALIASES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_STOP_WORDS = frozenset(("images", "labels", "annotations", "obj", "data", "set", "list"))  # As in obj_train_data.
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_YEAR_PATTERN = re.compile(r"(19|20)\d\d")
# In a per-class image set, each line ends with a flag that says whether the image contains the class.
_CLASS_FLAG_PATTERN = re.compile(r"\s+(-1|0|1)$")


class SplitNotFoundError(DetgateError):
    """A request for a split that the source does not have. `problem` is the message without `hint`."""

    def __init__(self, problem: str, hint: str = "") -> None:
        super().__init__(f"{problem} {hint}".rstrip())
        self.problem = problem

    @classmethod
    def from_available(cls, source: Path, split: str, available: Iterable[str], kind: str = "split") -> Self:
        problem = f"{source} has no {kind} {quote(split)}; it has {format_list(dict.fromkeys(available)) or 'none'}."
        return cls(problem, "Set detgate_split to one of them, or add it.")


def parse_split(name: str) -> str | None:
    """Return the standard split that the whole of `name` denotes: val for `Validation` or `obj_valid_data`."""
    words = [word for word in _tokenize(name) if word not in _STOP_WORDS and not _YEAR_PATTERN.fullmatch(word)]
    return words[0] if len(words) == 1 and words[0] in STANDARD_SPLITS else None


def is_same_split(first: str, second: str) -> bool:
    return _resolve_alias(first) == _resolve_alias(second)


def find_mentioned_splits(name: str) -> set[str]:
    """Return the standard splits that are whole words of `name`: train in `instances_train`, none in `latest`."""
    return set(_tokenize(name)).intersection(STANDARD_SPLITS)


def mentions_split(name: str, split: str) -> bool:
    """Return whether the words of `split`, or their aliases, occur consecutively in `name`."""
    phrase, words = _tokenize(split), _tokenize(name)
    return bool(phrase) and any(words[start : start + len(phrase)] == phrase for start in range(len(words)))


def is_split_name(text: str) -> bool:
    """Return whether `text` is the name of a split rather than a path."""
    return _resolve_alias(text) in STANDARD_SPLITS or not (re.search(r"[/\\.]", text) or os.path.exists(text))


def match_split_names(split: str, names: Sequence[str]) -> list[str]:
    """Return the `names` that match `split` under the strictest comparison that matches any."""
    for matches in (
        [name for name in names if name == split],
        [name for name in names if name.lower() == split.lower()],
        [name for name in names if is_same_split(name, split)],
        [name for name in names if parse_split(name) == _resolve_alias(split)],
    ):
        if matches:
            return matches
    # CVAT uses this name for the images of a task without a subset.
    return ["default"] if list(names) == ["default"] and split == DEFAULT_SPLIT else []


def select_split_name(split: str, names: Sequence[str], source: Path) -> str | None:
    """Return the one of `names` that matches `split`, or None. Raise if several match."""
    matches = match_split_names(split, names)
    if len(matches) > 1:
        choices = " or ".join(matches)
        raise DetgateError(f"In {source}, {quote(split)} could mean {choices}. Set detgate_split to one of them.")
    return matches[0] if matches else None


def find_split_directory(parent: Path, split: str) -> Path | None:
    matches = match_split_names(split, [directory.name for directory in list_directories(parent)])
    # Prefer val_labels to val_images, because the images are located from the labels.
    label_matches = [name for name in matches if "images" not in _tokenize(name)]
    name = select_split_name(split, label_matches or matches, parent)
    return None if name is None else parent / name


def list_splits(parent: Path) -> list[str]:
    return [directory.name for directory in list_directories(parent) if parse_split(directory.name)]


def get_split_component(path: Path) -> str:
    """Return the component of `path` that would name its split: its own name, or else its directory's."""
    directory = path.parent.parent if path.parent.name.lower() in ("annotations", "labels", "images") else path.parent
    return path.name if find_mentioned_splits(path.name) else directory.name


def find_sibling_split(path: Path, split: str) -> Path | None:
    """Return the counterpart of `path` for `split`, such as instances_train.json for instances_val.json."""
    for ancestor in (path, *path.parents[:2]):
        if find_mentioned_splits(ancestor.name) and not mentions_split(ancestor.name, split):
            other_words = _list_other_words(ancestor.name)
            for sibling in list_paths(ancestor.parent):
                is_match = mentions_split(sibling.name, split) and _list_other_words(sibling.name) == other_words
                if is_match and (sibling / path.relative_to(ancestor)).exists():
                    return sibling / path.relative_to(ancestor)
    return None


def validate_unsplit_source(source: Path, split: str) -> None:
    """Raise if `split` would be ignored, because `source` has no splits and is not named for that one."""
    if split == DEFAULT_SPLIT or mentions_split(source.name, split):
        return
    if match_split_names(split, [get_split_component(source)]):
        return
    problem = f"{source} contains one set of images, so the split {quote(split)} cannot be selected from it."
    if siblings := [path for other in STANDARD_SPLITS if (path := find_sibling_split(source, other))]:
        problem += f" Its sibling splits are {format_list(siblings)}."
    raise SplitNotFoundError(problem, "Set detgate_data to the labels of that split, and omit detgate_split.")


def validate_single_split(source: Path, image_names: Iterable[str]) -> None:
    """Raise if `image_names`, which are evaluated as one set, are in the directories of different splits."""
    components = {part for directory in set(map(os.path.dirname, image_names)) for part in directory.split("/")}
    split_names = sorted(filter(parse_split, components))
    if len(set(map(parse_split, split_names))) > 1:
        raise DetgateError(
            f"{source} contains several splits in subdirectories ({format_list(split_names)}), which would be "
            "evaluated together. Set detgate_data to the parent of those directories."
        )


def format_training_notes(training_count: int, image_count: int) -> list[str]:
    """Return a note if `training_count` of the `image_count` evaluated images are also in the training split."""
    if not training_count:
        return []
    part = f"{training_count:,} of these {format_count(image_count, 'image')}"
    subject = "These" if training_count == image_count else part
    return [f"{subject} are the training images, so the metrics do not measure performance on unseen images."]


class ImageSets:
    """The text files that split a VOC or LabelMe dataset. `keys` are the relative stems of its label files."""

    def __init__(self, source: Path, label_directory: Path, keys: Collection[str]) -> None:
        self._source, self._label_directory, self._keys = source, label_directory, keys
        is_root = label_directory == source and not (label_directory.parent / "ImageSets").is_dir()
        root = label_directory if is_root else label_directory.parent
        files = [*list_paths(root / "ImageSets", ".txt"), *list_paths(root / "ImageSets/Main", ".txt")]
        self._files_by_split = _group_by_split(files) or {
            path.stem: [path] for path in list_paths(root, ".txt") if parse_split(path.stem)
        }

    def read_keys(self, split: str) -> list[str] | None:
        """Return the keys in `split`, or None if there are no image sets and every image is evaluated."""
        if not self._files_by_split:
            return None
        name = select_split_name(split, list(self._files_by_split), self._source)
        if name is None:
            raise SplitNotFoundError.from_available(self._source, split, self._files_by_split, "image set")
        keys_by_line = self._read_entries(name)
        unmatched_lines = [line for line, key in keys_by_line.items() if key is None]
        heading = f"The image set {quote(name)} has entries with no label file in {self._label_directory}"
        raise_if_any(unmatched_lines, heading, "Add the label files, or remove the entries.")
        return list(dict.fromkeys(filter(None, keys_by_line.values())))

    def read_training_keys(self) -> set[str]:
        names = [name for name in self._files_by_split if parse_split(name) == "train"]
        return {key for name in names for key in self._read_entries(name).values() if key}

    def _read_entries(self, name: str) -> dict[str, str | None]:
        paths = self._files_by_split[name]
        return {line: self._find_key(to_posix(line)) for path in paths for line in read_nonempty_lines(path)}

    def _find_key(self, line: str) -> str | None:
        """Return the key of the image in `line`, which may have a directory, an extension and trailing fields."""
        names = line, _CLASS_FLAG_PATTERN.sub("", line), line.split()[0]
        keys = (key for name in names for key in (name, os.path.splitext(name)[0], get_stem(name)))
        return next((key for key in keys if key in self._keys), None)


def _group_by_split(files: list[Path]) -> dict[str, list[Path]]:
    """Group image set `files` by split. VoTT writes only per-class files, such as bolt_val.txt or bolt.txt."""
    split_files: dict[str, list[Path]] = {}
    class_files: dict[str, list[Path]] = {}
    for path in files:
        suffix = path.stem.rpartition("_")[2]
        if parse_split(path.stem) or not _has_class_flags(path):
            split_files[path.stem] = [path]
        elif parse_split(suffix) or suffix == "trainval":
            class_files.setdefault(suffix, []).append(path)
    return class_files | split_files


def _has_class_flags(path: Path) -> bool:
    lines = read_nonempty_lines(path)
    return all(map(_CLASS_FLAG_PATTERN.search, lines[:100])) and (bool(lines) or "_" in path.stem)


def _tokenize(name: str) -> list[str]:
    """Return the lowercase words of `name`, with each alias replaced by its standard split."""
    return [_resolve_alias(word) for word in _WORD_PATTERN.findall(name)]


def _resolve_alias(word: str) -> str:
    return _SPLIT_ALIASES.get(word.lower(), word.lower())


def _list_other_words(name: str) -> list[str]:
    return [word for word in _tokenize(name) if word not in STANDARD_SPLITS]
