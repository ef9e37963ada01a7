"""The gate runner, which runs in the process of the tests.

For each test, it evaluates the gates during setup, raises for failed ones after the body, and attaches the results to
the test report. `reporter.py` receives them from there, with or without xdist.
"""

from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from unittest import SkipTest

import pytest
from _pytest.skipping import evaluate_skip_marks
from msgspec.structs import replace

from ..baselines.schema import GateRecord
from ..datasets.dataset import Dataset
from ..errors import DetgateError
from ..evaluation.evaluation import Evaluation
from ..evaluation.setting_audit import SettingAudit
from ..gates.dispatch import evaluate_gate
from ..gates.inventory import record_check, record_gate
from ..gates.markers import COMPARISON_MARKERS, MARKERS, InputKind
from ..gates.result import GateResult
from ..gates.spec import Gate, GateContext
from ..gates.threshold import check_value
from ..metrics.view import MetricView
from ..model import Model
from ..report import Report
from ..reporting.failures import FailureFormatter
from ..reporting.writers import validate_report_paths
from ..utils.formatting import escape_control_characters
from .baseline_keys import EntryKeyResolver
from .comparisons import ComparisonEvaluator
from .inputs import FixtureInfo, FixtureLabels, FlagTracker, InputResolver, create_evaluator
from .markers import parse_gates, uses_plugin
from .options import PluginOptions, get_collected_items
from .reporter import ResultCollector
from .suite import get_test_id, list_other_marks
from .xdist import create_coordinator

type _PendingResult = tuple[GateResult, Evaluation | None]  # Dataset gates and custom checks have no evaluation.

_ATTEMPT_KEY: pytest.StashKey[_Attempt] = pytest.StashKey()
_EMPTY_PARAMETERS_KEY: pytest.StashKey[str] = pytest.StashKey()
_PROPERTY_PREFIX = "detgate "


class GateFailed(pytest.fail.Exception, AssertionError):  # type: ignore[misc, name-defined]
    """A failure that prints without a traceback, and matches `xfail(raises=AssertionError)`."""

    __module__ = "builtins"  # A qualified name would crowd the message out of pytest's one-line summary.


@dataclass
class _Attempt:
    gates: list[Gate] = field(default_factory=list)
    view: MetricView | None = None
    fixtures: FixtureLabels = field(default_factory=FixtureLabels)
    marker_results: list[_PendingResult] = field(default_factory=list)
    check_results: list[_PendingResult] = field(default_factory=list)
    is_finished: bool = False
    failure_message: str | None = None


class GateRunner:
    """The hooks are in the order of a test's phases. The fixtures call `get_report` and `add_check`."""

    current_item: pytest.Item  # The test that the fixtures act on.

    def __init__(self, options: PluginOptions) -> None:
        self._config, self._options = options.config, options
        self._coordinator = create_coordinator(self._config)
        self._flag_tracker = FlagTracker(options)
        setting_audit = SettingAudit(options.settings, lambda: self._flag_tracker.may_have_multiple_models)
        self._evaluator = create_evaluator(options, self._coordinator, setting_audit)
        self.inputs = InputResolver(self._evaluator)
        self._collector = ResultCollector(self._config, self._evaluator, self._flag_tracker)
        self._comparisons = ComparisonEvaluator(options, self._evaluator, self._collector)
        self._entry_keys = EntryKeyResolver(options)
        self._failure_formatter = FailureFormatter(verbose=self._config.get_verbosity() > 0)
        self._reports: dict[Evaluation, Report] = {}
        self._is_in_call = False

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        """Evaluate the gates during setup, so that an invalid evaluation is an ERROR and not a FAILED."""
        self.current_item = item
        item.stash[_ATTEMPT_KEY] = _Attempt()
        if uses_plugin(item):
            _validate_parameter_set(item)
        try:
            yield
        except (pytest.skip.Exception, SkipTest) as skip:
            for name in ("yolo_model", "val_dataset") if uses_plugin(item) else ():
                if FixtureInfo(item, name).has_raised(skip):
                    raise _create_skip_error(f"The {name} fixture", skip) from None
            raise
        if not self._config.option.setuponly:
            self._evaluate_markers(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        self._is_in_call = True
        try:
            yield
        finally:
            self._is_in_call = False

    def enforce_gates(self, item: pytest.Item) -> None:
        """Raise if a gate of `item` failed. `pytest_runtest_call` in `__init__.py` calls this after the body."""
        self._evaluate_markers(item)  # The body may have added a marker.
        if message := self._format_failures(item):
            raise GateFailed(message, pytrace=False)  # type: ignore[call-arg]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Correct the outcome, and attach the serialized results as `report.detgate`."""
        if call.excinfo and isinstance(call.excinfo.value, GateFailed):
            # pytest never shows the frames, but formatting them takes longer than the gate.
            call.excinfo.traceback = call.excinfo.traceback[-1:]
        report = yield
        error, is_plugin_test = call.excinfo.value if call.excinfo else None, uses_plugin(item)
        _correct_outcome(report, call, is_plugin_test)
        with self._get_latency_lock():
            if report.when == "call" and not self._is_in_call:  # Subtests make call reports during the call.
                if self._options.tracks_gates and (error is None or isinstance(error, GateFailed)):
                    self._collector.pending.gates += _record_gates(item)
                    report.detgate_finished = True  # type: ignore[attr-defined]
                self._finish_attempt(item, report)
            is_problem = report.failed and not isinstance(error, GateFailed | pytest.skip.Exception)
            if is_problem and (is_plugin_test or isinstance(error, DetgateError)):
                outcome = "failed" if call.when == "call" else "error"
                self._collector.add_problem(item, outcome, str(error or report.longrepr))
            # A run whose gates were all skipped must still replace the previous run's report files.
            if payload := self._collector.serialize_pending(item, send_empty=is_plugin_test and report.skipped):
                report.detgate = payload  # type: ignore[attr-defined]
        return report

    def get_report(self, model: object = None, dataset: object = None, **settings: object) -> Report:
        with self._get_latency_lock():
            evaluation, _ = self._evaluate_model(self.current_item, model, dataset, **settings)
        return self._reports.setdefault(evaluation, Report(self._evaluator, evaluation))

    def add_check(self, title: object, value: object, at_least: object, at_most: object) -> None:
        attempt = _get_attempt(self.current_item)
        if attempt.is_finished:
            raise DetgateError("detgate.check was called after the test had ended. Call it in the test or its setup.")
        attempt.check_results += [(result, None) for result in check_value(title, value, at_least, at_most)]

    def _evaluate_markers(self, item: pytest.Item) -> None:
        """Evaluate the gates of `item`, unless they are evaluated already and none was added since."""
        attempt = _get_attempt(item)
        if attempt.gates and len(attempt.gates) == sum(mark.name in MARKERS for mark in item.iter_markers()):
            return
        gates = parse_gates(item)
        # A `unittest.skip` decorator takes effect only in the call phase.
        owners = (getattr(item, name, None) for name in ("cls", "function"))
        if not gates or any(getattr(owner, "__unittest_skip__", False) for owner in owners):
            return
        attempt.gates, attempt.marker_results = gates, []
        with self._get_latency_lock():
            needs_model = any(gate.marker.input_kind is not InputKind.DATASET for gate in gates)
            evaluation, fixtures = self._evaluate_model(item) if needs_model else (None, FixtureLabels())
            attempt.view, attempt.fixtures = evaluation.view if evaluation else None, fixtures
            for index, gate in enumerate(gates):
                try:
                    if evaluation is None or gate.marker.input_kind is InputKind.DATASET:
                        context = GateContext(dataset=self._resolve_dataset(item, None)[0])
                        attempt.marker_results += [(result, None) for result in evaluate_gate(gate, context)]
                    else:
                        attempt.marker_results += self._evaluate_model_gate(item, gate, index, evaluation, fixtures)
                except DetgateError as error:
                    if len(gates) == 1 or "\n" in str(error):
                        raise
                    raise DetgateError(f"{gate.text}: {error}") from None

    def _evaluate_model_gate(
        self, item: pytest.Item, gate: Gate, index: int, evaluation: Evaluation, fixtures: FixtureLabels
    ) -> list[_PendingResult]:
        if gate.under:
            if evaluation.dataset.is_labeled:  # Report a misspelled class before the model runs again.
                gate.resolve_classes(evaluation.view.select(gate.slice))
            self._evaluator.share_condition(gate.under, f"gate {index} of {item.nodeid}")
            evaluation = self._evaluator.evaluate_under(evaluation, gate.under)
        if gate.marker.input_kind is InputKind.PAIR:
            query = self._entry_keys.create_query(item, evaluation, fixtures, index)
            results = self._comparisons.compare(gate, evaluation, query)
        elif gate.marker.input_kind is InputKind.LATENCY:
            execution_count = getattr(item, "execution_count", 1)  # A pytest-rerunfailures rerun is timed again.
            attempt = (item.nodeid, execution_count) if execution_count > 1 else None
            measure_latency = partial(self._evaluator.measure_latency, evaluation.model, attempt=attempt)
            results = evaluate_gate(gate, GateContext(view=evaluation.view, measure_latency=measure_latency))
        else:
            results = evaluate_gate(gate, GateContext(view=evaluation.view))
        evaluation_id = self._collector.get_evaluation_id(evaluation)
        return [(replace(result, evaluation_id=evaluation_id), evaluation) for result in results]

    def _evaluate_model(
        self, item: pytest.Item, model: object = None, dataset: object = None, /, **settings: object
    ) -> tuple[Evaluation, FixtureLabels]:
        requested = Model(model, **settings)  # type: ignore[arg-type]
        resolved_model, model_label = self.inputs.resolve_model(item, requested)
        resolved_dataset, dataset_label = self._resolve_dataset(item, dataset)
        evaluation = self._evaluator.evaluate(resolved_model, resolved_dataset)
        fixtures = FixtureLabels(model_label, dataset_label)
        self._collector.fixture_labels.setdefault(evaluation, fixtures)
        self._flag_tracker.track_flags(item, resolved_model)
        # A plain update without comparison gates records every evaluation of the fixtures.
        uses_fixtures = model is None and dataset is None and not settings
        if self._options.is_plain_update and uses_fixtures and self._marker_names.isdisjoint(COMPARISON_MARKERS):
            self._comparisons.record_entry(evaluation, self._entry_keys.create_query(item, evaluation, fixtures))
        return evaluation, fixtures

    def _resolve_dataset(self, item: pytest.Item, source: object) -> tuple[Dataset, str]:
        if not self._evaluator.evaluations:  # Fail before the first model runs.
            validate_report_paths(self._options.settings)
        dataset, label = self.inputs.resolve_dataset(item, source)
        self._flag_tracker.track_flags(item, dataset)
        return dataset, label

    def _format_failures(self, item: pytest.Item) -> str:
        """Return the message for the failed gates of `item`. It is cached, since the formatter omits repeats."""
        attempt = _get_attempt(item)
        if attempt.failure_message is None:
            results = [result for result, _ in attempt.marker_results + attempt.check_results]
            attempt.failure_message = self._failure_formatter.format_failures(results)
        return attempt.failure_message

    def _finish_attempt(self, item: pytest.Item, report: pytest.TestReport) -> None:
        is_xfail = hasattr(report, "wasxfail")
        if report.skipped and not is_xfail and (message := self._format_failures(item)):
            report.outcome = "failed"
            report.longrepr = f"{message}\nThe test's body skipped, but a skip does not override a failed gate."
        attempt = _get_attempt(item)
        item.stash[_ATTEMPT_KEY] = _Attempt(is_finished=True)  # Releases the evidence, which holds large arrays.
        nodeid = escape_control_characters(item.nodeid)
        # Replace the properties of an earlier attempt.
        properties = [(name, value) for name, value in item.user_properties if not name.startswith(_PROPERTY_PREFIX)]
        for result, evaluation in attempt.marker_results + attempt.check_results:
            self._collector.add_gate_result(result.for_test(nodeid, is_xfail), evaluation)
            name = f"{_PROPERTY_PREFIX}{result.gate}: {result.title}"
            properties += [(f"{name}: value", result.value), (f"{name}: limit", result.limit)]
        item.user_properties[:] = properties

    def _get_latency_lock(self) -> AbstractContextManager[object]:
        """Return the xdist lock if any test has `max_latency`, so that no other worker runs while a model is timed."""
        if self._coordinator and "max_latency" in self._marker_names:
            return self._coordinator.get_exclusive_lock()
        return nullcontext()

    @cached_property
    def _marker_names(self) -> set[str]:
        return {mark.name for item in get_collected_items(self._config) for mark in item.iter_markers()}


def _get_attempt(item: pytest.Item) -> _Attempt:
    return item.stash.setdefault(_ATTEMPT_KEY, _Attempt())


def _create_skip_error(subject: str, skip: BaseException) -> DetgateError:
    return DetgateError(
        f"{subject} skipped ({skip}), so the gates would check nothing. Provide what it needs or, to skip the gates on "
        "purpose, mark the test with skipif."
    )


def _record_gates(item: pytest.Item) -> list[GateRecord]:
    attempt, test = _get_attempt(item), get_test_id(item.nodeid)
    fixture_ids = " ".join(filter(None, (label.partition("[")[2].removesuffix("]") for label in attempt.fixtures)))
    records = [record_gate(gate, test, escape_control_characters(fixture_ids), attempt.view) for gate in attempt.gates]
    records += [record_check(result, test) for result, _ in attempt.check_results]
    return [replace(record, marks=list_other_marks(item)) for record in records]


def _validate_parameter_set(item: pytest.Item) -> None:
    """Raise if `item` is parametrized over an empty set, which pytest would silently skip."""
    for mark in item.own_markers:
        reason = str(mark.kwargs.get("reason"))
        if mark.name in ("skip", "xfail") and reason.startswith("got empty parameter set"):
            item.own_markers.remove(mark)
            item.stash[_EMPTY_PARAMETERS_KEY] = reason.partition(", function ")[0]  # A rerun no longer has the mark.
            break
    if _EMPTY_PARAMETERS_KEY in item.stash and evaluate_skip_marks(item) is None:
        raise DetgateError(
            f"This test {item.stash[_EMPTY_PARAMETERS_KEY]}, so its gates would check nothing. "
            "Check the glob or list that it is parametrized over."
        )


def _correct_outcome(report: pytest.TestReport, call: pytest.CallInfo[None], is_plugin_test: bool) -> None:
    """Make `xfail` apply only to failed gates, never to an evaluation error, and shorten the messages of both."""
    if call.excinfo is None:
        return
    error = call.excinfo.value
    is_xfailed_setup = call.when == "setup" and isinstance(error, Exception) and hasattr(report, "wasxfail")
    if isinstance(error, DetgateError) or (is_plugin_test and is_xfailed_setup and report.skipped):
        report.outcome = "failed"
        vars(report).pop("wasxfail", None)
    if isinstance(error, DetgateError):
        report.longrepr = call.excinfo.getrepr(style="value", chain=False)
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash and isinstance(error, DetgateError | GateFailed):  # In CI, pytest's short summary repeats every line.
        crash.message = crash.message.partition("\n")[0]
