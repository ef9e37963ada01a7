"""A COCO dataset with image metadata and label attributes, for the tests of slices."""

import json

from pytest_detgate import evaluate
from tests.support.datasets import write_coco_files, write_file

CAMERAS_CSV = "image,Camera\nday/a.png,A\nday/b.png,B\nnight/c.png,B\nnight/d.png,\n"
LEFT_REGION = [(0, 0), (40, 0), (40, 100), (0, 100)]  # Contains only make_box(0).


def evaluate_coco(directory, image_metadata, is_detected, object_counts=1):
    """Evaluate one image for each dict in `image_metadata`, with `is_detected(image_index, object_index)` as model."""
    annotations = [
        {"image_id": image + 1, "category_id": 1, "bbox": [10 * index, 0, 8, 8], "attributes": {"odd": index % 2}}
        for image in range(len(image_metadata))
        for index in range(object_counts if isinstance(object_counts, int) else object_counts[image])
    ]
    results = [row | {"score": 0.9} for row in annotations if is_detected(row["image_id"] - 1, row["bbox"][0] // 10)]
    image_ids = range(1, len(image_metadata) + 1)
    labels_path, results_path = write_coco_files(directory, image_ids, annotations, results, side=1000)
    document = json.loads(labels_path.read_text())
    document["images"] = [image | fields for image, fields in zip(document["images"], image_metadata, strict=True)]
    return evaluate(None, write_file(labels_path, json.dumps(document)), predictions=results_path)
