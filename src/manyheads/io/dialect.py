"""How one file spells its numbers and dates, and the parsing of its columns in that spelling."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyheads.errors import InputError, listed
from manyheads.io.spellings import (
    DAY_FIRST,
    MONTH_FIRST,
    check_one_unit,
    check_order,
    clear_point,
    has_mark,
    plain_values,
    read_dates,
    read_durations,
    readings,
    shown_mark,
    shown_order,
    unit_of,
)
from manyheads.io.table import (
    LINES_PER_FILE,
    Column,
    Quantities,
    Table,
    as_array,
    is_numeric,
    is_plain,
    is_text,
    loosely,
    matches,
    spellings,
    text_of,
)

_FIRST_ROWS = 10_000  # of the other columns
_SAMPLE = 1000  # different cells


class Dialect:
    """What the user has said comes first, then what a column's own cells show, then the `usual` spelling of a column of
    that name, and last the rest of the file. Where all those leave a cell open, it stops.

    The `table` is the file's first batch. A spelling that one batch has settled holds for those after it.
    """

    def __init__(self, table: Table, usual: dict[str, str | None] | None = None) -> None:
        self._table, self._usual = table, usual or {}
        self._settled: dict[str, str | None] = {}

    def parse(self, column: Column, kind: str, unit: str | None = None) -> Quantities:
        """The `unit` is that of training, and by default the column's own."""
        if kind == "number":
            return self._numbers(column, unit_of(column) if unit is None else unit)
        if kind == "duration":
            return read_durations(column)
        order = self._settled.get(column.name) or shown_order(column, self._usual.get(loosely(column.name)))
        self._settled[column.name] = order
        check_order(column, order)
        return read_dates(column, order)

    def _numbers(self, column: Column, unit: str) -> Quantities:
        values, mark = plain_values(column.cells), None
        if values is not None and has_mark(column):
            mark = self._mark(column, clear_point(column))
            values = values if mark == "." else None
        if values is not None:
            stray = np.isinf(values)
        else:
            check_one_unit(column)
            read, key = readings(column, unit), column.source.key
            mark = self._mark(column, read.shown_mark) if read.shown_mark or read.is_open.any() else None
            is_doubtful = mark is None or read.shown_mark not in (None, mark)
            if read.is_open.any() and is_doubtful and not column.source.options.decimal:
                remedy = f"Give the decimal mark: {key('decimal', '.')} or {key('decimal', ',')}"
                what = f"could have a decimal mark or a thousands separator. {remedy}"
                raise InputError(column.complaint(read.is_open, what))
            values = read.by_comma if mark == "," else read.by_point
            stray = read.stray | np.isinf(values)
        if mark:
            self._settled[column.name] = mark
        values = np.where(np.isinf(values), np.nan, values) if stray.any() else values
        return Quantities("number", values, stray, mark, unit)

    def _mark(self, column: Column, shown: str | None) -> str | None:
        source, usual = column.source, self._usual.get(loosely(column.name))
        if mark := source.options.decimal or self._settled.get(column.name) or shown or usual:
            return mark
        has_commas = has_mark(column, ",")
        if (source.separator == "," and not has_commas) or self._mark_of_the_others == ".":
            return "."
        if self._mark_of_the_others == ",":  # which in a file of tabs may be those of lists
            return "," if source.separator in (";", None) or has_commas else None
        return None if source.separator == ";" or has_commas else "."

    @cached_property
    def _mark_of_the_others(self) -> str | None:
        first = self._table.subset(np.arange(min(len(self._table), _FIRST_ROWS)))
        marks = [shown_mark(first.column(place)) for place in range(len(first.names))]
        return None if marks.count(".") == marks.count(",") else max(".,", key=marks.count)


def kind_of(column: Column) -> str | None:
    """The kind of quantity that most cells hold, or most of the different ones. Stray cells cannot outvote both."""
    cells = column.cells
    if column.is_categorical or not is_plain(cells) or cells.null_count == len(cells):
        return None
    if (first := plain_values(cells[:_SAMPLE])) is not None and not np.isnan(first).all():
        return "number"
    if pa.types.is_temporal(cells.type):
        return "duration" if pa.types.is_duration(cells.type) else "date"
    text, indices = spellings(column)
    counts = np.bincount(indices) * as_array(pc.not_equal(text, ""))
    commonest = np.argsort(-counts, kind="stable")[: min(_SAMPLE, np.count_nonzero(counts))]
    sample, counts = Column(column.source, column.name, text.take(commonest), commonest), counts[commonest]
    if not matches(sample.cells, r"(?i)\d|^(true|false)$").any():
        return None

    def is_most(values: np.ndarray) -> bool:
        is_read = ~np.isnan(values)
        return bool(is_read.mean() > 0.5 or 2 * counts[is_read].sum() > counts.sum())

    if is_most(np.where(matches(sample.cells, " days?\\b"), read_durations(sample).values, np.nan)):
        return "duration"
    if is_most(readings(sample, unit_of(column)).by_point):
        return "number"
    by_order = [read_dates(sample, order).values for order in (DAY_FIRST, MONTH_FIRST)]
    return "date" if is_most(np.fmax(*by_order)) else None


def parse_tables(tables: Sequence[Table], names: list[str], verbatim: set[str]) -> Table:
    """These columns of all `tables`, end to end, each file's parsed in its own dialect. The `verbatim` stay text.

    The tables are of no further use, since the text that has been parsed is let go.
    """
    remedy = f"Another of the files has it. Add it, or leave it out with {tables[0].source.key('drop')}."
    places = [table.find(names, remedy) for table in tables]
    dialects = [Dialect(table, _shown_by_alike_files(table, tables)) for table in tables]
    whole, columns = end_to_end(tables), []
    for name, *own_places in zip(names, *places, strict=True):
        parts = [table.column(place) for table, place in zip(tables, own_places, strict=True)]
        if name not in verbatim and (kind := next(filter(None, map(kind_of, parts)), None)):
            parts = [_parsed(part, dialect.parse(part, kind)) for part, dialect in zip(parts, dialects, strict=True)]
            _let_go(tables, own_places)
        columns.append(parts[0] if len(parts) == 1 else _joined(parts, whole))
    return whole.with_columns(columns)


def _parsed(column: Column, quantities: Quantities) -> Column:
    """The text of plain decimals is let go, since it tells nothing more."""
    is_spent = quantities.spelling == "." and not quantities.unit and not quantities.stray.any()
    cells = pa.array(quantities.values) if is_spent else column.cells
    return replace(column, cells=cells, quantities=quantities)


def _let_go(tables: Sequence[Table], places: list[int]) -> None:
    """Of a file's text, all but the first rows, which may yet have to show its dialect."""
    for table, place in zip(tables, places, strict=True):
        if isinstance(table.cells, list) and len(table) > _FIRST_ROWS:
            table.cells[place] = table.cells[place][: table.rows[_FIRST_ROWS]]


def _shown_by_alike_files(table: Table, tables: Sequence[Table]) -> dict[str, str | None]:
    others = [one for one in tables if one is not table and one.source.separator == table.source.separator]
    columns = (other.column(place) for other in others for place in range(len(other.names)))
    shown = ((one.name, shown_mark(one) or shown_order(one)) for one in columns if is_text(one.cells))
    return {loosely(name): spelling for name, spelling in shown if spelling}


def end_to_end(tables: Sequence[Table]) -> Table:
    """Their rows, without the columns."""
    if len(tables) == 1:
        return tables[0]
    sources, indices = tuple(table.source for table in tables), [table.index for table in tables]
    source = replace(
        sources[0],
        name=" and ".join(source.title for source in sources) if len(sources) < 4 else f"{len(sources)} files",
        separator=sources[0].separator if len({source.separator for source in sources}) == 1 else None,
        parts=sources,
    )
    lines = np.concatenate([place * LINES_PER_FILE + table.lines for place, table in enumerate(tables)])
    index = None if any(one is None for one in indices) else indices[0].append(indices[1:])
    return Table(source, [], [], lines, np.concatenate([table.rows for table in tables]), index)


def _joined(parts: list[Column], whole: Table) -> Column:
    first, kinds = parts[0], {part.cells.type for part in parts}
    are_alike = len(kinds) == 1 or all(is_numeric(part.cells) for part in parts)
    cells = [pa.table({"": part.cells if are_alike else text_of(part)}) for part in parts]
    joined = replace(
        first, source=whole.source, cells=pa.concat_tables(cells, promote_options="permissive")[0], lines=whole.lines
    )
    if not first.quantities:
        return joined
    _, values, strays, spelled, units = zip(*(part.quantities or () for part in parts), strict=True)
    if len({*units} - {""}) > 1 or ("%" in units and "" in units):
        found = listed([f"{unit or 'none'} in {part.source.title}" for unit, part in zip(units, parts, strict=True)])
        raise InputError(f"the unit of column {first.name!r} is {found}. Convert it.")
    spelling = next(filter(None, spelled), None) if len({*spelled} - {None}) == 1 else None
    quantities = Quantities(first.quantities.kind, np.concatenate(values), np.concatenate(strays), spelling, max(units))
    return replace(joined, quantities=quantities)
