import numpy as np
import pytest

from pytest_detgate import DetgateError, evaluate
from pytest_detgate.conditions import blur, brightness, contrast, downscale, jpeg, motion_blur, noise
from tests.support.datasets import DETECTIONS, make_scripted_detector, write_random_coco

IMAGE = np.random.default_rng(0).integers(60, 190, (41, 61, 3), np.uint8)


@pytest.mark.parametrize(
    ("make_condition", "mild", "strong"),
    [
        (blur, 0.5, 3),
        (motion_blur, 2, 9),
        (noise, 3, 20),
        (brightness, 0.9, 0.4),
        (contrast, 0.9, 0.3),
        (jpeg, 95, 5),
        (downscale, 1.2, 6),
    ],
)
def test_condition_with_higher_strength_changes_pixels_more(make_condition, mild, strong):
    original = IMAGE.copy()
    changes = [np.abs(make_condition(strength)(original).astype(int) - IMAGE).mean() for strength in (mild, strong)]
    assert 0 < changes[0] < changes[1]
    np.testing.assert_array_equal(make_condition(strong)(original), make_condition(strong)(IMAGE), strict=True)
    with pytest.raises(DetgateError, match="must be from"):
        make_condition(-1)


@pytest.mark.parametrize("condition", [blur(2), motion_blur(8), motion_blur(7, angle=30), downscale(3)], ids=repr)
def test_condition_that_blurs_keeps_object_centroid(condition):
    image = np.zeros((63, 63, 3), np.uint8)
    image[27:36, 27:36] = 255
    weight = condition(image)[..., 0].astype(float)
    assert [np.average(axis, weights=weight) for axis in np.mgrid[:63, :63]] == pytest.approx([31, 31], abs=0.05)


def test_conditions_on_known_pixels_match_hand_calculation():
    image = np.array([[[100] * 3, [200] * 3]], np.uint8)
    assert (brightness(1.5)(image)[0, :, 0].tolist(), contrast(0.5)(image)[0, :, 0].tolist()) == (
        [150, 255],
        [125, 175],
    )
    assert (noise(10)(IMAGE).astype(int) - IMAGE).std() == pytest.approx(10, rel=0.05)
    np.testing.assert_array_equal(downscale(4)(IMAGE), downscale(0.25)(IMAGE))


def test_random_condition_with_any_worker_count_is_seeded_by_image(data):
    def get_pixel_sums(workers):
        sums = []
        report = evaluate(lambda image: sums.append(int(image.sum())) or [], data, workers=workers)
        report.under(lambda image: np.random.randint(0, 255, image.shape, np.uint8))
        return sorted(sums[4:])

    assert get_pixel_sums(1) == get_pixel_sums(3)
    assert len(set(get_pixel_sums(1))) == 4


def test_under_when_chained_keeps_slice_and_composes(data):
    report = evaluate(make_scripted_detector([*DETECTIONS, [], []]), data)

    def increment_gray_level(image):
        return image + 1

    assert (
        report.where("day/*").under(increment_gray_level).counts()
        == report.under(increment_gray_level).where("day/*").counts()
        == (3, 0, 2)
    )
    assert report.under(increment_gray_level).under(increment_gray_level).counts() == (1, 1, 6)


@pytest.mark.parametrize(
    ("condition", "expected_message"),
    [
        (lambda image: image[::2], "same size"),
        (lambda image: image / 2, "float64"),
        (blur, "strength"),
        (3, "function"),
    ],
)
def test_under_with_invalid_condition_raises(report, condition, expected_message):
    with pytest.raises(DetgateError, match=expected_message):
        report.under(condition)


def test_under_with_saved_predictions_raises(tmp_path):
    labels, results = write_random_coco(tmp_path, 0)
    with pytest.raises(DetgateError, match="needs a model"):
        evaluate(None, labels, predictions=results).under(blur(1))
