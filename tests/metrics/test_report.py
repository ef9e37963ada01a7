import json
import math

import numpy as np
import pytest

from pytest_detgate import DetgateError, Model, evaluate
from pytest_detgate.reporting.summary import summarize_evaluation
from tests.support.datasets import (
    DETECTIONS,
    LABELS,
    make_box,
    make_scripted_detector,
    write_file,
    write_random_coco,
    write_yolo_dataset,
)
from tests.support.oracles import compute_ratio, get_per_image_counts


def test_metrics_known_detections_equal_expected_values(report):
    assert (report.counts(), report.counts("bolt"), report.counts(1)) == ((5, 2, 2), (4, 1, 1), (1, 1, 1))
    assert (report.recall("bolt"), report.precision("nut"), report.f1()) == (0.8, 0.5, 10 / 14)
    assert report.recall(" BOLT ", conf=0.05) == 1
    # By descending score, bolts are TP, TP, TP, TP, FP, TP, and nuts are TP, FP.
    assert report.map50("bolt") == pytest.approx((81 + 20 * 5 / 6) / 101)
    assert report.map() == pytest.approx(((81 + 20 * 5 / 6) / 101 + 51 / 101) / 2)


def test_counts_score_equal_to_conf_is_excluded(report, data):
    assert (report.counts("bolt", conf=0.6).tp, report.counts("bolt", conf=0.599).tp) == (3, 4)
    float32_detector = make_scripted_detector([[("bolt", np.float32(0.3), make_box(0))], [], [], []])
    assert evaluate(float32_detector, data).counts(conf=0.3).tp == 0


def test_per_image_and_per_class_have_documented_columns(report):
    assert list(report.per_image.columns) == ["image", "labels", "detections", "tp", "fp", "fn"]
    assert list(report.per_image["image"]) == list(LABELS)
    assert get_per_image_counts(report) == [(3, 0, 0), (2, 0, 0), (0, 1, 2), (0, 1, 0)]
    table = report.per_class
    assert " ".join(table.columns) == "labels detections tp fp fn precision recall f1 map50 map"
    assert table.loc["washer", "precision"] == 0
    assert table.loc["washer", ["recall", "f1", "map50", "map"]].isna().all()


@pytest.mark.parametrize("metric", ["recall", "f1", "map", "map50", "best_conf"])
def test_metric_without_labels_raises(report, metric):
    with pytest.raises(DetgateError, match='no labels of "washer"'):
        getattr(report, metric)("washer")
    with pytest.raises(DetgateError, match="no labels in images"):
        getattr(report.where("night/d.png"), metric)()


def test_metrics_without_detections_are_zero(data):
    report = evaluate(lambda image: [], data)
    assert (report.precision(), report.recall(), report.f1(), report.map()) == (0, 0, 0, 0)
    assert report.false_positives.empty
    assert set(report.misses["cause"]) == {"not seen"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cls": "blot"}, 'Did you mean "bolt"'),
        ({"cls": 3}, "no class 3"),
        ({"cls": True}, "one class"),
        ({"conf": 25}, "write 0.25"),
        ({"conf": float("nan")}, "from 0 to 1"),
        ({"iou": 0}, "above 0"),
    ],
)
def test_recall_invalid_argument_raises(report, arguments, message):
    with pytest.raises(DetgateError, match=message):
        report.recall(**arguments)


def test_where_images_or_size_restricts_counts(report):
    night = report.where("night/*")
    assert night.counts() == report.where(["night/c.png", "night/d.png"]).counts() == (0, 2, 2)
    assert list(night.per_image["image"]) == ["night/c.png", "night/d.png"]
    assert report.where(lambda sample: len(sample.boxes) == 2).where("day/*").counts() == (2, 0, 0)
    assert report.where(size="small").counts() == report.where(size=(899, 901)).counts() == report.counts()


@pytest.mark.parametrize(
    "arguments", [{"images": "dusk/*"}, {"images": []}, {"images": ["day/x.png"]}, {"size": "large"}]
)
def test_where_empty_slice_raises(report, arguments):
    with pytest.raises(DetgateError, match=r"selects no|has no image"):
        report.where(**arguments)


def test_error_analysis_one_error_of_every_type_assigns_causes(tmp_path):
    data = write_yolo_dataset(tmp_path, {"a.png": [(0, make_box(index)) for index in range(5)]})
    shifted_box = (85, 28, 115, 58)
    detections = [("bolt", 0.1, make_box(0)), ("nut", 0.9, make_box(1)), ("bolt", 0.8, shifted_box)]
    detections += [("bolt", 0.7, make_box(4)), ("bolt", 0.6, make_box(4)), ("bolt", 0.5, (0, 70, 20, 90))]
    report = evaluate(make_scripted_detector([detections]), data)
    misses, false_positives = report.misses, report.false_positives
    assert " ".join(misses.columns) == " ".join(false_positives.columns) == "image cls x1 y1 x2 y2 score iou cause"
    assert list(misses["cause"]) == ["low score", "wrong class", "poor box", "not seen"]
    assert list(false_positives["cause"]) == ["wrong class", "poor box", "duplicate", "background"]
    np.testing.assert_allclose(misses[["score", "iou"]], [[0.1, 1], [0.9, 1], [0.8, 0.25], [np.nan, np.nan]])
    assert report.confusion.loc["bolt"].tolist() == [1, 1, 0, 3]


@pytest.mark.parametrize("seed", range(25))
def test_causes_and_confusion_random_data_sum_to_counts(seed, tmp_path):
    labels, results = write_random_coco(tmp_path, seed)
    conf, iou = np.random.default_rng(seed).choice([0, 0.05, 3 / 11, 0.5, 0.9, 1]), [0.05, 0.3, 0.5, 0.8][seed % 4]
    full_report = evaluate(None, labels, predictions=results, conf=conf, match_iou=iou)
    for report in (full_report, full_report.where(size=(500, 4000))):
        confusion, misses, false_positives = report.confusion, report.misses, report.false_positives
        assert tuple(np.sum(get_per_image_counts(report), axis=0)) == report.counts()
        for name in report.per_class.index:
            tp, fp, fn = report.counts(name)
            assert confusion.loc[name, name] == tp
            assert (confusion[name].sum(), confusion.loc[name].sum()) == (tp + fp, tp + fn)
            assert ((misses["cls"] == name).sum(), (false_positives["cls"] == name).sum()) == (fn, fp)
        assert (misses["cause"] == "low score").sum() <= report.counts(conf=0).tp - report.counts().tp


@pytest.mark.parametrize("seed", range(25))
def test_best_conf_random_data_equals_brute_force(seed, tmp_path):
    labels, results = write_random_coco(tmp_path, seed)
    report = evaluate(None, labels, predictions=results, match_iou=0.3)
    cls = [None, report.view.labeled_classes[0]][seed % 2]
    limits = [{}, {"min_precision": 0.1}, {"min_recall": 0.4}][seed % 3]
    confs = {0, *(result["score"] for result in json.loads(results.read_text()))}
    feasible = [
        counts
        for counts in (report.counts(cls, conf=conf) for conf in confs)
        if all(compute_ratio(name.removeprefix("min_"), counts) >= limit for name, limit in limits.items())
    ]
    if not feasible:
        with pytest.raises(DetgateError, match="No confidence gives"):
            report.best_conf(cls, **limits)
        return
    best = report.counts(cls, conf=report.best_conf(cls, **limits))
    assert best in feasible
    assert compute_ratio("f1", best) == max(compute_ratio("f1", counts) for counts in feasible)


def test_compare_changed_detections_lists_lost_gained_and_new(report, data):
    extra_nut, new_bolt = ("nut", 0.9, make_box(3)), ("bolt", 0.9, make_box(0))
    detections = [DETECTIONS[0][1:], [*DETECTIONS[1], extra_nut], [new_bolt], DETECTIONS[3]]
    changes = evaluate(make_scripted_detector(detections), data).compare(report)
    assert changes.lost[["image", "cls", "x1"]].to_numpy().tolist() == [["day/a.png", "bolt", pytest.approx(5)]]
    assert list(changes.gained["image"]) == ["night/c.png"]
    assert list(changes.new_false_positives["image"]) == ["day/b.png"]
    assert changes.per_class.loc["nut", "precision_change"] == pytest.approx(1 / 3 - 1 / 2)
    with pytest.raises(DetgateError, match="same images"):
        report.where("day/*").compare(report)


def test_notes_with_postprocess_equal_summary_notes(data):
    model = Model(make_scripted_detector(DETECTIONS), postprocess=lambda detections, sample: detections)
    report = evaluate(model, data)
    assert any("postprocess" in note for note in report.notes)
    assert report.notes == report.where("day/*").notes == tuple(summarize_evaluation(report._evaluation, "id").notes)


def test_repr_html_names_with_markup_are_escaped(tmp_path):
    data = write_yolo_dataset(tmp_path, {"<i>.png": [(0, make_box(0))]}, ["<img onerror=x>"])
    report = evaluate(lambda image: [], data)
    assert repr(report) == "<Report of 1 image: tp=0 fp=0 fn=1>"
    page = report._repr_html_()
    assert page.count("<table") == 2
    assert "<img" not in page
    assert "<i>" not in page


@pytest.mark.parametrize("seed", range(20))
def test_view_single_class_equals_its_rows_in_all_classes(tmp_path, seed):
    labels, results = write_random_coco(tmp_path, seed)
    report = evaluate(None, labels, predictions=results, conf=0.25)
    view = (report.where(size=(1, 2000)) if seed % 2 else report).view
    operating_point, table = view.resolve_operating_point(conf=0.45, iou=[0.05, 0.5, 0.75][seed % 3]), view.table
    all_counts, analysis = view.compute_class_counts(operating_point), view.analyze_errors(operating_point)
    for cls in range(3):
        assert np.array_equal(view.compute_class_counts(operating_point, cls), all_counts.take([cls]))
        image_counts = view.compute_image_counts(cls, operating_point)
        assert np.array_equal(image_counts, view.get_counter(operating_point).count_by_image(cls, None))
        for class_errors, all_errors, objects in [
            (analysis.explain_misses(cls), analysis.misses, table.labels),
            (analysis.explain_false_positives(cls), analysis.false_positives, table.detections),
        ]:
            np.testing.assert_equal(class_errors, all_errors.take(objects.cls[all_errors.rows] == cls))


def test_to_dict_is_flat_and_finite(report):
    values = report.to_dict()
    assert (values["recall/bolt"], values["precision/all"], values["escape_rate/nut"]) == (0.8, 5 / 7, 0.5)
    assert all(type(value) is float and math.isfinite(value) for value in values.values())
    assert "recall/washer" not in values


def test_to_html_existing_file_overwrites_only_reports(report, tmp_path):
    for _ in range(2):
        report.where("night/*").to_html(tmp_path / "new/r.html")
    assert "night/c.png" in (tmp_path / "new/r.html").read_text()
    with pytest.raises(DetgateError, match="would overwrite"):
        report.to_html(write_file(tmp_path / "other.html", "<!doctype html><title>other</title>"))
