"""Markdown output: the report for a pull request comment or job summary, and detgate-baseline.md."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from itertools import accumulate, groupby
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ..baselines.schema import (
    Acceptance,
    Baseline,
    BaselineEntry,
    ClassStatistics,
    EntryKey,
    EntrySummary,
    SharedStatistics,
)
from ..errors import DetgateError
from ..gates.result import Status
from ..utils.formatting import escape_control_characters, escape_lines, format_count, truncate_lines, truncate_text
from . import tables
from .failures import FailureFormatter
from .schema import SessionResults
from .tables import GateRow, Table

MAX_BYTES = 60_000  # GitHub allows 65,536 characters in a comment.
MAX_MESSAGES = 20
MAX_GATES, MAX_CHANGED_CLASSES, MAX_LABEL_ISSUES = 100, 20, 10  # Table rows.
MAX_NODEID_LENGTH, MAX_LINE_LENGTH = 200, 500
REVIEW_FILENAME = "detgate-baseline.md"
# Files from earlier releases are recognized by this exact text.
_REVIEW_SIGNATURE = b"<!-- Written by pytest-detgate on every update. Edits are lost, and change no verdict. -->"
_TRUNCATION_NOTICE = "_The rest was omitted to fit GitHub's limit. See the terminal or the JSON report._\n"
_EMPTY_STATISTICS = ClassStatistics(0, 0, 0, None)


class EntryUpdate(NamedTuple):
    previous: EntrySummary | None = None
    sentences: Sequence[str] = ()
    shared: SharedStatistics | None = None


def render_markdown(results: SessionResults) -> str:
    blocks, size = [], len(_TRUNCATION_NOTICE) + 3
    for block in _iter_blocks(results):
        if size + (block_size := _count_bytes(block) + 2) <= MAX_BYTES:
            blocks.append(block)
            size += block_size
        elif _TRUNCATION_NOTICE not in blocks:
            blocks.append(_TRUNCATION_NOTICE)
    return "\n\n".join(blocks) + "\n"


def get_review_path(baseline_path: Path) -> Path:
    """Return the review file of `baseline_path`. Its name is prefixed if a sibling baseline owns the default name."""
    default_path = baseline_path.with_name(REVIEW_FILENAME)
    prefixed_path = baseline_path.with_name(f"{baseline_path.stem}.{REVIEW_FILENAME}")
    if not prefixed_path.exists():
        lines = _read_review_head(default_path)
        siblings = [path for path in baseline_path.parent.glob("*.json") if path.name != baseline_path.name]
        if not any(_format_review_title(sibling).encode() in lines for sibling in siblings):
            return default_path
    _read_review_head(prefixed_path)
    return prefixed_path


def render_review(baseline_path: Path, baseline: Baseline, updates: Mapping[EntryKey, EntryUpdate]) -> bytes:
    blocks = [_REVIEW_SIGNATURE.decode(), _format_review_title(baseline_path)]
    for key, acceptance in sorted(baseline.removed.items()):
        blocks += [f"## Removed: {_escape_markdown(str(key))}", _format_acceptance(acceptance)]
        if acceptance.before and acceptance.before.statistics:
            blocks.append(_format_table(_build_statistics_table("Classes", {}, acceptance.before.statistics)))
    for key in sorted(baseline.entries):
        blocks += _iter_entry_blocks(baseline.entries[key], updates.get(key, EntryUpdate()))
    return ("\n\n".join(blocks) + "\n").encode()


def _iter_blocks(results: SessionResults) -> Iterator[str]:
    # `writers.SIGNATURES` recognizes a report by this prefix.
    yield f"## detgate {'passed' if results.passed else 'FAILED'}: {_escape_markdown(results.headline)}"
    for title, lines in tables.list_review_sections(results):
        bullets = (f"- {_escape_markdown(truncate_text(line, MAX_LINE_LENGTH))}" for line in lines)
        yield "\n".join([f"**{title}**", "", *bullets])
    summaries = results.clean_summaries
    for summary in summaries:
        for changed_summary, change in results.get_changes(summary):
            table = tables.build_change_table(changed_summary, change, MAX_CHANGED_CLASSES)
            if table and len(summaries) > 1:
                table = table._replace(title=f"{summary.title}: {table.title}")
            sentences = map(_escape_markdown, tables.describe_change(change))
            yield "\n\n".join([_format_table(table), *sentences] if table else sentences)
    rows = tables.build_gate_rows(results)
    if failed_rows := [row for row in rows if row.result.status is not Status.PASSED]:
        yield _format_gate_table("Failed gates", failed_rows)
    if code_blocks := list(_iter_message_blocks(results)):
        yield _format_details("Failure details", code_blocks)
    if passed_rows := [row for row in rows if row.result.status is Status.PASSED]:
        yield _format_details("Passed gates", [_format_gate_table("Passed gates", passed_rows)])
    for summary in summaries:
        items = [*tables.describe_evaluation(summary), *tables.describe_causes(summary)]
        bullet_list = "\n".join(f"- {label}: {_escape_markdown(text)}" for label, text in items)
        summary_tables = (
            tables.build_class_table(summary),
            tables.build_condition_table(results, summary),
            tables.build_label_issue_table(summary, MAX_LABEL_ISSUES),
            tables.build_image_table(summary),
        )
        yield _format_details(summary.title, [bullet_list, *map(_format_table, filter(None, summary_tables))])


def _format_gate_table(title: str, rows: list[GateRow]) -> str:
    body = [
        [f"{gate}; {note}" if note else gate, result.status, *cells, truncate_text(result.nodeid, MAX_NODEID_LENGTH)]
        for result, gate, note, cells in rows[:MAX_GATES]
    ]
    if len(rows) > MAX_GATES:
        title += f": the first {MAX_GATES} of {len(rows):,}"
    return _format_table(Table(title, ["gate", "status", "value", "limit", "margin", "test"], body))


def _iter_message_blocks(results: SessionResults) -> Iterator[str]:
    """Yield a code block for each error and failure message that fits into half of `MAX_BYTES`."""
    messages = [f"{problem.nodeid} ({problem.outcome})\n{problem.message}" for problem in results.problems]
    formatter = FailureFormatter()
    for nodeid, gate_results in groupby(results.gate_results, key=lambda result: result.nodeid):
        if text := formatter.format_failures(gate_results):
            messages.append(f"{nodeid}\n{text}")
    cumulative_sizes = accumulate(map(_count_bytes, messages[:MAX_MESSAGES]))
    for message in truncate_lines(messages, sum(size <= MAX_BYTES // 2 for size in cumulative_sizes)):
        fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", message))])
        yield f"{fence}text\n{escape_lines(message)}\n{fence}"


def _format_details(title: str, blocks: Iterable[str]) -> str:
    # Markdown is not rendered inside <summary>, so the title is escaped as HTML only.
    summary = _disable_autolinks(escape(escape_control_characters(title), quote=False))
    return "\n\n".join([f"<details><summary>{summary}</summary>", *blocks, "</details>"])


def _format_review_title(baseline_path: Path) -> str:
    return f"# {_escape_markdown(baseline_path.name)}"


def _read_review_head(path: Path) -> list[bytes]:
    """Return the first lines of `path`. Raise an error if it has content but is not a review file."""
    if not path.exists():
        return []
    with open(path, "rb") as file:
        lines = file.read(4096).splitlines()
    if lines and not any(_REVIEW_SIGNATURE in line for line in lines):
        raise DetgateError(f"An update writes {path}, but that file is not from an update. Move it, and run again.")
    return lines


def _format_acceptance(acceptance: Acceptance) -> str:
    kinds = f" ({' and '.join(acceptance.kinds)})" if acceptance.kinds else ""
    return f"**Accepted:** {_escape_markdown(acceptance.reason)}{kinds}"


def _iter_entry_blocks(entry: BaselineEntry, update: EntryUpdate) -> Iterator[str]:
    before, after = entry.accepted.before if entry.accepted else update.previous, entry.summarize()
    yield f"## {_escape_markdown(str(entry.key))}"
    if entry.accepted:
        yield _format_acceptance(entry.accepted)
    if shared := entry.accepted.shared if entry.accepted else update.shared:
        title = f"Classes{tables.format_shared_images(shared.image_count)}"
        yield _format_table(_build_statistics_table(title, shared.before, shared.after))
    yield _escape_markdown(" ".join([f"Recorded on {format_count(len(entry.images), 'image')}.", *update.sentences]))
    if after.statistics or before:
        yield _format_table(_build_statistics_table("Classes", before.statistics if before else {}, after.statistics))
    old, new = ({"model": summary.model, **summary.settings} for summary in (before or after, after))
    names = ["model", *sorted((old | new).keys() - {"model"})]
    rows = [[name, _format_transition(old.get(name, "-"), new.get(name, "-"))] for name in names]
    yield _format_table(Table("Settings", ["setting", "value"], rows))


def _build_statistics_table(title: str, before: dict[str, ClassStatistics], after: dict[str, ClassStatistics]) -> Table:
    has_labels = any(statistics.label_count for statistics in (*before.values(), *after.values()))
    headings = ["labels", "detections", "recall", "precision", "F1", "mAP"] if has_labels else ["detections"]

    def format_row(name: str, old: ClassStatistics, new: ClassStatistics) -> list[str]:
        old_cells, new_cells = _format_statistics(old if before else new), _format_statistics(new)
        return [name, *(_format_transition(old_cells[heading], new_cells[heading]) for heading in headings)]

    names = sorted(before | after)
    rows = [format_row(name, before.get(name, _EMPTY_STATISTICS), after.get(name, _EMPTY_STATISTICS)) for name in names]
    total = format_row("all", _sum_statistics(before.values()), _sum_statistics(after.values()))
    return Table(f"{title}, before → after" if before else title, ["class", *headings], rows, total)


def _sum_statistics(classes: Iterable[ClassStatistics]) -> ClassStatistics:
    labels, detections, true_positives, map_values = zip(_EMPTY_STATISTICS, *classes, strict=True)
    defined = [value for value in map_values if value is not None]
    return ClassStatistics(sum(labels), sum(detections), sum(true_positives), fmean(defined) if defined else None)


def _format_statistics(statistics: ClassStatistics) -> dict[str, str]:
    labels, detections, true_positives, map_value = statistics
    return {
        "labels": f"{labels:,}",
        "detections": f"{detections:,}",
        "recall": f"{true_positives / labels:.3f}" if labels else "-",
        "precision": f"{true_positives / detections:.3f}" if detections else "-",
        "F1": f"{2 * true_positives / (labels + detections):.3f}" if labels else "-",
        "mAP": "-" if map_value is None else f"{map_value:.3f}",
    }


def _format_transition(before: str, after: str) -> str:
    return after if before == after else f"{before} → {after}"


def _format_table(table: Table) -> str:
    header, *body = (f"| {' | '.join(map(_escape_markdown, row))} |" for row in table.all_rows)
    alignment = "|:--" + "|--:" * (len(table.header) - 1) + "|"
    return "\n".join([f"**{_escape_markdown(table.title)}**", "", header, alignment, *body])


def _escape_markdown(text: str) -> str:
    """Escape `text`, so that no part of it is rendered as Markdown or HTML."""
    text = escape(escape_control_characters(text), quote=False)
    return _disable_autolinks(re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text))


def _disable_autolinks(text: str) -> str:
    """Insert a word joiner wherever GitHub would create a mention, a link or an emoji."""
    return re.sub(r"@|#(?=\d)|(?<!:):(?=//|\w+:)|\bwww(?=\.)", r"\g<0>&#8288;", text)


def _count_bytes(text: str) -> int:
    return len(text.encode(errors="backslashreplace"))
