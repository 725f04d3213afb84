"""One-hot features: of a column of names, and of what repeats in a column of quantities."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from scipy import sparse

from manyheads.errors import InputError
from manyheads.io.delimited import is_number
from manyheads.io.spellings import BOUND
from manyheads.io.table import MISSING, Column, Source, distinct, folded, is_numeric, spellings, text_of
from manyheads.preprocessing.terms import Encoded, Finding, Profile, all_missing, drift_of_categories

MAX_CATEGORIES = 100_000


@dataclass(frozen=True)
class Categories:
    """With "" for missing. A value that is not among them sets no feature."""

    has_telling_names: ClassVar[bool] = True
    name: str
    values: list[str]  # the most frequent first
    kind: str = "categories"

    @classmethod
    def learn(cls, column: Column) -> "Categories":
        """Those that stand in two rows or more."""
        seen, indices = _names_in(column)
        counts: Counter[str] = Counter()
        usual: dict[str, str] = {}
        for count, value in sorted(zip(np.bincount(indices).tolist(), seen, strict=True), key=lambda x: (-x[0], x[1])):
            # "dream" is a slip for "Dream" if it is rare, but "Aa" and "AA" are both real if both are common.
            twin = usual.setdefault(folded(value), value)
            counts[value if count >= max(5, 0.1 * counts[twin]) else twin] += count
        return cls(column.name, _repeated(counts))

    @property
    def width(self) -> int:
        return len(self.values)

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name}={value}" if value else f"{self.name} is missing" for value in self.values]

    def drift(self, then: Profile, now: Profile) -> str | None:
        return drift_of_categories(then, now, self.values)

    def encode(self, column: Column) -> Encoded:
        seen, indices = _names_in(column)
        known = self._places
        places = np.array([known[name] if name in known else known.get(folded(name), -1) for name in seen], dtype=int)
        places, missing = places[indices], np.array([not name for name in seen], dtype=bool)[indices]
        unknown = (places < 0) & ~missing
        if is_numeric(column.cells) and unknown.any() and not any(map(is_number, self.values)):
            what = f"is a code, where training had names such as {self.values[0]!r}. Give the names."
            raise InputError(column.complaint(unknown, what))
        unseen = "is not one of the model's categories", "Such a cell adds nothing to a score as a category."
        findings = [Finding(column, unknown, *unseen, is_new=True), all_missing(column, missing, "" in known)]
        return Encoded(one_hot(places, self.width), findings)

    def places_of_spellings(self) -> dict[str, int]:
        """What `encode` makes of the categories and of the words for missing, as they are usually spelled."""
        cases = (str, str.lower, str.upper, str.title, str.capitalize)
        cased = dict.fromkeys(case(value) for value in (*self.values, *MISSING, "NaN") for case in cases)
        cells = list(
            dict.fromkeys(form.format(value) for value in cased for form in ("{}", " {}", "{} ", " {} ", "{}.0"))
        )
        found = self.encode(Column(Source("the spellings"), self.name, pa.array(cells), np.arange(len(cells)))).features
        return {cells[row]: int(place) for row, place in zip(*found.nonzero(), strict=True)}

    @cached_property
    def _places(self) -> dict[str, int]:
        by_folded = {folded(value): place for place, value in reversed(list(enumerate(self.values)))}
        return by_folded | {value: place for place, value in enumerate(self.values)}


@dataclass(frozen=True)
class Codes:
    """Integers that repeat may be amounts or codes, and a stray word such as "unknown" may tell as much as a number.
    Beside such words, as in 250.1 and V58.6, fractions may be codes too. All stand beside the column's `Number`."""

    has_telling_names: ClassVar[bool] = True
    name: str
    values: list[float]  # in rising order
    words: list[str]
    kind: str = "codes"

    @classmethod
    def learn(cls, column: Column) -> "Codes":
        assert column.quantities
        kind, values, stray, *_ = column.quantities
        present, codes = values[~np.isnan(values) & ~stray], []
        if kind == "number" and (stray.any() or (present == present.round()).all()):
            different, counts = np.unique(present, return_counts=True)
            if 2 < len(different) <= len(present) / 2:  # the number itself tells two values apart
                codes = sorted(_repeated(Counter(dict(zip(different.tolist(), counts.tolist(), strict=True)))))
        return cls(column.name, codes, _repeated(Counter(_stray_words(column, stray))))

    @property
    def width(self) -> int:
        return len(self.values) + len(self.words)

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name}={name}" for name in (*map("{:.16g}".format, self.values), *self.words)]

    def encode(self, column: Column) -> Encoded:
        assert column.quantities
        values, stray = column.quantities.values, column.quantities.stray
        places = np.searchsorted(self._codes, values)
        places[self._codes[places] != values] = -1
        places[stray] = [self._places_of_words.get(word, -1) for word in _stray_words(column, stray)]
        return Encoded(one_hot(places, self.width), [])

    @cached_property
    def _codes(self) -> np.ndarray:
        return np.array([*self.values, np.nan])  # which sorts last, and equals nothing

    @cached_property
    def _places_of_words(self) -> dict[str, int]:
        return {word: place for place, word in enumerate(self.words, len(self.values))}


def one_hot(places: np.ndarray, width: int) -> Any:
    """A negative place sets no feature."""
    known = places >= 0
    entries = (np.ones(known.sum(), dtype=np.float32), places[known], np.append(0, known.cumsum()))
    return sparse.csr_array(entries, shape=(len(places), width))


def _names_in(column: Column) -> tuple[list[str], np.ndarray]:
    text, indices = spellings(column)
    values, merged = distinct(text, lambda value: " ".join(value.split()))
    return values, merged[indices]


def _stray_words(column: Column, stray: np.ndarray) -> list[str]:
    """Of a bound such as <5, the sign."""
    cells = text_of(column.subset(np.flatnonzero(stray))).to_pylist() if stray.any() else []
    return [sign[1] if (sign := re.match(BOUND, cell)) else folded(cell) for cell in cells]


def _repeated(counts: Counter[Any]) -> list[Any]:
    commonest = sorted(counts, key=lambda value: (-counts[value], value))[:MAX_CATEGORIES]
    return [value for value in commonest if counts[value] >= 2]
