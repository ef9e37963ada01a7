"""The reader for COCO results: a standard list, the list from `yolo val save_json=True`, or a COCO file with scores."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from operator import attrgetter
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...errors import DetgateError, raise_if_any
from ...structures.arrays import FloatArray, IndexArray, ShapeArray, to_object_array
from ...structures.columns import Detections
from ...structures.geometry import Geometry
from ...structures.geometry.boxes import compute_bounds, convert_xywh_to_xyxy
from ...structures.geometry.shapes import get_shape_codec
from ...structures.predictions import DetectorInfo, Predictions
from ...utils.formatting import format_list
from ...utils.garbage_collection import pause_garbage_collection
from ..dataset import Dataset
from ..files import DECODE_ERRORS, decode_json, get_json_decoder, get_stem, read_json_bytes
from ..formats.coco import MISSING_BOX, CocoCategory, CocoId, CocoImage, find_id_indices, pack_float_rows
from ..formats.parsed_dataset import MAX_BOXES_PER_IMAGE, MAX_COORDINATE, Polygons, create_box_limit_error
from ..image_index import ImageIndex
from ..label_geometry import UNKNOWN_IMAGE_SIZE, validate_keypoints_declared

CHUNK_BYTES = 2**18  # Decoded results need several times the memory of their JSON, so they are decoded in chunks.
COCO_CATEGORY_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_ENTRY_BOUNDARY = re.compile(rb"\}\s*,\s*\{")
_EXPECTED = "a list of results, each with image_id, category_id, a bbox and a score"
_FIELD_BY_GEOMETRY = {Geometry.MASK: "segmentation", Geometry.OBB: "poly", Geometry.KEYPOINTS: "keypoints"}
_DATASET_IDS = "the dataset's category ids"
_ZERO_BASED = "0-based class indices"
_CLASS_MAP_HINT = "Map each id to a class in detgate_class_map, with lines such as `1 = bolt`."

type _IdKey = CocoId | tuple[CocoId, str | int | None]


class _BoxResult(msgspec.Struct, gc=False):
    image_id: CocoId
    category_id: CocoId
    score: float
    bbox: tuple[float, float, float, float] = MISSING_BOX
    file_name: str | None = None
    category_name: str | int | None = None  # Written by SAHI, whose category ids are those of the model.


class _ShapeResult(_BoxResult, gc=False):
    bbox: tuple[float, ...] = MISSING_BOX  # type: ignore[assignment]
    segmentation: dict[str, object] | Polygons | None = None
    keypoints: list[float] | None = None
    poly: list[float] | None = None


class _ResultsDocument(msgspec.Struct):
    annotations: msgspec.Raw
    images: list[CocoImage] = []
    categories: list[CocoCategory] = []


@pause_garbage_collection()
def read_coco_results(path: Path, dataset: Dataset, geometry: Geometry, class_map: Mapping[str, object]) -> Predictions:
    data, document = read_json_bytes(path), _ResultsDocument(msgspec.Raw())
    if not re.match(rb"\s*\[", data):
        document = decode_json(path, data, _ResultsDocument, _EXPECTED)
        data = bytes(document.annotations)
    if re.search(rb'"keypoints"\s*:\s*\[\s*[^\s\]]', data[: 2**20]):
        validate_keypoints_declared(dataset)
    has_boxes = re.search(rb'"bbox"\s*:\s*\[\s*[^\s\]]', data[: 2**20]) or b'"score"' not in data
    schema = list[_BoxResult] if geometry is Geometry.BOX and has_boxes else list[_ShapeResult]
    images, categories = _IdColumn("image_id", "file_name"), _IdColumn("category_id", "category_name")
    shape_column, score_chunks, box_chunks = _ShapeColumn(path, dataset, geometry), [], []
    for results in _iter_chunks(path, data, schema):
        boxes = [result.bbox for result in results]
        if results and isinstance(results[0], _ShapeResult):
            shape_column.add(results)
            boxes = [box if len(box) == 4 else MISSING_BOX for box in boxes]
        images.add(results)
        categories.add(results)
        score_chunks.append(np.array([result.score for result in results], np.float64))
        box_chunks.append(pack_float_rows(boxes, 4))
    del data  # Reduces peak memory.
    scores, xywh, resolver = _flush_chunks(score_chunks), _flush_chunks(box_chunks), _IdResolver(path, dataset)
    image_indices = resolver.resolve_images(images, document.images, _has_yolo_val_rounding(scores, xywh))
    image_indices, codes = image_indices[_flush_chunks(images.chunks)], _flush_chunks(categories.chunks)
    keep_area = not np.isnan(xywh[:, 0]).any()  # pycocotools uses the area of a mask's bbox if it has one.
    shapes = shape_column.build(image_indices, xywh)
    _validate_values(path, image_indices, scores, xywh)
    area = xywh[:, 2] * xywh[:, 3]
    detections = Detections(image_indices, codes, convert_xywh_to_xyxy(xywh), area, area, None, scores)
    detections = get_shape_codec(geometry).attach(detections, shapes, keep_area).sort_by_image()

    if document.categories:
        ids, names = categories.ids, [str(category.name) for category in document.categories]
        class_indices = find_id_indices(ids, [category.id for category in document.categories])
        unknown_ids = [f"category_id {ids[code]}" for code in np.flatnonzero(class_indices < 0)]
        raise_if_any(unknown_ids, f"{path} uses categories that it does not list", "Add them to its `categories`.")
        info = DetectorInfo(geometry=geometry, names=names, engine="predictions")
        return Predictions(replace(detections, cls=class_indices[detections.cls]), list(names), info)
    classes = list(resolver.resolve_categories(categories, class_map))
    return Predictions(detections, classes, DetectorInfo(geometry=geometry, engine="predictions", notes=resolver.notes))


class _IdColumn:
    """A column of ids, stored as consecutive codes. If the first result has a name, names are part of the keys."""

    def __init__(self, id_field: str, name_field: str) -> None:
        self._id_field, self._name_field = id_field, name_field
        self._get_key: Callable[[_BoxResult], _IdKey] = attrgetter(id_field)
        self._codes = defaultdict[_IdKey, int](count().__next__)
        self.chunks: list[IndexArray] = []  # Codes, which index `ids` and `names`.

    def add(self, results: Sequence[_BoxResult]) -> None:
        if results and not self._codes and getattr(results[0], self._name_field) is not None:
            self._get_key = attrgetter(self._id_field, self._name_field)
        self.chunks.append(np.fromiter(map(self._codes.__getitem__, map(self._get_key, results)), np.int32))

    @property
    def ids(self) -> list[CocoId]:
        return [key[0] if isinstance(key, tuple) else key for key in self._codes]

    @property
    def names(self) -> list[str | int | None]:
        """The name of each of `ids`, or an empty list if the results have no names."""
        return [key[1] for key in self._codes if isinstance(key, tuple)]


class _ShapeColumn:
    """A column of masks, corners or keypoints. If boxes are evaluated, the shapes only replace a missing bbox."""

    def __init__(self, path: Path, dataset: Dataset, geometry: Geometry) -> None:
        self._path, self._dataset, self._geometry, self._value_count = path, dataset, geometry, 0
        is_box = geometry is Geometry.BOX
        self._hint = "Add a bbox to each result." if is_box else "Correct them, or set detgate_geometry=box."
        self._chunks: list[ShapeArray] = []

    def add(self, results: Sequence[_BoxResult]) -> None:
        if self._geometry is Geometry.BOX:
            present = (geometry for geometry, field in _FIELD_BY_GEOMETRY.items() if getattr(results[0], field))
            self._geometry = next(present, Geometry.MASK)
        values = list(map(attrgetter(_FIELD_BY_GEOMETRY[self._geometry]), results))
        if not all(values):
            raise self._create_error("the field is missing or empty")
        self._chunks.append(to_object_array(values) if self._geometry is Geometry.MASK else self._parse_points(values))

    def build(self, image_indices: IndexArray, xywh: FloatArray) -> ShapeArray | None:
        """Return the shapes, and write their bounds to the rows of `xywh` that are missing."""
        if not self._chunks:
            return None
        shapes, is_missing = np.concatenate(self._chunks), np.isnan(xywh[:, 0])
        if self._geometry is Geometry.MASK:
            from ...structures.geometry import masks

            widths, heights = self._dataset.sizes[image_indices].T.tolist()
            if 0 in widths or 0 in heights:
                raise self._create_error(UNKNOWN_IMAGE_SIZE)
            try:
                shapes = to_object_array(list(map(masks.encode_segmentation, shapes, heights, widths, strict=True)))
            except (ValueError, TypeError, KeyError, OverflowError) as error:
                raise self._create_error(error) from None
        if is_missing.any():
            bounds = (masks.compute_bounds if self._geometry is Geometry.MASK else compute_bounds)(shapes[is_missing])
            xywh[is_missing] = np.hstack([bounds[:, :2], bounds[:, 2:] - bounds[:, :2]])
        return shapes

    def _parse_points(self, rows: list[list[float]]) -> FloatArray:
        is_obb = self._geometry is Geometry.OBB
        value_count = self._value_count = 8 if is_obb else self._value_count or len(rows[0])
        # With `kpt_shape: [n, 2]`, `yolo val` writes x and y without a visibility.
        dimensions = 2 if is_obb or (value_count % 2 == 0 and value_count == 2 * self._dataset.keypoint_count) else 3
        if set(map(len, rows)) != {value_count} or value_count % dimensions:
            raise self._create_error("they have the wrong number of values")
        points = pack_float_rows(rows, value_count).reshape(len(rows), -1, dimensions)[..., :2].copy()
        if not np.abs(points).max() < MAX_COORDINATE:
            raise self._create_error("a coordinate is not finite")
        return points

    def _create_error(self, reason: object) -> DetgateError:
        field = _FIELD_BY_GEOMETRY[self._geometry]
        return DetgateError(f"Some results in {self._path} have no usable {field}: {reason}. {self._hint}")


@dataclass
class _IdResolver:
    """A lookup of the ids of `path` in `dataset`. Resolve images first, because their ids show which tool wrote it."""

    path: Path
    dataset: Dataset
    uses_stems: bool = False  # The file does not use the labels' image ids, so it may not use their category ids.
    is_from_yolo_val: bool = False  # Detectable only for recent versions, which write both a stem and a file name.
    notes: tuple[str, ...] = ()

    def resolve_images(self, images: _IdColumn, listed_images: list[CocoImage], could_be_yolo_val: bool) -> IndexArray:
        """Return the index in the dataset of each of `images.ids`, which are the labels' image ids or file stems."""
        ids = images.ids
        if file_names := images.names:
            pairs = list(zip(ids, file_names, strict=True))
            are_stems = (str(image_id).lstrip("0") == get_stem(str(name)).lstrip("0") for image_id, name in pairs)
            self.uses_stems = self.is_from_yolo_val = all(are_stems)
            return self._find_by_name([name or image_id for image_id, name in pairs])
        if name_by_id := {str(image.id): image.file_name for image in listed_images if image.file_name}:
            return self._find_by_name([name_by_id.get(str(image_id), image_id) for image_id in ids])
        indices = find_id_indices(ids, self.dataset.image_ids)
        if (indices < 0).any():
            self.uses_stems = True
            return self._find_by_name(ids, indices)
        if could_be_yolo_val:
            self._validate_ids_are_not_stems(ids, indices)
        return indices

    def resolve_categories(self, categories: _IdColumn, class_map: Mapping[str, object]) -> Sequence[str | int]:
        """Return the class name or index of each of `categories.ids`. All numberings that fit the ids must agree."""
        dataset, ids = self.dataset, list(map(str, categories.ids))
        if all(text in class_map for text in ids):
            return ids
        # SAHI repeats the id as the name if the model has no names.
        names = [] if None in categories.names else list(map(str, categories.names))
        if names and dataset.has_class_names and (names != ids or set(names) <= set(dataset.names)):
            return names
        if not dataset.names:  # An unlabeled dataset has no classes to compare with.
            first_id = 1 if self.is_from_yolo_val and "0" not in ids else 0
            return [int(text) - first_id if text.isdecimal() else text for text in ids]
        # SAHI's ids are those of the model, which start at 0.
        sahi_numberings = {_DATASET_IDS: dataset.category_ids, _ZERO_BASED: range(len(dataset.names))}
        numberings, matches = sahi_numberings if names else self._list_numberings(ids), {}
        for description, known_ids in numberings.items():
            index_by_id = {str(known_id): index for index, known_id in enumerate(known_ids)}
            if index_by_id.keys() >= set(ids):
                matches[description] = [index_by_id[text] for text in ids]
        if not matches:
            if all(isinstance(category_id, str) and not category_id.isdecimal() for category_id in categories.ids):
                return ids
            description, known_ids = next(iter(numberings.items()))
            unknown_ids = format_list(sorted(set(ids) - set(map(str, known_ids))))
            problem = f"{self.path} has category ids that the dataset does not have (read as {description})"
            raise DetgateError(f"{problem}: {unknown_ids}. {_CLASS_MAP_HINT}")
        description, classes = next(iter(matches.items()))
        if any(other_classes != classes for other_classes in matches.values()):
            sorted_ids, choices = format_list(sorted(ids, key=lambda text: (len(text), text))), " or ".join(matches)
            raise DetgateError(f"The category ids in {self.path} ({sorted_ids}) could be {choices}. {_CLASS_MAP_HINT}")
        if self.uses_stems:
            self.notes = (f"The category ids in {self.path.name} were read as {description}.",)
        return classes

    def _find_by_name(self, names: Sequence[CocoId], indices_by_id: IndexArray | None = None) -> IndexArray:
        index = ImageIndex(self.dataset.image_names, self.dataset.paths)
        indices = index.find_all(names)
        if indices_by_id is not None and (indices_by_id >= 0).sum() > (indices >= 0).sum():
            indices = indices_by_id  # Report the unknown images of the interpretation that matches more.
        unknown_images = [f"image {names[row]}" for row in np.flatnonzero(indices < 0).tolist()]
        raise_if_any(unknown_images, f"Some predictions in {self.path} match no image", index.hint)
        return indices

    def _validate_ids_are_not_stems(self, ids: Sequence[CocoId], indices: IndexArray) -> None:
        """Raise if `ids` are also stems of other images: older `yolo val` writes the id 1 for 000001.jpg."""
        names, id_stems = self.dataset.image_names, [str(image_id).lstrip("0") for image_id in ids]
        stems = [get_stem(name).lstrip("0") for name in names]
        name_by_stem = dict(zip(stems, names, strict=True))
        if not name_by_stem.keys() >= set(id_stems):
            return
        for image_id, stem, index in zip(ids, id_stems, indices.tolist(), strict=True):
            if stems[index] != stem:
                raise DetgateError(
                    f"The image ids in {self.path} could be the labels' ids, or file stems as older `yolo val` writes "
                    f"them: {image_id} could mean {names[index]} or {name_by_stem[stem]}. "
                    "Add `file_name` to each result, as newer versions do."
                )

    def _list_numberings(self, ids: list[str]) -> dict[str, Sequence[CocoId]]:
        """Return the id of each dataset class in every numbering that the file could use, keyed by a description."""
        category_ids, class_count = self.dataset.category_ids, len(self.dataset.names)
        if category_ids and not self.uses_stems:
            return {_DATASET_IDS: category_ids}
        numberings: dict[str, Sequence[CocoId]] = {"1-based class indices": range(1, class_count + 1)}
        # Every version of `yolo val` that writes file names counts from 1. It uses COCO's ids only for COCO itself.
        if not self.is_from_yolo_val or "0" in ids:
            numberings[_ZERO_BASED] = range(class_count)
        if class_count == len(COCO_CATEGORY_IDS) and self.dataset.names[0] == "person":
            numberings["COCO's category ids"] = COCO_CATEGORY_IDS
        if category_ids and not (self.is_from_yolo_val and set(ids) <= set(map(str, range(1, class_count + 1)))):
            numberings[_DATASET_IDS] = category_ids
        return numberings


def _iter_chunks(path: Path, data: bytes, schema: type[Sequence[_BoxResult]]) -> Iterator[Sequence[_BoxResult]]:
    view = memoryview(data)
    start, decoded_count, chunk_bytes = data.find(b"[") + 1, 0, CHUNK_BYTES
    while start and (boundary := _ENTRY_BOUNDARY.search(data, start + chunk_bytes)):
        try:
            results = get_json_decoder(schema).decode(b"".join((b"[", view[start : boundary.start() + 1], b"]")))
        except DECODE_ERRORS:  # A boundary inside an entry always fails to parse, so retry with a larger chunk.
            chunk_bytes = 2 * (boundary.end() - start)
            continue
        yield results
        start, decoded_count, chunk_bytes = boundary.end() - 1, decoded_count + len(results), CHUNK_BYTES
    expected = f"{_EXPECTED} (positions are relative to entry {decoded_count:,})" if decoded_count else _EXPECTED
    yield decode_json(path, b"".join((b"[", view[start:])) if start else data, schema, expected)


def _flush_chunks[T: np.generic](chunks: list[NDArray[T]]) -> NDArray[T]:
    """Concatenate and clear `chunks`, so that only one column at a time is in memory twice."""
    column = np.concatenate(chunks)
    chunks.clear()
    return column


def _has_yolo_val_rounding(scores: FloatArray, xywh: FloatArray) -> bool:
    """Return whether `scores` have five decimals and `xywh` has three, as `yolo val` writes them."""
    scores, xywh = scores[:1000], np.nan_to_num(xywh[:1000]).clip(-MAX_COORDINATE, MAX_COORDINATE)
    return np.allclose(scores, scores.clip(0, 1).round(5), 0, 1e-12) and np.allclose(xywh, xywh.round(3), 0, 1e-9)


def _validate_values(path: Path, image_indices: IndexArray, scores: FloatArray, xywh: FloatArray) -> None:
    is_invalid = (xywh[:, 2] < 0) | (xywh[:, 3] < 0) | (scores < 0) | ~(scores <= 1)
    if len(xywh) and not -MAX_COORDINATE < xywh.min() <= xywh.max() < MAX_COORDINATE:  # Faster than a check by row.
        is_invalid |= ~(np.abs(xywh) < MAX_COORDINATE).all(axis=1)
    rows = np.flatnonzero(is_invalid)[:1000]
    problems = [f"entry {row}: score {scores[row]:g}, bbox {xywh[row].tolist()}" for row in rows]
    hint = "A score must be from 0 to 1, and a bbox must be [x, y, width, height]."
    raise_if_any(problems, f"{path} has invalid results", hint)
    if np.bincount(image_indices, minlength=1).max() > MAX_BOXES_PER_IMAGE:
        raise create_box_limit_error(str(path))
