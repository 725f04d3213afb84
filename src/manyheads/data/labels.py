"""Targets as a table or an array spells them, and the one list of classes in which those of several files meet."""

import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from manyheads.errors import DataWarning, InputError, listed, warn
from manyheads.io.delimited import is_number
from manyheads.io.table import (
    Column,
    Source,
    Table,
    as_array,
    distinct,
    folded,
    is_filled,
    is_lists,
    is_numeric,
    is_plain,
    is_text,
    matches,
    text_of,
)
from manyheads.preprocessing.inference import is_ordered

MAX_LABEL_CELLS = 2**31  # rows × labels
NO_LABEL = ("na", "n/a", "nan", "null", "?", "\\n")
_PRINTED_COLLECTION = r"(?s)^([\[({].*[\])}]|set\(\))?$"  # as Python, NumPy, JSON or SQL print one
_PRINTED_TAG = re.compile(r"""'((?:\\.|[^'])*)'|"((?:\\.|[^"])*)"|([\d.]+(?=\s)|(?:True|False)(?=\s)|[^,\s][^,]*)""")
_YES, _NO = ("1", "true", "yes", "y"), ("0", "false", "no", "n")
MAX_CLASSES = 200_000
_TOTAL = re.compile(r"(?i)((grand )?totals?|average|mean|sum|summe|gesamt|celkem|итого|合计|合計|总计):?")
_EDGE_ROWS = 3
_MANY_CLASSES, _FEWEST_ROWS_TO_JUDGE = 20, 100


@dataclass(frozen=True)
class Labels:
    """Row `rows[i]` has the class or label `names[indices[i]]`. With no `rows`, there is one entry for each row."""

    names: list[Any]  # all text, all whole numbers, all floats or all booleans
    indices: np.ndarray
    rows: np.ndarray | None = None
    ordered: bool = False  # whether the file gave the names an order of its own
    is_numbered: bool = False  # whether the names are only the positions in a row of zeros and ones
    separator: str | None = None  # between a row's tags

    def target(self, count: int, places: np.ndarray, classes: int) -> Tensor:
        """`places` is the index of each name among all classes."""
        if self.rows is None:
            return torch.from_numpy(places[self.indices])
        if count * classes > MAX_LABEL_CELLS:
            raise InputError(
                f"{count:,} rows × {classes:,} labels is past the limit of {MAX_LABEL_CELLS:,}. Drop rare labels, "
                "or use mh.fit with a sparse target."
            )
        table = torch.zeros(count, classes, dtype=torch.bool)
        table[torch.tensor(self.rows), torch.from_numpy(places[self.indices])] = True
        return table


def class_labels(column: Column) -> Labels:
    if pa.types.is_nested(column.cells.type):
        raise InputError(f"{column.source.name}: {column.name!r} holds several labels in a row; use method=multilabel.")
    labels = Labels(*typed_names(column))
    if joined := [name for name in labels.names if "|" in str(name)]:
        warn(DataWarning(f"{listed(joined, 3)} are each taken as one class. If | parts labels, use method=multilabel."))
    if absent := [name for name in labels.names if str(name).casefold() in NO_LABEL]:
        warn(DataWarning(f"the label {listed(absent)} is taken as a class. If it means none, empty those cells."))
    return labels


def has_label(column: Column, classes: Sequence[Any] | None) -> np.ndarray:
    """NA and the like mean none where the `classes`, or else the column's other labels, are numbers or booleans."""
    if not is_text(column.cells):
        return is_filled(column)
    names, indices = distinct(text_of(column), str.casefold)
    others = [name for name in names if name not in ("", *NO_LABEL)] if classes is None else classes
    are_plain = all(re.fullmatch(r"(?i)-?(0|[1-9]\d*)([.,]\d+)?|true|false", str(name)) for name in others)
    return ~np.isin(names, ["", *NO_LABEL] if are_plain else [""])[indices]


def typed_names(column: Column) -> tuple[list[Any], np.ndarray]:
    """The different labels in the column's own type or, from a text file, in one that spells them all alike."""
    cells = column.cells
    if is_numeric(cells) or pa.types.is_boolean(cells.type):
        values, indices = np.unique(as_array(cells), return_inverse=True)
        # By way of its text, so that 0.1 in float32 is 0.1.
        return (values.astype(str).astype(float) if values.dtype == np.float32 else values).tolist(), indices
    if column.source.is_typed and column.numbers is None:
        return distinct(cells if is_text(cells) else text_of(column), str)
    names, indices = distinct(text_of(column), lambda label: unicodedata.normalize("NFC", label))
    if any({*names} <= {yes, no} for yes, no in (("True", "False"), ("TRUE", "FALSE"), ("true", "false"))):
        return [name.lower() == "true" for name in names], indices
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name, re.ASCII) for name in names):
        return [int(name) for name in names], indices
    if all(re.fullmatch(r"-?\d+\.\d+", name) and repr(float(name)) == name != "-0.0" for name in names):
        return [float(name) for name in names], indices
    return names, indices


def tag_labels(columns: Sequence[Column], separator: str | None = None) -> Labels:
    """`separator` is the training file's, if it had one."""
    first = columns[0]
    if len(columns) == 1 and pa.types.is_struct(first.cells.type):  # a dict in each row, such as spaCy's cats
        parts = zip(first.cells.type, first.cells.flatten(), strict=True)
        columns = [replace(first, name=key.name, cells=cells.cast(pa.string()).fill_null("0")) for key, cells in parts]
        first = columns[0]
    if len(columns) == 1 and is_lists(first.cells):
        return _from_lists(first, separator)
    if len(columns) > 1 or _answers(first) <= {*_YES, *_NO}:
        rows, indices = np.stack([_is_yes(column) for column in columns], 1).nonzero()
        return Labels([column.name for column in columns], indices, rows, ordered=True)
    lists, separator = _split(first, separator)
    return _from_lists(replace(first, source=Source(first.source.name), cells=lists), separator)


def _from_lists(column: Column, separator: str | None) -> Labels:
    """Each row lists its tags, or has a 0 or 1 for every label."""
    rows = pc.list_parent_indices(column.cells).to_numpy()
    tags = replace(column, cells=column.cells.flatten(), lines=rows, numbers=None)
    widths = pc.list_value_length(column.cells).unique().to_pylist()
    if len(widths) == 1 and (widths[0] or 0) > 1 and _answers(tags) <= {"0", "1", "true", "false"}:
        rows, indices = _is_yes(tags).reshape(len(column), -1).nonzero()
        return Labels(list(range(widths[0])), indices, rows, ordered=True, is_numbered=True)
    if pa.types.is_fixed_size_list(column.cells.type) and is_numeric(tags.cells):
        raise InputError(f"{column.source.name}: method=multilabel needs a 0 or 1 for each row and label of a matrix.")
    is_named = is_filled(tags)
    names, indices = typed_names(replace(tags, cells=tags.cells.filter(is_named), lines=rows[is_named]))
    return Labels(names, indices, rows[is_named], separator=separator)


def refuse_tags_parted_by_spaces(column: Column, labels: Labels) -> None:
    """They cannot be told from tags of several words."""
    is_unparted = not (labels.separator or labels.ordered or is_lists(column.cells))
    words = [word for name in labels.names for word in str(name).split()]
    if is_unparted and len(set(words)) < len(words):
        what = "could be one tag or several. Part tags with | or a comma, or give each row's as a list."
        raise InputError(column.complaint(matches(text_of(column), " "), what))


def _split(column: Column, separator: str | None) -> tuple[Any, str | None]:
    text = text_of(column)
    if matches(text, _PRINTED_COLLECTION).all():
        if (is_dict := matches(text, r"""(?s)^\{\s*['"].*['"]\s*:""")).any():
            raise InputError(column.complaint(is_dict, "is a dict in text. Give a list of tags, or a column for each."))
        cells, indices = distinct(text, lambda cell: "" if cell == "set()" else cell[1:-1])
        return pa.array(map(_printed_tags, cells), pa.list_(pa.string())).take(indices), ","
    separator = separator or next((mark for mark in "|;," if pc.any(pc.match_substring(text, mark)).as_py()), None)
    return pc.split_pattern(text, separator or "|"), separator


def _printed_tags(content: str) -> list[str]:
    tags = []
    for single, double, bare in _PRINTED_TAG.findall(content):
        with suppress(ValueError):
            double = json.loads(f'"{double}"')
        tags.append(single.replace("\\'", "'") or double or bare)
    return tags


def _answers(column: Column) -> set[str]:
    return set(distinct(text_of(column), folded)[0])


def _is_yes(column: Column) -> np.ndarray:
    answers, indices = distinct(text_of(column), folded)
    if (unclear := ~np.isin(answers, _YES + _NO)[indices]).any():
        raise InputError(column.complaint(unclear, "is neither 0 nor 1, as a label column must be."))
    return np.isin(answers, _YES)[indices]


def target_for(columns: Sequence[Column], classes: Sequence[Any], multilabel: bool) -> Tensor:
    """Class indices (N,) or booleans (N, K), for labels and the classes of a model."""
    if not multilabel and not (known := is_filled(columns[0])).all():
        raise InputError(f"{columns[0].place(int(known.argmin()))} has no label. Leave such rows out.")
    read = labels_for(columns, classes, multilabel, None)
    places = places_of(read, classes)
    if unknown := [name for name, place in zip(read.names, places, strict=True) if place < 0]:
        raise InputError(f"the labels {listed(unknown)} are not among the model's classes, {listed(classes)}.")
    return read.target(len(columns[0]), places, len(classes))


def labels_for(columns: Sequence[Column], classes: Sequence[Any], multilabel: bool, separator: str | None) -> Labels:
    """`separator` is that of the training file's tags, if it is known."""
    if not multilabel:
        if len(columns) > 1:
            raise InputError(f"the target names {len(columns)} columns, and this model picks one class; name one.")
        return class_labels(columns[0])
    return tag_labels(columns, separator or ("|" if any({",", ";"} & set(str(name)) for name in classes) else None))


def places_of(labels: Labels, classes: Sequence[Any]) -> np.ndarray:
    """Columns of zeros and ones must cover all of a model's labels, since an absent one is not known to be 0."""
    if labels.is_numbered and len(labels.names) == len(classes):
        return np.arange(len(classes))
    places = places_among(labels.names, classes)
    if labels.ordered and labels.rows is not None and (absent := sorted({*range(len(classes))} - {*places})):
        raise InputError(
            f"the target has no column for {listed([classes[place] for place in absent])}. Give one for each label."
        )
    return places


def places_among(names: Sequence[Any], classes: Sequence[Any]) -> np.ndarray:
    """The index of each name's class, which may be of another type or differ by a slip; -1 where there is none."""
    alike = {folded(str(name)): place for place, name in enumerate(classes)}
    places = alike | {str(name): place for place, name in enumerate(classes)}
    by_value = {name: place for place, name in enumerate(classes)}  # in which True is 1
    found = (places.get(str(name), places.get(folded(str(name)), by_value.get(name, -1))) for name in names)
    return np.fromiter(found, np.int64)


def unite(training: dict[str, Labels], others: dict[str, Labels]) -> list[Any]:
    """The classes of all files. Those of training come first, as `np.unique` orders them unless a file has an order."""
    (first_file, first), *later = training.items()
    classes = list(first.names)
    if len(set(classes)) < len(classes):
        raise InputError(f"{first_file} gives two classes the same name; make them differ.")
    for file, labels in later:
        classes += _new_classes(file, labels, classes)
    classes = classes if first.ordered else sorted(classes)
    if len(classes) > MAX_CLASSES:
        raise InputError(f"{first_file} has {len(classes):,} classes; the limit is {MAX_CLASSES:,}. Check the target.")
    alike = {folded(str(name)): name for name in classes}
    if twins := [f"{name} / {twin}" for name in classes if (twin := alike[folded(str(name))]) != name]:
        warn(DataWarning(f"labels that look alike are separate classes: {listed(twins)}."))
    for file, labels in others.items():
        if labels.names and (places_among(labels.names, classes) < 0).all():
            raise _disagreement(file, labels.names, classes)
        classes += _new_classes(file, labels, classes)
    return classes


def _new_classes(file: str, labels: Labels, classes: list[Any]) -> list[Any]:
    """In the type of the others, which is that in which the model answers."""
    new = [name for name, place in zip(labels.names, places_among(labels.names, classes), strict=True) if place < 0]
    if classes and isinstance(classes[0], str):
        return list(map(str, new))
    if new and classes and type(new[0]) is not type(classes[0]):
        raise _disagreement(file, new, classes)
    return new


def _disagreement(file: str, names: list[Any], classes: list[Any]) -> InputError:
    return InputError(f"{file} has the labels {listed(names)}, and training has {listed(classes)}. Make them agree.")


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
