"""A user's project, in which tests run pytest with the plugin."""

from textwrap import dedent

import msgspec

from tests.support.datasets import DETECTIONS, LABELS, write_file, write_yolo_dataset


class Project:
    """A directory with the `LABELS` dataset, and a scripted detector that logs its calls."""

    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path
        write_yolo_dataset(self.path / "data", LABELS)
        self.write_ini("detgate_data = data/data.yaml")
        self.write_detections(DETECTIONS)
        pytester.makeconftest("""
            import json, pathlib, pytest
            HERE = pathlib.Path(__file__).parent

            def detect(image):
                with open(HERE / "calls.log", "a") as log:
                    log.write("x")
                return json.loads((HERE / "detections.json").read_text())[image[0, 0, 0]]

            @pytest.fixture(scope="session")
            def yolo_model():
                return detect
        """)

    @property
    def call_count(self):
        log = self.path / "calls.log"
        return len(log.read_text()) if log.exists() else 0

    def write_ini(self, *lines):
        self.pytester.makeini("\n".join(["[pytest]", *lines]))

    def write_detections(self, detections):
        write_file(self.path / "detections.json", msgspec.json.encode(detections))

    def write_tests(self, source, name="test_it"):
        header = "import pytest\nfrom pytest_detgate.conditions import *\n"
        write_file(self.path / f"{name}.py", header + dedent(source))

    def write_gate(self, *markers):
        self.write_tests("".join(f"@pytest.mark.{marker}\n" for marker in markers) + "def test_gate(): ...\n")

    def run(self, *args, subprocess=False):
        """Run pytest. The result also has the whole output as `text`, and on a single line as `flat_text`."""
        subprocess = subprocess or "-n2" in args
        run = self.pytester.runpytest_subprocess if subprocess else self.pytester.runpytest
        result = run("--disable-plugin-autoload", "-pdetgate", *(["-pxdist"] if subprocess else []), *args)
        result.text = result.stdout.str() + "\n" + result.stderr.str()
        result.flat_text = " ".join(result.text.split())
        return result
