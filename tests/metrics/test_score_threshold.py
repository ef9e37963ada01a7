"""The minimum score of a source that applies a threshold of its own."""

import json

import numpy as np
import pytest

from pytest_detgate import DetgateError, Model, evaluate, load_dataset
from pytest_detgate.metrics.score_threshold import estimate_score_threshold
from tests.support.datasets import make_box, make_scripted_detector
from tests.support.label_formats import write_results


def make_detections(scores):
    """Return a bolt for each of `scores` on the first label, so that all but one are false positives."""
    return [[("bolt", float(score), make_box(0)) for score in scores], [], [], []]


@pytest.fixture(params=["file", "callable"])
def make_model(request, tmp_path):
    def make_source(scores, **settings):
        if request.param == "callable":
            return Model(make_scripted_detector(make_detections(scores)), **settings)
        results = ({"category_id": 0, "score": score} for score in scores)
        return Model(predictions=write_results(tmp_path, *results), **settings)

    return make_source


@pytest.mark.parametrize("score_count", [20, 60, 2000])
@pytest.mark.parametrize("threshold", [0.001, 0.1, 0.25, 0.5])
def test_estimate_score_threshold_rarely_overestimates_and_is_exact_for_large_files(threshold, score_count):
    rng = np.random.default_rng(score_count)
    estimates = np.array(
        [estimate_score_threshold(rng.uniform(threshold, 1, score_count).round(5)) for _ in range(200)]
    )
    assert (estimates > max(threshold, 0.25)).mean() <= 0.01
    if score_count == 2000:
        assert (estimates == round(threshold, 2)).mean() > 0.99


@pytest.mark.parametrize(
    ("scores", "min_conf"),
    [
        (np.linspace(0.2507, 0.95, 40), 0.25),
        ([*np.linspace(0.11, 0.8, 10), *np.linspace(0.81, 0.95, 40)], 0.1),
        ([*np.linspace(0.06, 0.8, 10), *np.linspace(0.81, 0.95, 90)], 0.05),
        (np.linspace(0.11, 0.95, 12), 0),
        (np.linspace(0.8, 1, 99), 0),
        (np.geomspace(0.001, 0.95, 40), 0),
        ([0.9] * 300, 0),
        ([0.6, 0.7, 0.8, 0.9], 0),
    ],
)
def test_conf_below_estimated_threshold_raises(data, make_model, scores, min_conf):
    report = evaluate(make_model(scores), data)
    assert report.counts(conf=min_conf).fp == len(scores) - 1
    assert (report.info.operating_point.conf, "truncates AP" in "".join(report.notes)) == (0.25, min_conf > 0)
    if min_conf:
        with pytest.raises(DetgateError, match=rf"0.04 is below {min_conf}, .* with conf=0.001"):
            report.precision(conf=0.04)


@pytest.mark.parametrize(("lowest_score", "expected_conf"), [(0.501, 0.5), (0.5, 0.499)])
def test_default_conf_below_threshold_is_raised_without_dropping_detections(
    data, make_model, lowest_score, expected_conf
):
    scores = [*[lowest_score] * 60, *np.linspace(0.51, 0.9, 40)]
    report = evaluate(make_model(scores), data)
    assert (report.info.operating_point.conf, report.counts().fp) == (expected_conf, 99)
    assert f"evaluated at their own minimum score, {expected_conf}." in "".join(report.notes)


@pytest.mark.parametrize(
    "settings", [{"conf": 0.25}, {"class_conf": {"bolt": 0.25}}, {"postprocess": lambda detections, sample: detections}]
)
def test_explicit_conf_or_postprocess_below_threshold_raises(data, make_model, settings):
    with pytest.raises(DetgateError, match=r"0.25 is below 0.5"):
        evaluate(make_model(np.linspace(0.501, 0.9, 40), **settings), data)


def test_subset_of_saved_predictions_keeps_threshold_of_whole_file(data, tmp_path):
    results = write_results(tmp_path, *({"category_id": 0, "score": score} for score in np.linspace(0.26, 0.9, 40)))
    assert evaluate(None, load_dataset(data)[1:], predictions=results).info.min_score == 0.25


def test_condition_with_few_detections_keeps_threshold_of_clean_images(data):
    detections = [*make_detections(np.linspace(0.26, 0.9, 40)), [("bolt", 0.9, make_box(0))]]
    report = evaluate(make_scripted_detector(detections), data).under(lambda image: np.full_like(image, 4))
    with pytest.raises(DetgateError, match=r"0.05 is below 0.25"):
        report.precision(conf=0.05)


def test_gate_below_threshold_of_callable_is_error(project):
    project.write_detections(make_detections(np.linspace(0.26, 0.9, 40)))
    project.write_tests("""
        @pytest.mark.max_false_positives(39)
        def test_own_conf(): ...

        @pytest.mark.max_false_positives(39, conf=0.05)
        def test_lower_conf(): ...
    """)
    result = project.run("--detgate-json=r.json")
    result.assert_outcomes(passed=1, errors=1)
    assert "conf 0.05 is below 0.25, the lowest score collected from detect" in result.flat_text
    assert not json.loads((project.path / "r.json").read_text())["passed"]
