"""Targets as a table or an array spells them."""

import re
import unicodedata
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from manyheads.errors import DataWarning, InputError, listed
from manyheads.io.cells import (
    distinct,
    flags,
    is_filled,
    is_lists,
    is_numeric,
    is_text,
    text_of,
)
from manyheads.io.table import Column

MAX_LABEL_CELLS = 2**31  # rows × labels
NO_LABEL = ("na", "n/a", "nan", "null", "?", "\\n")


@dataclass(frozen=True)
class Labels:
    """Row `rows[i]` has the class or label `names[indices[i]]`. With no `rows`, there is one entry for each row."""

    names: list[Any]  # all text, all whole numbers, all floats or all booleans
    indices: np.ndarray
    rows: np.ndarray | None = None
    ordered: bool = False  # whether the file gave the names an order of its own
    is_numbered: bool = False  # whether the names are only the positions in a row of zeros and ones
    separator: str | None = None  # between a row's tags

    def of_rows(self, run: slice) -> "Labels":
        if self.rows is None:
            return replace(self, indices=self.indices[run])
        entries = slice(*np.searchsorted(self.rows, [run.start, run.stop]))
        return replace(self, indices=self.indices[entries], rows=self.rows[entries] - run.start)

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
    if is_lists(column.cells):
        raise InputError(f"{column.source.name}: column {column.name!r} holds lists of labels; use method=multilabel.")
    labels = Labels(*typed_names(column))
    if joined := [name for name in labels.names if "|" in str(name)]:
        message = f"{listed(joined, 3)} are each taken as one class. If | parts several labels, use method=multilabel."
        warnings.warn(message, DataWarning, stacklevel=2)
    if absent := [name for name in labels.names if str(name).casefold() in NO_LABEL]:
        message = f"the label {listed(absent)} is taken as a class. If it means that there is none, empty those cells."
        warnings.warn(message, DataWarning, stacklevel=2)
    return labels


def has_label(column: Column) -> np.ndarray:
    """In a file of text, NA and the like mean none where all other labels are numbers or booleans."""
    if column.source.is_typed or not is_text(column.cells):
        return is_filled(column)
    names, indices = distinct(text_of(column), str.casefold)
    is_absent = np.isin(names, ["", *NO_LABEL])
    are_plain = all(re.fullmatch(r"-?\d+(\.0)?|true|false", name) for name in np.array(names, dtype=object)[~is_absent])
    return ~is_absent[indices] if are_plain else is_filled(column)


def typed_names(column: Column) -> tuple[list[Any], np.ndarray]:
    """The different labels in the column's own type or, from a text file, in one that spells them all alike."""
    cells = column.cells
    if is_numeric(cells) or pa.types.is_boolean(cells.type):
        values, indices = np.unique(flags(cells), return_inverse=True)
        return values.tolist(), indices
    names, indices = distinct(text_of(column), lambda label: unicodedata.normalize("NFC", label))
    if not column.source.is_typed:
        if any({*names} <= {yes, no} for yes, no in (("True", "False"), ("TRUE", "FALSE"), ("true", "false"))):
            return [name.lower() == "true" for name in names], indices
        if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name, re.ASCII) for name in names):
            return [int(name) for name in names], indices
        if all(re.fullmatch(r"-?\d+\.\d+", name) and repr(float(name)) == name != "-0.0" for name in names):
            return [float(name) for name in names], indices
    return names, indices
