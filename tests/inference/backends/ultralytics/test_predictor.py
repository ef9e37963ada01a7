"""An evaluation includes every customization of a YOLO, and does not modify the YOLO."""

import copy
import functools
import threading

import numpy as np
import pytest
import torch
from ultralytics import YOLO
from ultralytics.engine.predictor import BasePredictor
from ultralytics.models.yolo.detect import DetectionPredictor
from ultralytics.utils import checks, nms, ops

from pytest_detgate import evaluate
from pytest_detgate.inference.backends.ultralytics.backend import OptimizedPredictor
from pytest_detgate.inference.backends.ultralytics.detector import UltralyticsDetector
from pytest_detgate.settings import Settings
from tests.support.datasets import TRAYS_WEIGHTS
from tests.support.oracles import count_predict_matches, get_per_image_counts

pytestmark = pytest.mark.torch

BLANK_IMAGE = np.zeros((64, 64, 3), np.uint8)


def keep_top_detection(results):
    return [result[:1] for result in results]


class TopDetectionPredictor(DetectionPredictor):
    def postprocess(self, *args, **kwargs):
        return keep_top_detection(super().postprocess(*args, **kwargs))


class WrappedPredictYOLO(YOLO):
    @functools.wraps(YOLO.predict)
    def predict(self, *args, **kwargs):
        return keep_top_detection(super().predict(*args, **kwargs))


class TaskMapYOLO(YOLO):
    @property
    def task_map(self):
        return {"detect": super().task_map["detect"] | {"predictor": TopDetectionPredictor}}


class PredictorArgumentYOLO(YOLO):
    def predict(self, *args, **kwargs):
        return super().predict(*args, predictor=TopDetectionPredictor, **kwargs)


def create_with_earlier_call():
    model = YOLO(TRAYS_WEIGHTS)
    model.predict(BLANK_IMAGE, predictor=TopDetectionPredictor, verbose=False)
    return model


def create_with_assigned_predict():
    model = YOLO(TRAYS_WEIGHTS)
    predict = model.predict
    model.predict = functools.wraps(predict)(lambda *args, **kwargs: keep_top_detection(predict(*args, **kwargs)))
    return model


def create_with_modified_predictor():
    model = YOLO(TRAYS_WEIGHTS)
    model.predict(BLANK_IMAGE, verbose=False)
    postprocess = model.predictor.postprocess
    model.predictor.postprocess = lambda *args: keep_top_detection(postprocess(*args))
    return model


def create_with_wrapped_callback():
    @functools.wraps(YOLO.predict)
    def truncate_results(predictor):
        predictor.results = keep_top_detection(predictor.results)

    model = YOLO(TRAYS_WEIGHTS)
    model.add_callback("on_predict_postprocess_end", truncate_results)
    return model


CUSTOMIZED_MODELS = {
    "wrapped": lambda: WrappedPredictYOLO(TRAYS_WEIGHTS),
    "task map": lambda: TaskMapYOLO(TRAYS_WEIGHTS),
    "passed": lambda: PredictorArgumentYOLO(TRAYS_WEIGHTS),
    "earlier call": create_with_earlier_call,
    "assigned": create_with_assigned_predict,
    "changed predictor": create_with_modified_predictor,
    "callback": create_with_wrapped_callback,
}


def capture_state(model):
    predictor = model.predictor and (id(model.predictor), id(model.predictor.model), vars(model.predictor.args).copy())
    weights = {name: tensor.sum().item() for name, tensor in model.model.state_dict().items()}
    return (
        predictor,
        weights,
        copy.copy(model.overrides),
        {event: list(hooks) for event, hooks in model.callbacks.items()},
    )


@pytest.mark.parametrize("customization", CUSTOMIZED_MODELS)
def test_evaluate_customized_yolo_uses_its_predict(six_trays, customization):
    model = CUSTOMIZED_MODELS[customization]()
    before = capture_state(model)
    report = evaluate(model, six_trays, device="cpu")
    assert list(report.per_image["detections"]) == [1] * 6
    assert report.info.engine == "predict() (6 images run)"
    assert capture_state(model) == before


@pytest.mark.parametrize("has_predicted", [False, True])
def test_evaluate_stock_yolo_uses_optimized_path_and_current_weights(six_trays, has_predicted):
    model = YOLO(TRAYS_WEIGHTS)
    if has_predicted:
        model.predict(BLANK_IMAGE, verbose=False)
    before = capture_state(model)
    report = evaluate(model, six_trays)
    assert (get_per_image_counts(report), report.info.engine) == (
        count_predict_matches(TRAYS_WEIGHTS, six_trays),
        "torch (6 images run)",
    )
    assert capture_state(model) == before
    next(model.model.parameters()).data.zero_()
    assert evaluate(model, six_trays).counts().tp == 0


def test_evaluate_patched_ultralytics_uses_patch_and_skips_cache(six_trays, tmp_path, monkeypatch):
    assert evaluate(TRAYS_WEIGHTS, six_trays, cache_dir=tmp_path).counts().tp > 20
    call = BasePredictor.__call__
    with monkeypatch.context() as patch:
        patch.setattr(
            BasePredictor, "__call__", functools.wraps(call)(lambda *a, **k: keep_top_detection(call(*a, **k)))
        )
        assert evaluate(TRAYS_WEIGHTS, six_trays, cache_dir=tmp_path).counts().tp == 6
    report = evaluate(TRAYS_WEIGHTS, six_trays, cache_dir=tmp_path)
    assert (report.counts().tp > 20, report.info.engine) == (True, "torch (6 cached)")


@pytest.mark.parametrize("fault", ["pre_transform", "postprocess", "missing"])
def test_optimized_predictor_with_faulty_step_falls_back_to_predict(six_trays, monkeypatch, fault):
    original_init = OptimizedPredictor.__init__

    def init_with_fault(optimized, wrapper):
        original_init(optimized, wrapper)
        step = getattr(optimized._predictor, fault, None)
        if fault == "pre_transform":
            optimized._predictor.pre_transform = lambda images: [image // 2 for image in step(images)]
        elif fault == "postprocess":
            optimized._predictor.postprocess = lambda *args: keep_top_detection(step(*args))
        else:
            optimized._predictor.preprocess = None

    monkeypatch.setattr(OptimizedPredictor, "__init__", init_with_fault)
    report = evaluate(TRAYS_WEIGHTS, six_trays)
    assert (get_per_image_counts(report), report.info.engine) == (
        count_predict_matches(TRAYS_WEIGHTS, six_trays),
        "predict() (6 images run)",
    )


def test_dask_factory_with_custom_predictor_raises_instead_of_dropping_it():
    with pytest.raises(TypeError, match="cannot pickle"):
        UltralyticsDetector(create_with_earlier_call(), Settings({})).create_factory()


def test_evaluate_in_overlapping_threads_restores_all_patches(six_trays):
    def get_patch_targets():
        return vars(nms.TorchNMS).copy(), ops.process_mask, checks.AUTOINSTALL, torch.backends.cudnn.allow_tf32

    first_entered, second_entered, first_exited = (threading.Event() for _ in range(3))
    before, counts = get_patch_targets(), []

    def evaluate_with_pause(entered, resume):
        model = YOLO(TRAYS_WEIGHTS)
        model.add_callback("on_predict_start", lambda predictor: (entered.set(), resume.wait(60)))
        counts.append(evaluate(model, six_trays).counts())

    first = threading.Thread(target=evaluate_with_pause, args=(first_entered, second_entered))
    second = threading.Thread(target=evaluate_with_pause, args=(second_entered, first_exited))
    first.start()
    first_entered.wait(60)
    second.start()
    first.join()
    first_exited.set()
    second.join()
    assert (get_patch_targets(), counts) == (before, [evaluate(TRAYS_WEIGHTS, six_trays).counts()] * 2)
