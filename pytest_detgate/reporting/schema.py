"""The results of a session as serializable data. Test processes attach it to their test reports."""

from itertools import groupby, product

import msgspec

from ..gates.inventory import GateChange
from ..gates.result import GateResult, Status
from ..structures.geometry import Geometry
from ..utils.formatting import format_count, format_list
from .gallery_schema import Gallery

type Interval = tuple[float, float]

SESSION_NODEID = "(session)"


class CountRow(msgspec.Struct, gc=False):
    name: str  # Of an image or a class.
    labels: int
    detections: int
    tp: int
    fp: int
    fn: int


class ClassRow(CountRow):
    precision: float | None = None
    recall: float | None = None
    f1: float | None = None
    map50: float | None = None
    map: float | None = None
    precision_interval: Interval | None = None
    recall_interval: Interval | None = None


class LabelIssueRow(msgspec.Struct):
    image: str
    cls: str
    score: float
    box: list[float]
    issue: str


class EvaluationSummary(msgspec.Struct, kw_only=True):
    id: str
    model: str
    dataset: str
    is_labeled: bool
    fixtures: str
    engine: str
    geometry: Geometry
    conf: float
    class_conf: list[tuple[str, float]]
    iou: float
    condition: str | None
    clean_id: str | None  # The id of the same evaluation without the condition.
    notes: list[str]
    overall: ClassRow
    classes: list[ClassRow]
    images: list[CountRow]
    miss_causes: dict[str, int] = {}
    false_positive_causes: dict[str, int] = {}
    label_issue_counts: dict[str, int] = {}
    first_label_issues: list[LabelIssueRow] = []

    @property
    def title(self) -> str:
        return f"{self.model} on {self.dataset}" + (f" under {self.condition}" if self.condition else "")


class ClassChange(msgspec.Struct):
    name: str
    before: dict[str, float | None]  # By metric name.
    after: dict[str, float | None]


class ChangeSummary(msgspec.Struct):
    id: str
    evaluation_id: str
    role: str  # "baseline", "anchor" or "reference".
    source: str
    notes: list[str]
    headline: str = ""  # Appended to the session's headline.
    shared_image_count: int | None = None  # Set if the two sides were evaluated on different images.
    # The remaining fields are set only for a labeled dataset.
    overall: ClassChange | None = None
    classes: list[ClassChange] = []
    lost_count: int | None = None
    gained_count: int | None = None
    new_false_positive_count: int | None = None


class Problem(msgspec.Struct):
    """An error or a failed assertion, other than a failed gate, in a test that used an evaluation."""

    nodeid: str
    outcome: str
    message: str


class SessionResults(msgspec.Struct):
    gate_results: list[GateResult] = []
    summaries: list[EvaluationSummary] = []
    changes: list[ChangeSummary] = []
    problems: list[Problem] = []
    gate_changes: list[GateChange] = []  # Since the base revision.
    acceptances: list[str] = []  # Those that the working tree's baseline adds to the base revision's.
    galleries: list[Gallery] = []
    thumbnails: dict[str, str] = {}  # Base64 JPEG by key.
    other_failures: list[str] = []  # Node ids of failed tests that do not use the plugin, and of collection errors.
    passed: bool = True  # Whether the whole pytest run passed.

    def merge(self, other: SessionResults) -> None:
        """Add the results in `other`, skipping the ids that another process has already reported."""
        self.gate_results += other.gate_results
        self.problems += other.problems
        self.acceptances += [text for text in dict.fromkeys(other.acceptances) if text not in self.acceptances]
        self.summaries += _select_new(other.summaries, self.summaries)
        self.changes += _select_new(other.changes, self.changes)
        self.galleries += _select_new(other.galleries, self.galleries)
        self.thumbnails |= other.thumbnails

    def discard_gate_results(self) -> None:
        self.galleries = [gallery for gallery in self.galleries if gallery.type not in ("gate", "duplicates")]
        self.gate_results, self.problems = [], []

    @property
    def clean_summaries(self) -> list[EvaluationSummary]:
        return [summary for summary in self.summaries if summary.condition is None]

    def get_condition_summaries(self, clean: EvaluationSummary) -> list[EvaluationSummary]:
        return [summary for summary in self.summaries if summary.clean_id == clean.id]

    def get_changes(self, clean: EvaluationSummary) -> list[tuple[EvaluationSummary, ChangeSummary]]:
        """Return the changes of `clean` and of its conditions, each with its evaluation."""
        pairs = product([clean, *self.get_condition_summaries(clean)], self.changes)
        return [(summary, change) for summary, change in pairs if change.evaluation_id == summary.id]

    def group_by_marker(self) -> list[list[GateResult]]:
        return [list(group) for _, group in groupby(self.gate_results, key=lambda result: (result.nodeid, result.gate))]

    @property
    def headline(self) -> str:
        """The one-line summary. A comparison marker counts as one gate, with the status of its worst result."""
        groups = ([get_worst_result(group)] if group[0].is_comparison else group for group in self.group_by_marker())
        gates = [result for group in groups for result in group]
        failed_count = sum(not gate.passed for gate in gates)
        accepted_count = sum(gate.status is Status.ACCEPTED for gate in gates)
        parts = []
        if failed_count:
            parts.append(f"{failed_count:,} of {len(gates):,} gates failed")
        elif gates:
            parts.append(f"{len(gates) - accepted_count:,} of {len(gates):,} gates passed")
        if accepted_count:
            parts.append(f"{accepted_count:,} accepted")
        if self.gate_changes:
            parts.append(f"{format_count(len(self.gate_changes), 'gate')} changed")
        if test_count := len({problem.nodeid for problem in self.problems} - {SESSION_NODEID}):
            parts.append(f"{format_count(test_count, 'test')} with an error or a failed assert")
        if error_count := sum(problem.nodeid == SESSION_NODEID for problem in self.problems):
            parts.append(f"{format_count(error_count, 'error')} outside the tests")
        if nodeids := self.other_failures:
            parts.append(f"{format_count(len(nodeids), 'other test')} failed ({format_list(nodeids, 2)})")
        parts += dict.fromkeys(change.headline for change in self.changes if change.headline)
        return "; ".join(parts) or "no gates"


def get_worst_result(results: list[GateResult]) -> GateResult:
    return min(results, key=lambda result: (result.passed, not result.acceptance, result.margin))


def get_gallery_id(result: GateResult) -> str:
    return f"{result.nodeid} {result.gate} {result.title}"


def _select_new[T: (EvaluationSummary, ChangeSummary, Gallery)](items: list[T], existing: list[T]) -> list[T]:
    existing_ids = {item.id for item in existing} if items else set()
    return list({item.id: item for item in items if item.id not in existing_ids}.values())
