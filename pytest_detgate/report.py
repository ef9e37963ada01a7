"""The public `Report`, and `evaluate`, which creates one without pytest."""

from __future__ import annotations

import math
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from .conditions import Condition
from .datasets.dataset import Dataset
from .errors import DetgateError
from .evaluation.evaluation import Evaluation
from .evaluation.evaluator import Evaluator
from .metrics import dataframes, definitions
from .metrics.comparison import Comparison
from .metrics.counts import Counts
from .metrics.definitions import Metric
from .metrics.match_table import MatchTable
from .metrics.slicing import ImageSelector, MetaSelector, RegionSelector, SizeSelector, SliceSpec
from .metrics.view import ClassSelector, MetricView
from .metrics.weak_slices import WEAK_SLICE_COLUMNS, find_weak_slices
from .model import Model
from .settings import MODEL_SETTINGS, REPORT_FORMATS, Settings
from .utils.formatting import format_count

if TYPE_CHECKING:
    from pandas import DataFrame

PYTEST_ONLY_SETTINGS = ("baseline", "base_ref", "table", *REPORT_FORMATS)
DATASET_LOADING_SETTINGS = ("images", "metadata", "ignored_labels")


def evaluate(model: object = None, dataset: object = None, **settings: Any) -> Report:
    """Evaluate `model` (weights, a `YOLO`, a callable or a `Model`) on `dataset` (a path or a `Dataset`).

    `settings` are those of the plugin, without the `detgate_` prefix. With `predictions=`, leave `model` as None.
    """
    if ignored := [name for name in PYTEST_ONLY_SETTINGS if settings.get(name)]:
        raise DetgateError(f"evaluate() has no gates or output files, so {ignored[0]}= would be ignored. Use pytest.")
    if isinstance(dataset, Dataset):
        ignored = [name for name in DATASET_LOADING_SETTINGS if settings.get(name)]
        if settings.get("split", dataset.split) != dataset.split:
            ignored.append("split")
        if ignored:
            hint = "Pass it to load_dataset."
            raise DetgateError(f"The dataset is already loaded, so {ignored[0]}= would be ignored. {hint}")
    evaluator = Evaluator(Settings(settings), retain_images=False)
    model_settings = {name: value for name, value in settings.items() if name in MODEL_SETTINGS}
    evaluation = evaluator.evaluate(Model(model, **model_settings), dataset)
    info = evaluation.view.info
    if info.max_dropped_score > info.operating_point.min_conf:
        warnings.warn(info.notes[-1], stacklevel=2)
    return Report(evaluator, evaluation)


class Report:
    """A detector's results on a dataset, or on a slice of it. `cls` is a class name or index, or None for all."""

    def __init__(self, evaluator: Evaluator, evaluation: Evaluation, view: MetricView | None = None) -> None:
        self._evaluator, self._evaluation, self.view = evaluator, evaluation, view or evaluation.view
        self.info = self.view.info

    def counts(self, cls: ClassSelector = None, *, conf: float | None = None, iou: float | None = None) -> Counts:
        """Return the numbers of true positives, false positives and misses."""
        view = self._get_labeled_view("a count of true positives and errors")
        index = view.resolve_class(cls)
        return view.compute_counts(index, view.resolve_operating_point(conf, iou, index))

    def precision(self, cls: ClassSelector = None, *, conf: float | None = None, iou: float | None = None) -> float:
        """Return the fraction of detections that are true positives, or 0 if there are no detections."""
        return self._get_metric(definitions.PRECISION, cls, conf, iou)

    def recall(self, cls: ClassSelector = None, *, conf: float | None = None, iou: float | None = None) -> float:
        """Return the fraction of labels that are detected."""
        return self._get_metric(definitions.RECALL, cls, conf, iou)

    def f1(self, cls: ClassSelector = None, *, conf: float | None = None, iou: float | None = None) -> float:
        """Return the harmonic mean of precision and recall."""
        return self._get_metric(definitions.F1, cls, conf, iou)

    def map(self, cls: ClassSelector = None, *, iou: float | None = None) -> float:
        """Return COCO's AP of `cls`, or its mean over the classes with labels. `iou=None` averages 0.50 to 0.95."""
        return self._get_metric(definitions.MAP, cls, None, iou)

    def map50(self, cls: ClassSelector = None) -> float:
        """Return `map` at IoU 0.5."""
        return self._get_metric(definitions.MAP50, cls, None)

    def escape_rate(self, cls: ClassSelector = None, *, conf: float | None = None) -> float:
        """Return the fraction of the images with a label of `cls` that have no detection of `cls`."""
        return self._get_metric(definitions.ESCAPE_RATE, cls, conf)

    def overkill_rate(self, cls: ClassSelector = None, *, conf: float | None = None) -> float:
        """Return the fraction of the images without a label of `cls` that have a detection of `cls`."""
        return self._get_metric(definitions.OVERKILL_RATE, cls, conf)

    def count_error(self, cls: ClassSelector = None, *, conf: float | None = None) -> float:
        """Return the mean absolute difference between an image's numbers of detections and labels."""
        return self._get_metric(definitions.COUNT_ERROR, cls, conf)

    def false_positives_per_image(
        self, cls: ClassSelector = None, *, conf: float | None = None, iou: float | None = None
    ) -> float:
        """Return the mean number of false positives in an image."""
        return self._get_metric(definitions.FALSE_POSITIVES_PER_IMAGE, cls, conf, iou)

    @overload
    def best_conf(  # type: ignore[overload-overlap]
        self, cls: Literal["*"], *, min_precision: float | None = None, min_recall: float | None = None
    ) -> dict[str, float]: ...
    @overload
    def best_conf(
        self, cls: ClassSelector = None, *, min_precision: float | None = None, min_recall: float | None = None
    ) -> float: ...
    def best_conf(
        self, cls: ClassSelector = None, *, min_precision: float | None = None, min_recall: float | None = None
    ) -> float | dict[str, float]:
        """Return the confidence with the best F1 within the limits. `cls="*"` returns a dict for `class_conf`."""
        view, limits = self.view, (min_precision, min_recall)
        if cls != "*":
            return view.find_best_conf(view.resolve_class(cls), *limits)
        view.validate_metric(definitions.F1, None)
        return {view.class_names[index]: view.find_best_conf(index, *limits) for index in view.labeled_classes}

    @property
    def per_image(self) -> DataFrame:
        """The labels, detections, tp, fp and fn of each image, in dataset order."""
        return dataframes.build_per_image_frame(self._get_labeled_view("per_image"))

    @property
    def per_class(self) -> DataFrame:
        """The counts and metrics of each class. A metric that needs labels is NaN for a class without any."""
        return dataframes.build_per_class_frame(self._get_labeled_view("per_class"))

    @property
    def detections(self) -> DataFrame:
        """One row for each detection above the minimum score, with its outcome."""
        return dataframes.build_detections_frame(self.view)

    @property
    def misses(self) -> DataFrame:
        """One row for each missed label, with its cause and the score and IoU of the related detection."""
        return dataframes.build_misses_frame(self.view, self._get_labeled_view("a miss").analyze_errors().misses)

    @property
    def false_positives(self) -> DataFrame:
        """One row for each false positive, with its cause and its IoU with the related label."""
        self.view.validate_metric(definitions.FALSE_POSITIVES, None)
        return dataframes.build_false_positives_frame(self.view, self.view.analyze_errors().false_positives)

    @property
    def confusion(self) -> DataFrame:
        """The confusion matrix of true classes (rows) by predicted classes (columns), including background."""
        return dataframes.build_confusion_frame(self._get_labeled_view("confusion"))

    @property
    def label_issues(self) -> DataFrame:
        """The definite label issues, followed by those that the model's confident detections suggest."""
        return dataframes.build_label_issues_frame(self._get_labeled_view("label_issues"))

    def where(
        self,
        images: ImageSelector | None = None,
        size: SizeSelector | None = None,
        meta: MetaSelector | None = None,
        region: RegionSelector | None = None,
    ) -> Report:
        """Return the report on a slice: some images, or the objects of some size, attribute or region."""
        spec = SliceSpec.from_arguments(images, size, meta, region)
        return Report(self._evaluator, self._evaluation, self.view.select(spec))

    def by(self, key: str, cls: ClassSelector = None) -> DataFrame:
        """Return the counts and metrics for each value of the image metadata or label attribute `key`."""
        return dataframes.build_grouped_frame(self._get_labeled_view("by()"), key, self.view.resolve_class(cls))

    def weak_slices(self, cls: ClassSelector = None) -> DataFrame:
        """Return the metadata values, attributes and sizes whose recall is significantly below that of the rest."""
        from pandas import DataFrame

        index = self.view.resolve_class(cls)
        self.view.require_labels(index, "recall")
        return DataFrame(find_weak_slices(self.view, index, self.info.operating_point), columns=WEAK_SLICE_COLUMNS)

    def under(self, condition: Condition) -> Report:
        """Return the report on the images after applying `condition` to them."""
        evaluation = self._evaluator.evaluate_under(self._evaluation, condition)
        return Report(self._evaluator, evaluation, evaluation.view.select_like(self.view))

    def compare(self, other: Report) -> Comparison:
        """Return the changes from the report `other` to this one."""
        if not isinstance(other, Report):
            raise DetgateError(f"compare() takes another report, not {other!r}. Use detgate.evaluate(model).")
        return Comparison(before=other.view, after=self.view)

    def to_dict(self) -> dict[str, float]:
        """Return every metric that is defined, under keys such as "recall/bolt" and "recall/all"."""
        view = self._get_labeled_view("to_dict()")
        overall_name = "all classes" if "all" in view.class_names else "all"
        classes = {overall_name: None} | {view.class_names[cls]: cls for cls in view.info.class_names.unique_indices}
        values: dict[str, float] = {}
        for name, cls in classes.items():
            counts = view.compute_counts(cls, view.info.operating_point)
            if any(counts) or cls is None:
                values |= {f"labels/{name}": float(counts.tp + counts.fn), f"tp/{name}": float(counts.tp)}
                for metric in definitions.METRICS.values():
                    values[f"{metric.name}/{name}"] = view.compute_metric_or_nan(metric, cls)
        return {key: value for key, value in values.items() if not math.isnan(value)}

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the HTML report to `path`. An existing file is replaced only if it is empty or an earlier report."""
        from .reporting.standalone import write_html_report

        write_html_report(replace(self._evaluation, view=self.view), Path(os.path.abspath(os.path.expanduser(path))))

    @property
    def notes(self) -> tuple[str, ...]:
        """The notes on this evaluation, as in the summary and the JSON report."""
        return self.info.notes

    @property
    def table(self) -> MatchTable:
        return self.view.table

    def __repr__(self) -> str:
        images = format_count(len(self.view.image_indices), "image")
        tp, fp, fn = self.view.compute_counts(None, self.info.operating_point)
        if not self.info.dataset.is_labeled:
            return f"<Report of {images} without labels: {format_count(fp, 'detection')}>"
        return f"<Report of {images}: tp={tp} fp={fp} fn={fn}>"

    def _repr_html_(self) -> str | None:
        from .reporting.standalone import render_notebook_html

        return render_notebook_html(self.view) if self.info.dataset.is_labeled else None

    def _get_metric(self, metric: Metric, cls: ClassSelector, conf: float | None, iou: float | None = None) -> float:
        return self._get_labeled_view(metric.title).compute_metric(metric, self.view.resolve_class(cls), conf, iou)

    def _get_labeled_view(self, subject: str) -> MetricView:
        self.view.require_labeled_dataset(subject)
        return self.view
