"""The `Detector` for an Ultralytics model file or YOLO object. It imports torch only when the model has to run."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from ....errors import DetgateError
from ....settings import Settings
from ....structures.arrays import ImageArray
from ....structures.geometry import Geometry
from ....utils.formatting import escape_control_characters
from ....utils.garbage_collection import pause_garbage_collection
from ...backend import Detector, Fingerprint
from ...fingerprint import get_package_versions
from ...model_file import ModelFile, get_min_score, get_model_format
from . import installation
from .loading import LoadedModel, load_model, read_input_size, validate_torchscript_support, wrap_load_errors
from .sandbox import find_owner, use_sandbox

if TYPE_CHECKING:
    from ultralytics import YOLO

    from .backend import BackendFactory, UltralyticsBackend
    from .predictor import PredictorWrapper

TASK_GEOMETRIES = {"detect": Geometry.BOX, "segment": Geometry.MASK, "obb": Geometry.OBB, "pose": Geometry.KEYPOINTS}
PACKAGES = ("pytest-detgate", "ultralytics", "torch", "torchvision", "numpy", "opencv-python", "opencv-python-headless")
UNPATCHED_OBB_MIN_SCORE = 0.01  # Ultralytics validates at this score, because its rotated NMS compares all pairs.
# These would write files, open windows, download data or change what is evaluated.
_RESERVED_ARGS = ("conf", "source", "stream", "model", "mode", "task", "data", "project", "name", "embed", "visualize")

type _SerializedFile = tuple[str, bool, dict[str, bytes]]  # Its name, `trusted`, and the content of each relative path.


class UltralyticsDetector:
    spot_check_count = 0

    def __init__(self, model: ModelFile | YOLO, settings: Settings) -> None:
        self._model, self._settings, self._min_score = model, settings, get_min_score(model, settings)
        self._arguments = _build_predict_arguments(settings) | {"conf": self._min_score}
        self._backend_factory: BackendFactory | None = None
        path = model.path if isinstance(model, ModelFile) else model.ckpt_path or model.cfg
        self.label = escape_control_characters(Path(str(path)).name)

    @property
    def needs_loading(self) -> bool:
        return self._backend_factory is None

    def compute_fingerprint(self) -> Fingerprint | None:
        if not isinstance(self._model, ModelFile) or installation.is_patched():
            return None
        runtime = get_model_format(self.label).package
        return {
            "content": self._content_hash,
            "code": installation.compute_code_hash(),
            "settings": {**self._arguments, "geometry": self._settings.geometry},
            "versions": get_package_versions(*PACKAGES, *([runtime, f"{runtime}-gpu"] if runtime else [])),
        }

    def guess_input_size(self) -> tuple[int, int] | None:
        size = self._settings.imgsz
        if size is None:
            return read_input_size(self._model.path) if isinstance(self._model, ModelFile) else None
        return (size, size) if isinstance(size, int) else size

    @contextmanager
    def open_backend(self, image_count: int, worker_count: int) -> Iterator[UltralyticsBackend]:
        with ExitStack() as stack:
            with pause_garbage_collection():
                stack.enter_context(use_sandbox())
                self._backend_factory = self._backend_factory or self._create_backend_factory(worker_count)
                backend = stack.enter_context(self._backend_factory.open_backend(image_count, worker_count))
            yield backend

    @contextmanager
    def open_timed_call(self) -> Iterator[tuple[Callable[[ImageArray], object], str]]:
        with use_sandbox():
            wrapper = self._create_wrapper(self._settings.min_conf, stream_count=None)
            yield wrapper.predict, str(getattr(wrapper.predictor, "device", ""))

    def create_factory(self) -> Callable[[Path], Detector]:
        if installation.is_patched():
            raise DetgateError("Ultralytics is patched here, but not in the Dask workers. Remove detgate_scheduler.")
        model, code_hash = self._model, installation.compute_code_hash()
        if not isinstance(model, ModelFile):
            return partial(_restore_detector, _pickle_yolo(model), self._settings, code_hash)
        with self._ensure_file_unchanged():
            files = {path.relative_to(model.path.parent).as_posix(): path.read_bytes() for path in model.list_files()}
        return partial(_restore_detector, (model.path.name, model.trusted, files), self._settings, code_hash)

    @cached_property
    def _content_hash(self) -> str:
        return self._model.compute_content_hash()

    def _ensure_file_unchanged(self) -> AbstractContextManager[None]:
        """Raise if the files that are read in this context differ from the hash in the cache and the baseline."""
        return self._model.ensure_unchanged(self._content_hash) if isinstance(self._model, ModelFile) else nullcontext()

    @cached_property
    def _loaded_model(self) -> LoadedModel:
        """A YOLO that is separate from the object that tests receive, so that neither can modify the other."""
        from .predictor import copy_yolo

        if isinstance(self._model, ModelFile):
            with self._ensure_file_unchanged():
                loaded = load_model(self._model.path, self._model.trusted)
        else:
            validate_torchscript_support(self.label)
            with wrap_load_errors(self.label):
                loaded = LoadedModel(copy_yolo(self._model), runs_custom_code=True)
                loaded.yolo.model = copy.deepcopy(self._model.model)  # Some releases fuse the network in place.
        task, geometry = loaded.yolo.task, self._settings.geometry
        subject = f"{self.label} is a {task} model"
        if task not in TASK_GEOMETRIES:
            raise DetgateError(f"{subject}, not a detector. Use detect, segment, obb or pose weights.")
        if geometry not in (None, Geometry.BOX, TASK_GEOMETRIES[task]):
            raise DetgateError(f"{subject}, and cannot output {geometry}. Remove detgate_geometry.")
        return loaded

    def _create_wrapper(self, conf: float, stream_count: int | None) -> PredictorWrapper:
        from .predictor import PredictorWrapper, get_export_arguments

        user_yolo = None if isinstance(self._model, ModelFile) else self._model
        wrapper = PredictorWrapper(self._loaded_model.yolo, self._arguments | {"conf": conf}, stream_count, user_yolo)
        # Ultralytics reads an export only when it sets up the predictor.
        with self._ensure_file_unchanged() if wrapper.export_path else nullcontext(), wrap_load_errors(self.label):
            if wrapper.is_stock_model:  # Custom code must receive only real images, so the first one sets it up.
                wrapper.setup_predictor()
                if export_arguments := get_export_arguments(wrapper, self.label):
                    wrapper.arguments |= export_arguments
                    wrapper.setup_predictor()
        return wrapper

    def _create_backend_factory(self, worker_count: int) -> BackendFactory:
        from .backend import BackendFactory
        from .postprocessing import NMS_CLASS
        from .predictor import describe_model

        yolo, runs_custom_code = self._loaded_model
        is_nms_slow = yolo.task == "obb" and not find_owner(NMS_CLASS, "fast_nms")
        nms_min_score = min(UNPATCHED_OBB_MIN_SCORE, self._settings.min_conf) if is_nms_slow else 0
        wrapper = self._create_wrapper(max(self._min_score, nms_min_score), worker_count)
        geometry = self._settings.geometry or TASK_GEOMETRIES[yolo.task]
        describe = partial(describe_model, wrapper, self.label, self._arguments, geometry, not runs_custom_code)
        return BackendFactory(wrapper, self._settings, describe)


def _build_predict_arguments(settings: Settings) -> dict[str, object]:
    arguments: dict[str, object] = {}
    for setting_name, argument, value in settings.list_predict_settings():
        if argument in _RESERVED_ARGS or argument.startswith(("save", "show", "verbose")):
            hint = "Set detgate_conf instead." if argument == "conf" else "Remove it."
            raise DetgateError(f"detgate_predict_args cannot set {argument}. {hint}")
        if argument in arguments:
            raise DetgateError(f"{argument} is set in both detgate_predict_args and detgate_{setting_name}. Keep one.")
        arguments[argument] = list(value) if isinstance(value, tuple) else value
    return arguments


def _pickle_yolo(yolo: YOLO) -> bytes:
    import cloudpickle

    from .predictor import STOCK_PREDICTORS, copy_yolo, is_stock_instance

    clone = copy_yolo(yolo)
    if is_stock_instance(clone.predictor, STOCK_PREDICTORS):
        clone.predictor = None  # A predictor cannot be pickled, and predict() rebuilds a stock one.
    return bytes(cloudpickle.dumps((clone, clone.predictor)))  # Recent releases would omit a custom one silently.


def _restore_detector(model: bytes | _SerializedFile, settings: Settings, code_hash: str, directory: Path) -> Detector:
    if installation.compute_code_hash() != code_hash:
        raise DetgateError("A Dask worker's Ultralytics source differs from this machine's. Install the same release.")
    if isinstance(model, bytes):
        with use_sandbox():  # Unpickling imports Ultralytics, which Dask itself would do outside the sandbox.
            yolo, predictor = pickle.loads(model)
            yolo.predictor = predictor
            return UltralyticsDetector(yolo, settings)
    name, trusted, files = model
    for relative_path, content in files.items():
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (directory / relative_path).write_bytes(content)
    return UltralyticsDetector(ModelFile(directory / name, trusted), settings)
