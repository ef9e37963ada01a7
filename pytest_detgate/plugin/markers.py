"""Lookup of the gates that apply to a test, from its pytest marks."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

import pytest

from ..errors import DetgateError, find_closest_match
from ..gates.markers import MARKERS, InputKind
from .options import USES_PLUGIN_KEY

if TYPE_CHECKING:
    from _pytest.nodes import Node

    from ..gates.spec import Gate

_BUILTIN_MARKERS = frozenset(("parametrize", "skip", "skipif", "xfail", "usefixtures", "filterwarnings"))
# Synonyms that a spelling comparison would not find, for suggestions.
_MARKER_SYNONYMS = {
    "max_misses": ("false_negative", "fn", "missed"),
    "max_false_positives": ("fp", "false_alarm"),
    "min_f1": ("accuracy", "f1_score", "f_score"),
    "min_recall": ("sensitivity", "detection_rate"),
    "min_map": ("ap", "average_precision"),
    "max_latency": ("time", "ms", "fps"),
}


def has_gate(item: pytest.Item) -> bool:
    # This runs for every test of every project, and the loop is several times faster than `iter_markers`.
    node: Node | None = item
    while node is not None:
        for mark in node.own_markers:
            if mark.name in MARKERS:
                return True
        node = node.parent
    return False


def uses_plugin(item: pytest.Item) -> bool:
    names = getattr(item, "fixturenames", ())
    has_inputs = "yolo_model" in names and "val_dataset" in names
    return has_inputs or "detection_report" in names or "detgate" in names or has_gate(item)


def parse_gates(item: pytest.Item) -> list[Gate]:
    """Return the gates that apply to `item`, in source order. Raise for an invalid or misspelled marker."""
    gates, config = [], item.config
    for mark in item.iter_markers():
        if mark.name in MARKERS:
            from ..gates.spec import parse_marker

            gates.append(parse_marker(mark.name, mark.args, mark.kwargs, verbose=config.get_verbosity() > 0))
        elif config.stash.get(USES_PLUGIN_KEY, False) and _is_similar_to_gate(mark.name):
            _validate_registered(mark.name, config)
    return gates[::-1]


def get_required_fixtures(collector: pytest.Collector, name: str, function: object) -> tuple[str, ...]:
    """Return the fixtures that the gates of `function` need. pytest has not made its items yet."""
    marks = getattr(getattr(function, "__func__", function), "pytestmark", [])
    marks = list(marks) if isinstance(marks, list) else [marks]
    node: Node | None = collector
    while node is not None:
        marks += node.own_markers
        node = node.parent
    if not marks or isinstance(function, type):
        return ()
    if not isinstance(collector, pytest.Module | pytest.Class) or not collector.funcnamefilter(name):
        return ()
    for parametrize in [mark for mark in marks if mark.name == "parametrize"]:
        values = parametrize.args[1] if len(parametrize.args) > 1 else parametrize.kwargs.get("argvalues")
        if isinstance(values, list | tuple):  # An iterator must remain unconsumed for pytest.
            marks += [mark for value in values if type(value).__name__ == "ParameterSet" for mark in value.marks]
    input_kinds = {MARKERS[mark.name].input_kind for mark in marks if mark.name in MARKERS}
    if not input_kinds:
        return ()
    return ("val_dataset",) if input_kinds == {InputKind.DATASET} else ("yolo_model", "val_dataset")


@cache
def _is_similar_to_gate(name: str) -> bool:
    if name in _BUILTIN_MARKERS:
        return False
    if name.lower().startswith(("min_", "max_")):
        return True
    match = find_closest_match(name, MARKERS, 0.8)
    # The common marker `regression` is close to `no_regression`, but is not a typo of it.
    return match is not None and (name[0].lower() == match[0] or abs(len(name) - len(match)) < 2)


def _validate_registered(name: str, config: pytest.Config) -> None:
    if name in (line.split(":")[0].split("(")[0].strip() for line in config.getini("markers")):
        return
    suffix = name.lower().partition("_")[2]
    by_synonym = {synonym: marker for marker, synonyms in _MARKER_SYNONYMS.items() for synonym in synonyms}
    suggestion = by_synonym.get(suffix) or by_synonym.get(suffix.removesuffix("s"))
    suggestion = suggestion or find_closest_match(name, MARKERS, 0.7)
    hint = f"Did you mean {suggestion}?" if suggestion else f"Valid markers: {', '.join(MARKERS)}."
    raise DetgateError(
        f"Unknown marker {name} would check nothing. {hint} If it is your own marker, register it under `markers`."
    )
