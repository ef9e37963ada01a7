"""Comparison of two images: affine registration, frequency bands, and the decision whether they are duplicates.

A transform is a 3 x 3 matrix from points of the query image to points of the target image. The coordinates of each
image run from -1 to 1 on both axes, so resizing and stretching do not affect a transform.

The constants were tuned on seeded duplicates and fixed-camera scenes; benchmarks/duplicates.py measures their accuracy.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from ...metrics.matching import find_overlaps
from ...structures.arrays import BoolArray, FloatArray
from ...structures.columns import Detections, Labels
from ...structures.geometry.boxes import BoxIoU, compute_bounds
from .features import GrayThumbnail, LoadedImage, blur, compute_pattern, erode, resize_to_square, to_gray

NEGLIGIBLE_WARP, SMALL_WARP = 0.0015, 0.015  # As fractions of the side.
MIN_COARSE_CORRELATION, MIN_FINE_CORRELATION = 0.6, 0.35
MIN_OVERLAP = 0.3
MAX_THUMBNAIL_MISMATCH, MAX_MISMATCH, MAX_WARPED_MISMATCH = 0.4, 0.3, 0.07
MAX_COMPARISON_SIDE, MAX_REGISTRATION_SIDE = 320, 160
MIN_CORRELATED_FRACTION = 0.25
MAX_PERSPECTIVE = 0.02
DARK_LEVEL = 24  # In gray levels.
MIN_DETAIL_AMPLITUDE = 0.3  # In gray levels. Quantization to whole levels produces less detail than this.
MIN_NOISE, MAX_NOISE = 0.005, 20  # In squared gray levels.
BLUR_SIGMAS = (0.6, 0.9, 1.3, 1.8, 2.4, 3.2, 4.2)  # In pixels.
TONE_QUANTILES = (0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99)
MAX_TONE_GAIN = 3

# The eight combinations of flips and quarter turns, starting with the identity.
ORIENTATIONS = np.array(
    [np.diag([x, y, 1.0])[:, axes] for axes in ([0, 1, 2], [1, 0, 2]) for x, y in product((1, -1), (1, -1))]
)
_CORNERS = np.array([[-1, 1, 1, -1], [-1, -1, 1, 1], [1, 1, 1, 1]])

type Fit = tuple[float, FloatArray]  # A correlation, and the transform that achieves it.


class Registration(NamedTuple):
    correlation: float  # Of the thumbnails' patterns.
    transform: FloatArray
    mismatch: float  # Infinite if the thumbnails already differ in content.


def register_thumbnails(query: GrayThumbnail, target: GrayThumbnail, transform: FloatArray) -> Registration | None:
    """Refine `transform`, or return None for unrelated thumbnails, which rejects most candidates without decoding."""
    correlation, transform = refine_transform(query.coarse_pattern, target.coarse_pattern, transform, iterations=10)
    if correlation < MIN_COARSE_CORRELATION:
        return None
    correlation, transform = _refine_and_snap(query.fine_pattern, target.fine_pattern, transform, iterations=10)
    if correlation < MIN_FINE_CORRELATION:
        return None
    zoom = np.abs(np.linalg.svd(transform[:2, :2], compute_uv=False) - 1).max()
    if np.abs(transform[:2, 2]).max() > zoom + 0.15:  # The camera panned: no crop moves the center this far.
        return None
    mask = _compute_overlap_mask(query, target, transform, len(query.pixels))
    if mask.mean() < MIN_OVERLAP:
        return None
    first, second = query.pixels.astype(np.float32), warp_to_query(target.pixels.astype(np.float32), transform)
    band = _compute_finest_band(*_equalize_tones(first, second, mask), mask)
    mismatch = band.compute_mismatch()
    if mismatch > MAX_THUMBNAIL_MISMATCH or band.exceeds_tolerance(0.08, 48 * band.compute_difference_quantile() + 9):
        mismatch = np.inf
    return Registration(correlation, transform, mismatch)


def refine_transform(query: FloatArray, target: FloatArray, transform: FloatArray, iterations: int) -> Fit:
    """Return the best fit of two patterns near `transform`. Its correlation is 0 without convergence."""
    correlation, matrix = _run_ecc(query, target, _to_pixel_transform(transform, target), cv2.MOTION_AFFINE, iterations)
    to_pixels = create_pixel_mapping(*target.shape[1::-1])
    return correlation, np.linalg.inv(to_pixels) @ np.vstack([matrix, [0, 0, 1]]) @ to_pixels


def warp_to_query(target: FloatArray, transform: FloatArray, border_mode: int = cv2.BORDER_REFLECT) -> FloatArray:
    """Resample `target` into the coordinates of the query image, at the same resolution."""
    matrix, flags = _to_pixel_transform(transform, target), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(target, matrix, target.shape[1::-1], flags=flags, borderMode=border_mode))


def find_nearest_orientation(transform: FloatArray) -> FloatArray:
    return np.asarray(ORIENTATIONS[(ORIENTATIONS * transform).sum(axis=(1, 2)).argmax()])


def create_pixel_mapping(width: int, height: int) -> FloatArray:
    return np.array([[width / 2, 0, (width - 1) / 2], [0, height / 2, (height - 1) / 2], [0, 0, 1]])


def classify_duplicate(query: LoadedImage, target: LoadedImage, transform: FloatArray, is_fixed_camera: bool) -> str:
    """Return the kind of duplicate, or "" if the images differ or have too little content for a decision."""
    pair = _RegisteredPair(query, target, transform)
    if pair.mask.mean() < MIN_OVERLAP:
        return ""
    bands = _PairBands(pair)
    is_different = bands.is_blank() or bands.has_difference() or bands.has_difference_at_label()
    return "" if is_different or bands.is_separate_exposure(is_fixed_camera) else pair.classify_edit()


def _compute_overlap_mask(query: GrayThumbnail, target: GrayThumbnail, transform: FloatArray, side: int) -> BoolArray:
    """Return a `side` x `side` mask, in the coordinates of `query`, of where both images have content."""
    warp = _measure_warp(transform)
    if warp <= NEGLIGIBLE_WARP:  # Exclude only the border, which an undetected warp may have filled with black.
        return erode(np.ones((side, side), bool), 1)
    if warp < SMALL_WARP:  # This may be camera shake, in which case dark corners are part of the scene.
        query_mask = target_mask = np.ones((side, side), np.float32)
    else:
        query_mask, target_mask = (np.asarray(cv2.resize(mask, (side, side))) for mask in (query.mask, target.mask))
    overlap = query_mask * warp_to_query(target_mask, transform, cv2.BORDER_CONSTANT) > 0.99
    return erode(overlap, round(0.018 * side))  # A blur after the warp spreads the black corners inward.


def _refine_and_snap(query: FloatArray, target: FloatArray, transform: FloatArray, iterations: int) -> Fit:
    """Refine `transform`, but return the nearest orientation if the warp gains so little that it only fits noise."""
    correlation, transform = refine_transform(query, target, transform, iterations)
    orientation = find_nearest_orientation(transform)
    unwarped_correlation = float(cv2.computeECC(query, warp_to_query(target, orientation)))
    if 1 - unwarped_correlation <= 1.1 * (1 - correlation):
        return unwarped_correlation, orientation
    return correlation, transform


def _measure_warp(transform: FloatArray) -> float:
    """Return the largest corner displacement from the nearest orientation, as a fraction of the side."""
    return float(np.abs((transform - find_nearest_orientation(transform)) @ _CORNERS).max() / 2)


def _run_ecc(query: FloatArray, target: FloatArray, initial: FloatArray, motion_type: int, iterations: int) -> Fit:
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, iterations, 1e-3)
    try:
        correlation, matrix = cv2.findTransformECC(query, target, initial.copy(), motion_type, criteria, None, 1)
    except cv2.error:  # OpenCV raises if the images are uncorrelated.
        return 0.0, initial
    return correlation, np.asarray(matrix)


def _to_pixel_transform(transform: FloatArray, image: FloatArray) -> FloatArray:
    to_pixels = create_pixel_mapping(*image.shape[1::-1])
    return np.asarray((to_pixels @ transform @ np.linalg.inv(to_pixels))[:2], np.float32)


class _RegisteredPair:
    def __init__(self, query: LoadedImage, target: LoadedImage, initial_transform: FloatArray) -> None:
        self.query, self.target = query, target
        self.side = max(min(MAX_COMPARISON_SIDE, max(query.size), max(target.size)), len(query.thumbnail.pixels))
        self.query_pixels = resize_to_square(query.pixels, self.side).astype(np.float32)
        target_pixels = resize_to_square(target.pixels, self.side).astype(np.float32)
        query_pattern = self._compute_pattern(self.query_pixels, query.thumbnail.mask)
        target_pattern = self._compute_pattern(target_pixels, target.thumbnail.mask)
        _, self.transform = _refine_and_snap(query_pattern, target_pattern, initial_transform, iterations=6)
        self.warp = _measure_warp(self.transform)
        self.is_warped = self.warp > NEGLIGIBLE_WARP
        self.target_pixels = warp_to_query(target_pixels, self.transform)
        self.mask = _compute_overlap_mask(query.thumbnail, target.thumbnail, self.transform, self.side)

    def has_perspective(self) -> bool:
        """Return whether the scale changes across the images, which a camera tilt causes but no edit does."""
        query, target = (self._compute_pattern(pixels, self.mask) for pixels in (self.query_pixels, self.target_pixels))
        _, homography = _run_ecc(query, target, np.eye(3, dtype=np.float32), cv2.MOTION_HOMOGRAPHY, 5)
        return float(np.hypot(*homography[2, :2]) * len(query)) > MAX_PERSPECTIVE

    def classify_edit(self) -> str:
        """Return the documented name of the most significant edit."""
        orientation = find_nearest_orientation(self.transform)
        if self.is_warped:
            upright = orientation.T @ self.transform
            return "warped" if max(abs(upright[0, 1]), abs(upright[1, 0])) > 0.005 else "cropped"
        if np.linalg.det(orientation) < 0:
            return "flipped"
        if orientation[0, 0] != 1:
            return "turned"
        if self.query.size != self.target.size:
            return "resized"
        return "retouched" if np.abs(self.query_pixels - self.target_pixels).mean() > 4 else "re-encoded"

    def find_unmatched_boxes(self) -> FloatArray:
        """Return the labels that only one of the images has, in grid coordinates."""
        query, target = self.query, self.target
        if query.boxes is None or target.boxes is None:
            return np.zeros((0, 4))
        classes = np.unique(query.class_names + target.class_names, return_inverse=True)[1]
        query_classes, target_classes = np.split(classes, [len(query.class_names)])
        query_boxes = self._map_to_grid(query.boxes, query.size, np.eye(3))
        target_boxes = self._map_to_grid(target.boxes, target.size, np.linalg.inv(self.transform))
        scores = np.ones(len(query_boxes))
        detections = Detections.from_boxes(np.zeros_like(query_classes), query_classes, scores, query_boxes)
        labels = Labels.from_boxes(np.zeros_like(target_classes), target_classes, target_boxes)
        min_iou = 0.25 if self.warp > SMALL_WARP else 0.8  # An axis-aligned box grows with each rotation.
        pairs = find_overlaps(detections, labels, BoxIoU(), min_iou, same_class=True)
        unmatched_query_boxes = np.delete(query_boxes, pairs.detection_indices, 0)
        return np.concatenate([unmatched_query_boxes, np.delete(target_boxes, pairs.label_indices, 0)])

    def _compute_pattern(self, pixels: FloatArray, mask: FloatArray | BoolArray) -> FloatArray:
        return compute_pattern(to_gray(pixels), mask.astype(np.float32), min(MAX_REGISTRATION_SIDE, self.side))

    def _map_to_grid(self, boxes: FloatArray, size: tuple[int, ...], transform: FloatArray) -> FloatArray:
        corners = 2 * boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] / size - 1
        grid_corners = (corners @ transform[:2, :2].T + transform[:2, 2] + 1) * self.side / 2
        return compute_bounds(grid_corners).clip(0, self.side)


class _PairBands:
    """Three frequency bands of a pair, after equalizing sharpness and tones."""

    def __init__(self, pair: _RegisteredPair) -> None:
        first, second = _equalize_sharpness(pair.query_pixels, pair.target_pixels, pair.mask)
        first, second = _equalize_tones(first, second, pair.mask)
        self._pair, self._fine = pair, _compute_finest_band(first, second, pair.mask)
        self._middle, self._coarse = _iter_coarser_bands(first, second, pair.mask)
        self._highlight_level = float(np.quantile(np.maximum(first[::4, ::4], second[::4, ::4]), 0.98))
        # The tolerance scales with brightness, because objects in a dark image have low contrast.
        self._base_tolerance = float(np.clip(self._highlight_level / 40, 0.6, 2.4)) ** 2

    def is_blank(self) -> bool:
        """Return whether the images share no detail, in which case the absence of differences proves nothing."""
        band = self._middle
        return bool(band.covariance[band.mask].max() <= max(3**2, 8 * band.compute_difference_quantile()))

    def has_difference(self) -> bool:
        fine, middle, coarse = self._fine, self._middle, self._coarse
        base, is_warped = self._base_tolerance, self._pair.is_warped
        # An exposure from a moved camera also fits an affine warp, but less well than a duplicate does.
        if coarse.compute_mismatch() > (MAX_WARPED_MISMATCH if is_warped else MAX_MISMATCH):
            return True
        # Noise is uniform and decreases in coarser bands. These limits keep a widespread change from counting as noise.
        middle_noise = min(middle.compute_difference_quantile(), MAX_NOISE)
        max_coarse_noise = min(0.7 * middle_noise, 0.5 + 4 * coarse.compute_difference_quantile(0.1))
        coarse_noise = min(coarse.compute_difference_quantile(), max_coarse_noise)
        clustered_impulse_noise = min(0.1 * fine.compute_difference_quantile(0.9), 2 * MAX_NOISE)
        return (
            coarse.exceeds_tolerance(relative=0.07 if is_warped else 0.045, absolute=24 * coarse_noise + base)
            or middle.exceeds_tolerance(relative=0.16, absolute=26 * middle_noise + clustered_impulse_noise + base)
            # An object can be as small as a noise impulse, but impulses are numerous enough to raise this quantile.
            or fine.exceeds_tolerance(relative=0.35, absolute=9 * fine.compute_difference_quantile(0.99) + 2 * base)
        )

    def has_difference_at_label(self) -> bool:
        """Apply a much lower tolerance inside the labels that only one of the images has."""
        boxes = self._pair.find_unmatched_boxes()
        for band, scale in ((self._fine, 1), (self._middle, 0.5)):
            relative = min(0.005 + 1.5 * band.compute_mismatch(), 0.12)
            absolute = 3 * band.compute_difference_quantile(0.9) + self._base_tolerance / 8
            if any(band.exceeds_tolerance_in_box(box * scale, relative, absolute) for box in boxes):
                return True
        return False

    def is_separate_exposure(self, is_fixed_camera: bool) -> bool:
        """Return whether the images are two exposures of the same scene rather than edits of one."""
        pair, query, target = self._pair, self._pair.query, self._pair.target
        is_featureless = self._middle.compute_correlated_fraction() < MIN_CORRELATED_FRACTION
        if pair.is_warped:
            # On a featureless background, a moved object fits a warp as well as a warped image does.
            return is_featureless or (pair.warp > SMALL_WARP and pair.has_perspective())
        if query.size != target.size or query.class_names or target.class_names:
            return False
        min_noise, max_noise = _estimate_independent_noise(pair.query_pixels, pair.target_pixels, pair.mask)
        if is_featureless:  # Such as a lamp in the dark, or a timestamp on a blank frame.
            return min_noise > MIN_NOISE or self._highlight_level < DARK_LEVEL
        is_empty_scene = is_fixed_camera and query.boxes is not None and target.boxes is not None
        return is_empty_scene and min_noise > max(MIN_NOISE, 0.6 * max_noise)


class _FrequencyBand:
    """The highest frequency band of two images and their `difference`, which are premultiplied by `weight`.

    The energies, `covariance` and `difference` are local means of squares or products, in squared gray levels.
    """

    def __init__(self, first: FloatArray, second: FloatArray, difference: FloatArray, weight: FloatArray) -> None:
        # Normalized convolution keeps pixels of zero weight out of their neighbors' local mean.
        scale = _match_channels(weight / (blur(weight, 2.5) + 1e-6), first)
        first, second, difference = (pixels - blur(pixels, 2.5) * scale for pixels in (first, second, difference))
        self.first_energy, self.second_energy = blur(to_gray(first**2), 1.2), blur(to_gray(second**2), 1.2)
        self.covariance, self.difference = blur(to_gray(first * second), 1.2), blur(to_gray(difference**2), 1.2)
        self.energy = self.first_energy + self.second_energy
        self.mask = weight > 0.5  # Where the images overlap.

    def compute_difference_quantile(self, quantile: float = 0.75) -> float:
        return float(np.quantile(self.difference[self.mask][::3], quantile))

    def exceeds_tolerance(self, relative: float, absolute: float) -> bool:
        """Return whether the difference exceeds `relative` times the energy plus `absolute` at any pixel."""
        return bool((self.mask & (self.difference > relative * self.energy + absolute)).any())

    def exceeds_tolerance_in_box(self, box: FloatArray, relative: float, absolute: float) -> bool:
        """Return whether the mean difference in `box` exceeds `relative` times the mean energy plus `absolute`."""
        region = np.s_[int(box[1]) : int(np.ceil(box[3])), int(box[0]) : int(np.ceil(box[2]))]
        tolerance = relative * self.energy[region] + absolute
        return bool((self.difference[region] - tolerance)[self.mask[region]].sum() > 0)

    def compute_mismatch(self) -> float:
        """Return 0 for equal images, and about 1 for unrelated ones."""
        return float(self.difference[self.mask].sum() / (self.energy[self.mask].sum() + 1e-9))

    def compute_correlated_fraction(self) -> float:
        """Return the fraction of the overlap where both images have detail, with a correlation above 0.5."""
        moments = self.first_energy, self.second_energy, self.covariance
        first, second, covariance = (blur(moment, 2)[self.mask] for moment in moments)
        has_detail = np.minimum(first, second) > MIN_DETAIL_AMPLITUDE**2
        return float(np.mean(has_detail & (2 * covariance > np.sqrt(first * second))))


def _compute_finest_band(first: FloatArray, second: FloatArray, mask: BoolArray) -> _FrequencyBand:
    first, second, weight = _apply_mask([first, second], mask)
    return _FrequencyBand(first, second, first - second, weight)


def _iter_coarser_bands(first: FloatArray, second: FloatArray, mask: BoolArray) -> Iterator[_FrequencyBand]:
    """Yield two bands, each at half the previous resolution. Their differences exclude impulse noise."""
    layers = _apply_mask([first, second, cv2.medianBlur(first - second, 3)], mask)
    for _ in range(2):
        layers = list(map(cv2.pyrDown, layers))
        yield _FrequencyBand(*layers)


def _estimate_independent_noise(first: FloatArray, second: FloatArray, mask: BoolArray) -> list[float]:
    """Return the energy of the noise that each image has and the other lacks, in ascending order.

    Two exposures of one scene have equal amounts, whereas an edit adds or removes noise in only one image.
    """
    first, second = to_gray(first), to_gray(second)
    band = _compute_finest_band(first, second * float((first.mean() + 1) / (second.mean() + 1)), mask)
    is_flat = band.energy <= np.median(band.energy)
    energies = band.first_energy, band.second_energy
    return sorted(float((energy - band.covariance)[is_flat].mean()) for energy in energies)


def _apply_mask(images: list[FloatArray], mask: BoolArray) -> list[FloatArray]:
    """Return the masked `images` followed by `mask` as a weight, all blurred enough to hide resampling artifacts."""
    weight = mask.astype(np.float32)
    channel_weight = _match_channels(weight, images[0])
    return [*(blur(image * channel_weight, 0.7) for image in images), blur(weight, 0.7)]


def _match_channels(weight: FloatArray, image: FloatArray) -> FloatArray:
    return weight if image.ndim == 2 else np.asarray(cv2.cvtColor(weight, cv2.COLOR_GRAY2BGR))


def _equalize_sharpness(first: FloatArray, second: FloatArray, mask: BoolArray) -> tuple[FloatArray, FloatArray]:
    details = [blur(gray, 1.2) - blur(gray, 4) for gray in (to_gray(first), to_gray(second))]
    # Weight by shared detail. Elsewhere there is only noise, and blurring noise always reduces the distance.
    weight = np.sqrt(blur(details[0] * details[1], 4).clip(0)) * erode(mask, 6)

    def compute_cosine_distance(left: FloatArray, right: FloatArray) -> float:
        left, right = left * weight, right * weight
        return 1 - float(np.vdot(left, right) / (np.linalg.norm(left) * np.linalg.norm(right) + 1e-9))

    min_distance, blurred_index, best_sigma = compute_cosine_distance(*details), None, 0.0
    for index in (0, 1):
        for sigma in BLUR_SIGMAS:
            distance = compute_cosine_distance(blur(details[index], sigma), details[1 - index])
            if distance > 0.99 * min_distance:
                break
            min_distance, blurred_index, best_sigma = distance, index, sigma
    if blurred_index is None:
        return first, second
    return (first, blur(second, best_sigma)) if blurred_index else (blur(first, best_sigma), second)


def _equalize_tones(first: FloatArray, second: FloatArray, mask: BoolArray) -> tuple[FloatArray, FloatArray]:
    """Match the histogram of the less clipped image to the other's, since clipped levels cannot be restored."""
    step = max(1, min(mask.shape) // 64)
    smoothed = (cv2.blur(image, (step, step)) for image in (first, second))  # Otherwise noise would count as contrast.
    first_levels, second_levels = (np.sort(image[::step, ::step][mask[::step, ::step]].T) for image in smoothed)
    if np.count_nonzero(_is_clipped(first_levels)) > np.count_nonzero(_is_clipped(second_levels)):
        return first, _match_histogram(second, second_levels, first_levels)
    return _match_histogram(first, first_levels, second_levels), second


def _is_clipped(levels: FloatArray) -> BoolArray:
    return (levels < 2) | (levels > 253)


def _match_histogram(pixels: FloatArray, source_levels: FloatArray, target_levels: FloatArray) -> FloatArray:
    """Map `pixels` so that the sorted `source_levels` of each channel become its sorted `target_levels`."""
    ranks = (np.array(TONE_QUANTILES) * source_levels.shape[-1]).astype(int)
    sources, targets = np.atleast_2d(source_levels)[:, ranks], np.atleast_2d(target_levels)[:, ranks]
    curves = list(map(_fit_tone_curve, sources, targets, strict=True))
    return np.asarray(cv2.LUT(cv2.convertScaleAbs(pixels), np.dstack(curves).astype(np.float32)))


def _fit_tone_curve(source: FloatArray, target: FloatArray) -> FloatArray:
    """Return a 256-level lookup table from the quantiles `source` to the quantiles `target`.

    The slope has a lower bound, because a flat segment could map an object to the color of its background.
    """
    is_clipped = _is_clipped(target)
    is_reliable = is_clipped if is_clipped.all() else ~is_clipped
    # The added constants keep the slopes near 1 for an image with almost no dynamic range.
    overall_slope = (np.ptp(target[is_reliable]) + 4) / (np.ptp(source[is_reliable]) + 4)
    slopes = (np.diff(target) + 2 * overall_slope) / (np.diff(source) + 2)
    slopes = np.where(is_clipped[1:] | is_clipped[:-1], np.maximum(slopes, overall_slope), slopes)
    slopes = np.array([overall_slope, *slopes, overall_slope])
    levels = np.arange(256)
    curve = np.cumsum(slopes.clip(1 / MAX_TONE_GAIN, MAX_TONE_GAIN)[np.searchsorted(source, levels - 0.5)])
    offset = np.median((target - np.interp(source, levels, curve))[is_reliable])
    return np.asarray(curve + offset).clip(0, 255)
