"""The confidence bound behind `certainty=`."""

import numpy as np
import pytest
from scipy.stats import beta

from pytest_detgate.metrics.confidence_bounds import TrialSums, compute_lower_bound, count_required_successes
from pytest_detgate.metrics.definitions import RatioTerms


def make_independent_trials(success_count, trial_count):
    return TrialSums.from_terms(RatioTerms(np.arange(trial_count) < success_count, np.ones(trial_count)))


@pytest.mark.parametrize("certainty", [0.5, 0.9, 0.95, 0.975, 0.999999])
@pytest.mark.parametrize("trial_count", [1, 2, 7, 59, 1000, 300_000])
def test_lower_bound_one_trial_per_image_equals_clopper_pearson(trial_count, certainty):
    for success_count in {1, max(trial_count // 3, 1), max(trial_count - 1, 1), trial_count}:
        expected = beta.ppf(1 - certainty, success_count, trial_count - success_count + 1)
        actual = compute_lower_bound(make_independent_trials(success_count, trial_count), certainty)[0]
        assert actual == pytest.approx(expected, rel=1e-8)
    assert compute_lower_bound(make_independent_trials(0, trial_count), certainty)[0] == 0


@pytest.mark.parametrize(("limit", "expected"), [(0.95, 59), (0.99, 299), (0.999, 2995), (1, None)])
def test_count_required_successes_without_trials_gives_known_sample_sizes(limit, expected):
    assert count_required_successes(make_independent_trials(0, 0), limit, 0.95) == expected


@pytest.mark.parametrize("seed", range(20))
def test_lower_bound_objects_in_same_image_never_exceeds_independent_bound(seed):
    rng = np.random.default_rng(seed)
    trials = rng.integers(1, 9, 30)
    successes = rng.binomial(trials, rng.uniform(0.3, 1))
    independent_bound = compute_lower_bound(make_independent_trials(successes.sum(), trials.sum()), 0.95)
    assert compute_lower_bound(TrialSums.from_terms(RatioTerms(successes, trials)), 0.95) <= independent_bound + 1e-12


@pytest.mark.parametrize("correlated_fraction", [1, 0.5, 0])
@pytest.mark.parametrize("recall", [0.7, 0.9, 0.97])
@pytest.mark.parametrize("image_count", [10, 60, 300])
def test_lower_bound_correlated_misses_keeps_coverage(image_count, recall, correlated_fraction):
    """`correlated_fraction` of the misses are in images that fail entirely. Object counts are long-tailed."""
    rng, run_count = np.random.default_rng(image_count), 1500
    trials = rng.geometric(0.2, (run_count, image_count))
    image_success_rate = 1 - (1 - recall) * correlated_fraction
    successes = rng.binomial(trials, recall / image_success_rate) * (rng.random(trials.shape) < image_success_rate)
    runs = np.repeat(np.arange(run_count), image_count)
    sums = TrialSums.from_terms(RatioTerms(successes.ravel(), trials.ravel()), runs, run_count)
    assert np.mean(compute_lower_bound(sums, 0.95) > recall) <= 0.05
