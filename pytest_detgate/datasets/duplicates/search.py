"""Entry points of the duplicate search."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from ...utils.cache import KeyValueStore
from .cache import SearchableDataset, compute_image_key, compute_key, open_cache


class Duplicate(NamedTuple):
    image_index: int
    match_index: int  # In the dataset that was searched.
    kind: str


def find_leaks(dataset: SearchableDataset, other: SearchableDataset, cache_directory: Path | None) -> list[Duplicate]:
    return _search(dataset, other, [len(other)] * len(dataset), open_cache(cache_directory))


def find_duplicates(dataset: SearchableDataset, cache_directory: Path | None) -> list[Duplicate]:
    return _search(dataset, dataset, range(len(dataset)), open_cache(cache_directory))


def _search(
    queries: SearchableDataset, targets: SearchableDataset, stop_indices: Sequence[int], cache: KeyValueStore
) -> list[Duplicate]:
    """Search for each image `i` of `queries` among the first `stop_indices[i]` images of `targets`."""
    queries.validate_image_files()
    targets.validate_image_files()
    first_index_by_hash = {content_hash: index for index, content_hash in reversed(list(enumerate(targets.hashes)))}
    label_bytes = (column.tobytes() for column in (targets.labels.image, targets.labels.cls, targets.labels.boxes))
    targets_key = compute_key(targets.image_names, targets.hashes, targets.names, *label_bytes)
    duplicates, keys = [], {}
    for index, stop_index in enumerate(stop_indices):
        identical_index = first_index_by_hash.get(queries.hashes[index], stop_index)
        if identical_index < stop_index:
            duplicates.append(Duplicate(index, identical_index, "identical"))
        elif stop_index:
            image_key = compute_image_key(queries, index)
            keys[index] = compute_key("search", targets_key, stop_index, queries.image_names[index], image_key)

    results = cache.read(keys.values())
    if uncached_indices := [index for index, key in keys.items() if key not in results]:
        from .near_duplicates import NearDuplicateSearch

        for matches in NearDuplicateSearch(queries, targets, stop_indices, cache).iter_batches(uncached_indices):
            new_results = {keys[index]: msgspec.msgpack.encode(match) for index, match in matches.items()}
            cache.write(new_results)
            results |= new_results
    for index, key in keys.items():
        if match := msgspec.msgpack.decode(results[key]):
            duplicates.append(Duplicate(index, *match))
    return sorted(duplicates)
