"""A callable is cached under `depends_on`, `cache_key`, the source code and the values that it holds."""

import io
import math
import runpy
from functools import partial
from pathlib import Path

import pytest

from pytest_detgate import DetgateError, Model, evaluate, load_dataset
from pytest_detgate.evaluation.evaluator import Evaluator
from pytest_detgate.inference.fingerprint import FingerprintContext
from pytest_detgate.inference.lazy_yolo import LazyYOLO
from pytest_detgate.inference.pipeline import create_detector, start_inference
from pytest_detgate.model import replace_source
from pytest_detgate.settings import Settings
from tests.support.datasets import DETECTIONS, make_box, make_scripted_detector, write_file, write_yolo_dataset

SOURCE = """
MIN_SCORE = 0.1

def detect(image, min_score=None):
    return [("bolt", 0.9, (5, 10, 35, 40))] if image[0, 0, 0] != 7 or (min_score or MIN_SCORE) < 0.5 else []

def make_closure(min_score):
    return lambda image: detect(image, min_score)

def make_with_options(min_score):
    options = {"nms": {"min_score": min_score}}
    return lambda image: detect(image, options["nms"]["min_score"])

def make_with_default(min_score):
    return lambda image, min_score=min_score: detect(image, min_score)

def make_with_global(min_score):
    global MIN_SCORE
    MIN_SCORE = min_score
    return detect

class Detector:
    def __init__(self, min_score):
        self.min_score, self.call_count = min_score, 0

    def __call__(self, image):
        self.call_count += 1
        return detect(image, self.min_score)
"""


@pytest.fixture
def run_detector(tmp_path):
    """A function that runs a callable, and returns its detection count and a summary of the work."""
    dataset = load_dataset(
        write_yolo_dataset(tmp_path / "data", {f"{index:02}.png": [(0, make_box(0))] for index in range(40)})
    )
    settings, initial_digests = Settings({"cache_dir": tmp_path / "cache"}), {}
    write_file(tmp_path / "weights/a.bin", "one")

    def run_detector(function, depends_on=(tmp_path / "weights",)):
        context = FingerprintContext(tmp_path, initial_digests=initial_digests)
        detector = create_detector(function, settings, depends_on, context=context)
        with start_inference(detector, dataset, None, settings) as run:
            predictions = run.finish(io.StringIO())
        run_detector.notes = predictions.info.notes
        return len(predictions.detections), predictions.info.engine.removeprefix("callable ")

    return run_detector


@pytest.fixture
def namespace(tmp_path):
    return runpy.run_path(write_file(tmp_path / "detector.py", SOURCE))


def test_depends_on_repeated_run_only_spot_checks(run_detector, namespace):
    detector = namespace["Detector"](0.1)
    assert [run_detector(detector), run_detector(detector)] == [(40, "(40 images run)"), (40, "(40 cached)")]
    assert detector.call_count == 43
    assert run_detector(namespace["Detector"](0.1)) == (40, "(40 cached)")
    assert [run_detector(detector, ()), run_detector(detector, ())] == [(40, "(40 images run)")] * 2


def test_depends_on_changed_file_or_source_runs_all_images(run_detector, namespace, tmp_path):
    run_detector(namespace["detect"])
    write_file(tmp_path / "weights/a.bin", "two")
    assert [run_detector(namespace["detect"])[1] for _ in range(2)] == ["(40 images run)", "(40 cached)"]
    write_file(tmp_path / "detector.py", SOURCE + "# Another line.\n")
    assert run_detector(namespace["detect"])[1] == "(40 images run)"


@pytest.mark.parametrize(
    "factory_name",
    ["make_closure", "make_with_options", "make_with_default", "make_with_global", "Detector", "partial", "method"],
)
def test_depends_on_different_threshold_has_separate_cache(run_detector, namespace, factory_name):
    factories = {
        "partial": lambda min_score: partial(namespace["detect"], min_score=min_score),
        "method": lambda min_score: namespace["Detector"](min_score).__call__,
    }
    make_detector = factories.get(factory_name) or namespace[factory_name]
    assert [run_detector(make_detector(0.1)), run_detector(make_detector(0.8))] == [
        (40, "(40 images run)"),
        (39, "(40 images run)"),
    ]
    assert [run_detector(make_detector(0.1)), run_detector(make_detector(0.8))] == [
        (40, "(40 cached)"),
        (39, "(40 cached)"),
    ]


def test_depends_on_unlisted_file_is_detected_by_spot_check(run_detector, tmp_path):
    score_path = write_file(tmp_path / "score.txt", "0.9")

    def detect(image):
        return [("bolt", float(score_path.read_text()), make_box(0))]

    run_detector(detect)
    write_file(score_path, "0.2")
    assert run_detector(detect)[1] == "(40 images run)"
    assert "Check that depends_on lists every file" in run_detector.notes[0]
    assert (run_detector(detect)[1], run_detector.notes) == ("(40 cached)", ())


def test_depends_on_missing_file_or_empty_directory_raises(run_detector, namespace, tmp_path):
    (tmp_path / "empty").mkdir()
    for name, pattern in (("weigths", "Did you mean weights"), ("empty", "is empty")):
        with pytest.raises(DetgateError, match=f"{pattern}.*depends_on"):
            run_detector(namespace["detect"], (tmp_path / name,))


def test_depends_on_stateful_callable_keeps_fingerprint_in_session(data, namespace, tmp_path):
    evaluator, model = Evaluator(Settings({})), Model(namespace["Detector"](0.1), depends_on=tmp_path / "detector.py")
    expected = create_detector(model.source, evaluator.settings, model.depends_on).compute_fingerprint()
    assert evaluator.evaluate(model, data).detector.compute_fingerprint() == expected
    assert model.source.call_count == 4


@pytest.mark.parametrize("bodies", [("(640, 1280)", "(6401, 280)"), ("options.first", "options.second")])
def test_depends_on_functions_without_source_file_have_separate_fingerprints(bodies, tmp_path):
    path = write_file(tmp_path / "weights.bin", "")
    functions = [eval(f"lambda image: (image, {body})", {}) for body in bodies]
    first, second = (create_detector(function, Settings({}), (path,)).compute_fingerprint() for function in functions)
    assert first != second


def test_cache_key_wrapped_weights_count_by_content(tmp_path):
    def compute_fingerprint(name, content):
        function = partial(print, LazyYOLO(write_file(tmp_path / name, content)))
        return create_detector(function, Settings({}), cache_key=1).compute_fingerprint()

    expected = compute_fingerprint("a/best.pt", "one")
    assert expected == compute_fingerprint("b/best.pt", "one") != compute_fingerprint("a/best.pt", "other")


def test_cache_key_outside_pytest_covers_working_directory(data, tmp_path, monkeypatch):
    def is_cached(cache_key):
        model = Model(make_scripted_detector(DETECTIONS), cache_key=cache_key)
        return "4 cached" in evaluate(model, data, cache_dir="cache").info.engine

    monkeypatch.chdir(tmp_path)
    cache_keys = [0, 0, False, {"a": 1, "b": (2,)}, {"b": [2], "a": 1}, None, None]
    assert list(map(is_cached, cache_keys)) == [False, True, False, False, True, False, False]
    write_file(tmp_path / "post.py", "")
    assert not is_cached(0)


def test_cache_key_different_values_are_evaluated_separately_in_session(data, namespace):
    evaluator, detector = Evaluator(Settings({})), namespace["Detector"](0.1)
    for cache_key in ("a", "b", "a"):
        evaluator.evaluate(Model(detector, cache_key=cache_key), data)
    assert detector.call_count == 8


def test_cache_key_nested_models_keep_every_value():
    inner = Model(print, cache_key={"server": 1})
    assert Model(inner, name="outer").cache_key == replace_source(inner, len).cache_key == {"server": 1}
    assert replace_source(Model(cache_key=0), inner) == Model(inner, cache_key=0)
    assert repr(Model(inner, cache_key=0)) == "Model(<built-in function print>, cache_key=[{'server': 1}, 0])"


@pytest.mark.parametrize("cache_key", [Path("a"), {1}, b"a", [object()], math.nan])
def test_cache_key_not_json_raises(cache_key):
    with pytest.raises(DetgateError, match="cache_key must be a JSON value"):
        Model(print, cache_key=cache_key)


@pytest.mark.parametrize("keyword", ["cache_key", "depends_on"])
def test_cache_arguments_without_callable_raise(keyword, data, tmp_path):
    path = write_file(tmp_path / "best.pt", "weights")
    for arguments, target in (({"source": path}, "this model"), ({"predictions": path}, "predictions")):
        with pytest.raises(DetgateError, match=f"{keyword} applies to a callable, and would be ignored for {target}"):
            evaluate(Model(**arguments, **{keyword: "a"}), data)
