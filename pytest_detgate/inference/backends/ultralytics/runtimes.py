"""Configuration of torch, ONNX Runtime and OpenVINO for fp32 and single-threaded streams, through public APIs only."""

from __future__ import annotations

import threading
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

import torch

from .sandbox import MODEL_LOAD_LOCK, PatchStack, SharedPatches

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions
    from openvino import CompiledModel, Core, Model
    from ultralytics.nn.autobackend import AutoBackend

CPU_PROVIDERS = ["CPUExecutionProvider"]


@SharedPatches
def use_full_precision(patches: PatchStack) -> None:
    """Disable TF32, bfloat16 and cuDNN's benchmark mode, with which results depend on hardware and batch size."""
    backends, cudnn, mkldnn = torch.backends, torch.backends.cudnn, torch.backends.mkldnn
    patches.set_attribute(cudnn, "benchmark", False)
    # Keep the legacy TF32 flags readable for a model's own code: reading one raises `RuntimeError` if it disagrees with
    # the `fp32_precision` settings. A flag that already raises under the caller's settings is not changed.
    if backends.fp32_precision != "tf32":  # With "tf32", `cudnn.flags` raises on exit.
        with suppress(RuntimeError):
            patches.enter_context(cudnn.flags(cudnn.enabled, deterministic=cudnn.deterministic, allow_tf32=False))
    with suppress(RuntimeError):
        if (matmul_precision := torch.get_float32_matmul_precision()) != "highest":
            for matmul in (backends.cuda.matmul, mkldnn.matmul):  # The legacy setter overwrites both.
                patches.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            patches.callback(torch.set_float32_matmul_precision, matmul_precision)
            torch.set_float32_matmul_precision("highest")
    # Parents come first. A setting that inherits then reads "ieee", and keeps inheriting.
    operators = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    for setting in (backends, cudnn, mkldnn, *operators):
        if setting.fp32_precision != "ieee":
            patches.set_attribute(setting, "fp32_precision", "ieee")


def configure_runtime(export_path: str, stream_count: int, patches: PatchStack) -> None:
    """Configure the runtime for `stream_count` streams. Ultralytics must open `export_path` before `patches` exits."""
    patches.enter_context(MODEL_LOAD_LOCK)
    if export_path.lower().endswith(".onnx") and stream_count > 1:
        _patch_onnx_runtime(patches)
    elif "_openvino_model" in export_path.lower():
        _patch_openvino(stream_count, patches)


def supports_streams(auto_backend: AutoBackend) -> bool:
    """Return whether `auto_backend` uses a session or compiled model that this module created for several threads."""
    runtime = getattr(auto_backend, "session", None) or getattr(auto_backend, "ov_compiled_model", None)
    return getattr(runtime, "supports_streams", False)


def create_stream_options(options: SessionOptions | None = None) -> SessionOptions:
    """Return `options` for a session that computes in the calling thread, so that all streams can share it."""
    options = options or import_module("onnxruntime").SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return options


def _patch_onnx_runtime(patches: PatchStack) -> None:
    onnxruntime = import_module("onnxruntime")
    original = onnxruntime.InferenceSession

    def create_session(model: str | bytes, options: SessionOptions | None = None, **kwargs: object) -> InferenceSession:
        is_on_cpu = kwargs == {"providers": CPU_PROVIDERS}
        session = original(model, create_stream_options(options) if is_on_cpu else options, **kwargs)
        session.supports_streams = is_on_cpu
        return session

    patches.set_attribute(onnxruntime, "InferenceSession", create_session)


def _patch_openvino(stream_count: int, patches: PatchStack) -> None:
    openvino = import_module("openvino")
    original = openvino.Core.compile_model

    class ThreadLocalCompiledModel(openvino.CompiledModel):  # type: ignore[misc, name-defined]
        """A compiled model with one inference request for each thread."""

        supports_streams = True

        def __init__(self, compiled_model: CompiledModel) -> None:
            super().__init__(compiled_model)
            self._local, self._first_call_lock = threading.local(), threading.Lock()

        def __call__(self, inputs: object) -> object:
            if hasattr(self._local, "request"):
                return self._local.request.infer(inputs, share_inputs=True)
            # The first inference initializes C++ statics, on which two threads can deadlock with the GIL.
            with self._first_call_lock:
                self._local.request = self.create_infer_request()
                return self._local.request.infer(inputs, share_inputs=True)

    def compile_model(
        core: Core, model: Model, device_name: str = "AUTO", config: dict[str, object] | None = None
    ) -> CompiledModel:
        config = dict(config or {})
        if device_name == "AUTO" and core.available_devices == ["CPU"]:
            device_name = "CPU"
        if not device_name.startswith("NPU"):  # An NPU has no fp32.
            # The default is bfloat16 where the processor supports it, so gate results would depend on the machine.
            config["INFERENCE_PRECISION_HINT"] = "f32"
        if device_name != "CPU" or stream_count == 1:
            return original(core, model, device_name, config)
        config.update(PERFORMANCE_HINT="THROUGHPUT", NUM_STREAMS=str(stream_count), INFERENCE_NUM_THREADS=stream_count)
        return ThreadLocalCompiledModel(original(core, model, device_name, config))

    patches.set_attribute(openvino.Core, "compile_model", compile_model)
