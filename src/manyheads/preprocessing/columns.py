"""What a column can become. Each kind is one class, which holds all that training learnt of the column."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from manyheads.errors import InputError
from manyheads.io.cells import (
    Finding,
    Parsed,
    distinct,
    flags,
    folded,
    is_lists,
    is_numeric,
    is_text,
    spellings,
)
from manyheads.io.dates import read_dates, read_durations, shown_order
from manyheads.io.dialect import DecimalMarks, mark_by_size
from manyheads.io.header import is_number
from manyheads.io.numbers import has_mark, read_numbers, shown_mark, unit_of
from manyheads.io.table import Column
from manyheads.preprocessing.drift import moved_categories, moved_number, moved_vector
from manyheads.preprocessing.profile import Profile

_FARTHEST = 1e6  # deviations from the mean; any farther and a score could overflow
_FEWEST_STRAYS_TO_REFUSE = 6


class Encoded(NamedTuple):
    features: Any  # (n, width), dense or sparse
    findings: list[Finding]


class ColumnEncoder(Protocol):
    has_telling_names: ClassVar[bool]  # of its features, so that their weights are worth a look

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> str: ...

    @property
    def width(self) -> int: ...

    @property
    def feature_names(self) -> list[str]: ...

    def for_file(self, column: Column, marks: DecimalMarks, is_like_training: bool) -> Self:
        """The same encoder, for the spelling that the first rows of another file show."""

    def encode(self, column: Column) -> Encoded: ...

    def to_device(self, then: Profile, now: Profile) -> str | None:
        """A few words, if its features are far from what they were in training."""


@dataclass(frozen=True)
class Number:
    """Held within bounds and standardised, with the mean where it is missing. If that is common, a second feature
    says where. The fields that have defaults are unknown in a model of format 1."""

    has_telling_names: ClassVar[bool] = True
    name: str
    mean: float
    scale: float
    size: float  # the median of the absolute values that are not 0
    marks_missing: bool
    bounds: tuple[float, float] | None = None
    seen: tuple[float, float] | None = None  # the least and the largest value in training
    had_strays: bool = False
    decimal: str | None = None
    unit: str | None = None
    kind: str = "number"

    @property
    def width(self) -> int:
        return 1 + self.marks_missing

    @property
    def feature_names(self) -> list[str]:
        return [self.name, f"{self.name} is missing"][: self.width]

    def for_file(self, column: Column, marks: DecimalMarks, is_like_training: bool) -> Self:
        unit = self.unit or ""
        mark = column.source.options.decimal or shown_mark(column, unit) or (self.decimal if is_like_training else None)
        if mark is None and has_mark(column):
            mark = marks.of(column, unit)
            if mark is None or column.source.separator is not None:  # a file's mark may be only that of its separator
                mark = mark_by_size(column, unit, self.size) or mark
        adapted = replace(self, decimal=mark)
        if self.unit is not None:
            adapted._check_unit(column)
        return adapted

    def parse(self, column: Column) -> Parsed:
        return read_numbers(column, self.decimal, self.unit or "")

    def encode(self, column: Column) -> Encoded:
        values, stray = self.parse(column)
        missing = np.isnan(values)
        is_mostly_stray = stray.sum() >= _FEWEST_STRAYS_TO_REFUSE and stray.sum() > 2 * (~missing).sum()
        is_of_another_type = stray.any() and missing.all() and not is_text(column.cells) and self.kind != "number"
        if (is_mostly_stray and not self.had_strays) or is_of_another_type:
            what = f"is not a {self.kind}, nor are most cells there. The model needs a {self.kind} in this column."
            raise InputError(column.complaint(stray, what))
        findings = [Finding(column, stray, f"is not a {self.kind}", "Such a cell counts as missing.")]
        if self.bounds and self.seen:
            is_far = (values < min(self.bounds[0], self.seen[0])) | (values > max(self.bounds[1], self.seen[1]))
            consequence = "Such a cell counts as one near the end of that range."
            findings.append(Finding(column, is_far, "is far outside the training range", consequence))
            values = values.clip(*self.bounds)
        standard = np.where(missing, 0, (values - self.mean) / self.scale).clip(-_FARTHEST, _FARTHEST)
        return Encoded(np.stack([standard, missing][: self.width], 1), findings)

    def to_device(self, then: Profile, now: Profile) -> str | None:
        return moved_number(then, now, lambda standard: self._shown(self.mean + self.scale * standard))

    def _shown(self, value: float) -> str:
        value = round(value, 3 - math.floor(math.log10(self.scale))) + 0.0  # without rounding errors, or a minus on 0
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"

    def _check_unit(self, column: Column) -> None:
        """A number with no unit is taken to be in that of training. Whether 12 is 12% shows in its size."""
        unit = str(column.cells.type) if pa.types.is_temporal(column.cells.type) else unit_of(column)
        is_other = pa.types.is_temporal(column.cells.type) or bool(unit and self.unit and unit != self.unit)
        if not is_other and (unit == "%") != (self.unit == "%"):
            sizes = np.abs(self.parse(column).values)
            is_other = (sizes > 0).any() and not self.size / 10 < np.median(sizes[sizes > 0]) < self.size * 10
        if is_other:
            raise InputError(
                f"{column.source.name}: the unit of column {column.name!r} is {unit or 'none'}, and in training it was "
                f"{self.unit or 'none'}. Convert it."
            )


@dataclass(frozen=True)
class Date(Number):
    """In days from 1970."""

    kind: str = "date"
    order: str | None = None  # of day and month

    def for_file(self, column: Column, marks: DecimalMarks, is_like_training: bool) -> Self:
        return replace(self, order=column.source.options.dates or shown_order(column, self.order))

    def parse(self, column: Column) -> Parsed:
        return read_dates(column, self.order)

    def _shown(self, value: float) -> str:
        return str(np.datetime64(int(value), "D"))


@dataclass(frozen=True)
class Duration(Number):
    """In seconds."""

    kind: str = "duration"

    def for_file(self, column: Column, marks: DecimalMarks, is_like_training: bool) -> Self:
        return self

    def parse(self, column: Column) -> Parsed:
        return read_durations(column, has_days=False)


@dataclass(frozen=True)
class Categories:
    """One-hot, with "" for missing. A value that is not among them sets no feature."""

    has_telling_names: ClassVar[bool] = True
    name: str
    values: list[str]  # the most frequent first
    complete: bool  # whether training had no other, rarer values
    kind: str = "categories"

    @property
    def width(self) -> int:
        return len(self.values)

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name}={value}" if value else f"{self.name} is missing" for value in self.values]

    def to_device(self, then: Profile, now: Profile) -> str | None:
        return moved_categories(then, now, self.values)

    def for_file(self, column: Column, marks: DecimalMarks, is_like_training: bool) -> Self:
        return self

    def encode(self, column: Column) -> Encoded:
        seen, indices = categories_of(column)
        places = np.array([self._places.get(value, self._places.get(folded(value), -1)) for value in seen], dtype=int)
        known = places[indices] >= 0
        unknown = ~known & np.array([value != "" for value in seen], dtype=bool)[indices]
        if is_numeric(column.cells) and unknown.any() and not any(map(is_number, self.values)):
            what = f"is a code, where training had names such as {self.values[0]!r}. Give the names."
            raise InputError(column.complaint(unknown, what))
        finding = Finding(
            column, unknown, "is not one of the model's categories", "Such a cell adds nothing to a score."
        )
        entries = (np.ones(known.sum(), dtype=np.float32), places[indices[known]], np.append(0, known.cumsum()))
        return Encoded(sparse.csr_array(entries, shape=(len(column), self.width)), [finding] if self.complete else [])

    @cached_property
    def _places(self) -> dict[str, int]:
        by_folded = {folded(value): place for place, value in reversed(list(enumerate(self.values)))}
        return by_folded | {value: place for place, value in enumerate(self.values)}


@dataclass(frozen=True)
class Vector:
    """A list of numbers in each cell, such as an embedding, used as it is. A missing one is all zeros."""

    has_telling_names: ClassVar[bool] = False
    name: str
    width: int
    kind: str = "vector"

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name}[{index}]" for index in range(self.width)]

    def to_device(self, then: Profile, now: Profile) -> str | None:
        return moved_vector(then, now)

    def for_file(self, column: Column, marks: DecimalMarks, is_like_training: bool) -> Self:
        return self

    def encode(self, column: Column) -> Encoded:
        if not is_vectors(column):
            raise InputError(f"{column.source.name}: column {column.name!r} must hold vectors of {self.width} numbers.")
        lengths = pc.list_value_length(column.cells).fill_null(self.width).to_numpy()
        if (wrong := lengths != self.width).any():
            row = int(wrong.argmax())
            raise InputError(f"{column.place(row)}: the vector has {lengths[row]} numbers, not {self.width}.")
        vectors = np.zeros((len(column), self.width), dtype=np.float32)
        vectors[flags(column.cells.is_valid())] = flags(column.cells.flatten()).reshape(-1, self.width)
        if (wrong := ~np.isfinite(vectors).all(1)).any():
            raise InputError(f"{column.place(int(wrong.argmax()))}: the vector holds NaN or infinity. Mend or drop it.")
        return Encoded(vectors, [])


def is_vectors(column: Column) -> bool:
    return is_lists(column.cells) and is_numeric(column.cells.values)


def categories_of(column: Column) -> tuple[list[str], np.ndarray]:
    text, indices = spellings(column)
    values, merged = distinct(text, lambda value: " ".join(value.split()))
    return values, merged[indices]
