"""IoU of masks, which stay run-length encoded (RLE) so that memory does not grow with the pixel count."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from hotcoco import mask as rle
from numpy.typing import ArrayLike

from ...errors import DetgateError
from ..arrays import FloatArray, ImageArray, IndexArray, ShapeArray, find_run_starts
from ..columns import Detections, Labels
from . import Geometry
from .boxes import compute_core_boxes, convert_xywh_to_xyxy
from .similarity import Similarity

type Mask = dict[str, Any]  # COCO's {"size": [height, width], "counts": ...}


class MaskIoU(Similarity):
    geometry = Geometry.MASK

    def compute(
        self, detections: Detections, detection_indices: IndexArray, labels: Labels, label_indices: IndexArray
    ) -> FloatArray:
        assert detections.shapes is not None and labels.shapes is not None
        # Make one call for each label, because decoding its RLE is most of the cost.
        order = np.argsort(label_indices, kind="stable")
        sorted_labels, masks = label_indices[order], detections.shapes[detection_indices[order]].tolist()
        iou = np.empty(len(order))
        for start, stop in pairwise([*np.flatnonzero(find_run_starts(sorted_labels)).tolist(), len(order)]):
            label = sorted_labels[start]
            crowd = [bool(labels.crowd[label])]
            iou[order[start:stop]] = rle.iou(masks[start:stop], [labels.shapes[label]], crowd)[:, 0]
        return iou

    def compute_extents(
        self, detections: Detections, labels: Labels, min_similarity: float
    ) -> tuple[FloatArray, FloatArray]:
        assert labels.shapes is not None
        return detections.boxes, compute_core_boxes(labels, min_similarity * compute_areas(labels.shapes))


def encode_pixels(pixels: ArrayLike) -> Mask:
    mask: Mask = rle.encode(np.asfortranarray(pixels, np.uint8))
    return mask


def encode_segmentation(segmentation: Mask | Sequence[Sequence[float]], height: int, width: int) -> Mask:
    """Return the mask of a COCO `segmentation`: flat x, y polygons, or compressed or uncompressed RLE."""
    if isinstance(segmentation, dict):
        if list(size := segmentation["size"]) != [height, width]:
            raise ValueError(f"its size is {size}, but the image's height and width are {[height, width]}")
        is_compressed = not isinstance(segmentation["counts"], list)
        return segmentation if is_compressed else rle.frPyObjects(segmentation, height, width)
    parts = [rle.fr_poly(polygon, height, width) for polygon in segmentation]
    return parts[0] if len(parts) == 1 else rle.merge(parts)


def decode_mask(mask: Mask) -> ImageArray:
    return rle.decode(mask)


def compute_bounds(masks: Sequence[Mask] | ShapeArray) -> FloatArray:
    """Return the bounding box of each mask. This is the first use of every mask, so it also reports invalid RLE."""
    try:
        return convert_xywh_to_xyxy(rle.to_bbox(list(masks)).reshape(-1, 4))
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise DetgateError(f"A mask is not valid RLE: {error}. Export it again, or set detgate_geometry=box.") from None


def compute_areas(masks: Sequence[Mask] | ShapeArray) -> FloatArray:
    return np.asarray(rle.area(list(masks)), np.float64)
