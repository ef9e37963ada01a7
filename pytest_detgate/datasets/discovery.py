"""Discovery of a dataset's label directories, image directories and class names, independent of the label format."""

import os
import re
from collections.abc import Callable, Iterable
from itertools import islice, product
from pathlib import Path

from ..errors import DetgateError
from ..utils.formatting import format_list, quote
from . import files, splits
from .files import fold_filename, list_directories, list_paths, walk_files
from .image_index import ImageLocator
from .images import is_image
from .splits import find_mentioned_splits, find_split_directory, list_splits, parse_split

LABEL_DIRECTORIES = ("Annotations", "annotations", "labels", "Labels", "xml", "xmls")
IMAGE_DIRECTORIES = ("images", "Images", "JPEGImages")
CLASS_FILES = ("classes.txt", "labels.txt", "names.txt", "class_names.txt", "label_list.txt", "_darknet.labels")
# With more directories next to detgate_data, images with matching names may belong to another dataset.
MAX_SIBLING_DIRECTORIES = 3
MAX_SCANNED_FILES = 100_000

_DATA_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xml", ".txt", ".parquet", ".xlsx", ".mat", ".pkl")
_TFRECORD_SUFFIXES = (".tfrecord", ".tfrecords", ".record")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
_LABEL_NAME_PATTERN = re.compile(r"annot|label|box|truth", re.IGNORECASE)
_BOX_FIELD_PATTERN = re.compile(rb"(?i)x_?min|bbox|bounding_?box|\bx1\b|coordinates|shape_attributes|rectanglelabels")


def find_dataset_root(directory: Path) -> Path:
    """Return `directory`, or the subdirectory into which an archive or VOCdevkit has put the dataset."""
    if _is_dataset_root(directory) or any(is_image(path.name) for path in list_paths(directory)):
        return directory
    children = list_directories(directory)
    voc_roots = [child for child in children if (child / "Annotations").is_dir()]
    if len(voc_roots) > 1:
        choices = format_list(root.name for root in voc_roots)
        raise DetgateError(f"{directory} could mean {choices}. Set detgate_data to one of them.")
    if voc_roots:
        return voc_roots[0]
    return children[0] if len(children) == 1 and list_splits(children[0]) else directory


def find_label_directory(root: Path, split: str, is_label_file: Callable[[str], bool]) -> Path | None:
    """Return the directory with the label files of `split`, for formats that have one file per image."""

    def contains_labels(directory: Path) -> bool:
        return any(map(is_label_file, walk_files(directory)))

    base = find_split_directory(root, split) or root
    conventional = [base / name for name in (*LABEL_DIRECTORIES, *IMAGE_DIRECTORIES) if (base / name).is_dir()]
    for directory in (find_split_directory(parent, split) or parent for parent in conventional):
        if not list_splits(directory) and contains_labels(directory):
            return directory
    if any(map(list_splits, [base, *conventional])):
        return None
    candidates = list(filter(contains_labels, list_directories(base)))
    has_top_level_labels = any(is_label_file(str(path)) for path in list_paths(base) if path.is_file())
    if len(candidates) == 1 and not has_top_level_labels and not any(map(is_image, walk_files(candidates[0]))):
        split_directory = find_split_directory(candidates[0], split)
        if not split_directory and (available := list_splits(candidates[0])):
            raise splits.SplitNotFoundError.from_available(candidates[0], split, available)
        return split_directory or candidates[0]
    return base if candidates or has_top_level_labels else None


def find_image_directory(source: Path, label_directory: Path, label_files: Iterable[str]) -> Path | None:
    """Return the directory with the images for `label_files`: their own, a conventional one, or else a sibling."""
    if any(map(is_image, walk_files(label_directory))):
        return label_directory
    stems = {fold_filename(_get_file_stem(path)) for path in label_files}

    def contains_labeled_images(directory: Path) -> bool:
        images = filter(is_image, walk_files(directory) if directory.is_dir() else ())
        return any(fold_filename(_get_file_stem(path)) in stems for path in images)

    # If the label directory is named for a split, the image directory has the same name.
    label_name, parent = label_directory.name, label_directory.parent
    is_split = parent.name in LABEL_DIRECTORIES or (label_name.isalnum() and parse_split(label_name))
    root, split_name = (parent.parent, label_name) if is_split else (parent, "")
    conventional = [root / name / split_name for name in (*IMAGE_DIRECTORIES, "data")]
    if matches := list(filter(contains_labeled_images, conventional)):
        return matches[0]
    siblings = list_directories(root)
    if not root.is_relative_to(source) and len(siblings) > MAX_SIBLING_DIRECTORIES:
        return None
    candidates = filter(_is_image_directory, (sibling / split_name for sibling in siblings))
    same_split = [path for path in candidates if find_mentioned_splits(path.name) <= find_mentioned_splits(label_name)]
    matches = list(filter(contains_labeled_images, same_split))
    if len(matches) > 1:
        choices = format_list(matches)
        raise DetgateError(f"The images of {label_directory} could be in {choices}. Set detgate_images to one of them.")
    return matches[0] if matches else None


def select_image_directory(images: Path, split: str, label_directory: Path) -> Path:
    """Return the directory for `label_directory` within `images`, the setting, which may cover all splits."""
    component = splits.get_split_component(label_directory)
    label_split = component if parse_split(component) else split
    standard_split = parse_split(label_split) or split
    for parent in (images, *(images / name for name in IMAGE_DIRECTORIES)):
        if directory := find_split_directory(parent, label_split) or find_split_directory(parent, standard_split):
            return directory / "images" if (directory / "images").is_dir() else directory
        if available := list_splits(parent):
            problem = f"has no split {quote(label_split)}; it has {format_list(available)}"
            raise DetgateError(f"detgate_images is {images}, which {problem}. Set it to that split's image directory.")
    image_split = _get_image_split(images)
    is_test_fixture = image_split == "test" and not images.name.isalpha()  # Such as test_images in a test suite.
    if image_split and parse_split(component) not in (None, image_split) and not is_test_fixture:
        hint = "Set it to that split's image directory, or change detgate_split."
        raise DetgateError(f"detgate_images is {images}, but the labels are those of {quote(component)}. {hint}")
    return images


def validate_background_images(
    image_directory: Path, label_directory: Path, unlabeled_paths: Iterable[str], label_suffix: str
) -> None:
    """Raise if any of `unlabeled_paths` has labels in another split, as it can when splits share `image_directory`."""
    path_by_stem = {_get_file_stem(path): path for path in unlabeled_paths}
    if not path_by_stem or image_directory == label_directory or _get_image_split(image_directory):
        return
    for sibling in filter(None, (splits.find_sibling_split(label_directory, name) for name in splits.STANDARD_SPLITS)):
        stems = (file.stem for file in list_paths(sibling, label_suffix))
        if paths := [path_by_stem[stem] for stem in stems if stem in path_by_stem]:
            raise DetgateError(
                f"The image directory also contains images whose labels are in {sibling}: {format_list(paths, 3)}. "
                "Set detgate_images to a directory with only this split's images, or add label files for these."
            )


def create_image_locator(source: Path, images: Path | None, split: str) -> ImageLocator:
    """Return a locator for `images`, or for where labeling tools put images relative to the label file `source`."""
    parent, grandparent = source.parent, source.parent.parent
    source_splits = [source.stem.rpartition("_")[2], source.stem, *sorted(find_mentioned_splits(source.name))]
    source_splits += filter(None, [parse_split(splits.get_split_component(source))])
    if images:
        roots = [images, images / "images"]
        return ImageLocator([*(_list_split_roots(roots, source_splits) or _list_split_roots(roots, [split])), *roots])
    roots = [parent / "images", parent, grandparent / "images", grandparent]
    source_roots, adjacent = _list_split_roots(roots, source_splits), [parent, parent / "images", parent / "data"]
    split_roots = [] if find_mentioned_splits(source.name) else _list_split_roots(roots, [split])
    outer_roots = [grandparent / "images", grandparent / "JPEGImages", grandparent]
    return ImageLocator([*source_roots, *adjacent, *split_roots, *outer_roots])


def is_class_file(path: str) -> bool:
    name = os.path.basename(path).lower()
    return name in CLASS_FILES or name.endswith(".names")


def list_ancestors(directory: Path, root: Path) -> list[Path]:
    """Return `directory` and its parents up to the top of the dataset, which is above `root` if that is a split."""
    while root != root.parent and (root.name in (*LABEL_DIRECTORIES, *IMAGE_DIRECTORIES) or parse_split(root.name)):
        root = root.parent
    parents = [parent for parent in directory.parents if root in parent.parents]
    return list(dict.fromkeys([directory, *parents, root]))


def find_class_names(directories: Iterable[Path]) -> list[str] | None:
    for directory in directories:
        paths = [path for path in list_paths(directory, *CLASS_FILES, ".names") if is_class_file(path.name)]
        names_by_file = {path.name: names for path in paths if path.is_file() and (names := read_class_names(path))}
        if len(set(map(tuple, names_by_file.values()))) > 1:
            file_names = format_list(names_by_file)
            raise DetgateError(f"{file_names} in {directory} list different classes. Keep only the correct file.")
        if names_by_file:
            return next(iter(names_by_file.values()))
    return None


def read_class_names(path: Path) -> list[str]:
    """Read one name per line, optionally after its index. Return none if `path` is an image's label file."""
    lines = files.read_nonempty_lines(path, 2 * files.MAX_CLASSES)
    if lines and re.fullmatch(r"\d[\d.]*(\s+[-\d.e]+){4,}", lines[0]):
        return []
    matches = [re.fullmatch(rf"{index}[\s:,]+(\S.*)", line) for index, line in enumerate(lines)]
    return [match[1] for match in matches if match] if all(matches) else lines


def is_documentation(path: str) -> bool:
    return os.path.basename(path).upper().startswith(("README", "LICENSE", "LICENCE", "SOURCE."))


def find_data_files(directories: Iterable[Path]) -> list[str]:
    """Return the files below `directories` that could contain labels in any format, supported or not."""
    paths = [path for root in directories if root.is_dir() for path in islice(walk_files(root), MAX_SCANNED_FILES)]
    suffixes = _DATA_SUFFIXES + _TFRECORD_SUFFIXES + _ARCHIVE_SUFFIXES
    data_files = [path for path in dict.fromkeys(paths) if path.lower().endswith(suffixes)]
    return [path for path in data_files if not is_class_file(path) and not is_documentation(path)]


def appear_to_be_labels(paths: list[str]) -> bool:
    """Return whether any of `paths` looks like labels, as opposed to saved predictions or metadata."""
    for path in paths[:20]:
        if path.lower().endswith(_TFRECORD_SUFFIXES) or _LABEL_NAME_PATTERN.search(os.path.basename(path)):
            return True
        head = files.read_head(path)
        if _BOX_FIELD_PATTERN.search(head) and b"score" not in head:
            return True
    return False


def describe_unsupported_files(paths: list[str]) -> str:
    """Return the sentences of an error message that explain why `paths` were not read as labels."""
    directory = os.path.commonpath(list(map(os.path.dirname, paths)))
    summary = f"Found {format_list((os.path.relpath(path, directory) for path in paths), 3)} in {directory}"
    if all(path.lower().endswith(_ARCHIVE_SUFFIXES) for path in paths):
        return f"{summary}. Unpack it first."
    return (
        f"{summary}, which could not be read as labels for these images. The supported formats are YOLO text, "
        "COCO JSON, VOC XML, CVAT XML and LabelMe JSON: set detgate_data to such a file, or to the directory that "
        "contains both images and labels. Pass labels in any other format to Dataset.from_samples."
    )


def _list_split_roots(parents: list[Path], split_names: list[str]) -> list[Path]:
    children = {parent: [child.name for child in list_directories(parent)] for parent in parents}
    pairs = product(split_names, parents)
    matches = [parent / name for split, parent in pairs for name in splits.match_split_names(split, children[parent])]
    return [root for directory in matches for root in (directory, directory / "images", directory / "data")]


def _get_file_stem(path: str) -> str:
    return files.get_stem(os.path.basename(path))


def _get_image_split(directory: Path) -> str | None:
    return parse_split(directory.parent.name if directory.name in IMAGE_DIRECTORIES else directory.name)


def _is_dataset_root(directory: Path) -> bool:
    names = (*LABEL_DIRECTORIES, *IMAGE_DIRECTORIES)
    return bool(list_splits(directory)) or any((directory / name).is_dir() for name in names)


def _is_image_directory(directory: Path) -> bool:
    """Check only the top two levels, because a sibling of the label directory can be unrelated and of any size."""
    if not directory.is_dir() or not os.access(directory, os.R_OK) or _is_dataset_root(directory):
        return False
    readable = [path for path in (directory, *list_directories(directory)[:3]) if os.access(path, os.R_OK)]
    return any(is_image(name) for path in readable for name in os.listdir(path))
