"""Checks that a comparison is meaningful: it covers enough data, and the earlier model has true positives to lose."""

from dataclasses import replace

from ..baselines.coverage import Coverage
from ..baselines.pairing import EntryPair, EvaluationPair
from ..errors import DetgateError
from ..metrics.view import MetricView
from ..structures.arrays import BoolArray
from .result import GateResult
from .spec import ALL_CLASSES, Gate


def validate_comparable(gate: Gate, pair: EvaluationPair, view: MetricView, is_exempt: BoolArray | None = None) -> None:
    """Raise if `gate` could pass on `pair` for lack of data.

    `view` also has the images that `pair` excludes. The new images in `is_exempt` do not count as missing.
    """
    before, metrics = pair.before, gate.metrics
    if isinstance(pair, EntryPair):
        coverage = pair.coverage if is_exempt is None else replace(pair.coverage, is_exempt=is_exempt)
        _validate_coverage(gate, coverage, view)
    needs_true_positives = not metrics or any(metric.higher_is_better or metric.needs_labels for metric in metrics)
    # If there are no labels, the gate itself raises a more specific error.
    if not (gate.uses_labels and needs_true_positives and before.count_labels(None)):
        return
    operating_point = before.info.operating_point.override(gate.conf, gate.iou)
    if metrics and not any(metric.uses_conf for metric in metrics):
        operating_point = operating_point.override(0.0, gate.iou or 0.5)
    if not before.compute_counts(None, operating_point).tp:
        raise DetgateError(
            f"{pair.source} has no true positives at {operating_point.format_conf(before.class_names)}, so no model "
            "could be worse. Check its settings and classes, or compare with a model that detects something."
        )


def select_covered_slice(gate: Gate, view: MetricView) -> MetricView:
    # Without labels, a size or region slice may be empty only because the model lost all of its detections.
    return view.select(gate.slice if gate.uses_labels else replace(gate.slice, size=None, region=None))


def annotate_zero_values(results: list[GateResult]) -> list[GateResult]:
    """Add a note to the `results` that pass only because the metric is 0 for both models."""
    note = "neither model has a true positive here"
    return [
        result.with_note(note) if result.at_least and result.before == result.after == 0 else result
        for result in results
    ]


def _validate_coverage(gate: Gate, coverage: Coverage, full_view: MetricView) -> None:
    coverage.alignment.validate_overlap(coverage.is_exempt)
    view = select_covered_slice(gate, full_view)
    coverage.validate_group_sizes(gate.slice.meta or {}, gate.by)
    classes = {coverage.after.resolve_class(cls) for cls in gate.classes if cls != ALL_CLASSES}
    if ALL_CLASSES in gate.classes:  # Include the classes that have no labels left, which the gate would skip.
        classes.update(range(len(coverage.class_names)))
    # Only the name of a removed image is known, so only a glob can determine whether it was in the slice.
    glob = gate.slice.images if isinstance(gate.slice.images, str) and not gate.slice.meta else None
    groups = view.group_by(gate.by).values() if gate.by else ()
    objects = coverage.labels if gate.uses_labels else coverage.detections
    for slice_view, slice_glob in [(view, glob), *((group, None) for group in groups)]:
        coverage.validate_images(slice_view, slice_glob)
        coverage.validate_objects(objects, slice_view, slice_glob, classes)
    coverage.validate_slice(gate.slice, view)
    if gate.uses_labels and view.info.dataset.is_labeled:
        coverage.validate_label_positions(classes)
