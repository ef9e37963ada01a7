"""Copies of Ultralytics that differ from the installed one: edited by a team, or renamed by a later release."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import ultralytics

from pytest_detgate import evaluate
from tests.support.datasets import ROOT, TRAYS_DATA, TRAYS_WEIGHTS
from tests.support.pickles import DirectoryCreator

pytestmark = pytest.mark.torch

EVALUATE_SCRIPT = """
import json, sys, pytest_detgate
from pytest_detgate.inference.backends.ultralytics import installation
if sys.argv[1] == "True":
    installation.is_unmodified_release = lambda: True
for model in sys.argv[3:]:
    try:
        report = pytest_detgate.evaluate(model, pytest_detgate.load_dataset(sys.argv[2])[:6], cache_dir="cache")
        print("#", json.dumps([list(report.counts()), report.info.engine]))
    except pytest_detgate.DetgateError as error:
        print("#", json.dumps(str(error)))
"""


class UltralyticsCopy:
    """A copy of Ultralytics in the working directory of a subprocess, where it shadows the installed package."""

    def __init__(self, directory):
        self.directory = directory
        shutil.copytree(
            Path(ultralytics.__file__).parent, directory / "ultralytics", ignore=shutil.ignore_patterns("*.jpg")
        )

    def rename_identifiers(self, **names):
        pattern = re.compile(rf"\b({'|'.join(names)})\b")
        for path in (self.directory / "ultralytics").rglob("*.py"):
            text = path.read_text("utf-8")
            if pattern.search(text):
                path.write_text(pattern.sub(lambda match: names[match[0]], text), "utf-8")

    def evaluate_models(self, *models, is_release=False):
        command = [sys.executable, "-c", EVALUATE_SCRIPT, str(is_release), TRAYS_DATA, *models]
        python_path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
        process = subprocess.run(
            command, cwd=self.directory, env=os.environ | {"PYTHONPATH": python_path}, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return [json.loads(line[2:]) for line in process.stdout.splitlines() if line.startswith("# ")]


@pytest.fixture
def package(tmp_path):
    return UltralyticsCopy(tmp_path)


@pytest.fixture
def counts(six_trays):
    return list(evaluate(TRAYS_WEIGHTS, six_trays).counts())


def test_evaluate_edited_ultralytics_uses_the_edit_and_not_the_cache(package, six_trays):
    counts = list(evaluate(TRAYS_WEIGHTS, six_trays, cache_dir=package.directory / "cache").counts())
    assert package.evaluate_models(TRAYS_WEIGHTS) == [[counts, "torch (6 cached)"]]
    with open(package.directory / "ultralytics/engine/predictor.py", "a") as file:
        file.write("\ncall = BasePredictor.__call__\n")
        file.write("BasePredictor.__call__ = lambda *a, **k: [result[:1] for result in call(*a, **k)]\n")
    assert package.evaluate_models(TRAYS_WEIGHTS) == [[[6, 0, counts[0] + counts[2] - 6], "predict() (6 images run)"]]


def test_evaluate_with_renamed_internals_falls_back_and_stays_safe(package, counts):
    torch.save(
        torch.load(TRAYS_WEIGHTS, weights_only=False) | {"x": DirectoryCreator(package.directory / "ran")},
        package.directory / "a.pt",
    )
    package.rename_identifiers(
        SAFE_LOAD="GUARDED", pre_transform="resize", TorchNMS="Suppression", done_warmup="is_warm"
    )
    result, pickle_error = package.evaluate_models(TRAYS_WEIGHTS, "a.pt", is_release=True)
    assert result == [counts, "predict() (6 images run)"]
    assert "detgate_trust_weights" in pickle_error
    assert not (package.directory / "ran").exists()


def test_sandbox_with_renamed_safety_flag_raises(package):
    package.rename_identifiers(AUTOINSTALL="MAY_INSTALL")
    (error,) = package.evaluate_models(TRAYS_WEIGHTS, is_release=True)
    assert "cannot be prevented from installing packages" in error
