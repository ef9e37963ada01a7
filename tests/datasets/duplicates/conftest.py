import numpy as np
import pytest

from pytest_detgate import load_dataset
from tests.support.duplicates import write_split


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture
def make_splits(tmp_path):
    """Return a function that writes two lists of images as a YOLO dataset, and loads its val and train splits."""

    def write_and_load(val_images, train_images, is_labeled=True):
        write_split(tmp_path / "data", "val", val_images, is_labeled)
        data = write_split(tmp_path / "data", "train", train_images, is_labeled)
        return load_dataset(data), load_dataset(data, "train")

    return write_and_load
