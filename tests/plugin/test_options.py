"""Flags and ini keys."""

import json
import subprocess
import sys

import pytest

from pytest_detgate import DetgateError, evaluate
from pytest_detgate.settings import REPORT_FORMATS, SETTINGS, Settings
from tests.support.datasets import write_file, write_random_coco

UPDATE_FLAGS = {"--detgate-update-baseline": "detgate_update_baseline", "--detgate-accept=why": "detgate_accept"}


@pytest.mark.parametrize("flag", UPDATE_FLAGS)
@pytest.mark.parametrize("source", ["addopts", "override", "PYTEST_ADDOPTS", "argument file", "conftest.py"])
def test_update_flag_outside_command_line_is_usage_error(project, monkeypatch, flag, source):
    project.write_gate("no_regression")
    arguments = []
    if source == "addopts":
        project.write_ini("detgate_data = data/data.yaml", f"addopts = {flag}")
    elif source == "override":
        arguments, source = ["-o", f"addopts={flag}"], "addopts"
    elif source == "PYTEST_ADDOPTS":
        monkeypatch.setenv(source, flag)
    elif source == "argument file":
        arguments = [f"@{write_file(project.path / 'arguments.txt', flag)}"]
    else:
        conftest = project.path / "conftest.py"
        write_file(
            conftest,
            f"{conftest.read_text()}\ndef pytest_configure(config): config.option.{UPDATE_FLAGS[flag]} = 'why'",
        )
    result = project.run(*arguments)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert source in result.flat_text
    assert "every run accept its own results" in result.flat_text
    assert not (project.path / "detgate-baseline.json").exists()


def test_accept_flag_with_blank_reason_is_error(project):
    project.write_gate("no_regression")
    assert "Pass the reason" in project.run("--detgate-accept= ").flat_text


@pytest.mark.parametrize(
    ("ini", "flags", "expected_text"),
    [
        ("detgate_modle = a.pt", [], 'Did you mean "detgate_model"?'),
        ("detgat_conf = 0.3", [], 'Did you mean "detgate_conf"?'),
        ("", ["-o", "detgate_cnof=0.3"], 'Did you mean "detgate_conf"?'),
        ("", ["--detgate-cnof=0.3"], 'Did you mean "--detgate-conf"?'),
        ("", ["--detgate-model="], "is empty"),
        ("detgate_conf = 25", [], "write 0.25"),
        ("detgate_table = some", [], "worst, all or none"),
        ("detgate_class_map = a", [], "key = value"),
        ("detgate_model = a\ndetgate_predictions = b", [], "Both"),
        ("", ["--detgate-model=a", "--detgate-predictions=b"], "Both"),
        ("addopts = --detgate-update-baseline", [], "is in addopts"),
    ],
)
def test_invalid_setting_is_usage_error(project, ini, flags, expected_text):
    project.write_ini(ini)
    project.write_gate("min_recall(0)")
    result = project.run(*flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert expected_text in result.flat_text


def test_relative_paths_resolve_from_ini_file_or_invocation_directory(project, monkeypatch):
    (project.path / "conftest.py").unlink()
    write_random_coco(project.path / "my set", 0)
    project.write_ini("detgate_data = my set/labels.json", "detgate_model = absent.pt", "detgate_conf = 0.9")
    project.write_gate("min_recall(0)")
    monkeypatch.chdir(project.path / "my set")
    flags = [
        "--detgate-predictions=results.json",
        "--detgate-conf=0.4",
        "--detgate-json=out/r.json",
        "-p",
        "no:cacheprovider",
    ]
    project.run("..", *flags).assert_outcomes(passed=1)
    assert json.loads((project.path / "my set/out/r.json").read_text())["evaluations"][0]["conf"] == 0.4
    project.write_gate("max_latency(100)")
    assert "max_latency needs a model" in project.run("..", *flags).flat_text


@pytest.mark.parametrize("table", ["tool.pytest.ini_options", "tool.pytest"])
def test_toml_settings_with_native_types_are_parsed(project, table):
    (project.path / "tox.ini").unlink()
    lines = ['detgate_data = "data"', "detgate_conf = 0.05", "detgate_trust_weights = false"]
    write_file(project.path / "pyproject.toml", "\n".join([f"[{table}]", *lines, 'detgate_class_map = ["x = nut"]']))
    project.write_gate("min_recall(1, cls='bolt')")
    project.run().assert_outcomes(passed=1)
    write_file(project.path / "pyproject.toml", "\n".join([f"[{table}]", *lines, "detgate_imgsz = [480, 640]"]))
    assert "detgate_imgsz=(480, 640) would be ignored" in project.run().flat_text


def test_settings_match_table_and_evaluate_validates_names(data):
    assert [*Settings.__annotations__] == [
        *(name for name in SETTINGS if name not in REPORT_FORMATS),
        "report_paths",
        "is_conf_default",
    ]
    for settings, expected_text in (
        ({"cnof": 1}, 'mean "conf"'),
        ({"html": "r.html"}, "would be ignored"),
        ({"predictions": "p"}, "Both"),
    ):
        with pytest.raises(DetgateError, match=expected_text):
            evaluate(lambda image: [], data, **settings)


def test_run_without_gates_imports_and_prints_nothing(project):
    project.write_ini("detgate_model = absent.pt", "detgate_data = absent", "detgate_html = out/r.html")
    write_file(project.path / "test_it.py", "def test_it(): ...")
    script = "import pytest, sys; pytest.main(['-q', '--disable-plugin-autoload', '-pdetgate']); print(*sys.modules)"
    *printed, loaded = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert not {"numpy", "pandas", "cv2", "torch", "yaml", "msgspec", "PIL"} & set(loaded.split())
    assert "1 passed" in printed[-1]
    assert "detgate" not in "".join(printed)
    assert not (project.path / "out").exists()
    plugin_modules = {name for name in loaded.split() if name.startswith("pytest_detgate.plugin.")}
    assert plugin_modules == {"pytest_detgate.plugin.markers", "pytest_detgate.plugin.options"}
