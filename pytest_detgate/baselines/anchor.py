"""An entry's anchor: the detections of its first model, against which small regressions add up."""

from itertools import compress

import numpy as np
from msgspec.structs import replace

from ..errors import DetgateError
from ..evaluation.evaluation import Evaluation
from ..metrics.definitions import F1
from ..metrics.significance import is_significantly_better
from ..metrics.view import MetricView
from ..structures.arrays import BoolArray
from ..structures.geometry import Geometry
from .pairing import load_entry_view, pair_with_entry
from .recording import serialize_detections
from .schema import Anchor
from .store import StoredEntry

MOVE_ALPHA = 0.005  # An anchor that moved to a model that was better by chance would fail its equally good successors.
# When the anchor moves, a class whose recall has decreased by more than this keeps its detections.
MAX_CLASS_REGRESSION = 0.05


def get_anchor_entry(stored: StoredEntry) -> StoredEntry | None:
    """Return the anchor of `stored` as an entry of the images that it covers, or None if `stored` is its own anchor."""
    entry, anchor = stored.entry, stored.entry.anchor
    if anchor is None:
        return None
    rows = anchor.detections
    anchor_entry = replace(
        entry,
        **{name: getattr(anchor, name) for name in ("model", "conf", "class_conf", "min_score", "cut_at_conf")},
        classes=entry.dataset_classes,
        images=[replace(image, detections=rows[image.name]) for image in entry.images if image.name in rows],
        fingerprint=None,
        statistics={},
        slices={},
        anchor=None,
    )
    return StoredEntry(anchor_entry, f"in {stored.source}", role="anchor")


def derive_anchor(evaluation: Evaluation, recorded: StoredEntry, previous: StoredEntry) -> Anchor | None:
    """Return the anchor of `recorded`, which has all images of `evaluation` and replaces `previous`.

    It depends only on both entries and the labels, so that any machine can verify it.
    """
    if not evaluation.dataset.is_labeled:
        return None
    if recorded.entry.compute_digest() == previous.entry.compute_digest():
        return previous.entry.anchor
    previous_anchor = get_anchor_entry(previous)
    try:
        step = pair_with_entry(evaluation, previous, recorded)
        pair = pair_with_entry(evaluation, previous_anchor, recorded) if previous_anchor else step
    except DetgateError:  # Such an entry is replaced only with an acceptance, which moves the anchor.
        return None
    old, new = pair.before, load_entry_view(evaluation, recorded)
    old_rows, new_rows = old.full_table.detections, new.full_table.detections
    is_covered, keeps_class = old.image_mask, np.ones(len(old.class_names), bool)
    if not step.is_identical:
        keeps_class = select_anchored_classes(old, pair.after)
    if not keeps_class.all():
        is_covered = new.image_mask
    elif old.info.operating_point.is_equivalent(new.info.operating_point, new_rows.take(step.is_added[new_rows.image])):
        is_covered = is_covered | step.is_added
    if not keeps_class.any() or (pair.is_identical and is_covered.all()):
        return None

    is_replaced = is_covered[new_rows.image] & ~(old.image_mask[new_rows.image] & keeps_class[new_rows.cls])
    detections = old_rows.take(keeps_class[old_rows.cls]).concatenate(new_rows.take(is_replaced))
    rows = serialize_detections(detections, len(is_covered), Geometry(recorded.entry.key.geometry))
    has_moved, class_infos = not keeps_class.all(), [(old if keeps else new).info for keeps in keeps_class]
    default_conf, classes = (new if has_moved else old).info.operating_point.conf, old.info.class_names.unique_indices
    confs = {old.class_names[cls]: class_infos[cls].operating_point.get_conf(cls) for cls in classes}
    return Anchor(
        model=(recorded if has_moved else previous_anchor or previous).entry.model,
        conf=default_conf,
        class_conf={name: conf for name, conf in confs.items() if conf != default_conf},
        min_score=min(info.min_score for info in class_infos),
        cut_at_conf=any(info.is_filtered_at_conf for info in class_infos),
        detections=dict(compress(zip(evaluation.dataset.image_names, rows, strict=True), is_covered)),
    )


def select_anchored_classes(anchor: MetricView, model: MetricView) -> BoolArray:
    """Return the classes that keep the detections of `anchor`: all, unless `model` is significantly better."""
    if not is_significantly_better(anchor, model, F1, MOVE_ALPHA):
        return np.ones(len(anchor.class_names), bool)
    old, new = (view.compute_class_counts(view.info.operating_point).tp for view in (anchor, model))
    is_regressed: BoolArray = old - new > MAX_CLASS_REGRESSION * anchor.label_counts
    return is_regressed
