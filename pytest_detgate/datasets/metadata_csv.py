"""Reader for the CSV of image metadata, in the dialects that spreadsheets export. All values stay strings."""

import csv
import re
from collections import Counter
from itertools import zip_longest
from pathlib import Path

from ..errors import DetgateError, raise_if_any
from ..structures.class_names import fold_name, normalize_name
from ..utils.formatting import format_count, format_list, quote
from .files import read_lines
from .formats.parsed_dataset import ParsedDataset
from .image_index import ImageIndex
from .images import is_image

type CsvRecord = dict[str, str | None]
type _Rows = dict[int, list[str]]  # The cells of each row, by its line number.

_DELIMITERS = ",;\t|"
_MAX_PROBED_LINES = 1000
_DIGITS_PATTERN = re.compile(r"\d+")
_UNIT_PATTERN = re.compile(r"-+|\[.*\]|\(.*\)")


def add_csv_metadata(dataset: ParsedDataset, path: Path) -> None:
    """Give `dataset` a record from `path` for each image (None if it has no row), and notes for the user."""
    names, image_index = dataset.image_names, ImageIndex(dataset.image_names, dataset.paths)
    rows = _read_rows(path, image_index)
    header_line = _find_header(path, rows, image_index)
    header, data_rows = rows[header_line], {line: cells for line, cells in rows.items() if line > header_line}
    keys = list(filter(None, header[1:]))
    key_counts = Counter(map(fold_name, keys))
    repeated_keys = [key for key in keys if key_counts[fold_name(key)] > 1]
    raise_if_any(repeated_keys, f"{path}:{header_line} names some columns twice", "Rename or remove one of them.")

    records: list[CsvRecord | None] = [None] * len(names)
    first_lines: dict[int, int] = {}
    unmatched_rows, problems = [], []
    for line, cells in data_rows.items():
        indices = image_index.find_candidates(cells[0])
        if not indices:
            if cells != header:  # Concatenated tables repeat their header.
                unmatched_rows.append(f"{cells[0]} (line {line})")
        elif len(indices) > 1:
            problems.append(f"line {line}: {cells[0]} could mean {format_list(names[index] for index in indices)}")
        elif len(cells) > len(header):
            problems.append(f"line {line} has {len(cells)} values; the header on line {header_line} has {len(header)}")
        else:
            index, record = indices[0], {key: cell or None for key, cell in zip_longest(header[1:], cells[1:]) if key}
            previous, first_line = records[index] or record, first_lines.setdefault(index, line)
            if key := next((key for key in record if _is_conflict(previous[key], record[key])), None):
                conflict = f"set {key} to {quote(previous[key])} and {quote(record[key])}"
                problems.append(f"lines {first_line} and {line} are both for {names[index]}, and {conflict}")
            records[index] = {key: previous[key] or record[key] for key in record}
    raise_if_any(problems, f"Some rows of {path} are ambiguous", "Use one row per image, and name every column.")

    dataset.load_csv_metadata = lambda: records
    dataset.notes += [note for key in keys for note in _unify_case(records, key)]
    if unmatched_rows:
        count = format_count(len(unmatched_rows), "row")
        dataset.notes.append(f"{count} of {path.name} matched no image: {format_list(unmatched_rows, 3)}.")
    if unmatched_images := [name for name, record in zip(names, records, strict=True) if record is None]:
        count = format_count(len(unmatched_images), "image")
        dataset.notes.append(f"{count} without a row in {path.name}: {format_list(unmatched_images, 3)}.")


def _is_conflict(first: str | None, second: str | None) -> bool:
    return first is not None and second is not None and first.casefold() != second.casefold()


def _read_rows(path: Path, image_index: ImageIndex) -> _Rows:
    """Parse `path` with the delimiter that yields the most image names in the first column."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise DetgateError(f'{path} is a spreadsheet. Save it as "CSV UTF-8", and set detgate_metadata to that file.')
    lines = read_lines(path)

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        rows = _parse_rows(path, lines[:_MAX_PROBED_LINES], delimiter, strict=False)
        first_cells = [cells[0] for cells in rows.values() if len(cells) > 1]
        return sum(bool(image_index.find_candidates(cell)) for cell in first_cells), len(first_cells)

    return _parse_rows(path, lines, max(_DELIMITERS, key=score_delimiter), strict=True)


def _parse_rows(path: Path, lines: list[str], delimiter: str, strict: bool) -> _Rows:
    """Parse `lines`, omitting empty rows and the empty cells that pad the table on the left and right."""
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=strict)
    rows = {}
    try:
        for raw_cells in reader:
            cells = list(map(normalize_name, raw_cells))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows[reader.line_num] = cells
    except csv.Error as error:
        if strict:
            line = max(rows, default=0) + 1
            raise DetgateError(f"{path}:{line}: not valid CSV ({error}). Check its quotation marks.") from None
    margin = min((next(column for column, cell in enumerate(cells) if cell) for cells in rows.values()), default=0)
    return {line: cells[margin:] for line, cells in rows.items()}


def _find_header(path: Path, rows: _Rows, image_index: ImageIndex) -> int:
    """Return the line number of the last of the widest `rows` above the data, skipping a title and a row of units."""
    matched_rows = [cells for cells in rows.values() if image_index.find_candidates(cells[0])]
    if not matched_rows:
        examples = format_list((cells[0][:60] for cells in rows.values()), 3) or "nothing"
        problem = f"The first column of {path} names none of the images; it contains {examples}."
        raise DetgateError(f"{problem} {image_index.hint}")
    # The data may start with rows for other splits. Those resemble the matched rows in their name or their values.
    name_patterns = {_DIGITS_PATTERN.sub("0", cells[0]) for cells in matched_rows}
    matched_cells = {(column, cell) for cells in matched_rows for column, cell in enumerate(cells) if cell}

    def is_data(cells: list[str]) -> bool:
        has_known_values = len(cells) > 1 and matched_cells.issuperset(enumerate(cells[1:], start=1))
        return is_image(cells[0]) or _DIGITS_PATTERN.sub("0", cells[0]) in name_patterns or has_known_values

    data_line = next(line for line, cells in rows.items() if is_data(cells))
    header_lines = [line for line, cells in rows.items() if line < data_line and len(cells) > 1]
    if not header_lines:
        hint = "Add one that names the image column and at least one other, such as `image,camera`."
        raise DetgateError(f"{path} has no header above line {data_line}. {hint}")
    has_units = {line: any(map(_UNIT_PATTERN.fullmatch, rows[line])) for line in header_lines}
    return max(header_lines, key=lambda line: (len(rows[line]), not has_units[line], line))


def _unify_case(records: list[CsvRecord | None], key: str) -> list[str]:
    """Replace values of `key` that differ only in case by their most common spelling. Return a note if any changed."""
    filled_records = [record for record in records if record and record[key]]
    spellings = [spelling for spelling, _ in Counter(str(record[key]) for record in filled_records).most_common()]
    most_common = {spelling.casefold(): spelling for spelling in reversed(spellings)}
    replacements = {spelling: most_common[spelling.casefold()] for spelling in spellings}
    for record in filled_records:
        record[key] = replacements[str(record[key])]
    changes = [f"{quote(old)} as {quote(new)}" for old, new in replacements.items() if old != new]
    return [f"Values of {key} that differ only in case were read as one: {format_list(changes, 3)}."] if changes else []
