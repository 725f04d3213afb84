"""Columns of cells that know where they came from, so that every complaint can name its place."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyheads.errors import InputError, listed
from manyheads.io.formats import ParseOptions

MISSING = ["", "na", "n/a", "nan", "-nan", "null", "none", "<na>", "#n/a", "#na", "?", "-", "--", "."]
LINES_PER_FILE = 2**40  # in a table that is several files, each one's lines start at a multiple of this
MIXED = pa.struct({"as text": pa.string(), "as number": pa.float64()})  # the type of numbers beside other cells
# What only parts the words of a name. A sign stays, as in CD4+ and CD4-, and so does whatever parts two digits.
_SPACING = re.compile(r"(?<!\d)[\s_]+|[\s_]+(?!\d)|[()\[\]'\":?]|(?<=\w)[-.](?=[^\W\d])")
_PADDING = " \t\r\n\0\u00a0\u3000\u200b\ufeff"
_MISSING = pa.array(MISSING)


@dataclass(frozen=True)
class Source:
    """A file or a DataFrame. In one that `is_typed`, text that looks like a number is meant as text."""

    name: str
    options: ParseOptions = field(default_factory=ParseOptions)
    unit: str = "row"
    is_typed: bool = False
    separator: str | None = None
    has_header: bool = True
    notes: tuple[str, ...] = ()
    folder: Path = Path()  # from which the paths in its cells start
    parts: tuple["Source", ...] = ()  # if it is several
    index_names: tuple[str, ...] = ()  # of the columns that are a DataFrame's index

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

    def key(self, name: str, value: Any = None) -> str:
        return self.options.key(name, value)

    def noting(self, note: str) -> "Source":
        return replace(self, notes=(*self.notes, note))


class Quantities(NamedTuple):
    """A column's cells as numbers, as dates in days from 1970, or as durations in seconds."""

    kind: str
    values: np.ndarray  # float64; NaN where a cell has none
    stray: np.ndarray  # where a cell holds something else. One that is a bound, such as <5, has its value too.
    spelling: str | None = None  # the decimal mark, or the order of day and month
    unit: str = ""

    def subset(self, rows: np.ndarray) -> "Quantities":
        return self._replace(values=self.values[rows], stray=self.stray[rows])


@dataclass(frozen=True)
class Column:
    source: Source
    name: str
    cells: Any  # a pyarrow array
    lines: np.ndarray
    is_categorical: bool = False  # by its type
    quantities: Quantities | None = None  # once the cells have been parsed, if they are any
    numbers: np.ndarray | None = None  # of a mixed column: the cells that came as numbers, and NaN for the others

    def __len__(self) -> int:
        return len(self.lines)

    def subset(self, rows: np.ndarray) -> "Column":
        return replace(
            self,
            cells=self.cells.take(rows),
            lines=self.lines[rows],
            quantities=self.quantities and self.quantities.subset(rows),
            numbers=None if self.numbers is None else self.numbers[rows],
        )

    def place(self, row: int) -> str:
        return f"{self.source.place(self.lines[row])}, column {self.name!r}"

    def complaint(self, wrong: np.ndarray, what: str) -> str:
        """About the first of the cells that are `wrong`."""
        row = int(wrong.argmax())
        return f"{self.place(row)}: {str(self.cells[row].as_py()).strip()[:60]!r} {what}"


@dataclass(frozen=True)
class Table:
    """Rows with their origin. Those of an array are a table of no columns."""

    source: Source
    names: list[str]
    cells: Sequence[Any]  # one pyarrow array for each column
    lines: np.ndarray
    rows: np.ndarray  # each one's number in its file, from 0
    index: Any = None  # a DataFrame's
    quantities: dict[int, Quantities] = field(default_factory=dict)  # by the column's place
    chosen: np.ndarray | None = None  # of the cells. They are taken column by column, so the whole is never copied.

    def __len__(self) -> int:
        return len(self.lines)

    @classmethod
    def numbered(cls, source: Source, names: list[str], cells: Sequence[Any], rows: np.ndarray) -> "Table":
        """Of a source that has no lines."""
        return cls(replace(source, is_typed=True), names, cells, rows, rows)

    @classmethod
    def of_batches(cls, batches: Sequence["Table"]) -> "Table":
        """Those of one file, as they were read."""
        cells = [pa.chunked_array(parts) for parts in zip(*(batch.cells for batch in batches), strict=True)]
        lines = np.concatenate([batch.lines for batch in batches])
        return replace(batches[0], cells=cells, lines=lines, rows=np.arange(len(lines)))

    def subset(self, rows: Any) -> "Table":
        rows = np.asarray(rows)
        return replace(
            self,
            lines=self.lines[rows],
            rows=self.rows[rows],
            index=None if self.index is None else self.index[rows],
            chosen=rows if self.chosen is None else self.chosen[rows],
        )

    def with_columns(self, columns: Sequence[Column]) -> "Table":
        """These in place of its own."""
        names = [column.name for column in columns]
        cells = [column.cells.dictionary_encode() if column.is_categorical else column.cells for column in columns]
        quantities = {place: column.quantities for place, column in enumerate(columns) if column.quantities}
        return replace(self, names=names, cells=cells, quantities=quantities, chosen=None)

    def column(self, place: int) -> Column:
        cells, quantities, numbers = self.cells[place], self.quantities.get(place), None
        if self.chosen is not None:
            cells, quantities = cells.take(self.chosen), quantities and quantities.subset(self.chosen)
        cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
        if is_categorical := isinstance(cells, pa.DictionaryArray):
            cells = cells.dictionary_decode()
        if cells.type == MIXED:
            cells, numbers = cells.field(0), cells.field(1).to_numpy(zero_copy_only=False)
        return Column(self.source, self.names[place], cells, self.lines, is_categorical, quantities, numbers)

    def columns(self, names: Sequence[str]) -> list[Column]:
        return [self.column(place) for place in self.find(names)]

    def present(self, names: Sequence[str]) -> list[str]:
        """Those of the `names` that a column is named like."""
        own = set(map(loosely, self.names)) if names else set()
        return [name for name in names if loosely(name) in own]

    def find(self, required: Sequence[str], remedy: str = "") -> list[int]:
        """The place of each required column. Case and spacing matter only where they tell columns apart."""
        exact = _places_by(self.names)
        found = [exact.get(name, []) for name in required]
        if not all(found):
            loose, taken = _places_by(list(map(loosely, self.names))), {place for own in found for place in own}
            alike = ([place for place in loose.get(loosely(name), []) if place not in taken] for name in required)
            found = [own or others for own, others in zip(found, alike, strict=True)]
        if missing := [name for name, places in zip(required, found, strict=True) if not places]:
            message = f"{self.source.name} has no column {listed(missing)}. Its columns are {listed(self.names, 30)}."
            if not remedy and any("," in name for name in missing):
                remedy = "Write several names in brackets, as [a,b]."
            raise InputError(f"{message} {remedy}".strip())
        for name, places in zip(required, found, strict=True):
            if len(places) > 1:
                numbers = " and ".join(str(place + 1) for place in places)
                raise InputError(f"{self.source.name}: columns {numbers} are both named like {name!r}. Rename one.")
        return [places[0] for places in found]


def loosely(name: str) -> str:
    folded = unicodedata.normalize("NFKC", name).casefold()
    return _SPACING.sub("", folded) or folded.strip()


def _places_by(keys: Sequence[str]) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for place, key in enumerate(keys):
        places.setdefault(key, []).append(place)
    return places


def is_text(cells: Any) -> bool:
    return pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)


def is_numeric(cells: Any) -> bool:
    return pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type)


def is_lists(cells: Any) -> bool:
    return pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type) or pa.types.is_fixed_size_list(cells.type)


def is_plain(cells: Any) -> bool:
    """Whether each cell is one value that has a reading as text."""
    return not (pa.types.is_nested(cells.type) or "binary" in str(cells.type))


def as_array(cells: Any) -> np.ndarray:
    return cells.to_numpy(zero_copy_only=False)


def matches(text: Any, pattern: str) -> np.ndarray:
    return as_array(pc.match_substring_regex(text, pattern))


def text_of(column: Column) -> Any:
    """Each cell as it was typed, without padding. Null and NaN become the empty string."""
    cells = column.cells
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    elif pa.types.is_nested(cells.type) and "binary" not in str(cells.type):
        cells = pa.array([None if cell is None else str(cell) for cell in cells.to_pylist()])
    try:
        return pc.utf8_trim(cells.cast(pa.string()).fill_null(""), _PADDING)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        remedy = f"Give images as the paths of their files, or leave it out with {column.source.key('drop')}."
        raise InputError(f"{column.source.name}: column {column.name!r} holds bytes. {remedy}") from error


def is_filled(column: Column) -> np.ndarray:
    if is_text(column.cells):
        return as_array(pc.not_equal(text_of(column), ""))
    return ~as_array(column.cells.is_null(nan_is_null=True))


def empty_rows(table: Table) -> np.ndarray:
    rows, is_empty = np.arange(len(table)), np.zeros(len(table), dtype=bool)
    for place in range(len(table.names)):
        rows = rows[~is_filled(table.subset(rows).column(place))] if len(rows) else rows
    is_empty[rows] = True
    return is_empty


def distinct(text: Any, normalise: Callable[[str], str]) -> tuple[list[str], np.ndarray]:
    """The different texts after `normalise`, and each cell's index among them."""
    encoded = text.dictionary_encode()
    index: dict[str, int] = {}
    merged = [index.setdefault(normalise(value), len(index)) for value in encoded.dictionary.to_pylist()]
    return list(index), np.array(merged, dtype=np.int64)[encoded.indices.to_numpy()]


def spellings(column: Column) -> tuple[Any, np.ndarray]:
    """The different cells, and each cell's index among them. Full-width digits and the like are made plain, and the
    ways of saying "missing" are made empty."""
    encoded = text_of(column).dictionary_encode()
    text = encoded.dictionary
    if pc.all(pc.string_is_ascii(text)).as_py() is False:
        text = pa.array([unicodedata.normalize("NFKC", value).replace("−", "-") for value in text.to_pylist()])
    return pc.if_else(pc.is_in(pc.ascii_lower(text), _MISSING), "", text), encoded.indices.to_numpy()


def caseless(text: str) -> str:
    """The same for a word and its capitals, also in German and in Turkish, whose i loses or keeps a dot."""
    return text.upper().casefold().replace("\u0307", "")


def folded(value: str) -> str:
    """One spelling for those that differ only as slips of the hand do, or as a type and its text."""
    plain = caseless(unicodedata.normalize("NFKC", value).strip(_PADDING))
    plain = re.sub(r"(?<=-\d\d) 00:00:00(\.0+)?$|(?<=:\d\d)\.0+$|(?<=\d)[.,]0$|\.$", "", plain)
    return re.sub(r"^0+(?=\d+$)", "", plain)
