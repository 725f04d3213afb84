"""Arrays and LIBSVM text, parted into features, labels, weights and groups."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from manyheads.data.labels import Labels, class_labels
from manyheads.data.tags import tag_labels
from manyheads.errors import InputError, listed
from manyheads.io.arrays import from_first_index, read_arrays, read_libsvm
from manyheads.io.cells import is_filled
from manyheads.io.dialect import DecimalMarks
from manyheads.io.formats import existing_file, format_of
from manyheads.io.table import Table
from manyheads.matrix import Matrix, as_tensor, stacked
from manyheads.pipeline.reading.labelled import Labelled, Roles, groups_of, named, values_beside, weights_of
from manyheads.pipeline.reading.times import times_of
from manyheads.preprocessing.inputs import ArrayInputs


def labelled_arrays(features: Any, roles: Roles, name: str, classes: list[Any] | None = None) -> Labelled:
    """The roles hold values. If the `classes` are given, the target holds their indices."""
    table = as_tensor(features, f"{name}: features")
    if table.ndim < 2 or not table.numel():
        raise InputError(f"{name}: features have shape {tuple(table.shape)}; give one row of numbers for each target.")
    if roles.target is None or roles.names:
        raise InputError(
            f"{name} has no columns with names; give the target, and any weight, group or time, as arrays."
        )
    if table.ndim > 2:
        matrix = replace(Matrix.of(table.flatten(1)), row_shape=tuple(table.shape[1:]))
    else:
        matrix = Matrix.of(table)
    matrix.check_finite(name)
    file = Labelled(
        matrix, array_labels(roles.target, roles.multilabel, len(matrix), name, classes), [_read(matrix, name)]
    )
    if roles.weight is not None:
        file.weight = weights_of(values_beside(roles.weight, "weight", len(matrix))[0])
    if roles.group is not None:
        file.groups = groups_of(values_beside(roles.group, "group", len(matrix))[0])
    if roles.time is not None:
        (column,) = values_beside(roles.time, "time", len(matrix))
        file.times = times_of(column, DecimalMarks(Table(column.source, [], [], column.lines)))
    return file


def labelled_array_file(path: Path, roles: Roles) -> Labelled:
    """In an archive, the roles name arrays. Beside a .npy file, they name other .npy files."""
    is_alone = format_of(path) == "npy"
    if len(named(roles.target)) > 1 or (is_alone and roles.target is None):
        what = ".npy file" if is_alone else "array"
        raise InputError(
            f"for {path}, data.target must name one {what} of labels, as must data.val_target and data.test_target."
        )
    roles = replace(roles, target="target") if roles.target is None else roles
    arrays = read_arrays(path, ["features", *roles.names])
    if is_alone:
        arrays |= {name: read_arrays(existing_file(name), ["features"])["features"] for name in roles.names}
    given = {
        role: arrays[names[0]]
        for role in ("target", "weight", "group", "time")
        if (names := named(getattr(roles, role)))
    }
    return labelled_arrays(arrays["features"], replace(roles, **given), str(path), classes_in(arrays))


def classes_in(arrays: dict[str, Any]) -> list[Any] | None:
    if "classes" not in arrays:
        return None
    classes = np.asarray(arrays["classes"]).ravel()
    return (classes.astype(str) if classes.dtype.kind in "SO" else classes).tolist()


def labelled_libsvm(
    given: dict[str, dict[str, Path]], roles: Roles
) -> tuple[dict[str, dict[str, Labelled]], ArrayInputs]:
    """Features count from 1 unless an index 0 appears. The training files alone settle how many there are."""
    if roles.given:
        raise InputError(
            f"{next(iter(given['train']))} is LIBSVM text, with labels of its own; "
            "leave out data.target, weight, group and time."
        )
    read = {path: read_libsvm(path) for paths in given.values() for path in paths.values()}
    first_index = int(not any((features.indices == 0).any() for features, _ in read.values()))
    inputs = ArrayInputs(max(read[path][0].shape[1] for path in given["train"].values()) - first_index, first_index)

    def labelled(path: Path) -> Labelled:
        features, label_lists = read[path]
        if not label_lists or not inputs.width:
            raise InputError(f"{path} has no rows, or no features.")
        matrix = Matrix.of(from_first_index(features, first_index, inputs.width, path))
        matrix.check_finite(str(path))
        return Labelled(matrix, libsvm_labels(label_lists, roles.multilabel, path), [_read(matrix, str(path))])

    return {split: {name: labelled(path) for name, path in paths.items()} for split, paths in given.items()}, inputs


def libsvm_labels(label_lists: Any, multilabel: bool, path: Path, first_row: int = 0) -> Labels:
    counts = np.array([len(labels) for labels in label_lists], dtype=np.int64)
    if not multilabel and (counts != 1).any():
        row = int((counts != 1).argmax())
        raise InputError(
            f"{path}: row {first_row + row} (counted from 0) has {counts[row]} labels; use method=multilabel."
        )
    values, indices = np.unique([label for labels in label_lists for label in labels], return_inverse=True)
    names = (values if (values % 1).any() else values.astype(np.int64)).tolist()
    return Labels(names, indices, np.arange(len(counts)).repeat(counts) if multilabel else None)


def joined_arrays(files: dict[str, Labelled]) -> Labelled:
    parts = list(files.values())
    if len(parts) == 1:
        return parts[0]
    names = list(dict.fromkeys(name for part in parts for name in part.labels.names))
    if len(set(map(type, names))) > 1:
        found = "; ".join(f"{name} has {listed(part.labels.names, 4)}" for name, part in files.items())
        raise InputError(f"the labels differ in type: {found}. Make them agree.")
    if parts[0].groups is not None:
        raise InputError("data.group cannot match the groups of several array files; join them into one.")
    place = {name: index for index, name in enumerate(names)}
    starts = np.cumsum([0, *(len(one.features) for one in parts)])
    indices = [
        np.array([place[name] for name in one.labels.names], dtype=np.int64)[one.labels.indices] for one in parts
    ]
    rows = [one.labels.rows + start for one, start in zip(parts, starts, strict=False) if one.labels.rows is not None]
    labels = Labels(names, np.concatenate(indices), np.concatenate(rows) if rows else None, parts[0].labels.ordered)
    joined = Labelled(stacked([one.features for one in parts]), labels, [note for one in parts for note in one.notes])
    for role in ("weight", "times"):
        if getattr(parts[0], role) is not None:
            setattr(joined, role, torch.cat([getattr(one, role) for one in parts]))
    return joined


def array_labels(target: Any, multilabel: bool, rows: int, name: str, classes: list[Any] | None) -> Labels:
    columns = values_beside(target, f"{name}: target", rows)
    shape: tuple[int, ...] = getattr(target, "shape", (rows,))
    if multilabel:
        labels = tag_labels(columns)
        is_zero_or_one = labels.ordered and (not classes or len(classes) == len(labels.names))
        if (len(shape) == 2 or classes) and not is_zero_or_one:
            raise InputError(
                f"{name}: method=multilabel needs a 0 or 1 for each row and label; the target is {tuple(shape)}."
            )
        return replace(labels, names=classes, is_numbered=False) if classes else labels
    if len(shape) > 1 and shape[1] > 1:
        raise InputError(
            f"{name}: the target has shape {tuple(shape)}; give one class a row, or use method=multilabel."
        )
    if not (known := is_filled(columns[0])).all():
        raise InputError(f"{name}: row {known.argmin()} (counted from 0) has no label. Leave such rows out.")
    labels = class_labels(columns[0])
    if isinstance(labels.names[0], str):
        return labels
    values = np.array(labels.names, dtype=float)
    is_valid = (values % 1 == 0) & ((values >= 0) & (values < len(classes)) if classes else True)
    if not is_valid.all():
        expected = f"indices of its {len(classes)} classes, from 0" if classes else "whole numbers or text"
        raise InputError(f"{name}: the target holds {values[~is_valid][0]:g}; give {expected}.")
    return Labels(classes, values.astype(np.int64)[labels.indices], ordered=True) if classes else labels


def _read(features: Matrix, name: str) -> str:
    return f"Read {len(features):,} rows of {features.width:,} features from {Path(name).name}."
