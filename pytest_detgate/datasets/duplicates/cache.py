"""The cache of the duplicate search, its keys, and the part of `Dataset` that they depend on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import msgspec
from xxhash import xxh3_128_hexdigest

from ...structures.columns import Labels
from ...utils.cache import KeyValueStore
from ..images import ImageSource

ALGORITHM_VERSION = 1  # Increment this with any change to the features or to the decisions.
MAX_CACHE_BYTES = 2**30


class SearchableDataset(Protocol):
    names: list[str]
    image_names: list[str]
    labels: Labels

    @property
    def hashes(self) -> Sequence[str | None]: ...
    def __len__(self) -> int: ...
    def get_image_source(self, index: int) -> ImageSource: ...
    def validate_image_files(self) -> None: ...


def open_cache(directory: Path | None) -> KeyValueStore:
    return KeyValueStore(None if directory is None else Path(directory, "copies-cache.sqlite"), MAX_CACHE_BYTES)


def compute_key(*parts: object) -> str:
    return xxh3_128_hexdigest(msgspec.msgpack.encode([ALGORITHM_VERSION, parts]))


def compute_image_key(dataset: SearchableDataset, index: int) -> str:
    """Return a key of all that a decision about image `index` depends on: its content and its labels."""
    labels, rows = dataset.labels, dataset.labels.get_image_rows(index)
    class_names = [dataset.names[cls] for cls in labels.cls[rows].tolist()]
    return compute_key(dataset.hashes[index], len(labels) > 0, class_names, labels.boxes[rows].tobytes())
