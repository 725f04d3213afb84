"""Free text with no encoder: TF-IDF of its words and word pairs, and of the runs of letters within its words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from manyheads.io.cells import caseless, text_of
from manyheads.io.table import Column
from manyheads.preprocessing.drift import Profile, drift_of_words
from manyheads.preprocessing.terms import Encoded, all_missing

MOST_TERMS = 50_000  # of words and pairs, and as many of letters
_LETTERS_TO_LEARN_FROM = 20_000_000
_TYPED = dict(zip("‘’“”„–—", '\'\'"""--', strict=True))  # which phones and word processors change
# In a script without spaces, each letter counts as a word. Digits, decimal or hexadecimal, are none.
_WORD = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]|(?<![^\W_])(?![\da-f]+(?![^\W_]))[^\W_]+")
_NEARLY_ALL = 0.9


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
