"""The forward passes of the optimized path: the choice of runtime, streams and batch size, and the ONNX export.

On a CPU, single-threaded streams are faster than intra-op threads.
"""

import copy
import io
import math
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ....errors import DetgateError
from ....settings import Settings
from ...model_file import get_model_format
from . import runtimes
from .postprocessing import TensorFunction
from .predictor import NetworkOutput, PredictorWrapper
from .sandbox import MODEL_LOAD_LOCK, PatchStack

MIN_PIXELS_FOR_EXPORT = 120 * 320 * 320  # The total input pixels at which an export saves as much time as it takes.
# Input pixels x parameters. torch holds the GIL between layers, so streams with less work slow each other down.
MIN_WORK_PER_TORCH_STREAM = 320 * 320 * 500_000
GPU_BATCH_PIXELS = 16 * 640 * 640
ONNX_MODULES = ("onnx", "onnxruntime")


@dataclass(frozen=True, eq=False)
class ForwardPass:
    engine: str
    run: Callable[[list[Tensor]], list[NetworkOutput]]  # Each input is a batch of one, and all have the same shape.
    verification_count: int = 1  # The number of images of each input shape that are compared with predict().


class ExecutionPlan(NamedTuple):
    forward_passes: Sequence[ForwardPass] = ()  # Fastest first. Without any, `predict()` runs.
    stream_count: int = 1
    batch_size: int = 1


def validate_engine(wrapper: PredictorWrapper, engine: str) -> None:
    if engine != "onnx" or wrapper.is_onnx:
        return
    if wrapper.is_on_accelerator:
        raise DetgateError("detgate_engine=onnx runs on the CPU. Set detgate_device=cpu, or detgate_engine=auto.")
    if wrapper.export_path:
        runtime = _get_runtime_name(wrapper)
        raise DetgateError(f"detgate_engine=onnx needs .pt or .onnx weights, but got {runtime}. Set it to auto.")
    if not all(map(find_spec, ONNX_MODULES)):
        raise DetgateError("detgate_engine=onnx needs the `fast` extra. Run `pip install onnx onnxruntime`.")


class ExecutionPlanner:
    """A factory of plans that share one export. The constructor raises if an Ultralytics internal is missing."""

    def __init__(self, wrapper: PredictorWrapper, settings: Settings) -> None:
        self._wrapper, self._settings = wrapper, settings
        self._input_pixels, self._augment = math.prod(wrapper.predictor.imgsz), wrapper.predictor.args.augment
        self._uses_onnx = settings.engine == "onnx"
        inference, runtime = copy.copy(wrapper.predictor).inference, _get_runtime_name(wrapper)
        self._native_pass = ForwardPass(runtime, partial(_run_individually, inference))
        self._batched_pass = ForwardPass(f"{runtime} on {wrapper.auto_backend.device}", partial(_run_batch, inference))
        # A head caches the anchors of its last input, so each thread needs its own clone of the network.
        is_torch_on_cpu = not wrapper.export_path and not wrapper.is_on_accelerator
        self._network = clone_network(wrapper.auto_backend.model) if is_torch_on_cpu else None

    def create_plan(self, image_count: int, worker_count: int) -> ExecutionPlan:
        if self._wrapper.is_on_accelerator:
            batch_size = 1 if self._wrapper.export_path else min(max(GPU_BATCH_PIXELS // self._input_pixels, 1), 32)
            return ExecutionPlan([self._batched_pass], batch_size=batch_size)
        if self._network is None:
            supports_streams = runtimes.supports_streams(self._wrapper.auto_backend)
            return ExecutionPlan([self._native_pass], worker_count if supports_streams else 1)
        is_export_worthwhile = image_count * self._input_pixels >= MIN_PIXELS_FOR_EXPORT
        if self._settings.engine == "auto" and is_export_worthwhile and all(map(find_spec, ONNX_MODULES)):
            self._uses_onnx = True
        if self._uses_onnx and not self._augment:
            return ExecutionPlan(self._onnx_and_torch_passes, worker_count)
        if not self._settings.workers:
            work = self._input_pixels * sum(parameter.numel() for parameter in self._network.parameters())
            worker_count = min(worker_count, max(work // MIN_WORK_PER_TORCH_STREAM, 6))
        return ExecutionPlan([self._torch_pass], worker_count)

    @cached_property
    def _torch_pass(self) -> ForwardPass:
        local = threading.local()

        def run_network(tensor: Tensor) -> NetworkOutput:
            if not hasattr(local, "network"):
                local.network = clone_network(self._network)
            return local.network(tensor, augment=self._augment)

        return ForwardPass("torch", partial(_run_individually, run_network))

    @cached_property
    def _onnx_and_torch_passes(self) -> list[ForwardPass]:
        try:
            forward = create_onnx_forward(clone_network(self._network), self._wrapper.channel_count)
        except Exception as error:  # Custom layers fail to export in many ways, and torch can still run them.
            engine = f"torch (not ONNX Runtime: the export failed with {type(error).__name__})"
            return [ForwardPass(engine, self._torch_pass.run)]
        onnx_pass = ForwardPass("ONNX Runtime", partial(_run_individually, forward), verification_count=2)
        return [onnx_pass, self._torch_pass]


def clone_network(network: nn.Module) -> nn.Module:
    """Return a deep copy that shares the parameters and buffers of `network`."""
    return copy.deepcopy(network, {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())})


def create_onnx_forward(network: nn.Module, channel_count: int) -> Callable[[Tensor], NetworkOutput]:
    """Return a function that runs `network` in ONNX Runtime. The export modifies `network`."""
    # torch's exporter has global state. It also records the call stack for each layer, and a new thread's is short.
    with MODEL_LOAD_LOCK, ThreadPoolExecutor(1) as executor:
        graph = executor.submit(_export_graph, network, channel_count).result()
        options = runtimes.create_stream_options()
        session = import_module("onnxruntime").InferenceSession(graph, options, providers=runtimes.CPU_PROVIDERS)

    def run_session(tensor: Tensor) -> NetworkOutput:
        outputs = [torch.from_numpy(output) for output in session.run(None, {"images": tensor.numpy()})]
        return outputs[0] if len(outputs) == 1 else outputs

    return run_session


def _run_individually(forward: Callable[[Tensor], NetworkOutput], tensors: list[Tensor]) -> list[NetworkOutput]:
    return [forward(tensor) for tensor in tensors]


def _run_batch(forward: Callable[[Tensor], NetworkOutput], tensors: list[Tensor]) -> list[NetworkOutput]:
    output = forward(torch.cat(tensors))
    return [_slice_output(output, index) for index in range(len(tensors))]


def _slice_output(output: NetworkOutput, index: int) -> NetworkOutput:
    if isinstance(output, list | tuple):
        return type(output)(_slice_output(item, index) for item in output)
    return output[index : index + 1] if isinstance(output, Tensor) else None


def _get_runtime_name(wrapper: PredictorWrapper) -> str:
    if wrapper.export_path is None:
        return "torch"
    fallback = str(getattr(wrapper.auto_backend, "format", "its own runtime"))
    return get_model_format(wrapper.export_path).runtime_name or fallback


def _export_graph(network: nn.Module, channel_count: int) -> bytes:
    """Return the serialized graph. Ultralytics' exporter is not used, because it writes next to the weights."""
    head = network.model[-1]
    head.export, head.dynamic, head.format = True, True, "onnx"
    _split_c2f_convolutions(network)
    # A small input traces quickly, but an NMS-free head needs more anchors than the detections that it keeps.
    side = int(network.stride.max()) * (8 if getattr(head, "end2end", True) else 2)
    graph = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), PatchStack() as patches:
        _patch_exporter(patches)
        patches.enter_context(_DecomposedSoftmaxMode())
        inputs = (torch.zeros(1, channel_count, side, side),)
        options = {"input_names": ["images"], "dynamic_axes": {"images": {2: "height", 3: "width"}}}
        torch.onnx.export(network, inputs, graph, dynamo=False, opset_version=18, **options)
    return graph.getvalue()


def _patch_exporter(patches: PatchStack) -> None:
    import_module("torch.onnx.utils")
    # The last step adds custom operators. There are none, and its import of onnx takes longer than the export.
    for name, module in list(sys.modules.items()):
        is_proto_utils = name.startswith("torch.onnx") and name.endswith(".onnx_proto_utils")
        if is_proto_utils and "_add_onnxscript_fn" in vars(module):
            patches.set_attribute(module, "_add_onnxscript_fn", lambda graph, opsets: graph)
    if "_jit_onnx_log" in vars(torch._C):  # A failed export prints its whole graph.
        patches.set_attribute(torch._C, "_jit_onnx_log", lambda *args: None)


def _split_c2f_convolutions(network: nn.Module) -> None:
    """Split the convolution whose output a C2f block chunks, for which ONNX Runtime would reorder the tensor twice."""
    from ultralytics.nn.modules import C2f

    for block in list(network.modules()):
        if getattr(block.forward, "__func__", None) is C2f.forward:
            child_types = {name: type(child) for name, child in block.cv1.named_children()}
            if child_types == {"conv": nn.Conv2d, "act": nn.SiLU} and block.cv1.conv.groups == 1:
                block.cv1 = _SplitConvolution(block.cv1)  # Its output channels are independent.


class _ChunkedOutput(NamedTuple):
    first: Tensor
    second: Tensor

    def chunk(self, chunks: int, dim: int) -> Self:
        return self


class _SplitConvolution(nn.Module):  # type: ignore[misc]
    """Two convolutions that each compute half of the output channels of a fused `layer`, with identical sums."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.halves = nn.ModuleList([copy.deepcopy(layer), copy.deepcopy(layer)])
        for half, weight, bias in zip(self.halves, layer.conv.weight.chunk(2), layer.conv.bias.chunk(2), strict=True):
            half.conv.weight.data, half.conv.bias.data = weight.clone(), bias.clone()

    def forward(self, features: Tensor) -> _ChunkedOutput:
        return _ChunkedOutput(*(half(features) for half in self.halves))


class _DecomposedSoftmaxMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A rewrite of the box decoder's softmax over a short inner axis, which is slow as one ONNX Runtime operator."""

    def __torch_function__(
        self, func: TensorFunction, _: object, args: Sequence[Tensor] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if func is Tensor.softmax and args[1:] == (1,) and not kwargs:
            exponentials = (args[0] - args[0].amax(1, keepdim=True)).exp()
            return exponentials / exponentials.sum(1, keepdim=True)
        return func(*args, **(kwargs or {}))
