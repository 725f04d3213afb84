"""The weight, the group and the time of each row."""

from typing import Any

import numpy as np
import pyarrow as pa

from manyheads.errors import InputError
from manyheads.io.cells import distinct, folded, matches, text_of
from manyheads.io.dialect import Dialect, kind_of
from manyheads.io.numbers import unit_of
from manyheads.io.table import Column, Table

# Such as 3.2024, 31012024, 2024.3, and 11.23 or 30.11.
_DATE_AS_A_NUMBER = (
    r"^(\d\d?[.,]|\d{3,4})(19|20)\d\d$|^(19|20)\d\d[.,](0?[1-9]|1[0-2])$|^(0?[1-9]|[12]\d|3[01])[.,][0-3]?\d$"
)
_AS_TIMES = "Write dates as 2024-01-31, or give numbers that rise with time."


def weights_of(column: Column, table: Table) -> np.ndarray:
    _, values, stray, *_ = Dialect(table).parse(column, "number", unit_of(column))
    if (wrong := ~(values >= 0) | stray).any():
        raise InputError(column.complaint(wrong, "is not a weight; give a number that is 0 or more."))
    return values.copy()


def groups_of(column: Column) -> Any:
    """Their names, spelled alike in every file. Null stands for a row that belongs to none."""
    names, indices = distinct(text_of(column), folded)
    return pa.array([name or None for name in names], pa.string()).take(indices)


def times_of(column: Column, table: Table) -> np.ndarray:
    if (kind := kind_of(column)) is None:
        raise InputError(f"{column.source.name}: column {column.name!r} gives no order in time. {_AS_TIMES}")
    times = Dialect(table).parse(column, kind).values
    # Whole numbers that are spelled 1.0, 2.0 and so on are only a count.
    has_parts = kind == "number" and ((times % 1).any() or times.max() > 10_000)
    if has_parts and (are_dates := matches(text_of(column), _DATE_AS_A_NUMBER)).all():
        raise InputError(
            column.complaint(are_dates, f"seems to be a date that is not in order as a number. {_AS_TIMES}")
        )
    if (missing := np.isnan(times)).any():
        raise InputError(column.complaint(missing, "is no time, so the row has no place in a split. Mend or drop it."))
    return times
