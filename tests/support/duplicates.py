"""Synthetic images for the duplicate search: seeded edits, and fixed-camera frames that are not duplicates."""

from typing import NamedTuple

import cv2
import numpy as np

NO_BOXES = np.zeros((0, 4))


class LabeledImage(NamedTuple):
    pixels: np.ndarray
    boxes: np.ndarray = NO_BOXES


def to_uint8(values):
    return np.rint(values).clip(0, 255).astype(np.uint8)


def make_scene(seed, width=320, height=240):
    """Return an image with three labeled objects and, like a photograph, detail at every scale."""
    rng = np.random.default_rng([3, seed])
    layers = (rng.normal(0, 18, (side, side, 3)) for side in (4, 8, 16, 32, 64))
    pixels = to_uint8(120 + sum(cv2.resize(layer, (width, height), interpolation=cv2.INTER_CUBIC) for layer in layers))
    corners = (rng.uniform(0.2, 0.6, (3, 2)) * (width, height)).astype(int)
    boxes = np.hstack([corners, corners + rng.integers(15, 40, (3, 2))])
    for left, top, right, bottom in boxes:
        pixels[top:bottom, left:right] = rng.integers(256, size=3)
    return LabeledImage(pixels, boxes.astype(float))


def make_scenes(count, first_seed=0):
    return [make_scene(seed) for seed in range(first_seed, first_seed + count)]


def simulate_exposure(image, rng, noise=3):
    """Apply a random gain, and sensor noise with the standard deviation `noise`."""
    gain = rng.uniform(0.97, 1.03)
    return LabeledImage(to_uint8(image.pixels * gain + rng.normal(0, noise, image.pixels.shape)), image.boxes)


def add_object(image, box, level_offset):
    pixels = image.pixels.astype(float)
    pixels[box[1] : box[3], box[0] : box[2]] += level_offset
    return LabeledImage(to_uint8(pixels), np.vstack([image.boxes, box]))


def warp_affine(image, matrix, size=None):
    """Apply the 2 x 3 `matrix`. As in Roboflow, the corners become black and the boxes stay axis-aligned."""
    size, matrix = size or image.pixels.shape[1::-1], np.array(matrix, float)
    pixel_center_matrix = np.column_stack([matrix[:, :2], matrix @ [0.5, 0.5, 1] - 0.5])
    corners = image.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] @ matrix[:, :2].T + matrix[:, 2]
    boxes = np.hstack([corners.min(axis=1), corners.max(axis=1)]).clip(0, size * 2)
    is_visible = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return LabeledImage(cv2.warpAffine(image.pixels, pixel_center_matrix, size), boxes[is_visible])


def warp_about_center(image, linear_map):
    center = np.array(image.pixels.shape[1::-1]) / 2
    return warp_affine(image, np.column_stack([linear_map, center - np.array(linear_map) @ center]))


def scale_to(image, width, height, rng):
    factors = np.divide([width, height], image.pixels.shape[1::-1])
    interpolation = int(rng.choice([cv2.INTER_AREA, cv2.INTER_LINEAR, cv2.INTER_CUBIC]))
    pixels = cv2.resize(image.pixels, (round(width), round(height)), interpolation=interpolation)
    return LabeledImage(pixels, image.boxes * np.tile(factors, 2))


def reencode(image, rng):
    _, data = cv2.imencode(".jpg", image.pixels, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(30, 90))])
    return LabeledImage(cv2.imdecode(data, cv2.IMREAD_COLOR), image.boxes)


def resize(image, rng):
    return scale_to(image, *np.array(image.pixels.shape[1::-1]) * rng.uniform(0.35, 1.5), rng)


def stretch(image, rng):
    side = rng.choice([224, 320, 416, 640])
    return scale_to(image, side, side, rng)


def flip(image, rng):
    return warp_about_center(image, np.diag(rng.permutation([1, -1])))


def rotate_90(image, rng):
    for _ in range(rng.integers(1, 4)):
        height, width = image.pixels.shape[:2]
        image = warp_affine(image, [[0, -1, height], [1, 0, 0]], (height, width))
    return image


def adjust_brightness(image, rng):
    gain, offset, gamma = rng.uniform(0.7, 1.4), rng.uniform(-30, 30), rng.uniform(0.7, 1.4)
    values = image.pixels.astype(np.float32)
    variants = [values * gain, values + offset, 255 * (values / 255) ** gamma]
    return LabeledImage(to_uint8(variants[rng.integers(3)]), image.boxes)


def blur(image, rng):
    return LabeledImage(cv2.GaussianBlur(image.pixels, (0, 0), rng.uniform(0.5, 3)), image.boxes)


def add_noise(image, rng):
    """Add either Gaussian or impulse noise."""
    if rng.random() < 0.5:
        return LabeledImage(to_uint8(image.pixels + rng.normal(0, rng.uniform(3, 20), image.pixels.shape)), image.boxes)
    pixels, mask = image.pixels.copy(), rng.random(image.pixels.shape[:2]) < rng.uniform(0.005, 0.05)
    pixels[mask] = 255 * rng.integers(2, size=(mask.sum(), 1))
    return LabeledImage(pixels, image.boxes)


def rotate(image, rng):
    return warp_about_center(image, cv2.getRotationMatrix2D((0, 0), rng.uniform(-15, 15), 1)[:, :2])


def shear(image, rng):
    shear_x, shear_y = np.tan(np.radians(rng.uniform(-10, 10, 2)))
    return warp_about_center(image, [[1, shear_x], [shear_y, 1]])


def crop(image, rng):
    zoom = 1 / rng.uniform(0.8, 1)
    x, y = rng.random(2) * (1 - zoom) * image.pixels.shape[1::-1]
    return warp_affine(image, [[zoom, 0, x], [0, zoom, y]])


def combine_unwarped_edits(image, rng):
    return _apply_random_subset(stretch(image, rng), rng, [flip, rotate_90, adjust_brightness, blur, add_noise])


def combine_warped_edits(image, rng):
    image = _apply_random_subset(stretch(image, rng), rng, [flip, rotate_90, crop])
    return _apply_random_subset(shear(rotate(image, rng), rng), rng, [adjust_brightness, blur, add_noise])


def _apply_random_subset(image, rng, edits):
    for edit in edits:
        if rng.random() < 0.5:
            image = edit(image, rng)
    return image


UNWARPED_EDITS = [
    reencode,
    resize,
    stretch,
    flip,
    rotate_90,
    adjust_brightness,
    blur,
    add_noise,
    combine_unwarped_edits,
]
WARPED_EDITS = [rotate, shear, crop, combine_warped_edits]


def generate_camera_frames(background, rng, count):
    """Yield frames that each add, move or remove one disc, which is 2% to 6% of the image width in diameter.

    Every frame has its own sensor noise and lighting, and no arrangement occurs twice.
    """
    height, width = background.shape[:2]
    sensor_noise = rng.uniform(1, 5)
    horizontal_ramp = np.linspace(-1, 1, width, dtype=np.float32)[:, None]

    def position_disc(radius, color):
        return (rng.uniform(0.03, 0.97, 2) * (width, height)).astype(int), radius, color

    def make_disc():
        return position_disc(max(2, round(width * rng.uniform(0.01, 0.03))), rng.integers(256, size=3).tolist())

    discs = [make_disc() for _ in range(rng.integers(1, 5))]
    for _ in range(count):
        action = rng.choice(["add", "move", "remove"] if len(discs) > 1 else ["add", "move"])
        # Take the oldest disc, so that a removal never undoes the last addition.
        if action != "add":
            _, radius, color = discs.pop(0)
        if action != "remove":
            discs.append(make_disc() if action == "add" else position_disc(radius, color))
        pixels = background.copy()
        for center, radius, color in discs:
            cv2.circle(pixels, center.tolist(), radius, color, -1, cv2.LINE_AA)
        gain = rng.uniform(0.95, 1.05) + rng.uniform(-0.03, 0.03) * horizontal_ramp
        noise = sensor_noise * rng.standard_normal(pixels.shape, np.float32)
        boxes = np.array([[*(center - radius), *(center + radius + 1)] for center, radius, _ in discs], float)
        yield LabeledImage(to_uint8(pixels * gain + noise), boxes.clip(0, (width, height) * 2))


def generate_blank_frames(rng, count):
    """Yield vignetted noise on black, gray or white. Every second frame has a lamp at a fixed position."""
    vignette = 1 - 0.1 * (np.linspace(-1, 1, 240)[:, None, None] ** 2 + np.linspace(-1, 1, 320)[:, None] ** 2)
    for index in range(count):
        pixels = np.full((240, 320, 3), rng.choice([0, 3, 10, 128, 250]), np.uint8)
        if index % 2:
            cv2.circle(pixels, (250, 40), 5, (255, 255, 255), -1)
        yield LabeledImage(to_uint8(pixels * vignette + rng.normal(0, rng.choice([2, 4]), pixels.shape)))


def make_mosaic(sources, rng, side):
    """Return four crops of `sources` that meet at a random point, with the first crop as the label."""
    pixels, (x, y) = np.empty((side, side, 3), np.uint8), rng.integers(side // 4, 3 * side // 4, 2)
    for quadrant in (pixels[:y, :x], pixels[:y, x:], pixels[y:, :x], pixels[y:, x:]):
        source = np.rot90(sources[rng.integers(len(sources))], rng.integers(4))
        top, left = rng.integers(np.subtract(source.shape[:2], quadrant.shape[:2]))
        quadrant[:] = source[top : top + quadrant.shape[0], left : left + quadrant.shape[1]]
    return LabeledImage(pixels, np.array([[0.0, 0, x, y]]))


def write_split(root, split, images, is_labeled=True):
    """Write `images` as a one-class YOLO split, and return the data.yaml. The names do not identify duplicates."""
    for directory_name in ("images", "labels"):
        (root / directory_name / split).mkdir(parents=True)
    for index, (pixels, boxes) in enumerate(images):
        cv2.imwrite(str(root / f"images/{split}/{split}{index:05}.jpg"), pixels, [cv2.IMWRITE_JPEG_QUALITY, 85])
        normalized = boxes / (pixels.shape[1::-1] * 2) if is_labeled else NO_BOXES
        top_left, bottom_right = normalized[:, :2], normalized[:, 2:]
        rows = np.column_stack([np.zeros(len(normalized)), (top_left + bottom_right) / 2, bottom_right - top_left])
        np.savetxt(root / f"labels/{split}/{split}{index:05}.txt", rows, "%.6g")
    split_lines = "".join(f"{path.name}: images/{path.name}\n" for path in (root / "images").iterdir())
    (root / "data.yaml").write_text(f"{split_lines}names: [object]\n")
    return root / "data.yaml"
