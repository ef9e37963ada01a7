"""The reader for COCO JSON labels, and the types that COCO results share with them."""

import struct
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import starmap
from pathlib import Path
from typing import cast

import msgspec
import numpy as np

from ...errors import DetgateError, raise_if_any
from ...structures.arrays import NO_INDEX, FloatArray, IndexArray
from ...structures.columns import Labels
from ...structures.geometry.boxes import convert_xywh_to_xyxy
from ...utils.garbage_collection import pause_garbage_collection
from ..discovery import create_image_locator
from ..files import decode_json, decode_json_items, read_json_bytes, to_posix
from ..images import MAX_PIXELS, read_image_sizes
from ..splits import validate_unsplit_source
from .parsed_dataset import MAX_COORDINATE, BoxFormat, ParsedDataset, Polygons

type CocoId = int | str
type _CocoSegmentation = Polygons | dict[str, object] | None

ABSENT = msgspec.Raw(b"null")  # The default of raw fields. Compare with `is`.
MISSING_BOX = (np.nan,) * 4
_FORMAT_HINT = "For LabelMe, set detgate_data to the directory. Load other formats with Dataset.from_samples"
_EXPECTED_ENTRIES = "COCO's images and annotations"
_IMAGE_FIELDS = {"id", "file_name", "width", "height", "coco_url", "flickr_url"}
_SHAPE_FIELDS = {"bbox", "area", "segmentation", "keypoints", "num_keypoints"}
_ANNOTATION_FIELDS = {"id", "image_id", "category_id", "iscrowd", *_SHAPE_FIELDS}


class CocoImage(msgspec.Struct, gc=False):
    id: CocoId
    file_name: str | None = None
    width: float | None = None
    height: float | None = None
    neg_category_ids: msgspec.Raw = ABSENT  # Only LVIS has this field and the next.
    not_exhaustive_category_ids: msgspec.Raw = ABSENT


class CocoCategory(msgspec.Struct, gc=False):
    id: CocoId
    name: str | int
    supercategory: str | None = None


class _CocoLabel(msgspec.Struct, gc=False):
    image_id: CocoId
    category_id: CocoId
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: int | bool | None = 0
    segmentation: msgspec.Raw = ABSENT  # This is most of a large file, so it is decoded on demand.
    keypoints: msgspec.Raw = ABSENT
    attributes: msgspec.Raw = ABSENT


class _CocoDocument(msgspec.Struct):
    images: list[CocoImage]
    annotations: list[_CocoLabel]
    categories: list[CocoCategory]


class _AllImageFields(msgspec.Struct):
    images: list[dict[str, object]]


class _AllAnnotationFields(msgspec.Struct):
    annotations: list[dict[str, msgspec.Raw]]


@pause_garbage_collection()
def read_coco(source: Path, split: str, image_directory: Path | None) -> ParsedDataset:
    validate_unsplit_source(source, split)
    data = read_json_bytes(source)
    document = decode_json(source, data, _CocoDocument, f"COCO's images, annotations and categories. {_FORMAT_HINT}")
    # pycocotools breaks ties between equal scores by image id.
    image_order = sorted(range(len(document.images)), key=lambda row: _get_sort_key(document.images[row]))
    images = [document.images[row] for row in image_order]
    if any(image.neg_category_ids is not ABSENT or image.not_exhaustive_category_ids is not ABSENT for image in images):
        raise DetgateError(
            f"{source} contains LVIS labels, which cover only some classes in each image, so COCO evaluation would "
            "count correct detections as false positives. Use the LVIS API, or labels that cover every class."
        )
    categories = sorted(_select_categories(document), key=_get_sort_key)
    image_ids, category_ids = [image.id for image in images], [category.id for category in categories]
    for kind, ids in (("image", image_ids), ("category", category_ids)):
        repeated_ids = [f"{kind} id {text}" for text, count in Counter(map(str, ids)).items() if count > 1]
        raise_if_any(repeated_ids, f"{source} uses some ids twice", "Make the ids unique.")

    image_names = [to_posix(image.file_name or str(image.id)) for image in images]
    paths = create_image_locator(source, image_directory, split).find_all(image_names, source)
    sizes = read_image_sizes(paths, _parse_declared_sizes(source, images))
    labels = _parse_labels(source, document.annotations, image_ids, category_ids, sizes)
    label_order = np.argsort(labels.image, kind="stable")
    annotations = [document.annotations[row] for row in label_order.tolist()]
    return ParsedDataset(
        names=[str(category.name) for category in categories],
        source=source,
        split=split,
        image_names=image_names,
        paths=paths,
        known_sizes=sizes,
        labels=labels.take(label_order),
        load_segmentations=lambda: _decode_segmentations(source, annotations),
        load_keypoints=lambda: _decode_keypoints(source, annotations),
        load_label_attributes=lambda: _decode_label_attributes(source, data, label_order.tolist()),
        load_image_metadata=lambda: _decode_image_metadata(source, data, image_order),
        box_format=BoxFormat.XYWH,
        image_ids=image_ids,
        category_ids=category_ids,
    )


def find_id_indices(ids: Sequence[CocoId], known_ids: Iterable[CocoId]) -> IndexArray:
    """Return the index of each of `ids` in `known_ids`, or NO_INDEX. 7 and "7" are the same id."""
    index_by_id = {known_id: index for index, known_id in enumerate(known_ids)}
    index_by_text = {str(known_id): index for known_id, index in index_by_id.items()}
    index_by_id |= {other_id: index_by_text.get(str(other_id), NO_INDEX) for other_id in set(ids) - index_by_id.keys()}
    return np.fromiter(map(index_by_id.__getitem__, ids), np.int32, len(ids))


def pack_float_rows(rows: Sequence[Sequence[float]], width: int) -> FloatArray:
    """Return `rows` as an array with `width` columns. This is about twice as fast as `np.array(rows)`."""
    packed = bytearray().join(starmap(struct.Struct(f"{width}d").pack, rows))
    return np.frombuffer(packed).reshape(-1, width)


def _get_sort_key(entry: CocoImage | CocoCategory) -> tuple[bool, CocoId]:
    return isinstance(entry.id, str), entry.id


def _select_categories(document: _CocoDocument) -> list[CocoCategory]:
    """Return the categories, without the unused parent that Roboflow adds, whose name can equal a real class's."""
    categories = document.categories
    parent_names = {category.supercategory for category in categories}
    roots = [category for category in categories if category.supercategory == "none" and category.name in parent_names]
    used_ids = {str(annotation.category_id) for annotation in document.annotations} if roots else set()
    return [category for category in categories if category not in roots or str(category.id) in used_ids]


def _parse_declared_sizes(source: Path, images: list[CocoImage]) -> IndexArray:
    sizes = pack_float_rows([(image.width or 0.0, image.height or 0.0) for image in images], 2)
    is_valid = (sizes >= 0).all(axis=1) & (sizes.clip(1, MAX_PIXELS + 1).prod(axis=1) <= MAX_PIXELS)
    problems = [f"image id {images[row].id}: {sizes[row, 0]:g}x{sizes[row, 1]:g}" for row in np.flatnonzero(~is_valid)]
    raise_if_any(problems, f"{source} declares invalid sizes", f"The limit is {MAX_PIXELS:,} pixels. Correct them.")
    return sizes.astype(np.int64)


def _parse_labels(
    source: Path, annotations: list[_CocoLabel], image_ids: list[CocoId], category_ids: list[CocoId], sizes: IndexArray
) -> Labels:
    image_indices = find_id_indices([annotation.image_id for annotation in annotations], image_ids)
    class_indices = find_id_indices([annotation.category_id for annotation in annotations], category_ids)
    bboxes = [annotation.bbox for annotation in annotations]
    xywh = pack_float_rows([bbox if bbox and len(bbox) == 4 else MISSING_BOX for bbox in bboxes], 4)
    for row in np.flatnonzero(np.isnan(xywh[:, 0]) & (image_indices >= 0)):
        if not annotations[row].bbox:
            xywh[row] = _compute_bbox(_decode_segmentations(source, [annotations[row]])[0], sizes[image_indices[row]])
    has_valid_box = (np.abs(xywh) < MAX_COORDINATE).all(axis=1) & (xywh[:, 2:] >= 0).all(axis=1)
    problems = []
    for template, is_invalid in (
        ("image_id {0.image_id} is not in `images`", image_indices < 0),
        ("category_id {0.category_id} is not in `categories`", class_indices < 0),
        ("bbox {0.bbox} is not [x, y, width, height]", ~has_valid_box),
    ):
        problems += [f"annotations[{row}]: {template.format(annotations[row])}" for row in np.flatnonzero(is_invalid)]
    raise_if_any(problems, f"{source} has invalid annotations", "Correct or remove them.")

    crowd = np.array([bool(annotation.iscrowd) for annotation in annotations], bool)
    area = np.array([annotation.area or np.nan for annotation in annotations], float)  # Some tools write 0 if unknown.
    box_area = xywh[:, 2] * xywh[:, 3]
    labels = Labels(image_indices, class_indices, convert_xywh_to_xyxy(xywh), box_area, area, None, crowd, crowd)
    _apply_rotations(source, annotations, labels)
    return labels


def _compute_bbox(segmentation: _CocoSegmentation, image_size: IndexArray) -> Sequence[float]:
    """Return the xywh box of `segmentation`, or MISSING_BOX if it is absent or invalid."""
    from ...structures.geometry import masks

    try:
        if isinstance(segmentation, dict):
            mask = masks.encode_segmentation(segmentation, int(image_size[1]), int(image_size[0]))
            x1, y1, x2, y2 = masks.compute_bounds([mask])[0]
        else:
            points = np.concatenate(segmentation or []).reshape(-1, 2)
            (x1, y1), (x2, y2) = points.min(axis=0), points.max(axis=0)
    except ValueError, TypeError, KeyError:
        return MISSING_BOX
    return x1, y1, x2 - x1, y2 - y1


def _apply_rotations(source: Path, annotations: list[_CocoLabel], labels: Labels) -> None:
    """Update `annotations` and `labels` in place: CVAT exports a rotated box as an unrotated bbox and a `rotation`."""
    rows = [row for row, annotation in enumerate(annotations) if annotation.attributes is not ABSENT]
    rotations = {row: _decode_rotation(source, annotations[row].attributes) for row in rows}
    if not any(rotations.values()):
        return
    from .annotation_files import create_rectangle

    for row, degrees in rotations.items():
        if degrees is None or _decode_segmentations(source, [annotations[row]])[0]:
            continue
        shape = create_rectangle("", labels.boxes[row].tolist(), degrees)
        annotations[row].segmentation = msgspec.Raw(msgspec.json.encode(shape.segmentation))
        if degrees:
            x1, y1, x2, y2 = labels.boxes[row] = shape.box
            labels.box_area[row], labels.area[row] = (x2 - x1) * (y2 - y1), np.nan


def _decode_rotation(source: Path, attributes: msgspec.Raw) -> float | None:
    """Return CVAT's clockwise rotation in degrees, or None. A custom attribute of that name can have any value."""
    fields = decode_json(source, attributes, object, _EXPECTED_ENTRIES)
    try:
        degrees = float(fields["rotation"]) if isinstance(fields, dict) else np.nan
    except KeyError, TypeError, ValueError, OverflowError:
        return None
    return degrees if abs(degrees) < 1e9 else None


def _decode_segmentations(source: Path, annotations: Sequence[_CocoLabel]) -> list[_CocoSegmentation]:
    items = [annotation.segmentation for annotation in annotations]
    schema = list[list[list[float] | float] | dict[str, object] | None]
    values = decode_json_items(source, items, schema, "polygons or RLE as segmentation")
    # Some tools write a single polygon without the enclosing list.
    nested = [[item] if item and isinstance(item, list) and isinstance(item[0], float) else item for item in values]
    return cast(list[_CocoSegmentation], nested)


def _decode_keypoints(source: Path, annotations: Sequence[_CocoLabel]) -> list[list[float] | None]:
    items = [annotation.keypoints for annotation in annotations]
    return decode_json_items(source, items, list[list[float] | None], "lists as keypoints")


@pause_garbage_collection()
def _decode_image_metadata(source: Path, data: bytes, order: Sequence[int]) -> list[dict[str, object]]:
    images = decode_json(source, data, _AllImageFields, _EXPECTED_ENTRIES).images
    custom_fields = ({key: value for key, value in images[row].items() if key not in _IMAGE_FIELDS} for row in order)
    return list(map(_flatten_fields, custom_fields))


@pause_garbage_collection()
def _decode_label_attributes(source: Path, data: bytes, order: Sequence[int]) -> list[dict[str, object]]:
    """Return the custom fields of each annotation. CVAT nests them under `attributes`, and FiftyOne does not."""
    annotations = decode_json(source, data, _AllAnnotationFields, _EXPECTED_ENTRIES).annotations
    rows = []
    for row in order:
        fields = [(key, raw) for key, raw in annotations[row].items() if key not in _ANNOTATION_FIELDS]
        rows.append(_flatten_fields({key: decode_json(source, raw, object, _EXPECTED_ENTRIES) for key, raw in fields}))
    return rows


def _flatten_fields(fields: Mapping[str, object]) -> dict[str, object]:
    """Merge nested objects into `fields`, and turn each string in a list, such as a tag, into a key set to True."""
    flattened: dict[str, object] = {}
    for key, value in fields.items():
        if isinstance(value, dict):
            flattened = _flatten_fields(value) | flattened
        elif isinstance(value, list):
            flattened = {tag: True for tag in value if isinstance(tag, str)} | flattened
        else:
            flattened[key] = value
    return flattened
