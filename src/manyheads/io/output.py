"""Tables out, as CSV or Parquet: written in batches, and in place only once they are whole."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from manyheads._utils.atomic import atomically
from manyheads.errors import InputError

_FORMULA = r"^\s*[=+\-@]|^[\t\r]"
_PLAIN_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


@contextmanager
def table_writer(path: Path) -> Iterator[Callable[[Any], None]]:
    """Yields a function that appends a pyarrow table. All must have the same columns."""
    if path.suffix.lower() not in (".csv", ".parquet") or path.is_dir():
        raise InputError(f"cannot write to {path}; give a file name that ends in .csv or .parquet.")
    as_csv = path.suffix.lower() == ".csv"
    writers: list[Any] = []  # the one writer, once the first table has shown the columns
    with atomically(path) as draft, ExitStack() as stack:

        def write(table: Any) -> None:
            table = _for_spreadsheets(table) if as_csv else table
            if not writers:
                writer = (pyarrow.csv.CSVWriter if as_csv else pq.ParquetWriter)(
                    stack.enter_context(draft.open("wb")), table.schema
                )
                writers.append(stack.enter_context(writer))
            writers[0].write_table(table)

        yield write


def named(names: Any, chosen: np.ndarray) -> Any:
    """A name for each class index (n,), or a list of names for each row of booleans (n, K)."""
    if chosen.ndim == 1:
        return names.take(chosen)
    starts = np.append(0, chosen.sum(1).cumsum()).astype(np.int32)
    return pa.ListArray.from_arrays(starts, names.take(chosen.nonzero()[1]))


def _for_spreadsheets(table: Any) -> Any:
    """Lists are joined with |, and text that a spreadsheet would run as a formula gets a leading apostrophe."""
    names = _inert(pa.array(table.column_names)).to_pylist()
    return pa.Table.from_arrays([_as_cells(column) for column in table.columns], names)


def _as_cells(column: Any) -> Any:
    if pa.types.is_list(column.type):
        column = pc.binary_join(column.cast(pa.list_(pa.string())), "|")
    return _inert(column) if column.type in (pa.string(), pa.large_string()) else column


def _inert(text: Any) -> Any:
    text = text.cast(pa.string())
    runs = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _PLAIN_NUMBER))
    return pc.if_else(runs, pc.binary_join_element_wise("'", text, ""), text)
