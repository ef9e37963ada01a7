"""Model, class_conf, postprocess and merged classes, on the small test dataset and on real weights."""

import json

import numpy as np
import pytest

from pytest_detgate import DetgateError, Model, evaluate
from tests.support.datasets import (
    DETECTIONS,
    TRAYS_DATA,
    TRAYS_WEIGHTS,
    make_box,
    make_scripted_detector,
    write_file,
    write_random_coco,
    write_yolo_dataset,
)


def test_model_valid_settings_are_parsed_and_immutable():
    model = Model("a.pt", conf=0.4, imgsz="320")
    assert (model.settings["imgsz"], model) == (320, Model("a.pt", imgsz=320, conf=0.4))
    assert Model(model, conf=0.5).settings == {"conf": 0.5, "imgsz": 320}
    with pytest.raises(AttributeError):
        model.name = "other"
    with pytest.raises(TypeError):
        model.settings["conf"] = 0.1


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"cnof": 0.3}, 'Did you mean "conf"'),
        ({"split": "test"}, "setting of the run"),
        ({"conf": 40}, "write 0.4"),
        ({"class_conf": {"bolt": 2}}, "from 0 to 1"),
        ({"predictions": "p.json"}, "Both"),
        ({"postprocess": "drop"}, "must be a function"),
        ({"depends_on": []}, "non-empty list"),
        ({"name": ""}, "non-empty string"),
    ],
)
def test_model_invalid_argument_raises(arguments, pattern):
    with pytest.raises(DetgateError, match=pattern):
        Model("a.pt", **arguments)


def test_class_conf_applies_to_all_report_members(data):
    report = evaluate(Model(make_scripted_detector(DETECTIONS), class_conf={"BOLT": 0.05, "nut": 0.6}), data)
    assert (report.counts("bolt"), report.counts("nut"), report.counts()) == ((5, 1, 0), (1, 0, 1), (6, 1, 1))
    assert (len(report.misses), len(report.false_positives), report.per_image["tp"].sum()) == (1, 1, 6)
    assert report.per_class.loc["bolt", "recall"] == 1
    assert report.counts(conf=0.25) == (5, 2, 2)
    assert report.map() == evaluate(make_scripted_detector(DETECTIONS), data).map()
    with pytest.raises(DetgateError, match='Did you mean "bolt"'):
        evaluate(make_scripted_detector(DETECTIONS), data, class_conf={"blot": 0.1})


@pytest.mark.parametrize("seed", range(10))
def test_class_conf_counts_equal_sum_of_per_class_counts(seed, tmp_path):
    labels, results = write_random_coco(tmp_path, seed)
    confs = dict(zip(["kind 0", "kind 1", "kind 2"], np.random.default_rng(seed).integers(1, 11, 3) / 11, strict=True))
    plain_report = evaluate(None, labels, predictions=results)
    per_class_report = evaluate(
        None, labels, predictions=results, conf=confs["kind 2"], class_conf=dict(list(confs.items())[:2])
    )
    assert per_class_report.counts() == tuple(
        np.sum([plain_report.counts(name, conf=conf) for name, conf in confs.items()], axis=0)
    )


def test_class_conf_float32_score_rounds_like_predict(data):
    detector = make_scripted_detector([[("bolt", np.float32(0.3), make_box(0))], [], [], []])
    assert evaluate(detector, data, class_conf={"bolt": 0.3}).counts().tp == 0


def test_class_conf_from_best_conf_gives_best_f1(report, data):
    best = report.best_conf("*")
    assert best == {name: report.best_conf(name) for name in ("bolt", "nut")}
    tuned_report = evaluate(make_scripted_detector(DETECTIONS), data, class_conf=best)
    assert (tuned_report.f1("bolt"), tuned_report.f1("nut")) == (10 / 11, 2 / 3)


def test_class_conf_from_ini_or_flags_applies_to_gates(project):
    project.write_ini("detgate_data = data", "detgate_class_conf =\n  bolt = 0.05\n  nut = 0.6")
    project.write_gate("min_recall(1, cls='bolt')", "min_recall(0.9)")
    result = project.run("--detgate-json=r.json")
    assert (
        "recall is 0.857 (6 of 7), below 0.9: 1 more needed [conf > 0.25 (bolt 0.05, nut 0.6), IoU" in result.flat_text
    )
    assert [gate["conf"] for gate in json.loads((project.path / "r.json").read_text())["gates"]] == [0.05, 0.25]
    flags = ["--detgate-class-conf=bolt=0.85", "--detgate-class-conf=nut=0.1"]
    assert 'recall of "bolt" is 0.400 (2 of 5)' in project.run(*flags).flat_text


def test_postprocess_receives_detections_above_conf_and_sets_min_score(data):
    received = {}

    def drop_nuts_at_night(detections, sample):
        received[sample.name] = detections
        return [row for row in detections if row[0] != "nut" or sample.meta["folder"] == "day"]

    report = evaluate(
        Model(make_scripted_detector(DETECTIONS), postprocess=drop_nuts_at_night, class_conf={"nut": 0.5}), data
    )
    assert received["night/c.png"] == [("bolt", 0.3, make_box(1))]
    assert (report.counts(), report.counts("bolt", conf=0.3)) == ((5, 1, 2), (4, 0, 1))
    for cls, conf in (("bolt", 0.2), ("nut", 0.4), (None, 0.4)):
        with pytest.raises(DetgateError, match="postprocess receives no lower scores"):
            report.recall(cls, conf=conf)
    assert report.best_conf("*")["bolt"] >= 0.25


def test_postprocess_changed_classes_and_scores_are_evaluated(data):
    detector = make_scripted_detector([[("part", score, box) for _, score, box in rows] for rows in DETECTIONS])

    def classify(detections, sample):
        return [("bolt", score - 0.5, box) for _, score, box in detections if score > 0.5]

    assert evaluate(Model(detector, postprocess=classify), data).counts("bolt") == (3, 0, 2)


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (lambda detections, sample: None, "postprocess returned None for day/a.png"),
        (lambda detections: detections, "TypeError on"),
    ],
)
def test_postprocess_invalid_function_raises(data, function, pattern):
    with pytest.raises(DetgateError, match=pattern):
        evaluate(Model(make_scripted_detector(DETECTIONS), postprocess=function), data)


@pytest.mark.parametrize("geometry", ["mask", "obb"])
def test_postprocess_mask_or_obb_shapes_pass_through(tmp_path, geometry):
    data = write_yolo_dataset(tmp_path, {"a.png": []})
    write_file(tmp_path / "labels/val/a.txt", "0 0.1 0.2 0.3 0.2 0.3 0.6 0.1 0.6")
    mask = np.zeros((100, 200), bool)
    mask[20:60, 20:60] = True
    shape = mask if geometry == "mask" else [(20, 20), (60, 20), (60, 60), (20, 60)]
    model = Model(
        lambda image: [("bolt", 0.9, shape)], geometry=geometry, postprocess=lambda detections, sample: detections
    )
    assert evaluate(model, data).recall(iou=0.99) == 1


def test_compare_identical_false_positive_mask_reports_no_change(tmp_path):
    data = write_yolo_dataset(tmp_path, {"a.png": []})
    model = Model(lambda image: [("bolt", 0.9, np.tri(100, 200))], geometry="mask")
    changes = evaluate(model, data).compare(evaluate(model, data))
    assert repr(changes) == "<Comparison: 0 lost, 0 gained, 0 new false positives, 0 gone>"


@pytest.mark.torch
def test_postprocess_with_cache_reuses_raw_detections(tmp_path):
    def make_single_class_model(name):
        return Model(
            TRAYS_WEIGHTS, postprocess=lambda detections, sample: [row for row in detections if row[0] == name]
        )

    plain_report = evaluate(TRAYS_WEIGHTS, TRAYS_DATA, cache_dir=tmp_path)
    for name, other in (("bolt", "nut"), ("nut", "bolt")):
        report = evaluate(make_single_class_model(name), TRAYS_DATA, cache_dir=tmp_path)
        assert "24 cached" in report.info.engine
        assert (report.counts(name), report.recall(other)) == (plain_report.counts(name), 0)


def test_class_map_merged_classes_are_evaluated_as_one(data):
    detector = make_scripted_detector([[("item", score, box) for _, score, box in rows] for rows in DETECTIONS])
    report = evaluate(detector, data, class_map=["item = bolt", "item = nut"], class_conf={"item": 0.25})
    assert (report.counts("item"), list(report.per_class.index)) == ((6, 1, 1), ["item", "washer"])
    assert any('merged into "item"' in note for note in report.info.notes)
    with pytest.raises(DetgateError, match='"bolt" is merged into "item"'):
        report.recall("bolt")
    # A model that distinguishes them is evaluated on the same merged class.
    assert evaluate(make_scripted_detector(DETECTIONS), data, class_map={"item": ["bolt", "nut"]}).counts("item") == (
        6,
        1,
        1,
    )
    with pytest.raises(DetgateError, match='merges "nut" into both'):
        evaluate(detector, data, class_map={"item": ["bolt", "nut"], "ring": ["nut", "washer"]})


def test_model_parametrized_conf_applies_per_test(project):
    project.write_tests("""
        from conftest import detect
        from pytest_detgate import Model

        @pytest.fixture(scope="session", params=[0.05, 0.65])
        def yolo_model(request):
            return Model(detect, conf=request.param, name=f"at {request.param}")

        @pytest.mark.min_recall(0.8)
        def test_it(): ...
    """)
    result = project.run()
    result.assert_outcomes(passed=1, failed=1)
    assert "model at 0.05, callable" in result.flat_text
    assert "recall is 0.571 (4 of 7)" in result.flat_text


def test_detgate_evaluate_model_settings_share_one_inference_run(project):
    project.write_tests("""
        def test_it(detgate, detection_report):
            assert (detection_report.counts().tp, detgate.evaluate(conf=0.05).counts().tp) == (5, 6)
            assert detgate.evaluate(class_conf={"nut": 0.9}).counts().tp == 4
    """)
    project.run().assert_outcomes(passed=1)
    assert project.call_count == 4


def test_flag_overridden_by_every_model_is_usage_error(project):
    project.write_tests("""
        from conftest import detect
        from pytest_detgate import Model

        @pytest.fixture
        def yolo_model(): return Model(detect, conf=0.25)

        @pytest.mark.min_recall(0.7)
        def test_it(): ...
    """)
    result = project.run("--detgate-conf=0.9")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "each model has its own conf" in result.flat_text
    assert project.run("--detgate-conf=0.25").ret == 0


def test_model_real_weights_with_own_settings_match_standalone_results(example):
    example.write_tests("""
        from pytest_detgate import Model, evaluate

        SETTINGS = [
            {"imgsz": 192, "conf": 0.1},
            {"imgsz": 320, "class_conf": {"bolt": 0.9}, "class_map": {"nut": ["nut", "washer"]}},
        ]

        def test_it(detgate, yolo_model):
            reports = [detgate.evaluate(Model(yolo_model, **settings)) for settings in SETTINGS]
            standalone_reports = [evaluate("weights/trays.pt", "dataset", **settings) for settings in SETTINGS]
            assert [report.counts() for report in reports] == [report.counts() for report in standalone_reports]
            assert [len(report.per_class) for report in reports] == [3, 2]

        @pytest.mark.parametrize("yolo_model", [Model("weights/trays.pt", imgsz=64)])
        @pytest.mark.min_recall(0.8)
        def test_small_imgsz(): ...
    """)
    result = example.run("test_it.py")
    result.assert_outcomes(passed=1, failed=1)
    assert "pixels wide" in result.flat_text
    assert "after the resize to 64: raise imgsz" in result.flat_text
