import shutil
import unicodedata

import numpy as np
import pytest

from pytest_detgate import DetgateError, evaluate, load_dataset
from tests.support.datasets import LABELS, make_box, write_file, write_image
from tests.support.label_formats import BOX, YOLO_ROW


def write_sample(image_directory, label_directory, name="a", row=YOLO_ROW):
    write_image(image_directory / f"{name}.png")
    write_file(label_directory / f"{name}.txt", row)


def write_single_image_dataset(root, content, extra_yaml=""):
    write_sample(root / "images/val", root / "labels/val", row=content)
    return write_file(root / "data.yaml", f"val: images/val\nnames: [bolt, nut]\n{extra_yaml}")


def format_rows(table):
    return "".join(f"0 {' '.join(f'{value:.6f}' for value in row)}\n" for row in table)


def test_yolo_dataset_gives_samples(data):
    dataset = load_dataset(data)
    sample = dataset[2]
    assert (len(dataset), dataset.names) == (4, ["bolt", "nut", "washer"])
    assert [sample.name for sample in dataset] == list(LABELS)
    assert (sample.path, sample.classes.tolist()) == (data.parent / "images/val/night/c.png", [0, 1])
    np.testing.assert_allclose(sample.boxes, [make_box(0), make_box(1)])
    assert (sample.image().shape, dataset[-1].boxes.shape, len(dataset[1:])) == ((100, 200, 3), (0, 4), 3)
    sample.boxes[:] = 0
    assert sample.boxes.any()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("names: [no, 007, 1.50, null]", ["no", "007", "1.50", "null"]),
        ("names:\n  1: nut\n  '0': yes", ["yes", "nut"]),
        ("nc: 2", ["0", "1"]),
        ("\ufeffnames: [볼트]\r\nnc: 1\r\ndownload: |\r\n  raise SystemExit", ["볼트"]),
    ],
)
def test_yaml_names_are_read_as_strings(tmp_path, names, expected):
    write_single_image_dataset(tmp_path, YOLO_ROW)
    assert load_dataset(write_file(tmp_path / "data.yaml", f"{names}\nval: images/val\n")).names == expected


@pytest.mark.parametrize(
    "lines",
    [
        "val: ../valid/images",
        "valid: valid/images",
        "val: .\\valid\\images\\",
        "path: /content/drive/set\nval: valid/images",
        "path: C:\\Users\\me\\set\nval: valid\\images",
        "path: ../datasets/set\nval: valid/images",
        "path: data/set\nval: valid/images",
        "val: data/set/valid/images",
        "val: /home/other/set/valid/images",
        "val: D:\\work\\set\\valid\\images",
        "val: [valid/images]",
        "val: list.txt",
        "val: foreign.txt",
        "path:\nval: valid/images\ntest: null",
    ],
)
def test_yaml_split_path_variants_resolve_to_same_images(tmp_path, monkeypatch, lines):
    root = tmp_path / "repo/data/set"
    write_sample(root / "valid/images", root / "valid/labels")
    write_sample(tmp_path / "decoy/valid/images", tmp_path / "decoy/valid/labels", "decoy")
    write_file(root / "list.txt", "./valid/images/a.png\r\n\r\n")
    write_file(root / "foreign.txt", "E:\\old\\valid\\images\\a.png\n")
    monkeypatch.chdir(tmp_path / "decoy")
    (sample,) = load_dataset(write_file(root / "data.yaml", f"{lines}\nnames: [bolt]"))
    assert sample.name == "a.png"
    np.testing.assert_allclose(sample.boxes, [BOX])


def test_yaml_directory_list_keeps_names_unique(tmp_path):
    for directory in ("day", "night"):
        write_sample(tmp_path / "images" / directory, tmp_path / "labels" / directory)
    data = write_file(tmp_path / "data.yaml", "val: [images/day, images/night]\nnames: [bolt]")
    assert [sample.name for sample in load_dataset(data)] == ["day/a.png", "night/a.png"]
    write_sample(tmp_path / "images/dusk", tmp_path / "labels/dusk")
    assert load_dataset(data, images=tmp_path / "images").image_names == ["day/a.png", "night/a.png"]


def test_yaml_missing_or_ambiguous_split_raises(tmp_path):
    data = write_file(tmp_path / "set/data.yaml", "val: ../valid/images\nnames: [bolt]")
    with pytest.raises(DetgateError, match=r"(?s)Tried:.*/valid/images.*set/valid/images"):
        load_dataset(data)
    with pytest.raises(DetgateError, match='no split "test"; it has val'):
        load_dataset(data, "test")
    for root in (tmp_path, tmp_path / "set"):
        write_sample(root / "valid/images", root / "valid/labels")
    with pytest.raises(DetgateError, match=r"could mean .* or "):
        load_dataset(data)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("train: [images/val/day]", "2 of these 4 images are"),
        ("train: train.txt", "1 of these 4 images are"),
        ("train: gone/images", None),
    ],
)
def test_yaml_training_images_in_split_add_note(data, lines, expected):
    write_file(data.parent / "train.txt", "./images/val/day/b.png\n./images/train/a.png")
    notes = load_dataset(write_file(data, f"{data.read_text()}{lines}")).notes
    assert [note.partition(" the training images")[0] for note in notes] == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("images/val", "images/val"),
        ("./images/../images/val/", r"images\val"),
        ("images", "images/val"),
        ("images/link", "images/val"),
        ("images/val", "images/link"),
        ("images/val/day", "images/file_links"),
        ("[images/val/night, images/val/day]", "[images/val/day, images/val/night]"),
        ("[gone/images, images/val]", "images/val"),
        ("all.txt", "./all.txt"),
        ("all.txt", "images/val"),
        ("images/val", "all.txt"),
        ("most.txt", "images/val"),
    ],
)
@pytest.mark.parametrize("split", ["val", "test"])
def test_yaml_split_of_training_images_raises_unless_train_is_requested(data, train, val, split):
    root, lines = data.parent, [f"./images/val/{name}\n" for name in LABELS]
    write_file(root / "all.txt", "".join(lines))
    write_file(root / "most.txt", "".join(lines[1:]))
    for directory in (root / "images", root / "labels"):
        (directory / "link").symlink_to("val")
        (directory / "file_links").mkdir()
        for path in (directory / "val/day").iterdir():
            (directory / "file_links" / path.name).symlink_to(path)
    write_file(data, f"train: {train}\n{split}: {val}\nnames: [bolt, nut]")
    with pytest.raises(DetgateError, match=rf'images of "{split}" .* training split.* detgate_split=train'):
        load_dataset(data, split)
    if train in ("images/val", "all.txt"):
        assert load_dataset(data, "train").notes[0].startswith("These are the training images")


def test_yaml_val_equal_to_train_is_error_in_pytest_unless_train_is_requested(project):
    write_file(project.path / "data/data.yaml", "train: images/val\nval: images/val\nnames: [bolt, nut]")
    project.write_gate("min_recall(0.1)")
    result = project.run()
    result.assert_outcomes(errors=1)
    assert '4 of the 4 images of "val"' in result.flat_text
    project.run("--detgate-split=train").assert_outcomes(passed=1)
    project.write_gate("max_leaked(0, against='val')")
    project.run("--detgate-split=train").assert_outcomes(failed=1)


def test_directory_with_val_linked_to_train_raises(data):
    for name in ("images", "labels"):
        (data.parent / name / "train").symlink_to("val")
    data.unlink()
    with pytest.raises(DetgateError, match="detgate_split=train"):
        load_dataset(data.parent)


def test_yaml_repeated_name_is_one_class(tmp_path):
    write_single_image_dataset(tmp_path, "2 0.5 0.5 0.2 0.4")
    report = evaluate(
        lambda image: [("a", 1, BOX)], write_file(tmp_path / "data.yaml", "val: images/val\nnames: [a, b, a]")
    )
    assert (report.counts("a"), list(report.per_class.index)) == ((1, 0, 0), ["a", "b"])


def test_yaml_sigmas_are_parsed_and_validated(tmp_path):
    row, yaml_prefix = "0 0.5 0.5 0.2 0.4 0.5 0.5 0.45 0.4", "kpt_shape: [2, 2]\nkpt_oks_sigmas: "
    assert load_dataset(write_single_image_dataset(tmp_path, row, yaml_prefix + "[0.01, .5]")).keypoint_sigmas == (
        0.01,
        0.5,
    )
    for invalid_sigmas in ("[0.1]", "[0.1, 0]", "[a, b]", "0.1"):
        with pytest.raises(DetgateError, match="one positive number for each keypoint"):
            load_dataset(write_single_image_dataset(tmp_path, row, yaml_prefix + invalid_sigmas))


@pytest.mark.parametrize(
    ("images", "labels", "names"),
    [
        ("images/val", "labels/val", "labels/val/classes.txt"),
        ("valid/images", "valid/labels", "classes.txt"),
        ("images", "labels", "classes.txt"),
        (".", ".", "classes.txt"),
        ("obj_valid_data", "obj_valid_data", "obj.names"),
        ("obj", "obj", "obj.names"),
    ],
)
def test_yolo_directory_without_yaml_finds_labels_and_classes(tmp_path, images, labels, names):
    root = tmp_path / "images/set"
    write_sample(root / images, root / labels)
    write_file(root / names, "bolt\r\nnut\r\n\r\n")
    dataset = load_dataset(root)
    assert (dataset.names, len(dataset.labels), dataset.notes) == (["bolt", "nut"], 1, [])


def test_yolo_directory_with_only_other_split_raises(tmp_path):
    write_sample(tmp_path / "images/train", tmp_path / "labels/train")
    with pytest.raises(DetgateError, match="it has train"):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path, "train").names == ["0"]


def test_yolo_separate_image_directory_finds_labels(data, tmp_path):
    image_directory = shutil.move(data.parent / "images/val", tmp_path / "photos")
    for source in (data, data.parent):
        assert [len(sample.boxes) for sample in load_dataset(source, images=image_directory)] == [3, 2, 2, 0]


def test_yolo_without_label_files_or_images_raises(data):
    shutil.rmtree(data.parent / "labels")
    with pytest.raises(DetgateError, match=r"None of the 4 images .* has a label file"):
        load_dataset(data)
    for directory in (data.parent / "images/val").iterdir():
        shutil.rmtree(directory)
    with pytest.raises(DetgateError, match="has no images"):
        load_dataset(data)


def test_yolo_unpaired_files_add_notes(data):
    (data.parent / "labels/val/night/d.txt").rename(data.parent / "labels/val/night/gone.txt")
    assert load_dataset(data).notes == [
        "Treated 1 image without a label file as background.",
        "Skipped 1 label file with no image: gone.txt.",
    ]


def test_yolo_list_file_does_not_report_other_splits_labels_as_unpaired(data):
    write_file(data.parent / "val.txt", "images/val/day/a.png")
    write_file(data.parent / "labels/val/day/gone.txt", "")
    dataset = load_dataset(write_file(data, "val: val.txt"))
    assert (dataset[0].name, dataset.notes) == ("day/a.png", ["Skipped 1 label file with no image: gone.txt."])


def test_yolo_label_name_in_other_case_or_unicode_form_is_paired(tmp_path):
    data = write_single_image_dataset(tmp_path, YOLO_ROW)
    for image, label in (("IMG_1.PNG", "img_1.TXT"), (unicodedata.normalize("NFD", "볼트.png"), "볼트.txt")):
        write_image(tmp_path / "images/val" / image)
        write_file(tmp_path / "labels/val" / label, YOLO_ROW)
    assert [len(sample.boxes) for sample in load_dataset(data)] == [1, 1, 1]


@pytest.mark.parametrize(("name", "label_count"), [("coco8-seg", 17), ("coco8-pose", 14), ("dota8", 8), ("screws", 53)])
def test_yolo_real_datasets_have_expected_label_count(shared, name, label_count):
    assert len(load_dataset(shared / name).labels) == label_count


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff0 0.5 0.5 0.2 0.4\r\n\r\n",
        "\n 0\t0.5\t0.5  0.2 0.4 ",
        "0.0 5e-1 5.0E-01 .2 0.4\r",
        YOLO_ROW + YOLO_ROW + "0 0.50 0.5 0.2 0.4",
        "0 0.4 0.3 0.6 0.3 0.6 0.7 0.5 0.6",
        "0 0.4 0.3 0.6 0.5 0.5 0.7",
        "0 0.5 0.5 0.2 0.4 0.45 0.4 2 0 0 0",
        "0 0.5 0.5 0.2 0.4 0.45 0.4 1",
    ],
)
def test_row_variants_give_same_box(tmp_path, content):
    np.testing.assert_allclose(load_dataset(write_single_image_dataset(tmp_path, content))[0].boxes, [BOX])


def test_rows_of_mixed_types_within_tolerance_are_accepted(tmp_path):
    sample = load_dataset(write_single_image_dataset(tmp_path, "1 0.5 0.5 1.005 1\n0 0.4 0.3 0.6 0.5 0.5 0.7\n"))[0]
    np.testing.assert_allclose(sample.boxes, [[-0.5, 0, 200.5, 100], BOX])


def test_rows_invalid_are_reported_together(tmp_path):
    rows = ["0 0.5 0.5", "0 100 50 40 40", "2 0.5 0.5 0.2 0.4", "bolt 1 1 1 1", "0 0,5 0,5 0,2 0,4", "0 nan 1 1 1"]
    rows += ["0 0.5 0.5 0.2 0.4 0.9", "0.5 0.5 0.5 0.2 0.4", "0 0.5 0.5 -0.2 0.4", "0 1.2 0.5 0.2 0.4"]
    with pytest.raises(DetgateError) as error:
        load_dataset(write_single_image_dataset(tmp_path, "\n".join(rows)))
    expected_fragments = [
        "3 values",
        "pixel",
        "not declared",
        "not a row",
        "with a point",
        "not a row",
        "score",
        "non-negative integer",
        "is negative",
        "outside",
    ]
    for line_number, (line, fragment) in enumerate(
        zip(str(error.value).splitlines()[1:], expected_fragments, strict=False), 1
    ):
        assert f"a.txt:{line_number}: " in line
        assert fragment in line


def test_rows_poses_without_visibility_require_kpt_shape(tmp_path):
    rows = "".join(f"0 0.{x} 0.7 0.2 0.2 0.{x} 0.65 0.{x}5 0.7 0.{x} 0.75\n" for x in (3, 5, 7))
    with pytest.raises(DetgateError, match=r"kpt_shape: \[3, 2\]"):
        load_dataset(write_single_image_dataset(tmp_path, rows))
    np.testing.assert_allclose(
        load_dataset(write_single_image_dataset(tmp_path, rows, "kpt_shape: [3, 2]"))[0].boxes[0], [40, 60, 80, 80]
    )


@pytest.mark.parametrize("name", ["coco8-pose", "coco8-seg", "dota8"])
def test_rows_from_one_real_file_are_classified_as_poses_or_polygons(shared, tmp_path, name):
    for path in (shared / name).glob("labels/*/*.txt"):
        rows = [np.array(line.split()[1:], float) for line in path.read_text().splitlines()]
        if name == "coco8-pose":
            without_flags = [[*row[:4], *row[4:].reshape(-1, 3)[:, :2].ravel()] for row in rows]
            with pytest.raises(DetgateError, match=r"kpt_shape: \[17, 2\]"):
                load_dataset(write_single_image_dataset(tmp_path, format_rows(without_flags)))
        for row in rows if name != "coco8-pose" else ():
            assert len(load_dataset(write_single_image_dataset(tmp_path, format_rows([row]))).labels) == 1


@pytest.mark.parametrize("keypoint_count", [2, 3, 4, 8])
def test_rows_of_equal_length_are_classified_as_poses_or_polygons(tmp_path, keypoint_count):
    rng = np.random.default_rng(keypoint_count)
    center, size = rng.uniform(0.3, 0.7, (12, 1, 2)), rng.uniform(0.05, 0.3, (12, 1, 2))
    poses = np.hstack([center, size, center + size * rng.uniform(-0.5, 0.5, (12, keypoint_count, 2))]).reshape(12, -1)
    with pytest.raises(DetgateError, match=rf"kpt_shape: \[{keypoint_count}, 2\]"):
        load_dataset(write_single_image_dataset(tmp_path, format_rows(poses)))
    assert len(load_dataset(write_single_image_dataset(tmp_path, format_rows(poses), "task: segment")).labels) == 12
    angles = np.linspace(0, 2 * np.pi, keypoint_count + 2, endpoint=False) + rng.uniform(0, 7, (12, 1))
    polygons = (center + size / 2 * np.stack([np.cos(angles), np.sin(angles)], axis=2)).reshape(12, -1)
    data = write_single_image_dataset(tmp_path, format_rows(polygons))
    assert len(load_dataset(data).labels) == 12
    with pytest.raises(DetgateError, match="kpt_shape"):
        evaluate(lambda image: [], data, geometry="keypoints")


@pytest.mark.torch
def test_rows_ambiguous_with_pose_model_require_kpt_shape(tmp_path):
    from ultralytics import YOLO

    data = write_single_image_dataset(tmp_path, "0 0.5 0.5 0.52 0.56 0.45 0.6 0.4 0.5 0.45 0.4")
    assert len(load_dataset(data).labels) == 1
    with pytest.raises(DetgateError, match=r"kpt_shape: \[3, 2\]"):
        evaluate(YOLO("yolov8n-pose.yaml"), data, geometry="box", imgsz=32)
