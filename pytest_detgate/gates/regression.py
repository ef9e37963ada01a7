"""Gates that compare a model's errors with those of a baseline or reference: `no_regression` and `max_lost`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby, product

from msgspec.structs import replace

from ..baselines.pairing import EvaluationPair
from ..baselines.store import Role
from ..metrics.comparison import Comparison
from ..metrics.definitions import MISSES, CountMetric, Metric
from ..metrics.significance import APRegression, CountRegression, PairedCounts, PairedRankings
from ..utils.formatting import TOLERANCE, format_against, format_number
from .diagnostics import describe_changes, describe_count_violation, format_operating_point, limit_lines
from .result import ErrorEvidence, GateResult, Status, rank_failures
from .spec import Gate, GateContext, Target
from .threshold import check_metric, has_samples

MAX_OTHER_FAILURES = 3
SUGGESTED_ALPHA = 0.05


@dataclass
class _Check:
    metric: Metric
    target: Target
    comparison: Comparison
    result: GateResult


def check_regression(gate: Gate, context: GateContext) -> list[GateResult]:
    """Check that no metric of `gate` is worse by more than the tolerance, unless `alpha` attributes it to noise."""
    assert context.pair
    context.pair.after.require_labeled_dataset(gate.name)
    metrics_by_target, note = _select_metrics(gate, context.pair)
    counts_by_is_overall = Counter(target.cls is None for target, metrics in metrics_by_target.items() for _ in metrics)
    checks: list[_Check] = []
    would_pass_with_alpha = not gate.alpha
    for comparison, targets in _iter_slices(gate, context.pair, metrics_by_target):
        slice_checks = [
            _compare_metric(metric, target, comparison, context.pair.role)
            for metric, target in product(gate.metrics, targets)
            if metric in metrics_by_target[target]
        ]
        checks += slice_checks
        failed = [check for check in slice_checks if not check.result.passed]
        if gate.alpha:
            decisions = _classify_failures(comparison, failed, counts_by_is_overall)
            for check, (is_noise, reason) in zip(failed, decisions, strict=True):
                check.result = check.result.with_note(reason)
                if is_noise:
                    check.result = replace(check.result, status=Status.PASSED, noise_alpha=gate.alpha)
        elif would_pass_with_alpha:
            failed.sort(key=lambda check: check.target.cls is None)  # Overall metrics are the slowest to test.
            decisions = _classify_failures(comparison, failed, counts_by_is_overall)
            would_pass_with_alpha = all(is_noise for is_noise, _ in decisions)
    checks[0].result = checks[0].result.with_note(note)
    hint = f"this is within noise: with alpha={SUGGESTED_ALPHA} the gate would pass" if would_pass_with_alpha else ""
    for check in checks:
        if not check.result.passed:
            check.result = check.result.with_note(hint).with_failure(_format_headline(check, context.pair.role))
    return _explain_worst_failure(gate, checks, context.pair.role)


def check_lost_objects(gate: Gate, context: GateContext) -> list[GateResult]:
    assert context.pair
    context.pair.after.require_labeled_dataset(gate.name)
    targets, note = gate.list_targets(context.pair.after.select(gate.slice), partial(has_samples, MISSES))
    slices = _iter_slices(gate, context.pair, targets)
    checks = [_count_lost_objects(target, comparison) for comparison, group in slices for target in group]
    checks[0].result = checks[0].result.with_note(note)
    return _explain_worst_failure(gate, checks, context.pair.role)


def _select_metrics(gate: Gate, pair: EvaluationPair) -> tuple[dict[Target, list[Metric]], str]:
    """Return the metrics to compare for each target, and a note on the values of `by` that were skipped."""
    after, metrics = pair.after.select(gate.slice), list(gate.metrics)
    if gate.has_default_metrics:
        views = [after] if gate.by is None else after.group_by(gate.by).values()
        metrics = [metric for metric in metrics if all(view.supports_metric(metric) for view in views)]
    if gate.by is None:
        return {Target(gate, after, cls): metrics for cls in gate.resolve_classes(after)}, ""
    select_before = cache(pair.before.select_like)

    @cache
    def get_metrics(target: Target) -> list[Metric]:
        """Select by `pair.before`, so that the number of comparisons does not depend on the candidate."""
        before = target._replace(view=select_before(target.view))
        return [metric for metric in metrics if has_samples(metric, before)]

    targets, note = gate.list_targets(after, lambda target: bool(get_metrics(target)))
    compared = {(metric, target.cls) for target in targets for metric in get_metrics(target)}
    for metric, cls in product(metrics, gate.resolve_classes(after)):
        if (metric, cls) not in compared:
            after.validate_metric(metric, cls)
    return {target: get_metrics(target) for target in targets}, note


def _iter_slices(
    gate: Gate, pair: EvaluationPair, targets: Iterable[Target]
) -> Iterator[tuple[Comparison, list[Target]]]:
    """Yield each slice's comparison and targets. Finish each before the next, which evicts its match table."""
    for after, slice_targets in groupby(targets, key=lambda target: target.view):
        yield Comparison(pair.before.select_like(after), after, gate.conf, gate.iou), list(slice_targets)


def _compare_metric(metric: Metric, target: Target, comparison: Comparison, role: Role) -> _Check:
    gate, view, cls = target
    before, after = (side.compute_metric(metric, cls, gate.conf, gate.iou) for side in (comparison.before, view))
    result = check_metric(metric, target, after - before, -gate.limit if metric.higher_is_better else gate.limit)
    title = f"change in {result.title}{_format_period(role)}"
    result = replace(result, title=title, before=before, after=after, is_comparison=True)
    return _Check(metric, target, comparison, result)


def _count_lost_objects(target: Target, comparison: Comparison) -> _Check:
    gate, view, cls = target
    view.require_labels(cls, gate.name)
    comparison.before.resolve_operating_point(gate.conf, gate.iou, cls)  # Raises if conf is below its minimum score.
    lost_counts = comparison.lost_counts_by_class
    result = check_metric(MISSES, target, int(lost_counts.sum() if cls is None else lost_counts[cls]), gate.limit)
    result = replace(result, title=target.format_title("lost objects"), metric="lost", is_comparison=True)
    if not result.passed:
        result = result.with_failure(f"{describe_count_violation(result)}  {format_operating_point(MISSES, target)}")
    return _Check(MISSES, target, comparison, result)


def _classify_failures(
    comparison: Comparison, failed: list[_Check], counts_by_is_overall: Counter[bool]
) -> Iterator[tuple[bool, str]]:
    """Yield whether each of the `failed` checks of `comparison` is noise, and why.

    A further regression must never turn a failure into a pass. Therefore each reason to fail stays true after any
    further loss, and a check's share of alpha depends only on `counts_by_is_overall`, which counts the marker's checks.
    """
    counts, get_rankings = PairedCounts(comparison), cache(partial(PairedRankings, comparison))
    for check in failed:
        (gate, _, cls), result = check.target, check.result
        assert result.before is not None
        if isinstance(check.metric, CountMetric):
            regression: CountRegression | APRegression = CountRegression(check.metric, counts, cls, result.before)
        else:
            regression = APRegression(get_rankings(result.iou), cls, abs(result.value))
        alpha, is_large = gate.alpha or SUGGESTED_ALPHA, abs(result.value) > gate.max_fall + TOLERANCE
        text = f"significant at alpha={format_number(alpha)}"
        if regression.has_lost_all_true_positives():
            yield False, "every true positive is lost, which fails at any alpha"
        elif is_large and regression.involves_multiple_objects():
            yield False, f"more than max_fall={format_number(gate.max_fall)}, which fails at any alpha"
        else:
            if counts_by_is_overall.total() > 1:
                text += f" over {counts_by_is_overall.total():,} comparisons"
            if image_changes := regression.describe_image_changes():
                text += f" ({image_changes})"
            # The overall metrics get half of alpha, so that many classes cannot hide a regression spread over all.
            if regression.is_significant(alpha / len(counts_by_is_overall) / counts_by_is_overall[cls is None]):
                yield False, text
            else:
                yield True, f"not {text}, and one object explains it" if is_large else f"not {text}"


def _format_headline(check: _Check, role: Role) -> str:
    metric, result, (gate, view, cls) = check.metric, check.result, check.target
    before_conf, after_conf = (point.format_conf(view.class_names, cls) for point in check.comparison.operating_points)
    conf_text = f", the {role} at {before_conf}" if metric.uses_conf and before_conf != after_conf else ""
    return (
        f"{_describe_change(check)} ({format_against(result.value, result.limit, '+')}){_format_period(role)}, beyond "
        f"the tolerance of {format_number(gate.limit)}{conf_text}  {format_operating_point(metric, check.target)}"
    )


def _format_period(role: Role) -> str:
    return " since the anchor" if role == "anchor" else ""


def _describe_change(check: _Check, names_target: bool = True) -> str:
    before, after = check.result.before, check.result.after
    if before is None or after is None:  # max_lost
        return f"{check.result.title}: {check.result.value:,}"
    title = check.target.format_title(check.metric.title) if names_target else check.metric.title
    verb = "decreased" if after < before else "increased"
    return f"{title} {verb} from {format_against(before, after)} to {format_against(after, before)}"


def _explain_worst_failure(gate: Gate, checks: list[_Check], role: Role) -> list[GateResult]:
    """Return the results. The worst explains the whole marker, with the objects of each failed class in its slice."""
    if failed := [checks[index] for index in rank_failures([check.result for check in checks])]:
        worst, comparison = failed[0], failed[0].comparison
        slice_checks = [check for check in failed if check.comparison is comparison]
        classes = {check.target.cls for check in slice_checks}
        evidence = ErrorEvidence(
            view=comparison.after,
            cls=classes.pop() if len(classes) == 1 else None,
            operating_point=comparison.operating_points[1],
            includes_misses=any(check.metric.penalizes_misses for check in slice_checks),
            includes_false_positives=any(check.metric.penalizes_false_positives for check in slice_checks),
            comparison=comparison,
            role=role,
        )
        assert worst.result.failure
        details = [*_list_other_failures(gate, failed), *describe_changes(evidence, gate.verbose)]
        worst.result = worst.result.with_failure(worst.result.failure.headline, details, evidence)
    return [check.result for check in checks]


def _list_other_failures(gate: Gate, failed: list[_Check]) -> list[str]:
    """Return a line for each failed target except the first: an overall metric first, and then the worst."""
    changes: dict[Target, list[str]] = {}
    for check in failed:
        text = _describe_change(check, names_target=check.target not in changes)
        changes.setdefault(check.target, []).append(text)
    del changes[failed[0].target]
    overall = next((target for target in changes if target.cls is None), None)
    lines = (f"also {', '.join(changes[target])}" for target in sorted(changes, key=lambda target: target != overall))
    return limit_lines(lines, len(changes), MAX_OTHER_FAILURES, gate.verbose)
