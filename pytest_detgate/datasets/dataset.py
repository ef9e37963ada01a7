"""The public `Dataset`, `Sample` and `load_dataset`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from ..errors import DetgateError, raise_if_any
from ..metrics.slicing import ImageSelector, parse_image_selector, select_images
from ..structures.arrays import NO_INDEX, BoolArray, FloatArray, ImageArray, IndexArray
from ..structures.metadata import Metadata, convert_rows_to_columns
from ..utils.concurrency import parallel_map
from ..utils.filesystem import FileSignatures, are_unchanged, record_signatures
from ..utils.formatting import escape_control_characters, format_count, format_function, format_list, quote
from .duplicates.search import Duplicate, find_duplicates, find_leaks
from .files import require_path
from .formats.parsed_dataset import ParsedDataset
from .images import FileSource, ImageSource
from .loading import LoadArguments, describe_ignored_labels, read_dataset, read_samples
from .splits import DEFAULT_SPLIT, SplitNotFoundError, find_sibling_split, is_split_name

if TYPE_CHECKING:
    import pandas as pd

type StrPath = str | os.PathLike[str]

_HASH_BATCH_SIZE = 64


def load_dataset(
    path: StrPath,
    split: str = DEFAULT_SPLIT,
    images: StrPath | None = None,
    metadata: StrPath | None = None,
    ignored_labels: str | None = None,
) -> Dataset:
    """Load a YOLO `data.yaml` or directory, a COCO JSON, a CVAT XML, a VOC or LabelMe directory, or unlabeled images.

    `images` is the image directory, for labels that do not locate their images. `metadata` is a CSV whose first column
    names the image. `ignored_labels` treats crowds and difficult objects as "regions" to ignore or as "objects".
    """
    source = _resolve_path(path, "dataset", "detgate_data")
    image_directory = None if images is None else _resolve_path(images, "image directory", "detgate_images")
    metadata_path = None if metadata is None else _resolve_path(metadata, "metadata", "detgate_metadata")
    return _load(LoadArguments(source, split, image_directory, metadata_path, ignored_labels))


def _resolve_path(path: StrPath, description: str, setting: str) -> Path:
    return require_path(Path(os.path.abspath(path)), description, setting)


def _load(arguments: LoadArguments, for_evaluation: bool = True) -> Dataset:
    with record_signatures() as signatures:
        parsed = read_dataset(arguments, for_evaluation)
    return Dataset(**vars(parsed), load_arguments=arguments, stat_signatures=signatures)


@dataclass(eq=False, repr=False, kw_only=True)
class Dataset(ParsedDataset, Sequence["Sample"]):
    """A sequence of samples. `names` lists the classes by index; the other fields are internal."""

    load_arguments: LoadArguments | None = None  # None if the dataset was created from samples.
    stat_signatures: FileSignatures = field(default_factory=dict)
    subset: str = ""  # The selection that produced this dataset from a larger one. It is part of baseline keys.
    parent: tuple[Dataset, IndexArray] | None = None  # That larger dataset, and the selected indices in it.
    cache_directory: Path | None = None  # For `leaks` and `duplicates`. The evaluator sets it.

    @classmethod
    def from_samples(cls, samples: Iterable[Mapping[str, object]], names: Iterable[str] | Mapping[int, str]) -> Dataset:
        """Create a dataset from `samples`, with the classes in `names`.

        Each sample is a dict of `name`, `image` (a path, a BGR array or a function that returns one), `boxes` (pixel
        x1, y1, x2, y2), `classes` (names or indices) and optionally `meta`.
        """
        with record_signatures() as signatures:
            parsed = read_samples(samples, names)
        parsed.validate()
        return cls(**vars(parsed), stat_signatures=signatures)

    def __len__(self) -> int:
        return len(self.image_names)

    def __iter__(self) -> Iterator[Sample]:
        return (Sample(self, index) for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Dataset: ...
    def __getitem__(self, index: int | slice) -> Sample | Dataset:
        if not isinstance(index, slice):
            return Sample(self, range(len(self))[index])
        bounds = ["" if bound is None else str(bound) for bound in (index.start, index.stop, index.step)]
        return self._create_subset(np.arange(len(self))[index], f"[{':'.join(bounds).removesuffix(':')}]")

    def __repr__(self) -> str:
        return f"<Dataset {self.title}: {format_count(len(self), 'image')}, {format_count(len(self.labels), 'label')}>"

    def where(self, images: ImageSelector | None = None, meta: Mapping[str, object] | None = None) -> Dataset:
        """Return the subset that matches `images` (a glob, a list of names or a function of the sample) and `meta`."""
        mask, descriptions = np.ones(len(self), bool), []
        if images is not None:
            try:
                images = parse_image_selector(images)
            except ValueError as error:
                raise DetgateError(f"images= {error}.") from None
            mask &= select_images(images, self.image_names, self)
            descriptions.append(f"images {_format_selector(images)}")
        if not isinstance(meta, Mapping | None):
            raise DetgateError(f'meta= must be a dict such as {{"camera": "B"}}, but got {meta!r}.')
        for key, selector in (meta or {}).items():
            if not self.image_metadata.has_key(key) and self.label_attributes.has_key(key):
                problem = f"{quote(key)} is an attribute of objects, but Dataset.where selects whole images."
                raise DetgateError(f"{problem} Pass this meta= to a marker or to report.where instead.")
            mask &= self.image_metadata.select(key, selector)
            descriptions.append(f"{key}={_format_selector(selector)}")
        return self._create_subset(np.flatnonzero(mask), ", ".join(descriptions))

    def leaks(self, against: StrPath | Dataset = "train") -> pd.DataFrame:
        """Return a row for each image that has a duplicate in `against`, which is a split, a path or a dataset."""
        other = self.load_related(against)
        return self._tabulate_duplicates(find_leaks(self, other, self.cache_directory), other)

    def duplicates(self) -> pd.DataFrame:
        """Return a row for each image that duplicates an earlier image of this dataset."""
        return self._tabulate_duplicates(find_duplicates(self, self.cache_directory), self)

    def load_related(self, against: StrPath | Dataset) -> Dataset:
        """Return the dataset that `against` denotes. For a path that has splits, that is the training split."""
        if isinstance(against, Dataset):
            return against
        if not isinstance(against, str | os.PathLike):
            raise DetgateError(f"against= must be a split, a path or a dataset, but got {against!r}.")
        if isinstance(against, str) and is_split_name(against):
            return self.load_split(against)
        arguments = LoadArguments(_resolve_path(against, "dataset", "against="), "train", ignored_labels="regions")
        try:
            return _load(arguments, for_evaluation=False)
        except SplitNotFoundError:
            return _load(replace(arguments, split=DEFAULT_SPLIT), for_evaluation=False)

    def load_split(self, split: str) -> Dataset:
        """Load another `split` of the same source for a duplicate search, which does not require labels."""
        current = self.load_arguments
        if current is None:
            raise DetgateError(f"A dataset created from samples has no split {quote(split)}. Pass a path or a dataset.")
        path = find_sibling_split(current.path, split) or current.path
        images = current.images and (find_sibling_split(current.images, split) or current.images)
        arguments = LoadArguments(path, split, images, ignored_labels=current.ignored_labels or "regions")
        try:
            return _load(arguments, for_evaluation=False)
        except SplitNotFoundError as error:
            raise SplitNotFoundError(error.problem, "Pass a split that exists, a path or a dataset.") from None

    def is_current(self) -> bool:
        """Return whether the files and directories that the dataset was read from are unchanged."""
        return are_unchanged(self.stat_signatures)

    @property
    def title(self) -> str:
        name = f"{self.source.parent.name}/{self.source.name}" if self.load_arguments else self.source.name
        selection = f"{self.split}, {self.subset}" if self.subset else self.split
        return escape_control_characters(f"{name} ({selection})")

    @property
    def is_labeled(self) -> bool:
        return not self.unlabeled_reason

    @cached_property
    def image_metadata(self) -> Metadata:
        directories = [name.rpartition("/")[0] for name in self.image_names]
        loaders = filter(None, (self.load_image_metadata, self.load_csv_metadata))
        columns = [column for load_rows in loaders for column in convert_rows_to_columns(load_rows())]
        return Metadata([("folder", directories), *columns], len(self))

    @cached_property
    def label_attributes(self) -> Metadata:
        rows = self.load_label_attributes() if self.load_label_attributes else []
        return Metadata(convert_rows_to_columns(rows), len(self.labels))

    @cached_property
    def keypoint_count(self) -> int:
        """The number of keypoints per label, or 0 if no label has any."""
        keypoints = self.load_keypoints() if self.load_keypoints else []
        return max((len(values) // 3 for values in keypoints if values), default=0)

    @cached_property
    def sizes(self) -> IndexArray:
        """The width and height of each image, or 0 if the image is missing and the labels declare no size."""
        sizes = self.known_sizes.copy()
        for index, source in enumerate(self.in_memory_images):
            if source:
                sizes[index] = source.size
        return sizes

    @cached_property
    def hashes(self) -> list[str | None]:
        """The hash of each image's content, which can change while its size and timestamps do not."""

        def hash_batch(indices: tuple[int, ...]) -> list[str | None]:
            return [self.get_image_source(index).compute_hash() if self.has_image(index) else None for index in indices]

        batches = list(batched(range(len(self)), _HASH_BATCH_SIZE, strict=False))
        return [content_hash for hashes in parallel_map(hash_batch, batches) for content_hash in hashes]

    def has_image(self, index: int) -> bool:
        return bool(self.paths[index] or (self.in_memory_images and self.in_memory_images[index]))

    def get_image_source(self, index: int) -> ImageSource:
        if self.in_memory_images and (source := self.in_memory_images[index]):
            return source
        if path := self.paths[index]:
            return FileSource(path, tuple(self.known_sizes[index].tolist()))
        raise DetgateError(f"The file of {self.image_names[index]} was not found. Set detgate_images to its directory.")

    def validate_image_files(self) -> None:
        missing = [name for index, name in enumerate(self.image_names) if not self.has_image(index)]
        hint = "Set detgate_images to their directory, or fetch them (`dvc pull`)."
        raise_if_any(missing, f"The files of some images in {self.source} were not found", hint)

    def _create_subset(self, indices: IndexArray, description: str) -> Dataset:
        if not len(indices):
            raise DetgateError(f"{description} selects none of the {format_count(len(self), 'image')} of {self.title}.")
        new_indices = np.full(len(self), NO_INDEX, np.int32)
        new_indices[indices] = np.arange(len(indices))
        label_images = new_indices[self.labels.image]
        label_rows = np.flatnonzero(label_images != NO_INDEX)
        label_rows = label_rows[np.argsort(label_images[label_rows], kind="stable")]
        labels = replace(self.labels.take(label_rows), image=label_images[label_rows])
        outdated_notes = describe_ignored_labels(self.labels)
        return replace(
            self,
            subset=", ".join(filter(None, [self.subset, description])),
            parent=(self, indices),
            image_names=_take_items(self.image_names, indices),
            paths=_take_items(self.paths, indices),
            known_sizes=self.known_sizes[indices],
            in_memory_images=_take_items(self.in_memory_images, indices),
            image_ids=_take_items(self.image_ids, indices),
            load_image_metadata=_take_items_lazily(self.load_image_metadata, indices),
            load_csv_metadata=_take_items_lazily(self.load_csv_metadata, indices),
            labels=labels,
            load_segmentations=_take_items_lazily(self.load_segmentations, label_rows),
            load_keypoints=_take_items_lazily(self.load_keypoints, label_rows),
            load_label_attributes=_take_items_lazily(self.load_label_attributes, label_rows),
            notes=[note for note in self.notes if note not in outdated_notes] + describe_ignored_labels(labels),
        )

    def _tabulate_duplicates(self, duplicates: list[Duplicate], other: Dataset) -> pd.DataFrame:
        import pandas as pd

        rows = [(self.image_names[index], other.image_names[match], kind) for index, match, kind in duplicates]
        return pd.DataFrame(rows, columns=["image", "copy", "kind"])


@dataclass(frozen=True, repr=False)
class Sample:
    """One image and its labels."""

    _dataset: Dataset
    _index: int

    @property
    def name(self) -> str:
        return self._dataset.image_names[self._index]

    @property
    def path(self) -> Path | None:
        """The image file, or None if the image is in memory or missing."""
        path = self._dataset.paths[self._index]
        return None if path is None else Path(path)

    @property
    def meta(self) -> Mapping[str, Any]:
        """The image's metadata. Keys are case-insensitive, and a missing value is None."""
        return self._dataset.image_metadata.get_row(self._index)

    @property
    def boxes(self) -> FloatArray:
        """The pixel x1, y1, x2, y2 of each label."""
        return self._copy_rows(self._dataset.labels.boxes)

    @property
    def classes(self) -> IndexArray:
        """The index of each label's class in the dataset's `names`."""
        return self._copy_rows(self._dataset.labels.cls)

    @property
    def ignored(self) -> BoolArray:
        """A mask of the crowd regions and difficult objects, which count as neither detected nor missed."""
        return self._copy_rows(self._dataset.labels.ignored)

    def image(self) -> ImageArray:
        """Return the BGR uint8 pixels, after EXIF rotation."""
        return self._dataset.get_image_source(self._index).load()

    def __repr__(self) -> str:
        return f"<Sample {self.name!r}: {format_count(len(self.classes), 'label')}>"

    def _copy_rows[T: np.generic](self, column: NDArray[T]) -> NDArray[T]:
        return column[self._dataset.labels.get_image_rows(self._index)].copy()


def _take_items[T](items: Sequence[T], indices: IndexArray) -> list[T]:
    return [items[index] for index in indices.tolist()] if items else []


def _take_items_lazily[T](
    load: Callable[[], Sequence[T]] | None, indices: IndexArray
) -> Callable[[], Sequence[T]] | None:
    return None if load is None else lambda: _take_items(load(), indices)


def _format_selector(selector: object) -> str:
    """Return a description of `selector` that is stable across runs, because baseline keys contain it."""
    if callable(selector):
        return format_function(selector)
    if isinstance(selector, list | tuple | set | frozenset):
        return f"[{format_list(sorted(map(str, selector)), 3)}]"
    return str(selector)
