"""The result of every reader, and the validation that applies to all formats."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import DetgateError, raise_if_any
from ...structures.arrays import BoolArray, FloatArray, IndexArray, compute_box_areas
from ...structures.columns import Detections, Labels
from ...utils.formatting import format_count, format_list
from ..images import ImageSource

MAX_BOXES_PER_IMAGE = 100_000
MAX_COORDINATE = 1e9  # In pixels.
SAMPLED_IMAGE_COUNT = 40
MAX_SAMPLED_LABELS = 20  # For each image.
MAX_SAMPLED_DETECTIONS = 1000  # For each image.
MIN_BOXES_FOR_ERROR = 3  # Fewer boxes can fit another format by chance.
_NORMALIZED = "fractions of the image (normalized to 0..1)"
_IMAGE_SIZE_BY_UNIT = {_NORMALIZED: 1, "percent of the image": 100, "thousandths of the image": 1000}


class BoxFormat(StrEnum):
    """An order of box coordinates. The value is its description in messages."""

    XYXY = "xyxy (x1, y1, x2, y2)"
    XYWH = "xywh (x, y, width, height)"
    CXCYWH = "cxcywh (x_center, y_center, width, height)"
    YXYX = "yxyx (y1, x1, y2, x2)"


class CroppedMask(NamedTuple):
    """A mask that is stored for its bounding box only. It is decoded only if masks are evaluated."""

    left: int
    top: int
    decode: Callable[[], BoolArray]


type Polygons = list[list[float]]  # Each polygon is a flat list of x, y values.
type Segmentation = Polygons | dict[str, object] | CroppedMask  # The dict is a COCO RLE.
type MetadataRows = Sequence[Mapping[str, object] | None]  # One row for each image, or for each label.


@dataclass(eq=False, repr=False, kw_only=True)
class ParsedDataset:
    names: list[str]
    source: Path
    split: str
    image_names: list[str]
    paths: Sequence[str | None]
    known_sizes: IndexArray  # Width and height; 0 if the image has no file and the labels declare no size.
    labels: Labels  # `area` is NaN where it depends on the geometry.
    in_memory_images: Sequence[ImageSource | None] = ()  # Empty unless some image is an array or a callable.
    # The loaders are called on demand. Each returns one entry for each label or image, with None for no value.
    load_segmentations: Callable[[], Sequence[Segmentation | None]] | None = None
    load_keypoints: Callable[[], Sequence[Sequence[float] | None]] | None = None  # Flat x, y, visibility values.
    load_label_attributes: Callable[[], MetadataRows] | None = None
    load_image_metadata: Callable[[], MetadataRows] | None = None
    load_csv_metadata: Callable[[], MetadataRows] | None = None  # From detgate_metadata.
    keypoint_sigmas: tuple[float, ...] | None = None
    box_format: BoxFormat = BoxFormat.XYXY  # The format in `source`. `labels.boxes` is always xyxy.
    possible_keypoint_count: int = 0  # Nonzero if YOLO rows were parsed as polygons, but could also be poses.
    has_class_names: bool = True  # False if `names` are only the class indices as strings.
    unlabeled_reason: str = ""  # If no labels were found, a message that lists the directories searched.
    expects_labels: bool = False  # No labels were found, although the layout indicates that some should exist.
    training_image_count: int = 0  # The number of images that the training split of `source` also contains.
    image_ids: Sequence[int | str] = ()  # COCO's ids, which results files refer to.
    category_ids: Sequence[int | str] = ()
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        # File names can contain lone surrogates, which reports cannot encode.
        self.image_names = [name.encode(errors="backslashreplace").decode() for name in self.image_names]

    def validate(self) -> None:
        if not self.image_names:
            raise DetgateError(f'{self.source} has no images in "{self.split}". Check detgate_data and detgate_split.')
        repeated_names = [name for name, count in Counter(self.image_names).items() if count > 1]
        raise_if_any(repeated_names, f"{self.source} lists some images twice", "Merge the entries, or rename them.")
        box_counts = np.bincount(self.labels.image, minlength=1)
        if box_counts.max() > MAX_BOXES_PER_IMAGE:
            raise create_box_limit_error(f"{self.image_names[box_counts.argmax()]} in {self.source}")
        if self.box_format is BoxFormat.CXCYWH:  # YOLO rows are validated individually.
            return
        _validate_not_normalized(self.labels, self.known_sizes, f"The boxes in {self.source}")
        boxes, sizes = self.labels.boxes, self.known_sizes[self.labels.image]
        if self.box_format is BoxFormat.XYWH and sizes.all():
            outside_count, extents = int((boxes[:, 2:] > 1.05 * sizes).any(axis=1).sum()), boxes[:, 2:] - boxes[:, :2]
            if outside_count >= MIN_BOXES_FOR_ERROR and ((boxes[:, :2] <= extents) & (extents <= 1.01 * sizes)).all():
                problem = f"{outside_count:,} boxes in {self.source} extend outside their image"
                raise DetgateError(f"{problem}, and all would fit as {BoxFormat.XYXY}. Convert to {BoxFormat.XYWH}.")


def describe_unpaired_files(background_count: int, orphan_label_files: Sequence[str]) -> list[str]:
    notes = []
    if background_count:
        notes.append(f"Treated {format_count(background_count, 'image')} without a label file as background.")
    if orphan_label_files:
        file_count = format_count(len(orphan_label_files), "label file")
        notes.append(f"Skipped {file_count} with no image: {format_list(orphan_label_files, 3)}.")
    return notes


def create_box_limit_error(location: str) -> DetgateError:
    return DetgateError(f"{location} exceeds the limit of {MAX_BOXES_PER_IMAGE:,} boxes in one image. Tile the image.")


def check_box_formats(
    labels: Labels, label_format: BoxFormat, detections: Detections, detection_format: BoxFormat, sizes: IndexArray
) -> list[str]:
    """Raise if either side would match far better in another format, or return a note if too few boxes show it."""
    _validate_not_normalized(detections, sizes, "The detections' boxes")
    label_rows, detection_rows = _sample_pairs(labels, detections)
    label_boxes, detection_boxes = labels.boxes[label_rows], detections.boxes[detection_rows]

    def count_matched_labels(first: FloatArray, second: FloatArray, min_iou: float = 0.7) -> int:
        sides = (np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])).clip(0)
        intersection = sides[:, 0] * sides[:, 1]
        union = compute_box_areas(first) + compute_box_areas(second) - intersection
        return len(set(label_rows[(intersection > 0) & (intersection >= min_iou * union)].tolist()))

    max_count = min(len(set(label_rows.tolist())), len(set(detection_rows.tolist())))
    matched_count = count_matched_labels(label_boxes, detection_boxes, 0.5)
    if not max_count or 3 * matched_count > max_count:
        return []
    sizes, alternatives = sizes[labels.image[label_rows]], []
    for description, boxes in _iter_alternatives(detection_boxes, detection_format, sizes):
        alternatives.append((count_matched_labels(label_boxes, boxes), "detections", description))
    for description, boxes in _iter_alternatives(label_boxes, label_format, sizes):
        alternatives.append((count_matched_labels(boxes, detection_boxes), "labels", description))
    best_count = max(count for count, _, _ in alternatives)
    if best_count < max(3 * matched_count, max_count / 2):
        return []
    # If converting one side fits, the inverse conversion of the other side often fits too, so report both.
    explanations: dict[str, str] = {}
    for count, side, description in alternatives:
        if count >= 0.9 * best_count:
            explanations.setdefault(side, f"the {side} are {description}")
    problem = f"Only {matched_count} of {max_count} sampled boxes match a label, but {best_count} would"
    message = f"{problem} if {', or if '.join(explanations.values())}. Convert them to the expected format."
    if best_count >= MIN_BOXES_FOR_ERROR:
        raise DetgateError(message)
    return [message]


def _validate_not_normalized(objects: Labels | Detections, image_sizes: IndexArray, subject: str) -> None:
    boxes = objects.boxes
    if not len(boxes) or boxes[:100].max() > 2 or boxes.max() > 2 or (boxes == boxes.round()).all():
        return
    max_side = image_sizes[objects.image].max()
    if max_side == 0 or max_side > 8:  # 0 is an unknown size.
        hint = "Multiply them by the image's width and height."
        raise DetgateError(f"{subject} have no coordinate above 2, so they appear to be {_NORMALIZED}. {hint}")


def _sample_pairs(labels: Labels, detections: Detections) -> tuple[IndexArray, IndexArray]:
    """Return rows that pair labels with the highest-scoring detections of their image, regardless of class."""
    images = np.flatnonzero(np.bincount(labels.image))
    label_parts, detection_parts = [np.zeros(0, int)], [np.zeros(0, int)]
    for image in images[:: max(len(images) // SAMPLED_IMAGE_COUNT, 1)].tolist():
        label_slice, detection_slice = labels.get_image_rows(image), detections.get_image_rows(image)
        detection_count = min(2 * (label_slice.stop - label_slice.start), MAX_SAMPLED_DETECTIONS)
        detection_rows = detection_slice.start + np.argsort(-detections.score[detection_slice])[:detection_count]
        label_rows = np.arange(label_slice.start, label_slice.stop)[:MAX_SAMPLED_LABELS]
        label_parts.append(np.repeat(label_rows, len(detection_rows)))
        detection_parts.append(np.tile(detection_rows, len(label_rows)))
    return np.concatenate(label_parts), np.concatenate(detection_parts)


def _iter_alternatives(boxes: FloatArray, box_format: BoxFormat, sizes: IndexArray) -> Iterator[tuple[str, FloatArray]]:
    """Yield a description and the xyxy boxes for every other format and unit that `boxes` could have been in."""
    values, top_left, extents = boxes, boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
    if box_format is not BoxFormat.XYXY:  # Recover the values in the source.
        values = np.hstack([top_left if box_format is BoxFormat.XYWH else top_left + extents / 2, extents])
    position, size = values[:, :2], values[:, 2:]
    xyxy_by_format = {
        BoxFormat.XYXY: values,
        BoxFormat.XYWH: np.hstack([position, position + size]),
        BoxFormat.CXCYWH: np.hstack([position - size / 2, position + size / 2]),
        BoxFormat.YXYX: values[:, [1, 0, 3, 2]],
    }
    for other_format, xyxy in xyxy_by_format.items():
        if other_format is not box_format:
            yield f"{other_format} and not {box_format}", xyxy
        for unit, image_size in _IMAGE_SIZE_BY_UNIT.items():
            if box_format is not BoxFormat.CXCYWH and values.max() <= 1.05 * image_size:
                yield f"{other_format} in {unit} and not {box_format}", xyxy * np.tile(sizes, 2) / image_size
