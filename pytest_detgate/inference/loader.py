"""Image loading for inference: decoding, prefetching while a model loads, and applying conditions."""

import random
import sys
import threading
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..conditions import BuiltInCondition, Condition, compute_image_seed, get_condition_name
from ..datasets.dataset import Dataset
from ..datasets.images import FileSource, ImageSource
from ..errors import DetgateError
from ..structures.arrays import ImageArray
from ..utils.concurrency import MAX_THREADS
from ..utils.filesystem import get_stat_signature
from .adapters import ImageShape, wrap_user_errors

MAX_DECODED_BYTES = 256 * 2**20
# A prefetch thread acquires the GIL about ten times for each image, and by default would wait 5 ms each time.
PREFETCH_SWITCH_INTERVAL_SECONDS = 0.0002

_global_random_lock = threading.Lock()


class DownscaledImage(NamedTuple):
    """An image resized to fit the expected input size of a model, so that many fit in memory while it loads."""

    pixels: ImageArray
    target_size: ImageShape
    original_size: ImageShape


@dataclass(frozen=True)
class InputImage:
    """An image that is not decoded yet, so that a preprocessor can choose between its pixels and its `source`."""

    index: int  # In the dataset.
    name: str
    source: ImageSource
    content_hash: str | None  # The cache key of its detections.
    condition: Condition | None = None
    cache: DecodedImageCache | None = None

    def load(self) -> ImageArray:
        """Return the BGR pixels with `condition` applied. The caller may modify them."""
        pixels = self.cache.take(self) if self.cache else self.source.load(self.content_hash)
        return apply_condition(pixels, self.condition, self.name)

    def take_downscaled(self) -> DownscaledImage | None:
        """Return the prefetched, downscaled form if there is one. `load` then decodes the image again."""
        return self.cache.downscaled.pop(self.index, None) if self.cache and self.condition is None else None


class DecodedImageCache:
    """At most `MAX_DECODED_BYTES` of pixels. With `retain`, they are kept between runs if all of `dataset` fits."""

    def __init__(self, dataset: Dataset, retain: bool = False) -> None:
        self.dataset = dataset
        self._fits_in_memory = 3 * int(dataset.sizes.prod(axis=1).sum()) <= MAX_DECODED_BYTES
        self._is_retaining = retain and self._fits_in_memory
        self._retained: dict[int, tuple[Hashable, ImageArray]] = {}
        self._prefetched: dict[int, ImageArray] = {}
        self.downscaled: dict[int, DownscaledImage] = {}

    def take(self, image: InputImage) -> ImageArray:
        # Other sources than files need no decoding, and their changes cannot be detected.
        if self._is_retaining and isinstance(image.source, FileSource):
            return self._get_retained(image).copy()
        self.downscaled.pop(image.index, None)
        pixels = self._prefetched.pop(image.index, None)
        return image.source.load(image.content_hash) if pixels is None else pixels

    def clear_prefetched(self) -> None:
        self._prefetched.clear()
        self.downscaled.clear()

    @contextmanager
    def prefetch(self, images: list[InputImage], thread_count: int, target_size: ImageShape | None) -> Iterator[None]:
        """Decode `images` during the block, which loads a model on one core. Downscale them to fit `target_size`."""
        with suppress(ImportError):
            import cv2  # noqa: F401  # This import changes sys.path temporarily, so it must not overlap another.
        queue = deque(image for image in images if isinstance(image.source, FileSource))
        thread_count, switch_interval = min(thread_count, MAX_THREADS), sys.getswitchinterval()
        arguments = queue, None if self._fits_in_memory else target_size, MAX_DECODED_BYTES // thread_count
        # The futures of a pool would acquire the GIL several more times for each image.
        threads = [threading.Thread(target=self._prefetch_queue, args=arguments) for _ in range(thread_count)]
        sys.setswitchinterval(min(PREFETCH_SWITCH_INTERVAL_SECONDS, switch_interval))
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            queue.clear()
            for thread in threads:
                thread.join()
            if switch_interval > PREFETCH_SWITCH_INTERVAL_SECONDS:  # Otherwise another thread restores it.
                sys.setswitchinterval(switch_interval)

    def _prefetch_queue(self, queue: deque[InputImage], target_size: ImageShape | None, byte_budget: int) -> None:
        # IndexError means that the queue is empty. The run raises the other errors again when it loads the image.
        with suppress(IndexError, DetgateError, ImportError):
            while byte_budget > 0:
                image = queue.popleft()
                pixels = self._get_retained(image) if self._is_retaining else image.source.load(image.content_hash)
                stored = downscale(pixels, target_size) if target_size else pixels
                if target_size and stored is not pixels:
                    self.downscaled[image.index] = DownscaledImage(stored, target_size, pixels.shape[:2])
                elif not self._is_retaining:
                    self._prefetched[image.index] = pixels
                byte_budget -= stored.nbytes

    def _get_retained(self, image: InputImage) -> ImageArray:
        assert isinstance(image.source, FileSource)
        signature = image.content_hash, get_stat_signature(image.source.path)
        if image.index not in self._retained or self._retained[image.index][0] != signature:
            self._retained[image.index] = signature, image.source.load(image.content_hash)
        return self._retained[image.index][1]


def downscale(image: ImageArray, target_size: ImageShape) -> ImageArray:
    """Resize `image` to fit `target_size`. A backend must verify that its own resizing gives the same pixels."""
    import cv2

    height, width = image.shape[:2]
    scale = min(target_size[0] / height, target_size[1] / width)
    if scale >= 1:
        return image
    downscaled: ImageArray = cv2.resize(image, (max(round(width * scale), 1), max(round(height * scale), 1)))
    return downscaled


def apply_condition(image: ImageArray, condition: Condition | None, image_name: str) -> ImageArray:
    if condition is None:
        return image
    if isinstance(condition, BuiltInCondition):
        return condition(image)
    shape, subject, seed = image.shape, f"The condition {get_condition_name(condition)}", compute_image_seed(image)
    # Seeding the global generators from the image makes a user's condition independent of the image order.
    with _global_random_lock, ExitStack() as stack, wrap_user_errors(subject, image_name):
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        result = condition(image)
    if not isinstance(result, np.ndarray) or result.shape != shape or result.dtype != np.uint8:
        actual = f"{result.dtype} of shape {result.shape}" if isinstance(result, np.ndarray) else repr(result)[:40]
        raise DetgateError(
            f"{subject} returned {actual} for {image_name}. It must return uint8 of the same size, {shape}, "
            "so that the labels still fit."
        )
    return np.ascontiguousarray(result)
