import io
from types import SimpleNamespace

from pytest_detgate.inference import pipeline


def test_track_progress_without_terminal_writes_few_lines(monkeypatch):
    seconds, log = iter(range(10_000)), io.StringIO()
    monkeypatch.setattr(pipeline, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    assert len(list(pipeline.track_progress(range(200), 200, "m.pt", log))) == 200
    assert log.getvalue().splitlines()[0] == "detgate: m.pt: 5 of 200 images, 1.0/s, 195 s left"
    assert log.getvalue().count("\n") == 4
