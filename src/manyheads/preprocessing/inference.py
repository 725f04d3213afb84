"""What a column is taken for. It is left out only where that is certain to lose nothing, and where it can be read in
two ways, the fit is offered both."""

import re
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from itertools import combinations
from typing import Any

import numpy as np

from manyheads.errors import listed
from manyheads.io.table import Column, Quantities, is_text, matches, spellings
from manyheads.preprocessing.categories import Categories, Codes
from manyheads.preprocessing.content import Embedded, Vector, Words, holds_images, names_images, vector_width, words_in
from manyheads.preprocessing.quantities import Number, is_constant
from manyheads.preprocessing.terms import Term, unused_name

EncoderFor = Callable[[str], Any]  # the pretrained encoder of "text" or of "image", or None

_NO_NAME = re.compile(r"(?i)column \d+|unnamed: 0(\.\d+)?")  # as an index has in a file
_ID_NAME = re.compile(
    r"(?i:^(id|index|key|no\.?|row[ _]?(id|no|number)?|(user|customer|item)id)$|[ _.-]id$|^id[ _.-])|[a-z]I[dD]$"
)
_FEWEST_ROW_NUMBERS = 20
_NEARLY_ALL = 0.9
_FEWEST_ROWS_OF_A_CODE = 5
_MANY_ONE_OFFS = 0.1  # of the rows. As many new rows will be of no known category.
_LONG_PHRASE, _MOST_PHRASES = 5, 50  # so long ones are texts even if they repeat, unless there are so few
_MOST_PAIRED_DATES, _DAY_DIGITS = 5, 8
_SAMPLE = 20_000  # different cells


class Reading(Enum):
    QUANTITY = "quantity"
    CATEGORIES = "categories"
    CATEGORIES_AND_TEXT = "categories and text"
    TEXT = "text"
    VECTOR = "vector"
    IMAGE = "image"
    EMPTY = "empty"
    CONSTANT = "constant"
    IDENTIFIER = "an identifier"
    ROW_NUMBER = "a row number"
    LOST_IMAGES = "an identifier, or names of images that are not found"

    @property
    def is_left_out(self) -> bool:
        return self in (Reading.EMPTY, Reading.CONSTANT) or self.names_rows

    @property
    def names_rows(self) -> bool:
        return self in (Reading.IDENTIFIER, Reading.ROW_NUMBER, Reading.LOST_IMAGES)


def reading_of(column: Column, asked: str | None) -> Reading:
    """`asked` is what the user has said of the column: "text", "categorical", or "picked" to use it at all."""
    if asked == "text":
        return Reading.TEXT
    if column.quantities and not np.isnan(values := column.quantities.values).all():
        if asked != "picked" and column.quantities.kind == "number" and _is_a_row_number(column.name, values):
            return Reading.ROW_NUMBER
        if not _has_codes_of_one_value(column, values):
            return Reading.CONSTANT if is_constant(column.quantities) else Reading.QUANTITY
    may_be_more = asked != "categorical" and not column.is_categorical
    if may_be_more and vector_width(column):
        return Reading.VECTOR
    if may_be_more and holds_images(column):
        return Reading.IMAGE
    return _reading_of_names(column, may_be_more)


def terms_of(column: Column, reading: Reading, encoder_for: EncoderFor) -> list[Term]:
    terms: list[Term] = []
    if reading is Reading.QUANTITY and column.quantities:
        terms += [Number.learn(column.name, column.quantities), Codes.learn(column)]
    if reading in (Reading.CATEGORIES, Reading.CATEGORIES_AND_TEXT):
        terms.append(Categories.learn(column))
    if reading is Reading.VECTOR:
        terms.append(Vector(column.name, vector_width(column)))
    if reading in (Reading.TEXT, Reading.CATEGORIES_AND_TEXT, Reading.IMAGE):
        encoder = encoder_for(kind := "image" if reading is Reading.IMAGE else "text")
        terms.append(Words.learn(column) if encoder is None else Embedded(column.name, encoder.width, kind, encoder))
    return [term for term in terms if term.width]


def durations_between(dates: list[Column], taken: set[str]) -> list[Number]:
    """A trip's length is lost in the spread of its start and its end, so it is offered too."""
    durations = []
    for first, second in combinations(dates[:_MOST_PAIRED_DATES], 2):
        assert first.quantities
        assert second.quantities
        days = second.quantities.values - first.quantities.values
        if len(np.unique(days[~np.isnan(days)].round(_DAY_DIGITS))) > 1:
            number = Number.learn(
                unused_name(f"{second.name} − {first.name}", taken),
                Quantities("duration", days, np.zeros(0, dtype=bool)),
            )
            durations.append(replace(number, between=[second.name, first.name]))
    return durations


def outcome_of(column: Column, reading: Reading, terms: list[Term]) -> str:
    """What became of the column, for the summary."""
    if not terms:
        return f"left out: {reading.value if reading.is_left_out else 'nothing in it repeats'}"
    return "; ".join(_described(term, column) for term in terms if not isinstance(term, Codes))


def chosen_part(term: Term) -> str | None:
    """What to say of a term that the fit may choose, or that is no column's own."""
    if isinstance(term, Codes):
        return f"also {term.width:,} categories"
    if isinstance(term, Number):
        return "days between the two" if term.between else None
    return {"curve": "a curve", "pair": "the two together"}.get(term.kind)


def is_named_like_an_id(name: str) -> bool:
    return bool(_ID_NAME.search(name))


def is_ordered(values: np.ndarray) -> bool:
    """Whether many different values only rise, or only fall."""
    steps = np.diff(values[~np.isnan(values)])
    return bool(np.count_nonzero(steps) >= _FEWEST_ROW_NUMBERS - 1 and ((steps >= 0).all() or (steps <= 0).all()))


def _is_a_row_number(name: str, values: np.ndarray) -> bool:
    """One would leak the label of a file that is sorted by it."""
    values = values[~np.isnan(values)]
    if len(values) < _FEWEST_ROW_NUMBERS or (values != values.round()).any():
        return False
    if _NO_NAME.fullmatch(name) and (np.diff(values) == 1).mean() > _NEARLY_ALL:
        return True  # the index of frames that were joined starts again
    if _NO_NAME.fullmatch(name) or is_named_like_an_id(name):  # a row that was entered twice changes nothing
        return len(np.unique(values)) > _NEARLY_ALL * len(values)
    return is_ordered(values) and bool(np.diff(values).all())


def _has_codes_of_one_value(column: Column, values: np.ndarray) -> bool:
    """Such as 007 and 7, or integers that a float cannot tell apart."""
    if not (is_text(column.cells) or np.nanmax(np.abs(values)) >= 2**53):
        return False
    text, indices = spellings(column)
    is_a_code = matches(text, r"^\d+$") & (np.bincount(indices) >= _FEWEST_ROWS_OF_A_CODE)
    return bool(is_a_code.sum() > len(np.unique(values[is_a_code[indices]])))


def _reading_of_names(column: Column, may_be_text: bool) -> Reading:
    text, indices = spellings(column)
    is_filled = matches(text, ".")
    counts, text = np.bincount(indices)[is_filled], text.filter(is_filled)
    if not len(counts):
        return Reading.EMPTY
    if counts[0] == len(column):
        return Reading.CONSTANT
    one_offs = (counts == 1).sum() / counts.sum()
    if may_be_text and names_images(column):  # whose folders would give the label away
        return Reading.LOST_IMAGES if one_offs == 1 else Reading.CATEGORIES
    if may_be_text and (one_offs > _MANY_ONE_OFFS or len(counts) > _MOST_PHRASES):
        length, repeats = words_in(text[:: 1 + len(text) // _SAMPLE].to_pylist())
        if repeats and (one_offs > 0.5 or (length >= _LONG_PHRASE and len(counts) > _MOST_PHRASES)):
            return Reading.TEXT
        if repeats and one_offs > _MANY_ONE_OFFS:
            return Reading.CATEGORIES_AND_TEXT
    # Where most cells are missing, that a row has one at all may tell.
    return Reading.IDENTIFIER if one_offs == 1 and counts.sum() > _NEARLY_ALL * len(column) else Reading.CATEGORIES


def _described(term: Any, column: Column) -> str:
    if isinstance(term, Number) and column.quantities:
        missing = np.isnan(column.quantities.values).sum()
        filled = f", {missing:,} missing filled with the mean" if missing else ""
        return term.kind + (f" in {term.unit}" if term.unit else "") + filled
    if isinstance(term, Categories):
        shown = [f"{value[:20]}…" if len(value) > 20 else value or "(missing)" for value in term.values]
        return f"{term.width:,} categories: {listed(shown, 4)}"
    if isinstance(term, Words):
        return f"text: TF-IDF of {len(term.words):,} word n-grams and {len(term.letters):,} character n-grams"
    if isinstance(term, Embedded):
        return f"{'text' if term.kind == 'text' else 'images'}, encoded by {term.encoder.name}"
    return f"vector of {term.width} numbers"
