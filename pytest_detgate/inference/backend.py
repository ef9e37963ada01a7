"""The interfaces between the inference pipeline and a model, and the executor that runs a model in this process.

A `Detector` is a model that is not loaded yet, so that a fully cached run never loads it. It opens a `Backend`, which
takes each image through `preprocess`, `predict` and `postprocess`.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from itertools import batched, chain, groupby
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypedDict

from ..conditions import Condition
from ..structures.arrays import ImageArray
from ..structures.predictions import DetectorInfo, ImageDetections
from ..utils.concurrency import MAX_THREADS, prefetch_map
from ..utils.formatting import format_list
from .adapters import wrap_user_errors
from .loader import DecodedImageCache, InputImage

MAX_BATCH_PIXELS = 50_000_000  # Of the decoded images, which stay in memory until postprocessing.
BUFFERED_BATCHES_PER_STREAM = 8

type ImageResult = tuple[InputImage, ImagePrediction]


class Fingerprint(TypedDict):
    """Everything that a model's detections depend on. Baselines store it, so its keys and digests must not change."""

    content: str
    code: str
    settings: dict[str, object]
    versions: dict[str, str]


class ImagePrediction(NamedTuple):
    detections: ImageDetections
    engine: str  # The name of the runtime that produced them.


class Backend[Input, RawOutput](Protocol):
    """A loaded model. Subclass this protocol to inherit its defaults."""

    stream_count: int = 1  # The number of threads that may call `predict` and `postprocess` concurrently.
    batch_size: int = 1

    @property
    def preprocess(self) -> Callable[[InputImage], Input]:
        """The preprocessor, which any loader thread may call. Keep it picklable, unless a library prevents that."""

    def predict(self, inputs: Sequence[Input]) -> RawOutput:
        """Run the model on at most `batch_size` inputs, whose images have the same batch key."""

    def postprocess(self, inputs: Sequence[Input], output: RawOutput) -> list[ImagePrediction]:
        """Convert the `output` of a batch to a prediction for each of `inputs`, in image coordinates."""

    def describe(self) -> DetectorInfo:
        """Return the model's properties. This is called again after inference, which can reveal names and limits."""

    def get_batch_key(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Return a key for a width and height. Equal keys may share a batch, which must not change their padding."""
        return image_size


class Detector(Protocol):
    """A model and its settings, before loading."""

    label: str
    spot_check_count: int  # The number of cached images that each run repeats, in case the fingerprint is incomplete.

    @property
    def needs_loading(self) -> bool:
        """Whether `open_backend` has to load a model, so that images are worth decoding in the meantime."""

    def compute_fingerprint(self) -> Fingerprint | None:
        """Return None if the detections depend on code that cannot be fingerprinted."""

    def guess_input_size(self) -> tuple[int, int] | None:
        """Return the height and width that the model probably resizes images to fit, without loading it."""

    def open_backend(self, image_count: int, worker_count: int) -> AbstractContextManager[Backend[Any, Any]]:
        """Load the model, configured for `image_count` images and at most `worker_count` threads."""

    def open_timed_call(self) -> AbstractContextManager[tuple[Callable[[ImageArray], object], str]]:
        """Provide the call that a user would deploy, and its device or "" if that is unknown."""

    def create_factory(self) -> Callable[[Path], Detector]:
        """Return a picklable function that rebuilds this detector on another machine, in a temporary directory."""


class ImageExecutor(Protocol):
    """A loaded model, in this process or on a cluster."""

    def describe(self) -> DetectorInfo: ...

    def run(self, images: Sequence[InputImage]) -> Generator[ImageResult]:
        """Yield each of `images` with its prediction, in any order."""


@dataclass(frozen=True)
class LocalExecutor[Input, RawOutput]:
    """A `backend` that runs in threads, with only a few images in memory at a time."""

    backend: Backend[Input, RawOutput]
    condition: Condition | None
    worker_count: int
    image_cache: DecodedImageCache | None = None

    def describe(self) -> DetectorInfo:
        return self.backend.describe()

    def run(self, images: Sequence[InputImage]) -> Generator[ImageResult]:
        def preprocess(batch: Sequence[InputImage]) -> tuple[Sequence[InputImage], list[Input]]:
            prepared = (replace(image, condition=self.condition, cache=self.image_cache) for image in batch)
            return batch, list(map(backend.preprocess, prepared))

        def predict(batch: Sequence[InputImage], inputs: list[Input]) -> Iterable[ImageResult]:
            with wrap_user_errors("The detector", format_list((image.name for image in batch), 3)):
                return zip(batch, backend.postprocess(inputs, backend.predict(inputs)), strict=True)

        backend, stream_count, batches = self.backend, self.backend.stream_count, self._iter_batches(images)
        if stream_count > 1:
            buffer_size = stream_count * BUFFERED_BATCHES_PER_STREAM
            results = prefetch_map(lambda batch: predict(*preprocess(batch)), batches, stream_count, buffer_size)
            with closing(results):
                yield from chain.from_iterable(results)
        else:  # The model stays in the calling thread, and receives the images in order.
            thread_count = min(self.worker_count, MAX_THREADS)
            with closing(prefetch_map(preprocess, batches, thread_count, thread_count)) as preprocessed:
                for batch, inputs in preprocessed:
                    yield from predict(batch, inputs)

    def _iter_batches(self, images: Sequence[InputImage]) -> Iterator[Sequence[InputImage]]:
        def get_key(image: InputImage) -> tuple[int, int]:
            return self.backend.get_batch_key(image.source.size)

        if self.backend.batch_size == 1:
            yield from ([image] for image in images)
            return
        for _, group in groupby(sorted(images, key=get_key), get_key):
            members = list(group)
            max_length = MAX_BATCH_PIXELS // max(math.prod(image.source.size) for image in members)
            yield from batched(members, max(min(self.backend.batch_size, max_length), 1), strict=False)
