"""Decide from the training rows what a column is, or why it is left out."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyheads.errors import listed
from manyheads.io.cells import Parsed, folded, is_plain, is_text
from manyheads.io.dates import MONTH_FIRST, is_typed_as_dates, read_dates, read_durations, shown_order
from manyheads.io.dialect import DecimalMarks
from manyheads.io.numbers import has_mark, read_numbers, readings, unit_of
from manyheads.io.table import Column
from manyheads.preprocessing.columns import (
    Categories,
    ColumnEncoder,
    Date,
    Duration,
    Number,
    Vector,
    categories_of,
    is_vectors,
)
from manyheads.preprocessing.embedded import EmbeddedImage, EmbeddedText, holds_images, names_images
from manyheads.preprocessing.words import Words, is_prose, words_in_a_cell

MAX_CATEGORIES = 100_000
_IDENTIFIER_NAME = re.compile(
    r"(?i:^(id|index|key|row|no\.?|column \d+|unnamed.*|__index.*)$|[ _.-]id$|^id[ _.-])|[a-z]I[dD]$"
)
_FEWEST_MISSING_TO_MARK, _MANY_VALUES = 10, 20
_ROUNDING = 1e-12  # of a value, within which another is the same
# A value is an outlier beyond so many times the upper quartile of the distances from the median. For normal values that
# is 9 deviations. The bounds lie so many deviations outside the other values.
_OUTLIER, _MARGIN = 8, 2

# Long phrases are text even if they repeat, unless there are so few different ones.
_LONG_PHRASE, _MOST_PHRASES = 5, 50
_SAMPLE_ROWS = 1000

Verdict = tuple[ColumnEncoder | None, str]
EncoderFor = Callable[[str], Any]  # the pretrained encoder of "text" or of "image", or None


def infer_feature(column: Column, marks: DecimalMarks, asked: str | None, encoder_for: EncoderFor) -> Verdict:
    """`asked` is what the user has said of the column: "text", "categorical", or "picked" to use it at all."""
    if asked == "text":
        return _text(column, encoder_for)
    if asked != "categorical" and holds_images(column):
        encoder = encoder_for("image")
        return EmbeddedImage(column.name, encoder.width, encoder=encoder), f"images, encoded by {encoder.name}"
    plain, outcome = infer_column(column, marks, asked == "picked", asked == "categorical")
    may_be_text = is_text(column.cells) and asked != "categorical" and not column.is_categorical
    if may_be_text and not isinstance(plain, Number) and _is_free_text(column, plain):
        return _text(column, encoder_for)
    if plain is None and names_images(column):
        return (
            None,
            f"left out: an identifier, or names of images that are not found from {column.source.folder.resolve()}",
        )
    return plain, outcome


def _is_free_text(column: Column, plain: ColumnEncoder | None) -> bool:
    different = len(column.cells.unique())
    # "Support ticket no 1000" is an identifier, whose digits would leak the label of a file that is sorted by it.
    sample = column.cells[:: 1 + len(column) // _SAMPLE_ROWS]
    if len(pc.replace_substring_regex(sample, r"\p{N}+", "").unique()) <= len(sample.unique()) / _MANY_VALUES:
        return False
    if plain is None or different > max(10, len(column) / 2):
        return different > 2 and is_prose(column)
    return different > _MOST_PHRASES and words_in_a_cell(column) >= _LONG_PHRASE


def _text(column: Column, encoder_for: EncoderFor) -> Verdict:
    if (encoder := encoder_for("text")) is not None:
        return EmbeddedText(column.name, encoder.width, encoder=encoder), f"text, encoded by {encoder.name}"
    if (words := Words.learn(column)) is None:
        return None, "left out: text in which nothing repeats"
    return words, f"text: TF-IDF of {len(words.words):,} word n-grams and {len(words.letters):,} character n-grams"


def infer_column(column: Column, marks: DecimalMarks, is_picked: bool, is_categorical: bool) -> Verdict:
    """The encoder and a few words on it. A column that the user picked by name is never taken for an identifier."""
    cells = column.cells
    if is_vectors(column):
        lengths = pc.list_value_length(cells).drop_null()
        width = pc.mode(lengths)[0]["mode"].as_py() if len(lengths) else 0
        return (Vector(column.name, width), f"vector of {width} numbers") if width else (None, "left out: empty")
    if not is_plain(cells):
        return None, f"left out: it holds {cells.type}"
    if is_categorical or column.is_categorical or _holds_codes(column):
        return _categories(column, is_picked or is_categorical)
    if not pa.types.is_temporal(cells.type) and (verdict := _number(column, marks, is_picked)):
        return verdict
    if not is_typed_as_dates(cells) and _is_mostly_read(column, durations := read_durations(column, has_days=True)):
        return _scaled(Duration, column, durations)
    order = column.source.options.dates or shown_order(column)
    if _is_mostly_read(column, dates := read_dates(column, order or MONTH_FIRST)):
        return _scaled(Date, column, dates if order else read_dates(column, None), order=order)  # which may stop
    return _categories(column, is_picked)


def _holds_codes(column: Column) -> bool:
    """Digits with a leading zero, such as 01007, name something and measure nothing."""
    if not is_text(column.cells):
        return False
    text = pc.ascii_ltrim_whitespace(column.cells)
    from_zero = text.filter(pc.starts_with(text, "0"))
    return bool(pc.any(pc.and_(pc.ascii_is_decimal(from_zero), pc.not_equal(from_zero, "0"))).as_py())


def _number(column: Column, marks: DecimalMarks, is_picked: bool) -> Verdict | None:
    if (unit := unit_of(column)) == "days":  # as pandas writes a duration
        return None
    mark = marks.of(column, unit)
    if mark is None and has_mark(column):
        read = readings(column, unit)  # only a column of numbers is worth a question about its mark
        if not _is_mostly_read(column, Parsed(read.by_point, read.stray)):
            return None
    numbers = read_numbers(column, mark, unit)
    if not _is_mostly_read(column, numbers):
        return None
    if not is_picked and _is_identifier(column.name, numbers.values):
        return None, "left out: an identifier"
    return _scaled(Number, column, numbers, decimal=mark, unit=unit)


def _is_mostly_read(column: Column, parsed: Parsed) -> bool:
    """A few stray cells leave a column one of numbers. So do many that spell the same few words, such as "unknown",
    beside numbers that are too varied for categories."""
    read, stray = parsed.values[~np.isnan(parsed.values)], int(parsed.stray.sum())
    if stray <= max(1, 0.05 * len(read)):
        return len(read) > stray
    return len(np.unique(read)) > _MANY_VALUES and len(column.cells.filter(parsed.stray).unique()) <= 3


def _is_identifier(name: str, values: np.ndarray) -> bool:
    """A row number would leak the label of a file that is sorted by it."""
    values = values[~np.isnan(values)]
    if (values != values.round()).any() or (different := len(np.unique(values))) < _MANY_VALUES:
        return False
    is_a_count = different == len(values) and np.ptp(values) < 2.5 * different
    return is_a_count or bool(_IDENTIFIER_NAME.search(name)) or (name.casefold().endswith("id") and is_ordered(values))


def is_ordered(values: np.ndarray) -> bool:
    """Whether many different values only rise, or only fall."""
    steps = np.diff(values[~np.isnan(values)])
    return bool(np.count_nonzero(steps) >= _MANY_VALUES and ((steps >= 0).all() or (steps <= 0).all()))


def _scaled(kind: type[Number], column: Column, parsed: Parsed, **spelling: Any) -> Verdict:
    present = parsed.values[~np.isnan(parsed.values)]
    missing, median = len(column) - len(present), float(np.quantile(present, 0.5, method="lower"))
    # Distances of 0 set no scale, so that a column which is mostly one value keeps its others.
    distances = np.abs(present - median)
    varying = distances[distances > _ROUNDING * abs(median)]
    if not len(varying) and missing < _FEWEST_MISSING_TO_MARK:
        return None, "left out: constant"
    mean, scale, bounds = median, 1.0, (median, median)
    if len(varying):
        reach = float(np.quantile(varying, 0.75, method="lower"))
        inliers = (present[distances / _OUTLIER <= reach] - median) / reach  # in which unit squares cannot overflow
        low, high = inliers.min() - _MARGIN * inliers.std(), inliers.max() + _MARGIN * inliers.std()
        bounds = (float(median + reach * low), float(median + reach * high))
        held = (present.clip(*bounds) - median) / reach
        mean, scale = median + reach * float(held.mean()), reach * float(held.std())
    size = float(np.median(np.abs(present[present != 0]))) if present.any() else 0.0
    seen, marks_missing = (float(present.min()), float(present.max())), missing >= _FEWEST_MISSING_TO_MARK
    encoder = kind(column.name, mean, scale, size, marks_missing, bounds, seen, bool(parsed.stray.any()), **spelling)
    outliers = int(((present < bounds[0]) | (present > bounds[1])).sum()) if len(varying) else 0
    remarks = [encoder.kind + (f" in {encoder.unit}" if encoder.unit else "")]
    remarks += [f"{missing:,} missing filled with the mean"] if missing else []
    return encoder, ", ".join(remarks + ([f"{outliers:,} outliers clipped"] if outliers else []))


def _categories(column: Column, is_picked: bool) -> Verdict:
    seen, indices = categories_of(column)
    counts: Counter[str] = Counter()
    usual: dict[str, str] = {}
    for count, value in sorted(zip(np.bincount(indices).tolist(), seen, strict=True), key=lambda x: (-x[0], x[1])):
        # "dream" is a slip for "Dream" if it is rare, but "Aa" and "AA" are both real if both are common.
        twin = usual.setdefault(folded(value), value)
        counts[value if count >= max(5, 0.1 * counts[twin]) else twin] += count
    filled = len(column) - counts[""]
    if len(counts) < 2:
        return None, "left out: constant" if filled else "left out: empty"
    commonest = sorted(counts, key=lambda value: (-counts[value], value))[:MAX_CATEGORIES]
    kept = [value for value in commonest if counts[value] >= 2]
    covered = sum(counts[value] for value in kept) / len(column)
    varied = len(counts) > 10 and (len(counts) > filled / 2 or covered < 0.8)
    if not kept or (varied and not is_picked):
        return None, f"left out: an identifier ({len(counts):,} different values)"
    rare = f"; {len(counts) - len(kept):,} rarer ones are left out" if len(kept) < len(counts) else ""
    shown = listed([f"{value[:20]}…" if len(value) > 20 else value or "(missing)" for value in kept], 4)
    return Categories(column.name, kept, not rare), f"{len(kept):,} categories: {shown}{rare}"
