"""The DataFrames of a report. Their column names are public. pandas is slow to import, so it is imported on use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..structures.arrays import FloatArray, IndexArray, ObjectArray
from ..structures.columns import Objects
from .counts import CountColumns
from .definitions import PER_CLASS_METRICS, CountMetric
from .error_analysis import FALSE_POSITIVE_CAUSES, ISSUE_NAMES, MISS_CAUSES, DetectionErrors, LabelIssues
from .view import MetricView

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_DENSE_CONFUSION_CLASSES = 2_000  # A larger dense matrix would take hundreds of megabytes.

type Columns = dict[str, list[str] | FloatArray | IndexArray]


def compute_image_columns(view: MetricView) -> Columns:
    names, counts = view.info.dataset.image_names, view.compute_image_counts(None, view.info.operating_point)
    return {"image": [names[index] for index in view.image_indices.tolist()], **_to_count_columns(counts)}


def compute_class_columns(view: MetricView) -> Columns:
    classes, operating_point = view.info.class_names.unique_indices, view.info.operating_point
    counts = view.compute_class_counts(operating_point).take(classes)
    columns: Columns = {"cls": [view.class_names[cls] for cls in classes], **_to_count_columns(counts)}
    for metric in PER_CLASS_METRICS:
        if isinstance(metric, CountMetric):
            values = metric.compute_from_terms(metric.compute_terms(counts))
        else:
            values = view.compute_ap(metric.resolve_iou(operating_point, None))[classes]
        is_defined = (counts.tp + counts.fn > 0) | (not metric.needs_labels)
        columns[metric.name] = np.where(is_defined & view.supports_metric(metric), values, np.nan)
    return columns


def build_per_image_frame(view: MetricView) -> DataFrame:
    return _build_frame(compute_image_columns(view))


def build_per_class_frame(view: MetricView) -> DataFrame:
    return _build_frame(compute_class_columns(view)).set_index("cls")


def build_class_changes_frame(before: MetricView, after: MetricView) -> DataFrame:
    old, new = compute_class_columns(before), compute_class_columns(after)
    columns = {"cls": new["cls"], "labels": new["labels"]}
    for name in (metric.name for metric in PER_CLASS_METRICS):
        change = np.subtract(new[name], old[name])
        columns |= {f"{name}_before": old[name], f"{name}_after": new[name], f"{name}_change": change}
    return _build_frame(columns).set_index("cls")


def build_grouped_frame(view: MetricView, key: str, cls: int | None) -> DataFrame:
    rows = []
    for value, group in view.group_by(key).items():
        tp, fp, fn = group.compute_counts(cls, group.info.operating_point)
        fp_or_nan = fp if group.selection.label_rows is None else np.nan  # Detections have no attributes.
        counts = {"labels": tp + fn, "detections": tp + fp_or_nan, "tp": tp, "fp": fp_or_nan, "fn": fn}
        metrics = {metric.name: group.compute_metric_or_nan(metric, cls) for metric in PER_CLASS_METRICS}
        rows.append({"value": value, "images": len(group.image_indices), **counts, **metrics})
    return _build_frame(rows).set_index("value").rename_axis(key)


def build_misses_frame(view: MetricView, errors: DetectionErrors) -> DataFrame:
    scores = np.append(view.table.detections.score, np.nan)[errors.related_rows]  # NO_INDEX selects the NaN.
    causes = _lookup_names(MISS_CAUSES, errors.cause)
    return _build_object_frame(view, view.table.labels, errors.rows, score=scores, iou=errors.iou, cause=causes)


def build_false_positives_frame(view: MetricView, errors: DetectionErrors) -> DataFrame:
    detections, causes = view.table.detections, _lookup_names(FALSE_POSITIVE_CAUSES, errors.cause)
    scores = detections.score[errors.rows].astype(float)
    return _build_object_frame(view, detections, errors.rows, score=scores, iou=errors.iou, cause=causes)


def build_detections_frame(view: MetricView) -> DataFrame:
    table, operating_point = view.table, view.info.operating_point
    detections, (true_positives, ignored_rows) = table.detections, table.get_matches(operating_point.iou)
    outcomes = np.full(len(detections), "fp" if view.info.dataset.is_labeled else "no labels", object)
    outcomes[true_positives.detection_indices], outcomes[ignored_rows] = "tp", "ignored"
    outcomes[~operating_point.compute_keep_mask(detections)] = "below conf"
    iou, is_included = np.full(len(detections), np.nan), table.detections_in_slice.copy()
    iou[true_positives.detection_indices], is_included[true_positives.detection_indices] = true_positives.iou, True
    rows = np.flatnonzero(is_included)
    scores = detections.score[rows].astype(float)
    return _build_object_frame(view, detections, rows, score=scores, iou=iou[rows], outcome=outcomes[rows])


def build_label_issues_frame(view: MetricView) -> DataFrame:
    issues = view.find_label_issues()
    names = _lookup_names(ISSUE_NAMES, issues.issue)
    return _build_object_frame(view, issues, slice(None), issue=names, score=issues.score)


def build_confusion_frame(view: MetricView) -> DataFrame:
    from pandas import DataFrame
    from pandas.arrays import SparseArray

    classes = [*view.info.class_names.unique_indices, len(view.class_names)]
    names, size = _lookup_names([*view.class_names, get_background_name(view.class_names)], classes), len(classes)
    true, predicted = (np.searchsorted(classes, column) for column in view.analyze_errors().compute_confusion_pairs())
    if size <= MAX_DENSE_CONFUSION_CLASSES:
        matrix = np.bincount(true * size + predicted, minlength=size**2).reshape(size, -1)
        frame = DataFrame(matrix, index=names, columns=names)
    else:
        order, empty = np.argsort(predicted), SparseArray(np.zeros(size, int), fill_value=0)
        parts = np.split(true[order], np.searchsorted(predicted[order], np.arange(1, size)))
        data = (SparseArray(np.bincount(rows, minlength=size), fill_value=0) if len(rows) else empty for rows in parts)
        frame = DataFrame(dict(zip(names, data, strict=True)), index=names)
    return frame.rename_axis(index="true", columns="predicted")


def get_background_name(class_names: Sequence[str]) -> str:
    return "(background)" if "background" in class_names else "background"


def _build_frame(data: Mapping[str, object] | Sequence[Mapping[str, object]]) -> DataFrame:
    from pandas import DataFrame

    return DataFrame(data)


def _build_object_frame(
    view: MetricView, objects: Objects | LabelIssues, rows: IndexArray | slice, **columns: FloatArray | ObjectArray
) -> DataFrame:
    images = _lookup_names(view.info.dataset.image_names, objects.image[rows])
    classes, (x1, y1, x2, y2) = _lookup_names(view.class_names, objects.cls[rows]), objects.boxes[rows].T
    return _build_frame({"image": images, "cls": classes, "x1": x1, "y1": y1, "x2": x2, "y2": y2, **columns})


def _to_count_columns(counts: CountColumns) -> Columns:
    tp, fp, fn = counts.tp, counts.fp, counts.fn
    return {"labels": tp + fn, "detections": tp + fp, "tp": tp, "fp": fp, "fn": fn}


def _lookup_names(names: Sequence[str], indices: IndexArray | list[int]) -> ObjectArray:
    return np.array(names, object)[indices]
