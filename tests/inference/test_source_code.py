"""The files that count as a project's code, and those that do not."""

import os
import shutil
import sys
import time
import zipfile

import pytest

from pytest_detgate.inference.source_code import MAX_DATA_ENTRIES, hash_source_code
from tests.support.datasets import write_file
from tests.support.distributions import write_distribution


@pytest.fixture
def compute_digest(tmp_path):
    """A function that hashes the directory `project`, with `site-packages` and `paths` as `sys.path`."""

    def compute_digest(*paths, directory=tmp_path, start_time_ns=None):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", [str(path) for path in (*paths, directory / "site-packages")])
            return hash_source_code(directory / "project", start_time_ns or time.time_ns())

    write_file(tmp_path / "project/conftest.py", "")
    return compute_digest


@pytest.mark.parametrize(
    "name", ["project/a/b.py", "project/yolo-v5/b.py", "project/nms.abi3.so", "site-packages/unlisted/b.py"]
)
def test_hash_source_code_added_edited_or_renamed_file_changes_digest(compute_digest, tmp_path, name):
    digests, path = [compute_digest()], tmp_path / name
    for content in ("one", "two"):
        write_file(path, content)
        digests.append(compute_digest())
    path.rename(path.with_name(f"other_{path.name}"))
    assert len({*digests, compute_digest()}) == 4


@pytest.mark.parametrize(
    "names",
    [
        ["detgate-baseline.json"],
        [".hidden/a.py"],
        ["node_modules/a.py"],
        ["env/pyvenv.cfg", "env/lib/a.py"],
        ["env/conda-meta/history", "env/lib/a.py"],
        ["cache/CACHEDIR.TAG", "cache/a.py"],
        [*(f"images/{index}.png" for index in range(MAX_DATA_ENTRIES)), "images/a.py"],
    ],
)
def test_hash_source_code_data_environment_or_cache_keeps_digest(compute_digest, tmp_path, names):
    expected = compute_digest()
    for name in names:
        write_file(tmp_path / "project" / name, "")
    assert compute_digest() == expected


@pytest.mark.parametrize("name", ["post.py", "app/__init__.py"])
def test_hash_source_code_root_or_package_with_many_data_files_is_hashed(compute_digest, tmp_path, name):
    path = write_file(tmp_path / "project" / name, "one")
    for index in range(MAX_DATA_ENTRIES):
        write_file(path.with_name(f"{index}.png"), "")
    initial_digest = compute_digest()
    write_file(path, "two")
    assert compute_digest() != initial_digest


def test_hash_source_code_symlinks_are_followed_once(compute_digest, tmp_path):
    path = write_file(tmp_path / "shared/post.py", "one")
    for name, target in {"app": "../shared", "cycle": ".", "loop": "loop", "broken.py": "missing"}.items():
        (tmp_path / "project" / name).symlink_to(target)
    initial_digest = compute_digest()
    write_file(path, "two")
    assert compute_digest() != initial_digest


def test_hash_source_code_zip_archive_on_path_is_hashed(compute_digest, tmp_path):
    digests = set()
    for content in ("one", "two"):
        with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
            archive.writestr("post.py", content)
        digests.add(compute_digest(tmp_path / "app.zip"))
    assert len(digests) == 2


def test_hash_source_code_path_entries_inside_root_keep_digest(compute_digest, tmp_path):
    tests_directory = write_file(tmp_path / "project/tests/test_it.py", "").parent
    assert compute_digest(tests_directory, tmp_path / "project", tmp_path / "missing") == compute_digest()


def test_hash_source_code_reinstalled_upgraded_or_deleted_library_changes_digest(compute_digest, tmp_path):
    path, digests = write_file(tmp_path / "site-packages/app/post.py", ""), set()
    for source_digest, data_digest in ("aa", "ba", "bb"):
        write_distribution(path.parent.parent, {"app/post.py": source_digest, "app/anchors.json": data_digest})
        digests.add(compute_digest())
    path.unlink()
    assert len({*digests, compute_digest()}) == 4


def test_hash_source_code_environment_in_another_directory_keeps_digest(compute_digest, tmp_path):
    digests = set()
    for directory in (tmp_path / "first", tmp_path / "second"):
        shutil.copytree(tmp_path / "project", directory / "project")
        names = ["../../../bin/app.py", "app-1.0.dist-info/direct_url.json", "app.pth", "__editable___app_finder.py"]
        write_file(directory / "site-packages/__editable___app_finder.py", str(directory))
        write_file(directory / "site-packages/app/post.py", "")
        write_distribution(directory / "site-packages", {"app/post.py": "a", **dict.fromkeys(names, directory.name)})
        digests.add(compute_digest(directory=directory))
    assert len(digests) == 1


def test_hash_source_code_file_written_after_start_returns_none(compute_digest, tmp_path):
    path, start_time_ns = tmp_path / "project/conftest.py", time.time_ns() - 60 * 10**9
    assert compute_digest(start_time_ns=start_time_ns) is None
    os.utime(path, (time.time() + 3600,) * 2)  # From a machine whose clock is ahead.
    assert compute_digest(start_time_ns=start_time_ns) == compute_digest()
