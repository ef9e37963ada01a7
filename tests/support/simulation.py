"""Simulated pairs of models, for measuring how often gates fail."""

from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from pytest_detgate import Dataset
from pytest_detgate.baselines.anchor import select_anchored_classes
from pytest_detgate.baselines.pairing import EvaluationPair
from pytest_detgate.gates.dispatch import evaluate_gate
from pytest_detgate.gates.markers import InputKind
from pytest_detgate.gates.spec import GateContext
from pytest_detgate.metrics.counts import OperatingPoint
from pytest_detgate.metrics.match_table import MatchTable
from pytest_detgate.metrics.view import MetricView, ReportInfo
from pytest_detgate.plugin.starter_suite import iter_gates, render_test_file
from pytest_detgate.structures.class_names import ClassNames
from pytest_detgate.structures.columns import Detections, Labels
from pytest_detgate.structures.geometry.boxes import BoxIoU

BASE_RECALL = 0.85


class ViewPair(NamedTuple):
    before: MetricView
    after: MetricView


def build_dataset(labels, image_count, class_count):
    return Dataset(
        names=[f"kind {index}" for index in range(class_count)],
        source=Path(),
        split="val",
        image_names=list(map(str, range(image_count))),
        paths=[None] * image_count,
        known_sizes=np.zeros((image_count, 2), int),
        labels=labels,
    )


def build_view(dataset, detections):
    class_names, operating_point = ClassNames(dataset.names), OperatingPoint(0.25, 0.5)
    info = ReportInfo(dataset=dataset, model="simulated", class_names=class_names, operating_point=operating_point)
    return MetricView(info, MatchTable(dataset.labels, detections, len(dataset.names), BoxIoU()))


def simulate_models(rng, image_count, class_count, recall_decrease, **options):
    """Return two models whose expected recall differs by `recall_decrease`."""
    recalls = BASE_RECALL, BASE_RECALL - recall_decrease
    return ViewPair(*simulate_series(rng, image_count, class_count, recalls, **options))


def simulate_series(rng, image_count, class_count, recalls, objects_per_image=4, long_tail=False):
    """Return a model for each of the expected `recalls`.

    The models share each object's difficulty, and each has its own per-image and per-object noise. With `long_tail`,
    the n-th class has 1/n as many labels as the first.
    """
    image = np.repeat(np.arange(image_count), 1 + rng.poisson(objects_per_image - 1, image_count))
    label_count = len(image)
    left = (np.arange(label_count) - np.searchsorted(image, image)) * 100.0
    boxes = np.column_stack([left, 0 * left, left + 50, 0 * left + 50])
    weights = 1 / np.arange(1, class_count + 1) if long_tail else np.ones(class_count)
    labels = Labels.from_boxes(image, rng.choice(class_count, label_count, p=weights / weights.sum()), boxes)
    dataset = build_dataset(labels, image_count, class_count)
    difficulty, views = rng.normal(size=label_count), []
    for recall in recalls:
        latent = 0.8 * difficulty + 0.3 * rng.normal(size=image_count)[image] + 0.52 * rng.normal(size=label_count)
        tp_rows = np.flatnonzero(latent < NormalDist().inv_cdf(recall))
        fp_rows = np.flatnonzero(rng.random(label_count) < 0.1)
        rows = np.concatenate([tp_rows, fp_rows])
        offsets = np.concatenate([rng.normal(0, 1.5, (len(tp_rows), 4)), np.tile([0, 200, 0, 200], (len(fp_rows), 1))])
        scores = np.concatenate([rng.uniform(0.4, 1, len(tp_rows)), rng.uniform(0.26, 0.7, len(fp_rows))])
        detections = Detections.from_boxes(image[rows], labels.cls[rows], scores, boxes[rows] + offsets)
        views.append(build_view(dataset, detections.sort_by_image()))
    return views


def merge_series(gate, views, uses_anchor=True):
    """Propose each model after the first, and yield what rejects it: "baseline", "anchor" or, if it is merged, None."""
    baseline = anchor = views[0]
    for view in views[1:]:
        if is_gate_failing(gate, ViewPair(baseline, view)):
            yield "baseline"
        elif uses_anchor and is_gate_failing(gate.for_anchor(), ViewPair(anchor, view)):
            yield "anchor"
        else:
            keeps_class = select_anchored_classes(anchor, view)
            old, new = anchor.full_table.detections, view.full_table.detections
            detections = old.take(keeps_class[old.cls]).concatenate(new.take(~keeps_class[new.cls]))
            baseline, anchor = view, build_view(view.info.dataset, detections)
            yield None


def evaluate_on_views(gate, views):
    """Return the results of `gate`: on both `views` if it is a comparison, and otherwise on `views.after`."""
    if gate.marker.input_kind is InputKind.PAIR:
        return evaluate_gate(gate, GateContext(pair=EvaluationPair(views.before, views.after, "simulated")))
    return evaluate_gate(gate, GateContext(view=views.after))


def is_gate_failing(gate, views):
    return any(not result.passed for result in evaluate_on_views(gate, views))


def is_starter_suite_failing(views):
    """Return whether `views.after` fails the suite that `--detgate-init` generates for `views.before`."""
    return any(is_gate_failing(gate, views) for _, gate in iter_gates(render_test_file(views.before)))
