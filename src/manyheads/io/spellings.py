"""Cells as numbers, dates and durations, however they are spelled."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from manyheads.errors import InputError, listed
from manyheads.io.table import Column, Quantities, as_array, is_numeric, is_text, matches, spellings, text_of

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
_YEAR_FIRST = r"^(\d{4})[-/.年](\d{1,2})[-/.月](\d{1,2})日?"
_YEAR_LAST = r"^(?P<first>\d{1,2})(?P<mark>[-/]|\. ?)(?P<second>\d{1,2})(?:[-/]|\. ?)(?P<year>\d{4})\b"
_SHORT_YEAR = r"^(\d{1,2}[-/]\d{1,2}[-/]|\d\d\.\d\d\.)"
_MONTH_ALONE = r"^((?:19|20)\d\d)[-/](0[1-9]|1[0-2])$"
_TIME_ALONE = r"(?i)^([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?( ?[ap]m)?$"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_SPELLED_OUT = rf"(?i)^([a-z]+,? )?(\d{{1,2}}\w*[ .-]+{_MONTH}|{_MONTH}\.? \d{{1,2}}\w*)[ ,.-]+\d{{2,4}}\b"
_SERIAL, _SERIAL_OF_1970 = r"^[1-7]\d{4}(\.\d+)?$", 25569
_DURATION = r"^-?\d+ days?(,? \+?\d+:\d\d:\d\d(\.\d+)?)?$|^\d+:\d\d:\d\d"
_ZONES = {
    "-08": "PST",
    "-07": "PDT|MST",
    "-06": "MDT|CST",
    "-05": "CDT|EST",
    "-04": "EDT",
    "+00": "UTC|GMT|WET",
    "+01": "CET|BST|WEST",
    "+02": "CEST|EET",
    "+03": "EEST|MSK",
    "+09": "JST|KST",
    "+10": "AEST",
    "+11": "AEDT",
}
DAY_FIRST, MONTH_FIRST = "day-first", "month-first"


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


def read_dates(column: Column, order: str | None) -> Quantities:
    if pa.types.is_timestamp(column.cells.type) or pa.types.is_date(column.cells.type):
        days = _days(pd.to_datetime(column.cells.to_pandas(), utc=True))
        return Quantities("date", days, np.zeros(len(column), dtype=bool))
    text, indices = spellings(column)
    turned_round = r"\4-\3-\1" if order == DAY_FIRST else r"\4-\1-\3"
    dated = pc.replace_substring_regex(_with_centuries(text), _YEAR_LAST, turned_round)
    for form, plain in ((_MONTH_ALONE, r"\1-\2-01"), (_TIME_ALONE, r"1970-01-01 \0"), (_YEAR_FIRST, r"\1-\2-\3")):
        dated = pc.replace_substring_regex(dated, form, plain)
    for offset, zones in _ZONES.items() if matches(dated, " [A-Z]{3,4}$").any() else ():
        dated = pc.replace_substring_regex(dated, f" ({zones})$", f"{offset}:00")

    days = np.full(len(text), np.nan)
    for form, date_format in ((_YEAR_FIRST, "ISO8601"), (f"{_YEAR_FIRST}|{_SPELLED_OUT}", "mixed")):
        if (todo := np.isnan(days) & matches(dated, form)).any():
            cells = dated.filter(todo).to_pandas()
            days[todo] = _days(pd.to_datetime(cells, format=date_format, utc=True, errors="coerce"))
    serial = matches(text, _SERIAL)  # a spreadsheet's own count of days
    days[serial] = text.filter(serial).cast(pa.float64()).to_numpy() - _SERIAL_OF_1970
    return _of_each_cell("date", days, text, indices)._replace(spelling=order)


def shown_order(column: Column, usual: str | None = None) -> str | None:
    """Of day and month: as a day above 12 shows, as the user says, day-first for dates with points, or as `usual`."""
    if not is_text(column.cells):
        return usual
    text = spellings(column)[0]
    if usual is None and not column.source.options.dates:
        _refuse_a_short_year_that_may_come_first(column, text)
    dated = _with_centuries(text)
    first, second = _first_and_second(dated)
    if votes := int((first > 12).sum() - (second > 12).sum()):
        return DAY_FIRST if votes > 0 else MONTH_FIRST
    have_points = matches(dated, r"^\d{1,2}\. ?\d{1,2}\. ?\d{4}").any()
    return column.source.options.dates or (DAY_FIRST if have_points else usual)


def read_durations(column: Column) -> Quantities:
    """Text is read as pandas and Python write it."""
    if pa.types.is_duration(column.cells.type):
        seconds = column.cells.to_pandas().dt.total_seconds().to_numpy(float)
        return Quantities("duration", seconds, np.zeros(len(column), dtype=bool))
    text, indices = spellings(column)
    seconds, todo = np.full(len(text), np.nan), matches(text, _DURATION)
    if todo.any():
        seconds[todo] = pd.to_timedelta(text.filter(todo).to_pandas(), errors="coerce").dt.total_seconds()
    return _of_each_cell("duration", seconds, text, indices)


def _refuse_a_short_year_that_may_come_first(column: Column, text: Any) -> None:
    """24-11-30 reads from either end. Years vary less than days, so it is in doubt if the last part varies more."""
    found = pc.extract_regex(text, r"^(?P<first>\d\d)[-/.](?P<month>\d\d)[-/.](?P<last>\d\d)\b").drop_null()
    first, month, last = (as_array(pc.struct_field(found, place).cast(pa.int64())) for place in range(3))
    if 2 * len(found) > len(text) and month.max() <= 12 and last.max() <= 31 and len({*last}) > len({*first}):
        what = f"could have the year first or last. Write dates as 2024-01-31, or give {column.source.key('dates')}."
        raise InputError(column.complaint(matches(text_of(column), r"^\d\d[-/.]"), what))


def _with_centuries(text: Any) -> Any:
    text = pc.replace_substring_regex(text, _SHORT_YEAR + r"([0-3]\d)\b", r"\120\2")
    return pc.replace_substring_regex(text, _SHORT_YEAR + r"([4-9]\d)\b", r"\119\2")


def _first_and_second(dated: Any) -> tuple[np.ndarray, np.ndarray]:
    """The two numbers before a year that comes last; 0 in any other cell."""
    parts = pc.extract_regex(dated, _YEAR_LAST)
    first, second = (
        as_array(pc.struct_field(parts, name).cast(pa.int64()).fill_null(0)) for name in ("first", "second")
    )
    is_date = np.minimum(first, second) <= 12
    return np.where(is_date, first, 0), np.where(is_date, second, 0)


def check_order(column: Column, order: str | None) -> None:
    """Stop at a date that has no reading in this `order`, or two readings if there is none."""
    if not is_text(column.cells):
        return
    text, indices = spellings(column)
    first, second = (part[indices] for part in _first_and_second(_with_centuries(text)))
    key = column.source.key
    wrong = first != second if order is None else (second if order == DAY_FIRST else first) > 12
    if wrong.any():
        what = f"is not {order}, as the other dates are" if order else "could have the day or the month first"
        remedy = f"Write dates as 2024-01-31, or give {key('dates', DAY_FIRST)} or {key('dates', MONTH_FIRST)}."
        raise InputError(column.complaint(wrong, f"{what}. {remedy}"))


def _of_each_cell(kind: str, values: np.ndarray, text: Any, indices: np.ndarray) -> Quantities:
    return Quantities(kind, values[indices], (np.isnan(values) & as_array(pc.not_equal(text, "")))[indices])


def _days(moments: Any) -> np.ndarray:
    return ((moments - pd.Timestamp(0, tz="UTC").as_unit("s")) / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)
