"""New rows with their labels, encoded for a saved model. A file is read a batch at a time."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import torch
from torch import Tensor

from manyheads.data.classes import labels_for
from manyheads.data.labels import NO_LABEL, Labels, has_label
from manyheads.errors import InputError
from manyheads.io.arrays import feature_batches, libsvm_batches, read_arrays
from manyheads.io.cells import empty_rows, is_filled, text_of
from manyheads.io.dialect import DecimalMarks
from manyheads.io.formats import existing_file, format_of, is_table_name
from manyheads.io.frames import given_columns
from manyheads.io.table import Column, Table, loosely
from manyheads.matrix import Matrix
from manyheads.model import Model
from manyheads.pipeline.reading.kinds import check_the_kind
from manyheads.pipeline.reading.labelled import named, values_beside, weights_of
from manyheads.pipeline.reading.labelled_arrays import array_labels, classes_in, libsvm_labels
from manyheads.pipeline.reading.origins import Origins
from manyheads.pipeline.settings import EvaluateSettings
from manyheads.preprocessing.schema import Schema


class Batch(NamedTuple):
    features: Matrix
    labels: Labels
    weight: Tensor | None
    origins: Origins
    positions: np.ndarray  # of the rows, for the origins
    unlabelled: int = 0  # rows that were left out
    notes: tuple[str, ...] = ()


def labelled_batches(model: Model, settings: EvaluateSettings) -> Iterator[Batch]:
    rows = existing_file(os.fspath(settings.input)) if isinstance(settings.input, str | os.PathLike) else settings.input
    if isinstance(rows, list) and rows and all(isinstance(one, str | Path) and is_table_name(one) for one in rows):
        raise InputError(f"the data is a list of {len(rows)} files; evaluate one at a time.")
    settings = replace(settings, target=_role(settings.target, model), weight=_role(settings.weight, model))
    if isinstance(rows, Path):
        check_the_kind(rows, model)
    if isinstance(model.inputs, Schema):
        return _of_a_table(model, model.inputs, rows, settings)
    if isinstance(rows, Path):
        return (
            _of_libsvm(model, rows, settings)
            if format_of(rows) == "libsvm"
            else _of_an_array_file(model, rows, settings)
        )
    return _of_arrays(model, rows, settings)


def _role(given: Any, model: Model) -> Any:
    """A list holds values, unless it can only be the names of a table's columns."""
    given = list(given) if isinstance(given, tuple | range | pd.Index) else given
    if not isinstance(given, list):
        return given
    if not (isinstance(model.inputs, Schema) and all(isinstance(one, str) for one in given)):
        return pd.Series(given)
    labels = {loosely(str(one)) for one in model.classes}
    are_label_columns = (
        model.head.multilabel
        and len({*map(loosely, given)} & labels) == len(given)
        and len(model.inputs.layout.targets) != 1
    )
    return given if are_label_columns or (len(given) == 1 and given[0] not in model.classes) else pd.Series(given)


def _of_a_table(model: Model, schema: Schema, rows: Any, settings: EvaluateSettings) -> Iterator[Batch]:
    layout = schema.layout
    target = (layout.targets or None) if settings.target is None else settings.target
    if target is None:
        raise InputError("this model does not know the name of its label column; give it as target.")
    if isinstance(rows, Path):
        tables = layout.read(rows, settings, schema.columns, [*named(target), *named(settings.weight)])
    else:
        tables = iter([schema.table(rows)])
    index = getattr(rows, "index", None) if hasattr(rows, "columns") else None
    first_row = 0
    for features, table in schema.encode_batches(tables):
        targets = _role_columns(table, target, "target", first_row)
        is_kept = _has_labels(table, targets, model)
        kept, origins = np.flatnonzero(is_kept), Origins(starts=[-first_row], table=table, index=index)
        weight, saved = None, [name for name in named(layout.weight) if table.has(name)]
        if settings.weight is not None or saved:
            column = _role_columns(table, saved if settings.weight is None else settings.weight, "weight", first_row)[0]
            weight = weights_of(column.subset(is_kept), DecimalMarks(table).of(column, ""))
        labels = labels_for(
            [one.subset(is_kept) for one in targets], model.classes, model.head.multilabel, layout.tag_separator
        )
        unlabelled = int((~is_kept & ~empty_rows(table)).sum())
        yield Batch(
            features.subset(torch.from_numpy(kept)),
            labels,
            weight,
            origins.for_model(schema),
            kept,
            unlabelled,
            table.source.notes,
        )
        first_row += len(table)
    for name, role in (("target", target), ("weight", settings.weight)):
        if role is not None and not named(role) and len(role) != first_row:
            raise _count_error(name, len(role), first_row)


def _role_columns(table: Table, role: Any, name: str, first_row: int) -> list[Column]:
    if named(role):
        return table.columns(named(role))
    columns = given_columns(role, name)
    if name == "weight" and len(columns) > 1:
        raise InputError(f"weight has {len(columns)} columns; give one.")
    if len(columns[0]) < first_row + len(table):
        raise _count_error(name, len(columns[0]), first_row + len(table))
    return [column.subset(np.arange(first_row, first_row + len(table))) for column in columns]


def _has_labels(table: Table, targets: list[Column], model: Model) -> np.ndarray:
    if model.head.multilabel:
        return ~empty_rows(table)
    if not isinstance(model.classes[0], str):
        return ~np.isin(pc.utf8_lower(text_of(targets[0])).to_numpy(False), ["", *NO_LABEL])
    is_a_class = any(name.casefold() in NO_LABEL for name in model.classes)
    return is_filled(targets[0]) if is_a_class else has_label(targets[0])


def _of_arrays(model: Model, rows: Any, settings: EvaluateSettings) -> Iterator[Batch]:
    if settings.target is None or named(settings.target) or named(settings.weight):
        raise InputError(
            "this model reads arrays, which have no columns with names; give the labels themselves as target."
        )
    return _beside_labels(model, iter([rows]), settings.target, settings.weight, None, "the data")


def _of_an_array_file(model: Model, path: Path, settings: EvaluateSettings) -> Iterator[Batch]:
    """In an archive, the target and the weight name arrays. Beside a .npy file, they name other .npy files."""
    is_alone = format_of(path) == "npy"
    if is_alone and settings.target is None:
        raise InputError(f"for {path}, target must name a .npy file of labels.")
    roles = ["target" if settings.target is None else settings.target, settings.weight]
    names = [role for role in roles if isinstance(role, str)]
    if is_alone:
        arrays = {name: read_arrays(existing_file(name), ["features"])["features"] for name in names}
    else:
        arrays = read_arrays(path, names)
    target, weight = (arrays[role] if isinstance(role, str) else role for role in roles)
    batches = feature_batches(path, model.inputs.width or 1, 1)
    return _beside_labels(model, batches, target, weight, classes_in(arrays), str(path))


def _beside_labels(
    model: Model, batches: Iterator[Any], target: Any, weight: Any, classes: list[Any] | None, name: str
) -> Iterator[Batch]:
    count, first_row = len(given_columns(target, "target")[0]), 0
    labels = array_labels(target, model.head.multilabel, count, name, classes)
    weights = None if weight is None else weights_of(values_beside(weight, "weight", count)[0])
    for features in map(model.inputs.encode, batches):
        run = slice(first_row, first_row := first_row + len(features))
        if first_row <= count:
            own = None if weights is None else weights[run]
            yield Batch(features, labels.of_rows(run), own, Origins(starts=[-run.start]), np.arange(len(features)))
    if first_row != count:
        raise _count_error("target", count, first_row)


def _of_libsvm(model: Model, path: Path, settings: EvaluateSettings) -> Iterator[Batch]:
    if settings.target is not None or settings.weight is not None:
        raise InputError(f"{path} is LIBSVM text, with labels of its own; leave out target and weight.")
    first_row = 0
    for rows, label_lists in libsvm_batches(
        path, model.inputs.width or 1, getattr(model.inputs, "libsvm_first_index", 1)
    ):
        labels = libsvm_labels(label_lists, model.head.multilabel, path, first_row)
        yield Batch(model.inputs.encode(rows), labels, None, Origins(starts=[-first_row]), np.arange(len(label_lists)))
        first_row += len(label_lists)


def _count_error(name: str, values: int, rows: int) -> InputError:
    return InputError(f"{name} has {values:,} values for {rows:,} rows; give one for each row.")
