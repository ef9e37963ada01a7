"""The gates that a baseline stores, and the search for those that were removed or loosened since."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from ..baselines.coverage import exceeds_exclusion_limit
from ..baselines.schema import GateRecord
from ..conditions import get_condition_name
from ..metrics.view import MetricView
from ..utils.formatting import format_list, format_number
from .comparability import select_covered_slice
from .result import GateResult
from .spec import ALL_CLASSES, Gate, format_argument

# The directories of an absolute path, and a memory address. Both differ between runs.
_VOLATILE_TEXT = re.compile(r"""(?<=["'\[-])(?:[A-Za-z]:)?[/\\][^"'\]]*[/\\]| at 0x[0-9a-fA-F]+""")


class GateChange(msgspec.Struct, frozen=True):
    test: str  # Empty for a setting.
    before: str
    after: str  # The new gate, or a word such as "removed".

    def __str__(self) -> str:
        return f"{self.test}{self.test and ': '}{self.before} -> {self.after}"


def to_portable_text(text: str) -> str:
    return _VOLATILE_TEXT.sub("", text)


def record_gate(gate: Gate, test: str, fixture_ids: str = "", view: MetricView | None = None) -> GateRecord:
    """Describe `gate`, which was evaluated on `view`."""
    accepted_names = *gate.marker.positional, *gate.marker.keywords
    at_least, at_most = dict[str, float](), dict[str, float]()
    (at_least if gate.name.startswith("min_") else at_most)["limit"] = float(gate.limit)
    if "alpha" in accepted_names:  # Without alpha, no regression is noise.
        at_least["alpha"], at_most["max_fall"] = (gate.alpha, gate.max_fall) if gate.alpha else (1.0, 0.0)
    if gate.certainty:
        at_least["certainty"] = gate.certainty
    if "percentile" in accepted_names:
        at_least["percentile"] = gate.percentile
    values = vars(gate.slice) | {name: getattr(gate, name) for name in ("conf", "iou", "by", "reference", "against")}
    values["under"] = gate.under and get_condition_name(gate.under)
    values = {name: value for name, value in values.items() if name in accepted_names and value is not None}
    includes: dict[str, list[str | int | None]] = {}
    includes["cls"] = [cls if isinstance(cls, str | None) else int(cls) for cls in gate.classes]
    if "metric" in accepted_names:
        includes["metric"] = [metric.name for metric in gate.metrics]
    return GateRecord(
        test=test,
        text=to_portable_text(gate.text),
        name=gate.name,
        at_least=at_least,
        at_most=at_most,
        includes=includes,
        equals={name: to_portable_text(format_argument(value, max_items=None)) for name, value in values.items()},
        image_count=len(select_covered_slice(gate, view).image_indices) if view and not gate.slice.selects_all else 0,
        fixture_ids=fixture_ids,
    )


def record_check(result: GateResult, test: str) -> GateRecord:
    """Describe the call of `detgate.check` that gave `result`."""
    keyword, call = "at_least" if result.at_least else "at_most", to_portable_text(result.gate)
    text = f"{call.removesuffix(')')}, {keyword}={format_number(result.limit)})"
    record = GateRecord(test=test, text=text, name="check", equals={"title": call})
    return replace(record, **{keyword: {"limit": result.limit}})


def find_gate_changes(old_gates: Iterable[GateRecord], new_gates: Iterable[GateRecord]) -> Iterator[GateChange]:
    """Yield the `old_gates` that no gate of the same test, and no gate that is new elsewhere, is as strict as."""
    old_by_content, new_by_content = (
        {_encode_content(gate): gate for gate in gates} for gates in (old_gates, new_gates)
    )
    added: dict[tuple[str, str], list[GateRecord]] = defaultdict(list)
    for gate in (gate for content, gate in new_by_content.items() if content not in old_by_content):
        added[gate.name, gate.fixture_ids].append(gate)
    for old in (gate for content, gate in old_by_content.items() if content not in new_by_content):
        candidates = added[old.name, old.fixture_ids]
        if any(not _list_loosened(old, new) for new in candidates):
            continue
        successors = (new for new in candidates if _is_successor(old, new))
        new = min(successors, key=lambda new: len(_list_loosened(old, new)), default=None)
        if new is None:
            yield GateChange(old.test, old.text, "removed")
        else:
            detail = f" ({format_list(_list_loosened(old, new))})" if new.text == old.text else ""
            yield GateChange(new.test, old.text, new.text + detail)


def _list_loosened(old: GateRecord, new: GateRecord) -> list[str]:
    """Describe each respect in which `new` may pass a model that `old` fails."""
    names = [name for name, limit in old.at_least.items() if new.at_least.get(name, -math.inf) < limit]
    names += [name for name, limit in old.at_most.items() if new.at_most.get(name, math.inf) > limit]
    names += [name for name in old.equals | new.equals if old.equals.get(name) != new.equals.get(name)]
    descriptions = [f"{name} changed" for name in names]
    for name, items in old.includes.items():
        new_items = new.includes.get(name, [])
        missing = [item for item in items if item not in new_items and (item is None or ALL_CLASSES not in new_items)]
        descriptions += [f"{name} without {format_list(map(format_argument, missing))}"] if missing else []
    if new.image_count and exceeds_exclusion_limit(old.image_count - new.image_count, old.image_count):
        descriptions.append(f"its slice shrank from {old.image_count:,} images to {new.image_count:,}")
    return [*descriptions, "now xfail"] if "xfail" in new.marks and "xfail" not in old.marks else descriptions


def _is_successor(old: GateRecord, new: GateRecord) -> bool:
    """Return whether `new` is in the test of `old`, or checks the same thing in a test that may have been renamed."""
    return _get_function(new) == _get_function(old) or (new.includes, new.equals) == (old.includes, old.equals)


def _get_function(gate: GateRecord) -> str:
    return gate.test.partition("[")[0]


def _encode_content(gate: GateRecord) -> bytes:
    """Identify `gate` without the parameters of its test, which repeat it unless they change its fixtures."""
    content = replace(gate, test=_get_function(gate), text="", is_outside_testpaths=False)
    return msgspec.json.encode(content, order="deterministic")
