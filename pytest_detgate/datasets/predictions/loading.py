"""Selection of the reader for detgate_predictions."""

import dataclasses
from pathlib import Path

import msgspec
import numpy as np

from ...errors import DetgateError
from ...metrics.score_threshold import estimate_score_threshold
from ...settings import Settings
from ...structures.arrays import NO_INDEX
from ...structures.geometry import Geometry
from ...structures.predictions import Predictions
from ..dataset import Dataset
from ..files import require_path
from ..formats.parsed_dataset import BoxFormat


def load_predictions(path: Path, dataset: Dataset, settings: Settings) -> Predictions:
    """Read the COCO results file or `save_txt` directory at `path`, and assign its detections to `dataset`."""
    if dataset.parent:
        parent, image_indices = dataset.parent
        predictions, new_indices = load_predictions(path, parent, settings), np.full(len(parent), NO_INDEX, np.int32)
        new_indices[image_indices] = np.arange(len(image_indices))
        detections = dataclasses.replace(predictions.detections, image=new_indices[predictions.detections.image])
        return predictions._replace(detections=detections.take(detections.image >= 0).sort_by_image())
    require_path(path, "predictions file", "detgate_predictions")
    geometry = settings.geometry or Geometry.BOX
    if path.is_dir():
        from .save_txt import read_save_txt

        predictions = read_save_txt(path, dataset, geometry)
    elif path.suffix.lower() == ".json":
        from .coco_results import read_coco_results

        predictions = read_coco_results(path, dataset, geometry, settings.class_map)
    else:
        raise DetgateError(f"{path} is neither COCO results JSON nor a save_txt directory. Check detgate_predictions.")
    if dataset.source.is_file() and path.samefile(dataset.source):
        raise DetgateError(f"{path} is both the labels and the predictions. Set detgate_data to the ground truth.")
    notes, scores = list(predictions.info.notes), predictions.detections.score
    if not len(scores):
        notes.append(f"{path.name} contains no detections.")
    # A subset has fewer scores to estimate from, so it keeps the threshold of the whole file.
    info = msgspec.structs.replace(predictions.info, notes=tuple(notes), own_threshold=estimate_score_threshold(scores))
    return predictions._replace(info=info)


def get_prediction_box_format(path: Path) -> BoxFormat:
    return BoxFormat.CXCYWH if path.is_dir() else BoxFormat.XYWH
