"""Tiled inference with SAHI and supervision, on a mosaic whose objects are too small for a single pass."""

import cv2
import numpy as np
import pytest
import supervision
from sahi import AutoDetectionModel
from sahi.predict import get_sliced_prediction
from sahi.prediction import ObjectPrediction, PredictionResult
from ultralytics import YOLO

from pytest_detgate import evaluate, load_dataset
from tests.support.datasets import CLASS_NAMES, DETECTIONS, TRAYS_DATA, TRAYS_WEIGHTS, write_file
from tests.support.oracles import count_matches

pytestmark = pytest.mark.torch

TILE_SIZE = 320


@pytest.fixture(scope="module", params=["screws", "trays"])
def mosaic(request, tmp_path_factory):
    """Weights, and a dataset of one image made of 3 x 3 photos."""
    weights, source = TRAYS_WEIGHTS, TRAYS_DATA
    if request.param == "screws":
        screws = request.getfixturevalue("screws")
        weights, source = screws / "yolo11n-screws.pt", screws / "data.yaml"
    root, dataset, rows = tmp_path_factory.mktemp("mosaic"), load_dataset(source), []
    canvas = np.full((3 * TILE_SIZE, 3 * TILE_SIZE, 3), 114, np.uint8)
    for index, sample in enumerate(dataset[:9]):
        image, corner = sample.image(), np.array([index % 3, index // 3]) * TILE_SIZE
        scale = TILE_SIZE / max(image.shape)
        tile = cv2.resize(image, None, fx=scale, fy=scale)
        canvas[corner[1] :, corner[0] :][: tile.shape[0], : tile.shape[1]] = tile
        for cls, box in zip(sample.classes, sample.boxes * scale, strict=True):
            rows.append(
                [cls, *((box[:2] + box[2:]) / 2 + corner) / (3 * TILE_SIZE), *(box[2:] - box[:2]) / (3 * TILE_SIZE)]
            )
    write_file(root / "images/val/mosaic.png", cv2.imencode(".png", canvas)[1].tobytes())
    write_file(root / "labels/val/mosaic.txt", "\n".join(" ".join(map(str, row)) for row in rows))
    return weights, load_dataset(write_file(root / "data.yaml", f"val: images/val\nnames: {dataset.names}"))


def assert_matches_tiler(report, detections, weights, dataset):
    """Compare `report` with the `detections` that the tiler itself returned."""
    labels = list(zip(dataset[0].classes, dataset[0].boxes, strict=True))
    assert report.counts() == count_matches([row for row in detections if row[1] > 0.25], labels)
    assert report.recall() > 0.7 > evaluate(weights, dataset).recall()


def test_sahi_sliced_mosaic_matches_its_own_output(mosaic):
    weights, dataset = mosaic
    model = AutoDetectionModel.from_pretrained(
        "ultralytics", str(weights), confidence_threshold=0.2, image_size=TILE_SIZE
    )
    results = []

    def detect(image):
        options = {"overlap_height_ratio": 0, "overlap_width_ratio": 0, "perform_standard_pred": False, "verbose": 0}
        results.append(
            get_sliced_prediction(image[..., ::-1], model, slice_height=TILE_SIZE, slice_width=TILE_SIZE, **options)
        )
        return results[-1]

    report = evaluate(detect, dataset)
    detections = [
        (item.category.id, item.score.value, item.bbox.to_xyxy()) for item in results[0].object_prediction_list
    ]
    assert_matches_tiler(report, detections, weights, dataset)


def test_supervision_sliced_mosaic_matches_its_own_output(mosaic):
    weights, dataset = mosaic
    model = YOLO(weights)
    slicer = supervision.InferenceSlicer(
        lambda tile: supervision.Detections.from_ultralytics(model(tile, verbose=False)[0]),
        slice_wh=TILE_SIZE,
        overlap_wh=0,
    )
    detections = slicer(dataset[0].image())
    assert_matches_tiler(
        evaluate(slicer, dataset),
        list(zip(detections.class_id, detections.confidence, detections.xyxy, strict=True)),
        weights,
        dataset,
    )


@pytest.mark.parametrize("has_names", [True, False])
def test_sahi_classes_by_name_or_id_give_same_counts(data, has_names):
    def detect(image):
        objects = [
            ObjectPrediction(
                list(box), 9 if has_names else CLASS_NAMES.index(name), name if has_names else None, score=score
            )
            for name, score, box in DETECTIONS[image[0, 0, 0]]
        ]
        return PredictionResult(objects, image)

    assert evaluate(detect, data).counts() == (5, 2, 2)


@pytest.mark.parametrize("geometry", ["mask", "obb"])
def test_sahi_polygon_output_matches_shape_labels(data, geometry):
    for label in data.parent.rglob("*.txt"):
        label.write_text("0 0.25 0.1 0.45 0.5 0.25 0.9 0.05 0.5")
    diamond = ObjectPrediction(
        [10, 10, 90, 90], 0, "bolt", [[50, 10, 90, 50, 50, 90, 10, 50]], 0.9, full_shape=[100, 200]
    )
    report = evaluate(lambda image: PredictionResult([diamond], image), data, geometry=geometry)
    assert report.counts(iou=0.9) == (4, 0, 0)
