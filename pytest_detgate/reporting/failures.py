"""The layout of the text of failed gates."""

from collections.abc import Iterable
from itertools import groupby

from ..gates.result import Detail, GateResult, Status

MAX_FAILURES_PER_MARKER = 10


def format_message(result: GateResult) -> str:
    """Return the headline and details of a failed or accepted `result`, and otherwise an empty string."""
    if result.failure is None or result.status is Status.PASSED:
        return ""
    return result.failure.headline + _format_details(result.failure.details)


class FailureFormatter:
    """A formatter for the failures of one run. Unless `verbose` is true, it lists each object only once."""

    def __init__(self, verbose: bool = False) -> None:
        self._verbose = verbose
        self._listed_objects: set[tuple[str, Detail]] = set()  # With the evaluation id.

    def format_failures(self, results: Iterable[GateResult]) -> str:
        """Return the failure text for the `results` of one test, which is empty if all of them passed."""
        text = ""
        for gate, group in groupby((result for result in results if not result.passed), key=lambda result: result.gate):
            failed = list(group)
            worst_first = sorted(failed, key=lambda result: result.margin)
            if failed[0].is_comparison:  # The details of the worst failure list the others.
                failed = worst_first[:1]
            is_truncated = not self._verbose and len(failed) > MAX_FAILURES_PER_MARKER
            for result in worst_first[:MAX_FAILURES_PER_MARKER] if is_truncated else failed:
                text += self._format_failure(result, preceding_text=text) + "\n"
            if is_truncated:
                text += f"and {len(failed) - MAX_FAILURES_PER_MARKER:,} more failures of {gate}; -v shows them all\n"
        return text.rstrip()

    def _format_failure(self, result: GateResult, preceding_text: str) -> str:
        assert result.failure
        objects = {(result.evaluation_id, detail) for detail in result.failure.details if detail.is_object}
        repeated = set() if self._verbose else {detail for _, detail in objects & self._listed_objects}
        self._listed_objects |= objects
        details = _format_details(detail for detail in result.failure.details if detail not in repeated)
        if repeated:
            details += "  (objects named above are not repeated)"
        # Several gates on one test often fail on the same objects.
        return result.failure.headline + ("" if details.removeprefix("\n") in preceding_text else details)


def _format_details(details: Iterable[Detail]) -> str:
    return "".join(f"\n{'  ' * (detail.depth + 1)}{detail.text}" for detail in details)
