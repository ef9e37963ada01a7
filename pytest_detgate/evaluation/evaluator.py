"""The evaluator, which computes each distinct combination of model, dataset and condition once."""

import os
import sys
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Protocol, TextIO, cast

import numpy as np
from xxhash import xxh3_128_hexdigest

from ..conditions import BuiltInCondition, Condition, get_condition_name, validate_condition
from ..datasets.dataset import Dataset, load_dataset
from ..datasets.label_geometry import convert_labels
from ..datasets.predictions.loading import load_predictions
from ..errors import DetgateError
from ..inference.backend import Detector
from ..inference.fingerprint import FingerprintContext
from ..inference.latency import LatencyMeasurement, measure_latency
from ..inference.loader import DecodedImageCache
from ..inference.pipeline import create_detector, start_inference
from ..metrics.view import MetricView
from ..settings import Settings, validate_argument
from ..structures.arrays import ImageArray
from ..structures.predictions import Predictions
from ..utils.filesystem import are_unchanged
from .evaluation import Evaluation, EvaluationBuilder
from .resolved_model import IdentityRegistry, ResolvedModel, resolve_model
from .setting_audit import SettingAudit

MAX_SAMPLED_FILES = 200


class WorkerCoordinator(Protocol):
    """The link between processes that run the same tests, so that they do not repeat each other's work."""

    def compute_once(self, key: str | None, requester: str, compute: Callable[[], Predictions]) -> Predictions:
        """Share the result of `compute` under `key`, unless it is None. Share a failure only within `requester`."""

    def get_exclusive_lock(self) -> AbstractContextManager[object]:
        """Return the lock to hold while a model is timed."""


class Evaluator:
    """The owner of all memoized state. Failures are memoized too, so that a broken model is tried only once.

    With `retain_images`, the decoded images of the latest dataset stay in memory for further models and conditions.
    `root_directory` contains the project's source files, and defaults to the working directory.
    """

    def __init__(
        self,
        settings: Settings,
        progress_stream: TextIO | None = None,
        coordinator: WorkerCoordinator | None = None,
        setting_audit: SettingAudit | None = None,
        retain_images: bool = True,
        root_directory: Path | None = None,
    ) -> None:
        self.settings, self.setting_audit = settings, setting_audit or SettingAudit(settings)
        self.evaluations: list[Evaluation] = []
        self.identities = IdentityRegistry()
        self._progress_stream = progress_stream or sys.stderr
        self._coordinator, self._retain_images = coordinator, retain_images
        self._datasets: dict[str, Dataset] = {}
        self._dataset_paths: dict[Dataset, str] = {}
        self._predictions: dict[Hashable, Predictions] = {}
        self._memo: dict[Hashable, object] = {}
        self._get_labels = cache(convert_labels)
        self._fingerprint_context = FingerprintContext(root_directory or Path.cwd())
        self._image_cache: DecodedImageCache | None = None

    def resolve_model(self, model: object = None, settings: Settings | None = None) -> ResolvedModel:
        if isinstance(model, ResolvedModel):
            return model
        return resolve_model(model, settings or self.settings, self.identities)

    def resolve_dataset(self, dataset: object = None, check_all_files: bool = True) -> Dataset:
        """Load the path `dataset`, again if its files changed. Without `check_all_files`, check only a sample."""
        if not isinstance(dataset, Dataset):
            dataset = self._load_dataset(self.settings.data if dataset is None else dataset, check_all_files)
        dataset.cache_directory = self.settings.cache_dir or dataset.cache_directory
        return dataset

    def get_dataset_path(self, dataset: object) -> object:
        """Return the path that this evaluator loaded `dataset` from, and otherwise `dataset` itself."""
        return self._dataset_paths.get(dataset, dataset) if isinstance(dataset, Dataset) else dataset

    def share_dataset(self, dataset: Dataset, name: str) -> None:
        """Identify `dataset` across processes by `name` and the signatures of its files."""
        if self._coordinator:
            signatures = dataset.stat_signatures
            digest = self._memoize(("signatures", dataset), lambda: xxh3_128_hexdigest(ascii(signatures).encode()))
            self.identities.register_shared_name(dataset, f"{name} {dataset.subset} {digest}")

    def share_condition(self, condition: Condition, name: str) -> None:
        self.identities.register_shared_name(self._get_condition_key(condition), name)

    def evaluate(self, model: object = None, dataset: object = None, condition: Condition | None = None) -> Evaluation:
        resolved_model, loaded_dataset = self.resolve_model(model), self.resolve_dataset(dataset)
        key = (resolved_model.key, loaded_dataset, self._get_condition_key(condition))
        evaluation = self._memoize(key, lambda: self._compute_evaluation(resolved_model, loaded_dataset, condition))
        # This is not memoized, because `key` is the same whether a setting is the model's own or the run's.
        self.setting_audit.record(resolved_model, evaluation.view.info.model, evaluation.predictions.info)
        return evaluation

    def evaluate_under(self, evaluation: Evaluation, condition: Condition) -> Evaluation:
        validate_argument("under", validate_condition, condition)
        if evaluation.detector is None:
            raise DetgateError("under= needs a model to run, but detgate_predictions is set. Set detgate_model.")
        if first_condition := evaluation.condition:
            key = ("chain", self._get_condition_key(first_condition), self._get_condition_key(condition))
            condition = self._memoize(key, partial(_chain_conditions, first_condition, condition))
        model = evaluation.model.refresh(self.identities)
        if model.key != evaluation.model.key:  # Any call changes the state of a YOLO, so compare the results.
            views = (evaluation.clean or evaluation).view, self.evaluate(model, evaluation.dataset).view
            expected, actual = (view.compute_image_counts(None, view.info.operating_point) for view in views)
            if not np.array_equal(expected, actual):
                raise DetgateError(
                    f"{views[0].info.model} has changed since this report was made, so running it again would mix "
                    "two models. Evaluate it again, and use the new report."
                )
        return self.evaluate(model, evaluation.dataset, condition)

    def measure_latency(self, model: ResolvedModel, view: MetricView, attempt: Hashable = None) -> LatencyMeasurement:
        if model.source is None:
            raise DetgateError("max_latency needs a model to time, but detgate_predictions is set. Set detgate_model.")
        dataset = view.info.dataset
        assert isinstance(dataset, Dataset)

        def measure() -> LatencyMeasurement:
            detector = self._create_detector(model)  # The memoized detector may have another model's conf.
            lock = self._coordinator.get_exclusive_lock() if self._coordinator else nullcontext()
            with lock, self.identities.ignore_side_effects():
                return measure_latency(detector, dataset, view.image_mask)

        return self._memoize(("latency", model.key, dataset, view.image_indices.tobytes(), attempt), measure)

    def _load_dataset(self, path: object, check_all_files: bool) -> Dataset:
        if path is None:
            raise DetgateError("No dataset is configured. Set detgate_data, or override the val_dataset fixture.")
        if not isinstance(path, str | os.PathLike):
            raise DetgateError(f"The dataset must be a path or a Dataset, but got {type(path).__name__}.")
        settings, absolute_path = self.settings, os.path.abspath(path)
        dataset = self._datasets.get(absolute_path)
        if dataset is None or not (dataset.is_current() if check_all_files else _is_sample_unchanged(dataset)):
            options = settings.split, settings.images, settings.metadata, settings.ignored_labels
            dataset = self._datasets[absolute_path] = load_dataset(absolute_path, *options)
            self._dataset_paths[dataset] = absolute_path
            self.share_dataset(dataset, absolute_path)
        return dataset

    def _compute_evaluation(self, model: ResolvedModel, dataset: Dataset, condition: Condition | None) -> Evaluation:
        clean = None if condition is None else self.evaluate(model, dataset)
        detector_key = (model.source_key, model.detection_key)
        detector = None if model.source is None else self._memoize(detector_key, partial(self._create_detector, model))
        builder = EvaluationBuilder(model, dataset, detector, condition, partial(self._get_labels, dataset))
        key, predict = (*detector_key, dataset, self._get_condition_key(condition)), partial(self._predict, builder)
        if self._coordinator:
            shared_key = self.identities.get_shared_key(key)
            predict = partial(self._coordinator.compute_once, shared_key, model.description, predict)
        with self.identities.ignore_side_effects():
            # A failure is not memoized under `key`: another model with the same detections may fit the dataset.
            if key not in self._predictions:
                self._predictions[key] = predict()
            self.evaluations.append(builder.build(self._predictions[key], clean))
        return self.evaluations[-1]

    def _predict(self, builder: EvaluationBuilder) -> Predictions:
        model, dataset, detector = builder.model, builder.dataset, builder.detector
        if detector is None:
            assert model.path
            return load_predictions(model.path, dataset, model.settings)
        with start_inference(detector, dataset, builder.condition, model.settings, self._get_image_cache) as run:
            builder.validate(run.info)
            self.setting_audit.validate(model, model.name or detector.label, run.info)
            return run.finish(self._progress_stream)

    def _create_detector(self, model: ResolvedModel) -> Detector:
        return create_detector(
            model.source, model.settings, model.depends_on, model.cache_key, self._fingerprint_context
        )

    def _get_image_cache(self, dataset: Dataset) -> DecodedImageCache:
        """Keep a cache only for the latest `dataset`, so that its memory limit holds for the whole session."""
        if self._image_cache is None or self._image_cache.dataset is not dataset:
            self._image_cache = DecodedImageCache(dataset, self._retain_images)
        return self._image_cache

    def _get_condition_key(self, condition: Condition | None) -> Hashable:
        is_built_in = isinstance(condition, BuiltInCondition | None)
        return repr(condition) if is_built_in else self.identities.identify(condition)

    def _memoize[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._memo:
            try:
                self._memo[key] = compute()
            except DetgateError as error:
                self._memo[key] = error
        if isinstance(result := self._memo[key], DetgateError):
            raise result.with_traceback(None)
        return cast("T", result)


def _is_sample_unchanged(dataset: Dataset) -> bool:
    """Check a sample of the files, which is cheap enough for every test and detects a regenerated `dataset`."""
    step = len(dataset.stat_signatures) // MAX_SAMPLED_FILES + 1
    return are_unchanged(dict(islice(dataset.stat_signatures.items(), 0, None, step)))


def _chain_conditions(first: Condition, second: Condition) -> Condition:
    def apply_both(image: ImageArray) -> ImageArray:
        return second(first(image))

    apply_both.__name__ = f"{get_condition_name(first)}, {get_condition_name(second)}"
    return apply_both
