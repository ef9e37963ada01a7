"""The patches of Ultralytics' postprocessing return the same results as the originals, with less work."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import ultralytics
from packaging.version import Version
from ultralytics.utils import ops
from ultralytics.utils.metrics import batch_probiou
from ultralytics.utils.nms import TorchNMS

from pytest_detgate.inference.backends.ultralytics import postprocessing

pytestmark = pytest.mark.torch


def generate_rotated_boxes(seed, object_count, cluster_size, side):
    """Return boxes and scores: clusters of near-duplicates of many sizes and aspect ratios, with tied scores."""
    rng = np.random.default_rng(seed)
    sizes = np.exp(rng.uniform(0, rng.choice([3, 6]), (object_count, 2)))
    boxes = np.hstack([rng.uniform(0, side, (object_count, 2)), sizes, rng.uniform(-1, 3, (object_count, 1))]).repeat(
        cluster_size, 0
    )
    boxes[:, :4] += rng.normal(0, 0.1, (len(boxes), 4)) * boxes[:, [2, 3, 2, 3]]
    return torch.tensor(boxes).float(), torch.tensor(rng.integers(1, 500, len(boxes)) / 500).float()


@pytest.mark.parametrize("seed", range(8))
def test_rotated_nms_patch_keeps_the_same_boxes(seed):
    boxes, scores = generate_rotated_boxes(seed, 150, 8, 300)
    threshold = [0.7, 0.45, 0.1, 0.9][seed % 4]
    expected = TorchNMS.fast_nms(boxes, scores, threshold, iou_func=batch_probiou)
    with postprocessing.patch_postprocessing():
        assert torch.equal(TorchNMS.fast_nms(boxes, scores, threshold, iou_func=batch_probiou), expected)
    assert 0 < len(expected) < len(boxes)


def test_rotated_nms_patch_on_many_boxes_compares_few_pairs():
    boxes, scores = generate_rotated_boxes(1, 2000, 10, 1024)
    pair_counts = []

    def count_pairs(a, b):
        pair_counts.append(len(a) * len(b))
        return batch_probiou(a, b)

    with postprocessing.patch_postprocessing():
        TorchNMS.fast_nms(boxes, scores, 0.7, iou_func=count_pairs)
    assert max(pair_counts) <= 512 * 256
    assert sum(pair_counts) < len(boxes) ** 2 / 10


def test_nms_kernel_on_other_device_calls_the_original():
    xpu_boxes = SimpleNamespace(device=SimpleNamespace(type="xpu"))
    assert postprocessing._wrap_nms(lambda *args: "the original")(xpu_boxes, None, 0.5) == "the original"


def test_verify_windowed_masks_accepts_only_equal_output():
    def process_mask_by_count(protos, weights, boxes, shape, upsample):
        return torch.full((len(boxes), *shape), len(boxes) > 1, dtype=torch.uint8)

    assert not postprocessing._verify_windowed_masks(process_mask_by_count)
    if Version(ultralytics.__version__) >= Version("8.4.190"):
        assert postprocessing._verify_windowed_masks(ops.process_mask)


@pytest.mark.parametrize(("count", "max_side"), [(1, 60), (16, 5), (17, 300), (40, 60), (300, 30)])
@pytest.mark.parametrize("has_nan", [False, True])
def test_process_mask_patch_equals_the_original(count, max_side, has_nan):
    torch.manual_seed(0)
    protos, weights, corners = torch.randn(32, 24, 40), torch.randn(count, 32), torch.rand(count, 2) * 120 - 10
    boxes = torch.cat([corners, corners + torch.rand(count, 2) * max_side], dim=1)
    if has_nan:  # A NaN in one mask must not affect the others in its batch.
        weights, boxes = torch.cat([weights, torch.full((1, 32), torch.nan)]), torch.cat([boxes, boxes[:1]])
    expected = ops.process_mask(protos, weights, boxes, (96, 160), upsample=True)
    with postprocessing.patch_postprocessing():
        masks = ops.process_mask(protos, weights, boxes, (96, 160), upsample=True)
    assert (masks != expected).sum() <= 2 < expected.sum()
