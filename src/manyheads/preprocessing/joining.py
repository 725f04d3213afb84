"""Several tables as one. Each may order and spell its columns in its own way."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyheads.errors import InputError, listed
from manyheads.io.cells import is_plain, is_text, text_of
from manyheads.io.dates import check_order, has_year_last, shown_order, year_first
from manyheads.io.dialect import DecimalMarks
from manyheads.io.numbers import has_mark, read_numbers, readings, shown_mark, unit_of, with_a_point
from manyheads.io.table import LINES_PER_FILE, Column, Table, loosely


def joined_tables(tables: list[Table], is_needed: Callable[[str], bool], verbatim: list[str]) -> Table:
    """A column that `is_needed` must be in each. Cells of the `verbatim` columns are names, whatever they look like."""
    if len(tables) == 1:
        return tables[0]
    names, marks = _all_names(tables), [DecimalMarks(table) for table in tables]
    places = [_places(table, names, is_needed) for table in tables]
    cells = []
    for name in names:
        columns = [_column(table, name, own.get(name)) for table, own in zip(tables, places, strict=True)]
        is_verbatim = loosely(name) in map(loosely, verbatim) or not is_needed(name)
        cells.append(_joined_cells(columns, None if is_verbatim else marks))
    sources = tuple(table.source for table in tables)
    source = replace(
        sources[0],
        name=" and ".join(source.title for source in sources) if len(sources) < 4 else f"{len(sources)} files",
        is_typed=all(source.is_typed for source in sources),
        separator=sources[0].separator if len({source.separator for source in sources}) == 1 else None,
        notes=tuple(f"{source.title}: {note}" for source in sources for note in source.notes),
        parts=sources,
    )
    lines = np.concatenate([place * LINES_PER_FILE + table.lines for place, table in enumerate(tables)])
    return Table(source, names, cells, lines)


def _all_names(tables: list[Table]) -> list[str]:
    names = list(tables[0].names)
    for table in tables[1:]:
        known = set(map(loosely, names))
        names += [name for name in table.names if loosely(name) not in known]
    return names


def _places(table: Table, names: list[str], is_needed: Callable[[str], bool]) -> dict[str, int]:
    own = set(map(loosely, table.names))
    if missing := [name for name in names if loosely(name) not in own and is_needed(name)]:
        raise InputError(
            f"{table.source.name} has no column {listed(missing)}, and another of the files has. "
            f"Add it, or leave it out with {table.source.key('drop')}."
        )
    present = [name for name in names if loosely(name) in own]
    return dict(zip(present, table.find(present), strict=True))


def _column(table: Table, name: str, place: int | None) -> Column:
    return Column(table.source, name, pa.nulls(len(table)), table.lines) if place is None else table.column(place)


def _joined_cells(columns: list[Column], marks: list[DecimalMarks] | None) -> Any:
    if any(is_text(column.cells) for column in columns) or (cells := _in_one_type(columns)) is None:
        texts = [text_of(column) for column in columns] if marks is None else _in_one_spelling(columns, marks)
        cells = pa.chunked_array(_as_plain_integers(texts))
    return cells.combine_chunks().dictionary_encode() if any(one.is_categorical for one in columns) else cells


def _in_one_type(columns: list[Column]) -> Any:
    try:
        return pa.concat_tables([pa.table([one.cells], [""]) for one in columns], promote_options="permissive")[0]
    except pa.ArrowException:
        if all(is_plain(column.cells) for column in columns):
            return None
        kinds = listed([f"{column.cells.type} in {column.source.title}" for column in columns])
        raise InputError(f"column {columns[0].name!r} holds {kinds}. Make them agree.") from None


def _in_one_spelling(columns: list[Column], marks: list[DecimalMarks]) -> list[Any]:
    """Where the files differ, numbers get a decimal point and dates their year first. Otherwise they stay as they are,
    so that the schema learns that spelling."""
    texts = [text_of(column) for column in columns]
    units = [unit_of(column) for column in columns]
    if len({unit for unit in units if unit}) > 1:
        found = listed([f"{unit} in {one.source.title}" for unit, one in zip(units, columns, strict=True) if unit])
        raise InputError(f"the unit of column {columns[0].name!r} is {found}. Convert it.")
    are_alike = len({column.source.separator for column in columns}) == 1  # and one may settle what another leaves open
    decimals = [_mark(column, own, unit) for column, own, unit in zip(columns, marks, units, strict=True)]
    if not are_alike or len({*decimals} - {None}) > 1:
        texts = [_with_a_point(*own) for own in zip(columns, texts, decimals, units, strict=True)]
    orders = [shown_order(column) or column.source.options.dates for column in columns]
    if not are_alike or len({*orders} - {None}) > 1:
        texts = [_year_first(*own) for own in zip(columns, texts, orders, strict=True)]
    return texts


def _mark(column: Column, marks: DecimalMarks, unit: str) -> str | None:
    return (shown_mark(column, unit) or marks.of(column, unit)) if is_text(column.cells) else "."


def _with_a_point(column: Column, text: Any, mark: str | None, unit: str) -> Any:
    if mark is None and has_mark(column) and readings(column, unit).stray.mean() < 0.5:
        read_numbers(column, None, unit)  # which stops at a cell that has two readings
    return with_a_point(text, mark) if mark else text


def _year_first(column: Column, text: Any, order: str | None) -> Any:
    if order is None and is_text(column.cells):
        check_order(column, None)
    return year_first(text, order) if is_text(column.cells) and has_year_last(text) else text


def _as_plain_integers(texts: list[Any]) -> list[Any]:
    """Where the files spell whole numbers differently. One missing cell makes pandas write 1 as 1.0, and True is 1."""
    plain = []
    for text in texts:
        for form, spelling in ((r"^(-?\d+)[.,]0$", r"\1"), ("(?i)^true$", "1"), ("(?i)^false$", "0")):
            text = pc.replace_substring_regex(text, form, spelling)
        plain.append(text)
    before, after = (pa.chunked_array(parts).unique() for parts in (texts, plain))
    return plain if len(after) < len(before) else texts
