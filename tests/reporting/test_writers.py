"""The signatures and renderers of the report formats."""

import re
import subprocess
import sys

import pytest

from pytest_detgate.reporting.schema import SessionResults
from pytest_detgate.reporting.writers import HEAD_BYTES, SIGNATURES, render_report
from pytest_detgate.settings import REPORT_FORMATS


def test_signatures_cover_every_report_setting():
    assert set(SIGNATURES) == set(REPORT_FORMATS)


@pytest.mark.parametrize("format_name", REPORT_FORMATS)
def test_signature_matches_only_its_own_format(format_name):
    head = render_report(format_name, SessionResults())[:HEAD_BYTES]
    assert [name for name, signature in SIGNATURES.items() if re.match(signature, head)] == [format_name]


@pytest.mark.parametrize(
    "head",
    [b"image,labels,detections,tp,fp,fn,camera\n", b"<!doctype html><title>Notes</title>", b"## detgate notes", b"{}"],
)
def test_signature_rejects_similar_file(head):
    assert not any(re.match(signature, head) for signature in SIGNATURES.values())


def test_importing_writers_imports_no_renderer():
    code = "import sys, pytest_detgate.reporting.writers; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jinja2", "msgspec", "numpy"} & set(modules)
