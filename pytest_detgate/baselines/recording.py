"""The conversion of an evaluation to a baseline entry, and of the stored rows back to detections and labels.

Current detections are rounded in the same way before a comparison, so a model never differs from its own entry.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import Annotated, Any

import msgspec
import numpy as np

from ..conditions import BuiltInCondition
from ..datasets.dataset import Dataset
from ..evaluation.evaluation import Evaluation
from ..inference.model_file import ModelFile
from ..metrics.view import MetricView
from ..structures.arrays import BoolArray, FloatArray, IndexArray
from ..structures.columns import Detections, Labels, Objects
from ..structures.geometry import Geometry
from ..structures.geometry.shapes import get_shape_codec, round_pixels
from ..utils.formatting import escape_control_characters, format_function, format_number
from ..utils.garbage_collection import pause_garbage_collection
from .schema import BaselineEntry, ClassStatistics, EntryKey, Fraction, ImageRecord

DEFAULT_MIN_SCORE = 0.05  # Detections are recorded down to this score, or to conf if that is lower.
_RECORDED_SETTINGS = ("class_map", "imgsz", "match_iou", "nms_iou", "predict_args")
SCORE_SCALE = 100_000  # Scores have five decimals.
IMAGE_BATCH_SIZE = 256  # Rows take ten times more memory as Python objects than in an array.

_ClassIndex = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_DETECTION_FIELDS = (_ClassIndex, Fraction, float, float, float, float)  # Class, score and box. A shape may follow.
_LABEL_FIELDS = (_ClassIndex, int, int, int)  # Class, center and area.


def record_entry(evaluation: Evaluation, key: EntryKey, chosen_by_flag: bool = False) -> BaselineEntry:
    view, info, geometry = evaluation.view, evaluation.view.info, Geometry(key.geometry)
    min_score = max(min(info.operating_point.min_conf, DEFAULT_MIN_SCORE), info.min_score)
    detections = quantize_detections(evaluation.predictions.detections, min_score, geometry)
    return BaselineEntry(
        key=key,
        model=info.model,
        fingerprint=compute_portable_fingerprint(evaluation),
        settings=_format_settings(evaluation),
        conf=info.operating_point.conf,
        class_conf={view.class_names[cls]: conf for cls, conf in info.operating_point.class_conf},
        min_score=min_score,
        cut_at_conf=info.is_filtered_at_conf,
        chosen_by_flag=chosen_by_flag,
        dataset_classes=list(view.class_names),
        classes=list(evaluation.class_mapping.target_names),
        statistics=compute_statistics(view),
        images=_serialize_images(evaluation.dataset, detections, quantize_labels(view.full_table.labels), geometry),
    )


def compute_statistics(view: MetricView) -> dict[str, ClassStatistics]:
    counts = view.compute_class_counts(view.info.operating_point)
    rows, ap = np.column_stack([counts.tp + counts.fn, counts.tp + counts.fp, counts.tp]), view.compute_ap(None)
    return {
        view.class_names[cls]: ClassStatistics(labels, detections, tp, round(float(ap[cls]), 4) if labels else None)
        for cls, (labels, detections, tp) in enumerate(rows.tolist())
        if labels or detections
    }


def compute_portable_fingerprint(evaluation: Evaluation) -> dict[str, object] | None:
    """Return what determines the detections on any machine, or None if they depend on the user's code."""
    model, has_custom_condition = evaluation.model, not isinstance(evaluation.condition, BuiltInCondition | None)
    runs_user_code = not isinstance(model.source, ModelFile) or model.postprocess or has_custom_condition
    if evaluation.detector is None or runs_user_code or not evaluation.predictions.info.is_cacheable:
        return None
    fingerprint = evaluation.detector.compute_fingerprint()
    if fingerprint is None:
        return None
    versions = {
        package.removesuffix("-headless").removesuffix("-gpu"): version.partition("+")[0]
        for package, version in fingerprint.get("versions", {}).items()
    }
    # The round trip makes it comparable with a fingerprint that was read from the file.
    return dict(msgspec.json.decode(msgspec.json.encode({**fingerprint, "versions": versions}, enc_hook=repr)))


def quantize_detections(
    detections: Detections, min_score: float, geometry: Geometry, mask: BoolArray | bool = True
) -> Detections:
    """Return the `detections` in `mask` that score above `min_score`, rounded and ordered as a baseline stores them."""
    scores = _round_scores_up(detections.score)
    rows = np.flatnonzero(mask & (scores > min_score))
    rows = rows[np.lexsort((-detections.score[rows], detections.image[rows]))]
    boxes = round_pixels(detections.boxes[rows])
    quantized = Detections.from_boxes(detections.image[rows], detections.cls[rows], scores[rows], boxes)
    if detections.shapes is None:
        return quantized
    codec = get_shape_codec(geometry)
    return codec.attach(quantized, codec.round(detections.shapes[rows]))


def select_low_scores(detections: Detections, min_score: float, mask: BoolArray) -> Detections:
    """Return the rows of `mask` that `quantize_detections` drops. They distinguish "low score" from "not seen"."""
    scores = _round_scores_up(detections.score)
    return replace(detections, score=scores).take(mask & (scores <= min_score))


def quantize_labels(labels: Labels) -> Labels:
    """Reduce the labels that are not ignored to an integer center and area, which determine their slices."""
    labels = labels.take(~labels.ignored)
    centers = np.rint((labels.boxes[:, :2] + labels.boxes[:, 2:]) / 2)
    return replace(Labels.from_boxes(labels.image, labels.cls, np.tile(centers, 2)), area=np.rint(labels.area))


def serialize_detections(detections: Detections, image_count: int, geometry: Geometry) -> Iterator[msgspec.Raw]:
    """Yield the rows of each image. `detections` must be quantized."""
    return _encode_rows(detections, [detections.cls, detections.score, *detections.boxes.T], image_count, geometry)


def deserialize_detections(images: Sequence[ImageRecord], geometry: Geometry) -> Detections:
    """Return the detections of `images`. `image` indexes `images`, and `cls` indexes the entry's `classes`."""
    codec = get_shape_codec(geometry)
    image, numbers, shapes = _decode_rows([image.detections for image in images], _DETECTION_FIELDS, codec.stored_type)
    detections = Detections.from_boxes(image, numbers[:, 0], numbers[:, 1].copy(), numbers[:, 2:].copy())
    if not shapes:
        return detections
    image_sizes = ((images[index].height, images[index].width) for index in image.tolist())
    return codec.attach(detections, codec.deserialize(shapes, image_sizes))


def deserialize_labels(images: Sequence[ImageRecord]) -> Labels:
    """Return the labels of `images`. `image` indexes `images`, and `cls` indexes the entry's `dataset_classes`."""
    image, numbers, _ = _decode_rows([record.labels for record in images], _LABEL_FIELDS, None)
    return replace(Labels.from_boxes(image, numbers[:, 0], np.tile(numbers[:, 1:3], 2)), area=numbers[:, 3])


def _round_scores_up(scores: FloatArray) -> FloatArray:
    """Round up, which preserves the result of `score > conf` for any conf with up to five decimals."""
    steps: FloatArray = np.rint(scores.astype(float) * SCORE_SCALE)
    steps += scores > (steps / SCORE_SCALE).astype(scores.dtype)
    return steps / SCORE_SCALE


def _serialize_images(
    dataset: Dataset, detections: Detections, labels: Labels, geometry: Geometry
) -> list[ImageRecord]:
    label_columns = np.vstack([labels.cls, labels.boxes[:, :2].T, labels.area]).astype(np.int64)
    label_rows = _encode_rows(labels, [*label_columns], len(dataset), geometry)
    detection_rows = serialize_detections(detections, len(dataset), geometry)
    widths, heights = dataset.sizes.T.tolist()
    fields = dataset.image_names, dataset.hashes, widths, heights, detection_rows, label_rows
    with pause_garbage_collection():
        return list(map(ImageRecord, *fields, strict=True))


def _encode_rows(
    objects: Objects, columns: Sequence[IndexArray | FloatArray], image_count: int, geometry: Geometry
) -> Iterator[msgspec.Raw]:
    starts = np.searchsorted(objects.image, np.arange(image_count + 1))
    for batch_start in range(0, image_count, IMAGE_BATCH_SIZE):
        bounds = starts[batch_start : batch_start + IMAGE_BATCH_SIZE + 1]
        values = [column[bounds[0] : bounds[-1]].tolist() for column in columns]
        if objects.shapes is not None:
            values.append(get_shape_codec(geometry).serialize(objects.shapes[bounds[0] : bounds[-1]]))
        rows = list(zip(*values, strict=True))
        for start, stop in pairwise((bounds - bounds[0]).tolist()):
            yield msgspec.Raw(msgspec.json.encode(rows[start:stop]))


def _decode_rows(
    arrays: list[msgspec.Raw], number_types: tuple[object, ...], shape_type: object
) -> tuple[IndexArray, FloatArray, list[object]]:
    """Return the image index, the numbers and the shape of each row. There are no shapes if `shape_type` is None."""
    width = len(number_types)
    field_types = number_types if shape_type is None else (*number_types, shape_type)
    decoder: msgspec.json.Decoder[list[tuple[Any, ...]]] = msgspec.json.Decoder(list[tuple[field_types]])  # type: ignore[valid-type]
    row_counts: list[int] = []
    shapes: list[object] = []
    numbers = [np.zeros(0)]
    with pause_garbage_collection():
        for batch_start in range(0, len(arrays), IMAGE_BATCH_SIZE):
            rows_by_image = list(map(decoder.decode, arrays[batch_start : batch_start + IMAGE_BATCH_SIZE]))
            row_counts += map(len, rows_by_image)
            rows = list(chain.from_iterable(rows_by_image))
            if shape_type is not None:
                shapes += [row[width] for row in rows]
                rows = [row[:width] for row in rows]
            numbers.append(np.fromiter(chain.from_iterable(rows), float, len(rows) * width))
    return np.repeat(np.arange(len(arrays)), row_counts), np.concatenate(numbers).reshape(-1, width), shapes


def _format_settings(evaluation: Evaluation) -> dict[str, str]:
    model = evaluation.model
    values = {name: getattr(model.settings, name) for name in _RECORDED_SETTINGS}
    settings = {name: _format_setting(value) for name, value in values.items() if value not in (None, {})}
    if model.postprocess:
        settings["postprocess"] = format_function(model.postprocess)
    return settings


def _format_setting(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} = {_format_setting(item)}" for name, item in sorted(value.items()))
    if isinstance(value, tuple):
        return ", ".join(map(_format_setting, value))
    return format_number(value) if isinstance(value, float) else escape_control_characters(str(value))
