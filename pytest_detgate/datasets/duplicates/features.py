"""Image filters, and the features of one image for the search: a grayscale thumbnail and a descriptor."""

from functools import cached_property
from itertools import batched

import cv2
import numpy as np
from numpy.typing import NDArray

from ...structures.arrays import BoolArray, FloatArray, ImageArray
from ...utils.cache import KeyValueStore
from ...utils.concurrency import parallel_map
from ..images import FileSource, ImageSource
from .cache import SearchableDataset, compute_key

THUMBNAIL_SIDE = 64
MIN_DECODED_SIDE = 1.5 * THUMBNAIL_SIDE
COARSE_PATTERN_SIDE = 32
DESCRIPTOR_SIDE = 16
FEATURE_BATCH_SIZE = 1024
MAX_PADDING_LEVEL = 48  # The highest gray level of a rotated image's black corners after brightening.

_FEATURE_DTYPE = np.dtype([("thumbnail", "u1", (THUMBNAIL_SIDE,) * 2), ("descriptor", "<f2", (DESCRIPTOR_SIDE,) * 2)])
_DECODE_FLAGS = {factor: getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{factor}") for factor in (2, 4, 8)}


def to_gray[T: (np.uint8, np.floating)](pixels: NDArray[T]) -> NDArray[T]:
    return pixels if pixels.ndim == 2 else np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY))


def resize_to_square[T: (np.uint8, np.floating)](pixels: NDArray[T], side: int) -> NDArray[T]:
    return np.asarray(cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA))


def blur[T: (np.uint8, np.floating)](pixels: NDArray[T], sigma: float) -> NDArray[T]:
    kernel_size = 2 * round(2.5 * sigma) + 1
    return np.asarray(cv2.GaussianBlur(pixels, (kernel_size, kernel_size), sigma, borderType=cv2.BORDER_REFLECT))


def erode(mask: NDArray[np.bool_ | np.uint8], margin: int) -> BoolArray:
    """Shrink `mask` by `margin` pixels, also at the image border."""
    kernel = np.ones((2 * margin + 1, 2 * margin + 1), np.uint8)
    return np.asarray(cv2.erode(mask.view(np.uint8), kernel, borderValue=0), bool)


class GrayThumbnail:
    def __init__(self, pixels: ImageArray) -> None:
        self.pixels, self.mask = pixels, _compute_content_mask(pixels)
        self.coarse_pattern = blur(compute_pattern(pixels, self.mask, COARSE_PATTERN_SIDE), 0.8)

    @cached_property
    def fine_pattern(self) -> FloatArray:
        return blur(compute_pattern(self.pixels, self.mask, THUMBNAIL_SIDE), 0.7)


def compute_pattern(gray: NDArray[np.uint8 | np.floating], mask: FloatArray, side: int) -> FloatArray:
    """Return the high-pass detail of `gray` within `mask`, with local contrast normalized to suppress lighting."""
    mask = np.asarray(cv2.resize(mask, gray.shape[::-1], interpolation=cv2.INTER_NEAREST))
    values, weight = resize_to_square(gray * mask, side), resize_to_square(mask, side)
    local_mean = blur(values, 3) / (blur(weight, 3) + 1e-6)
    detail = values - local_mean * weight
    energy = blur(detail * detail, 3)
    return np.asarray(detail / np.sqrt(energy + 0.5 * float(energy.mean()) + 1e-3))


def _compute_content_mask(thumbnail: ImageArray) -> FloatArray:
    """Return 1 for image content, and 0 in and next to the black corners that rotation and shear produce."""
    denoised = cv2.medianBlur(thumbnail, 3)  # The corners can contain impulse noise too.
    min_border_level = int(min(denoised[[0, -1]].min(), denoised[:, [0, -1]].min()))
    foreground = (denoised > min(min_border_level, MAX_PADDING_LEVEL) + 16).view(np.uint8)
    if min_border_level > MAX_PADDING_LEVEL or foreground.mean() < 0.4:  # A mostly black image is a dark scene.
        return erode(np.ones_like(foreground), 1).astype(np.float32)
    contours, _ = cv2.findContours(foreground, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    hull = cv2.fillConvexPoly(np.zeros_like(foreground), cv2.convexHull(np.concatenate(contours)), 1)
    return erode(np.asarray(hull), 2).astype(np.float32)


class DatasetFeatures:
    """The features of all images in `dataset`. Those that are not in `cache` are computed and added to it."""

    def __init__(self, dataset: SearchableDataset, cache: KeyValueStore) -> None:
        self.dataset, table = dataset, np.empty(len(dataset), _FEATURE_DTYPE)
        for indices in batched(range(len(dataset)), FEATURE_BATCH_SIZE, strict=False):
            keys = [compute_key("features", dataset.hashes[index]) for index in indices]
            records = cache.read(keys)
            missing = {key: index for key, index in zip(keys, indices, strict=True) if key not in records}
            new_records = dict(zip(missing, parallel_map(self._compute_record, list(missing.values())), strict=True))
            cache.write(new_records)
            records |= new_records
            table[indices[0] : indices[-1] + 1] = np.frombuffer(b"".join(records[key] for key in keys), _FEATURE_DTYPE)
        self._thumbnails, self.descriptors = table["thumbnail"], table["descriptor"]

    def create_thumbnail(self, index: int) -> GrayThumbnail:
        return GrayThumbnail(self._thumbnails[index])

    def _compute_record(self, index: int) -> bytes:
        gray = _load_reduced_gray(self.dataset.get_image_source(index), self.dataset.hashes[index])
        thumbnail = resize_to_square(gray, THUMBNAIL_SIDE)
        descriptor = resize_to_square(GrayThumbnail(thumbnail).coarse_pattern, DESCRIPTOR_SIDE)
        return np.array((thumbnail, descriptor), _FEATURE_DTYPE).tobytes()


class LoadedImage:
    """A decoded image with its labels. `boxes` are in pixels, or None if the dataset has no labels."""

    def __init__(self, features: DatasetFeatures, index: int) -> None:
        dataset, rows = features.dataset, features.dataset.labels.get_image_rows(index)
        self.pixels = dataset.get_image_source(index).load(dataset.hashes[index])
        self.size, self.thumbnail = self.pixels.shape[1::-1], features.create_thumbnail(index)
        self.boxes = dataset.labels.boxes[rows] if len(dataset.labels) else None
        self.class_names = [dataset.names[cls] for cls in dataset.labels.cls[rows].tolist()]


def _load_reduced_gray(source: ImageSource, expected_hash: str | None) -> ImageArray:
    """Load `source` in grayscale, and a JPEG also at reduced resolution, which is several times faster."""
    if isinstance(source, FileSource):
        source = source.to_portable()  # Read the file only once.
        if source.read().startswith(b"\xff\xd8") and source.compute_hash() == expected_hash:
            flags = [flag for factor, flag in _DECODE_FLAGS.items() if min(source.size) >= factor * MIN_DECODED_SIDE]
            pixels = cv2.imdecode(np.frombuffer(source.read(), np.uint8), flags[-1] if flags else cv2.IMREAD_GRAYSCALE)
            if pixels is not None:
                return np.asarray(pixels)
    return to_gray(source.load(expected_hash))  # This also raises the error for a damaged or changed file.
