"""Formatting of names, numbers, lists and functions for messages and reports."""

import ast
import linecache
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from types import CodeType

TOLERANCE = 1e-12  # A value at its threshold passes, even if a mean or a difference has a rounding error.
MAX_FUNCTION_LENGTH = 60
# Control characters, line separators, bidirectional controls, and code points that are invalid in UTF-8 or XML.
_UNSAFE_CHARACTERS = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"


def escape_control_characters(text: str) -> str:
    """Replace unsafe characters with backslash escapes, so that `text` cannot control a terminal or start a line."""
    if text.isprintable():
        return text
    return re.sub(_UNSAFE_CHARACTERS, lambda match: ascii(match[0])[1:-1], text)


def escape_lines(text: str) -> str:
    return "\n".join(map(escape_control_characters, text.split("\n")))


def quote(value: object) -> str:
    return f'"{escape_control_characters(str(value))}"'


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_list(items: Iterable[object], max_items: int = 8) -> str:
    texts = [escape_control_characters(str(item)) for item in items]
    suffix = f" and {len(texts) - max_items:,} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + suffix


def truncate_lines(lines: Sequence[str], max_lines: int, total_count: int | None = None) -> list[str]:
    """Return the first `max_lines` of `lines`, and a line that counts the rest of `total_count` or of `lines`."""
    shown = list(lines[:max_lines])
    omitted_count = (len(lines) if total_count is None else total_count) - len(shown)
    return [*shown, f"and {omitted_count:,} more"] if omitted_count > 0 else shown


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def format_number(value: float) -> str:
    return f"{value + 0:.15g}"  # Adding 0 turns -0.0 into 0.0.


def format_against(value: float, reference: float, sign: str = "") -> str:
    """Format `value` with three decimals, or with as many as it takes to show on which side of `reference` it is."""
    if abs(value - reference) < TOLERANCE:
        value = reference
    for digits in range(3, 16):
        rounded = round(value, digits)
        is_distinct = rounded not in (reference, round(reference, digits))
        if value == reference or (is_distinct and (rounded > reference) == (value > reference)):
            break
    return f"{value + 0:{sign}.{digits}f}"


def format_function(function: object) -> str:
    """Return the name of `function`, or its body if it is a lambda."""
    if isinstance(function, partial):
        return format_function(function.func)
    name = str(getattr(function, "__name__", type(function).__name__))
    code = getattr(function, "__code__", None)
    if name != "<lambda>" or code is None:
        return escape_control_characters(name)
    body = _find_lambda_body(code.co_filename, code) or f"the function on line {code.co_firstlineno}"
    return escape_control_characters(truncate_text(body, MAX_FUNCTION_LENGTH))


@lru_cache(maxsize=1024)
def _find_lambda_body(filename: str, code: CodeType) -> str | None:
    """Return None if the source is unavailable or ambiguous. Code objects from different files can compare equal."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError, ValueError:
        return None
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]
    if len(nodes) > 1:
        spans = {(start, end) for _, _, start, end in code.co_positions()}
        nodes = [node for node in nodes if (node.body.col_offset, node.body.end_col_offset) in spans]
    return ast.unparse(nodes[0].body) if len(nodes) == 1 else None
