"""A local runner for the shell steps of the CI recipes."""

import contextlib
import os
import re
import subprocess
from dataclasses import dataclass

import pytest
import yaml

from tests.support.datasets import ROOT, write_file
from tests.support.repositories import run_git

RECIPE_DIRECTORY = ROOT / "docs/ci"
ZERO_SHA = "0" * 40


def read_recipe(service):
    return yaml.safe_load((RECIPE_DIRECTORY / f"{service}.yml").read_text())


def write_program(path, source):
    write_file(path, source).chmod(0o755)


def run_shell(command, directory, program_directory, variables):
    """Run `command` with the stubs in `program_directory`, and without the variables of the CI that runs the tests."""
    environment = {"HOME": os.environ["HOME"], "PATH": f"{program_directory}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(
        command, cwd=directory, env=environment | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def run_github_step(step, context, directory, program_directory, variables):
    """Run `step`, with the `${{ name }}` expressions in its `env` replaced from `context`."""
    step_variables = {
        name: re.sub(r"\$\{\{ (\S+) }}", lambda match: context.get(match[1], ""), value)
        for name, value in step.get("env", {}).items()
    }
    return run_shell(["bash", "-ec", step["run"]], directory, program_directory, variables | step_variables)


@dataclass
class Job:
    returncode: int  # Of the shell steps, in which pytest is a stub.
    output: str
    pytest_result: pytest.RunResult | None = None


class Pipeline:
    """A CI service that runs a recipe's gates job on a shallow clone of `project`.

    The installers are stubs. The stub for pytest saves its arguments, with which pytest then runs in this process.
    """

    def __init__(self, project, directory):
        self._project, self._program_directory = project, directory / "bin"
        self._arguments_path = directory / "pytest-arguments"
        self.workspace, self.runner_directory = directory / "workspace", directory / "runner"
        self._github_steps = read_recipe("github")["jobs"]["gates"]["steps"]
        self.checkout_inputs = self._github_steps[0]["with"]
        for name in ("sudo", "apt-get", "pip"):
            write_program(self._program_directory / name, "#!/bin/sh\n")
        write_program(
            self._program_directory / "pytest", f"#!/bin/sh\nprintf '%s\\n' \"$@\" > '{self._arguments_path}'"
        )

    def run(self, event, head_sha, base_sha, **variables):
        """Run the job for `event`, such as "github push", whose payload has `base_sha` in the documented field."""
        service, event_name = event.split()
        run_job = self._run_github_job if service == "github" else self._run_gitlab_job
        process = run_job(event_name, head_sha, base_sha, variables)
        job = Job(process.returncode, process.stdout)
        print(job.output)
        if self._arguments_path.exists():
            with contextlib.chdir(self.workspace):
                job.pytest_result = self._project.run(*self._arguments_path.read_text().splitlines())
        return job

    def _check_out(self, revision, depth):
        run_git(self.workspace.parent, "init", self.workspace)
        run_git(self.workspace, "remote", "add", "origin", self._project.path.as_uri())
        run_git(self.workspace, "fetch", "--no-tags", f"--depth={depth}", "origin", revision)
        run_git(self.workspace, "checkout", "--detach", "FETCH_HEAD", GIT_LFS_SKIP_SMUDGE="1")

    def _run_github_job(self, event_name, head_sha, base_sha, variables):
        assert event_name in read_recipe("github")[True] or event_name == "schedule"  # YAML reads `on` as True.
        self._check_out(self.checkout_inputs.get("ref", head_sha), self.checkout_inputs.get("fetch-depth", 1))
        if self.checkout_inputs["lfs"]:
            run_git(self.workspace, "lfs", "install", "--local")
            run_git(self.workspace, "lfs", "pull")
        context = {
            # After a push to a pull request, `before` is the branch's own previous commit.
            "pull_request": {"github.event.before": run_git(self._project.path, "rev-parse", "branch")},
            "merge_group": {"github.event.merge_group.base_sha": base_sha},
            "push": {"github.event.before": base_sha},
        }.get(event_name, {})
        environment_path = write_file(self.runner_directory / "environment", "")
        variables |= {
            "GITHUB_EVENT_NAME": event_name,
            "GITHUB_SHA": head_sha,
            "GITHUB_ENV": str(environment_path),
            "RUNNER_TEMP": str(self.runner_directory),
        }
        for step in (step for step in self._github_steps if "run" in step):
            variables |= dict(line.split("=", 1) for line in environment_path.read_text().splitlines())
            process = run_github_step(step, context, self.workspace, self._program_directory, variables)
            if process.returncode:
                break
        return process

    def _run_gitlab_job(self, event_name, head_sha, base_sha, variables):
        self._check_out(head_sha, depth=1)
        if event_name in ("detached", "merged_result", "merge_train"):
            merge_base_sha = run_git(self._project.path, "merge-base", "main", "branch")
            variables |= {
                "CI_COMMIT_BEFORE_SHA": ZERO_SHA,
                "CI_MERGE_REQUEST_EVENT_TYPE": event_name,
                "CI_MERGE_REQUEST_DIFF_BASE_SHA": base_sha if event_name == "detached" else merge_base_sha,
                "CI_MERGE_REQUEST_TARGET_BRANCH_SHA": "" if event_name == "detached" else base_sha,
            }
        else:
            variables |= {"CI_COMMIT_BEFORE_SHA": base_sha}
        job = read_recipe("gitlab")["detector-gates"]
        script = "\n".join([*job["before_script"], *job["script"]])
        return run_shell(["sh", "-ec", script], self.workspace, self._program_directory, variables)
