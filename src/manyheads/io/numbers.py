"""Cells as numbers, however they are spelled. Only the likes of 1.234 and 1,234 depend on a decimal mark."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyheads.errors import InputError
from manyheads.io.cells import Parsed, flags, is_numeric, is_text, matches, spellings
from manyheads.io.table import Column

_FIRST_CELLS, _FIRST_MARKS = 100, 20  # which are enough to show a column's unit, and mostly its decimal mark
_RESPELLINGS = [
    (r"^\(([^-].*)\)$|^([^-].*\d)-$", r"-\1\2"),  # an accountant's negatives
    (r"^(-?)\p{Sc} ?| ?[\p{Sc}%]$|^\+", r"\1"),
    ("(?i)^true$", "1"),
    ("(?i)^false$", "0"),
]
_UNIT = re.compile(r"[-+(]*(?:([$€£¥₹]) ?)?-?\.?\d[\d.,' ]*?(?: ?([%$€£¥₹]|[^\W\d_][^\s\d]{0,7}|°[CF]?))?[-)]?")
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


def read_numbers(column: Column, mark: str | None, unit: str = "") -> Parsed:
    """It stops at a cell that has two readings, if there is no `mark` or the column's other cells speak against it."""
    if (values := plain_values(column.cells, whole=mark != ".")) is not None:
        return _finite(values, np.zeros(len(column), dtype=bool))
    read = readings(column, unit)
    is_settled = column.source.options.decimal or (mark and read.shown_mark in (None, mark))
    if read.is_open.any() and not is_settled:
        key = column.source.key("decimal")
        remedy = f"could have a decimal mark or a thousands separator. Give the decimal mark: {key}=. or {key}=,"
        raise InputError(column.complaint(read.is_open, remedy))
    return _finite(read.by_comma if mark == "," else read.by_point, read.stray)


def shown_mark(column: Column, unit: str = "") -> str | None:
    """The decimal mark that the column's own cells show, if it is one of numbers."""
    if not is_text(column.cells):
        return None
    first = [cell.strip() for cell in column.cells[:_FIRST_MARKS].to_pylist() if cell]
    if 2 * sum(bool(_CLEAR_POINT.fullmatch(cell)) for cell in first) > len(first):
        return "."
    if not has_mark(column):
        return None
    read = readings(column, unit)
    return read.shown_mark if np.isfinite(read.by_point).sum() > read.stray.sum() else None


def has_mark(column: Column, marks: str = ".,") -> bool:
    return is_text(column.cells) and any(pc.any(pc.match_substring(column.cells, mark)).as_py() for mark in marks)


def unit_of(column: Column) -> str:
    """The sign or word that stands with nearly all of the first numbers, such as $, % or kg."""
    first = column.cells.drop_null()[:_FIRST_CELLS].to_pylist() if is_text(column.cells) else []
    if not re.search(r"[^-\d.,e ]", "".join(first)):
        return ""
    units = Counter(found[1] or found[2] or "" for cell in first if (found := _UNIT.fullmatch(cell.strip())))
    return next((unit for unit, count in units.items() if count >= 0.9 * units.total()), "")


def readings(column: Column, unit: str = "") -> Readings:
    text, indices = spellings(column)
    bare = pc.replace_substring_regex(text, rf"(\d) ?\Q{unit}\E$", r"\1") if unit else text
    for form, plain in _RESPELLINGS:
        bare = pc.replace_substring_regex(bare, form, plain)
    divisor = np.where(matches(text, "%$"), 100, 1)
    point, comma = ((_values(bare, *marks) / divisor)[indices] for marks in (".,", ",."))
    only_point, only_comma = np.isnan(comma) & ~np.isnan(point), np.isnan(point) & ~np.isnan(comma)
    votes = int(only_point.sum() - only_comma.sum())
    stray = np.isnan(point) & np.isnan(comma) & flags(pc.not_equal(text, ""))[indices]
    mark = None if votes == 0 else "." if votes > 0 else ","
    return Readings(np.where(only_comma, comma, point), np.where(only_point, point, comma), stray, mark)


def with_a_point(text: Any, mark: str) -> Any:
    """Numbers that have this decimal `mark`, spelled so that only a point can read them. Other cells stay."""
    thousands = "." if mark == "," else ","
    is_number = pc.match_substring_regex(text, rf"^[-+(]*(\p{{Sc}} ?)?-?{_digits(mark, thousands)}( ?[^\s\d]{{1,8}})?$")
    respelled = pc.replace_substring(pc.replace_substring(text, thousands, ""), mark, ".")
    return pc.if_else(is_number, pc.replace_substring_regex(respelled, r"(\.\d{3})(\D|$)", r"\10\2"), text)


def _digits(decimal: str, thousands: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands} ']\d{{3}})+)"
    return rf"({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?"


def _values(bare: Any, decimal: str, thousands: str) -> np.ndarray:
    is_number = pc.match_substring_regex(bare, f"^-?{_digits(decimal, thousands)}$")
    digits = pc.replace_substring_regex(pc.if_else(is_number, bare, None), f"[{thousands} ']", "")
    return flags(pc.replace_substring(digits, decimal, ".").cast(pa.float64()))


def plain_values(cells: Any, whole: bool) -> np.ndarray | None:
    """Most columns are typed, or plain numbers throughout, and need no closer look."""
    if is_text(cells):
        kind = pa.int64() if whole else pa.float64()
        if (numbers := _cast(cells, kind)) is None:
            text = pc.ascii_trim_whitespace(cells)
            numbers = _cast(pc.if_else(pc.equal(text, ""), None, text), kind)
        cells = cells if numbers is None else numbers
    return flags(cells.cast(pa.float64(), safe=False)) if is_numeric(cells) else None


def _cast(text: Any, kind: Any) -> Any:
    with suppress(pa.ArrowInvalid):
        if len(text) > _FIRST_CELLS:  # a cast that fails is slow, so it is tried on a few cells first
            text[:_FIRST_CELLS].cast(kind)
        return text.cast(kind)
    return None


def _finite(values: np.ndarray, stray: np.ndarray) -> Parsed:
    infinite = np.isinf(values)
    return Parsed(np.where(infinite, np.nan, values), stray | infinite)
