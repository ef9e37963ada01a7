"""Selection of a geometry's similarity measure, and the encoding and comparison of its shapes.

`masks` is imported on demand, because it loads hotcoco.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from ..arrays import BoolArray, FloatArray, ShapeArray, to_object_array
from ..columns import Detections
from . import Geometry, rotated
from .boxes import PIXEL_TOLERANCE, BoxIoU, compute_bounds
from .keypoints import KeypointSimilarity
from .similarity import Similarity


def create_similarity(geometry: Geometry, keypoint_count: int = 0, sigmas: Sequence[float] | None = None) -> Similarity:
    match geometry:
        case Geometry.BOX:
            return BoxIoU()
        case Geometry.OBB:
            return rotated.RotatedIoU()
        case Geometry.KEYPOINTS:
            return KeypointSimilarity(keypoint_count, sigmas)
        case Geometry.MASK:
            from .masks import MaskIoU

            return MaskIoU()


def round_pixels(pixels: FloatArray) -> FloatArray:
    """Round `pixels` to the two decimals that a baseline stores."""
    rounded = pixels.astype(float, copy=False).round(2)
    rounded += 0.0  # Turns -0.0 into 0.0.
    return rounded


class ShapeCodec:
    """Operations on a `shapes` column. This base class handles x, y points, as keypoints have."""

    stored_type: ClassVar[object] = list[float]  # The JSON type of one serialized shape.

    def attach(self, detections: Detections, shapes: ShapeArray | None, keep_area: bool = False) -> Detections:
        """Return `detections` with `shapes`. Masks and corners also set the box, which must enclose them."""
        return detections if shapes is None or not len(shapes) else self._attach(detections, shapes, keep_area)

    def round(self, shapes: ShapeArray) -> ShapeArray:
        return round_pixels(shapes)

    def serialize(self, shapes: ShapeArray) -> list[str] | list[list[float]]:
        return [shape.ravel().tolist() for shape in shapes]

    def deserialize(self, stored: Sequence[object], image_sizes: Iterable[tuple[int, int]]) -> ShapeArray:
        """Invert `serialize`. `image_sizes` has the height and width of the image of each shape."""
        return np.array(stored, float).reshape(len(stored), -1, 2)

    def are_equal(self, first: ShapeArray, second: ShapeArray) -> bool:
        """Return whether two columns are equal, apart from rounding differences between processors."""
        return first.shape == second.shape and np.allclose(first, second, 0, PIXEL_TOLERANCE)

    def are_close(
        self, first: Detections, second: Detections, pixel_tolerance: FloatArray, area_tolerance: FloatArray
    ) -> BoolArray:
        """Return whether each row's shapes are close: points by `pixel_tolerance`, masks by `area_tolerance`."""
        assert first.shapes is not None and second.shapes is not None
        is_close: BoolArray = np.abs(first.shapes - second.shapes).max(axis=(1, 2)) <= pixel_tolerance
        return is_close

    def _attach(self, detections: Detections, shapes: ShapeArray, keep_area: bool) -> Detections:
        return replace(detections, shapes=shapes)


class _BoxCodec(ShapeCodec):
    stored_type = None

    def _attach(self, detections: Detections, shapes: ShapeArray, keep_area: bool) -> Detections:
        return detections


class _RotatedCodec(ShapeCodec):
    def _attach(self, detections: Detections, shapes: ShapeArray, keep_area: bool) -> Detections:
        corners = rotated.sort_corners(shapes)
        return replace(detections, shapes=corners, boxes=compute_bounds(corners), area=rotated.compute_areas(corners))


class _MaskCodec(ShapeCodec):
    stored_type = str

    def round(self, shapes: ShapeArray) -> ShapeArray:
        return shapes

    def serialize(self, shapes: ShapeArray) -> list[str]:
        return [mask["counts"] if isinstance(mask["counts"], str) else mask["counts"].decode() for mask in shapes]

    def deserialize(self, stored: Sequence[object], image_sizes: Iterable[tuple[int, int]]) -> ShapeArray:
        pairs = zip(image_sizes, stored, strict=True)
        return to_object_array([{"size": list(size), "counts": counts} for size, counts in pairs])

    def are_equal(self, first: ShapeArray, second: ShapeArray) -> bool:
        return bool(first.tolist() == second.tolist())

    def are_close(
        self, first: Detections, second: Detections, pixel_tolerance: FloatArray, area_tolerance: FloatArray
    ) -> BoolArray:
        return np.abs(first.area - second.area) <= area_tolerance

    def _attach(self, detections: Detections, shapes: ShapeArray, keep_area: bool) -> Detections:
        from . import masks

        boxes = masks.compute_bounds(shapes)
        area = detections.area if keep_area else masks.compute_areas(shapes)
        return replace(detections, shapes=shapes, boxes=boxes, area=area)


def get_shape_codec(geometry: Geometry) -> ShapeCodec:
    codecs = {Geometry.BOX: _BoxCodec, Geometry.MASK: _MaskCodec, Geometry.OBB: _RotatedCodec}
    return codecs.get(geometry, ShapeCodec)()
