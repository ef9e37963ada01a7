"""The search for edited duplicates: candidate retrieval, then registration, then verification."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import batched, product
from typing import NamedTuple

import cv2
import numpy as np

from ...structures.arrays import BoolArray, FloatArray, IndexArray, find_run_starts, make_mask
from ...utils.cache import KeyValueStore
from ...utils.concurrency import MAX_THREADS, get_usable_cpu_count, parallel_map, prefetch_map
from ..files import get_stem
from . import comparison
from .cache import SearchableDataset, compute_image_key, compute_key
from .comparison import ORIENTATIONS, Registration, create_pixel_mapping, refine_transform, warp_to_query
from .features import COARSE_PATTERN_SIDE, DESCRIPTOR_SIDE, DatasetFeatures, LoadedImage, blur, resize_to_square

QUERY_BATCH_SIZE = 16
MIN_CANDIDATE_SIMILARITY = 0.48
SAME_BACKGROUND_CORRELATION = 0.7  # Unrelated images rarely reach this.
MAX_SIMILAR_CANDIDATES = 5
MAX_SAME_NAME_CANDIDATES = 4
MAX_VERIFIED_CANDIDATES = 2
SHORTLIST_SIZE = 32
DCT_CUTOFF = 9  # Shortlisting uses the DCT coefficients with fewer half-periods across the image than this.
IMAGES_PER_CLUSTER = 200
SEARCHED_CLUSTER_COUNT = 16
KMEANS_ITERATIONS = 4

MAP_SIDE = 32  # Of residuals and label heatmaps.
MIN_FRAME_SIMILARITY = 0.55
MIN_FRAME_CORRELATION = 0.5
ALIGNED_CORRELATION = 0.95  # From this correlation up, a frame needs no registration.
FRAME_BATCH_SIZE = 64
RESIDUAL_MATCHES, MIN_RESIDUAL_SIMILARITY = 4, 0.2  # The matches are per query frame.
LABEL_MATCHES, MIN_LABEL_SIMILARITY = 2, 0.7

type _Match = tuple[int, str]  # The index of the target image, and the kind of duplicate.
type _Matches = dict[int, _Match | None]  # By the index of the query image.
type _Registrations = list[tuple[int, Registration]]  # With the index of each target image.


class _Candidate(NamedTuple):
    image_index: int
    similarity: float  # The correlation of the descriptors.
    transform: FloatArray


class NearDuplicateSearch:
    """A search for each image `i` of `queries` among the first `stop_indices[i]` images of `targets`."""

    def __init__(
        self, queries: SearchableDataset, targets: SearchableDataset, stop_indices: Sequence[int], cache: KeyValueStore
    ) -> None:
        self._stop_indices, self._cache = stop_indices, cache
        self._targets = DatasetFeatures(targets, cache)
        self._queries = self._targets if queries is targets else DatasetFeatures(queries, cache)
        self._target_index = _DescriptorIndex(self._targets)
        self._targets_by_stem = defaultdict(list)
        for index, name in enumerate(targets.image_names):
            self._targets_by_stem[_get_original_stem(name)].append(index)
        # The unmatched queries that come from a fixed camera, each with the targets that it was already compared with.
        self._unresolved: dict[int, set[int]] = {}

    def iter_batches(self, indices: Sequence[int]) -> Iterator[_Matches]:
        """Yield the matches of the queries at `indices` in batches, so that an interrupted search can resume."""
        batches = batched(indices, QUERY_BATCH_SIZE, strict=False)
        thread_count = min(get_usable_cpu_count(), MAX_THREADS)
        yield from prefetch_map(self._search_descriptors, batches, thread_count, thread_count + 1)
        if self._unresolved:
            yield from self._search_cameras()

    def _search_descriptors(self, indices: Sequence[int]) -> _Matches:
        """Return the matches of the queries at `indices`, except those that it adds to `_unresolved`."""
        patterns = [self._queries.create_thumbnail(index).coarse_pattern for index in indices]
        similarities, matches = self._target_index.estimate_similarity(patterns, SEARCHED_CLUSTER_COUNT), {}
        for index, pattern, similarity in zip(indices, patterns, similarities, strict=True):
            shortlist = _find_top_indices(similarity[: self._stop_indices[index]], SHORTLIST_SIZE)
            registrations = self._register(index, self._find_candidates(index, pattern, shortlist))
            same_background = {target for target, fit in registrations if fit.correlation > SAME_BACKGROUND_CORRELATION}
            closest, is_fixed_camera = registrations[:MAX_VERIFIED_CANDIDATES], len(same_background) > 1
            match = self._find_verified_match(index, closest, is_fixed_camera)
            if match or not is_fixed_camera:
                matches[index] = match
            else:
                self._unresolved[index] = {target for target, _ in closest}
        return matches

    def _find_candidates(self, index: int, pattern: FloatArray, shortlist: IndexArray) -> list[_Candidate]:
        """Return the best images in `shortlist`, and those with the query's name, which duplicates often keep."""
        candidates = self._target_index.score_candidates(pattern, shortlist, MAX_SIMILAR_CANDIDATES)
        stem, stop = _get_original_stem(self._queries.dataset.image_names[index]), self._stop_indices[index]
        listed = {candidate.image_index for candidate in candidates}
        same_name = self._targets_by_stem.get(stem, [])[:MAX_SAME_NAME_CANDIDATES]
        if unlisted := [target for target in same_name if target < stop and target not in listed]:
            candidates += self._target_index.score_candidates(pattern, np.array(unlisted))
        return [candidate for candidate in candidates if candidate.similarity >= MIN_CANDIDATE_SIMILARITY]

    def _search_cameras(self) -> Iterator[_Matches]:
        """Group the unresolved queries by camera, and yield the matches among each camera's frames."""
        query_index = _DescriptorIndex(self._queries)
        is_pending = make_mask(np.array(list(self._unresolved)), len(self._queries.dataset))
        while is_pending.any():
            reference_index = int(is_pending.argmax())
            camera = _FixedCamera(self._queries, reference_index)
            queries, targets = camera.find_frames(query_index, is_pending), camera.find_frames(self._target_index)
            matches: _Matches = dict.fromkeys([reference_index, *(frame.image_index for frame in queries)])
            is_pending[list(matches)] = False
            yield matches | self._search_frames(queries, targets) if queries and targets else matches

    def _search_frames(self, queries: list[_CameraFrame], targets: list[_CameraFrame]) -> _Matches:
        """Return the match of each of `queries` among the `targets` with the most similar labels or residuals."""
        target_indices = np.array([frame.image_index for frame in targets])
        stops = np.searchsorted(target_indices, [self._stop_indices[frame.image_index] for frame in queries])
        by_residual = _match_maps(_stack_residuals(queries, targets), stops, RESIDUAL_MATCHES, MIN_RESIDUAL_SIMILARITY)
        # Label positions also cover objects that are invisible in a grayscale thumbnail.
        sides = (self._queries.dataset, queries), (self._targets.dataset, targets)
        heatmaps = [np.array([_compute_label_heatmap(dataset, frame) for frame in frames]) for dataset, frames in sides]
        by_labels = _match_maps(heatmaps, stops, LABEL_MATCHES, MIN_LABEL_SIMILARITY)

        def search_frame(row: int) -> tuple[int, _Match | None]:
            index, to_reference = queries[row].image_index, np.linalg.inv(queries[row].transform)
            candidates = [
                _Candidate(targets[column].image_index, similarity, targets[column].transform @ to_reference)
                for column, similarity in (by_labels[row] | by_residual[row]).items()
                if targets[column].image_index not in self._unresolved[index]
            ]
            return index, self._find_verified_match(index, self._register(index, candidates), is_fixed_camera=True)

        return dict(parallel_map(search_frame, range(len(queries))))

    def _register(self, index: int, candidates: list[_Candidate]) -> _Registrations:
        """Return the `candidates` that register to query `index`, by ascending mismatch."""
        query, registrations = self._queries.create_thumbnail(index), []
        for target, _, transform in candidates:
            if registration := comparison.register_thumbnails(query, self._targets.create_thumbnail(target), transform):
                registrations.append((target, registration))
        return sorted(registrations, key=lambda item: item[1].mismatch)

    def _find_verified_match(self, index: int, registrations: _Registrations, is_fixed_camera: bool) -> _Match | None:
        queries, targets = self._queries, self._targets
        load_query = cache(lambda: LoadedImage(queries, index))
        for target, (_, transform, mismatch) in registrations:
            if mismatch == np.inf:
                break
            image_keys = compute_image_key(queries.dataset, index), compute_image_key(targets.dataset, target)
            key = compute_key("pair", image_keys, transform.tobytes(), is_fixed_camera)
            kind = self._cache.read([key]).get(key)
            if kind is None:
                target_image = LoadedImage(targets, target)
                kind = comparison.classify_duplicate(load_query(), target_image, transform, is_fixed_camera).encode()
                self._cache.write({key: kind})
            if kind:
                return target, kind.decode()
        return None


def _get_original_stem(name: str) -> str:
    """Return the stem of `name`, undoing Roboflow's renaming of `a.jpg` to `a_jpg.rf.HASH.jpg`."""
    stem, separator, _ = get_stem(name).partition(".rf.")
    return stem.rpartition("_")[0] if separator else stem


def _normalize_rows(rows: FloatArray) -> FloatArray:
    return np.asarray(rows / (np.sqrt(np.einsum("...i,...i->...", rows, rows))[..., None] + 1e-9))


def _find_top_indices(values: FloatArray, count: int) -> IndexArray:
    """Return the indices of the `count` largest `values`, in no particular order."""
    return np.arange(len(values)) if len(values) <= count else np.argpartition(-values, count)[:count]


class _WarpBank:
    """A set of transforms, with precomputed sampling maps to apply all of them to a pattern in one call."""

    def __init__(self, transforms: Sequence[FloatArray]) -> None:
        self.transforms = np.array(transforms)
        rows, columns = np.indices((DESCRIPTOR_SIDE, DESCRIPTOR_SIDE)).reshape(2, -1)
        from_descriptor = np.linalg.inv(create_pixel_mapping(DESCRIPTOR_SIDE, DESCRIPTOR_SIDE))
        to_pattern = create_pixel_mapping(COARSE_PATTERN_SIDE, COARSE_PATTERN_SIDE)
        points = from_descriptor @ [columns, rows, np.ones(len(rows))]
        sources = (to_pattern @ np.linalg.inv(self.transforms) @ points).astype(np.float32)
        self._maps = np.ascontiguousarray(sources[:, 0]), np.ascontiguousarray(sources[:, 1])

    def compute_descriptors(self, pattern: FloatArray) -> FloatArray:
        return _normalize_rows(np.asarray(cv2.remap(pattern, *self._maps, cv2.INTER_LINEAR)))


def _create_zoom(scale: float, x: float, y: float) -> FloatArray:
    return np.array([[scale, 0, x], [0, scale, y], [0, 0, 1]])


def _create_rotation(angle: float, shear: float = 0) -> FloatArray:
    cos, sin = np.cos(angle), np.sin(angle)
    return np.asarray(np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) @ [[1, shear, 0], [shear, 1, 0], [0, 0, 1]])


def _list_crops(scale: float, offset_count: int) -> list[FloatArray]:
    """Return crops to `scale` of each side, and their inverses, because either image may be the cropped one."""
    offsets = np.linspace(scale - 1, 1 - scale, offset_count) if offset_count > 1 else [0]
    crops = [_create_zoom(scale, x, y) for x, y in product(offsets, offsets)]
    return [*crops, *np.linalg.inv(crops)]


def _list_rotations(max_steps: int) -> list[FloatArray]:
    steps = product(range(-max_steps, max_steps + 1), (-1, 0, 1))
    return [_create_rotation(0.14 * angle_step, 0.14 * shear_step) for angle_step, shear_step in steps]


def _apply_orientations(descriptors: FloatArray) -> FloatArray:
    """Return `descriptors` warped to the query by each of ORIENTATIONS, along a new first axis."""
    squares = descriptors.reshape(-1, DESCRIPTOR_SIDE, DESCRIPTOR_SIDE)
    flips = [squares[:, ::y, ::x] for x, y in product((1, -1), (1, -1))]
    return np.stack([*flips, *(flip.transpose(0, 2, 1) for flip in flips)]).reshape(8, len(squares), -1)


_CROPS = [np.eye(3), *_list_crops(0.9, 3), *_list_crops(0.82, 3), *_list_crops(0.7, 1)]
_SHIFTS = [_create_zoom(1, x, y) for x, y in product((-0.1, 0, 0.1), repeat=2) if x or y]
_ROTATED_CROPS = [_create_rotation(angle) @ crop for angle in (-0.18, 0.18) for crop in _list_crops(0.88, 2)]
_SPARSE_WARPS = _WarpBank([*_CROPS, *_list_rotations(3), *_ROTATED_CROPS])
_COMBINED_WARPS = [rotation @ crop for crop, rotation in product(_CROPS + _SHIFTS, _list_rotations(2))]
_DENSE_WARPS = _WarpBank([*_COMBINED_WARPS, *_list_rotations(3)])
_COSINES = cv2.dct(np.eye(DESCRIPTOR_SIDE, dtype=np.float32), flags=cv2.DCT_ROWS).T
_FREQUENCIES = [(u, v) for u, v in product(range(DCT_CUTOFF), repeat=2) if 0 < np.hypot(u, v) < DCT_CUTOFF]
_DCT_BASIS = np.array([np.outer(_COSINES[u], _COSINES[v]).ravel() for u, v in _FREQUENCIES])
_ORIENTED_DCT_BASIS = _apply_orientations(_DCT_BASIS).reshape(-1, DESCRIPTOR_SIDE**2)


class _DescriptorIndex:
    """An inverted file index of k-means clusters, so that a search compares only a small part of a large dataset."""

    def __init__(self, features: DatasetFeatures) -> None:
        self.features = features
        self._descriptors = _normalize_rows(features.descriptors.reshape(-1, DESCRIPTOR_SIDE**2).astype(np.float32))
        self._coefficients = _normalize_rows(self._descriptors @ _DCT_BASIS.T)
        self._centroids = self._coefficients[::IMAGES_PER_CLUSTER].copy()
        for _ in range(KMEANS_ITERATIONS):
            chunks = np.array_split(self._coefficients, 16)
            assignments = np.concatenate([(chunk @ self._centroids.T).argmax(axis=1) for chunk in chunks])
            self._clusters = [np.flatnonzero(assignments == cluster) for cluster in np.unique(assignments)]
            sums = [self._coefficients[members].sum(axis=0) for members in self._clusters]
            self._centroids = _normalize_rows(np.array(sums))

    def estimate_similarity(self, patterns: Sequence[FloatArray], cluster_count: int | None = None) -> FloatArray:
        """Correlate `patterns` with all descriptors, approximately. Return 0 beyond the nearest `cluster_count`."""
        descriptors = np.concatenate([_SPARSE_WARPS.compute_descriptors(pattern) for pattern in patterns])
        queries = _normalize_rows((descriptors @ _ORIENTED_DCT_BASIS.T).reshape(-1, len(_DCT_BASIS)))
        affinity = queries @ self._centroids.T
        rank = max(len(self._centroids) - cluster_count, 0) if cluster_count else 0
        is_searched = np.ascontiguousarray((affinity >= np.partition(affinity, rank, axis=1)[:, rank, None]).T)
        max_similarity = np.zeros((len(patterns), len(self._coefficients)), np.float32)
        for members, query_rows in zip(self._clusters, map(np.flatnonzero, is_searched), strict=True):
            if len(query_rows):
                pattern_indices = query_rows // (len(queries) // len(patterns))
                starts = np.flatnonzero(find_run_starts(pattern_indices))
                similarity = self._coefficients[members] @ queries[query_rows].T
                max_similarity[np.ix_(pattern_indices[starts], members)] = np.maximum.reduceat(similarity, starts, 1).T
        return max_similarity

    def score_candidates(self, pattern: FloatArray, indices: IndexArray, count: int | None = None) -> list[_Candidate]:
        """Return the best match of `pattern` in each image at `indices` or, with `count`, the best matches overall.

        Those can have one image in several orientations, because a nearly symmetric image matches its mirror image.
        """
        oriented = _apply_orientations(self._descriptors[indices]).reshape(-1, DESCRIPTOR_SIDE**2)
        by_warp = (oriented @ _DENSE_WARPS.compute_descriptors(pattern).T).reshape(len(ORIENTATIONS), len(indices), -1)
        similarity = by_warp.max(axis=2)
        if count is None:
            orientations, columns = similarity.argmax(axis=0), np.arange(len(indices))
        else:
            orientations, columns = np.divmod(_find_top_indices(similarity.ravel(), count), len(indices))
        transforms = ORIENTATIONS[orientations] @ _DENSE_WARPS.transforms[by_warp[orientations, columns].argmax(axis=1)]
        scores = similarity[orientations, columns].tolist()
        return list(map(_Candidate, indices[columns].tolist(), scores, transforms, strict=True))


class _CameraFrame(NamedTuple):
    image_index: int
    transform: FloatArray  # From the reference frame to this frame.
    residual: FloatArray  # After background subtraction. NaN outside this frame.


class _FixedCamera:
    """A background model of the scene in the reference frame, which is image `index` of `features`.

    The frames of a fixed camera all have similar descriptors. They are therefore registered to the reference frame,
    and compared by their residual after background subtraction.
    """

    def __init__(self, features: DatasetFeatures, index: int) -> None:
        self._reference = features.create_thumbnail(index)
        # Linear combinations of this basis model the background under changes of lighting, blur and small shifts.
        gray = blur(self._reference.pixels.astype(np.float32) / 255, 0.7)
        derivatives, ramps = [*np.gradient(gray), cv2.Laplacian(gray, -1)], np.indices(gray.shape) / len(gray)
        self._basis = np.array([np.ones_like(gray), gray, gray**2, *derivatives, *ramps]).reshape(-1, gray.size)

    def find_frames(self, index: _DescriptorIndex, mask: BoolArray | bool = True) -> list[_CameraFrame]:
        pattern = self._reference.coarse_pattern
        indices = np.flatnonzero(mask & (index.estimate_similarity([pattern])[0] >= MIN_FRAME_SIMILARITY))

        def register_batch(batch: IndexArray) -> list[_CameraFrame | None]:
            candidates = index.score_candidates(pattern, batch)
            return [self._register_frame(index.features, candidate) for candidate in candidates]

        batches = [indices[start : start + FRAME_BATCH_SIZE] for start in range(0, len(indices), FRAME_BATCH_SIZE)]
        return [frame for frames in parallel_map(register_batch, batches) for frame in frames if frame]

    def _register_frame(self, features: DatasetFeatures, candidate: _Candidate) -> _CameraFrame | None:
        if candidate.similarity < MIN_FRAME_SIMILARITY:
            return None
        reference, thumbnail = self._reference, features.create_thumbnail(candidate.image_index)
        transform = comparison.find_nearest_orientation(candidate.transform)
        correlation = cv2.computeECC(reference.fine_pattern, warp_to_query(thumbnail.fine_pattern, transform))
        if correlation < ALIGNED_CORRELATION:
            _, transform = refine_transform(reference.coarse_pattern, thumbnail.coarse_pattern, candidate.transform, 6)
            correlation, transform = refine_transform(reference.fine_pattern, thumbnail.fine_pattern, transform, 6)
            if correlation < MIN_FRAME_CORRELATION:
                return None
        mask = reference.mask * warp_to_query(thumbnail.mask, transform, cv2.BORDER_CONSTANT) > 0.99
        pixels = blur(warp_to_query(thumbnail.pixels.astype(np.float32), transform), 0.7).ravel()
        basis = self._basis * mask.ravel()
        coefficients = np.linalg.lstsq(basis @ basis.T, basis @ pixels, rcond=None)[0]
        residual = np.where(mask, (pixels - coefficients @ basis).reshape(mask.shape), np.nan).astype(np.float32)
        return _CameraFrame(candidate.image_index, transform, resize_to_square(residual, MAP_SIDE).ravel())


def _match_maps(maps: list[FloatArray], stops: IndexArray, count: int, threshold: float) -> list[dict[int, float]]:
    """Return each query map's `count` best similarities, by target row. `maps` holds the queries and the targets."""
    queries, targets, matches = maps[0], _normalize_rows(maps[1]), []
    for start in range(0, len(queries), FRAME_BATCH_SIZE):
        similarities = _normalize_rows(queries[start : start + FRAME_BATCH_SIZE]) @ targets.T
        for similarity, stop in zip(similarities, stops[start:], strict=False):
            top_rows = _find_top_indices(similarity[:stop], count).tolist()
            matches.append({row: similarity[row] for row in top_rows if similarity[row] >= threshold})
    return matches


def _stack_residuals(queries: list[_CameraFrame], targets: list[_CameraFrame]) -> list[FloatArray]:
    """Stack each side's residuals, and subtract the mean, because the reference frame's objects appear in all."""
    stacks = [np.array([frame.residual for frame in frames]) for frames in (queries, targets)]
    mean = np.nansum(stacks[1], axis=0) / np.isfinite(stacks[1]).sum(axis=0, dtype=np.float32).clip(1)
    return [np.nan_to_num(np.subtract(stack, mean, out=stack), copy=False) for stack in stacks]


def _compute_label_heatmap(dataset: SearchableDataset, frame: _CameraFrame) -> FloatArray:
    """Return a flat map of the reference frame with a Gaussian at the center of each label of `frame`."""
    boxes = dataset.labels.boxes[dataset.labels.get_image_rows(frame.image_index)]
    centers = (boxes[:, :2] + boxes[:, 2:]) / dataset.get_image_source(frame.image_index).size - 1
    to_map = create_pixel_mapping(MAP_SIDE, MAP_SIDE) @ np.linalg.inv(frame.transform)
    x, y, _ = to_map @ [*centers.T, np.ones(len(boxes))]
    x_profiles, y_profiles = (np.exp(-((np.arange(MAP_SIDE) - values[:, None]) ** 2)) for values in (x, y))
    return np.asarray(y_profiles.T @ x_profiles, np.float32).ravel()
