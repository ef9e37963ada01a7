"""The reader for the JSON files of LabelMe and X-AnyLabeling."""

import base64
import io
import math
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from ...structures.arrays import BoolArray
from ...structures.geometry.boxes import compute_bounds
from ..files import decode_json, read_head, read_json_bytes
from ..images import validate_pixel_count
from . import annotation_files
from .annotation_files import RESERVED_CLASS_NAMES, ImageLabels, LabeledShape, LabelFileFormat, read_label_files
from .parsed_dataset import CroppedMask, ParsedDataset

# X-AnyLabeling writes all four corners of a rectangle.
_POINT_COUNTS_BY_TYPE = {"rectangle": (2, 4), "circle": (2,), "mask": (2,), "polygon": range(3, 2**31)}
_POINT_COUNTS_BY_TYPE |= dict.fromkeys(("rotation", "oriented_rectangle", "quadrilateral"), (4,))
_TYPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")


class _LabelMeShape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None  # Absent in the oldest versions, which have only polygons.
    group_id: int | str | None = None
    flags: dict[str, object] | None = None
    attributes: dict[str, object] | None = None
    description: str | None = None
    difficult: bool | None = None
    mask: str | None = None


class _LabelMeDocument(msgspec.Struct, rename="camel"):
    shapes: list[_LabelMeShape]
    flags: dict[str, object] | None = None
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None


def read_labelme(source: Path, label_directory: Path, split: str, image_directory: Path | None) -> ParsedDataset:
    hint = "Open them in the labeling tool, and redraw those shapes."
    file_format = LabelFileFormat(".json", is_labelme_label_file, _read_file, hint)
    return read_label_files(file_format, source, label_directory, split, image_directory)


def is_labelme_label_file(path: str) -> bool:
    head = read_head(path) if path.lower().endswith(".json") else b""
    return b'"shapes"' in head or b'"imageData"' in head


def _read_file(path: str) -> ImageLabels:
    document = decode_json(Path(path), read_json_bytes(Path(path)), _LabelMeDocument, "LabelMe's shapes")
    size = annotation_files.parse_size(document.image_width, document.image_height)
    image = ImageLabels(document.image_path or "", size, metadata=document.flags or {})
    for number, entry in enumerate(document.shapes, 1):
        if entry.label in RESERVED_CLASS_NAMES:
            image.skipped_types.append(str(entry.label))
        elif entry.shape_type in _TYPES_WITHOUT_AREA:
            image.skipped_types.append(str(entry.shape_type))
        else:
            attributes = {**(entry.flags or {}), **(entry.attributes or {})}
            if entry.description:
                attributes.setdefault("description", entry.description)
            shape = _parse_shape(entry, f"shape {number}")
            image.shapes.append(shape._replace(attributes=attributes, is_ignored=bool(entry.difficult)))
    return image


def _parse_shape(entry: _LabelMeShape, description: str) -> LabeledShape:
    class_name, shape_type = str(entry.label).strip(), entry.shape_type or "polygon"
    coordinates = annotation_files.parse_numbers([value for point in entry.points for value in point], description)
    points = np.reshape(coordinates, (-1, 2))
    if not class_name:
        raise ValueError(f"{description} has no label")
    if shape_type not in _POINT_COUNTS_BY_TYPE:
        raise ValueError(f"{description} has the unsupported shape_type {shape_type}")
    if len(points) not in _POINT_COUNTS_BY_TYPE[shape_type]:
        raise ValueError(f"{description} is a {shape_type} with an invalid point count, {len(points)}")
    if shape_type == "rectangle":
        return annotation_files.create_rectangle(class_name, compute_bounds(points).tolist())
    if shape_type == "circle":
        return annotation_files.create_ellipse(class_name, coordinates[0], coordinates[1], [math.dist(*points)] * 2)
    if shape_type == "mask":  # The two points are inclusive pixel coordinates.
        left, top, right, bottom = map(int, compute_bounds(points))
        mask = CroppedMask(left, top, partial(_decode_png_mask, entry.mask or ""))
        return LabeledShape(class_name, [left, top, right + 1, bottom + 1], mask)
    group_id = entry.group_id if shape_type == "polygon" else None
    return annotation_files.create_polygon(class_name, points)._replace(group_id=group_id)


def _decode_png_mask(base64_png: str) -> BoolArray:
    from PIL.PngImagePlugin import PngImageFile

    if not base64_png:
        raise ValueError('its "mask" is null or empty')
    try:
        image = PngImageFile(io.BytesIO(base64.b64decode(base64_png)))
        validate_pixel_count("its mask", *image.size)
        return np.asarray(image.convert("L")) > 0
    except (OSError, SyntaxError) as error:
        raise ValueError(f"its mask is not a valid PNG ({error})") from None
