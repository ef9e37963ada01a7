"""Real segment, rotated-box and pose models, overfitted until they detect objects, end to end."""

import json
import shutil

import cv2
import numpy as np
import pytest
import shapely
import torch
import yaml
from pycocotools import mask as rle
from pycocotools.cocoeval import Params
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.data import build_yolo_dataset
from ultralytics.nn import tasks
from ultralytics.utils import ops

from pytest_detgate import DetgateError, evaluate, load_dataset
from tests.support.oracles import count_matches, get_per_image_counts

pytestmark = pytest.mark.torch

TASKS = {
    "segment": ("coco8-seg", "yolov8n-seg.yaml", tasks.SegmentationModel, "mask"),
    "obb": ("dota8", "yolov8n-obb.yaml", tasks.OBBModel, "obb"),
    "pose": ("coco8-pose", "yolov8n-pose.yaml", tasks.PoseModel, "keypoints"),
}
STEP_COUNT, IMAGE_SIZE = 160, 160


@pytest.fixture(scope="module", params=[pytest.param(task, marks=pytest.mark.xdist_group(task)) for task in TASKS])
def overfitted(request, shared, tmp_path_factory):
    """The task, tiny weights that are overfitted on its dataset, and the dataset directory."""
    task, (name, config, network_class, _) = request.param, TASKS[request.param]
    root = shutil.copytree(shared / name, tmp_path_factory.mktemp(task) / name, copy_function=shutil.copyfile)
    for directory in root.rglob("*/"):
        directory.chmod(0o755)
    data = yaml.safe_load((root / f"{name}.yaml").read_text()) | {"channels": 3}
    for label in (
        (root / "labels/val").iterdir() if task == "obb" else ()
    ):  # Ultralytics drops files with corners outside 0 to 1.
        rows = np.loadtxt(label, ndmin=2)
        np.savetxt(label, np.column_stack([rows[:, 0], rows[:, 1:].clip(0, 1)]), "%g")
    # The loss must agree with the dataset, which in recent releases has no overlapping masks in "val" mode.
    settings = get_cfg(overrides={"task": task, "imgsz": IMAGE_SIZE, "overlap_mask": False})
    images = build_yolo_dataset(settings, str(root / "images/val"), 4, data, mode="val")
    batch = images.collate_fn([images[index] for index in range(len(images))])
    batch["img"] = batch["img"] / 255

    torch.manual_seed(0)
    layers = tasks.yaml_model_load(config) | {"scales": {"n": [0.33, 0.125, 1024]}}
    network = network_class(layers, nc=len(data["names"]), verbose=False)
    network.args, network.names = settings, data["names"]
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.3
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEP_COUNT)
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        network.loss(batch)[0].sum().backward()
        optimizer.step()
        schedule.step()
    network.criterion = network.args = None
    torch.save({"model": network.eval(), "train_args": {"task": task, "imgsz": IMAGE_SIZE}}, root / "tiny.pt")
    return task, root / "tiny.pt", shared / name


def get_masks(result, rows, size):
    predicted_shapes = (
        [] if result.masks is None else ops.scale_masks(result.masks.data[None].float(), size[::-1])[0] > 0.5
    )
    label_shapes = [
        rle.decode(rle.frPyObjects([(row.reshape(-1, 2) * size).ravel().tolist()], *size[::-1]))[..., 0] > 0
        for row in rows
    ]
    return [mask.numpy() for mask in predicted_shapes], label_shapes, lambda a, b: (a & b).sum() / (a | b).sum()


def get_polygons(result, rows, size):
    label_shapes = [shapely.Polygon(row.reshape(4, 2) * size) for row in rows]
    return list(shapely.polygons(result.obb.xyxyxyxy.numpy())), label_shapes, lambda a, b: (a & b).area / (a | b).area


def get_keypoints(result, rows, size):
    def compute_oks(points, row):
        keypoints = row[4:].reshape(17, 3)
        distance = ((points - keypoints[:, :2] * size) ** 2).sum(axis=1)
        scale = 2 * np.prod(row[2:4] * size) * 0.53 * (2 * Params("keypoints").kpt_oks_sigmas) ** 2
        return np.exp(-distance / scale)[keypoints[:, 2] > 0].mean()

    return list(result.keypoints.xy.numpy()), rows, compute_oks


def count_expected_matches(task, weights, root):
    """Return the counts of each image, computed without the plugin."""
    counts = []
    for path in sorted((root / "images/val").iterdir()):
        image = cv2.imread(str(path))
        result = YOLO(weights).predict(image, rect=False, verbose=False)[0]
        rows = [
            np.array(line.split(), float) for line in (root / f"labels/val/{path.stem}.txt").read_text().splitlines()
        ]
        get_shapes = {"segment": get_masks, "obb": get_polygons, "pose": get_keypoints}[task]
        predicted_shapes, label_shapes, similarity = get_shapes(result, [row[1:] for row in rows], image.shape[1::-1])
        boxes = result.obb if task == "obb" else result.boxes
        predictions = list(zip(boxes.cls.tolist(), boxes.conf.tolist(), predicted_shapes, strict=True))
        counts.append(
            count_matches(predictions, list(zip([row[0] for row in rows], label_shapes, strict=True)), 0.5, similarity)
        )
    return counts


def test_task_with_cache_baseline_and_html_equals_predict(overfitted, project):
    task, weights, root = overfitted
    (project.path / "conftest.py").unlink()
    project.write_ini(
        f"detgate_model = {weights}",
        f"detgate_data = {root}",
        "detgate_predict_args = rect=false",  # The weights are overfitted on square inputs, and miss most others.
        "detgate_json = r.json",
        "detgate_html = r.html",
    )
    project.write_gate("min_recall(0.1)", "no_regression")
    expected = count_expected_matches(task, weights, root)
    assert sum(tp for tp, _, _ in expected) > 0
    for flags in (["--detgate-update-baseline"], [], ["--detgate-engine=onnx"]):
        project.run(*flags).assert_outcomes(passed=1)
        (evaluation,) = json.loads((project.path / "r.json").read_text())["evaluations"]
        assert [(row["tp"], row["fp"], row["fn"]) for row in evaluation["images"]] == expected
        assert evaluation["geometry"] == TASKS[task][3]
    assert evaluation["engine"].startswith("ONNX Runtime")


def test_task_as_boxes_callable_and_saved_text_gives_consistent_counts(overfitted, tmp_path):
    task, weights, root = overfitted
    geometry, model, report = TASKS[task][3], YOLO(weights), evaluate(weights, root)
    assert evaluate(weights, root, geometry="box").counts().tp > 0
    assert get_per_image_counts(
        evaluate(lambda image: model(image, verbose=False), root, geometry=geometry)
    ) == get_per_image_counts(report)
    for sample in load_dataset(root):
        model(sample.image(), verbose=False)[0].save_txt(tmp_path / f"{sample.path.stem}.txt", save_conf=True)
    saved = evaluate(None, root, predictions=tmp_path, geometry=geometry)
    # Masks are saved as polygons, which is slightly lossy.
    assert saved.counts() == pytest.approx(report.counts(), abs=2 if task == "segment" else 0)


@pytest.mark.parametrize("geometry", ["mask", "obb", "keypoints"])
def test_evaluate_with_labels_without_the_geometry_raises(data, geometry):
    with pytest.raises(DetgateError, match=r"(?s)day/a.png.*only a box.*geometry=box"):
        evaluate(lambda image: 1 / 0, data, geometry=geometry)


def test_keypoints_with_non_coco_skeleton_require_sigmas(data):
    for label in data.parent.rglob("*.txt"):
        label.write_text("0 0.5 0.5 0.5 0.5 0.4 0.4 2 0.6 0.6 2")
    with pytest.raises(DetgateError, match="detgate_keypoint_sigmas to 2 numbers"):
        evaluate(lambda image: [], data, geometry="keypoints")
    # One point is exact and one is 10 px off: OKS = (1 + exp(-100 / (2 * 0.53 * 5000 * 0.2**2))) / 2 = 0.812.
    report = evaluate(
        lambda image: [(0, 1, [(80, 40), (130, 60)])], data, geometry="keypoints", keypoint_sigmas="0.1, 0.1"
    )
    assert (report.recall(iou=0.81), report.recall(iou=0.82)) == (1, 0)
