"""Shared parts of the VOC, CVAT and LabelMe readers: named shapes, one label file for each image, and XML parsing."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from ...errors import DetgateError, raise_if_any
from ...structures.arrays import FloatArray
from ...structures.class_names import normalize_name
from ...structures.columns import Labels
from ...structures.geometry.boxes import compute_bounds
from ...structures.geometry.rotated import rotate_box
from ...utils.formatting import format_count, format_list
from .. import discovery
from ..files import MAX_XML_BYTES, get_stem, read_bytes, to_posix, walk_files
from ..image_index import StemIndex, get_relative_name, get_relative_stem
from ..images import MAX_PIXELS, find_images, read_image_sizes
from ..splits import ImageSets, mentions_split, validate_single_split, validate_unsplit_source
from .parsed_dataset import MAX_COORDINATE, CroppedMask, ParsedDataset, Polygons, describe_unpaired_files

RESERVED_CLASS_NAMES = ("__ignore__", "_background_")  # LabelMe lists these, but they are not classes.


class LabeledShape(NamedTuple):
    class_name: str
    box: Sequence[float]
    segmentation: Polygons | CroppedMask | None = None
    attributes: Mapping[str, object] | None = None
    is_ignored: bool = False
    group_id: int | str | None = None  # Polygons with the same class and group are parts of one object.


@dataclass
class ImageLabels:
    name: str  # The image's name. A `LabelFileFormat` returns the one in the label file, which can be empty.
    size: Sequence[int] = (0, 0)
    shapes: list[LabeledShape] = field(default_factory=list)
    metadata: Mapping[str, object] = field(default_factory=dict)
    skipped_types: list[str] = field(default_factory=list)  # One entry for each shape that is not an object.
    path: str | None = None


class LabelFileFormat(NamedTuple):
    suffix: str
    is_label_file: Callable[[str], bool]
    read_file: Callable[[str], ImageLabels]  # Raises ValueError for an invalid entry.
    hint: str  # The next step, if a file has invalid entries.


def parse_numbers(values: Sequence[str | float | None], description: str) -> list[float]:
    """Return `values` as floats, or raise a ValueError that starts with `description`."""
    try:
        numbers = [np.nan if value is None else float(value) for value in values]
    except ValueError, OverflowError:
        numbers = [np.nan]
    if not all(abs(number) < MAX_COORDINATE for number in numbers):
        raise ValueError(f"{description} must have finite numbers, but has {list(values[:8])}")
    return numbers


def parse_box(values: Sequence[str | None], description: str) -> list[float]:
    x1, y1, x2, y2 = box = parse_numbers(values, description)
    if x2 < x1 or y2 < y1:
        raise ValueError(f"{description} has a negative width or height: {box}")
    return box


def parse_size(width: str | float | None, height: str | float | None) -> list[int]:
    size = [int(side) for side in parse_numbers([width or 0, height or 0], "the size")]
    if min(size) < 0 or size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"the size {size[0]}x{size[1]} is negative or over the limit of {MAX_PIXELS:,} pixels")
    return size


def create_polygon(class_name: str, points: FloatArray) -> LabeledShape:
    return LabeledShape(class_name, compute_bounds(points).tolist(), [points.ravel().tolist()])


def create_rectangle(class_name: str, box: Sequence[float], degrees: float = 0) -> LabeledShape:
    """Return `box` rotated clockwise by `degrees`, which is how CVAT stores a rotated box in every format."""
    if degrees:
        return create_polygon(class_name, rotate_box(np.array(box), degrees).round(9))
    x1, y1, x2, y2 = box
    return LabeledShape(class_name, box, [[x1, y1, x2, y1, x2, y2, x1, y2]])


def create_ellipse(class_name: str, x: float, y: float, radii: Sequence[float], degrees: float = 0) -> LabeledShape:
    angles = np.linspace(0, 2 * np.pi, 360, endpoint=False)
    offsets = (radii[0] * np.cos(angles) + 1j * radii[1] * np.sin(angles)) * np.exp(1j * np.radians(degrees))
    return create_polygon(class_name, np.stack([x + offsets.real, y + offsets.imag], axis=1))


def build_dataset(source: Path, split: str, images: list[ImageLabels], declared_classes: list[str]) -> ParsedDataset:
    """Return the dataset of `images`. `declared_classes` keep their order, and other classes follow alphabetically."""
    shapes_by_image, paths = [_merge_groups(image.shapes) for image in images], [image.path for image in images]
    shapes = [shape for image_shapes in shapes_by_image for shape in image_shapes]
    display_names: dict[str, str] = {}
    for name in [*declared_classes, *sorted({shape.class_name for shape in shapes})]:
        display_names.setdefault(normalize_name(name), name)
    class_indices = {name: index for index, name in enumerate(display_names)}
    image_indices = [index for index, image_shapes in enumerate(shapes_by_image) for _ in image_shapes]
    classes = [class_indices[normalize_name(shape.class_name)] for shape in shapes]
    boxes, ignored = [shape.box for shape in shapes], [shape.is_ignored for shape in shapes]
    labels = Labels.from_boxes(image_indices, classes, boxes, ignored)
    notes = []
    if skipped_types := [shape_type for image in images for shape_type in image.skipped_types]:
        shape_count = format_count(len(skipped_types), "non-object shape")
        notes.append(f"Skipped {shape_count}: {format_list(sorted(set(skipped_types)))}.")
    return ParsedDataset(
        names=list(display_names.values()),
        source=source,
        split=split,
        image_names=[image.name for image in images],
        paths=paths,
        known_sizes=read_image_sizes(paths, np.array([image.size for image in images], np.int64)),
        labels=replace(labels, area=np.full(len(labels), np.nan)),
        load_segmentations=lambda: [shape.segmentation for shape in shapes],
        load_label_attributes=lambda: [shape.attributes for shape in shapes],
        load_image_metadata=lambda: _fill_missing_tags([image.metadata for image in images]),
        notes=notes,
    )


def read_label_files(
    file_format: LabelFileFormat, source: Path, directory: Path, split: str, image_directory: Path | None
) -> ParsedDataset:
    paths = [path for path in walk_files(directory) if path.lower().endswith(file_format.suffix)]
    candidates = {get_relative_stem(directory, path): path for path in paths}
    if image_directory:
        image_root = discovery.select_image_directory(image_directory, split, directory)
    else:
        image_root = discovery.find_image_directory(source, directory, candidates.values()) or directory
    index = StemIndex(image_root, find_images(image_root))
    # A file with the stem of an image must be a label file. Other files with that suffix can be unrelated.
    files = {stem: path for stem, path in candidates.items() if stem in index or file_format.is_label_file(path)}
    image_sets, listed_stems = ImageSets(source, directory, files), None  # None if all `files` are in `split`.
    if not any(mentions_split(part, split) for part in directory.relative_to(source).parts):
        listed_stems = image_sets.read_keys(split)
        if listed_stems is None:
            validate_unsplit_source(source, split)
            validate_single_split(source, files)

    images, orphan_files, problems = [], [], []
    for stem in files if listed_stems is None else listed_stems:
        try:
            image = file_format.read_file(files[stem])
        except DetgateError:
            raise
        except ValueError as error:
            problems.append(f"{files[stem]}: {error}")
            continue
        # Prefer the label file's stem, because the image name inside it is outdated after files are renamed.
        name, image.path = to_posix(image.name).rpartition("/")[2], index.find_unique(stem)
        if image.path is None and get_stem(name) not in files:
            image.path = index.find_unique(get_stem(name))
        image.name = get_relative_name(image_root, image.path) if image.path else stem + os.path.splitext(name)[1]
        if image.path is None and index.paths and listed_stems is None:
            orphan_files.append(os.path.basename(files[stem]))
        else:
            images.append(image)
    raise_if_any(problems, "Some label files are invalid", file_format.hint)
    if orphan_files and not images:
        raise DetgateError(f"No label file in {directory} has an image in {image_root}. Set detgate_images.")

    background_paths = sorted(set(index.paths) - {image.path for image in images}) if listed_stems is None else []
    discovery.validate_background_images(image_root, directory, background_paths, file_format.suffix)
    images += [ImageLabels(get_relative_name(image_root, path), path=path) for path in background_paths]
    class_names = discovery.find_class_names(discovery.list_ancestors(directory, source)) or []
    dataset = build_dataset(source, split, images, [name for name in class_names if name not in RESERVED_CLASS_NAMES])
    dataset.notes += describe_unpaired_files(len(background_paths), orphan_files)
    if not (image_directory or image_root.is_relative_to(source) or image_root.name in discovery.IMAGE_DIRECTORIES):
        dataset.notes.append(f"The images were found in {image_root}.")
    if listed_stems:
        dataset.training_image_count = len(image_sets.read_training_keys().intersection(listed_stems))
    return dataset


def read_xml(path: str | Path) -> ElementTree.Element:
    data = read_bytes(path, MAX_XML_BYTES)
    if b"<!ENTITY" in data:
        raise DetgateError(f"{path} defines XML entities, which can expand without limit. Remove its DOCTYPE.")
    try:
        return ElementTree.fromstring(data.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DetgateError(f"{path} is not valid XML: {error}. Repair it, and save it as UTF-8.") from None


def parse_attribute_value(text: str | None) -> str | bool | None:
    text = (text or "").strip()
    return {"true": True, "false": False}.get(text.lower(), text or None)


def _merge_groups(shapes: list[LabeledShape]) -> list[LabeledShape]:
    """Merge the polygons of each group into one shape, as the COCO exports of CVAT and LabelMe do."""
    merged: dict[object, LabeledShape] = {}
    for index, shape in enumerate(shapes):
        key = index if shape.group_id is None else (shape.class_name, shape.group_id)
        previous = merged.get(key)
        if previous and isinstance(previous.segmentation, list) and isinstance(shape.segmentation, list):
            box = compute_bounds(np.reshape([previous.box, shape.box], (-1, 2))).tolist()
            shape = previous._replace(box=box, segmentation=previous.segmentation + shape.segmentation)
        merged[key] = shape
    return list(merged.values())


def _fill_missing_tags(rows: list[Mapping[str, object]]) -> list[dict[str, object]]:
    """Set each key that is True in some of `rows` to False in the rows that lack it."""
    defaults = {key: False for row in rows for key, value in row.items() if value is True}
    return [{**defaults, **row} for row in rows]
