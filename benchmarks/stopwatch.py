"""A pytest plugin that writes the total inference time and the time in the network to stopwatch.json."""

import json
import sys
import time
from pathlib import Path

from pytest_detgate.inference.pipeline import InferenceRun
from pytest_detgate.utils.concurrency import get_usable_cpu_count

RUNTIME_METHODS = {"onnxruntime": ("InferenceSession", "run"), "openvino": ("InferRequest", "infer")}


def wrap_with_timer(function, durations):
    def call_timed(*args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        durations.append(time.perf_counter() - start)
        return result

    return call_timed


def finish_timed(run, progress_stream, original=InferenceRun.finish):
    total_seconds, network_seconds = [], []
    for module, (class_name, method) in RUNTIME_METHODS.items():
        if module in sys.modules:  # Importing the runtime here would change the timing.
            cls = getattr(sys.modules[module], class_name)
            setattr(cls, method, wrap_with_timer(getattr(cls, method), network_seconds))
    predictions = wrap_with_timer(original, total_seconds)(run, progress_stream)
    Path("stopwatch.json").write_text(json.dumps([sum(total_seconds), sum(network_seconds) / get_usable_cpu_count()]))
    return predictions


InferenceRun.finish = finish_timed
