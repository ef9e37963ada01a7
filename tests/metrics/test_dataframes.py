"""The DataFrames of a `Report`."""

from pytest_detgate import evaluate
from tests.support.datasets import write_coco_files


def test_detections_table_has_outcome_of_each_detection(report):
    table = report.detections
    assert " ".join(table.columns) == "image cls x1 y1 x2 y2 score iou outcome"
    assert table["outcome"].tolist() == ["tp"] * 5 + ["below conf", "fp", "fp"]
    assert report.where("night/d.png").detections[["cls", "score"]].to_numpy().tolist() == [["nut", 0.55]]


def test_misses_invalid_label_is_cause_and_still_counts(tmp_path):
    def make_label(*box):
        return {"image_id": 1, "category_id": 1, "bbox": list(box)}

    labels = [make_label(0, 0, 20, 20), make_label(0, 0, 20, 20), make_label(50, 50, 0, 9), make_label(150, 0, 20, 20)]
    results = [{**make_label(0, 0, 20, 20), "score": 0.9}, {**make_label(70, 70, 20, 20), "score": 0.8}]
    labels_path, results_path = write_coco_files(tmp_path, [1], labels, results)
    report = evaluate(None, labels_path, predictions=results_path)
    assert report.counts() == (1, 1, 3)
    assert report.misses["cause"].tolist() == ["duplicate label", "empty label", "outside label"]
    assert " ".join(report.label_issues.columns) == "image cls x1 y1 x2 y2 issue score"
    assert report.label_issues["issue"].tolist() == ["duplicate", "empty box", "outside", "missing"]


def test_confusion_with_thousands_of_classes_is_sparse(tmp_path):
    label = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9]}
    results = [{**label, "category_id": 5999, "score": 0.9}]
    labels_path, results_path = write_coco_files(tmp_path, [1], [label], results, class_count=3000)
    confusion = evaluate(None, labels_path, predictions=results_path).confusion
    assert (confusion.shape, confusion.loc["kind 0", "kind 2999"]) == ((3001, 3001), 1)
    assert confusion.memory_usage(index=False).sum() < 1000
