"""The reader for a directory written by `save_txt=True save_conf=True`. An image without a file has no detections."""

import os
from pathlib import Path

import numpy as np

from ...errors import DetgateError, raise_if_any
from ...structures.arrays import FloatArray, IndexArray, ShapeArray, to_object_array
from ...structures.columns import Detections
from ...structures.geometry import Geometry
from ...structures.geometry.shapes import get_shape_codec
from ...structures.predictions import DetectorInfo, Predictions
from ...utils.formatting import format_count
from ..dataset import Dataset
from ..discovery import find_class_names, is_class_file, read_class_names
from ..files import walk_files
from ..formats import yolo_rows
from ..formats.yolo_rows import YoloRow, check_class_id, check_normalized, infer_kpt_shape
from ..image_index import ImageIndex
from ..label_geometry import validate_keypoints_declared

_ROW_HINT = "A row is `class x_center y_center width height score`. Write them with save_txt=True save_conf=True."


def read_save_txt(directory: Path, dataset: Dataset, geometry: Geometry) -> Predictions:
    root = directory / "labels" if (directory / "labels").is_dir() else directory
    names = find_class_names(dict.fromkeys([root, directory]))
    problems: list[str] = []
    image_indices, locations, rows = [], [], []
    for image_index, path in sorted(_find_prediction_files(root, dataset).items()):
        if not dataset.sizes[image_index].all():
            problems.append(f"{path}: the size of its image is unknown; set detgate_images")
        for line_number, row in yolo_rows.iter_rows(path, problems):
            image_indices.append(image_index)
            locations.append(f"{path}:{line_number}")
            rows.append(row)
    keypoint_count = _infer_keypoint_count(directory, rows, dataset)
    box_rows, shape_rows = [], []
    for location, row in zip(locations, rows, strict=True):
        try:
            box, shape = _parse_row(row, keypoint_count, geometry, len(names) if names else None)
        except ValueError as error:
            problems.append(f"{location}: {error}")
            continue
        box_rows.append((row[0], *box, row[-1]))
        shape_rows.append(shape)
    raise_if_any(problems, "Some prediction rows are invalid", _ROW_HINT)
    table, sizes = np.array(box_rows).reshape(-1, 6), dataset.sizes[image_indices]
    if not any(shape_rows):
        _validate_column_order(directory, table)
    class_ids, codes = np.unique(table[:, 0].astype(int), return_inverse=True)
    boxes = yolo_rows.convert_to_pixel_boxes(table[:, 1:5], sizes)
    detections = Detections.from_boxes(image_indices, table[:, 0] if names else codes, table[:, 5], boxes)
    if geometry is not Geometry.BOX and rows:
        shapes = _scale_shapes(shape_rows, sizes, geometry, keypoint_count)
        detections = get_shape_codec(geometry).attach(detections, shapes)

    notes = [] if names else ["save_txt files have no class names, so their ids were read as the dataset's indices."]
    if repeat_count := len(rows) - len(set(zip(image_indices, rows, strict=True))):
        hint = "save_txt appends to existing files, so save each run to a new directory."
        notes.append(f"Counted {format_count(repeat_count, 'duplicate row')} in {directory.name} as detections. {hint}")
    info = DetectorInfo(geometry=geometry, names=names, engine="predictions", notes=tuple(notes))
    return Predictions(detections, list(names) if names else class_ids.tolist(), info)


def _find_prediction_files(root: Path, dataset: Dataset) -> dict[int, str]:
    image_index = ImageIndex(dataset.image_names, dataset.paths)
    files, unmatched_files = dict[int, str](), []
    for path in walk_files(root):
        if not path.lower().endswith(".txt") or (is_class_file(path) and read_class_names(Path(path))):
            continue
        index = image_index.find(os.path.relpath(path, root)[:-4])
        if index < 0:
            unmatched_files.append(path)
        elif files.setdefault(index, path) != path:
            hint = "Set detgate_predictions to the directory of one run."
            raise DetgateError(f"{files[index]} and {path} match the same image. {hint}")
    raise_if_any(unmatched_files, "Some prediction files match no image", image_index.hint)
    if not files:
        raise DetgateError(f"{root} contains no .txt predictions. {_ROW_HINT}")
    return files


def _infer_keypoint_count(directory: Path, rows: list[YoloRow], dataset: Dataset) -> int:
    """Return the keypoint count to parse `rows` with: that of the labels, unless `rows` evidently have another."""
    lengths, point_count = set(map(len, rows)), dataset.keypoint_count
    pose_lengths = (5 + 2 * point_count, 5 + 3 * point_count)  # Without a score.
    if len(lengths) != 1 or lengths <= {5, 6} or len(rows[0]) - 1 in pose_lengths:
        return point_count
    # A rotated box without a score has the same length as a box with one keypoint and a score.
    kpt_shape = None if len(rows[0]) == 9 else infer_kpt_shape([row[1:-1] for row in rows])
    if len(rows[0]) in pose_lengths or (not kpt_shape and infer_kpt_shape([row[1:] for row in rows])):
        raise DetgateError(f"The rows in {directory} are poses that end in a keypoint, and have no score. {_ROW_HINT}")
    if kpt_shape:
        validate_keypoints_declared(dataset)
    return kpt_shape[0] if kpt_shape else point_count


def _parse_row(row: YoloRow, point_count: int, geometry: Geometry, class_count: int | None) -> tuple[YoloRow, YoloRow]:
    """Return the box of `row`, and its polygon or its `point_count` keypoints. Raise ValueError if it is invalid."""
    values = row[1:-1]
    if len(values) - 4 in (0, 2 * point_count, 3 * point_count):
        box, shape = values[:4], values[4:]
        row_geometry = Geometry.KEYPOINTS if shape else Geometry.BOX
    elif yolo_rows.is_polygon(values):
        box, shape = yolo_rows.compute_polygon_box(values), values
        row_geometry = Geometry.OBB if len(values) == 8 and geometry is Geometry.OBB else Geometry.MASK
    else:
        ends_in_track_id = len(row) > 6 and row[-1].is_integer() and row[-1] >= 1
        raise ValueError(f"{len(row)} values, so it has no score" + (" or has a track id" if ends_in_track_id else ""))
    if geometry not in (Geometry.BOX, row_geometry):
        raise ValueError(f"it has no {geometry} (to evaluate boxes, set detgate_geometry=box)")
    if not 0 <= row[-1] <= 1 or min(box[2:]) < 0:
        raise ValueError(f"the score {row[-1]:g} is outside 0 to 1, or the width or height is negative")
    if problem := check_class_id(row[0], class_count) or check_normalized(box, yolo_rows.VERTEX_TOLERANCE):
        raise ValueError(problem)
    return box, shape


def _validate_column_order(directory: Path, table: FloatArray) -> None:
    """Raise if the rows of `table` are evidently `class score x y w h`, as some other tools write them."""
    cxcywh = np.stack([table[:, 1:5], table[:, 2:6]])  # As read, and shifted by one column.
    is_outside = np.abs(cxcywh[..., :2] - 0.5) + cxcywh[..., 2:] / 2 > 0.5 + yolo_rows.BOX_TOLERANCE
    outside_count, shifted_outside_count = is_outside.any(axis=2).sum(axis=1).tolist()
    if outside_count > max(2 * shifted_outside_count, len(table) // 10):
        raise DetgateError(
            f"{directory}: {outside_count} of {len(table)} boxes extend outside their image, and would fit if the "
            f"score were in the second column, so this is not save_txt output. Move the score to the end. {_ROW_HINT}"
        )


def _scale_shapes(rows: list[YoloRow], sizes: IndexArray, geometry: Geometry, keypoint_count: int) -> ShapeArray:
    if geometry is Geometry.MASK:
        from ...structures.geometry.masks import encode_segmentation

        polygons = ([(np.reshape(row, (-1, 2)) * size).ravel().tolist()] for row, size in zip(rows, sizes, strict=True))
        widths, heights = sizes.T.tolist()
        return to_object_array(list(map(encode_segmentation, polygons, heights, widths, strict=True)))
    # `_parse_row` has checked the length of each row.
    point_count = 4 if geometry is Geometry.OBB else keypoint_count
    return np.asarray(np.array([np.reshape(row, (point_count, -1))[:, :2] for row in rows]) * sizes[:, None])
