import pytest

from pytest_detgate import DetgateError, evaluate
from tests.support.datasets import format_yolo_row, make_box, write_file, write_yolo_dataset
from tests.support.oracles import get_per_image_counts

POSE_ROW = "0 0.7 0.6 0.2 0.2 0.65 0.55 {0}0.75 0.55 {0}0.7 0.65 {0}0.62 0.68 {0}"


def test_save_txt_files_match_images_by_stem(data, tmp_path):
    write_file(tmp_path / "run/labels/a.txt", format_yolo_row(0, make_box(0)).strip() + " 0.9\r\n")
    assert get_per_image_counts(evaluate(None, data, predictions=tmp_path / "run")) == [
        (1, 0, 2),
        (0, 0, 2),
        (0, 0, 2),
        (0, 0, 0),
    ]
    write_file(tmp_path / "run/labels/other.txt", "")
    with pytest.raises(DetgateError, match=r"(?s)match no image.*other.txt"):
        evaluate(None, data, predictions=tmp_path / "run")


def test_save_txt_class_file_names_the_ids(data, tmp_path):
    write_file(tmp_path / "run/a.txt", format_yolo_row(1, make_box(0)).strip() + " 0.9")
    write_file(tmp_path / "run/labels.txt", "nut\nbolt")
    assert evaluate(None, data, predictions=tmp_path / "run").counts("bolt").tp == 1


@pytest.mark.parametrize("row", ["0 0.1 0.1 0.4 0.1 0.4 0.5 0.1 0.5", POSE_ROW.format(""), POSE_ROW.format("0.9 ")])
def test_save_txt_shape_without_score_raises(data, tmp_path, row):
    write_file(tmp_path / "run/a.txt", row)
    with pytest.raises(DetgateError, match="no score"):
        evaluate(None, data, predictions=tmp_path / "run")


@pytest.mark.parametrize("visibility", ["", "0.9 "])
def test_save_txt_poses_with_box_labels_use_boxes(tmp_path, visibility):
    data = write_yolo_dataset(tmp_path / "set", {"a.png": [(0, (120, 50, 160, 70))]})
    write_file(tmp_path / "run/a.txt", POSE_ROW.format(visibility) + "0.8")
    assert evaluate(None, data, predictions=tmp_path / "run", match_iou=0.99).counts() == (1, 0, 0)
