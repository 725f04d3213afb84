"""Cells as text, and the count of those that a model cannot take as they are."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyheads.errors import DataWarning, InputError, listed
from manyheads.io.table import MISSING, Column, Table

_PADDING = " \t\r\n\0\u00a0\u3000\u200b\ufeff"


class Parsed(NamedTuple):
    values: np.ndarray  # float64; NaN where a cell is missing or stray
    stray: np.ndarray  # where a cell holds something else


class Finding(NamedTuple):
    """Cells that were not taken at their word: `what` they are, and the `consequence`."""

    column: Column
    where: np.ndarray
    what: str
    consequence: str


class Findings:
    """Counts findings over the batches of a file, for one warning of each kind."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._columns: dict[str, dict[str, None]] = {}
        self._in_batch: dict[str, np.ndarray] = {}
        self._rows: Counter[str] = Counter()

    def add(self, finding: Finding) -> None:
        column, where, what, consequence = finding
        if where.any():
            self._first.setdefault(what, f"{column.complaint(where, what)}. {consequence}")
            self._columns.setdefault(what, {})[column.name] = None
            self._in_batch[what] = self._in_batch.get(what, False) | where

    def end_batch(self) -> None:
        self._rows.update({what: int(where.sum()) for what, where in self._in_batch.items()})
        self._in_batch = {}

    def warn(self) -> None:
        for what, first in self._first.items():
            rows = f"{self._rows[what]:,} {'row has' if self._rows[what] == 1 else 'rows have'}"
            warnings.warn(f"{first} {rows} one, in {listed(list(self._columns[what]), 4)}.", DataWarning, stacklevel=4)


def is_text(cells: Any) -> bool:
    return pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)


def is_numeric(cells: Any) -> bool:
    return pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type)


def is_lists(cells: Any) -> bool:
    return pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type) or pa.types.is_fixed_size_list(cells.type)


def is_plain(cells: Any) -> bool:
    """Whether each cell has a reading as text."""
    return not (pa.types.is_nested(cells.type) or pa.types.is_binary(cells.type))


def flags(mask: Any) -> np.ndarray:
    return mask.to_numpy(zero_copy_only=False)


def matches(text: Any, pattern: str) -> np.ndarray:
    return flags(pc.match_substring_regex(text, pattern))


def text_of(column: Column) -> Any:
    """Each cell as it was typed, without padding. Null and NaN become the empty string."""
    cells = column.cells
    try:
        cells = pc.if_else(pc.is_nan(cells), None, cells) if pa.types.is_floating(cells.type) else cells
        return pc.utf8_trim(cells.cast(pa.string()).fill_null(""), _PADDING)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise InputError(
            f"{column.source.name}: column {column.name!r} holds {cells.type}, which has no reading as text. "
            "Leave it out."
        ) from error


def is_filled(column: Column) -> np.ndarray:
    if not is_plain(column.cells):
        return flags(column.cells.is_valid())
    return flags(pc.not_equal(text_of(column), ""))


def empty_rows(table: Table) -> np.ndarray:
    rows, is_empty = np.arange(len(table)), np.zeros(len(table), dtype=bool)
    for index in range(len(table.names)):
        rows = rows[~is_filled(table.subset(rows).column(index))] if len(rows) else rows
    is_empty[rows] = True
    return is_empty


def distinct(text: Any, normalise: Callable[[str], str]) -> tuple[list[str], np.ndarray]:
    """The different texts after `normalise`, and each cell's index among them."""
    encoded = text.dictionary_encode()
    index: dict[str, int] = {}
    merged = [index.setdefault(normalise(value), len(index)) for value in encoded.dictionary.to_pylist()]
    return list(index), np.array(merged, dtype=np.int64)[encoded.indices.to_numpy()]


def spellings(column: Column) -> tuple[Any, np.ndarray]:
    """The different cells, and each cell's index among them. Full-width digits and the like are made plain, and the
    ways of saying "missing" are made empty."""
    encoded = text_of(column).dictionary_encode()
    text = encoded.dictionary
    if pc.all(pc.string_is_ascii(text)).as_py() is False:
        text = pa.array([unicodedata.normalize("NFKC", value).replace("−", "-") for value in text.to_pylist()])
    return pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array(MISSING)), "", text), encoded.indices.to_numpy()


def folded(value: str) -> str:
    """One spelling for those that differ only as slips of the hand do, or as a type and its text."""
    plain = re.sub(r"(?<=-\d\d) 00:00:00(\.0+)?$|(?<=:\d\d)\.0+$", "", unicodedata.normalize("NFKC", value).casefold())
    return re.sub(r"^0+(?=\d+$)", "", plain.removesuffix(".0").removesuffix("."))
