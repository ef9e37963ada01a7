import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

from pytest_detgate import Dataset, DetgateError, load_dataset
from pytest_detgate.datasets.duplicates import near_duplicates
from pytest_detgate.datasets.duplicates.search import find_duplicates, find_leaks
from tests.support import duplicates as synthetic
from tests.support.datasets import EXAMPLE_DIRECTORY
from tests.support.duplicates import NO_BOXES, LabeledImage, add_object, make_scene, make_scenes, simulate_exposure

pytestmark = pytest.mark.filterwarnings("error")


def get_index_pairs(duplicates):
    return [(image_index, match_index) for image_index, match_index, _ in duplicates]


def make_dataset(images):
    samples = [
        {"name": f"{index}", "image": pixels, "boxes": boxes, "classes": [0] * len(boxes)}
        for index, (pixels, boxes) in enumerate(images)
    ]
    return Dataset.from_samples(samples, ["object", "other"])


def remove_labels(images):
    return [LabeledImage(image.pixels) for image in images]


def test_find_leaks_single_edit_reports_its_kind(make_splits, rng):
    edits = [
        ("identical", lambda image: image),
        ("re-encoded", lambda image: LabeledImage(image.pixels ^ 1, image.boxes)),
        ("resized", lambda image: synthetic.scale_to(image, 200, 200, rng)),
        ("flipped", lambda image: synthetic.flip(image, rng)),
        ("turned", lambda image: synthetic.rotate_90(image, rng)),
        ("retouched", lambda image: LabeledImage(cv2.convertScaleAbs(image.pixels, alpha=1.3), image.boxes)),
        ("retouched", lambda image: simulate_exposure(image, rng, noise=15)),
        ("cropped", lambda image: synthetic.warp_affine(image, [[1.25, 0, -80], [0, 1.25, 0]])),
        ("warped", lambda image: synthetic.warp_about_center(image, cv2.getRotationMatrix2D((0, 0), 15, 1)[:, :2])),
        ("warped", lambda image: synthetic.warp_about_center(image, [[1, 0.176], [-0.176, 1]])),
    ]
    images = make_scenes(len(edits) + 2)
    edited = [edit(image) for image, (_, edit) in zip(images, edits, strict=False)]
    val, train = make_splits(images, [*make_scenes(2, first_seed=50), *edited])
    assert find_leaks(val, train, None) == [(index, index + 2, kind) for index, (kind, _) in enumerate(edits)]
    assert get_index_pairs(find_leaks(train, val, None)) == [(index + 2, index) for index in range(len(edits))]


def test_find_leaks_any_orientation_matches_with_and_without_warp(rng):
    image = make_scene(0)
    mirrors = image.pixels, image.pixels[::-1]
    edited = [LabeledImage(np.rot90(pixels, turn_count).copy()) for pixels in mirrors for turn_count in range(4)]
    edited += [synthetic.rotate(oriented, rng) for oriented in edited]
    leaks = find_leaks(make_dataset(edited), make_dataset([image]), None)
    assert get_index_pairs(leaks) == [(index, 0) for index in range(16)]


@pytest.mark.parametrize(
    ("edit", "min_leak_count"), [(synthetic.combine_unwarped_edits, 10), (synthetic.combine_warped_edits, 9)]
)
def test_find_leaks_combined_edits_match_example_images(make_splits, rng, edit, min_leak_count):
    images = [LabeledImage(sample.image(), sample.boxes) for sample in load_dataset(EXAMPLE_DIRECTORY / "dataset")][:12]
    pairs = get_index_pairs(find_leaks(*make_splits(images, [edit(image, rng) for image in images[:10]]), None))
    assert set(pairs) <= {(index, index) for index in range(10)}
    assert len(pairs) >= min_leak_count


def test_find_leaks_different_labels_still_match(make_splits, rng):
    images = make_scenes(3)
    other_boxes = [NO_BOXES, images[1].boxes + 30, images[0].boxes]
    relabeled = [
        LabeledImage(synthetic.reencode(image, rng).pixels, boxes)
        for image, boxes in zip(images, other_boxes, strict=True)
    ]
    assert get_index_pairs(find_leaks(*make_splits(images, relabeled), None)) == [(0, 0), (1, 1), (2, 2)]


def test_duplicates_repeated_images_lists_later_occurrences(make_splits, rng):
    first, second, third = make_scenes(3)
    val, _ = make_splits([first, second, first, synthetic.flip(second, rng), third, first], [first])
    assert find_duplicates(val, None) == [(2, 0, "identical"), (3, 1, "flipped"), (5, 0, "identical")]
    assert val.duplicates().to_dict("list") == {
        "image": ["val00002.jpg", "val00003.jpg", "val00005.jpg"],
        "copy": ["val00000.jpg", "val00001.jpg", "val00000.jpg"],
        "kind": ["identical", "flipped", "identical"],
    }
    assert val.leaks()["copy"].tolist() == ["train00000.jpg"] * 3
    assert list(val[:2].duplicates().columns) == ["image", "copy", "kind"]


@pytest.mark.parametrize("is_labeled", [True, False])
@pytest.mark.parametrize("level", [None, 8, 120], ids=["textured", "dark", "plain"])
def test_find_leaks_fixed_camera_frames_do_not_match(make_splits, rng, level, is_labeled):
    background = make_scene(0).pixels if level is None else np.full((240, 320, 3), level, np.uint8)
    frames = list(synthetic.generate_camera_frames(background, rng, 12))
    assert find_leaks(*make_splits(frames[::2], frames[1::2], is_labeled), None) == []


def test_find_duplicates_chessboards_with_moved_pieces_do_not_match(rng):
    checkerboard = np.kron(np.indices((8, 8)).sum(axis=0) % 2, np.ones((40, 40)))
    empty_board = LabeledImage(synthetic.to_uint8(np.dstack([70 + 120 * checkerboard] * 3)))

    def make_board(squares):
        image = empty_board
        for row, column in (divmod(square, 8) for square in squares):
            image = add_object(image, np.array([column, row, column, row]) * 40 + [12, 10, 28, 30], -35)
        return simulate_exposure(image, rng)

    permutations = [rng.permutation(64) for _ in range(3)]
    boards = [make_board(squares[start : start + 24]) for squares in permutations for start in (0, 1)]
    assert find_duplicates(make_dataset(remove_labels(boards)), None) == []


def test_find_duplicates_tiny_object_in_large_frame_prevents_match(rng):
    background = make_scene(0, 1920, 1080)
    frames = [simulate_exposure(image, rng) for image in (background, add_object(background, [900, 100, 912, 112], 90))]
    assert find_duplicates(make_dataset(remove_labels(frames)), None) == []


def test_find_duplicates_faint_object_prevents_match_only_if_labeled(rng):
    background = make_scene(0)
    frames = [simulate_exposure(image, rng) for image in (background, add_object(background, [20, 20, 30, 30], 9))]
    assert get_index_pairs(find_duplicates(make_dataset(remove_labels(frames)), None)) == [(1, 0)]
    assert find_duplicates(make_dataset(frames), None) == []


def test_find_leaks_exposures_of_empty_scene_do_not_match(make_splits, rng):
    empty = LabeledImage(make_scene(0).pixels)
    frames = [simulate_exposure(image, rng) for image in [add_object(empty, [9, 9, 40, 40], 80), empty, empty] * 2]
    assert get_index_pairs(find_leaks(*make_splits(frames[:3], frames[3:]), None)) == [(0, 0)]


@pytest.mark.parametrize("is_labeled", [True, False])
def test_find_leaks_warped_fixed_camera_frames_match_their_originals(make_splits, rng, is_labeled):
    frames = [
        simulate_exposure(add_object(make_scene(0), [x, y, x + 16, y + 16], 90), rng)
        for x in (60, 100, 200, 230)
        for y in (40, 110, 190)
    ]
    val, train = make_splits(frames[:5], [synthetic.shear(frame, rng) for frame in frames[:0:-1]], is_labeled)
    assert get_index_pairs(find_leaks(val, train, None)) == [(index, 11 - index) for index in range(1, 5)]


def test_find_duplicates_blank_and_dark_frames_do_not_match(make_splits, rng):
    uniform = [LabeledImage(np.full((240, 320, 3), level, np.uint8)) for level in (0, 1, 2, 128, 255)]
    val, _ = make_splits([*uniform, *synthetic.generate_blank_frames(rng, 24)], uniform, is_labeled=False)
    assert find_duplicates(val, None) == []


def test_find_leaks_moved_camera_does_not_match():
    image = LabeledImage(make_scene(0).pixels)
    tilted = cv2.warpPerspective(image.pixels, np.array([[1.05, 0, 0], [0, 1.05, 0], [1.5e-4, 0, 1]]), (320, 240))
    panned = synthetic.warp_affine(image, [[1, 0, 40], [0, 1, 0]])
    assert find_leaks(make_dataset([LabeledImage(tilted), panned]), make_dataset([image]), None) == []


def test_find_leaks_same_name_is_candidate_but_verified(make_splits, rng, monkeypatch):
    monkeypatch.setattr(near_duplicates, "MAX_SIMILAR_CANDIDATES", 0)
    train_images = [synthetic.rotate(make_scene(0), rng), make_scene(9), synthetic.rotate(make_scene(2), rng)]
    val, train = make_splits(make_scenes(3), train_images)
    train = replace(train, image_names=["val00000_jpg.rf.0af3.jpg", "val00001.jpg", "unrelated.jpg"])
    assert find_leaks(val, train, None) == [(0, 0, "warped")]


def test_find_leaks_nearest_clusters_only_finds_all_duplicates(rng, monkeypatch):
    monkeypatch.setattr(near_duplicates, "IMAGES_PER_CLUSTER", 10)
    monkeypatch.setattr(near_duplicates, "SEARCHED_CLUSTER_COUNT", 2)
    monkeypatch.setattr(near_duplicates, "SHORTLIST_SIZE", 3)
    images = [make_scene(seed, 128, 128) for seed in range(100)]
    edited = [synthetic.flip(synthetic.rotate(image, rng), rng) for image in images[::10]]
    leaks = find_leaks(make_dataset(edited), make_dataset(images), None)
    assert get_index_pairs(leaks) == [(index, 10 * index) for index in range(10)]


def test_leaks_unusual_sizes_and_formats_are_searched(make_splits, tmp_path, rng):
    tiny = [LabeledImage(rng.integers(256, size=(*size, 3), dtype=np.uint8)) for size in [(1, 1), (2, 900), (9, 9)]]
    make_splits([make_scene(0), *tiny], [*(LabeledImage(~image.pixels) for image in tiny[:2]), make_scene(1)])
    cv2.imwrite(str(tmp_path / "data/images/train/16_bit.png"), make_scene(0).pixels.astype(np.uint16) * 257)
    leaks = load_dataset(tmp_path / "data").leaks()
    assert leaks.values.tolist() == [["val00000.jpg", "16_bit.png", "re-encoded"]]


def test_find_leaks_missing_changed_or_truncated_file_raises(make_splits):
    val, train = make_splits(make_scenes(1), make_scenes(2, first_seed=1))
    without_files = replace(train, paths=[None, None])
    for dataset, other in [(val, without_files), (without_files, val)]:
        with pytest.raises(DetgateError, match="were not found"):
            find_leaks(dataset, other, None)
    assert train.hashes
    shutil.copy(train[0].path, train[1].path)
    with pytest.raises(DetgateError, match=r"train00001\.jpg.*changed"):
        find_leaks(val, train, None)
    train[1].path.write_bytes(train[1].path.read_bytes()[:3000])
    with pytest.raises(DetgateError, match=r"train00001\.jpg is truncated"):
        val.leaks()


def test_search_screws_dataset_finds_augmentations_and_no_leaks(screws):
    train = load_dataset(screws, "train")
    assert load_dataset(screws, "valid").leaks().empty
    # The three augmentations of each image are adjacent. Rename them, so that the names yield no candidates.
    subset = replace(train[:30], image_names=[f"{index}.jpg" for index in range(30)])
    pairs = get_index_pairs(find_duplicates(subset, None))
    assert len(pairs) >= 18
    assert all(image_index // 3 == match_index // 3 for image_index, match_index in pairs)
