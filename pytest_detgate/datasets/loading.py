"""Loading of a `ParsedDataset` from samples, or from a path whose label format is detected here.

The readers are imported on demand, so that a run imports only the one that it uses.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path

import numpy as np

from ..errors import DetgateError, format_suggestion, raise_if_any
from ..structures.arrays import FloatArray
from ..structures.class_names import ClassNames
from ..structures.columns import Labels
from ..utils.formatting import format_count, quote
from . import splits
from .discovery import IMAGE_DIRECTORIES, LABEL_DIRECTORIES, find_dataset_root, find_label_directory
from .files import MAX_CLASSES, MAX_YAML_BYTES, UTF8_BOM, list_paths, read_bytes, read_head, to_posix
from .formats.parsed_dataset import MAX_BOXES_PER_IMAGE, ParsedDataset, create_box_limit_error
from .images import create_memory_source, read_image_sizes

_YAML_SUFFIXES = (".yaml", ".yml")
_CONVENTIONAL_FILES = ("_annotations.coco.json", "annotations.xml", "result.json")
_MAX_PROBED_FILES = 50
_PROBE_BYTES = 2**16
_REQUIRED_KEYS = ("name", "image", "boxes", "classes")
_VALID_KEYS = (*_REQUIRED_KEYS, "meta")
_SAMPLE_HINT = (
    "A sample is a dict of `name`, `image` (a path, an array or a function that returns one), "
    "`boxes` (pixel x1, y1, x2, y2), `classes` (names or indices) and optionally `meta`."
)


@dataclass(frozen=True)
class LoadArguments:
    path: Path
    split: str
    images: Path | None = None
    metadata: Path | None = None
    ignored_labels: str | None = None


def read_dataset(arguments: LoadArguments, for_evaluation: bool) -> ParsedDataset:
    """Read and validate a dataset. With `for_evaluation`, also raise for missing labels and for training images."""
    source, split, images = arguments.path, arguments.split, arguments.images
    try:
        parsed = _read_directory(source, split, images) if source.is_dir() else _read_file(source, split, images)
    except OSError as error:
        raise DetgateError(f"Cannot read the dataset {source}: {error}. Check its paths and permissions.") from None
    if for_evaluation:
        if parsed.expects_labels:
            raise DetgateError(parsed.unlabeled_reason)
        _validate_not_training_split(parsed)
    image_count = len(parsed.image_names)
    is_training_split = splits.is_same_split(split, "train") or _is_training_path(parsed.source)
    notes = splits.format_training_notes(image_count if is_training_split else parsed.training_image_count, image_count)
    parsed.notes = list(dict.fromkeys([*parsed.notes, *notes]))
    parsed.validate()
    if arguments.metadata:
        from .metadata_csv import add_csv_metadata

        add_csv_metadata(parsed, arguments.metadata)
    parsed.labels = _apply_ignored_labels_mode(parsed.labels, arguments.ignored_labels, parsed.source)
    parsed.notes += describe_ignored_labels(parsed.labels)
    return parsed


def read_samples(samples: Iterable[Mapping[str, object]], names: Iterable[str] | Mapping[int, str]) -> ParsedDataset:
    class_names = ClassNames(_parse_class_names(names))
    image_names, paths, in_memory_images, metadata_rows, problems = [], [], [], [], []
    boxes: list[FloatArray] = []
    classes: list[int] = []
    for index, sample in enumerate(samples):
        try:
            _validate_sample_keys(sample)
            name, image = to_posix(str(sample["name"])), sample["image"]
            image_names.append(name)
            metadata_rows.append(_parse_meta(sample.get("meta")))
            boxes.append(_parse_boxes(sample["boxes"], name))
            classes += _parse_classes(sample["classes"], class_names, len(boxes[-1]))
            paths.append(os.path.abspath(image) if isinstance(image, str | os.PathLike) else None)
            in_memory_images.append(None if paths[-1] else create_memory_source(name, image))
        except ValueError as error:
            name_suffix = f" ({sample['name']})" if isinstance(sample, Mapping) and "name" in sample else ""
            problems.append(f"sample {index}{name_suffix}: {error}")
    raise_if_any(problems, "Some samples are invalid", _SAMPLE_HINT)
    if not image_names:
        raise DetgateError(f"`samples` is empty. {_SAMPLE_HINT}")
    image_indices = np.repeat(np.arange(len(boxes)), list(map(len, boxes)))
    return ParsedDataset(
        names=list(class_names.names),
        source=Path("samples"),
        split=splits.DEFAULT_SPLIT,
        image_names=image_names,
        paths=paths,
        in_memory_images=in_memory_images,
        known_sizes=read_image_sizes(paths),
        labels=Labels.from_boxes(image_indices, classes, np.concatenate(boxes)),
        load_image_metadata=lambda: metadata_rows,
    )


def describe_ignored_labels(labels: Labels) -> list[str]:
    if not labels.ignored.any():
        return []
    count = f"{labels.ignored.sum():,} of {format_count(len(labels), 'label')}"
    return [f"Ignored {count} (neither detected nor missed): {_format_ignored_counts(labels)}."]


def _validate_not_training_split(parsed: ParsedDataset) -> None:
    """Raise if most images are training images, unless the split is requested by a name such as train or trainval."""
    training_count, image_count = parsed.training_image_count, len(parsed.image_names)
    if 2 * training_count > image_count and "train" not in parsed.split.lower():
        raise DetgateError(
            f"{training_count:,} of the {format_count(image_count, 'image')} of {quote(parsed.split)} in "
            f"{parsed.source} are also in its training split, so a model that memorized them would pass. Give "
            f"{quote(parsed.split)} other images, or set detgate_split=train to evaluate on training images."
        )


def _is_training_path(source: Path) -> bool:
    if source.suffix.lower() in _YAML_SUFFIXES:
        return False
    mentioned_splits = splits.find_mentioned_splits(source.name)
    if source.is_file() and mentioned_splits == {"train"}:
        return True
    directory = source if source.is_dir() else source.parent
    if directory.name in (*LABEL_DIRECTORIES, *IMAGE_DIRECTORIES):
        directory = directory.parent
    return splits.parse_split(directory.name) == "train" and mentioned_splits <= {"train"}


def _read_file(source: Path, split: str, images: Path | None) -> ParsedDataset:
    match source.suffix.lower():
        case ".yaml" | ".yml":
            from .formats.yolo import read_yolo_yaml

            return read_yolo_yaml(source, split, images)
        case ".json":
            from .formats.coco import read_coco

            return read_coco(source, split, images)
        case ".xml":
            from .formats.cvat import read_cvat

            return read_cvat(source, split, images)
        case ".data" | ".names":
            return _read_directory(source.parent, split, images)
    raise DetgateError(
        f"{source} is not a dataset in a supported format. Set detgate_data to a data.yaml, a COCO JSON, a CVAT XML, "
        "or a YOLO, VOC or LabelMe directory. Unpack an archive first; pass any other format to Dataset.from_samples."
    )


def _read_directory(source: Path, split: str, images: Path | None) -> ParsedDataset:
    """Read the directory `source`. If it contains several formats, the order of the checks is their priority."""
    root = source if _find_dataset_yamls(source) else find_dataset_root(source)
    if file := _select_single_file(root, _find_dataset_yamls(root) or _find_conventional_files(root, split)):
        return _read_file(file, split, images)
    from .formats.labelme import is_labelme_label_file, read_labelme
    from .formats.voc import is_voc_label_file, read_voc
    from .formats.yolo import is_yolo_label_file, read_yolo_directory

    yolo_directory = find_label_directory(root, split, is_yolo_label_file)
    if voc_directory := find_label_directory(root, split, is_voc_label_file):
        # If the XML is among the images and YOLO labels exist elsewhere, those were converted from it for training.
        is_label_directory = voc_directory.name in LABEL_DIRECTORIES or voc_directory.parent.name in LABEL_DIRECTORIES
        if yolo_directory in (None, voc_directory) or is_label_directory:
            return read_voc(source, voc_directory, split, images)
    if not yolo_directory:
        if labelme_directory := find_label_directory(root, split, is_labelme_label_file):
            return read_labelme(source, labelme_directory, split, images)
        if file := _select_single_file(root, _find_unconventional_files(root, split)):
            return _read_file(file, split, images)
    return read_yolo_directory(source, root, split, images)


def _select_single_file(directory: Path, files: list[Path]) -> Path | None:
    if len(files) > 1:
        choices = " or ".join(path.name for path in files)
        raise DetgateError(f"{directory} could mean {choices}. Set detgate_data to one of them.")
    return files[0] if files else None


def _find_dataset_yamls(directory: Path) -> list[Path]:
    paths = [path for path in list_paths(directory, *_YAML_SUFFIXES) if path.stat().st_size < MAX_YAML_BYTES]
    return [path for path in paths if path.stem in ("data", "dataset")] or list(filter(_declares_classes, paths))


def _declares_classes(yaml_path: Path) -> bool:
    lines = read_bytes(yaml_path, MAX_YAML_BYTES).removeprefix(UTF8_BOM).splitlines()
    return any(line.startswith((b"names:", b"nc:")) for line in lines)


def _find_conventional_files(root: Path, split: str) -> list[Path]:
    """Return the label files for `split` that have the default names of Roboflow, CVAT, Label Studio or COCO."""
    directories = filter(None, (splits.find_split_directory(root, split), root))
    paths = [directory / name for directory in directories for name in _CONVENTIONAL_FILES]
    if files := [path for path in paths if path.is_file()]:
        return files[:1]
    instances = [path for path in list_paths(root / "annotations", ".json") if path.name.startswith("instances_")]
    split_files = [path for path in instances if splits.mentions_split(path.stem, split)]
    return split_files or [path for path in instances if path.stem == "instances_default" and len(instances) == 1]


def _find_unconventional_files(root: Path, split: str) -> list[Path]:
    """Return the COCO and CVAT files for `split` by their content, such as FiftyOne's labels.json."""
    split_directory = splits.find_split_directory(root, split)
    if split_directory and (files := _find_coco_and_cvat_files(split_directory)):
        return files
    files = _find_coco_and_cvat_files(root)
    if split_files := [path for path in files if splits.mentions_split(path.stem, split)]:
        return split_files
    unsplit_files = [path for path in files if not splits.find_mentioned_splits(path.stem)]
    available = [name for path in files for name in sorted(splits.find_mentioned_splits(path.stem))]
    if available and (not unsplit_files or split != splits.DEFAULT_SPLIT):
        raise splits.SplitNotFoundError.from_available(root, split, available)
    return [] if splits.list_splits(root) and not split_directory else unsplit_files


def _find_coco_and_cvat_files(root: Path) -> list[Path]:
    directories = [root, *(root / name for name in LABEL_DIRECTORIES)]
    paths = [path for directory in directories for path in list_paths(directory, ".json", ".xml")[:_MAX_PROBED_FILES]]
    unique_paths = {os.path.realpath(path).lower(): path for path in paths}  # The file system may ignore case.
    return [path for path in unique_paths.values() if path.is_file() and _is_coco_or_cvat(path)]


def _is_coco_or_cvat(path: Path) -> bool:
    head = read_head(path, _PROBE_BYTES)
    if path.suffix.lower() == ".xml":
        return b"<annotations" in head
    is_object = head.removeprefix(UTF8_BOM).lstrip().startswith(b"{")
    is_coco = b'"file_name"' in head or b'"category_id"' in head or (b'"categories"' in head and b'"name"' in head)
    is_datumaro = b'"items"' in head
    return is_object and is_coco and not is_datumaro and b'"score"' not in head and b'"caption"' not in head


def _apply_ignored_labels_mode(labels: Labels, mode: str | None, source: Path) -> Labels:
    if mode not in (None, "regions", "objects"):
        raise DetgateError(f'ignored_labels must be "regions" or "objects", but got {mode!r}.')
    if mode == "objects":
        return replace(labels, crowd=np.zeros(len(labels), bool), ignored=np.zeros(len(labels), bool))
    # CVAT flags every brush mask as a crowd, so a gate could pass on the few remaining labels.
    if mode is None and 2 * labels.ignored.sum() > len(labels):
        raise DetgateError(
            f"Most labels in {source} would be ignored: {_format_ignored_counts(labels)} of "
            f"{format_count(len(labels), 'label')}. Set detgate_ignored_labels=objects if they are objects to detect, "
            "as CVAT's brush masks are, or detgate_ignored_labels=regions if they are regions to ignore."
        )
    return labels


def _format_ignored_counts(labels: Labels) -> str:
    counts = {"crowd region": labels.crowd.sum(), "difficult object": (labels.ignored & ~labels.crowd).sum()}
    return " and ".join(format_count(int(count), kind) for kind, count in counts.items() if count)


def _parse_class_names(names: Iterable[str] | Mapping[int, str]) -> list[str]:
    if isinstance(names, Mapping) and set(names) == set(range(len(names))):
        names = [names[index] for index in range(len(names))]
    if isinstance(names, str | bytes | set | frozenset | Mapping) or not isinstance(names, Iterable):
        raise DetgateError('`names` must list the classes in order, as in ["bolt", "nut"], or map 0, 1, 2 to them.')
    class_names = [str(name) for name in names]
    if len(class_names) > MAX_CLASSES:
        raise DetgateError(f"`names` has {len(class_names):,} classes, over the limit of {MAX_CLASSES:,}.")
    return class_names


def _validate_sample_keys(sample: object) -> None:
    if not isinstance(sample, Mapping):
        raise ValueError(f"it is a {type(sample).__name__}, not a dict")
    if unknown := [str(key) for key in sample if key not in _VALID_KEYS]:
        raise ValueError(f"it has the unknown key {quote(unknown[0])}. {format_suggestion(unknown[0], _VALID_KEYS)}")
    if missing := [key for key in _REQUIRED_KEYS if sample.get(key) is None]:
        raise ValueError(f"it has no `{missing[0]}`")


def _parse_meta(meta: object) -> dict[str, object]:
    if not isinstance(meta, Mapping | None):
        raise ValueError(f"`meta` is a {type(meta).__name__}, not a dict")
    return {str(key): value for key, value in (meta or {}).items()}


def _parse_boxes(value: object, image_name: str) -> FloatArray:
    try:
        boxes = np.array(value.tolist() if hasattr(value, "tolist") else value, np.float64)
    except ValueError, TypeError, OverflowError:
        raise ValueError("`boxes` must be rows of four numbers") from None
    if not boxes.size:
        return np.zeros((0, 4))
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise ValueError(f"`boxes` must be rows of four numbers, but has the shape {boxes.shape}")
    if len(boxes) > MAX_BOXES_PER_IMAGE:
        raise create_box_limit_error(image_name)
    if not (np.abs(boxes) < 1e9).all():
        raise ValueError("`boxes` contains NaN or a coordinate of magnitude 1e9 or more")
    if inverted := boxes[(boxes[:, 2:] < boxes[:, :2]).any(axis=1)].tolist():
        raise ValueError(f"the box {inverted[0]} has x2 < x1 or y2 < y1, so it may be xywh (x, y, width, height)")
    return boxes


def _parse_classes(value: object, class_names: ClassNames, box_count: int) -> list[int]:
    classes = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(classes, str) or not isinstance(classes, Sequence):
        raise ValueError(f"`classes` is a {type(classes).__name__}, not a list")
    if len(classes) != box_count:
        raise ValueError(f"it has {box_count} boxes, but {len(classes)} classes")
    # A DataFrame column or a tensor may store class indices as floats.
    return [class_names.get_index(int(cls) if _is_whole_number(cls) else cls) for cls in classes]


def _is_whole_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value).is_integer()
