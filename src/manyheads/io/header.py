"""Which row names the columns. No row that could be data is taken for the header, or skipped as a title."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import median_high, mode
from typing import NamedTuple

import numpy as np

from manyheads.errors import InputError, listed
from manyheads.io.table import MISSING, Source, Table, loosely

HEADER_WITHIN = 100  # rows
_SAMPLE_ROWS, _SAMPLE_CELLS, _FEWEST_SAMPLE_ROWS = 1000, 2**18, 5
_MOST_COLUMNS = 50  # that are compared
_NUMBER = re.compile(r"[-+−(]*[$€£¥]?[-+]?[.,]?\d[\d.,:/' -]*([eE][-+]?\d+)?[ %)$€]*")

Cells = Sequence[str]


class Header(NamedTuple):
    source: Source
    line: int  # 0 if there is none
    names: list[str]
    repeatable: list[str]  # its cells, if a later row that equals them can only be the header again


def filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def extent(cells: Cells) -> int:
    """The number of cells up to the last one that is filled."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)


def names_held(rows: Sequence[Cells], required: Sequence[str]) -> list[int]:
    """For each row that may be the header, how many of the required names it holds."""
    names = {loosely(name) for name in required}
    return [len(names.intersection(map(loosely, filter(str.strip, cells)))) for cells in rows[:HEADER_WITHIN]]


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def find_header(numbered_rows: Iterable[tuple[int, Cells]], required: Sequence[str], source: Source) -> Header:
    """From the first rows of a file, each with its line."""
    lines, rows, count = [], [], 0
    for line, cells in numbered_rows:
        if filled(cells):
            lines.append(line)
            rows.append(cells)
            count += len(cells)
        if len(rows) == _SAMPLE_ROWS or (count > _SAMPLE_CELLS and len(rows) >= _FEWEST_SAMPLE_ROWS):
            break
    if not rows:
        raise InputError(f"{source.name} is empty.")
    if source.options.header is False:
        numbers = [str(place + 1) for place in range(mode(map(len, rows)))]
        return Header(replace(source, has_header=False), 0, numbers, [])
    if place := _place_of_header(rows, required, source):
        source = source.noting(f"The header is {source.unit} {lines[place]}; the title above it was skipped.")
    names = _names(rows[place], rows[place + 1 :], source)
    Table.numbered(source, names, [], np.arange(0)).find(required)  # the better complaint, before any about the rows
    return Header(source, lines[place], names, [] if all(map(is_number, rows[place])) else list(rows[place]))


def _place_of_header(rows: list[Cells], required: Sequence[str], source: Source) -> int:
    body, top = _Body(rows), rows[:HEADER_WITHIN]
    held = names_held(top, required)
    # The fullest of the rows that hold the most names. A title has few cells, and a header may lack its first.
    places = sorted((place for place, count in enumerate(held) if count == max(held)), key=lambda p: -filled(top[p]))
    wide = [place for place in places if 2 * filled(top[place]) > body.width] or places
    is_whole = max(held) == len({loosely(name) for name in required}) > 0
    if source.options.header or not is_whole:
        place = min(p for p in wide if filled(top[p]) >= filled(top[wide[0]]) - 1)
        is_certain = bool(source.options.header) or not body.could_be_data(top[place]) or not body.tells
    else:
        place = next((p for p in wide if body.is_surely_header(top[p], required)), min(wide))
        is_certain = body.is_surely_header(top[place], required)
    above = [cells for cells in top[:place] if 2 * filled(cells) > body.width and body.could_be_data(cells)]
    if above or not is_certain:
        raise InputError(
            f"{source.name} seems to have no header: {listed([cell.strip() for cell in [*above, top[place]][0]])} "
            f"could be a row of data. Give {source.key('header', False)}, which numbers the columns from 1, or "
            f"{source.key('header', True)} if that row does name them."
        )
    return place


def _names(header: Cells, below: list[Cells], source: Source) -> list[str]:
    width = median_high([extent(cells) for cells in below] or [0])
    # R's write.table gives each row a name, and that column no cell in the header.
    row_names = {cells[0] for cells in below if not re.fullmatch(r"-?\d*\.\d+", cells[0])}
    if source.separator == " " and width == len(header) + 1 and len(row_names) == len(below) > 1:
        header = ["", *header]
    named = header[: max(extent(header), width)]
    return [cell.strip() or f"column {index + 1}" for index, cell in enumerate(named)]


class _Body:
    """What the first rows of a file show of its columns: which hold numbers, and which a few repeated words."""

    def __init__(self, rows: list[Cells]) -> None:
        self.width = median_high([extent(cells) for cells in rows])
        self._rows = list({tuple(cells) for cells in rows if len(cells) >= self.width})  # so a repeated header is one
        self._counts = [self._count(index) for index in range(min(self.width, _MOST_COLUMNS))]
        self._holds_numbers = [
            2 * sum(count for cell, count in counts.items() if is_number(cell)) >= counts.total() > 1
            for counts in self._counts
        ]

    @property
    def tells(self) -> bool:
        """Whether any column can tell a name from a value."""
        return any(self._holds_numbers) or any(2 * len(counts) <= counts.total() for counts in self._counts)

    def could_be_data(self, cells: Cells) -> bool:
        """False if at least half of the cells that can be judged are out of place in their columns."""
        verdicts = []
        for cell, counts, holds_numbers in zip(cells, self._counts, self._holds_numbers, strict=False):
            if cell.strip().casefold() in MISSING:
                continue
            if holds_numbers:
                verdicts.append(is_number(cell))
            elif 2 * len(counts) <= counts.total():
                verdicts.append(counts[cell.strip()] > 1)
        return 2 * sum(verdicts) > len(verdicts) or not verdicts

    def is_surely_header(self, cells: Cells, required: Sequence[str]) -> bool:
        """A cell that equals a required name proves it only if it is a word that no other row has in that column."""
        names = {loosely(name) for name in required}
        own = [(index, cell.strip()) for index, cell in enumerate(cells) if loosely(cell) in names]
        if any(not is_number(cell) and self._count(index)[cell] <= 1 for index, cell in own):
            return True
        is_from_pandas = list(cells) == [str(index) for index in range(len(cells))] and len(cells) > 2
        return not self.could_be_data(cells) or (is_from_pandas and any("." in "".join(row) for row in self._rows))

    def _count(self, index: int) -> Counter[str]:
        cells = (row[index].strip() for row in self._rows if index < len(row))
        return Counter(cell for cell in cells if cell.casefold() not in MISSING)
