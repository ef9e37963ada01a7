"""The reader for "CVAT for images" XML."""

import re
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from ...errors import DetgateError, raise_if_any
from ...structures.arrays import BoolArray
from ...utils.formatting import quote
from .. import splits
from ..discovery import create_image_locator
from ..files import to_posix
from . import annotation_files
from .annotation_files import ImageLabels, LabeledShape, parse_attribute_value, parse_numbers, parse_size, read_xml
from .parsed_dataset import CroppedMask, ParsedDataset

_SHAPE_TAGS = ("box", "polygon", "ellipse", "mask")


def read_cvat(source: Path, split: str, image_directory: Path | None) -> ParsedDataset:
    document = read_xml(source)
    if document.tag != "annotations" or document.find("track") is not None:
        hint = 'For VOC, set detgate_data to the directory of XML files. Export a CVAT video as "CVAT for images".'
        raise DetgateError(f'{source} is not a "CVAT for images" file. {hint}')
    # The export of a single task declares its subset once, instead of on each image.
    default_subset = document.findtext("meta/task/subset") or document.findtext("meta/job/subset") or "default"
    subset_by_element = {element: element.get("subset") or default_subset for element in document.findall("image")}
    subset = _select_subset(source, sorted(set(subset_by_element.values())), split)
    elements = [element for element in subset_by_element if subset_by_element[element] == subset]
    images, problems = [], []
    for element in elements:
        name = to_posix(element.get("name", ""))
        try:
            images.append(_parse_image(element, name))
        except ValueError as error:
            problems.append(f"image {quote(name)}: {error}")
    raise_if_any(problems, f"{source} has invalid entries", "Correct them in CVAT and export again.")
    paths = create_image_locator(source, image_directory, subset).find_all([image.name for image in images], source)
    tags_by_image = [[tag.get("label") for tag in element.findall("tag")] for element in elements]
    are_tags_exclusive = max(map(len, tags_by_image), default=0) == 1  # As with day and night.
    for image, path, tags in zip(images, paths, tags_by_image, strict=True):
        image.path = path
        if are_tags_exclusive:
            image.metadata = {"tag": tags[0] if tags else None, **image.metadata}
    declared_classes = [(name.text or "").strip() for name in document.iterfind("meta//labels/label/name")]
    dataset = annotation_files.build_dataset(source, split, images, declared_classes)
    if splits.parse_split(subset) == "train":
        dataset.notes += splits.format_training_notes(len(images), len(images))
    return dataset


def _select_subset(source: Path, subsets: list[str], split: str) -> str:
    if subset := splits.select_split_name(split, subsets, source):
        return subset
    if len(subsets) > 1 or (split != splits.DEFAULT_SPLIT and any(map(splits.parse_split, subsets))):
        raise splits.SplitNotFoundError.from_available(source, split, subsets, "subset")
    splits.validate_unsplit_source(source, split)
    return subsets[0] if subsets else ""


def _parse_image(element: Element, name: str) -> ImageLabels:
    if not name:
        raise ValueError("it has no name")
    metadata: dict[str, object] = {}
    for tag in element.findall("tag"):
        metadata |= {tag.get("label") or "tag": True, **_parse_attributes(tag)}
    size = parse_size(element.get("width"), element.get("height"))
    shapes = [_parse_shape(child) for child in element if child.tag in _SHAPE_TAGS]
    skipped_types = [child.tag for child in element if child.tag not in (*_SHAPE_TAGS, "tag")]
    return ImageLabels(name, size, shapes, metadata, skipped_types)


def _parse_attributes(element: Element) -> dict[str, object]:
    return {child.get("name", ""): parse_attribute_value(child.text) for child in element.findall("attribute")}


def _parse_shape(element: Element) -> LabeledShape:
    class_name, description = (element.get("label") or "").strip(), f"a <{element.tag}>"
    if not class_name:
        raise ValueError(f"{description} has no label")

    def parse_fields(*keys: str) -> list[float]:
        return parse_numbers([element.get(key) for key in keys], description)

    (degrees,) = parse_numbers([element.get("rotation", "0")], description)
    if element.tag == "mask":
        left, top, width, height = map(int, parse_fields("left", "top", "width", "height"))
        mask = CroppedMask(left, top, partial(_decode_rle, element.get("rle", ""), *parse_size(width, height)))
        shape = LabeledShape(class_name, [left, top, left + width, top + height], mask)
    elif element.tag == "polygon":
        points = np.reshape(parse_numbers(re.split("[,;]", element.get("points", "")), description), (-1, 2))
        group_id = None if element.get("group_id") == "0" else element.get("group_id")
        shape = annotation_files.create_polygon(class_name, points)._replace(group_id=group_id)
    elif element.tag == "ellipse":
        x, y = parse_fields("cx", "cy")
        shape = annotation_files.create_ellipse(class_name, x, y, parse_fields("rx", "ry"), degrees)
    else:
        box = annotation_files.parse_box([element.get(key) for key in ("xtl", "ytl", "xbr", "ybr")], description)
        shape = annotation_files.create_rectangle(class_name, box, degrees)
    return shape._replace(attributes={"occluded": element.get("occluded") == "1", **_parse_attributes(element)})


def _decode_rle(rle: str, width: int, height: int) -> BoolArray:
    """Decode CVAT's RLE, whose runs cover the mask's box in row-major order and start with background."""
    run_lengths = [int(length) for length in rle.split(",")]
    if sum(run_lengths) != width * height:
        raise ValueError(f"its rle covers {sum(run_lengths)} pixels, but its box is {width}x{height}")
    return np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(height, width)
