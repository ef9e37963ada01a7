import sqlite3
import subprocess
import sys
from contextlib import closing

import cv2
import pytest

from pytest_detgate import load_dataset
from pytest_detgate.datasets.duplicates import cache
from pytest_detgate.datasets.duplicates.search import find_leaks
from tests.support.duplicates import flip, make_scene, make_scenes, rotate_90

EXPECTED_LEAKS = [(1, 0, "flipped")]


@pytest.fixture
def splits(make_splits, rng):
    return make_splits(make_scenes(2), [flip(make_scene(1), rng), make_scene(2)])


@pytest.fixture
def cache_file(splits, tmp_path):
    """Run one search, and return the file that it cached."""
    assert find_leaks(*splits, tmp_path / "cache") == EXPECTED_LEAKS
    (path,) = (tmp_path / "cache").iterdir()
    return path


def search_and_list_decoded_files(root, cache_directory):
    """Return the leaks of the dataset in `root`, and the sorted name of the file for each decode that they took."""
    name_by_content = {path.read_bytes(): path.name for path in root.rglob("*.jpg")}
    decoded_names, imdecode = [], cv2.imdecode

    def record_decode(data, flags):
        decoded_names.append(name_by_content[data.tobytes()])
        return imdecode(data, flags)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cv2, "imdecode", record_decode)
        leaks = find_leaks(load_dataset(root), load_dataset(root, "train"), cache_directory)
    return leaks, sorted(decoded_names)


def test_find_leaks_cached_imports_neither_opencv_nor_pandas(cache_file, tmp_path):
    script = """if True:
        import sys
        from pytest_detgate import load_dataset
        from pytest_detgate.datasets.duplicates.search import find_leaks
        leaks = find_leaks(load_dataset("data"), load_dataset("data", "train"), "cache")
        print(leaks, {"cv2", "pandas"} & set(sys.modules))
    """
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert process.stdout.strip() == "[Duplicate(image_index=1, match_index=0, kind='flipped')] set()"


def test_find_leaks_changed_image_decodes_only_its_pair(splits, cache_file, tmp_path, rng):
    cv2.imwrite(str(splits[1][1].path), rotate_90(make_scene(0), rng).pixels)
    leaks, decoded_names = search_and_list_decoded_files(tmp_path / "data", cache_file.parent)
    assert leaks == [(0, 1, "turned"), *EXPECTED_LEAKS]
    # The changed image is decoded once for its thumbnail, and once for the comparison with its match.
    assert decoded_names == ["train00001.jpg", "train00001.jpg", "val00000.jpg"]


@pytest.mark.parametrize("label_file", ["val/val00001.txt", "train/train00000.txt"])
def test_find_leaks_changed_labels_verifies_pair_again(cache_file, tmp_path, label_file):
    (tmp_path / "data/labels" / label_file).write_text("0 0.1 0.1 0.1 0.1")
    leaks, decoded_names = search_and_list_decoded_files(tmp_path / "data", cache_file.parent)
    assert leaks == EXPECTED_LEAKS
    assert decoded_names == ["train00000.jpg", "val00001.jpg"]


@pytest.mark.parametrize("corruption", ["garbage", "truncated", "values", "directory"])
def test_find_leaks_corrupt_cache_returns_same_result(splits, cache_file, corruption):
    if corruption == "values":
        with closing(sqlite3.connect(cache_file)) as database, database:
            database.execute("UPDATE entries SET value = substr(value, 1, 8) || x'c0'")
    elif corruption == "directory":
        cache_file.unlink()
        cache_file.mkdir()
    else:
        cache_file.write_bytes(b"garbage" * 999 if corruption == "garbage" else cache_file.read_bytes()[:5000])
    assert find_leaks(*splits, cache_file.parent) == find_leaks(*splits, cache_file.parent) == EXPECTED_LEAKS


def test_find_leaks_symlinked_cache_leaves_target_unchanged(splits, cache_file, tmp_path):
    user_file = tmp_path / "user.sqlite"
    user_file.touch()
    cache_file.unlink()
    cache_file.symlink_to(user_file)
    assert find_leaks(*splits, cache_file.parent) == EXPECTED_LEAKS
    assert user_file.read_bytes() == b""


def test_cache_over_size_limit_keeps_newest_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 200_000)
    duplicate_cache = cache.open_cache(tmp_path)
    for index in range(200):
        duplicate_cache.write({str(index): bytes(5000)})
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 220_000
    assert list(duplicate_cache.read(["0", "199"])) == ["199"]


def test_leaks_writes_only_to_cache_directory(splits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    val, paths_before = splits[0], set(tmp_path.rglob("*"))
    assert len(val.leaks()) == 1
    assert set(tmp_path.rglob("*")) == paths_before
    val.cache_directory = tmp_path / "cache"
    assert len(val.leaks()) == 1
    assert set(tmp_path.rglob("*")) - paths_before == {tmp_path / "cache", tmp_path / "cache/copies-cache.sqlite"}


def test_duplicates_of_subset_uses_parent_cache_directory(splits, tmp_path):
    val = splits[0]
    val.cache_directory = tmp_path / "cache"
    assert val[::-1].duplicates().empty
    assert (tmp_path / "cache/copies-cache.sqlite").is_file()
