"""Latency of the call that a user would deploy, without the cache or any optimization of ours."""

import sys
import time
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from ..datasets.dataset import Dataset
from ..structures.arrays import BoolArray
from .adapters import wrap_user_errors
from .backend import Detector

WARMUP_CALLS = 5
MIN_CALLS, MAX_CALLS = 20, 100
TIME_BUDGET_SECONDS = 10


class LatencyMeasurement(NamedTuple):
    milliseconds: list[float]
    device: str

    def compute_percentile(self, percent: float) -> float:
        return float(np.percentile(self.milliseconds, percent))


def measure_latency(detector: Detector, dataset: Dataset, image_mask: BoolArray) -> LatencyMeasurement:
    """Time `detector` on a fixed sample of the images in `image_mask`. Decoding is not timed."""
    indices = np.random.default_rng(0).permutation(np.flatnonzero(image_mask))[:MAX_CALLS].tolist()
    seconds: list[float] = []
    with detector.open_timed_call() as (call, device):
        for index in islice(cycle(indices), WARMUP_CALLS + MAX_CALLS):
            image = dataset[index].image()
            with wrap_user_errors("The detector", dataset.image_names[index]):
                gpu = synchronize_gpu()
                start_time = time.perf_counter()
                call(image)
                synchronize_gpu()
                seconds.append(time.perf_counter() - start_time)
            if len(seconds) >= WARMUP_CALLS + MIN_CALLS and sum(seconds[WARMUP_CALLS:]) > TIME_BUDGET_SECONDS:
                break
    return LatencyMeasurement([1000 * duration for duration in seconds[WARMUP_CALLS:]], device or gpu or "cpu")


def synchronize_gpu() -> str | None:
    """Wait for the GPU that torch is using and return its name, or None if torch uses no GPU."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
        return f"cuda:{torch.cuda.current_device()}"
    if torch and torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        torch.mps.synchronize()
        return "mps"
    return None
