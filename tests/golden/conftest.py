"""Fixtures of the golden tests, which pin the formats and names that users depend on.

They use only real pytest runs and the public API. To regenerate the files in `expected/` after an intended change, run

    UPDATE_GOLDEN=1 pytest tests/golden
"""

import json
import os
import re
from importlib.metadata import version
from pathlib import Path
from textwrap import dedent

import pytest

EXPECTED_DIRECTORY = Path(__file__).with_name("expected")
WIDTH, HEIGHT = 200, 100

# Image name -> (class index, column) of each label. The third image is the only one with a duplicate label.
LABELS = {
    "day/a.png": [(0, 0), (0, 1), (1, 2)],
    "day/b.png": [(0, 0), (0, 1)],
    "night/c.png": [(0, 0), (1, 1), (1, 3), (1, 3)],
    "night/d.png": [],
}

DETECTORS = '''
import numpy as np

SHIPPED = [
    [("bolt", 0.9, 0), ("bolt", 0.8, 1), ("nut", 0.7, 2)],
    [("bolt", 0.9, 0), ("bolt", 0.612341, 1)],
    [("bolt", 0.1, 0), ("bolt", 0.3, 1), ("nut", 0.8, 3)],
    [("nut", 0.95, 4)],
]
CANDIDATE = [
    [("bolt", 0.9, 0), ("bolt", 0.2, 1), ("nut", 0.7, 2), ("washer", 0.6, 4)],
    [("bolt", 0.85, 0)],
    [("bolt", 0.5, 0), ("bolt", 0.3, 1), ("nut", 0.8, 3)],
    [],
]


def make_shape(column, geometry):
    x1, y1, x2, y2 = 40 * column + 5.256, 10, 40 * column + 35, 41
    if geometry == "mask":
        mask = np.zeros((100, 200), bool)
        mask[y1:y2, int(x1) : x2] = True
        return mask
    if geometry == "obb":
        return np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)])
    if geometry == "keypoints":
        return np.array([(x1, y1), (x2, y2)])
    return x1, y1, x2, y2


def look_up(detections, image, geometry="box"):
    """The gray level identifies the image. At half the brightness, its first detection is lost."""
    level = int(image[0, 0, 0])
    rows = detections[(level - 200) // 10] if level >= 200 else detections[(level - 100) // 5][1:]
    return [(name, score, make_shape(column, geometry)) for name, score, column in rows]


def shipped(image):
    return look_up(SHIPPED, image)


def candidate(image):
    return look_up(CANDIDATE, image)


def darken(image):
    return image // 2
'''


def format_label_row(class_index, column, geometry):
    x1, y1, x2, y2 = (40 * column + 5) / WIDTH, 10 / HEIGHT, (40 * column + 35) / WIDTH, 40 / HEIGHT
    box = [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
    corners = [x1, y1, x2, y1, x2, y2, x1, y2]
    values = {"box": box, "mask": corners, "obb": corners, "keypoints": [*box, x1, y1, 2, x2, y2, 2]}[geometry]
    return f"{class_index} {' '.join(f'{value:.6f}' for value in values)}\n"


class GoldenProject:
    """A user's project whose files have the same bytes on every machine."""

    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path
        self.write("detectors.py", DETECTORS)
        self.write("pytest.ini", "[pytest]\npythonpath = .\ndetgate_data = data/data.yaml\njunit_family = xunit1\n")
        self.write_dataset("box")

    def write(self, name, content):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
        return path

    def read(self, name):
        """Return the text of the file `name`, without this machine's paths and versions."""
        text = (self.path / name).read_bytes().decode().replace(str(self.path), "<project>")
        return text.replace(f'"pytest-detgate":"{version("pytest-detgate")}"', '"pytest-detgate":"<version>"')

    def write_dataset(self, geometry):
        for index, (name, labels) in enumerate(LABELS.items()):
            # PGM content, because the bytes of a PNG depend on the encoder.
            self.write(f"data/images/val/{name}", b"P5 200 100 255\n" + bytes([200 + 10 * index]) * WIDTH * HEIGHT)
            rows = "".join(format_label_row(*label, geometry) for label in labels)
            self.write(f"data/labels/val/{name.removesuffix('.png')}.txt", rows)
        keypoints = "kpt_shape: [2, 3]\nkpt_oks_sigmas: [0.1, 0.1]\n" if geometry == "keypoints" else ""
        self.write("data/data.yaml", f"val: images/val\nnames: [bolt, nut, washer]\n{keypoints}")

    def write_model_fixture(self, expression):
        self.write(
            "conftest.py",
            f"""
            import pytest
            from detectors import *
            from pytest_detgate import Model

            @pytest.fixture(scope="session")
            def yolo_model():
                return {expression}
            """,
        )

    def write_tests(self, source):
        header = "import pytest\nfrom detectors import *\nfrom pytest_detgate.conditions import *\n"
        self.write("test_gates.py", header + dedent(source))

    def run(self, *arguments):
        return self.pytester.runpytest("--disable-plugin-autoload", "-pdetgate", *arguments)


class GoldenFiles:
    """The files in `expected/`."""

    def read(self, name):
        return (EXPECTED_DIRECTORY / name).read_bytes().decode()

    def update(self, name, text):
        if os.environ.get("UPDATE_GOLDEN"):
            (EXPECTED_DIRECTORY / name).write_bytes(text.encode())

    def assert_text(self, name, text):
        self.update(name, text)
        assert text.splitlines(keepends=True) == self.read(name).splitlines(keepends=True)

    def assert_json(self, name, value):
        """Compare key order and types too. Floats are compared to 9 decimals."""
        text = json.dumps(value, indent=1)
        self.assert_text(name, re.sub(r"-?\d+\.\d{10,}", lambda match: repr(round(float(match[0]), 9)), text) + "\n")


@pytest.fixture
def golden():
    return GoldenFiles()


@pytest.fixture
def golden_project(pytester, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # Tests rewrite modules within a second.
    monkeypatch.setenv("COLUMNS", "80")
    return GoldenProject(pytester)
