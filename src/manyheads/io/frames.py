"""Tables that come with types: frames in memory, Parquet, JSON Lines and spreadsheets."""

import io
import json
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineWorkbook

from manyheads.errors import InputError, cause_of
from manyheads.io.delimited import HEADER_WITHIN, batch_rows, filled, find_header, names_held
from manyheads.io.formats import open_bytes
from manyheads.io.table import MIXED, Column, Source, Table

_MOST_PARQUET_ROWS = 8192  # in a batch, since a cell may hold a long vector
_MOST_EMPTY_CELLS = 2**23


class FrameCells(Sequence[Any]):
    """A DataFrame's columns, each given to Arrow only when it is asked for, since that is slow for thousands."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame
        self._converted: dict[int, Any] = {}

    def __len__(self) -> int:
        return self.frame.shape[1]

    def __getitem__(self, place: Any) -> Any:
        if place not in self._converted:
            self._converted[place] = _arrow_cells(self.frame.iloc[:, place])
        return self._converted[place]

    @cached_property
    def are_numbers(self) -> np.ndarray:
        return np.array([isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in self.frame.dtypes], dtype=bool)


def is_frame(rows: Any) -> bool:
    if hasattr(rows, "collect_schema") or isinstance(rows, dict):  # the first is polars', lazy or not
        return True
    if isinstance(rows, list):
        return bool(rows) and isinstance(rows[0], dict)
    speaks_arrow = hasattr(rows, "__arrow_c_stream__") or hasattr(rows, "to_pandas")
    return isinstance(rows, pd.DataFrame) or (speaks_arrow and not is_column(rows))


def is_column(values: Any) -> bool:
    """Whether it is a Series of any library, or another array of one dimension."""
    return len(getattr(values, "shape", ())) == 1 or isinstance(values, pa.Array | pa.ChunkedArray)


def frame_table(rows: Any, source: Source) -> Table:
    """From a frame of any library, a dict of columns, a list of dicts, one row, or an array."""
    if isinstance(rows, pd.Series) or (isinstance(rows, dict) and not any(map(np.ndim, rows.values()))):
        rows = [dict(rows)]
    rows = rows.collect() if hasattr(rows, "collect_schema") and hasattr(rows, "collect") else rows
    if hasattr(rows, "__arrow_c_stream__") and not isinstance(rows, pd.DataFrame):
        try:
            arrow = pa.table(rows)
        except pa.ArrowException as error:
            raise InputError(f"{source.name} has a type that Arrow lacks ({cause_of(error)}). Cast it.") from error
        return _arrow_table(arrow, arrow.schema, source, 0)
    frame = rows.to_pandas() if hasattr(rows, "to_pandas") else pd.DataFrame(rows)
    index, levels = frame.index, [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(levels) if levels else frame
    names = [str(name).strip() for name in frame.columns.tolist()]
    source = replace(source, index_names=tuple(names[: len(levels)]))
    return replace(Table.numbered(source, names, FrameCells(frame), np.arange(len(frame))), index=index)


def given_columns(values: Any, name: str) -> list[Column]:
    """Labels, weights or groups that are given apart from their rows: one column, or a frame of several.
    The rows of a matrix become lists."""
    if isinstance(values, Iterator | Mapping | Set) or not np.iterable(values):
        raise InputError(f"{name} is {values!r:.60}; give a list or an array with one value for each row.")
    if isinstance(values, list | tuple | pd.Series):
        values = pd.Series(values if isinstance(values, pd.Series) else list(values)).to_frame(name)
    elif hasattr(values, "__arrow_c_stream__") and is_column(values):
        values = pa.table({name: pa.chunked_array(values)})
    elif not is_frame(values):
        values = _array_as_frame(values, name)
    table = frame_table(
        values.reset_index(drop=True) if isinstance(values, pd.DataFrame) else values, Source("the input")
    )
    return [table.column(place) for place in range(len(table.names))]


def cells_of(values: Sequence[Any]) -> Any:
    """Python's values, with None for those that are missing."""
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) < 2 or kinds == {int, float}:
        with suppress(pa.ArrowException, TypeError, OverflowError, UnicodeError):
            if not isinstance((cells := pa.array(values)).type, pa.BaseExtensionType):
                return cells
    texts = pa.array([None if value is None else str(value).encode(errors="replace") for value in values], pa.string())
    numbers = pa.array([float(value) if isinstance(value, Real) else None for value in values], pa.float64())
    return pa.StructArray.from_arrays([texts, numbers], fields=list(MIXED))


def read_parquet(path: Path, source: Source) -> Iterator[Table]:
    """A file, or a folder of them whose folders may be named column=value."""
    pa.array(pd.Series([], dtype="period[D]"))  # after which Arrow knows pandas' own types in a file
    schema = pq.ParquetDataset(path).schema if path.is_dir() else pq.read_schema(path)
    size, start = min(_MOST_PARQUET_ROWS, batch_rows(len(schema))), 0
    for batch in _parquet_batches(path, size):
        yield _arrow_table(batch, schema, source, start)
        start += len(batch)
    if not start:
        yield _arrow_table(schema.empty_table(), schema, source, 0)


def read_json_lines(path: Path, source: Source) -> Iterator[Table]:
    """Whole, since any row may bring a key that those before it lack."""
    rows = {}
    with io.TextIOWrapper(open_bytes(path), source.options.encoding or "utf-8-sig") as text:
        for number, line in enumerate(text, 1):
            with suppress(ValueError):
                rows[number] = json.loads(line)
            if line.strip() and not isinstance(rows.get(number), dict):
                raise InputError(f"{path}, line {number} is no JSON object. Give one whole object on each line.")
    table = frame_table(pd.DataFrame(rows.values(), dtype=object), replace(source, unit="line"))
    yield replace(table, lines=np.array(list(rows), dtype=np.int64), index=None)


def _parquet_batches(path: Path, size: int) -> Iterator[Any]:
    if path.is_dir():
        dataset = pq.ParquetDataset(path)
        for fragment in dataset.fragments:
            yield from fragment.to_batches(dataset.schema, batch_size=size, use_threads=False)
    else:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            yield from file.iter_batches(size, use_threads=False)


def _arrow_table(rows: Any, schema: Any, source: Source, start: int) -> Table:
    # Parquet keeps categories of numbers as plain numbers, and only pandas' own note says what they were.
    noted = schema.pandas_metadata or {}
    categorical = {one["field_name"] for one in noted.get("columns", []) if one["pandas_type"] == "categorical"}
    index_names = tuple(name.strip() for name in noted.get("index_columns", []) if isinstance(name, str))
    cells = [_plain(own, name in categorical) for name, own in zip(schema.names, rows.columns, strict=True)]
    names, numbers = [name.strip() for name in schema.names], np.arange(start, start + len(rows))
    return Table.numbered(replace(source, index_names=index_names), names, cells, numbers)


def _array_as_frame(values: Any, name: str) -> Any:
    if hasattr(values, "cpu"):
        values = (
            values.cpu().float() if values.dtype.itemsize == 2 and values.is_floating_point() else values.cpu()
        )  # NumPy has no bfloat16
    array = np.asanyarray(values.toarray() if hasattr(values, "toarray") else values)
    array = array.astype({"S": str, "e": np.float32}.get(array.dtype.char, array.dtype))
    if array.size == len(array):
        return pd.DataFrame({name: array.ravel()})
    return pa.table({name: pa.FixedSizeListArray.from_arrays(pa.array(array.ravel()), array[0].size)})


def _arrow_cells(series: pd.Series) -> Any:
    """Whatever Arrow has no plain type for, such as periods, is taken as pandas spells it."""
    with suppress(pa.ArrowException, TypeError, OverflowError, UnicodeError):
        if not _is_extension((cells := pa.array(series, from_pandas=True)).type):
            return cells
    cells = cells_of(series.astype(object).where(series.notna(), None).tolist())
    return cells.field(0).dictionary_encode() if series.dtype == "category" and cells.type == MIXED else cells


def _plain(cells: Any, is_categorical: bool) -> Any:
    """In a type that Arrow's functions take."""
    if _is_extension(cells.type):
        cells = _arrow_cells(pa.table({"": cells}).to_pandas()[""])
    if (kind := _without_views(cells.type)) != cells.type:
        cells = cells.cast(kind)
    return cells.dictionary_encode() if is_categorical else cells


def _without_views(kind: Any) -> Any:
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type))
    if hasattr(kind, "value_type") and pa.types.is_string_view(kind.value_type):
        return pa.large_list(pa.large_string())
    return pa.large_string() if pa.types.is_string_view(kind) else kind


def _is_extension(kind: Any) -> bool:
    return isinstance(kind.value_type if pa.types.is_dictionary(kind) else kind, pa.BaseExtensionType)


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
