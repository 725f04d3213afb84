"""Columns of content: vectors, texts and images that a pretrained encoder reads, and the TF-IDF of a text."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from manyheads.errors import InputError
from manyheads.io.formats import IMAGE_SUFFIXES
from manyheads.io.images import content_hash
from manyheads.io.table import (
    Column,
    as_array,
    caseless,
    is_filled,
    is_lists,
    is_numeric,
    is_text,
    matches,
    spellings,
    text_of,
)
from manyheads.preprocessing.terms import Encoded, Finding, Profile, all_missing, drift_of_a_vector, drift_of_words

_SAMPLE_ROWS = 100
MOST_TERMS = 50_000  # of words and pairs, and as many of letters
_LETTERS_TO_LEARN_FROM = 20_000_000
_TYPED = dict(zip("‘’“”„–—", '\'\'"""--', strict=True))  # which phones and word processors change
# In a script without spaces, each letter counts as a word. Digits, decimal or hexadecimal, are none.
_WORD = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]|(?<![^\W_])(?![\da-f]+(?![^\W_]))[^\W_]+")
_NEARLY_ALL = 0.9


_IMAGE_NAME = rf"(?i)\.({'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)})$"
# As Python and NumPy print a list of numbers, and so as a CSV file holds one.
_NUMBER, _WRAPPING = r"[-+]?(\d+\.?\d*|\.\d+|nan|inf)([eE][-+]?\d+)?", r"np\.\w+\(|[\[\]()]"
_PRINTED_VECTOR = rf"^[\[(]\s*(((np\.\w+\()?{_NUMBER}\)?|\.\.\.)[,\s]*){{2,}}[\])]$"


@dataclass(frozen=True)
class Vector:
    """A list of numbers in each cell, such as an embedding, used as it is."""

    has_telling_names: ClassVar[bool] = False
    name: str
    width: int
    kind: str = "vector"

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name}[{index}]" for index in range(self.width)]

    def drift(self, then: Profile, now: Profile) -> str | None:
        return drift_of_a_vector(then, now)

    def encode(self, column: Column) -> Encoded:
        vectors = np.zeros((len(column), self.width), dtype=np.float32)
        lists = _lists_in(column)
        lengths, is_given = pc.list_value_length(lists).fill_null(self.width).to_numpy(), as_array(lists.is_valid())
        if (wrong := lengths != self.width).any():
            row = int(wrong.argmax())
            raise InputError(f"{column.place(row)}: the vector has {lengths[row]} numbers, not {self.width}.")
        vectors[is_given] = as_array(lists.flatten()).reshape(-1, self.width)
        if (wrong := ~np.isfinite(vectors).all(1)).any():
            raise InputError(f"{column.place(int(wrong.argmax()))}: the vector holds NaN or infinity. Mend or drop it.")
        return Encoded(vectors, [all_missing(column, ~is_given, is_usual=True)])


@dataclass(frozen=True)
class Embedded(Vector):
    """Its kind is "text" or "image"."""

    encoder: Any = field(default=None, compare=False, repr=False)  # which is saved apart

    def items(self, column: Column) -> list[Any]:
        """What the encoder reads of each cell; None for an empty one."""
        return image_paths(column) if self.kind == "image" else [text or None for text in text_of(column).to_pylist()]

    def encode(self, column: Column) -> Encoded:
        vectors, items = np.zeros((len(column), self.width), dtype=np.float32), self.items(column)
        is_given, is_cut = np.array([item is not None for item in items], dtype=bool), np.zeros(len(items), dtype=bool)
        if filled := [item for item in items if item is not None]:
            vectors[is_given] = self.encoder.embed(filled)
        if self.kind == "image":
            return Encoded(vectors, [Finding(column, ~is_given, "names no image", "It adds nothing to a score.")])
        is_cut[is_given] = self.encoder.are_too_long(filled)
        cut = f"is a text of over {self.encoder.max_tokens:,} tokens", "Such a text is cut short there."
        return Encoded(vectors, [Finding(column, is_cut, *cut), all_missing(column, ~is_given, is_usual=True)])


def vector_width(column: Column) -> int:
    """0 unless it is a column of lists of numbers. Printed ones that repeat, as the bins (0, 10] do, are names."""
    if is_text(column.cells):
        column = column.subset(np.flatnonzero(is_filled(column))[:_SAMPLE_ROWS])
        are_printed = matches(text_of(column), _PRINTED_VECTOR)
        if 2 * len(column.cells.filter(are_printed).unique()) <= len(column):
            return 0
        column = column.subset(np.flatnonzero(are_printed))
    elif not (is_lists(column.cells) and is_numeric(column.cells.values)):
        return 0
    lengths = pc.list_value_length(_lists_in(column)).drop_null()
    width, count = pc.mode(lengths)[0].as_py().values() if len(lengths) else (0, 0)
    return width if count > 0.9 * len(lengths) or is_lists(column.cells) else 0


def names_images(column: Column) -> bool:
    """Whether most of its first filled cells end as the name of one does."""
    if not is_text(column.cells):
        return False
    first = column.cells.drop_null()[: 10 * _SAMPLE_ROWS]
    return 2 * matches(pc.utf8_trim_whitespace(first), _IMAGE_NAME).sum() > matches(first, r"\S{5}").sum()


def holds_images(column: Column) -> bool:
    """Whether those names lead to files, and are no mere identifiers."""
    if not names_images(column):
        return False
    sample = column.subset(np.arange(0, len(column), 1 + len(column) // _SAMPLE_ROWS))
    return any(path and os.path.isfile(path) for path in _paths(sample))


def image_paths(column: Column) -> list[Path | None]:
    paths = _paths(column)
    if (is_lost := np.array([bool(path and not os.path.isfile(path)) for path in paths], dtype=bool)).any():
        what = "is no file. Give each image's path from the table's folder, or empty the cell."
        raise InputError(column.complaint(is_lost, what))
    return paths


def image_hashes(column: Column) -> list[bytes]:
    return [content_hash(path) if path else b"" for path in image_paths(column)]


def _lists_in(column: Column) -> Any:
    if is_lists(column.cells) and is_numeric(column.cells.values):
        return column.cells
    text, indices = spellings(column)
    if (is_stray := ~matches(text, f"{_PRINTED_VECTOR}|^$")[indices]).any():
        raise InputError(column.complaint(is_stray, "is no vector, as the other cells are. Mend or empty it."))
    if (is_cut := matches(text, r"\.\.\.")[indices]).any():
        raise InputError(column.complaint(is_cut, "is a vector that was printed only in part. Save it as Parquet."))
    bare = pc.utf8_trim(pc.replace_substring_regex(text, _WRAPPING, ""), ", \t\r\n")
    lists = pc.split_pattern_regex(pc.if_else(pc.equal(text, ""), None, bare), r"[,\s]+")
    return lists.cast(pa.list_(pa.float32())).take(indices)


def _paths(column: Column) -> list[Path | None]:
    """From the table's own folder or, if nothing is there, from the working directory."""
    spelled, indices = spellings(column)
    is_missing = matches(spelled, "^$")[indices]
    paths: list[Path | None] = []
    for cell, line, missing in zip(text_of(column).to_pylist(), column.lines, is_missing, strict=True):
        names = (cell, cell.replace("\\", "/"))  # as Windows writes it
        places = [folder / name for folder in (column.source.part(line).folder, Path()) for name in names]
        paths.append(None if missing else next(filter(os.path.isfile, places), places[0]))
    return paths


@dataclass(frozen=True)
class Words:
    """Each of its two parts has length 1/√2, so that a row has length 1."""

    has_telling_names: ClassVar[bool] = True
    name: str
    words: list[str]
    letters: list[str]  # with a space for a word's edge
    idf: list[float]  # of the words, and then of the letters
    is_caseless: bool = False  # or only in lower case, as in format 2
    kind: str = "words"

    @classmethod
    def learn(cls, column: Column) -> "Words":
        """Of the terms that stand in two rows or more, the commonest are kept."""
        from sklearn.feature_extraction.text import TfidfVectorizer

        texts = text_of(column).to_pylist()
        texts = _CASELESS.spaced(texts[:: 1 + sum(map(len, texts)) // _LETTERS_TO_LEARN_FROM])
        terms: list[list[str]] = []
        idf: list[float] = []
        for analyser in _ANALYSERS:
            try:
                vectoriser = TfidfVectorizer(analyzer=analyser, min_df=2, max_features=MOST_TERMS).fit(texts)
            except ValueError:  # no term repeats
                terms.append([])
            else:
                terms.append(vectoriser.get_feature_names_out().tolist())
                idf += vectoriser.idf_.astype(float).round(5).tolist()
        return cls(column.name, terms[0], terms[1], idf, is_caseless=True)

    @property
    def width(self) -> int:
        return len(self.idf)

    @property
    def feature_names(self) -> list[str]:
        letters = [f"{self.name} letters: {run.replace(' ', '_')}" for run in self.letters]
        return [f"{self.name}: {word}" for word in self.words] + letters

    def drift(self, then: Profile, now: Profile) -> str | None:
        return drift_of_words(then[: len(self.words)], now[: len(self.words)])

    def encode(self, column: Column) -> Encoded:
        texts = (_CASELESS if self.is_caseless else _LOWER_CASE).spaced(text_of(column).to_pylist())
        parts = [_tf_idf(counter.transform(texts), idf) for counter, idf in self._counters]
        missing = np.array([not text for text in texts], dtype=bool)
        return Encoded(sparse.hstack(parts, "csr"), [all_missing(column, missing, is_usual=True)])

    @cached_property
    def _counters(self) -> list[tuple[Any, np.ndarray]]:
        from sklearn.feature_extraction.text import CountVectorizer

        idfs = np.split(np.array(self.idf, dtype=np.float32), [len(self.words)])
        parts = zip(_ANALYSERS, (self.words, self.letters), idfs, strict=True)
        return [
            (CountVectorizer(analyzer=one, vocabulary=terms, dtype=np.float32), idf)
            for one, terms, idf in parts
            if terms
        ]


def words_in(texts: list[str]) -> tuple[float, bool]:
    """How many each of these different texts has, and whether one repeats in some of them but not in all."""
    words = [_WORD.findall(text.casefold()) for text in texts]
    counts = Counter(chain.from_iterable(map(set, words)))
    repeats = any(2 <= count <= _NEARLY_ALL * len(texts) for count in counts.values())
    return sum(map(len, words)) / len(texts), repeats


class _Spacing(dict[int, str]):
    """A table for `str.translate` that folds case, and makes a word of each sign and Chinese character. scikit-learn's
    own pattern would cut the words of Indian scripts at their vowels."""

    def __init__(self, fold: Callable[[str], str]) -> None:
        self._fold = fold

    def spaced(self, texts: list[str]) -> list[str]:
        return [unicodedata.normalize("NFKC", text).translate(self) for text in texts]

    def __missing__(self, code: int) -> str:
        letter = _TYPED.get(chr(code), chr(code))
        is_chinese = unicodedata.name(letter, "").startswith(("CJK", "IDEOGRAPHIC", "HANGZHOU"))
        is_in_a_word = unicodedata.category(letter)[0] in "LMN" and not is_chinese
        return self.setdefault(code, self._fold(letter) if is_in_a_word else f" {letter} ")


_CASELESS, _LOWER_CASE = _Spacing(caseless), _Spacing(lambda letter: letter.lower()[0])


def _tf_idf(counts: Any, idf: np.ndarray) -> Any:
    """What `TfidfVectorizer.transform` goes on to do, less its checks, which take longer than all else for one text."""
    rows = np.arange(counts.shape[0]).repeat(np.diff(counts.indptr))
    counts.data = (1 + np.log(counts.data)) * idf[counts.indices]
    counts.data /= np.sqrt(2 * np.bincount(rows, counts.data**2))[rows]
    return counts


def _words_and_pairs(text: str) -> list[str]:
    words = text.split()
    return [*words, *map(" ".join, pairwise(words))]


def _runs_of_letters(text: str) -> Any:
    return chain.from_iterable(map(_runs_in, text.split()))


@lru_cache(2**16)
def _runs_in(word: str) -> list[str]:
    padded = f" {word} "
    return [padded[start : start + size] for size in (2, 3, 4) for start in range(len(padded) - size + 1)]


_ANALYSERS = (_words_and_pairs, _runs_of_letters)
