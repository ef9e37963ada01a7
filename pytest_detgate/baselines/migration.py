"""Support for entries of format version 1, which keep their form until they are recorded again.

They have no labels, settings, statistics or group sizes, and fewer fields in their fingerprint.
"""

from collections.abc import Mapping, Set

import msgspec

from ..metrics.view import MetricView
from ..structures.arrays import IndexArray
from ..utils.formatting import format_list
from .coverage import ALLOWED_EXCLUDED_COUNT, RENAMED_CLASSES_HINT, InsufficientCoverageError
from .recording import compute_statistics
from .schema import NOT_RECORDED, BaselineEntry, EntrySummary, ImageRecord

MISSING_LABELS_NOTE = "This entry does not list its labels, so deleted labels go undetected until it is recorded again."


def is_version_1(entry: BaselineEntry) -> bool:
    return bool(entry.images) and entry.images[0].labels == NOT_RECORDED


def get_stored_row(image: ImageRecord) -> tuple[object, ...]:
    """Return the array that the file stores for `image`. In version 1, it has no element for labels."""
    return image.to_row()[:-1] if image.labels == NOT_RECORDED else image.to_row()


def fill_statistics(summary: EntrySummary, view: MetricView) -> EntrySummary:
    return summary if summary.statistics else msgspec.structs.replace(summary, statistics=compute_statistics(view))


def matches_fingerprint(recorded: Mapping[str, object] | None, current: Mapping[str, object] | None) -> bool:
    """Return whether both fingerprints exist and agree on the fields that `recorded` has."""
    return bool(recorded and current and all(current.get(name) == value for name, value in recorded.items()))


def validate_removed_classes(
    view: MetricView, recorded_classes: Set[int], removed_classes: Mapping[str, int], detected_classes: IndexArray
) -> None:
    """Raise if one of the `removed_classes` probably had labels, which a version 1 entry does not record.

    That is the case if `view` has labels of a class that is not in `recorded_classes`, which suggests a rename, or if
    the class is frequent in `detected_classes`, the classes of the entry's detections above conf.
    """
    added = [view.class_names[cls] for cls in view.labeled_classes if cls not in recorded_classes]
    counts = {name: (detected_classes == cls).sum() for name, cls in removed_classes.items()}
    if removed := [name for name, count in counts.items() if added or count > ALLOWED_EXCLUDED_COUNT]:
        added_text = f" and gained others ({format_list(added)})" if added else ""
        problem = f"Since the baseline was recorded, the dataset has lost classes ({format_list(removed)}){added_text}."
        raise InsufficientCoverageError(f"{problem} {RENAMED_CLASSES_HINT}")
