"""The comment job of the GitHub recipe, run as it is written against a stub for `gh`."""

import json
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import gh_stub
from tests.support.ci import read_recipe, run_github_step, write_program
from tests.support.datasets import write_file

WORKFLOW = read_recipe("github")
JOB = WORKFLOW["jobs"]["comment"]
HEAD_SHA, OLD_SHA = "a" * 40, "b" * 40
BOT, MARKER = "github-actions[bot]", "<!-- detgate -->"
PASSED_REPORT, FAILED_REPORT = "## detgate passed: 2 of 2 gates passed\n", "## detgate FAILED: 1 of 2 gates failed\n"


class PullRequest:
    def __init__(self, directory):
        self._directory, self._comments, self.failing_request = directory, [], None
        write_program(directory / "bin/gh", f'#!/bin/sh\nexec {shlex.join([sys.executable, gh_stub.__file__])} "$@"')

    @property
    def bodies(self):
        return [comment["body"] for comment in self._comments]

    def add_comment(self, login, body):
        self._comments.append({"id": len(self._comments), "user": {"login": login}, "body": body})

    def run_comment_step(self, report, gates_result="success", head_sha=HEAD_SHA):
        """Run the step in a new workspace, to which `report` was downloaded unless it is None. Return its exit code."""
        workspace = Path(tempfile.mkdtemp(dir=self._directory))
        if report is not None:
            write_file(workspace / "detgate.md", report)
        state = {"head_sha": HEAD_SHA, "comments": self._comments, "failing_request": self.failing_request}
        state_path = write_file(self._directory / "state.json", json.dumps(state))
        context = {
            "github.event.pull_request.number": "7",
            "github.event.pull_request.head.sha": head_sha,
            "needs.gates.result": gates_result,
        }
        variables = {
            "GH_STUB_STATE": str(state_path),
            "GITHUB_SERVER_URL": "https://example.com",
            "GITHUB_REPOSITORY": "owner/name",
            "GITHUB_RUN_ID": "99",
        }
        process = run_github_step(JOB["steps"][-1], context, workspace, self._directory / "bin", variables)
        print(process.stdout)
        self._comments = json.loads(state_path.read_text())["comments"]
        return process.returncode


@pytest.fixture
def pull_request(tmp_path):
    if not shutil.which("jq"):
        pytest.skip("jq is not installed")
    return PullRequest(tmp_path)


def test_comment_step_after_second_run_has_one_comment_with_latest_report(pull_request):
    assert pull_request.run_comment_step(PASSED_REPORT) == 0
    assert [body.endswith(PASSED_REPORT) for body in pull_request.bodies] == [True]
    assert pull_request.run_comment_step(FAILED_REPORT, "failure") == 0
    status = f"Gates job for {HEAD_SHA}: [failure](https://example.com/owner/name/actions/runs/99)"
    assert pull_request.bodies == [f"{MARKER}\n\n{status}\n\n{FAILED_REPORT}"]


@pytest.mark.parametrize(("report", "gates_result"), [(None, "failure"), (None, "cancelled"), ("", "failure")])
def test_comment_step_without_report_replaces_passing_comment(pull_request, report, gates_result):
    pull_request.add_comment(BOT, f"{MARKER}\n\n{PASSED_REPORT}")
    assert pull_request.run_comment_step(report, gates_result) == 0
    (body,) = pull_request.bodies
    assert "detgate has no report" in body
    assert f"[{gates_result}]" in body
    assert "passed" not in body


def test_comment_step_for_old_commit_keeps_comment(pull_request):
    pull_request.add_comment(BOT, f"{MARKER}\n\n{FAILED_REPORT}")
    assert pull_request.run_comment_step(PASSED_REPORT, head_sha=OLD_SHA) == 0
    assert pull_request.bodies == [f"{MARKER}\n\n{FAILED_REPORT}"]


def test_comment_step_among_other_comments_edits_only_its_own(pull_request):
    pull_request.add_comment(BOT, "Coverage is 90%.")
    for _ in range(gh_stub.PAGE_SIZE):
        pull_request.add_comment("contributor", f"{MARKER} A copy of the report.")
    other_bodies = pull_request.bodies
    pull_request.add_comment(BOT, f"{MARKER}\n\n{PASSED_REPORT}")
    assert pull_request.run_comment_step(FAILED_REPORT, "failure") == 0
    assert pull_request.bodies[:-1] == other_bodies
    assert pull_request.bodies[-1].endswith(FAILED_REPORT)


def test_comment_step_with_shell_syntax_in_report_posts_it_verbatim(pull_request):
    report = f"{FAILED_REPORT}$(echo a) `echo b` $HOME \"'; %s \\n ${{{{ github.sha }}}} →\nEOF\n"
    assert pull_request.run_comment_step(report, "failure") == 0
    assert [body.endswith(report) for body in pull_request.bodies] == [True]


@pytest.mark.parametrize("failing_request", ["GET pulls/7", "GET issues/7/comments", "PATCH issues/comments/0"])
def test_comment_step_with_api_error_fails_without_second_comment(pull_request, failing_request):
    pull_request.add_comment(BOT, MARKER)
    pull_request.failing_request = failing_request
    assert pull_request.run_comment_step(FAILED_REPORT, "failure") == 1
    assert pull_request.bodies == [MARKER]


def test_comment_job_conditions_include_failed_runs_and_exclude_forks():
    download_step, comment_step = JOB["steps"]
    assert JOB["if"] == "${{ always() && github.event.pull_request.head.repo.full_name == github.repository }}"
    assert comment_step["if"] == "${{ always() }}"
    assert download_step["if"] == download_step["with"]["artifact-ids"]  # An empty id downloads every artifact.


def test_github_recipe_permissions_allow_writes_only_in_comment_job():
    assert WORKFLOW["permissions"] == {"contents": "read"}
    assert "permissions" not in WORKFLOW["jobs"]["gates"]
    assert JOB["permissions"] == {"pull-requests": "write"}


def test_github_recipe_scripts_contain_no_expressions():
    scripts = [step.get("run", "") for job in WORKFLOW["jobs"].values() for step in job["steps"]]
    assert [script for script in scripts if "${{" in script] == []
