"""The hooks and fixtures that every pytest session loads. They import the rest only if a gate or fixture is used."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from ..errors import DetgateError
from ..gates.markers import MARKERS
from . import options
from .markers import get_required_fixtures, has_gate, parse_gates, uses_plugin
from .options import OPTIONS_KEY, USES_PLUGIN_KEY, is_xdist_worker

if TYPE_CHECKING:
    from ..datasets.dataset import Dataset
    from ..report import Report
    from .runner import GateRunner
    from .xdist import WorkerNode

_RUNNER_KEY: pytest.StashKey[GateRunner] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    options.remove_previous_reports(early_config)
    options.validate_flag_names(args)


def pytest_configure(config: pytest.Config) -> None:
    for name, marker in MARKERS.items():
        signature = ", ".join([*marker.positional, *(f"{keyword}=..." for keyword in marker.keywords)])
        config.addinivalue_line("markers", f"{name}({signature}): detector gate: {marker.help}.")
    try:
        config.stash[OPTIONS_KEY] = options.PluginOptions(config)
    except DetgateError as error:
        raise pytest.UsageError(str(error)) from None
    if config.option.detgate_init:
        from .starter import StarterSession

        config.pluginmanager.register(StarterSession(config.stash[OPTIONS_KEY]))
    elif config.stash[OPTIONS_KEY].tracks_gates:  # Such a run also has a result if every gate was deleted.
        from .reporter import register_reporter
        from .suite import SuiteTracker

        suite = SuiteTracker(config.stash[OPTIONS_KEY])
        config.pluginmanager.register(suite)
        if not is_xdist_worker(config):
            register_reporter(config, suite)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: WorkerNode) -> None:
    from .xdist import configure_worker

    configure_worker(node)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: object) -> Generator[None, object, object]:
    """Make a gated test use the model and dataset fixtures, so that their parameters apply to it."""
    fixture_names = get_required_fixtures(collector, name, obj)
    if not fixture_names:
        return (yield)
    mark = pytest.mark.usefixtures(*fixture_names).mark
    collector.own_markers.append(mark)
    try:
        return (yield)
    finally:
        collector.own_markers.remove(mark)


def pytest_collection_finish(session: pytest.Session) -> None:
    """Validate every marker before any model runs, and register the runner if a test needs it."""
    config = session.config
    config.stash[USES_PLUGIN_KEY] = config.stash[OPTIONS_KEY].is_configured or any(map(uses_plugin, session.items))
    if not config.stash[USES_PLUGIN_KEY]:
        return
    nodeid_by_error: dict[str, str] = {}
    for item in session.items:
        try:
            needs_runner = bool(parse_gates(item)) or uses_plugin(item)
        except DetgateError as error:
            needs_runner = True
            nodeid_by_error.setdefault(str(error), item.nodeid)
        if needs_runner and not config.option.collectonly:
            _get_runner(config)
    # A usage error would crash an xdist worker. There, the setup of each affected test raises instead.
    if nodeid_by_error and not is_xdist_worker(config):
        raise pytest.UsageError(*(f"{nodeid}: {message}" for message, nodeid in nodeid_by_error.items()))


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Raise for failed gates in the call phase, after the test's body, so that the outcome is FAILED."""
    # A fixture or the body may have added the session's first gate.
    if _RUNNER_KEY in item.config.stash or has_gate(item):
        _get_runner(item.config).enforce_gates(item)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> Generator[None]:
    """Keep the previous run's reports after a passing run that wrote none, because it had no gates."""
    yield
    if session.exitstatus == pytest.ExitCode.OK and not is_xdist_worker(session.config):
        options.restore_previous_reports(session.config)


@pytest.fixture(scope="session")
def yolo_model(request: pytest.FixtureRequest) -> object:
    """Return the configured model, which works as an `ultralytics.YOLO` and loads on first use.

    Override or parametrize it with a weights path, a `YOLO`, a detector callable or a `Model`.
    """
    return _get_request_runner(request).inputs.create_fixture_model(request)


@pytest.fixture(scope="session")
def val_dataset(request: pytest.FixtureRequest) -> Dataset:
    """Return the configured dataset: a sequence of samples, with the class list `.names`.

    Override or parametrize it with a path or a `Dataset`.
    """
    return _get_request_runner(request).inputs.load_fixture_dataset(request)


@pytest.fixture
def detection_report(request: pytest.FixtureRequest, yolo_model: object, val_dataset: object) -> Report:
    """Return the report of `yolo_model` on `val_dataset`. Each distinct pair is evaluated once per session."""
    # With a wider scope, a module would get the report of another module's model.
    return _get_request_runner(request).get_report()


class Detgate:
    """The value of the `detgate` fixture."""

    def __init__(self, runner: GateRunner) -> None:
        self._runner = runner

    def evaluate(self, model: object = None, dataset: object = None, **settings: object) -> Report:
        """Return the report of `model` on `dataset`, which default to `yolo_model` and `val_dataset`.

        `settings` are those that a `Model` takes. Each distinct pair is evaluated once per session.
        """
        return self._runner.get_report(model, dataset, **settings)

    def check(self, title: str, value: float, *, at_least: float | None = None, at_most: float | None = None) -> None:
        """Add a custom gate on `value`. Like a marker, it fails the test only after the test's body has run."""
        self._runner.add_check(title, value, at_least, at_most)

    def __repr__(self) -> str:
        return "<detgate>"


@pytest.fixture(scope="session")
def detgate(request: pytest.FixtureRequest) -> Detgate:
    """Provide `.evaluate(...)` for wider-scoped fixtures and model comparisons, and `.check(...)` for custom gates."""
    return Detgate(_get_request_runner(request))


def _get_runner(config: pytest.Config) -> GateRunner:
    """Return the session's runner. The first call registers it and, except in an xdist worker, the reporter."""
    if _RUNNER_KEY not in config.stash:
        from .reporter import register_reporter
        from .runner import GateRunner

        config.stash[_RUNNER_KEY] = GateRunner(config.stash[OPTIONS_KEY])
        config.pluginmanager.register(config.stash[_RUNNER_KEY])
        if not is_xdist_worker(config):
            register_reporter(config)
    return config.stash[_RUNNER_KEY]


def _get_request_runner(request: pytest.FixtureRequest) -> GateRunner:
    runner = _get_runner(request.config)
    # A test that calls `getfixturevalue` may be the first to need the runner, whose setup hook has then not run.
    runner.current_item = request._pyfuncitem
    return runner
