"""The JSON and CSV reports. docs/reports.md specifies their fields, so every key is spelled out here."""

import csv
import io

import msgspec

from ..gates.result import GateResult, Status
from ..utils.formatting import escape_control_characters
from .failures import format_message
from .schema import ChangeSummary, ClassRow, CountRow, EvaluationSummary, SessionResults

JSON_VERSION = 1
CSV_HEADER = ("image", "labels", "detections", "tp", "fp", "fn")


def render_json(results: SessionResults) -> str:
    document = {
        "format": "pytest-detgate report",
        "version": JSON_VERSION,
        "passed": results.passed,
        "gates": list(map(_serialize_gate_result, results.gate_results)),
        "problems": [{"test": row.nodeid, "outcome": row.outcome, "message": row.message} for row in results.problems],
        "evaluations": list(map(_serialize_evaluation, results.summaries)),
        "baselines": list(map(_serialize_change, results.changes)),
        "gates_changed": [{"test": row.test, "before": row.before, "after": row.after} for row in results.gate_changes],
        "acceptances": results.acceptances,
    }
    return msgspec.json.format(msgspec.json.encode(document), indent=1).decode() + "\n"


def render_csv(results: SessionResults) -> str:
    """Render the per-image table. If there are several evaluations, add a column that names the evaluation."""
    has_several, buffer = len(results.summaries) > 1, io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow([*CSV_HEADER, "evaluation"] if has_several else CSV_HEADER)
    for summary in results.summaries:
        evaluation = [_escape_csv_cell(f"{summary.title} {summary.fixtures}".rstrip())] if has_several else []
        for row in summary.images:
            outcomes = [row.tp, row.fp, row.fn] if summary.is_labeled else ["", "", ""]
            writer.writerow([_escape_csv_cell(row.name), row.labels, row.detections, *outcomes, *evaluation])
    return buffer.getvalue()


def _escape_csv_cell(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    prefix = "'" if text.lstrip().startswith(("=", "+", "-", "@")) else ""
    return prefix + escape_control_characters(text)


def _serialize_gate_result(result: GateResult) -> dict[str, object]:
    return {
        "gate": result.gate,
        "title": result.title,
        "metric": result.metric,
        "cls": result.class_name,
        "value": result.value,
        "limit": result.limit,
        "at_least": result.at_least,
        "passed": result.passed,
        "whole_number": result.is_integer,
        "conf": result.conf,
        "iou": result.iou,
        "before": result.before,
        "after": result.after,
        "compares": result.is_comparison,
        "accepted": result.acceptance.reason if result.acceptance else "",
        "accepted_as": result.acceptance.kinds if result.acceptance else [],
        "note": result.note,
        "message": format_message(result),
        "objects": [detail.text for detail in result.failure.details if detail.is_object] if result.failure else [],
        "test": result.nodeid,
        "evaluation": result.evaluation_id,
        "expected_failure": result.status is Status.XFAILED,
        "margin": result.margin,
    }


def _serialize_evaluation(summary: EvaluationSummary) -> dict[str, object]:
    return {
        "id": summary.id,
        "model": summary.model,
        "dataset": summary.dataset,
        "labelled": summary.is_labeled,
        "fixtures": summary.fixtures,
        "engine": summary.engine,
        "geometry": summary.geometry,
        "measure": summary.geometry.similarity_name,
        "conf": summary.conf,
        "class_conf": summary.class_conf,
        "iou": summary.iou,
        "under": summary.condition,
        "clean": summary.clean_id,
        "notes": summary.notes,
        "overall": _serialize_class(summary.overall),
        "classes": list(map(_serialize_class, summary.classes)),
        "images": [{"image": row.name, **_serialize_counts(row)} for row in summary.images],
        "miss_causes": summary.miss_causes,
        "false_positive_causes": summary.false_positive_causes,
        "label_issues": summary.label_issue_counts,
        "labels_to_check": [
            {"image": row.image, "cls": row.cls, "score": row.score, "box": row.box, "issue": row.issue}
            for row in summary.first_label_issues
        ],
        "labels_to_check_count": sum(summary.label_issue_counts.values()),
    }


def _serialize_class(row: ClassRow) -> dict[str, object]:
    metrics = {"precision": row.precision, "recall": row.recall, "f1": row.f1, "map50": row.map50, "map": row.map}
    intervals = {"precision_interval": row.precision_interval, "recall_interval": row.recall_interval}
    return {"name": row.name, **_serialize_counts(row), **metrics, **intervals}


def _serialize_counts(row: CountRow) -> dict[str, int]:
    return {"labels": row.labels, "detections": row.detections, "tp": row.tp, "fp": row.fp, "fn": row.fn}


def _serialize_change(change: ChangeSummary) -> dict[str, object]:
    rows = [change.overall, *change.classes]
    overall, *classes = (row and {"name": row.name, "before": row.before, "after": row.after} for row in rows)
    return {
        "evaluation": change.evaluation_id,
        "baseline": change.source,
        "role": change.role,
        "shared_images": change.shared_image_count,
        "notes": change.notes,
        "headline": change.headline,
        "overall": overall,
        "classes": classes,
        "lost": change.lost_count,
        "gained": change.gained_count,
        "new_false_positives": change.new_false_positive_count,
    }
