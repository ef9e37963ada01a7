import io

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from pytest_detgate import DetgateError, evaluate, load_dataset
from pytest_detgate.utils.formatting import escape_control_characters
from tests.support.datasets import DETECTIONS, make_scripted_detector, snapshot_directory, write_file, write_image

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 12\n"
NOISE = np.random.default_rng(0).integers(0, 255, (100, 200, 3), np.uint8)


def write_single_image_dataset(root, name, content):
    write_file(root / "images/val" / name, content)
    write_file((root / "labels/val" / name).with_suffix(".txt"), "0 0.5 0.5 1 1")
    return root


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("v1.2 트레이 (1).JPG", np.full((100, 200), 128, np.uint8)),
        ("alpha.png", np.full((100, 200, 4), 128, np.uint8)),
        ("deep.png", np.full((100, 200, 3), 128 * 257, np.uint16)),
        ("deep.TIF", np.full((100, 200), 128 * 257, np.uint16)),
        ("a.webp", np.full((100, 200, 3), 128, np.uint8)),
        ("a.bmp", np.full((100, 200, 3), 128, np.uint8)),
    ],
)
def test_sample_image_any_format_is_bgr_uint8(tmp_path, name, pixels):
    content = cv2.imencode("." + name.split(".")[-1].lower(), pixels)[1].tobytes()
    (sample,) = load_dataset(write_single_image_dataset(tmp_path, name, content))
    assert sample.name == name
    np.testing.assert_array_equal(sample.image(), np.full((100, 200, 3), 128, np.uint8), strict=True)


@pytest.mark.parametrize("image_format", ["jpeg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_sample_boxes_exif_orientation_use_rotated_size(tmp_path, image_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode_image(Image.fromarray(NOISE), image_format, exif=exif)
    (sample,) = load_dataset(write_single_image_dataset(tmp_path, f"a.{image_format}", content))
    size = [100, 200] if orientation > 4 else [200, 100]
    assert sample.boxes[0, 2:].tolist() == list(sample.image().shape[1::-1]) == size


def test_load_dataset_skips_hidden_files_and_follows_symlinks(data, tmp_path):
    images = data.parent / "images/val"
    for ignored_name in ("._a.png", "Thumbs.db", ".DS_Store", ".ipynb_checkpoints/a-checkpoint.png", "__MACOSX/a.png"):
        write_file(images / ignored_name, "not an image")
    (images / "day").rename(tmp_path / "moved")
    (images / "day").symlink_to(tmp_path / "moved")
    (images / "night/loop").symlink_to(images)
    assert [len(sample.boxes) for sample in load_dataset(data)] == [3, 2, 2, 0]


@pytest.mark.parametrize("image_format", ["jpeg", "png"])
def test_evaluate_truncated_image_raises(tmp_path, image_format):
    content = encode_image(Image.fromarray(NOISE), image_format)[:-3000]
    with pytest.raises(DetgateError, match=f"a.{image_format} is truncated"):
        evaluate(lambda image: [], write_single_image_dataset(tmp_path, f"a.{image_format}", content))


@pytest.mark.parametrize(
    ("content", "message"), [(LFS_POINTER, "git lfs pull"), ("outs:\n- md5: a", "dvc pull"), ("", "empty")]
)
def test_load_dataset_pointer_or_empty_image_raises(tmp_path, content, message):
    with pytest.raises(DetgateError, match=f"a.jpg.*{message}"):
        load_dataset(write_single_image_dataset(tmp_path, "a.jpg", content))


def test_load_dataset_unpulled_image_or_broken_symlink_raises(data):
    image = data.parent / "images/val/day/a.png"
    pointer = image.rename(image.with_name("a.png.dvc"))
    with pytest.raises(DetgateError, match="dvc pull"):
        load_dataset(data)
    pointer.unlink()
    image.symlink_to("nowhere")
    with pytest.raises(DetgateError, match=r"a.png: No such file"):
        load_dataset(data)


def test_evaluate_100_megapixel_image_succeeds(tmp_path):
    write_image(tmp_path / "images/val/a.jpg", size=(10_000, 10_000))
    write_file(tmp_path / "labels/val/a.txt", "0 0.5 0.5 1 1")
    assert evaluate(lambda image: [(0, 1, (0, 0, *image.shape[:2]))], tmp_path).counts() == (1, 0, 0)


def test_evaluate_read_only_dataset_leaves_it_unchanged(data, tmp_path):
    paths = [data.parent, *data.parent.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    before = snapshot_directory(data.parent), [path.stat().st_mtime_ns for path in paths]
    assert evaluate(make_scripted_detector(DETECTIONS), data, cache_dir=tmp_path / "cache").counts() == (5, 2, 2)
    assert (snapshot_directory(data.parent), [path.stat().st_mtime_ns for path in paths]) == before


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["avif", "tiff"])
def test_sample_image_exif_orientation_is_applied(tmp_path, image_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode_image(Image.fromarray(NOISE), image_format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")  # noqa: TID251
    (sample,) = load_dataset(write_single_image_dataset(tmp_path, f"a.{image_format}", content))
    np.testing.assert_array_equal(sample.image(), np.asarray(upright)[..., ::-1])


@pytest.mark.parametrize("pixels", [NOISE, NOISE[..., 0]])
@pytest.mark.parametrize("scale", [1, 1 / 255, 300])
def test_sample_image_float_tiff_is_scaled_or_rejected(tmp_path, pixels, scale):
    uncompressed = [cv2.IMWRITE_TIFF_COMPRESSION, 1]
    content = cv2.imencode(".tif", pixels.astype(np.float32) * scale, uncompressed)[1].tobytes()
    (sample,) = load_dataset(write_single_image_dataset(tmp_path, "a.tif", content))
    if scale > 1:
        with pytest.raises(DetgateError, match="float32 values from 0 to 76200"):
            sample.image()
    else:
        np.testing.assert_array_equal(sample.image(), np.broadcast_to(np.atleast_3d(pixels), NOISE.shape))


def test_escape_control_characters_keeps_safe_characters():
    assert escape_control_characters("a\u3000b\u200cc\u202fd\u00a0") == "a\u3000b\u200cc\u202fd\u00a0"
    assert escape_control_characters("\x1b[0m\n\u202e\u2028\udc80\x85") == r"\x1b[0m\n\u202e\u2028\udc80\x85"
