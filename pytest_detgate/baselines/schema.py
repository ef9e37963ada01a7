"""The records of a baseline file, as docs/baseline-format.md specifies them.

Every field declares its stored name, so that renaming an attribute cannot change the file. Fields are stored in the
order in which they are declared.
"""

from enum import StrEnum
from typing import Annotated, NamedTuple

import msgspec
from msgspec import field
from xxhash import xxh3_64

from ..utils.formatting import format_number

Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
HexBytes = Annotated[str, msgspec.Meta(pattern=r"\A(?:[0-9a-f]{2})+\Z")]
NOT_RECORDED = msgspec.Raw(b"null")


class EntryKey(msgspec.Struct, frozen=True, order=True, omit_defaults=True):
    dataset: str = field(name="dataset")
    split: str = field(name="split")
    geometry: str = field(name="geometry")
    fixtures: str = field(name="fixtures")  # The locations and parameter ids of overriding fixtures.
    under: str = field(name="under")
    name: str = field(name="name", default="")  # The name of the Model, which replaces the fixture locations.
    subset: str = field(name="subset", default="")

    def __str__(self) -> str:
        parts = [self.name, f"{self.dataset} ({self.split})", self.subset, self.geometry, self.fixtures, self.under]
        return ", ".join(part for part in parts if part)

    @property
    def data_selection(self) -> tuple[str, str, str]:
        """The fields that command-line flags can set."""
        return self.dataset, self.split, self.geometry

    @property
    def condition_nodeid(self) -> str:
        """The `test` that `format_custom_condition` put in `under`, or an empty string."""
        return self.under.partition(" in gate ")[2].partition(" of ")[2]


def format_custom_condition(name: str, gate_index: int, test: str) -> str:
    """Return `EntryKey.under` for a user-defined condition, whose `name` alone does not identify it."""
    return f"{name} in gate {gate_index + 1} of {test}"


class ImageRecord(msgspec.Struct, array_like=True, gc=False):
    """One image, stored as an array. Its objects stay raw JSON, so that an update copies other entries verbatim."""

    name: str
    content_hash: str | None
    width: int
    height: int
    detections: msgspec.Raw
    labels: msgspec.Raw = NOT_RECORDED

    def to_row(self) -> tuple[object, ...]:
        return self.name, self.content_hash, self.width, self.height, self.detections, self.labels


class ClassStatistics(NamedTuple):
    label_count: int
    detection_count: int
    true_positives: int
    map: float | None


class EntrySummary(msgspec.Struct, frozen=True):
    model: str = field(name="model")
    settings: dict[str, str] = field(name="settings")
    statistics: dict[str, ClassStatistics] = field(name="figures")


class SharedStatistics(msgspec.Struct, frozen=True):
    """Both models on the images that an entry shares with the one that it replaces, against the current labels."""

    image_count: int = field(name="images")
    before: dict[str, ClassStatistics] = field(name="before")
    after: dict[str, ClassStatistics] = field(name="after")


class ChangeKind(StrEnum):
    """What an acceptance permits. The file stores the values, and reports display them."""

    NEW_ENTRY = "new entry"
    REMOVED_ENTRY = "removed entry"
    DATASET_CHANGE = "dataset change"
    REGRESSION = "regression"


class Acceptance(msgspec.Struct, frozen=True, omit_defaults=True):
    """A change that was accepted with --detgate-accept. It is valid only against the entry with `replaced_digest`."""

    reason: str = field(name="reason")
    replaced_digest: str = field(name="replaces")  # For a new entry, the digest of its location.
    kinds: tuple[ChangeKind, ...] = field(name="kinds", default=())
    before: EntrySummary | None = field(name="before", default=None)
    shared: SharedStatistics | None = field(name="shared", default=None)

    def __str__(self) -> str:
        return f"{' and '.join(self.kinds)} accepted: {self.reason}".lstrip()


class SliceRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    image_mask: HexBytes = field(name="images")  # One bit for each of the entry's images.
    label_count: int = field(name="labels", default=0)  # Only if a function or an attribute selects the labels.


class Anchor(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The detections of an entry's first model. Their classes index the entry's `dataset_classes`."""

    model: str = field(name="model")
    conf: Fraction = field(name="conf")
    class_conf: dict[str, Fraction] = field(name="class_conf", default_factory=dict)
    min_score: Fraction = field(name="floor")
    cut_at_conf: bool = field(name="cut_at_conf", default=False)
    detections: dict[str, msgspec.Raw] = field(name="detections")  # By name, for the images that the anchor covers.


class BaselineEntry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One recorded evaluation. The fields with defaults were added in versions 2 and 3."""

    key: EntryKey = field(name="key")
    model: str = field(name="model")
    accepted: Acceptance | None = field(name="accepted", default=None)
    fingerprint: dict[str, object] | None = field(name="fingerprint")
    settings: dict[str, str] = field(name="settings", default_factory=dict)
    conf: Fraction = field(name="conf")
    class_conf: dict[str, Fraction] = field(name="class_conf", default_factory=dict)
    min_score: Fraction = field(name="floor")
    cut_at_conf: bool = field(name="cut_at_conf", default=False)
    chosen_by_flag: bool = field(name="chosen_by_flag", default=False)
    dataset_classes: list[str] = field(name="dataset_classes")
    classes: list[str] = field(name="classes")
    statistics: dict[str, ClassStatistics] = field(name="figures", default_factory=dict)
    group_sizes: dict[str, dict[str, int]] = field(name="groups", default_factory=dict)
    slices: dict[str, SliceRecord] = field(name="slices", default_factory=dict)  # By description.
    anchor: Anchor | None = field(name="anchor", default=None)  # None if the entry is its own anchor.
    images: list[ImageRecord] = field(name="images")

    def summarize(self) -> EntrySummary:
        thresholds = {"conf": format_number(self.conf)}
        if self.class_conf:
            class_confs = sorted(self.class_conf.items())
            thresholds["class_conf"] = ", ".join(f"{name} = {format_number(conf)}" for name, conf in class_confs)
        return EntrySummary(self.model, thresholds | self.settings, self.statistics)

    def compute_digest(self) -> str:
        """Hash the fields that a comparison reads. The digest does not depend on the key or on whitespace."""
        header = self.conf, sorted(self.class_conf.items()), self.min_score, self.dataset_classes, self.classes
        digest = xxh3_64(msgspec.json.encode(header))
        for image in self.images:
            digest.update(encode_without_whitespace(image.to_row()))
        return digest.hexdigest()


class RemovedEntry(msgspec.Struct, frozen=True):
    key: EntryKey = field(name="key")
    accepted: Acceptance = field(name="accepted")


class GateRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A gate as it was when the baseline was recorded. Its arguments are grouped by what keeps it as strict."""

    test: str = field(name="test")
    text: str = field(name="gate")
    name: str = field(name="name")
    at_least: dict[str, float] = field(name="at_least", default_factory=dict)
    at_most: dict[str, float] = field(name="at_most", default_factory=dict)
    includes: dict[str, list[str | int | None]] = field(name="includes", default_factory=dict)
    equals: dict[str, str] = field(name="equals", default_factory=dict)
    image_count: int = field(name="images", default=0)  # In its slice, if it has one.
    fixture_ids: str = field(name="fixture_ids", default="")  # The parameter ids of the model and the dataset.
    marks: tuple[str, ...] = field(name="marks", default=())  # The test's other markers, which may disable it.
    is_outside_testpaths: bool = field(name="outside_testpaths", default=False)


class Baseline(msgspec.Struct):
    entries: dict[EntryKey, BaselineEntry] = field(default_factory=dict)
    gates: list[GateRecord] = field(default_factory=list)
    removed: dict[EntryKey, Acceptance] = field(default_factory=dict)


def encode_without_whitespace(value: object) -> bytes:
    """Encode `value` so that the layout of its raw JSON does not matter."""
    return msgspec.json.encode(value, order="deterministic").translate(None, b" \t\r\n")
