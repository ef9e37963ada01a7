import base64

import numpy as np
import pytest

from pytest_detgate import DetgateError, evaluate, load_dataset
from tests.support.datasets import (
    write_file,
)
from tests.support.label_formats import (
    IMAGE,
    MASK_PNG,
    format_labelme,
    write_export,
)


def test_labelme_shape_types_convert_to_boxes(tmp_path):
    shapes = [
        {"points": [[1, 2], [9, 2], [9, 8], [1, 8]], "attributes": {"rust": "heavy"}, "flags": {"wet": True}},
        {"shape_type": "polygon", "points": [[0, 0], [4, 0], [4, 4]], "group_id": 1},
        {"shape_type": "circle", "points": [[50, 50], [53, 54]], "difficult": True},
        {"shape_type": "polygon", "points": [[10, 10], [14, 10], [14, 14]], "group_id": 1},
        {"shape_type": "point", "points": [[1, 1]]},
    ]
    files = {"a.png": IMAGE, "a.json": format_labelme(*shapes, flags={"night": True}), "b.png": IMAGE}
    dataset = load_dataset(write_export(tmp_path, files))
    np.testing.assert_allclose(dataset[0].boxes, [[1, 2, 9, 8], [0, 0, 14, 14], [45, 45, 55, 55]])
    assert (dataset[0].ignored.tolist(), [sample.meta["night"] for sample in dataset]) == ([0, 0, 1], [True, False])
    assert dataset.label_attributes.get_row(0) == {"wet": True, "rust": "heavy"}
    assert "Skipped 1 non-object shape: point." in dataset.notes
    write_file(dataset.source / "a.json", format_labelme({"points": [[1, 1]]}))
    with pytest.raises(DetgateError, match=r"a.json: shape 1 is a rectangle with an invalid point count, 1"):
        load_dataset(dataset.source)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (None, '"mask" is null or empty'),
        (base64.b64encode(b"not an image").decode(), "mask is not a valid PNG"),
        (base64.b64encode(base64.b64decode(MASK_PNG)[:45]).decode(), "mask is not a valid PNG"),
    ],
)
def test_labelme_invalid_mask_raises_without_calling_image_open(tmp_path, monkeypatch, mask, message):
    monkeypatch.setattr("PIL.Image.open", lambda *args, **kwargs: pytest.fail("Ultralytics' patch would run pip"))
    shape = {"shape_type": "mask", "points": [[10, 20], [12, 21]], "mask": mask}
    root = write_export(tmp_path, {"a.png": IMAGE, "a.json": format_labelme(shape)})
    with pytest.raises(DetgateError, match=f"(?s)a.png.*{message}"):
        evaluate(lambda image: [], root, geometry="mask")
