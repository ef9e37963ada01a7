"""The session's evaluation pairs. Each is created once, and shared by all gates that compare the same sides."""

import tempfile
from functools import cache, cached_property
from pathlib import Path

from ..baselines.git import copy_weights
from ..baselines.pairing import EntryPair, EvaluationPair, pair_with_entry, pair_with_model
from ..baselines.store import BaselineStore, StoredEntry
from ..datasets.files import require_path
from ..errors import DetgateError
from ..evaluation.evaluation import Evaluation
from ..evaluation.evaluator import Evaluator
from .options import PluginOptions


class PairCache:
    def __init__(self, options: PluginOptions, evaluator: Evaluator, store: BaselineStore) -> None:
        self._options, self._evaluator, self._store = options, evaluator, store
        self._entry_pairs: dict[object, EntryPair] = {}
        self._pair_with_model = cache(pair_with_model)

    def get_entry_pair(
        self, evaluation: Evaluation, stored: StoredEntry, recorded: StoredEntry | None = None
    ) -> EntryPair:
        key = evaluation, stored.source, stored.entry.key, recorded and recorded.entry.key
        if key not in self._entry_pairs:
            self._entry_pairs[key] = pair_with_entry(evaluation, stored, recorded)
        return self._entry_pairs[key]

    def get_reference_pair(self, evaluation: Evaluation, reference: object) -> EvaluationPair:
        other = self._evaluate_like(reference, evaluation)
        return self._pair_with_model(evaluation, other, "reference", other.view.info.model)

    def get_baseline_weights_pair(self, evaluation: Evaluation) -> EvaluationPair:
        path, source = self._baseline_weights
        return self._pair_with_model(evaluation, self._evaluate_like(path, evaluation), "baseline", source)

    def _evaluate_like(self, model: object, candidate: Evaluation) -> Evaluation:
        """Evaluate `model` on the dataset and under the condition of `candidate`, with the config file's settings."""
        resolved = self._evaluator.resolve_model(model, self._options.reference_settings)
        clean = self._evaluator.evaluate(resolved, candidate.dataset)
        return self._evaluator.evaluate_under(clean, candidate.condition) if candidate.condition else clean

    @cached_property
    def _baseline_weights(self) -> tuple[Path, str]:
        """The weights and their description. Those of a base revision are a temporary copy."""
        path, revision = self._store.path, self._store.revision
        if revision is None:
            return require_path(path, "baseline", "detgate_baseline"), path.name
        directory = tempfile.TemporaryDirectory(prefix="detgate-")
        self._options.config.add_cleanup(directory.cleanup)
        if copy := copy_weights(revision, path, Path(directory.name)):
            return copy, f"{path.name} at {revision.name}"
        raise DetgateError(
            f"detgate_baseline is {path.name}, which {revision.name} does not have, so there is no model to compare "
            f"with. Add the shipped weights to {revision.name} first, or use a baseline file, which can be accepted."
        )
