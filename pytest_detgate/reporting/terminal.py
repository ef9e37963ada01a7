"""The terminal summary at the end of a run. Color is optional: the text alone carries all information."""

import textwrap
from collections.abc import Iterator
from typing import NamedTuple
from unicodedata import category, east_asian_width

from ..gates.result import GateResult, Status
from ..utils.formatting import escape_control_characters, format_count
from . import tables
from .schema import EvaluationSummary, SessionResults
from .tables import GateRow, Table

MIN_NAME_WIDTH, MIN_TITLE_WIDTH = 10, 24
MAX_EVALUATIONS, MAX_CLASSES, MAX_GATES = 6, 30, 100  # -v removes these limits.
MAX_QUIET_NOTE_LINES = 6
OMISSION_NOTICE = "omitted; -v shows them all"
STATUS_STYLES = {Status.PASSED: "", Status.ACCEPTED: "yellow", Status.XFAILED: "yellow", Status.FAILED: "red"}


class TerminalLine(NamedTuple):
    text: str = ""
    style: str = ""  # The name of a pytest markup option.


def iter_summary_lines(results: SessionResults, width: int, table: str, verbosity: int) -> Iterator[TerminalLine]:
    """Yield the summary. `table` is the value of `detgate_table`. Gates come last, so a CI log's tail shows them."""
    verbose = verbosity > 0
    rows = tables.build_gate_rows(results, verbose)
    if verbosity < 0:
        yield from _format_quiet_notes(results, width)
        rows = [row for row in rows if _is_shown_when_quiet(row.result)]
    else:
        summaries = results.clean_summaries
        for summary in summaries if verbose else summaries[:MAX_EVALUATIONS]:
            yield from _format_evaluation(results, summary, width, table, verbose)
        if not verbose and len(summaries) > MAX_EVALUATIONS:
            yield TerminalLine(f"{format_count(len(summaries) - MAX_EVALUATIONS, 'more evaluation')} {OMISSION_NOTICE}")
    passed_last = sorted(range(len(rows)), key=lambda index: rows[index].result.status is Status.PASSED)
    shown = rows if verbose else [rows[index] for index in sorted(passed_last[:MAX_GATES])]
    if shown:
        yield from min((list(_format_gates(shown, width, inline_names)) for inline_names in (False, True)), key=len)
    if len(shown) < len(rows):
        yield TerminalLine(f"{format_count(len(rows) - len(shown), 'more gate')} {OMISSION_NOTICE}")
    for title, lines in tables.list_review_sections(results, None if verbose else tables.MAX_REVIEW_ITEMS):
        yield TerminalLine(title, "bold")
        for line in lines:
            yield from _wrap_text(line, width, "  - ", "yellow")
    if results.gate_results or results.problems or results.gate_changes:
        passed = not results.problems and all(result.passed for result in results.gate_results)
        yield from _wrap_text(results.headline, width, style="green" if passed else "red")


def get_display_width(text: str) -> int:
    """Return the terminal cells that `text` occupies. A Hangul syllable takes two, even in decomposed form."""
    if text.isascii():
        return len(text)
    spacing_chars = (char for char in text if category(char) not in ("Mn", "Me") and not "\u1160" <= char <= "\u11ff")
    return sum(2 if east_asian_width(char) in "WF" else 1 for char in spacing_chars)


def _format_evaluation(
    results: SessionResults, summary: EvaluationSummary, width: int, table: str, verbose: bool
) -> Iterator[TerminalLine]:
    show_all = verbose or table == "all"
    max_classes = len(summary.classes) + 1 if show_all else MAX_CLASSES
    for label, text in tables.describe_evaluation(summary):
        yield from _wrap_text(text, width, f"{label:8}", "yellow" if label == "note" else "")
    yield from _format_table(tables.build_class_table(summary, max_classes), width)
    for label, text in tables.describe_causes(summary):
        yield from _wrap_text(text, width, f"{label}: ")
    if table != "none":
        yield from _format_table(tables.build_image_table(summary, show_all, errors_only=not results.passed), width)
    if verbose:
        yield from _format_table(tables.build_label_issue_table(summary, len(summary.first_label_issues)), width)
    yield from _format_table(tables.build_condition_table(results, summary), width)
    for changed_summary, change in results.get_changes(summary):
        if verbose or not change.overall or any(row.before != row.after for row in (change.overall, *change.classes)):
            yield from _format_table(tables.build_change_table(changed_summary, change, max_classes), width)
        else:
            yield TerminalLine()
            images = tables.format_shared_images(change.shared_image_count)
            yield from _wrap_text(f"No metric differs from the {change.role} {change.source}{images}.", width)
        for sentence in tables.describe_change(change):
            yield from _wrap_text(sentence, width)
    yield TerminalLine()


def _format_quiet_notes(results: SessionResults, width: int) -> Iterator[TerminalLine]:
    """Yield the first notes. They are shown even with -q, because they qualify the result."""
    notes = [note for change in results.changes for note in change.notes]
    notes += [note for summary in results.clean_summaries for note in summary.notes]
    lines = [line for note in dict.fromkeys(notes) for line in _wrap_text(note, width, "note    ", "yellow")]
    yield from lines[:MAX_QUIET_NOTE_LINES]
    if len(lines) > MAX_QUIET_NOTE_LINES:
        yield TerminalLine("        ... (run without -q to see the rest)", "yellow")


def _is_shown_when_quiet(result: GateResult) -> bool:
    """Return whether `result` is not a plain pass. A regression can pass as noise, or as the new baseline."""
    return result.status is not Status.PASSED or (result.is_comparison and result.margin < 0)


def _format_gates(rows: list[GateRow], width: int, inline_names: bool) -> Iterator[TerminalLine]:
    """Yield the gate table. Each test is named above its rows or, with `inline_names`, at the end of the first."""
    header = ["value", "limit", "margin"]
    cell_widths = [max(map(len, column)) for column in zip(header, *(row.cells for row in rows), strict=True)]
    nodeids = {row.result.nodeid for row in rows}
    is_single_file = len({nodeid.partition("::")[0] for nodeid in nodeids}) == 1
    test_names = {nodeid: nodeid.partition("::")[2] if is_single_file else nodeid for nodeid in nodeids}
    indent = max(len(row.result.status) for row in rows) + 4
    title_width = width - indent - sum(cell_widths) - 2 * len(cell_widths)
    inline_title_width = title_width - 2 - max(map(get_display_width, test_names.values()))
    inline_names = inline_names and inline_title_width >= MIN_TITLE_WIDTH
    longest_title = max(get_display_width(row.title) for row in rows)
    title_end = indent + min(inline_title_width if inline_names else title_width, longest_title)

    yield TerminalLine(_format_row("Gates", title_end, header, cell_widths), "bold")
    previous_nodeid = None
    for result, title, note, cells in rows:
        is_new_test, previous_nodeid = result.nodeid != previous_nodeid, result.nodeid
        if is_new_test and not inline_names:
            yield TerminalLine(_truncate_middle(result.nodeid, width))
        prefix, style = f"  {result.status}".ljust(indent), STATUS_STYLES[result.status]
        *leading_lines, last_line = _wrap_text(title, title_end, prefix, style)
        yield from leading_lines
        suffix = f"  {test_names[result.nodeid]}" if is_new_test and inline_names else ""
        yield TerminalLine(_format_row(last_line.text, title_end, cells, cell_widths) + suffix, style)
        yield from _wrap_text(note, width, " " * (indent + 2))


def _format_table(table: Table | None, width: int) -> Iterator[TerminalLine]:
    if table is None:
        return
    rows = [list(map(escape_control_characters, row)) for row in table.all_rows]
    longest_name, *cell_widths = (max(map(get_display_width, column)) for column in zip(*rows, strict=True))
    gap = 2 if min(longest_name, 24) + sum(cell_widths) + 2 * len(cell_widths) <= width else 1
    name_width = min(longest_name, max(width - sum(cell_widths) - gap * len(cell_widths), MIN_NAME_WIDTH))
    names = [_truncate_middle(row[0], name_width) for row in rows]
    if len(set(names)) < len({row[0] for row in rows}):  # Truncation would make two names identical.
        names = [row[0] for row in rows]
    yield TerminalLine()
    if table.title != tables.CLASS_TABLE_TITLE:  # This title would only repeat the header.
        yield from _wrap_text(table.title, width, style="bold")
    for name, (_, *cells) in zip(names, rows, strict=True):
        if get_display_width(name) > name_width:
            yield TerminalLine(name)
            name = ""
        yield TerminalLine(_format_row(name, name_width, cells, cell_widths, gap).rstrip())


def _wrap_text(text: str, width: int, prefix: str = "", style: str = "") -> Iterator[TerminalLine]:
    """Escape and wrap `text`. The first line starts with `prefix`, and the others are indented to match."""
    text = escape_control_characters(text)
    # textwrap counts characters, so scale the width for double-width ones.
    max_chars = max((width - len(prefix)) * len(text) // max(get_display_width(text), len(text), 1), 20)
    for index, line in enumerate(textwrap.wrap(text, max_chars, break_long_words=False, break_on_hyphens=False)):
        yield TerminalLine((" " * len(prefix) if index else prefix) + line, style)


def _format_row(name: str, name_width: int, cells: list[str], widths: list[int], gap: int = 2) -> str:
    padded = (" " * (gap + width - get_display_width(cell)) + cell for cell, width in zip(cells, widths, strict=True))
    return name + " " * (name_width - get_display_width(name)) + "".join(padded)


def _truncate_middle(text: str, width: int) -> str:
    """Fit `text` into `width` terminal cells. Remove the middle, because names tend to differ at their ends."""
    if get_display_width(text) <= width:
        return text
    length = min(len(text), width)
    while get_display_width(truncated := f"{text[: (length + 1) // 2]}...{text[len(text) - length // 2 :]}") > width:
        length -= 1
    return truncated
