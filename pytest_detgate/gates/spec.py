"""A marker's validated arguments as a `Gate`, and the inputs on which a gate is evaluated."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

from ..baselines.pairing import EvaluationPair
from ..conditions import BuiltInCondition, Condition, get_condition_name, validate_condition
from ..datasets.dataset import Dataset
from ..errors import DetgateError, format_suggestion
from ..inference.latency import LatencyMeasurement
from ..metrics.counts import OperatingPoint
from ..metrics.definitions import F1, METRICS, RECALL, Metric
from ..metrics.slicing import SliceSpec
from ..metrics.view import ClassSelector, MetricView
from ..model import Model
from ..settings import validate_argument, validate_fraction, validate_integer, validate_iou, validate_number
from ..utils.formatting import escape_control_characters, format_count, format_function, format_list, quote
from .markers import MARKERS, MarkerSpec

ALL_CLASSES = "*"
ANCHOR_ALPHA_DIVISOR = 10

_LIMIT_ARGUMENTS = ("x", "n", "ms")
_FIELD_NAMES = {"x": "limit", "n": "limit", "ms": "limit", "tolerance": "limit", "cls": "classes"}  # Of `Gate`.
_SLICE_ARGUMENTS = ("images", "size", "meta", "region")
_NULLABLE_ARGUMENTS = ("conf", "iou", "under", "alpha", "by", "certainty", "reference")


@dataclass(frozen=True, kw_only=True)
class GateContext:
    """The inputs of a gate. The caller sets those that the `input_kind` of the gate's marker requires."""

    view: MetricView | None = None  # VIEW and LATENCY: the whole evaluation, before the gate's slice is applied.
    measure_latency: Callable[[MetricView], LatencyMeasurement] | None = None  # LATENCY
    pair: EvaluationPair | None = None  # PAIR
    dataset: Dataset | None = None  # DATASET


class Target(NamedTuple):
    """One class in one slice that `gate` checks. A `cls` of None means all classes together."""

    gate: Gate
    view: MetricView
    cls: int | None

    @property
    def class_name(self) -> str | None:
        return None if self.cls is None else self.view.class_names[self.cls]

    @property
    def operating_point(self) -> OperatingPoint:
        return self.view.resolve_operating_point(self.gate.conf, self.gate.iou, self.cls)

    def has_dropped_detections(self) -> bool:
        """Return whether max_det dropped detections above conf. Raise if conf is below the view's minimum score."""
        operating_point = self.operating_point
        conf = operating_point.min_conf if self.cls is None else operating_point.get_conf(self.cls)
        return conf < self.view.info.max_dropped_score

    def format_title(self, subject: str) -> str:
        """Return a title such as `recall of "bolt" (size small)`. JUnit property names contain it."""
        title = subject if self.cls is None else f"{subject} of {quote(self.class_name)}"
        scopes = [self.view.scope] if self.view.scope else []
        if self.gate.under:
            scopes.append(f"under {get_condition_name(self.gate.under)}")
        return f"{title} ({', '.join(scopes)})" if scopes else title


@dataclass(frozen=True, eq=False)
class Gate:
    name: str
    text: str  # The marker with its arguments, such as: min_recall(0.9, cls="bolt")
    limit: float = 0.0
    metrics: tuple[Metric, ...] = ()
    has_default_metrics: bool = False  # The marker takes `metric`, but it was omitted.
    classes: tuple[ClassSelector, ...] = (None,)
    conf: float | None = None
    iou: float | None = None
    slice: SliceSpec = field(default_factory=SliceSpec)
    by: str | None = None
    under: Condition | None = None
    certainty: float | None = None
    reference: object = None
    alpha: float | None = None
    max_fall: float = 0.2  # The largest regression that `alpha` can attribute to noise.
    percentile: float = 50
    against: str | os.PathLike[str] | Dataset = "train"
    verbose: bool = False  # Do not truncate failure details.

    @property
    def marker(self) -> MarkerSpec:
        return MARKERS[self.name]

    @property
    def uses_labels(self) -> bool:
        return self.name not in ("min_agreement", "max_score_shift")

    def for_anchor(self) -> Gate:
        """Return the gate that compares with an anchor. Each model in a series is another chance of a false alarm."""
        return replace(self, alpha=self.alpha and self.alpha / ANCHOR_ALPHA_DIVISOR)

    def resolve_classes(self, view: MetricView) -> list[int | None]:
        """Return the distinct indices of `classes` in `view`, with "*" expanded to every class that has labels."""
        indices: list[int | None] = []
        for cls in self.classes:
            if cls == ALL_CLASSES:
                view.require_labels(None, f'cls="{ALL_CLASSES}"')
                indices += view.labeled_classes
                continue
            index = view.resolve_class(cls)
            if index is not None and index in view.info.unsupported_classes:
                raise DetgateError(
                    f"{view.info.model} has no class {quote(view.class_names[index])}, so it cannot be evaluated on "
                    "it. If the model uses another name for the class, add it to detgate_class_map."
                )
            indices.append(index)
        return list(dict.fromkeys(indices))

    def list_targets(
        self, view: MetricView, has_samples: Callable[[Target], bool] = lambda _: True, noun: str = "labels"
    ) -> tuple[list[Target], str]:
        """Return the targets in `view`, the gate's slice, and a note on the values of `by` that have no `noun`."""
        classes = self.resolve_classes(view)
        if self.by is None:
            return [Target(self, view, cls) for cls in classes], ""
        targets, skipped = [], []  # Grouped by slice, because only the latest slice keeps its match table.
        for value, group in view.group_by(self.by).items():
            for cls in classes:
                target = Target(self, group, cls)
                if has_samples(target):
                    targets.append(target)
                else:
                    skipped.append(value if len(classes) == 1 or cls is None else f"{value} ({target.class_name})")
        covered = {target.cls for target in targets}
        if missing := [cls for cls in classes if cls not in covered]:
            of_class = "" if missing[0] is None else f" of {quote(view.class_names[missing[0]])}"
            raise DetgateError(f"No value of {self.by} has {noun}{of_class}, so nothing would be checked. Add some.")
        note = f"{format_count(len(skipped), 'value')} of {self.by} skipped, with no {noun}: {format_list(skipped, 3)}"
        return targets, note if skipped else ""


def parse_marker(name: str, args: Sequence[object], kwargs: Mapping[str, object], verbose: bool = False) -> Gate:
    """Validate the `args` and `kwargs` of the marker `name`. This needs no model or dataset."""
    arguments = [*map(format_argument, args), *(f"{key}={format_argument(value)}" for key, value in kwargs.items())]
    text = f"{name}({', '.join(arguments)})"
    try:
        return Gate(name, text, verbose=verbose, **_parse_fields(MARKERS[name], _bind_arguments(name, args, kwargs)))
    except DetgateError as error:
        raise DetgateError(f"{text}: {error}") from None


def _bind_arguments(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
    marker = MARKERS[name]
    if len(args) > len(marker.positional):
        names = ", ".join(marker.positional)
        raise DetgateError(f'it takes only {names} by position. Pass the rest by keyword, as in cls="bolt".')
    arguments = dict(zip(marker.positional, args, strict=False))
    valid_keys = (*marker.positional, *marker.keywords)
    for key, value in kwargs.items():
        if key in arguments:
            raise DetgateError(f"got multiple values for argument {key!r}. Remove one.")
        if key not in valid_keys:
            is_known = key in _VALIDATORS or key in _SLICE_ARGUMENTS
            hint = f"Valid arguments: {', '.join(valid_keys)}." if is_known else format_suggestion(key, valid_keys)
            raise DetgateError(f"got an unexpected keyword argument {key!r}. {hint}")
        arguments[key] = value
    first_key = marker.positional[0]
    if first_key in _LIMIT_ARGUMENTS and first_key not in arguments:
        raise DetgateError(f"the limit is missing. Write {name}({first_key}), where {marker.help}.")
    return arguments


def _parse_fields(marker: MarkerSpec, arguments: dict[str, object]) -> dict[str, Any]:
    slice_arguments = [arguments.pop(key, None) for key in _SLICE_ARGUMENTS]
    fields: dict[str, Any] = {"slice": SliceSpec.from_arguments(*slice_arguments)}
    metrics: tuple[Metric, ...] = (METRICS[marker.metric],) if marker.metric else ()
    if "metric" in marker.positional:
        fields |= {"classes": (None, ALL_CLASSES), "has_default_metrics": "metric" not in arguments}
        metrics = validate_argument("metric", _validate_metrics, arguments.pop("metric", (RECALL.name, F1.name)))
    for key, value in arguments.items():
        field_name, validator = _FIELD_NAMES.get(key, key), _VALIDATORS[key]
        if key in ("x", "tolerance", "max_fall") and metrics and not any(metric.is_fraction for metric in metrics):
            validator = partial(validate_number, low=0, high=1e12, expected="a number, 0 or more")
        if value is not None or key not in _NULLABLE_ARGUMENTS:
            fields[field_name] = validate_argument("the limit" if key in _LIMIT_ARGUMENTS else key, validator, value)
    titles = format_list(metric.title for metric in metrics)
    if "conf" in fields and metrics and not any(metric.uses_conf for metric in metrics):
        raise DetgateError(f"conf= has no effect on {titles}. Remove it.")
    if "iou" in fields and metrics and not any(metric.accepts_iou for metric in metrics):
        raise DetgateError(f"iou= has no effect on {titles}. Remove it, or choose another metric.")
    if "max_fall" in fields and "alpha" not in fields:
        raise DetgateError(
            "max_fall= has no effect without alpha=, as every regression beyond the tolerance then fails. "
            "Add alpha=0.05, or remove max_fall."
        )
    return fields | {"metrics": metrics}


def _validate_classes(value: object) -> tuple[object, ...]:
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    classes = tuple(value) if isinstance(value, list | tuple | range) else (value,)
    if not classes or any(isinstance(cls, bool) or not isinstance(cls, str | Integral | None) for cls in classes):
        raise ValueError('must be a class name, an index, a list of at least one of them, or "*"')
    return classes


def _validate_metrics(value: object) -> tuple[Metric, ...]:
    names = tuple(value) if isinstance(value, list | tuple) else (value,)
    unknown = [name for name in names if not isinstance(name, str) or name not in METRICS]
    if unknown or not names:
        hint = f" ({format_suggestion(unknown[0], METRICS)})" if unknown and isinstance(unknown[0], str) else ""
        raise ValueError(f"must be one or more of {format_list(METRICS, 20)}{hint}")
    return tuple(METRICS[name] for name in dict.fromkeys(names))


def _validate_metadata_key(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError('must be a metadata key, such as "camera"')
    return value


def _validate_model(value: object) -> object:
    if not isinstance(value, str | os.PathLike | Model) and not callable(value):
        raise ValueError("must be a weights path, a YOLO, a callable or a Model")
    return value


def _validate_dataset(value: object) -> object:
    if not isinstance(value, str | os.PathLike) and not hasattr(value, "image_names"):
        raise ValueError("must be a split, a path or a dataset")
    return value


_VALIDATORS: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(("x", "tolerance", "max_fall", "conf"), validate_fraction),
    "n": validate_integer,
    "ms": lambda value: validate_number(value, math.ulp(0), 1e9, "milliseconds above 0"),
    "percentile": lambda value: validate_number(value, 1, 100, "from 1 to 100, such as 95"),
    "alpha": lambda value: validate_number(value, 1e-6, 0.5, "a significance level up to 0.5, such as 0.05"),
    "certainty": lambda value: validate_number(value, 0.5, 0.999999, "from 0.5 to below 1, such as 0.95"),
    "cls": _validate_classes,
    "iou": validate_iou,
    "by": _validate_metadata_key,
    "under": validate_condition,
    "reference": _validate_model,
    "against": _validate_dataset,
}


def format_argument(value: object, max_items: int | None = 4) -> str:
    """Format `value` identically in every process and on every machine."""
    format_item = partial(format_argument, max_items=max_items)
    if isinstance(value, list | tuple | set | frozenset):
        items = value if isinstance(value, list | tuple) else sorted(value, key=str)
        return f"[{format_list(map(format_item, items), max_items or len(items))}]"
    if isinstance(value, Mapping):
        entries = (f"{format_item(key)}: {format_item(item)}" for key, item in value.items())
        return f"{{{format_list(entries, max_items or len(value))}}}"
    if isinstance(value, Model):
        return f"Model({format_argument(value.name or value.source)})"
    if isinstance(value, os.PathLike):
        return quote(os.path.basename(value))
    if isinstance(value, str):
        return quote(value)
    if callable(value) and not isinstance(value, BuiltInCondition):
        return format_function(value)
    return escape_control_characters(" ".join(repr(value).split()))
