"""The reader for YOLO and Darknet datasets, which locates a split by its `data.yaml` or by directory names."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PureWindowsPath

from ...errors import DetgateError, raise_if_any
from ...utils.formatting import format_count, format_list, quote
from .. import discovery, files, splits
from ..discovery import IMAGE_DIRECTORIES, list_ancestors
from ..files import MAX_CLASSES, fold_filename, get_stem, list_paths, to_posix
from ..image_index import ImageLocator, StemIndex
from ..images import find_images, is_image, read_image_sizes
from ..splits import SplitNotFoundError, find_split_directory, parse_split
from .parsed_dataset import BoxFormat, ParsedDataset, describe_unpaired_files
from .yolo_rows import KeypointShape, LabelRowParser

MAX_NESTING_DEPTH = 32
_NULL_VALUES = ("", "~", "null", "Null", "NULL", "None")
_POSE_KEYS = ("flip_idx", "kpt_names", "kpt_oks_sigmas")
_NON_SPLIT_KEYS = ("path", "names", "download", "yaml_file")  # `download` is never executed.
# The class can be a name, so that such a file is recognized and the parser reports its rows.
_LABEL_ROW = re.compile(rb"\S+([ \t,]+\S+)?([ \t,]+[-\d.eE+]+){4}")


def read_yolo_yaml(source: Path, split: str, images: Path | None) -> ParsedDataset:
    """Read the `split` that the YAML file `source` declares. `images` is detgate_images."""
    config = YoloConfig(source, _read_yaml(source))
    declared_root = source.parent / config.path_value
    root = _normalize_path(declared_root if os.path.isdir(declared_root) else source.parent)
    keys = config.list_split_keys(split)
    if not keys:  # The YAML only declares the classes, as in supervision's exports.
        if images and (not (root / "labels").is_dir() or any(map(os.path.isdir, _list_label_directories(images)[:-1]))):
            return read_yolo_directory(source, images, split, None, config)
        return read_yolo_directory(source, root, split, images, config)
    split_key = splits.select_split_name(split, keys, source)
    if split_key is None:
        raise SplitNotFoundError.from_available(source, split, keys)
    notes: list[str] = []
    locations = [config.resolve_entry(entry, images, notes) for entry in config.list_entries([split_key])]
    training_locations = config.find_training_locations(keys, images)
    return YoloSplit(source, split, locations, root, config, images, training_locations).read(notes, is_declared=True)


def read_yolo_directory(
    source: Path, root: Path, split: str, image_directory: Path | None, config: YoloConfig | None = None
) -> ParsedDataset:
    """Read a dataset in `root` whose splits no YAML declares, or a directory of unlabeled images."""
    files.validate_dvc_pulled(root / "images")
    split_location = _find_split_location(root, split)
    location, notes = split_location or _find_unsplit_location(source, root, split), []
    if not split_location and location.name == "obj_train_data":
        notes.append("Evaluated obj_train_data, because it is the export's only set of images.")
    if image_directory is None and not location.is_file():
        location, image_directory = _find_separate_directories(root, location, split)
    if config is None:  # detgate_data can be the directory of one split, below the YAML file.
        paths = [parent / name for parent in list_ancestors(location, root) for name in ("data.yaml", "dataset.yaml")]
        path = next(filter(os.path.isfile, paths), None)
        config = YoloConfig(path, _read_yaml(path)) if path else YoloConfig(source, {})
    training_location = _find_split_location(root, "train") if split_location else None
    training_locations = [training_location] if training_location else []
    dataset = YoloSplit(source, split, [location], root, config, image_directory, training_locations).read(notes)
    if not split_location:
        splits.validate_single_split(source, dataset.image_names)
    return dataset


def is_yolo_label_file(path: str) -> bool:
    if not _has_label_file_name(path):
        return False
    head = files.read_head(path, 256).removeprefix(files.UTF8_BOM).strip()
    return not head or _LABEL_ROW.match(head) is not None


class YoloConfig:
    def __init__(self, source: Path, document: Mapping[str, object]) -> None:
        self._source, self._document = source, document
        self.names = self._parse_names(document.get("names"))
        self.class_count = self._parse_integer("nc", document["nc"]) if "nc" in document else None
        if self.names and self.class_count and len(self.names) != self.class_count:
            problem = f"{source} has nc: {self.class_count}, but {len(self.names)} names."
            raise DetgateError(f"{problem} Correct one, or remove nc.")
        self.kpt_shape = self._parse_kpt_shape(document["kpt_shape"]) if "kpt_shape" in document else None
        self.sigmas = self._parse_sigmas(document["kpt_oks_sigmas"]) if document.get("kpt_oks_sigmas") else None
        self.is_pose: bool | None = None  # None if nothing indicates whether the rows are poses.
        if document.get("task") in ("segment", "obb"):
            self.is_pose = False
        elif document.get("task") == "pose" or any(map(document.get, _POSE_KEYS)):
            self.is_pose = True

    @property
    def path_value(self) -> str:
        return to_posix(self._require_string("path", self._document.get("path", "")))

    def list_split_keys(self, requested_split: str) -> list[str]:
        """Return the keys that declare a split. CVAT uses any subset name as a key, so values are checked too."""
        keys = []
        for key, value in self._document.items():
            is_location = isinstance(value, str) and (value.endswith(".txt") or "images" in to_posix(value).split("/"))
            is_split = is_location or parse_split(key) or key.lower() == requested_split.lower()
            if value and is_split and key not in _NON_SPLIT_KEYS:
                keys.append(key)
        return keys

    def list_entries(self, keys: Iterable[str]) -> list[str]:
        entries: list[str] = []
        for key in keys:
            value = self._document[key]
            values = value if isinstance(value, list) else [value]
            entries += dict.fromkeys(self._require_string(key, entry) for entry in values)
        return list(map(to_posix, entries))

    def find_training_locations(self, keys: Iterable[str], images: Path | None) -> list[Path]:
        """Return the locations of the training split among `keys`. Any of them can be absent from this machine."""
        entries, locations = [], []
        with suppress(DetgateError):
            entries = self.list_entries(key for key in keys if parse_split(key) == "train")
        for entry in entries:
            with suppress(DetgateError):
                locations.append(self.resolve_entry(entry, images, []))
        return locations

    def resolve_entry(self, entry: str, images: Path | None, notes: list[str]) -> Path:
        """Return the location that `entry` refers to, independent of the working directory."""

        def filter_present(locations: Iterable[Path]) -> list[Path]:
            # If the images are stored elsewhere, it is enough that the labels exist.
            paths = {location: _list_label_directories(location) if images else [location] for location in locations}
            present = [location for location in paths if any(map(os.path.exists, paths[location]))]
            return list({os.path.realpath(location): location for location in present}.values())

        candidates, fallbacks = _list_candidates(self._source.parent, self.path_value, entry)
        matches, subject = filter_present(candidates) or filter_present(fallbacks), f"{self._source}: {quote(entry)}"
        if len(matches) > 1:
            hint = "Write it relative to the YAML file's directory, or as an absolute path."
            raise DetgateError(f"{subject} could mean {' or '.join(map(str, matches))}. {hint}")
        if not matches:
            for location in candidates + fallbacks:
                files.validate_dvc_pulled(location)
            lines = "".join(f"\n  {location}" for location in dict.fromkeys(candidates + fallbacks))
            raise DetgateError(f"{subject} was not found. Tried:{lines}\nCorrect the path in the YAML file.")
        relative_to_yaml = _normalize_path(self._source.parent / entry)
        if self.path_value and len(filter_present([matches[0], relative_to_yaml])) > 1:
            notes.append(f"Evaluated {matches[0]}, which `path:` refers to; {relative_to_yaml} also exists.")
        return matches[0]

    def _require_string(self, key: str, value: object) -> str:
        if not isinstance(value, str) or "\0" in value:
            raise self._create_error(key, "has a list or mapping where a string is expected. Put it in quotes")
        return value

    def _parse_integer(self, key: str, value: object) -> int:
        text = self._require_string(key, value).strip()
        if not text.isdecimal() or len(text) > 9 or int(text) > MAX_CLASSES:
            raise self._create_error(key, f"needs an integer from 0 to {MAX_CLASSES:,}, but has {quote(text[:40])}")
        return int(text)

    def _parse_names(self, value: object) -> list[str] | None:
        if isinstance(value, dict):
            name_by_id = {self._parse_integer("names", key): name for key, name in value.items()}
            gaps = [str(index) for index in range(max(name_by_id, default=0)) if index not in name_by_id]
            hint = "Number the classes from 0, without gaps."
            raise_if_any(gaps, f"{self._source}: `names` skips some class ids", hint)
            value = [name_by_id[index] for index in sorted(name_by_id)]
        elif isinstance(value, str):
            if not value.endswith((".txt", ".names")):
                raise self._create_error("names", "must be a list, such as [bolt, nut], or a mapping from ids")
            return discovery.read_class_names(self._source.parent / to_posix(self._require_string("names", value)))
        return [self._require_string("names", name) for name in value] if isinstance(value, list) else None

    def _parse_kpt_shape(self, value: object) -> KeypointShape:
        if not isinstance(value, list) or len(value) != 2 or value[1] not in ("2", "3"):
            raise self._create_error("kpt_shape", "must be [keypoint_count, 2] or [keypoint_count, 3]")
        return self._parse_integer("kpt_shape", value[0]), int(value[1])

    def _parse_sigmas(self, value: object) -> tuple[float, ...]:
        with suppress(ValueError, TypeError):
            sigmas = tuple(map(float, value)) if isinstance(value, list) else ()
            has_valid_count = not self.kpt_shape or len(sigmas) == self.kpt_shape[0]
            if sigmas and has_valid_count and all(0 < sigma < math.inf for sigma in sigmas):
                return sigmas
        raise self._create_error("kpt_oks_sigmas", "must be a list with one positive number for each keypoint")

    def _create_error(self, key: str, problem: str) -> DetgateError:
        return DetgateError(f"{self._source}: `{key}` {problem}.")


@dataclass
class YoloSplit:
    """The location of a split. Each of its `locations` is a directory of images, or a text file that lists images."""

    source: Path
    name: str
    locations: list[Path]
    root: Path
    config: YoloConfig
    image_directory: Path | None  # If set, the images are here, and `locations` only determine the labels.
    training_locations: list[Path]

    def read(self, notes: list[str], *, is_declared: bool = False) -> ParsedDataset:
        """Read the images and labels. If the split `is_declared` in a YAML file, it must have label files."""
        directories_by_image = self._find_images()
        paths, directories = list(directories_by_image), next(iter(directories_by_image.values()))
        label_files = _find_label_files(directories_by_image)
        background_paths = [path for path, label_file in zip(paths, label_files, strict=True) if label_file is None]
        if self.image_directory:
            for directory in filter(os.path.isdir, directories):
                discovery.validate_background_images(self.image_directory, Path(directory), background_paths, ".txt")
        unlabeled_reason, expects_labels = "", False
        if not any(label_files):
            unlabeled_reason, expects_labels = self._diagnose_missing_labels(len(paths), directories, is_declared)

        ancestors = [ancestor for directory in directories for ancestor in list_ancestors(Path(directory), self.root)]
        names = self.config.names or discovery.find_class_names(dict.fromkeys([*map(Path, directories), *ancestors]))
        class_count, sizes = len(names) if names else self.config.class_count, read_image_sizes(paths)
        parser = LabelRowParser(class_count, self.config.kpt_shape, sizes)
        labels = parser.read_labels(label_files)
        if not unlabeled_reason:
            class_count = class_count or int(labels.cls.max(initial=0)) + 1
            notes += describe_unpaired_files(len(background_paths), self._find_orphan_files(paths, label_files))
        prefix_length = len(os.path.join(self._find_image_root(paths), ""))
        return ParsedDataset(
            names=names or list(map(str, range(class_count or 0))),
            has_class_names=bool(names),
            unlabeled_reason=unlabeled_reason,
            expects_labels=expects_labels,
            source=self.source,
            split=self.name,
            image_names=[to_posix(path[prefix_length:]) for path in paths],
            paths=paths,
            known_sizes=sizes,
            labels=labels,
            box_format=BoxFormat.CXCYWH,
            load_segmentations=parser.load_segmentations,
            load_keypoints=parser.load_keypoints,
            keypoint_sigmas=self.config.sigmas,
            possible_keypoint_count=parser.check_for_poses(self.source, self.config.is_pose),
            training_image_count=self._count_training_images(paths),
            notes=notes,
        )

    def _find_images(self) -> dict[str, list[str]]:
        """Return a mapping from each image path to the directories that can contain its label file, in search order."""
        if self.image_directory and len(self.locations) == 1 and not self.locations[0].is_file():
            self.image_directory = discovery.select_image_directory(self.image_directory, self.name, self.locations[0])
        list_directories, images = cache(_list_label_directories), {}
        for location in self.locations:
            if location.is_file():
                for path, listed_directories in self._read_image_list(location):
                    images[path] = list_directories(os.path.dirname(path)) + listed_directories
                continue
            image_root = location
            if self.image_directory:  # Several locations are subdirectories of detgate_images.
                image_root = self.image_directory / location.relative_to(os.path.commonpath(self.locations))
                files.require_path(image_root, "image directory", "detgate_images")
            for path in find_images(image_root) if image_root.is_dir() else ():
                directory = os.path.dirname(path)
                images[path] = list_directories(directory)
                if self.image_directory:
                    original_directory = os.path.normpath(str(location) + directory.removeprefix(str(image_root)))
                    images[path] = list_directories(original_directory) + images[path]
        if not images:
            locations = [self.image_directory] if self.image_directory else self.locations
            hint = "Check detgate_data and detgate_split, or set detgate_images to the image directory."
            if data_files := [path for path in discovery.find_data_files(locations) if path[-4:].lower() != ".txt"]:
                hint = discovery.describe_unsupported_files(data_files)
            raise DetgateError(f'The split "{self.name}" has no images in {format_list(locations)}. {hint}')
        return images

    def _read_image_list(self, list_file: Path) -> list[tuple[str, list[str]]]:
        """Return each image in `list_file`, with the label directories of its listed path if detgate_images is set."""
        locator, images, missing_lines = self._create_locator(list_file), [], []
        for line in map(to_posix, files.read_nonempty_lines(list_file)):
            if line.startswith("#"):
                continue
            if is_image(line) and (path := locator.find(line)):
                parts = line.split("/")[:-1] if self.image_directory else []
                parents = [os.path.join(self.root, *parts[start:]) for start in range(len(parts))]
                images.append((path, [labels for parent in parents for labels in _list_label_directories(parent)]))
            else:
                missing_lines.append(line)
        hint = f"Searched {format_list(locator.roots)}. Correct the list, or set detgate_images to the image directory."
        raise_if_any(missing_lines, f"{list_file} lists images that were not found", hint)
        return images

    def _create_locator(self, list_file: Path) -> ImageLocator:
        default_roots = [list_file.parent, self.root, self.root.parent]
        return ImageLocator([self.image_directory] if self.image_directory else default_roots)

    def _find_image_root(self, paths: Sequence[str]) -> str | Path:
        if not any(map(Path.is_file, self.locations)):
            return self.image_directory or os.path.commonpath(self.locations)
        common_directory = Path(os.path.commonpath(list(set(map(os.path.dirname, paths)))))
        for directory in (common_directory, *common_directory.parents):
            if directory in (self.root, self.image_directory) and directory.name != "images":
                break
            is_named_for_split = directory.name.startswith(self.name) or splits.find_mentioned_splits(directory.name)
            if directory.name == "images" or (directory.parent.name == "images" and is_named_for_split):
                return directory
        return common_directory

    def _diagnose_missing_labels(self, image_count: int, directories: list[str], is_declared: bool) -> tuple[str, bool]:
        """Return a message for `directories` without label files, and whether there should be some."""
        files.validate_dvc_pulled(Path(directories[0]))
        dataset_directory = self.source if self.source.is_dir() else self.locations[0]
        data_files = discovery.find_data_files([*map(Path, directories), dataset_directory])
        hint = "Add a .txt file there with the name of each image; an empty file means background."
        hint = discovery.describe_unsupported_files(data_files) if data_files else hint
        problem = f'None of the {format_count(image_count, "image")} of "{self.name}" has a label file.'
        has_label_directory = any(map(os.path.isdir, directories[:-1])) or (self.root / "labels").is_dir()
        expects_labels = is_declared or has_label_directory or discovery.appear_to_be_labels(data_files)
        return f"{problem} Searched {format_list(dict.fromkeys(directories))}. {hint}", expects_labels

    def _find_orphan_files(self, paths: Sequence[str], label_files: Sequence[str | None]) -> list[str]:
        locations = [location for location in self.locations if not location.is_file()]
        directories = [directory for location in locations for directory in _list_label_directories(location)]
        orphans = {path for directory in filter(os.path.isdir, directories) for path in files.walk_files(directory)}
        orphans.difference_update(label_files)
        if locations != self.locations:  # A list file can share directories with other splits, so check every image.
            pairs = zip(paths, label_files, strict=True)
            directory_pairs = {(os.path.dirname(path), os.path.dirname(file)) for path, file in pairs if file}
            for images, labels in directory_pairs:
                stems = {fold_filename(get_stem(name)) for name in os.listdir(images) if is_image(name)}
                orphans |= {str(path) for path in list_paths(Path(labels)) if fold_filename(path.stem) not in stems}
        return sorted(map(os.path.basename, filter(_has_label_file_name, orphans)))

    def _count_training_images(self, paths: Sequence[str]) -> int:
        """Return how many of `paths` are also in the training split. `leaks` finds duplicates at other paths."""
        locations, resolve_directory = self.training_locations, cache(os.path.realpath)
        if not locations:
            return 0
        if set(map(resolve_directory, self.locations)) <= set(map(resolve_directory, locations)):
            return len(paths)

        def resolve_path(path: str) -> set[str]:
            """Return `path` in its real directory, and its target if the file is a symlink."""
            directory, _, name = path.rpartition(os.sep)
            resolved = f"{resolve_directory(directory)}{os.sep}{name}"
            return {resolved, os.path.realpath(path)} if os.path.islink(path) else {resolved}

        prefixes = tuple(os.path.join(os.path.realpath(location), "") for location in locations if location.is_dir())
        aliases_by_image, listed_paths = list(map(resolve_path, paths)), set[str]()
        names = {os.path.basename(alias) for aliases in aliases_by_image for alias in aliases}
        for file in filter(Path.is_file, locations):
            lines = [line for line in files.read_nonempty_lines(file) if to_posix(line).rpartition("/")[2] in names]
            listed_paths.update(*(resolve_path(path) for path in map(self._create_locator(file).find, lines) if path))
        return sum(
            any(alias.startswith(prefixes) or alias in listed_paths for alias in aliases)
            for aliases in aliases_by_image
        )


def _read_yaml(source: Path) -> dict[str, object]:
    """Return the non-null keys. Aliases are not expanded, and scalars stay strings, so `no` and `007` can be names."""
    import yaml

    text, loader = files.read_text(source, files.MAX_YAML_BYTES), getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        depth = 0
        for event in yaml.parse(text, loader):  # The C loader has no recursion limit.
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING_DEPTH:
                raise DetgateError(f"{source} is not a data.yaml: it exceeds the nesting limit of {MAX_NESTING_DEPTH}.")
        document = yaml.load(text, loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{source}:{mark.line + 1}" if mark else source
        hint = "Indent with spaces, and write Windows paths without double quotes."
        raise DetgateError(f"{location}: not valid YAML ({getattr(error, 'problem', error)}). {hint}") from None
    if not isinstance(document, dict):
        raise DetgateError(f"{source} is not a data.yaml. It needs keys such as `val: images/val` and `names: [a, b]`.")
    return {key: value for key, value in document.items() if value not in _NULL_VALUES}


def _list_candidates(yaml_directory: Path, path_value: str, entry: str) -> tuple[list[Path], list[Path]]:
    """Return the locations that `entry` can refer to as written, and fallbacks for a dataset that was moved."""
    full_entry = entry if _is_absolute(entry) else f"{path_value or '.'}/{entry}"
    candidates, fallbacks, parent = [yaml_directory / full_entry], list[Path](), yaml_directory
    stripped_entry = "/".join(part for part in entry.split("/") if part != "..")
    if entry.startswith("../"):  # Roboflow writes ../valid/images for a directory next to the YAML file.
        candidates.append(yaml_directory / path_value / stripped_entry)
    # A relative entry can start from any working directory up to the repository root.
    while not _is_absolute(full_entry) and not (parent / ".git").exists() and parent != parent.parent:
        parent = parent.parent
        location = _normalize_path(parent / full_entry)
        (candidates if yaml_directory in location.parents else fallbacks).append(location)
    if _is_absolute(entry):  # It can be from another machine. The suffix `images` alone could contain every split.
        parts = entry.strip("/").split("/")
        suffixes = [parts[start:] for start in range(1, len(parts))]
        fallbacks += [yaml_directory.joinpath(*suffix) for suffix in suffixes if suffix != ["images"]]
    elif path_value:
        root_name = path_value.rstrip("/").rpartition("/")[2]
        fallbacks += [yaml_directory / path for path in (entry, stripped_entry, Path(root_name, stripped_entry))]
    inside = [path for path in fallbacks if yaml_directory in _normalize_path(path).parents and os.path.exists(path)]
    return list(map(_normalize_path, candidates)), list(map(_normalize_path, inside or fallbacks))


def _is_absolute(path: str) -> bool:
    return path.startswith("/") or PureWindowsPath(path).is_absolute()


def _normalize_path(path: Path) -> Path:
    return Path(os.path.normpath(path))


def _find_split_location(root: Path, split: str) -> Path | None:
    matches, parents = [], [root / name for name in (*IMAGE_DIRECTORIES, "labels")]
    if directory := next(filter(None, (find_split_directory(parent, split) for parent in parents)), None):
        matches.append(root / "images" / directory.name if directory.parent.name == "labels" else directory)
    list_files = {path.stem: path for path in list_paths(root, ".txt") if parse_split(path.stem) or path.stem == split}
    list_name = splits.select_split_name(split, list(list_files), root)
    darknet_paths = (path for path in files.list_directories(root) if path.name.lower() == f"obj_{split}_data".lower())
    directory = find_split_directory(root, split) or next(darknet_paths, None)
    if directory and not (list_name and directory.name.startswith("obj_")):
        matches.append(_find_image_subdirectory(directory))
    if len(matches) > 1:
        raise DetgateError(f"{quote(split)} could mean {matches[0]} or {matches[1]}. Specify one in a data.yaml.")
    if list_name and not matches:
        return list_files[list_name]
    return matches[0] if matches else None


def _find_unsplit_location(source: Path, root: Path, split: str) -> Path:
    """Return the image directory of a dataset without splits. Raise if `root` has splits other than `split`."""
    directories = [name for parent in ("", *IMAGE_DIRECTORIES, "labels") for name in splits.list_splits(root / parent)]
    list_files = [path.stem for path in list_paths(root, ".txt") if parse_split(path.stem)]
    if directories == ["obj_train_data"] and list_files in ([], ["train"]) and split == splits.DEFAULT_SPLIT:
        return root / "obj_train_data"  # CVAT names an export without subsets "train".
    if directories or list_files:
        raise SplitNotFoundError.from_available(source, split, list_files + directories)
    splits.validate_unsplit_source(source, split)
    return _find_image_subdirectory(root)


def _find_image_subdirectory(directory: Path) -> Path:
    default = directory / "images" if (directory / "labels").is_dir() else directory
    return next((directory / name for name in IMAGE_DIRECTORIES if (directory / name).is_dir()), default)


def _find_separate_directories(root: Path, location: Path, split: str) -> tuple[Path, Path | None]:
    """Return the label and image directories if they differ and have nonstandard names, else `location` and None."""
    labels = discovery.find_label_directory(root, split, is_yolo_label_file)
    if labels is None or (location.is_dir() and str(labels) in _list_label_directories(location)[:-1]):
        return location, None
    images = discovery.find_image_directory(root, labels, filter(is_yolo_label_file, files.walk_files(labels)))
    return (location, None) if images in (None, labels) else (labels, images)


def _has_label_file_name(path: str) -> bool:
    """Return whether `path` is a text file that is not named like an image list, a class list or documentation."""
    name = os.path.basename(path)
    if not name.lower().endswith(".txt") or name == "images.txt" or parse_split(get_stem(name)):
        return False
    return not discovery.is_class_file(name) and not discovery.is_documentation(name)


def _list_label_directories(image_directory: str | Path) -> list[str]:
    """Return where labels can be: `image_directory` with its last `images` replaced by `labels`, and then itself."""
    parts = Path(image_directory).parts
    for index in reversed(range(len(parts))):
        if parts[index] in IMAGE_DIRECTORIES:
            directories = [os.path.join(*parts[:index], name, *parts[index + 1 :]) for name in ("labels", "Labels")]
            return [*directories, str(image_directory)]
    return [str(image_directory)]


def _find_label_files(directories_by_image: dict[str, list[str]]) -> list[str | None]:
    """Return the label file of each image, or None if it has none."""
    get_index, label_files, images_by_file = cache(_index_label_files), [], defaultdict(list)
    for path, directories in directories_by_image.items():
        matches = (_find_label_file(path, get_index(directory)) for directory in directories)
        label_files.append(next(filter(None, matches), None))
        images_by_file[label_files[-1]].append(path)
    conflicts = {file: paths for file, paths in images_by_file.items() if file and len(paths) > 1}
    problems = [f"{file}: {' and '.join(map(os.path.basename, paths))}" for file, paths in conflicts.items()]
    raise_if_any(problems, "Some label files match more than one image", "Rename or remove one of the images.")
    return label_files


def _index_label_files(directory: str) -> StemIndex:
    names = files.list_names(directory)
    for name in names:
        if name.endswith(".txt.dvc"):
            files.validate_dvc_pulled(Path(directory, name.removesuffix(".dvc")))
    return StemIndex(directory, [os.path.join(directory, name) for name in names if name.lower().endswith(".txt")])


def _find_label_file(image_path: str, index: StemIndex) -> str | None:
    stem = to_posix(os.path.basename(image_path).rpartition(".")[0])
    matches = index.find_matches(stem)
    if not matches or stem in index.exact:
        return matches[-1] if matches else None
    # Reject a case-insensitive match if another image has exactly the label file's stem.
    exact_name = os.path.basename(matches[-1])[:-4] + os.path.splitext(image_path)[1]
    exact_image = os.path.join(os.path.dirname(image_path), exact_name)
    return None if os.path.exists(exact_image) and not os.path.samefile(exact_image, image_path) else matches[-1]
