"""`min_agreement` and `max_score_shift` on cases that are small enough to verify manually."""

from dataclasses import replace

import numpy as np
import pytest

from pytest_detgate import DetgateError, Model, evaluate, load_dataset
from pytest_detgate.metrics.agreement import DIFFERENCE_NAMES
from tests.support.agreement import (
    CANDIDATE,
    NO_DETECTIONS,
    REFERENCE,
    get_message,
    get_value,
    get_values,
    pair_reports,
    run_gate,
    write_images,
)
from tests.support.datasets import HEIGHT, WIDTH, make_box, make_scripted_detector
from tests.support.oracles import compute_box_iou


@pytest.fixture
def image_directory(tmp_path):
    return write_images(tmp_path / "images")


@pytest.fixture(params=["labeled", "unlabeled"])
def dataset(request):
    return request.getfixturevalue("data" if request.param == "labeled" else "image_directory")


def make_pair(dataset, before=REFERENCE, after=CANDIDATE, before_settings=None, after_settings=None, **settings):
    return pair_reports(
        evaluate(Model(make_scripted_detector(before), name="old", **(before_settings or {}), **settings), dataset),
        evaluate(Model(make_scripted_detector(after), name="new", **(after_settings or {}), **settings), dataset),
    )


def make_first_image_detections(*rows):
    return [list(rows), [], [], []]


def test_agreement_gates_worked_example_give_expected_values(dataset):
    pair = make_pair(dataset)
    assert (get_value(pair), get_value(pair, "max_score_shift")) == (0.5, 0.115)
    assert get_values(pair, cls="*") == {
        'agreement of "bolt"': 5 / 8,
        'agreement of "nut"': 2 / 5,
        'agreement of "washer"': 0,
    }
    assert list(get_values(pair, "max_score_shift", cls=["nut", "Bolt"]).values()) == [0.3, round(0.16 / 3, 9)]
    assert [run_gate(pair, limit=limit)[0].passed for limit in (0.5, 0.501)] == [True, False]
    assert [run_gate(pair, "max_score_shift", limit)[0].passed for limit in (0.115, 0.114)] == [True, False]


def test_min_agreement_failure_lists_differences_shifts_and_images(dataset):
    assert get_message(make_pair(dataset), limit=0.9).split("\n  ") == [
        "agreement is 0.500 (7 of 14 detections matched), below 0.9  [conf > 0.25, IoU >= 0.5]",
        "new against old: 2 lost (1 to a low score), 1 added, 1 changed class (nut to bolt), 1 moved",
        "score shift by class: nut 0.300 (mean 0.50 to 0.80), bolt 0.053 (mean 0.69 to 0.63)",
        "day/a.png  1 lost, 1 changed class, 1 moved",
        "day/b.png  1 lost",
        "night/d.png  1 added",
    ]


def test_max_score_shift_failure_lists_images_with_largest_shifts(dataset):
    lines = get_message(make_pair(dataset), "max_score_shift", 0.08).split("\n  ")
    assert lines[0].startswith("score shift is 0.115 (the mean over 4 pairs), above 0.08")
    assert lines[3:] == [
        "night/c.png  1 shifted score",
        "day/a.png  1 shifted score",
        "7 of 14 detections without a match not counted",
    ]


def test_min_agreement_failure_evidence_has_rows_of_both_sides(image_directory):
    (result,) = run_gate(make_pair(image_directory))
    disagreement = result.evidence.disagreement
    descriptions = [
        (side.view.class_names[side.view.full_table.detections.cls[row]], disagreement.describe(side, index))
        for side in (disagreement.before, disagreement.after)
        for index, row in enumerate(side.rows)
    ]
    assert descriptions == [
        ("bolt", "lost"),
        ("nut", "changed class (bolt there)"),
        ("nut", "moved"),
        ("bolt", "lost (scores 0.10 there)"),
        ("bolt", "changed class (nut there)"),
        ("nut", "moved"),
        ("washer", "added"),
    ]
    assert disagreement.image_indices.tolist() == [0, 1, 3]


def test_min_agreement_failure_is_truncated_unless_verbose(tmp_path):
    image_directory = write_images(tmp_path, [f"{index:02}.png" for index in range(30)])
    before = [[(f"kind {index}", 0.9, make_box(0))] for index in range(30)]
    pair = make_pair(image_directory, before, [[]] * 30)
    assert len(get_message(pair, cls=[None, "*"]).split("\n")) == 14
    verbose_message = get_message(pair, cls=[None, "*"], verbose=True)
    assert verbose_message.count("also agreement of") == verbose_message.count("at (5, 10, 35, 40), 0.90: lost") == 30


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"conf": 0.65}, 4 / 8),  # The nut that scores 0.8 no longer matches the one that scores 0.5.
        ({"iou": 0.3}, 9 / 14),
        ({"images": "night/*"}, 3 / 4),
        ({"meta": {"folder": "day"}}, 4 / 10),
        ({"region": [(0, 0), (40, 0), (40, 50), (0, 50)]}, 5 / 5),
        ({"size": "small", "cls": "nut"}, 2 / 5),
    ],
)
def test_min_agreement_with_keywords_gives_expected_value(dataset, keywords, expected):
    assert get_value(make_pair(dataset), **keywords) == round(expected, 9)


def test_min_agreement_by_metadata_skips_only_empty_values(dataset):
    expected = {"agreement (folder=day)": 0.4, "agreement (folder=night)": 0.75}
    assert get_values(make_pair(dataset), by="folder") == expected
    day_only = [*REFERENCE[:2], [], []]
    assert get_values(make_pair(dataset, day_only), by="folder")["agreement (folder=night)"] == 0
    (result,) = run_gate(make_pair(dataset, day_only, day_only), by="folder")
    assert result.note == "1 value of folder skipped, with no detections to compare: night"


def test_agreement_gates_match_outside_slice_counts(image_directory):
    small = make_first_image_detections(("bolt", 0.9, (0, 0, 32, 31)))
    medium = make_first_image_detections(("bolt", 0.7, (0, 0, 32, 33)))
    assert get_value(make_pair(image_directory, small, medium), size="small") == 1
    assert get_value(make_pair(image_directory, small, medium), "max_score_shift", size="small") == 0.2


@pytest.mark.parametrize("dtype", [float, np.float32])
@pytest.mark.parametrize(("score", "expected"), [(0.35, 1), (0.3499, 0)])
def test_min_agreement_match_exactly_at_conf_margin_counts(image_directory, dtype, score, expected):
    unchanged = ("nut", dtype(0.01), make_box(1))
    before = make_first_image_detections(("bolt", dtype(0.9), make_box(0)), unchanged)
    after = make_first_image_detections(("bolt", dtype(score), make_box(0)), unchanged)
    assert get_value(make_pair(image_directory, before, after, conf=0.4)) == expected


def test_min_agreement_matches_are_one_to_one_and_prefer_scores_above_conf(image_directory):
    single = make_first_image_detections(("bolt", 0.9, make_box(0)))
    assert get_value(make_pair(image_directory, single, make_first_image_detections(*single[0] * 2))) == round(2 / 3, 9)
    double = make_first_image_detections(("bolt", 0.22, make_box(0)), ("bolt", 0.9, (7, 10, 37, 40)))
    assert get_value(make_pair(image_directory, double, single)) == 1
    assert get_value(make_pair(image_directory, single, double)) == 1


def test_min_agreement_different_conf_uses_operating_point_of_each_model(dataset):
    # The bolts that score 0.3 and 0.26 are lost.
    assert get_value(make_pair(dataset, REFERENCE, REFERENCE, after_settings={"conf": 0.5})) == round(11 / 13, 9)
    stricter = make_pair(dataset, REFERENCE, REFERENCE, after_settings={"class_conf": {"nut": 0.7}})
    assert get_values(stricter, cls="*") == {'agreement of "bolt"': 1, 'agreement of "nut"': round(1 / 3, 9)}
    assert "[conf > 0.7, the reference at conf > 0.25, IoU >= 0.5]" in get_message(stricter, cls="nut")
    assert get_value(stricter, conf=0.25) == 1


def test_min_agreement_with_postprocess_has_min_score_at_conf(dataset):
    pair = make_pair(dataset, after_settings={"postprocess": lambda detections, sample: detections})
    assert get_value(pair) == round(6 / 14, 9)
    assert "new discards scores up to its conf" in get_message(pair)
    with pytest.raises(DetgateError, match=r"conf 0.1 is below 0.25.* from new"):
        get_value(pair, conf=0.1)


def test_agreement_gates_halved_scores_fail_although_map_is_equal(data):
    halved = [[(cls, score / 2, box) for cls, score, box in rows] for rows in REFERENCE]
    pair = make_pair(data, after=halved)
    assert np.array_equal(pair.before.compute_ap(None), pair.after.compute_ap(None), equal_nan=True)
    assert get_value(pair) == round(11 / 13, 9)
    assert get_value(pair, "max_score_shift") == round(4.4 / 2 / 6, 9)
    assert "2 lost (2 to a low score)" in get_message(pair)


def test_agreement_gates_candidate_without_detections_fail_or_raise(dataset):
    pair = make_pair(dataset, after=NO_DETECTIONS)
    assert get_value(pair) == get_value(pair, cls="nut") == get_value(pair, size="small") == 0
    with pytest.raises(DetgateError, match=r"No detection has a match.*new against old: 8 lost"):
        get_value(pair, "max_score_shift")


@pytest.mark.parametrize("name", ["min_agreement", "max_score_shift"])
def test_agreement_gates_nothing_to_compare_raise(dataset, name):
    for after in (CANDIDATE, NO_DETECTIONS):
        with pytest.raises(DetgateError, match=r"The reference \(old\) detects nothing at conf > 0.25"):
            get_value(make_pair(dataset, NO_DETECTIONS, after), name)
    for keywords, message in [
        ({"images": "night/d.png"}, "detects nothing"),
        ({"conf": 0.95}, "detects nothing at conf > 0.95"),
        ({"cls": "washer"}, 'detects no "washer"'),
        ({"cls": "blot"}, r'has (no|a) class "blot".*bolt'),
        ({"images": "dusk/*"}, "selects no image"),
    ]:
        with pytest.raises(DetgateError, match=message):
            get_value(make_pair(dataset), name, **keywords)


def test_max_score_shift_class_without_matches_raises(dataset):
    with pytest.raises(DetgateError, match='the score shift of "washer" is undefined'):
        get_values(make_pair(dataset), "max_score_shift", cls="*")


def test_min_agreement_attribute_slice_raises(data):
    dataset = replace(load_dataset(data), load_label_attributes=lambda: [{"rusty": "yes"}] * 7)
    for keywords in ({"meta": {"rusty": "yes"}}, {"by": "rusty"}):
        with pytest.raises(DetgateError, match="Detections have no attributes"):
            get_value(make_pair(dataset), **keywords)


def test_min_agreement_without_labels_joins_classes_by_name(image_directory):
    def make_indexed_detector(detections, names):
        indexed = [[(names.index(cls), score, box) for cls, score, box in rows] for rows in detections]
        return make_scripted_detector(indexed)

    before = make_indexed_detector(REFERENCE, ["bolt", "nut"])
    after = make_indexed_detector(CANDIDATE, ["washer", "nut", "bolt"])
    before.names = ["bolt", "nut"]
    mapped = Model(after, class_map={"0": "washer", "1": "nut", "2": "bolt"})
    assert get_value(pair_reports(evaluate(before, image_directory), evaluate(mapped, image_directory))) == 0.5
    after.names = ["Washer", "Nut", "Bolt"]
    assert get_value(pair_reports(evaluate(before, image_directory), evaluate(after, image_directory))) == 0.5


def to_mask(box):
    pixels = np.zeros((HEIGHT, WIDTH), bool)
    pixels[box[1] : box[3], box[0] : box[2]] = True
    return pixels


def to_corners(box):
    return [box[:2], (box[2], box[1]), box[2:], (box[0], box[3])]


def to_keypoints(box):
    return (to_corners(box) * 5)[:17]


@pytest.mark.parametrize(
    ("geometry", "to_shape"), [("mask", to_mask), ("obb", to_corners), ("keypoints", to_keypoints)]
)
def test_agreement_gates_without_labels_support_every_geometry(image_directory, geometry, to_shape):
    before, after = (
        [[(cls, score, to_shape(box)) for cls, score, box in rows] for rows in side] for side in (REFERENCE, CANDIDATE)
    )
    pair = make_pair(image_directory, before, after, geometry=geometry)
    assert (get_value(pair), get_value(pair, "max_score_shift")) == (0.5, 0.115)
    assert "2 lost (1 to a low score), 1 added, 1 changed class (nut to bolt), 1 moved" in get_message(pair)
    assert "8 lost" in get_message(make_pair(image_directory, before, NO_DETECTIONS, geometry=geometry))
    with pytest.raises(DetgateError, match="detects nothing"):
        get_value(make_pair(image_directory, NO_DETECTIONS, after, geometry=geometry))
    with pytest.raises(DetgateError, match="Set detgate_geometry"):
        get_value(make_pair(image_directory, before, CANDIDATE, before_settings={"geometry": geometry}))


def test_min_agreement_different_shapes_in_same_box_disagree(image_directory):
    mask, pose = to_mask(make_box(0)), to_keypoints(make_box(0))
    hollow_mask = mask & ~to_mask((7, 12, 33, 38))
    for geometry, *shapes in (("mask", mask, hollow_mask), ("keypoints", pose, pose[1:] + pose[1:2])):
        before, after = (make_first_image_detections(("bolt", 0.9, shape)) for shape in shapes)
        pair = make_pair(image_directory, before, after, geometry=geometry)
        assert get_value(pair) == 0
        assert "new against old: 1 moved" in get_message(pair)


def test_min_agreement_custom_skeleton_requires_sigmas(image_directory):
    poses = make_first_image_detections(("bolt", 0.9, to_corners(make_box(0))))
    with pytest.raises(DetgateError, match="Set detgate_keypoint_sigmas to 4 numbers"):
        make_pair(image_directory, poses, poses, geometry="keypoints")
    settings = {"geometry": "keypoints", "keypoint_sigmas": [0.05] * 4}
    reports = [evaluate(make_scripted_detector(poses), image_directory, **settings) for _ in range(2)]
    assert get_value(pair_reports(*reports)) == 1


def make_random_detections(rng):
    def make_row():
        corner = rng.integers(0, 4, 2) * 5
        box = (*corner, *(corner + rng.integers(3, 6, 2) * 5))
        return str(rng.choice(["bolt", "nut"])), rng.uniform(0.1, 0.5), tuple(map(float, box))

    return [[make_row() for _ in range(rng.integers(4, 14))] for _ in range(4)]


def compute_expected_values(before, after):
    """Return the agreement and the score shift, computed with plain loops."""
    matched_count, shifts = 0, []
    for before_rows, after_rows in zip(before, after, strict=True):
        unmatched = [row for row in before_rows if row[1] >= 0.2]
        for cls, score, box in sorted((row for row in after_rows if row[1] >= 0.2), key=lambda row: -row[1]):
            candidates = [
                row
                for row in unmatched
                if row[0] == cls and compute_box_iou(box, row[2]) >= 0.5 and max(score, row[1]) > 0.25
            ]
            if candidates:
                best = max(candidates, key=lambda row: (row[1] > 0.25, compute_box_iou(box, row[2]), row[1]))
                unmatched.remove(best)
                matched_count += (score > 0.25) + (best[1] > 0.25)
                shifts.append(abs(score - best[1]))
    return matched_count / sum(row[1] > 0.25 for rows in before + after for row in rows), np.mean(shifts)


@pytest.mark.parametrize("seed", range(25))
def test_agreement_gates_random_models_match_oracle_and_agree_with_themselves(image_directory, seed):
    rng = np.random.default_rng(seed)
    before, after = make_random_detections(rng), make_random_detections(rng)
    pair = make_pair(image_directory, before, after)
    assert (get_value(pair), get_value(pair, "max_score_shift")) == pytest.approx(
        compute_expected_values(before, after)
    )
    disagreement = run_gate(pair)[0].evidence.disagreement
    assert {DIFFERENCE_NAMES[index] for index in disagreement.before.types} <= {"lost", "changed class", "moved"}
    assert {DIFFERENCE_NAMES[index] for index in disagreement.after.types} <= {"added", "changed class", "moved"}
    shuffled = [[rows[index] for index in rng.permutation(len(rows))] for rows in before]
    identical_pair = make_pair(image_directory, before, shuffled)
    assert (get_value(identical_pair), get_value(identical_pair, "max_score_shift")) == (1, 0)
