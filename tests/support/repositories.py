"""Real git repositories in temporary directories."""

import os
import shlex
import shutil
import subprocess

import pytest

UPDATE, BASE, ACCEPT = "--detgate-update-baseline", "--detgate-base-ref=main", "--detgate-accept=worth it"
needs_lfs = pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not installed")
_GIT_CONFIG = ["user.name=test", "user.email=test@example.com", "commit.gpgsign=false", "protocol.file.allow=always"]


def run_git(directory, *arguments, **environment):
    config_arguments = [argument for setting in _GIT_CONFIG for argument in ("-c", setting)]
    command = ["git", *config_arguments, *map(str, arguments)]
    process = subprocess.run(command, cwd=directory, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def commit_all(directory):
    run_git(directory, "add", "-A")
    run_git(directory, "commit", "--allow-empty", "-qm", "change")


def init_repository(directory):
    """Commit the content of `directory` to a new repository's `main`, and check out a new branch."""
    run_git(directory, "init", "-qb", "main")
    commit_all(directory)
    run_git(directory, "switch", "-qc", "branch")


def merge_branch(directory):
    """Commit the content of `directory`, and fast-forward `main` to it."""
    commit_all(directory)
    run_git(directory, "branch", "-f", "main")


def run_suggested_command(directory, message):
    """Run the first git command that `message` quotes in backticks."""
    command = shlex.split(message.split("`")[1])
    assert command[0] == "git"
    run_git(directory, *command[1:])
