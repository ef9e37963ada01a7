"""Evaluation runs in IEEE fp32 and restores torch's settings, through whichever API the caller changed them."""

import pytest
import torch
from ultralytics import YOLO

from pytest_detgate import evaluate
from tests.support.datasets import TRAYS_WEIGHTS
from tests.support.oracles import count_predict_matches, get_per_image_counts

pytestmark = pytest.mark.torch

BACKENDS = torch.backends
OPERATORS = [BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv]
CHANGES = [
    "pass",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.fp32_precision = 'ieee'",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.cudnn.allow_tf32 = False; torch.backends.cudnn.benchmark = True",
    "torch.backends.cudnn.fp32_precision = 'tf32'",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.mkldnn.conv.fp32_precision = 'bf16'",
    "torch.set_float32_matmul_precision('high'); torch.backends.fp32_precision = 'tf32'",
    "torch.set_float32_matmul_precision('high'); torch.backends.cuda.matmul.fp32_precision = 'ieee'",
]


@pytest.fixture(autouse=True)
def restore_precision():
    state, benchmark = BACKENDS._get_fp32_precision_state(), BACKENDS.cudnn.benchmark
    yield
    BACKENDS._set_fp32_precision_state(state)
    BACKENDS.cudnn.benchmark = benchmark


@pytest.mark.parametrize("change", CHANGES)
def test_evaluate_after_precision_change_uses_ieee_and_restores_state(six_trays, change):
    exec(change)
    state, observed, model = (
        (BACKENDS._get_fp32_precision_state(), BACKENDS.cudnn.benchmark),
        set(),
        YOLO(TRAYS_WEIGHTS),
    )

    def record_precision(predictor):
        observed.add((*(operator.fp32_precision for operator in OPERATORS), BACKENDS.cudnn.benchmark))

    model.add_callback("on_predict_batch_start", record_precision)
    evaluate(model, six_trays[:1])
    assert observed == {("ieee", "ieee", "ieee", "ieee", False)}
    assert (BACKENDS._get_fp32_precision_state(), BACKENDS.cudnn.benchmark) == state


@pytest.mark.parametrize(("engine", "runtime"), [("native", "torch"), ("onnx", "ONNX Runtime")])
def test_evaluate_with_global_tf32_equals_predict(six_trays, engine, runtime):
    expected = count_predict_matches(TRAYS_WEIGHTS, six_trays)
    BACKENDS.fp32_precision = "tf32"
    report = evaluate(TRAYS_WEIGHTS, six_trays, engine=engine)
    assert (get_per_image_counts(report), report.info.engine) == (expected, f"{runtime} (6 images run)")


def test_evaluate_with_legacy_settings_keeps_legacy_flags_readable(six_trays):
    torch.set_float32_matmul_precision("high")
    observed, model = [], YOLO(TRAYS_WEIGHTS)

    def record_flags(predictor):
        observed.append((BACKENDS.cudnn.allow_tf32, BACKENDS.cuda.matmul.allow_tf32))

    model.add_callback("on_predict_batch_start", record_flags)
    evaluate(model, six_trays[:1])
    assert observed == [(False, False)]
