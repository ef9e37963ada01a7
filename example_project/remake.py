"""Regenerate the example's dataset and weights from fixed seeds: `python remake.py`.

Images and labels are synthetic, and the training images are distinct from the evaluation images.
`python remake.py --retrains DIRECTORY` changes neither, and writes weights trained with other seeds to DIRECTORY.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
import yaml

PROJECT_DIRECTORY = Path(__file__).resolve().parent
CLASS_NAMES = ["bolt", "nut", "washer"]
WIDTH, HEIGHT = 320, 256
SCALE = 3  # Supersampling factor, for anti-aliased edges.


def transform_points(points, angle, center):
    cos, sin = np.cos(angle), np.sin(angle)
    return np.round(np.asarray(points) @ [[cos, sin], [-sin, cos]] + center).astype(np.int32)


def make_regular_polygon(radius, corner_count):
    angles = np.arange(corner_count) * 2 * np.pi / corner_count
    return radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)


def make_rectangle(x1, x2, half_width):
    return [(x1, -half_width), (x2, -half_width), (x2, half_width), (x1, half_width)]


def generate_outline(kind, rng):
    """Return the solid polygons, the hole and the dark lines of a part of type `kind`, centered on the origin."""
    radius = rng.uniform(9, 17) * SCALE
    if kind == "bolt":
        length, half = radius * rng.uniform(1.3, 2.1), radius * 0.28
        threads = [[(x, -half), (x + 3, half)] for x in np.arange(-length * 0.3, length, 3 * SCALE)]
        head = make_rectangle(-length, -length + radius * 0.55, half * 2)
        return [make_rectangle(-length, length, half), head], None, threads
    if kind == "nut":
        hole, chamfer = make_regular_polygon(radius * 0.45, 24), make_regular_polygon(radius * 0.72, 24)
        return [make_regular_polygon(radius, 6)], hole, [chamfer]
    if kind == "washer":
        return [make_regular_polygon(radius, 32)], make_regular_polygon(radius * rng.uniform(0.38, 0.55), 24), []
    if kind == "coin":
        return [make_regular_polygon(radius * 0.8, 32)], None, [make_regular_polygon(radius * 0.6, 24)]
    # A pin is an unlabeled distractor that resembles a bolt.
    return [make_rectangle(-radius * 1.5, radius * 1.5, radius * 0.16)], None, []


def draw_part(canvas, kind, rng):
    """Draw one part and return its mask."""
    solids, hole, lines = generate_outline(kind, rng)
    angle = rng.uniform(0, 2 * np.pi)
    center = rng.uniform((28, 28), (WIDTH - 28, HEIGHT - 28)) * SCALE
    mask = np.zeros(canvas.shape[:2], np.uint8)
    for solid in solids:
        cv2.fillPoly(mask, [transform_points(solid, angle, center)], 1)
    if hole is not None:
        cv2.fillPoly(mask, [transform_points(hole, angle, center)], 0)
    canvas[np.roll(mask, (2 * SCALE, SCALE), axis=(0, 1)) > 0] *= 0.65
    tint = [(1, 1, 1), (1, 0.97, 0.92), (0.5, 0.85, 1)][rng.integers(3)]
    metal = np.array(tint) * rng.uniform(135, 225)
    rows, columns = np.nonzero(mask)
    sheen = 1 + 0.16 * np.sin((rows + columns) / (7 * SCALE) + angle)
    canvas[rows, columns] = metal * sheen[:, None]
    edges, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    polylines = [*edges, *(transform_points(line, angle, center) for line in lines)]
    cv2.polylines(canvas, polylines, True, (metal * 0.55).tolist(), 2)
    return mask > 0


def draw_tray(rng, is_night):
    """Return an image and its YOLO label rows."""
    size = (WIDTH * SCALE, HEIGHT * SCALE)
    stains = cv2.resize(rng.normal(1, 0.09, (5, 6)).astype(np.float32), size, interpolation=cv2.INTER_CUBIC)
    canvas = stains[..., None] * (rng.uniform(55, 105) + rng.uniform(-22, 22, 3)).astype(np.float32)
    cv2.rectangle(canvas, (12, 12), (size[0] - 12, size[1] - 12), (38, 38, 38), 4 * SCALE)
    for _ in range(rng.integers(4, 12)):
        start = rng.uniform((0, 0), size)
        scratch = np.array([start, start + rng.normal(0, 40 * SCALE, 2)], np.int32)
        cv2.polylines(canvas, [scratch], False, [rng.uniform(40, 140)] * 3, 2)
    kinds = [*rng.choice(CLASS_NAMES, rng.integers(4, 12)), *rng.choice(["coin", "pin"], rng.integers(1, 5))]
    rows = []
    for kind in rng.permutation(kinds):
        x, y, width, height = cv2.boundingRect(draw_part(canvas, kind, rng).astype(np.uint8))
        if kind in CLASS_NAMES:
            box = np.array([x + width / 2, y + height / 2, width, height]) / (size * 2)
            rows.append(f"{CLASS_NAMES.index(kind)} " + " ".join(f"{value:.5f}" for value in box))
    pixels = cv2.resize(canvas, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA) * (0.45 if is_night else 1)
    pixels += rng.normal(0, 6 if is_night else 3, pixels.shape)
    return pixels.clip(0, 255).astype(np.uint8), rows


def write_split(root, split, image_count, seed):
    for index in range(image_count):
        is_night = index % 4 == 3
        pixels, rows = draw_tray(np.random.default_rng([seed, index]), is_night)
        name = f"{'night' if is_night else 'day'}/tray_{index:03}"
        image_path, label_path = root / "images" / split / f"{name}.jpg", root / "labels" / split / f"{name}.txt"
        for path in (image_path, label_path):
            path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(image_path), pixels, [cv2.IMWRITE_JPEG_QUALITY, 88])
        label_path.write_text("\n".join(rows) + "\n")


def train_model(scratch, weights_path, seed=0):
    os.environ["YOLO_OFFLINE"] = "true"
    import torch
    from ultralytics import YOLO
    from ultralytics.nn.tasks import yaml_model_load

    write_split(scratch, "train", 500, seed=1)
    write_split(scratch, "val", 16, seed=2)
    data = {"path": str(scratch), "train": "images/train", "val": "images/val", "names": CLASS_NAMES}
    (scratch / "data.yaml").write_text(yaml.safe_dump(data))
    layers = {key: yaml_model_load("yolov8n.yaml")[key] for key in ("backbone", "head")}
    # YOLOv8n at half its width.
    architecture = {"nc": len(CLASS_NAMES), "depth_multiple": 0.33, "width_multiple": 0.125, **layers}
    (scratch / "trays.yaml").write_text(yaml.safe_dump(architecture))

    model = YOLO(scratch / "trays.yaml")
    model.train(
        data=scratch / "data.yaml", project=scratch, epochs=36, imgsz=320, batch=8, nbs=8, optimizer="AdamW",
        lr0=0.003, scale=0.25, flipud=0.5, amp=False, workers=0, cache="ram", device="cpu", plots=False, seed=seed,
    )  # fmt: skip

    # A checkpoint records the directories of its training run.
    network = torch.load(model.trainer.last, weights_only=False)["model"]
    network.args = {"task": "detect", "imgsz": 320}
    network.yaml.pop("yaml_file", None)
    weights_path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": network, "train_args": network.args}, weights_path)


def export_onnx(weights):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The FP16 conversion loads ONNX Runtime.
    from ultralytics import YOLO

    YOLO(weights).export(format="onnx", half=True, imgsz=(HEIGHT, WIDTH), opset=17, simplify=False)


def regenerate_example():
    shutil.rmtree(PROJECT_DIRECTORY / "dataset", ignore_errors=True)
    write_split(PROJECT_DIRECTORY / "dataset", "val", 24, seed=3)
    (PROJECT_DIRECTORY / "dataset/data.yaml").write_text(yaml.safe_dump({"val": "images/val", "names": CLASS_NAMES}))
    with tempfile.TemporaryDirectory() as scratch:
        train_model(Path(scratch), PROJECT_DIRECTORY / "weights/trays.pt")
    export_onnx(PROJECT_DIRECTORY / "weights/trays.pt")


def retrain_model(output_directory, seeds):
    for seed in seeds:
        with tempfile.TemporaryDirectory() as scratch:
            train_model(Path(scratch), output_directory / f"trays-seed{seed}.pt", seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--retrains", type=Path, metavar="DIRECTORY", help="output directory for retrained weights")
    parser.add_argument("--seeds", type=int, nargs="+", help="for --retrains (default: 1 2 3 4)")
    options = parser.parse_args()
    if options.retrains:
        retrain_model(options.retrains.resolve(), options.seeds or [1, 2, 3, 4])
    elif options.seeds:
        parser.error("--seeds requires --retrains, because the example's weights always use seed 0")
    else:
        regenerate_example()
