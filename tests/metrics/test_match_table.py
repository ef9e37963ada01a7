"""AP and IoU against pycocotools, Shapely and published values, and the memo of the match table."""

import json
import weakref

import numpy as np
import pytest
import shapely
from pycocotools import mask as rle

from pytest_detgate import evaluate
from pytest_detgate.metrics.match_table import LRUMemo
from pytest_detgate.structures.columns import Detections, Labels
from pytest_detgate.structures.geometry import Geometry
from pytest_detgate.structures.geometry.rotated import RotatedIoU, rotate_box
from pytest_detgate.structures.geometry.shapes import get_shape_codec
from tests.support.datasets import write_coco_files, write_file, write_random_coco
from tests.support.oracles import compute_pycocotools_precision

pytestmark = pytest.mark.filterwarnings("ignore:Mean of empty slice")


def assert_ap_equals_pycocotools(files, geometry="box", iou_type="bbox", sizes=(None, "small", "medium", "large")):
    expected = compute_pycocotools_precision(*files, iou_type)
    report = evaluate(None, files[0], predictions=files[1], geometry=geometry)
    assert report.map() == pytest.approx(np.nanmean(expected[..., 0]), abs=1e-9)
    assert report.map(iou=0.75) == pytest.approx(np.nanmean(expected[5, ..., 0]), abs=1e-9)
    for index, size in enumerate(sizes):
        if not np.isnan(expected[..., index]).all():
            table = report.where(size=size).per_class
            np.testing.assert_allclose(table["map"], expected[..., index].mean(axis=(0, 1)), atol=1e-9, rtol=0)
            np.testing.assert_allclose(table["map50"], expected[0, ..., index].mean(axis=0), atol=1e-9, rtol=0)


@pytest.mark.parametrize("seed", range(40))
def test_map_boxes_with_crowds_ties_and_sizes_equals_pycocotools(seed, tmp_path):
    assert_ap_equals_pycocotools(write_random_coco(tmp_path, seed))


@pytest.mark.parametrize("seed", range(6))
def test_map_masks_equals_pycocotools(seed, tmp_path):
    labels_path, results_path = write_random_coco(tmp_path, seed)
    labels, results = json.loads(labels_path.read_text()), json.loads(results_path.read_text())
    for record in [*labels["annotations"], *results]:
        x, y, w, h = record["bbox"]
        record["segmentation"] = [[x, y, x + w, y + h / 4, x + w, y + h, x + w / 3, y + h]]
    for result in results:
        (mask,) = rle.frPyObjects(result["segmentation"], 300, 300)
        result["segmentation"] = mask | {"counts": mask["counts"].decode()}
        if seed % 2:
            del result["bbox"]
    files = write_file(labels_path, json.dumps(labels)), write_file(results_path, json.dumps(results))
    assert_ap_equals_pycocotools(files, "mask", "segm")


@pytest.mark.parametrize("seed", range(6))
def test_map_keypoints_equals_pycocotools(seed, tmp_path):
    rng, annotations, results = np.random.default_rng(seed), [], []
    for image_id in (1, 2, 3):
        for _ in range(6):
            points = rng.uniform(20, 20 + rng.uniform(40, 200), (17, 2))
            visibility = (rng.random(17) < rng.choice([0, 0.5, 1])) * 2
            keypoints = np.column_stack([points * (visibility[:, None] > 0), visibility]).ravel().tolist()
            ids = {"image_id": image_id, "category_id": 1}
            annotations.append(
                ids | {"keypoints": keypoints, "num_keypoints": int((visibility > 0).sum()), "bbox": [20, 20, 60, 60]}
                | {"area": rng.uniform(1100, 20_000), "iscrowd": int(rng.random() < 0.1)}
            )  # fmt: skip
            for sigma in (2, 6):
                predicted = np.column_stack([points + rng.normal(0, sigma, (17, 2)), np.ones(17)]).ravel().tolist()
                results.append(ids | {"keypoints": predicted, "score": rng.random()})
    files = write_coco_files(tmp_path, [1, 2, 3], annotations, results, class_count=1, side=300)
    assert_ap_equals_pycocotools(files, "keypoints", "keypoints", (None, "medium", "large"))


def test_rotated_iou_random_boxes_equals_shapely():
    rng, count = np.random.default_rng(0), 4000

    def generate_corners():
        # Integer coordinates and multiples of 45 degrees produce touching, identical and degenerate boxes.
        origins, sizes = rng.integers(0, 6, (count, 2)), rng.integers(0, 6, (count, 2))
        angles = np.where(rng.random(count) < 0.5, rng.integers(0, 8, count) * 45, rng.uniform(0, 360, count))
        boxes = np.hstack([origins, origins + sizes]).astype(float)
        corners = np.array([rotate_box(box, angle) for box, angle in zip(boxes, angles, strict=True)])
        return np.where(rng.random((count, 1, 1)) < 0.5, corners, corners[:, ::-1]).round(9) + 1000

    first, second, rows = generate_corners(), generate_corners(), np.arange(count)
    second[:50] = first[:50]
    codec = get_shape_codec(Geometry.OBB)
    detections = codec.attach(Detections.from_boxes(rows, rows, rows, np.zeros((count, 4))), first)
    labels = codec.attach(Labels.from_boxes(rows, rows, np.zeros((count, 4))), second)
    polygons = [shapely.convex_hull(shapely.multipoints(corners)) for corners in (first, second)]
    intersection = shapely.area(shapely.intersection(*polygons))
    union = shapely.area(polygons[0]) + shapely.area(polygons[1]) - intersection
    expected = np.divide(intersection, union, out=np.zeros(count), where=union > 1e-7)
    assert (expected > 0.1).sum() > 200
    np.testing.assert_allclose(RotatedIoU().compute(detections, rows, labels, rows), expected, atol=1e-7)


@pytest.mark.parametrize(
    ("iou_type", "geometry", "expected"),
    [
        ("bbox", "box", (0.504580698725, 0.696972724730, 0.585625720941, 0.519399694804, 0.501397898635)),
        ("segm", "mask", (0.319545275858, 0.562288397252, 0.387374031600, 0.310182724034, 0.326933907101)),
    ],
)
def test_map_coco_sample_equals_published_values(shared, iou_type, geometry, expected):
    directory = shared / "coco-val2014-100"
    results = directory / f"instances_val2014_fake{iou_type}100_results.json"
    report = evaluate(None, directory / "instances_val2014_100.json", predictions=results, geometry=geometry)
    by_size = [report.where(size=size).map() for size in ("small", "medium", "large")]
    assert (report.map(), report.map50(), *by_size) == pytest.approx(expected, abs=1e-10)


def test_map_coco_keypoints_equals_published_value(shared, tmp_path):
    results = json.loads((shared / "coco-keypoints/dt_dataset.json").read_text())
    top_results = write_file(tmp_path / "top.json", json.dumps(sorted(results, key=lambda row: -row["score"])[:20]))
    report = evaluate(None, shared / "coco-keypoints/gt_dataset.json", predictions=top_results, geometry="keypoints")
    assert report.map() == pytest.approx(0.5048844884488449, abs=1e-10)


def test_get_or_compute_when_full_frees_least_recently_used_value_first():
    memo = LRUMemo(2)
    first, second = (weakref.ref(memo.get_or_compute(key, lambda: np.zeros(1))) for key in "ab")
    assert memo.get_or_compute("a", lambda: None) is first()
    assert memo.get_or_compute("c", lambda: (first() is None, second() is None)) == (False, True)
