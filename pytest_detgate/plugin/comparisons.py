"""Evaluation of comparison gates: the choice of baseline, and the effect of an update or an acceptance.

A gate is compared with the reference file, which is that of the base revision if there is one. Whatever does not pass
there needs an acceptance. The working tree's entry becomes the next reference, so it is then checked as well.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ..baselines.anchor import derive_anchor, get_anchor_entry
from ..baselines.coverage import InsufficientCoverageError, compute_group_sizes, record_slice
from ..baselines.pairing import EntryPair, EvaluationPair
from ..baselines.schema import Acceptance, ChangeKind, EntryKey, encode_without_whitespace
from ..baselines.store import EntryQuery, StoredEntry
from ..errors import DetgateError
from ..evaluation.evaluation import Evaluation
from ..evaluation.evaluator import Evaluator
from ..gates.comparability import annotate_zero_values, select_covered_slice, validate_comparable
from ..gates.dispatch import evaluate_gate
from ..gates.result import GateResult, rank_failures
from ..gates.spec import Gate, GateContext
from ..inference.model_file import is_model_path
from ..metrics.definitions import F1, RECALL
from ..metrics.significance import is_significantly_better
from ..reporting.schema import ChangeSummary
from ..structures.arrays import BoolArray
from ..utils.formatting import format_against, format_count
from .baseline_keys import get_store
from .baseline_update import EntryUsage, record_evaluation
from .options import PluginOptions
from .pairs import PairCache
from .reporter import ResultCollector

IMPROVEMENT_ALPHA = 0.05


class _Outcome(NamedTuple):
    """A gate against the reference file. With an `error`, the `results` on the shared images only inform."""

    results: list[GateResult]
    pairs: tuple[EntryPair, ...] = ()  # With the entry, and then the anchor if the outcome is against that.
    error: DetgateError | None = None

    @property
    def kinds(self) -> tuple[ChangeKind, ...]:
        """The changes that need an acceptance."""
        regression = () if _have_all_passed(self.results) else (ChangeKind.REGRESSION,)
        if self.error is None:
            return regression
        is_dataset_change = isinstance(self.error, InsufficientCoverageError)
        return (ChangeKind.DATASET_CHANGE if is_dataset_change else ChangeKind.NEW_ENTRY, *regression)


class _MissingEntryError(DetgateError):
    pass


class ComparisonEvaluator:
    def __init__(self, options: PluginOptions, evaluator: Evaluator, collector: ResultCollector) -> None:
        self._options, self._collector, self._store = options, collector, get_store(options)
        self._pairs = PairCache(options, evaluator, self._store)
        self._recorded: set[tuple[Evaluation, EntryKey]] = set()
        self._verified_anchors: set[tuple[Evaluation, EntryKey]] = set()
        command = options.accept_command if options.settings.base_ref else options.update_command
        self._accept_hint = f"If this change is intended, run {command} and commit the baseline."
        self._update_hint = f"Run {options.update_command} and commit the baseline."

    def compare(self, gate: Gate, evaluation: Evaluation, query: EntryQuery) -> list[GateResult]:
        """Evaluate `gate` against its reference, the baseline weights, or the baseline entry for `query`."""
        if gate.reference is not None:
            return self._compare_models(gate, evaluation, self._pairs.get_reference_pair(evaluation, gate.reference))
        if is_model_path(self._store.path):
            return self._compare_models(gate, evaluation, self._pairs.get_baseline_weights_pair(evaluation))
        self._collector.pending.used_keys.add((query.key, query.unnamed_key))
        if self._options.update_baseline:
            return self._compare_in_update(gate, evaluation, query)
        if not self._store.revision:
            self._store.get_working_entry(query, self._options.update_command)
        outcome, acceptance = self._compare_with_reference(gate, evaluation, query), self._store.find_acceptance(query)
        for pair in outcome.pairs:
            self._collector.add_change(evaluation, pair)
        if outcome.kinds and not acceptance:
            return self._report_rejection(outcome, query)
        working_results = self._compare_with_working_entry(gate, evaluation, query, acceptance is not None)
        if not _have_all_passed(working_results):
            return working_results
        results = outcome.results or working_results
        if acceptance is None:
            return results
        self._collector.pending.results.acceptances.append(f"[{query.key}] {acceptance}")
        return _mark_accepted(results, outcome, acceptance.reason)

    def record_entry(self, evaluation: Evaluation, query: EntryQuery) -> None:
        """Record `evaluation` under `query.key`, once per session."""

        def compare_entry(stored: StoredEntry) -> tuple[EntryPair, ChangeSummary]:
            pair = self._pairs.get_entry_pair(evaluation, stored)
            return pair, self._collector.add_change(evaluation, pair)

        if (evaluation, query.key) not in self._recorded:
            record = record_evaluation(self._options, self._store, evaluation, query, compare_entry)
            self._collector.pending.recorded_entries.append(record)
            self._recorded.add((evaluation, query.key))

    def _compare_models(self, gate: Gate, evaluation: Evaluation, pair: EvaluationPair) -> list[GateResult]:
        validate_comparable(gate, pair, evaluation.view)
        results = _evaluate_pair(gate, pair)
        self._collector.add_change(evaluation, pair)
        return results

    def _compare_in_update(self, gate: Gate, evaluation: Evaluation, query: EntryQuery) -> list[GateResult]:
        """Return passing results that show the change. Raise if the new entry would be unusable."""
        self.record_entry(evaluation, query)
        identity_pair = EvaluationPair(evaluation.view, evaluation.view, "The new baseline")
        validate_comparable(gate, identity_pair, evaluation.view)
        outcome = self._compare_with_reference(gate, evaluation, query)
        for pair in outcome.pairs:
            self._collector.add_change(evaluation, pair)
        results = outcome.results or evaluate_gate(gate, GateContext(pair=identity_pair))
        self._collector.pending.entry_usages.append(_create_usage(gate, evaluation, query.key, outcome.kinds))
        if reason := self._options.accept_reason:
            return _mark_accepted(results, outcome, reason)
        results = [result.without_evidence() if result.passed else result.as_recorded() for result in results]
        return _add_error_note(results, outcome)

    def _compare_with_reference(
        self, gate: Gate, evaluation: Evaluation, query: EntryQuery, recorded: StoredEntry | None = None
    ) -> _Outcome:
        """Compare `evaluation`, or else the model in `recorded`, with the reference file's entry and its anchor."""
        file = self._store.reference
        if (stored := file.find_entry(query)) is None:
            similar = file.find_similar_entry(query)
            outcome = self._compare_with_entry(gate, evaluation, similar) if similar else _Outcome([])
            problem = str(file.error or f"{file.source} has no entry for {query.key}.")
            return outcome._replace(error=_MissingEntryError(problem))
        outcome = self._compare_with_entry(gate, evaluation, stored, recorded)
        if gate.name != "no_regression" or not outcome.pairs or not _have_all_passed(outcome.results):
            return outcome
        (pair,) = outcome.pairs
        # The entry has already passed against its anchor. New images or corrected labels must not reverse that.
        if (pair.is_identical and pair.coverage.alignment.has_all_records) or not (anchor := get_anchor_entry(stored)):
            return outcome
        anchor_outcome = self._compare_with_entry(gate.for_anchor(), evaluation, anchor, recorded, pair.is_added)
        if set(anchor_outcome.kinds) <= set(outcome.kinds):
            return outcome
        return _Outcome(anchor_outcome.results, (pair, *anchor_outcome.pairs), outcome.error or anchor_outcome.error)

    def _compare_with_entry(
        self,
        gate: Gate,
        evaluation: Evaluation,
        stored: StoredEntry,
        recorded: StoredEntry | None = None,
        is_added: BoolArray | None = None,
    ) -> _Outcome:
        """Compare on the shared images. `is_added` has the new images that need no comparison."""
        try:
            pair = self._pairs.get_entry_pair(evaluation, stored, recorded)
        except DetgateError as error:
            return _Outcome([], error=error)
        outcome, is_added = _Outcome([], (pair,)), pair.is_added if is_added is None else is_added
        try:
            validate_comparable(gate, pair, evaluation.view, is_added)
        except DetgateError as error:
            outcome = outcome._replace(error=error)
        try:
            return outcome._replace(results=_evaluate_pair(gate, pair))
        except DetgateError as error:  # The gate's class or slice may have only added images.
            return outcome if outcome.error or is_added.any() else outcome._replace(error=error)

    def _compare_with_working_entry(
        self, gate: Gate, evaluation: Evaluation, query: EntryQuery, is_accepted: bool
    ) -> list[GateResult]:
        """Raise if the working tree's entry cannot be the next reference. Return the results against it, if any."""
        working = self._store.get_working_entry(query, self._options.update_command)
        reference = self._store.reference.find_entry(query)
        is_updated = reference is None or working.entry != reference.entry
        pair = self._pairs.get_entry_pair(evaluation, reference if reference and not is_updated else working)
        results: list[GateResult] = []
        if is_updated or pair.is_added.any():
            try:
                validate_comparable(gate, pair, evaluation.view)
            except InsufficientCoverageError as error:
                raise DetgateError(f"{error}\n{self._accept_hint if is_accepted else self._update_hint}") from None
            results = _evaluate_pair(gate, pair)
            if not _have_all_passed(results):
                self._collector.add_change(evaluation, pair)
                verb, hint = ("accepted", self._accept_hint) if is_accepted else ("recorded", self._update_hint)
                return _add_hint(results, f"The model is worse than the one that was {verb}. {hint}")
        if reference and is_updated and not is_accepted:
            self._validate_update(gate, evaluation, query, working, reference)
        if self._store.revision and gate.uses_labels and not pair.is_identical:
            self._validate_no_unrecorded_gain(gate, pair)
        return results

    def _validate_update(
        self, gate: Gate, evaluation: Evaluation, query: EntryQuery, working: StoredEntry, reference: StoredEntry
    ) -> None:
        """Raise unless `working` is what an update of `reference` may record without an acceptance."""
        pair, problem = self._pairs.get_entry_pair(evaluation, working), ""
        if not pair.coverage.alignment.has_same_images:
            problem = "was recorded on other images than the current ones"
        elif not pair.is_identical and self._compare_with_reference(gate, evaluation, query, working).kinds:
            problem = f"has another model than this one, which does not pass against {reference.source}"
        elif (evaluation, query.key) not in self._verified_anchors:
            expected = derive_anchor(evaluation, working, reference)
            if encode_without_whitespace(working.entry.anchor) != encode_without_whitespace(expected):
                problem = f"does not continue the anchor of {reference.source}"
        if problem:
            raise DetgateError(
                f"The entry in {working.source} {problem}. If this branch is out of date, merge "
                f"{self._options.settings.base_ref}. Otherwise: {self._update_hint}"
            )
        self._verified_anchors.add((evaluation, query.key))

    def _validate_no_unrecorded_gain(self, gate: Gate, pair: EntryPair) -> None:
        for metric in dict.fromkeys([RECALL, F1, *gate.metrics]):
            if is_significantly_better(pair.before, pair.after, metric, IMPROVEMENT_ALPHA):
                before, after = (view.compute_metric(metric, None) for view in (pair.before, pair.after))
                raise DetgateError(
                    f"The model is significantly better than {pair.source}: its {metric.title} is "
                    f"{format_against(after, before)} instead of {format_against(before, after)}. Unless it is "
                    f"recorded, the next change can lose that gain unnoticed.\n{self._update_hint}"
                )

    def _report_rejection(self, outcome: _Outcome, query: EntryQuery) -> list[GateResult]:
        """Return the failures of `outcome` with the next step, or raise its error after the shared images' result."""
        base_ref, error, hints = self._options.settings.base_ref, outcome.error, []
        if any(pair.role == "anchor" for pair in outcome.pairs):
            hints.append("The anchor is the first model recorded, so this covers every change since then.")
        if self._store.has_stale_acceptance(query):
            hints.append(f"The change was accepted against another entry than the one that {base_ref} has now.")
        elif base_ref:
            hints.append(f"Recording again does not change the baseline at {base_ref}.")
        hint = " ".join([*hints, self._accept_hint])
        if error is None:
            return _add_hint(outcome.results, hint) if hints else outcome.results
        if not isinstance(error, InsufficientCoverageError | _MissingEntryError):
            raise error
        raise DetgateError("\n".join([*_describe_shared_results(outcome), str(error), hint]))


def _evaluate_pair(gate: Gate, pair: EvaluationPair) -> list[GateResult]:
    return annotate_zero_values(evaluate_gate(gate, GateContext(pair=pair)))


def _create_usage(gate: Gate, evaluation: Evaluation, key: EntryKey, kinds: tuple[ChangeKind, ...]) -> EntryUsage:
    spec = gate.slice
    slices = {} if spec.selects_all else {str(spec): record_slice(spec, select_covered_slice(gate, evaluation.view))}
    metadata_keys = [*(spec.meta or ()), *([gate.by] if gate.by else ())]
    return EntryUsage(key, kinds, slices, compute_group_sizes(evaluation.dataset, metadata_keys))


def _describe_shared_results(outcome: _Outcome) -> list[str]:
    if not (results := outcome.results) or (pair := outcome.pairs[-1]).is_identical:
        return []
    prefix = f"On the {format_count(len(pair.after.image_indices), 'image')} shared with the {pair.role} {pair.source}"
    failures = (results[index].failure for index in rank_failures(results))
    if failure := next(filter(None, failures), None):
        return [f"{prefix}, {failure.headline}"]
    return [f"{prefix}, the detections have changed, and the gate would pass."]


def _have_all_passed(results: Iterable[GateResult]) -> bool:
    return all(result.passed for result in results)


def _mark_accepted(results: list[GateResult], outcome: _Outcome, reason: str) -> list[GateResult]:
    """Mark the `results` that needed the acceptance, which are all of them if `outcome` has an error."""
    acceptance = Acceptance(reason, "", outcome.kinds)
    results = [result.as_accepted(acceptance) if outcome.error or not result.passed else result for result in results]
    return _add_error_note(results, outcome)


def _add_error_note(results: list[GateResult], outcome: _Outcome) -> list[GateResult]:
    if outcome.error is None:
        return results
    cause = str(outcome.error).partition("\n")[0].rstrip(":.")
    extent = "compared only on the shared images" if outcome.results else "not compared with an earlier entry"
    return [results[0].with_note(f"{extent}: {cause}"), *results[1:]]


def _add_hint(results: list[GateResult], hint: str) -> list[GateResult]:
    """Add `hint` to the failed result that explains the whole marker, which is the first one with evidence."""
    failed = [result for result in results if not result.passed]
    primary = next((result for result in failed if result.evidence is not None), failed[0])
    return [result.with_hint(hint) if result is primary else result for result in results]
