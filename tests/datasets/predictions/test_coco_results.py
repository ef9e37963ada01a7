import json

import pytest

from pytest_detgate import DetgateError, evaluate
from pytest_detgate.datasets.predictions import coco_results
from tests.support.datasets import (
    write_coco_files,
    write_file,
    write_random_coco,
    write_yolo_dataset,
)
from tests.support.label_formats import RESULT_XYWH, write_results


def write_frame_labels(directory):
    """Write ids from 1 for files from 000000, as CVAT does for video frames. Only the second frame has a label."""
    document = {
        "images": [{"id": n + 1, "file_name": f"{n:06}.jpg", "width": 200, "height": 100} for n in range(3)],
        "annotations": [{"image_id": 2, "category_id": 1, "bbox": RESULT_XYWH}],
        "categories": [{"id": 1, "name": "bolt"}, {"id": 2, "name": "nut"}],
    }
    return write_file(directory / "labels.json", json.dumps(document))


@pytest.mark.parametrize(
    ("entries", "class_map"),
    [
        ([{"file_name": "a.png"}], {}),
        ([{}, {"category_id": 3}], {}),
        ([{"category_id": 0}], {}),
        ([{"category_id": "bolt", "image_id": "day/a.png"}], {}),
        ([{"category_id": 44}], {"44": "bolt"}),
    ],
)
def test_category_ids_in_unambiguous_numbering_are_resolved(data, tmp_path, entries, class_map):
    assert (
        evaluate(None, data, predictions=write_results(tmp_path, *entries), class_map=class_map).counts("bolt").tp == 1
    )


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({}, "1-based class indices or 0-based class indices"),
        ({"category_id": 9}, "ids that the dataset does not"),
        ({"image_id": "z"}, "match no image"),
        ({"score": None}, "score"),
        ({"score": 90}, "from 0 to 1"),
        ({"bbox": [1, 2, -3, 4]}, "width, height"),
    ],
)
def test_results_invalid_entry_raises(data, tmp_path, entry, message):
    with pytest.raises(DetgateError, match=message):
        evaluate(None, data, predictions=write_results(tmp_path, entry))


def test_category_ids_from_yolo_val_ignore_sparse_label_ids(tmp_path):
    labels, _ = write_coco_files(tmp_path, [7], [{"image_id": 7, "category_id": 5, "bbox": RESULT_XYWH}], [])
    predictions = write_results(tmp_path, {"image_id": "i7", "file_name": "i7.jpg", "category_id": 3})
    assert evaluate(None, labels, predictions=predictions).counts("kind 2") == (1, 0, 0)


def test_results_empty_list_gives_zero_map(data, tmp_path):
    assert evaluate(None, data, predictions=write_results(tmp_path)).map() == 0


def test_results_decoded_in_chunks_give_same_map(tmp_path, monkeypatch):
    labels, path = write_random_coco(tmp_path, 3)
    expected = evaluate(None, labels, predictions=path).map()
    write_file(
        path, json.dumps([result | {"x": [{"a": "},{"}, {}]} for result in json.loads(path.read_text())], indent=1)
    )
    monkeypatch.setattr(coco_results, "CHUNK_BYTES", 300)
    assert evaluate(None, labels, predictions=path).map() == expected


def test_image_ids_that_are_also_stems_require_file_name(tmp_path):
    with pytest.raises(DetgateError, match=r"1 could mean 000000.jpg or 000001.jpg. Add `file_name`"):
        evaluate(None, write_frame_labels(tmp_path), predictions=write_results(tmp_path, {"image_id": 1}))
    for entry in ({"image_id": 1, "file_name": "000001.jpg"}, {"image_id": 2, "score": 0.9123456}):
        assert evaluate(None, write_frame_labels(tmp_path), predictions=write_results(tmp_path, entry)).counts() == (
            1,
            0,
            0,
        )


def test_category_names_from_sahi_override_ids(tmp_path):
    labels, _ = write_coco_files(tmp_path, [7], [{"image_id": 7, "category_id": 3, "bbox": RESULT_XYWH}], [])
    predictions = write_results(
        tmp_path, {"image_id": 7, "category_id": 1, "category_name": "kind 1", "segmentation": []}
    )
    assert evaluate(None, labels, predictions=predictions).counts("kind 1") == (1, 0, 0)
    unnamed = write_results(tmp_path, {"image_id": 3, "category_id": 1, "category_name": "1"})
    with pytest.raises(DetgateError, match="the dataset's category ids or 0-based class indices"):
        evaluate(None, write_frame_labels(tmp_path), predictions=unnamed)


def test_image_ids_from_other_split_or_directory_raise(data, tmp_path):
    for name in ("/old/images/train/day/a.png", "night/a.png"):
        with pytest.raises(DetgateError, match="match no image"):
            evaluate(None, data, predictions=write_results(tmp_path, {"image_id": name, "category_id": 0}))


def test_results_keypoints_without_visibility_are_matched(tmp_path):
    data = write_yolo_dataset(tmp_path / "set", {"a.png": []})
    write_file(data, data.read_text() + "kpt_shape: [3, 2]")
    write_file(data.parent / "labels/val/a.txt", "0 0.1 0.25 0.15 0.3 0.05 0.2 0.1 0.3 0.15 0.2")
    predictions = write_results(tmp_path, {"file_name": "a.png", "keypoints": [10, 20, 20, 30, 30, 20]})
    assert evaluate(None, data, predictions=predictions, geometry="keypoints", keypoint_sigmas=[0.01] * 3).map() == 1
