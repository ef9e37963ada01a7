"""What every source of detections returns, and its serialization. Deserializing never uses pickle."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from .arrays import FloatArray, IndexArray, ObjectArray, ShapeArray, to_object_array
from .columns import Detections
from .geometry import Geometry
from .geometry.shapes import get_shape_codec

MIN_SCORE = 0.001  # Detections are collected down to this score, so that mAP and any `conf` need only one pass.


class ImageDetections(NamedTuple):
    classes: IndexArray | ObjectArray  # Indices, or objects that are names or indices.
    scores: FloatArray
    boxes: FloatArray
    shapes: ShapeArray | None = None

    def serialize(self) -> bytes:
        return _serialize_columns(self)

    @staticmethod
    def deserialize(data: bytes) -> ImageDetections:
        return ImageDetections(*_deserialize_columns(data))


NO_DETECTIONS = ImageDetections(np.zeros(0, int), np.zeros(0), np.zeros((0, 4)))


class DetectorInfo(msgspec.Struct, kw_only=True, frozen=True):
    geometry: Geometry
    names: list[str] | None = None  # All of its classes, if it declares them.
    engine: str = ""
    min_score: float = 0.0  # The score threshold that the plugin runs it with.
    own_threshold: float | None = None  # The one that it applies itself, or 0. None if only its scores can show it.
    max_det: int | None = None
    fixed_shape: list[int] | None = None  # The size that every image is padded to, as in a fixed-shape export.
    input_size: list[int] | None = None  # The height and width that images are resized to fit.
    is_single_class: bool = False  # It was trained with all classes merged into one.
    is_pose: bool = False  # It returns keypoints, whichever geometry is evaluated.
    is_cacheable: bool = False
    # The reason for each predict() argument that it ignores. None if it is not an Ultralytics model.
    ignored_arguments: dict[str, str] | None = None
    notes: tuple[str, ...] = ()


class Predictions(NamedTuple):
    """A model's detections on a whole dataset, before its classes are mapped to those of the dataset."""

    detections: Detections  # `cls` indexes `classes`.
    classes: list[str | int]  # An integer is the index of a dataset class.
    info: DetectorInfo

    def serialize(self) -> bytes:
        return msgspec.msgpack.encode([_serialize_columns(vars(self.detections).values()), self.classes, self.info])

    @staticmethod
    def deserialize(data: bytes) -> Predictions:
        columns, classes, info = msgspec.msgpack.decode(data, type=tuple[bytes, list[str | int], DetectorInfo])
        return Predictions(Detections(*_deserialize_columns(columns)), classes, info)


def concatenate_images(image_detections: Sequence[ImageDetections], info: DetectorInfo) -> Predictions:
    image_indices = np.repeat(np.arange(len(image_detections)), [len(image.scores) for image in image_detections])
    non_empty = [image for image in image_detections if len(image.scores)] or [NO_DETECTIONS]
    codes = np.concatenate([image.classes for image in non_empty])
    scores = np.concatenate([image.scores for image in non_empty])
    boxes = np.concatenate([image.boxes for image in non_empty])
    classes: list[str | int] = list(info.names or [])
    if not np.issubdtype(codes.dtype, np.number):
        classes = list(dict.fromkeys([*classes, *codes]))
        code_by_class = {name: code for code, name in enumerate(classes)}
        codes = np.array([code_by_class[name] for name in codes], int)
    elif not classes:
        used_indices, codes = np.unique(codes, return_inverse=True)
        classes = used_indices.tolist()
    detections = Detections.from_boxes(image_indices, codes, scores, boxes)
    if shapes := [image.shapes for image in non_empty if image.shapes is not None]:
        detections = get_shape_codec(info.geometry).attach(detections, np.concatenate(shapes))
    return Predictions(detections, classes, info)


def _serialize_columns(columns: Iterable[NDArray[np.generic] | None]) -> bytes:
    def serialize(column: NDArray[np.generic]) -> tuple[str, Sequence[int], object]:
        return column.dtype.str, column.shape, column.tolist() if column.dtype.hasobject else column.tobytes()

    return msgspec.msgpack.encode([None if column is None else serialize(column) for column in columns])


def _deserialize_columns(data: bytes) -> list[Any]:
    def deserialize(dtype: str, shape: list[int], content: bytes | list[object]) -> NDArray[np.generic]:
        return to_object_array(content) if isinstance(content, list) else np.frombuffer(content, dtype).reshape(shape)

    return [None if column is None else deserialize(*column) for column in msgspec.msgpack.decode(data)]
