"""Creation of galleries and thumbnails. It runs in the test processes, which have the images and the conditions."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from operator import call

from ...baselines.pairing import EvaluationPair
from ...evaluation.evaluation import Evaluation
from ...gates.result import DisagreementEvidence, DuplicateEvidence, ErrorEvidence, GateResult
from ...metrics.comparison import Comparison
from ...metrics.weak_slices import find_weak_slices
from ...utils.concurrency import parallel_map
from ..gallery_schema import BUDGET_TIERS, Budget, Crop, Gallery, GalleryType, get_budget, limit_images
from ..schema import ChangeSummary, EvaluationSummary, get_gallery_id
from . import specs
from .layers import GallerySpec, annotate_image, order_images
from .thumbnails import ThumbnailSource

MAX_WEAK_SLICES = 6  # For one evaluation.


class GalleryBuilder:
    def __init__(self) -> None:
        self._queue: list[tuple[Gallery, Callable[[], GallerySpec]]] = []  # A spec is built only if it gets a budget.
        self._test_indices: dict[GalleryType, dict[str, int]] = defaultdict(dict)  # Of each built gallery, by id.
        self._get_source = cache(_create_source)
        self._pending_crops: dict[tuple[ThumbnailSource, int], list[Crop]] = {}  # By image to encode.
        self._requested_keys: set[str] = set()

    def add_evaluation(self, evaluation: Evaluation, summary: EvaluationSummary) -> None:
        view, source = evaluation.view, self._get_source(evaluation, summary.id)

        def enqueue(suffix: str, gallery_type: GalleryType, build_spec: Callable[[], GallerySpec]) -> None:
            self._queue.append((Gallery(summary.id + suffix, gallery_type, summary.id), build_spec))

        if summary.clean_id:
            enqueue("", "condition", partial(specs.build_outcome_spec, view, source, with_curves=False))
            return
        enqueue("", "images", partial(specs.build_outcome_spec, view, source, with_curves=True))
        if summary.first_label_issues:
            enqueue(" labels", "labels", partial(specs.build_label_issue_spec, view, source))
        for weak in find_weak_slices(view, None, view.info.operating_point)[:MAX_WEAK_SLICES]:
            enqueue(f" {weak.key}={weak.value}", "slice", partial(specs.build_weak_slice_spec, view, weak, source))

    def add_change(self, evaluation: Evaluation, change: ChangeSummary, pair: EvaluationPair) -> None:
        if change.lost_count or change.gained_count or change.new_false_positive_count:
            source = self._get_source(evaluation, change.evaluation_id)
            build_spec = partial(specs.build_change_spec, Comparison(pair.before, pair.after), pair.role, source)
            self._queue.append((Gallery(change.id, "changes", change.evaluation_id), build_spec))

    def add_gate_result(self, evaluation: Evaluation | None, result: GateResult) -> None:
        gallery_id, evidence = get_gallery_id(result), result.evidence
        if isinstance(evidence, DuplicateEvidence):
            build_spec = partial(specs.build_duplicate_spec, evidence, gallery_id)
            self._queue.append((Gallery(gallery_id, "duplicates"), build_spec))
        elif evaluation and isinstance(evidence, DisagreementEvidence | ErrorEvidence):
            source = self._get_source(evaluation, result.evaluation_id)
            if isinstance(evidence, DisagreementEvidence):
                build_spec = partial(specs.build_disagreement_spec, evidence, source)
            else:
                build_spec = partial(specs.build_error_spec, evidence, source)
            self._queue.append((Gallery(gallery_id, "gate", result.evaluation_id), build_spec))

    def build_pending(self, test_index: int) -> tuple[list[Gallery], dict[str, str]]:
        """Return the queued galleries and their new thumbnails. `test_index` is the test's collection index."""
        galleries = []
        for gallery, build_spec in self._queue:
            test_indices = self._test_indices[gallery.type]
            earlier_ids = [gallery_id for gallery_id, index in test_indices.items() if index <= test_index]
            budget = get_budget(gallery.type, len(earlier_ids))
            if budget and gallery.id not in earlier_ids:
                test_indices[gallery.id] = test_index
                self._fill_gallery(gallery, build_spec(), budget)
                galleries.append(gallery)
        jobs = [partial(source.encode_image, index, crops) for (source, index), crops in self._pending_crops.items()]
        self._queue, self._pending_crops = [], {}
        return galleries, {key: jpeg for jpegs in parallel_map(call, jobs) for key, jpeg in jpegs.items()}

    def _fill_gallery(self, gallery: Gallery, spec: GallerySpec, budget: Budget) -> None:
        """Set the content of `gallery` from `spec`, and request the thumbnails that have not been sent yet."""
        image_indices = order_images(spec, max(tier.thumbnails for tier in BUDGET_TIERS[gallery.type].values()))
        gallery.images = list(limit_images((annotate_image(spec, index) for index in image_indices), budget))
        gallery.groups = [group for layer in spec.listed_layers for group in layer.count_groups()]
        gallery.total_image_count, gallery.is_image_level = len(image_indices), spec.failed_images is not None
        gallery.title, gallery.curves, gallery.confusion = spec.title, spec.curves, spec.confusion
        for image_index, image in zip(image_indices, gallery.images, strict=False):
            if not self._requested_keys.issuperset(image.thumbnail_keys):
                for pane_image in spec.get_pane_images(image_index):
                    self._pending_crops.setdefault(pane_image, [])
                new_crops = [crop for crop in image.crops if crop.key not in self._requested_keys]
                self._pending_crops[spec.source, image_index] += new_crops
                self._requested_keys.update(image.thumbnail_keys)


def _create_source(evaluation: Evaluation, evaluation_id: str) -> ThumbnailSource:
    return ThumbnailSource(evaluation.dataset, evaluation_id, evaluation.condition)
