"""Patches that keep NMS and masks fast at a minimum score of 0.001. Ultralytics' versions are designed for few boxes.

A patch is skipped if its target is missing, which only costs time. Ultralytics 8.4.277 needs none of them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from . import installation
from .sandbox import PatchStack, SharedPatches, find_owner

NMS_CLASS = "ultralytics.utils.nms.TorchNMS"
NMS_BLOCK_SIZE = 256
NMS_CANDIDATE_BATCH_SIZE = 512
MASK_BATCH_SIZE = 16  # The masks of a batch share one call, and therefore one window size.
WINDOW_MARGIN = 2  # In prototype pixels: one for interpolation and one for rounding.

type TensorFunction = Callable[..., Tensor]


@SharedPatches
def patch_postprocessing(patches: PatchStack) -> None:
    """Replace rotated NMS and mask upsampling with equivalents that do less work."""
    if nms := find_owner(NMS_CLASS, "fast_nms"):
        patches.set_attribute(nms, "fast_nms", staticmethod(_wrap_rotated_nms(nms.fast_nms)))
    if installation.is_unmodified_release() and (ops := find_owner("ultralytics.utils.ops", "process_mask")):
        patches.set_attribute(ops, "process_mask", _wrap_process_mask(ops.process_mask))


@SharedPatches
def use_nms_kernel(patches: PatchStack) -> None:
    if load_nms_kernel():
        nms = find_owner(NMS_CLASS, "nms")
        patches.set_attribute(nms, "nms", staticmethod(_wrap_nms(nms.nms)))


def load_nms_kernel() -> bool:
    """Load the NMS kernel that `predict()` uses without the slow import of torchvision. Return whether it is usable."""
    if not find_owner(NMS_CLASS, "nms"):
        return False
    spec = None if hasattr(torch.ops.torchvision, "nms") else find_spec("torchvision")
    for library in Path(str(spec.origin)).parent.glob("_C*") if spec else ():
        with suppress(OSError):
            torch.ops.load_library(library)
    return hasattr(torch.ops.torchvision, "nms")


def _wrap_nms(original: TensorFunction) -> TensorFunction:
    def nms(boxes: Tensor, scores: Tensor, *args: object, **kwargs: object) -> Tensor:
        if boxes.device.type != "cpu" or len(args) != 1 or kwargs:  # Some devices, such as XPU, have no kernel.
            return original(boxes, scores, *args, **kwargs)
        return torch.ops.torchvision.nms(boxes, scores, *args)

    return nms


def _wrap_rotated_nms(original: TensorFunction) -> TensorFunction:
    """Return a blockwise `original`, which compares all pairs at once and drops any box that a better one overlaps."""

    def fast_nms(boxes: Tensor, scores: Tensor, *args: float, **kwargs: TensorFunction) -> Tensor:
        is_rotated = boxes.shape[1:] == (5,) and len(args) == 1 and kwargs.keys() == {"iou_func"}
        if not is_rotated or len(boxes) <= NMS_BLOCK_SIZE:
            return original(boxes, scores, *args, **kwargs)
        order = torch.argsort(scores, descending=True)
        sorted_boxes = boxes[order]
        kept = _find_unsuppressed(sorted_boxes, args[0], kwargs["iou_func"])
        # The result for the top boxes does not depend on the others, so `original` can verify it.
        descending_scores = torch.linspace(1, 0.5, NMS_BLOCK_SIZE, device=boxes.device)
        expected = original(sorted_boxes[:NMS_BLOCK_SIZE], descending_scores, *args, **kwargs)
        if not torch.equal(kept[kept < NMS_BLOCK_SIZE], expected):
            return original(boxes, scores, *args, **kwargs)
        return order[kept]

    return fast_nms


def _find_unsuppressed(boxes: Tensor, threshold: float, compute_iou: TensorFunction) -> Tensor:
    """Return the indices of the `boxes` (x, y, width, height, angle) that no earlier box overlaps."""
    # The overlap is 1 - sqrt(1 - exp(-B)), where B is the Bhattacharyya distance of two Gaussians whose variances are
    # side² / 12. For centers d apart and longer sides a and b, B is at least 3 d² / (a + b)². This limits the radius in
    # which a box can overlap another by `threshold` to a multiple of its longer side.
    radius_factor = math.sqrt(-math.log(1 - (1 - threshold) ** 2) / 3) if threshold > 0 else math.inf
    centers = boxes[:, :2].float()
    radii = boxes[:, 2:4].float().abs().amax(dim=1, keepdim=True) * radius_factor + 1
    low, high = centers - radii, centers + radii
    kept = []
    for block in _partition_boxes(torch.arange(len(boxes), device=boxes.device), centers):
        is_near = ((high >= low[block].amin(dim=0)) & (low <= high[block].amax(dim=0))).all(dim=1)
        for candidates in is_near[: block.max()].nonzero()[:, 0].split(NMS_CANDIDATE_BATCH_SIZE):
            overlaps = compute_iou(boxes[candidates], boxes[block]) > threshold
            block = block[~(overlaps & (candidates[:, None] < block)).any(dim=0)]
        kept.append(block)
    return torch.cat(kept).sort().values


def _partition_boxes(indices: Tensor, centers: Tensor) -> Iterator[Tensor]:
    """Split `indices` recursively along the longer extent of their `centers`, into blocks of up to `NMS_BLOCK_SIZE`."""
    if len(indices) <= NMS_BLOCK_SIZE:
        yield indices
        return
    points = centers[indices]
    axis = (points.amax(dim=0) - points.amin(dim=0)).argmax()
    for half in indices[points[:, axis].argsort()].chunk(2):
        yield from _partition_boxes(half, centers)


def _wrap_process_mask(original: TensorFunction) -> TensorFunction:
    """Return a windowed `original`, which upsamples each mask to the whole input and then crops it to its box."""
    is_verified = cache(partial(_verify_windowed_masks, original))

    def process_mask(
        protos: Tensor, weights: Tensor, boxes: Tensor, shape: Sequence[int], *args: object, **kwargs: object
    ) -> Tensor:
        scale = shape[0] // protos.shape[1]
        is_integer_scale = tuple(shape) == (scale * protos.shape[1], scale * protos.shape[2])
        is_supported = is_integer_scale and not args and kwargs == {"upsample": True} and protos.device.type == "cpu"
        if is_supported and math.isfinite(protos.sum() + weights.sum() + boxes.sum()) and is_verified():
            return _process_windows(original, protos, weights, boxes, scale)
        return original(protos, weights, boxes, shape, *args, **kwargs)

    return process_mask


def _process_windows(original: TensorFunction, protos: Tensor, weights: Tensor, boxes: Tensor, scale: int) -> Tensor:
    _, height, width = protos.shape
    corners, proto_size = boxes.float().numpy(force=True) / scale, np.array([width, height])
    starts = (np.floor(corners[:, :2]) - WINDOW_MARGIN).clip(0, proto_size - 1).astype(int)
    sizes = (np.ceil(corners[:, 2:]) + WINDOW_MARGIN).clip(starts + 1, proto_size).astype(int) - starts
    logits = (weights @ protos.float().flatten(1)).view(-1, height, width).numpy(force=True)
    masks = np.zeros((len(boxes), height * scale, width * scale), np.uint8)  # Zeros take no memory until written.
    size_order = np.argsort(sizes.max(axis=1))
    for start in range(0, len(boxes), MASK_BATCH_SIZE):
        rows = size_order[start : start + MASK_BATCH_SIZE]
        w, h = sizes[rows].max(axis=0).tolist()
        origins = np.minimum(starts[rows], proto_size - [w, h])
        windows = np.stack([logits[row, y : y + h, x : x + w] for row, (x, y) in zip(rows, origins, strict=True)])
        window_boxes = boxes[rows] - boxes.new_tensor(np.tile(origins, 2) * scale)
        # With identity weights, each window is the only prototype of its mask.
        window_protos, identity = torch.from_numpy(windows), torch.eye(len(rows))
        window_masks = original(window_protos, identity, window_boxes, (h * scale, w * scale), upsample=True).numpy()
        for row, (x, y), mask in zip(rows, origins * scale, window_masks, strict=True):
            masks[row, y : y + h * scale, x : x + w * scale] = mask
    return torch.from_numpy(masks)


def _verify_windowed_masks(original: TensorFunction) -> bool:
    """Compare with `original` on many boxes, some out of bounds. Some releases crop small batches differently."""
    rng = torch.Generator().manual_seed(0)
    # Sums of integers do not depend on the order of addition.
    protos, weights = (torch.randint(-9, 10, shape, generator=rng).float() for shape in ((8, 12, 16), (64, 8)))
    corners = torch.rand(64, 2, generator=rng) * 60 - 8
    boxes = torch.cat([corners, corners + torch.rand(64, 2, generator=rng) * 30], dim=1)
    expected = original(protos, weights, boxes, (48, 64), upsample=True)
    actual = _process_windows(original, protos, weights, boxes, 4)
    return actual.dtype == expected.dtype and bool(torch.equal(actual, expected))
