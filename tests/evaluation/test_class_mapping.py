import pytest

from pytest_detgate import DetgateError, evaluate
from tests.support.datasets import CLASS_NAMES, DETECTIONS, make_box, make_scripted_detector, write_file


def make_named_detector(names, detections):
    detector = make_scripted_detector(detections)
    detector.names = names
    return detector


def test_class_mapping_different_names_matches_and_notes_unmatched(data):
    report = evaluate(
        make_named_detector(["cat", " BOLT"], [[(1, 0.9, make_box(0)), (0, 0.9, make_box(1))], [], [], []]), data
    )
    assert report.counts() == (1, 0, 6)
    assert [note.rpartition(": ")[2] for note in report.info.notes] == ["nut (2), washer (0).", "cat (1)."]


def test_class_mapping_many_to_one_renames_or_raises(data):
    detector = make_named_detector(
        {3: "hex", 7: "carriage"}, [[(3, 0.9, make_box(0)), (7, 0.9, make_box(1))], [], [], []]
    )
    assert evaluate(detector, data, class_map=["hex = bolt", "carriage=Bolt"]).counts("bolt") == (2, 0, 3)
    for class_map, pattern in (
        ({"hexx": "bolt"}, 'mean "hex"'),
        ({"hex": "blot"}, 'mean "bolt"'),
        ({}, "no class in common"),
    ):
        with pytest.raises(DetgateError, match=pattern):
            evaluate(detector, data, class_map=class_map)


def test_class_mapping_numeric_names_are_indices_unless_in_dataset(data):
    digits = make_named_detector(["0", "1", "2"], [[(0, 0.9, make_box(2))], [], [], []])
    assert evaluate(digits, data).counts("bolt") == (0, 1, 5)
    write_file(data, "val: images/val\nnames: [1, 0, 2]")
    assert evaluate(digits, data).counts("0") == (1, 0, 1)


def test_class_mapping_unknown_or_ambiguous_class_raises(data):
    with pytest.raises(DetgateError, match="no class in common"):
        evaluate(lambda image: [("cat", 0.9, make_box(0))], data)
    with pytest.raises(DetgateError, match="reports class 3"):
        evaluate(lambda image: [(3, 0.9, make_box(0))], data)
    write_file(data, "val: images/val\nnames: [Bolt, BOLT]")
    with pytest.raises(DetgateError, match="could be any of"):
        evaluate(lambda image: [("bolt", 0.9, make_box(0))], data)


def test_class_mapping_unnamed_dataset_uses_model_names(data):
    data.unlink()
    assert evaluate(make_named_detector(CLASS_NAMES, DETECTIONS), data.parent).counts("nut") == (1, 1, 1)
