"""The time of each row, by which `data.time` splits."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyheads.data.splits import Splits
from manyheads.errors import DataWarning, InputError
from manyheads.io.cells import matches, text_of
from manyheads.io.dialect import DecimalMarks
from manyheads.io.table import Column, Table
from manyheads.preprocessing.columns import Number
from manyheads.preprocessing.inference import infer_column

# Such as 3.2024, 31012024, 2024.3, and 11.23 or 30.11.
_DATE_AS_A_NUMBER = (
    r"^(\d\d?[.,]|\d{3,4})(19|20)\d\d$|^(19|20)\d\d[.,](0?[1-9]|1[0-2])$|^(0?[1-9]|[12]\d|3[01])[.,][0-3]?\d$"
)
_REMEDY = "Write dates as 2024-01-31, or give numbers that rise with time."


def times_of(column: Column, marks: DecimalMarks) -> Tensor:
    encoder, outcome = infer_column(column, marks, is_picked=True, is_categorical=False)
    if not isinstance(encoder, Number):
        raise InputError(f"{column.source.name}: column {column.name!r} gives no order in time ({outcome}). {_REMEDY}")
    times = encoder.parse(column).values
    if (
        type(encoder) is Number
        and (are_dates := matches(text_of(column), _DATE_AS_A_NUMBER)).all()
        and _has_parts(times)
    ):
        raise InputError(column.complaint(are_dates, f"seems to be a date that is not in order as a number. {_REMEDY}"))
    if np.isnan(times).any():
        what = "is no time, so the row has no place in a split. Mend or drop it."
        raise InputError(column.complaint(np.isnan(times), what))
    return torch.tensor(times)


def warn_of_earlier_rows(training: Tensor, table: Table, name: str) -> None:
    """In a validation or test table, which need not have the column."""
    with suppress(InputError):
        if earlier := int((times_of(table.columns([name])[0], DecimalMarks(table)) < training.max()).sum()):
            message = f"{earlier:,} rows of {table.source.name} are earlier than the last training row, in {name!r}."
            warnings.warn(f"{message} Their figures may be too good.", DataWarning, stacklevel=2)


def periods(splits: Splits, table: Table | None, name: Any) -> str:
    """The first and the last time of each split that was drawn, as the user spelled them."""
    parts = []
    for part, split in splits.without_folds().parts.items():
        if split.times is not None:
            rows = torch.stack([split.times.argmin(), split.times.argmax()])
            ends = [f"{time:.10g}" for time in split.times[rows].tolist()]
            if table is not None and isinstance(name, str):
                ends = text_of(table.subset(split.positions(rows).numpy()).columns([name])[0]).to_pylist()
            parts.append(f"{part} {' to '.join(ends)}")
    return f"Split by time: {'; '.join(parts)}."


def _has_parts(times: np.ndarray) -> bool:
    """Whole numbers that are spelled 1.0, 2.0 and so on are only a count."""
    return bool((times % 1).any() or times.max() > 10_000)
