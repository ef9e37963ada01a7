"""The mapping from a model's classes to a dataset's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..datasets.dataset import Dataset
from ..errors import DetgateError, format_suggestion
from ..structures.arrays import NO_INDEX
from ..structures.class_names import ClassNames
from ..structures.columns import Detections, Labels
from ..utils.formatting import format_list, quote

type ClassMap = Mapping[str, Sequence[str]]


class ClassMapping:
    """A match by name, after `class_map`. If the model or the dataset has no names, the match is by index.

    `is_complete` means that `classes` are all of the model's classes, and not only those that it detected.
    """

    def __init__(self, classes: Sequence[str | int], is_complete: bool, dataset: Dataset, class_map: ClassMap) -> None:
        self._dataset, self.merged_classes = dataset, _find_merged_classes(dataset, class_map)
        classes = _rename_classes(classes, is_complete, class_map)
        texts = list(map(str, classes))
        are_numbers = texts == list(map(str, range(len(texts)))) if is_complete else all(map(str.isdecimal, texts))
        # Numeric names are indices, unless the dataset has them too, as for digits.
        if are_numbers and (not dataset.has_class_names or set(dataset.names).isdisjoint(texts)):
            classes, is_complete = list(map(int, classes)), False
        names = list(_resolve_dataset_names(classes, is_complete, dataset))
        for index, name in enumerate(dataset.names):
            names[index] = self.merged_classes.get(name, names[index])
        self.class_names, self.is_complete = ClassNames(names), is_complete
        self.target_names = [self._get_target_name(cls) for cls in classes]
        indices = [self.class_names.find(name) for name in self.target_names]
        self.target_indices = np.array([NO_INDEX if index is None else index for index in indices], np.int32)
        self.unsupported_classes = frozenset(self.class_names.unique_indices if is_complete else ()).difference(indices)

    def require_common_class(self) -> None:
        if self.target_names and self.target_indices.max() < 0:
            hint = "Map them in detgate_class_map."
            if not self._dataset.has_class_names:
                hint = "Give the dataset `names`, or the detector `.names`."
            raise DetgateError(
                f"The model and the dataset have no class in common.\n  model: {format_list(self.target_names)}\n"
                f"  dataset: {format_list(self.class_names.names)}\n{hint}"
            )

    def map_labels(self, labels: Labels) -> Labels:
        """Return `labels` with one index for all classes of the same name."""
        if len(self.class_names.unique_indices) == len(self.class_names.names):
            return labels
        first_indices = np.array([self.class_names.find(name) for name in self.class_names.names], np.int32)
        return replace(labels, cls=first_indices[labels.cls])

    def map_detections(self, detections: Detections) -> Detections:
        """Return `detections` with the dataset's class indices, excluding classes that the dataset lacks."""
        mapped = replace(detections, cls=self.target_indices[detections.cls])
        return mapped if self.target_indices.min(initial=0) >= 0 else mapped.take(mapped.cls >= 0)

    def list_notes(self, labels: Labels, detections: Detections, conf: float) -> list[str]:
        """Describe the classes that are merged or unmatched. `detections` have the model's class indices."""
        notes, names = [], self.class_names.names
        for name, parts in self.get_merge_map().items():
            summary = format_list(parts)
            notes.append(f"These classes are merged into {quote(name)}, as the model has one for them: {summary}.")
        if self.unsupported_classes and self._dataset.is_labeled:
            counts = np.bincount(labels.cls[~labels.ignored], minlength=len(names))
            classes = sorted(self.unsupported_classes, key=lambda cls: -counts[cls])
            summary = format_list(f"{names[cls]} ({counts[cls]})" for cls in classes)
            notes.append(f"The model lacks these classes, so their labels are misses: {summary}.")
        if unknown_classes := np.flatnonzero(self.target_indices < 0).tolist():
            counts = np.bincount(detections.cls[detections.score > conf], minlength=len(self.target_names))
            classes = sorted(unknown_classes, key=lambda cls: -counts[cls])
            summary = format_list(f"{self.target_names[cls]} ({counts[cls]})" for cls in classes)
            notes.append(f"The dataset lacks these classes, so their detections are excluded: {summary}.")
        return notes

    def get_merge_map(self) -> ClassMap:
        merged = self.merged_classes
        return {name: [part for part in merged if merged[part] == name] for name in dict.fromkeys(merged.values())}

    def _get_target_name(self, cls: str | int) -> str:
        names = self.class_names.names
        if isinstance(cls, str):
            index = ClassNames(self._dataset.names).find(cls) if self.merged_classes else None
            return cls if index is None else names[index]
        if cls >= len(names):
            raise DetgateError(
                f"The detector has no class names and reports class {cls}, but the dataset's classes are 0 to "
                f"{len(names) - 1}. Give it .names, or add `{cls} = name` to detgate_class_map."
            )
        return names[cls]


def _find_merged_classes(dataset: Dataset, class_map: ClassMap) -> dict[str, str]:
    dataset_names, merged = ClassNames(dataset.names), dict[str, str]()
    for name, targets in class_map.items():
        for target in targets:
            index = dataset_names.find(target)
            if index is None and (dataset.has_class_names or (dataset.is_labeled and len(targets) > 1)):
                hint = format_suggestion(target, dataset.names)
                raise DetgateError(f"detgate_class_map: the dataset has no class {quote(target)}. {hint}")
            if index is not None and len(targets) > 1 and merged.setdefault(dataset.names[index], name) != name:
                conflict = f"{quote(merged[dataset.names[index]])} and {quote(name)}"
                raise DetgateError(f"detgate_class_map merges {quote(target)} into both {conflict}. Keep one.")
    return merged


def _rename_classes(classes: Sequence[str | int], is_complete: bool, class_map: ClassMap) -> list[str | int]:
    model_names, new_names = ClassNames(list(map(str, classes))), {}
    for name, targets in class_map.items():
        index = model_names.find(name)
        if index is not None:
            new_names[model_names.names[index]] = targets[0] if len(targets) == 1 else name
        # One map may serve two models, of which one already has the target name.
        elif is_complete and all(model_names.find(target) is None for target in targets):
            hint = format_suggestion(name, model_names.names)
            raise DetgateError(f"detgate_class_map: the model has no class {quote(name)}. {hint}")
    return [new_names.get(str(cls), cls) for cls in classes]


def _resolve_dataset_names(classes: Sequence[str | int], is_complete: bool, dataset: Dataset) -> Sequence[str]:
    if dataset.has_class_names:
        return dataset.names
    if is_complete:
        return [*map(str, classes), *dataset.names[len(classes) :]]
    class_count = max([len(dataset.names), *(cls + 1 for cls in classes if isinstance(cls, int))])
    numbers = [str(index) for index in range(class_count)]
    return numbers if dataset.is_labeled else [*numbers, *sorted({cls for cls in classes if isinstance(cls, str)})]
