"""Datasets for HTML report tests, and readers of the report with and without a browser."""

import base64
import gzip
import json
import os
import re
import shutil

import cv2
import numpy as np
import pytest

from tests.support.datasets import write_file


def find_browser(*names):
    """Return the first of `names` on PATH. Otherwise skip the test, or fail it if DETGATE_REQUIRE_BROWSER is set."""
    path = next(filter(None, map(shutil.which, names)), None)
    if not path:
        (pytest.fail if os.environ.get("DETGATE_REQUIRE_BROWSER") else pytest.skip)(f"no {names[0]} on PATH")
    return path


def read_payload(path):
    encoded = re.search(r'<script id="data"[^>]*>([^<]*)', path.read_text())[1]
    return json.loads(gzip.decompress(base64.b64decode(encoded)))


def read_thumbnails(path):
    matches = re.findall(r'<image id="([^"]+)"[^>]*base64,([^"]+)', path.read_text())
    return {key: cv2.imdecode(np.frombuffer(base64.b64decode(jpeg), np.uint8), 0) for key, jpeg in matches}


def use_saved_predictions(project, labels, detections, size=(100, 100), class_count=None):
    """Write COCO files. `labels` are (image, class, box), `detections` (image, class, box, score), boxes x, y, w, h."""
    image_count = 1 + max(row[0] for row in labels)
    class_count = class_count or 1 + max(row[1] for row in [*labels, *detections])
    document = {
        "images": [
            {"id": index, "file_name": f"i{index}.png", "width": size[0], "height": size[1]}
            for index in range(image_count)
        ],
        "categories": [{"id": index + 1, "name": f"kind {index}"} for index in range(class_count)],
        "annotations": [
            {"id": number, "image_id": image, "category_id": cls + 1, "bbox": box}
            for number, (image, cls, box) in enumerate(labels, 1)
        ],
    }
    results = [
        {"image_id": image, "category_id": cls + 1, "bbox": box, "score": score}
        for image, cls, box, score in detections
    ]
    write_file(project.path / "set/labels.json", json.dumps(document))
    write_file(project.path / "set/results.json", json.dumps(results))
    (project.path / "conftest.py").unlink()
    project.write_ini("detgate_data = set/labels.json", "detgate_predictions = set/results.json")


def use_random_dataset(project, image_count, class_count, seed=0, write_images=True):
    """Write five labels for each image, each with up to two detections of random offset, class and score."""
    rng, labels, detections = np.random.default_rng(seed), [], []
    for image in range(image_count):
        for _ in range(5):
            cls, box = int(rng.integers(class_count)), [*rng.integers(0, 70, 2).tolist(), 30, 30]
            labels.append((image, cls, box))
            for _ in range(rng.integers(3)):
                predicted_class = cls if rng.random() < 0.6 else int(rng.integers(class_count))
                shifted_box = [box[0] + float(rng.choice([0, 2, 14])), *box[1:]]
                detections.append((image, predicted_class, shifted_box, round(float(rng.uniform(0.01, 1)), 2)))
    use_saved_predictions(project, labels, detections, class_count=class_count)
    black_png = cv2.imencode(".png", np.zeros((100, 100), np.uint8))[1].tobytes()
    for image in range(image_count if write_images else 0):
        write_file(project.path / f"set/i{image}.png", black_png)


def get_visible_texts(page, selector):
    return page.locator(f"{selector} >> visible=true").all_inner_texts()


def get_image_names(page, panel="#images-1"):
    return get_visible_texts(page, f"{panel} .card code")


def get_captions(page, panel="#images-1"):
    return get_visible_texts(page, f"{panel} .captions span")


def get_part_selector(name, panel="#images-1"):
    return f"{panel} [data-part={name}]"


def select_kind(page, text, panel="#images-1"):
    """Select the first option of the Show menu whose label ends with `text` and a count."""
    menu = get_part_selector("kind", panel)
    label = next(label for label in page.locator(f"{menu} option").all_inner_texts() if f"{text} (" in label)
    page.select_option(menu, label=label)
