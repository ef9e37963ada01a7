"""The evaluation of one model on one dataset, built from its predictions."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from ..conditions import Condition
from ..datasets.dataset import Dataset
from ..datasets.formats.parsed_dataset import BoxFormat, check_box_formats
from ..datasets.label_geometry import validate_keypoints_declared
from ..datasets.predictions.loading import get_prediction_box_format
from ..errors import DetgateError, format_suggestion
from ..inference.adapters import convert_output, wrap_user_errors
from ..inference.backend import Detector
from ..metrics.counts import OperatingPoint
from ..metrics.match_table import MatchTable
from ..metrics.score_threshold import estimate_score_threshold
from ..metrics.view import MetricView, ReportInfo
from ..structures.arrays import find_run_starts
from ..structures.columns import Detections, Labels
from ..structures.geometry import Geometry
from ..structures.geometry.shapes import create_similarity
from ..structures.geometry.similarity import Similarity
from ..structures.predictions import MIN_SCORE, DetectorInfo, Predictions, concatenate_images
from ..utils.formatting import escape_control_characters, format_count, format_list, quote
from .class_mapping import ClassMap, ClassMapping
from .resolved_model import ResolvedModel
from .setting_audit import find_ignored_settings

type _Row = tuple[str, float, object]


@dataclass(frozen=True, eq=False)
class Evaluation:
    view: MetricView
    model: ResolvedModel
    dataset: Dataset
    detector: Detector | None  # None for saved predictions.
    condition: Condition | None
    predictions: Predictions  # After the model's postprocess, if it has one.
    class_mapping: ClassMapping
    clean: Evaluation | None  # The same evaluation without the condition.


@dataclass
class EvaluationBuilder:
    model: ResolvedModel
    dataset: Dataset
    detector: Detector | None
    condition: Condition | None
    get_labels: Callable[[Geometry], Labels]

    def __post_init__(self) -> None:
        self._settings = self.model.settings

    def validate(self, info: DetectorInfo) -> None:
        """Raise before inference if the model that `info` describes is incompatible with the dataset."""
        mapping = self._map_classes(list(info.names or []), info)
        if info.names or self.dataset.has_class_names:
            self._create_operating_point(mapping)
        self._create_similarity(info)

    def build(self, raw: Predictions, clean: Evaluation | None) -> Evaluation:
        model, dataset, notes = self.model, self.dataset, [*self.dataset.notes, *raw.info.notes]
        threshold = self._resolve_own_threshold(raw, clean)
        # A postprocess may lower scores, so a higher conf would hide some of its errors.
        if self._settings.is_conf_default and threshold > self._settings.conf and not model.postprocess:
            if not (raw.detections.score > threshold).all():  # Raising conf must not drop any detection either.
                threshold = round(threshold - MIN_SCORE, 3)
            self._settings = self._settings.replace({"conf": threshold})
            notes.append(f"No conf is set, so the detections are evaluated at their own minimum score, {threshold:g}.")
        predictions, mapping, min_conf = raw, self._map_classes(raw.classes, raw.info), self._settings.min_conf
        info = self._create_report_info(raw, mapping, threshold)
        info.validate_conf(min_conf, info.min_score)
        if model.postprocess:
            predictions, mapping = self._apply_postprocess(raw, mapping)
            hint = "Its postprocess receives no lower scores. Raise it, or lower the model's own conf."
            info = replace(info, class_names=mapping.class_names, operating_point=self._create_operating_point(mapping))
            info = replace(info, min_score=min_conf, min_score_hint=hint, is_filtered_at_conf=True)
            notes.append("postprocess receives only the detections above conf, which truncates AP.")
        labels = mapping.map_labels(self.get_labels(raw.info.geometry))
        detections, similarity = mapping.map_detections(predictions.detections), self._create_similarity(raw.info)
        if detections.shapes is not None:
            similarity.validate_shapes(detections.shapes)
        table = MatchTable(labels, detections, len(mapping.class_names.names), similarity)
        notes += self._check_compatibility(predictions, mapping, table.labels)
        info = replace(info, unsupported_classes=mapping.unsupported_classes, notes=(*notes, *info.notes))
        view = MetricView(info, table)
        return Evaluation(view, model, dataset, self.detector, self.condition, predictions, mapping, clean)

    def _resolve_own_threshold(self, raw: Predictions, clean: Evaluation | None) -> float:
        """Return the score threshold that the source of `raw` applies itself, or 0."""
        if raw.info.own_threshold is not None:
            return raw.info.own_threshold
        scores = raw.detections.score
        if clean and not self.model.postprocess:  # A condition may leave too few scores to estimate from.
            scores = np.concatenate([scores, clean.predictions.detections.score])
        return estimate_score_threshold(scores)

    def _create_report_info(self, raw: Predictions, mapping: ClassMapping, own_threshold: float) -> ReportInfo:
        """Describe `raw`, and where a minimum score or max_det truncated it, so that no count changes unnoticed."""
        detections, max_det = raw.detections, raw.info.max_det
        min_score, max_dropped_score, notes = raw.info.min_score, 0.0, []
        hint = "Raise it, or lower detgate_conf, which also lowers the minimum score."
        if own_threshold > min_score:
            min_score, action = own_threshold, f"run, export or save the model with conf={MIN_SCORE}"
            hint = f"Raise it, or {action}."
            notes.append(f"The scores stop at {min_score:g}, which truncates AP. For the whole curve, {action}.")
        if max_det and len(detections):
            starts = np.flatnonzero(find_run_starts(detections.image))
            is_at_limit = np.diff(starts, append=len(detections)) >= max_det
            lowest_scores = np.minimum.reduceat(detections.score, starts)[is_at_limit]
            max_dropped_score = float(lowest_scores.max(initial=0))
            if image_count := int((lowest_scores > self._settings.min_conf).sum()):
                notes.append(
                    f"max_det={max_det} dropped detections above conf on {format_count(image_count, 'image')}, as it "
                    "would in predict(). To keep them, raise max_det in detgate_predict_args."
                )
        name = self.model.name or (self.detector.label if self.detector else getattr(self.model.path, "name", ""))
        return ReportInfo(
            dataset=self.dataset,
            model=escape_control_characters(name),
            class_names=mapping.class_names,
            operating_point=self._create_operating_point(mapping),
            min_score=min_score,
            min_score_hint=hint,
            merged_classes=mapping.merged_classes,
            engine=raw.info.engine,
            notes=tuple(notes),
            max_dropped_score=max_dropped_score,
            input_size=raw.info.input_size,
        )

    def _map_classes(self, classes: list[str | int], info: DetectorInfo) -> ClassMapping:
        class_map: ClassMap = self._settings.class_map
        if info.is_single_class and info.names and info.names[0] not in class_map and self.dataset.names:
            class_map = {**class_map, info.names[0]: list(dict.fromkeys(self.dataset.names))}
        mapping = ClassMapping(classes, info.names is not None, self.dataset, class_map)
        if not self.model.postprocess:  # A postprocess may assign other classes.
            mapping.require_common_class()
        return mapping

    def _create_operating_point(self, mapping: ClassMapping) -> OperatingPoint:
        settings, conf_by_class = self._settings, dict[int, float]()
        for name, conf in settings.class_conf.items():
            index = mapping.class_names.find(name)
            if index is None and not (self.dataset.is_labeled or self.dataset.has_class_names or mapping.is_complete):
                continue  # Only the detected classes are known.
            if index is None:
                hint = format_suggestion(name, dict.fromkeys(mapping.class_names.names))
                raise DetgateError(f"class_conf: the dataset has no class {quote(name)}. {hint}")
            if conf_by_class.setdefault(index, conf) != conf:
                raise DetgateError(f"class_conf gives {quote(name)} two confidences. Keep one.")
        return OperatingPoint(settings.conf, settings.match_iou, tuple(sorted(conf_by_class.items())))

    def _create_similarity(self, info: DetectorInfo) -> Similarity:
        if info.is_pose:
            validate_keypoints_declared(self.dataset)
        shapes = self.get_labels(info.geometry).shapes
        if info.geometry is not Geometry.KEYPOINTS:
            return create_similarity(info.geometry)
        if shapes is None:
            return create_similarity(Geometry.BOX)
        sigmas = self._settings.keypoint_sigmas or self.dataset.keypoint_sigmas
        return create_similarity(Geometry.KEYPOINTS, shapes.shape[1], sigmas)

    def _check_compatibility(self, predictions: Predictions, mapping: ClassMapping, labels: Labels) -> list[str]:
        model, dataset = self.model, self.dataset
        notes = mapping.list_notes(labels, predictions.detections, self._settings.conf)
        if predictions.info.geometry is not Geometry.MASK:
            is_unmodified_file = model.source is None and not model.postprocess
            box_format = get_prediction_box_format(model.path) if is_unmodified_file and model.path else BoxFormat.XYXY
            notes += check_box_formats(labels, dataset.box_format, predictions.detections, box_format, dataset.sizes)
        if ignored := [setting.format() for setting, _ in find_ignored_settings(self._settings, predictions.info)]:
            notes.append(f"Run-wide settings that do not apply to this model: {format_list(ignored)}.")
        return notes

    def _apply_postprocess(self, raw: Predictions, mapping: ClassMapping) -> tuple[Predictions, ClassMapping]:
        """Call the model's postprocess on each image's detections above conf, with the dataset's class names."""
        postprocess, names, geometry = self.model.postprocess, mapping.target_names, raw.info.geometry
        assert postprocess
        detections, image_detections = self._filter_by_conf(raw, mapping).detections, []
        for index, (width, height) in enumerate(self.dataset.sizes.tolist()):
            sample, rows = self.dataset[index], _to_tuples(detections, index, names, geometry)
            with wrap_user_errors("postprocess", sample.name):
                image_detections.append(convert_output(postprocess(rows, sample), geometry, (height, width), None))
        info = msgspec.structs.replace(raw.info, names=list(names) if raw.info.names else None)
        predictions = concatenate_images(image_detections, info)
        # The classes are already renamed, so only the merges of the class map still apply.
        mapping = ClassMapping(predictions.classes, mapping.is_complete, self.dataset, mapping.get_merge_map())
        mapping.require_common_class()
        return self._filter_by_conf(predictions, mapping), mapping

    def _filter_by_conf(self, predictions: Predictions, mapping: ClassMapping) -> Predictions:
        detections, operating_point = predictions.detections, self._create_operating_point(mapping)
        keep_mask = operating_point.compute_keep_mask(replace(detections, cls=mapping.target_indices[detections.cls]))
        return predictions._replace(detections=detections.take(keep_mask))


def _to_tuples(detections: Detections, image_index: int, names: list[str], geometry: Geometry) -> list[_Row]:
    """Return the (class name, score, shape) of each detection in one image, by descending score."""
    rows = detections.get_image_rows(image_index)
    shapes: list[object]
    if detections.shapes is None:
        shapes = list(map(tuple, detections.boxes[rows].tolist()))
    elif geometry is Geometry.MASK:
        from ..structures.geometry.masks import decode_mask

        shapes = [decode_mask(mask).astype(bool) for mask in detections.shapes[rows]]
    else:
        shapes = list(detections.shapes[rows].copy())
    classes = [names[cls] for cls in detections.cls[rows].tolist()]
    return sorted(zip(classes, detections.score[rows].tolist(), shapes, strict=True), key=lambda row: -row[1])
