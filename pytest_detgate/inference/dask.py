"""Inference on an existing Dask cluster. Weights and images are sent as bytes, so no shared disk is needed."""

from __future__ import annotations

import tempfile
import threading
import uuid
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from pickle import PicklingError
from typing import TYPE_CHECKING

from msgspec import structs

from ..conditions import Condition
from ..errors import DetgateError
from ..structures.predictions import DetectorInfo
from ..utils.formatting import format_count
from .backend import Detector, ImagePrediction, ImageResult, LocalExecutor
from .fingerprint import get_package_versions
from .loader import InputImage

if TYPE_CHECKING:
    from distributed import Client, Future

MAX_CHUNK_IMAGES = 32
MAX_CHUNK_BYTES = 32 * 2**20
CONNECT_TIMEOUT_SECONDS = 10
WORKER_TIMEOUT_SECONDS = 60

_chunk_lock = threading.Lock()  # A chunk already uses all of a worker's threads, and backends patch the whole process.


class _RunSpec:
    """Everything that a worker needs to build the detector."""

    def __init__(self, detector: Detector, condition: Condition | None, images_per_worker: int) -> None:
        self.create_detector, self.condition = detector.create_factory(), condition
        fingerprint = detector.compute_fingerprint()
        self.expected_versions = fingerprint["versions"] if fingerprint else {}
        self.images_per_worker, self.run_id = images_per_worker, uuid.uuid4().hex


@contextmanager
def connect_client(address: str) -> Iterator[Client]:
    try:
        import distributed
    except ImportError:
        raise DetgateError('detgate_scheduler needs the `dask` extra. Run `pip install "dask[distributed]"`.') from None

    class ClosingClient(distributed.Client):  # type: ignore[misc]
        def start(self, **options: object) -> None:
            """Close on failure. Otherwise the garbage collector does, which can deadlock a later client's start."""
            try:
                super().start(**options)
            except BaseException:
                self.close()
                raise

    try:
        client = ClosingClient(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        message = f"The Dask scheduler {address} cannot be reached: {error}. Check detgate_scheduler."
        raise DetgateError(message) from None
    with client, client.as_current():
        yield client


class DaskExecutor:
    def __init__(self, client: Client, detector: Detector, image_count: int, condition: Condition | None) -> None:
        self._client, self._infos = client, list[DetectorInfo]()
        self._worker_count = self._wait_for_workers()
        try:
            spec = _RunSpec(detector, condition, image_count // self._worker_count)
            # Unlike scattered data, the result of a task can be recomputed after the worker that held it dies.
            self._spec = self._submit(lambda value: value, spec)
        except (TypeError, PicklingError) as error:
            raise DetgateError(
                f"The detector or condition cannot be pickled for Dask ({error.__cause__ or error}). "
                "Load its model on the first call, or remove detgate_scheduler."
            ) from error
        self._wait_for_chunk([self._submit(partial(_run_chunk, []), self._spec)])  # Loads and describes the model.

    def describe(self) -> DetectorInfo:
        """Merge the class names from all chunks, because a callable may only return them with its results."""
        names = dict.fromkeys(name for info in self._infos for name in info.names or ())
        return structs.replace(self._infos[-1], names=list(names) or None)

    def run(self, images: Sequence[InputImage]) -> Generator[ImageResult]:
        chunks = _iter_chunks(images, max(min(MAX_CHUNK_IMAGES, len(images) // (2 * self._worker_count)), 1))
        location = f"on {format_count(self._worker_count, 'Dask worker')}"
        pending: dict[Future, list[InputImage]] = {}
        while True:
            for chunk in islice(chunks, 3 * self._worker_count - len(pending)):
                # Dask would search a list or dataclass argument for tasks, but does not search a partial.
                pending[self._submit(partial(_run_chunk, chunk), self._spec)] = chunk
            if not pending:
                return
            future, predictions = self._wait_for_chunk(list(pending))
            for image, prediction in zip(pending.pop(future), predictions, strict=True):
                yield image, prediction._replace(engine=f"{prediction.engine} {location}")

    def _submit(self, function: Callable[[_RunSpec], object], spec: _RunSpec | Future) -> Future:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(function, spec, pure=False)

    def _wait_for_workers(self) -> int:
        """Return the number of workers, once there is at least one."""
        try:
            self._client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
            return len(self._client.nthreads())
        except OSError, RuntimeError:  # TimeoutError is an OSError.
            raise DetgateError("The Dask cluster has no workers. Start some, or remove detgate_scheduler.") from None

    def _wait_for_chunk(self, futures: list[Future]) -> tuple[Future, list[ImagePrediction]]:
        """Return a finished one of `futures` with its predictions, and record its description of the model."""
        from distributed import wait

        try:
            while not (finished := [future for future in futures if future.done()]):
                try:
                    wait(futures, timeout=1, return_when="FIRST_COMPLETED")
                except TimeoutError:
                    self._wait_for_workers()
            info, predictions = finished[0].result()
        except DetgateError:
            raise
        except Exception as error:
            raise DetgateError(
                f"The Dask cluster failed with {type(error).__name__}: {error}\n"
                "Its workers need pytest-detgate, any module that the detector comes from, and memory for the model."
            ) from error
        if info not in self._infos:
            self._infos.append(info)
        return finished[0], predictions


def _iter_chunks(images: Sequence[InputImage], max_length: int) -> Iterator[list[InputImage]]:
    chunk, byte_count = [], 0
    for count, image in enumerate(images, 1):
        chunk.append(replace(image, source=image.source.to_portable()))
        byte_count += chunk[-1].source.nbytes
        if len(chunk) == max_length or byte_count >= MAX_CHUNK_BYTES or count == len(images):
            yield chunk
            chunk, byte_count = [], 0


def _run_chunk(images: list[InputImage], spec: _RunSpec) -> tuple[DetectorInfo, list[ImagePrediction]]:
    """Run on a worker, which keeps the detector of the latest `spec`, so that its model is loaded once for each run."""
    from distributed import get_worker

    worker = get_worker()
    with _chunk_lock:
        if getattr(worker, "detgate_run_id", None) != spec.run_id:
            _validate_versions(spec.expected_versions)
            if old_directory := getattr(worker, "detgate_directory", None):
                old_directory.cleanup()
            worker.detgate_run_id = worker.detgate_detector = None  # Frees the old model before the new one is built.
            worker.detgate_directory = tempfile.TemporaryDirectory(dir=worker.local_directory)
            worker.detgate_detector = spec.create_detector(Path(worker.detgate_directory.name))
            worker.detgate_run_id = spec.run_id
        with worker.detgate_detector.open_backend(spec.images_per_worker, worker.state.nthreads) as backend:
            results = LocalExecutor(backend, spec.condition, worker.state.nthreads).run(images)
            predictions = {image.index: prediction for image, prediction in results}
            return backend.describe(), [predictions[image.index] for image in images]


def _validate_versions(expected: dict[str, str]) -> None:
    """Require the client's versions, under which results are cached. Local suffixes such as "+cpu" may differ."""
    for package, version in get_package_versions(*expected).items():
        if version.partition("+")[0] != expected[package].partition("+")[0]:
            raise DetgateError(
                f"A Dask worker has {package} {version}, but this machine has {expected[package]}. "
                "Install the same version."
            )
