import numpy as np
import pytest

from pytest_detgate import Dataset, DetgateError, evaluate, load_dataset
from tests.support.datasets import CLASS_NAMES, DETECTIONS, make_scripted_detector

IMAGE_GETTERS = {
    "path": lambda sample: sample.path,
    "array": lambda sample: sample.image(),
    "gray array": lambda sample: sample.image()[..., 0],
    "function returning an array": lambda sample: sample.image,
    "function returning a path": lambda sample: lambda: sample.path,
}
VALID_SAMPLE = {
    "name": "a",
    "image": np.zeros((100, 200, 3), np.uint8),
    "boxes": [[10, 20, 30, 40]],
    "classes": ["bolt"],
}


@pytest.mark.parametrize("image_type", IMAGE_GETTERS)
def test_from_samples_any_image_type_scores_like_files(data, image_type):
    samples = (
        {
            "name": sample.name,
            "image": IMAGE_GETTERS[image_type](sample),
            "boxes": sample.boxes,
            "classes": sample.classes,
            "meta": {"index": index},
        }
        for index, sample in enumerate(load_dataset(data))
    )
    dataset = Dataset.from_samples(samples, CLASS_NAMES)
    assert evaluate(make_scripted_detector(DETECTIONS), dataset).counts() == (5, 2, 2)
    assert evaluate(make_scripted_detector(DETECTIONS), dataset.where(meta={"index": [0, 1]})).counts() == (5, 0, 0)
    assert (len(set(dataset.hashes)), dataset.sizes.tolist()) == (4, [[200, 100]] * 4)


def test_evaluate_subset_calls_only_its_image_functions():
    loaded_indices = set()

    def make_image_function(index):
        return lambda: loaded_indices.add(index) or VALID_SAMPLE["image"]

    dataset = Dataset.from_samples(
        [VALID_SAMPLE | {"name": index, "image": make_image_function(index)} for index in range(9)], CLASS_NAMES
    )
    assert (evaluate(lambda image: [], dataset[2:4]).counts(), loaded_indices) == ((0, 0, 2), {2, 3})


def test_evaluate_changing_image_function_raises():
    frames = (np.full((100, 200, 3), level, np.uint8) for level in range(9))
    with pytest.raises(DetgateError, match="changed during the run"):
        evaluate(lambda image: [], Dataset.from_samples([VALID_SAMPLE | {"image": lambda: next(frames)}], CLASS_NAMES))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"boxes": [[30, 20, 10, 40]]}, r"sample 0 \(a\): .*xywh"),
        ({"boxes": [[0.1, 0.2, 0.3, 0.4]]}, "fractions"),
        ({"boxes": [[1, 2, float("nan"), 4]]}, "NaN"),
        ({"boxes": [1, 2, 3]}, "four numbers"),
        ({"classes": []}, "1 boxes, but 0 classes"),
        ({"classes": ["blot"]}, 'Did you mean "bolt"'),
        ({"classes": [3]}, "no class 3"),
        ({"classes": [-1]}, "no class -1"),
        ({"metadata": {}}, 'Did you mean "meta"'),
        ({"image": None}, "no `image`"),
        ({"image": "gone.png"}, "gone.png: No such file"),
        ({"image": np.zeros((3, 100, 200), np.float32)}, "must be uint8"),
    ],
)
def test_from_samples_invalid_sample_raises(overrides, message):
    with pytest.raises(DetgateError, match=message):
        Dataset.from_samples([VALID_SAMPLE | overrides], CLASS_NAMES)


def test_from_samples_duplicate_name_raises():
    with pytest.raises(DetgateError, match="twice"):
        Dataset.from_samples([VALID_SAMPLE, VALID_SAMPLE], CLASS_NAMES)
