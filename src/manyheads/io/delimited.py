"""Text with separated cells: its encoding, its separator, its header, and its rows in batches.

Only what cannot be data is passed over: titles, blank lines and comments.
"""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from statistics import median_high, mode
from typing import Any, NamedTuple

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyheads.errors import InputError, listed
from manyheads.io.formats import open_bytes
from manyheads.io.table import MISSING, Source, Table, loosely

HEADER_WITHIN = 100  # rows
_SAMPLE_ROWS, _SAMPLE_CELLS, _FEWEST_SAMPLE_ROWS = 1000, 2**18, 5
_MOST_COLUMNS = 50  # that are compared
_NUMBER = re.compile(r"[-+−(]*[$€£¥]?[-+]?[.,]?\d[\d.,:/' -]*([eE][-+]?\d+)?[ %)$€]*")

Cells = Sequence[str]
_SEPARATORS = ",;\t| "
_SAMPLE_BYTES, _DETECTED_BYTES = 2**22, 2**16
_SAMPLE_LETTERS, _FEWEST_SAMPLE_LINES = 2**19, 5
_LONGEST_LINE = 2**24
_SAME_WIDTH = 0.8  # the share of the first rows that a separator must cut into equally many cells
BATCH_CELLS, FEWEST_BATCH_ROWS = 2**19, 256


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


class Rows(NamedTuple):
    cells: Any  # a pyarrow array with a list of texts for each row
    lines: np.ndarray


def batch_rows(width: int) -> int:
    return max(FEWEST_BATCH_ROWS, BATCH_CELLS // max(1, width))


def read_delimited(path: Path, source: Source, required: Sequence[str], usual: str | None) -> Iterator[Table]:
    """The `usual` separator is taken where several would do."""
    encoding = source.options.encoding or _encoding(path, source)
    if not (source.options.encoding or encoding.lower().startswith("utf")):
        source = source.noting(f"Read as {encoding}; if letters look wrong, give {source.key('encoding')}.")
    csv.field_size_limit(2 * _LONGEST_LINE)
    lines = _lines(path, encoding, source)
    top = list(islice(lines, 2 * HEADER_WITHIN))
    separator = source.options.separator or _separator(top, source, required, usual)
    size = batch_rows(max((line.count(separator) for line in top), default=0) + 1)
    source = replace(source, unit="line", separator=separator)
    batches, start = _batches(chain(top, lines), separator, size, source), 0
    if (first := next(batches, None)) is None:
        raise InputError(f"{source.name} is empty.")
    header = find_header(zip(first.lines, (cells.as_py() for cells in first.cells), strict=True), required, source)
    for rows in chain([first], batches):
        is_data = (rows.lines > header.line) & ~_repeats(rows, header.repeatable)
        table = _table(Rows(rows.cells.filter(is_data), rows.lines[is_data]), header.source, header.names, start)
        start += len(table)
        yield table


def _encoding(path: Path, source: Source) -> str:
    with open_bytes(path) as stream:
        lines = stream.read(_SAMPLE_BYTES).splitlines(keepends=True)
    telling = b"".join(line for line in lines if not line.isascii() or b"\0" in line)[:_DETECTED_BYTES]
    # chardet 5 takes UTF-8 with few accents for a legacy encoding, so it is asked only about other text.
    if b"\0" not in telling and "\ufffd" not in telling.decode(errors="replace")[:-1]:
        return "utf-8"
    if (found := chardet.detect(telling)["encoding"]) is None:
        raise InputError(f"{path} is not text. Check its extension, or give {source.key('encoding')}.")
    return found


def _lines(path: Path, encoding: str, source: Source) -> Iterator[str]:
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    with io.TextIOWrapper(open_bytes(path), codec, errors="surrogateescape") as text:
        for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1):
            if len(line) == _LONGEST_LINE:
                raise InputError(f"{path}, line {number} is past the limit of 16 MiB. Shorten its longest cell.")
            try:
                line.encode()
            except UnicodeEncodeError:
                remedy = f"Give the file's encoding, as in {source.key('encoding', 'cp1252')}."
                raise InputError(f"{path}, line {number} is not {encoding} text. {remedy}") from None
            yield line


def _separator(top: list[str], source: Source, required: Sequence[str], usual: str | None) -> str:
    """The one that brings out the required names or, failing that, the only one that cuts the rows alike."""
    count = max(_FEWEST_SAMPLE_LINES, int(np.searchsorted(np.cumsum([len(line) for line in top]), _SAMPLE_LETTERS)))
    lines, merits = [line.strip(" \n") for line in top[:count] if line.strip()], {}
    for separator in _SEPARATORS:
        rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines] or [[]]
        widths = [len(cells) for cells in rows]
        is_even = mode(widths) > 1 and widths.count(mode(widths)) >= _SAME_WIDTH * len(widths)
        held = 0 if source.options.header is False else max(names_held(rows, required))
        # Spaces also stand inside cells, so they count only where nothing else cuts the rows alike.
        merits[separator] = (held, is_even, is_even and separator != " ")
    best = [separator for separator in _SEPARATORS if merits[separator] == max(merits.values())]
    if usual in best:
        return usual
    if len(best) > 1 and merits[best[0]][1] and (required or source.options.header is False):
        raise InputError(f"{source.name} could be separated by any of {listed(best)}. Give {source.key('separator')}.")
    return best[0]


def _batches(lines: Iterator[str], separator: str, size: int, source: Source) -> Iterator[Rows]:
    first = 1
    while batch := list(islice(lines, size)):
        has_quotes = separator == " " or any('"' in line for line in batch)
        yield _parsed(batch, lines, separator, first, source) if has_quotes else _split(batch, separator, first)
        first += len(batch)


def _split(batch: list[str], separator: str, first: int) -> Rows:
    text = pc.utf8_rtrim(pa.array(batch, pa.string()), "\n")
    kept = np.flatnonzero(pc.utf8_length(text).to_numpy())
    return Rows(pc.split_pattern(text.take(kept), separator), first + kept)


def _parsed(batch: list[str], later: Iterator[str], separator: str, first: int, source: Source) -> Rows:
    """A quoted cell may run on past the batch, which then grows by those lines."""

    def lines() -> Iterator[str]:
        yield from (line.rstrip() + "\n" for line in batch) if separator == " " else batch
        for line in later:
            batch.append(line)
            yield line

    # Strict, because a quote that is never closed would otherwise swallow the rows after it.
    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
    rows, numbers, fault = [], [], None
    try:
        while (start := reader.line_num) < len(batch):
            if cells := next(reader):
                rows.append(cells)
                numbers.append(first + start)
    except csv.Error as error:
        fault = error
    is_line_by_line = fault is None and len(rows) == sum(line != "\n" for line in batch)
    if separator == "\t" and not is_line_by_line and _has_stray_quotes(batch):
        return _split(batch, separator, first)
    if fault:
        remedy = 'Close it, or double it as "".'
        raise InputError(f"{source.name}, line {first + start}: a quote is out of place ({fault}). {remedy}")
    return Rows(pa.array(rows, pa.list_(pa.string())), np.array(numbers, dtype=np.int64))


def _has_stray_quotes(batch: list[str]) -> bool:
    """TSV is often written with no quoting. Its quotes are mere text if each line that has one is a whole row."""
    tabs = mode(line.count("\t") for line in batch)
    return tabs > 0 and all(line.count("\t") == tabs for line in batch if '"' in line)


def _repeats(rows: Rows, header: list[str]) -> np.ndarray:
    """Where the header stands again, as in files that were pasted together."""
    repeats = np.zeros(len(rows.lines), dtype=bool)
    if header:
        same_start = pc.equal(pc.list_element(rows.cells, 0), header[0]).to_numpy(zero_copy_only=False)
        for row in np.flatnonzero(same_start):
            repeats[row] = rows.cells[row].as_py() == header
    return repeats


def _table(rows: Rows, source: Source, names: list[str], start: int) -> Table:
    width, starts = len(names), rows.cells.offsets.to_numpy()
    lengths, beyond = np.diff(starts), pc.list_slice(rows.cells, width)
    is_filled = pc.not_equal(pc.utf8_trim_whitespace(beyond.flatten()), "")
    too_long = pc.list_parent_indices(beyond).filter(is_filled).to_numpy()
    is_whole = lengths >= width
    columns = [rows.cells.values.take(starts[:-1][is_whole] + index) for index in range(width)]
    comment_marks = ("```",) if pc.any(pc.starts_with(columns[0], "#")).as_py() else ("```", "#")
    for row in np.union1d(np.flatnonzero(lengths < width), too_long):
        cells = rows.cells[row].as_py()
        if len(cells) > width or (filled(cells) and not cells[0].startswith(comment_marks)):
            raise InputError(
                f"{source.name}, {source.unit} {rows.lines[row]} has {len(cells)} cells, but the table has {width} "
                "columns. Put quotes around a cell that holds the separator, name every column, and remove any line "
                "that is cut short or is not data."
            )
    return Table(source, names, columns, rows.lines[is_whole], start + np.arange(is_whole.sum()))
