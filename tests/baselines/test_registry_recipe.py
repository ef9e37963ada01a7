"""The promotion script, run as it is written with real weights, against a stub for MLflow."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.ci import RECIPE_DIRECTORY
from tests.support.datasets import TRAYS_DATA, TRAYS_WEIGHTS

pytestmark = pytest.mark.torch


class Registry:
    """The stub for `MlflowClient` and `download_artifacts`. It has one model, named "trays"."""

    def __init__(self, weights_by_version):
        self.weights_by_version, self.aliases = weights_by_version, {"champion": "1", "challenger": "2"}
        self.aliases_moved_during_run = {}

    def get_registered_model(self, name):
        assert name == "trays"
        return SimpleNamespace(aliases=dict(self.aliases))

    def set_registered_model_alias(self, name, alias, version):
        assert name == "trays"
        self.aliases[alias] = version

    def download_artifacts(self, artifact_uri, dst_path):
        Path(dst_path).mkdir()
        if weights := self.weights_by_version[artifact_uri.removeprefix("models:/trays/")]:
            shutil.copy(weights, Path(dst_path, "best.pt"))
        self.aliases |= self.aliases_moved_during_run
        return dst_path


@pytest.fixture(scope="module")
def worse_weights(tmp_path_factory):
    """The example's weights, with lower class scores."""
    import torch

    checkpoint = torch.load(TRAYS_WEIGHTS, weights_only=False)
    for branch in checkpoint["model"].model[-1].cv3:
        branch[-1].bias.data -= 3
    path = tmp_path_factory.mktemp("weights") / "worse.pt"
    torch.save(checkpoint, path)
    return path


@pytest.fixture
def registry(project, worse_weights, monkeypatch, tmp_path_factory):
    """A registry whose challenger, version 2, is better than its champion. Version 3 is as bad as the champion."""
    (project.path / "conftest.py").unlink()
    project.write_ini(f"detgate_data = {TRAYS_DATA}", f"detgate_cache_dir = {tmp_path_factory.getbasetemp() / 'cache'}")
    project.write_gate("no_regression('recall')")
    registry = Registry({"1": worse_weights, "2": TRAYS_WEIGHTS, "3": worse_weights})

    def run_pytest_in_process(command):
        assert command[:3] == [sys.executable, "-m", "pytest"]
        return int(project.run(*command[3:]).ret)

    monkeypatch.setitem(sys.modules, "mlflow", SimpleNamespace(MlflowClient=lambda: registry))
    monkeypatch.setitem(sys.modules, "mlflow.artifacts", registry)
    monkeypatch.setattr(subprocess, "call", run_pytest_in_process)
    monkeypatch.setattr(sys, "argv", ["promote.py", "trays"])
    return registry


def run_script():
    runpy.run_path(str(RECIPE_DIRECTORY / "promote.py"), run_name="__main__")


def test_promote_with_better_challenger_moves_champion(registry, capsys):
    run_script()
    assert registry.aliases == {"champion": "2", "challenger": "2"}
    assert "v1-best.pt" in capsys.readouterr().out


def test_promote_with_worse_challenger_keeps_champion(registry, capsys):
    registry.aliases = {"champion": "2", "challenger": "3"}
    with pytest.raises(SystemExit, match="pytest exited with code 1"):
        run_script()
    assert registry.aliases["champion"] == "2"
    assert "decreased from" in capsys.readouterr().out


def test_promote_with_challenger_moved_during_run_promotes_evaluated_version(registry):
    registry.aliases_moved_during_run = {"challenger": "3"}
    run_script()
    assert registry.aliases == {"champion": "2", "challenger": "3"}


def test_promote_with_champion_moved_during_run_keeps_new_champion(registry):
    registry.aliases_moved_during_run = {"champion": "3"}
    with pytest.raises(SystemExit, match="changed from version 1 to 3"):
        run_script()
    assert registry.aliases["champion"] == "3"


@pytest.mark.parametrize(
    "markers",
    [["min_recall(0.5)"], ["skip", "no_regression"], [f"no_regression(reference={str(TRAYS_WEIGHTS)!r})"]],
    ids=["threshold only", "skipped", "other reference"],
)
def test_promote_without_comparison_with_champion_keeps_champion(registry, project, markers, capsys):
    project.write_gate(*markers)
    with pytest.raises(SystemExit, match="Not promoted") as raised:
        run_script()
    assert "no gate compared with" in f"{raised.value} {capsys.readouterr().out}"
    assert registry.aliases["champion"] == "1"


@pytest.mark.parametrize("alias", ["champion", "challenger"])
def test_promote_without_alias_exits_with_its_name(registry, alias):
    del registry.aliases[alias]
    expected_aliases = dict(registry.aliases)
    with pytest.raises(SystemExit, match=f"trays has no alias '{alias}'"):
        run_script()
    assert registry.aliases == expected_aliases


def test_promote_without_champion_weights_keeps_champion(registry):
    registry.weights_by_version["1"] = None
    with pytest.raises(SystemExit, match=r"version 1 of trays has no best\.pt"):
        run_script()
    assert registry.aliases["champion"] == "1"


def test_promote_with_challenger_already_champion_runs_no_gates(registry, capsys):
    registry.aliases["challenger"] = "1"
    run_script()
    assert capsys.readouterr().out == "Version 1 of trays is already the champion.\n"
