"""Conversion of a dataset's labels to the geometry that is evaluated."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..errors import DetgateError, raise_if_any
from ..structures.arrays import FloatArray, to_object_array
from ..structures.columns import Labels
from ..structures.geometry import Geometry, rotated
from ..structures.geometry.boxes import compute_bounds
from ..structures.geometry.keypoints import BOX_AREA_FACTOR
from ..utils.formatting import quote
from ..utils.garbage_collection import pause_garbage_collection
from .dataset import Dataset
from .formats.parsed_dataset import CroppedMask, Segmentation

UNKNOWN_IMAGE_SIZE = "the size of its image is unknown (declare its width and height, or set detgate_images)"


@pause_garbage_collection()
def convert_labels(dataset: Dataset, geometry: Geometry) -> Labels:
    labels = dataset.labels
    if geometry is Geometry.KEYPOINTS:
        validate_keypoints_declared(dataset)
    if geometry is Geometry.BOX or not len(labels):
        shapes = None if geometry is Geometry.BOX else np.zeros((0, 0, 0))
        return replace(labels, shapes=shapes, area=_fill_nan(labels.area, labels.box_area))
    if geometry is Geometry.OBB:
        rows = _convert_shapes(dataset, dataset.load_segmentations, "rotated box", lambda _, shape: _get_corners(shape))
        corners = rotated.sort_corners(rows)
        return replace(labels, shapes=corners, boxes=compute_bounds(corners), area=rotated.compute_areas(corners))
    return _convert_to_masks(dataset) if geometry is Geometry.MASK else _convert_to_keypoints(dataset)


def validate_keypoints_declared(dataset: Dataset) -> None:
    """Raise if the polygons of `dataset` could be poses. Call it for any model or predictions with keypoints."""
    if dataset.possible_keypoint_count:
        from .formats.yolo_rows import create_kpt_shape_error

        raise create_kpt_shape_error(dataset.source, (dataset.possible_keypoint_count, 2))


def _convert_to_masks(dataset: Dataset) -> Labels:
    from ..structures.geometry import masks  # It loads hotcoco.

    def encode_mask(row: int, segmentation: Segmentation) -> masks.Mask:
        width, height = sizes[row]
        if not width or not height:
            raise ValueError(UNKNOWN_IMAGE_SIZE)
        if not isinstance(segmentation, CroppedMask):
            return masks.encode_segmentation(segmentation, height, width)
        pixels = np.zeros((height, width), np.uint8, order="F")
        rows, columns = np.nonzero(segmentation.decode())
        rows, columns = rows + segmentation.top, columns + segmentation.left
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        pixels[rows[is_inside], columns[is_inside]] = 1
        return masks.encode_pixels(pixels)

    labels, sizes = dataset.labels, dataset.sizes[dataset.labels.image].tolist()
    shapes = _convert_shapes(dataset, dataset.load_segmentations, "mask", encode_mask)
    boxes = masks.compute_bounds(shapes)  # This reports invalid RLE, so it precedes compute_areas.
    area = _fill_nan(labels.area, masks.compute_areas(shapes)) if np.isnan(labels.area).any() else labels.area
    return replace(labels, shapes=to_object_array(shapes), boxes=boxes, area=area)


def _convert_to_keypoints(dataset: Dataset) -> Labels:
    labels = dataset.labels
    rows = _convert_shapes(dataset, dataset.load_keypoints, "keypoints", lambda _, values: values)
    lengths = sorted(set(map(len, rows)))
    if len(lengths) > 1 or lengths[0] % 3:
        hint = "Give every label the same number of x, y, visibility triples, or set detgate_geometry=box."
        raise DetgateError(f"The keypoints in {dataset.source} have {' or '.join(map(str, lengths))} values. {hint}")
    points = np.array(rows, float).reshape(len(rows), -1, 3)
    ignored = labels.ignored | ~(points[..., 2] > 0).any(axis=1)
    area = _fill_nan(labels.area, labels.box_area * BOX_AREA_FACTOR)
    return replace(labels, shapes=points, ignored=ignored, area=area)


def _get_corners(segmentation: Segmentation) -> list[float]:
    if not isinstance(segmentation, list) or len(segmentation) != 1:
        raise ValueError("it is not a single polygon")
    polygon = segmentation[0]
    if len(polygon) != 8 and polygon[8:] != polygon[:2]:  # Some tools repeat the first corner at the end.
        raise ValueError(f"it has {len(polygon) // 2} corners instead of 4")
    return polygon[:8]


def _convert_shapes[S, T](
    dataset: Dataset, load: Callable[[], Sequence[S | None]] | None, description: str, convert: Callable[[int, S], T]
) -> list[T]:
    """Call `convert` with the row and the shape of each label, and report all failures in one error."""
    labels, converted, problems = dataset.labels, [], []
    for row, shape in enumerate(load() if load else [None] * len(labels)):
        try:
            if not shape:
                raise ValueError("it has only a box")
            converted.append(convert(row, shape))
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            image_name, class_name = dataset.image_names[labels.image[row]], dataset.names[labels.cls[row]]
            problems.append(f"{image_name}: {quote(class_name)}: {error}")
    hint = "Add them, or set detgate_geometry=box to evaluate boxes."
    raise_if_any(problems, f"Some labels in {dataset.source} have no usable {description}", hint)
    return converted


def _fill_nan(values: FloatArray, defaults: FloatArray) -> FloatArray:
    return np.where(np.isnan(values), defaults, values)
