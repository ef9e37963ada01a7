"""Inference on a dataset: create the detector, load its cached detections, and run and cache the other images."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TextIO

import numpy as np
from msgspec import json, msgpack
from msgspec.structs import replace
from xxhash import xxh3_128_hexdigest

from ..conditions import BuiltInCondition, Condition
from ..datasets.dataset import Dataset
from ..errors import DetgateError
from ..settings import Settings
from ..structures.geometry.shapes import get_shape_codec
from ..structures.predictions import DetectorInfo, ImageDetections, Predictions, concatenate_images
from ..utils.cache import KeyValueStore, evict_files
from ..utils.concurrency import get_usable_cpu_count
from ..utils.formatting import escape_control_characters, format_count
from .backend import Detector, ImageExecutor, ImagePrediction, LocalExecutor
from .backends.callable import CallableDetector
from .backends.ultralytics.detector import UltralyticsDetector
from .fingerprint import FingerprintContext, get_package_versions
from .loader import DecodedImageCache, InputImage
from .model_file import ModelFile, is_yolo

MAX_CACHE_BYTES = 2**30
FORMAT_VERSION = 5
FLUSH_INTERVAL_SECONDS = 1
FIRST_PROGRESS_SECONDS = 5
MAX_PROGRESS_INTERVAL_SECONDS = 240  # Some CI services stop a job that prints nothing.
STALE_CACHE_NOTE = (
    "A spot check gave detections that differ from the cached ones, so every image was run again. "
    "Check that depends_on lists every file that the detector reads, and that cache_key covers its other inputs."
)
_INFO_KEY = "info"  # The other keys of a cache are the content hashes of images.
_CACHE_FILE_PATTERN = re.compile(r"detections-[0-9a-f]{32}\.sqlite")


@contextmanager
def start_inference(
    detector: Detector,
    dataset: Dataset,
    condition: Condition | None,
    settings: Settings,
    get_image_cache: Callable[[Dataset], DecodedImageCache] = DecodedImageCache,
) -> Iterator[InferenceRun]:
    """Load `detector` unless every image is cached. The caller can validate the run's `info` before any image runs."""
    dataset.validate_image_files()
    run = InferenceRun(detector, dataset, _open_cache(detector, condition, settings))
    images = run.spot_checks + run.list_uncached_images()
    with ExitStack() as stack:
        if images and settings.scheduler:
            from .dask import DaskExecutor, connect_client

            client = stack.enter_context(connect_client(settings.scheduler))
            run.executor = DaskExecutor(client, detector, len(images), condition)
        elif images:
            worker_count, image_cache = settings.workers or get_usable_cpu_count(), get_image_cache(dataset)
            stack.callback(image_cache.clear_prefetched)
            with ExitStack() as prefetch_stack:
                if worker_count > 1 and detector.needs_loading:
                    target_size = None if condition else detector.guess_input_size()  # A condition needs the full size.
                    prefetch_stack.enter_context(image_cache.prefetch(images, worker_count - 1, target_size))
                backend = stack.enter_context(detector.open_backend(len(images), worker_count))
            run.executor = LocalExecutor(backend, condition, worker_count, image_cache)
        yield run


class InferenceRun:
    """One pass of a detector over a dataset. It needs an `executor` for its spot checks and uncached images."""

    def __init__(self, detector: Detector, dataset: Dataset, cache: KeyValueStore | None) -> None:
        self._label, self._dataset, self._cache = detector.label, dataset, cache
        self._hashes: Sequence[str | None] = dataset.hashes if cache else [None] * len(dataset)
        rows = cache.read({_INFO_KEY, *map(str, self._hashes)}) if cache else {}
        self._info_row, self._cached = rows.get(_INFO_KEY, b""), dict[int, ImagePrediction]()
        for index, content_hash in enumerate(self._hashes):
            if self._info_row and content_hash in rows:
                detections, engine = msgpack.decode(rows[content_hash])
                self._cached[index] = ImagePrediction(ImageDetections.deserialize(detections), engine)
        self.spot_checks = self._create_images(self._select_spot_checks(detector.spot_check_count))
        self.executor: ImageExecutor | None = None

    @property
    def info(self) -> DetectorInfo:
        return self.executor.describe() if self.executor else msgpack.decode(self._info_row, type=DetectorInfo)

    def list_uncached_images(self) -> list[InputImage]:
        return self._create_images(index for index in range(len(self._dataset)) if index not in self._cached)

    def finish(self, progress_stream: TextIO) -> Predictions:
        computed, notes = {}, []
        if self.executor:
            results = list(self.executor.run(self.spot_checks))
            if self._cache and not all(self._matches_cache(*result) for result in results):
                self._cache.delete()
                self._cached.clear()
                notes.append(STALE_CACHE_NOTE)
            computed = self._run_uncached(self.executor, progress_stream)
        info, predictions = self.info, self._cached | computed
        info = replace(info, engine=_format_engines(computed, self._cached), notes=(*info.notes, *notes))
        return concatenate_images([predictions[index].detections for index in range(len(self._dataset))], info)

    def _select_spot_checks(self, count: int) -> list[int]:
        """Return `count` cached images' indices: the one with the most detections, and those with the lowest hashes.

        The selection depends only on the images, so that every run of one commit gives the same result.
        """
        if not count or not self._cached:
            return []
        indices = sorted(self._cached, key=lambda index: str(self._hashes[index]))
        densest_index = max(indices, key=lambda index: len(self._cached[index].detections.scores))
        indices.remove(densest_index)
        return sorted([densest_index, *indices[: count - 1]])

    def _create_images(self, indices: Iterable[int]) -> list[InputImage]:
        names, get_source = self._dataset.image_names, self._dataset.get_image_source
        return [InputImage(index, names[index], get_source(index), self._hashes[index]) for index in indices]

    def _matches_cache(self, image: InputImage, prediction: ImagePrediction) -> bool:
        """Compare up to rounding errors, because the cache may come from another processor."""
        expected, actual = self._cached[image.index].detections, prediction.detections
        is_equal = expected.classes.tolist() == actual.classes.tolist()
        is_equal = is_equal and np.allclose(expected.scores, actual.scores, 1e-4, 1e-6)
        if not is_equal or not np.allclose(expected.boxes, actual.boxes, 0, 0.01):
            return False
        if expected.shapes is None or actual.shapes is None:
            return expected.shapes is actual.shapes
        return get_shape_codec(self.info.geometry).are_equal(expected.shapes, actual.shapes)

    def _run_uncached(self, executor: ImageExecutor, progress_stream: TextIO) -> dict[int, ImagePrediction]:
        images, predictions, unsaved = self.list_uncached_images(), {}, {}
        cache, flush_time = self._cache if self.info.is_cacheable else None, time.monotonic()
        try:
            with closing(executor.run(images)) as results:
                for image, prediction in track_progress(results, len(images), self._label, progress_stream):
                    predictions[image.index] = unsaved[str(image.content_hash)] = prediction
                    if cache and time.monotonic() - flush_time > FLUSH_INTERVAL_SECONDS:
                        self._flush(cache, unsaved)
                        flush_time = time.monotonic()
        finally:
            if cache and cache.path and predictions:
                self._flush(cache, unsaved)
                evict_files(cache.path.parent, _CACHE_FILE_PATTERN, MAX_CACHE_BYTES)
        return predictions

    def _flush(self, cache: KeyValueStore, unsaved: dict[str, ImagePrediction]) -> None:
        """Move `unsaved` to `cache`, so that an interrupted run can resume."""
        rows = {key: msgpack.encode([detections.serialize(), engine]) for key, (detections, engine) in unsaved.items()}
        cache.write(rows | {_INFO_KEY: msgpack.encode(self.info)})
        unsaved.clear()


def track_progress[T](items: Iterable[T], total: int, label: str, stream: TextIO) -> Iterator[T]:
    """Yield `items`, with a progress bar if `stream` is a terminal, and otherwise lines at growing intervals."""
    title = f"detgate: {escape_control_characters(label)}"
    if stream.isatty():
        from tqdm import tqdm

        with tqdm(items, title[:40], total, leave=False, file=stream, unit=" images", delay=0.5, miniters=1) as bar:
            yield from bar
        return
    start_time, next_line_time = time.monotonic(), float(FIRST_PROGRESS_SECONDS)
    for count, item in enumerate(items, 1):
        yield item
        elapsed = time.monotonic() - start_time
        if elapsed >= next_line_time and count < total:
            rate = count / max(elapsed, 1e-9)
            stream.write(f"{title}: {count:,} of {total:,} images, {rate:.1f}/s, {(total - count) / rate:.0f} s left\n")
            next_line_time = elapsed + min(2 * elapsed, MAX_PROGRESS_INTERVAL_SECONDS)


def _open_cache(detector: Detector, condition: Condition | None, settings: Settings) -> KeyValueStore | None:
    if settings.cache_dir is None or not isinstance(condition, BuiltInCondition | None):
        return None
    if (fingerprint := detector.compute_fingerprint()) is None:
        return None
    versions = {} if settings.engine == "native" else get_package_versions("onnxruntime", "onnxruntime-gpu")
    key = [FORMAT_VERSION, {**fingerprint, settings.engine: versions, "under": repr(condition)}]
    digest = xxh3_128_hexdigest(json.encode(key, order="sorted", enc_hook=repr))
    return KeyValueStore(settings.cache_dir / f"detections-{digest}.sqlite")


def _format_engines(computed: dict[int, ImagePrediction], cached: dict[int, ImagePrediction]) -> str:
    """Return a summary such as "torch (2 images run), ONNX Runtime (998 cached)"."""
    counts_by_engine = defaultdict(list)
    for engine, count in Counter(prediction.engine for prediction in computed.values()).items():
        counts_by_engine[engine].append(f"{format_count(count, 'image')} run")
    for engine, count in Counter(prediction.engine for prediction in cached.values()).items():
        counts_by_engine[engine].append(f"{count:,} cached")
    return ", ".join(f"{engine} ({', '.join(counts)})" for engine, counts in counts_by_engine.items())


def create_detector(
    source: object,
    settings: Settings,
    depends_on: tuple[Path, ...] = (),
    cache_key: object = None,
    context: FingerprintContext | None = None,
) -> Detector:
    """Return the detector for a model's `source` and `settings`. The other arguments apply to a callable."""
    if isinstance(source, ModelFile) or is_yolo(source):
        return UltralyticsDetector(source, settings)
    if callable(source):
        return CallableDetector(source, settings, depends_on, cache_key, context or FingerprintContext())
    raise DetgateError(f"The model must be a weights path, a YOLO or a callable, but got {type(source).__name__}.")
