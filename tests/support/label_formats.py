"""Builders of minimal label files and results files in each format."""

import base64
import json

import cv2
import numpy as np

from tests.support.datasets import write_file, write_image

IMAGE = object()  # As the content of a file in `write_export`, this stands for a blank image.
BOX = [80, 30, 120, 70]  # The default box of every builder.
YOLO_ROW = "0 0.5 0.5 0.2 0.4\n"
RESULT_XYWH = [5, 10, 30, 30]
MASK_PIXELS = np.array([[0, 1, 1], [0, 0, 1]], np.uint8)
MASK_PNG = base64.b64encode(cv2.imencode(".png", MASK_PIXELS)[1]).decode()


def format_bndbox(box):
    fields = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    return "<bndbox>" + "".join(f"<{tag}>{value}</{tag}>" for tag, value in fields) + "</bndbox>"


VOC_DOCUMENT = f"""<annotation><filename>stale.jpg</filename><size><width>0</width><height>0</height></size>
<object><part><name>head</name>{format_bndbox([1, 1, 2, 2])}</part>\
<name> bolt </name>{format_bndbox([10.0, 20, "40.0", 60])}</object>
<object><name>bolt</name><difficult>1</difficult>{format_bndbox([100, 20, 140, 60])}</object></annotation>"""

CVAT_DOCUMENT = """<annotations><meta><task>
<labels><label><name>nut</name></label><label><name>bolt</name></label></labels></task></meta>
<image name="a.png" subset="Validation" width="200" height="100">
<box label="bolt" xtl="10" ytl="20" xbr="50" ybr="40" rotation="90.0"/><tag label="nut"/>
<polygon label="nut" points="1,2;9,2;9,8;1,9"/></image>
<image name="b.png" subset="Train" width="200" height="100"/></annotations>"""


def format_voc(box=BOX, name="bolt", extra_xml=""):
    return f"<annotation><object><name>{name}</name>{format_bndbox(box)}{extra_xml}</object></annotation>"


def format_coco(annotations=({},), image=None):
    """Return a COCO document with one image. `annotations` and `image` override the default fields."""
    default_annotation = {"image_id": 1, "category_id": 1, "bbox": [80, 30, 40, 40]}
    return json.dumps(
        {
            "images": [{"id": 1, "file_name": "a.png", "width": 200, "height": 100} | (image or {})],
            "annotations": [default_annotation | annotation for annotation in annotations],
            "categories": [{"id": 1, "name": "bolt"}],
        }
    )


def format_cvat(shapes='<box label="bolt" xtl="80" ytl="30" xbr="120" ybr="70"/>', extra_xml=""):
    return f'<annotations><image name="a.png" width="200" height="100">{shapes}</image>{extra_xml}</annotations>'


def format_labelme(*shapes, **fields):
    shapes = shapes or [{"points": [[120, 70], [80, 30]]}]
    shapes = [{"label": "bolt", "shape_type": "rectangle", "group_id": None} | shape for shape in shapes]
    return json.dumps({"version": "5", "shapes": shapes, "imagePath": "..\\a.png", "imageData": None} | fields)


def write_export(directory, files):
    """Write `files`, a mapping from relative paths to contents, to a subdirectory of `directory`, and return it."""
    root = directory / "set"
    for name, content in files.items():
        if content is IMAGE:
            write_image(root / name)
        else:
            write_file(root / name, content)
    return root


def write_results(directory, *entries):
    """Write a COCO results file. Each of `entries` overrides the default fields of one result."""
    results = [{"image_id": "a", "category_id": 1, "bbox": RESULT_XYWH, "score": 0.9} | entry for entry in entries]
    return write_file(directory / "results.json", json.dumps(results))
