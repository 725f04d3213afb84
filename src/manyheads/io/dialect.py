"""The decimal mark of a column whose own cells do not show one."""

from functools import cached_property

import numpy as np

from manyheads.io.numbers import has_mark, readings, shown_mark
from manyheads.io.table import Column, Table

_FIRST_ROWS = 10_000  # of the other columns


class DecimalMarks:
    def __init__(self, table: Table) -> None:
        self._table = table

    def of(self, column: Column, unit: str) -> str | None:
        """By the user's word, the column's own cells, or the rest of the table. None leaves it open."""
        source = column.source
        if mark := source.options.decimal or shown_mark(column, unit):
            return mark
        if not has_mark(column):
            return None
        has_commas = has_mark(column, ",")
        if self._others == "." or (source.separator == "," and not has_commas):
            return "."
        if self._others == ",":  # which in a file of tabs may be those of lists
            return "," if source.separator in (";", None) or has_commas else None
        return None if source.separator == ";" or has_commas else "."

    @cached_property
    def _others(self) -> str | None:
        first = self._table.subset(np.arange(min(len(self._table), _FIRST_ROWS)))
        marks = [shown_mark(first.column(index)) for index in range(len(first.names))]
        return None if marks.count(".") == marks.count(",") else max(".,", key=marks.count)


def mark_by_size(column: Column, unit: str, size: float) -> str | None:
    """The two readings of 1.234 are 1,000 times apart, so at most one is of about the size that training saw."""
    read = readings(column, unit)
    for mark, values in ((".", read.by_point), (",", read.by_comma)):
        if read.is_open.any() and size / 10 < np.median(np.abs(values[read.is_open])) < size * 10:
            return mark
    return None
