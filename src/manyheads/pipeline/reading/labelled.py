"""One training, validation or test table, parted into features, labels, weights and groups."""

import re
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyheads.data.labels import Labels, class_labels, has_label
from manyheads.data.tags import tag_labels
from manyheads.errors import DataWarning, InputError, listed
from manyheads.io.cells import distinct, empty_rows, text_of
from manyheads.io.dialect import DecimalMarks
from manyheads.io.frames import given_columns
from manyheads.io.header import is_number
from manyheads.io.numbers import read_numbers
from manyheads.io.table import Column, Table, loosely
from manyheads.pipeline.reading.times import times_of
from manyheads.pipeline.settings import names_in
from manyheads.preprocessing.columns import Number
from manyheads.preprocessing.inference import is_ordered
from manyheads.preprocessing.schema import Schema

_TOTAL = re.compile(r"(?i)((grand )?totals?|average|mean|sum|summe|gesamt|celkem|итого|合计|合計|总计):?")
_EDGE_ROWS = 3
_MANY_CLASSES, _FEWEST_ROWS_TO_JUDGE = 20, 100


@dataclass(frozen=True)
class Roles:
    """What is not a feature. Each is a name, a list of names, or an array of the values themselves."""

    multilabel: bool
    target: Any
    weight: Any = None
    group: Any = None
    time: Any = None
    tag_separator: str | None = None

    @property
    def given(self) -> list[Any]:
        return [role for role in (self.target, self.weight, self.group, self.time) if role is not None]

    @property
    def names(self) -> list[str]:
        return [name for role in self.given for name in named(role)]


@dataclass
class Labelled:
    features: Any
    labels: Labels
    notes: list[str] = field(default_factory=list)
    weight: Tensor | None = None
    groups: Tensor | None = None
    origin: Tensor | None = None
    times: Tensor | None = None


def named(role: Any) -> list[str]:
    return names_in(role) if isinstance(role, str | int | list | tuple) else []


def labelled_table(table: Table, roles: Roles, categorical: list[str], is_training: bool) -> Labelled:
    source, all_rows = table.source, len(table)
    if roles.target is None:
        key = source.key("target")
        raise InputError(
            f"name the label column with {key}. The columns of {source.name} are {listed(table.names, 30)}."
        )
    notes = [f"Read {all_rows:,} rows and {len(table.names):,} columns from {source.title}.", *source.notes]
    targets = _columns(table, roles.target, "target")
    if len(targets) > 1 and not roles.multilabel:
        raise InputError(f"{source.key('target')} names {len(targets)} columns; name one, or use method=multilabel.")

    is_labelled = np.any([has_label(column) for column in targets], 0)
    is_empty = empty_rows(table) & ~is_labelled
    is_kept = ~is_empty if roles.multilabel else is_labelled
    if (unlabelled := ~is_kept & ~is_empty).any():
        line = table.lines[unlabelled.argmax()]
        first = source.place(line) if source.parts else f"{source.unit} {line}"
        notes.append(f"Left out {unlabelled.sum():,} rows that have no label, the first at {first}.")
    if not is_kept.any():
        raise InputError(f"{source.name} has no rows with a label in column {targets[0].name!r}.")

    def kept(role: Any, name: str) -> list[Column]:
        return [column.subset(is_kept) for column in _columns(table, role, name)]

    targets = kept(roles.target, "target")
    labels = tag_labels(targets, roles.tag_separator) if roles.multilabel else class_labels(targets[0])
    rows = table if is_kept.all() else table.subset(np.flatnonzero(is_kept))
    if not roles.multilabel:
        _refuse_rows_that_are_no_data(rows, labels)
        if is_training and not targets[0].is_categorical and loosely(targets[0].name) not in map(loosely, categorical):
            _refuse_a_measurement(targets[0], labels)
    file = Labelled(rows, labels, notes, origin=torch.from_numpy(np.flatnonzero(is_kept)))
    if roles.weight is not None:
        (column,) = kept(roles.weight, "weight")
        file.weight = weights_of(column, DecimalMarks(table).of(column, ""))
    if roles.group is not None:
        file.groups = groups_of(*kept(roles.group, "group"))
    if roles.time is not None:
        file.times = times_of(kept(roles.time, "time")[0], DecimalMarks(table))
    return file


def weights_of(column: Column, mark: str | None = None) -> Tensor:
    values = read_numbers(column, mark).values
    if (wrong := ~(values >= 0)).any():
        raise InputError(column.complaint(wrong, "is not a weight; give a number that is 0 or more."))
    return torch.from_numpy(values)


def groups_of(column: Column) -> Tensor:
    names, groups = distinct(text_of(column), str)
    alone = groups == names.index("") if "" in names else False  # rows with no group belong to none
    return torch.from_numpy(np.where(alone, len(names) + np.arange(len(groups)), groups))


def values_beside(role: Any, name: str, rows: int) -> list[Column]:
    columns = given_columns(role, name)
    if len(columns[0]) != rows:
        raise InputError(f"{name} has {len(columns[0]):,} values for {rows:,} rows; give one for each row.")
    return columns


def warn_of_a_sorted_file(table: Table, labels: Labels, schema: Schema) -> None:
    """If the rows are in the order of their labels, a number that only rises or falls gives the label away."""
    is_sorted = labels.rows is None and 0 < np.count_nonzero(np.diff(labels.indices)) < len(labels.names)
    if not is_sorted or len(table) < max(_MANY_CLASSES, 5 * len(labels.names)):
        return
    leaks, marks = [], DecimalMarks(table)
    for encoder, column in zip(schema.columns, map(table.column, table.find(schema.names)), strict=True):
        if isinstance(encoder, Number):
            leaks += [column.name] if is_ordered(encoder.for_file(column, marks, True).parse(column).values) else []
    if leaks:
        warnings.warn(
            f"the rows are sorted by their label, and {listed(leaks)} runs in the same order. If it is an id or a "
            f"counter, that is a leak, and the figures are too good; leave it out with {table.source.key('drop')}.",
            DataWarning,
            stacklevel=2,
        )


def _columns(table: Table, role: Any, name: str) -> list[Column]:
    return table.columns(named(role)) if named(role) else values_beside(role, name, len(table))


def _refuse_rows_that_are_no_data(table: Table, labels: Labels) -> None:
    """A row of units, names or totals cannot be told from data for sure, so it is not dropped. But it must not become
    a class either."""
    is_alone = np.bincount(labels.indices)[labels.indices] == 1
    edges = np.flatnonzero(is_alone)
    if not table.source.has_lines or table.source.is_typed or len(table) < _MANY_CLASSES or len(edges) > 2 * _EDGE_ROWS:
        return
    for row in edges[(edges < _EDGE_ROWS) | (edges >= len(table) - _EDGE_ROWS)]:
        pair = table.subset(np.array([row, len(table) // 2]))
        cells = [text_of(pair.column(index)).to_pylist() for index in range(len(table.names))]
        over_numbers = [own for own, usual in cells if is_number(usual)]
        are_words = any(over_numbers) and not any(map(is_number, over_numbers))
        if are_words or any(_TOTAL.fullmatch(own) for own, _ in cells):
            raise InputError(
                f"{table.source.place(pair.column(0).lines[0])} seems to give "
                f"{'units or names' if are_words else 'totals'}, and its label {labels.names[labels.indices[row]]!r} "
                "stands in no other row. Leave the file one header row at most, and otherwise only data."
            )


def _refuse_a_measurement(column: Column, labels: Labels) -> None:
    classes, alone = len(labels.names), int((np.bincount(labels.indices) == 1).sum())
    if classes <= _MANY_CLASSES:
        return
    are_numbers = all(is_number(str(name)) for name in labels.names)
    have_fractions = are_numbers and any(re.fullmatch(r"-?\d+[.,]\d*[1-9]\d*", str(name)) for name in labels.names)
    is_scattered = (
        alone >= classes / 4 if are_numbers else len(column) >= _FEWEST_ROWS_TO_JUDGE and classes > 0.9 * len(column)
    )
    if have_fractions or is_scattered:
        raise InputError(
            f"{column.source.name}: column {column.name!r} has {classes:,} different values in {len(column):,} rows, "
            f"like an identifier or a measurement, so it is not a column of classes. Name one with "
            f"{column.source.key('target')} or, if these are classes, list it in {column.source.key('categorical')}."
        )
