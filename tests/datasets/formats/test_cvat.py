import numpy as np

from pytest_detgate import evaluate, load_dataset
from tests.support.datasets import write_file, write_image
from tests.support.label_formats import CVAT_DOCUMENT


def test_cvat_subset_with_rotated_box_gives_corners(tmp_path):
    write_image(tmp_path / "images/Validation/a.png")
    dataset = load_dataset(write_file(tmp_path / "annotations.xml", CVAT_DOCUMENT))
    assert (len(dataset), dataset.names, dataset[0].classes.tolist()) == (1, ["nut", "bolt"], [1, 0])
    np.testing.assert_allclose(dataset[0].boxes, [[20, 10, 40, 50], [1, 2, 9, 9]])
    detections = [("bolt", 1, [(20, 10), (40, 10), (40, 50), (20, 50)])]
    assert evaluate(lambda image: detections, dataset, geometry="obb", match_iou=0.999).counts("bolt") == (1, 0, 0)
