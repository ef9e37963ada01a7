"""The backend for a user's function."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...datasets.files import require_path
from ...errors import DetgateError
from ...settings import Settings
from ...structures.arrays import ImageArray
from ...structures.geometry import Geometry
from ...structures.predictions import DetectorInfo
from ..adapters import convert_output, extract_class_names, parse_class_names
from ..backend import Backend, Detector, Fingerprint, ImagePrediction
from ..fingerprint import FingerprintContext, capture_state, get_package_versions
from ..loader import InputImage
from ..model_file import hash_files, list_files
from ..source_code import hash_source_code


@dataclass(eq=False)
class CallableDetector:
    """A function from a BGR image to detections, which are cached only with `depends_on` or `cache_key`."""

    function: Callable[[ImageArray], object]
    settings: Settings
    depends_on: tuple[Path, ...]
    cache_key: object
    context: FingerprintContext
    spot_check_count = 3
    needs_loading = False

    def __post_init__(self) -> None:
        if isinstance(self.function, type):
            raise DetgateError(f"The model is the class {self.function.__name__}. Pass an instance of it.")
        self.label = str(getattr(self.function, "__name__", type(self.function).__name__))
        self.is_cacheable = bool(self.depends_on) or self.cache_key is not None
        # Hash the files now, while they are most likely those that the callable was built from.
        self._content_hash = self._hash_dependencies()
        self.geometry = self.settings.geometry or Geometry.BOX

    def compute_fingerprint(self) -> Fingerprint | None:
        if not self.is_cacheable or self._code_hash is None or self._content_hash != self._hash_dependencies():
            return None
        state = self.context.initial_digests.get(digest := self._hash_state(), digest)
        return Fingerprint(
            content=self._content_hash,
            code=self._code_hash,
            settings={"geometry": self.geometry.value, "state": state, "cache_key": self.cache_key},
            versions=get_package_versions("pytest-detgate"),
        )

    def guess_input_size(self) -> None:
        return None

    @contextmanager
    def open_backend(self, image_count: int, worker_count: int) -> Iterator[CallableBackend]:
        # Only an explicit `workers` setting declares that the callable is thread-safe.
        backend = CallableBackend(self, worker_count if self.settings.workers else 1)
        digest = self._hash_state() if self.is_cacheable else None
        yield backend
        if digest:
            self.context.initial_digests[self._hash_state()] = self.context.initial_digests.get(digest, digest)

    @contextmanager
    def open_timed_call(self) -> Iterator[tuple[Callable[[ImageArray], object], str]]:
        def call(image: ImageArray) -> object:
            output = self.function(image)
            return list(output) if isinstance(output, Iterator) else output  # A generator works only when consumed.

        yield call, ""

    def create_factory(self) -> Callable[[Path], Detector]:
        return lambda directory: self

    @cached_property
    def _code_hash(self) -> str | None:
        return hash_source_code(self.context.root_directory, self.context.start_time_ns)

    def _hash_state(self) -> str:
        """Hash the callable's values, because two closures or instances may differ only in a threshold."""
        values = [self.function, inspect.getattr_static(self.function, "__call__")]
        return capture_state(values, self.context.root_directory).digest

    def _hash_dependencies(self) -> str:
        paths = []
        for dependency in self.depends_on:
            if not (files := list_files(require_path(dependency, "file", "depends_on"))):
                raise DetgateError(f"The directory {dependency} is empty. Check depends_on.")
            paths += files
        return hash_files(paths)


class CallableBackend(Backend[ImageArray, object]):
    preprocess = staticmethod(InputImage.load)

    def __init__(self, detector: CallableDetector, stream_count: int) -> None:
        self._detector, self.stream_count = detector, stream_count
        try:
            self._declared_names = parse_class_names(getattr(detector.function, "names", None))
        except TypeError, ValueError:
            raise DetgateError(f"{detector.label}.names must be a list of names, or a mapping from indices.") from None
        self._known_names = dict.fromkeys((self._declared_names or {}).values())

    def predict(self, inputs: Sequence[ImageArray]) -> object:
        return self._detector.function(inputs[0])

    def postprocess(self, inputs: Sequence[ImageArray], output: object) -> list[ImagePrediction]:
        names = self._declared_names
        if not names and (names := extract_class_names(output)):
            self._known_names.update(dict.fromkeys(names.values()))
        detections = convert_output(output, self._detector.geometry, inputs[0].shape[:2], names)
        return [ImagePrediction(detections, "callable")]

    def describe(self) -> DetectorInfo:
        names, is_cacheable = list(self._known_names) or None, self._detector.is_cacheable
        return DetectorInfo(geometry=self._detector.geometry, names=names, is_cacheable=is_cacheable)
