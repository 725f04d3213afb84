"""A user's training rows, with their validation and test rows, as one data set. A table is not yet encoded."""

import hashlib
import os
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from manyheads._utils.keys import names_in
from manyheads._utils.matrix import Matrix, as_tensor, stacked
from manyheads.data.dataset import Dataset, Split
from manyheads.data.labels import places_of, refuse_a_measurement, refuse_rows_that_are_no_data, unite
from manyheads.data.rows import Roles, Rows, as_input, family_of, read_rows
from manyheads.data.splits import Repeats, connected, equal_rows
from manyheads.errors import InputError, listed
from manyheads.io.arrays import from_first_index
from manyheads.io.dialect import end_to_end
from manyheads.io.formats import IMAGE_SUFFIXES, format_of, is_table_name
from manyheads.io.frames import is_column, is_frame
from manyheads.io.images import IMAGE, LABEL, refuse_folders_of_splits
from manyheads.io.table import Source, Table, loosely
from manyheads.pipeline.settings import FileSettings
from manyheads.pipeline.tables import TrainingTable
from manyheads.preprocessing.inputs import ArrayInputs

_IN_MEMORY = {"train": "the data", "val": "the validation data", "test": "the test data"}
_TEXT = "text"  # the column of texts that were given alone
_FOR_TABLES = ("columns", "drop", "categorical", "text", "id")
# Each table keeps its options, which must not keep the rows alive.
_NO_ROWS: dict[str, Any] = dict.fromkeys(("path", "val_path", "test_path"))
_MOST_COUNTED_ROWS = 200_000
Given = dict[str, dict[str, Any]]  # for each split, its files or rows in memory, by what messages call them


@dataclass
class Read:
    dataset: Dataset
    origins: dict[str, Table] = field(default_factory=dict)  # of the rows of each split that was given
    table: TrainingTable | None = None
    notes: list[str] = field(default_factory=list)
    checksums: dict[str, str] = field(default_factory=dict)  # of the files, if they hold all that is used


def read_files(settings: FileSettings, multilabel: bool) -> Read:
    settings = _with_bare_texts_as_tables(settings)
    given = _given(settings)
    family = _family(given, settings)
    files = _labelled_files(given, settings, multilabel)
    labels: Any = {
        split: {f"{one.table.source.name} ({split})": one.labels for one in own} for split, own in files.items()
    }
    classes = unite(labels["train"], labels.get("val", {}) | labels.get("test", {}))
    notes = [note for own in files.values() for rows in own for note in _notes(rows, len(own) > 1)]

    table, inputs = None, None
    features: dict[str, Any]
    if family == "table":
        table = TrainingTable(files, settings, notes)
        origins = features = table.tables
    else:
        inputs = _align_libsvm(files) if family == "libsvm" else None
        origins = {split: end_to_end([rows.table for rows in own]) for split, own in files.items()}
        features = _matrices(files)
    splits = {split: _split(features[split], own, classes) for split, own in files.items()}
    if splits["train"].times is None:
        target = splits["train"].target
        repeats = table.duplicates(target) if table else [equal_rows(splits["train"].features, target)]
        splits["train"] = _with_repeats_settled(splits["train"], list(filter(None, repeats)), notes)

    first, *others = (Path(name).name for name in given["train"])
    name = " and ".join([first, *others]) if len(others) < 2 else f"{first} and {len(others)} more"
    dataset = Dataset(classes, name=name, test_fraction=settings.test_fraction, inputs=inputs, **splits)
    checksums = _checksums(given, settings)
    return Read(
        dataset, origins, table, notes, checksums | table.image_checksums() if table and checksums else checksums
    )


def _with_bare_texts_as_tables(settings: FileSettings) -> FileSettings:
    """Texts, or paths of images, that have a label each become one column. Other strings name files."""
    changes: dict[str, Any] = {}
    for split in ("", "val_", "test_"):
        rows, target = getattr(settings, f"{split}path"), getattr(settings, f"{split}target")
        is_flat = isinstance(rows, list | tuple) or is_column(rows)
        if not is_flat or isinstance(target, str) or not hasattr(target, "__len__") or len(target) != len(rows):
            continue
        rows = rows.to_pylist() if hasattr(rows, "to_pylist") else rows
        strings = [str(one).lower() for one in rows if isinstance(one, str | os.PathLike)]
        if not all(map(is_table_name, strings)):
            name = IMAGE if strings[0].endswith(IMAGE_SUFFIXES) else _TEXT
            changes |= {f"{split}path": pd.DataFrame({name: rows}), "text": _TEXT if name == _TEXT else None}
    return replace(settings, **changes)


def _given(settings: FileSettings) -> Given:
    if settings.path is None:
        raise InputError(f"there is nothing to read: this run needs {settings.key('path')}.")
    given: Given = {}
    for split, rows in {"train": settings.path, "val": settings.val_path, "test": settings.test_path}.items():
        are_several = isinstance(rows, list | tuple) and all(
            isinstance(one, str | os.PathLike) or (is_frame(one) and not isinstance(one, dict | list)) for one in rows
        )
        if are_several and not rows:
            raise InputError("the list of files is empty; give at least one.")
        for number, one in enumerate(map(as_input, rows if are_several else [] if rows is None else [rows]), 1):
            name = str(one) if isinstance(one, Path) else f"table {number}" if are_several else _IN_MEMORY[split]
            if name in given.setdefault(split, {}):
                raise InputError(f"the same file, {name}, is given twice. Give it once.")
            given[split][name] = one
    parts = [(split, name, rows) for split, own in given.items() for name, rows in own.items()]
    for (split, name, rows), (other, _, again) in combinations(parts, 2):
        is_file = isinstance(rows, Path) and isinstance(again, Path)
        if (rows.samefile(again) if is_file else rows is again) and split in (other, "train"):
            if split == other:
                raise InputError(f"{name} is given twice. Give it once.")
            what = f"file, {rows}" if is_file else "data"
            raise InputError(
                f"{settings.key(f'{other}_path')} is the training {what}. Leave it out, and rows are held out."
            )
    return given


def _family(given: Given, settings: FileSettings) -> str:
    family, *others = {family_of(rows) for own in given.values() for rows in own.values()}
    if others:
        raise InputError(
            f"{listed([name for own in given.values() for name in own])} must be all tables, all arrays or all LIBSVM."
        )
    if family != "table" and (keys := [settings.key(key) for key in _FOR_TABLES if names_in(getattr(settings, key))]):
        raise InputError(f"{keys[0]} is for tables, and {next(iter(given['train']))} is not one.")
    return family


def _labelled_files(given: Given, settings: FileSettings, multilabel: bool) -> dict[str, list[Rows]]:
    """The training files settle the classes, the separator and the tags' separator for the others."""
    first = next(iter(given["train"].values()))
    is_images = isinstance(first, Path) and first.is_dir() and format_of(first) == "images"
    target = LABEL if is_images and settings.target is None else settings.target
    others = {role: one for role in ("weight", "group", "time") if (one := getattr(settings, role)) is not None}
    roles = Roles({"target": target} | others, multilabel)
    files = {"train": _read_each(given["train"], roles, settings)}
    training = files["train"][0]
    assert training.labels
    if len(separators := {rows.tag_separator for rows in files["train"]} - {None}) > 1:
        raise InputError(f"the training files part their tags by {listed(list(separators))}. Make them agree.")
    for split in given.keys() - {"train"}:
        own_target = getattr(settings, f"{split}_target")
        if own_target is None and not ("target" in training.names or isinstance(first, Path)):
            raise InputError(f"{_IN_MEMORY[split]} needs a target of its own; give it as a pair (features, target).")
        is_npy = isinstance(first, Path) and format_of(first) == "npy"
        own = replace(
            roles,
            given={"target": target if own_target is None and not is_npy else own_target},
            classes=training.labels.names,
            tag_separator=next(iter(separators), None),
            usual_separator=training.table.source.separator,
            usual={role: next(iter(training.names.get(role, [])), None) for role in ("weight", "group")},
        )
        files[split] = _read_each(given[split], own, settings)
    return {split: files[split] for split in given}


def _read_each(given: dict[str, Any], roles: Roles, settings: FileSettings) -> list[Rows]:
    for path in (one for one in given.values() if isinstance(one, Path)):
        if path.is_dir() and format_of(path) == "images":
            refuse_folders_of_splits(path, Source(str(path), settings))
        if len(given) > 1 and format_of(path) == "npy":
            raise InputError("several .npy files cannot each name their labels; save them as .npz, or join them.")
    files = list(read_rows(given, roles, replace(settings, **_NO_ROWS)))
    for rows in files:
        target = rows.columns["target"][0]
        if not rows.labels:
            raise InputError(f"{rows.table.source.name} has no rows with a label in column {target.name!r}.")
        if not roles.multilabel:
            refuse_rows_that_are_no_data(rows.table, rows.labels)
            are_classes = target.is_categorical or loosely(target.name) in map(loosely, names_in(settings.categorical))
            if roles.classes is None and not (are_classes or rows.class_names):
                refuse_a_measurement(target, rows.labels, is_of_a_table=rows.array is None)
    return files


def _notes(rows: Rows, is_one_of_several: bool) -> list[str]:
    table, source, left_out = rows.table, rows.table.source, rows.unlabelled
    columns = f" and {len(table.names):,} columns" if rows.array is None else ""
    notes = [f"Read {len(table) + len(left_out):,} rows{columns} from {source.title}.", *source.notes]
    if len(left_out):
        first = source.place(left_out[0]) if is_one_of_several else f"{source.unit} {left_out[0]}"
        notes.append(f"Left out {len(left_out):,} rows that have no label, the first at {first}.")
    return notes


def _align_libsvm(files: dict[str, list[Rows]]) -> ArrayInputs:
    """Features count from 1 unless an index 0 appears. The training files alone settle how many there are."""
    every = [rows for own in files.values() for rows in own]
    first_index = int(not any((rows.array.indices == 0).any() for rows in every))
    width = max(rows.array.shape[1] for rows in files["train"]) - first_index
    for rows in every:
        rows.array = from_first_index(rows.array, first_index, width, Path(rows.table.source.name))
    return ArrayInputs(width, first_index)


def _matrices(files: dict[str, list[Rows]]) -> dict[str, Matrix]:
    matrices = {split: list(map(_matrix, own)) for split, own in files.items()}
    widths = {
        rows.table.source.name: matrix.width
        for split, own in files.items()
        for rows, matrix in zip(own, matrices[split], strict=True)
    }
    if len(set(widths.values())) > 1:
        found = ", ".join(f"{name} has {width}" for name, width in widths.items())
        raise InputError(f"all rows must have the same number of features, but {found}.")
    return {split: own[0] if len(own) == 1 else stacked(own) for split, own in matrices.items()}


def _matrix(rows: Rows) -> Matrix:
    name = rows.table.source.name
    if (array := as_tensor(rows.array, f"{name}: features")).ndim < 2 or not array.numel():
        raise InputError(f"{name}: features have shape {tuple(array.shape)}; give one row of numbers for each target.")
    matrix = ArrayInputs(None).encode(array)
    matrix = matrix if rows.kept is None else matrix.subset(torch.from_numpy(rows.kept))
    matrix.check_finite(name)
    return matrix if array.ndim > 2 else replace(matrix, row_shape=None)


def _split(features: Any, files: list[Rows], classes: list[Any]) -> Split:
    def joined(parts: list[Any]) -> Any:
        return None if any(part is None for part in parts) else np.concatenate(parts)

    targets = [
        one.labels.target(len(one.table), places_of(one.labels, classes), len(classes)) for one in files if one.labels
    ]
    groups = None
    if all(rows.groups is not None for rows in files):
        codes = pa.concat_arrays([rows.groups for rows in files]).dictionary_encode().indices.fill_null(-1).to_numpy()
        groups = np.where(codes < 0, len(codes) + np.arange(len(codes)), codes)  # a row with none is alone
    weight, times = joined([rows.weight for rows in files]), joined([rows.times for rows in files])
    return Split(features, torch.cat(targets), weight, groups, times=times)  # type: ignore[arg-type]


def _with_repeats_settled(train: Split, found: list[Repeats], notes: list[str]) -> Split:
    """Duplicates become groups. Rows that repeat by nature, and are listed once with their count, are spread out:
    to hold out such a row whole would be to hold out all that there is of its kind."""
    partitions = [keys for keys, are_by_nature in found if not are_by_nature]
    groups = connected(partitions) if partitions else np.arange(len(train))
    if repeats := len(groups) - groups.max() - 1:
        train.groups = torch.from_numpy(groups if train.groups is None else connected([groups, train.groups.numpy()]))
        notes.append(f"{repeats:,} rows are duplicates of others. Duplicates stay on one side of every split.")
    counts = train.weight
    if counts is None or (counts % 1).any() or train.groups is not None or not (found and found[0].are_by_nature):
        return train
    if len(torch.column_stack([torch.from_numpy(found[0].keys), train.target.long()]).unique(dim=0)) < len(train):
        return train
    notes.append("Each different row stands once, so its weight is taken as a count, and shared among the splits.")
    parts = (counts * min(1, _MOST_COUNTED_ROWS / float(counts.sum()))).ceil()
    return replace(train, weight=counts / parts).subset(torch.arange(len(train)).repeat_interleave(parts.long()))


def _checksums(given: Given, settings: FileSettings) -> dict[str, str]:
    roles = [getattr(settings, role) for role in ("target", "val_target", "test_target", "weight", "group", "time")]
    if not all(isinstance(role, str | int | list | tuple | None) for role in roles):
        return {}
    files: dict[str, Path] = {}
    for split, own in given.items():
        for number, rows in enumerate(own.values(), 1):
            if not isinstance(rows, Path):
                return {}
            files[split if len(own) == 1 else f"{split} {number}"] = rows
            if format_of(rows) == "npy":
                beside = [roles[0], *roles[3:]] if split == "train" else [getattr(settings, f"{split}_target")]
                files |= {f"{split}: {name}": as_input(name) for name in beside if isinstance(name, str)}
    return {name: _checksum(file) for name, file in files.items()}


def _checksum(path: Path) -> str:
    """Of a folder of images, only its files' names, since the images have checksums of their own."""
    if not path.is_dir():
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    files = sorted(path.glob("**/[!.]*"))
    contents = [_checksum(file) for file in files if file.is_file()] if format_of(path) == "Parquet" else []
    return hashlib.sha256(
        repr([*sorted(file.relative_to(path).parts for file in files), *contents]).encode()
    ).hexdigest()
