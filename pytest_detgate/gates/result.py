"""The immutable result of checking one value against one limit."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

import msgspec
from msgspec.structs import replace

from ..baselines.schema import Acceptance
from ..baselines.store import Role
from ..datasets.dataset import Dataset
from ..datasets.duplicates.search import Duplicate
from ..metrics.agreement import Disagreement
from ..metrics.comparison import Comparison
from ..metrics.counts import OperatingPoint
from ..metrics.view import MetricView
from ..structures.arrays import IndexArray
from ..utils.formatting import TOLERANCE, escape_control_characters
from .spec import Target


class Status(StrEnum):
    """The outcome of a gate. Reports display the values."""

    PASSED = "pass"
    ACCEPTED = "ACCEPTED"  # It would fail, or could not be compared, but --detgate-accept accepted the change.
    XFAILED = "xfail"
    FAILED = "FAIL"


class Detail(msgspec.Struct, frozen=True):
    text: str
    is_object: bool = False  # It names a lost object or a new false positive, which a run lists only once.
    depth: int = 0  # The nesting level below the preceding line.


class Failure(msgspec.Struct, frozen=True):
    """The explanation of a failed gate. `reporting.failures` lays it out."""

    headline: str
    details: tuple[Detail, ...] = ()


class Evidence:
    """The objects or images behind a failure, for the HTML report. It refers to large arrays and is not serialized."""


@dataclass(frozen=True, eq=False)
class ErrorEvidence(Evidence):
    """A selection of misses and false positives. With a `comparison`, only the lost objects and the new ones."""

    view: MetricView
    cls: int | None
    operating_point: OperatingPoint
    includes_misses: bool
    includes_false_positives: bool
    comparison: Comparison | None = None
    image_indices: IndexArray | None = None  # If set, only errors in these images count.
    role: Role = "baseline"  # Of `comparison.before`.


@dataclass(frozen=True, eq=False)
class DuplicateEvidence(Evidence):
    dataset: Dataset
    other: Dataset
    duplicates: list[Duplicate]


@dataclass(frozen=True, eq=False)
class DisagreementEvidence(Evidence):
    disagreement: Disagreement
    role: Role = "baseline"  # Of `disagreement.before`.


class GateResult(msgspec.Struct, frozen=True):
    """The result for one metric, class and slice of a gate. It is serializable after `without_evidence()`."""

    gate: str  # `Gate.text`
    title: str  # Such as: recall of "bolt" (size small)
    metric: str
    value: float
    limit: float
    at_least: bool  # Whether `limit` is a lower bound.
    status: Status = Status.FAILED  # Until `check_limit()` passes it.
    is_integer: bool = False
    class_name: str | None = None
    scope: str = ""  # The description of the slice.
    conf: float | None = None
    iou: float | None = None
    before: float | None = None  # For no_regression, `value` is `after - before`.
    after: float | None = None
    is_comparison: bool = False  # With a baseline or a reference.
    noise_alpha: float | None = None  # Set if `value` is beyond `limit`, but passes as noise at this alpha.
    acceptance: Acceptance | None = None
    note: str = ""  # Shown even if the gate passes.
    failure: Failure | None = None
    evidence: Evidence | None = None
    # Set by the plugin.
    nodeid: str = ""
    evaluation_id: str = ""

    @property
    def passed(self) -> bool:
        return self.status in (Status.PASSED, Status.ACCEPTED)

    @property
    def margin(self) -> float:
        """The distance from `limit` to `value`, which is negative on the failing side."""
        margin = self.value - self.limit if self.at_least else self.limit - self.value
        return 0 if abs(margin) < TOLERANCE else margin

    def check_limit(self, tolerance: float = TOLERANCE) -> GateResult:
        """Return a result that passes if `value` meets `limit`, allowing a rounding error of `tolerance`."""
        passed = self.value >= self.limit - tolerance if self.at_least else self.value <= self.limit + tolerance
        return replace(self, status=Status.PASSED if passed else Status.FAILED)

    def with_note(self, note: str) -> GateResult:
        return replace(self, note="; ".join(filter(None, [self.note, note])))

    def with_failure(
        self, headline: str, details: Iterable[str | Detail] = (), evidence: Evidence | None = None
    ) -> GateResult:
        """Return a result that is explained by `headline`, the escaped `details` and its note, if it has failed."""
        if self.passed:
            return self
        lines = (Detail(line) if isinstance(line, str) else line for line in [*details, self.note] if line)
        escaped = tuple(replace(line, text=escape_control_characters(line.text)) for line in lines)
        return replace(self, failure=Failure(headline, escaped), evidence=evidence)

    def with_hint(self, hint: str) -> GateResult:
        assert self.failure
        return replace(self, failure=replace(self.failure, details=(*self.failure.details, Detail(hint))))

    def as_accepted(self, acceptance: Acceptance) -> GateResult:
        return replace(self, status=Status.ACCEPTED, acceptance=acceptance)

    def as_recorded(self) -> GateResult:
        """Return a passing copy of this failed result, for a run that records the model as the new baseline."""
        return replace(self, status=Status.PASSED, evidence=None).with_note("failed, but recorded as the new baseline")

    def for_test(self, nodeid: str, xfail: bool) -> GateResult:
        """Return a copy that belongs to the test `nodeid`. If `xfail` is true, a failure is expected."""
        return replace(self, nodeid=nodeid, status=Status.XFAILED if xfail and not self.passed else self.status)

    def without_evidence(self) -> GateResult:
        return replace(self, evidence=None)


def check_target(target: Target, subject: str, value: float, at_least: bool, limit: float | None = None) -> GateResult:
    """Check `value`, the `subject` of `target`, against `limit`, which defaults to that of the gate."""
    title, limit = target.format_title(subject), target.gate.limit if limit is None else limit
    result = GateResult(target.gate.text, title, subject.replace(" ", "_"), value, limit, at_least)
    return replace(result, class_name=target.class_name, scope=target.view.scope).check_limit()


def rank_failures(results: list[GateResult]) -> list[int]:
    """Return the indices of the failed `results`, worst first."""
    failed_indices = (index for index, result in enumerate(results) if not result.passed)
    return sorted(failed_indices, key=lambda index: results[index].margin)
