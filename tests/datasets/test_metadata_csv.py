import pytest

from pytest_detgate import DetgateError, load_dataset
from tests.support.datasets import write_file

PLAIN_CSV = "image,camera,lane\nday/a.png,west,007\nday/b.png,east,1.50\nnight/c.png,west,\nnight/d.png,east,2\n"
EXPECTED_VALUES = [("west", "007"), ("east", "1.50"), ("west", None), ("east", "2")]


def load_with_metadata(data, text):
    return load_dataset(data, metadata=write_file(data.parent / "meta.csv", text))


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_CSV,
        "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
        "sep=;\n" + PLAIN_CSV.replace(",", ";"),
        PLAIN_CSV.replace(",", "\t").replace("\n", "\t\t\r"),
        PLAIN_CSV.replace(",", " , ").replace("image , camera", "Image , CAMERA"),
        PLAIN_CSV.replace("\n", "\n,,\n\n"),
        "Line 3 cameras,,\nExported,2024\n\n" + PLAIN_CSV,
        "Cameras, line 3, 2024\n" + PLAIN_CSV.replace(",", ";"),
        PLAIN_CSV.replace("image", ""),
        "".join(f",{line}\n" for line in PLAIN_CSV.splitlines()),
        PLAIN_CSV.replace("day/", "").replace(".png", ""),
        PLAIN_CSV.replace("day/", "C:\\set\\images\\val\\day\\").replace("c.png", "C.PNG"),
        PLAIN_CSV.replace("west", '"west"') + PLAIN_CSV,
    ],
)
def test_metadata_csv_spreadsheet_dialects_yield_same_values(data, text):
    dataset = load_with_metadata(data, text)
    assert [(sample.meta["camera"], sample.meta["Lane"]) for sample in dataset] == EXPECTED_VALUES
    assert dataset.notes == []


def test_metadata_csv_rows_of_other_images_are_noted_and_unused(data):
    unrelated_rows = "lane\nimages/train/day/a.png,north,1\ndusk/b.png,north,1\n"
    dataset = load_with_metadata(data, PLAIN_CSV.replace("lane\n", unrelated_rows).replace("night/d.png,east,2\n", ""))
    assert [sample.meta["camera"] for sample in dataset] == ["west", "east", "west", None]
    assert dataset.notes == [
        "2 rows of meta.csv matched no image: images/train/day/a.png (line 2), dusk/b.png (line 3).",
        "1 image without a row in meta.csv: night/d.png.",
    ]


def test_metadata_csv_skips_unit_row_and_unifies_case(data):
    dataset = load_with_metadata(
        data, PLAIN_CSV.replace("lane\n", "lane\n-,-,[m]\n").replace("c.png,west", "c.png,West")
    )
    assert [(sample.meta["camera"], sample.meta["lane"]) for sample in dataset] == EXPECTED_VALUES
    assert dataset.notes[0] == 'Values of camera that differ only in case were read as one: "West" as "west".'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN_CSV + "a,north,007", 'lines 2 and 6 are both for day/a.png, and set camera to "west" and "north"'),
        (PLAIN_CSV.partition("\n")[2], "no header above line 1"),
        ("camera,image\nwest,day/a.png", "first column .* names none of the images"),
        (PLAIN_CSV.replace("1.50", "1,50"), "line 3 has 4 values"),
        (PLAIN_CSV.replace("lane", "Camera"), "columns twice"),
        (PLAIN_CSV.replace("east", '"east', 1), "meta.csv:3: not valid CSV"),
    ],
)
def test_metadata_csv_ambiguous_table_raises(data, text, message):
    with pytest.raises(DetgateError, match=message):
        load_with_metadata(data, text)
