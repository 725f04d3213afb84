"""Targets as a table or an array spells them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from manyheads.errors import DataWarning, InputError, listed, warn
from manyheads.io.cells import (
    as_array,
    distinct,
    is_filled,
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
    are_plain = all(re.fullmatch(r"(?i)-?\d+([.,]\d+)?|true|false", str(name)) for name in others)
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
