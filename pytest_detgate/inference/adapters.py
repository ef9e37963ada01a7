"""Conversion of a detector's return value to validated arrays. Other libraries' types are duck-typed, not imported."""

import re
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..datasets.formats.parsed_dataset import MAX_BOXES_PER_IMAGE
from ..errors import DetgateError
from ..structures.arrays import FloatArray, ShapeArray, to_object_array
from ..structures.geometry import Geometry
from ..structures.geometry.boxes import compute_bounds
from ..structures.predictions import NO_DETECTIONS, ImageDetections

type ImageShape = tuple[int, int]  # Height and width.
type _Columns = tuple[object, object, object, Iterable[object] | None]  # Classes, scores, boxes and shapes.

_ACCEPTED_OUTPUTS_HINT = (
    "Return [(cls, score, (x1, y1, x2, y2)), ...] in pixels, Ultralytics Results, supervision Detections, "
    'a SAHI PredictionResult, or a {"boxes", "scores", "labels"} dict.'
)


class InvalidOutputError(ValueError):
    """An unusable return value. The message completes the sentence "The detector returned ..."."""


@contextmanager
def wrap_user_errors(subject: str, image_name: str) -> Iterator[None]:
    """Convert any exception from user code, even a skip or an exit, to an error that names `image_name`."""
    try:
        yield
    except InvalidOutputError as error:
        raise DetgateError(f"{subject} returned {error} for {image_name}. {_ACCEPTED_OUTPUTS_HINT}") from None
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        # pytest-timeout raises from a signal handler, so the code that it interrupts is not at fault.
        if "pytest_timeout" in (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise
        package_directory, frames = str(Path(__file__).parents[1]), traceback.extract_tb(error.__traceback__)[1:]
        user_frames = [frame for frame in frames if not frame.filename.startswith(package_directory)]
        locations = "".join(f"\n  {frame.filename}:{frame.lineno}: {frame.line}" for frame in user_frames[-4:])
        raise DetgateError(
            f"{subject} raised {type(error).__name__} on {image_name}: {error}{locations}\n"
            "It must succeed on every image."
        ) from error


def parse_class_names(names: Mapping[int, object] | Iterable[object] | None) -> dict[int, str] | None:
    """Return `names` by index, or None if they are placeholders such as "class0" or "LABEL_0"."""
    pairs = names.items() if isinstance(names, Mapping) else enumerate([] if names is None else names)
    names_by_index = {int(index): str(name) for index, name in pairs}
    are_placeholders = all(re.fullmatch(rf"(class_?|LABEL_){index}", name) for index, name in names_by_index.items())
    return None if are_placeholders else names_by_index


def extract_class_names(output: object) -> dict[int, str] | None:
    result = _unwrap_batch(output)
    return parse_class_names(result.names) if _is_ultralytics_results(result) else None


def convert_output(
    output: object, geometry: Geometry, image_shape: ImageShape, names: dict[int, str] | None
) -> ImageDetections:
    """Convert any supported `output` for one image. Class indices are replaced by `names`, if given."""
    result = _unwrap_batch(output)
    if _is_ultralytics_results(result):
        detections = convert_ultralytics_results(result, geometry)
    else:
        detections = _convert_columns(_extract_columns(result, geometry), geometry, image_shape)
    if detections.classes.ndim != 1:
        raise InvalidOutputError(f"classes of shape {detections.classes.shape}")
    classes = to_object_array([_parse_class(value, names) for value in detections.classes.tolist()])
    return validate_detections(detections._replace(classes=classes))


def validate_detections(detections: ImageDetections) -> ImageDetections:
    count, (_, scores, boxes, shapes) = len(detections.classes), detections
    if scores.shape != (count,) or boxes.shape != (count, 4):
        raise InvalidOutputError(f"{count} classes, scores of shape {scores.shape} and boxes of shape {boxes.shape}")
    if count > MAX_BOXES_PER_IMAGE:
        raise InvalidOutputError(f"{count:,} detections, over the limit of {MAX_BOXES_PER_IMAGE:,}")
    if shapes is not None and len(shapes) != count:
        raise InvalidOutputError(f"{len(shapes)} shapes for {count} detections")
    numeric_columns = [column for column in (scores, boxes, shapes) if column is not None and column.dtype.kind == "f"]
    if not all(np.isfinite(column).all() for column in numeric_columns):
        raise InvalidOutputError("NaN or infinity")
    if count and not 0 <= scores.min() <= scores.max() <= 1:
        raise InvalidOutputError(f"scores from {scores.min():g} to {scores.max():g}, outside 0 to 1")
    if (is_inverted := boxes[:, 2:] < boxes[:, :2]).any():
        box = tuple(boxes[is_inverted.any(axis=1)][0].tolist())
        raise InvalidOutputError(f"the box {box}, which has x2 < x1 or y2 < y1 (is it x, y, width, height?)")
    return detections


def convert_ultralytics_results(results: Any, geometry: Geometry) -> ImageDetections:
    if results.obb is None and results.boxes is None:
        raise InvalidOutputError("Results without boxes, as a classifier does")
    shapes: ShapeArray | None = None
    if results.obb is not None:
        rows, shapes = _to_float_array(results.obb.data), _to_float_array(results.obb.xyxyxyxy)
        boxes = compute_bounds(shapes)
    else:
        rows = _to_float_array(results.boxes.data)
        boxes = rows[:, :4]
    if not np.isfinite(rows).all():
        raise InvalidOutputError("NaN or infinity")
    if geometry is Geometry.MASK and results.masks is not None:
        from .letterbox import encode_result_masks

        shapes = to_object_array(encode_result_masks(results.masks, results.orig_shape))
    elif geometry is Geometry.KEYPOINTS and results.keypoints is not None:
        shapes = _to_float_array(results.keypoints.data)[..., :2]
    elif geometry is not Geometry.OBB:
        shapes = None
    # A box that lies entirely in the padding is clipped to zero area, and a poorly trained head gives negative sizes.
    boxes = np.hstack([boxes[:, :2], np.maximum(boxes[:, :2], boxes[:, 2:])])
    return _require_shapes(ImageDetections(rows[:, -1].astype(np.int32), rows[:, -2].copy(), boxes, shapes), geometry)


def _unwrap_batch(output: object) -> Any:
    """Unwrap the list with one result for each image that Ultralytics, torchvision and Transformers return."""
    result = output[0] if isinstance(output, list | tuple) and len(output) == 1 else None
    return result if _is_ultralytics_results(result) or hasattr(result, "keys") else output


def _is_ultralytics_results(value: object) -> bool:
    return hasattr(value, "orig_shape") and hasattr(value, "obb")


def _extract_columns(result: Any, geometry: Geometry) -> _Columns:
    if hasattr(result, "xyxy") and hasattr(result, "class_id"):
        return _extract_supervision_columns(result, geometry) if len(result) else ((), (), (), None)
    if hasattr(result, "object_prediction_list"):
        return _extract_sahi_columns(result.object_prediction_list, geometry)
    if isinstance(result, Mapping):
        if missing_keys := [key for key in ("boxes", "scores", "labels") if key not in result]:
            raise InvalidOutputError(f"a dict without {' or '.join(map(repr, missing_keys))}")
        shape_key = {Geometry.MASK: "masks", Geometry.OBB: "corners"}.get(geometry, geometry.value)
        return result["labels"], result["scores"], result["boxes"], result.get(shape_key)
    if not isinstance(result, list | tuple) and not hasattr(result, "__next__"):
        raise InvalidOutputError("None" if result is None else f"a {type(result).__name__}")
    rows = list(result)  # Each is (class, score, shape), with a box, a mask, corners or keypoints by `geometry`.
    for row in rows:
        if not isinstance(row, list | tuple) or len(row) != 3:
            raise InvalidOutputError(f"the row {repr(row)[:80]}")
    classes, scores, shapes = zip(*rows, strict=True) if rows else ((), (), ())
    return classes, scores, shapes if geometry is Geometry.BOX else None, shapes


def _extract_supervision_columns(result: Any, geometry: Geometry) -> _Columns:
    names, ids = result.data.get("class_name"), result.class_id
    has_names = names is not None and (ids is None or parse_class_names(dict(zip(ids, names, strict=True))))
    classes = names if has_names else ids
    if result.confidence is None or classes is None:
        raise InvalidOutputError("Detections without confidence or class_id")
    shapes = {Geometry.MASK: result.mask, Geometry.OBB: result.data.get("xyxyxyxy")}.get(geometry)
    return classes, result.confidence, result.xyxy, shapes


def _extract_sahi_columns(objects: Sequence[Any], geometry: Geometry) -> _Columns:
    """Read SAHI's `objects`, which store masks and rotated boxes as polygons, and use ids for missing names."""
    categories = [item.category for item in objects]
    has_names = parse_class_names({category.id: category.name for category in categories})
    classes = [item.name if has_names and item.name != str(item.id) else item.id for item in categories]
    shapes: Iterable[object] | None = None
    if geometry is Geometry.MASK and all(item.mask for item in objects):
        shapes = (item.mask.bool_mask for item in objects)
    elif geometry is Geometry.OBB and all(item.mask for item in objects):
        shapes = [np.ravel(item.mask.segmentation[0]) for item in objects]
    return classes, [item.score.value for item in objects], [item.bbox.to_xyxy() for item in objects], shapes


def _convert_columns(columns: _Columns, geometry: Geometry, image_shape: ImageShape) -> ImageDetections:
    raw_classes, scores, boxes, raw_shapes = columns
    classes = to_object_array(raw_classes) if isinstance(raw_classes, list | tuple) else _to_array(raw_classes)
    if not classes.size and not _to_float_array(scores).size:
        return NO_DETECTIONS
    shapes: ShapeArray | None = None
    if raw_shapes is not None and geometry is Geometry.MASK:
        shapes = to_object_array([_encode_mask(_to_array(mask), image_shape) for mask in raw_shapes])
    elif raw_shapes is not None and geometry is not Geometry.BOX:
        shapes = _to_float_array(raw_shapes)
        if geometry is Geometry.OBB and shapes.shape[1:] == (8,):
            shapes = shapes.reshape(-1, 4, 2)
        if shapes.shape[2:] not in ((2,), (3,)) or (geometry is Geometry.OBB and shapes.shape[1:] != (4, 2)):
            raise InvalidOutputError(f"{geometry} shapes of shape {shapes.shape}")
        shapes = shapes[..., :2]
    if boxes is None:  # The boxes of masks are computed when the images are concatenated.
        boxes = np.zeros((len(classes), 4)) if shapes is None or geometry is Geometry.MASK else compute_bounds(shapes)
    return _require_shapes(ImageDetections(classes, _to_float_array(scores), _to_float_array(boxes), shapes), geometry)


def _require_shapes(detections: ImageDetections, geometry: Geometry) -> ImageDetections:
    if geometry is not Geometry.BOX and detections.shapes is None and len(detections.classes):
        raise InvalidOutputError(f"no {geometry} shapes (to evaluate its boxes, set detgate_geometry=box)")
    return detections


def _encode_mask(pixels: NDArray[Any], image_shape: ImageShape) -> object:
    from ..structures.geometry.masks import encode_pixels

    if pixels.shape not in (image_shape, (1, *image_shape)) or not np.isfinite(pixels).all():
        raise InvalidOutputError(f"a mask with NaN or of shape {pixels.shape}, for an image of {image_shape}")
    return encode_pixels(pixels.reshape(image_shape) > 0.5)


def _to_array(values: object) -> NDArray[Any]:
    if hasattr(values, "detach"):
        tensor = values.detach().cpu()
        values = (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
    elif isinstance(values, list | tuple) and values:
        first = values[0][0] if isinstance(values[0], list | tuple) and values[0] else values[0]
        values = [_to_float_array(value) for value in values] if hasattr(first, "detach") else values
    try:
        return np.array(values)
    except ValueError:
        raise InvalidOutputError("rows of unequal length") from None


def _to_float_array(values: object) -> FloatArray:
    array = _to_array(values)
    if array.dtype.kind not in "fiub":
        raise InvalidOutputError(f"{repr(values)[:80]} instead of numbers")
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)


def _parse_class(value: Any, names: dict[int, str] | None) -> str | int:
    if isinstance(value, str):
        return str(value)
    if type(value) is not int:
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if isinstance(value, bool) or not isinstance(value, Real) or not float(value).is_integer():
            raise InvalidOutputError(f"the class {value!r}, which is neither a name nor an index")
    index = int(value)
    if index < 0 or (names and index not in names):
        raise InvalidOutputError(f"the class index {index}" + (", which is not in its .names" if names else ""))
    return names[index] if names else index
