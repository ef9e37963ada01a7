"""The pull request workflow: main has a baseline, and a branch changes the model."""

import json
import re
import shutil

import pytest

from tests.support.datasets import DETECTIONS, make_box, write_file, write_image
from tests.support.repositories import (
    ACCEPT,
    BASE,
    UPDATE,
    commit_all,
    init_repository,
    merge_branch,
    needs_lfs,
    run_git,
    run_suggested_command,
)
from tests.support.street_scene import StreetScene

WORSE = [DETECTIONS[0][1:], *DETECTIONS[1:]]  # Recall decreases from 5 of 7 to 4 of 7.
EVEN_WORSE = [DETECTIONS[0][2:], *DETECTIONS[1:]]
BETTER = [*DETECTIONS[:2], [("bolt", 0.9, make_box(0))], DETECTIONS[3]]
OVERRIDING_TEST = """
    import conftest
    from pytest_detgate import Model

    @pytest.fixture(scope="module")
    def yolo_model():
        return Model(conftest.detect, name={name!r})

    @pytest.mark.no_regression
    def test_it(): ...
"""


@pytest.fixture
def branch(recorded):
    init_repository(recorded.path)
    recorded.write_detections(WORSE)
    return recorded


def test_update_on_branch_still_fails_against_base_ref(branch):
    update = branch.run(UPDATE, BASE)
    update.assert_outcomes(passed=1)
    assert re.search(r'pass .*-0\.200 .*change in recall of "bolt"|change in recall of "bolt".*-0\.200', update.text)
    assert f"still not pass against main. To accept the change, run `pytest {BASE} --detgate-accept" in update.flat_text
    branch.run().assert_outcomes(passed=1)
    blocked = branch.run(BASE)
    blocked.assert_outcomes(failed=1)
    assert "decreased from 0.800 to 0.600" in blocked.flat_text
    assert f'pytest {BASE} --detgate-accept="REASON"' in blocked.flat_text
    branch.baseline_path.unlink()
    branch.run(BASE).assert_outcomes(failed=1)


@pytest.mark.parametrize("flags", [[BASE], [], [BASE, "-n2"]])
def test_accepted_change_passes_and_further_regression_fails(branch, flags):
    assert "ACCEPTED" in branch.run(ACCEPT, *flags).flat_text
    accepted = branch.run(BASE, "--detgate-markdown=r.md", *flags)
    accepted.assert_outcomes(passed=1)
    assert all(
        "ACCEPTED" in text and "worth it" in text for text in (accepted.flat_text, (branch.path / "r.md").read_text())
    )
    page = branch.review_path.read_text()
    assert "**Accepted:** worth it" in page
    assert "| bolt | 5 | 5 → 4 | 0.800 → 0.600 | 0.800 → 0.750 | 0.800 → 0.667 |" in page

    branch.write_detections(EVEN_WORSE)
    assert "worse than the one that was accepted" in branch.run(BASE).flat_text
    branch.run(UPDATE).assert_outcomes(passed=1)
    branch.run(BASE).assert_outcomes(failed=1)


def test_acceptance_survives_empty_update_new_reason_and_reformatting(branch):
    branch.run(ACCEPT)
    files = branch.baseline_path.read_text(), branch.review_path.read_text().replace("1 object lost", "0 objects lost")
    branch.run(UPDATE)
    assert (branch.baseline_path.read_text(), branch.review_path.read_text()) == files
    branch.run("--detgate-accept=<b>really</b>")
    assert "&lt;b&gt;really" in branch.review_path.read_text()
    write_file(
        branch.baseline_path, json.dumps(json.loads(branch.baseline_path.read_text()), indent=2).replace("\n", "\r\n")
    )
    assert "accepted: <b>really</b>" in branch.run(BASE).flat_text


def test_acceptance_expires_when_base_changes_or_branch_is_merged(branch):
    branch.run(ACCEPT, BASE)
    commit_all(branch.path)
    run_git(branch.path, "switch", "-q", "main")
    branch.write_detections(BETTER)
    branch.run(UPDATE)
    commit_all(branch.path)
    run_git(branch.path, "switch", "-q", "branch")
    expired = branch.run(BASE)
    expired.assert_outcomes(failed=1)
    assert "accepted against another entry" in expired.flat_text
    branch.run(ACCEPT, BASE)
    branch.run(BASE).assert_outcomes(passed=1)

    merge_branch(branch.path)
    assert "ACCEPTED" not in branch.run(BASE).flat_text
    branch.write_detections(EVEN_WORSE)
    after_merge = branch.run(BASE)
    after_merge.assert_outcomes(failed=1)
    assert "accepted against" not in after_merge.flat_text


def test_accept_flag_does_not_apply_to_threshold_gate(branch):
    before = branch.baseline_path.read_text()
    branch.write_gate("no_regression", "min_recall(0.7)")
    branch.run(ACCEPT, BASE).assert_outcomes(failed=1)
    assert branch.baseline_path.read_text() == before


def test_changed_dataset_against_base_ref_requires_acceptance(branch):
    write_image(branch.path / "data/images/val/day/b.png", 1, (201, 100))
    branch.run(UPDATE).assert_outcomes(passed=1)
    rejected = branch.run(BASE)
    rejected.assert_outcomes(errors=1)
    assert "--detgate-accept" in rejected.flat_text
    branch.run(ACCEPT, BASE)
    accepted = branch.run(BASE)
    accepted.assert_outcomes(passed=1)
    assert "ACCEPTED" in accepted.flat_text
    branch.write_detections(EVEN_WORSE)
    branch.run(BASE).assert_outcomes(failed=1)


def test_entry_missing_at_base_ref_is_error_until_accepted(project):
    init_repository(project.path)
    for markers in (["no_regression"], ["no_regression", "max_lost(0, under=brightness(1.01))"]):
        project.write_gate(*markers)
        assert "will still not pass against main" in project.run(UPDATE, BASE).flat_text
        rejected = project.run(BASE)
        rejected.assert_outcomes(errors=1)
        assert "detgate-baseline.json at main has no entry for data/data.yaml (val)" in rejected.flat_text
        assert UPDATE not in rejected.flat_text
        project.run(ACCEPT, BASE)
        accepted = project.run(BASE)
        assert (accepted.ret, "new entry accepted: worth it" in accepted.flat_text) == (0, True)
        merge_branch(project.path)


@pytest.mark.parametrize("update", [[], ["-k", "it"]])
@pytest.mark.parametrize("move", ["test file", "model name", "dataset", "baseline", "project"])
def test_update_after_move_still_fails_against_base_ref(project, monkeypatch, move, update):
    project.write_tests(OVERRIDING_TEST.format(name=None))
    project.run(UPDATE)
    init_repository(project.path)
    project.write_detections(WORSE)
    if move == "test file":
        (project.path / "test_it.py").rename(project.path / "test_it_too.py")
    elif move == "model name":
        project.write_tests(OVERRIDING_TEST.format(name="trays"))
    elif move == "dataset":
        shutil.copytree(project.path / "data", project.path / "data_v2")
        project.write_ini("detgate_data = data_v2/data.yaml")
    elif move == "baseline":
        (project.path / "detgate-baseline.json").unlink()
        project.write_ini("detgate_data = data/data.yaml", "detgate_baseline = gates/shipped.json")
    else:
        files = [path for path in project.path.iterdir() if not path.name.startswith(".")]
        (project.path / "sub").mkdir()
        for path in files:
            path.rename(project.path / "sub" / path.name)
        monkeypatch.chdir(project.path / "sub")
    project.run(UPDATE, *update).assert_outcomes(passed=1)
    blocked = project.run(BASE, *update)
    blocked.assert_outcomes(**{"failed" if move == "model name" else "errors": 1})
    assert ("decreased from 0.800 to 0.600" in blocked.flat_text) == (move not in ("baseline", "project"))
    project.run(ACCEPT, BASE, *update)
    assert project.run(BASE, *update).ret == 0


def test_new_model_is_not_compared_with_entry_of_other_model(project):
    tests = """
        import conftest

        @pytest.fixture(scope="module", params={})
        def yolo_model(request):
            return lambda image: conftest.detect(image)[: request.param]

        @pytest.mark.no_regression
        def test_it(): ...
    """
    project.write_tests(tests.format([9]))
    project.run(UPDATE)
    init_repository(project.path)
    project.write_tests(tests.format([9, 1]))
    assert "replacing its key" not in project.run().flat_text
    project.run(UPDATE)
    result = project.run(BASE)
    result.assert_outcomes(passed=1, errors=1)
    assert "most similar entry" not in result.flat_text


def test_orphaned_entry_error_shows_replacement_key(project):
    project.write_tests(OVERRIDING_TEST.format(name=None))
    project.run(UPDATE)
    (project.path / "test_it.py").rename(project.path / "test_moved.py")
    project.write_detections(WORSE)
    result = project.run()
    result.assert_outcomes(errors=1)
    old, new = re.findall(r'"key":\{.*\}', result.text)[:2]
    assert "test_it.py::yolo_model" in old
    file = project.path / "detgate-baseline.json"
    write_file(file, file.read_text().replace(old, new))
    project.run().assert_outcomes(failed=1)


def test_named_model_keeps_entry_after_test_is_moved(project):
    project.write_tests(OVERRIDING_TEST.format(name="trays"))
    project.run(UPDATE)
    (project.path / "test_it.py").rename(project.path / "test_moved.py")
    project.run().assert_outcomes(passed=1)
    project.write_detections(WORSE)
    project.run().assert_outcomes(failed=1)


@needs_lfs
def test_shallow_clone_with_lfs_baseline_in_subdirectory_suggests_fetch_commands(recorded, tmp_path, monkeypatch):
    origin, clone = tmp_path / "origin", tmp_path / "clone"
    shutil.copytree(recorded.path, origin / "vision")
    run_git(origin, "init", "-qb", "main")
    run_git(origin, "lfs", "install", "--local")
    run_git(origin, "lfs", "track", "detgate-baseline.json")
    init_repository(origin)
    monkeypatch.chdir(origin / "vision")
    write_file(origin / "vision/detections.json", json.dumps(WORSE))
    recorded.run(UPDATE).assert_outcomes(passed=1)
    commit_all(origin)
    run_git(tmp_path, "clone", "--depth=1", origin.as_uri(), clone, GIT_LFS_SKIP_SMUDGE="1")
    run_git(clone, "lfs", "install", "--local")
    monkeypatch.chdir(clone / "vision")
    for command in ("git fetch", "git lfs fetch"):
        result = recorded.run("--detgate-base-ref=origin/main")
        result.assert_outcomes(errors=1)
        run_suggested_command(clone, result.flat_text[result.flat_text.index(f"`{command}") :])
    run_git(clone, "lfs", "pull")
    recorded.run("--detgate-base-ref=origin/main").assert_outcomes(failed=1)


def test_min_agreement_without_labels_supports_update_and_acceptance(project):
    shutil.rmtree(project.path / "data/labels")
    project.write_ini("detgate_data = data/images/val")
    project.write_gate("min_agreement(0.95)")
    project.run(UPDATE).assert_outcomes(passed=1)
    init_repository(project.path)
    project.write_detections([[detection for detection in image if detection[0] != "nut"] for image in DETECTIONS])
    project.run(UPDATE).assert_outcomes(passed=1)
    project.run(BASE).assert_outcomes(failed=1)
    project.run(ACCEPT, BASE).assert_outcomes(passed=1)
    assert "ACCEPTED" in project.run(BASE).flat_text
    assert "| nut | 2 → 0 |" in (project.path / "detgate-baseline.md").read_text()


@pytest.fixture
def street(project):
    street = StreetScene(project)
    project.write_gate("no_regression", "max_lost(0, images='day/*')")
    project.run(UPDATE)
    init_repository(project.path)
    return street


def test_added_images_with_unchanged_detections_need_only_update(street, project):
    street.add_images(20, is_detected=False)
    project.write_gate("no_regression", "max_lost(0, images='day/*')", "max_lost(0, images='day/1??.png')")
    street.detections[100].append(("car", 0.9, make_box(0)))
    project.write_detections(street.detections)
    unrecorded = project.run(BASE)
    unrecorded.assert_outcomes(errors=1)
    assert (f"pytest {BASE} {UPDATE}" in unrecorded.flat_text, "accept" in unrecorded.flat_text) == (True, False)
    project.run(UPDATE)
    recorded = project.run(BASE)
    assert (recorded.ret, "ACCEPTED" in recorded.text) == (0, False)


def test_added_images_with_deleted_labels_need_acceptance(street, project):
    street.add_images(20)
    street.relabel_objects(range(10), 1, None)
    project.run(UPDATE)
    assert "10 deleted or relabeled" in project.run(BASE).flat_text
    project.run(ACCEPT, BASE)
    assert "dataset change accepted: worth it" in project.run(BASE).flat_text


def test_changed_model_and_dataset_show_shared_images_first(street, project):
    street.add_images(20)
    street.drop_detections(range(4), "van")
    project.run(UPDATE)
    rejected = project.run(BASE)
    rejected.assert_outcomes(errors=1)
    assert re.search(r'On the 100 images shared .* "van" decreased from 1.000 to 0.600 .* Too many', rejected.flat_text)
    for flags in ([ACCEPT], []):
        accepted = project.run(BASE, *flags)
        assert "on 100 shared images" in accepted.flat_text
        assert "4 objects lost" in accepted.flat_text
        assert "0 objects lost" not in accepted.flat_text
        assert "dataset change and regression accepted: worth it" in accepted.flat_text
    project.run(UPDATE)
    review = (project.path / "detgate-baseline.md").read_text()
    assert "worth it (dataset change and regression)\n\n**Classes on 100 shared images, before → after**" in review


@pytest.mark.parametrize("is_weights", [False, True])
def test_ignored_or_absent_baseline_is_error(project, is_weights):
    name = "shipped.pt" if is_weights else "detgate-baseline.json"
    project.write_gate("no_regression")
    project.write_ini("detgate_data = data/data.yaml", f"detgate_baseline = {name}")
    init_repository(project.path)
    write_file(project.path / name, "") if is_weights else project.run(ACCEPT, BASE)
    assert ("which main does not have" in project.run(BASE).flat_text) == is_weights
    write_file(project.path / ".gitignore", f"/{name}")
    result = project.run(BASE)
    result.assert_outcomes(errors=1)
    assert f"git ignores {name}" in result.flat_text


def test_acceptance_of_new_entry_is_not_valid_in_another_file(project):
    project.write_gate("no_regression")
    init_repository(project.path)
    project.run(ACCEPT)
    project.run(BASE).assert_outcomes(passed=1)
    merge_branch(project.path)
    run_git(project.path, "mv", "detgate-baseline.json", "moved.json")
    project.run(BASE, "--detgate-baseline=moved.json").assert_outcomes(errors=1)


def test_damaged_baseline_at_base_ref_is_replaced_by_acceptance(recorded):
    write_file(recorded.baseline_path, recorded.baseline_path.read_text()[:200])
    init_repository(recorded.path)
    recorded.run(UPDATE, BASE)
    assert "at main is damaged" in recorded.run(BASE).flat_text
    recorded.run(ACCEPT, BASE)
    recorded.run(BASE).assert_outcomes(passed=1)
