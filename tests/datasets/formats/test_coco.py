import json

import pytest

from pytest_detgate import DetgateError, evaluate, load_dataset
from tests.support.datasets import write_file, write_image
from tests.support.label_formats import BOX, IMAGE, format_coco, write_export


def write_labels(directory, image=None, annotation=None, categories=({"id": 0, "name": "bolt"},), name="labels.json"):
    document = {
        "images": [
            {"id": 0, "file_name": "a.png", "width": 200, "height": 100} | (image or {}),
            {"id": 9, "file_name": "b.png"},
        ],
        "annotations": [{"id": 0, "image_id": 0, "category_id": 0, "bbox": [10, 20, 30, 40]} | (annotation or {})],
        "categories": list(categories),
    }
    return write_file(directory / name, "\ufeff" + json.dumps(document))


@pytest.mark.parametrize(
    ("image", "annotation"),
    [
        ({}, {}),
        ({"note": "NaN", "date_captured": float("nan")}, {"area": float("nan")}),
        ({"id": "x-1"}, {"image_id": "x-1"}),
        ({"width": "200", "height": 100.0}, {"image_id": "0", "category_id": 0.0, "bbox": ["10", "20", "30", "40"]}),
        ({"file_name": "images\\a.png"}, {"iscrowd": False, "area": None, "segmentation": None}),
        ({"file_name": "/label-studio/data/upload/3/a.png"}, {}),
        ({"file_name": "/data/local-files/?d=my%20set/a.png"}, {}),
        ({"width": 0, "height": 0}, {"bbox": [], "segmentation": [[10, 20, 40, 20, 40, 60]]}),
    ],
)
def test_coco_tool_variants_give_same_labels(tmp_path, image, annotation):
    for name in "ab":
        write_image(tmp_path / f"images/{name}.png")
    report = evaluate(lambda pixels: [("bolt", 0.9, [10, 20, 40, 60])], write_labels(tmp_path, image, annotation))
    assert report.counts() == (1, 1, 0)
    assert report.where(size="medium").counts().tp == 1


def test_coco_roboflow_parent_category_is_dropped(tmp_path):
    categories = [
        {"id": 0, "name": "bolt", "supercategory": "none"},
        {"id": 5, "name": "bolt", "supercategory": "bolt"},
    ]
    write_labels(tmp_path / "valid", {}, {"category_id": 5}, categories, "_annotations.coco.json")
    assert load_dataset(tmp_path).names == ["bolt"]


@pytest.mark.parametrize(
    ("image", "annotation", "message"),
    [
        ({}, {"image_id": 4}, r"annotations\[0\]: image_id 4"),
        ({}, {"category_id": 4}, "category_id 4"),
        ({}, {"bbox": [1, 2, 3]}, "bbox"),
        ({}, {"bbox": [1, 2, -3, 4]}, "bbox"),
        ({}, {"bbox": "x"}, r"annotations\[0\].bbox"),
        ({"id": 9}, {}, "image id 9"),
        ({"file_name": "b.png"}, {}, "twice"),
        ({"width": 100, "height": 200}, {}, "is 200x100, but its labels declare 100x200.*EXIF"),
    ],
)
def test_coco_invalid_entry_raises(tmp_path, image, annotation, message):
    write_image(tmp_path / "a.png")
    with pytest.raises(DetgateError, match=message):
        load_dataset(write_labels(tmp_path, image, annotation))


def test_coco_missing_image_file_with_model_raises(tmp_path):
    write_image(tmp_path / "a.png")
    with pytest.raises(DetgateError, match=r"(?s)b.png.*detgate_images"):
        evaluate(lambda image: [], write_labels(tmp_path))


def test_coco_split_of_unsplit_file_raises(tmp_path):
    with pytest.raises(DetgateError, match="contains one set"):
        load_dataset(write_labels(tmp_path / "set"), "test")


def test_coco_split_in_path_matches_whole_words(tmp_path):
    for name in ("latest/instances_train.json", "contest/labels.json", "test/instances_train.json"):
        with pytest.raises(DetgateError, match="contains one set"):
            load_dataset(write_file(tmp_path / name, format_coco()), "test")
    assert len(load_dataset(write_file(tmp_path / "latest/testSet.json", format_coco()), "test")) == 1
    assert "training images" in load_dataset(tmp_path / "latest/instances_train.json").notes[0]


def test_coco_mostly_crowds_requires_ignored_labels_setting(tmp_path):
    root = write_export(tmp_path, {"a.png": IMAGE, "labels.json": format_coco(annotations=[{}, *[{"iscrowd": 1}] * 9])})
    with pytest.raises(DetgateError, match=r"9 crowd regions of 10 labels.*detgate_ignored_labels"):
        load_dataset(root)
    regions, objects = (load_dataset(root, ignored_labels=mode) for mode in ("regions", "objects"))
    assert regions.notes == ["Ignored 9 of 10 labels (neither detected nor missed): 9 crowd regions."]
    detections = [("bolt", 1, BOX)]
    assert [evaluate(lambda image: detections, dataset).counts() for dataset in (regions, objects)] == [
        (1, 0, 0),
        (1, 0, 9),
    ]


def test_coco_lvis_labels_raise(tmp_path):
    with pytest.raises(DetgateError, match="LVIS"):
        load_dataset(write_file(tmp_path / "v1.json", format_coco(image={"neg_category_ids": []})))


def test_coco_mask_without_image_size_raises(tmp_path):
    polygon = {"segmentation": [[80, 30, 120, 30, 120, 70]]}
    labels = write_file(
        tmp_path / "labels.json", format_coco(annotations=[polygon], image={"width": None, "height": None})
    )
    for results in ([], [{"image_id": 1, "category_id": 1, "score": 1} | polygon]):
        with pytest.raises(DetgateError, match="size of its image is unknown"):
            evaluate(
                None, labels, predictions=write_file(tmp_path / "results.json", json.dumps(results)), geometry="mask"
            )
