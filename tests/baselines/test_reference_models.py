"""Comparisons with a reference model or baseline weights, and the settings that a baseline stores."""

import shutil

import pytest

from tests.support.datasets import TRAYS_DATA, TRAYS_WEIGHTS, write_file, write_random_coco
from tests.support.repositories import commit_all, init_repository

UPDATE = "--detgate-update-baseline"


def write_reference_test(project, reference, marker="no_regression('recall', reference={})"):
    header = "from conftest import detect\nfrom pytest_detgate import Model\n"
    project.write_tests(f"{header}@pytest.mark.{marker.format(reference)}\ndef test_it(): ...")


def test_reference_ignores_flags_that_change_candidate(project):
    write_reference_test(project, "Model(detect, conf=0.05)")
    assert "decreased from 1.000 to 0.800" in project.run().flat_text
    write_reference_test(project, "detect")
    assert "is the model under test" in project.run().flat_text
    for flags in (["--detgate-conf=0.85"], ["-o", "detgate_conf=0.85"], ["--detgate-class-conf=bolt=0.85"]):
        project.run(*flags).assert_outcomes(failed=1)
    project.write_ini("detgate_data = data/data.yaml", "detgate_conf = 0.85")
    project.run("--detgate-conf=0.25").assert_outcomes(passed=1)


def test_accept_flag_does_not_apply_to_reference_gate(project):
    write_reference_test(project, "Model(detect, conf=0.05)")
    project.run("--detgate-accept=why").assert_outcomes(failed=1)


@pytest.mark.parametrize(
    ("reference", "expected_text"),
    [
        ("lambda image: []", "has no true positives"),
        ("Model(detect, name='other')", "is the model under test"),
        ("Model(detect, class_map='bolt = bolt\\nbolt = nut')", "do not merge the same classes (bolt, nut)"),
        ("'absent.pt'", "does not exist"),
    ],
)
def test_uninformative_reference_is_error(project, reference, expected_text):
    write_reference_test(project, reference)
    result = project.run()
    result.assert_outcomes(errors=1)
    assert expected_text in result.flat_text


def test_reference_predictions_reject_same_file_and_allow_copy(project):
    (project.path / "conftest.py").unlink()
    _, results = write_random_coco(project.path, 1)
    shutil.copy(results, project.path / "copy.json")
    (project.path / "link.json").symlink_to(results)
    project.write_ini("detgate_data = labels.json", "detgate_predictions = results.json")
    for name, expected_text in {
        "results": "the model under test",
        "link": "the model under test",
        "copy": "an identical copy",
    }.items():
        project.write_tests(f"""
            from pytest_detgate import Model

            @pytest.mark.max_lost(0, reference=Model(predictions="{name}.json"))
            def test_it(): ...
        """)
        result = project.run()
        assert (expected_text in result.flat_text, result.ret) == (True, int(name != "copy"))


@pytest.mark.torch
def test_baseline_weights_are_compared_in_working_tree_and_at_base_ref(project):
    (project.path / "conftest.py").unlink()
    for name in ("best.pt", "copy.pt"):
        shutil.copy(TRAYS_WEIGHTS, project.path / name)
    project.write_ini(f"detgate_data = {TRAYS_DATA}", "detgate_model = best.pt", "detgate_baseline = best.pt")
    project.write_gate("no_regression")

    project.run().assert_outcomes(errors=1)
    assert (
        "gates passed; the baseline is an identical copy of the model"
        in project.run("--detgate-baseline=copy.pt").flat_text
    )
    project.run("--detgate-baseline=copy.pt", "--detgate-conf=0.99").assert_outcomes(failed=1)
    init_repository(project.path)
    assert "identical copy" in project.run("--detgate-base-ref=main").flat_text
    write_file(project.path / "best.pt", "not weights")
    commit_all(project.path)
    result = project.run("--detgate-base-ref=main", "--detgate-model=copy.pt", "--detgate-conf=0.6")
    result.assert_outcomes(failed=1)
    assert "best.pt at main" in result.flat_text


def test_baseline_weights_flag_without_comparison_gate_is_error(project):
    project.write_gate("min_recall(0.1)")
    result = project.run("--detgate-baseline=champion.pt")
    assert (result.ret, "no gate compared with champion.pt" in result.flat_text) == (pytest.ExitCode.USAGE_ERROR, True)


def test_baseline_stores_class_conf(project):
    project.write_gate("no_regression('recall')")
    project.run(UPDATE, "--detgate-class-conf=bolt=0.02").assert_outcomes(passed=1)
    assert "| class_conf | bolt = 0.02 |" in (project.path / "detgate-baseline.md").read_text()
    project.run("--detgate-class-conf=bolt=0.02").assert_outcomes(passed=1)
    assert 'recall of "bolt" decreased from 1.000 to 0.800' in project.run().flat_text


def test_postprocess_sets_baseline_min_score(project):
    tests = """
        import conftest
        from pytest_detgate import Model

        @pytest.fixture(scope="module")
        def yolo_model():
            return Model(conftest.detect, class_conf=dict(nut=0.6), postprocess=lambda rows, sample: rows[{}:])

        @pytest.mark.no_regression({})
        def test_it(): ...
    """
    project.write_tests(tests.format(0, "'recall'"))
    project.run(UPDATE).assert_outcomes(passed=1)
    project.run("--detgate-conf=0.05").assert_outcomes(passed=1)
    project.write_tests(tests.format(1, "'recall'"))
    project.run().assert_outcomes(failed=1)
    project.write_tests(tests.format(0, "cls='nut', conf=0.5").replace("nut=0.6", "nut=0.3"))
    assert "below 0.6, the lowest score collected from the baseline" in project.run().flat_text


@pytest.mark.torch
def test_screws_with_raised_class_conf_fails(project, screws):
    (project.path / "conftest.py").unlink()
    project.write_ini(f"detgate_data = {screws}/data.yaml", f"detgate_model = {screws}/yolo11n-screws.pt")
    project.write_gate("no_regression")
    project.run(UPDATE, "--detgate-class-conf=Long screw=0.3").assert_outcomes(passed=1)
    raised = project.run("--detgate-class-conf=Long screw=0.8")
    raised.assert_outcomes(failed=1)
    assert 'of "Long screw" decreased from' in raised.flat_text
    assert "model is unchanged" not in raised.flat_text
