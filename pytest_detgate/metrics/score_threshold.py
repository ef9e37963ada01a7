"""Estimation of the score threshold of a source that does not declare it, such as a file, a callable or an export."""

import math
from typing import cast

import numpy as np

from ..settings import SETTINGS
from ..structures.arrays import FloatArray

DEFAULT_CONF = cast("float", SETTINGS["conf"].default)
COMMON_THRESHOLDS = (DEFAULT_CONF, 0.5)
LOW_THRESHOLDS = (0.1, 0.05)  # Also common, but so close to 0 that a gap below them is not evidence enough.
THRESHOLD_TOLERANCE = 0.1  # A common threshold is preferred if the lowest score is less than this above it.
MIN_SCORE_COUNT = 10
MIN_SCORE_COUNT_ABOVE_DEFAULT = 20  # Such a threshold makes the default `conf` an error, so it needs more evidence.
MAX_THRESHOLD = 0.75  # A source with only higher scores is a confident model, or was written manually.
GAP_COUNT = 7  # An empty interval of this many mean gaps between scores occurs by chance in 1 of 1,000 sources.
MAX_CHANCE = 0.01  # That evenly spread scores are all above a low threshold.


def estimate_score_threshold(scores: FloatArray) -> float:
    """Return the threshold that `scores` were filtered by, or 0. Unfiltered scores extend toward 0 without a gap."""
    lowest = np.unique(np.partition(scores, 9999)[:10_000] if len(scores) > 10_000 else scores)
    if len(lowest) < MIN_SCORE_COUNT or lowest[0] > MAX_THRESHOLD:
        return 0.0
    evident = (low for low in LOW_THRESHOLDS if low <= lowest[0] and (1 - low) ** len(lowest) < MAX_CHANCE)
    return max(next(evident, 0.0), _estimate_from_gaps(lowest))


def _estimate_from_gaps(lowest: FloatArray) -> float:
    """Return a round value at which the sorted, distinct scores `lowest` stop abruptly, or 0."""
    mean_gap = (lowest[MIN_SCORE_COUNT - 1] - lowest[0]) / (MIN_SCORE_COUNT - 1)
    lower_bound, upper_bound = float(lowest[0] - GAP_COUNT * mean_gap), float(lowest[0])
    if upper_bound > DEFAULT_CONF + THRESHOLD_TOLERANCE and len(lowest) < MIN_SCORE_COUNT_ABOVE_DEFAULT:
        return 0.0
    for threshold in COMMON_THRESHOLDS:
        if lower_bound <= threshold <= upper_bound < threshold + THRESHOLD_TOLERANCE:
            return threshold
    if lower_bound <= 0:
        return 0.0
    round_values = [math.ceil(lower_bound * step_count) / step_count for step_count in (20, 100)]
    return next((value for value in round_values if value <= upper_bound), math.floor(lower_bound * 100) / 100)
