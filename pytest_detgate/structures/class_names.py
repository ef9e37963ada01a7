"""Lookup of classes by name or index."""

from collections import defaultdict
from collections.abc import Sequence
from numbers import Integral
from unicodedata import normalize

from ..errors import DetgateError, format_suggestion
from ..utils.formatting import format_list, quote

_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))  # Common in pasted text.


def normalize_name(name: str) -> str:
    """Remove invisible differences from `name`: the Unicode form, zero-width characters and extra whitespace."""
    return " ".join(normalize("NFC", name).translate(_INVISIBLE_CHARACTERS).split())


def fold_name(name: str) -> str:
    return normalize_name(name).casefold()


class ClassNames:
    """A dataset's classes. Lookup uses normalized names, and ignores case where that is unambiguous."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._index_by_name: dict[str, int] = {}
        for index, name in enumerate(names):
            self._index_by_name.setdefault(normalize_name(name), index)
        self._indices_by_folded_name = defaultdict(list)
        for name, index in self._index_by_name.items():
            self._indices_by_folded_name[fold_name(name)].append(index)

    @property
    def unique_indices(self) -> list[int]:
        """The first index of each name, because a name that is listed twice is one class."""
        return list(self._index_by_name.values())

    def find(self, name: str) -> int | None:
        if (index := self._index_by_name.get(normalize_name(name))) is not None:
            return index
        indices = self._indices_by_folded_name.get(fold_name(name), [])
        if len(indices) > 1:
            candidates = format_list(quote(self.names[index]) for index in indices)
            raise DetgateError(
                f"The class {quote(name)} is ambiguous: it could be any of {candidates}. "
                "Spell it exactly or, for a model's class, map it in detgate_class_map."
            )
        return indices[0] if indices else None

    def get_index(self, cls: object) -> int:
        if isinstance(cls, Integral) and not isinstance(cls, bool):
            if not 0 <= int(cls) < len(self.names):
                raise DetgateError(f"The dataset has no class {cls}. Use an index from 0 to {len(self.names) - 1}.")
            return self._index_by_name[normalize_name(self.names[int(cls)])]
        if not isinstance(cls, str):
            raise DetgateError(f"cls must be one class name or index, but got {cls!r}.")
        index = self.find(cls)
        if index is None:
            raise DetgateError(f"The dataset has no class {quote(cls)}. {format_suggestion(cls, self._index_by_name)}")
        return index
