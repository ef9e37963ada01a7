"""Conversion of a mask from a model's letterboxed input to RLE in the coordinates of the original image."""

import math
from typing import Any

import cv2
import numpy as np

from ..structures.arrays import BoolArray, ImageArray
from ..structures.geometry.masks import Mask, encode_pixels, encode_segmentation


def is_box_local(masks: object) -> bool:
    """Return whether `masks` store only the pixels inside each box. Their `data` allocates a full image for each."""
    return hasattr(masks, "local") and hasattr(masks, "crops")


def encode_result_masks(masks: Any, image_size: tuple[int, int]) -> list[Mask]:
    """Encode the `masks` of an Ultralytics `Results` for an image of `image_size` (height, width)."""
    if is_box_local(masks) and tuple(masks.shape[1:]) == tuple(image_size):
        crops = masks.cpu().numpy().crops()
        return [_encode_window(crop.T > 0, top, left, image_size) for (left, top, _, _), crop in crops]
    data = masks.data
    pixels = data.detach().byte().cpu().numpy() if hasattr(data, "detach") else np.asarray(data, np.uint8)
    return [unletterbox_mask(mask, image_size) for mask in pixels]


def unletterbox_mask(mask: ImageArray, image_size: tuple[int, int]) -> Mask:
    """Scale `mask` to `image_size` (height, width) in a window around the object, so the cost depends on its size."""
    if mask.shape == tuple(image_size):
        return encode_pixels(mask)
    scale = min(mask.shape[0] / image_size[0], mask.shape[1] / image_size[1])
    height, width = (max(round(side * scale), 1) for side in image_size)
    top, left = (mask.shape[0] - height) // 2, (mask.shape[1] - width) // 2
    unpadded = mask[top : top + height, left : left + width]
    x, y, box_width, box_height = cv2.boundingRect(unpadded)
    rows, image_rows = _compute_window(y, box_height, height, image_size[0])
    columns, image_columns = _compute_window(x, box_width, width, image_size[1])
    # The window is transposed, because RLE is column-major.
    scaled = cv2.resize(cv2.transpose(unpadded[rows, columns]) * 255, (len(image_rows), len(image_columns)))
    return _encode_window(scaled > 127, image_rows.start, image_columns.start, image_size)


def _compute_window(start: int, length: int, mask_side: int, image_side: int) -> tuple[slice, range]:
    """Return a padded interval in mask and image pixels. It ends where both grids align, so it scales as the whole."""
    cell_count = math.gcd(mask_side, image_side)
    mask_cell, image_cell = mask_side // cell_count, image_side // cell_count
    first, last = max((start - 1) // mask_cell, 0), min((start + length) // mask_cell + 1, cell_count)
    return slice(first * mask_cell, last * mask_cell), range(first * image_cell, last * image_cell)


def _encode_window(columns: BoolArray, top: int, left: int, image_size: tuple[int, int]) -> Mask:
    height, width = image_size
    padded = np.zeros((columns.shape[0], columns.shape[1] + 2), bool)  # Every run then starts and ends in its column.
    padded[:, 1:-1] = columns
    (transitions,) = (padded.ravel()[1:] != padded.ravel()[:-1]).nonzero()
    column, row = divmod(transitions, padded.shape[1])
    edges = (column + left) * height + row + top
    if columns.shape[1] == height:  # A run that continues from one column into the next has no edge there.
        edges, counts = np.unique(edges, return_counts=True)
        edges = edges[counts == 1]
    edges = np.concatenate([[0], edges[edges < height * width], [height * width]])
    return encode_segmentation({"size": [height, width], "counts": (edges[1:] - edges[:-1]).tolist()}, height, width)
