"""The function that evaluates each marker. The plugin imports this module only when a test has a gate."""

from collections.abc import Callable

from ..errors import DetgateError
from ..metrics.view import MetricView
from ..utils.formatting import format_count
from .agreement import check_agreement, check_score_shift
from .markers import MARKERS
from .regression import check_lost_objects, check_regression
from .result import GateResult
from .spec import Gate, GateContext
from .threshold import check_duplicates, check_label_count, check_latency, check_threshold

GATE_FUNCTIONS: dict[str, Callable[[Gate, GateContext], list[GateResult]]] = {
    **{name: check_threshold for name, marker in MARKERS.items() if marker.metric},  # min_recall, min_map, ...
    "min_labels": check_label_count,
    "max_latency": check_latency,
    "no_regression": check_regression,
    "max_lost": check_lost_objects,
    "min_agreement": check_agreement,
    "max_score_shift": check_score_shift,
    "max_leaked": check_duplicates,
    "max_duplicates": check_duplicates,
}


def evaluate_gate(gate: Gate, context: GateContext) -> list[GateResult]:
    """Return one result for each metric, class and slice that `gate` checks."""
    results = GATE_FUNCTIONS[gate.name](gate, context)
    view = context.pair.after if context.pair else context.view
    if view and gate.metrics and all(metric.is_best_without_detections for metric in gate.metrics):
        _validate_has_detections(gate, view)
    return results


def _validate_has_detections(gate: Gate, view: MetricView) -> None:
    """Raise if the whole dataset has labels, but no detection above the model's conf or that of `gate`."""
    table, operating_point = view.full_table, view.info.operating_point
    points = operating_point, operating_point.override(gate.conf)
    if table.label_counts.any() and not any(point.compute_keep_mask(table.detections).any() for point in points):
        labels = format_count(int(table.label_counts.sum()), "label")
        raise DetgateError(
            f"{view.info.model} has no detections at {operating_point.format_conf(view.class_names)} in "
            f"{view.info.dataset.title}, which has {labels}, so its lack of false positives shows nothing. "
            "Check the model or the predictions, detgate_conf and detgate_class_map."
        )
