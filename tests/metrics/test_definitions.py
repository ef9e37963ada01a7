"""Metrics that count images. At conf 0.25, the `report` fixture has:

image        labels            detections
day/a.png    2 bolts, 1 nut    2 bolts, 1 nut
day/b.png    2 bolts           2 bolts
night/c.png  1 bolt, 1 nut     1 bolt (0.3), on the nut
night/d.png                    1 nut (0.55)
"""

import numpy as np
import pytest

from pytest_detgate import DetgateError, evaluate
from pytest_detgate.metrics.definitions import METRICS, CountMetric
from tests.support.datasets import write_coco_files, write_random_coco


def test_image_level_metrics_worked_example_give_expected_values(report):
    assert [report.escape_rate(cls) for cls in (None, "bolt", "nut")] == [0, 0, 1 / 2]
    assert [report.overkill_rate(cls) for cls in (None, "bolt", "nut", "washer")] == [1, 0, 1 / 2, 0]
    assert [report.count_error(cls) for cls in (None, "bolt", "nut")] == [2 / 4, 0, 2 / 4]
    assert [report.false_positives_per_image(cls) for cls in (None, "bolt")] == [2 / 4, 1 / 4]
    assert (report.escape_rate(conf=0.3), report.overkill_rate(conf=0.55)) == (1 / 3, 0)
    assert report.where("night/*").count_error() == 1


def test_image_rate_with_zero_denominator_raises(report):
    with pytest.raises(DetgateError, match='no labels of "washer"'):
        report.escape_rate("washer")
    with pytest.raises(DetgateError, match="every image has such a label"):
        report.where("day/*").overkill_rate()


def test_image_with_only_crowd_label_is_neither_good_nor_bad(tmp_path):
    box = {"category_id": 1, "bbox": [0, 0, 20, 20]}
    labels = [{**box, "image_id": 1}, {**box, "image_id": 2, "iscrowd": 1}, {**box, "image_id": 4}]
    results = [{**box, "image_id": image_id, "score": 0.9} for image_id in (1, 2)]
    labels_path, results_path = write_coco_files(tmp_path, [1, 2, 3, 4], labels, results)
    report = evaluate(None, labels_path, predictions=results_path)
    assert (report.escape_rate(), report.overkill_rate(), report.count_error()) == (1 / 2, 0, 1 / 4)


@pytest.mark.parametrize("seed", range(12))
def test_curve_at_each_conf_equals_metric(seed, tmp_path):
    labels_path, results_path = write_random_coco(tmp_path, seed)
    report = evaluate(None, labels_path, predictions=results_path, match_iou=0.3)
    image_names = report.per_image["image"].tolist()
    view = [report, report.where(size=(500, 4000)), report.where(image_names[1:])][seed % 3].view
    cls = [None, 1][seed % 2]
    curve = view.compute_curve(cls, 0.3)
    for metric in (metric for metric in METRICS.values() if isinstance(metric, CountMetric)):
        for conf in np.arange(1, 12) / 11:
            expected = metric.compute(view, cls, view.info.operating_point.override(conf))
            assert curve.compute_values(metric)[curve.find_step(conf)] == expected
