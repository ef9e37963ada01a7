"""Gates and entries that a branch removes or loosens."""

import json

import pytest

from tests.support.datasets import write_file
from tests.support.repositories import ACCEPT, BASE, UPDATE, init_repository, merge_branch

COMPARISON_TEST = "@pytest.mark.no_regression\ndef test_comparison(): ...\n"
OTHER_TEST = "def test_other(): ...\n"


def record_on_main(project, source):
    project.write_tests(source)
    assert project.run(UPDATE).ret == 0
    init_repository(project.path)


def list_changes(project, *flags, exit_code=0):
    (path := project.path / "r.json").unlink(missing_ok=True)
    assert (result := project.run(BASE, "--detgate-json=r.json", *flags)).ret == exit_code, result.text
    changes = json.loads(path.read_text())["gates_changed"] if path.exists() else []
    return [(change["before"], change["after"]) for change in changes]


def format_test(marker, name="test_gate"):
    return f"{COMPARISON_TEST}@pytest.mark.{marker}\ndef {name}(): ...\n"


@pytest.mark.parametrize(
    ("strict", "loose"),
    [
        ("min_recall(0.5)", "min_recall(0.4)"),
        ("max_misses(3)", "max_misses(4)"),
        ("min_recall(0.1, certainty=0.9)", "min_recall(0.1)"),
        ("no_regression(tolerance=0.02)", "no_regression(tolerance=0.8)"),
        ("no_regression(tolerance=0.1)", "no_regression(tolerance=0.1, alpha=0.5)"),
        ("no_regression(alpha=0.05)", "no_regression(alpha=0.01)"),
        ("no_regression(alpha=0.05)", "no_regression(alpha=0.05, max_fall=0.5)"),
        ('no_regression(["recall", "map"])', 'no_regression("map")'),
        ('min_recall(0.1, cls="*")', 'min_recall(0.1, cls="nut")'),
        ('min_recall(0.1, cls=["bolt", "nut"])', 'min_recall(0.1, cls="nut")'),
    ],
)
def test_loosened_gate_is_listed_and_tightened_gate_is_not(project, strict, loose):
    record_on_main(project, format_test(strict))
    project.write_tests(format_test(loose, "test_renamed" if "tolerance" in loose else "test_gate"))
    assert list_changes(project) == [(strict, loose)]
    project.run(UPDATE)
    assert list_changes(project) == [(strict, loose)]
    merge_branch(project.path)
    project.write_tests(format_test(strict))
    assert list_changes(project) == []


@pytest.mark.parametrize("argument", ["images='day/*'", "conf=0.2", "iou=0.3", "size='small'", "under=blur(1)"])
def test_gate_with_other_selection_is_listed(project, argument):
    record_on_main(project, format_test("min_recall(0.1)"))
    project.write_tests(format_test(f"min_recall(0.1, {argument})"))
    assert list_changes(project) == [("min_recall(0.1)", f"min_recall(0.1, {argument})".replace("'", '"'))]


@pytest.mark.parametrize("flags", [[], ["-n2"], ["-k", "not slow"], ["test_it.py"]])
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (COMPARISON_TEST, "removed"),
        (COMPARISON_TEST + "def test_gate(): ...", "removed"),
        (format_test("skip\n@pytest.mark.min_recall(0.5)"), "skipped"),
        (format_test("xfail\n@pytest.mark.min_recall(0.5)"), "min_recall(0.5) (now xfail)"),
    ],
    ids=["test", "marker", "skip", "xfail"],
)
def test_disabled_gate_is_listed(project, source, expected, flags):
    record_on_main(project, format_test("min_recall(0.5)"))
    project.write_tests(source)
    assert list_changes(project, *flags) == [("min_recall(0.5)", expected)]


@pytest.mark.parametrize("flags", [["-k", "comparison"], ["test_it.py::test_comparison"], ["test_other.py"]])
def test_unselected_gate_is_not_listed_and_survives_update(project, flags):
    project.write_tests(COMPARISON_TEST, "test_other")
    record_on_main(project, format_test("min_recall(0.5)"))
    assert list_changes(project, *flags) == []
    before = (project.path / "detgate-baseline.json").read_text()
    project.run(UPDATE, *flags).assert_outcomes(passed=2 if "-k" in flags else 1)
    assert (project.path / "detgate-baseline.json").read_text() == before


def test_threshold_gate_whose_slice_shrinks_is_listed(project):
    source = format_test("min_recall(0.5, images=lambda sample: sample.name < LIMIT)")
    record_on_main(project, f"LIMIT = 'z'\n{source}")
    project.write_tests(f"LIMIT = 'day/b'\n{source}")
    assert list_changes(project)[0][1].endswith("(its slice shrank from 4 images to 1)")


@pytest.mark.parametrize("flags", [[], ["-n2"]])
def test_gate_that_new_marker_deselects_is_listed_until_recorded(project, flags):
    project.write_ini("detgate_data = data/data.yaml", "markers = slow")
    record_on_main(project, COMPARISON_TEST + OTHER_TEST)
    project.write_tests(f"@pytest.mark.slow\n{COMPARISON_TEST}{OTHER_TEST}")
    assert list_changes(project, "-mnot slow", *flags) == [("no_regression()", "deselected, and now marked slow")]
    project.run(UPDATE)
    merge_branch(project.path)
    assert list_changes(project, "-mnot slow", *flags) == []


@pytest.mark.parametrize("marker", ["min_recall(0.4)", "min_recall(0.6)", "skipif(False, reason='')"])
def test_unrecorded_gates_prompt_update(project, marker):
    record_on_main(project, format_test("min_recall(0.5)"))
    project.write_tests(format_test(marker))
    assert f"To record the current gates for later changes, run `pytest {BASE} {UPDATE}`" in project.run(BASE).flat_text
    project.run(UPDATE)
    assert "To record" not in project.run(BASE).flat_text


def test_moved_gate_is_not_listed(project):
    record_on_main(project, format_test("min_recall(0.5)"))
    (project.path / "test_it.py").unlink()
    project.write_tests(format_test("min_recall(0.6)", "test_renamed"), "test_moved")
    assert list_changes(project) == []


@pytest.mark.parametrize("line", ["testpaths = test_it.py", "addopts = --ignore=test_more.py"])
def test_gate_that_config_no_longer_collects_is_listed(project, line):
    project.write_tests("@pytest.mark.min_recall(0.5)\ndef test_gate(): ...", "test_more")
    record_on_main(project, COMPARISON_TEST)
    assert list_changes(project, "--ignore=test_more.py") == []
    project.write_ini("detgate_data = data/data.yaml", line)
    assert list_changes(project) == [("min_recall(0.5)", "removed")]


def test_gate_outside_testpaths_is_not_listed_in_default_run(project):
    project.write_ini("detgate_data = data/data.yaml", "testpaths = test_it.py")
    project.write_tests(format_test("min_recall(0.5)"), "nightly/test_nightly")
    record_on_main(project, COMPARISON_TEST)
    for flags in (["nightly"], []):
        project.run(UPDATE, *flags)
    merge_branch(project.path)
    assert "min_recall" in (project.path / "detgate-baseline.json").read_text()
    assert list_changes(project) == []


def test_loosened_check_and_setting_appear_first_in_every_report(project):
    source = COMPARISON_TEST + "def test_check(detgate): detgate.check('<b>', 1, at_least={})"
    record_on_main(project, source.format(0.5))
    project.write_tests(source.format(0.25))
    project.write_ini("detgate_data = data/data.yaml", "detgate_match_iou = 0.1")
    result = project.run(BASE, "-q", "--detgate-markdown=r.md", "--detgate-html=r.html")
    assert result.ret == 0
    assert "Gates changed - detgate_match_iou = (default) -> 0.1 - test_it.py::test_check:" in result.flat_text
    assert 'check("<b>", at_least=0.5) -> check("<b>", at_least=0.25)' in result.flat_text
    markdown, html = ((project.path / name).read_text() for name in ("r.md", "r.html"))
    assert markdown.startswith("## detgate passed: 2 of 2 gates passed; 2 gates changed\n\n**Gates changed**")
    assert html.partition("<main>")[2].split()[:2] == ["<article>", "<h2>Gates"]
    assert all("&lt;b&gt;" in text and "<b>" not in text for text in (markdown, html.partition("</article>")[0]))


@pytest.mark.slow
def test_update_with_temporary_paths_is_reproducible(project):
    project.write_tests("""
        import conftest, tempfile
        from pytest_detgate import Model

        @pytest.fixture(scope="module")
        def yolo_model(tmp_path_factory):
            directory = tmp_path_factory.mktemp("model")
            return Model(lambda image: directory and conftest.detect(image), depends_on="detections.json")

        @pytest.mark.parametrize("path", [conftest.HERE.as_posix() + "/a.txt", "b"])
        @pytest.mark.no_regression
        def test_it(path): ...
    """)
    contents = []
    for flags in ([], ["-n2"]):
        project.run(UPDATE, *flags).assert_outcomes(passed=2)
        contents.append((project.path / "detgate-baseline.json").read_text())
    assert contents[0] == contents[1]
    assert project.path.name not in contents[0]


@pytest.mark.parametrize("flags", [[], ["-n2"]])
@pytest.mark.parametrize("remaining", ["", "@pytest.mark.min_recall(0.5)\n"], ids=["nothing", "threshold"])
def test_entry_without_gate_is_error_until_removal_is_accepted(project, remaining, flags):
    record_on_main(project, COMPARISON_TEST + remaining + OTHER_TEST)
    project.write_tests(remaining + OTHER_TEST)
    write_file(project.path / "test_gpu.py", "import pytest\npytest.importorskip('absent')")
    assert project.run(BASE, "test_it.py::test_other").ret == 0
    for _ in range(2):
        assert list_changes(project, *flags, exit_code=pytest.ExitCode.USAGE_ERROR) == [("no_regression()", "removed")]
        assert "will still not pass" in project.run(UPDATE, BASE, *flags).flat_text
    assert f"run `pytest {BASE} --detgate-accept=" in project.run(BASE).flat_text
    assert project.run(ACCEPT, BASE, *flags).ret == 0
    accepted = project.run(BASE, *flags)
    assert (accepted.ret, "removed entry accepted: worth it" in accepted.flat_text) == (0, True)
    assert "## Removed: data/data.yaml (val)" in (project.path / "detgate-baseline.md").read_text()
    merge_branch(project.path)
    assert list_changes(project) == []


def test_entry_that_branch_records_without_gate_is_error_until_dropped(project):
    record_on_main(project, f"{COMPARISON_TEST}@pytest.mark.min_recall(0.1)\ndef test_threshold(): ...")
    override = "@pytest.fixture\ndef val_dataset(val_dataset): return val_dataset[:2]\n"
    project.write_tests(f"{override}@pytest.mark.min_recall(0.1)\ndef test_threshold(): ...", "test_subset")
    project.run(UPDATE, "-k", "threshold")
    assert f"To drop it, run `pytest {BASE} {UPDATE}`" in project.run(BASE).flat_text
    project.run(UPDATE, BASE)
    assert project.run(BASE).ret == 0


@pytest.mark.parametrize(("version", "expected"), [(3, "no_regression()"), (2, "comparison gates")])
def test_entry_of_skipped_gate_is_not_error(project, version, expected):
    record_on_main(project, COMPARISON_TEST)
    if version == 2:
        file = project.path / "detgate-baseline.json"
        document = json.loads(file.read_text())
        write_file(file, json.dumps({"format": document["format"], "version": 2, "entries": document["entries"]}))
        merge_branch(project.path)
    project.write_tests(OTHER_TEST, "test_other")
    for prefix in ("@pytest.mark.skipif(True, reason='no GPU')\n", "pytest.importorskip('absent')\n"):
        project.write_tests(prefix + COMPARISON_TEST)
        assert list_changes(project) == [(expected, "skipped")]
