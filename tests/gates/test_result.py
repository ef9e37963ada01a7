"""Gate dispatch, and the immutability and serialization of `GateResult`."""

import msgspec
import pytest

from pytest_detgate.gates.dispatch import GATE_FUNCTIONS, evaluate_gate
from pytest_detgate.gates.markers import MARKERS
from pytest_detgate.gates.result import GateResult, Status
from pytest_detgate.gates.spec import GateContext, parse_marker
from pytest_detgate.reporting.failures import format_message


@pytest.fixture
def failed_result(report):
    (result,) = evaluate_gate(parse_marker("min_recall", [0.9], {}), GateContext(view=report.view))
    return result


def test_gate_functions_cover_every_marker():
    assert GATE_FUNCTIONS.keys() == MARKERS.keys()


def test_gate_result_assignment_raises(failed_result):
    with pytest.raises(AttributeError):
        failed_result.status = Status.PASSED


def test_gate_result_without_evidence_survives_json_round_trip(failed_result):
    assert failed_result.evidence and failed_result.failure.details
    result = failed_result.without_evidence()
    assert msgspec.json.decode(msgspec.json.encode(result), type=GateResult) == result


def test_gate_result_status_transitions_set_outcome_and_message(failed_result):
    message = format_message(failed_result)
    results = [failed_result.for_test("t", xfail=True), failed_result.as_accepted("why"), failed_result.as_recorded()]
    assert [(result.status, result.passed, format_message(result)) for result in results] == [
        (Status.XFAILED, False, message),
        (Status.ACCEPTED, True, message),
        (Status.PASSED, True, ""),
    ]
    assert failed_result.as_accepted("why").for_test("t", xfail=True).status is Status.ACCEPTED
    assert format_message(failed_result.with_hint("Retrain.")) == f"{message}\n  Retrain."
