"""Gates that check a value against a fixed limit: a metric, latency, a count in the dataset, or `detgate.check`."""

import math
from bisect import bisect_left
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from ..datasets.duplicates.search import find_duplicates, find_leaks
from ..errors import DetgateError
from ..metrics.confidence_bounds import TrialSums, compute_lower_bound, count_required_successes
from ..metrics.counts import CountColumns
from ..metrics.definitions import CountMetric, Metric, RatioTerms
from ..utils.formatting import TOLERANCE, escape_control_characters, format_against, format_count, format_number, quote
from . import diagnostics
from .diagnostics import describe_count_violation, format_limit, format_operating_point
from .result import Detail, DuplicateEvidence, ErrorEvidence, Failure, GateResult, check_target, rank_failures
from .spec import Gate, GateContext, Target

MAX_EXPLAINED_FAILURES = 3  # For each marker. The other failures have only a headline.
MAX_DUPLICATES = 10


def check_threshold(gate: Gate, context: GateContext) -> list[GateResult]:
    """Check the metric of `gate` against its limit for each class and slice, and explain the worst failures."""
    assert context.view
    (metric,) = gate.metrics
    context.view.require_labeled_dataset(metric.title)
    sample_noun = "good images" if isinstance(metric, CountMetric) and metric.undefined_reason else "labels"
    targets, note = gate.list_targets(context.view.select(gate.slice), partial(has_samples, metric), sample_noun)
    results = [_measure_target(metric, target) for target in targets]
    results[0] = results[0].with_note(note)
    for index in rank_failures(results)[: None if gate.verbose else MAX_EXPLAINED_FAILURES]:
        results[index] = _explain_failure(metric, targets[index], results[index])
    return results


def check_label_count(gate: Gate, context: GateContext) -> list[GateResult]:
    """Evaluate `min_labels`. Unlike other gates, it does not skip a value of `by` that has no labels."""
    assert context.view
    context.view.require_labeled_dataset("a count of labels")
    targets, _ = gate.list_targets(context.view.select(gate.slice))
    results = []
    for target in targets:
        result = check_target(target, "labels", target.view.count_labels(target.cls), at_least=True)
        results.append(replace(result, is_integer=True).with_failure(describe_count_violation(result)))
    return results


def check_latency(gate: Gate, context: GateContext) -> list[GateResult]:
    assert context.view and context.measure_latency
    targets, _ = gate.list_targets(context.view.select(gate.slice))
    results = []
    for target in targets:
        if not target.view.selection.selects_whole_images:
            raise DetgateError(f"max_latency times whole images, but {target.view.scope} selects objects. Remove it.")
        latency = context.measure_latency(target.view)
        value, p50, p95 = map(latency.compute_percentile, (gate.percentile, 50, 95))
        result = check_target(target, "latency", value, at_least=False)
        title, calls = f"p{gate.percentile:g} {result.title}", format_count(len(latency.milliseconds), "call")
        note = f"p50 {p50:.1f} ms, p95 {p95:.1f} ms on {latency.device}, {calls} after warm-up"
        headline = f"{title} is {format_against(value, gate.limit)} ms, {format_limit(result)} ms"
        results.append(replace(result, title=f"{title} in ms", note=note).with_failure(headline))
    return results


def check_duplicates(gate: Gate, context: GateContext) -> list[GateResult]:
    """Evaluate `max_leaked`, which searches another dataset, or `max_duplicates`."""
    assert context.dataset is not None
    dataset = context.dataset if gate.slice.selects_all else context.dataset.where(gate.slice.images, gate.slice.meta)
    if gate.name == "max_leaked":
        other = context.dataset.load_related(gate.against)
        duplicates = find_leaks(dataset, other, context.dataset.cache_directory)
        title, metric = f"images with a copy in {other.title}", "leaked"
        hint = "Training images inflate the metrics. Remove them from one of the datasets, and train again."
    else:
        other, duplicates = dataset, find_duplicates(dataset, context.dataset.cache_directory)
        title, metric = f"repeated images in {dataset.title}", "duplicates"
        hint = "A duplicate image counts twice in every metric. Keep one of each."
    count = len(duplicates)
    result = GateResult(gate.text, title, metric, count, gate.limit, at_least=False, is_integer=True).check_limit()
    if result.passed:
        return [result]
    kinds = Counter(duplicate.kind for duplicate in duplicates).most_common()
    details = [f"{count:,} of {len(dataset):,} images: {', '.join(f'{size:,} {kind}' for kind, size in kinds)}"]
    lines = (f"{dataset.image_names[row]}  =  {other.image_names[match]} ({kind})" for row, match, kind in duplicates)
    details += [*diagnostics.limit_lines(lines, count, MAX_DUPLICATES, gate.verbose), hint]
    evidence = DuplicateEvidence(dataset, other, duplicates)
    return [result.with_failure(describe_count_violation(result), details, evidence)]


def check_value(title: object, value: object, at_least: object, at_most: object) -> list[GateResult]:
    """Evaluate `detgate.check`. Return one result for each of `at_least` and `at_most` that is not None."""
    if not isinstance(title, str) or not title.strip():
        raise DetgateError(f"detgate.check takes a title and then a value, but the title is {title!r}.")
    gate, title = f"check({quote(title)})", escape_control_characters(title)
    arguments = {"at_least": at_least, "at_most": at_most}
    limits = {name: _validate_finite(gate, name, limit) for name, limit in arguments.items() if limit is not None}
    if not limits:
        raise DetgateError(f"{gate} has no limit, so it would check nothing. Pass at_least=, at_most= or both.")
    if limits.get("at_least", -math.inf) > limits.get("at_most", math.inf):
        raise DetgateError(f"{gate}: at_least is above at_most, so no value could pass. Swap them.")
    number, results = _validate_finite(gate, "the value", value), []
    for name, limit in limits.items():
        is_integer = number.is_integer() and limit.is_integer()
        result = GateResult(gate, title, "check", number, limit, at_least=name == "at_least", is_integer=is_integer)
        result = result.check_limit(tolerance=0)  # The scale of the value is unknown.
        text = format_number(number) if is_integer or abs(number - limit) < 1e-9 else format_against(number, limit)
        results.append(result.with_failure(f"{title} is {text}, {format_limit(result)}"))
    return results


def has_samples(metric: Metric, target: Target) -> bool:
    """Return whether `target` has anything that `metric` counts. False positives count even without labels."""
    _, view, cls = target
    if metric.needs_labels or not isinstance(metric, CountMetric):
        return view.is_metric_defined(metric, cls)
    if view.count_labels(cls) and not metric.undefined_reason:
        return True
    return bool(metric.compute_total_terms(view, cls, target.operating_point).denominator[0])


def check_metric(metric: Metric, target: Target, value: float, limit: float) -> GateResult:
    """Check `value` against `limit`. The result has the operating point, and notes on what `value` excludes."""
    (gate, view, cls), operating_point = target, target.operating_point
    result = check_target(target, metric.title, value, metric.higher_is_better, limit)
    conf = operating_point.get_conf(cls) if metric.uses_conf else None
    iou = metric.resolve_iou(operating_point, gate.iou)
    result = replace(result, metric=metric.name, is_integer=metric.is_integer, conf=conf, iou=iou)
    if metric.uses_conf and target.has_dropped_detections():
        result = result.with_note(f"max_det dropped detections scoring up to {view.info.max_dropped_score:.3g}")
    if metric.penalizes_misses and (ignored_count := view.count_ignored_labels(cls)):
        result = result.with_note(f"{format_count(ignored_count, 'ignored label')} not counted")
    return result


def _measure_target(metric: Metric, target: Target) -> GateResult:
    gate, view, cls = target
    value = view.compute_metric(metric, cls, gate.conf, gate.iou)
    if gate.certainty and isinstance(metric, CountMetric):
        return _check_confidence_bound(metric, target, value, gate.certainty)
    result = check_metric(metric, target, metric.to_number(value), gate.limit)
    if result.passed:
        return result
    summary, limit = f"{result.title} is {format_against(value, gate.limit)}", format_limit(result)
    if metric.is_integer:
        summary = describe_count_violation(result)
    elif isinstance(metric, CountMetric):
        summary += f" ({_format_counts(metric, target)}), {limit}: {_describe_required_change(metric, target)} needed"
    else:
        summary += f", {limit}: {format_against(gate.limit - value, 0)} more needed"
    return replace(result, failure=Failure(f"{summary}  {format_operating_point(metric, target)}"))


def _check_confidence_bound(metric: CountMetric, target: Target, estimate: float, certainty: float) -> GateResult:
    """Check the one-sided confidence bound of `metric` at the level `certainty`, instead of its `estimate`."""
    gate, view, cls = target
    sums = TrialSums.from_terms(metric.compute_terms(view.compute_image_counts(cls, target.operating_point)))
    min_success_rate = gate.limit
    if not metric.higher_is_better:  # The upper bound of an error rate is 1 minus the lower bound of the success rate.
        sums, min_success_rate = sums.invert(), 1 - gate.limit
    lower_bound = float(compute_lower_bound(sums, certainty)[0])
    result = check_metric(metric, target, lower_bound if metric.higher_is_better else 1 - lower_bound, gate.limit)
    subject, level = result.title, f"with {format_number(100 * certainty)}% certainty"
    result = replace(result, title=f"{subject}, {level}")
    measured = f"{estimate:.3f} ({_format_counts(metric, target)})"
    if result.passed:
        return result.with_note(f"measured {measured}")
    bound = f"{'at least' if result.at_least else 'at most'} {format_against(result.value, gate.limit)}"
    summary = f"{subject} is {measured}, which shows {bound} {level}, {format_limit(result)}"
    hint = Detail(_suggest_samples(sums, min_success_rate, certainty))
    return replace(result, failure=Failure(f"{summary}  {format_operating_point(metric, target)}", (hint,)))


def _suggest_samples(sums: TrialSums, min_success_rate: float, certainty: float) -> str:
    no_trials = TrialSums.from_terms(RatioTerms(np.zeros(1, int), np.zeros(1, int)))
    min_total_count = count_required_successes(no_trials, min_success_rate, certainty)
    additional_count = count_required_successes(sums, min_success_rate, certainty)
    if min_total_count is None or additional_count is None:
        return "no number of samples can prove a perfect rate: choose a limit such as 0.999"
    text = f"{format_count(additional_count, 'more correct sample')}, each in its own image, would be enough"
    if sums.trials_squared[0] > sums.trials[0]:
        text += "; objects that share an image count for less"
    return f"{text} (without any errors, it takes {min_total_count:,} in total)"


def _format_counts(metric: CountMetric, target: Target) -> str:
    (_, view, cls), operating_point = target, target.operating_point
    numerator, denominator = (int(term[0]) for term in metric.compute_total_terms(view, cls, operating_point))
    counts = view.compute_counts(cls, operating_point)
    return metric.counts_template.format(numerator=numerator, denominator=denominator, **counts._asdict())


def _describe_required_change(metric: CountMetric, target: Target) -> str:
    """Return the smallest number of errors to fix, as a text such as `2 fewer false positives`."""
    gate, view, cls = target
    tp, fp, fn = view.compute_counts(cls, target.operating_point)

    def meets_limit(fix_count: int) -> bool:
        # Misses are fixed first, because that improves F1 more than removing a false positive does.
        fixed_misses = min(fix_count, fn) if metric.penalizes_misses else 0
        remaining_fp = max(fp - (fix_count - fixed_misses), 0)
        columns = CountColumns(*np.array([[tp + fixed_misses], [remaining_fp], [fn - fixed_misses], [0], [0]]))
        return bool(metric.compute_from_terms(metric.compute_terms(columns))[0] >= gate.limit - TOLERANCE)

    if not metric.higher_is_better:
        numerator, denominator = metric.compute_total_terms(view, cls, target.operating_point)
        count = int(numerator[0] - np.floor((gate.limit + TOLERANCE) * denominator[0]))
    elif (count := bisect_left(range(fp + fn + 1), True, key=meets_limit)) > fp + fn:
        return "at least one true positive"
    return format_count(count, f"fewer {metric.error_noun}") if metric.error_noun else f"{count:,} more"


def _explain_failure(metric: Metric, target: Target, result: GateResult) -> GateResult:
    assert result.failure
    gate, view, cls = target
    operating_point, images = view.resolve_operating_point(gate.conf, result.iou, cls), None
    if isinstance(metric, CountMetric) and metric.is_per_image:
        images = view.image_indices[metric.compute_terms(view.compute_image_counts(cls, operating_point)).numerator > 0]
    error_types = metric.penalizes_misses, metric.penalizes_false_positives
    evidence = ErrorEvidence(view, cls, operating_point, *error_types, image_indices=images)
    misses, false_positives = diagnostics.select_errors(evidence)
    lines = diagnostics.describe_errors(view, misses, false_positives, gate.verbose)
    if lines and not metric.uses_conf:
        lines[0] = f"at {operating_point.format_conf(view.class_names, cls)}, {lines[0]}"
    details: list[str | Detail] = [*result.failure.details, *lines, *diagnostics.describe_patterns(evidence, misses)]
    if not isinstance(metric, CountMetric):
        details += diagnostics.describe_average_precision(view, cls, result.iou)
    elif not gate.certainty:
        details.append(diagnostics.suggest_conf(result, metric, evidence))
    if metric.penalizes_false_positives and not metric.penalizes_misses:
        details += diagnostics.suggest_missing_labels(view, false_positives)
    return result.with_failure(result.failure.headline, details, evidence)


def _validate_finite(gate: str, name: str, value: Any) -> float:
    """Convert `value`, which may be a NumPy or torch scalar, to a float. Booleans and strings are rejected."""
    is_boolean = isinstance(value, bool) or "bool" in str(getattr(value, "dtype", ""))
    with suppress(TypeError, ValueError, RuntimeError):
        if not is_boolean and not isinstance(value, str | bytes) and math.isfinite(float(value)):
            return float(value)
    raise DetgateError(f"{gate}: {name} must be a finite number, but got {value!r:.80}. Check how it is computed.")
