"""Slices of a report by metadata, attribute and region, and the search for weak slices."""

import tracemalloc

import numpy as np
import pytest
import shapely

from pytest_detgate import DetgateError, evaluate
from pytest_detgate.metrics.slicing import compute_polygon_mask
from tests.support.datasets import DETECTIONS, make_scripted_detector, write_file
from tests.support.slices import CAMERAS_CSV, LEFT_REGION, evaluate_coco


def test_where_meta_selects_by_value_list_and_function(data, tmp_path):
    metadata_path = write_file(tmp_path / "meta.csv", CAMERAS_CSV)
    report = evaluate(make_scripted_detector(DETECTIONS), data, metadata=metadata_path)
    assert report.where(meta={"camera": "B"}).counts() == (2, 1, 2)
    assert report.where(meta={"CAMERA": ["A", "B"], "folder": "day"}).counts() == (5, 0, 0)
    assert report.where(meta={"camera": lambda name: name < "B"}).counts() == (3, 0, 0)
    table = report.by("camera")
    assert table[["tp", "fp", "fn"]].T.to_dict("list") == {"A": [3, 0, 0], "B": [2, 1, 2], "(no value)": [0, 1, 0]}
    assert np.isnan(table.loc["(no value)", "recall"])
    for meta, message in (({"camra": "B"}, 'mean "Camera"'), ({"camera": "C"}, '"C"'), ({}, "must be a dict")):
        with pytest.raises(DetgateError, match=message):
            report.where(meta=meta)


def test_where_attribute_slices_labels_and_supports_only_recall(tmp_path):
    report = evaluate_coco(tmp_path, [{}] * 3, lambda image, index: index != 1 or image == 0, object_counts=3)
    odd = report.where(meta={"odd": 1})
    assert (odd.recall(), len(odd.misses), report.where(meta={"odd": 0}).recall()) == (1 / 3, 2, 1)
    assert report.by("odd")["recall"].tolist() == [1, 1 / 3]
    for compute_metric in (odd.precision, odd.f1, odd.map, odd.overkill_rate):
        with pytest.raises(DetgateError, match="Detections have no attributes"):
            compute_metric()


def test_where_region_selects_objects_inside_polygon(report):
    assert report.where(region=LEFT_REGION).counts() == (2, 0, 1)
    right_region = [(160, 0), (200, 0), (200, 100), (160, 100)]
    assert report.where(region=right_region).counts() == (0, 1, 0)
    assert report.where(region=right_region).overkill_rate() == 1 / 4
    per_image = report.where(region=lambda sample: right_region if "night" in sample.name else LEFT_REGION)
    assert per_image.counts() == (2, 1, 0)
    for region, message in (
        ([(0, 60), (9, 60), (9, 90)], "selects no label"),
        ([(0, 0), (1, 0), (1, 1)], "in pixels"),
        ((0, 0, 40, 100), "at least three"),
        (lambda sample: None, "The region of day/a.png"),
    ):
        with pytest.raises(DetgateError, match=message):
            report.where(region=region)


@pytest.mark.parametrize(("argument", "expected"), [("images", "true or false"), ("region", "a polygon")])
def test_where_function_raises_error_names_argument_and_image(report, argument, expected):
    message = rf"The {argument}= function raised ZeroDivisionError.* on day/a\.png\. .* return {expected}\."
    with pytest.raises(DetgateError, match=message):
        report.where(**{argument: lambda sample: 1 / 0})


@pytest.mark.parametrize("seed", range(10))
def test_compute_polygon_mask_random_polygon_matches_shapely(seed):
    rng = np.random.default_rng(seed)
    corners = np.array(shapely.concave_hull(shapely.MultiPoint(rng.integers(0, 12, (12, 2))), 0.3).exterior.coords)
    points = np.mgrid[-1:13:0.5, -1:13:0.5].reshape(2, -1).T
    assert (compute_polygon_mask(points, corners) == shapely.intersects_xy(shapely.Polygon(corners), points)).all()


@pytest.mark.parametrize("is_correlated", [True, False])
@pytest.mark.slow
def test_weak_slices_without_real_effect_are_rarely_reported(tmp_path, is_correlated):
    rng, run_count = np.random.default_rng(0), 150

    def has_weak_slice():
        metadata = [{"camera": int(rng.integers(4)), "lot": int(rng.geometric(0.2))} for _ in range(60)]
        draws = rng.random((60, 99))

        def is_detected(image, index):
            return draws[image, 0 if is_correlated else index] > 0.15

        return not evaluate_coco(tmp_path, metadata, is_detected, rng.geometric(0.3, 60)).weak_slices().empty

    assert sum(has_weak_slice() for _ in range(run_count)) <= 0.05 * run_count


def test_where_many_slices_retain_no_copies_of_objects(tmp_path):
    report = evaluate_coco(tmp_path, [{"lot": index % 2} for index in range(200)], lambda *_: True, object_counts=50)
    report.where(meta={"lot": 0}).map()
    tracemalloc.start()
    slices = [report.where(meta={"lot": 1}, size=(0, 100 + index)) for index in range(40)]
    assert {sliced.map() for sliced in slices} == {1}
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < 3 * (report.table.labels.boxes.nbytes + report.table.detections.boxes.nbytes) + 2e6
