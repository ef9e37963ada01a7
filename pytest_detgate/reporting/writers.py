"""Rendering and writing of report files. A file that is not a report is never overwritten."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import DetgateError
from ..settings import Settings

if TYPE_CHECKING:
    from .schema import SessionResults

MAX_STEP_SUMMARY_BYTES = 2**20  # GitHub drops the whole summary of a step that exceeds it.
HEAD_BYTES = 2048
# The start of a report, also from earlier releases, for each of `settings.REPORT_FORMATS`.
SIGNATURES = {
    "json": rb'\{\s*"format":\s*"pytest-detgate report"',
    "csv": rb"image,labels,detections,tp,fp,fn(,evaluation)?\r*(\n|\Z)",
    "markdown": rb"## detgate (passed|FAILED): ",
    "html": rb'(?s)\s*<!doctype html>.*(<meta name="generator" content="pytest-detgate">|<title>detgate: )',
}


def render_report(format_name: str, results: SessionResults) -> bytes:
    # These imports are lazy, because a run that only checks or removes a report does not need them.
    if format_name == "json":
        from .serialization import render_json as render
    elif format_name == "csv":
        from .serialization import render_csv as render
    elif format_name == "markdown":
        from .markdown import render_markdown as render
    else:
        from .html.page import render_html as render
    return render(results).encode(errors="backslashreplace")


def validate_writable(path: Path, setting: str) -> None:
    """Create the parent directory of `path`, and raise an error that names `setting` if `path` is not writable."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file() or path.is_dir():
            open(path, "ab").close()
        elif not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise _create_write_error(path, setting, error) from None


def validate_report_paths(settings: Settings) -> None:
    for format_name, path in settings.report_paths.items():
        _validate_unique_path(format_name, settings)
        _validate_replaceable(format_name, path)
        validate_writable(path, format_name)


def write_report(format_name: str, path: Path, results: SessionResults) -> None:
    _validate_replaceable(format_name, path)
    content = render_report(format_name, results)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        remove_report(format_name, path)  # A truncated report could still show a passing status.
        raise _create_write_error(path, format_name, error) from None


def write_reports(
    results: SessionResults, settings: Settings, on_notice: Callable[[str], None], on_error: Callable[[str], None]
) -> None:
    """Write every report in `settings`, and the GitHub step summary. An error in one does not stop the others."""
    written_paths = []
    for format_name, path in settings.report_paths.items():
        try:
            _validate_unique_path(format_name, settings)
            write_report(format_name, path, results)
            written_paths.append(str(path))
        except DetgateError as error:
            on_error(str(error))
    if written_paths:
        on_notice(f"Wrote {', '.join(written_paths)}")
    if step_summary_path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(step_summary_path, "ab") as file:
                content = b"\n" + render_report("markdown", results)
                if file.tell() + len(content) > MAX_STEP_SUMMARY_BYTES:
                    on_notice("GITHUB_STEP_SUMMARY is full, so nothing was added to it.")
                else:
                    file.write(content)
        except OSError as error:
            on_notice(f"GITHUB_STEP_SUMMARY cannot be written: {error.strerror}.")


def remove_report(format_name: str, path: Path) -> dict[Path, bytes]:
    """Delete `path` if it is a report. Return the content of what was deleted, by path."""
    with suppress(OSError):
        if path.is_file() and re.match(SIGNATURES[format_name], _read_head(path)):
            target, content = path.resolve(), path.read_bytes()
            target.unlink()
            return {target: content}
    return {}


def _validate_unique_path(format_name: str, settings: Settings) -> None:
    """Reject a path that another setting uses. The signature check cannot do so for a file that does not exist yet."""
    path = settings.report_paths[format_name]
    used_paths = [settings.model, settings.predictions, settings.data, settings.metadata, settings.baseline]
    used_paths += [other_path for name, other_path in settings.report_paths.items() if name != format_name]
    if os.path.realpath(path) in [os.path.realpath(used_path) for used_path in used_paths if used_path]:
        raise DetgateError(f"detgate_{format_name} would overwrite {path}, which this run uses. Choose another path.")


def _validate_replaceable(format_name: str, path: Path) -> None:
    try:
        head = _read_head(path) if path.is_file() else b""
    except OSError as error:
        raise _create_write_error(path, format_name, error) from None
    if head and not re.match(SIGNATURES[format_name], head):
        raise DetgateError(
            f"The {format_name} report would overwrite {path}, which is not an earlier {format_name} report. "
            f"Choose another path (a flag takes it as --detgate-{format_name}=PATH), or delete the file."
        )


def _read_head(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(HEAD_BYTES)


def _create_write_error(path: Path, setting: str, error: OSError) -> DetgateError:
    return DetgateError(f"{path} cannot be written: {error.strerror}. Choose another path for detgate_{setting}.")
