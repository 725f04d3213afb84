"""Text with separated cells: its encoding, its separator, and its rows in batches.

Only what cannot be data is passed over: titles, blank lines and comments.
"""

import codecs
import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyheads.errors import InputError, listed
from manyheads.io.formats import open_bytes
from manyheads.io.header import HEADER_WITHIN, filled, find_header, names_held
from manyheads.io.table import Source, Table

_SEPARATORS = ",;\t| "
_SAMPLE_BYTES, _DETECTED_BYTES = 2**22, 2**16
_SAMPLE_LETTERS, _FEWEST_SAMPLE_LINES = 2**19, 5
_LONGEST_LINE = 2**24
_SAME_WIDTH = 0.8  # the share of the first rows that a separator must cut into equally many cells
BATCH_CELLS, FEWEST_BATCH_ROWS = 2**19, 256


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
