"""The one reader of rows: of any file, or in memory, with their labels, weights, groups and times.

Prediction and evaluation take them a batch at a time, and training whole.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from manyheads._utils.keys import names_in
from manyheads.data.labels import Labels, has_label, labels_for, refuse_tags_parted_by_spaces
from manyheads.errors import DataWarning, InputError, listed, warn
from manyheads.io.arrays import feature_batches, libsvm_batches, read_arrays, read_features, read_libsvm
from manyheads.io.dialect import Dialect, kind_of
from manyheads.io.formats import TABLE_FORMATS, ParseOptions, existing_file, format_of
from manyheads.io.frames import frame_table, given_columns, is_frame
from manyheads.io.layout import read_batches, without_empty_rows
from manyheads.io.spellings import unit_of
from manyheads.io.table import Column, Source, Table, distinct, empty_rows, folded, matches, text_of
from manyheads.preprocessing.inputs import Inputs
from manyheads.preprocessing.schema import Schema

# Such as 3.2024, 31012024, 2024.3, and 11.23 or 30.11.
_DATE_AS_A_NUMBER = (
    r"^(\d\d?[.,]|\d{3,4})(19|20)\d\d$|^(19|20)\d\d[.,](0?[1-9]|1[0-2])$|^(0?[1-9]|[12]\d|3[01])[.,][0-3]?\d$"
)
_AS_TIMES = "Write dates as 2024-01-31, or give numbers that rise with time."


@dataclass(frozen=True)
class Roles:
    """What is no feature. The `given` "target", "weight", "group" and "time" are each names, or the values."""

    given: dict[str, Any] = field(default_factory=dict)
    multilabel: bool = False
    ids: list[str] = field(default_factory=list)  # columns that must be there too
    # What training has settled, for other rows:
    classes: list[Any] | None = None
    tag_separator: str | None = None
    usual_separator: str | None = None
    usual: dict[str, str | None] = field(default_factory=dict)  # by their role, columns that count if they are there


@dataclass
class Rows:
    """Where labels are read, only those that have one."""

    table: Table
    array: Any = None  # the features, unless the table holds them. It still has the rows that are not `kept`.
    columns: dict[str, list[Column]] = field(default_factory=dict)  # by their role
    names: dict[str, list[str]] = field(default_factory=dict)  # of those that are the table's own
    class_names: list[Any] | None = None  # of an archive
    kept: np.ndarray | None = None
    unlabelled: np.ndarray = field(default_factory=lambda: np.arange(0))  # the lines of the others
    labels: Labels | None = None
    weight: np.ndarray | None = None
    groups: Any = None
    times: np.ndarray | None = None

    @property
    def tag_separator(self) -> str | None:
        return self.labels.separator if self.labels else None


def as_input(given: Any) -> Any:
    return existing_file(os.fspath(given)) if isinstance(given, str | os.PathLike) else given


def family_of(given: Any) -> str:
    """Whether it is a "table", an "array" or "libsvm"."""
    if not isinstance(given, Path):
        return "table" if is_frame(given) else "array"
    kind = format_of(given)
    return "table" if kind in TABLE_FORMATS else "libsvm" if kind == "libsvm" else "array"


def read_rows(
    given: dict[str, Any], roles: Roles, options: ParseOptions, inputs: Inputs | None = None
) -> Iterator[Rows]:
    """Paths or rows in memory, by what messages call them. They come in batches that suit a model with these `inputs`,
    or without any, each whole. A target of None stands for that of an archive or a LIBSVM file."""
    given = {name: _opened(one, Source(name, options), inputs) for name, one in given.items()}
    first = next(iter(given.values()))
    names = {role: names_in(one) for role, one in roles.given.items() if _are_names(one, first, roles.multilabel)}
    values = {
        role: given_columns(one, role) for role, one in roles.given.items() if role not in names and one is not None
    }
    _warn_of_another_order(roles.given, first.index if isinstance(first, Table) else None)
    count = 0
    for name, one in given.items():
        source = Source(name, options, is_typed=True)
        for rows in _batches(one, source, names, "target" in values, roles, inputs):
            rows.columns |= _some_values(values, count, len(rows.table), source)
            count += len(rows.table)
            yield _labelled(rows, roles) if roles.given else rows
    _check_counts(values, count, is_last=True)


def _opened(given: Any, source: Source, inputs: Inputs | None) -> Any:
    """A table in memory, as a `Table`."""
    if isinstance(given, Path):
        if inputs and (is_table := family_of(given) == "table") != isinstance(inputs, Schema):
            kind = "an array (npz, npy, safetensors or LIBSVM)" if is_table else "a table (CSV, Parquet or xlsx)"
            raise InputError(f"this model was trained on {kind}, and {given} is not one. Give the input in that form.")
        return given
    if isinstance(inputs, Schema):
        return inputs.table(given, source.options)
    return frame_table(given, source) if inputs is None and is_frame(given) else given


def _are_names(role: Any, given: Any, multilabel: bool) -> bool:
    """A list holds values, if it has one for each row."""
    if isinstance(role, str | int):
        return True
    if not isinstance(role, list | tuple | range | pd.Index):
        return False
    if isinstance(given, Table):
        return len(role) != len(given) and len(role) <= len(given.names)
    are_different = all(isinstance(one, str | int) for one in role) and len(set(role)) == len(role)
    return isinstance(given, Path) and are_different and (multilabel or len(role) <= 2)


def _warn_of_another_order(given: dict[str, Any], index: Any) -> None:
    for role, values in given.items() if index is not None else ():
        own = values.index if isinstance(values, pd.Series) else index
        if len(own) == len(index) and not own.equals(index) and own.isin(index).all():
            warn(DataWarning(f"{role} has the rows' index in another order, and is matched by position. Reindex it."))


def _some_values(values: dict[str, list[Column]], start: int, count: int, source: Source) -> dict[str, list[Column]]:
    _check_counts(values, start + count, is_last=False)
    rows = np.arange(start, start + count)
    return {role: [replace(column.subset(rows), source=source) for column in own] for role, own in values.items()}


def _check_counts(values: dict[str, list[Column]], rows: int, is_last: bool) -> None:
    for role, (column, *_) in values.items():
        if len(column) < rows or (is_last and len(column) > rows):
            raise InputError(f"{role} has {len(column):,} values for {rows:,} rows; give one for each row.")


def _batches(
    given: Any, source: Source, names: dict[str, list[str]], has_target: bool, roles: Roles, inputs: Any
) -> Iterator[Rows]:
    family = "table" if isinstance(given, Table) else family_of(given) if isinstance(given, Path) else "array"
    if family == "table":
        for table in _table_batches(given, source, [name for own in names.values() for name in own], roles, inputs):
            columns = {role: table.columns(own) for role, own in names.items()}
            yield Rows(table, None, columns, {role: [one.name for one in own] for role, own in columns.items()})
    elif family == "libsvm":
        if names or has_target:
            raise InputError(f"{given} is LIBSVM text, with labels of its own; leave out the target and the like.")
        yield from _libsvm_batches(given, source, roles, inputs)
    elif isinstance(given, Path):
        arrays, class_names = _named_arrays(given, names, has_target, source) if roles.given else ({}, None)
        values, count = {role: given_columns(array, role) for role, array in arrays.items()}, 0
        for array in feature_batches(given, inputs.width or 1) if inputs else [read_features(given)]:
            table = _rows_of(array, source, count)
            yield Rows(table, array, _some_values(values, count, len(table), source), class_names=class_names)
            count += len(table)
        _check_counts(values, count, is_last=True)
    elif roles.given and (names or not has_target):
        raise InputError(f"{source.name} has no columns with names; give the target, and any others, as arrays.")
    else:
        yield Rows(_rows_of(given, source, 0), given)


def _table_batches(
    given: Any, source: Source, names: list[str], roles: Roles, schema: Schema | None
) -> Iterator[Table]:
    if isinstance(given, Table):
        yield given
    elif schema is None:
        yield Table.of_batches(list(read_batches(given, names, source.options, roles.usual_separator)))
    else:
        for table in schema.read(given, source.options, [*names, *roles.ids]):
            yield table if roles.given else without_empty_rows(table, len(schema.names))


def _rows_of(array: Any, source: Source, start: int) -> Table:
    count = array.shape[0] if getattr(array, "ndim", 0) else len(array) if isinstance(array, list | tuple) else 0
    return Table.numbered(source, [], [], np.arange(start, start + count))


def _libsvm_batches(path: Path, source: Source, roles: Roles, inputs: Inputs | None) -> Iterator[Rows]:
    first_index, start = getattr(inputs, "libsvm_first_index", 1), 0
    for features, lists in libsvm_batches(path, inputs.width or 1, first_index) if inputs else [read_libsvm(path)]:
        labels, rows = pa.array(lists, pa.list_(pa.float64())), np.arange(start, start := start + len(lists))
        if not (labels.values.to_numpy() % 1).any():
            labels = labels.cast(pa.list_(pa.int64()))
        if roles.given and not roles.multilabel:
            if (wrong := (counts := np.diff(labels.offsets)) != 1).any():
                row = f"row {rows[wrong][0]} (counted from 0)"
                raise InputError(f"{path}: {row} has {counts[wrong][0]} labels; use method=multilabel.")
            labels = labels.values
        yield Rows(Table.numbered(source, [], [], rows), features, {"target": [Column(source, "label", labels, rows)]})


def _named_arrays(
    path: Path, names: dict[str, list[str]], has_target: bool, source: Source
) -> tuple[dict[str, Any], list[Any] | None]:
    """With any names of the classes. In an archive, the roles name arrays, and beside a .npy file other .npy files."""
    is_alone = format_of(path) == "npy"
    names = names if has_target or is_alone else {"target": ["target"]} | names
    if not has_target and len(names.get("target", ())) != 1:
        what = ".npy file" if is_alone else "array"
        raise InputError(f"for {path}, {source.key('target')} must name one {what} of labels, for each split.")
    if is_alone:
        return {role: read_features(existing_file(name)) for role, (name,) in names.items()}, None
    arrays = read_arrays(path, [name for (name,) in names.values()])
    classes = np.asarray(arrays.get("classes", [])).ravel()
    class_names = (classes.astype(str) if classes.dtype.kind in "SO" else classes).tolist()
    return {role: arrays[name] for role, (name,) in names.items()}, class_names or None


def _labelled(rows: Rows, roles: Roles) -> Rows:
    table, source, columns = rows.table, rows.table.source, rows.columns
    if "target" not in columns:
        names = listed(table.names, 30)
        raise InputError(
            f"name the label column with {source.key('target')}. The columns of {source.name} are {names}."
        )
    for role, name in roles.usual.items():
        if role not in columns and (usual := table.present(names_in(name))):
            columns[role] = table.columns(usual)
    for role, own in columns.items():
        if len(own) > 1 and not (role == "target" and roles.multilabel):
            remedy = ", or use method=multilabel" if role == "target" else ""
            raise InputError(f"{source.key(role)} names {len(own)} columns; name one{remedy}.")

    is_labelled = np.any([has_label(column, roles.classes) for column in columns["target"]], 0)
    is_empty = empty_rows(table) & ~is_labelled if rows.array is None else np.zeros(len(table), dtype=bool)
    if not (is_kept := ~is_empty if roles.multilabel else is_labelled).all():
        rows.kept, rows.unlabelled = np.flatnonzero(is_kept), table.lines[~is_kept & ~is_empty]
        rows.table = table.subset(rows.kept)
        rows.columns = columns = {role: [one.subset(rows.kept) for one in own] for role, own in columns.items()}
    if not len(rows.table):
        return rows

    rows.labels = labels_for(columns["target"], roles.classes or [], roles.multilabel, roles.tag_separator)
    if roles.multilabel and roles.classes is None:
        refuse_tags_parted_by_spaces(columns["target"][0], rows.labels)
    if rows.class_names:
        rows.labels = _with_class_names(rows.labels, rows.class_names, source)
    rows.weight = weights_of(columns["weight"][0], table) if "weight" in columns else None
    rows.groups = groups_of(*columns["group"]) if "group" in columns else None
    rows.times = times_of(columns["time"][0], table) if "time" in columns else None
    return rows


def _with_class_names(labels: Labels, classes: list[Any], source: Source) -> Labels:
    """Numbers in an archive's target are indices of its classes."""
    if labels.rows is not None:
        if not (labels.ordered and len(labels.names) == len(classes)):
            raise InputError(f"{source.name}: method=multilabel needs a 0 or 1 for each row and each of its classes.")
        return replace(labels, names=classes, is_numbered=False)
    if isinstance(labels.names[0], str):
        return labels
    if wrong := [name for name in labels.names if name not in range(len(classes))]:
        raise InputError(f"{source.name}: the target holds {wrong[0]:g}; give indices of its {len(classes)} classes.")
    return Labels(classes, np.array(labels.names, dtype=np.int64)[labels.indices], ordered=True)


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
