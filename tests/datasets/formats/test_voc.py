import pytest

from pytest_detgate import DetgateError, evaluate, load_dataset
from tests.support.datasets import write_file, write_image
from tests.support.label_formats import BOX, IMAGE, VOC_DOCUMENT, format_voc, write_export


def test_voc_labelimg_directory_pairs_files_by_stem(tmp_path):
    for name in ("a.PNG", "background.png"):
        write_image(tmp_path / name)
    for name in ("a", "gone"):
        write_file(tmp_path / f"{name}.xml", VOC_DOCUMENT)
    dataset = load_dataset(tmp_path)
    assert (dataset.names, [sample.name for sample in dataset]) == (["bolt"], ["a.PNG", "background.png"])
    assert (dataset[0].boxes[0].tolist(), dataset[0].ignored.tolist()) == ([10, 20, 40, 60], [False, True])
    assert "gone.xml" in dataset.notes[1]


def test_voc_tree_selects_image_set_and_ignores_difficult_objects(tmp_path):
    for name in "ab":
        write_image(tmp_path / f"VOC2007/JPEGImages/{name}.jpg")
        write_file(tmp_path / f"VOC2007/Annotations/{name}.xml", VOC_DOCUMENT)
    write_file(tmp_path / "VOC2007/ImageSets/Main/val.txt", "b\r\n")
    for root in (tmp_path, tmp_path / "VOC2007"):
        assert evaluate(lambda image: [], root).counts() == (0, 0, 1)
        assert evaluate(lambda image: [("bolt", 1, (100, 20, 140, 60))], root).counts() == (0, 0, 1)
    with pytest.raises(DetgateError, match='no image set "test"; it has val'):
        load_dataset(tmp_path, "test")


def test_voc_image_set_of_training_images_raises_unless_named_for_training(tmp_path):
    image_sets = {f"ImageSets/Main/{split}.txt": "a" for split in ("train", "val", "trainval")}
    root = write_export(tmp_path, {"JPEGImages/a.png": IMAGE, "Annotations/a.xml": format_voc(), **image_sets})
    with pytest.raises(DetgateError, match="detgate_split=train"):
        load_dataset(root)
    assert load_dataset(root, "trainval").notes[0].startswith("These are the training images")


def test_voc_invalid_box_reports_file_and_object(tmp_path):
    write_file(tmp_path / "a.xml", VOC_DOCUMENT.replace("140", "wide"))
    with pytest.raises(DetgateError, match=r"a.xml: the <bndbox> of object 2"):
        load_dataset(tmp_path)


def test_voc_class_names_differing_in_whitespace_are_merged(tmp_path):
    files = {
        "a.png": IMAGE,
        "a.xml": format_voc(name="hex\u00a0nut"),
        "b.png": IMAGE,
        "b.xml": format_voc(name="hex nut"),
    }
    dataset = load_dataset(write_export(tmp_path, files))
    assert dataset.names == ["hex nut"]
    assert evaluate(lambda image: [("hex\u202fnut", 1, BOX)], dataset).counts("hex\u3000nut") == (2, 0, 0)
