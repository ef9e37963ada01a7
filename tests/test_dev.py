"""dev.py says in one line what to do if it lacks the Python that it needs."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.datasets import ROOT, write_file


def run_dev_script(directory):
    """Run a copy of dev.py that needs Python 3.99, and return the exit code and the lines of its output."""
    shutil.copy(ROOT / "dev.py", directory)
    write_file(directory / ".python-version", "3.99\n")
    environment = os.environ | {"PATH": str(directory / "bin")}
    command = [sys.executable, directory / "dev.py", "example"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    return process.returncode, (process.stdout + process.stderr).splitlines()


@pytest.mark.parametrize("has_inactive_shim", [False, True])
def test_dev_without_required_python_says_how_to_install_it(tmp_path, has_inactive_shim):
    if has_inactive_shim:
        write_file(tmp_path / "bin/python3.99", "#!/bin/sh\necho 'pyenv: command not found' >&2; exit 127").chmod(0o755)
    exit_code, (line,) = run_dev_script(tmp_path)
    assert exit_code == 1
    assert "`uv python install 3.99`" in line
    assert not (tmp_path / ".venv").exists()


def test_dev_with_outdated_environment_leaves_it_and_says_to_delete_it(tmp_path):
    marker = write_file(tmp_path / ".venv/pyvenv.cfg", "version = 3.11.7")
    exit_code, (line,) = run_dev_script(tmp_path)
    assert exit_code == 1
    assert line.endswith(".venv does not have Python 3.99. Delete it, and run this command again.")
    assert marker.exists()
