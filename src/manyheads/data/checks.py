"""What a training table must not hold, since a model would learn it without a word."""

import re

import numpy as np

from manyheads.data.labels import Labels
from manyheads.errors import DataWarning, InputError, listed, warn
from manyheads.io.cells import is_plain, text_of
from manyheads.io.header import is_number
from manyheads.io.table import Column, Table
from manyheads.preprocessing.inference import is_ordered

_TOTAL = re.compile(r"(?i)((grand )?totals?|average|mean|sum|summe|gesamt|celkem|итого|合计|合計|总计):?")
_EDGE_ROWS = 3
_MANY_CLASSES, _FEWEST_ROWS_TO_JUDGE = 20, 100


def refuse_rows_that_are_no_data(table: Table, labels: Labels) -> None:
    """A row of units, names or totals cannot be told from data for sure, so it is not dropped. But it must not become
    a class either."""
    alone = np.flatnonzero(np.bincount(labels.indices)[labels.indices] == 1)
    if not table.source.has_lines or table.source.is_typed or len(table) < _MANY_CLASSES or len(alone) > 2 * _EDGE_ROWS:
        return
    for row in alone[(alone < _EDGE_ROWS) | (alone >= len(table) - _EDGE_ROWS)]:
        pair = table.subset(np.array([row, len(table) // 2]))
        columns = map(pair.column, range(len(table.names)))
        cells = [text_of(column).to_pylist() for column in columns if is_plain(column.cells)]
        over_numbers = [own for own, usual in cells if is_number(usual)]
        are_words = any(over_numbers) and not any(map(is_number, over_numbers))
        if are_words or any(_TOTAL.fullmatch(own) for own, _ in cells):
            raise InputError(
                f"{table.source.place(pair.lines[0])} seems to give {'units or names' if are_words else 'totals'}, and "
                f"its label {labels.names[labels.indices[row]]!r} stands in no other row. Leave the file one header "
                "row at most, and otherwise only data."
            )


def refuse_a_measurement(column: Column, labels: Labels, is_of_a_table: bool) -> None:
    classes, alone = len(labels.names), int((np.bincount(labels.indices) == 1).sum())
    if classes <= _MANY_CLASSES:
        return
    are_numbers = all(is_number(str(name)) for name in labels.names)
    have_fractions = are_numbers and any(re.fullmatch(r"-?\d+[.,]\d*[1-9]\d*", str(name)) for name in labels.names)
    is_scattered = (
        alone >= classes / 4 if are_numbers else len(column) >= _FEWEST_ROWS_TO_JUDGE and classes > 0.9 * len(column)
    )
    if have_fractions or (is_scattered and is_of_a_table):
        key = column.source.key
        remedy = f"list it in {key('categorical')}" if is_of_a_table else "give them as text"
        raise InputError(
            f"{column.source.name}: column {column.name!r} has {classes:,} different values in {len(column):,} rows, "
            f"like an identifier or a measurement, so it is not a column of classes. Name one with {key('target')} "
            f"or, if these are classes, {remedy}."
        )


def warn_of_a_sorted_file(table: Table, target: np.ndarray, used: list[str]) -> None:
    """If the rows are in the order of their classes, a number that only rises or falls gives the class away."""
    classes = len(np.unique(target))
    if not 0 < np.count_nonzero(np.diff(target)) < classes or len(table) < max(_MANY_CLASSES, 5 * classes):
        return
    if leaks := [one.name for one in table.columns(used) if one.quantities and is_ordered(one.quantities.values)]:
        warn(
            DataWarning(
                f"the rows are sorted by their label, and {listed(leaks)} runs in the same order. If it is an id or a "
                f"counter, that is a leak, and the figures are too good; leave it out with {table.source.key('drop')}."
            )
        )
