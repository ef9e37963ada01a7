"""The entries that an update drops, and the entries and files that it keeps."""

import errno
import json
import os
import shutil

import pytest

from pytest_detgate.baselines.serialization import read_baseline
from tests.support.datasets import DETECTIONS, snapshot_directory, write_file

UPDATE = "--detgate-update-baseline"
TWO_TESTS = """
    @pytest.mark.no_regression
    def test_clean(): ...

    {}
    @pytest.mark.no_regression(under=brightness({}))
    def test_bright(): ...
"""


def read_key_field(project, field):
    return [getattr(key, field) for key in read_baseline(project.path / "detgate-baseline.json").entries]


def snapshot_project(project):
    ignored_names = ("calls.log", ".pytest_cache", "__pycache__", "stdout", "stderr")
    return {
        path: content
        for path, content in snapshot_directory(project.path).items()
        if set(path.parts).isdisjoint(ignored_names)
    }


@pytest.mark.parametrize("flags", [[], ["-n2"], ["."]])
def test_full_update_drops_unused_entries(project, flags):
    project.write_tests(TWO_TESTS.format("", 1.01))
    project.run(UPDATE)
    project.write_tests(TWO_TESTS.format("", 1.02) + "\n    @pytest.mark.skip\n    def test_unrelated(): ...")
    assert "Dropped 1 entry that no test uses" in project.run(UPDATE, *flags).flat_text
    assert read_key_field(project, "under") == ["", "brightness(1.02)"]


@pytest.mark.parametrize(
    ("marker", "flags"),
    [
        ("", ["-k", "clean"]),
        ("", ["test_it.py::test_clean"]),
        ("", ["--deselect", "test_it.py::test_bright"]),
        ("", ["-p", "shard", "-n2"]),
        ("@pytest.mark.skip", []),
        ("@pytest.mark.skip", ["-n2"]),
        ("@pytest.mark.xfail(run=False)", []),
    ],
)
def test_partial_update_keeps_all_entries(project, marker, flags):
    project.write_tests(TWO_TESTS.format("", 1.01))
    project.run(UPDATE)
    project.write_tests(TWO_TESTS.format(marker, 1.01))
    write_file(
        project.path / "shard.py",
        "def pytest_collection_modifyitems(config, items): config.hook.pytest_deselected(items=[items.pop()])",
    )
    assert "Recorded 1 entry" in project.run(UPDATE, *flags).flat_text
    assert read_key_field(project, "under") == ["", "brightness(1.01)"]
    assert "brightness(1.01)" in (project.path / "detgate-baseline.md").read_text()


@pytest.mark.slow
def test_update_with_skipped_module_keeps_its_entry(recorded):
    recorded.write_tests(TWO_TESTS.format("", 1.01), "test_more")
    recorded.run(UPDATE)
    recorded.write_tests("pytest.importorskip('not_installed')", "test_more")
    recorded.run(UPDATE, "-n2")
    assert len(read_key_field(recorded, "under")) == 2


def test_update_keeps_flag_selected_dataset_and_drops_replaced_dataset(recorded):
    for name in ("other", "new"):
        shutil.copytree(recorded.path / "data", recorded.path / name)
    recorded.run(UPDATE, "--detgate-data=other/data.yaml")
    assert read_key_field(recorded, "dataset") == ["data/data.yaml", "other/data.yaml"]
    recorded.write_ini("detgate_data = new/data.yaml")
    recorded.run(UPDATE)
    assert read_key_field(recorded, "dataset") == ["new/data.yaml", "other/data.yaml"]


def test_update_with_dataset_subsets_records_separate_entries(project):
    project.write_tests("""
        @pytest.fixture(params=[2, 3])
        def images(request):
            return request.param

        @pytest.fixture
        def val_dataset(val_dataset, images):
            return val_dataset[:images]

        @pytest.mark.no_regression
        def test_it(): ...
    """)
    project.run(UPDATE).assert_outcomes(passed=2)
    assert read_key_field(project, "subset") == ["[:2]", "[:3]"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("old.pth", b"PK\x03\x04\xff\x00"),
        ("results.json", b'[{"image_id": 1}]'),
        ("results.json", b"[]"),
        ("settings.json", b"{}"),
        ("labels.json", b'{"images": [{"id"'),
        ("data.yaml", b"names: [bolt]"),
        ("notes.md", b'It opens with {"format":"pytest-detgate baseline"'),
        ("other.json", b"<<<<<<< HEAD\n{}\n=======\n[]\n>>>>>>> main"),
    ],
)
def test_update_never_overwrites_unrelated_file(project, name, content):
    project.write_gate("no_regression")
    write_file(project.path / name, content)
    before = snapshot_project(project)
    result = project.run(UPDATE, f"--detgate-baseline={name}")
    assert (result.ret, project.call_count, snapshot_project(project)) == (pytest.ExitCode.USAGE_ERROR, 0, before)
    assert "is not a baseline" in result.flat_text


def test_update_never_overwrites_unrelated_review_file(recorded):
    write_file(recorded.review_path, "# Our notes on the baseline\n")
    before = snapshot_project(recorded)
    assert "is not from an update" in recorded.run(UPDATE).flat_text
    assert snapshot_project(recorded) == before
    recorded.run().assert_outcomes(passed=1)
    recorded.review_path.unlink()
    assert recorded.run(UPDATE, "--detgate-markdown=detgate-baseline.md").ret == pytest.ExitCode.USAGE_ERROR


def test_two_baselines_in_one_directory_have_separate_review_files(recorded):
    for _ in range(2):
        recorded.run(UPDATE, "--detgate-baseline=nightly.json")
        assert "# detgate-baseline.json" in recorded.review_path.read_text()
        assert "# nightly.json" in (recorded.path / "nightly.detgate-baseline.md").read_text()
        recorded.run(UPDATE)


def test_update_keeps_backup_of_every_damaged_baseline(recorded):
    good = recorded.baseline_path.read_text()
    for length in (100, 10, 300):
        write_file(recorded.baseline_path, good[:length])
        recorded.run(UPDATE).assert_outcomes(passed=1)
    assert [path.read_text() for path in sorted(recorded.path.glob("*.damaged*"))] == [
        good[:100],
        good[:10],
        good[:300],
    ]


@pytest.mark.parametrize("successful_syncs", [0, 1])
def test_update_on_full_disk_leaves_both_files_unchanged(recorded, monkeypatch, successful_syncs):
    synced = []

    def fsync(descriptor):
        synced.append(descriptor)
        if len(synced) > successful_syncs:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    recorded.write_detections([DETECTIONS[0][1:], *DETECTIONS[1:]])
    before = snapshot_project(recorded)
    monkeypatch.setattr(os, "fsync", fsync)
    result = recorded.run(UPDATE)
    assert (result.ret, snapshot_project(recorded)) == (pytest.ExitCode.USAGE_ERROR, before)
    assert "is unchanged: No space left" in result.flat_text


def test_update_removes_temporary_files_of_killed_update(recorded):
    write_file(recorded.path / "killer.py", "import os\nos.fsync = lambda descriptor: os.kill(os.getpid(), 9)")
    recorded.run(UPDATE, "-pkiller", subprocess=True)
    assert list(recorded.path.glob(".detgate-*"))
    recorded.run(UPDATE).assert_outcomes(passed=1)
    assert not list(recorded.path.glob(".detgate-*"))


def test_update_preserves_symlink_and_permissions(recorded):
    target = recorded.baseline_path.rename(recorded.path / "kept.json")
    target.chmod(0o640)
    recorded.baseline_path.symlink_to(target)
    recorded.run(UPDATE, "--detgate-conf=0.2")
    assert recorded.baseline_path.is_symlink()
    assert (json.loads(target.read_text())["entries"][0]["conf"], target.stat().st_mode & 0o777) == (0.2, 0o640)
    assert "| conf | 0.25 → 0.2 |" in recorded.review_path.read_text()


def test_update_with_latin_1_directory_name_and_reason_succeeds(project):
    name = os.fsdecode(b"donn\xe9es")
    try:
        (project.path / "data").rename(project.path / name)
    except OSError:
        pytest.skip("this file system takes only Unicode names")
    project.write_gate("no_regression")
    flags = [f"--detgate-data={name}/data.yaml", f"--detgate-baseline={name}/{name}.json"]
    assert project.run(f"--detgate-accept={name}", *flags, subprocess=True).ret == 0
    project.write_detections([DETECTIONS[0][1:], *DETECTIONS[1:]])
    project.run(*flags, subprocess=True).assert_outcomes(failed=1)
