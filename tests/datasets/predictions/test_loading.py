import shutil
import subprocess
import sys

import pytest
from ultralytics import YOLO

from pytest_detgate import DetgateError, evaluate, load_dataset
from tests.support.datasets import TRAYS_DATA, TRAYS_WEIGHTS, write_file, write_random_coco
from tests.support.label_formats import write_results
from tests.support.oracles import get_per_image_counts


@pytest.mark.torch
def test_predictions_saved_by_ultralytics_match_direct_evaluation(tmp_path, font):
    dataset = shutil.copytree(TRAYS_DATA.parent, tmp_path / "dataset")
    data = write_file(dataset / "data.yaml", TRAYS_DATA.read_text() + f"train: images/train\npath: {dataset}\n")
    model, direct_report = YOLO(TRAYS_WEIGHTS), evaluate(TRAYS_WEIGHTS, data)
    paths = [str(sample.path) for sample in load_dataset(data)]
    model.predict(paths, save_txt=True, save_conf=True, project=tmp_path, name="p", verbose=False)
    assert get_per_image_counts(evaluate(None, data, predictions=tmp_path / "p")) == get_per_image_counts(direct_report)
    metrics = model.val(data=data, save_json=True, plots=False, workers=0, project=tmp_path, name="v")
    saved_report = evaluate(None, data, predictions=tmp_path / "v/predictions.json")
    assert list(saved_report.per_class["map50"]) == pytest.approx(metrics.box.ap50, abs=0.015)


def test_predictions_without_scores_raise(tmp_path, data):
    labels, _ = write_random_coco(tmp_path, 0)
    with pytest.raises(DetgateError, match="score"):
        evaluate(None, labels, predictions=labels)
    with pytest.raises(DetgateError, match=r"a.txt:1: 5 values, so it has no score"):
        evaluate(None, data, predictions=data.parent / "labels/val")


def test_predictions_real_files_give_expected_counts_or_errors(shared):
    root = shared / "one-set-many-formats"
    for labels in ("coco_format_v1/instances_default.json", "coco_format_v2/instances_v2.json", "cvat_format"):
        report = evaluate(None, root / "gts" / labels, predictions=root / "dets/coco_format/coco_dets.json")
        assert (report.counts(), report.info.operating_point.conf) == ((226, 226, 47), 0.4)
        assert "evaluated at their own minimum score, 0.4" in " ".join(report.info.notes)
    with pytest.raises(DetgateError, match=r"0.25 is below 0.4"):
        evaluate(None, root / "gts/cvat_format", predictions=root / "dets/coco_format/coco_dets.json", conf=0.25)
    with pytest.raises(DetgateError, match="second column"):
        evaluate(None, root / "gts/yolo_format", images=root / "images", predictions=root / "dets/rel_xywh")


def test_predictions_evaluation_imports_no_heavy_library(tmp_path):
    script = "import sys, pytest_detgate as d; d.evaluate(None, sys.argv[1], predictions=sys.argv[2]).map()\n"
    script += "print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", script, *write_random_coco(tmp_path, 0)], text=True
    ).split()
    assert not {"torch", "pandas", "cv2", "ultralytics", "pytest"} & set(modules)


def test_predictions_for_subset_keep_only_its_images(data, tmp_path):
    predictions = write_results(tmp_path, *({"image_id": name, "category_id": 0} for name in "acd"))
    assert get_per_image_counts(evaluate(None, load_dataset(data)[1:][1:], predictions=predictions)) == [
        (1, 0, 1),
        (0, 1, 0),
    ]
