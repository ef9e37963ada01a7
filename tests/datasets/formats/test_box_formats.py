import json

import pytest

from pytest_detgate import DetgateError, evaluate, load_dataset
from tests.support.datasets import make_scripted_detector, write_file, write_yolo_dataset
from tests.support.label_formats import write_results

XYWH_CONVERTERS = {
    "fractions": lambda x, y, w, h: [x / 200, y / 100, w / 200, h / 100],
    "xyxy": lambda x, y, w, h: [x, y, x + w, y + h],
    "cxcywh": lambda x, y, w, h: [x + w / 2, y + h / 2, w, h],
    "thousandths": lambda x, y, w, h: [x * 5, y * 10, w * 5, h * 10],
}


@pytest.mark.parametrize("name", XYWH_CONVERTERS)
@pytest.mark.parametrize("side", ["labels", "detections"])
def test_box_format_mismatch_in_file_is_named_in_error(tmp_path, name, side):
    true_boxes = [[40 + 25 * n, 30 + 8 * n, 12 + 3 * n, 14] for n in range(5)]
    boxes = {"labels": true_boxes, "detections": true_boxes} | {
        side: [XYWH_CONVERTERS[name](*box) for box in true_boxes]
    }
    document = {
        "images": [{"id": 1, "width": 200, "height": 100}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": box} for box in boxes["labels"]],
        "categories": [{"id": 1, "name": "bolt"}],
    }
    predictions = write_results(tmp_path, *({"image_id": 1, "bbox": box} for box in boxes["detections"]))
    with pytest.raises(DetgateError, match=rf"{side}((?!and not).)*{name}"):
        evaluate(None, write_file(tmp_path / "labels.json", json.dumps(document)), predictions=predictions)


@pytest.mark.parametrize("name", ["fractions", "xywh", "yxyx"])
def test_box_format_mismatch_in_callable_is_named_in_error(tmp_path, name):
    true_boxes = [(60 + 9 * n, 20, 130 + 20 * n, 45 + n) for n in range(4)]
    convert = {
        "fractions": lambda x1, y1, x2, y2: (x1 / 200, y1 / 100, x2 / 200, y2 / 100),
        "xywh": lambda x1, y1, x2, y2: (x1, y1, x2 - x1, y2 - y1),
        "yxyx": lambda x1, y1, x2, y2: (y1, x1, y2, x2),
    }[name]
    data = write_yolo_dataset(tmp_path, {f"{n}.png": [(0, box)] for n, box in enumerate(true_boxes)})
    detections = [[("bolt", 0.9, convert(*sample.boxes[0]))] for sample in load_dataset(data)]
    with pytest.raises(DetgateError, match=f"{name}|x, y, width, height"):
        evaluate(make_scripted_detector(detections), data)
