"""Any file as a stream of tables, and the layout of training, by which new rows are taken alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from manyheads.errors import DataWarning, InputError, listed, warn
from manyheads.io.delimited import is_number, read_delimited
from manyheads.io.formats import ParseOptions, format_of, reading
from manyheads.io.frames import FrameCells, frame_table, read_json_lines, read_parquet, read_sheet
from manyheads.io.images import LABEL, read_image_folder
from manyheads.io.table import MISSING, Source, Table, empty_rows


def read_batches(
    path: Path, required: Sequence[str], options: ParseOptions, usual_separator: str | None = None
) -> Iterator[Table]:
    """`required` are the names of columns that must be there. They help to find the header and the separator."""
    source, kind = Source(str(path), options, folder=path.parent), format_of(path)
    with reading(path, f"a {kind} file", CalamineError, pa.ArrowException):
        if kind == "delimited":
            yield from read_delimited(path, source, required, usual_separator)
        elif kind == "images":
            yield from read_image_folder(path, source)
        elif kind == "spreadsheet":
            yield from read_sheet(path, source, required)
        else:
            yield from (read_parquet if kind == "Parquet" else read_json_lines)(path, source)


@dataclass(frozen=True)
class Layout:
    """The defaults stand for a model of format 1, which kept none of this."""

    header: bool = True
    separator: str | None = None
    encoding: str | None = None  # if the user gave it
    names: list[str] = field(default_factory=list)  # of all its columns, used or not
    targets: list[str] = field(default_factory=list)
    tag_separator: str | None = None
    weight: str | None = None  # the column of row weights
    ids: list[str] = field(default_factory=list)  # the columns that tell a user which row it is
    group: str | None = None

    def table_of(self, rows: Any, features: list[str], options: ParseOptions) -> Table:
        """Rows in memory, with their columns named as in training."""
        try:
            table = frame_table(rows, Source("the input", options))
        except InputError:
            raise
        except (ValueError, TypeError) as error:
            raise InputError(f"give a DataFrame with the columns {listed(features)}, not {rows!r:.60}.") from error
        if not (len(table) or table.names):
            return frame_table(dict.fromkeys(features, ()), table.source)
        labels = table.cells.frame.columns if isinstance(table.cells, FrameCells) else table.names
        is_numbered = table.names[:1] == ["0"] and list(labels) == list(range(len(labels)))
        if not self.header:
            if is_numbered:
                return _named(table, self._orders(features))
            # Columns have been dropped or moved, and pandas counts them from 0.
            return replace(table, names=[str(one + 1) if isinstance(one, int) else str(one) for one in labels])
        if is_numbered and not (isinstance(rows, pd.DataFrame) and set(features) <= set(table.names)):
            return _named(table, [features])
        return table

    def read(self, path: Path, options: ParseOptions, kinds: dict[str, str], others: Sequence[str]) -> Iterator[Table]:
        """A file's rows in batches. `kinds` are of the features. What the options leave open is as in training."""
        required = [*kinds, *others] if self.header else []
        header = self.header if options.header is None else options.header
        settled = replace(options, header=header, encoding=options.encoding or self.encoding)
        for place, table in enumerate(read_batches(path, required, settled, self.separator)):
            source = table.source
            if source.unit == "image":
                yield replace(table, names=self._names_in_a_folder(kinds, path))
                continue
            if not source.has_header or not (self.header or source.is_typed):
                table = _named(table, self._orders(list(kinds)))
            if place == 0 and options.header is None and not source.has_header:
                _refuse_a_header(table, kinds)
            yield table

    def _names_in_a_folder(self, kinds: dict[str, str], path: Path) -> list[str]:
        if list(kinds.values()) != ["image"]:
            raise InputError(
                f"{path} holds only images, and the model reads the columns {listed([*kinds])}. Give a table."
            )
        return [*kinds, self.targets[0] if len(self.targets) == 1 else LABEL]

    def _orders(self, features: list[str]) -> list[list[str]]:
        """The columns of the training table, with or without its targets, or just the features."""
        return [self.names, [name for name in self.names if name not in self.targets], features]


def _named(table: Table, orders: list[list[str]]) -> Table:
    """By the first order that has as many columns."""
    for names in orders:
        if len(names) == len(table.names):
            return replace(table, names=names)
    counts = " or ".join(map(str, dict.fromkeys(len(names) for names in orders if names)))
    raise InputError(f"{table.source.name} has {len(table.names)} unnamed columns; give {counts}, in training's order.")


def _refuse_a_header(table: Table, kinds: dict[str, str]) -> None:
    first = dict(zip(table.names, (str(cells[0]).strip() for cells in table.cells), strict=True))
    over_numbers = [first[name] for name, kind in kinds.items() if kind == "number"]
    are_words = over_numbers and not any(is_number(cell) or cell.casefold() in MISSING for cell in over_numbers)
    count_from_zero = len(first) > 2 and list(first.values()) == [str(index) for index in range(len(first))]
    if are_words or count_from_zero:
        key = table.source.key
        raise InputError(
            f"{table.source.name} seems to start with a header, and the training file had none. "
            f"Give {key('header', True)} to pass over it, or {key('header', False)}."
        )


def without_empty_rows(table: Table, features: int) -> Table:
    """A row of empty cells may be one whose features are all missing, unless it lacks an id or a label too."""
    if table.source.is_typed or not (is_empty := empty_rows(table)).any():
        return table
    could_be_data = len(table.names) <= max(2, features)
    where = table.source.place(table.lines[is_empty.argmax()])
    fate = "predicted from missing values" if could_be_data else "skipped"
    warn(DataWarning(f"{where} has only empty cells. Such rows are {fate}."), stacklevel=2)
    return table if could_be_data else table.subset(np.flatnonzero(~is_empty))
