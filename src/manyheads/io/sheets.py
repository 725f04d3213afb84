"""Spreadsheets."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from python_calamine import CalamineWorkbook

from manyheads.errors import InputError
from manyheads.io.frames import cells_of
from manyheads.io.header import HEADER_WITHIN, filled, find_header, names_held
from manyheads.io.table import Source, Table

_MOST_EMPTY_CELLS = 2**23


def read_sheet(path: Path, source: Source, required: Sequence[str]) -> Iterator[Table]:
    """The first sheet that has the required columns."""
    _refuse_stray_cells(path)
    book = CalamineWorkbook.from_path(path)

    def rows(name: str, most: int | None = None) -> list[list[Any]]:
        sheet = book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False, nrows=most)
        return [[_value(cell) for cell in cells] for cells in sheet if cells]

    def merit(name: str) -> int:
        return max(names_held(list(map(_as_text, rows(name, HEADER_WITHIN))), required), default=-1)

    name = book.sheet_names[0]
    if len(book.sheet_names) > 1:
        name = max(book.sheet_names, key=merit)
        source = source.noting(f"Read the sheet {name!r}, the first of {len(book.sheet_names)} that has the columns.")
    sheet = rows(name)
    header = find_header(enumerate(map(_as_text, sheet), 1), required, source)
    repeated = sheet[header.line - 1] if header.repeatable else None
    body = {line: cells for line, cells in enumerate(sheet, 1) if line > header.line and cells != repeated}
    width = len(header.names)
    if line := next((line for line, cells in body.items() if filled(_as_text(cells[width:]))), None):
        raise InputError(
            f"{path}, row {line} has a cell past the table's {width} columns. Name its column, or empty it."
        )
    columns = [cells_of([cells[place] for cells in body.values()]) for place in range(width)]
    yield Table(header.source, header.names, columns, np.array(list(body), dtype=np.int64), np.arange(len(body)))


def _value(cell: Any) -> Any:
    """A sheet holds every number as a float."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else None if cell == "" else cell


def _as_text(cells: list[Any]) -> list[str]:
    return ["" if cell is None else str(cell) for cell in cells]


def _refuse_stray_cells(path: Path) -> None:
    """A sheet is loaded as a full rectangle, so one cell in a far corner would take gigabytes."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        for part in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
            cells = last_row = last_column = 0
            with archive.open(part) as stream:
                while content := stream.read(2**22):
                    places = re.findall(rb' r="([A-Z]{1,3})(\d+)"[^>/]*>', content)
                    cells += len(places)
                    last_row = max([last_row, *(int(row) for _, row in places[-1:])])
                    last_column = max([last_column, *map(_column_number, {column for column, _ in places})])
            if last_row * last_column > max(_MOST_EMPTY_CELLS, 20 * cells):
                raise InputError(
                    f"{path} has a sheet of {last_row:,} rows and {last_column:,} columns, with only {cells:,} cells "
                    "filled. Delete the stray cells far from the table, or save the table as CSV."
                )


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))
