"""The baseline file, as it is written and as it is read."""

import json
from pathlib import Path

import pytest

from pytest_detgate.baselines.serialization import VERSION, read_baseline, serialize_baseline

BASELINE = "detgate-baseline.json"
UPDATE = "--detgate-update-baseline"
STORED_BASELINES = sorted(Path(__file__).parent.glob("*/baseline-*.json"))
GATES = """
    @pytest.mark.no_regression("recall", by="folder")
    @pytest.mark.max_lost(0, under=brightness(0.5))
    @pytest.mark.max_lost(0, under=darken)
    def test_gate(): ...
"""
SIMPLE_GATE = "@pytest.mark.no_regression\n@pytest.mark.max_lost(0)\ndef test_gate(): ..."


def test_baseline_with_slices_conditions_and_acceptance_matches_golden_files(golden_project, golden):
    golden_project.write_model_fixture("shipped")
    golden_project.write_tests(GATES)
    golden_project.run(UPDATE).assert_outcomes(passed=1)
    golden.assert_text("baseline-box.json", golden_project.read(BASELINE))
    assert " in gate " in golden.read("baseline-box.json")

    golden_project.write_model_fixture("Model(candidate, class_conf={'nut': 0.5})")
    golden_project.run("--detgate-accept=Fewer false positives").assert_outcomes(passed=1)
    golden.assert_text("baseline-accepted.json", golden_project.read(BASELINE))


@pytest.mark.parametrize("geometry", ["mask", "obb", "keypoints"])
def test_baseline_of_geometry_matches_golden_file_and_is_compared(golden_project, golden, geometry):
    golden_project.write_dataset(geometry)
    golden_project.write_tests(SIMPLE_GATE)
    model = f"Model(lambda image: look_up({{}}, image, {geometry!r}), geometry={geometry!r}, name='parts')"
    golden_project.write_model_fixture(model.format("SHIPPED"))
    golden_project.run(UPDATE).assert_outcomes(passed=1)
    golden.assert_text(f"baseline-{geometry}.json", expected := golden_project.read(BASELINE))
    golden_project.run().assert_outcomes(passed=1)
    golden_project.write_model_fixture(model.format("CANDIDATE"))
    golden_project.run().assert_outcomes(failed=1)

    golden_project.write_tests("@pytest.mark.no_regression(tolerance=1)\ndef test_gate(): ...")
    golden_project.run(UPDATE)
    (first,), (entry,) = (json.loads(text)["entries"] for text in (expected, golden_project.read(BASELINE)))
    assert entry["anchor"]["detections"] == {image[0]: image[4] for image in first["images"]}
    golden_project.write_tests(SIMPLE_GATE)
    golden_project.run().assert_outcomes(passed=1)  # The model is recognized as the entry's, so the anchor is skipped.


def test_baseline_with_postprocess_subset_and_flag_matches_golden_file(golden_project, golden):
    golden_project.write_model_fixture("Model(shipped, postprocess=lambda detections, sample: detections, conf=0.35)")
    golden_project.write_tests(
        "@pytest.fixture(params=[3])\ndef val_dataset(val_dataset, request): return val_dataset[: request.param]\n"
        + SIMPLE_GATE
    )
    flags = ["--detgate-geometry=box", "--detgate-match-iou=0.6", "--detgate-class-map=nut=bolt"]
    golden_project.run(UPDATE, *flags).assert_outcomes(passed=1)
    golden.assert_text("baseline-subset.json", golden_project.read(BASELINE))


def test_baseline_with_anchor_slice_and_removal_matches_golden_file(golden_project, golden):
    golden_project.write_model_fixture("shipped")
    golden_project.write_tests(GATES)
    golden_project.run(UPDATE)
    gates = "@pytest.mark.no_regression(tolerance=1, images='day/*')\n@pytest.mark.xfail\n"
    golden_project.write_tests(gates + "def test_gate(detgate): detgate.check('size', 1, at_most=2)")
    golden_project.run("--detgate-accept=The conditions are obsolete")
    golden.assert_text("baseline-removed.json", golden_project.read(BASELINE))
    golden_project.write_model_fixture("candidate")
    golden_project.run(UPDATE)
    golden.assert_text("baseline-anchor.json", golden_project.read(BASELINE))


@pytest.mark.parametrize("path", STORED_BASELINES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_stored_baseline_opens_whole(path):
    rewritten = json.loads(b"".join(serialize_baseline(read_baseline(path))))
    assert rewritten == json.loads(path.read_text()) | {"version": VERSION}


@pytest.mark.parametrize("name", ["baseline-box.json", "../format-2/baseline-box.json"])
def test_stored_baseline_with_conditions_is_compared(golden_project, golden, name):
    golden_project.write(BASELINE, golden.read(name))
    golden_project.write_tests(GATES)
    golden_project.write_model_fixture("shipped")
    golden_project.run().assert_outcomes(passed=1)
    golden_project.write_model_fixture("candidate")
    golden_project.run("--detgate-json=out.json").assert_outcomes(failed=1)
    gates = json.loads(golden_project.read("out.json"))["gates"]
    results = [[gate[key] for key in ("gate", "metric", "cls", "value", "passed")] for gate in gates]
    golden.assert_json("comparison.json", results)
