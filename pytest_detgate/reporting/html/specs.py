"""The content of each type of gallery: evaluations, weak slices, label issues, failed gates and changes."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ...gates.diagnostics import format_cause, select_errors
from ...gates.result import DisagreementEvidence, DuplicateEvidence, ErrorEvidence
from ...metrics import error_analysis
from ...metrics.agreement import DIFFERENCE_NAMES, Differences
from ...metrics.comparison import Comparison
from ...metrics.dataframes import get_background_name
from ...metrics.error_analysis import ISSUE_NAMES, NO_ERRORS, DetectionErrors, ErrorAnalysis, IssueType
from ...metrics.matching import Pairs
from ...metrics.slicing import SliceSpec
from ...metrics.view import MetricView
from ...metrics.weak_slices import WeakSlice
from ...structures.arrays import NO_INDEX, BoolArray, IndexArray, make_mask
from ...structures.geometry import Geometry
from ..gallery_schema import MAX_LABEL_ISSUE_ROWS, TRUE_POSITIVE, ClassCurve, ConfusionMatrix, CurveSet
from .layers import LEADING_WORST_COUNT, GallerySpec, Layer, PaneSpec
from .thumbnails import ThumbnailSource

MAX_CONFUSION_CLASSES = 20
MAX_CURVE_POINTS = 150_000  # Over all classes.
CURVE_STEP_COUNTS = (1000, 100, 20)  # From confidence 0 to 1. The largest that fits `MAX_CURVE_POINTS` is used.


def build_outcome_spec(view: MetricView, source: ThumbnailSource, with_curves: bool) -> GallerySpec:
    geometry, detections = view.table.geometry, view.table.detections
    if not view.info.dataset.is_labeled:
        rows = np.flatnonzero(view.info.operating_point.compute_keep_mask(detections) & view.table.detections_in_slice)
        return GallerySpec(source, geometry, [PaneSpec([Layer("detection", detections, rows, view.class_names)])])
    layers, confusion = _build_confusion_layers(view)
    pane, curves = PaneSpec(layers, [_build_ignored_layer(view)]), _compute_curves(view) if with_curves else None
    return GallerySpec(source, geometry, [pane], curves=curves, confusion=confusion)


def build_weak_slice_spec(view: MetricView, weak_slice: WeakSlice, source: ThumbnailSource) -> GallerySpec:
    dataset, key, value = view.info.dataset, weak_slice.key, weak_slice.value
    is_metadata = dataset.image_metadata.has_key(key) or dataset.label_attributes.has_key(key)
    sliced = view.group_by(key).get(value) if is_metadata else None
    if sliced is None:  # The value is a COCO size.
        sliced = view.select(SliceSpec.from_arguments(size=value))
    misses, false_positives, true_positives = _build_outcome_layers(sliced, sliced.analyze_errors())
    pane = PaneSpec([misses, true_positives], [false_positives, _build_ignored_layer(sliced)])
    return GallerySpec(source, sliced.table.geometry, [pane], title=f"{key}={value}")


def build_label_issue_spec(view: MetricView, source: ThumbnailSource) -> GallerySpec:
    """Show each suspect label with the detection that contradicts it, and the detections that lack a label."""
    issues, names = view.find_label_issues(), view.class_names
    labels, detections = view.table.labels, view.table.detections
    suspect, missing = issues.take(issues.issue != IssueType.MISSING), issues.take(issues.issue == IssueType.MISSING)
    suspect, missing = suspect.take(np.argsort(suspect.label_rows)), missing.take(np.argsort(missing.related_rows))
    contradicted = suspect.take(np.isin(suspect.issue, [IssueType.WRONG_CLASS, IssueType.LOOSE_BOX]))
    contradicted = contradicted.take(np.argsort(contradicted.related_rows))

    def format_detail(index: int) -> str:
        issue = int(suspect.issue[index])
        if issue == IssueType.WRONG_CLASS:
            predicted_name = names[detections.cls[suspect.related_rows[index]]]
            return f"wrong class (the model predicts {predicted_name} at {suspect.score[index]:.2f})"
        if issue == IssueType.LOOSE_BOX:
            return f"loose box ({view.similarity_name} {suspect.iou[index]:.2f})"
        return ISSUE_NAMES[issue]

    suspect_layer = Layer("label issue", labels, suspect.label_rows, names, ISSUE_NAMES, suspect.issue)
    suspect_layer.object_ids, suspect_layer.format_detail = suspect.label_rows, format_detail
    missing_layer = Layer("label issue", detections, missing.related_rows, names, ISSUE_NAMES, missing.issue)
    related_layer = Layer("detection", detections, contradicted.related_rows, names, object_ids=contradicted.label_rows)
    other_layer = Layer("label", labels, np.setdiff1d(np.arange(len(labels)), suspect.label_rows), names)
    pane = PaneSpec(listed=[suspect_layer, missing_layer], context=[related_layer, other_layer])
    return GallerySpec(source, view.table.geometry, [pane], pinned_images=issues.image[:MAX_LABEL_ISSUE_ROWS].tolist())


def build_error_spec(evidence: ErrorEvidence, source: ThumbnailSource) -> GallerySpec:
    comparison, errors = evidence.comparison, (*select_errors(evidence), NO_ERRORS)
    if comparison:
        pane = _build_error_pane(comparison.after, comparison.after_analysis, errors)
        return _build_comparison_spec(comparison, evidence.role, source, pane)
    pane = _build_error_pane(evidence.view, evidence.view.analyze_errors(evidence.operating_point), errors)
    return GallerySpec(source, evidence.view.table.geometry, [pane], failed_images=evidence.image_indices)


def build_change_spec(comparison: Comparison, role: str, source: ThumbnailSource) -> GallerySpec:
    changes = comparison.lost_errors, comparison.new_false_positive_errors, comparison.gained_errors
    pane = _build_error_pane(comparison.after, comparison.after_analysis, changes)
    return _build_comparison_spec(comparison, role, source, pane)


def build_disagreement_spec(evidence: DisagreementEvidence, source: ThumbnailSource) -> GallerySpec:
    before, after = evidence.disagreement.before, evidence.disagreement.after
    # The id of an object that both models detect is its row among the `before` detections.
    before_ids, after_ids = (np.full(len(side.view.full_table.detections), NO_INDEX) for side in (before, after))
    for before_rows, after_rows in ((before.rows, before.related_rows), (after.related_rows, after.rows)):
        is_paired = (before_rows != NO_INDEX) & (after_rows != NO_INDEX)
        before_ids[before_rows[is_paired]] = after_ids[after_rows[is_paired]] = before_rows[is_paired]
    is_only_after = ~np.isin(after.related_rows, before.rows)  # Count each object once, as the failure message does.
    before_pane = _build_difference_pane(evidence.role, before, before_ids, np.ones(len(before.rows), bool))
    after_pane = _build_difference_pane("candidate", after, after_ids, is_only_after)
    pinned_images = evidence.disagreement.image_indices[:LEADING_WORST_COUNT].tolist()
    return GallerySpec(source, after.view.full_table.geometry, [before_pane, after_pane], pinned_images=pinned_images)


def build_duplicate_spec(evidence: DuplicateEvidence, gallery_id: str) -> GallerySpec:
    dataset, other, duplicates = evidence.dataset, evidence.other, evidence.duplicates
    match_indices = {duplicate.image_index: duplicate.match_index for duplicate in duplicates}
    duplicate_pane = PaneSpec(title="Duplicate" if other is dataset else f"Duplicate in {other.title}")
    duplicate_pane.duplicates = ThumbnailSource(other, f"{gallery_id} duplicate"), match_indices
    source, panes = ThumbnailSource(dataset, gallery_id), [PaneSpec(title=dataset.title), duplicate_pane]
    notes = {index: f"Duplicate: {other.image_names[match]} ({kind})" for index, match, kind in duplicates}
    return GallerySpec(source, Geometry.BOX, panes, failed_images=np.array(list(match_indices), int), notes=notes)


def _build_layers(view: MetricView, misses: DetectionErrors, unmatched: DetectionErrors, pairs: Pairs) -> list[Layer]:
    """Return the layers of `misses`, of the false positives in `unmatched`, and of the true positives in `pairs`."""
    labels, detections, names = view.table.labels, view.table.detections, view.class_names
    miss_causes, fp_causes = error_analysis.MISS_CAUSES, error_analysis.FALSE_POSITIVE_CAUSES
    # The object id of a miss or a true positive is its label's row, which links the two across panes.
    miss_layer = Layer("miss", labels, misses.rows, names, miss_causes, misses.cause, object_ids=misses.rows)
    miss_layer.format_detail = partial(format_cause, view, misses, is_miss=True)
    fp_layer = Layer("false positive", detections, unmatched.rows, names, fp_causes, unmatched.cause)
    fp_layer.format_detail = partial(format_cause, view, unmatched, is_miss=False)
    pairs = pairs.take(np.argsort(pairs.detection_indices))
    tp_layer = Layer(TRUE_POSITIVE, detections, pairs.detection_indices, names, object_ids=pairs.label_indices)
    return [miss_layer, fp_layer, tp_layer]


def _build_outcome_layers(view: MetricView, analysis: ErrorAnalysis) -> list[Layer]:
    return _build_layers(view, analysis.misses, analysis.false_positives, analysis.outcome.true_positives)


def _build_ignored_layer(view: MetricView) -> Layer:
    """Return the ignored labels, which explain why some detections are not drawn."""
    return Layer("ignored", view.table.labels, np.flatnonzero(~view.table.counted_mask), view.class_names)


def _build_error_pane(view: MetricView, analysis: ErrorAnalysis, errors: Sequence[DetectionErrors]) -> PaneSpec:
    """List the misses, false positives and gained labels in `errors`. The other objects in `analysis` are context."""
    misses, false_positives, gained = errors
    pairs = analysis.outcome.true_positives
    is_gained = np.isin(pairs.label_indices, gained.rows)
    other_misses = analysis.misses.take(~np.isin(analysis.misses.rows, misses.rows))
    other_false_positives = analysis.false_positives.take(~np.isin(analysis.false_positives.rows, false_positives.rows))
    *other_errors, other_pairs = _build_layers(view, other_misses, other_false_positives, pairs.take(~is_gained))
    listed = _build_layers(view, misses, false_positives, pairs.take(is_gained))
    return PaneSpec(listed, context=[*other_errors, _build_ignored_layer(view), other_pairs])


def _build_comparison_spec(comparison: Comparison, role: str, source: ThumbnailSource, after: PaneSpec) -> GallerySpec:
    """Show all objects of `comparison.before` beside the pane `after`, whose listed objects are the changes."""
    for layer, kind in zip(after.listed, ("lost", "new false positive", "gained"), strict=True):
        layer.kind = kind
    before = PaneSpec(context=_build_outcome_layers(comparison.before, comparison.before_analysis))
    before.title, after.title = role.capitalize(), "Candidate"
    return GallerySpec(source, comparison.after.table.geometry, [before, after])


def _build_difference_pane(role: str, side: Differences, object_ids: IndexArray, is_listed: BoolArray) -> PaneSpec:
    """Show one model's differences. The context has its other detections above conf, and related ones below it."""
    detections = side.view.full_table.detections

    def build_layer(kind: str, rows: IndexArray) -> Layer:
        return Layer(kind, detections, rows, side.view.class_names, object_ids=object_ids[rows])

    def build_layers_by_type(mask: BoolArray) -> list[Layer]:
        return [build_layer(kind, side.rows[mask & (side.types == code)]) for code, kind in enumerate(DIFFERENCE_NAMES)]

    is_other, is_above_conf = ~make_mask(side.rows, len(detections)), side.operating_point.compute_keep_mask(detections)
    below_conf = build_layer("below conf", np.flatnonzero(is_other & ~is_above_conf & (object_ids != NO_INDEX)))
    above_conf = build_layer("detection", np.flatnonzero(is_other & is_above_conf))
    context = [*build_layers_by_type(~is_listed), below_conf, above_conf]
    return PaneSpec(build_layers_by_type(is_listed), context, role.capitalize())


def _compute_curves(view: MetricView) -> CurveSet:
    """Count the true and false positives of every class on a shared grid of confidence thresholds."""
    table, info, operating_point = view.table, view.info, view.info.operating_point
    tp_rows = table.get_matches(operating_point.iou).true_positives.detection_indices
    fp_rows = np.flatnonzero(table.get_unmatched_mask(operating_point.iou))
    classes = np.union1d(view.labeled_classes, table.detections.cls[fp_rows]).astype(int).tolist()
    fitting_counts = (count for count in CURVE_STEP_COUNTS if count * len(classes) <= MAX_CURVE_POINTS)
    step_count = next(fitting_counts, CURVE_STEP_COUNTS[-1])
    configured = [info.min_score, operating_point.conf, *dict(operating_point.class_conf).values()]
    thresholds = np.union1d(np.arange(step_count + 1) / step_count, configured)

    def count_above_thresholds(rows: IndexArray) -> IndexArray:
        """Return a matrix with a row for each class and a column for each threshold."""
        scores = table.detections.score[rows]
        exceeded_counts = np.searchsorted(thresholds.astype(scores.dtype), scores)  # Rounds like `score > conf`.
        counts = np.zeros((len(classes), len(thresholds) + 1), int)
        np.add.at(counts, (np.searchsorted(classes, table.detections.cls[rows]), exceeded_counts), 1)
        return np.cumsum(counts[:, :0:-1], axis=1)[:, ::-1]

    def build_curve(cls: int | None, tp: IndexArray, fp: IndexArray) -> ClassCurve:
        name = None if cls is None else view.class_names[cls]
        conf, min_score = operating_point.get_conf(cls), info.get_min_score(cls)
        return ClassCurve(view.count_labels(cls), conf, min_score, tp.tolist(), fp.tolist(), name)

    tp, fp = count_above_thresholds(tp_rows), count_above_thresholds(fp_rows)
    overall = build_curve(None, tp.sum(axis=0), fp.sum(axis=0))
    return CurveSet(thresholds.tolist(), [overall, *map(build_curve, classes, tp, fp, strict=True)])


def _build_confusion_layers(view: MetricView) -> tuple[list[Layer], ConfusionMatrix]:
    """Assign each object its matrix cell and count the cells, so that a cell's link shows exactly its count."""
    analysis, labels, detections = view.analyze_errors(), view.table.labels, view.table.detections
    layers = misses, false_positives, true_positives = _build_outcome_layers(view, analysis)
    names, axis_indices = _build_confusion_axis(view)
    size, background, pairs = len(names), len(names) - 1, analysis.misclassified_pairs

    # A label and an overlapping detection of another class are one entry of the matrix, represented by the label.
    detection_rows = _map_rows(misses.rows, pairs.label_indices, pairs.detection_indices)
    predicted = np.full(len(detection_rows), background)
    predicted[detection_rows != NO_INDEX] = axis_indices[detections.cls[detection_rows[detection_rows != NO_INDEX]]]
    misses.cells = axis_indices[labels.cls[misses.rows]] * size + predicted
    _add_wrong_class_cause(misses, detection_rows, detections.cls)

    label_rows = _map_rows(false_positives.rows, pairs.detection_indices, pairs.label_indices)
    background_cells = background * size + axis_indices[detections.cls[false_positives.rows]]
    false_positives.cells = np.where(label_rows == NO_INDEX, background_cells, NO_INDEX)
    false_positives.object_ids = label_rows
    _add_wrong_class_cause(false_positives, label_rows, labels.cls)

    true_positives.cells = axis_indices[detections.cls[true_positives.rows]] * (size + 1)
    cell_names = [f"{row}-{column}" for row, column in np.ndindex(size, size)]
    misses.cell_names = false_positives.cell_names = true_positives.cell_names = cell_names
    cells = np.concatenate([misses.cells, background_cells[label_rows == NO_INDEX], true_positives.cells])
    return layers, ConfusionMatrix(names, np.bincount(cells, minlength=size**2).reshape(size, size).tolist())


def _build_confusion_axis(view: MetricView) -> tuple[list[str], IndexArray]:
    """Return the names on the axis and each class's index on it. The classes with the fewest errors share an index."""
    counts = view.compute_class_counts(view.info.operating_point)
    error_counts = counts.fp + counts.fn
    present = np.flatnonzero(counts.tp + error_counts)
    shown = np.sort(present[np.argsort(-error_counts[present], kind="stable")[:MAX_CONFUSION_CLASSES]])
    names = [view.class_names[cls] for cls in shown]
    if len(shown) < len(present):
        names.append(f"({len(present) - len(shown):,} others)")
    axis_indices = np.full(view.table.class_count, len(shown))
    axis_indices[shown] = np.arange(len(shown))
    return [*names, get_background_name(view.class_names)], axis_indices


def _map_rows(rows: IndexArray, keys: IndexArray, values: IndexArray) -> IndexArray:
    """Map the ascending `rows` from `keys` to `values`, or to `NO_INDEX`. Every key must be in `rows`."""
    mapped = np.full(len(rows), NO_INDEX)
    mapped[np.searchsorted(rows, keys)] = values
    return mapped


def _add_wrong_class_cause(layer: Layer, related_rows: IndexArray, related_classes: IndexArray) -> None:
    """Add the secondary cause "wrong class" to the misclassified objects whose primary cause is another."""
    wrong_class, format_primary = layer.cause_names.index("wrong class"), layer.format_detail
    assert format_primary is not None
    has_secondary = (related_rows != NO_INDEX) & (layer.causes != wrong_class)

    def format_detail(index: int) -> str:
        if not has_secondary[index]:
            return format_primary(index)
        return f"{format_primary(index)}, and wrong class ({layer.class_names[related_classes[related_rows[index]]]})"

    layer.secondary_causes, layer.format_detail = np.where(has_secondary, wrong_class, NO_INDEX), format_detail
