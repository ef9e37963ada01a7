import cv2
import numpy as np
import pytest
from pycocotools import mask as rle

from pytest_detgate.inference.letterbox import encode_result_masks, unletterbox_mask


@pytest.mark.parametrize("size", [(1080, 1920), (750, 1000), (333, 517), (40, 64), (100, 161)])
def test_unletterbox_mask_equals_resizing_the_whole_mask(size):
    rng, height = np.random.default_rng(0), round(size[0] * 160 / size[1])
    for top, left, rows, columns in [(0, 0, 0, 0), (0, 0, 999, 999), (0, 50, 999, 9), *rng.integers(0, 90, (6, 4))]:
        unpadded = np.zeros((height, 160), np.uint8)
        window = unpadded[top : top + rows, left : left + columns]
        window[:] = rng.random(window.shape) < (1 if rows == 999 else 0.7)
        expected = rle.encode(np.asfortranarray(cv2.resize(unpadded.T * 255, size).T > 127, np.uint8))
        mask = unletterbox_mask(np.pad(unpadded, ((6, 7), (0, 0))), size)
        assert rle.decode(mask).sum() == pytest.approx(rle.area(expected), rel=1e-4)
        assert (rle.decode(mask) != rle.decode(expected)).mean() < 1e-5


@pytest.mark.torch
def test_encode_result_masks_with_box_local_masks_equals_dense_masks():
    import torch
    from ultralytics.engine.results import Masks
    from ultralytics.utils import ops

    if not hasattr(ops, "process_mask_local"):
        pytest.skip("this Ultralytics has no box-local masks")
    torch.manual_seed(0)
    size, corners = (300, 500), torch.rand(20, 2) * 400 - 20
    edge_cases = torch.tensor([[0, 0, 500, 300], [10, 0, 30, 300], [50, 50, 50, 80], [490, 290, 600, 400]])
    boxes = torch.cat([torch.cat([corners, corners + torch.rand(20, 2) * 150], dim=1), edge_cases])
    rois, crops, _ = ops.process_mask_local(torch.randn(8, 24, 40), torch.randn(len(boxes), 8), boxes, size)
    masks = Masks((rois, crops, size), size)
    actual = encode_result_masks(masks, size)
    assert "data" not in vars(masks)
    assert masks.data.any()
    assert actual == encode_result_masks(Masks(masks.data, size), size)
