"""The backend of a loaded YOLO: the optimized path where it is known to be safe, and otherwise `predict()`.

The optimized path runs the predictor's own steps around a faster forward pass, and is verified against `predict()`.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from ....settings import Settings
from ....structures.arrays import ImageArray
from ....structures.predictions import DetectorInfo
from ...adapters import convert_ultralytics_results, validate_detections
from ...backend import Backend, ImagePrediction
from ...letterbox import is_box_local
from ...loader import DownscaledImage, InputImage, downscale
from . import installation, postprocessing
from .forward_pass import ExecutionPlan, ExecutionPlanner, ForwardPass, validate_engine
from .predictor import NetworkOutput, PredictorWrapper, clone_output, list_tensors
from .runtimes import use_full_precision

if TYPE_CHECKING:
    from ultralytics.engine.results import Results

MAX_COMPARED_ROWS = 30
_NOISE = np.random.default_rng(0).integers(0, 256, 100_003, np.uint8)

type Batch = Sequence[PreprocessedImage]
type VerificationKey = tuple[ForwardPass, tuple[int, ...]]  # A forward pass and an input shape.


class PreprocessedImage(NamedTuple):
    pixels: ImageArray  # Letterboxed only on the optimized path.
    original_shape: tuple[int, ...]
    load_original: Callable[[], ImageArray]


class BatchResults(NamedTuple):
    results: list[Results]
    engine: str


class BackendFactory:
    """The state that the runs of one model share: its predictor, its export and its verification results."""

    def __init__(self, wrapper: PredictorWrapper, settings: Settings, describe: Callable[[], DetectorInfo]) -> None:
        self.wrapper, self.describe, self.geometry = wrapper, describe, describe().geometry
        self._optimized: tuple[OptimizedPredictor, ExecutionPlanner] | None = None
        if wrapper.runs_only_stock_code and installation.is_unmodified_release():
            validate_engine(wrapper, settings.engine)
            with suppress(Exception):  # A release without the internals that these use is only slower.
                if not wrapper.is_tiled:  # Verification would not detect tiling on an image that fits in one tile.
                    self._optimized = OptimizedPredictor(wrapper), ExecutionPlanner(wrapper, settings)

    @contextmanager
    def open_backend(self, image_count: int, worker_count: int) -> Iterator[UltralyticsBackend]:
        optimized = None if installation.is_patched() else self._optimized
        with postprocessing.patch_postprocessing(), use_full_precision():
            if optimized is None:
                yield UltralyticsBackend(self, None, ExecutionPlan())
                return
            predictor, planner = optimized
            with postprocessing.use_nms_kernel():
                if not self.wrapper.is_on_accelerator:
                    torch.set_num_threads(1)  # The sandbox restores both thread counts.
                    cv2.setNumThreads(1)
                    if postprocessing.load_nms_kernel():
                        self.wrapper.predictor.done_warmup = True  # On a CPU, the warm-up only imports torchvision.
                yield UltralyticsBackend(self, predictor, planner.create_plan(image_count, worker_count))


class UltralyticsBackend(Backend[PreprocessedImage, BatchResults]):
    """A backend whose `predict` returns finished `Results`, because verification covers Ultralytics' postprocessing."""

    def __init__(self, factory: BackendFactory, optimized: OptimizedPredictor | None, plan: ExecutionPlan) -> None:
        self._factory, self._optimized = factory, optimized
        self._forward_passes, self.stream_count, self.batch_size = plan

    @property
    def preprocess(self) -> Callable[[InputImage], PreprocessedImage]:
        return self._optimized.preprocess if self._optimized else _load_image

    def predict(self, inputs: Batch) -> BatchResults:
        """Return the results of the first forward pass that passes verification, or else of `predict()`."""
        note = ""
        for forward_pass in self._forward_passes:
            if self._optimized and (results := self._optimized.predict(forward_pass, inputs)):
                return BatchResults(results, forward_pass.engine + note)
            note = f" (not {self._forward_passes[0].engine}: its output differs)"
        wrapper = self._factory.wrapper
        with wrapper.lock:
            return BatchResults([wrapper.trace_predict(image.load_original()).results for image in inputs], "predict()")

    def postprocess(self, inputs: Batch, output: BatchResults) -> list[ImagePrediction]:
        converted = (convert_ultralytics_results(results, self._factory.geometry) for results in output.results)
        return [ImagePrediction(validate_detections(detections), output.engine) for detections in converted]

    def describe(self) -> DetectorInfo:
        return self._factory.describe()


class OptimizedPredictor:
    """A thread-safe replacement for `predict()`. The constructor raises if the predictor lacks the required steps."""

    def __init__(self, wrapper: PredictorWrapper) -> None:
        self._wrapper = wrapper
        self._predictor = copy.copy(wrapper.predictor)  # predict() modifies the attributes of the original.
        self._predictor.batch = (["image"], None, None)
        self._verified_counts: Counter[VerificationKey] = Counter()
        self._rejected_keys: set[VerificationKey] = set()
        self._has_verified_detections = False  # Empty results hardly verify postprocessing.
        self._downscale_results: dict[tuple[tuple[int, int], tuple[int, int]], bool] = {}
        self._letterbox(np.zeros((32, 32, 3), np.uint8))  # This raises if the predictor lacks the step.

    def preprocess(self, image: InputImage) -> PreprocessedImage:
        """Letterbox `image`. This excludes the transfer to the device, because any thread may call it.

        It is not picklable, because it calls the predictor, which holds locks and the network. A separate `LetterBox`
        would need a copy of the rules by which each release and predictor class chooses its arguments.
        """
        downscaled = image.take_downscaled()
        if downscaled and self._is_downscale_exact(downscaled):
            return PreprocessedImage(self._letterbox(downscaled.pixels), (*downscaled.original_size, 3), image.load)
        pixels = image.load()
        return PreprocessedImage(self._letterbox(pixels), pixels.shape, lambda: pixels)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def predict(self, forward_pass: ForwardPass, batch: Batch) -> list[Results] | None:
        """Return None if verification fails. Each input shape is verified, because tracing can hard-code a shape."""
        key = forward_pass, batch[0].pixels.shape
        if key in self._rejected_keys:
            return None
        if self._verified_counts[key] >= forward_pass.verification_count and self._has_verified_detections:
            tensors = self._to_tensors(batch)
            return self._postprocess(forward_pass.run(tensors), tensors, batch)
        try:
            tensors = self._to_tensors(batch)
            outputs = forward_pass.run(tensors)
            results = self._postprocess([clone_output(output) for output in outputs], tensors, batch)
        except Exception:  # After any change to Ultralytics' internals, predict() still works.
            self._rejected_keys.add(key)
            return None
        index = max(range(len(batch)), key=lambda index: len(results[index]))
        with self._wrapper.lock:  # All streams start at once, so another may have completed the verification by now.
            has_first_detections = len(results[index]) > 0 and not self._has_verified_detections
            needs_verification = self._verified_counts[key] < forward_pass.verification_count or has_first_detections
            if needs_verification and key not in self._rejected_keys:
                self._verify(key, batch[index], tensors[index], outputs[index])
            return None if key in self._rejected_keys else results

    def _is_downscale_exact(self, image: DownscaledImage) -> bool:
        """Return whether an image of this size letterboxes to the same pixels with and without the downscaling."""
        key = image.original_size, image.target_size
        if key not in self._downscale_results:
            noise = np.resize(_NOISE, (*image.original_size, 3))  # Any difference in resizing shows on noise.
            actual, expected = self._letterbox(downscale(noise, image.target_size)), self._letterbox(noise)
            self._downscale_results[key] = np.array_equal(actual, expected)
        return self._downscale_results[key]

    def _letterbox(self, image: ImageArray) -> ImageArray:
        pixels: ImageArray = self._predictor.pre_transform([self._wrapper.convert_channels(image)])[0]
        return pixels

    def _verify(self, key: VerificationKey, image: PreprocessedImage, tensor: Tensor, output: NetworkOutput) -> None:
        """Compare each step with `predict()` separately, because NMS can turn a rounding error into a different box."""
        trace = self._wrapper.trace_predict(image.load_original())
        with suppress(Exception):
            is_close = _are_outputs_close(output, trace.network_output, self._wrapper.is_end_to_end)
            (results,) = self._postprocess([trace.network_output], [tensor], [image])
            if torch.equal(tensor, trace.network_input) and is_close and _are_results_equal(results, trace.results):
                self._verified_counts[key] += 1
                self._has_verified_detections |= len(trace.results) > 0
                return
        self._rejected_keys.add(key)

    def _to_tensors(self, batch: Batch) -> list[Tensor]:
        return [self._predictor.preprocess([image.pixels]) for image in batch]

    def _postprocess(self, outputs: list[NetworkOutput], tensors: list[Tensor], batch: Batch) -> list[Results]:
        """Postprocess each image separately, because NMS returns nothing for the rest of a batch after its timeout."""
        # Postprocessing reads only the shape of the original image, so a placeholder without pixels suffices.
        return [
            self._predictor.postprocess(output, tensor, [np.broadcast_to(np.uint8(0), image.original_shape)])[0]
            for output, tensor, image in zip(outputs, tensors, batch, strict=True)
        ]


def _load_image(image: InputImage) -> PreprocessedImage:
    pixels = image.load()
    return PreprocessedImage(pixels, pixels.shape, lambda: pixels)


def _are_results_equal(actual: Results, expected: Results) -> bool:
    for name in ("boxes", "obb", "masks", "keypoints"):
        first, second = _list_result_tensors(actual, name), _list_result_tensors(expected, name)
        if len(first) != len(second) or not all(map(torch.equal, first, second, strict=True)):
            return False
    return bool(actual.names == expected.names)


def _list_result_tensors(results: Results, name: str) -> list[Tensor]:
    value = getattr(results, name)
    if is_box_local(value):
        return [torch.tensor(value.shape), *(item for box, crop in value.crops() for item in (torch.tensor(box), crop))]
    return [] if value is None else [value.data]


def _are_outputs_close(actual: NetworkOutput, expected: NetworkOutput, is_end_to_end: bool) -> bool:
    """Return whether two network outputs differ by no more than the rounding errors of different runtimes."""
    pairs = list(zip(list_tensors(actual), list_tensors(expected), strict=True))
    if any(first.shape != second.shape for first, second in pairs):
        return False
    (actual_rows,), (expected_rows,) = pairs[0]
    if is_end_to_end or expected_rows.shape[-1] == 6:
        # Rows are sorted by descending score, and those with nearly equal scores may swap.
        top_rows = expected_rows[: min(int((expected_rows[:, 4] > 0.01).sum()) + 1, MAX_COMPARED_ROWS)]
        if not _is_close(actual_rows[None], top_rows[:, None]).all(dim=2).any(dim=1).all():
            return False
        pairs[0] = actual_rows[:, 4], expected_rows[:, 4]
    return all(_is_close(*pair).all() for pair in pairs)


def _is_close(actual: Tensor, expected: Tensor) -> Tensor:
    """Compare elementwise, with a tolerance of 0.001 for scores and about 0.1 for pixel coordinates."""
    tolerance = 1e-3 + 2e-4 * expected.abs()
    return (actual - expected).abs() <= torch.where(expected.abs() > 1, tolerance + 0.01, tolerance)
