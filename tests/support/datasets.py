"""Small datasets whose expected results can be calculated by hand."""

import json
from pathlib import Path

import cv2
import numpy as np

ROOT = Path(__file__).parents[2]
EXAMPLE_DIRECTORY = ROOT / "example_project"
TRAYS_WEIGHTS, TRAYS_DATA = EXAMPLE_DIRECTORY / "weights/trays.pt", EXAMPLE_DIRECTORY / "dataset/data.yaml"
WIDTH, HEIGHT = 200, 100
CLASS_NAMES = ["bolt", "nut", "washer"]


def make_box(index):
    """Return one of five disjoint boxes in a row."""
    return (40 * index + 5, 10, 40 * index + 35, 40)


# Bolts: 4 of 5 are detected, and the fifth at a low score. Nuts: 1 is detected, and 1 is classified as a bolt.
LABELS = {
    "day/a.png": [(0, make_box(0)), (0, make_box(1)), (1, make_box(2))],
    "day/b.png": [(0, make_box(0)), (0, make_box(1))],
    "night/c.png": [(0, make_box(0)), (1, make_box(1))],
    "night/d.png": [],
}
DETECTIONS = [
    [("bolt", 0.9, make_box(0)), ("bolt", 0.8, make_box(1)), ("nut", 0.7, make_box(2))],
    [("bolt", 0.9, make_box(0)), ("bolt", 0.6, make_box(1))],
    [("bolt", 0.1, make_box(0)), ("bolt", 0.3, make_box(1))],
    [("nut", 0.55, make_box(4))],
]


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_image(path, gray_level=0, size=(WIDTH, HEIGHT)):
    """Write a uniform image. A scripted detector identifies it by its `gray_level`."""
    pixels = np.full((size[1], size[0], 3), gray_level, np.uint8)
    return write_file(path, cv2.imencode(path.suffix.lower(), pixels)[1].tobytes())


def format_yolo_row(cls, box):
    x1, y1, x2, y2 = box
    return f"{cls} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} {(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"


def write_yolo_dataset(root, labels, names=CLASS_NAMES):
    """Write `labels`, which maps image names to [(class index, box), ...], and return the path of data.yaml."""
    for index, (name, rows) in enumerate(labels.items()):
        write_image(root / "images/val" / name, index)
        write_file((root / "labels/val" / name).with_suffix(".txt"), "".join(format_yolo_row(*row) for row in rows))
    return write_file(root / "data.yaml", f"val: images/val\nnames: {json.dumps(names)}\n")


def make_scripted_detector(detections):
    """Return a detector that returns `detections[n]` for the n-th image of `write_yolo_dataset`."""

    def detect(image):
        return detections[image[0, 0, 0]]

    return detect


def write_coco_files(directory, image_ids, annotations, results, class_count=3, side=100):
    document = {
        "info": {},
        "images": [{"id": id_, "file_name": f"i{id_}.jpg", "width": side, "height": side} for id_ in image_ids],
        "categories": [{"id": 2 * index + 1, "name": f"kind {index}"} for index in range(class_count)],
        "annotations": [{"id": id_, **annotation} for id_, annotation in enumerate(annotations, 1)],
    }
    labels_path = write_file(directory / "labels.json", json.dumps(document))
    return labels_path, write_file(directory / "results.json", json.dumps(results))


def write_random_coco(directory, seed, crowds=True):
    """Write coarse boxes and scores, so that exact ties are common. Some images have over 100 detections."""
    random = np.random.default_rng(seed)
    step = random.choice([8, 12.3, 20])
    image_ids = random.permutation(np.arange(1, 40))[: random.integers(2, 7)].tolist()

    def make_object(image_id):
        box = (np.concatenate([random.integers(0, 4, 2), random.integers(1, 8, 2)]) * step).tolist()
        return {"image_id": image_id, "category_id": int(2 * random.integers(3) + 1), "bbox": box}

    annotations = [make_object(image_id) for image_id in image_ids[1:] for _ in range(random.integers(6, 25))]
    for annotation in annotations:
        annotation["area"] = annotation["bbox"][2] * annotation["bbox"][3] * 0.8
        annotation["iscrowd"] = int(crowds and random.random() < 0.12)
    results = [make_object(image_id) for image_id in image_ids for _ in range(random.choice([0, 8, 40, 330]))]
    results.append(make_object(image_ids[0]))
    results = [results[row] | {"score": int(random.integers(1, 12)) / 11} for row in random.permutation(len(results))]
    return write_coco_files(directory, image_ids, annotations, results, side=300)


def snapshot_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}
