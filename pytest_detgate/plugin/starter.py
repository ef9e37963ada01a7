"""`--detgate-init`: a session that writes a test file and its baseline instead of running tests."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import pytest
from msgspec.structs import replace

from ..baselines.recording import record_entry
from ..baselines.schema import Acceptance, Baseline, ChangeKind, GateRecord
from ..baselines.serialization import UPDATE_COMMAND, serialize_baseline
from ..baselines.store import EntryQuery
from ..datasets.dataset import Dataset
from ..datasets.duplicates.search import find_leaks
from ..datasets.splits import SplitNotFoundError
from ..errors import DetgateError
from ..evaluation.evaluation import Evaluation
from ..gates.inventory import record_gate
from ..inference.model_file import is_model_path
from ..metrics.view import MetricView
from ..reporting.markdown import get_review_path, render_review
from ..reporting.writers import validate_writable
from ..settings import REPORT_FORMATS, SETTINGS
from ..utils.filesystem import lock_path, write_files_atomically
from ..utils.formatting import escape_control_characters, escape_lines, format_count
from .baseline_keys import EntryKeyResolver, create_store
from .inputs import FixtureLabels, create_evaluator, to_portable_path
from .options import PluginOptions
from .starter_suite import iter_gates, render_test_file
from .suite import get_test_id

TEST_FILENAME = "test_detector.py"
_RECOMMENDED_INI_ITEMS = {"required_plugins": "pytest-detgate", "addopts": "--strict-markers"}


class StarterSession:
    def __init__(self, options: PluginOptions) -> None:
        self._config, self._options = options.config, options
        self._config.option.dist = "no"  # xdist workers would have nothing to run.

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        try:
            notices = self._write_files(session)
        except DetgateError as error:
            raise pytest.UsageError(str(error)) from None
        text = "\n".join(["", *notices, "", *self._format_run_instructions()])
        self._config.get_terminal_writer().line(escape_lines(text))
        return True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK

    def _write_files(self, session: pytest.Session) -> list[str]:
        """Write all files or none, and return the notices to print."""
        settings, start_directory = self._options.settings, self._config.invocation_params.dir
        directories = [self._config.rootpath / path for path in self._config.getini("testpaths")]
        directory = next(filter(Path.is_dir, [*directories, start_directory / "tests"]), start_directory)
        test_path = directory / TEST_FILENAME
        _validate_absent(test_path)
        validate_writable(test_path, "init")
        if not (settings.model or settings.predictions):
            raise DetgateError("--detgate-init runs no fixtures, so it needs --detgate-model or --detgate-predictions.")
        evaluation = create_evaluator(self._options).evaluate()
        _validate_has_true_positives(evaluation.view)
        has_checked_leaks, leak_notice = _check_leaks(evaluation.dataset)
        source = render_test_file(evaluation.view, has_checked_leaks)
        query = EntryKeyResolver(self._options).create_query(session, evaluation, FixtureLabels())
        file_id = get_test_id(to_portable_path(test_path, self._config.rootpath))
        gates = [record_gate(gate, f"{file_id}::{name}") for name, gate in iter_gates(source)]
        try:
            with lock_path(settings.baseline):
                baseline_contents, baseline_notice = self._render_baseline(evaluation, query, gates)
                _validate_absent(test_path)  # It may have been created during the evaluation.
                write_files_atomically({**baseline_contents, test_path: [source.encode()]})
        except OSError as error:
            raise DetgateError(f"{test_path} and its baseline were not written: {error.strerror}.") from None
        return [f"Wrote {test_path}.", baseline_notice, leak_notice]

    def _render_baseline(
        self, evaluation: Evaluation, query: EntryQuery, gates: list[GateRecord]
    ) -> tuple[dict[Path, Iterable[bytes]], str]:
        """Return the contents of the baseline files to write, if any, and the notice to print."""
        path = self._options.settings.baseline
        if is_model_path(path):
            return {}, f"The suite compares with the weights {path}."
        if os.path.lexists(path):
            return {}, f"{path} exists, and is left as it is. To record this model, run {UPDATE_COMMAND}."
        plugins = self._config.pluginmanager.list_name_plugin()
        for fixture in ("yolo_model", "val_dataset"):
            if any(name.endswith("conftest.py") and hasattr(module, fixture) for name, module in plugins):
                return {}, (
                    f"A conftest.py overrides {fixture}, which --detgate-init does not run. Check that the thresholds "
                    f"suit its value, then record the baseline with {UPDATE_COMMAND}."
                )
        location_digest = create_store(self._options).compute_location_digest(query.key)
        acceptance = Acceptance("The first baseline, from --detgate-init", location_digest, (ChangeKind.NEW_ENTRY,))
        entry = replace(record_entry(evaluation, query.key, self._options.has_data_flag), accepted=acceptance)
        baseline = Baseline({query.key: entry}, sorted(gates, key=lambda gate: gate.test))
        review_path = get_review_path(path)
        contents = {review_path: [render_review(path, baseline, {})], path: serialize_baseline(baseline)}
        return contents, f"Recorded this model as the baseline in {path}. Commit it and {review_path.name}."

    def _format_run_instructions(self) -> list[str]:
        flag_values = {name: value for name, value in self._options.flag_values.items() if name not in REPORT_FORMATS}
        return [
            "Run the suite with:",
            "",
            self._options.format_command(flag_values),
            *self._format_config_hint(flag_values),
        ]

    def _format_config_hint(self, flag_values: dict[str, object]) -> list[str]:
        """Return the lines to add to the config file. An existing key is not repeated, since that breaks the file."""
        ini_path, entries, hints = self._config.inipath, dict[str, object](), []
        for key, recommended in _RECOMMENDED_INI_ITEMS.items():
            if not (existing := self._config.getini(key)):
                entries[key] = [recommended]
            elif not any(value.startswith(recommended) for value in existing):
                hints += ["", f"Add {recommended} to {key}."]
        for name, value in flag_values.items():
            if SETTINGS[name].is_path:
                path, directory = getattr(self._options.settings, name), self._options.config_directory
                value = (path.relative_to(directory) if path.is_relative_to(directory) else path).as_posix()
            entries[f"detgate_{name}"] = value
        if not entries:
            return hints
        target = f"the pytest section of {ini_path.name}" if ini_path else "pyproject.toml"
        lines = ["", f"So that plain `pytest` runs it, and no gate is silently skipped, add to {target}:", ""]
        if ini_path is None:
            lines.append("[tool.pytest.ini_options]")
        return [*lines, *_format_config_lines(entries, toml=ini_path is None or ini_path.suffix == ".toml"), *hints]


def _validate_has_true_positives(view: MetricView) -> None:
    view.require_labels(None, "a starter suite")
    operating_point = view.info.operating_point
    if not view.compute_counts(None, operating_point).tp:
        raise DetgateError(
            f"{view.info.model} finds none of the labels at {operating_point.format_conf(view.class_names)}, so the "
            "generated gates could never fail. Check detgate_conf, detgate_imgsz and detgate_class_map."
        )


def _format_config_lines(entries: Mapping[str, object], toml: bool) -> list[str]:
    lines = []
    for key, value in entries.items():
        if toml:
            lines.append(f"{key} = {json.dumps(value, ensure_ascii=False)}")
        elif isinstance(value, list):
            lines += [f"{key} =", *(f"    {escape_control_characters(item)}" for item in value)]
        else:
            lines.append(f"{key} = {escape_control_characters(str(value))}")
    return lines


def _validate_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise DetgateError(f"{path} exists, and is never overwritten. Rename or delete it first.")


def _check_leaks(dataset: Dataset) -> tuple[bool, str]:
    """Return whether `dataset` could be checked for training images, and the notice to print."""
    try:
        training = dataset.load_related("train")
        leaks = find_leaks(dataset, training, dataset.cache_directory)
    except SplitNotFoundError:
        return False, "Leaks were not checked: the dataset has no training split. The suite shows how to check them."
    except DetgateError as error:
        return False, f"Leaks were not checked: {error}"
    images = format_count(len(dataset), "image")
    if not leaks:
        return True, f"No leaks: none of the {images} has a duplicate in {training.title}."
    return True, (
        f"Leaks: {len(leaks):,} of the {images} also occur in {training.title}, which inflates the metrics. "
        "The suite lists them, and fails until they are removed from one split."
    )
