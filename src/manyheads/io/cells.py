"""Cells as text, whatever their type."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyheads.errors import InputError
from manyheads.io.table import MISSING, Column, Table

_PADDING = " \t\r\n\0\u00a0\u3000\u200b\ufeff"
_MISSING = pa.array(MISSING)


def is_text(cells: Any) -> bool:
    return pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)


def is_numeric(cells: Any) -> bool:
    return pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type)


def is_lists(cells: Any) -> bool:
    return pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type) or pa.types.is_fixed_size_list(cells.type)


def is_plain(cells: Any) -> bool:
    """Whether each cell is one value that has a reading as text."""
    return not (pa.types.is_nested(cells.type) or "binary" in str(cells.type))


def as_array(cells: Any) -> np.ndarray:
    return cells.to_numpy(zero_copy_only=False)


def matches(text: Any, pattern: str) -> np.ndarray:
    return as_array(pc.match_substring_regex(text, pattern))


def text_of(column: Column) -> Any:
    """Each cell as it was typed, without padding. Null and NaN become the empty string."""
    cells = column.cells
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    elif pa.types.is_nested(cells.type) and "binary" not in str(cells.type):
        cells = pa.array([None if cell is None else str(cell) for cell in cells.to_pylist()])
    try:
        return pc.utf8_trim(cells.cast(pa.string()).fill_null(""), _PADDING)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        remedy = f"Give images as the paths of their files, or leave it out with {column.source.key('drop')}."
        raise InputError(f"{column.source.name}: column {column.name!r} holds bytes. {remedy}") from error


def is_filled(column: Column) -> np.ndarray:
    if is_text(column.cells):
        return as_array(pc.not_equal(text_of(column), ""))
    return ~as_array(column.cells.is_null(nan_is_null=True))


def empty_rows(table: Table) -> np.ndarray:
    rows, is_empty = np.arange(len(table)), np.zeros(len(table), dtype=bool)
    for place in range(len(table.names)):
        rows = rows[~is_filled(table.subset(rows).column(place))] if len(rows) else rows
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
    return pc.if_else(pc.is_in(pc.ascii_lower(text), _MISSING), "", text), encoded.indices.to_numpy()


def caseless(text: str) -> str:
    """The same for a word and its capitals, also in German and in Turkish, whose i loses or keeps a dot."""
    return text.upper().casefold().replace("\u0307", "")


def folded(value: str) -> str:
    """One spelling for those that differ only as slips of the hand do, or as a type and its text."""
    plain = caseless(unicodedata.normalize("NFKC", value).strip(_PADDING))
    plain = re.sub(r"(?<=-\d\d) 00:00:00(\.0+)?$|(?<=:\d\d)\.0+$|(?<=\d)[.,]0$|\.$", "", plain)
    return re.sub(r"^0+(?=\d+$)", "", plain)
