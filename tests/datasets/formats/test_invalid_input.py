"""For any input, a reader returns a result or raises DetgateError, and it fails fast if a limit is exceeded."""

import json
import random
import re
import struct
import subprocess
import sys
import zlib

import pytest

from pytest_detgate import DetgateError, evaluate
from tests.support.datasets import format_yolo_row, write_file, write_image
from tests.support.label_formats import CVAT_DOCUMENT, MASK_PNG, VOC_DOCUMENT, format_labelme

FUZZ_TOKENS = [
    b"", b"-1", b"1e999", b"nan", b"null", b"[]", b"{}", b'""', b"\x00", b"\xff", b"9" * 30, b"0", b"true", b"[[1]]",
    b"..", b"/", b"a" * 300, b"&a", b"*a", b"\n", b":", b"<", b"1.5", b"1e18", b'"\\ud800"', b'"\\u0000"',
]  # fmt: skip
SHAPES = {"bbox": [1, 2, 30, 40], "segmentation": [[1, 2, 31, 2, 31, 42, 1, 42]], "keypoints": [5, 5, 2]}
ANNOTATION = {"image_id": 1, "category_id": 1, **SHAPES}
RLE = {"segmentation": {"size": [100, 200], "counts": [150, 20, 19830]}}
COCO = {
    "images": [{"id": 1, "file_name": "images/val/a.png", "width": 200, "height": 100}],
    "annotations": [
        ANNOTATION | {"area": 9, "iscrowd": 0},
        ANNOTATION | RLE,
        ANNOTATION | {"attributes": {"rotation": 30}},
    ],
    "categories": [{"id": 1, "name": "bolt", "supercategory": "none"}],
}
RESULT = {
    **ANNOTATION,
    "score": 0.5,
    "poly": SHAPES["segmentation"][0],
    "segmentation": {"size": [100, 200], "counts": "f4d0V[c0"},
}
FILES = {
    "data.yaml": "path: .\nval: [images/val]\nnc: 2\nnames:\n  0: bolt\n  1: nut\n",
    "labels/val/a.txt": "0 0.1 0.1 0.4 0.1 0.4 0.5 0.1 0.5\n1 0.6 0.1 0.9 0.1 0.9 0.5 0.6 0.5\n",
    "coco.json": json.dumps(COCO),
    "voc/a.xml": VOC_DOCUMENT,
    "labelme/a.json": format_labelme(
        {"points": [[1, 2], [30, 40]], "flags": {"wet": True}},
        {"shape_type": "polygon", "points": [[1, 2], [30, 2], [30, 40]], "group_id": 1},
        {"shape_type": "mask", "points": [[10, 20], [12, 21]], "mask": MASK_PNG},
        imageWidth=200,
    ),
    "cvat.xml": CVAT_DOCUMENT.replace("a.png", "images/val/a.png"),
    "results.json": json.dumps([RESULT, RESULT]),
    "saved/a.txt": "0 0.1 0.1 0.4 0.1 0.4 0.5 0.1 0.5 0.9\n",
}


def mutate_tokens(content, rng):
    tokens = re.findall(rb'"[^"]*"|[\w.]+|\W', content)
    for _ in range(rng.randint(1, 2)):
        position = rng.randrange(len(tokens))
        if rng.random() < 0.7:  # Prefer values to punctuation, so that the file often still parses.
            position = rng.choice([index for index, token in enumerate(tokens) if len(token) > 1 or token.isalnum()])
        tokens[position] = rng.choice([*FUZZ_TOKENS, rng.choice(tokens)])
    return b"".join(tokens)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("target", "source", "predictions"),
    [
        ("data.yaml", "data.yaml", None),
        ("labels/val/a.txt", "data.yaml", None),
        ("images/val/a.png", "data.yaml", None),
        ("coco.json", "coco.json", None),
        ("voc/a.xml", "voc", None),
        ("labelme/a.json", "labelme", None),
        ("cvat.xml", "cvat.xml", None),
        ("results.json", "coco.json", "results.json"),
        ("saved/a.txt", "data.yaml", "saved"),
    ],
)
@pytest.mark.slow
def test_evaluate_fuzzed_file_is_consistent_or_raises(tmp_path, target, source, predictions):
    for name, content in FILES.items():
        write_file(tmp_path / name, content)
    for name in ("images/val/a.png", "voc/a.png", "labelme/a.png"):
        write_image(tmp_path / name)
    rng, original, outcomes = random.Random(target), (tmp_path / target).read_bytes(), set()
    for _ in range(500):
        write_file(tmp_path / target, mutate_tokens(original, rng))
        settings = {"geometry": rng.choice(["box", "box", "mask", "obb", "keypoints"]), "keypoint_sigmas": [0.1]}
        model = None if predictions else lambda image: []
        try:
            report = evaluate(model, tmp_path / source, predictions=predictions and tmp_path / predictions, **settings)
            per_class = report.per_class
        except DetgateError:
            outcomes.add("rejected")
            continue
        outcomes.add("evaluated")
        label_count = sum(int((~sample.ignored).sum()) for sample in report.info.dataset)
        tp, fp, fn = report.counts()
        assert per_class[["labels", "tp", "fp", "fn"]].sum().tolist() == [tp + fn, tp, fp, fn]
        # A pose without visible keypoints is also ignored.
        assert tp + fn == label_count or (settings["geometry"] == "keypoints" and tp + fn < label_count)
        assert tp + fp <= (0 if model else 3)
    assert outcomes == {"evaluated", "rejected"} or target.endswith(".png")
    assert "rejected" in outcomes


@pytest.mark.parametrize("counts", ["\x01zz", "o", None, 5])
@pytest.mark.parametrize("area", [{}, {"area": 9}])
def test_evaluate_corrupt_label_rle_raises(tmp_path, counts, area):
    annotation = ANNOTATION | area | {"segmentation": {"size": [100, 200], "counts": counts}}
    write_file(tmp_path / "coco.json", json.dumps(COCO | {"annotations": [annotation]}))
    write_image(tmp_path / "images/val/a.png")
    with pytest.raises(DetgateError, match="not valid RLE"):
        evaluate(lambda image: [], tmp_path / "coco.json", geometry="mask")


def make_oversized_png():
    def pack_chunk(chunk_type, body):
        return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", zlib.crc32(chunk_type + body))

    header = struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + pack_chunk(b"IHDR", header) + pack_chunk(b"IDAT", b"")


NESTED_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
NESTED_ENTITIES = (
    '<!DOCTYPE a [<!ENTITY e0 "x">' + "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 9}">' for n in range(1, 12)) + "]>"
)
LOAD_WITH_RESOURCE_LIMITS = """
import resource, sys
import cv2, hotcoco
from pytest_detgate import DetgateError, load_dataset
used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
try:
    load_dataset(sys.argv[1])
except DetgateError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads its memory usage from /proc")
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.yaml", NESTED_ALIASES + "val: images/val\nnames: *a11", "where a string is expected"),
        ("data.yaml", "val: " + "[" * 500_000, "nest"),
        ("data.yaml", "val: images/val\nnc: 99999999999", "from 0 to 100,000"),
        ("data.yaml", 3 * 2**20, "limit of 2 MB"),
        ("coco.json", 3 * 2**30, "limit of 2,048 MB"),
        ("cvat.xml", NESTED_ENTITIES + "<annotations>&e11;</annotations>", "entities"),
        ("labels/val/day/a.txt", "0 .5 .5 .1 .1\r" * 200_000, "limit of 100,000"),
        ("labels/val/day/a.txt", ("0.5 ", 31_500_000), "line longer than the limit"),
        ("labels/val/day/a.txt", ("\f", 120_000_000), "line longer than the limit"),
        ("images/val/day/a.png", make_oversized_png(), "limit of 500,000,000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_load_dataset_oversized_input_raises_within_resource_limits(data, name, content, message):
    """`content` is the file's content, a string with a repeat count, or the size of a sparse file."""
    content = content[0] * content[1] if isinstance(content, tuple) else content
    path = write_file(data.parent / name, "" if isinstance(content, int) else content)
    if isinstance(content, int):
        with open(path, "wb") as file:
            file.truncate(content)
    command = [sys.executable, "-c", LOAD_WITH_RESOURCE_LIMITS, data if "/" in name else path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert message in process.stdout, process.stderr


def test_evaluate_ten_thousand_boxes_in_one_image_matches_all(data):
    boxes = [(x * 2, y, x * 2 + 2, y + 1) for x in range(100) for y in range(100)]
    write_file(data.parent / "labels/val/day/a.txt", "".join(format_yolo_row(0, box) for box in boxes))
    report = evaluate(lambda image: [(0, 0.9, box) for box in boxes] * int(image[0, 0, 0] == 0), data)
    assert report.where("day/a.png").counts() == (10_000, 0, 0)
