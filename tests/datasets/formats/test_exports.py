"""The layout of each exporter gives the correct images and boxes, or an error with a valid next step."""

import shutil

import numpy as np
import pytest

from pytest_detgate import DetgateError, load_dataset
from tests.support.datasets import write_file
from tests.support.label_formats import (
    BOX,
    IMAGE,
    YOLO_ROW,
    format_coco,
    format_cvat,
    format_labelme,
    format_voc,
    write_export,
)


def make_split_files(image_template, label_template, content=YOLO_ROW):
    """Return the files of `a` in val and `t` in train. Templates select a spelling of the split by its index."""
    names = {"a": ("val", "Validation", "valid", "val2017"), "t": ("train", "Train", "train", "train2017")}
    files = {}
    for stem, split_names in names.items():
        files[image_template.format(*split_names, stem=stem)] = IMAGE
        files[label_template.format(*split_names, stem=stem)] = content.replace("a.png", f"{stem}.png")
    return files


CLASS_FILE = {"classes.txt": "bolt"}
EXPORTS_WITH_SPLITS = {
    "CVAT Ultralytics": make_split_files("images/{1}/{stem}.png", "labels/{1}/{stem}.txt")
    | {
        "data.yaml": "Train: Train.txt\nValidation: Validation.txt\npath: .\nnames: {0: bolt}",
        "Train.txt": "data/images/Train/t.png",
        "Validation.txt": "data/images/Validation/a.png",
    },
    "CVAT YOLO 1.1": make_split_files("obj_{1}_data/{stem}.png", "obj_{1}_data/{stem}.txt") | {"obj.names": "bolt"},
    "CVAT COCO": make_split_files("images/{1}/{stem}.png", "annotations/instances_{1}.json", format_coco()),
    "CVAT VOC": make_split_files("JPEGImages/{stem}.png", "Annotations/{stem}.xml", format_voc())
    | {"ImageSets/Main/Validation.txt": "a", "ImageSets/Main/Train.txt": "t", "SegmentationClass/a.png": IMAGE},
    "VoTT": make_split_files("JPEGImages/{stem}.png", "Annotations/{stem}.xml", format_voc())
    | {f"ImageSets/Main/{name}_val.txt": f"a.png {flag}" for name, flag in (("bolt", 1), ("hex_nut", -1))}
    | {"ImageSets/Main/bolt_train.txt": "t.png 1"},
    "VOC with lists at the top": make_split_files("JPEGImages/{stem}.png", "Annotations/{stem}.xml", format_voc())
    | {"val_list.txt": "JPEGImages/a.png Annotations/a.xml", "train_list.txt": "JPEGImages/t.png Annotations/t.xml"},
    "VOC in directories of any name": make_split_files("pics/{0}/{stem}.png", "marks/{0}/{stem}.xml", format_voc()),
    "VOC beside split images": make_split_files("images/{0}/{stem}.png", "images/{0}/{stem}.xml", format_voc()),
    "Roboflow VOC": make_split_files("{2}/{stem}.png", "{2}/{stem}.xml", format_voc()),
    "Roboflow COCO": make_split_files("{2}/{stem}.png", "{2}/_annotations.coco.json", format_coco()),
    "Roboflow Darknet": make_split_files("{2}/{stem}.png", "{2}/{stem}.txt") | {"valid/_darknet.labels": "bolt"},
    "an unpacked archive": make_split_files("export/{2}/images/{stem}.png", "export/{2}/labels/{stem}.txt")
    | {"export/data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [bolt]"},
    "COCO": make_split_files("{3}/{stem}.png", "annotations/instances_{3}.json", format_coco()),
    "COCO named for its split": make_split_files("{0}/{stem}.png", "{0}.json", format_coco()),
    "FiftyOne zoo": make_split_files("{1}/data/{stem}.png", "{1}/labels.json", format_coco()),
    "supervision by split": make_split_files("{2}/images/{stem}.png", "{2}/labels/{stem}.txt")
    | {"data.yaml": "names: [bolt]"},
    "capitals without a yaml": make_split_files("images/{1}/{stem}.png", "labels/{1}/{stem}.txt") | CLASS_FILE,
    "val_images and val_labels": make_split_files("{0}_images/{stem}.png", "{0}_labels/{stem}.txt") | CLASS_FILE,
    "LabelMe": make_split_files("{0}/{stem}.png", "{0}/{stem}.json", format_labelme()),
}
EXPORTS_WITHOUT_SPLITS = {
    "supervision": {"images/a.png": IMAGE, "labels/a.txt": YOLO_ROW, "data.yaml": "nc: 1\nnames:\n- bolt"},
    "supervision COCO": {"images/a.png": IMAGE, "annotations.json": format_coco()},
    "FiftyOne COCO": {"data/a.png": IMAGE, "labels.json": format_coco()},
    "FiftyOne VOC": {"data/a.png": IMAGE, "labels/a.xml": format_voc()},
    "FiftyOne CVAT": {"data/a.png": IMAGE, "labels.xml": format_cvat()},
    "FiftyOne YOLOv4": {"data/a.png": IMAGE, "data/a.txt": YOLO_ROW, "obj.names": "bolt", "images.txt": "data/a.png"},
    "CVAT task": {"images/default/a.png": IMAGE, "annotations/instances_default.json": format_coco()},
    "makesense": {"a.png": IMAGE, "a.txt": YOLO_ROW, "labels.txt": "bolt\n"},
    "makesense unpacked": {
        "photos/a.png": IMAGE,
        "labels_x_2024/a.txt": YOLO_ROW,
        "labels_x_2024/labels.txt": "0 bolt",
    },
    "VOC siblings": {"Fotos/a.png": IMAGE, "Boxen/A.XML": format_voc()},
    "VoTT unsplit": {
        "JPEGImages/a.png": IMAGE,
        "Annotations/a.xml": format_voc(),
        "ImageSets/Main/bolt.txt": "a.png 1",
    },
    "LabelMe": {"a.png": IMAGE, "a.json": format_labelme(), "settings.json": "{}", "labels.txt": "__ignore__\nbolt"},
    "LabelMe in separate directories": {"photos/a.png": IMAGE, "json/a.json": format_labelme()},
}


def assert_is_val_sample(dataset):
    (sample,) = dataset
    assert (sample.path.name, dataset.names, dataset.notes) == ("a.png", ["bolt"], [])
    np.testing.assert_allclose(sample.boxes, [BOX])


@pytest.mark.parametrize("name", EXPORTS_WITH_SPLITS)
def test_export_with_splits_loads_requested_split(tmp_path, name):
    root = write_export(tmp_path, EXPORTS_WITH_SPLITS[name])
    dataset = load_dataset(root)
    assert_is_val_sample(dataset)
    training = dataset.load_split("train")
    assert [sample.path.name for sample in training] == ["t.png"]
    assert "These are the training images" in training.notes[0]
    with pytest.raises(DetgateError, match=r'(?i)"test".*train'):
        load_dataset(root, "test")


@pytest.mark.parametrize("name", EXPORTS_WITHOUT_SPLITS)
def test_export_without_splits_loads_all_images(tmp_path, name):
    root = write_export(tmp_path, EXPORTS_WITHOUT_SPLITS[name])
    assert_is_val_sample(load_dataset(root))
    with pytest.raises(DetgateError, match='"test"'):
        load_dataset(root, "test")


@pytest.mark.parametrize(
    ("name", "subpath"),
    [
        ("COCO", "annotations/instances_val2017.json"),
        ("Roboflow COCO", "valid/_annotations.coco.json"),
        ("Roboflow VOC", "valid"),
        ("supervision by split", "valid"),
        ("supervision by split", "valid/images"),
        ("VOC in directories of any name", "marks/val"),
    ],
)
def test_export_path_of_one_split_finds_classes_and_sibling_split(tmp_path, name, subpath):
    dataset = load_dataset(write_export(tmp_path, EXPORTS_WITH_SPLITS[name]) / subpath)
    assert (dataset.names, dataset[0].path.name, dataset.load_split("train")[0].path.name) == (
        ["bolt"],
        "a.png",
        "t.png",
    )
    with pytest.raises(DetgateError, match=r'"test".*train'):
        dataset.load_split("test")


@pytest.mark.parametrize(
    "files",
    [
        make_split_files("images/{0}/{stem}.png", "labels/{0}/{stem}.txt")
        | {"data.yaml": "val: images/val\nnames: [bolt]"},
        make_split_files("images/{0}/{stem}.png", "labels/{0}/{stem}.txt") | CLASS_FILE,
        make_split_files("images/{0}/{stem}.png", "Annotations/{0}/{stem}.xml", format_voc()),
    ],
)
def test_export_image_directory_of_all_splits_selects_one_split(tmp_path, files):
    root = write_export(tmp_path, files)
    for images in (root / "images", root, root / "images/val"):
        assert_is_val_sample(load_dataset(root, images=images))
    with pytest.raises(DetgateError, match='the labels are those of "val"'):
        load_dataset(root, images=root / "images/train")
    for image in root.glob("images/*/*.png"):
        write_file(tmp_path / "pool" / image.name, image.read_bytes())
    with pytest.raises(DetgateError, match=r"labels are in .*train: .*t.png"):
        load_dataset(root, images=tmp_path / "pool")


def test_export_same_names_in_several_splits_resolve_within_split(tmp_path):
    files = {f"{split}/{name}": IMAGE for split in ("train", "val2014", "val2017") for name in ("a.png", "b.png")}
    root = write_export(
        tmp_path,
        files | {"train/b.xml": format_voc(), "val2017/a.xml": format_voc(), "annotations/val2017.json": format_coco()},
    )
    assert [len(sample.boxes) for sample in load_dataset(root, "val2017")] == [1, 0]
    assert load_dataset(root / "annotations/val2017.json")[0].path == root / "val2017/a.png"


def test_export_nested_splits_raise(tmp_path):
    root = write_export(
        tmp_path, make_split_files("2024/{0}/{stem}.png", "2024/{0}/{stem}.txt") | {"2025/b.png": IMAGE}
    )
    with pytest.raises(DetgateError, match=r"several splits in subdirectories \(train, val\)"):
        load_dataset(root)


@pytest.mark.parametrize("label", [("a.txt", YOLO_ROW), ("a.xml", format_voc()), ("a.json", format_labelme())])
def test_export_two_images_with_one_label_file_raises(tmp_path, label):
    with pytest.raises(DetgateError, match=r"a.jpg and .*a.png"):
        load_dataset(write_export(tmp_path, {"a.jpg": IMAGE, "a.png": IMAGE} | dict([label])))


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("valid/_annotations.csv", "filename,width,height,class,xmin,ymin,xmax,ymax"),
        ("valid/_annotations.createml.json", '[{"image": "a.png", "annotations": []}]'),
        ("valid/export.json", '[{"result": [{"type": "rectanglelabels"}]}]'),
        ("valid/bolts.tfrecord", "x"),
    ],
)
def test_export_unsupported_format_is_named_in_error(tmp_path, file, content):
    with pytest.raises(DetgateError, match=rf"Found {file[6:]} in .*from_samples") as error:
        load_dataset(write_export(tmp_path, {"valid/a.png": IMAGE, file: content}))
    assert "Add a .txt" not in str(error.value)


def test_export_metadata_csv_among_unlabeled_images_is_not_labels(tmp_path):
    root = write_export(tmp_path, {"a.png": IMAGE, "cameras.csv": "image,camera\na.png,B"})
    dataset = load_dataset(root, metadata=root / "cameras.csv")
    assert (dataset.is_labeled, dataset[0].meta["camera"]) == (False, "B")


def test_export_conflicting_class_files_raise(tmp_path):
    root = write_export(
        tmp_path, {"a.png": IMAGE, "a.txt": YOLO_ROW, "classes.txt": "bolt\nnut", "labels.txt": "nut\nbolt"}
    )
    with pytest.raises(DetgateError, match="list different classes"):
        load_dataset(root)
    write_file(root / "labels.txt", YOLO_ROW)
    shutil.copy(root / "a.png", root / "labels.png")
    assert (load_dataset(root).names, len(load_dataset(root).labels)) == (["bolt", "nut"], 2)
