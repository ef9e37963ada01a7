"""Image discovery, header parsing, decoding and pixel sources. Sizes and pixels are those after EXIF rotation."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from typing import IO, TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_hexdigest

from ..errors import DetgateError, raise_if_any
from ..structures.arrays import ImageArray, IndexArray
from ..utils.filesystem import record_file
from .files import MAX_IMAGE_BYTES, read_bytes, validate_dvc_pulled, validate_not_pointer, walk_files

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

MAX_PIXELS = 500_000_000
_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".dng")  # Treated as images, so that they raise instead of being skipped.
_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".mpo", ".jp2")
_SUFFIXES = (*_JPEG_SUFFIXES, ".png", ".bmp", ".webp", ".tif", ".tiff", ".avif", ".pgm", ".ppm", *_UNSUPPORTED_SUFFIXES)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PILLOW_PLUGINS = ("Jpeg", "Png", "Bmp", "WebP", "Tiff", "Jpeg2K", "Avif", "Ppm", "Gif")
_ORIENTATION_TAG = 0x0112
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_CHANGED_MESSAGE = "The image {} changed during the run. Run again without modifying the dataset."


def is_image(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES)


def find_images(directory: Path) -> list[str]:
    """Return the paths of the images below `directory`. Raise if DVC has not pulled a file there."""
    paths = list(walk_files(directory))
    for path in paths:
        if path.endswith(".dvc"):
            validate_dvc_pulled(Path(path.removesuffix(".dvc")))
    return list(filter(is_image, paths))


def validate_pixel_count(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise DetgateError(f"{name} has {width}x{height} pixels, over the limit of {MAX_PIXELS:,}. Tile it.")


def read_image_sizes(paths: Sequence[str | None], declared_sizes: IndexArray | None = None) -> IndexArray:
    """Return each image's width and height. Nonzero `declared_sizes` must match, and apply where a path is None."""
    sizes = np.zeros((len(paths), 2), np.int64) if declared_sizes is None else declared_sizes.reshape(-1, 2).copy()
    read_errors, size_errors = [], []
    for index, path in enumerate(paths):
        if path is None:
            continue
        try:
            with open(path, "rb") as file:
                record_file(path, os.fstat(file.fileno()))
                width, height = _read_size(path, file)
        except (DetgateError, OSError) as error:
            read_errors.append(f"{path}: {error.strerror}" if isinstance(error, OSError) else str(error))
            continue
        declared = sizes[index].tolist()
        if all(declared) and declared != [width, height]:
            hint = ", so it may have been labeled without its EXIF rotation" if declared == [height, width] else ""
            size_errors.append(f"{path} is {width}x{height}, but its labels declare {declared[0]}x{declared[1]}{hint}")
        sizes[index] = width, height
    raise_if_any(read_errors, "Some images cannot be read", "Restore or remove them; skipping would bias the metrics.")
    raise_if_any(size_errors, "Some images differ in size from their labels", "Use the images that were labeled.")
    return sizes


# Every source has a `size` (width, height), `nbytes` (the image data that it keeps in memory) and these methods:
# - `compute_hash` returns the hash of the image's content.
# - `load` returns BGR uint8 pixels that the caller may modify, and raises if the hash is no longer `expected_hash`.
# - `to_portable` returns a source that contains its bytes or pixels, and can be pickled for another machine.
type ImageSource = FileSource | ArraySource | CallableSource


@dataclass(frozen=True)
class FileSource:
    path: str
    size: tuple[int, int]
    data: bytes | None = None

    @property
    def nbytes(self) -> int:
        return len(self.data or b"")

    def read(self) -> bytes:
        return read_bytes(self.path, MAX_IMAGE_BYTES) if self.data is None else self.data

    def compute_hash(self) -> str:
        return xxh3_64_hexdigest(self.read())

    def load(self, expected_hash: str | None = None) -> ImageArray:
        """Decode the file as Ultralytics does."""
        path, data = self.path, self.read()
        if expected_hash and xxh3_64_hexdigest(data) != expected_hash:
            raise DetgateError(_CHANGED_MESSAGE.format(path))
        header_size = _read_size(path, io.BytesIO(data))
        pixels = _decode_avif(data) if data[4:8] == b"ftyp" else _decode_with_opencv(path, data)
        if pixels is None:
            raise DetgateError(f"The image {path} is truncated or damaged. Restore it, or remove it from the dataset.")
        if not pixels.shape[1::-1] == header_size == self.size:
            raise DetgateError(
                f"The image {path} decodes to {pixels.shape[1]}x{pixels.shape[0]}, but its labels are for "
                f"{self.size[0]}x{self.size[1]}. Save it without EXIF rotation, and do not change it during a run."
            )
        return pixels

    def to_portable(self) -> FileSource:
        return FileSource(self.path, self.size, self.read())


@dataclass(frozen=True, eq=False)
class ArraySource:
    name: str
    pixels: ImageArray

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes

    def compute_hash(self) -> str:
        digest = xxh3_64(repr(self.size).encode())
        digest.update(np.ascontiguousarray(self.pixels).data)
        return digest.hexdigest()

    def load(self, expected_hash: str | None = None) -> ImageArray:
        if expected_hash and self.compute_hash() != expected_hash:
            raise DetgateError(_CHANGED_MESSAGE.format(self.name))
        return self.pixels.copy()

    def to_portable(self) -> ImageSource:
        return self


@dataclass(frozen=True, eq=False)
class CallableSource:
    """An image from `function`, which is called once for the size and hash, and again for each `load`."""

    name: str
    function: Callable[[], object]
    nbytes: int = 0
    # Images load in several threads, and users' functions may share a video reader or a database connection.
    _call_lock: ClassVar = threading.RLock()

    @property
    def size(self) -> tuple[int, int]:
        return self._size_and_hash[0]

    def compute_hash(self) -> str:
        return self._size_and_hash[1]

    def load(self, expected_hash: str | None = None) -> ImageArray:
        return self._call_function().load(expected_hash or self.compute_hash())

    def to_portable(self) -> ImageSource:
        return self._call_function()

    @cached_property
    def _size_and_hash(self) -> tuple[tuple[int, int], str]:
        source = self._call_function()
        return source.size, source.compute_hash()

    def _call_function(self) -> ImageSource:
        with self._call_lock:
            try:
                image = self.function()
            except Exception as error:
                hint = "It must take no arguments, allow repeated calls, and return a path or an array."
                raise DetgateError(f"The image function of {self.name} raised {error!r}. {hint}") from error
            if isinstance(image, str | os.PathLike):
                path = os.fspath(image)
                return FileSource(path, tuple(read_image_sizes([path])[0].tolist())).to_portable()
            # Copy the pixels, because the function may reuse one buffer for all images.
            return ArraySource(self.name, _to_bgr(self.name, image).copy())


def create_memory_source(name: str, image: object) -> ImageSource:
    return CallableSource(name, image) if callable(image) else ArraySource(name, _to_bgr(name, image))


def _to_bgr(name: str, image: object) -> ImageArray:
    """Return a BGR view of `image`, which is a Pillow image or a uint8 array in BGR, BGRA or grayscale."""
    from PIL import Image

    if isinstance(image, Image.Image):
        image = np.asarray(image.convert("RGB"))[..., ::-1]
    if not isinstance(image, np.ndarray):
        raise DetgateError(f"The image of {name} is a {type(image).__name__}. Pass a path or a NumPy array.")
    pixels = image[..., None] if image.ndim == 2 else image
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        hint = "It must be uint8 of shape (height, width, 3), in BGR order."
        raise DetgateError(f"The image of {name} is {image.dtype} of shape {image.shape}. {hint}")
    height, width, channels = pixels.shape
    validate_pixel_count(name, width, height)
    return np.broadcast_to(pixels, (height, width, 3)) if channels == 1 else pixels[..., :3]


@cache
def _import_pillow_reader(plugin: str) -> type[ImageFile]:
    reader: type[ImageFile] = getattr(import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")
    return reader


def _read_size(path: str, file: IO[bytes]) -> tuple[int, int]:
    size = _read_header_size(file) or _read_tiff_tag_size(file)
    if size is None:
        file.seek(0)
        validate_not_pointer(path, file.read(64))
        if path.lower().endswith(_UNSUPPORTED_SUFFIXES):
            raise DetgateError(f"{path} is in an unsupported format. Save it as JPEG or PNG.")
        raise DetgateError(f"{path} is empty, damaged or not an image. Restore it, or save it as JPEG.")
    validate_pixel_count(path, *size)
    return size


def _read_header_size(file: IO[bytes]) -> tuple[int, int] | None:
    # Call Pillow's readers directly, because Image.open rejects large images under a process-wide limit.
    for plugin in _PILLOW_PLUGINS:
        file.seek(0)
        try:
            header = _import_pillow_reader(plugin)(file)
            has_exif = plugin != "Tiff" and "exif" in header.info
            is_transposed = has_exif and header.getexif().get(_ORIENTATION_TAG) in _TRANSPOSED_ORIENTATIONS
        except Exception:  # Pillow has no single exception type for another format or for a damaged file.
            continue
        return (header.height, header.width) if is_transposed else header.size
    return None


def _read_tiff_tag_size(file: IO[bytes]) -> tuple[int, int] | None:
    """Read the size from the tags, which also works for the floating-point color TIFFs that Pillow cannot open."""
    from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH, ImageFileDirectory_v2

    file.seek(0)
    try:
        tags = ImageFileDirectory_v2(file.read(8))
        file.seek(tags.next)
        tags.load(file)
        width, height = int(tags[IMAGEWIDTH]), int(tags[IMAGELENGTH])
    except Exception:
        return None
    return (height, width) if tags.get(_ORIENTATION_TAG) in _TRANSPOSED_ORIENTATIONS else (width, height)


def _decode_avif(data: bytes) -> ImageArray | None:
    """Decode with Pillow, because OpenCV ignores the orientation of an AVIF."""
    from PIL.ImageOps import exif_transpose

    try:
        upright = exif_transpose(_import_pillow_reader("Avif")(io.BytesIO(data)))
        return np.ascontiguousarray(np.asarray(upright.convert("RGB"))[..., ::-1])
    except OSError, SyntaxError, ValueError, RuntimeError:
        return None


def _decode_with_opencv(path: str, data: bytes) -> ImageArray | None:
    """Decode from memory, because only then does OpenCV reject a truncated JPEG."""
    import cv2

    encoded = np.frombuffer(data, np.uint8)
    # For a TIFF, IMREAD_COLOR rejects floats, and rounds 16-bit color values unlike Ultralytics.
    stored = cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED) if data.startswith(_TIFF_SIGNATURES) else None
    if stored is None or (stored.ndim == 2 and stored.dtype in (np.uint8, np.uint16)):
        pixels: ImageArray | None = cv2.imdecode(encoded, cv2.IMREAD_COLOR)
        return pixels
    color = stored[..., :3] if stored.ndim == 3 else np.dstack([stored] * 3)
    return np.ascontiguousarray(color if color.dtype == np.uint8 else _convert_to_uint8(path, color))


def _convert_to_uint8(path: str, pixels: NDArray[np.integer | np.floating]) -> ImageArray:
    if pixels.dtype == np.uint16:
        return (np.asarray(pixels, np.uint16) >> 8).astype(np.uint8)
    low, high = pixels.min(), pixels.max()
    if not 0 <= low <= high <= 255:
        raise DetgateError(
            f"The image {path} has {pixels.dtype} values from {low:g} to {high:g}; expected 0 to 1 or 0 to 255. "
            "Scale it as in production, then save it or pass it to Dataset.from_samples."
        )
    scale = 255 if pixels.dtype.kind == "f" and high <= 1 else 1
    return np.asarray(np.rint(pixels * scale), np.uint8)
