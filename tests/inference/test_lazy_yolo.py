"""Changes to the `yolo_model` fixture's proxy apply to its YOLO."""

import pytest
from ultralytics import YOLO

from pytest_detgate import DetgateError
from pytest_detgate.inference.lazy_yolo import LazyYOLO
from tests.support.datasets import TRAYS_WEIGHTS

pytestmark = pytest.mark.torch


def test_lazy_yolo_attribute_assignment_and_deletion_reach_the_yolo():
    lazy_yolo, network = LazyYOLO(TRAYS_WEIGHTS), YOLO(TRAYS_WEIGHTS).model
    assert "yolo" not in vars(lazy_yolo)
    lazy_yolo.model, lazy_yolo.note = network, "custom"
    assert (vars(lazy_yolo)["yolo"].model, lazy_yolo.yolo.note) == (network, "custom")
    del lazy_yolo.note
    assert not hasattr(lazy_yolo.yolo, "note")
    with pytest.raises(DetgateError, match="path cannot be changed"):
        lazy_yolo.path = "other.pt"


def test_yolo_model_override_with_assigned_network_is_evaluated(example):
    example.pytester.makeconftest("""
        import copy, pytest

        @pytest.fixture(scope="session")
        def yolo_model(yolo_model):
            from ultralytics import YOLO

            zeroed_network = YOLO("weights/trays.pt").model
            next(zeroed_network.parameters()).data.zero_()
            yolo_model.model = zeroed_network
            return yolo_model
    """)
    example.write_gate("min_recall(0.5)")
    example.run("test_it.py").assert_outcomes(failed=1)
