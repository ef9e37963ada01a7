"""The path of results from the runner to the terminal and the files.

`ResultCollector` serializes them for a test report, which xdist forwards. `SessionReporter` merges those of all reports
in the main process, then writes the baseline and the report files, and prints the summary.
"""

from __future__ import annotations

import os
from functools import cache, cached_property
from typing import TYPE_CHECKING

import msgspec
import pytest

from ..baselines.pairing import EvaluationPair
from ..baselines.schema import EntryKey, GateRecord
from ..baselines.store import BaselineStore
from ..errors import DetgateError
from ..evaluation.evaluation import Evaluation
from ..evaluation.evaluator import Evaluator
from ..evaluation.setting_audit import SettingUsage, list_unapplied_errors
from ..gates.result import GateResult
from ..inference.model_file import is_model_path
from ..reporting.schema import SESSION_NODEID, ChangeSummary, Problem, SessionResults
from ..reporting.summary import compute_evaluation_id, summarize_change, summarize_evaluation
from ..reporting.terminal import iter_summary_lines
from ..reporting.writers import write_reports
from ..utils.filesystem import lock_path
from ..utils.formatting import escape_control_characters, escape_lines
from .baseline_audit import BaselineAudit, find_setting_changes
from .baseline_keys import create_store, get_store
from .baseline_update import EntryUsage, RecordedEntry, validate_update_paths, write_baseline
from .inputs import FixtureLabels, FlagTracker, format_unused_flag, list_tracked_flags
from .options import OPTIONS_KEY, PluginOptions, get_collected_items
from .suite import SuiteTracker

if TYPE_CHECKING:
    from ..reporting.html.builder import GalleryBuilder

MAX_PROBLEM_LINES = 20
_COMPLETED_EXIT_CODES = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
_REPORTER_KEY: pytest.StashKey[SessionReporter] = pytest.StashKey()


class ReportPayload(msgspec.Struct):
    test_index: int = 0  # In collection order, so that the order of results is the same under xdist.
    results: SessionResults = msgspec.field(default_factory=SessionResults)
    recorded_entries: list[RecordedEntry] = []
    entry_usages: list[EntryUsage] = []
    used_keys: set[tuple[EntryKey, EntryKey]] = set()  # Of comparison gates, with and without the model's name.
    gates: list[GateRecord] = []  # Only if the run tracks gates.
    used_flags: list[str] = []
    setting_usage: SettingUsage = msgspec.field(default_factory=SettingUsage)


class ResultCollector:
    """The runner's buffer for the payload of the next test report."""

    def __init__(self, config: pytest.Config, evaluator: Evaluator, flag_tracker: FlagTracker) -> None:
        self._config, self._evaluator, self._flag_tracker = config, evaluator, flag_tracker
        self.pending = ReportPayload()
        self.get_evaluation_id = cache(compute_evaluation_id)
        # The evaluations to report, each with its variants under conditions. Reference models are not among them.
        self.fixture_labels: dict[Evaluation, FixtureLabels] = {}
        self._summarized: set[Evaluation] = set()
        self._changes: dict[EvaluationPair, ChangeSummary] = {}

    def add_change(self, evaluation: Evaluation, pair: EvaluationPair) -> ChangeSummary:
        """Include the change between the two sides of `pair` in the reports, once per session."""
        if pair not in self._changes:
            change = summarize_change(pair, self.get_evaluation_id(evaluation))
            self.pending.results.changes.append(change)
            if self._gallery_builder:
                self._gallery_builder.add_change(evaluation, change, pair)
            self._changes[pair] = change
        return self._changes[pair]

    def add_gate_result(self, result: GateResult, evaluation: Evaluation | None) -> None:
        self.pending.results.gate_results.append(result.without_evidence())
        if self._gallery_builder:
            self._gallery_builder.add_gate_result(evaluation, result)

    def add_problem(self, item: pytest.Item, outcome: str, message: str) -> None:
        message = escape_lines("\n".join(message.split("\n")[:MAX_PROBLEM_LINES]))
        self.pending.results.problems.append(Problem(escape_control_characters(item.nodeid), outcome, message))

    def serialize_pending(self, item: pytest.Item, send_empty: bool = False) -> str | None:
        """Return all that was added since the previous call as JSON, or None if it is empty and not `send_empty`."""
        payload, test_index = self.pending, self._test_indices.get(item.nodeid, 0)
        self._summarize_new_evaluations()
        if self._gallery_builder:
            payload.results.galleries, payload.results.thumbnails = self._gallery_builder.build_pending(test_index)
        payload.used_flags, self._flag_tracker.newly_used_flags = self._flag_tracker.newly_used_flags, []
        payload.setting_usage = self._evaluator.setting_audit.pop_usage()
        if payload == ReportPayload() and not send_empty:
            return None
        payload.test_index, self.pending = test_index, ReportPayload()
        return msgspec.json.encode(payload).decode()

    def _summarize_new_evaluations(self) -> None:
        for evaluation in self._evaluator.evaluations:
            fixtures = self.fixture_labels.get(evaluation.clean or evaluation)
            if fixtures is None or evaluation in self._summarized:
                continue
            self._summarized.add(evaluation)
            clean_id = self.get_evaluation_id(evaluation.clean) if evaluation.clean else None
            summary = summarize_evaluation(evaluation, self.get_evaluation_id(evaluation), clean_id, str(fixtures))
            self.pending.results.summaries.append(summary)
            if self._gallery_builder:
                self._gallery_builder.add_evaluation(evaluation, summary)

    @cached_property
    def _test_indices(self) -> dict[str, int]:
        return {item.nodeid: index for index, item in enumerate(get_collected_items(self._config))}

    @cached_property
    def _gallery_builder(self) -> GalleryBuilder | None:
        if "html" not in self._evaluator.settings.report_paths:
            return None
        from ..reporting.html.builder import GalleryBuilder  # Imports OpenCV.

        return GalleryBuilder()


class SessionReporter:
    def __init__(self, options: PluginOptions, suite: SuiteTracker | None) -> None:
        self._config, self._options, self._suite = options.config, options, suite
        self._payloads: list[ReportPayload] = []
        self._results = SessionResults()
        self._notices: list[str] = []
        self._errors: list[str] = []

    def pytest_sessionstart(self) -> None:
        """Validate the paths of an update before any model runs."""
        try:
            if self._options.update_baseline:
                validate_update_paths(self._options.settings)
        except DetgateError as error:
            raise pytest.UsageError(str(error)) from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if serialized := vars(report).pop("detgate", None):
            payload = msgspec.json.decode(serialized, type=ReportPayload)
            if str(report.outcome) == "rerun":  # pytest-rerunfailures discards this attempt.
                payload.results.discard_gate_results()
                payload.gates = []
            self._payloads.append(payload)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._payloads.sort(key=lambda payload: payload.test_index)
        for payload in self._payloads:
            self._results.merge(payload.results)
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal:
            self._add_other_failures([*terminal.stats.get("failed", []), *terminal.stats.get("error", [])])
        tests_passed = session.exitstatus == pytest.ExitCode.OK
        if tests_passed and terminal and _exceeds_max_warnings(terminal):
            tests_passed = False
            self._results.problems.append(Problem(SESSION_NODEID, "error", "The run exceeded max_warnings."))
        if self._results.summaries and tests_passed:
            self._check_unused_options()
        runs_tests = not (self._config.option.collectonly or self._config.option.setuponly)
        if self._options.settings.base_ref and runs_tests and session.exitstatus in _COMPLETED_EXIT_CODES:
            self._audit_base_revision()
        if self._options.update_baseline and runs_tests:
            self._write_baseline(tests_passed and not self._errors)
        self._results.passed = tests_passed and not self._errors
        if self._payloads or self._errors or self._results.gate_changes or self._results.acceptances:
            write_reports(self._results, self._options.settings, self._notices.append, self._errors.append)
        if self._errors and tests_passed:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        if terminal and self._config.option.no_summary:
            terminal.line("")
            self._print_messages(terminal)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        width, verbosity = self._config.get_terminal_writer().fullwidth, self._config.get_verbosity()
        lines = list(iter_summary_lines(self._results, width, self._options.settings.table, verbosity))
        if lines or self._notices or self._errors:
            terminalreporter.section("detgate")
        for text, style in lines:
            terminalreporter.line(text, **{style: True} if style else {})
        self._print_messages(terminalreporter)

    def _add_other_failures(self, failed_reports: list[pytest.TestReport]) -> None:
        """Add the failed tests that no gate result or problem explains, so that a failed run always has a cause."""
        results = self._results
        for report in failed_reports:
            if str(report.when) == "???":  # xdist's phase for a test whose worker crashed, and so sent no payload.
                nodeid = escape_control_characters(report.nodeid)
                results.problems.append(Problem(nodeid, "error", str(report.longrepr)))
        explained = {problem.nodeid for problem in results.problems}
        explained |= {result.nodeid for result in results.gate_results if not result.passed}
        failed = {escape_control_characters(report.nodeid) for report in failed_reports}
        results.other_failures = sorted(failed - explained)

    def _check_unused_options(self) -> None:
        used_flags = {flag for payload in self._payloads for flag in payload.used_flags}
        errors = [format_unused_flag(flag) for flag in list_tracked_flags(self._options) if flag not in used_flags]
        path, roles = self._options.settings.baseline, {change.role for change in self._results.changes}
        if "baseline" in self._options.flag_values and is_model_path(path) and "baseline" not in roles:
            errors.append(f"--detgate-baseline was given, but no gate compared with {path.name}. Add no_regression.")
        for error in [*errors, *list_unapplied_errors(payload.setting_usage for payload in self._payloads)]:
            self._add_error(error)

    def _audit_base_revision(self) -> None:
        """List the gates that changed since the base revision, and check that each of its entries was compared."""
        assert self._suite
        if not (self._payloads or "base_ref" in self._options.flag_values or self._suite.is_full_run([])):
            return  # A selection of unrelated tests does not need the revision.
        audit, results = self._create_audit(get_store(self._options)), self._results
        try:
            results.gate_changes += find_setting_changes(self._options, audit.store)
            if is_model_path(audit.store.path):
                return
            results.gate_changes += audit.find_gate_changes()
            if self._options.update_baseline:
                return
            results.acceptances += audit.check_unused_entries()
            if not results.problems and audit.has_unrecorded_gates():
                command = self._options.update_command
                self._notices.append(f"To record the current gates for later changes, run {command}.")
        except DetgateError as error:
            if not any(str(error) in problem.message for problem in results.problems):
                self._add_error(str(error))

    def _create_audit(self, store: BaselineStore) -> BaselineAudit:
        assert self._suite
        gates = [gate for payload in self._payloads for gate in payload.gates]
        used_keys = {keys for payload in self._payloads for keys in payload.used_keys}
        return BaselineAudit(self._options, store, self._suite, gates, used_keys)

    def _add_error(self, message: str) -> None:
        self._errors.append(message)
        self._results.problems.append(Problem(SESSION_NODEID, "error", escape_lines(message)))

    def _write_baseline(self, run_passed: bool) -> None:
        path = self._options.settings.baseline
        if not run_passed:
            self._notices.append(f"{path.name} was not written, because the run did not pass.")
            return
        records = [record for payload in self._payloads for record in payload.recorded_entries]
        usages = [usage for payload in self._payloads for usage in payload.entry_usages]
        try:
            with lock_path(path):
                audit = self._create_audit(create_store(self._options))  # Another run may have written the file.
                self._notices += write_baseline(self._options, audit, records, usages)
        except DetgateError as error:
            self._add_error(f"{path.name} was not written. {error}")
        except OSError as error:
            self._add_error(f"{path.name} was not written, and is unchanged: {error.strerror}.")

    def _print_messages(self, terminal: pytest.TerminalReporter) -> None:
        directory_prefix = f" {self._config.invocation_params.dir}{os.sep}"
        for notice in self._notices:
            terminal.line(escape_control_characters(notice.replace(directory_prefix, " ")))
        for error in self._errors:
            terminal.line(f"ERROR: {escape_lines(error)}", red=True)
        self._notices, self._errors = [], []


def register_reporter(config: pytest.Config, suite: SuiteTracker | None = None) -> SessionReporter:
    if _REPORTER_KEY not in config.stash:
        config.stash[_REPORTER_KEY] = SessionReporter(config.stash[OPTIONS_KEY], suite)
        config.pluginmanager.register(config.stash[_REPORTER_KEY])
    return config.stash[_REPORTER_KEY]


def _exceeds_max_warnings(terminal: pytest.TerminalReporter) -> bool:
    """Anticipate pytest, which checks this only after the summary, when the files are already written."""
    max_warnings = terminal._get_max_warnings()
    return max_warnings is not None and len(terminal.stats.get("warnings", [])) > max_warnings
