"""The same shapes and attributes are read from every format."""

import numpy as np
import pytest

from pytest_detgate import evaluate, load_dataset
from tests.support.label_formats import (
    IMAGE,
    MASK_PIXELS,
    MASK_PNG,
    format_coco,
    format_cvat,
    format_labelme,
    format_voc,
    write_export,
)

VOC_ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "labels.json",
            format_coco(annotations=[{"bbox": [70, 45, 60, 10], "segmentation": [], "attributes": {"rotation": 90}}]),
        ),
        ("annotations.xml", format_cvat('<box label="bolt" xtl="70" ytl="45" xbr="130" ybr="55" rotation="90"/>')),
        ("a.xml", format_voc([70, 45, 130, 55], extra_xml=VOC_ROTATION)),
        ("a.json", format_labelme({"shape_type": "rotation", "points": [[105, 20], [105, 80], [95, 80], [95, 20]]})),
    ],
)
def test_rotated_box_in_any_format_gives_same_corners(tmp_path, name, content):
    dataset = load_dataset(write_export(tmp_path, {"a.png": IMAGE, name: content}))
    assert dataset[0].boxes.tolist() == [[95, 20, 105, 80]]
    detections = [("bolt", 1, [(95, 20), (105, 20), (105, 80), (95, 80)])]
    assert evaluate(lambda image: detections, dataset, geometry="obb", match_iou=0.999).counts() == (1, 0, 0)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "annotations.xml",
            format_cvat('<mask label="bolt" rle="1, 2, 2, 1" left="10" top="20" width="3" height="2"/>'),
        ),
        ("a.json", format_labelme({"shape_type": "mask", "points": [[10, 20], [12, 21]], "mask": MASK_PNG})),
    ],
)
def test_brush_mask_in_any_format_gives_same_pixels(tmp_path, name, content):
    mask = np.zeros((100, 200), bool)
    mask[20:22, 10:13] = MASK_PIXELS
    root = write_export(tmp_path, {"a.png": IMAGE, name: content})
    assert evaluate(lambda image: [("bolt", 1, mask)], root, geometry="mask", match_iou=0.99).counts() == (1, 0, 0)


def test_custom_fields_in_any_format_become_metadata_and_attributes(tmp_path):
    custom_fields = {"attributes": {"Rust": "heavy"}, "occluded": True}
    tag = '<tag label="night"><attribute name="camera">B</attribute></tag>'
    box = '<box label="a" occluded="1" xtl="1" ytl="1" xbr="9" ybr="9"><attribute name="rust">heavy</attribute></box>'
    attributes = (
        "<occluded>1</occluded><attributes><attribute><name>rust</name><value>heavy</value></attribute></attributes>"
    )
    files = {
        "labels.json": format_coco(
            annotations=[custom_fields], image={"camera": "B", "extra": {"user_tags": ["night"]}}
        ),
        "annotations.xml": format_cvat(tag + box, '<image name="b.png"/>'),
        "voc/a.xml": format_voc(extra_xml=attributes),
    }
    root = write_export(tmp_path, files)
    datasets = [load_dataset(root / name) for name in ("labels.json", "annotations.xml", "voc")]
    for dataset in datasets:
        row = dataset.label_attributes.get_row(0)
        assert (row["rust"], row["OCCLUDED"], len(row)) == ("heavy", True, 2)
    assert datasets[0][0].meta == {"folder": "", "night": True, "camera": "B"}
    assert [(sample.meta["tag"], sample.meta["night"], sample.meta["camera"]) for sample in datasets[1]] == [
        ("night", True, "B"),
        (None, False, None),
    ]


def test_real_dataset_in_five_formats_gives_same_boxes(shared):
    root = shared / "one-set-many-formats"
    sources = ["pascalvoc_format", "coco_format_v1/instances_default.json", "coco_format_v2/instances_v2.json"]
    voc, *others = (
        load_dataset(root / "gts" / source, images=root / "images")
        for source in [*sources, "cvat_format", "yolo_format"]
    )

    def list_objects(dataset):
        rows = [
            (sample.name, dataset.names[cls], *box)
            for sample in dataset
            for cls, box in zip(sample.classes, sample.boxes.round(2), strict=True)
        ]
        return sorted(rows)

    assert (len(list_objects(voc)), sum(sample.ignored.sum() for sample in voc)) == (273, 38)
    assert evaluate(lambda image: [], voc).counts() == (0, 0, 235)
    for other in others:
        assert list_objects(other) == list_objects(voc)
