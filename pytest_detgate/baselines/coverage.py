"""The alignment of a dataset with a baseline entry, and checks that it covers enough of each class and slice."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from ..datasets.dataset import Dataset
from ..errors import DetgateError
from ..metrics.slicing import EvaluationDataset, SliceSpec, select_images
from ..metrics.view import MetricView
from ..structures.arrays import NO_INDEX, BoolArray, IndexArray, find_rows, find_run_starts, make_mask
from ..structures.class_names import fold_name
from ..structures.columns import Labels, Objects
from ..structures.metadata import Metadata
from ..utils.formatting import escape_control_characters, format_count, format_list, quote
from .schema import ImageRecord, SliceRecord

MAX_EXCLUDED_FRACTION = 0.1
ALLOWED_EXCLUDED_COUNT = 2  # Objects or images, so that one corrected label does not invalidate a small class.
MAX_LISTED_CLASSES = 5
LIMIT_TEXT = f"(limit: {MAX_EXCLUDED_FRACTION:.0%})"
RENAMED_CLASSES_HINT = "If they were renamed, add `old = new` to detgate_class_map."


class InsufficientCoverageError(DetgateError):
    """Too little can be compared. The caller appends the next step, which depends on the source of the baseline."""


class ImageAlignment:
    """Images are matched by content, so they may be renamed. An image without a file is matched by name and size."""

    def __init__(self, records: Sequence[ImageRecord], dataset: Dataset, role: str = "baseline") -> None:
        self.records, self.role, self._image_names = records, role, dataset.image_names
        self._index_by_name = {record.name: index for index, record in enumerate(records)}
        self._indices_by_hash: dict[str | None, deque[int]] = defaultdict(deque)
        for index, record in enumerate(records):
            self._indices_by_hash[record.content_hash].append(index)
        matches = map(self._match_image, self._image_names, dataset.hashes, dataset.sizes.tolist(), strict=True)
        # For each current image, the index of the record of the identical image, or NO_INDEX.
        self.identical_indices = np.fromiter(matches, int, len(dataset))
        self.is_compared = self.identical_indices != NO_INDEX
        # A changed image is not compared, but the record with its name still shows which objects it had.
        same_name_indices = np.array([self._index_by_name.get(name, NO_INDEX) for name in self._image_names])
        self.record_indices = np.where(self.is_compared, self.identical_indices, same_name_indices)
        self.removed_indices = np.setdiff1d(np.arange(len(records)), self.record_indices)
        self.is_new = self.record_indices == NO_INDEX

    @property
    def has_all_records(self) -> bool:
        """Whether no recorded image was changed or removed."""
        return bool((self.is_compared | self.is_new).all()) and not len(self.removed_indices)

    @property
    def has_same_images(self) -> bool:
        return self.has_all_records and not self.is_new.any()

    @cached_property
    def removed_names(self) -> list[str]:
        return [self.records[index].name for index in self.removed_indices.tolist()]

    def validate_overlap(self, is_exempt: BoolArray | bool = False) -> None:
        """Raise if too many images cannot be compared. The current images in `is_exempt` do not count."""
        excluded_count = int((~(self.is_compared | is_exempt)).sum()) + len(self.removed_indices)
        total_count = max(len(self._image_names) - int(np.sum(is_exempt)), len(self.records))
        if exceeds_exclusion_limit(excluded_count, total_count, allowed_count=0):
            counts = f"{excluded_count:,} of {total_count:,}"
            heading = f"Too many images differ from the {self.role}'s: {counts} {LIMIT_TEXT}:"
            raise InsufficientCoverageError("\n  ".join([heading, *self.describe_excluded()]))

    def describe_excluded(self) -> list[str]:
        is_changed = self.record_indices != self.identical_indices
        new, changed = (list(compress(self._image_names, mask)) for mask in (self.is_new, is_changed))
        groups = [("new image", new), ("changed image", changed), ("removed image", self.removed_names)]
        return [
            f"{format_count(len(names), noun)} not compared: {format_list(names, 5)}."
            for noun, names in groups
            if names
        ]

    def _match_image(self, name: str, content_hash: str | None, size: list[int]) -> int:
        if (index := self._index_by_name.get(name)) is not None:
            record = self.records[index]
            if not (record.content_hash and content_hash):
                return index if [record.width, record.height] == size else NO_INDEX
            if record.content_hash == content_hash:
                return index
        indices = self._indices_by_hash.get(content_hash) if content_hash else None
        if not indices:
            return NO_INDEX
        indices.rotate(-1)  # Assign duplicates round-robin, so that none of their records counts as removed.
        return indices[-1]


class ObjectPartition(NamedTuple):
    """The labels or detections that a comparison should cover, by outcome. `image` indexes the current dataset."""

    noun: str
    compared: Objects
    on_changed_images: Objects  # Including new images.
    deleted: Objects  # From images that still exist.
    on_removed_images: Objects  # Here, `image` indexes `ImageAlignment.removed_indices`.


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """The images and objects that a comparison with a baseline entry includes and excludes."""

    alignment: ImageAlignment
    class_names: Sequence[str]  # The current classes, followed by those that only the entry has.
    before: MetricView
    after: MetricView
    labels: ObjectPartition
    detections: ObjectPartition  # Those above conf, for the gates that do not use labels.
    group_sizes: Mapping[str, Mapping[str, int]]  # From `compute_group_sizes`, when the entry was recorded.
    slices: Mapping[str, SliceRecord]
    recorded_true_positives: Mapping[int, int]  # By current class. Empty if they were counted at another IoU.
    is_exempt: BoolArray  # The new images that count as neither compared nor excluded.

    def validate_images(self, view: MetricView, glob: str | None) -> None:
        """Check `view`, a slice of the whole current dataset. `glob` is set if it alone selects the slice's images."""
        alignment, image_indices = self.alignment, view.image_indices[~self.is_exempt[view.image_indices]]
        removed = list(compress(alignment.removed_names, self._select_removed(view, glob)))
        if glob is not None:  # An image that was renamed out of the slice counts as removed.
            names = [record.name for record in alignment.records]
            known = np.append(alignment.record_indices[image_indices], alignment.removed_indices)
            removed += [names[index] for index in np.setdiff1d(np.flatnonzero(select_images(glob, names, ())), known)]
        changed_indices = image_indices[~alignment.is_compared[image_indices]]
        excluded = [*(view.info.dataset.image_names[index] for index in changed_indices), *removed]
        total_count = len(image_indices) + len(removed)
        if exceeds_exclusion_limit(len(excluded), total_count):
            raise InsufficientCoverageError(
                f"{self._format_excess('images', view)} "
                f"{len(excluded):,} of {total_count:,} are new, changed or removed ({format_list(excluded, 3)})."
            )

    def validate_objects(
        self, objects: ObjectPartition, view: MetricView, glob: str | None, classes: Set[int | None]
    ) -> None:
        """Check the `objects` of `classes` in `view`. None in `classes` means the overall metric."""
        if not (len(objects.on_changed_images) or len(objects.deleted) or len(objects.on_removed_images)):
            return
        counts = self._count_outcomes(objects, view, glob)
        if problems := self._list_problems(counts, classes):
            lines = [self._format_excess(objects.noun, view)]
            lines += problems[:MAX_LISTED_CLASSES]
            if len(problems) > MAX_LISTED_CLASSES:
                lines.append(f"and {len(problems) - MAX_LISTED_CLASSES:,} more classes")
            if counts[len(self.after.class_names) :].any():
                lines.append(f"The dataset has lost classes. {RENAMED_CLASSES_HINT}")
            raise InsufficientCoverageError("\n  ".join(lines))

    def validate_label_positions(self, classes: Set[int | None]) -> None:
        """Raise if the labels of `classes` were displaced, as by a faulty export, so that both models miss them."""
        true_positives = self.before.compute_class_counts(self.before.info.operating_point).tp
        for cls, recorded_count in self.recorded_true_positives.items():
            decrease = recorded_count - true_positives[cls]
            if (cls in classes or None in classes) and decrease > max(ALLOWED_EXCLUDED_COUNT, recorded_count / 2):
                raise InsufficientCoverageError(
                    f"The baseline found {format_count(recorded_count, 'label')} of {quote(self.class_names[cls])} "
                    f"when it was recorded, and the same detections find {true_positives[cls]:,} of the current "
                    "labels. Check how those labels were changed."
                )

    def validate_group_sizes(self, meta: Mapping[str, object], by: str | None) -> None:
        """Raise if a metadata value that `meta` or `by` selects has lost too many of its images or labels."""
        dataset = self.after.info.dataset
        for key in [*meta, by] if by else meta:
            metadata, sizes = _find_metadata(dataset, key), self.group_sizes.get(fold_name(key))
            if metadata is None or sizes is None:
                continue
            groups = metadata.group_rows(key)
            if key in meta:
                is_selected = metadata.select(key, meta[key])
                sizes = {value: sizes[value] for value in sizes if value in groups and is_selected[groups[value][0]]}
            for value, recorded_size in sizes.items():
                size = len(groups.get(value, ()))
                if exceeds_exclusion_limit(recorded_size - size, recorded_size):
                    count = format_count(recorded_size, "image" if metadata is dataset.image_metadata else "label")
                    raise InsufficientCoverageError(
                        f"{escape_control_characters(f'{key}={value}')} had {count} when the baseline was recorded "
                        f"and has {size:,} now, so too much of it cannot be compared {LIMIT_TEXT}."
                    )

    def validate_slice(self, spec: SliceSpec, view: MetricView) -> None:
        """Raise if `view`, the slice `spec` of the current dataset, lacks too much of what `spec` used to select."""
        if (record := self.slices.get(str(spec))) is None:
            return
        was_selected = _decode_mask(record.image_mask, len(self.alignment.records))
        indices = self.alignment.record_indices[view.image_indices]
        remaining_count = was_selected[np.unique(indices[indices != NO_INDEX])].sum()
        for noun, before, after in (
            ("image", int(was_selected.sum()), int(remaining_count)),
            ("label", record.label_count, view.count_labels(None)),
        ):
            if exceeds_exclusion_limit(before - after, before):
                raise InsufficientCoverageError(
                    f"The slice ({view.scope}) had {format_count(before, noun)} when the baseline was recorded and "
                    f"has {after:,} of them now, so too much of it cannot be compared {LIMIT_TEXT}."
                )

    def describe_deleted_labels(self) -> list[str]:
        counts = np.bincount(self.labels.deleted.cls, minlength=len(self.class_names))
        classes = [f"{name} ({count:,})" for name, count in zip(self.class_names, counts, strict=True) if count]
        note = f"{format_count(int(counts.sum()), 'label')} removed since the baseline was recorded"
        return [f"{note}: {format_list(classes, 5)}."] if classes else []

    def _format_excess(self, noun: str, view: MetricView) -> str:
        scope = f" of the slice ({view.scope})" if view.scope else ""
        return f"Too many {noun}{scope} cannot be compared with the {self.alignment.role} {LIMIT_TEXT}:"

    def _list_problems(self, counts: IndexArray, classes: Set[int | None]) -> list[str]:
        """Describe each of `classes` that exceeds the limit, given the `counts` from `_count_outcomes`."""
        totals, excluded, deleted = counts.sum(axis=1), counts[:, 1:].sum(axis=1), counts[:, 2]
        problems = []
        for cls in np.flatnonzero(excluded).tolist():
            # The overall metric would not show that a class was merged or relabeled, so its deleted labels count.
            count = excluded[cls] if cls in classes else deleted[cls]
            if (cls in classes or None in classes) and self._exceeds_class_limit(count, totals[cls], cls):
                problems.append(f"{quote(self.class_names[cls])}: {_format_outcomes(counts[cls])}")
        if not problems and None in classes and exceeds_exclusion_limit(int(excluded.sum()), int(totals.sum())):
            problems.append(f"all classes: {_format_outcomes(counts.sum(axis=0))}")
        return problems

    def _exceeds_class_limit(self, excluded_count: int, total_count: int, cls: int) -> bool:
        if exceeds_exclusion_limit(excluded_count, total_count):
            return True
        if not exceeds_exclusion_limit(excluded_count, total_count, ALLOWED_EXCLUDED_COUNT - 1):
            return False
        # Two excluded losses and one compared loss could be a collapse of the class that passes as noise.
        before, after = (view.compute_class_counts(view.info.operating_point).tp for view in (self.before, self.after))
        return cls < len(after) and bool(after[cls] < before[cls])

    def _select_removed(self, view: MetricView, glob: str | None) -> BoolArray:
        """Return a mask of the removed images that are known to have been in the slice."""
        names, is_unsliced = self.alignment.removed_names, view.selection.image_indices is None
        return np.full(len(names), is_unsliced) if glob is None else select_images(glob, names, ())

    def _count_outcomes(self, objects: ObjectPartition, view: MetricView, glob: str | None) -> IndexArray:
        """Count the `objects` in `view`, with a row for each class and a column for each outcome."""
        selection = view.selection
        if selection.label_rows is None:
            on_current_images = objects.compared, objects.on_changed_images, objects.deleted
            groups = [_select_on_images(group, selection.image_indices) for group in on_current_images]
            removed = _select_on_images(objects.on_removed_images, np.flatnonzero(self._select_removed(view, glob)))
            groups.append(replace(removed, image=np.full(len(removed), NO_INDEX, np.int32)))
        else:  # Only the current labels have attributes.
            labels = _select_on_images(view.full_table.labels.take(selection.label_rows), selection.image_indices)
            groups = list(split_labels(labels, self.alignment))
        groups[1] = groups[1].take(~self.is_exempt[groups[1].image])
        counts = np.zeros((len(self.class_names), 4), int)
        for column, group in enumerate(groups):
            counts[:, column] = np.bincount(group.cls[selection.compute_object_mask(group)], minlength=len(counts))
        return counts


def exceeds_exclusion_limit(excluded_count: int, total_count: int, allowed_count: int = ALLOWED_EXCLUDED_COUNT) -> bool:
    return excluded_count > allowed_count and excluded_count / total_count > MAX_EXCLUDED_FRACTION


def split_labels(labels: Labels, alignment: ImageAlignment) -> tuple[Labels, Labels]:
    """Split the `labels` that are not ignored into those on compared images and the others."""
    is_compared = alignment.is_compared[labels.image]
    return labels.take(~labels.ignored & is_compared), labels.take(~labels.ignored & ~is_compared)


def find_deleted_labels(recorded: Labels, current: Labels) -> Labels:
    """Return the quantized `recorded` labels beyond the `current` count of their image and class, moved or not."""
    recorded_keys, current_keys = (labels.image.astype(np.int64) << 32 | labels.cls for labels in (recorded, current))
    current_keys = np.sort(current_keys)
    current_counts = current_keys.searchsorted(recorded_keys, "right") - current_keys.searchsorted(recorded_keys)
    # Labels with an unchanged position sort first, so that they count as the remaining ones.
    is_moved = ~np.isin(_encode_positions(recorded), _encode_positions(current))
    order = np.lexsort((is_moved, recorded_keys))
    starts = np.flatnonzero(find_run_starts(recorded_keys[order]))
    ranks = np.arange(len(order)) - np.repeat(starts, np.diff(starts, append=len(order)))
    return recorded.take(make_mask(order[ranks >= current_counts[order]], len(recorded)))


def compute_group_sizes(dataset: EvaluationDataset, keys: Iterable[str]) -> dict[str, dict[str, int]]:
    """Count the images or labels with each value of the metadata `keys`. An entry stores no other metadata."""
    return {
        fold_name(key): {value: len(rows) for value, rows in metadata.group_rows(key).items()}
        for key in keys
        if (metadata := _find_metadata(dataset, key)) is not None
    }


def record_slice(spec: SliceSpec, view: MetricView) -> SliceRecord:
    """Describe `view`, the slice `spec` of a whole dataset. An entry's labels already show a size or a fixed region."""
    counts_labels = view.selection.label_rows is not None or (callable(spec.region) and view.selection.regions)
    return SliceRecord(_encode_mask(view.image_mask), view.count_labels(None) if counts_labels else 0)


def align_slice(record: SliceRecord, alignment: ImageAlignment) -> SliceRecord:
    """Return `record` with one bit for each current image, instead of each recorded one."""
    was_selected = _decode_mask(record.image_mask, len(alignment.records))
    return SliceRecord(_encode_mask(was_selected[alignment.record_indices] & ~alignment.is_new), record.label_count)


def _encode_mask(mask: BoolArray) -> str:
    return np.packbits(mask).tobytes().hex()


def _decode_mask(text: str, length: int) -> BoolArray:
    return np.unpackbits(np.frombuffer(bytes.fromhex(text), np.uint8), count=length).astype(bool)


def _find_metadata(dataset: EvaluationDataset, key: str) -> Metadata | None:
    if dataset.image_metadata.has_key(key):
        return dataset.image_metadata
    return dataset.label_attributes if dataset.label_attributes.has_key(key) else None


def _encode_positions(labels: Labels) -> IndexArray:
    """Pack the image index and the center of each quantized label into one integer."""
    x, y = labels.boxes[:, :2].clip(0, 2**16 - 1).astype(np.int64).T
    positions: IndexArray = labels.image.astype(np.int64) << 32 | x << 16 | y
    return positions


def _select_on_images[T: Objects](objects: T, image_indices: IndexArray | None) -> T:
    return objects if image_indices is None else objects.take(find_rows(objects.image, image_indices))


def _format_outcomes(counts: IndexArray) -> str:
    outcomes = ["on new or changed images", "deleted or relabeled", "on removed images"]
    parts = [f"{count:,} {outcome}" for count, outcome in zip(counts[1:].tolist(), outcomes, strict=True) if count]
    return f"of {int(counts.sum()):,}, {' and '.join(parts)}"
