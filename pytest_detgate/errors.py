"""The package's exception, and helpers for its messages."""

from collections.abc import Iterable, Sequence

from .utils.formatting import escape_control_characters, escape_lines, format_list, quote, truncate_lines

MAX_LISTED_PROBLEMS = 10


class DetgateError(ValueError):
    """An evaluation or a gate that cannot be trusted."""

    __module__ = "pytest_detgate"  # Tracebacks show the public import path.

    def __init__(self, message: str) -> None:
        super().__init__(escape_lines(message))


def find_closest_match(word: str, candidates: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the candidate that is most similar to `word`, ignoring case, or None if none reaches `cutoff`."""
    from difflib import get_close_matches

    by_folded_name = {name.casefold(): name for name in candidates}
    matches = get_close_matches(word.casefold(), by_folded_name, n=1, cutoff=cutoff)
    return by_folded_name[matches[0]] if matches else None


def format_suggestion(word: str, candidates: Iterable[str]) -> str:
    candidates = list(candidates)
    closest = find_closest_match(word, candidates)
    return f"Did you mean {quote(closest)}?" if closest else f"Choose from: {format_list(candidates, 20)}."


def raise_if_any(problems: Sequence[str], heading: str, hint: str) -> None:
    """Raise one error that lists `problems`, so that the user can fix several of them after one run."""
    if problems:
        lines = [f"  {escape_control_characters(line)}" for line in truncate_lines(problems, MAX_LISTED_PROBLEMS)]
        raise DetgateError("\n".join([f"{heading}:", *lines, hint]))
