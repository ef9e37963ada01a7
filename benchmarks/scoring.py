"""The time to compute mAP, compared with other COCO evaluators."""

import contextlib
import io
import sys
from importlib import import_module

import cv2
import numpy as np
import pycocotools.coco
import pycocotools.cocoeval

from pytest_detgate import evaluate
from pytest_detgate.metrics.match_table import MatchTable
from pytest_detgate.utils.concurrency import get_usable_cpu_count

from .inputs import write_coco_files
from .timing import time_call, time_process

FAST_PEERS = ["ultrafast-pycocotools", "hotcoco", "vernier"]
IOU_TYPES = {"box": "bbox", "mask": "segm", "keypoints": "keypoints"}
SCALE_SCRIPT = """
import re, sys, time, numpy, pytest_detgate
rng = numpy.random.default_rng(0)
def detect(image):
    boxes = numpy.sort(rng.uniform(0, 640, (100, 2, 2)), axis=1).reshape(100, 4)
    return {"boxes": boxes, "scores": rng.random(100), "labels": rng.integers(80, size=100)}
start = time.perf_counter()
if sys.argv[1] == "files":
    report = pytest_detgate.evaluate(None, "labels.json", predictions="results.json")
else:
    report = pytest_detgate.evaluate(detect, "labels.json")
report.map(), report.recall()
print(time.perf_counter() - start, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def _time_peer(name, files, geometry, max_detections):
    """Return the seconds with loaded inputs, the seconds from `files`, and the mAP.

    Like pytest-detgate, the peer evaluates one size range, and `max_detections` drops no detection.
    """
    if name == "vernier":
        return _time_vernier(files, geometry, max_detections)
    if name == "pycocotools":
        coco_class, evaluator_class, repeats = pycocotools.coco.COCO, pycocotools.cocoeval.COCOeval, 1
    else:
        library = import_module(name.replace("-", "_"))
        coco_class, evaluator_class, repeats = library.COCO, library.COCOeval, 3

    def load_inputs():
        labels = coco_class(str(files[0]))
        return labels, labels.loadRes(str(files[1]))

    def compute_map(inputs):
        evaluator = evaluator_class(*inputs, IOU_TYPES[geometry])
        params = evaluator.params
        params.maxDets, params.areaRng, params.areaRngLbl = [max_detections], [[0, 1e10]], ["all"]
        evaluator.evaluate()
        evaluator.accumulate()
        precision = np.asarray(evaluator.eval["precision"])
        return precision[precision > -1].mean()

    with contextlib.redirect_stdout(io.StringIO()):
        load_seconds, inputs = time_call(repeats, load_inputs)
        compute_seconds, value = time_call(repeats, lambda: compute_map(inputs))
    return compute_seconds, load_seconds + compute_seconds, value


def _time_vernier(files, geometry, max_detections):
    """Time vernier, which parses and evaluates in one call and always summarizes COCO's size ranges."""
    from vernier import instance

    iou_type = {"box": instance.Bbox, "mask": instance.Segm, "keypoints": instance.Keypoints}[geometry]()
    max_dets = None if geometry == "keypoints" else (1, 10, max(max_detections, 100))
    evaluator = instance.Evaluator(iou=iou_type, parity_mode="corrected", max_dets=max_dets)
    seconds, summary = time_call(
        3, lambda: evaluator.evaluate(files[0].read_bytes(), files[1].read_bytes(), num_threads=get_usable_cpu_count())
    )
    return None, seconds, summary.stats[0]


def _time_detgate(files, geometry):
    def evaluate_files():
        report = evaluate(None, files[0], predictions=files[1], geometry=geometry)
        return report.table, report.map()

    total_seconds, (table, value) = time_call(3, evaluate_files)
    compute_seconds, _ = time_call(
        3, lambda: MatchTable(table.labels, table.detections, table.class_count, table.similarity).compute_ap(None)
    )
    return compute_seconds, total_seconds, value


def _measure_row(case, files, geometry, max_detections, peers):
    *detgate_seconds, value = _time_detgate(files, geometry)
    cells = [case, " / ".join(f"{1000 * seconds:,.0f} ms" for seconds in detgate_seconds)]
    for name in peers:
        *peer_seconds, expected = _time_peer(name, files, geometry, max_detections)
        assert abs(value - expected) < 1e-9, (name, value, expected)
        cells.append(" / ".join(map(_format_peer_time, detgate_seconds, peer_seconds, strict=True)))
    return cells


def _format_peer_time(detgate_seconds, peer_seconds):
    return "-" if peer_seconds is None else f"{1000 * peer_seconds:,.0f} ms ({peer_seconds / detgate_seconds:.1f}x)"


def benchmark_boxes(scratch_directory, options):
    yield "input", "detgate: loaded / from files", *(f"{name} (time relative to detgate)" for name in FAST_PEERS)
    # Each shape is (images, labels per image, detections per image, classes).
    for case, shape in {
        "5,000 images, 500,000 detections, 80 classes": (5000, 7, 100, 80),
        "the same with 1,000 classes": (5000, 7, 100, 1000),
        "the same with 1 class": (5000, 7, 100, 1),
        "200 images of 1,000 objects, 300,000 detections": (200, 1000, 1500, 3),
        "100 images, 10,000 detections": (100, 7, 100, 80),
    }.items():
        files = write_coco_files(scratch_directory, *shape, side=2000 if shape[1] > 100 else 640)
        yield _measure_row(case, files, "box", shape[2], FAST_PEERS)


def benchmark_masks_and_keypoints(scratch_directory, options):
    peers = [*FAST_PEERS, "pycocotools"]
    yield "input", "detgate: loaded / from files", *peers
    for case, geometry, shape in [
        ("masks: 2,000 images, 100,000 detections, 80 classes", "mask", (2000, 7, 50, 80)),
        ("keypoints: 5,000 images, 100,000 detections", "keypoints", (5000, 3, 20, 1)),
    ]:
        yield _measure_row(case, write_coco_files(scratch_directory, *shape, geometry), geometry, shape[2], peers)


def benchmark_scale(scratch_directory, options):
    yield "input", "from COCO files", "640x640 images through a callable"
    jpeg = cv2.imencode(".jpg", np.zeros((640, 640, 3), np.uint8))[1]
    for image_count in (5000, 50_000):
        directory, cells = scratch_directory / str(image_count), []
        directory.mkdir()
        write_coco_files(directory, image_count, 7, 100, 80)
        for source in ("files", "callable"):
            if source == "callable":
                for image_id in range(1, image_count + 1):
                    jpeg.tofile(directory / f"{image_id}.jpg")
            _, output = time_process([sys.executable, "-c", SCALE_SCRIPT, source], directory)
            seconds, kilobytes = map(float, output.split())
            cells.append(f"{seconds:.1f} s, {kilobytes / 1024:,.0f} MB")
        yield f"{image_count:,} images, {image_count * 100:,} detections", *cells
