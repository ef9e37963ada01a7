"""Detections and helpers for the tests of `min_agreement` and `max_score_shift`."""

from pytest_detgate.baselines.pairing import pair_with_model
from pytest_detgate.gates.dispatch import evaluate_gate
from pytest_detgate.gates.spec import GateContext, parse_marker
from pytest_detgate.reporting.failures import format_message
from tests.support.datasets import LABELS, make_box, write_image

MOVED_BOX = (140, 10, 170, 40)  # Its IoU with make_box(3) is 1/3.
REFERENCE = [
    [("bolt", 0.9, make_box(0)), ("bolt", 0.8, make_box(1)), ("nut", 0.7, make_box(2)), ("nut", 0.6, make_box(3))],
    [("bolt", 0.9, make_box(0)), ("bolt", 0.3, make_box(1))],
    [("bolt", 0.26, make_box(0)), ("nut", 0.5, make_box(1))],
    [],
]
# 8 + 6 detections score above 0.25, and 7 of them have a match. The scores of the pairs differ by 0.1, 0, 0.06 and 0.3.
CANDIDATE = [
    [("bolt", 0.8, make_box(0)), ("bolt", 0.7, make_box(2)), ("nut", 0.6, MOVED_BOX)],
    [("bolt", 0.9, make_box(0)), ("bolt", 0.1, make_box(1))],
    [("bolt", 0.2, make_box(0)), ("nut", 0.8, make_box(1))],
    [("washer", 0.4, make_box(4))],
]
NO_DETECTIONS = [[], [], [], []]


def write_images(directory, names=tuple(LABELS)):
    for index, name in enumerate(names):
        write_image(directory / name, index)
    return directory


def pair_reports(before, after):
    return pair_with_model(after._evaluation, before._evaluation, "reference", before.info.model)


def run_gate(pair, name="min_agreement", limit=1, verbose=False, **keywords):
    return evaluate_gate(parse_marker(name, [limit], keywords, verbose), GateContext(pair=pair))


def get_values(pair, name="min_agreement", **keywords):
    return {result.title: round(result.value, 9) for result in run_gate(pair, name, **keywords)}


def get_value(pair, name="min_agreement", **keywords):
    (value,) = get_values(pair, name, **keywords).values()
    return value


def get_message(pair, name="min_agreement", limit=1, **keywords):
    """Return the message of the result that explains the marker's failure."""
    (explained,) = (result for result in run_gate(pair, name, limit, **keywords) if result.evidence)
    return format_message(explained)
