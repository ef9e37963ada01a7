"""The tables and sentences that the terminal, Markdown and HTML reports share, as unescaped text."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..gates.result import GateResult
from ..metrics.counts import OperatingPoint
from ..metrics.definitions import F1, MAP, METRICS, PRECISION, RECALL
from ..metrics.error_analysis import ISSUE_NAMES, IssueType
from ..utils.formatting import TOLERANCE, format_against, format_count, format_list, format_number, truncate_lines
from .schema import ChangeSummary, ClassChange, ClassRow, EvaluationSummary, Interval, SessionResults, get_worst_result

MAX_CLASSES = 100
MIN_WORST_IMAGES, MAX_WORST_IMAGES = 10, 30
MAX_ROWS_PER_MARKER = 6
MAX_REVIEW_ITEMS = 30
CLASS_TABLE_TITLE = "Classes"
DEFINITE_ISSUES = ISSUE_NAMES[: IssueType.MISSING]


class Table(NamedTuple):
    title: str
    header: list[str]  # The first column names the row. `html.links` selects a cell's link by its heading.
    rows: list[list[str]]
    total: list[str] | None = None

    @property
    def all_rows(self) -> list[list[str]]:
        return [self.header, *self.rows, *filter(None, [self.total])]


class GateRow(NamedTuple):
    result: GateResult
    title: str
    note: str
    cells: list[str]  # Value, limit and margin.


def build_gate_rows(results: SessionResults, verbose: bool = False) -> list[GateRow]:
    """Return a row for each gate result. Unless `verbose`, condense the results of each marker."""
    summaries = {summary.id: summary for summary in results.summaries}
    shown = (pair for group in results.group_by_marker() for pair in _condense_results(group, verbose))
    return [_build_gate_row(result, summaries.get(result.evaluation_id), remark) for result, remark in shown]


def describe_evaluation(summary: EvaluationSummary) -> Iterator[tuple[str, str]]:
    labels = format_count(summary.overall.labels, "label") if summary.is_labeled else "no labels"
    conf, geometry = f"conf > {summary.conf:g}", summary.geometry
    if summary.class_conf:
        conf += f" ({format_list(f'{name} {threshold:g}' for name, threshold in summary.class_conf)})"
    yield "model", f"{summary.model}, {summary.engine}"
    if summary.fixtures:
        yield "from", summary.fixtures
    yield "data", f"{summary.dataset}: {format_count(len(summary.images), 'image')}, {labels}"
    yield "match", f"{geometry.plural_name} at {conf}, {geometry.similarity_name} >= {summary.iou:g}"
    yield from (("note", note) for note in summary.notes)


def describe_causes(summary: EvaluationSummary) -> Iterator[tuple[str, str]]:
    issues = summary.label_issue_counts
    for label, counts in [
        ("misses", summary.miss_causes),
        ("false positives", summary.false_positive_causes),
        ("invalid labels", {issue: issues[issue] for issue in issues if issue in DEFINITE_ISSUES}),
        ("labels to check", {issue: issues[issue] for issue in issues if issue not in DEFINITE_ISSUES}),
    ]:
        if any(counts.values()):
            yield label, ", ".join(f"{count:,} {cause}" for cause, count in Counter(counts).most_common() if count)


def describe_change(change: ChangeSummary, names_source: bool = False) -> list[str]:
    source = f"Compared with {change.source}{format_shared_images(change.shared_image_count)}"
    if change.lost_count is None or change.new_false_positive_count is None:
        return [f"{source}.", *change.notes]
    lost = format_count(change.lost_count, "object")
    new_false_positives = format_count(change.new_false_positive_count, "new false positive")
    counts = f"{lost} lost, {change.gained_count:,} gained, {new_false_positives}."
    return [f"{source}: {counts}" if names_source else counts, *change.notes]


def format_shared_images(image_count: int | None) -> str:
    return f" on {format_count(image_count, 'shared image')}" if image_count else ""


def list_review_sections(
    results: SessionResults, max_items: int | None = MAX_REVIEW_ITEMS
) -> list[tuple[str, list[str]]]:
    """Return the title and lines of what a reviewer must see first, even in a run that passes."""
    sections = {"Gates changed": list(map(str, results.gate_changes)), "Accepted": results.acceptances}
    return [(title, truncate_lines(lines, max_items or len(lines))) for title, lines in sections.items() if lines]


def build_class_table(summary: EvaluationSummary, max_rows: int = MAX_CLASSES) -> Table:
    def format_row(row: ClassRow) -> list[str]:
        if not summary.is_labeled:
            return [row.name, str(row.detections)]
        cells = [row.name, *map(str, (row.labels, row.tp, row.fp, row.fn))]
        cells += [_format_ratio(row.precision), _format_interval(row.precision_interval)]
        cells += [_format_ratio(row.recall), _format_interval(row.recall_interval)]
        return [*cells, *map(_format_ratio, (row.f1, row.map50, row.map))]

    shown, title = [row for row in summary.classes if row.labels or row.detections], CLASS_TABLE_TITLE
    if len(shown) > max_rows:
        shown = sorted(shown, key=lambda row: -(row.fp + row.fn))[:max_rows]
    if len(shown) < len(summary.classes):
        criterion = "with the most errors" if len(shown) == max_rows else "with labels or detections"
        title += f": the {len(shown):,} of {len(summary.classes):,} {criterion}"
    labeled_header = ["class", "labels", "tp", "fp", "fn", "prec.", "95%", "recall", "95%", "F1", "mAP50", "mAP"]
    header = labeled_header if summary.is_labeled else ["class", "detections"]
    return Table(title, header, list(map(format_row, shown)), format_row(summary.overall))


def build_image_table(summary: EvaluationSummary, show_all: bool = False, errors_only: bool = False) -> Table:
    """Return the worst images, or all if `show_all`. `errors_only` drops error-free ones beyond `MIN_WORST_IMAGES`."""
    shown, title, is_labeled = summary.images, "Images", summary.is_labeled
    if not show_all:
        shown = sorted(shown, key=lambda row: -(row.fp + row.fn if is_labeled else row.detections))[:MAX_WORST_IMAGES]
        if errors_only:
            shown = shown[: max(sum(row.fp + row.fn > 0 for row in shown), MIN_WORST_IMAGES)]
        if len(shown) == len(summary.images):
            title += ", worst first" if is_labeled else ", most detections first"
        else:
            fraction = f"{len(shown)} of {len(summary.images):,}"
            title += f": the worst {fraction}" if is_labeled else f": the {fraction} with the most detections"
    fields = ["labels", "detections", "tp", "fp", "fn"] if is_labeled else ["detections"]
    *rows, total = ([row.name, *(str(getattr(row, field)) for field in fields)] for row in (*shown, summary.overall))
    total[0] = f"total ({format_count(len(summary.images), 'image')})"
    return Table(title, ["image", *fields], rows, total)


def build_condition_table(results: SessionResults, clean: EvaluationSummary) -> Table | None:
    summaries = [clean, *results.get_condition_summaries(clean)]
    if len(summaries) == 1 or not clean.is_labeled:
        return None
    header, rows = ["condition"], [[summary.condition or "clean"] for summary in summaries]
    for metric in (PRECISION, RECALL, F1, MAP):
        header += [metric.title, "change"]
        for row, summary in zip(rows, summaries, strict=True):
            before, after = getattr(clean.overall, metric.name), getattr(summary.overall, metric.name)
            row += [_format_ratio(after), _format_delta(before, after) if summary.condition else ""]
    return Table("Conditions", header, rows)


def build_change_table(summary: EvaluationSummary, change: ChangeSummary, max_rows: int = MAX_CLASSES) -> Table | None:
    def format_row(row: ClassChange) -> list[str]:
        deltas = [_format_delta(row.before[name], row.after[name]) for name in ("recall", "precision", "f1", "map")]
        return [row.name, _format_ratio(row.before["recall"]), _format_ratio(row.after["recall"]), *deltas]

    if change.overall is None:
        return None
    title, shown = f"Changes from the {change.role} {change.source}", change.classes
    if summary.condition:
        title += f" under {summary.condition}"
    title += format_shared_images(change.shared_image_count)
    if len(shown) > max_rows:
        shown = sorted(shown, key=lambda row: (row.after["f1"] or 0) - (row.before["f1"] or 0))[:max_rows]
        title += f" (the {max_rows} of {len(change.classes):,} classes with the worst change in F1)"
    header = ["class", "recall before", "after", "change", "prec. change", "F1 change", "mAP change"]
    return Table(title, header, list(map(format_row, shown)), format_row(change.overall))


def build_label_issue_table(summary: EvaluationSummary, max_rows: int) -> Table | None:
    rows = [
        [row.image, row.cls, row.issue, f"{row.score:.2f}", ",".join(f"{value:.0f}" for value in row.box)]
        for row in summary.first_label_issues[:max_rows]
    ]
    total_count = sum(summary.label_issue_counts.values())
    title = "Labels to check" + (f": the first {len(rows)} of {total_count:,}" if len(rows) < total_count else "")
    return Table(title, ["image", "class", "issue", "score", "box"], rows) if rows else None


def _condense_results(group: list[GateResult], verbose: bool) -> Iterator[tuple[GateResult, str]]:
    """Yield the results that represent one marker, each with a remark on the omitted results."""
    if verbose or len(group) <= (1 if group[0].is_comparison else MAX_ROWS_PER_MARKER):
        yield from ((result, "") for result in group)
    elif group[0].is_comparison:
        yield get_worst_result(group), f"worst of {_describe_comparisons(group)}"
    else:
        by_margin = sorted(group, key=lambda result: result.margin)
        failed = [result for result in by_margin if not result.passed]
        for number, result in enumerate(failed[:MAX_ROWS_PER_MARKER], 1):
            has_remark = number == MAX_ROWS_PER_MARKER and len(failed) > number
            yield result, f"and {len(failed) - number:,} more failed" if has_remark else ""
        if passed := [result for result in by_margin if result.passed]:
            yield passed[0], f"closest to its limit of {len(passed):,} that passed" if len(passed) > 1 else ""


def _describe_comparisons(group: list[GateResult]) -> str:
    """Return, for example, "8 comparisons (F1 and mAP; 3 classes and overall)"."""
    metric_names = dict.fromkeys(result.metric for result in group)
    metrics = [METRICS[name].title if name in METRICS else name for name in metric_names]
    class_names = {result.class_name for result in group}
    parts = []
    if len(metrics) > 1:
        parts.append(f"{', '.join(metrics[:-1])} and {metrics[-1]}")
    if len(class_names) > 1:
        classes = format_count(len(class_names - {None}), "class", "classes")
        parts.append(f"{classes} and overall" if None in class_names else classes)
    if (slice_count := len({result.scope for result in group})) > 1:
        parts.append(f"{slice_count:,} slices")
    return f"{len(group):,} comparisons" + (f" ({'; '.join(parts)})" if parts else "")


def _build_gate_row(result: GateResult, summary: EvaluationSummary | None, remark: str) -> GateRow:
    """Return the row of `result`. Its title has `conf` and `iou` only if they differ from those of `summary`."""
    title = result.title
    if summary and result.conf not in (None, summary.conf):
        title += f", conf > {result.conf:g}"
    if summary and result.iou is not None:
        metric = METRICS.get(result.metric)
        default_iou = metric.resolve_iou(OperatingPoint(summary.conf, summary.iou), None) if metric else summary.iou
        if result.iou != default_iou:
            title += f", {summary.geometry.similarity_name} >= {result.iou:g}"

    notes = [result.note] if result.passed else []  # The message of a failure includes its note.
    if result.acceptance:
        notes = [str(result.acceptance)]
    elif result.noise_alpha is not None:
        notes = [f"passes because the change is within noise: {result.note}"]

    sign = "" if result.before is None else "+"
    value = f"{result.value:{sign}.0f}" if result.is_integer else format_against(result.value, result.limit, sign)
    limit = f"{'>=' if result.at_least else '<='} {format_number(result.limit)}"
    margin = f"{result.margin:+.0f}" if result.is_integer else format_against(result.margin, 0, "+")
    return GateRow(result, title, "; ".join(filter(None, [*notes, remark])), [value, limit, margin])


def _format_ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _format_delta(before: float | None, after: float | None) -> str:
    if before is None or after is None:
        return ""
    return "0" if abs(after - before) < TOLERANCE else f"{after - before:+.3f}"


def _format_interval(interval: Interval | None) -> str:
    return "-".join("1.0" if bound >= 0.995 else f"{bound:.2f}"[1:] for bound in interval) if interval else ""
