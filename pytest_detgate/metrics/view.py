"""A match table restricted to a slice. Gates and reports compute every metric through it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..errors import DetgateError
from ..settings import validate_argument, validate_fraction, validate_iou
from ..structures.arrays import NO_INDEX, BoolArray, FloatArray, IndexArray, find_rows, make_mask
from ..structures.class_names import ClassNames
from ..structures.columns import Detections
from ..utils.formatting import escape_control_characters, format_list, quote
from .counts import CountColumns, Counts, OperatingPoint, OutcomeCounter
from .definitions import F1, PRECISION, RECALL, CountMetric, Metric
from .error_analysis import ErrorAnalysis, LabelIssues, find_definite_issues, find_suspected_issues
from .match_table import ConfidenceCurve, LRUMemo, MatchTable
from .slicing import EvaluationDataset, SliceSelection, SliceSpec

type ClassSelector = str | int | None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ReportInfo:
    dataset: EvaluationDataset
    model: str
    class_names: ClassNames
    operating_point: OperatingPoint
    min_score: float = 0.0  # Detections at or below this score were not collected.
    min_score_hint: str = "Raise conf."
    is_filtered_at_conf: bool = False  # Each class's minimum score is its conf, as after a `postprocess`.
    unsupported_classes: frozenset[int] = frozenset()  # Dataset classes that the model is known not to have.
    merged_classes: Mapping[str, str] = field(default_factory=dict)  # Dataset class to the class that includes it.
    engine: str = ""
    notes: tuple[str, ...] = ()
    max_dropped_score: float = 0.0  # The highest score among the detections that max_det dropped.
    input_size: Sequence[int] | None = None  # The height and width that the model downscales images to fit.

    def get_min_score(self, cls: int | None) -> float:
        if not self.is_filtered_at_conf:
            return self.min_score
        classes = [None, *dict(self.operating_point.class_conf)] if cls is None else [cls]
        return max(map(self.operating_point.get_conf, classes))

    def validate_conf(self, conf: float, min_score: float) -> None:
        if conf < min_score:
            problem = f"conf {conf:g} is below {min_score:g}, the lowest score collected from {self.model}"
            raise DetgateError(f"{problem}, so the counts would be wrong. {self.min_score_hint}")

    @cached_property
    def image_index_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.dataset.image_names)}


class MetricCache:
    """A match table and the most recent large results derived from it. They are shared by the views of one `info`."""

    def __init__(self, table: MatchTable, info: ReportInfo) -> None:
        self.table, self._sizes, self._iou = table, info.dataset.sizes, info.operating_point.iou
        self.counters, self.analyses = LRUMemo[OutcomeCounter](2), LRUMemo[ErrorAnalysis](2)
        self.curves = LRUMemo[ConfidenceCurve](4)
        self.slices = LRUMemo[MetricCache](1)  # Only the latest slice keeps a table, so slices use little memory.

    @cached_property
    def definite_issues(self) -> LabelIssues:
        return find_definite_issues(self.table.labels, self._sizes, self.table.similarity)

    @cached_property
    def label_issues(self) -> LabelIssues:
        table, definite = self.table, self.definite_issues
        nearby, matches = table.nearby_pairs.pairs, table.get_matches(self._iou).true_positives
        issues = definite.concatenate(find_suspected_issues(table.labels, table.detections, nearby, matches, definite))
        in_slice, has_label = np.empty(len(issues.issue), bool), issues.label_rows != NO_INDEX
        in_slice[has_label] = table.labels_in_slice[issues.label_rows[has_label]]
        in_slice[~has_label] = table.detections_in_slice[issues.related_rows[~has_label]]
        return issues.take(in_slice)


class MetricView:
    """The metrics of one evaluation on a `selection`, which `scope` describes. `cls=None` means all classes."""

    def __init__(
        self, info: ReportInfo, data: MatchTable | MetricCache, selection: SliceSelection | None = None, scope: str = ""
    ) -> None:
        self.info, self.selection, self.scope = info, selection or SliceSelection(), scope
        self._full_cache = data if isinstance(data, MetricCache) else MetricCache(data, info)
        self.full_table = self._full_cache.table
        self.similarity_name = self.full_table.geometry.similarity_name
        self.class_names: Sequence[str] = info.class_names.names
        self._class_counts = LRUMemo[CountColumns](4)

    @property
    def table(self) -> MatchTable:
        return self._slice_cache.table

    @property
    def image_indices(self) -> IndexArray:
        indices = self.selection.image_indices
        return np.arange(len(self.info.dataset)) if indices is None else indices

    @property
    def image_mask(self) -> BoolArray:
        return make_mask(self.image_indices, len(self.info.dataset))

    @property
    def labeled_classes(self) -> list[int]:
        return list(np.flatnonzero(self.label_counts).tolist())

    @cached_property
    def label_counts(self) -> IndexArray:
        """The number of labels of each class, excluding ignored labels."""
        if self.selection.image_indices is None or not self.selection.selects_whole_images:
            return self.table.label_counts
        table = self.full_table
        rows = find_rows(table.labels.image, self.selection.image_indices)
        return np.bincount(table.labels.cls[rows[table.counted_mask[rows]]], minlength=table.class_count)

    def count_labels(self, cls: int | None) -> int:
        return int(self.label_counts.sum() if cls is None else self.label_counts[cls])

    def count_ignored_labels(self, cls: int | None) -> int:
        if not self.full_table.has_ignored_labels:
            return 0
        counts = self.compute_class_counts(self.info.operating_point).ignored_labels
        return int(counts.sum() if cls is None else counts[cls])

    def resolve_class(self, cls: ClassSelector) -> int | None:
        if isinstance(cls, str) and cls in self.info.merged_classes and self.info.class_names.find(cls) is None:
            reason = f"because {self.info.model} does not distinguish them. Evaluate that class instead."
            raise DetgateError(f"{quote(cls)} is merged into {quote(self.info.merged_classes[cls])}, {reason}")
        return None if cls is None else self.info.class_names.get_index(cls)

    def resolve_operating_point(
        self, conf: float | None = None, iou: float | None = None, cls: int | None = None
    ) -> OperatingPoint:
        """Return the operating point with the user's `conf` and `iou`, after validating them for `cls`."""
        conf = None if conf is None else validate_argument("conf", validate_fraction, conf)
        iou = None if iou is None else validate_argument("iou", validate_iou, iou)
        resolved = self.info.operating_point.override(conf, iou)
        min_score = self.info.min_score if conf is None else self.info.get_min_score(cls)
        self.info.validate_conf(resolved.min_conf if cls is None else resolved.get_conf(cls), min_score)
        return resolved

    def compute_metric(
        self, metric: Metric, cls: int | None, conf: float | None = None, iou: float | None = None
    ) -> float:
        operating_point = self.resolve_operating_point(conf, iou, cls)
        self.validate_metric(metric, cls)
        if isinstance(metric, CountMetric):
            return metric.compute(self, cls, operating_point)
        ap = self.compute_ap(metric.resolve_iou(operating_point, iou))
        return float(np.nanmean(ap) if cls is None else ap[cls])

    def compute_metric_or_nan(self, metric: Metric, cls: int | None) -> float:
        is_defined = self.supports_metric(metric) and self.is_metric_defined(metric, cls)
        return self.compute_metric(metric, cls) if is_defined else np.nan

    def compute_counts(self, cls: int | None, operating_point: OperatingPoint) -> Counts:
        return self.compute_class_counts(operating_point, cls).sum_counts()

    def compute_class_counts(self, operating_point: OperatingPoint, cls: int | None = None) -> CountColumns:
        """Return one row for each class, or only the row of `cls`."""
        key, images = (operating_point, self._choose_counted_class(operating_point, cls)), self.selection.image_indices
        counts = self._class_counts.get_or_compute(key, lambda: self.get_counter(*key).count_by_class(images))
        return counts if cls is None else counts.take([cls])

    def compute_image_counts(self, cls: int | None, operating_point: OperatingPoint) -> CountColumns:
        """Return one row for each of `image_indices`."""
        counter = self.get_counter(operating_point, self._choose_counted_class(operating_point, cls))
        return counter.count_by_image(cls, self.selection.image_indices)

    def get_counter(self, operating_point: OperatingPoint, cls: int | None = None) -> OutcomeCounter:
        # Images are matched independently, so a slice of whole images needs no table of its own.
        cache = self._full_cache if self.selection.selects_whole_images else self._slice_cache
        key, shape = (operating_point, cls), (cache.table.class_count, len(self.info.dataset))
        return cache.counters.get_or_compute(key, lambda: OutcomeCounter(cache.table.get_object_keys(*key), *shape))

    def compute_ap(self, iou: float | None) -> FloatArray:
        return self.table.compute_ap(iou)

    def compute_curve(self, cls: int | None, iou: float) -> ConfidenceCurve:
        cache, min_score, image_count = self._slice_cache, self.info.get_min_score(cls), len(self.image_indices)
        key = cls, iou
        return cache.curves.get_or_compute(key, lambda: ConfidenceCurve(cache.table, *key, min_score, image_count))

    def find_best_conf(self, cls: int | None, min_precision: float | None, min_recall: float | None) -> float:
        """Return the highest confidence that maximizes F1 subject to `min_precision` and `min_recall`."""
        self.validate_metric(F1, cls)
        curve = self.compute_curve(cls, self.info.operating_point.iou)
        is_feasible, constraints = np.ones(len(curve.counts.tp), bool), []
        for metric, minimum in ((PRECISION, min_precision), (RECALL, min_recall)):
            if minimum is not None:
                threshold = validate_argument(f"min_{metric.name}", validate_fraction, minimum)
                is_feasible &= curve.compute_values(metric) >= threshold
                constraints.append(f"{metric.name} >= {minimum}")
        if not is_feasible.any():
            goal = " and ".join(constraints) + self._format_class("for", cls)
            raise DetgateError(f"No confidence gives {goal}. Lower min_precision or min_recall.")
        return curve.find_conf(int(np.argmax(np.where(is_feasible, curve.compute_values(F1), -1))))

    def analyze_errors(self, operating_point: OperatingPoint | None = None) -> ErrorAnalysis:
        key, cache = operating_point or self.info.operating_point, self._slice_cache
        return cache.analyses.get_or_compute(key, lambda: ErrorAnalysis(cache.table, key, cache.definite_issues))

    def find_label_issues(self) -> LabelIssues:
        """Return the definite issues, followed by the suspected issues by descending score."""
        return self._slice_cache.label_issues

    # Validation. `subject` names the value or gate that was requested, for the error message.

    def is_metric_defined(self, metric: Metric, cls: int | None) -> bool:
        """Return whether the slice contains the labels or images that the denominator of `metric` counts."""
        if metric.needs_labels:
            return self.count_labels(cls) > 0
        if isinstance(metric, CountMetric) and metric.undefined_reason:
            return bool(metric.compute_total_terms(self, cls, self.info.operating_point).denominator[0])
        return True

    def supports_metric(self, metric: Metric) -> bool:
        """Return False if `metric` uses false positives and the slice is by label attribute, which detections lack."""
        return self.selection.label_rows is None or not metric.penalizes_false_positives

    def validate_metric(self, metric: Metric, cls: int | None) -> None:
        self.require_labeled_dataset(metric.title)
        if metric.penalizes_false_positives:
            self.reject_attribute_slice(metric.title)
        if metric.needs_labels:
            self.require_labels(cls, metric.title)
        elif isinstance(metric, CountMetric) and not self.is_metric_defined(metric, cls):
            subject, scope = f"{metric.title}{self._format_class('of', cls)}", self.scope or "this split"
            raise DetgateError(f"The {subject} is undefined in {scope}: {metric.undefined_reason}.")

    def require_labeled_dataset(self, subject: str) -> None:
        dataset = self.info.dataset
        if not dataset.is_labeled:
            hint = f"only min_agreement and max_score_shift work without labels. {dataset.unlabeled_reason}"
            raise DetgateError(f"{dataset.title} has no labels, so {subject} is undefined; {hint}")

    def reject_attribute_slice(self, subject: str) -> None:
        if self.selection.label_rows is not None:
            hint = "Evaluate recall, misses or lost objects for this slice."
            raise DetgateError(f"Detections have no attributes, so {subject} is undefined in {self.scope}. {hint}")

    def require_labels(self, cls: int | None, subject: str) -> None:
        self.require_labeled_dataset(subject)
        if not self.count_labels(cls):
            names = format_list(self.class_names[index] for index in self.labeled_classes)
            hint = f"Add some, or evaluate a class that has labels: {names}" if names else "Evaluate images with labels"
            labels, scope = f"labels{self._format_class('of', cls)}", self.scope or "this split"
            raise DetgateError(f"There are no {labels} in {scope}, so {subject} is undefined. {hint}.")

    def select(self, spec: SliceSpec) -> MetricView:
        if spec.selects_all:
            return self
        selection = self.selection.apply_spec(spec, self.info.dataset, self.info.image_index_by_name)
        view = self._create_slice(selection, str(spec))
        if not len(view.image_indices):
            examples = format_list((self.info.dataset.image_names[index] for index in self.image_indices[:4]), 3)
            raise DetgateError(f"The slice ({spec}) selects no image. Names look like: {examples}.")
        if not (selection.selects_whole_images or view.count_labels(None) or view.table.detections_in_slice.any()):
            raise DetgateError(f"The slice ({spec}) selects no label and no detection. Choose another slice.")
        return view

    def group_by(self, key: str) -> dict[str, MetricView]:
        metadata, intersect = self.selection.resolve_key(self.info.dataset, key)
        groups = metadata.group_rows(key)
        views = {value: self._create_slice(intersect(rows), f"{key}={value}") for value, rows in groups.items()}
        return {value: view for value, view in views.items() if len(view.image_indices)}

    def select_like(self, other: MetricView) -> MetricView:
        """Return the full table of this view, restricted to the slice of `other`."""
        return MetricView(self.info, self._full_cache, other.selection, other.scope)

    def replace_detections(
        self, info: ReportInfo, detections: Detections, image_mask: BoolArray, ap_min_score: float
    ) -> MetricView:
        """Return a view of the same labels against `detections`, restricted to the images in `image_mask`."""
        table = self.full_table
        table = MatchTable(table.labels, detections, table.class_count, table.similarity, ap_min_score)
        selection = self.selection if image_mask.all() else self.selection.intersect_images(np.flatnonzero(image_mask))
        return MetricView(info, table, selection, self.scope)

    @property
    def _slice_cache(self) -> MetricCache:
        cache, selection = self._full_cache, self.selection
        if selection.image_indices is None and selection.selects_whole_images:
            return cache
        return cache.slices.get_or_compute(selection, lambda: MetricCache(cache.table.select(selection), self.info))

    def _create_slice(self, selection: SliceSelection, description: str) -> MetricView:
        scope = escape_control_characters(description)
        return MetricView(self.info, self._full_cache, selection, f"{self.scope}, {scope}" if self.scope else scope)

    def _choose_counted_class(self, operating_point: OperatingPoint, cls: int | None) -> int | None:
        """Count all classes at the default operating point, which most gates share, and otherwise only `cls`."""
        return None if operating_point == self.info.operating_point else cls

    def _format_class(self, preposition: str, cls: int | None) -> str:
        return "" if cls is None else f" {preposition} {quote(self.class_names[cls])}"
