"""Columns of cells that know where they came from, so that every complaint can name its place."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pyarrow as pa

from manyheads.errors import InputError, listed
from manyheads.io.options import ParseOptions

MISSING = ["", "na", "n/a", "nan", "-nan", "null", "none", "<na>", "#n/a", "#na", "?", "-", "--", "."]
LINES_PER_FILE = 2**40  # in a table that is several files, each one's lines start at a multiple of this
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")


@dataclass(frozen=True)
class Source:
    """A file or a DataFrame. One that `is_typed` tells numbers from text; in the others, every cell is text."""

    name: str
    options: ParseOptions = field(default_factory=ParseOptions)
    unit: str = "row"
    is_typed: bool = False
    separator: str | None = None
    has_header: bool = True
    notes: tuple[str, ...] = ()
    folder: Path = Path()  # from which the paths in its cells start
    parts: tuple["Source", ...] = ()  # if it is several

    @property
    def title(self) -> str:
        return PurePath(self.name).name

    @property
    def has_lines(self) -> bool:
        """Whether an editor or a spreadsheet shows numbers beside its rows. Other rows count from 0."""
        return self.unit == "line" or (self.unit == "row" and not self.is_typed)

    def part(self, line: int) -> "Source":
        return self.parts[line // LINES_PER_FILE] if self.parts else self

    def place(self, line: int) -> str:
        part = self.part(line)
        return f"{part.name}, {part.unit} {line % LINES_PER_FILE}"

    def key(self, name: str) -> str:
        """As the user writes it."""
        return self.options.prefix + name

    def noting(self, note: str) -> "Source":
        return replace(self, notes=(*self.notes, note))


@dataclass(frozen=True)
class Column:
    source: Source
    name: str
    cells: Any  # a pyarrow array
    lines: np.ndarray
    is_categorical: bool = False  # by its type

    def __len__(self) -> int:
        return len(self.lines)

    def subset(self, rows: np.ndarray) -> "Column":
        """By booleans or by indices."""
        return replace(
            self, cells=self.cells.filter(rows) if rows.dtype == bool else self.cells.take(rows), lines=self.lines[rows]
        )

    def place(self, row: int) -> str:
        return f"{self.source.place(self.lines[row])}, column {self.name!r}"

    def complaint(self, wrong: np.ndarray, what: str) -> str:
        """About the first of the cells that are `wrong`."""
        row = int(wrong.argmax())
        return f"{self.place(row)}: {str(self.cells[row].as_py()).strip()[:60]!r} {what}"


@dataclass(frozen=True)
class Table:
    source: Source
    names: list[str]
    cells: list[Any]  # one pyarrow array for each column
    lines: np.ndarray
    chosen: np.ndarray | None = None  # rows are taken column by column, so that the whole is never copied

    def __len__(self) -> int:
        return len(self.lines if self.chosen is None else self.chosen)

    @classmethod
    def joined(cls, batches: Sequence["Table"]) -> "Table":
        cells = [pa.chunked_array(parts) for parts in zip(*(batch.cells for batch in batches), strict=True)]
        lines, chosen = np.concatenate([batch.lines for batch in batches]), None
        if any(batch.chosen is not None for batch in batches):
            chosen = np.flatnonzero(np.isin(lines, np.concatenate([batch.column(0).lines for batch in batches])))
        return replace(batches[0], cells=cells, lines=lines, chosen=chosen)

    def subset(self, rows: Any) -> "Table":
        return replace(self, chosen=np.asarray(rows) if self.chosen is None else self.chosen[np.asarray(rows)])

    def column(self, index: int) -> Column:
        cells, lines = self.cells[index], self.lines
        cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
        if self.chosen is not None:
            cells, lines = cells.take(self.chosen), lines[self.chosen]
        if isinstance(cells, pa.DictionaryArray):
            return Column(self.source, self.names[index], cells.dictionary_decode(), lines, is_categorical=True)
        return Column(self.source, self.names[index], cells, lines)

    def has(self, name: str) -> bool:
        """Whether a column is named like this."""
        return loosely(name) in map(loosely, self.names)

    def columns(self, names: Sequence[str]) -> list[Column]:
        return [self.column(index) for index in self.find(names)]

    def find(self, required: Sequence[str], remedy: str = "") -> list[int]:
        """The index of each required column. Case, spaces and punctuation matter only where they tell columns apart."""
        exact, loose = _indices_by(self.names), _indices_by([loosely(name) for name in self.names])
        taken = {index for name in required for index in exact.get(name, [])}
        found = [exact.get(name) or [i for i in loose.get(loosely(name), []) if i not in taken] for name in required]
        if missing := [name for name, indices in zip(required, found, strict=True) if not indices]:
            message = f"{self.source.name} has no column {listed(missing)}. Its columns are {listed(self.names, 30)}."
            if not remedy and any("," in name for name in missing):
                remedy = "Write several names in brackets, as [a,b]."
            raise InputError(f"{message} {remedy}".strip())
        for name, indices in zip(required, found, strict=True):
            if len(indices) > 1:
                numbers = " and ".join(str(index + 1) for index in indices)
                raise InputError(f"{self.source.name}: columns {numbers} are both named like {name!r}. Rename one.")
        return [indices[0] for indices in found]


def loosely(name: str) -> str:
    folded = unicodedata.normalize("NFKC", name).casefold()
    return _NOT_ALPHANUMERIC.sub("", folded) or folded.strip()


def _indices_by(keys: Sequence[str]) -> dict[str, list[int]]:
    indices: dict[str, list[int]] = {}
    for index, key in enumerate(keys):
        indices.setdefault(key, []).append(index)
    return indices
