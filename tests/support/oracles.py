"""Independent implementations that tests compare the plugin's results with."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def compute_pycocotools_precision(labels, results, iou_type="bbox"):
    """Return precision by [IoU, recall, class, size range], with no detection limit and NaN where labels are absent."""
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO(str(labels))
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(json.loads(Path(results).read_text())), iou_type)
        evaluator.params.maxDets = [10_000]
        evaluator.evaluate()
        evaluator.accumulate()
    precision = evaluator.eval["precision"][..., 0]
    return np.where(precision < 0, np.nan, precision)


def compute_box_iou(a, b):
    intersection = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection
    return intersection / union if union else 0


def count_matches(predictions, labels, threshold=0.5, similarity=compute_box_iou):
    """Return TP, FP and FN from the matching rule, written as a plain loop."""
    unmatched = list(range(len(labels)))
    for cls, _, shape in sorted(predictions, key=lambda prediction: -prediction[1]):
        candidates = [(similarity(shape, labels[index][1]), index) for index in unmatched if labels[index][0] == cls]
        if candidates and max(candidates)[0] >= threshold:
            unmatched.remove(max(candidates)[1])
    tp = len(labels) - len(unmatched)
    return tp, len(predictions) - tp, len(unmatched)


def compute_ratio(metric, counts):
    tp, fp, fn = counts
    part, total = {"precision": (tp, tp + fp), "recall": (tp, tp + fn), "f1": (2 * tp, 2 * tp + fp + fn)}[metric]
    return part / total if total else 0


def get_per_image_counts(report):
    return [tuple(row) for row in report.per_image[["tp", "fp", "fn"]].to_numpy().tolist()]


def count_predict_matches(weights, dataset, **arguments):
    """Return each image's TP, FP and FN from a plain `predict()` loop."""
    from ultralytics import YOLO

    model, counts = YOLO(weights), []
    for sample in dataset:
        boxes = model.predict(str(sample.path), verbose=False, **arguments)[0].boxes
        predictions = list(zip(boxes.cls.tolist(), boxes.conf.tolist(), boxes.xyxy.tolist(), strict=True))
        counts.append(count_matches(predictions, list(zip(sample.classes, sample.boxes, strict=True))))
    return counts
