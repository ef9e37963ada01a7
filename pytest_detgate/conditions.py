"""Image degradations that do not move objects, for `under=` and `report.under(...)`.

OpenCV is imported on first use, because markers create conditions during collection, and a cached run applies none.
"""

import math
from collections.abc import Callable

import numpy as np
from xxhash import xxh32_intdigest

from .settings import validate_argument, validate_integer, validate_number
from .structures.arrays import ImageArray

type Condition = Callable[[ImageArray], ImageArray]

__all__ = ["blur", "brightness", "contrast", "downscale", "jpeg", "motion_blur", "noise"]


class BuiltInCondition:
    """A condition whose result depends only on its `name` and the image, so that detections under it can be cached."""

    def __init__(self, name: str, apply: Condition) -> None:
        self.name, self._apply = name, apply

    def __call__(self, image: ImageArray) -> ImageArray:
        return self._apply(image)

    def __repr__(self) -> str:
        return self.name


def blur(sigma: float) -> BuiltInCondition:
    """Apply Gaussian blur with a standard deviation of `sigma` pixels."""
    sigma = _validate_range("blur's sigma", sigma, 0, 1000)

    def apply(image: ImageArray) -> ImageArray:
        import cv2

        return cv2.GaussianBlur(image, (0, 0), sigma) if sigma else image.copy()

    return BuiltInCondition(f"blur({sigma:.12g})", apply)


def motion_blur(length: float, angle: float = 0) -> BuiltInCondition:
    """Apply a centered linear blur of `length` pixels, at `angle` degrees clockwise from horizontal."""
    length = _validate_range("motion_blur's length", length, 1, 1000)
    angle = _validate_range("motion_blur's angle", angle, -360, 360)

    def apply(image: ImageArray) -> ImageArray:
        import cv2

        radius = math.ceil((length - 1) / 2)
        y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1]
        rotated = (x + 1j * y) * np.exp(-1j * math.radians(angle))
        kernel = ((length + 1) / 2 - np.abs(rotated.real)).clip(0, 1) * (1 - np.abs(rotated.imag)).clip(0, 1)
        return np.asarray(cv2.filter2D(image, -1, kernel / kernel.sum()))

    return BuiltInCondition(f"motion_blur({length:.12g}{f', angle={angle:.12g}' if angle else ''})", apply)


def noise(sigma: float, seed: int = 0) -> BuiltInCondition:
    """Add Gaussian noise of `sigma` gray levels. It is seeded by `seed` and the pixels, so it is reproducible."""
    sigma = _validate_range("noise's sigma", sigma, 0, 255)
    seed = validate_argument("noise's seed", validate_integer, seed)

    def apply(image: ImageArray) -> ImageArray:
        samples = np.random.default_rng([seed, compute_image_seed(image)]).standard_normal(image.shape, np.float32)
        return np.rint(samples * sigma + image).clip(0, 255).astype(np.uint8)

    return BuiltInCondition(f"noise({sigma:.12g}{f', seed={seed}' if seed else ''})", apply)


def brightness(factor: float) -> BuiltInCondition:
    """Multiply every pixel by `factor`: 0.5 is half as bright."""
    factor = _validate_range("brightness's factor", factor, 0, 255)

    def apply(image: ImageArray) -> ImageArray:
        import cv2

        return np.asarray(cv2.convertScaleAbs(image, alpha=factor))

    return BuiltInCondition(f"brightness({factor:.12g})", apply)


def contrast(factor: float) -> BuiltInCondition:
    """Multiply every pixel's difference from the image's mean by `factor`: 0.5 is half the contrast."""
    factor = _validate_range("contrast's factor", factor, 0, 255)

    def apply(image: ImageArray) -> ImageArray:
        import cv2

        return np.asarray(cv2.addWeighted(image, factor, image, 0, float(image.mean()) * (1 - factor)))

    return BuiltInCondition(f"contrast({factor:.12g})", apply)


def jpeg(quality: int) -> BuiltInCondition:
    """Compress as a JPEG of this `quality`, from 1 to 100."""
    quality = validate_argument("jpeg's quality", validate_integer, _validate_range("jpeg's quality", quality, 1, 100))

    def apply(image: ImageArray) -> ImageArray:
        import cv2

        _, encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])
        return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED))

    return BuiltInCondition(f"jpeg({quality})", apply)


def downscale(factor: float) -> BuiltInCondition:
    """Reduce the resolution by `factor`, and restore the size. Both 4 and 0.25 mean a quarter of each side."""
    factor = _validate_range("downscale's factor", factor, 0.001, 1000)

    def apply(image: ImageArray) -> ImageArray:
        import cv2

        size = image.shape[1::-1]
        reduced_size = [max(round(side * min(factor, 1 / factor)), 1) for side in size]
        reduced = cv2.resize(image, reduced_size, interpolation=cv2.INTER_AREA)
        return np.asarray(cv2.resize(reduced, size, interpolation=cv2.INTER_LINEAR))

    return BuiltInCondition(f"downscale({factor:.12g})", apply)


def compute_image_seed(image: ImageArray) -> int:
    return xxh32_intdigest(image.tobytes())


def validate_condition(value: object) -> Condition:
    for name in __all__:
        if value is globals()[name]:
            raise ValueError(f"must be called with a strength, as in {name}(3)")
    if not callable(value):
        raise ValueError("must be a function from image to image, such as blur(3)")
    return value


def get_condition_name(condition: object) -> str:
    if isinstance(condition, BuiltInCondition):
        return condition.name
    return getattr(condition, "__name__", type(condition).__name__)


def _validate_range(name: str, value: object, low: float, high: float) -> float:
    expected = f"from {low:g} to {high:g}"
    return validate_argument(name, lambda number: validate_number(number, low, high, expected), value)
