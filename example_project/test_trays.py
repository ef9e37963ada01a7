"""The gates that the tray detector must pass before it ships."""

import pytest

from pytest_detgate import Model
from pytest_detgate.conditions import blur


@pytest.mark.min_recall(0.8, cls="bolt")
@pytest.mark.min_precision(0.8, cls="bolt")
def test_bolts(): ...


@pytest.mark.min_labels(40, cls="*")
@pytest.mark.min_map50(0.9)
def test_every_class(): ...


@pytest.mark.min_recall(0.85, images="night/*")
def test_night_shift(): ...


@pytest.mark.min_recall(0.7, under=blur(1))
def test_soft_focus(): ...


@pytest.mark.max_escape_rate(0.1, cls="washer")
def test_trays_with_a_washer_are_flagged(): ...


@pytest.mark.parametrize("yolo_model", [Model("weights/trays.onnx", imgsz=(256, 320))], ids=["onnx"], indirect=True)
@pytest.mark.min_agreement(0.98, reference="weights/trays.pt", conf=0.25)
def test_the_export_agrees(): ...


@pytest.mark.no_regression("recall", tolerance=0.03)
@pytest.mark.max_lost(2)
def test_no_worse_than_shipped(): ...


def test_nuts_at_a_stricter_confidence(detection_report):
    assert detection_report.recall("nut", conf=0.5) >= 0.9
