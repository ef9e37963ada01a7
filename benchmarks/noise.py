"""The false alarm rate, the power and the run time of `no_regression(alpha=0.05)`."""

from functools import partial
from itertools import permutations

import numpy as np

from pytest_detgate import evaluate
from pytest_detgate.gates.spec import parse_marker
from tests.support.simulation import (
    BASE_RECALL,
    ViewPair,
    evaluate_on_views,
    is_gate_failing,
    is_starter_suite_failing,
    merge_series,
    simulate_models,
    simulate_series,
)

from .timing import time_call

RECALL_DECREASES = (0.02, 0.05, 0.1)
EQUAL_MODEL_RUNS, WORSE_MODEL_RUNS = 400, 50
SERIES_LENGTH, RECALL_STEP = 10, 0.01
STARTER_CHECK = "the starter suite", is_starter_suite_failing


def _make_check(*args, **kwargs):
    """Return the title of a `no_regression` gate, and a function that returns whether it fails on a `ViewPair`."""
    gate = parse_marker("no_regression", args, kwargs)
    return f"`{gate.text}`", partial(is_gate_failing, gate)


def _compute_failure_rates(checks, run_count, image_count, class_count, decrease):
    """Return the failure rate of each of `checks` on the same simulated models."""
    rng = np.random.default_rng([image_count, class_count, round(decrease * 1000)])
    pairs = (
        simulate_models(rng, image_count, class_count, decrease, long_tail=class_count > 3) for _ in range(run_count)
    )
    return np.mean([[is_failing(views) for _, is_failing in checks] for views in pairs], axis=0)


def benchmark_simulation(scratch_directory, options):
    yield "classes", "images", "gate", "equally good", *(f"recall {decrease:g} lower" for decrease in RECALL_DECREASES)
    default_check, map_check = _make_check(alpha=0.05), _make_check("map", alpha=0.05, cls=None)
    for class_count, image_count, checks in [
        (3, 50, [_make_check(), default_check, map_check, STARTER_CHECK]),
        (3, 500, [default_check, map_check, STARTER_CHECK]),
        (80, 500, [default_check, _make_check(alpha=0.05, cls=None), STARTER_CHECK]),
        (80, 2000, [default_check, _make_check(alpha=0.05, max_fall=0.4)]),
        (80, 5000, [default_check]),
    ]:
        rates = [_compute_failure_rates(checks, EQUAL_MODEL_RUNS, image_count, class_count, 0)]
        for decrease in RECALL_DECREASES:
            rates.append(_compute_failure_rates(checks, WORSE_MODEL_RUNS, image_count, class_count, decrease))
        for (title, _), row in zip(checks, np.transpose(rates), strict=True):
            yield class_count, f"{image_count:,}", title, *(f"{rate:.0%}" for rate in row)


def benchmark_anchor(scratch_directory, options):
    """Merge series of models that are equally good, and series in which each is slightly worse than the last."""
    yield (
        *("classes", "images", "gate", "equal models that the baseline fails", "that the anchor fails"),
        *("equal series that the anchor fails", "recall lost by a declining series", "without an anchor"),
    )
    for class_count, image_count, classes in [(3, 100, {}), (3, 500, {}), (80, 500, {"cls": None})]:
        gate = parse_marker("no_regression", [], {"alpha": 0.05, **classes})
        rng = np.random.default_rng([image_count, class_count])
        simulate = partial(simulate_series, rng, image_count, class_count, long_tail=class_count > 3)
        equal, declining = (BASE_RECALL - step * np.arange(SERIES_LENGTH + 1) for step in (0, RECALL_STEP))
        causes = np.array([list(merge_series(gate, simulate(equal))) for _ in range(EQUAL_MODEL_RUNS)])
        rates = causes == "baseline", causes == "anchor", (causes == "anchor").any(axis=1)
        series = [simulate(declining) for _ in range(WORSE_MODEL_RUNS)]
        losses = [[_compute_merged_loss(gate, views, flag) for views in series] for flag in (True, False)]
        cells = *(f"{rate.mean():.1%}" for rate in rates), *(f"{np.mean(loss):.3f}" for loss in losses)
        yield class_count, image_count, f"`{gate.text}`", *cells


def _compute_merged_loss(gate, views, uses_anchor):
    """Return the expected recall that the last merged model of a declining series has lost."""
    causes = merge_series(gate, views, uses_anchor)
    return RECALL_STEP * max((number for number, cause in enumerate(causes, 1) if cause is None), default=0)


def benchmark_retrains(scratch_directory, options):
    """Compare every ordered pair of models whose training differs only in the seed."""
    yield "gate", "pairs that fail"
    if options.retrains is None:
        yield "skipped: set --retrains to a directory from `python example_project/remake.py --retrains DIRECTORY`", ""
        return
    paths = [options.weights, *sorted(options.retrains.glob("*.pt"))]
    views = [evaluate(path, options.data, split=options.split).view for path in paths]
    pairs = [ViewPair(*pair) for pair in permutations(views, 2)]
    checks = [_make_check(), _make_check(tolerance=0.03), _make_check(alpha=0.05), _make_check("map", alpha=0.05)]
    for title, is_failing in [*checks, STARTER_CHECK]:
        yield title, f"{sum(map(is_failing, pairs))} of {len(pairs)}"


def benchmark_cost(scratch_directory, options):
    yield "gate", "5,000 images, 80 classes", "20,000 images, 1,203 classes"
    simulate = partial(simulate_models, objects_per_image=7, long_tail=True)
    pairs_by_size = [
        [simulate(np.random.default_rng(0), image_count, class_count, decrease) for decrease in (0, 0.05)]
        for image_count, class_count in [(5000, 80), (20_000, 1203)]
    ]
    for name, args, kwargs in [
        ("no_regression", [], {}),
        ("no_regression", [], {"alpha": 0.05}),
        ("no_regression", ["map"], {"alpha": 0.05}),
        ("max_lost", [0], {"cls": "*"}),
    ]:
        gate = parse_marker(name, args, kwargs)
        max_seconds = (
            max(time_call(2, partial(evaluate_on_views, gate, views))[0] for views in pairs) for pairs in pairs_by_size
        )
        yield f"`{gate.text}`", *(f"{seconds:.2f} s" for seconds in max_seconds)
