import pytest

from pytest_detgate.gates.markers import MARKERS
from pytest_detgate.utils.formatting import format_against
from tests.support.datasets import write_file

PASSING_AND_FAILING_THRESHOLDS = {
    'min_recall({}, cls="bolt")': (0.8, 0.801),
    'min_precision({}, cls=["bolt", 1])': (0.5, 0.51),
    'min_f1({}, cls="*")': (0.5, 0.51),
    'min_map({}, cls="nut", iou=0.9)': (51 / 101, 0.505),
    "min_map50({})": (0.73, 0.74),
    'max_false_positives({}, images="night/*", conf=0.4)': (1, 0),
    'max_misses({}, size="small", iou=0.9)': (2, 1),
    "min_labels({})": (7, 8),
    "min_recall({}, under=brightness(0))": (6 / 7, 0.86),
    "max_latency({}, percentile=95)": (60_000, 1e-6),
}


def test_marker_passes_at_threshold_and_fails_beyond_it(project):
    project.write_tests(
        "".join(
            f"@pytest.mark.{marker.format(limit)}\ndef test_{outcome}_{index}(): ...\n"
            for index, (marker, limits) in enumerate(PASSING_AND_FAILING_THRESHOLDS.items())
            for outcome, limit in zip(("passes", "fails"), limits, strict=True)
        )
    )
    project.run("--strict-markers", "-k", "passes").assert_outcomes(passed=len(PASSING_AND_FAILING_THRESHOLDS))
    project.run("-W", "error", "-k", "fails").assert_outcomes(failed=len(PASSING_AND_FAILING_THRESHOLDS))


def test_markers_option_lists_every_gate(project):
    assert all(f"@pytest.mark.{name}(" in project.run("--markers").text for name in MARKERS)


def test_failed_gate_message_lists_causes_and_hints(project):
    project.write_gate("min_recall(0.9)", 'min_precision(0.9, cls="nut")')
    project.run().stdout.fnmatch_lines(
        [
            "recall is 0.714 (5 of 7), below 0.9: 2 more needed  ?conf > 0.25, IoU >= 0.5?",
            "  2 missed: 1 low score, 1 wrong class (bolt)",
            "  night/c.png  2 missed",
            "  no other conf would meet this gate",
            'precision of "nut" is 0.500 (1 of 2), below 0.9: 1 fewer false positive needed  *',
            "  1 false positive: 1 background",
            "  night/d.png  1 false positive",
            "  conf=0.6 would meet this gate, with recall 0.500 instead of 0.500",
            "  labels to check: 1 confident detection with no label nearby",
            "    night/d.png  nut at (165, 10, 195, 40), score 0.55",
        ],
        consecutive=True,
    )


def test_format_against_with_close_values_adds_digits():
    assert format_against(0.79996, 0.8) == "0.79996"
    assert format_against(0.8, 0.8) == "0.800"
    assert format_against(2 / 3, 0.667) == "0.6667"
    assert format_against(2 / 3, 0.6667) == "0.66667"


def test_markers_from_every_scope_apply_with_one_evaluation(project):
    project.write_tests("""
        import unittest
        pytestmark = pytest.mark.min_labels(1)
        TOO_HIGH = pytest.mark.min_recall(0.9)

        @TOO_HIGH
        class TestClass:
            @pytest.mark.min_recall(0.1)
            def test_fails(self): ...

        class Case(unittest.TestCase):
            @TOO_HIGH
            def test_fails(self): ...

        @pytest.mark.parametrize("x", [1, pytest.param(2, marks=TOO_HIGH)])
        def test_param(x): ...

        @pytest.fixture
        def add_marker(request):
            request.applymarker(TOO_HIGH)

        def test_marked_by_fixture(add_marker): ...

        def test_marks_itself(request):
            request.applymarker(TOO_HIGH)

        @pytest.mark.xfail(raises=AssertionError, strict=True)
        @TOO_HIGH
        def test_known(): ...

        def test_assert(detection_report):
            assert detection_report.recall(conf=0.6, iou=0.7) > 0.9
    """)
    result = project.run()
    result.assert_outcomes(passed=1, failed=6, xfailed=1)
    assert project.call_count == 4
    assert "detection_report = <Report of 4 images: tp=5 fp=2 fn=2>" in result.text


@pytest.mark.parametrize(
    ("marker", "expected_text"),
    [
        ("min_recal(0.8)", "Did you mean min_recall?"),
        ("min_mAP(0.8)", "Did you mean min_map?"),
        ("min_recall(80)", "write 0.8 for 80%"),
        ("min_recall('0.8')", "from 0 to 1"),
        ("min_recall(float('nan'))", "from 0 to 1"),
        ("min_recall(True)", "from 0 to 1"),
        ("min_recall", "the limit is missing"),
        ("min_recall(0.8, 'bolt')", "Pass the rest by keyword"),
        ("min_recall(0.8, clas='bolt')", 'Did you mean "cls"?'),
        ("min_recall(0.8, cls=[])", "at least one"),
        ("min_recall(0.8, size='tiny')", '"small"'),
        ("min_recall(0.8, under=blur)", "strength"),
        ("min_map(0.8, conf=0.5)", "unexpected keyword argument 'conf'"),
        ("min_map50(0.8, iou=0.5)", "unexpected keyword argument 'iou'"),
        ("max_misses(0.5)", "an integer"),
        ("max_latency(10, cls='bolt')", "unexpected keyword argument 'cls'"),
        ("no_regression('recal')", 'Did you mean "recall"?'),
        ("no_regression('map', conf=0.3)", "no effect on mAP"),
        ("no_regression(tolerance=5)", "from 0 to 1"),
    ],
)
def test_invalid_marker_is_usage_error(project, marker, expected_text):
    project.write_gate("xfail", marker)
    result = project.run()
    assert (result.ret, project.call_count) == (pytest.ExitCode.USAGE_ERROR, 0)
    assert expected_text in result.flat_text


def test_unrelated_markers_are_ignored(project):
    project.write_ini("markers = max_recall: mine")
    project.write_gate("min_version(3)", "regression", "max_recall(1)")
    project.run().assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("marker", "expected_text"),
    [
        ("min_recall(0.1, cls='blot')", 'Did you mean "bolt"?'),
        ("min_recall(0.1, cls='washer')", 'no labels of "washer"'),
        ("max_misses(9, cls='washer')", 'no labels of "washer"'),
        ("max_false_positives(9, images='dusk/*')", "selects no image"),
        ("max_false_positives(9, cls='*', images='night/d.png')", "no labels"),
        ("no_regression", "pytest --detgate-update-baseline"),
    ],
)
def test_unevaluable_gate_with_xfail_is_error(project, marker, expected_text):
    project.write_gate("xfail", marker)
    result = project.run()
    result.assert_outcomes(errors=1)
    assert expected_text in result.flat_text


def test_detgate_error_in_body_with_xfail_fails(project):
    project.write_tests("@pytest.mark.xfail\ndef test_it(detection_report): assert detection_report.recall('blot')")
    project.run().assert_outcomes(failed=1)


def test_broken_model_fixture_with_xfail_is_error(project):
    project.write_tests("""
        @pytest.fixture
        def yolo_model(): raise FileNotFoundError

        @pytest.mark.xfail
        @pytest.mark.min_recall(0.1)
        def test_it(): ...
    """)
    project.run().assert_outcomes(errors=1)
    assert project.run("--setup-plan").ret == 0


def test_failed_gate_with_subtests_fails_once(project):
    project.write_tests("@pytest.mark.min_recall(0.9)\ndef test_it(subtests):\n    with subtests.test(): ...")
    result = project.run()
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert "1 of 1 gates failed" in result.text


def test_broken_detector_runs_once_and_errors_every_gate(project):
    project.write_detections([None] * 4)
    project.write_tests("pytestmark = pytest.mark.max_false_positives(9)\ndef test_a(): ...\ndef test_b(): ...")
    project.run().assert_outcomes(errors=2)
    assert project.call_count == 1


def test_gate_on_class_missing_from_model_is_error(project):
    conftest = project.path / "conftest.py"
    write_file(conftest, conftest.read_text() + "\ndetect.names = ['bolt', 'nut']")
    project.write_gate("max_false_positives(0, cls='washer')")
    assert 'detect has no class "washer"' in project.run().flat_text


def test_max_latency_times_real_calls_after_warm_up(project):
    project.write_gate("max_latency(1e-6)")
    project.run().stdout.fnmatch_lines(
        ["p50 latency is * ms, above 1e-06 ms", "  p50 * ms, p95 * ms on cpu, 100 calls after*"]
    )
    assert project.call_count == 4 + 5 + 100
