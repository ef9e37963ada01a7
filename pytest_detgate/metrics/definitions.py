"""The table of metrics. Reports, gates, curves and significance tests all read it, so a new metric is one entry."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from ..structures.arrays import FloatArray, IndexArray
from .counts import CountColumns, OperatingPoint


class RatioTerms(NamedTuple):
    numerator: IndexArray
    denominator: IndexArray


class MetricSource(Protocol):
    """The part of `MetricView` that a `CountMetric` reads."""

    def compute_class_counts(self, operating_point: OperatingPoint, cls: int | None = None) -> CountColumns: ...
    def compute_image_counts(self, cls: int | None, operating_point: OperatingPoint) -> CountColumns: ...


@dataclass(frozen=True)
class Metric:
    """A metric. It is an average precision unless it is a `CountMetric`."""

    name: str
    title: str
    _: KW_ONLY
    higher_is_better: bool = True
    penalizes_misses: bool = False
    penalizes_false_positives: bool = False
    needs_labels: bool = False  # The metric is undefined if the slice has no label of the class.
    is_integer: bool = False
    is_fraction: bool = True
    accepts_iou: bool = True
    fixed_iou: float | None = None
    uses_conf: ClassVar[bool] = False

    @property
    def is_best_without_detections(self) -> bool:
        return not (self.penalizes_misses or self.higher_is_better)

    def resolve_iou(self, operating_point: OperatingPoint, iou: float | None) -> float | None:
        """Return the IoU threshold that the value uses, or None if there is no single one. `iou` is the user's."""
        return self.fixed_iou or iou

    def to_number(self, value: float) -> float:
        return int(value) if self.is_integer else value


@dataclass(frozen=True)
class CountMetric(Metric):
    """A count or a ratio of counts at one operating point."""

    compute_terms: Callable[[CountColumns], RatioTerms]
    _: KW_ONLY
    is_per_image: bool = False  # The terms are computed for each image and then summed.
    counts_template: str = "{numerator:,} of {denominator:,}"  # May also use tp, fp and fn.
    undefined_reason: str = ""  # Why a denominator of 0 is an error. If this is empty, the value is 0 instead.
    error_noun: str = ""  # The error that must become less frequent for the metric to improve.
    tradeoff_metric: str = ""  # The metric that gets worse when a change of conf improves this one.
    uses_conf: ClassVar[bool] = True

    def resolve_iou(self, operating_point: OperatingPoint, iou: float | None) -> float | None:
        return operating_point.iou if self.accepts_iou else None

    def compute(self, source: MetricSource, cls: int | None, operating_point: OperatingPoint) -> float:
        return float(self.compute_from_terms(self.compute_total_terms(source, cls, operating_point))[0])

    def compute_total_terms(self, source: MetricSource, cls: int | None, operating_point: OperatingPoint) -> RatioTerms:
        if self.is_per_image:
            terms = self.compute_terms(source.compute_image_counts(cls, operating_point))
        else:
            terms = self.compute_terms(source.compute_class_counts(operating_point, cls))
        return RatioTerms(terms.numerator.sum(keepdims=True), terms.denominator.sum(keepdims=True))

    def compute_from_terms(self, terms: RatioTerms) -> FloatArray | IndexArray:
        """Use a single division, so that 4 of 5 equals a threshold of 0.8 exactly."""
        return terms.numerator if self.is_integer else terms.numerator / np.maximum(terms.denominator, 1)


def _to_unit_terms(values: IndexArray) -> RatioTerms:
    return RatioTerms(values, np.ones_like(values))


def _compute_fp_terms(counts: CountColumns) -> RatioTerms:
    return _to_unit_terms(counts.fp)


def _compute_escape_terms(counts: CountColumns) -> RatioTerms:
    is_bad = counts.tp + counts.fn > 0
    is_flagged = counts.tp + counts.fp + counts.ignored_detections > 0
    return RatioTerms((is_bad & ~is_flagged).astype(int), is_bad.astype(int))


def _compute_overkill_terms(counts: CountColumns) -> RatioTerms:
    is_good = counts.tp + counts.fn + counts.ignored_labels == 0  # Only ignored labels: neither good nor bad.
    is_flagged = counts.fp + counts.ignored_detections > 0
    return RatioTerms((is_good & is_flagged).astype(int), is_good.astype(int))


# Constructors with the defaults of each family of metrics.
_make_ap_metric = partial(Metric, penalizes_misses=True, penalizes_false_positives=True, needs_labels=True)
_make_fn_metric = partial(CountMetric, penalizes_misses=True, needs_labels=True, tradeoff_metric="precision")
_make_fp_metric = partial(CountMetric, penalizes_false_positives=True, tradeoff_metric="recall")
_make_image_metric = partial(CountMetric, is_per_image=True, accepts_iou=False, higher_is_better=False)

PRECISION = _make_fp_metric(
    "precision", "precision", lambda counts: RatioTerms(counts.tp, counts.tp + counts.fp), error_noun="false positive"
)
RECALL = _make_fn_metric("recall", "recall", lambda counts: RatioTerms(counts.tp, counts.tp + counts.fn))
F1 = CountMetric(
    name="f1",
    title="F1",
    compute_terms=lambda counts: RatioTerms(2 * counts.tp, 2 * counts.tp + counts.fp + counts.fn),
    needs_labels=True,
    penalizes_misses=True,
    penalizes_false_positives=True,
    counts_template="tp {tp}, fp {fp}, fn {fn}",
    error_noun="error",
)
MAP50 = _make_ap_metric("map50", "mAP50", fixed_iou=0.5, accepts_iou=False)
MAP = _make_ap_metric("map", "mAP")
FALSE_POSITIVES = _make_fp_metric(
    "fp", "false positives", _compute_fp_terms, is_integer=True, is_fraction=False, higher_is_better=False
)
MISSES = _make_fn_metric(
    "fn", "misses", lambda counts: _to_unit_terms(counts.fn), is_integer=True, is_fraction=False, higher_is_better=False
)
ESCAPE_RATE = _make_image_metric(
    name="escape_rate",
    title="escape rate",
    compute_terms=_compute_escape_terms,
    needs_labels=True,
    penalizes_misses=True,
    counts_template="{numerator:,} of {denominator:,} bad images not flagged",
    error_noun="escape",
    tradeoff_metric="overkill_rate",
)
OVERKILL_RATE = _make_image_metric(
    name="overkill_rate",
    title="overkill rate",
    compute_terms=_compute_overkill_terms,
    penalizes_false_positives=True,
    counts_template="{numerator:,} of {denominator:,} good images flagged",
    undefined_reason="every image has such a label. Add good images, with empty labels",
    error_noun="flagged image",
    tradeoff_metric="escape_rate",
)
COUNT_ERROR = _make_image_metric(
    name="count_error",
    title="count error",
    compute_terms=lambda counts: _to_unit_terms(np.abs(counts.fp - counts.fn)),
    is_fraction=False,
    penalizes_misses=True,
    penalizes_false_positives=True,
    counts_template="off by {numerator:,} over {denominator:,} images",
    error_noun="miscounted object",
)
FALSE_POSITIVES_PER_IMAGE = replace(
    FALSE_POSITIVES,
    name="false_positives_per_image",
    title="false positives per image",
    is_integer=False,
    is_per_image=True,
    counts_template="{numerator:,} in {denominator:,} images",
    error_noun="false positive",
)

PER_CLASS_METRICS: tuple[Metric, ...] = (PRECISION, RECALL, F1, MAP50, MAP)
_OTHER_METRICS = (FALSE_POSITIVES, MISSES, ESCAPE_RATE, OVERKILL_RATE, COUNT_ERROR, FALSE_POSITIVES_PER_IMAGE)
METRICS: dict[str, Metric] = {metric.name: metric for metric in (*PER_CLASS_METRICS, *_OTHER_METRICS)}
