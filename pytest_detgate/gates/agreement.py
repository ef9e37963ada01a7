"""Gates that compare two models' detections without labels: `min_agreement` and `max_score_shift`."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from ..baselines.pairing import EvaluationPair, is_padded
from ..errors import DetgateError, format_suggestion
from ..metrics.agreement import CONF_MARGIN, DIFFERENCE_NAMES, Agreement, AgreementSubset, DifferenceType, Disagreement
from ..metrics.view import ClassSelector, MetricView
from ..structures.arrays import NO_INDEX
from ..structures.predictions import MIN_SCORE
from ..utils.formatting import format_against, format_count, format_list, format_number, quote
from .diagnostics import format_limit, format_location, limit_lines, rank_nonzero
from .result import Detail, DisagreementEvidence, Failure, GateResult, check_target, rank_failures
from .spec import ALL_CLASSES, Gate, GateContext, Target

MAX_OTHER_FAILURES = 5
MAX_IMAGES = 5
MAX_CLASSES = 3


def check_agreement(gate: Gate, context: GateContext) -> list[GateResult]:
    """Check the fraction of both models' detections that match a detection of the other model."""
    checker, results = _AgreementChecker(gate, context, lambda subset: len(subset) > 0), []
    for target in checker.targets:
        subset = checker.select(target)
        counts = f"{subset.matched_count:,} of {format_count(len(subset), 'detection')} matched"
        results.append(checker.check(target, "agreement", subset.matched_count / len(subset), counts, at_least=True))
    return checker.explain_worst_failure(results, AgreementSubset.find_unmatched)


def check_score_shift(gate: Gate, context: GateContext) -> list[GateResult]:
    checker, results = _AgreementChecker(gate, context, lambda subset: len(subset.before_rows) > 0), []
    for target in checker.targets:
        subset = checker.select(target)
        if not len(subset.score_shifts):
            raise DetgateError(
                f"No detection has a match, so the {target.format_title('score shift')} is undefined. "
                f"{_summarize_unmatched(subset)}. Check that with min_agreement."
            )
        counts = f"the mean over {format_count(len(subset.score_shifts), 'pair')}"
        result = checker.check(target, "score shift", float(np.abs(subset.score_shifts).mean()), counts, at_least=False)
        if unmatched_count := len(subset) - subset.matched_count:
            total = format_count(len(subset), "detection")
            result = result.with_note(f"{unmatched_count:,} of {total} without a match not counted")
        results.append(result)
    return checker.explain_worst_failure(results, lambda subset: subset.find_score_shifts(gate.limit))


class _AgreementChecker:
    """The steps that both gates share: selecting targets, checking a value and explaining the worst failure."""

    def __init__(self, gate: Gate, context: GateContext, has_samples: Callable[[AgreementSubset], bool]) -> None:
        assert context.pair
        self._gate, self._pair = gate, context.pair
        self._agreement = Agreement(self._pair.before, self._pair.after, gate.conf, gate.iou)
        self._subsets: dict[MetricView, AgreementSubset] = {}
        # Slice `before`, so that a candidate without detections fails, instead of giving an empty slice.
        view = self._pair.before.select(gate.slice)
        self._resolve_class(view, None)  # Raises if it has no detections.
        classes = tuple(index for cls in gate.classes for index in self._resolve_class(view, cls))
        self.targets, self._note = dataclasses.replace(gate, classes=classes).list_targets(
            view, lambda target: has_samples(self.select(target)), "detections to compare"
        )

    def select(self, target: Target) -> AgreementSubset:
        gate, view, cls = target
        if view not in self._subsets:
            view.reject_attribute_slice(gate.name)
            self._subsets[view] = self._agreement.select(view.selection)
        return self._subsets[view].select_class(cls)

    def check(self, target: Target, subject: str, value: float, counts: str, at_least: bool) -> GateResult:
        """Check `value` against the gate's limit. `counts` describes what it was computed from."""
        cls, iou, before, after = target.cls, self._agreement.iou, self._agreement.before, self._agreement.after
        result = check_target(target, subject, value, at_least)
        result = replace(result, conf=after.operating_point.get_conf(cls), iou=iou, is_comparison=True)
        for view in (before.view, after.view):
            if target._replace(view=view).has_dropped_detections():
                model, score = view.info.model, view.info.max_dropped_score
                result = result.with_note(f"max_det dropped detections of {model} scoring up to {score:.3g}")
        if result.passed:
            return result
        before_conf, conf = (side.operating_point.format_conf(side.view.class_names, cls) for side in (before, after))
        if before_conf != conf:
            conf += f", the {self._pair.role} at {before_conf}"
        summary = f"{result.title} is {format_against(value, result.limit)} ({counts}), {format_limit(result)}"
        headline = f"{summary}  [{conf}, {after.view.similarity_name} >= {format_number(iou)}]"
        return replace(result, failure=Failure(headline))

    def explain_worst_failure(
        self, results: list[GateResult], find_disagreement: Callable[[AgreementSubset], Disagreement]
    ) -> list[GateResult]:
        """Return the `results` of `targets`, in which the worst failure explains the whole marker."""
        results[0] = results[0].with_note(self._note)
        if not (failed_indices := rank_failures(results)):
            return results
        worst, *others = (results[index] for index in failed_indices)
        subset, verbose = self.select(self.targets[failed_indices[0]]), self._gate.verbose
        disagreement = find_disagreement(subset)
        lines = (f"also {result.title}: {format_against(result.value, result.limit)}" for result in others)
        details: list[str | Detail] = [*limit_lines(lines, len(others), MAX_OTHER_FAILURES, verbose)]
        if subset.matched_count < len(subset):
            details.append(_summarize_unmatched(subset))
        if len(subset.score_shifts):
            details.append(f"score shift by class: {_format_class_shifts(self._pair.before, subset, verbose)}")
        details += _describe_images(disagreement, verbose)
        details += _suggest_causes(self._pair, disagreement)
        assert worst.failure
        evidence = DisagreementEvidence(disagreement, self._pair.role)
        results[failed_indices[0]] = worst.with_failure(worst.failure.headline, details, evidence)
        return results

    def _resolve_class(self, view: MetricView, cls: ClassSelector) -> list[int | None]:
        if cls == ALL_CLASSES:
            return list(self.select(Target(self._gate, view, None)).by_class)
        if isinstance(cls, str) and not view.info.dataset.has_class_names and view.info.class_names.find(cls) is None:
            raise DetgateError(f"Neither model has a class {quote(cls)}. {format_suggestion(cls, view.class_names)}")
        target = Target(self._gate, view, view.resolve_class(cls))
        if not len(self.select(target).before_rows):
            objects = "nothing" if cls is None else f"no {quote(target.class_name)}"
            conf = self._agreement.before.operating_point.format_conf(view.class_names, target.cls)
            raise DetgateError(
                f"The reference ({view.info.model}) detects {objects} at {conf} in "
                f"{view.scope or view.info.dataset.title}, so there is nothing to agree with. "
                "Check the reference, or use images that show what it detects."
            )
        return [target.cls]


def _summarize_unmatched(subset: AgreementSubset) -> str:
    """Return a text such as `b.onnx against b.pt: 12 lost (9 to a low score), 2 changed class (bolt to nut)`."""
    before, after, _ = unmatched = _deduplicate(subset.find_unmatched())
    types = np.concatenate([before.types, after.types])
    has_related_row = np.concatenate([before.related_rows, after.related_rows]) != NO_INDEX
    counts, parts = np.bincount(types, minlength=len(DIFFERENCE_NAMES)), []
    for difference in rank_nonzero(counts):
        part = f"{counts[difference]:,} {DIFFERENCE_NAMES[difference]}"
        low_score_count = np.count_nonzero(has_related_row & (types == difference))
        if difference == DifferenceType.CHANGED_CLASS:
            part += f" ({_format_class_changes(unmatched)})"
        elif difference in (DifferenceType.LOST, DifferenceType.ADDED) and low_score_count:
            part += f" ({low_score_count:,} {'to' if difference == DifferenceType.LOST else 'from'} a low score)"
        parts.append(part)
    return f"{after.view.info.model} against {before.view.info.model}: {', '.join(parts)}"


def _deduplicate(disagreement: Disagreement) -> Disagreement:
    """Keep only the `before` detection of an object that has a difference on both sides."""
    before, after, image_indices = disagreement
    keep = ~np.isin(after.related_rows, before.rows)
    after = after._replace(rows=after.rows[keep], types=after.types[keep], related_rows=after.related_rows[keep])
    return Disagreement(before, after, image_indices)


def _format_class_changes(disagreement: Disagreement) -> str:
    before, after, _ = disagreement
    old_mask, new_mask = (side.types == DifferenceType.CHANGED_CLASS for side in (before, after))
    old_classes = before.view.full_table.detections.cls[np.append(before.rows[old_mask], after.related_rows[new_mask])]
    new_classes = after.view.full_table.detections.cls[np.append(before.related_rows[old_mask], after.rows[new_mask])]
    changes, names = Counter(zip(old_classes.tolist(), new_classes.tolist(), strict=True)), before.view.class_names
    return format_list((f"{names[old]} to {names[new]}" for (old, new), _ in changes.most_common()), 3)


def _format_class_shifts(before: MetricView, subset: AgreementSubset, verbose: bool) -> str:
    """Return a text such as `bolt 0.412 (mean 0.82 to 0.41)` for each class, largest shift first."""
    rows, detections = subset.matched_pairs[0], before.full_table.detections
    classes, inverse, counts = np.unique(detections.cls[rows], return_inverse=True, return_counts=True)
    columns = np.abs(subset.score_shifts), detections.score[rows], subset.score_shifts
    shifts, scores, signed_shifts = (np.bincount(inverse, column) / counts for column in columns)
    new_scores, names = scores + signed_shifts, before.class_names
    parts = [
        f"{names[classes[index]]} {shifts[index]:.3f} (mean {scores[index]:.2f} to {new_scores[index]:.2f})"
        for index in np.argsort(-shifts, kind="stable")
    ]
    return format_list(parts, len(parts) if verbose else MAX_CLASSES)


def _describe_images(disagreement: Disagreement, verbose: bool) -> Iterator[Detail]:
    """Yield a line for each of the worst images. If `verbose` is true, list every image with its objects."""
    before, after, image_indices = disagreement = _deduplicate(disagreement)
    sides = [(side, side.view.full_table.detections.image[side.rows]) for side in (before, after)]
    for image in image_indices[: None if verbose else MAX_IMAGES]:
        objects = [(side, index) for side, images in sides for index in range(*images.searchsorted([image, image + 1]))]
        counts = [
            format_count(count, "shifted score")
            if difference == DifferenceType.SCORE_SHIFT
            else f"{count:,} {DIFFERENCE_NAMES[difference]}"
            for difference, count in Counter(int(side.types[index]) for side, index in objects).most_common()
        ]
        yield Detail(f"{before.view.info.dataset.image_names[image]}  {', '.join(counts)}")
        if verbose:
            for side, index in objects:
                detections, row = side.view.full_table.detections, side.rows[index]
                location = format_location(side.view, image, detections.cls[row], detections.boxes[row])
                yield Detail(f"{location}, {detections.score[row]:.2f}: {disagreement.describe(side, index)}", depth=1)
    if not verbose and len(image_indices) > MAX_IMAGES:
        yield Detail(f"and {format_count(len(image_indices) - MAX_IMAGES, 'more image')}")


def _suggest_causes(pair: EvaluationPair, disagreement: Disagreement) -> Iterator[str]:
    """Name the differences in preprocessing and score filtering that make even identical weights disagree."""
    yield from _describe_input_difference(pair)
    before, after, _ = disagreement
    for side, other, difference in ((after, before, DifferenceType.LOST), (before, after, DifferenceType.ADDED)):
        info = side.view.info
        discards_matches = info.min_score > max(side.operating_point.min_conf - CONF_MARGIN, MIN_SCORE)
        if discards_matches and (other.types == difference).any():
            min_score = "its conf" if info.is_filtered_at_conf else format_number(info.min_score)
            yield f"{info.model} discards scores up to {min_score}, so a detection just below that cannot match"


def _describe_input_difference(pair: EvaluationPair) -> Iterator[str]:
    before, after, (before_shape, after_shape) = pair.before.info, pair.after.info, pair.fixed_shapes
    if before.input_size and after.input_size and max(before.input_size) != max(after.input_size):
        yield (
            f"the input size differs: {after.model} runs at {_format_shape(after.input_size)} and {before.model} at "
            f"{_format_shape(before.input_size)}. Give both the same imgsz."
        )
    elif before_shape and after_shape:
        if before_shape != after_shape:
            yield (
                f"padding differs: {after.model} pads every image to {_format_shape(after_shape)} and {before.model} "
                f"to {_format_shape(before_shape)}, which moves boxes and scores. Export both with the same imgsz."
            )
    elif (shape := before_shape or after_shape) and is_padded(after.dataset.sizes, shape):
        fixed, other = (before, after) if before_shape else (after, before)
        padding = f"{fixed.model} pads every image to {_format_shape(shape)}"
        imgsz = "" if shape[0] == shape[1] else f"imgsz=({shape[0]}, {shape[1]}), "
        if other.input_size:
            yield (
                f"padding differs: {padding} and {other.model} only to a rectangle, which moves boxes and scores. To "
                f"align them, export with dynamic=True, or give {other.model} as "
                f'Model(..., {imgsz}predict_args={{"rect": False}}).'
            )
        else:
            yield f"padding may differ: {padding}. Use the same padding in {other.model}, or export with dynamic=True."


def _format_shape(size: Sequence[int]) -> str:
    return "x".join(map(str, size))
