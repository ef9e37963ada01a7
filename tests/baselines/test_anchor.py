"""Regressions that add up over several pull requests, and gains that are not recorded."""

import json

import numpy as np
import pytest

from pytest_detgate.gates.spec import parse_marker
from tests.support.datasets import make_box, write_file
from tests.support.repositories import ACCEPT, BASE, UPDATE, init_repository, merge_branch
from tests.support.simulation import BASE_RECALL, merge_series, simulate_series
from tests.support.street_scene import CAR, VAN, StreetScene

STARTER_GATE = "no_regression(tolerance=0.02, alpha=0.05)"


@pytest.fixture
def street(project):
    street = StreetScene(project)
    project.write_gate(STARTER_GATE)
    project.run(UPDATE).assert_outcomes(passed=1)
    init_repository(project.path)
    return street


def read_anchor(project):
    return json.loads((project.path / "detgate-baseline.json").read_text())["entries"][0].get("anchor")


def merge_losses(street, start, stop):
    """Merge a pull request for each four lost cars, and return the first run that blocks one."""
    for index in range(start, stop, 4):
        street.drop_detections(range(index, index + 4), "car")
        street.project.run(UPDATE).assert_outcomes(passed=1)
        if (result := street.project.run(BASE, "--detgate-json=r.json")).ret:
            return result
        merge_branch(street.project.path)
    return None


def restore_cars(street, indices):
    for index in indices:
        street.detections[index].append(("car", 0.9, make_box(0)))
    street.project.write_detections(street.detections)


def test_small_regressions_fail_against_anchor_until_accepted(street, project):
    blocked = merge_losses(street, 0, 40)
    blocked.assert_outcomes(failed=1)
    assert 'recall of "car" decreased from 1.000 to 0.880 (-0.120) since the anchor' in blocked.flat_text
    (change,) = json.loads((project.path / "r.json").read_text())["baselines"][-1:]
    assert (change["role"], change["lost"]) == ("anchor", 12)
    project.run(ACCEPT, BASE)
    assert "regression accepted: worth it" in project.run(BASE).flat_text
    assert read_anchor(project) is None
    merge_branch(project.path)
    assert merge_losses(street, 12, 20) is None


def test_acceptance_of_dataset_change_also_shows_regression_since_anchor(street, project):
    assert merge_losses(street, 0, 8) is None
    street.drop_detections(range(8, 12), "car")
    street.add_images(20)
    accepted = project.run(ACCEPT, BASE).flat_text
    assert all(text in accepted for text in ("4 objects lost", "12 objects lost", "dataset change and regression"))


def test_anchor_applies_without_base_ref_until_failure_is_recorded(street, project):
    assert merge_losses(street, 0, 8) is None
    street.drop_detections(range(8, 12), "car")
    assert f"run `pytest {UPDATE}`" in project.run().flat_text
    project.run(UPDATE)
    street.drop_detections(range(12, 16), "car")
    project.run().assert_outcomes(passed=1)


@pytest.mark.parametrize("damage", ["deleted", "conflict"])
def test_baseline_recorded_from_scratch_must_continue_anchor(street, project, damage):
    assert merge_losses(street, 0, 4) is None
    file, anchor = project.path / "detgate-baseline.json", read_anchor(project)
    file.unlink() if damage == "deleted" else file.write_text(f"<<<<<<< HEAD\n{file.read_text()}")
    project.run(BASE).assert_outcomes(errors=1)
    project.run(UPDATE)
    assert "does not continue the anchor" in project.run(BASE).flat_text
    project.run(UPDATE, BASE)
    assert (project.run(BASE).ret, read_anchor(project)) == (0, anchor)


def test_recorded_model_that_is_worse_than_configured_one_is_error(street, project):
    street.drop_detections(range(50, 55), "bus")
    project.run(UPDATE)
    street.detections[50:55] = [[*rows, ("bus", 0.9, make_box(2))] for rows in street.detections[50:55]]
    project.write_detections(street.detections)
    assert "has another model than this one, which does not pass" in project.run(BASE).flat_text


def test_anchor_survives_reordered_and_renamed_classes(street, project):
    assert merge_losses(street, 0, 8) is None
    for old_class, new_class in ((CAR, 9), (VAN, CAR), (9, VAN)):
        street.relabel_objects(range(100), old_class, new_class)
    write_file(street.root / "data.yaml", "val: images/val\nnames: [van, auto, bus, minivan]")
    project.write_ini("detgate_data = street/data.yaml", "detgate_class_map = car = auto")
    project.run(UPDATE)
    project.run(BASE).assert_outcomes(passed=1)
    merge_branch(project.path)
    assert 'recall of "auto" decreased from 1.000 to 0.880' in merge_losses(street, 8, 12).flat_text


def test_unchanged_model_is_not_compared_with_anchor_again(street, project):
    assert merge_losses(street, 0, 8) is None
    project.write_gate("no_regression")
    project.run(BASE).assert_outcomes(passed=1)


def test_anchor_covers_images_that_were_added_with_unchanged_model(street, project):
    street.add_images(40)
    project.run(UPDATE)
    merge_branch(project.path)
    assert "since the anchor" in merge_losses(street, 100, 140).flat_text


def test_images_added_together_with_model_changes_add_up_to_error(street, project):
    for index, expected_exit_code in enumerate([0, 1]):
        street.add_images(8, is_detected=False)
        street.drop_detections([index], "car")
        project.run(UPDATE)
        assert (result := project.run(BASE)).ret == expected_exit_code
        merge_branch(project.path)
    assert "Too many images differ from the anchor's: 16 of 116" in result.flat_text


@pytest.mark.parametrize(("gained_count", "is_error"), [(4, False), (5, True)])  # p is 1/16 and 1/32.
def test_significant_gain_is_error_until_recorded(street, project, gained_count, is_error):
    street.drop_detections(range(30), "car")
    project.run(UPDATE)
    merge_branch(project.path)
    restore_cars(street, range(gained_count))
    project.run().assert_outcomes(passed=1)
    result = project.run(BASE, "--detgate-conf=0.3")
    result.assert_outcomes(passed=not is_error, errors=is_error)
    assert (f"Run `pytest --detgate-conf=0.3 {BASE} {UPDATE}`" in result.flat_text) == is_error
    project.run(UPDATE)
    project.run(BASE).assert_outcomes(passed=1)


def test_significant_gain_moves_anchor_except_for_class_that_regressed(street, project):
    street.drop_detections(range(40), "car")
    project.run(UPDATE)
    merge_branch(project.path)
    for round_index, expected_exit_code in enumerate([0, 1]):
        restore_cars(street, range(20 * round_index, 20 * round_index + 20))
        street.drop_detections([2 * round_index, 2 * round_index + 1], "van")
        project.run(UPDATE, BASE)
        assert (result := project.run(BASE)).ret == expected_exit_code
        assert sorted(row[0] for row in read_anchor(project)["detections"]["day/00.png"]) == [0, 1]
        merge_branch(project.path)
    assert 'recall of "van" decreased from 1.000 to 0.600' in result.flat_text


@pytest.mark.slow
def test_anchor_fails_few_series_of_equally_good_models():
    rng, gate = np.random.default_rng(0), parse_marker("no_regression", [], {"alpha": 0.05})
    series = (simulate_series(rng, 100, 3, [BASE_RECALL] * 11) for _ in range(100))
    assert sum("anchor" in merge_series(gate, views) for views in series) <= 9
