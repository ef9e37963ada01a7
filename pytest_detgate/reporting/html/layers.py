"""The objects of a gallery in columns, the priority order of its images, and their conversion to annotations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np

from ...datasets.dataset import Dataset
from ...structures.arrays import NO_INDEX, FloatArray, ImageArray, IndexArray
from ...structures.columns import Detections, Objects
from ...structures.geometry import Geometry
from ...utils.formatting import truncate_text
from ..gallery_schema import TRUE_POSITIVE, AnnotatedImage, Annotation, ConfusionMatrix, CurveSet, ObjectGroup, Pane
from .thumbnails import ThumbnailSource

LEADING_WORST_COUNT = 5  # The number of images that a failure message lists.
TOTAL_WORST_COUNT = 40  # More than the per-image table lists.
# The score of an image for being the first with a cause, with a class, and with a combination of all filter fields.
CAUSE_WEIGHT, CLASS_WEIGHT, GROUP_WEIGHT = 1e6, 1e3, 1.0
MAX_PANE_ANNOTATIONS = 1_500
MAX_PANE_MASKS = 150  # Further masks are drawn as boxes, because each one must be decoded at the full image size.
MAX_MASK_CONTOURS = 3
MAX_METADATA_ITEMS, MAX_METADATA_ITEM_LENGTH = 6, 60
IMAGE_COST, OUTLINE_COST = 3, 4  # Relative to a box annotation.
MASK_PIXELS_PER_COST = 100_000  # Decoding a mask of this size takes as long as creating an annotation.


@dataclass(eq=False)
class Layer:
    """Objects of one kind. `rows` is ascending, and the other arrays have one element for each row."""

    kind: str
    objects: Objects
    rows: IndexArray
    class_names: Sequence[str]
    cause_names: Sequence[str] = ()
    causes: IndexArray | None = None  # Indices into `cause_names`, like `secondary_causes`.
    secondary_causes: IndexArray | None = None
    cell_names: Sequence[str] = ()
    cells: IndexArray | None = None  # Indices into `cell_names`.
    object_ids: IndexArray | None = None
    format_detail: Callable[[int], str] | None = None  # Takes an index into `rows`.

    @cached_property
    def image_indices(self) -> IndexArray:
        return self.objects.image[self.rows]

    @cached_property
    def codes(self) -> IndexArray:
        """A matrix whose columns are the class, the cause, the secondary cause and the cell."""
        missing = np.full(len(self.rows), NO_INDEX)
        columns = self.objects.cls[self.rows], self.causes, self.secondary_causes, self.cells
        return np.column_stack([missing if column is None else column for column in columns])

    @cached_property
    def group_keys(self) -> IndexArray:
        """An integer for each row, which is equal for objects with equal filter fields."""
        codes = self.codes - NO_INDEX
        return np.asarray(np.ravel_multi_index(tuple(codes.T), codes.max(axis=0, initial=0) + 1))

    def count_groups(self) -> list[ObjectGroup]:
        _, first_indices, sizes = np.unique(self.group_keys, return_index=True, return_counts=True)
        groups = zip(self.codes[first_indices].tolist(), sizes.tolist(), strict=True)
        return [ObjectGroup(*self._decode_fields(*codes), count=size) for codes, size in groups]

    def iter_annotations(self, indices: range, is_listed: bool) -> Iterator[Annotation]:
        span = slice(indices.start, indices.stop)
        rows, code_rows = self.rows[span], self.codes[span].tolist()
        boxes = self.objects.boxes[rows].round(1).tolist()
        object_ids = [NO_INDEX] * len(rows) if self.object_ids is None else self.object_ids[span].tolist()
        scores: Sequence[float | None] = [None] * len(rows)
        if isinstance(self.objects, Detections):
            scores = self.objects.score[rows].astype(float).round(3).tolist()
        for index, codes, box, score, object_id in zip(indices, code_rows, boxes, scores, object_ids, strict=True):
            annotation = Annotation(*self._decode_fields(*codes), box=tuple(box), score=score, is_listed=is_listed)
            annotation.object_id = None if object_id == NO_INDEX else object_id
            annotation.detail = self.format_detail(index) if self.format_detail else annotation.cause
            yield annotation

    def _decode_fields(self, cls: int, cause: int, secondary_cause: int, cell: int) -> tuple[str, str, str, str, str]:
        primary = "" if cause == NO_INDEX else self.cause_names[cause]
        secondary = "" if secondary_cause == NO_INDEX else self.cause_names[secondary_cause]
        return self.kind, self.class_names[cls], primary, secondary, "" if cell == NO_INDEX else self.cell_names[cell]


@dataclass(eq=False)
class PaneSpec:
    listed: Sequence[Layer] = ()  # The layers that the gallery counts and filters.
    context: Sequence[Layer] = ()
    title: str = ""
    # If set, the pane shows each image's duplicate: its source, and a map from image index to duplicate index.
    duplicates: tuple[ThumbnailSource, dict[int, int]] | None = None


@dataclass(eq=False)
class GallerySpec:
    source: ThumbnailSource
    geometry: Geometry
    panes: list[PaneSpec]
    failed_images: IndexArray | None = None  # Set for a gate that counts images instead of objects.
    title: str = ""
    notes: dict[int, str] = field(default_factory=dict)  # By image index.
    pinned_images: Sequence[int] = ()  # Images that a table or a message names. They come first.
    curves: CurveSet | None = None
    confusion: ConfusionMatrix | None = None

    @cached_property
    def listed_layers(self) -> list[Layer]:
        return [layer for pane in self.panes for layer in pane.listed if len(layer.rows)]

    def get_pane_images(self, image_index: int) -> list[tuple[ThumbnailSource, int]]:
        return [
            (pane.duplicates[0], pane.duplicates[1][image_index]) if pane.duplicates else (self.source, image_index)
            for pane in self.panes
        ]


def order_images(spec: GallerySpec, max_coverage_count: int) -> list[int]:
    """Return image indices: the worst few, up to `max_coverage_count` for coverage, more of the worst, the rest."""
    error_counts = np.zeros(len(spec.source.dataset), int)
    is_included = np.zeros(len(error_counts), bool)
    if spec.failed_images is not None:
        is_included[spec.failed_images] = True
    for layer in spec.listed_layers:
        is_included[layer.image_indices] = True
        if layer.kind != TRUE_POSITIVE:
            error_counts += np.bincount(layer.image_indices, minlength=len(error_counts))
    error_counts[list(spec.pinned_images)] = error_counts.max() + 1
    worst_first = np.flatnonzero(is_included)[np.argsort(-error_counts[is_included], kind="stable")]
    if not spec.listed_layers:
        return list(worst_first.tolist())
    image_count, image_ranks = len(worst_first), np.zeros(len(error_counts), int)
    image_ranks[worst_first] = np.arange(image_count)
    leading_count = min(LEADING_WORST_COUNT, image_count)
    ranks = [*range(leading_count), *_select_for_coverage(spec, image_ranks, leading_count, max_coverage_count)]
    ranks += [*range(min(TOTAL_WORST_COUNT, image_count)), *_interleave_groups(spec, image_ranks, image_count)]
    return list(worst_first[list(dict.fromkeys(ranks))].tolist())


def _select_for_coverage(spec: GallerySpec, image_ranks: IndexArray, leading_count: int, limit: int) -> Iterator[int]:
    """Yield up to `limit` ranks by greedy weighted set cover of the features that the leading images lack."""
    rank_columns, feature_columns, feature_weights = [], [], list[float]()
    for layer in spec.listed_layers:
        cls, cause, *_ = layer.codes.T
        for column, weight in ((cause, CAUSE_WEIGHT), (cls, CLASS_WEIGHT), (layer.group_keys, GROUP_WEIGHT)):
            values, value_indices = np.unique(column, return_inverse=True)
            rank_columns.append(image_ranks[layer.image_indices])
            feature_columns.append(value_indices + len(feature_weights))
            feature_weights += [weight] * len(values)
    weights = np.array(feature_weights)
    pair_keys = np.unique(np.concatenate(rank_columns) * len(weights) + np.concatenate(feature_columns))
    ranks, features = np.divmod(pair_keys, len(weights))
    covered = features[ranks < leading_count]
    for _ in range(limit):
        weights[covered] = 0
        is_uncovered = weights[features] > 0
        ranks, features = ranks[is_uncovered], features[is_uncovered]
        if not len(ranks):
            return
        best_rank = int(np.bincount(ranks, weights[features]).argmax())
        covered = features[ranks == best_rank]
        yield best_rank


def _interleave_groups(spec: GallerySpec, image_ranks: IndexArray, image_count: int) -> list[int]:
    """Return all ranks, round-robin over the object groups, so that small groups are complete before large ones."""
    first_rounds = np.full(image_count, np.iinfo(int).max)
    for layer in spec.listed_layers:
        pair_keys = np.sort(layer.group_keys * image_count + image_ranks[layer.image_indices])
        groups, ranks = np.divmod(pair_keys, image_count)
        np.minimum.at(first_rounds, ranks, np.arange(len(groups)) - np.searchsorted(groups, groups))
    return list(np.argsort(first_rounds, kind="stable").tolist())


def annotate_image(spec: GallerySpec, image_index: int) -> AnnotatedImage:
    pane_results = (_annotate_pane(pane, image_index, spec.geometry) for pane in spec.panes)
    annotations_by_pane, omitted_counts = zip(*pane_results, strict=True)
    annotations = [annotation for pane_annotations in annotations_by_pane for annotation in pane_annotations]
    pane_images = spec.get_pane_images(image_index)
    panes = [
        Pane(source.get_key(index), *_get_frame_size(source.dataset, index, annotations), pane_annotations, pane.title)
        for pane, pane_annotations, (source, index) in zip(spec.panes, annotations_by_pane, pane_images, strict=True)
    ]
    selected_boxes = (annotation.box for annotation in annotations if annotation.is_selected_by_default)
    crops = spec.source.select_crops(image_index, selected_boxes)
    outline_cost = OUTLINE_COST
    if spec.geometry is Geometry.MASK:
        outline_cost += panes[0].width * panes[0].height // MASK_PIXELS_PER_COST
    metadata = spec.source.dataset.image_metadata.get_row(image_index)
    items = [f"{key}={value}" for key, value in metadata.items() if value is not None and key != "folder"]
    return AnnotatedImage(
        name=spec.source.dataset.image_names[image_index],
        panes=panes,
        annotation_cost=IMAGE_COST + sum(outline_cost if annotation.outline else 1 for annotation in annotations),
        thumbnail_cost=sum(source.estimate_cost(index, len(crops)) for source, index in dict.fromkeys(pane_images)),
        crops=crops,
        note=spec.notes.get(image_index, ""),
        metadata=", ".join(truncate_text(item, MAX_METADATA_ITEM_LENGTH) for item in items[:MAX_METADATA_ITEMS]),
        omitted_count=sum(omitted_counts),
    )


def _annotate_pane(pane: PaneSpec, image_index: int, geometry: Geometry) -> tuple[list[Annotation], int]:
    """Return the annotations, with the listed layers first, and the count of those beyond `MAX_PANE_ANNOTATIONS`."""
    annotations, omitted_count = list[Annotation](), 0
    for layer in (*pane.listed, *pane.context):
        bounds = np.array([image_index, image_index + 1], layer.image_indices.dtype)
        all_indices = range(*layer.image_indices.searchsorted(bounds).tolist())  # Into `layer.rows`.
        indices = all_indices[: MAX_PANE_ANNOTATIONS - len(annotations)]
        omitted_count += len(all_indices) - len(indices)
        if not indices:
            continue
        for index, annotation in zip(indices, layer.iter_annotations(indices, layer in pane.listed), strict=True):
            if geometry is not Geometry.BOX and (geometry is not Geometry.MASK or len(annotations) < MAX_PANE_MASKS):
                annotation.outline = _format_outline(layer.objects, layer.rows[index], geometry)
            annotations.append(annotation)
    return annotations, omitted_count


def _get_frame_size(dataset: Dataset, image_index: int, annotations: list[Annotation]) -> tuple[int, int]:
    """Return the image size. If neither a file nor the labels give it, return the extent of `annotations`."""
    width, height = dataset.sizes[image_index].tolist()
    if width and height:
        return width, height
    right, bottom = (max((annotation.box[index] for annotation in annotations), default=0) for index in (2, 3))
    return max(int(right), 0) + 1, max(int(bottom), 0) + 1


def _format_outline(objects: Objects, row: int, geometry: Geometry) -> str | None:
    """Return the SVG path of one object's shape, or None to draw its box."""
    if objects.shapes is None:
        return None
    shape = objects.shapes[row]
    if geometry is Geometry.OBB:
        return _format_polygon(shape)
    if geometry is Geometry.MASK:
        from ...structures.geometry.masks import decode_mask

        return "".join(map(_format_polygon, _find_contours(decode_mask(shape), objects.boxes[row]))) or None
    x1, y1, x2, y2 = objects.boxes[row]
    visible_keypoints = shape[shape[:, 2] > 0] if shape.shape[1] == 3 else shape
    dots = "".join(f"M{x:.1f} {y:.1f}h.1" for x, y in visible_keypoints[:, :2])
    return _format_polygon(np.array([x1, y1, x2, y1, x2, y2, x1, y2])) + dots


def _find_contours(mask: ImageArray, box: FloatArray) -> list[IndexArray]:
    """Return the largest outer contours of `mask` inside `box`, simplified."""
    x1, y1, x2, y2 = np.maximum(box, 0).astype(int).tolist()
    crop = np.ascontiguousarray(mask[y1:y2, x1:x2])
    if not crop.size:
        return []
    contours = cv2.findContours(crop, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=(x1, y1))[0]
    largest = sorted(contours, key=cv2.contourArea, reverse=True)[:MAX_MASK_CONTOURS]
    return [cv2.approxPolyDP(contour, cv2.arcLength(contour, True) / 200, True) for contour in largest]


def _format_polygon(points: FloatArray | IndexArray) -> str:
    return "M" + " ".join(f"{value:g}" for value in points.ravel().round(1).tolist()) + "Z"
