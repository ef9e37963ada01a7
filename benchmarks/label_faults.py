"""The recall and precision of suspected label issues, measured on injected label errors."""

from collections import Counter
from dataclasses import replace

import numpy as np

from pytest_detgate import evaluate, load_dataset
from pytest_detgate.metrics.error_analysis import ISSUE_NAMES, IssueType, find_definite_issues, find_suspected_issues
from pytest_detgate.metrics.match_table import MatchTable
from pytest_detgate.structures.arrays import NO_INDEX, compute_box_areas
from pytest_detgate.structures.columns import Labels

SUSPECTED_TYPES = (IssueType.MISSING, IssueType.WRONG_CLASS, IssueType.LOOSE_BOX)
INJECTION_RATE = 0.05  # The fraction of labels that get each type of issue.
RUN_COUNT = 200


def inject_issues(labels, class_count, rng):
    """Return the corrupted labels, and each original label's issue. A loose box is 1.4 to 1.8 times too large."""
    probabilities = [INJECTION_RATE, INJECTION_RATE, INJECTION_RATE, 1 - 3 * INJECTION_RATE]
    issues = rng.choice([*SUSPECTED_TYPES, NO_INDEX], len(labels), p=probabilities)
    wrong_classes = (labels.cls + rng.integers(1, class_count, len(labels))) % class_count
    padding = (labels.boxes[:, 2:] - labels.boxes[:, :2]) * rng.uniform(0.4, 0.8, (len(labels), 2))
    top_left_padding = padding * rng.random((len(labels), 2))
    loose_boxes = labels.boxes + np.hstack([-top_left_padding, padding - top_left_padding])
    boxes = np.where((issues == IssueType.LOOSE_BOX)[:, None], loose_boxes, labels.boxes)
    classes = np.where(issues == IssueType.WRONG_CLASS, wrong_classes, labels.cls)
    return Labels.from_boxes(labels.image, classes, boxes, labels.ignored).take(issues != IssueType.MISSING), issues


def find_issues(table, labels, image_sizes):
    """Return the suspected issues of `labels`, clipped to their images, given the detections of `table`."""
    boxes = labels.boxes.clip(0, np.tile(image_sizes[labels.image], 2))
    labels = replace(labels, boxes=boxes, box_area=compute_box_areas(boxes))
    table = MatchTable(labels, table.detections, table.class_count, table.similarity)
    definite = find_definite_issues(labels, image_sizes, table.similarity)
    true_positives = table.get_matches(0.5).true_positives
    return find_suspected_issues(labels, table.detections, table.nearby_pairs.pairs, true_positives, definite)


def benchmark_injected_faults(scratch_directory, options):
    dataset = load_dataset(options.data, options.split)
    table = evaluate(options.weights, dataset).table
    true_positives = table.get_matches(0.5).true_positives
    matched_labels = np.full(len(table.detections), NO_INDEX)
    matched_labels[true_positives.detection_indices] = true_positives.label_indices
    injected_counts, reported_counts, correct_counts, rng = Counter(), Counter(), Counter(), np.random.default_rng(1)
    for _ in range(RUN_COUNT):
        labels, injected = inject_issues(table.labels, table.class_count, rng)
        reported = find_issues(table, labels, dataset.sizes)
        original_rows = np.where(
            reported.issue == IssueType.MISSING,
            matched_labels[reported.related_rows],
            np.flatnonzero(injected != IssueType.MISSING)[reported.label_rows],
        )
        is_correct = (original_rows != NO_INDEX) & (injected[original_rows] == reported.issue)
        injected_counts.update(injected.tolist())
        reported_counts.update(reported.issue.tolist())
        correct_counts.update(reported.issue[is_correct].tolist())
    original_counts = Counter(find_issues(table, table.labels, dataset.sizes).issue.tolist())
    yield "issue", "injected", "recall", "precision", f"reported on the {len(table.labels)} original labels"
    for issue in SUSPECTED_TYPES:
        recall = correct_counts[issue] / injected_counts[issue]
        precision = correct_counts[issue] / max(reported_counts[issue], 1)
        yield ISSUE_NAMES[issue], injected_counts[issue], f"{recall:.0%}", f"{precision:.0%}", original_counts[issue]
