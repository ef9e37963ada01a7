"""The reference path: a model's own `predict()`, and what its predictor reveals about the model and its arguments."""

from __future__ import annotations

import copy
import os
import re
import threading
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from ....errors import DetgateError
from ....structures.arrays import ImageArray
from ....structures.geometry import Geometry
from ....structures.predictions import DetectorInfo
from ...adapters import parse_class_names
from . import installation, runtimes
from .sandbox import PatchStack

if TYPE_CHECKING:
    from onnxruntime import InferenceSession
    from ultralytics import YOLO
    from ultralytics.engine.predictor import BasePredictor
    from ultralytics.engine.results import Results
    from ultralytics.nn.autobackend import AutoBackend

type NetworkOutput = Tensor | list[NetworkOutput] | tuple[NetworkOutput, ...]

# "Stock" means that Ultralytics defines it, and that the user has not customized it.
STOCK_MODELS = ("YOLO", "YOLOWorld", "YOLOE", "RTDETR")
STOCK_PREDICTORS = tuple(f"{task}Predictor" for task in ("Detection", "Segmentation", "Pose", "OBB", "RTDETR"))
DEFAULT_MAX_DET = 300
_ACCELERATOR_PATTERN = re.compile(r"\d|cuda|mps|(intel:)?[gnx]pu", re.IGNORECASE)
_NO_OUTPUT_ARGUMENTS = dict.fromkeys(("verbose", "save", "save_txt", "save_crop", "show"), False)


class PredictTrace(NamedTuple):
    """The results of a `predict()` call, with the network's input and output if the predictor has `inference`."""

    results: Results
    network_input: Tensor | None = None
    network_output: NetworkOutput | None = None


class _SetupComplete(Exception):
    """Raised from a callback to stop `predict()` before the network runs."""


class PredictorWrapper:
    """A caller of `predict()` with `arguments`, on a copy of `yolo` so that the user's object is not modified.

    A `stream_count` of None opens an export with its runtime's defaults, as in deployment. `user_yolo` is the user's
    object that `yolo` was copied from.
    """

    def __init__(self, yolo: YOLO, arguments: dict[str, Any], stream_count: int | None, user_yolo: YOLO | None) -> None:
        self.is_stock_model = _is_stock_model(yolo)
        self.export_path = os.fspath(yolo.model) if isinstance(yolo.model, str | os.PathLike) else None
        self.is_onnx = str(self.export_path).lower().endswith(".onnx")
        self.yolo, self.task, self.arguments = copy_yolo(yolo), yolo.task, arguments
        self.output_shape: tuple[int, ...] = ()  # The shape of the network's main output, once it has run.
        self._user_yolo, self._stream_count = user_yolo, stream_count
        self._is_initialized = False
        self.lock = threading.Lock()  # Streams must hold it to call `trace_predict`.

    @property
    def predictor(self) -> BasePredictor:
        """Ultralytics' predictor, or None before the first call."""
        return getattr(self.yolo, "predictor", None) if self._is_initialized else None

    @property
    def auto_backend(self) -> AutoBackend:
        return getattr(self.predictor, "model", None)  # Ultralytics' wrapper of the network or export.

    @property
    def channel_count(self) -> int:
        return int(getattr(self.auto_backend, "channels", None) or getattr(self.auto_backend, "ch", 3))

    @property
    def metadata(self) -> dict[str, Any]:
        metadata = getattr(self.auto_backend, "metadata", None)
        return metadata if isinstance(metadata, dict) else {}

    @property
    def runs_only_stock_code(self) -> bool:
        return self.is_stock_model and is_stock_instance(self.predictor, STOCK_PREDICTORS)

    @property
    def is_on_accelerator(self) -> bool:
        return bool(getattr(getattr(self.auto_backend, "device", None), "type", "cpu") != "cpu")

    @property
    def is_onnx_without_metadata(self) -> bool:
        return hasattr(self.auto_backend, "session") and "task" not in self.metadata

    @property
    def fixed_shape(self) -> list[int] | None:
        if self.export_path is None:
            return None
        if self.is_onnx_without_metadata:
            size = self.auto_backend.session.get_inputs()[0].shape[2:]
            return list(size) if all(isinstance(side, int) for side in size) else None
        size = getattr(self.auto_backend, "imgsz", None)
        return list(size) if size and not getattr(self.auto_backend, "dynamic", False) else None

    @property
    def has_built_in_nms(self) -> bool:
        return bool(self.metadata.get("args", {}).get("nms"))

    @property
    def may_filter_scores(self) -> bool:
        """Whether the export's graph or the user's code may apply a score threshold other than `conf`."""
        return self.has_built_in_nms or self.is_onnx_without_metadata or not self.runs_only_stock_code

    @property
    def is_end_to_end(self) -> bool:
        return bool(getattr(self.auto_backend, "end2end", False))

    @property
    def is_tiled(self) -> bool:
        return bool(getattr(getattr(self.predictor, "args", None), "tile", False))

    @property
    def is_rtdetr(self) -> bool:
        return type(self.predictor).__name__ == "RTDETRPredictor"

    @property
    def is_nms_free(self) -> bool:
        """Ultralytics also skips NMS for any output with six columns, which is known only once the model has run."""
        return (self.is_end_to_end or self.is_rtdetr or self.output_shape[-1:] == (6,)) and not self.has_built_in_nms

    @cached_property
    def supports_augment(self) -> bool:
        """Whether `augment=True` adds candidates to the output. A network without support only logs a warning."""
        if self.export_path:
            return False
        network = self.auto_backend
        blank = torch.zeros(1, self.channel_count, *self.predictor.imgsz, device=network.device)
        return _get_output_shape(network(blank, augment=True)) != _get_output_shape(network(blank))

    def convert_channels(self, image: ImageArray) -> ImageArray:
        if self.channel_count == 1 and image.shape[2] == 3:
            image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[..., None]
        return image

    def predict(self, image: ImageArray) -> Results:
        with PatchStack() as patches:
            if self._user_yolo is not None and "predict" in vars(self.yolo):
                # A function assigned to `yolo.predict` calls the user's object, so that gets the state of the copy.
                patches.set_attribute(self._user_yolo, "__dict__", vars(self.yolo))
            if not self._is_initialized:
                self._prepare_first_call(patches)
            results = self.yolo.predict(self.convert_channels(image), **_NO_OUTPUT_ARGUMENTS, **self.arguments)
        self._is_initialized = True
        return next(iter(results))

    def setup_predictor(self) -> None:
        """Make `predict()` build its predictor without running the network."""

        def stop_prediction(predictor: BasePredictor) -> None:
            raise _SetupComplete

        with PatchStack() as patches, suppress(_SetupComplete):
            patches.set_item(self.yolo.callbacks, "on_predict_start", [stop_prediction])
            self.predict(np.zeros((32, 32, 3), np.uint8))
        self._is_initialized = True

    def trace_predict(self, image: ImageArray) -> PredictTrace:
        inference = getattr(self.predictor, "inference", None)
        if inference is None:
            return PredictTrace(self.predict(image))
        recorded: list[NetworkOutput] = []

        def record_inference(tensor: Tensor, *args: object, **kwargs: object) -> NetworkOutput:
            output = inference(tensor, *args, **kwargs)
            recorded[:] = tensor, clone_output(output)  # Postprocessing modifies `output` in place.
            return output

        with PatchStack() as patches:
            patches.set_item(vars(self.predictor), "inference", record_inference)
            results = self.predict(image)
        if recorded:
            self.output_shape = _get_output_shape(recorded[1])
        return PredictTrace(results, *recorded)

    def _prepare_first_call(self, patches: PatchStack) -> None:
        """Configure an export's runtime, which Ultralytics opens in that call, and refresh any earlier predictor."""
        if self.export_path is not None and self._stream_count is not None:
            runtimes.configure_runtime(self.export_path, self._stream_count if self.is_stock_model else 1, patches)
        if getattr(self.yolo, "predictor", None):  # Keep its class and arguments, but its network may be stale.
            predictor = self.yolo.predictor = copy.copy(self.yolo.predictor)
            predictor.args, predictor.callbacks = copy.copy(predictor.args), self.yolo.callbacks
            # If the arguments differed from the predictor's, predict() would replace it with a stock predictor.
            for name in self.arguments.keys() & vars(predictor.args).keys():
                setattr(predictor.args, name, self.arguments[name])
            predictor.setup_model(model=self.yolo.model, verbose=False)


def copy_yolo(yolo: YOLO) -> YOLO:
    """Return a copy that shares the network with `yolo`, but nothing else that `predict()` modifies."""
    clone = copy.copy(yolo)
    vars(clone).update(vars(yolo))  # In recent releases, `__getstate__` omits the predictor, which may be customized.
    vars(clone).update({name: copy.copy(value) for name, value in vars(yolo).items() if isinstance(value, dict)})
    clone.callbacks.update({event: list(callbacks) for event, callbacks in yolo.callbacks.items()})
    return clone


def clone_output(output: NetworkOutput) -> NetworkOutput:
    if isinstance(output, list | tuple):
        return type(output)(map(clone_output, output))
    return output.clone() if isinstance(output, Tensor) else output


def list_tensors(output: NetworkOutput) -> list[Tensor]:
    """Return the tensors of `output` that postprocessing reads. The first is the main output."""
    if isinstance(output, list | tuple) and not all(map(torch.is_tensor, output)):
        output = output[0]  # The other items are used only in training.
    return list(output) if isinstance(output, list | tuple) else [output]


def is_stock_instance(instance: object, class_names: tuple[str, ...]) -> bool:
    """Return whether `instance` has one of Ultralytics' `class_names`, and no attribute that shadows a method."""
    cls = type(instance)
    is_stock_class = cls.__name__ in class_names and cls.__module__.startswith("ultralytics.models.")
    return is_stock_class and not any(callable(getattr(cls, name, None)) for name in vars(instance))


def get_export_arguments(wrapper: PredictorWrapper, label: str) -> dict[str, object]:
    """Return the `predict()` arguments that an export requires, or raise if its task or input size is ambiguous."""
    if wrapper.export_path is None:
        return {}
    if wrapper.is_onnx_without_metadata:
        _validate_onnx_layout(wrapper.auto_backend.session, label, wrapper.task)
        return {"imgsz": wrapper.fixed_shape, "rect": False} if wrapper.fixed_shape else {}
    # Older releases infer the task from the file name.
    if (export_task := wrapper.metadata.get("task", wrapper.task)) != wrapper.task:
        raise DetgateError(
            f"{label} is a {export_task} model, but Ultralytics would run it as {wrapper.task}. "
            f'Return YOLO(path, task="{export_task}") from the yolo_model fixture.'
        )
    if wrapper.fixed_shape:
        return {"imgsz": wrapper.fixed_shape}
    export_size, default_size = getattr(wrapper.auto_backend, "imgsz", None), wrapper.predictor.imgsz
    has_imgsz = "imgsz" in wrapper.arguments | wrapper.yolo.overrides
    if export_size and list(export_size) != list(default_size) and not has_imgsz:
        raise DetgateError(
            f"{label} is a dynamic export made at {export_size[0]}x{export_size[1]}, but predict() runs it at "
            f"{default_size[0]}x{default_size[1]} unless imgsz is set. Set detgate_imgsz, or imgsz on its Model, to "
            "the size that you deploy."
        )
    return {}


def describe_model(
    wrapper: PredictorWrapper, label: str, user_arguments: dict[str, Any], geometry: Geometry, is_cacheable: bool
) -> DetectorInfo:
    """Return the model's properties. `user_arguments` are the `predict()` arguments from the settings."""
    if wrapper.channel_count not in (1, 3):
        raise DetgateError(
            f"{label} takes images of {wrapper.channel_count} channels, but images are read as BGR. "
            "Save its detections with save_txt=True save_conf=True, and set detgate_predictions."
        )
    names = parse_class_names(getattr(wrapper.auto_backend or wrapper.yolo.model, "names", None))
    min_score, size = wrapper.arguments["conf"], getattr(wrapper.predictor, "imgsz", None)
    arguments = vars(wrapper.predictor.args) if hasattr(wrapper.predictor, "args") else user_arguments
    max_det, input_size = arguments.get("max_det", DEFAULT_MAX_DET), list(size) if size else None
    if wrapper.output_shape and wrapper.export_path and wrapper.is_end_to_end and not wrapper.is_tiled:
        max_det = min(max_det, wrapper.output_shape[1])  # The export has a fixed number of rows for each input.
    notes = []
    if wrapper.is_onnx_without_metadata:
        notes.append(f"{label} has no Ultralytics metadata, so its classes are assumed to be in the dataset's order.")
    if wrapper.is_tiled:
        notes.append(f"AP is truncated at conf={min_score:g}, because lower scores would change how tiles merge.")
    elif min_score > user_arguments["conf"]:
        reason = "The rotated NMS of this Ultralytics release is too slow for them."
        notes.append(f"Rotated boxes that score below {min_score:g} are excluded, which truncates AP. {reason}")
    # An export does not record single_cls, but keeps the class name that it sets.
    is_single_class = bool(wrapper.yolo.overrides.get("single_cls") or (wrapper.export_path and names == {0: "item"}))
    reasons = {name: _check_argument(wrapper, name, value) for name, value in user_arguments.items()}
    return DetectorInfo(
        geometry=geometry,
        names=[names[index] for index in range(len(names))] if names else None,
        min_score=min_score,
        own_threshold=None if wrapper.may_filter_scores else 0.0,
        max_det=max_det,
        fixed_shape=wrapper.fixed_shape or (None if arguments.get("rect", True) else input_size),
        input_size=input_size,
        is_pose=wrapper.task == "pose",
        is_single_class=is_single_class,
        is_cacheable=is_cacheable,
        ignored_arguments={name: reason for name, reason in reasons.items() if reason},
        notes=tuple(notes),
    )


def _is_stock_model(yolo: YOLO) -> bool:
    """Return whether `yolo.predict()` runs only known Ultralytics code."""
    predictor = getattr(yolo, "predictor", None)
    if not is_stock_instance(yolo, STOCK_MODELS) or (predictor and not is_stock_instance(predictor, STOCK_PREDICTORS)):
        return False
    hooks = [hook for event, hooks in yolo.callbacks.items() if "predict" in event for hook in hooks]
    return all(map(installation.is_ultralytics_function, hooks))  # A tracker's are partials, so they are not stock.


def _get_output_shape(output: NetworkOutput) -> tuple[int, ...]:
    return tuple(getattr(list_tensors(output)[0], "shape", ()))


def _validate_onnx_layout(session: InferenceSession, label: str, task: str) -> None:
    """Raise unless the output is a detect model's: (batch, 4 + classes, anchors) or (batch, rows, 6)."""
    inputs, outputs = [node.shape for node in session.get_inputs()], [node.shape for node in session.get_outputs()]
    has_image_input = len(inputs) == 1 and len(inputs[0]) == 4 and inputs[0][1] == 3
    if task == "detect" and has_image_input and len(outputs) == 1 and len(outputs[0]) == 3:
        _, rows, columns = outputs[0]
        has_anchor_rows = isinstance(columns, int) and (not isinstance(rows, int) or rows > columns)
        is_nms_free = columns == 6 and isinstance(rows, int) and rows <= 1000
        if is_nms_free or not has_anchor_rows:
            return
    raise DetgateError(
        f"{label} has no Ultralytics metadata, and its shapes are not those of a detect model (inputs {inputs}, "
        f"outputs {outputs}). Export it with Ultralytics, or return a function that runs it from yolo_model."
    )


def _check_argument(wrapper: PredictorWrapper, name: str, value: Any) -> str | None:
    """Return why the model ignores the argument, worded to follow the model's name, or None if it applies it."""
    if wrapper.auto_backend is None or name in ("conf", "classes", "max_det", "tile"):
        return None  # A customized model has no `auto_backend` until it has run.
    match name:
        case "tile_overlap" | "batch" | "iou" | "agnostic_nms" if wrapper.is_tiled:
            pass  # Tiles are batched, and their detections are merged by NMS.
        case "retina_masks" if wrapper.is_tiled and wrapper.task == "segment" and not value:
            return "runs with tiling, whose masks always have the size of the image. Remove the setting."
        case "tile_overlap":
            if wrapper.runs_only_stock_code:
                return "runs without tiling. Remove the setting, or also set tile."
        case "imgsz":
            if (shape := wrapper.fixed_shape) and np.broadcast_to(value, 2).tolist() != shape:
                return f"was exported for {shape[0]}x{shape[1]} only. Remove the setting, or export again."
        case "rect":
            if value and (wrapper.fixed_shape or wrapper.is_rtdetr):
                return "resizes every image to one input shape. Remove the setting."
        case "iou" | "agnostic_nms":
            if wrapper.has_built_in_nms:
                return "has NMS built in. Remove the setting, and pass it to the export instead."
            # In recent releases, an NMS-free head applies `agnostic_nms` itself.
            layers = wrapper.auto_backend.model.modules() if name == "agnostic_nms" and not wrapper.export_path else ()
            if wrapper.is_nms_free and not any(hasattr(layer, "agnostic_nms") for layer in layers):
                return "has no NMS. Remove the setting."
        case "nms" | "end2end":
            requests_nms_free = value == (name == "end2end")
            if value is not None and requests_nms_free != wrapper.is_nms_free:
                return f"runs {'without' if wrapper.is_nms_free else 'with'} NMS. Remove the setting."
        case "half" | "int8" | "quantize":
            if value:
                return _check_precision(wrapper, {"half": 16, "int8": 8}.get(name) or wrapper.predictor.args.quantize)
        case "device":
            openvino_model = getattr(wrapper.auto_backend, "ov_compiled_model", None)
            is_on_cpu = not openvino_model or openvino_model.get_property("EXECUTION_DEVICES") == ["CPU"]
            if _ACCELERATOR_PATTERN.match(str(value).lstrip("[(")) and is_on_cpu and not wrapper.is_on_accelerator:
                return "has fallen back to the CPU. Install a runtime for that device, or set device=cpu."
        case "augment":
            if value and not wrapper.supports_augment:
                return "has no test-time augmentation, which needs .pt detect weights with NMS. Remove the setting."
        case "retina_masks":
            if value and wrapper.task != "segment":
                return "predicts no masks. Remove the setting."
        case "compile" | "channels_last":
            if value and wrapper.export_path:
                return "is an export, and the setting applies only to .pt weights. Remove it."
        case "dnn":
            if value and not wrapper.is_onnx:
                return "is not an ONNX file. Remove the setting."
        case _:
            # A user's own code may read any argument, and those outside `predictor.args` are parameters of predict().
            if wrapper.runs_only_stock_code and name in vars(wrapper.predictor.args) and (name, value) != ("batch", 1):
                return "runs through predict() on single images, which does not use it. Remove the setting."
    return None


def _check_precision(wrapper: PredictorWrapper, requested: int | str) -> str | None:
    """Return why the model does not run at `requested`, a value of Ultralytics' `quantize` such as 8, 16 or 32."""
    exported = wrapper.metadata.get("args")
    if exported and ".torchscript" not in os.path.basename(wrapper.export_path or "").lower():
        actual = exported.get("quantize") or (8 if exported.get("int8") else 16 if exported.get("half") else 32)
        reason = f"has the fixed precision of its export ({_format_precision(actual)} in its metadata)"
    else:
        actual = 16 if wrapper.auto_backend.fp16 else 32
        reason = f"runs in {_format_precision(actual)} on {wrapper.auto_backend.device}"
    if actual == requested:
        return None
    return f"{reason}. Remove the setting. To gate {_format_precision(requested)}, evaluate such an export."


def _format_precision(precision: int | str) -> str:
    return f"{'INT' if precision == 8 else 'FP'}{precision}" if isinstance(precision, int) else precision
