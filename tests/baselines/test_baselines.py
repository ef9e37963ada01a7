import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from pytest_detgate import evaluate
from pytest_detgate.baselines.drift import is_within_drift
from pytest_detgate.baselines.pairing import pair_with_entry
from pytest_detgate.baselines.recording import record_entry
from pytest_detgate.baselines.schema import Baseline, EntryKey
from pytest_detgate.baselines.serialization import deserialize_baseline, read_baseline, serialize_baseline
from pytest_detgate.baselines.store import StoredEntry
from pytest_detgate.evaluation.evaluator import Evaluator
from pytest_detgate.gates.dispatch import evaluate_gate
from pytest_detgate.gates.spec import GateContext, parse_marker
from pytest_detgate.inference import pipeline
from pytest_detgate.metrics.counts import OperatingPoint
from pytest_detgate.settings import Settings
from pytest_detgate.structures.columns import Detections
from pytest_detgate.structures.geometry import Geometry
from tests.support.datasets import (
    DETECTIONS,
    TRAYS_DATA,
    TRAYS_WEIGHTS,
    make_box,
    make_scripted_detector,
    write_file,
    write_image,
    write_random_coco,
    write_yolo_dataset,
)

UPDATE = "--detgate-update-baseline"
KEY = EntryKey("data", "val", "box", "", "")
COMPARISON_GATES = [
    parse_marker("no_regression", [("recall", "precision", "f1", "map", "map50")], {}),
    parse_marker("max_lost", [0], {}),
]
# The same recall for bolts, on other objects.
SWAPPED = [DETECTIONS[0][1:], DETECTIONS[1], [("bolt", 0.9, make_box(0)), DETECTIONS[2][1]], DETECTIONS[3]]


def has_only_drift(recorded, current):
    return is_within_drift(recorded, current, 0.05, OperatingPoint(0.25, 0.5), Geometry.BOX)


def read_keys(project):
    return [entry["key"] for entry in json.loads((project.path / "detgate-baseline.json").read_text())["entries"]]


def compare_with_recorded(data, evaluate_before, evaluate_after, **settings):
    """Record the first evaluation, and return its pair with the second one and the results of all gates."""
    entry = record_entry(evaluate_before(Evaluator(Settings(settings)), data), KEY)
    entry = deserialize_baseline(b"".join(serialize_baseline(Baseline({KEY: entry}))), "b.json").entries[KEY]
    pair = pair_with_entry(evaluate_after(Evaluator(Settings(settings)), data), StoredEntry(entry, "b.json"))
    return pair, [result for gate in COMPARISON_GATES for result in evaluate_gate(gate, GateContext(pair=pair))]


@pytest.mark.parametrize("seed", range(30))
def test_baseline_rounding_never_fails_identical_model(seed, data):
    rng, conf = np.random.default_rng(seed), [0.25, 0.3, 0.05, 0.01, 0.123456][seed % 5]
    dtype = [np.float32, np.float64][seed % 2]

    def make_borderline_detection():
        # IoU within rounding of 0.5, and scores within rounding of conf and of each other.
        x1, y1, x2, _ = make_box(rng.integers(3))
        score = dtype(conf + rng.choice([0, 1e-8, -1e-8, 4e-6, -4e-6, 0.3]))
        return int(rng.integers(2)), score, (x1, y1, x2, y1 + 15 + rng.normal(0, 0.004))

    model = make_scripted_detector([[make_borderline_detection() for _ in range(12)] for _ in range(4)])
    pair, results = compare_with_recorded(
        data, *[lambda evaluator, data: evaluator.evaluate(model, data)] * 2, conf=conf
    )
    assert all(result.passed and result.value == 0 for result in results)
    assert not pair.notes
    if conf != 0.123456:
        recorded_counts = pair.before.compute_counts(None, pair.before.info.operating_point)
        counts = evaluate(model, data, conf=conf).counts()
        assert recorded_counts.tp + recorded_counts.fp == counts.tp + counts.fp


def _scale_scores(detections, low, high, rng):
    return detections._replace(scores=(detections.scores * rng.uniform(low, high, len(detections.scores))).clip(0, 1))


def _drop_best_detection(detections, rng):
    rows = np.argsort(-detections.scores)[1:]
    return detections._replace(
        classes=detections.classes[rows], scores=detections.scores[rows], boxes=detections.boxes[rows]
    )


def _duplicate_detections(detections, rng):
    columns = {name: np.concatenate([getattr(detections, name)] * 2) for name in ("classes", "scores", "boxes")}
    return detections._replace(**columns)


@pytest.mark.parametrize(
    ("edit", "is_replaced"),
    [
        (
            lambda detections, rng: _scale_scores(detections, 0.99, 1.01, rng)._replace(boxes=detections.boxes + 0.4),
            True,
        ),
        (lambda detections, rng: _scale_scores(detections, 0.2, 1, rng), False),
        (lambda detections, rng: detections._replace(scores=detections.scores * 0), False),
        (lambda detections, rng: detections._replace(boxes=detections.boxes + 4), False),
        (lambda detections, rng: detections._replace(classes=detections.classes * 0), False),
        (_drop_best_detection, False),
        (_duplicate_detections, False),
    ],
)
@pytest.mark.torch
def test_baseline_replaces_detections_only_within_drift(edit, is_replaced, monkeypatch):
    """The edits are what another processor, or an edited copy of Ultralytics, could make of the same weights."""
    concatenate_images, rng = pipeline.concatenate_images, np.random.default_rng(0)

    def evaluate_edited(evaluator, data):
        monkeypatch.setattr(
            pipeline,
            "concatenate_images",
            lambda images, info: concatenate_images([edit(image, rng) for image in images], info),
        )
        return evaluator.evaluate(TRAYS_WEIGHTS, data)

    pair, results = compare_with_recorded(
        TRAYS_DATA, lambda evaluator, data: evaluator.evaluate(TRAYS_WEIGHTS, data), evaluate_edited
    )
    assert all(result.passed for result in results) == ("unchanged" in str(pair.notes)) == is_replaced
    assert ("edited or shadowed library" in str(pair.notes)) != is_replaced


def test_is_within_drift_allows_borderline_nms_decision():
    def make_detections(*rows):
        return Detections.from_boxes(
            [0] * len(rows), [0] * len(rows), [row[0] for row in rows], [row[1:] for row in rows]
        )

    best, overlapping, disjoint = (0.9, 0, 0, 100, 100), (0.5, 0, 0, 100, 70), (0.5, 200, 0, 300, 70)
    assert has_only_drift(make_detections(best), make_detections(best, overlapping, (0.06, 9, 200, 30, 230)))
    assert not has_only_drift(make_detections(best), make_detections(best, disjoint))
    assert not has_only_drift(make_detections(best, overlapping), make_detections(overlapping))


@pytest.mark.parametrize(("flipped_count", "expected"), [(2, True), (3, False), (8, False)])
def test_is_within_drift_limits_borderline_scores_in_each_class(flipped_count, expected):
    classes = np.repeat([0, 1], [2000, 16])  # 1% of all detections would allow 20.
    boxes, scores = np.tile(make_box(0), (len(classes), 1)), np.full(len(classes), 0.255)
    recorded = Detections.from_boxes(np.arange(len(classes)), classes, scores.copy(), boxes)
    scores[-flipped_count:] = 0.245
    assert has_only_drift(recorded, Detections.from_boxes(recorded.image, classes, scores, boxes)) == expected


@pytest.mark.slow
def test_baseline_file_is_deterministic_and_portable(recorded):
    content = recorded.baseline_path.read_text()
    recorded.run(UPDATE, "-n2").assert_outcomes(passed=1)
    assert recorded.baseline_path.read_text() == content
    assert str(recorded.path) not in content
    assert sum(line.startswith(('["day', '["night')) for line in content.splitlines()) == 4


@pytest.mark.parametrize("version", [1, 2])
def test_baseline_of_every_format_version_is_compared(project, version):
    shutil.copy(Path(__file__).with_name(f"baseline-v{version}.json"), project.path / "detgate-baseline.json")
    for index in range(4):  # Fixed bytes, where a PNG's would depend on the encoder.
        image = sorted((project.path / "data/images").rglob("*.png"))[index]
        write_file(image, b"P5 200 100 255\n" + bytes([index]) * 20_000)
    project.write_gate("no_regression(['recall', 'precision', 'map'])", "max_lost(0)")
    project.run().assert_outcomes(passed=1)
    project.write_detections(SWAPPED)
    assert "day/a.png bolt at (5, 10, 35, 40): not seen" in project.run().flat_text


@pytest.mark.parametrize(
    ("version", "digests"), [(1, ["63be216cba4a2694"]), (2, ["210b8ef444fceea9", "e9654ae122aae1bf"])]
)
def test_baseline_round_trip_keeps_text_and_digests(version, digests):
    file = Path(__file__).with_name(f"baseline-v{version}.json")
    baseline = read_baseline(file)
    assert [entry.compute_digest() for entry in baseline.entries.values()] == digests
    assert b"".join(serialize_baseline(baseline)).splitlines()[1:] == file.read_bytes().splitlines()[1:]


def test_max_lost_with_equal_recall_on_other_objects_fails(recorded):
    recorded.write_detections(SWAPPED)
    recorded.write_tests(
        "@pytest.mark.no_regression('recall')\ndef test_a(): ...\n@pytest.mark.max_lost(0)\ndef test_b(): ..."
    )
    result = recorded.run()
    result.assert_outcomes(passed=1, failed=1)
    assert "FAILED test_it.py::test_b" in result.text
    assert "1 object lost, 1 gained" in result.flat_text


def test_score_below_min_score_explains_loss_but_is_excluded_from_map(recorded):
    recorded.write_detections(
        [DETECTIONS[0], DETECTIONS[1], [("bolt", 0.04, make_box(0)), DETECTIONS[2][1]], DETECTIONS[3]]
    )
    recorded.write_gate("no_regression('map', cls='bolt')", "max_lost(0, conf=0.06)")
    result = recorded.run()
    assert f'mAP of "bolt" decreased from {(81 + 20 * 5 / 6) / 101:.3f} to {81 / 101:.3f}' in result.flat_text
    assert "night/c.png bolt at (5, 10, 35, 40): low score (0.04)" in result.flat_text


def test_no_regression_applies_tolerance_classes_slices_and_conf(recorded):
    recorded.write_detections([DETECTIONS[0][1:], *DETECTIONS[1:]])
    outcomes = {
        "'recall', tolerance=0.2": 0,
        "'recall', tolerance=0.19": 1,
        "'recall', tolerance=0.19, cls=None": 0,
        "cls='nut'": 0,
        "images='night/*'": 0,
        "images='day/a.png', size='small'": 1,
        "conf=0.75, cls='bolt', tolerance=0.2": 0,
        "alpha=0.05": 0,
    }
    for arguments, failed in outcomes.items():
        recorded.write_gate(f"no_regression({arguments})")
        result = recorded.run()
        result.assert_outcomes(passed=1 - failed, failed=failed)
    assert "not significant at alpha=0.05 over 6 comparisons (1 image worse, 0 better)" in result.flat_text


def test_raised_conf_is_regression_and_conf_below_min_score_is_error(recorded):
    assert "decreased from 0.714 to 0.429" in recorded.run("--detgate-conf=0.75").flat_text
    recorded.write_gate("max_lost(0, conf=0.01)")
    assert "below 0.05, the lowest score collected from the baseline" in recorded.run().flat_text


def test_no_regression_with_corrected_label_and_renamed_image_passes(recorded):
    write_file(recorded.path / "data/labels/val/day/a.txt", "1 0.5 0.9 0.1 0.1")
    for kind, suffix in (("images", "png"), ("labels", "txt")):
        (recorded.path / f"data/{kind}/val/day/b.{suffix}").rename(recorded.path / f"data/{kind}/val/z.{suffix}")
    result = recorded.run()
    result.assert_outcomes(passed=1)
    assert "not compared" not in result.text


def test_renamed_class_with_class_map_is_compared(recorded):
    write_file(recorded.path / "data/data.yaml", "val: images/val\nnames: [screw, nut, washer]")
    recorded.write_detections([[("nut", 0.7, make_box(2))], [], [], []])
    assert "If they were renamed" in recorded.run().flat_text
    assert 'recall of "screw" decreased from 0.800 to 0.000' in recorded.run("--detgate-class-map=bolt=screw").flat_text


def test_changed_images_are_listed_and_too_many_are_error(project):
    write_yolo_dataset(project.path / "many", {f"{index:02}.png": [(0, make_box(0))] for index in range(30)})
    project.write_ini("detgate_data = many")
    project.write_detections([[("bolt", 0.9, make_box(0))]] * 30 + [[]] * 9)
    project.write_gate("no_regression", "max_lost(0)")
    project.run(UPDATE).assert_outcomes(passed=1)
    images = project.path / "many/images/val"
    write_image(images / "00.png", 30)
    write_image(images / "new.png", 31)
    (images / "01.png").unlink()
    result = project.run()
    result.assert_outcomes(passed=1)
    assert all(
        f"1 {kind} image not compared: {name}.png" in result.flat_text
        for kind, name in (("new", "new"), ("changed", "00"), ("removed", "01"))
    )
    (images / "02.png").unlink()
    assert "Too many images" in project.run().flat_text
    project.run(UPDATE).assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("corrupt", "expected_text", "is_repaired"),
    [
        (lambda text: text[:200], "is damaged", True),
        (lambda text: "", "is damaged", True),
        (lambda text: text.replace("[[0,", "[[77,"), "is damaged", True),
        (lambda text: text.replace("0.9,", '"x",'), "is damaged", True),
        (lambda text: text.replace('"conf"', '<<<<<<< HEAD\n"conf"'), "merge conflict", True),
        (lambda text: text.replace('"version":3', '"version":4'), "newer than this release", False),
        (lambda text: '{"images": []}', "is not a baseline", False),
    ],
)
def test_unreadable_baseline_error_suggests_update_command(recorded, corrupt, expected_text, is_repaired):
    good = recorded.baseline_path.read_text()
    write_file(recorded.baseline_path, corrupt(good))
    result = recorded.run()
    result.assert_outcomes(errors=1)
    assert expected_text in result.flat_text
    assert f"pytest {UPDATE}" in result.flat_text
    recorded.run(UPDATE)
    assert recorded.baseline_path.read_text() == (good if is_repaired else corrupt(good))


def test_baseline_with_bom_and_crlf_is_read(recorded):
    write_file(recorded.baseline_path, "\ufeff" + recorded.baseline_path.read_text().replace("\n", "\r\n"))
    recorded.run().assert_outcomes(passed=1)


def test_update_prints_change_and_writes_nothing_if_another_gate_fails(recorded):
    before = recorded.baseline_path.read_text()
    recorded.write_detections([[], *DETECTIONS[1:]])
    recorded.write_gate("no_regression", "min_recall(0.7)")
    result = recorded.run(UPDATE)
    assert (result.ret, recorded.baseline_path.read_text()) == (1, before)
    assert "was not written" in result.flat_text
    recorded.write_gate("no_regression", "max_lost(0)")
    assert "3 objects lost, 0 gained" in recorded.run(UPDATE).flat_text
    recorded.run().assert_outcomes(passed=1)


@pytest.mark.slow
def test_entries_have_distinct_keys_and_survive_partial_updates(recorded):
    recorded.write_tests(
        """
        import conftest

        @pytest.fixture(scope="module", params=["good", "poor"])
        def yolo_model(request):
            return conftest.detect if request.param == "good" else lambda image: conftest.detect(image)[:1]

        @pytest.mark.parametrize("unrelated", [1, 2])
        @pytest.mark.no_regression
        def test_it(unrelated): ...

        @pytest.mark.max_lost(0, under=brightness(1.01))
        @pytest.mark.max_lost(0, under=lambda image: image + 0)
        @pytest.mark.max_lost(0, under=lambda image: image * 1)
        def test_dark(): ...
        """,
        "test_more",
    )
    recorded.run(UPDATE, "-k", "good and 1").assert_outcomes(passed=1)
    assert [key["fixtures"] for key in read_keys(recorded)] == [
        "conftest.py::yolo_model",
        "test_more.py::yolo_model[good]",
    ]
    recorded.run(UPDATE, "-n2", "test_more.py").assert_outcomes(passed=6)
    assert len(read_keys(recorded)) == 9
    recorded.run().assert_outcomes(passed=7)


def test_update_with_two_models_for_one_key_is_usage_error(project):
    project.write_tests("""
        pytestmark = pytest.mark.no_regression

        @pytest.fixture
        def yolo_model(request):
            return lambda image: [("bolt", 0.9, (5, 10, 35, 30 + len(request.node.name)))]

        def test_a(): ...
        def test_longer(): ...
    """)
    result = project.run(UPDATE)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "would share the baseline entry" in result.flat_text
    assert not (project.path / "detgate-baseline.json").exists()


def test_baseline_of_predictions_without_image_files_is_compared(project):
    (project.path / "conftest.py").unlink()
    _, results = write_random_coco(project.path, 1)
    project.write_ini("detgate_data = labels.json", "detgate_predictions = results.json")
    project.write_gate("no_regression(['recall', 'map'])")
    project.run(UPDATE).assert_outcomes(passed=1)
    project.run().assert_outcomes(passed=1)
    write_file(results, "[]")
    project.run().assert_outcomes(failed=1)


@pytest.mark.torch
def test_screws_early_checkpoint_fails_against_final_checkpoint(project, screws):
    (project.path / "conftest.py").unlink()
    project.write_ini(f"detgate_data = {screws}/data.yaml")
    project.write_gate("no_regression")
    good, early = screws / "yolo11n-screws.pt", screws / "yolo11n-screws-early.pt"

    def run_model(model, *flags):
        return project.run(f"--detgate-model={model}", *flags)

    run_model(good, UPDATE).assert_outcomes(passed=1)
    assert "The model is unchanged" in run_model(good).flat_text
    for blocked in (run_model(early), run_model(early, f"--detgate-baseline={good}")):
        blocked.assert_outcomes(failed=1)
        blocked.stdout.fnmatch_lines(["*19 objects found before and missed now*", "*picture_*.jpg  * screw at (*): *"])
    run_model(early, UPDATE).assert_outcomes(passed=1)
    improved = run_model(good)
    improved.assert_outcomes(passed=1)
    improved.stdout.re_match_lines([r"all +0.585 +0.943 +\+0.358", "0 objects lost, 19 gained"])


def test_fixed_shape_export_against_weights_notes_padding(example):
    # In a process of its own, because pytester unloads what a test imported, and ONNX cannot be imported twice.
    export = "from ultralytics import YOLO; YOLO('weights/trays.pt').export(format='onnx', simplify=False)"
    assert example.pytester.runpython_c(export).ret == 0
    flags = ["--detgate-model=weights/trays.onnx", "--detgate-baseline=weights/trays.pt", "-k", "worse"]
    assert "trays.onnx pads every image to 320x320" in example.run(*flags).flat_text
    assert "no file to update" in example.run(*flags, UPDATE).flat_text
