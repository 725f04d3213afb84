"""A term turns a column into features, and holds all that training learnt for that. A column may have several."""

from collections import Counter
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from manyheads.errors import DataWarning, listed, warn
from manyheads.io.table import Column

_FEWEST_ROWS_TO_MISS = 20  # below which a column that is often missing may be so throughout by chance


class Term(Protocol):
    has_telling_names: ClassVar[bool]  # of its features, so that their weights are worth a look

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> str: ...

    @property
    def width(self) -> int: ...

    @property
    def feature_names(self) -> list[str]: ...


class Finding(NamedTuple):
    """Cells that were not taken at their word: `what` they are, and the `consequence`."""

    column: Column
    where: np.ndarray
    what: str
    consequence: str
    is_new: bool = False  # whether it says that training had no such cell


class Encoded(NamedTuple):
    features: Any  # (n, width), dense or sparse
    findings: list[Finding]


def all_missing(column: Column, missing: np.ndarray, is_usual: bool) -> Finding:
    is_odd = missing.all() and not (is_usual and len(column) < _FEWEST_ROWS_TO_MISS)
    what = "is missing, and so is the whole column"
    return Finding(column, missing & is_odd, what, "The model has to do without it.", is_new=True)


class Findings:
    """Counts findings over the batches of a file, for one warning of each kind."""

    def __init__(self, is_training: bool) -> None:
        self.is_training = is_training
        self._first: dict[str, str] = {}
        self._columns: dict[str, dict[str, None]] = {}
        self._rows: Counter[str] = Counter()

    def add_batch(self, findings: list[Finding]) -> None:
        rows: dict[str, Any] = {}
        for column, where, what, consequence, is_new in findings:
            if where.any() and not (is_new and self.is_training):
                self._first.setdefault(what, f"{column.complaint(where, what)}. {consequence}")
                self._columns.setdefault(what, {})[column.name] = None
                rows[what] = rows.get(what, False) | where
        self._rows.update({what: int(where.sum()) for what, where in rows.items()})

    def warn(self) -> None:
        for what, first in self._first.items():
            rows = f"{self._rows[what]:,} {'row has' if self._rows[what] == 1 else 'rows have'}"
            warn(DataWarning(f"{first} {rows} one, in {listed(list(self._columns[what]), 4)}."), stacklevel=4)
