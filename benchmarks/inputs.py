"""Seeded benchmark inputs of any size."""

import copy
import json

import cv2
import numpy as np
import yaml
from pycocotools import mask as rle

from pytest_detgate import load_dataset

# A 12-sided polygon inscribed in the unit square.
_UNIT_POLYGON = np.stack([np.cos(np.arange(12) * np.pi / 6), np.sin(np.arange(12) * np.pi / 6)], axis=1) / 2 + 0.5


def write_photo_dataset(directory, options, image_count, sizes, task="detect"):
    """Write a YOLO dataset of distinct images: those of `options.data`, resized, flipped and color-jittered."""
    source, rng = load_dataset(options.data, options.split), np.random.default_rng(0)
    for subdirectory in ("images", "labels"):
        (directory / subdirectory / "val").mkdir(parents=True)
    for index in range(image_count):
        sample = source[index % len(source)]
        image = sample.image()
        boxes = sample.boxes / (image.shape[1::-1] * 2)
        cxcywh = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
        if rng.random() < 0.5:
            image, cxcywh[:, 0] = image[:, ::-1], 1 - cxcywh[:, 0]
        jittered = (image * rng.uniform(0.8, 1.2, 3)).clip(0, 255).astype(np.uint8)
        cv2.imwrite(str(directory / f"images/val/{index:05}.jpg"), cv2.resize(jittered, sizes[index % len(sizes)]))
        rows = np.column_stack([sample.classes, _build_label_columns(cxcywh, task)])
        np.savetxt(directory / f"labels/val/{index:05}.txt", rows, "%.6g")
    document = {"path": str(directory), "train": "images/train", "val": "images/val", "names": source.names}
    if task == "pose":
        document["kpt_shape"] = [17, 3]
    (directory / "data.yaml").write_text(yaml.safe_dump(document))


def _build_label_columns(cxcywh, task):
    """Return the boxes, or the polygons, corners or keypoints of `task` inside them."""
    if task == "detect":
        return cxcywh
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    shape = {"segment": _UNIT_POLYGON, "obb": corners, "pose": np.resize(_UNIT_POLYGON, (17, 2))}[task]
    points = (cxcywh[:, None, :2] + (shape - 0.5) * cxcywh[:, None, 2:]).clip(0, 1)
    if task != "pose":
        return points.reshape(len(cxcywh), 2 * len(shape))
    keypoints = np.pad(points, ((0, 0), (0, 0), (0, 1)), constant_values=2)
    return np.hstack([cxcywh, keypoints.reshape(len(cxcywh), 3 * len(shape))])


def write_task_weights(weights, task, directory):
    """Write the detector `weights` with the head of `task`. Its boxes and scores are real, the new layers untrained."""
    import torch
    from ultralytics import YOLO

    trained = YOLO(weights)
    layers = copy.deepcopy(trained.model.yaml)
    heads = {"segment": ("Segment", ["nc", 32, 256]), "pose": ("Pose", ["nc", [17, 3]]), "obb": ("OBB", ["nc", 1])}
    layers["head"][-1][2:] = heads[task]
    torch.manual_seed(0)
    network = trained.task_map[task]["model"](layers | {"kpt_shape": [17, 3]}, verbose=False)
    network.load_state_dict(trained.model.state_dict(), strict=False)
    network.names, network.kpt_shape = trained.names, [17, 3]
    if task == "segment":  # Make each mask fill its box, so that none is dropped as empty.
        network.model[-1].proto.cv3.bn.bias.data.fill_(1)
        for branch in network.model[-1].cv4:
            branch[-1].bias.data.fill_(1)
    torch.save({"model": network.eval(), "train_args": {"task": task}}, directory / f"{task}.pt")
    return directory / f"{task}.pt"


def write_coco_files(
    directory, image_count, labels_per_image, detections_per_image, class_count, geometry="box", side=640
):
    """Write labels.json and results.json, and return their paths. Many detections are jittered copies of labels."""
    rng = np.random.default_rng(0)
    label_count, detection_count = labels_per_image, detections_per_image
    max_size = 200 if label_count < 100 else 50
    annotations = []
    with open(directory / "results.json", "w") as results:
        for image_id in range(1, image_count + 1):
            origins = rng.uniform(0, side - max_size, (label_count, 2))
            label_boxes = np.hstack([origins, rng.uniform(8, max_size, (label_count, 2))])
            label_classes = rng.choice(rng.integers(1, class_count + 1, 4), label_count)
            label_indices = rng.integers(label_count, size=detection_count)
            is_near = rng.random(detection_count) < max(1 / 3, min(0.9, label_count / detection_count))
            spread = np.where(is_near, rng.uniform(0.02, 0.2, detection_count), 1)
            jitter = rng.normal(size=(detection_count, 4)) * spread[:, None]
            boxes = label_boxes[label_indices] + jitter * np.tile(label_boxes[label_indices, 2:], 2)
            boxes[:, :2], boxes[:, 2:] = boxes[:, :2].clip(0, side - max_size), boxes[:, 2:].clip(4, max_size)
            is_correct = rng.random(detection_count) < 0.6
            random_classes = rng.integers(1, class_count + 1, detection_count)
            classes = np.where(is_correct, label_classes[label_indices], random_classes)
            scores = rng.random(detection_count) ** (2 + 30 * spread)
            poses = rng.random((label_count, 17, 2))
            for box, category, pose in zip(label_boxes.round(2).tolist(), label_classes.tolist(), poses, strict=True):
                entry = _build_coco_entry(image_id, category, box, pose, geometry, side)
                annotations.append(entry | {"id": len(annotations) + 1, "area": box[2] * box[3], "iscrowd": 0})
            entries = [
                _build_coco_entry(image_id, category, box, poses[label_index], geometry, side) | {"score": score}
                for box, category, score, label_index in zip(
                    boxes.round(2).tolist(), classes.tolist(), scores.round(5).tolist(), label_indices, strict=True
                )
            ]
            results.write(("," if image_id > 1 else "[") + json.dumps(entries)[1:-1])
        results.write("]")
    document = {
        "info": {},
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "width": side, "height": side} for n in range(1, image_count + 1)
        ],
        "categories": [{"id": n, "name": f"kind {n}"} for n in range(1, class_count + 1)],
        "annotations": annotations,
    }
    (directory / "labels.json").write_text(json.dumps(document))
    return directory / "labels.json", directory / "results.json"


def _build_coco_entry(image_id, category, box, pose, geometry, side):
    entry = {"image_id": image_id, "category_id": category, "bbox": box}
    if geometry == "mask":
        (mask,) = rle.frPyObjects([(_UNIT_POLYGON * box[2:] + box[:2]).ravel().tolist()], side, side)
        entry["segmentation"] = {"size": mask["size"], "counts": mask["counts"].decode()}
    elif geometry == "keypoints":
        points = np.column_stack([(pose * box[2:] + box[:2]).round(1), np.full(17, 2)])
        entry |= {"keypoints": points.ravel().tolist(), "num_keypoints": 17}
    return entry
