"""The input of every comparison gate: an evaluation paired with a baseline entry or with another model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from operator import attrgetter
from typing import NamedTuple

import msgspec
import numpy as np

from ..errors import DetgateError
from ..evaluation.evaluation import Evaluation
from ..evaluation.resolved_model import ResolvedModel
from ..inference.model_file import ModelFile
from ..metrics.agreement import CONF_MARGIN
from ..metrics.counts import OperatingPoint
from ..metrics.match_table import MatchTable
from ..metrics.view import MetricView, ReportInfo
from ..settings import MODEL_SETTINGS
from ..structures.arrays import NO_INDEX, BoolArray, IndexArray, find_rows
from ..structures.class_names import ClassNames
from ..structures.columns import Detections, Labels, Objects
from ..structures.geometry import Geometry
from ..structures.geometry.shapes import get_shape_codec
from ..utils.formatting import escape_control_characters, format_list, format_number
from . import migration, recording
from .coverage import Coverage, ImageAlignment, ObjectPartition, find_deleted_labels, split_labels
from .drift import is_within_drift
from .schema import BaselineEntry
from .serialization import UPDATE_COMMAND, DamagedBaselineError
from .store import Role, StoredEntry


@dataclass(eq=False)
class EvaluationPair:
    """Two models' detections on the same images and labels. `after` is the model under test."""

    before: MetricView
    after: MetricView
    source: str  # Where `before` came from.
    notes: list[str] = field(default_factory=list)
    headline: str = ""  # A warning for the headline of the run.
    fixed_shapes: tuple[list[int] | None, list[int] | None] = (None, None)  # What each model pads to, if fixed.
    role: Role = "baseline"  # Of `before`.

    def __post_init__(self) -> None:
        # These contain file names, which may not be valid Unicode.
        self.source = escape_control_characters(self.source)
        self.notes = list(map(escape_control_characters, self.notes))


@dataclass(eq=False, kw_only=True)
class EntryPair(EvaluationPair):
    """A pair whose `before` is a baseline entry. Both sides are restricted to the images that they share."""

    coverage: Coverage
    is_identical: bool  # Both sides have the same detections, and keep the same ones at their conf.
    is_added: BoolArray  # The new images, unless the detections on the shared ones differ by more than drift.


def pair_with_model(evaluation: Evaluation, other: Evaluation, role: Role, source: str) -> EvaluationPair:
    """Pair `evaluation` with `other`, the evaluation of the baseline weights or the reference on the same dataset."""
    is_identical = _are_identical(evaluation, other)
    if is_identical and _have_same_source(evaluation.model, other.model):
        raise DetgateError(
            f"The {role} {source} is the model under test, with the same settings, so comparing them shows nothing. "
            "Name the deployed model, or set detgate_base_ref to read the baseline weights at a git revision."
        )
    after = _extend_classes(evaluation.view, other.view.class_names)
    shapes = other.predictions.info.fixed_shape, evaluation.predictions.info.fixed_shape
    padding_notes = [
        f"{view.info.model} pads every image to {shape[0]}x{shape[1]}, which the other model may not, so some boxes "
        "can differ. Export with dynamic=True to remove this difference."
        for view, shape in ((after, shapes[1]), (other.view, shapes[0]))
        if shape and shapes[0] != shapes[1] and is_padded(after.info.dataset.sizes, shape)
    ]
    before = _align_classes(other.view, after, role)
    headline = f"the {role} is an identical copy of the model" if is_identical else ""
    return EvaluationPair(before, after, source, padding_notes, headline, fixed_shapes=shapes, role=role)


def pair_with_entry(evaluation: Evaluation, stored: StoredEntry, recorded: StoredEntry | None = None) -> EntryPair:
    """Pair `stored` with `evaluation`, or with the model in `recorded`, an entry with all images of `evaluation`."""
    entry, source = stored.entry, f"{stored.source} ({stored.entry.model})"
    alignment = ImageAlignment(entry.images, evaluation.dataset, stored.role)
    if not alignment.is_compared.any():
        alignment.validate_overlap()
    view = _extend_classes(load_entry_view(evaluation, recorded) if recorded else evaluation.view, entry.classes)
    reader = _EntryReader(stored, view, evaluation.model.settings.class_map)
    info, detections, image_mask = reader.create_info(), reader.load_detections(), alignment.is_compared
    aligned = _reindex_images(detections, alignment.identical_indices)
    before = view.replace_detections(info, aligned, image_mask, entry.min_score)
    candidate = _select_candidate(view, before, source, _is_same_model(entry, evaluation, recorded))
    after = view.replace_detections(view.info, candidate.detections, image_mask, entry.min_score)
    notes, is_identical = candidate.notes, candidate.is_identical
    true_positives = reader.map_keys({name: row.true_positives for name, row in entry.statistics.items()})
    if (iou := entry.settings.get("match_iou")) and iou != format_number(info.operating_point.iou):
        notes.append(f"The baseline was recorded with match_iou {iou}. Both sides use the current value.")
        true_positives = {}
    is_above_conf = info.operating_point.compute_keep_mask(detections)
    coverage = Coverage(
        alignment=alignment,
        class_names=[*view.class_names, *reader.removed_classes],
        before=before,
        after=after,
        labels=_partition_labels(reader.load_labels(), view.full_table.labels, alignment),
        detections=_partition_detections(detections.take(is_above_conf), view, alignment),
        group_sizes=entry.group_sizes,
        slices=entry.slices,
        recorded_true_positives=true_positives,
        is_exempt=np.zeros(len(evaluation.dataset), bool),
    )
    notes += [*stored.notes, *alignment.describe_excluded(), *coverage.describe_deleted_labels()]
    if view.info.dataset.is_labeled and migration.is_version_1(entry):
        notes.append(migration.MISSING_LABELS_NOTE)
    is_added = alignment.is_new & (alignment.is_new.any() and (is_identical or candidate.has_drift_only()))
    return EntryPair(
        before, after, source, notes, role=stored.role, coverage=coverage, is_identical=is_identical, is_added=is_added
    )


def load_entry_view(evaluation: Evaluation, stored: StoredEntry) -> MetricView:
    """Return the detections of `stored`, an entry with all images of `evaluation`, against the current labels."""
    view = _extend_classes(evaluation.view, stored.entry.classes)
    reader = _EntryReader(stored, view, evaluation.model.settings.class_map)
    indices = ImageAlignment(stored.entry.images, evaluation.dataset).identical_indices
    detections = _reindex_images(reader.load_detections(), indices)
    return view.replace_detections(reader.create_info(), detections, view.image_mask, stored.entry.min_score)


def is_padded(image_sizes: IndexArray, shape: Sequence[int]) -> bool:
    """Return whether any image has another aspect ratio than `shape`, the height and width of a model's input."""
    widths, heights = image_sizes.T
    return not np.array_equal(widths * shape[0], heights * shape[1])


def _extend_classes(view: MetricView, class_names: Iterable[str]) -> MetricView:
    """Add `class_names` to `view` if its dataset has no labels, so that classes of only the other model count too."""
    new_names = [name for name in dict.fromkeys(class_names) if view.info.class_names.find(name) is None]
    if view.info.dataset.is_labeled or not new_names:
        return view
    table, all_names = view.full_table, ClassNames([*view.class_names, *new_names])
    extended_table = MatchTable(table.labels, table.detections, len(all_names.names), table.similarity)
    return MetricView(replace(view.info, class_names=all_names), extended_table)


def _align_classes(before: MetricView, after: MetricView, role: Role) -> MetricView:
    before_table, after_table = before.full_table, after.full_table
    if before_table.geometry is not after_table.geometry:
        raise DetgateError(
            f"The {role} is evaluated on the geometry {before_table.geometry}, and the model on "
            f"{after_table.geometry}. Set detgate_geometry to one that both have."
        )
    if not np.array_equal(before_table.labels.cls, after_table.labels.cls):
        differences = dict(sorted(before.info.merged_classes.items() ^ after.info.merged_classes.items()))
        raise DetgateError(
            f"The model and the {role} do not merge the same classes ({format_list(differences)}), so their objects "
            "cannot be compared. Give both the same class_map."
        )
    if before.class_names == after.class_names:
        return before
    if after.info.dataset.is_labeled:  # The indices are those of the labels, whatever each model calls the classes.
        class_map = np.arange(len(before.class_names), dtype=np.int32)
    else:
        class_map = np.array([after.info.class_names.get_index(name) for name in before.class_names], np.int32)
    class_conf = tuple(sorted((int(class_map[cls]), conf) for cls, conf in before.info.operating_point.class_conf))
    info = replace(before.info, class_names=after.info.class_names, unsupported_classes=frozenset())
    info = replace(info, operating_point=replace(info.operating_point, class_conf=class_conf))
    detections = replace(before_table.detections, cls=class_map[before_table.detections.cls])
    detections = detections.take(detections.cls < after_table.class_count)
    return after.replace_detections(info, detections, after.image_mask, -np.inf)


def _have_same_source(first: ResolvedModel, second: ResolvedModel) -> bool:
    if first.path and second.path and first.path.exists() and second.path.exists():
        return first.path.samefile(second.path)
    return first.source == second.source and not isinstance(first.source, ModelFile | None)


def _are_identical(first: Evaluation, second: Evaluation) -> bool:
    """Return whether both models have the same settings and detections."""
    get_settings = attrgetter(*(name for name in MODEL_SETTINGS if name not in ("predictions", "trust_weights")))
    model, other = first.model, second.model
    if get_settings(model.settings) != get_settings(other.settings) or model.postprocess != other.postprocess:
        return False
    if isinstance(model.source, ModelFile) and isinstance(other.source, ModelFile):
        # Compare the files, because two runs of the same weights can differ in the last bits.
        return model.source.compute_content_hash() == other.source.compute_content_hash()
    table, other_table = first.view.full_table, second.view.full_table
    has_same_geometry = table.geometry is other_table.geometry
    return has_same_geometry and _are_detections_equal(table.detections, other_table.detections, table.geometry)


class _EntryReader:
    """A stored entry in the class indices of `view`. The `image` of its objects still indexes the entry's images."""

    def __init__(self, stored: StoredEntry, view: MetricView, class_map: Mapping[str, Sequence[str]]) -> None:
        self._entry, self._source, self._view, self._class_map = stored.entry, stored.source, view, class_map
        self._role = stored.role
        # The recorded classes that the dataset no longer has, with indices that follow those of the current ones.
        names = [name for name in dict.fromkeys(self._entry.dataset_classes) if self._find_class(name) is None]
        self.removed_classes = {name: index for index, name in enumerate(names, start=len(view.class_names))}
        class_conf = tuple(sorted(self.map_keys(self._entry.class_conf).items()))
        self._operating_point = OperatingPoint(self._entry.conf, view.info.operating_point.iou, class_conf)

    def create_info(self) -> ReportInfo:
        """Describe the baseline, which is evaluated at the confidence thresholds with which it was recorded."""
        return replace(
            self._view.info,
            model=f"the {self._role}",
            operating_point=self._operating_point,
            min_score=self._entry.min_score,
            min_score_hint=f"Raise it, or set detgate_conf that low and run {UPDATE_COMMAND}.",
            is_filtered_at_conf=self._entry.cut_at_conf,
            max_dropped_score=0.0,
        )

    def load_detections(self) -> Detections:
        """Return the detections of the current classes. A class that is now merged into another counts as that one."""
        entry, view = self._entry, self._view
        class_map = self._map_classes([view.info.merged_classes.get(name, name) for name in entry.classes])
        try:
            detections = recording.deserialize_detections(entry.images, Geometry(entry.key.geometry))
            recorded_classes = detections.cls
            detections = replace(detections, cls=class_map[recorded_classes])
        except (msgspec.DecodeError, ValueError, TypeError, IndexError) as error:
            raise DamagedBaselineError.from_reason(self._source, error) from None
        if migration.is_version_1(entry):
            dataset_classes = set(self._map_classes(entry.dataset_classes).tolist())
            detected_classes = detections.cls[self._operating_point.compute_keep_mask(detections)]
            migration.validate_removed_classes(view, dataset_classes, self.removed_classes, detected_classes)
        is_current = (class_map >= 0) & (class_map < len(view.class_names))
        return detections if is_current.all() else detections.take(is_current[recorded_classes])

    def load_labels(self) -> Labels:
        has_labels = self._view.info.dataset.is_labeled and not migration.is_version_1(self._entry)
        try:
            labels = recording.deserialize_labels(self._entry.images if has_labels else [])
            return replace(labels, cls=self._map_classes(self._entry.dataset_classes)[labels.cls])
        except (msgspec.DecodeError, OverflowError, IndexError) as error:
            raise DamagedBaselineError.from_reason(self._source, error) from None

    def map_keys[T](self, values: Mapping[str, T]) -> dict[int, T]:
        """Return `values` by current class index instead of recorded name, without the classes that have none."""
        return {cls: value for name, value in values.items() if (cls := self._find_class(name)) is not None}

    def _map_classes(self, names: Sequence[str]) -> IndexArray:
        """Return the index of each of the recorded `names`, or NO_INDEX if the dataset never had that class."""
        indices = ((name, self._find_class(name)) for name in names)
        mapped = [self.removed_classes.get(name, NO_INDEX) if index is None else index for name, index in indices]
        return np.array(mapped, np.int32)

    def _find_class(self, name: str) -> int | None:
        """Return the current index of the recorded class `name`. The current class_map may rename it."""
        index, new_names = self._view.info.class_names.find(name), self._class_map.get(name, ())
        return self._view.info.class_names.find(new_names[0]) if index is None and len(new_names) == 1 else index


def _is_same_model(entry: BaselineEntry, evaluation: Evaluation, recorded: StoredEntry | None) -> bool:
    if entry.fingerprint is None:
        return False
    fingerprint = recorded.entry.fingerprint if recorded else recording.compute_portable_fingerprint(evaluation)
    classes = recorded.entry.classes if recorded else evaluation.class_mapping.target_names
    return migration.matches_fingerprint(entry.fingerprint, fingerprint) and classes == entry.classes


class _Candidate(NamedTuple):
    detections: Detections
    notes: list[str]
    is_identical: bool
    has_drift_only: Callable[[], bool]  # This takes as long as matching, and is seldom needed.


def _select_candidate(view: MetricView, before: MetricView, source: str, is_same_model: bool) -> _Candidate:
    """Return the detections of `view` to compare with `before`. If `is_same_model`, numerical drift is not a change."""
    table, recorded, min_score = view.full_table, before.full_table.detections, before.info.min_score
    operating_point, is_compared = before.info.operating_point, before.image_mask[table.detections.image]
    current, notes = recording.quantize_detections(table.detections, min_score, table.geometry, is_compared), []
    is_close = cache(partial(is_within_drift, recorded, current, min_score, operating_point, table.geometry))
    has_same_conf = operating_point.is_equivalent(view.info.operating_point, table.detections)
    if is_same_model and view.info.operating_point.min_conf >= min_score:
        if is_close():
            current = recorded
            reason = "The model is unchanged" if has_same_conf else "Only the confidence has changed"
            notes.append(f"{reason} from {source}, so its detections are used for both sides.")
        else:
            notes.append(
                "The weights, settings and library versions are those recorded, yet the detections differ by more "
                "than another processor explains. Check for an edited or shadowed library."
            )
    is_identical = has_same_conf and _are_detections_equal(recorded, current, table.geometry)
    detections = current.concatenate(_select_low_scores(view, min_score, is_compared))
    return _Candidate(detections, notes, is_identical, lambda: has_same_conf and is_close())


def _are_detections_equal(first: Detections, second: Detections, geometry: Geometry) -> bool:
    get_columns, serialize = attrgetter("image", "cls", "score", "boxes"), get_shape_codec(geometry).serialize
    if not all(map(np.array_equal, get_columns(first), get_columns(second), strict=True)):
        return False
    return first.shapes is None or second.shapes is None or serialize(first.shapes) == serialize(second.shapes)


def _select_low_scores(view: MetricView, min_score: float, mask: BoolArray) -> Detections:
    """Exclude the many detections far below conf, unless they are near a label and could explain a miss."""
    table, threshold = view.full_table, min(min_score, view.info.operating_point.min_conf - CONF_MARGIN)
    is_relevant = table.detections.score > threshold - 1 / recording.SCORE_SCALE  # The scores are not rounded up yet.
    is_relevant[table.nearby_pairs.pairs.detection_indices] = True
    return recording.select_low_scores(table.detections, min_score, mask & is_relevant)


def _partition_labels(recorded: Labels, current: Labels, alignment: ImageAlignment) -> ObjectPartition:
    on_current_images = _reindex_images(recorded, alignment.record_indices)
    deleted = find_deleted_labels(on_current_images, recording.quantize_labels(current))
    removed = _reindex_images(recorded, alignment.removed_indices)
    return ObjectPartition("labels", *split_labels(current, alignment), deleted, removed)


def _partition_detections(recorded: Detections, view: MetricView, alignment: ImageAlignment) -> ObjectPartition:
    """Partition the `recorded` detections above conf. For a new image, the current detections count instead."""
    current, is_new = view.full_table.detections, alignment.is_new
    changed = _reindex_images(recorded, np.where(alignment.is_compared, NO_INDEX, alignment.record_indices))
    new = current.take(is_new[current.image] & view.info.operating_point.compute_keep_mask(current))
    compared = _reindex_images(recorded, alignment.identical_indices)
    removed = _reindex_images(recorded, alignment.removed_indices)
    return ObjectPartition("detections", compared, changed.concatenate(new), recorded.take(np.zeros(0, int)), removed)


def _reindex_images[T: Objects](objects: T, record_indices: IndexArray) -> T:
    """Return the `objects` of the images in `record_indices`, with `image` as an index into `record_indices`."""
    is_identity = np.array_equal(record_indices, np.arange(len(record_indices)))
    if is_identity and objects.image.max(initial=-1) < len(record_indices):
        return objects
    new_indices = np.flatnonzero(record_indices != NO_INDEX)
    old_indices = record_indices[new_indices].astype(objects.image.dtype)
    row_counts = objects.image.searchsorted(old_indices, side="right") - objects.image.searchsorted(old_indices)
    image = np.repeat(new_indices, row_counts).astype(np.int32)
    return replace(objects.take(find_rows(objects.image, old_indices)), image=image)
