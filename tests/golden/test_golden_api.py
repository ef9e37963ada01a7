"""The Python API, markers, fixtures and settings that the manual documents."""

import inspect
import json
import re
import runpy

import pytest

import pytest_detgate
from pytest_detgate import Dataset, Model, Report, conditions, evaluate, load_dataset

REPORT_METHODS = [
    *("precision", "recall", "f1", "false_positives_per_image", "escape_rate", "overkill_rate", "count_error"),
    *("map", "map50", "counts", "best_conf", "where", "under", "compare", "to_dict", "to_html", "by", "weak_slices"),
]
DATASET_METHODS = ["from_samples", "where", "leaks", "duplicates"]
CONDITIONS = ["blur", "motion_blur", "noise", "brightness", "contrast", "jpeg", "downscale"]
FUNCTIONS = ["Model", "evaluate", "iou", "load_dataset", "match", "precision_recall"]


@pytest.fixture
def detectors(golden_project):
    return runpy.run_path(golden_project.path / "detectors.py")


@pytest.fixture
def dataset(golden_project):
    return load_dataset(golden_project.path / "data/data.yaml")


def describe_frame(frame):
    return {
        "columns": [f"{name}: {dtype}" for name, dtype in frame.dtypes.items()],
        "columns_name": frame.columns.name,
        "index": f"{type(frame.index).__name__} {frame.index.name}: {frame.index.dtype}",
        "rows": [json.dumps(row, default=str) for row in frame.itertuples(name=None)],
    }


def format_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def test_to_dict_matches_golden_file(detectors, dataset, golden):
    golden.assert_json("to-dict.json", evaluate(detectors["shipped"], dataset).to_dict())


def test_dataframes_match_golden_file(detectors, dataset, golden):
    before, after = evaluate(detectors["shipped"], dataset), evaluate(detectors["candidate"], dataset)
    comparison = after.compare(before)
    report_members = ["per_image", "per_class", "detections", "misses", "false_positives", "confusion", "label_issues"]
    comparison_members = ["per_class", "lost", "gained", "new_false_positives", "gone_false_positives"]
    frames = {name: getattr(before, name) for name in report_members}
    frames |= {f"compare.{name}": getattr(comparison, name) for name in comparison_members}
    frames |= {f"empty compare.{name}": getattr(before.compare(before), name) for name in comparison_members[1:]}
    frames |= {"by": before.by("folder"), "weak_slices": before.weak_slices()}
    frames |= {"duplicates": dataset.duplicates(), "leaks": dataset[:2].leaks(dataset[1:])}
    golden.assert_json("dataframes.json", {name: describe_frame(frame) for name, frame in frames.items()})


def test_documented_signatures_match_golden_file(golden):
    members = {pytest_detgate: FUNCTIONS, Report: REPORT_METHODS, Dataset: DATASET_METHODS, conditions: CONDITIONS}
    signatures = [
        f"{owner.__name__}.{name}{format_signature(getattr(owner, name))}"
        for owner, names in members.items()
        for name in names
    ]
    golden.assert_json("signatures.json", signatures)


def test_documented_attributes_resolve(detectors, dataset):
    assert {"Dataset", "DetgateError", "Report", "Sample", *FUNCTIONS} == set(pytest_detgate.__all__)
    assert issubclass(pytest_detgate.DetgateError, Exception)
    assert dataset.names == ["bolt", "nut", "washer"]

    sample = dataset[0]
    assert isinstance(sample, pytest_detgate.Sample)
    assert (sample.name, sample.path.name, sample.image().shape) == ("day/a.png", "a.png", (100, 200, 3))
    assert (sample.boxes.shape, sample.classes.tolist(), sample.ignored.tolist()) == ((3, 4), [0, 0, 1], [False] * 3)
    assert sample.meta["folder"] == "day"

    model = Model(detectors["shipped"], name="parts")
    assert (model.source, model.name, model.postprocess, model.depends_on) == (detectors["shipped"], "parts", None, ())
    assert evaluate(model, dataset).counts()._asdict() == {"tp": 6, "fp": 2, "fn": 2}


def test_markers_options_and_fixtures_match_golden_file(golden_project, golden):
    marker_lines = re.findall(
        r"@pytest\.mark\.((?:min|max|no)_\w+\(.*?\)):", golden_project.run("--markers").stdout.str()
    )
    help_text = golden_project.run("--help").stdout.str()
    fixture_text = golden_project.run("--fixtures").stdout.str()
    names = {
        "markers": sorted(marker_lines),
        "flags": sorted(set(re.findall(r"^  (--detgate-[\w-]+)", help_text, re.MULTILINE))),
        "ini_keys": sorted(set(re.findall(r"^  (detgate_\w+ \(.+?\))", help_text, re.MULTILINE))),
        "fixtures": sorted(re.findall(r"^(\w+(?: \[\w+ scope\])?) -- .*plugin/\w+\.py", fixture_text, re.MULTILINE)),
    }
    golden.assert_json("pytest-names.json", names)
