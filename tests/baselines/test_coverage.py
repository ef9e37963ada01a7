"""A comparison that covers too few of the baseline's images or labels is an error."""

import json

import pytest

from tests.support.datasets import format_yolo_row, make_box, write_file
from tests.support.street_scene import BUS, CAR, MINIVAN, VAN, StreetScene

UPDATE = "--detgate-update-baseline"
VANS, NIGHT = range(10), range(90, 99)


@pytest.fixture
def street(project):
    street = StreetScene(project)
    project.write_gate("no_regression")
    project.run(UPDATE).assert_outcomes(passed=1)
    return street


def run_markers(project, *markers, flags=()):
    """Run each marker as a separate test, and return their outcomes. The output is in `project.last_output`."""
    project.write_tests(
        "".join(f"@pytest.mark.{marker}\ndef test_{index}(): ...\n" for index, marker in enumerate(markers))
    )
    result = project.run("-v", *flags)
    project.last_output = result.flat_text
    return [result.flat_text.partition(f"test_it.py::test_{index} ")[2].split()[0] for index in range(len(markers))]


def test_reencoded_images_of_rare_class_are_error(street, project):
    street.reencode_images(VANS)
    street.drop_detections(VANS, "van")
    gates = "no_regression", "max_lost(0, cls='*')", "no_regression(cls='van')", "no_regression(cls='car')"
    assert run_markers(project, *gates) == ["ERROR", "ERROR", "ERROR", "PASSED"]
    assert '"van": of 10, 10 on new or changed images' in project.last_output


@pytest.mark.parametrize("change", ["reencode_images", "remove_images"])
def test_slice_with_most_images_excluded_is_error(street, project, change):
    gates = ["images='night/*'", "meta={'folder': 'night'}", "by='folder'", "images='day/*'", "meta={'folder': 'day'}"]
    gates = [f"no_regression({arguments})" for arguments in gates]
    run_markers(project, *gates, flags=[UPDATE])
    getattr(street, change)(NIGHT)
    assert run_markers(project, *gates) == ["ERROR", "ERROR", "ERROR", "PASSED", "PASSED"]
    assert (
        'images of the slice (images "night/*") cannot be compared with the baseline (limit: 10%): 9 of 10'
        in project.last_output
    )


def test_by_value_missing_since_baseline_is_error(street, project):
    def write_cameras(camera_b_count):
        rows = [f"{name},{'B' if index < camera_b_count else 'A'}" for index, name in enumerate(street.image_names)]
        write_file(project.path / "meta.csv", "\n".join(["image,camera", *rows]))

    write_cameras(20)
    run_markers(project, "no_regression(by='Camera')", flags=[UPDATE, "--detgate-metadata=meta.csv"])
    run_markers(project, "no_regression", flags=[UPDATE, "--detgate-metadata=meta.csv"])
    write_cameras(0)
    assert run_markers(project, "no_regression(by='camera')", flags=["--detgate-metadata=meta.csv"]) == ["ERROR"]
    assert "camera=B had 20 images when the baseline was recorded and has 0 now" in project.last_output


@pytest.mark.parametrize("partial_update", [False, True])
@pytest.mark.parametrize(
    "argument",
    ["meta={'camera': lambda value: value in ('A', 'B')}", "images=lambda sample: sample.meta['camera'] != 'C'"],
)
def test_slice_that_function_selects_and_that_shrinks_is_error(street, project, argument, partial_update):
    def write_cameras(cameras):
        rows = map(",".join, zip(street.image_names, cameras, strict=True))
        write_file(project.path / "meta.csv", "\n".join(["image,camera", *rows]))

    project.write_ini("detgate_data = street/data.yaml", "detgate_metadata = meta.csv")
    gates = f"no_regression({argument})", "no_regression"
    write_cameras("A" + "B" * 7 + "C" * 92)
    run_markers(project, *gates, flags=[UPDATE])
    write_cameras("A" + "C" * 7 + "A" * 7 + "C" * 85)  # The slice has the same size, but other images.
    if partial_update:
        project.run(UPDATE, "-k", "test_1").assert_outcomes(passed=1)
    assert run_markers(project, *gates) == ["ERROR", "PASSED"]
    assert "had 8 images when the baseline was recorded and has 1 of them now" in project.last_output
    run_markers(project, *gates, flags=[UPDATE])
    assert run_markers(project, *gates) == ["PASSED", "PASSED"]


@pytest.mark.parametrize("new_class", [CAR, MINIVAN, None])
def test_merged_relabeled_or_deleted_class_is_error(street, project, new_class):
    street.relabel_objects(VANS, VAN, new_class)
    street.drop_detections(VANS, "van")
    gates = "no_regression", "max_lost(0)", "no_regression(cls=None)", "no_regression(cls='bus')"
    assert run_markers(project, *gates) == ["ERROR", "ERROR", "ERROR", "PASSED"]
    assert '"van": of 10, 10 deleted or relabeled' in project.last_output


def test_class_map_merge_requires_baseline_update(street, project):
    merging = ["--detgate-class-map=car=car", "--detgate-class-map=car=van"]
    assert run_markers(project, "no_regression", flags=merging) == ["ERROR"]
    assert run_markers(project, "no_regression", flags=[*merging, UPDATE]) == ["PASSED"]
    assert run_markers(project, "no_regression", flags=merging) == ["PASSED"]
    street.drop_detections(VANS, "van")
    assert run_markers(project, "no_regression", flags=merging) == ["FAILED"]
    assert 'recall of "car" decreased from 1.000 to 0.909' in project.last_output


def test_deleted_label_files_are_error(street, project):
    for index in range(1, 100):
        street.get_label_path(index).unlink()
    assert run_markers(project, "no_regression", "max_lost(0, cls='car')") == ["ERROR", "ERROR"]


def test_labels_removed_from_size_or_region_are_error(project):
    street = StreetScene(project)
    for index in range(5):
        write_file(
            street.get_label_path(index),
            street.get_label_path(index).read_text() + format_yolo_row(CAR, (150, 80, 160, 90)),
        )
    corner = [(140, 70), (200, 70), (200, 100), (140, 100)]
    gates = "max_lost(0, size=(0, 200))", f"max_lost(0, region={corner})", "max_lost(0)"
    run_markers(project, *gates, flags=[UPDATE])
    for index in range(4):
        write_file(
            street.get_label_path(index), format_yolo_row(CAR, (6, 11, 36, 41)) + format_yolo_row(VAN, make_box(1))
        )
    assert run_markers(project, *gates[2:]) == ["PASSED"]
    assert "4 labels removed since the baseline was recorded: car (4)" in project.last_output
    for index in range(4):
        write_file(street.get_label_path(index), format_yolo_row(CAR, make_box(0)) + format_yolo_row(VAN, make_box(1)))
    assert run_markers(project, *gates) == ["ERROR", "ERROR", "PASSED"]


def test_small_class_tolerates_missing_labels_unless_it_lost_objects(street, project):
    gate = "no_regression(tolerance=0.4)"
    street.relabel_objects([50], BUS, None)
    street.reencode_images([51])
    assert run_markers(project, "no_regression('recall')") == ["PASSED"]
    street.drop_detections([52], "bus")
    assert run_markers(project, gate) == ["ERROR"]


def test_slightly_moved_labels_are_still_compared(street, project):
    for index in range(10, 50):
        write_file(street.get_label_path(index), format_yolo_row(CAR, (7, 12, 37, 42)))
    assert run_markers(project, "no_regression") == ["PASSED"]
    assert "removed" not in project.last_output


def test_displaced_labels_are_error(street, project):
    for index in VANS:
        write_file(street.get_label_path(index), format_yolo_row(CAR, make_box(0)) + format_yolo_row(VAN, make_box(3)))
    street.drop_detections(VANS, "van")
    assert run_markers(project, "no_regression", "no_regression(cls='car')") == ["ERROR", "PASSED"]
    assert 'found 10 labels of "van" when it was recorded, and the same detections find 0' in project.last_output


def test_images_renamed_out_of_slice_are_error(street, project):
    for index in NIGHT:
        for file in (street.get_image_path(index), street.get_label_path(index)):
            file.rename(file.parents[1] / "day" / file.name)
    assert run_markers(project, "no_regression(images='night/*')", "no_regression(images='day/*')") == [
        "ERROR",
        "PASSED",
    ]


def test_baseline_without_true_positives_is_error(street, project):
    project.write_detections([[("car", 0.9, make_box(4))]] * 100)
    assert run_markers(project, "no_regression", "max_lost(0)", flags=[UPDATE]) == ["ERROR", "ERROR"]
    assert run_markers(project, "min_labels(1)", flags=[UPDATE]) == ["PASSED"]
    assert run_markers(project, "no_regression", "max_lost(0)", "no_regression('map')") == ["ERROR"] * 3
    assert "has no true positives" in project.last_output


def test_version_1_entry_with_removed_class_is_error(street, project):
    file = project.path / "detgate-baseline.json"
    content = json.loads(file.read_text()) | {"version": 1}
    (entry,) = content["entries"]
    del entry["figures"], entry["settings"]
    entry["images"] = [image[:5] for image in entry["images"]]
    write_file(file, json.dumps(content))
    assert run_markers(project, "no_regression") == ["PASSED"]
    assert "does not list its labels" in project.last_output
    street.relabel_objects(VANS, VAN, CAR)
    write_file(street.root / "data.yaml", "val: images/val\nnames: [car, unused, bus, minivan]")
    assert run_markers(project, "no_regression") == ["ERROR"]
    assert "has lost classes (van)" in project.last_output
