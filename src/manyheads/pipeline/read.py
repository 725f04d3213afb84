"""A user's training rows, with their validation and test rows, as one data set."""

import hashlib
import os
from dataclasses import replace
from functools import reduce
from itertools import accumulate, combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from manyheads.data.classes import unite
from manyheads.data.dataset import Dataset, Split
from manyheads.data.duplicates import copies_in_matrix, joined_groups
from manyheads.data.tags import tag_labels
from manyheads.errors import InputError, listed
from manyheads.io.formats import IMAGE_SUFFIXES, TABLE_FORMATS, existing_file, format_of, is_table_name
from manyheads.io.frames import as_frame, frame_table
from manyheads.io.images import IMAGE, LABEL, refuse_folders_of_splits
from manyheads.io.table import Source, Table, loosely
from manyheads.io.tables import read_batches
from manyheads.pipeline.reading.checksums import file_checksum
from manyheads.pipeline.reading.features import copies_in_table, feature_names, schema_learner
from manyheads.pipeline.reading.labelled import Labelled, Roles, labelled_table, named
from manyheads.pipeline.reading.labelled_arrays import (
    joined_arrays,
    labelled_array_file,
    labelled_arrays,
    labelled_libsvm,
)
from manyheads.pipeline.reading.origins import Origins
from manyheads.pipeline.reading.times import warn_of_earlier_rows
from manyheads.pipeline.settings import FileSettings, names_in
from manyheads.preprocessing.embedded import holds_images, image_hashes
from manyheads.preprocessing.inference import EncoderFor
from manyheads.preprocessing.joining import joined_tables

_IN_MEMORY = {"train": "the data", "val": "the validation data", "test": "the test data"}
_TEXT = "text"  # the column of texts that were given alone
Given = dict[str, dict[str, Any]]  # for each split, its files or rows in memory, by what messages call them


def load_rows(settings: FileSettings, multilabel: bool, encoder_for: EncoderFor) -> Dataset:
    settings = _with_bare_texts_as_tables(settings)
    given = _given(settings)
    names = {split: " and ".join(parts) for split, parts in given.items()}
    families = {_family(rows) for parts in given.values() for rows in parts.values()}
    if len(families) > 1:
        raise InputError(f"{listed(list(names.values()))} must be all tables, all arrays or all LIBSVM.")
    if families != {"table"} and any(
        map(names_in, (settings.columns, settings.drop, settings.categorical, settings.text, settings.id))
    ):
        raise InputError(
            "data.columns, data.drop, data.categorical, data.text and data.id are for tables, "
            f"and {names['train']} is not one."
        )
    roles = _roles(settings, given, multilabel)

    extras: dict[str, Any] = {}
    if families == {"table"}:
        files, origins = _tables(given, roles, settings)
        features = feature_names(files["train"], roles["train"], settings)
        extras["learn_inputs"] = schema_learner(files["train"], features, roles["train"], settings, encoder_for)
        copies = copies_in_table(files["train"].features, features, settings)
    else:
        if families == {"libsvm"}:
            read, extras["inputs"] = labelled_libsvm(given, roles["train"])
        else:
            read = {split: _arrays(parts, roles[split]) for split, parts in given.items()}
        _check_widths(read)
        files = {split: joined_arrays(parts) for split, parts in read.items()}
        origins = {
            split: _origins(given[split], [len(one.features) for one in parts.values()])
            for split, parts in read.items()
        }
        copies = copies_in_matrix(files["train"].features)
    if copies is not None and files["train"].times is None:
        _keep_together(files["train"], copies)

    classes, places = unite({f"{names[split]} ({split})": file.labels for split, file in files.items()})
    for (split, file), place in zip(files.items(), places, strict=True):
        target = file.labels.target(len(file.features), place, len(classes))
        extras[split] = Split(file.features, target, file.weight, file.groups, file.origin, file.times)
    extras |= {"origins": origins, "checksums": _checksums(given, roles)}
    if families == {"table"} and extras["checksums"]:
        extras["checksums"] |= _checksums_of_images(files, features)
    extras["notes"] = [note for file in files.values() for note in file.notes]
    first, *others = (Path(name).name for name in given["train"])
    name = " and ".join([first, *others]) if len(others) < 2 else f"{first} and {len(others)} more"
    return Dataset(classes, name=name, test_fraction=settings.test_fraction, **extras)


def _given(settings: FileSettings) -> Given:
    if settings.path is None:
        raise InputError("data=file needs data.path=FILE.")
    paths = {"train": settings.path, "val": settings.val_path, "test": settings.test_path}
    parts = [(split, _file_or_rows(one)) for split, rows in paths.items() if rows is not None for one in _several(rows)]
    for (split, rows), (other, again) in combinations(parts, 2):
        if rows is again or (isinstance(rows, Path) and isinstance(again, Path) and rows.samefile(again)):
            what = f"file, {rows}" if isinstance(rows, Path) else "data"
            if split == other:
                raise InputError(f"the same {what} is given twice. Give it once.")
            if split == "train":
                raise InputError(
                    f"data.{other}_path is the training {what}. Leave it out, and rows are held out for you."
                )
    given: Given = {}
    for split, rows in parts:
        own = given.setdefault(split, {})
        in_memory = f"table {len(own) + 1}" if len(_several(paths[split])) > 1 else _IN_MEMORY[split]
        own[str(rows) if isinstance(rows, Path) else in_memory] = rows
    return given


def _with_bare_texts_as_tables(settings: FileSettings) -> FileSettings:
    """Texts, or paths of images, that have a label each become one column. Other strings name files."""
    changes: dict[str, Any] = {}
    for split in ("", "val_", "test_"):
        rows, target = getattr(settings, f"{split}path"), getattr(settings, f"{split}target")
        is_flat = isinstance(rows, list | tuple) or getattr(rows, "ndim", None) == 1
        if not is_flat or isinstance(target, str) or not hasattr(target, "__len__") or len(target) != len(rows):
            continue
        strings = [str(one).lower() for one in rows if isinstance(one, str | os.PathLike)]
        if not all(map(is_table_name, strings)):
            name = IMAGE if strings[0].endswith(IMAGE_SUFFIXES) else _TEXT
            changes |= {f"{split}path": pd.DataFrame({name: rows}), "text": _TEXT if name == _TEXT else None}
    return replace(settings, **changes)


def _several(rows: Any) -> list[Any]:
    are_inputs = isinstance(rows, list | tuple) and all(
        isinstance(one, str | os.PathLike | pd.DataFrame) for one in rows
    )
    if are_inputs and not rows:
        raise InputError("the list of files is empty; give at least one.")
    return list(rows) if are_inputs else [rows]


def _file_or_rows(rows: Any) -> Any:
    if isinstance(rows, str | os.PathLike):
        return existing_file(os.fspath(rows))
    has_names = isinstance(rows, dict) or hasattr(rows, "to_pandas")
    return as_frame(rows) if has_names or (isinstance(rows, list) and isinstance(rows[0], dict)) else rows


def _family(rows: Any) -> str:
    if isinstance(rows, Path):
        kind = format_of(rows)
        return "table" if kind in TABLE_FORMATS else "libsvm" if kind == "libsvm" else "array"
    return "table" if isinstance(rows, pd.DataFrame) else "array"


def _roles(settings: FileSettings, given: Given, multilabel: bool) -> dict[str, Roles]:
    first = {split: next(iter(parts.values())) for split, parts in given.items()}
    target, weight, group, time = (
        _role(value, first["train"]) for value in (settings.target, settings.weight, settings.group, settings.time)
    )
    if target is None and isinstance(first["train"], Path) and first["train"].is_dir():
        target = LABEL
    roles = {"train": Roles(multilabel, target, weight, group, time)}
    for split, own in (("val", settings.val_target), ("test", settings.test_target)):
        if split in given:
            is_npy = isinstance(first[split], Path) and format_of(first[split]) == "npy"
            if own is None and target is not None and not named(target):
                raise InputError(
                    f"{_IN_MEMORY[split]} needs a target of its own; give it as a pair (features, target)."
                )
            roles[split] = Roles(multilabel, target if own is None and not is_npy else _role(own, first[split]))
    return roles


def _role(value: Any, rows: Any) -> Any:
    """Beside rows in memory, a list holds values and not names, if it has one for each row."""
    value = list(value) if isinstance(value, pd.Index | range) else value
    if isinstance(rows, Path) or not isinstance(value, list | tuple):
        return value
    return pd.Series(list(value)) if _family(rows) == "array" or len(value) == len(rows) else value


def _tables(
    given: Given, roles: dict[str, Roles], settings: FileSettings
) -> tuple[dict[str, Labelled], dict[str, Origins]]:
    files: dict[str, Labelled] = {}
    origins: dict[str, Origins] = {}
    dropped, picked = ({loosely(name) for name in names_in(key)} for key in (settings.drop, settings.columns))
    required = {loosely(name) for name in roles["train"].names}

    def is_needed(name: str) -> bool:
        return loosely(name) in required or (loosely(name) not in dropped and (not picked or loosely(name) in picked))

    for split, parts in given.items():
        own, usual = roles[split], files["train"].features.source.separator if files else None
        tables = [_table(rows, name, own.names, settings, usual) for name, rows in parts.items()]
        names = [
            name
            for key in (own.target, own.group, settings.categorical, settings.text, settings.id)
            for name in named(key)
        ]
        if own.multilabel and len(tables) > 1 and len(named(own.target)) == 1:
            _check_tag_separators(tables, named(own.target))
        table = joined_tables(tables, is_needed, names)
        if files and files["train"].times is not None and isinstance(settings.time, str):
            warn_of_earlier_rows(files["train"].times, table, settings.time)
        if files:
            has_weight = any(map(table.has, named(roles["train"].weight)))
            weight = roles["train"].weight if has_weight else None
            own = replace(own, weight=weight, tag_separator=files["train"].labels.separator)
        files[split] = labelled_table(table, own, names_in(settings.categorical), is_training=not files)
        origins[split] = replace(_origins(parts, [len(one) for one in tables]), table=table)
    return files, origins


def _check_tag_separators(tables: list[Table], target: list[str]) -> None:
    separators = {table.source.title: tag_labels(table.columns(target)).separator for table in tables}
    if len({*separators.values()} - {None}) > 1:
        found = ", ".join(f"{mark!r} in {name}" for name, mark in separators.items() if mark)
        raise InputError(f"the tags are parted by {found}. Make them agree.")


def _table(rows: Any, name: str, required: list[str], settings: FileSettings, usual_separator: str | None) -> Table:
    if isinstance(rows, Path):
        if rows.is_dir():
            refuse_folders_of_splits(rows)
        return Table.joined(list(read_batches(rows, required, settings, usual_separator)))
    return frame_table(rows, Source(name, settings))


def _arrays(parts: dict[str, Any], roles: Roles) -> dict[str, Labelled]:
    if len(parts) > 1 and any(format_of(path) == "npy" for path in parts.values()):
        raise InputError("several .npy files cannot each name their labels; save them as .npz, or join them.")
    return {
        name: labelled_array_file(rows, roles) if isinstance(rows, Path) else labelled_arrays(rows, roles, name)
        for name, rows in parts.items()
    }


def _check_widths(read: dict[str, dict[str, Labelled]]) -> None:
    widths = {name: file.features.width for parts in read.values() for name, file in parts.items()}
    if len(set(widths.values())) > 1:
        found = ", ".join(f"{name} has {width}" for name, width in widths.items())
        raise InputError(f"all rows must have the same number of features, but {found}.")


def _origins(parts: dict[str, Any], sizes: list[int]) -> Origins:
    indices = [rows.index for rows in parts.values() if isinstance(rows, pd.DataFrame)]
    index = reduce(lambda first, second: first.append(second), indices) if len(indices) == len(parts) else None
    return Origins(list(parts) if len(parts) > 1 else [], [0, *accumulate(sizes[:-1])], index=index)


def _keep_together(file: Labelled, copies: np.ndarray) -> None:
    file.groups = joined_groups(copies, file.groups)
    repeats = len(copies) - copies.max() - 1
    file.notes.append(f"{repeats:,} rows are duplicates of others. Duplicates stay on one side of every split.")


def _checksums(given: Given, roles: dict[str, Roles]) -> dict[str, str]:
    """Of the files, if they hold all that is used."""
    files: dict[str, Path] = {}
    for split, parts in given.items():
        for number, rows in enumerate(parts.values(), 1):
            if not isinstance(rows, Path) or any(not named(role) for role in roles[split].given):
                return {}
            beside = roles[split].names if format_of(rows) == "npy" else []
            files[split if len(parts) == 1 else f"{split} {number}"] = rows
            files |= {f"{split}: {name}": existing_file(name) for name in beside}
    return {name: file_checksum(file) for name, file in files.items()}


def _checksums_of_images(files: dict[str, Labelled], features: list[str]) -> dict[str, str]:
    table = files["train"].features
    names = [column.name for column in map(table.column, table.find(features)) if holds_images(column)]
    return {
        f"{split}: {column.name}": hashlib.sha256(b"".join(image_hashes(column))).hexdigest()
        for split, file in files.items()
        for column in file.features.columns(names)
    }
