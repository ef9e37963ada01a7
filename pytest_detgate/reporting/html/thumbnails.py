"""The embedded JPEGs: a thumbnail of each image, and full-resolution crops of objects that are too small in it."""

import base64
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from xxhash import xxh3_64_hexdigest

from ...conditions import Condition
from ...datasets.dataset import Dataset
from ...errors import DetgateError
from ...inference.loader import apply_condition
from ...structures.arrays import ImageArray
from ..gallery_schema import AnnotationBox, Crop

THUMBNAIL_SIZE, CROWDED_THUMBNAIL_SIZE = 720, 1600  # The longer side, in pixels.
MIN_LEGIBLE_SIZE = 20  # Of an object, in thumbnail pixels.
MAX_CROPS = 6  # For one image. An image with more small labels is crowded, and gets a larger thumbnail.
MIN_CROP_SIZE, MAX_CROP_SIZE = 96, 256
MAX_SCALE_FOR_CROPS = 0.7  # At a larger scale, a crop adds little resolution.
PIXELS_PER_THUMBNAIL_COST = 4e6  # Decoding a larger image takes as long as several thumbnails.
CROPS_PER_THUMBNAIL_COST = 12  # This many crops take as many bytes as one thumbnail.
THUMBNAIL_QUALITY, CROP_QUALITY = 70, 88


@dataclass(frozen=True, eq=False)
class ThumbnailSource:
    dataset: Dataset
    namespace: str  # Distinguishes images that have no unique path: under a condition, or in memory.
    condition: Condition | None = None

    def get_key(self, image_index: int) -> str:
        """Return a key that is equal for equal thumbnails, so that two models on one dataset share them."""
        path = self.dataset.paths[image_index]
        origin = path if path and self.condition is None else (self.namespace, image_index)
        return "p" + xxh3_64_hexdigest(ascii((origin, self._scales[image_index])).encode())

    def estimate_cost(self, image_index: int, crop_count: int) -> float:
        """Return the larger of the decoding time and the encoded size, relative to a typical thumbnail."""
        size = self.dataset.sizes[image_index]
        time_cost = size.prod() / PIXELS_PER_THUMBNAIL_COST
        size_cost = (size.max() * self._scales[image_index] / THUMBNAIL_SIZE) ** 2
        return round(float(max(1, time_cost, size_cost + crop_count / CROPS_PER_THUMBNAIL_COST)), 2)

    def select_crops(self, image_index: int, boxes: Iterable[AnnotationBox]) -> list[Crop]:
        """Return square crops around the first `MAX_CROPS` of `boxes` that are illegible in the thumbnail."""
        scale, crops = self._scales[image_index], dict[Crop, None]()
        if scale > MAX_SCALE_FOR_CROPS:
            return []
        width, height = self.dataset.sizes[image_index].tolist()
        for x1, y1, x2, y2 in boxes:
            box_size = max(x2 - x1, y2 - y1)
            if box_size * scale < MIN_LEGIBLE_SIZE and box_size < MAX_CROP_SIZE and len(crops) < MAX_CROPS:
                size = int(min(max(3 * box_size, MIN_CROP_SIZE), MAX_CROP_SIZE, width, height))
                left = int(min(max((x1 + x2 - size) / 2, 0), width - size))
                top = int(min(max((y1 + y2 - size) / 2, 0), height - size))
                crops[Crop(self.get_key(image_index), (left, top, left + size, top + size))] = None
        return list(crops)

    def encode_image(self, image_index: int, crops: list[Crop]) -> dict[str, str]:
        """Return the thumbnail and `crops` as base64 JPEGs by key, or nothing if the image cannot be read."""
        sample, scale = self.dataset[image_index], self._scales[image_index]
        try:
            pixels = apply_condition(sample.image(), self.condition, sample.name)
        except DetgateError:  # Saved predictions are evaluated without decoding, so this may be the first attempt.
            return {}
        size = [max(round(side * scale), 1) for side in pixels.shape[1::-1]]
        # INTER_AREA is several times slower, and is needed only where linear interpolation would skip pixels.
        thumbnail = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR)
        jpegs = {self.get_key(image_index): _encode_jpeg(thumbnail, THUMBNAIL_QUALITY)}
        for crop in crops:
            x1, y1, x2, y2 = crop.box
            jpegs[crop.key] = _encode_jpeg(pixels[y1:y2, x1:x2], CROP_QUALITY)
        return jpegs

    @cached_property
    def _scales(self) -> list[float]:
        labels, longer_sides = self.dataset.labels, np.maximum(self.dataset.sizes.max(axis=1), 1)
        label_sizes = np.maximum(*(labels.boxes[:, 2:] - labels.boxes[:, :2]).T)
        is_small = label_sizes * THUMBNAIL_SIZE / longer_sides[labels.image] < MIN_LEGIBLE_SIZE
        is_crowded = np.bincount(labels.image[is_small], minlength=len(longer_sides)) > MAX_CROPS
        sizes = np.where(is_crowded, CROWDED_THUMBNAIL_SIZE, THUMBNAIL_SIZE)
        return list(np.minimum(sizes / longer_sides, 1).tolist())


def _encode_jpeg(pixels: ImageArray, quality: int) -> str:
    options = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
    return base64.b64encode(cv2.imencode(".jpg", pixels, options)[1].tobytes()).decode()
