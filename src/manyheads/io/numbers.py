"""Cells as numbers, however they are spelled. Only the likes of 1.234 and 1,234 depend on a decimal mark."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyheads.errors import InputError, listed
from manyheads.io.cells import as_array, is_numeric, is_text, matches, spellings, text_of
from manyheads.io.table import Column

BOUND = r"^([<>≤≥])=? ?"  # as a laboratory writes a value that lies beyond what it can measure
_FIRST_CELLS = 100  # which are enough to show a column's unit, and mostly its decimal mark
_RESPELLINGS = [
    (BOUND, ""),
    (r"^\(([^-].*)\)$|^([^-].*\d)-$", r"-\1\2"),  # an accountant's negatives
    (r"^(-?)\p{Sc} ?| ?[\p{Sc}%]$|^\+", r"\1"),
    ("(?i)^true$", "1"),
    ("(?i)^false$", "0"),
]
_UNIT = re.compile(
    r"[-+(]*(?:([A-Z]{0,2}[$€£¥₹]|[A-Z]{3}(?= )) ?)?-?\.?\d[\d.,' ]*?(?: ?([%$€£¥₹]|[^\W\d_][^\s\d]{0,7}|°[CF]?))?[-)]?"
)
_CLEAR_POINT = re.compile(r"-?(0?\.\d+|\d{4,}\.\d+|\d+\.(\d{1,2}|\d{4,}))([eE][+-]?\d+)?")


class Readings(NamedTuple):
    """A column's values under each decimal mark. A cell that only one mark can read has that value under both."""

    by_point: np.ndarray
    by_comma: np.ndarray
    stray: np.ndarray
    shown_mark: str | None  # that most of those cells need

    @property
    def is_open(self) -> np.ndarray:
        return np.abs(self.by_point - self.by_comma) > 0


def plain_values(cells: Any) -> np.ndarray | None:
    """Most columns are typed, or plain numbers throughout. A point is taken for the decimal mark."""
    if is_text(cells):
        if (numbers := _cast(cells)) is None:
            text = pc.ascii_trim_whitespace(cells)
            numbers = _cast(pc.if_else(pc.equal(text, ""), None, text))
        cells = cells if numbers is None else numbers
    is_typed = is_numeric(cells) or pa.types.is_boolean(cells.type)
    return as_array(cells.cast(pa.float64(), safe=False)) if is_typed else None


def readings(column: Column, unit: str = "") -> Readings:
    text, indices = spellings(column)
    bare = pc.replace_substring_regex(text, rf"(\d) ?\Q{unit}\E$|^(-?)\Q{unit}\E ?", r"\1\2") if unit else text
    for form, plain in _RESPELLINGS:
        bare = pc.replace_substring_regex(bare, form, plain)
    divisor = np.where(matches(text, "%$"), 100, 1)
    point, comma = ((_values(bare, *marks) / divisor)[indices] for marks in (".,", ",."))
    if column.numbers is not None:
        point, comma = (np.where(np.isnan(column.numbers), values, column.numbers) for values in (point, comma))
    only_point, only_comma = np.isnan(comma) & ~np.isnan(point), np.isnan(point) & ~np.isnan(comma)
    votes = int(only_point.sum() - only_comma.sum())
    stray = (np.isnan(point) & np.isnan(comma) & matches(text, ".")[indices]) | matches(text, BOUND)[indices]
    mark = None if votes == 0 else "." if votes > 0 else ","
    return Readings(np.where(only_comma, comma, point), np.where(only_point, point, comma), stray, mark)


def shown_mark(column: Column) -> str | None:
    """The decimal mark that the column's own cells show, if it is one of numbers."""
    if not has_mark(column):
        return None
    if plain_values(column.cells) is not None and clear_point(column):
        return "."
    read = readings(column, unit_of(column))
    return read.shown_mark if np.isfinite(read.by_point).sum() > read.stray.sum() else None


def clear_point(column: Column) -> str | None:
    """A point, if one of the first cells has one that can only be a decimal mark."""
    first = filter(None, column.cells[:_FIRST_CELLS].to_pylist())
    return "." if any(_CLEAR_POINT.fullmatch(cell.strip()) for cell in first) else None


def has_mark(column: Column, marks: str = ".,") -> bool:
    return is_text(column.cells) and any(pc.any(pc.match_substring(column.cells, mark)).as_py() for mark in marks)


def unit_of(column: Column) -> str:
    """The sign or word that stands with nearly all of the first numbers, such as $, % or kg."""
    if not is_text(column.cells):
        return ""
    first = column.cells[:_FIRST_CELLS].to_pylist()
    if not all(first):
        first = column.cells.filter(pc.not_equal(column.cells, ""))[:_FIRST_CELLS].to_pylist()
    if not re.search(r"[^-\d.,e ]", "".join(first)):
        return ""
    units = Counter(found[1] or found[2] or "" for cell in first if (found := _UNIT.fullmatch(cell.strip())))
    return next((unit for unit, count in units.items() if count >= 0.9 * units.total()), "")


def check_one_unit(column: Column) -> None:
    """Two currencies are no one quantity, and nor are many percentages beside many bare numbers."""
    text = text_of(column)
    signs = pc.extract_regex(text.filter(matches(text, r"\d")), r"(?P<sign>[\p{Sc}%]|$)").field(0).value_counts()
    shares = dict(zip(signs.field(0).to_pylist(), as_array(signs.field(1)) / max(1, len(text)), strict=True))
    if len(shares.keys() - {""}) > 1 or min(shares.get("%", 0), shares.get("", 0)) > 0.1:
        units = listed([sign or "none" for sign in shares])
        raise InputError(f"{column.source.name}: column {column.name!r} has the units {units}. Convert it to one.")


def _values(bare: Any, decimal: str, thousands: str) -> np.ndarray:
    as_in_india = rf"[1-9]\d?({re.escape(thousands)}\d\d)+[{thousands}]\d{{3}}"
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands} ']\d{{3}})+|{as_in_india})"
    is_number = pc.match_substring_regex(bare, rf"^-?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?$")
    digits = pc.replace_substring_regex(pc.if_else(is_number, bare, None), f"[{thousands} ']", "")
    return as_array(pc.replace_substring(digits, decimal, ".").cast(pa.float64()))


def _cast(text: Any) -> Any:
    with suppress(pa.ArrowInvalid):
        if len(text) > _FIRST_CELLS:  # a cast that fails is slow, so it is tried on a few cells first
            text[:_FIRST_CELLS].cast(pa.float64())
        return text.cast(pa.float64())
    return None
