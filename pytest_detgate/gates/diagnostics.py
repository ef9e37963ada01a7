"""The details of a failure: the causes, images and objects behind it, and suggestions."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from ..metrics.definitions import METRICS, PRECISION, RECALL, CountMetric, Metric
from ..metrics.error_analysis import FALSE_POSITIVE_CAUSES, MISS_CAUSES, NO_ERRORS, DetectionErrors, IssueType
from ..metrics.view import MetricView
from ..metrics.weak_slices import find_weak_slices
from ..structures.arrays import FloatArray, IndexArray
from ..structures.columns import Objects
from ..utils.formatting import TOLERANCE, format_count, format_list, format_number, truncate_lines
from .result import Detail, ErrorEvidence, GateResult
from .spec import Target

MAX_IMAGES = 3
MAX_LOST_OBJECTS = 6
MAX_NEW_FALSE_POSITIVES = 2
MAX_MISSING_LABELS = 2
MIN_OBJECT_PIXELS = 8  # The stride of YOLO's finest feature map.


def format_limit(result: GateResult) -> str:
    """Return a text such as `below 0.9` for the failed `result`."""
    return f"{'below' if result.at_least else 'above'} {format_number(result.limit)}"


def format_operating_point(metric: Metric, target: Target) -> str:
    """Return a text such as `[conf > 0.25, IoU >= 0.5]`."""
    (gate, view, cls), operating_point = target, target.operating_point
    parts = [operating_point.format_conf(view.class_names, cls)] if metric.uses_conf else []
    if (iou := metric.resolve_iou(operating_point, gate.iou)) is not None:
        parts.append(f"{view.similarity_name} >= {format_number(iou)}")
    elif not metric.uses_conf:
        parts.append(f"{view.similarity_name} 0.50 to 0.95")
    return f"[{', '.join(parts)}]"


def format_location(view: MetricView, image: int, cls: int, box: FloatArray) -> str:
    corners = ", ".join(f"{coordinate:.0f}" for coordinate in box)
    return f"{view.info.dataset.image_names[image]}  {view.class_names[cls]} at ({corners})"


def format_cause(view: MetricView, errors: DetectionErrors, index: int, is_miss: bool) -> str:
    """Return the cause of the error at `index`, with the related score, class or similarity."""
    cause = (MISS_CAUSES if is_miss else FALSE_POSITIVE_CAUSES)[errors.cause[index]]
    related_row = errors.related_rows[index]
    if cause == "low score":
        return f"low score ({view.table.detections.score[related_row]:.3g})"
    if cause == "wrong class":
        related_objects = view.table.detections if is_miss else view.table.labels
        return f"wrong class ({view.class_names[related_objects.cls[related_row]]})"
    return f"poor box ({view.similarity_name} {errors.iou[index]:.2f})" if cause == "poor box" else cause


def describe_count_violation(result: GateResult) -> str:
    """Return a text such as `lost objects: 3, above 1: 2 too many` for a failed `result` with an integer value."""
    value, limit = round(result.value), round(result.limit)
    if result.at_least:
        return f"{result.title}: {value}, below {limit}: {limit - value} more needed"
    return f"{result.title}: {value}, above {limit}: {value - limit} too many"


def limit_lines(lines: Iterable[str], total_count: int, max_count: int, verbose: bool) -> list[str]:
    """Return the first `max_count` of the `lines` and a count of the rest, or all of them if `verbose` is true."""
    return truncate_lines(list(islice(lines, None if verbose else max_count)), total_count, total_count)


def rank_nonzero(counts: IndexArray) -> list[int]:
    indices = np.flatnonzero(counts)
    return list(indices[np.argsort(-counts[indices], kind="stable")].tolist())


def select_errors(evidence: ErrorEvidence) -> tuple[DetectionErrors, DetectionErrors]:
    view, comparison, cls = evidence.view, evidence.comparison, evidence.cls
    misses = false_positives = NO_ERRORS
    analyze = partial(view.analyze_errors, evidence.operating_point)
    if evidence.includes_misses:
        misses = comparison.lost_errors if comparison else analyze().explain_misses(cls)
    if evidence.includes_false_positives:
        false_positives = comparison.new_false_positive_errors if comparison else analyze().explain_false_positives(cls)

    def select(errors: DetectionErrors, objects: Objects) -> DetectionErrors:
        if cls is not None:
            errors = errors.take(objects.cls[errors.rows] == cls)
        if evidence.image_indices is not None:
            errors = errors.take(np.isin(objects.image[errors.rows], evidence.image_indices))
        return errors

    return select(misses, view.table.labels), select(false_positives, view.table.detections)


def describe_errors(
    view: MetricView, misses: DetectionErrors, false_positives: DetectionErrors, verbose: bool
) -> list[str]:
    lines = []
    if count := len(misses.rows):
        lines.append(f"{count:,} missed: {_summarize_causes(view, misses, is_miss=True)}")
    if count := len(false_positives.rows):
        lines.append(f"{format_count(count, 'false positive')}: {_summarize_causes(view, false_positives, False)}")
    dataset, table = view.info.dataset, view.table
    miss_counts = np.bincount(table.labels.image[misses.rows], minlength=len(dataset))
    false_positive_counts = np.bincount(table.detections.image[false_positives.rows], minlength=len(dataset))
    worst_images = rank_nonzero(miss_counts + false_positive_counts)
    shown_images = worst_images if verbose else worst_images[:MAX_IMAGES]
    for image in shown_images:
        counts = [f"{miss_counts[image]} missed"] if miss_counts[image] else []
        if false_positive_counts[image]:
            counts.append(format_count(false_positive_counts[image], "false positive"))
        lines.append(f"{dataset.image_names[image]}  {', '.join(counts)}")
    if omitted_count := len(worst_images) - len(shown_images):
        lines[-1] += f"  (and {format_count(omitted_count, 'more image')})"
    return lines


def describe_changes(evidence: ErrorEvidence, verbose: bool) -> Iterator[str | Detail]:
    """Yield the causes and locations of the lost objects and the new false positives, and what the former share."""
    view, (lost, added) = evidence.view, select_errors(evidence)
    if count := len(lost.rows):
        yield f"{format_count(count, 'object')} found before and missed now: {_summarize_causes(view, lost, True)}"
        yield from _list_objects(view, lost, count if verbose else MAX_LOST_OBJECTS, is_miss=True)
    if count := len(added.rows):
        yield f"{format_count(count, 'new false positive')}: {_summarize_causes(view, added, is_miss=False)}"
        yield from _list_objects(view, added, count if verbose else MAX_NEW_FALSE_POSITIVES, is_miss=False)
    yield from describe_patterns(evidence, lost)


def _list_objects(view: MetricView, errors: DetectionErrors, max_count: int, is_miss: bool) -> list[Detail]:
    """Return a line for each of the first `max_count` errors, starting with the image that has the most."""
    objects = view.table.labels if is_miss else view.table.detections
    images = objects.image[errors.rows]
    lines = []
    for index in np.lexsort((images, -np.bincount(images)[images]))[:max_count]:
        row = errors.rows[index]
        location = format_location(view, objects.image[row], objects.cls[row], objects.boxes[row])
        lines.append(f"{location}: {format_cause(view, errors, index, is_miss)}")
    if omitted_count := len(images) - len(lines):
        lines[-1] += f"  (and {omitted_count:,} more)"
    return [Detail(line, is_object=True) for line in lines]


def _summarize_causes(view: MetricView, errors: DetectionErrors, is_miss: bool) -> str:
    """Return a text such as `7 low score, 3 wrong class (nut), 2 poor box`."""
    cause_names = MISS_CAUSES if is_miss else FALSE_POSITIVE_CAUSES
    related_objects = view.table.detections if is_miss else view.table.labels
    counts = np.bincount(errors.cause, minlength=len(cause_names))
    parts = []
    for cause in rank_nonzero(counts):
        part = f"{counts[cause]:,} {cause_names[cause]}"
        if cause_names[cause] == "wrong class":
            class_counts = np.bincount(related_objects.cls[errors.related_rows[errors.cause == cause]])
            part += f" ({format_list((view.class_names[cls] for cls in rank_nonzero(class_counts)), 3)})"
        parts.append(part)
    return ", ".join(parts)


def describe_patterns(evidence: ErrorEvidence, misses: DetectionErrors) -> Iterator[str]:
    """Yield what the `misses` have in common: a weak slice, or that most are too small after resizing."""
    view, cls, operating_point = evidence.view, evidence.cls, evidence.operating_point
    if evidence.includes_misses and (weak_slices := find_weak_slices(view, cls, operating_point)):
        weakest, miss_count = weak_slices[0], view.compute_counts(cls, operating_point).fn
        recalls = f"recall {weakest.recall:.2f} against {weakest.recall_of_rest:.2f}"
        yield f"{weakest.misses:,} of {miss_count:,} misses have {weakest.key}={weakest.value} ({recalls})"
    if view.info.input_size is None or not len(misses.rows):
        return
    labels, (height, width) = view.table.labels, view.info.input_size
    boxes, image_sizes = labels.boxes[misses.rows], view.info.dataset.sizes[labels.image[misses.rows]]
    scales = (np.array([width, height]) / np.maximum(image_sizes, 1)).min(axis=1)
    short_sides = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) * scales
    is_small = (scales < 1) & (short_sides > 0) & (short_sides < MIN_OBJECT_PIXELS)
    if is_small.mean() > 0.5:
        yield (
            f"{is_small.sum():,} of {len(is_small):,} missed objects are under {MIN_OBJECT_PIXELS} pixels wide "
            f"(typically {np.median(short_sides[is_small]):.1f}) after the resize to {max(height, width)}: "
            "raise imgsz, or tile the images"
        )


def describe_average_precision(view: MetricView, cls: int | None, iou: float | None) -> Iterator[str]:
    """Break mAP down by class if `cls` is None, and by threshold if `iou` is None."""
    if cls is None:
        ap = view.compute_ap(iou)
        weakest = sorted(view.labeled_classes, key=lambda index: ap[index])[:3]
        yield f"weakest classes: {format_list(f'{view.class_names[index]} {ap[index]:.3f}' for index in weakest)}"
    if iou is None:
        ap50, ap75 = (np.nanmean(ap) if cls is None else ap[cls] for ap in map(view.compute_ap, (0.5, 0.75)))
        yield f"AP is {ap50:.3f} at {view.similarity_name} 0.5 and {ap75:.3f} at 0.75"


def suggest_conf(result: GateResult, metric: CountMetric, evidence: ErrorEvidence) -> str:
    """Name the nearest conf at which the gate passes, and its effect on the trade-off metric."""
    view, cls, operating_point = evidence.view, evidence.cls, evidence.operating_point
    curve = view.compute_curve(cls, operating_point.iou)
    values = curve.compute_values(metric)
    meets_limit = values >= result.limit - TOLERANCE if result.at_least else values <= result.limit + TOLERANCE
    passing_steps = np.flatnonzero(meets_limit[1:]) + 1  # Step 0 discards every detection.
    if not len(passing_steps):
        return "no other conf would meet this gate"
    current_step = curve.find_step(operating_point.get_conf(cls))
    step = int(passing_steps[np.abs(passing_steps - current_step).argmin()])
    text = f"conf={format_number(curve.find_conf(step))} would meet this gate"
    tradeoff = METRICS.get(metric.tradeoff_metric, PRECISION if step > current_step else RECALL)
    if isinstance(tradeoff, CountMetric) and view.supports_metric(tradeoff) and view.is_metric_defined(tradeoff, cls):
        new_value, current_value = curve.compute_values(tradeoff)[step], tradeoff.compute(view, cls, operating_point)
        text += f", with {tradeoff.title} {new_value:.3f} instead of {current_value:.3f}"
    return text


def suggest_missing_labels(view: MetricView, false_positives: DetectionErrors) -> Iterator[Detail]:
    """List the `false_positives` that are probably unlabeled objects."""
    issues = view.find_label_issues()
    issues = issues.take(issues.issue == IssueType.MISSING)
    issues = issues.take(np.isin(issues.related_rows, false_positives.rows))
    if count := len(issues.issue):
        yield Detail(f"labels to check: {format_count(count, 'confident detection')} with no label nearby")
    for index in range(min(count, MAX_MISSING_LABELS)):
        location = format_location(view, issues.image[index], issues.cls[index], issues.boxes[index])
        yield Detail(f"{location}, score {issues.score[index]:.2f}", depth=1)
