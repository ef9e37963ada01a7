import os

import pytest

from pytest_detgate import DetgateError
from pytest_detgate.baselines.git import GitRevision, copy_weights
from tests.support.datasets import snapshot_directory, write_file
from tests.support.repositories import commit_all, init_repository, needs_lfs, run_git, run_suggested_command


@pytest.fixture
def origin(tmp_path):
    """sub/b.json is "old" on main, and "new" on the branch."""
    directory = tmp_path / "origin"
    write_file(directory / "sub/b.json", "old\n")
    init_repository(directory)
    run_git(directory, "tag", "v1")
    write_file(directory / "sub/b.json", "new\n")
    commit_all(directory)
    return directory


def read_at_revision(project, name):
    return GitRevision(name, project / "sub").read_file(project / "sub/b.json")


def get_read_error(project, name):
    with pytest.raises(DetgateError) as error:
        read_at_revision(project, name)
    return str(error.value)


def test_read_file_works_in_subdirectory_worktree_symlink_and_hook(origin, tmp_path, monkeypatch):
    run_git(origin, "worktree", "add", tmp_path / "tree", "-b", "other")
    (tmp_path / "link").symlink_to(origin)
    before = snapshot_directory(origin)
    assert [read_at_revision(tmp_path / name, "main") for name in ("origin", "tree", "link")] == [b"old\n"] * 3
    monkeypatch.setenv("GIT_DIR", str(origin / ".git"))
    assert read_at_revision(origin, "main") == b"old\n"
    assert GitRevision("main", origin).read_file(origin / "not/yet.json") is None
    assert snapshot_directory(origin) == before


@pytest.mark.parametrize("name", ["origin/main", "main", "v1", "HEAD~1", "the hash"])
def test_read_file_in_shallow_clone_suggests_working_command(origin, tmp_path, name):
    name = run_git(origin, "rev-parse", "main") if name == "the hash" else name
    run_git(tmp_path, "clone", "--depth=1", origin.as_uri(), "clone")
    run_suggested_command(tmp_path / "clone", get_read_error(tmp_path / "clone", name))
    assert read_at_revision(tmp_path / "clone", name) == b"old\n"


def test_read_file_in_partial_clone_downloads_nothing(origin, tmp_path):
    run_git(origin, "config", "uploadpack.allowFilter", "true")
    run_git(tmp_path, "clone", "--filter=blob:none", origin.as_uri(), "clone")
    run_suggested_command(tmp_path / "clone", get_read_error(tmp_path / "clone", "origin/main"))
    assert read_at_revision(tmp_path / "clone", "origin/main") == b"old\n"


@needs_lfs
def test_read_file_reads_lfs_object_but_never_fetches_it(tmp_path):
    origin, clone = tmp_path / "origin", tmp_path / "clone"
    write_file(origin / "sub/b.json", "old\n")
    run_git(origin, "init", "-qb", "main")
    run_git(origin, "lfs", "install", "--local")
    run_git(origin, "lfs", "track", "*.json")
    commit_all(origin)
    run_git(origin, "worktree", "add", tmp_path / "tree", "-b", "other")
    assert read_at_revision(origin, "main") == read_at_revision(tmp_path / "tree", "main") == b"old\n"
    run_git(tmp_path, "clone", origin.as_uri(), clone, GIT_LFS_SKIP_SMUDGE="1")
    run_git(clone, "lfs", "install", "--local")
    run_suggested_command(clone, get_read_error(clone, "origin/main"))
    assert read_at_revision(clone, "origin/main") == b"old\n"


def test_copy_path_restores_symlinks_directories_and_non_utf8_names(tmp_path):
    directory, non_utf8_name = tmp_path / "repository", os.fsdecode(b"caf\xe9 [1]")
    write_file(directory / non_utf8_name / "net_model/a.bin", b"\0\n")
    (directory / "shipped.bin").symlink_to(f"{non_utf8_name}/net_model/a.bin")
    init_repository(directory)
    write_file(directory / non_utf8_name / "net_model/a.bin", "changed")
    revision = GitRevision("main", directory)
    assert revision.copy_path(directory / non_utf8_name / "net_model", tmp_path / "net_model")
    assert revision.copy_path(directory / "shipped.bin", tmp_path / "shipped.bin")
    assert (tmp_path / "net_model/a.bin").read_bytes() == (tmp_path / "shipped.bin").read_bytes() == b"\0\n"
    assert not revision.copy_path(directory / "absent.pt", tmp_path / "absent.pt")


@pytest.mark.parametrize("subdirectory", ["", "weights"])
def test_copy_weights_includes_side_files_of_export(tmp_path, subdirectory):
    directory = tmp_path / "repository"
    for name in ("best.onnx", "best.onnx.data", "metadata.yaml", "best.pt", "old/metadata.yaml"):
        write_file(directory / subdirectory / name, name)
    init_repository(directory)
    copy = copy_weights(GitRevision("main", directory), directory / subdirectory / "best.onnx", tmp_path / "copy")
    copied = sorted(file.read_text() for file in copy.parent.iterdir())
    assert copied == ["best.onnx", "best.onnx.data", "metadata.yaml"]


def test_read_file_outside_git_control_raises(origin, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    write_file(tmp_path / "plain/sub/b.json", "")
    assert "cannot read a repository" in get_read_error(tmp_path / "plain", "main")
    assert "does not have" in get_read_error(origin, "--output=x")
    write_file(origin / "weights.dvc", "outs:")
    (origin / "away.json").symlink_to(tmp_path / "plain/sub/b.json")
    commit_all(origin)
    revision = GitRevision("HEAD", origin)
    for path, expected_text in {
        tmp_path / "plain/sub/b.json": "is not in the repository",
        origin / "weights/b.json": "tracked by DVC",
        origin / "away.json": "a link to no file",
    }.items():
        with pytest.raises(DetgateError, match=expected_text):
            revision.read_file(path)
    monkeypatch.setenv("PATH", "")
    assert "needs git" in get_read_error(origin, "main")
