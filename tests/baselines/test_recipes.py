"""The CI recipes and the example's walk-through, run as they are written."""

import re
import shlex
import shutil
import subprocess

import pytest

from tests.support.ci import RECIPE_DIRECTORY, ZERO_SHA, Pipeline, read_recipe
from tests.support.datasets import DETECTIONS, EXAMPLE_DIRECTORY, write_file
from tests.support.repositories import commit_all, init_repository, needs_lfs, run_git

WORSE_DETECTIONS = [[], *DETECTIONS[1:]]
BETTER_DETECTIONS = [[(name, 0.9, box) for name, _, box in image] for image in DETECTIONS]
MERGE_EVENTS = ["github pull_request", "github merge_group", "gitlab merged_result", "gitlab merge_train"]
REQUEST_EVENTS = [*MERGE_EVENTS, "gitlab detached"]
PUSH_EVENTS = ["github push", "gitlab push"]


@pytest.fixture
def pipeline(recorded, tmp_path):
    """A pipeline for a repository that has `branch` checked out, at the same commit as `main`."""
    pins = ["torch==2.6.0 ; os_name != 'nt'  # pinned", "torchvision==0.21.0 \\", "torchmetrics==1.0", "ultralytics"]
    write_file(recorded.path / "requirements.txt", "\n".join(pins))
    init_repository(recorded.path)
    return Pipeline(recorded, tmp_path)


def commit_model(project, detections):
    project.write_detections(detections)
    project.run("--detgate-update-baseline").assert_outcomes(passed=1)
    commit_all(project.path)


def commit_readme(project, text="Changed."):
    write_file(project.path / "README.md", text)
    commit_all(project.path)


def get_sha(project, revision="HEAD"):
    return run_git(project.path, "rev-parse", revision)


def create_request_event(project, event):
    """Create the commit that `event` tests for a request from `branch` to `main`. Return its SHA and the base's."""
    if event == "gitlab detached":
        return get_sha(project, "branch"), run_git(project.path, "merge-base", "main", "branch")
    if event in ("github merge_group", "gitlab merge_train"):  # Rebased, so the base need not be the first parent.
        run_git(project.path, "switch", "-qc", "result", "branch")
        run_git(project.path, "rebase", "main")
    else:
        run_git(project.path, "switch", "-qc", "result", "main")
        run_git(project.path, "merge", "--no-ff", "-m", "merge", "branch")
    return get_sha(project, "result"), get_sha(project, "main")


def assert_regression_found(job):
    job.pytest_result.assert_outcomes(failed=1)
    assert "decreased from" in job.pytest_result.flat_text


def assert_job_aborted(job, expected_text):
    assert (job.returncode, job.pytest_result) == (1, None)
    assert expected_text in job.output


@needs_lfs
@pytest.mark.parametrize("event", REQUEST_EVENTS)
def test_recipe_with_worse_branch_that_recorded_its_baseline_fails(recorded, pipeline, event):
    commit_model(recorded, WORSE_DETECTIONS)
    commit_readme(recorded)
    assert_regression_found(pipeline.run(event, *create_request_event(recorded, event)))


@needs_lfs
@pytest.mark.parametrize("event", REQUEST_EVENTS)
@pytest.mark.parametrize("is_rerun", [False, True], ids=["first run", "re-run"])
def test_recipe_with_readme_change_behind_better_main_passes(recorded, pipeline, event, is_rerun):
    commit_readme(recorded)
    original_shas = create_request_event(recorded, event) if is_rerun else None
    run_git(recorded.path, "switch", "main")
    commit_model(recorded, BETTER_DETECTIONS)
    head_sha, base_sha = original_shas or create_request_event(recorded, event)

    pipeline.run(event, head_sha, base_sha).pytest_result.assert_outcomes(passed=1)

    run_git(recorded.path, "switch", "branch")
    recorded.run("--detgate-base-ref=main").assert_outcomes(failed=1)


@needs_lfs
@pytest.mark.parametrize("event", PUSH_EVENTS)
def test_recipe_with_worse_model_early_in_push_fails(recorded, pipeline, event):
    run_git(recorded.path, "switch", "main")
    before_sha = get_sha(recorded)
    commit_model(recorded, WORSE_DETECTIONS)
    for text in ("Second commit.", "Third commit."):
        commit_readme(recorded, text)
    assert_regression_found(pipeline.run(event, get_sha(recorded), before_sha))


@needs_lfs
@pytest.mark.parametrize("event", PUSH_EVENTS)
def test_recipe_with_force_push_that_drops_better_model_fails(recorded, pipeline, event):
    run_git(recorded.path, "switch", "main")
    commit_model(recorded, BETTER_DETECTIONS)
    before_sha = get_sha(recorded)
    run_git(recorded.path, "reset", "--hard", "HEAD~")
    commit_readme(recorded)
    assert_regression_found(pipeline.run(event, get_sha(recorded), before_sha))


@needs_lfs
@pytest.mark.parametrize("event", PUSH_EVENTS)
def test_recipe_with_readme_push_passes_and_pins_torch(recorded, pipeline, event):
    commit_readme(recorded)
    pipeline.run(event, get_sha(recorded), get_sha(recorded, "HEAD~")).pytest_result.assert_outcomes(passed=1)
    assert (pipeline.workspace / "torch-pins.txt").read_text().split() == ["torch==2.6.0", "torchvision==0.21.0"]


@needs_lfs
@pytest.mark.parametrize("event", ["github pull_request", "gitlab detached"])
def test_recipe_with_baseline_in_lfs_fetches_base_object(recorded, pipeline, event):
    run_git(recorded.path, "lfs", "install", "--local")
    run_git(recorded.path, "lfs", "track", "detgate-baseline.json")
    run_git(recorded.path, "add", "--renormalize", ".")
    commit_all(recorded.path)
    run_git(recorded.path, "branch", "--force", "main")
    commit_model(recorded, WORSE_DETECTIONS)
    assert run_git(recorded.path, "show", "main:detgate-baseline.json").startswith("version https://git-lfs")
    assert_regression_found(pipeline.run(event, *create_request_event(recorded, event)))


@needs_lfs
@pytest.mark.parametrize(
    ("event", "base_sha"),
    [
        *((event, ZERO_SHA) for event in [*PUSH_EVENTS, "gitlab web", "gitlab schedule"]),
        *((event, "") for event in [*REQUEST_EVENTS[1:], *PUSH_EVENTS, "github schedule"]),
    ],
)
def test_recipe_without_base_aborts(recorded, pipeline, event, base_sha):
    commit_readme(recorded)
    assert_job_aborted(pipeline.run(event, get_sha(recorded), base_sha), "has no base commit")


@needs_lfs
@pytest.mark.parametrize("event", PUSH_EVENTS)
def test_recipe_with_unknown_base_aborts(recorded, pipeline, event):
    assert_job_aborted(pipeline.run(event, get_sha(recorded), "1" * 40), f"{'1' * 40} cannot be fetched")


@needs_lfs
@pytest.mark.parametrize("event", ["github merge_group", "gitlab detached"])
def test_recipe_with_head_as_base_aborts(recorded, pipeline, event):
    assert_job_aborted(pipeline.run(event, get_sha(recorded), get_sha(recorded)), "is HEAD itself")


@needs_lfs
@pytest.mark.parametrize("checkout_inputs", [{"fetch-depth": 1}, {"ref": "branch"}], ids=["fetch-depth", "ref"])
def test_github_recipe_with_checkout_that_lacks_merge_parent_aborts(recorded, pipeline, checkout_inputs):
    commit_readme(recorded)
    pipeline.checkout_inputs |= checkout_inputs
    job = pipeline.run("github pull_request", *create_request_event(recorded, "github pull_request"))
    assert_job_aborted(job, "fetch-depth: 2 and no ref")


@needs_lfs
@pytest.mark.parametrize("event", ["gitlab web", "gitlab schedule"])
def test_gitlab_recipe_without_previous_commit_compares_with_fallback_base(recorded, pipeline, event):
    run_git(recorded.path, "tag", "-am", "release", "shipped")
    commit_model(recorded, WORSE_DETECTIONS)
    assert_regression_found(pipeline.run(event, get_sha(recorded), ZERO_SHA, DETGATE_FALLBACK_BASE="shipped"))


@needs_lfs
def test_gitlab_recipe_with_fallback_tag_at_head_aborts(recorded, pipeline):
    run_git(recorded.path, "tag", "-am", "release", "shipped")
    job = pipeline.run("gitlab schedule", get_sha(recorded), ZERO_SHA, DETGATE_FALLBACK_BASE="shipped")
    assert_job_aborted(job, "shipped is HEAD itself")


@needs_lfs
def test_gitlab_recipe_with_merge_request_without_base_ignores_fallback_base(recorded, pipeline):
    commit_readme(recorded)
    job = pipeline.run("gitlab detached", get_sha(recorded), "", DETGATE_FALLBACK_BASE="main")
    assert_job_aborted(job, "has no base commit")


@needs_lfs
def test_gitlab_recipe_with_previous_commit_ignores_fallback_base(recorded, pipeline):
    commit_model(recorded, WORSE_DETECTIONS)
    commit_readme(recorded)
    job = pipeline.run(
        "gitlab push", get_sha(recorded), get_sha(recorded, "main"), DETGATE_FALLBACK_BASE=get_sha(recorded, "HEAD~")
    )
    assert_regression_found(job)


@needs_lfs
@pytest.mark.parametrize(
    ("visibility", "opt_in", "expected"),
    [("private", "", True), ("internal", "", False), ("public", "", False), ("", "", False), ("public", "true", True)],
)
def test_gitlab_recipe_writes_html_only_if_private_or_opted_in(recorded, pipeline, visibility, opt_in, expected):
    commit_readme(recorded)
    variables = {"CI_PROJECT_VISIBILITY": visibility, "DETGATE_UPLOAD_IMAGES": opt_in}
    job = pipeline.run("gitlab push", get_sha(recorded), get_sha(recorded, "main"), **variables)
    job.pytest_result.assert_outcomes(passed=1)
    assert (pipeline.workspace / "detgate.html").exists() == expected


@needs_lfs
def test_github_recipe_with_failed_gate_writes_markdown_to_upload_path(recorded, pipeline):
    commit_model(recorded, WORSE_DETECTIONS)
    pipeline.run("github pull_request", *create_request_event(recorded, "github pull_request"))
    (upload,) = (step for step in read_recipe("github")["jobs"]["gates"]["steps"] if step.get("id") == "markdown")
    path = pipeline.runner_directory / upload["with"]["path"].removeprefix("${{ runner.temp }}/")
    assert path.read_text("utf-8").startswith("## detgate FAILED")
    assert upload["if"] == "${{ !cancelled() }}"


def test_github_recipe_uploads_images_only_if_private_or_opted_in():
    job = read_recipe("github")["jobs"]["gates"]
    condition = "github.event.repository.private || vars.DETGATE_UPLOAD_IMAGES == 'true'"
    assert job["env"]["UPLOAD_IMAGES"] == "${{ " + condition + " }}"
    (upload,) = (step for step in job["steps"] if step.get("with", {}).get("path") == "detgate.html")
    assert upload["if"].endswith("&& env.UPLOAD_IMAGES == 'true' }}")


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_github_recipe_passes_actionlint():
    assert subprocess.call(["actionlint", RECIPE_DIRECTORY / "github.yml"]) == 0


@pytest.mark.docs
def test_example_pull_request_walkthrough_matches_readme(cached_example):
    blocks = re.findall(r"(?ms)^```console\n(.*?)^```", (EXAMPLE_DIRECTORY / "README.md").read_text())
    printed = []
    for line in "".join(blocks).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "pytest":
            result = cached_example.run(*arguments)
            assert result.ret == ("# fails" in line), line
            printed.append(result.flat_text)
        elif program == "git":
            run_git(cached_example.path, *arguments)
        else:
            subprocess.run(line, shell=True, check=True)
    assert "FAILED test_trays.py::test_no_worse_than_shipped" in printed[0]
    assert "accepted: Each false alarm stops the line" in printed[-2]
    assert "worse than the one that was accepted" in printed[-1]
    assert "| conf | 0.25 → 0.5 |" in (cached_example.path / "detgate-baseline.md").read_text()
