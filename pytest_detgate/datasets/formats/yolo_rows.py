"""Parsing of the rows in YOLO text files, which store labels and `save_txt` predictions."""

import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...errors import DetgateError, raise_if_any
from ...structures.arrays import BoolArray, FloatArray, IndexArray
from ...structures.columns import Labels
from ..files import MAX_CLASSES, read_lines
from .parsed_dataset import MAX_BOXES_PER_IMAGE, Polygons

type YoloRow = tuple[float, ...]
type KeypointShape = tuple[int, int]  # `kpt_shape`: the keypoint count, and the number of values for each keypoint.

# How far normalized coordinates may be outside 0 to 1.
BOX_TOLERANCE = 0.01  # The same as in Ultralytics.
VERTEX_TOLERANCE = 0.5  # Rotated boxes and polygons at the edge of a tile extend far outside it.
SAMPLED_ROW_COUNT = 200
MAX_KEYPOINTS = 500
_ROW_HINT = "A row is `class x_center y_center width height`, normalized to 0..1, or a polygon or a pose."


class LabelRowParser:
    """A parser for the label files of one split. It keeps polygons and keypoints normalized until they are needed."""

    def __init__(self, class_count: int | None, kpt_shape: KeypointShape | None, image_sizes: IndexArray) -> None:
        self._class_count, self._kpt_shape, self._image_sizes = class_count, kpt_shape, image_sizes
        self._image_indices: list[int] = []
        self._boxes: list[YoloRow] = []
        # Both are keyed by label index. An array needs a quarter of the memory of a tuple of floats.
        self._polygons: dict[int, array[float]] = {}
        self._keypoints: dict[int, YoloRow] = {}

    def read_labels(self, label_files: Sequence[str | None]) -> Labels:
        """Parse `label_files`, which has one entry for each image. Duplicate rows in a file are skipped."""
        problems: list[str] = []
        for image_index, path in enumerate(label_files):
            seen_rows = set()
            for line_number, row in iter_rows(path, problems) if path else ():
                key = array("d", row).tobytes()
                if key not in seen_rows:
                    seen_rows.add(key)
                    if problem := check_class_id(row[0], self._class_count) or self._add_row(image_index, row):
                        problems.append(f"{path}:{line_number}: {problem}")
        raise_if_any(problems, "Some label rows are invalid", f"{_ROW_HINT} Every class needs an entry in `names`.")
        table = np.array(self._boxes).reshape(-1, 5)
        boxes = convert_to_pixel_boxes(table[:, 1:], self._image_sizes[self._image_indices])
        labels = Labels.from_boxes(self._image_indices, table[:, 0], boxes)
        return replace(labels, area=np.full(len(labels), np.nan))

    def check_for_poses(self, source: Path, is_pose: bool | None) -> int:
        """Raise if the polygons are evidently poses. Return their keypoint count if they could be poses, else 0."""
        lengths = set(map(len, self._polygons.values()))
        if len(lengths) != 1 or is_pose is False:
            return 0
        kpt_shape = infer_kpt_shape(list(self._polygons.values()))
        extra_count = lengths.pop() - 4
        if any(len(values) == extra_count for values in self._keypoints.values()):  # Other rows have visibility flags.
            kpt_shape = extra_count // 3, 3
        if kpt_shape or is_pose:
            raise create_kpt_shape_error(source, kpt_shape or (extra_count // 2, 2))
        return extra_count // 2

    def load_segmentations(self) -> list[Polygons | None]:
        return [[polygon] if polygon else None for polygon in self._scale_points(self._polygons, 2)]

    def load_keypoints(self) -> list[list[float] | None]:
        return self._scale_points(self._keypoints, 3)

    def _scale_points(self, rows: Mapping[int, Sequence[float]], dimensions: int) -> list[list[float] | None]:
        scaled: list[list[float] | None] = [None] * len(self._boxes)
        for index, values in rows.items():
            scale = [*self._image_sizes[self._image_indices[index]], 1][:dimensions]
            scaled[index] = (np.reshape(values, (-1, dimensions)) * scale).ravel().tolist()
        return scaled

    def _add_row(self, image_index: int, row: YoloRow) -> str | None:
        """Store `row`, and return a description of its problem, if it has one."""
        if len(row) > 5 and (keypoints := self._parse_keypoints(row[5:])):
            self._keypoints[len(self._boxes)], row = keypoints, row[:5]
            if (max_coordinate := max(keypoints[::3] + keypoints[1::3])) > 2 * (1 + VERTEX_TOLERANCE):
                return check_normalized((max_coordinate,), VERTEX_TOLERANCE)
        if len(row) == 5:
            is_negative = min(row[3:]) < 0
            problem = "the width or height is negative" if is_negative else check_normalized(row[1:], BOX_TOLERANCE)
        elif is_polygon(row[1:]) and not self._kpt_shape:
            problem = check_normalized(row[1:], VERTEX_TOLERANCE)
            self._polygons[len(self._boxes)] = array("d", row[1:])
            row = (row[0], *compute_polygon_box(row[1:]))
        else:
            hint = ", as in predictions with a score" if len(row) == 6 else ""
            alternative = f"a pose with kpt_shape {list(self._kpt_shape)}" if self._kpt_shape else "a polygon"
            return f"{len(row)} values{hint}, which is not a box or {alternative}"
        self._image_indices.append(image_index)
        self._boxes.append(row)
        return problem

    def _parse_keypoints(self, values: YoloRow) -> YoloRow | None:
        """Return the `values` that follow a box as x, y, visibility triples, or None if they are not keypoints."""
        if self._kpt_shape is None:
            flags = set(values[2::3])
            has_flags = len(values) % 3 == 0 and flags <= {0, 1, 2}
            could_be_polygon = len(values) % 2 == 0 and 2 not in flags and any(values)
            return values if has_flags and not could_be_polygon else None
        if len(values) != math.prod(self._kpt_shape):
            return None
        if self._kpt_shape[1] == 3:
            return values
        points = zip(values[::2], values[1::2], strict=True)
        return tuple(value for x, y in points for value in (x, y, float(min(x, y) >= 0 and max(x, y) > 0)))


def iter_rows(path: str, problems: list[str]) -> Iterator[tuple[int, YoloRow]]:
    """Yield the line number and values of each row in `path`. Append a message to `problems` for each invalid line."""
    for line_number, line in enumerate(read_lines(path, MAX_BOXES_PER_IMAGE), 1):
        try:
            row = tuple(map(float, line.split()))
        except ValueError:
            row = (math.nan,)
        if not math.isfinite(sum(row)):
            if not line.lstrip().startswith("#"):
                problems.append(f"{path}:{line_number}: not a row of numbers{_get_hint(line)}: {line.strip()[:40]!r}")
        elif row:
            yield line_number, row


def check_class_id(value: float, class_count: int | None) -> str | None:
    """Return a description of the problem if `value` is not a valid class id."""
    if value < 0 or not value.is_integer():
        return f"the class id {value:g} is not a non-negative integer"
    if value >= (class_count or MAX_CLASSES):
        return f"the class id {value:g} is not declared (valid ids: 0 to {(class_count or MAX_CLASSES) - 1})"
    return None


def check_normalized(values: YoloRow, tolerance: float) -> str | None:
    """Return a description of the problem if any of `values` is more than `tolerance` outside 0 to 1."""
    max_value = max(values)
    if max_value > 1 + VERTEX_TOLERANCE:
        return f"{max_value:g} looks like a pixel coordinate; divide by the image's width and height"
    if max_value > 1 + tolerance or min(values) < -tolerance:
        return f"{max_value if max_value > 1 + tolerance else min(values):g} is outside 0 to 1"
    return None


def is_polygon(values: YoloRow) -> bool:
    return len(values) >= 6 and len(values) % 2 == 0


def compute_polygon_box(polygon: YoloRow) -> YoloRow:
    (x1, x2), (y1, y2) = ((min(values), max(values)) for values in (polygon[::2], polygon[1::2]))
    return (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1


def convert_to_pixel_boxes(cxcywh: FloatArray, sizes: IndexArray) -> FloatArray:
    """Convert normalized `cxcywh` boxes to pixel xyxy. `sizes` has the image size of each box."""
    center, half_size = cxcywh[:, :2], cxcywh[:, 2:] / 2
    return np.hstack([(center - half_size) * sizes, (center + half_size) * sizes])


def create_kpt_shape_error(source: Path, kpt_shape: KeypointShape) -> DetgateError:
    location = source if source.is_file() else f"a data.yaml in {source}"
    problem = f"The label rows could be polygons, or boxes with {kpt_shape[0]} keypoints."
    hint = f"If they are poses, add `kpt_shape: {list(kpt_shape)}` to {location}."
    return DetgateError(f"{problem} {hint} If they are polygons, add `task: segment`.")


def infer_kpt_shape(rows: Sequence[Sequence[float]]) -> KeypointShape | None:
    """Return the `kpt_shape` of `rows`, without their class id, if they fit poses and not polygons of that length."""
    if len(set(map(len, rows))) != 1 or not 4 < len(rows[0]) <= 4 + 3 * MAX_KEYPOINTS:
        return None
    table = np.array(rows[:: max(len(rows) // SAMPLED_ROW_COUNT, 1)])
    center, size, extra_values = table[:, None, :2], table[:, None, 2:4], table[:, 4:]
    if (np.abs(center - 0.5) + size / 2 > 0.55).any(axis=2).mean() > 0.1:
        return None  # The first four values are not a box inside the image.
    if table.shape[1] == 8 and np.allclose(table[:, 0:2] + table[:, 4:6], table[:, 2:4] + table[:, 6:8], 0, 0.01):
        return None  # The diagonals bisect each other, so these are the corners of rotated boxes.

    def is_in_box(points: FloatArray) -> BoolArray:
        return np.asarray((np.abs(points - center) <= 0.55 * size + 0.005).all(axis=2))

    for dimensions in (3, 2):
        if extra_values.shape[1] % dimensions:
            continue
        points = extra_values.reshape(len(table), -1, dimensions)
        is_hidden = (points[..., :2] <= 0).all(axis=2)
        is_inside = is_in_box(points[..., :2]) | is_hidden
        if is_inside.mean() < 0.85:
            continue
        has_flags = dimensions == 3 and len(table) > 1 and np.isin(points[..., 2], (0, 1)).all()
        if has_flags or table.shape[1] % 2:  # A polygon has an even number of values.
            return points.shape[1], dimensions
        # Read as the second vertex of a polygon, the width and height would be far from all other vertices.
        has_outlier = ~is_in_box(size)[:, 0] & is_inside.all(axis=1)
        is_inconclusive = table.shape[1] == 6 and len(table) < 3  # Every thin triangle has such an outlier.
        is_self_intersecting = _is_self_intersecting(table.reshape(len(table), -1, 2))
        is_invalid_polygon = has_outlier | (is_hidden.sum(axis=1) > 2) | is_self_intersecting
        if not is_inconclusive and is_invalid_polygon.mean() >= 0.5:
            return points.shape[1], dimensions
    return None


def _get_hint(line: str) -> str:
    words = line.split()
    if "," in line:
        return " (separate values with spaces, and write decimals with a point)"
    if len(words) in (15, 16) and words[0][0].isalpha():
        return " (it looks like KITTI; load that with Dataset.from_samples)"
    if len(words) in (9, 10) and words[8][0].isalpha():
        return " (it looks like DOTA's original format, which Ultralytics can convert)"
    return " (the class must be an index, not a name)" if words[0][0].isalpha() else ""


def _is_self_intersecting(polygons: FloatArray) -> BoolArray:
    if polygons.shape[1] <= 4:  # Tools write the four corners of a rotated box in any order.
        return np.zeros(len(polygons), bool)
    vertices = (polygons[..., 0] + 1j * polygons[..., 1])[:, :40]
    starts, ends = vertices[:, :-1], vertices[:, 1:]
    directions = (ends - starts)[:, :, None].conj()
    cross_products = [(directions * (points[:, None] - starts[:, :, None])).imag for points in (starts, ends)]
    # True at [polygon, i, j] if the endpoints of edge j are on opposite sides of the line through edge i.
    is_straddled = cross_products[0] * cross_products[1] < -1e-12
    return np.asarray((is_straddled & is_straddled.transpose(0, 2, 1)).any(axis=(1, 2)))
