"""Conversion of evaluations and comparisons to the serializable summaries in `schema`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64

from ..baselines.pairing import EntryPair, EvaluationPair
from ..conditions import get_condition_name
from ..evaluation.evaluation import Evaluation
from ..metrics.comparison import Comparison
from ..metrics.confidence_bounds import TWO_SIDED_95, TrialSums, compute_lower_bound
from ..metrics.dataframes import Columns, compute_class_columns, compute_image_columns
from ..metrics.definitions import PER_CLASS_METRICS, PRECISION, RECALL
from ..metrics.error_analysis import FALSE_POSITIVE_CAUSES, ISSUE_NAMES, MISS_CAUSES
from ..metrics.view import MetricView
from ..structures.arrays import IndexArray
from .schema import ChangeSummary, ClassChange, ClassRow, CountRow, EvaluationSummary, LabelIssueRow

MAX_LABEL_ISSUES = 100


def compute_evaluation_id(evaluation: Evaluation) -> str:
    """Hash the content of `evaluation`, so that every process computes the same id."""
    view = evaluation.view
    info, labels, detections = view.info, view.full_table.labels, view.full_table.detections
    origin = info.model, evaluation.model.path, info.dataset.source, info.dataset.title, _get_condition(evaluation)
    clean_id = evaluation.clean and compute_evaluation_id(evaluation.clean)
    digest = xxh3_64(ascii([*origin, info.operating_point, view.class_names, clean_id]).encode())
    label_columns = labels.image, labels.cls, labels.boxes
    for column in (*label_columns, detections.image, detections.cls, detections.score, detections.boxes):
        digest.update(np.ascontiguousarray(column).ravel().data)
    return digest.hexdigest()


def summarize_evaluation(
    evaluation: Evaluation, evaluation_id: str, clean_id: str | None = None, fixtures: str = ""
) -> EvaluationSummary:
    view, names = evaluation.view, evaluation.view.class_names
    info, operating_point, is_labeled = view.info, view.info.operating_point, view.info.dataset.is_labeled
    image_columns = compute_image_columns(view)
    if not is_labeled:
        image_columns["fp"] = np.zeros(len(image_columns["fp"]), int)
    overall, *classes = _build_class_rows(view)
    summary = EvaluationSummary(
        id=evaluation_id,
        model=info.model,
        dataset=f"{info.dataset.title}, {view.scope}" if view.scope else info.dataset.title,
        is_labeled=is_labeled,
        fixtures=fixtures,
        engine=info.engine,
        geometry=view.full_table.geometry,
        conf=operating_point.conf,
        class_conf=[(names[cls], conf) for cls, conf in operating_point.class_conf],
        iou=operating_point.iou,
        condition=_get_condition(evaluation),
        clean_id=clean_id,
        notes=list(info.notes),
        overall=overall,
        classes=classes,
        images=list(map(CountRow, *_convert_to_lists(image_columns), strict=True)),
    )
    if is_labeled:
        _add_intervals(view, [overall, *classes])
        analysis, issues = view.analyze_errors(), view.find_label_issues()
        summary.miss_causes = _count_by_name(analysis.misses.cause, MISS_CAUSES)
        summary.false_positive_causes = _count_by_name(analysis.false_positives.cause, FALSE_POSITIVE_CAUSES)
        summary.label_issue_counts = _count_by_name(issues.issue, ISSUE_NAMES)
        first = issues.take(np.arange(min(len(issues.issue), MAX_LABEL_ISSUES)))
        columns = first.image, first.cls, first.score.tolist(), first.boxes.round(1).tolist(), first.issue
        summary.first_label_issues = [
            LabelIssueRow(info.dataset.image_names[image], names[cls], round(score, 5), box, ISSUE_NAMES[issue])
            for image, cls, score, box, issue in zip(*columns, strict=True)
        ]
    return summary


def summarize_change(pair: EvaluationPair, evaluation_id: str) -> ChangeSummary:
    change_id = f"{evaluation_id} {pair.source}"
    change = ChangeSummary(change_id, evaluation_id, pair.role, pair.source, pair.notes, pair.headline)
    if isinstance(pair, EntryPair) and not pair.coverage.alignment.has_same_images:
        change.shared_image_count = len(pair.after.image_indices)
    if not pair.after.info.dataset.is_labeled:
        return change
    overall, *classes = zip(_build_class_rows(pair.before), _build_class_rows(pair.after), strict=True)
    change.overall = _build_class_change(*overall)
    change.classes = [_build_class_change(before, after) for before, after in classes if after.labels]
    change.id += f" {change.overall}"
    comparison = Comparison(pair.before, pair.after)
    change.lost_count, change.gained_count = len(comparison.lost_rows), len(comparison.gained_rows)
    change.new_false_positive_count = comparison.new_false_positive_count
    return change


def _build_class_rows(view: MetricView) -> list[ClassRow]:
    if not view.info.dataset.is_labeled:
        counts = view.compute_class_counts(view.info.operating_point).fp.tolist()
        by_class = [(view.class_names[cls], counts[cls]) for cls in view.info.class_names.unique_indices]
        return [ClassRow(name, 0, count, tp=0, fp=0, fn=0) for name, count in [("all", sum(counts)), *by_class]]
    tp, fp, fn = view.compute_counts(None, view.info.operating_point)
    metrics = [view.compute_metric_or_nan(metric, None) for metric in PER_CLASS_METRICS]
    overall = ("all", tp + fn, tp + fp, tp, fp, fn, *metrics)
    rows = [overall, *zip(*_convert_to_lists(compute_class_columns(view)), strict=True)]
    return [ClassRow(*_replace_nans(row)) for row in rows]


def _add_intervals(view: MetricView, rows: list[ClassRow]) -> None:
    """Set the 95% confidence intervals of precision and recall on the overall and per-class `rows`."""
    operating_point, class_indices = view.info.operating_point, view.info.class_names.unique_indices
    classes, counts = view.get_counter(operating_point).count_by_class_and_image(view.selection.image_indices)
    overall_counts = view.compute_image_counts(None, operating_point)
    intervals = []
    for metric in (PRECISION, RECALL):
        overall_sums = TrialSums.from_terms(metric.compute_terms(overall_counts))
        class_sums = TrialSums.from_terms(metric.compute_terms(counts), classes, len(view.class_names))
        sums = TrialSums(*np.hstack([overall_sums, np.take(class_sums, class_indices, axis=1)]))
        # The upper bound of the success rate is 1 minus the lower bound of the failure rate.
        both_rates = TrialSums(*np.hstack([sums, sums.invert()]))
        bounds = zip(*compute_lower_bound(both_rates, TWO_SIDED_95).reshape(2, -1).tolist(), sums.trials, strict=True)
        intervals.append([(success, 1 - failure) if trial_count else None for success, failure, trial_count in bounds])
    for row, precision, recall in zip(rows, *intervals, strict=True):
        row.precision_interval = None if row.precision is None else precision
        row.recall_interval = recall


def _build_class_change(before: ClassRow, after: ClassRow) -> ClassChange:
    values = ({metric.name: getattr(row, metric.name) for metric in PER_CLASS_METRICS} for row in (before, after))
    return ClassChange(after.name, *values)


def _convert_to_lists(columns: Columns) -> list[list[Any]]:
    """Return `columns` as lists of Python values. They are in the field order of `CountRow` or `ClassRow`."""
    return [column if isinstance(column, list) else column.tolist() for column in columns.values()]


def _replace_nans(row: Sequence[object]) -> list[Any]:
    return [None if isinstance(value, float) and math.isnan(value) else value for value in row]


def _count_by_name(indices: IndexArray, names: Sequence[str]) -> dict[str, int]:
    return dict(zip(names, np.bincount(indices, minlength=len(names)).tolist(), strict=True))


def _get_condition(evaluation: Evaluation) -> str | None:
    return None if evaluation.condition is None else get_condition_name(evaluation.condition)
