"""Metadata of images or labels: the values that `meta=` and `by=` select on."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from ..errors import DetgateError, format_suggestion
from ..utils.formatting import quote
from .arrays import NO_INDEX, BoolArray, IndexArray, ObjectArray, to_object_array
from .class_names import fold_name

type MetadataColumn = Sequence[object] | ObjectArray

NO_VALUE = "(no value)"
_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}


class _EncodedColumn(NamedTuple):
    """A categorical column. Values with the same text are one category."""

    codes: IndexArray  # Each row's index into `texts` and `values`, or NO_INDEX if it has no value.
    texts: list[str]  # In natural order.
    values: list[object]


class Metadata:
    """A table with case-insensitive keys, and None for a missing value.

    Keys that differ only in case are merged into one column, in which the values of the later key take precedence.
    """

    def __init__(
        self, columns: Mapping[str, MetadataColumn] | Iterable[tuple[str, MetadataColumn]], row_count: int
    ) -> None:
        self._row_count = row_count
        # All three are indexed by the folded key.
        self._keys: dict[str, str] = {}
        self._columns: dict[str, ObjectArray] = {}
        self._encoded_columns: dict[str, _EncodedColumn] = {}
        for key, values in columns.items() if isinstance(columns, Mapping) else columns:
            folded_key, column = fold_name(key), to_object_array(values)
            if folded_key in self._columns:
                column = np.where([value is None for value in values], self._columns[folded_key], column)
            self._keys.setdefault(folded_key, key)
            self._columns[folded_key] = column

    def __len__(self) -> int:
        return self._row_count

    @property
    def keys(self) -> list[str]:
        return list(self._keys.values())

    def has_key(self, key: str) -> bool:
        return fold_name(key) in self._columns

    def select(self, key: str, condition: object) -> BoolArray:
        """Return a mask of the rows whose value for `key` meets `condition`: a value, a list or a predicate."""
        column = self._get_encoded_column(key)
        if callable(condition):
            codes = [code for code, value in enumerate(column.values) if _call_predicate(condition, key, value)]
        elif isinstance(condition, Iterable) and not isinstance(condition, str | bytes):
            codes = [code for value in condition for code in _find_codes(value, key, column)]
        else:
            codes = _find_codes(condition, key, column)
        is_selected = np.zeros(len(column.texts) + 1, bool)  # The last element is for NO_INDEX.
        is_selected[codes] = True
        return is_selected[column.codes]

    def group_rows(self, key: str) -> dict[str, IndexArray]:
        """Return the ascending rows of each value of `key`, by its text. Rows without one are last, under NO_VALUE."""
        column = self._get_encoded_column(key)
        ends = np.cumsum(np.bincount(column.codes + 1, minlength=len(column.texts) + 1))
        missing_rows, *rows = np.split(np.argsort(column.codes, kind="stable"), ends[:-1])
        groups: dict[str, IndexArray] = dict(zip(column.texts, rows, strict=True))
        if len(missing_rows):
            groups[NO_VALUE] = missing_rows
        return groups

    def get_row(self, index: int) -> Mapping[str, object]:
        return _MetadataRow({key: self._columns[folded_key][index] for folded_key, key in self._keys.items()})

    def take(self, rows: IndexArray | BoolArray) -> Metadata:
        indices = np.flatnonzero(rows) if rows.dtype == bool else rows
        columns = {key: self._columns[folded_key][indices] for folded_key, key in self._keys.items()}
        return Metadata(columns, len(indices))

    def _get_encoded_column(self, key: str) -> _EncodedColumn:
        folded_key = fold_name(str(key))
        if folded_key not in self._columns:
            hint = format_suggestion(str(key), self.keys) if self.keys else "Set detgate_metadata to a CSV file."
            raise DetgateError(f"The dataset has no metadata {quote(key)}. {hint}")
        if folded_key not in self._encoded_columns:
            self._encoded_columns[folded_key] = _encode_column(self._columns[folded_key].tolist())
        return self._encoded_columns[folded_key]


class _MetadataRow(Mapping[str, object]):
    def __init__(self, values: dict[str, object]) -> None:
        self._values = values
        self._keys = {fold_name(key): key for key in values}

    def __getitem__(self, key: str) -> object:
        return self._values[self._keys.get(fold_name(str(key)), key)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


def convert_rows_to_columns(rows: Sequence[Mapping[str, object] | None]) -> list[tuple[str, list[object]]]:
    columns: dict[str, list[object]] = {}
    for index, row in enumerate(rows):
        for key, value in (row or {}).items():
            if key not in columns:
                columns[key] = [None] * len(rows)
            columns[key][index] = value
    return list(columns.items())


def _encode_column(column: list[object]) -> _EncodedColumn:
    row_texts = list(map(_to_text, column))
    value_by_text = dict(zip(row_texts, column, strict=True))
    texts = sorted((text for text in value_by_text if text), key=_get_natural_sort_key)
    code_by_text = {"": NO_INDEX} | {text: code for code, text in enumerate(texts)}
    codes = np.fromiter(map(code_by_text.__getitem__, row_texts), np.int32, len(column))
    return _EncodedColumn(codes, texts, [value_by_text[text] for text in texts])


def _to_text(value: object) -> str:
    """Return an empty string for None, and for NaN, which pandas uses for a missing value."""
    if isinstance(value, str):
        return normalize("NFC", value.strip())
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else str(value).removesuffix(".0")
    return "" if value is None else str(value)


def _to_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return _BOOLEAN_VALUES.get(text.lower())


def _get_natural_sort_key(text: str) -> tuple[int, float, str, str]:
    """Sort numbers by value, and then other text, with cam2 before cam10."""
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        return 0, float(text), "", text
    return 1, 0, re.sub(r"\d+", lambda digits: digits[0].zfill(20), text.casefold()), text


def _find_codes(value: object, key: str, column: _EncodedColumn) -> list[int]:
    text = _to_text(value)
    if text in ("", NO_VALUE) and (column.codes < 0).any():
        return [NO_INDEX]
    if isinstance(value, Real | np.bool_):
        # A CSV has only text, so 2 matches "2" and "2.0", and True matches "true" and "1".
        codes = [code for code, candidate in enumerate(column.texts) if _to_number(candidate) == float(value)]
    elif text.lower() in _BOOLEAN_VALUES:
        codes = [code for code, candidate in enumerate(column.texts) if candidate.lower() == text.lower()]
    else:
        codes = [column.texts.index(text)] if text in column.texts else []
    if not codes:
        raise DetgateError(f"Nothing in the dataset has {key}={quote(value)}. {format_suggestion(text, column.texts)}")
    return codes


def _call_predicate(predicate: Callable[[object], object], key: str, value: object) -> bool:
    try:
        return bool(predicate(value))
    except Exception as error:
        raise DetgateError(
            f"The function for {quote(key)} raised {error!r} on the value {value!r}. Values from a CSV are strings, "
            "so convert them first, as in `lambda value: float(value) > 2`."
        ) from error
