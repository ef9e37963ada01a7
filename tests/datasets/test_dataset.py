"""Dataset behavior that is independent of the label format."""

import pickle
import shutil

import numpy as np
import pytest

from pytest_detgate import DetgateError, evaluate, load_dataset
from pytest_detgate.structures.metadata import NO_VALUE, Metadata
from tests.support.datasets import DETECTIONS, make_scripted_detector, write_file, write_image


def test_metadata_select_accepts_text_numbers_and_functions():
    table = Metadata({"Lane": ["10", "2", None, "2.0", "cam10", "cam9"], "wet": ["TRUE", "false", "", *"101"]}, 6)

    def select_rows(key, condition):
        return np.flatnonzero(table.select(key, condition)).tolist()

    assert select_rows("lane", 2) == [1, 3]
    assert select_rows("LANE", "2") == [1]
    assert select_rows("lane", ["cam9", 10]) == [0, 5]
    assert (select_rows("wet", True), select_rows("lane", lambda value: value.startswith("c"))) == ([0, 3, 5], [4, 5])
    assert list(table.group_rows("lane")) == ["2", "2.0", "10", "cam9", "cam10", NO_VALUE]
    assert {text: rows.tolist() for text, rows in table.take(np.array([2, 0])).group_rows("lane").items()} == {
        "10": [1],
        NO_VALUE: [0],
    }
    assert (table.get_row(0)["lane"], dict(table.get_row(2))) == ("10", {"Lane": None, "wet": ""})
    for key, condition, message in [
        ("lame", 1, 'mean "Lane"'),
        ("lane", "cam8", 'mean "cam9"'),
        ("lane", lambda value: value > 2, "are strings"),
    ]:
        with pytest.raises(DetgateError, match=message):
            table.select(key, condition)


def test_dataset_subset_is_dataset(data):
    dataset = load_dataset(data)
    night = dataset.where(meta={"Folder": "night"})
    assert (night.image_names, night.title) == (["night/c.png", "night/d.png"], "data/data.yaml (val, Folder=night)")
    assert evaluate(make_scripted_detector(DETECTIONS), night).counts() == (0, 2, 2)
    assert evaluate(make_scripted_detector(DETECTIONS), dataset[:2]).counts() == (5, 0, 0)
    assert [sample.classes.tolist() for sample in dataset[::-1]] == [[], [0, 1], [0, 0], [0, 0, 1]]
    assert dataset.where("day/*")[1:][0].meta == {"folder": "day"}
    with pytest.raises(DetgateError, match="selects none of the 4 images"):
        dataset.where("dusk/*")


def test_load_dataset_image_directory_is_unlabeled(tmp_path):
    write_image(tmp_path / "photos/a.png")
    dataset = load_dataset(tmp_path / "photos")
    assert (dataset.is_labeled, dataset.names, dataset.notes, len(dataset.labels)) == (False, [], [], 0)
    assert "photos" in dataset.unlabeled_reason


@pytest.mark.parametrize(
    "modify_files",
    [
        lambda root: write_file(root / "labels/val/day/a.txt", ""),
        lambda root: write_image(root / "images/val/day/new.png"),
        lambda root: write_image(root / "images/val/day/a.png", size=(9, 9)),
        lambda root: write_file(root / "data.yaml", "val: images/val"),
        lambda root: shutil.rmtree(root / "labels"),
    ],
)
def test_is_current_changed_files_returns_false(data, modify_files):
    dataset = load_dataset(data)
    write_file(data.parent / "images/val/.pytest_cache/x", "")
    assert dataset.is_current()
    modify_files(data.parent)
    assert not dataset.is_current()


def test_portable_source_changed_file_keeps_original_pixels(data):
    dataset = load_dataset(data)
    source, content_hash = dataset.get_image_source(1), dataset.hashes[1]
    pickled = pickle.dumps(source.to_portable())
    write_image(dataset[1].path, 9)
    assert pickle.loads(pickled).load(content_hash).max() == 1
    with pytest.raises(DetgateError, match="changed during the run"):
        source.load(content_hash)
