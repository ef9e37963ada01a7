"""The table of gate markers. Every pytest run imports it, so it uses only the standard library."""

from enum import Enum, auto
from typing import NamedTuple


class InputKind(Enum):
    VIEW = auto()
    LATENCY = auto()
    PAIR = auto()
    DATASET = auto()


class MarkerSpec(NamedTuple):
    positional: tuple[str, ...]
    keywords: tuple[str, ...]
    help: str
    input_kind: InputKind = InputKind.VIEW
    metric: str = ""  # A key of `METRICS`, if the marker has a fixed metric.


_SLICE_KEYWORDS = ("images", "size", "meta", "region", "by")
_IMAGE_KEYWORDS = ("cls", "conf", *_SLICE_KEYWORDS, "under")
_OBJECT_KEYWORDS = ("cls", "conf", "iou", *_SLICE_KEYWORDS, "under")
_IMAGE_RATE_KEYWORDS = (*_IMAGE_KEYWORDS, "certainty")
_OBJECT_RATE_KEYWORDS = (*_OBJECT_KEYWORDS, "certainty")
_PAIR_KEYWORDS = (*_OBJECT_KEYWORDS, "reference")

# `dispatch.GATE_FUNCTIONS` has the function that evaluates each marker.
MARKERS = {
    "min_recall": MarkerSpec(("x",), _OBJECT_RATE_KEYWORDS, "recall is at least x", metric="recall"),
    "min_precision": MarkerSpec(("x",), _OBJECT_RATE_KEYWORDS, "precision is at least x", metric="precision"),
    "min_f1": MarkerSpec(("x",), _OBJECT_KEYWORDS, "F1 is at least x", metric="f1"),
    "min_map": MarkerSpec(("x",), ("cls", "iou", *_SLICE_KEYWORDS, "under"), "COCO mAP is at least x", metric="map"),
    "min_map50": MarkerSpec(("x",), ("cls", *_SLICE_KEYWORDS, "under"), "mAP at IoU 0.5 is at least x", metric="map50"),
    "max_false_positives": MarkerSpec(("n",), _OBJECT_KEYWORDS, "there are at most n false positives", metric="fp"),
    "max_misses": MarkerSpec(("n",), _OBJECT_KEYWORDS, "at most n labels are missed", metric="fn"),
    "max_escape_rate": MarkerSpec(
        ("x",), _IMAGE_RATE_KEYWORDS, "at most x of the bad images are not flagged", metric="escape_rate"
    ),
    "max_overkill_rate": MarkerSpec(
        ("x",), _IMAGE_RATE_KEYWORDS, "at most x of the good images are flagged", metric="overkill_rate"
    ),
    "max_count_error": MarkerSpec(
        ("x",), _IMAGE_KEYWORDS, "the mean absolute count error per image is at most x", metric="count_error"
    ),
    "max_false_positives_per_image": MarkerSpec(
        ("x",), _OBJECT_KEYWORDS, "images average at most x false positives", metric="false_positives_per_image"
    ),
    "min_labels": MarkerSpec(("n",), ("cls", *_SLICE_KEYWORDS), "there are at least n labels"),
    "max_latency": MarkerSpec(
        ("ms", "percentile"),
        ("images", "meta", "by"),
        "the model takes at most ms milliseconds per image",
        InputKind.LATENCY,
    ),
    "no_regression": MarkerSpec(
        ("metric", "tolerance", "alpha"),
        ("max_fall", *_PAIR_KEYWORDS),
        "no metric is worse than that of the baseline or reference",
        InputKind.PAIR,
    ),
    "max_lost": MarkerSpec(
        ("n",), _PAIR_KEYWORDS, "at most n objects that the baseline or reference detected are missed", InputKind.PAIR
    ),
    "min_agreement": MarkerSpec(
        ("x",), _PAIR_KEYWORDS, "at least x of both models' detections match one of the other model", InputKind.PAIR
    ),
    "max_score_shift": MarkerSpec(
        ("x",), _PAIR_KEYWORDS, "the scores of matched detections differ by at most x on average", InputKind.PAIR
    ),
    "max_leaked": MarkerSpec(
        ("n", "against"), ("images", "meta"), "at most n images have a duplicate in the training set", InputKind.DATASET
    ),
    "max_duplicates": MarkerSpec(("n",), ("images", "meta"), "at most n images duplicate another", InputKind.DATASET),
}
COMPARISON_MARKERS = tuple(name for name, marker in MARKERS.items() if marker.input_kind is InputKind.PAIR)
