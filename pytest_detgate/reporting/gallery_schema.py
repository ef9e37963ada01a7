"""The HTML report's image galleries and their size budgets. Test processes send them, and the script reads them."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

type GalleryType = Literal["gate", "duplicates", "images", "condition", "changes", "labels", "slice"]
type AnnotationBox = tuple[float, float, float, float]

TRUE_POSITIVE = "true positive"
MAX_LABEL_ISSUE_ROWS = 20  # In the HTML table of labels to check.


class FilterFields(msgspec.Struct, omit_defaults=True, gc=False):
    kind: str  # For example "true positive", "miss" or "lost". report.css has a style for each kind.
    cls: str
    cause: str = ""
    secondary_cause: str = ""  # A miss with a low score may also have been predicted as another class.
    cell: str = ""  # The confusion matrix cell, as "row-column".


class ObjectGroup(FilterFields, kw_only=True):
    """The number of objects with equal filter fields, including those that are not drawn."""

    count: int


class Annotation(FilterFields, kw_only=True):
    box: AnnotationBox
    outline: str | None = None  # An SVG path, for geometries other than boxes.
    score: float | None = None
    detail: str = ""
    is_listed: bool = False  # Whether the gallery counts and filters it. Otherwise it is drawn as context.
    object_id: int | None = None  # Shared by the annotations of one object, for example in both panes.

    @property
    def is_selected_by_default(self) -> bool:
        return self.is_listed and self.kind != TRUE_POSITIVE


class Pane(msgspec.Struct, omit_defaults=True, gc=False):
    thumbnail: str  # A key of `SessionResults.thumbnails`, which may not contain it.
    width: int
    height: int
    annotations: list[Annotation]
    title: str = ""


class Crop(msgspec.Struct, frozen=True, gc=False):
    thumbnail: str
    box: tuple[int, int, int, int]

    @property
    def key(self) -> str:
        return "-".join([self.thumbnail, *map(str, self.box)])


class AnnotatedImage(msgspec.Struct, omit_defaults=True, gc=False):
    """An image in one pane, or in two for a comparison. Its costs are charged to the gallery's budget."""

    name: str
    panes: list[Pane]
    annotation_cost: int
    thumbnail_cost: float = 0  # 0 if its thumbnails exceeded the budget and were dropped.
    crops: list[Crop] = []
    note: str = ""
    metadata: str = ""
    omitted_count: int = 0  # Annotations beyond the limit of a pane.

    @property
    def annotations(self) -> list[Annotation]:
        return [annotation for pane in self.panes for annotation in pane.annotations]

    @property
    def thumbnail_keys(self) -> list[str]:
        keys = [pane.thumbnail for pane in self.panes] + [crop.key for crop in self.crops]
        return keys if self.thumbnail_cost else []


class ClassCurve(msgspec.Struct, omit_defaults=True):
    label_count: int
    conf: float  # The threshold of this run.
    min_score: float  # Detections below it were not collected, so the counts there are too low.
    tp: list[int]  # One count for each of `CurveSet.thresholds`.
    fp: list[int]
    cls: str | None = None


class CurveSet(msgspec.Struct):
    thresholds: list[float]
    classes: list[ClassCurve]  # The first is the overall curve.


class ConfusionMatrix(msgspec.Struct):
    names: list[str]
    counts: list[list[int]]


class Gallery(msgspec.Struct):
    id: str
    type: GalleryType
    evaluation_id: str = ""
    title: str = ""
    groups: list[ObjectGroup] = []
    images: list[AnnotatedImage] = []
    total_image_count: int = 0  # Including those that exceeded the budget.
    is_image_level: bool = False  # Whether it counts images instead of objects.
    curves: CurveSet | None = None
    confusion: ConfusionMatrix | None = None

    def count_objects(self, kind: str) -> int:
        return sum(group.count for group in self.groups if group.kind == kind)

    def list_legend_kinds(self) -> list[str]:
        """Return the kinds of the listed objects, followed by those of the context."""
        drawn_kinds = {annotation.kind for image in self.images for annotation in image.annotations}
        return list(dict.fromkeys([group.kind for group in self.groups] + sorted(drawn_kinds)))


# Earlier galleries get larger budgets and late ones get none, which bounds the report size. An xdist worker sees only
# some galleries. It ranks each one no later than the controller does, so it sends at least what the report will keep.
class Budget(NamedTuple):
    thumbnails: int  # A large thumbnail counts as several.
    annotations: int  # A mask counts as several.


# Gallery type -> {exclusive upper bound of the rank: budget}.
BUDGET_TIERS: dict[GalleryType, dict[int, Budget]] = {
    "gate": {2: Budget(20, 4_000), 4: Budget(8, 2_000), 12: Budget(4, 1_000), 60: Budget(1, 400)},
    "duplicates": {2: Budget(48, 3_000), 8: Budget(4, 400)},
    "images": {1: Budget(90, 40_000), 4: Budget(24, 10_000), 16: Budget(4, 1_500), 100: Budget(0, 100)},
    "condition": {6: Budget(4, 2_000), 30: Budget(1, 400)},
    "changes": {2: Budget(8, 6_000), 12: Budget(1, 400)},
    "labels": {1: Budget(20, 4_000), 4: Budget(1, 400)},
    "slice": {6: Budget(4, 2_000), 18: Budget(1, 400)},
}


def get_budget(gallery_type: GalleryType, rank: int) -> Budget | None:
    return next((budget for end, budget in BUDGET_TIERS[gallery_type].items() if rank < end), None)


def limit_images(images: Iterable[AnnotatedImage], budget: Budget) -> Iterator[AnnotatedImage]:
    """Yield `images` up to the annotation budget. Those beyond the thumbnail budget lose their thumbnails."""
    thumbnail_cost, annotation_cost = 0.0, 0
    for image in images:
        yield image if thumbnail_cost < budget.thumbnails else replace(image, thumbnail_cost=0, crops=[])
        thumbnail_cost += image.thumbnail_cost
        annotation_cost += image.annotation_cost
        if annotation_cost >= budget.annotations:
            return
