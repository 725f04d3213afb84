"""Free text with no encoder: TF-IDF of its words and word pairs, and of the runs of letters within its words."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow.compute as pc
from scipy import sparse

from manyheads.io.cells import matches, text_of
from manyheads.io.dialect import DecimalMarks
from manyheads.io.table import Column
from manyheads.memory import slices
from manyheads.preprocessing.columns import Encoded
from manyheads.preprocessing.drift import moved_words
from manyheads.preprocessing.profile import Profile

MOST_TERMS = 50_000  # of words and pairs, and as many of letters
_LETTERS_TO_LEARN_FROM, _ROWS_AT_ONCE = 20_000_000, 4096
_FEWEST_WORDS, _FEWEST_UNSPACED_LETTERS, _SAMPLE_ROWS = 2.5, 5, 1000
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"


@dataclass(frozen=True)
class Words:
    """Each of its two parts has length 1/√2, so that a row has length 1."""

    has_telling_names: ClassVar[bool] = True
    name: str
    words: list[str]
    letters: list[str]  # with a space for a word's edge
    idf: list[float]  # of the words, and then of the letters
    kind: str = "words"

    @classmethod
    def learn(cls, column: Column) -> "Words | None":
        """Of the terms that stand in two rows or more, the commonest are kept."""
        step = 1 + (pc.sum(pc.utf8_length(text_of(column))).as_py() or 0) // _LETTERS_TO_LEARN_FROM
        texts = _tokenised(column.subset(np.arange(0, len(column), step)))
        if not any(map(str.strip, texts)):
            return None
        terms, idf = [], []
        for counts, names in (_count_words(texts, None), _count_letters(texts, None)):
            rows = np.bincount(counts.indices, minlength=len(names))
            kept = np.sort(np.argsort(-rows, kind="stable")[: min(MOST_TERMS, (rows >= 2).sum())])
            terms.append(names[kept].tolist())
            idf += (np.log((1 + len(texts)) / (1 + rows[kept])) + 1).round(5).tolist()
        return cls(column.name, terms[0], terms[1], idf) if idf else None

    @property
    def width(self) -> int:
        return len(self.idf)

    @property
    def feature_names(self) -> list[str]:
        letters = [f"{self.name} letters: {run.replace(' ', '_')}" for run in self.letters]
        return [f"{self.name}: {word}" for word in self.words] + letters

    def for_file(self, column: Column, marks: DecimalMarks, is_like_training: bool) -> Self:
        return self

    def encode(self, column: Column) -> Encoded:
        texts = _tokenised(column)
        parts = [self._tf_idf(texts[run]) for run in slices(len(texts), _ROWS_AT_ONCE)]
        return Encoded(sparse.vstack(parts, "csr") if parts else sparse.csr_array((0, self.width)), [])

    def to_device(self, then: Profile, now: Profile) -> str | None:
        return moved_words(then[: len(self.words)], now[: len(self.words)])

    def _tf_idf(self, texts: list[str]) -> Any:
        from sklearn.preprocessing import normalize

        parts = []
        for count, terms, idf in self._parts:
            counts = count(texts, terms)[0]
            counts.data = (1 + np.log(counts.data)) * idf[counts.indices]
            parts.append(normalize(counts) * np.float32(0.5**0.5))
        return sparse.hstack(parts, "csr")

    @cached_property
    def _parts(self) -> list[tuple[Any, dict[str, int], np.ndarray]]:
        idfs = np.split(np.array(self.idf, dtype=np.float32), [len(self.words)])
        parts = zip((_count_words, _count_letters), (self.words, self.letters), idfs, strict=True)
        return [(count, {term: index for index, term in enumerate(terms)}, idf) for count, terms, idf in parts if terms]


def words_in_a_cell(column: Column) -> float:
    """On average over the filled cells; 0 below two, or where most of it is no word, as in a code or a time stamp."""
    text = text_of(column)
    text = text.filter(pc.not_equal(text, ""))
    if not len(text := text[:: 1 + len(text) // _SAMPLE_ROWS]):
        return 0
    tokens = pc.utf8_split_whitespace(text).flatten()
    words = unspaced = 0
    # These patterns are slow to compile, which would tell on a table of thousands of columns.
    if len(tokens) >= 2 * len(text):
        words = int((matches(tokens, r"\p{L}") & ~matches(tokens, r"\p{N}")).sum())
    if not pc.all(pc.string_is_ascii(text)).as_py():
        unspaced = pc.sum(pc.count_substring_regex(text, _UNSPACED)).as_py() * _FEWEST_WORDS / _FEWEST_UNSPACED_LETTERS
    return max(unspaced, words if 2 * words > len(tokens) else 0) / len(text)


def is_prose(column: Column) -> bool:
    """A first name and a last are not."""
    return words_in_a_cell(column) >= _FEWEST_WORDS


def _tokenised(column: Column) -> list[str]:
    """In lower case, with spaces between the words. A sign and a Chinese character are each a word. scikit-learn's own
    pattern would cut the words of Indian scripts at their vowels."""
    text = pc.utf8_lower(pc.utf8_normalize(text_of(column), "NFKC"))
    for typeset, typed in (("[‘’]", "'"), ("[“”„]", '"'), ("[–—]", "-")):  # as phones and word processors change them
        text = pc.replace_substring_regex(text, typeset, typed)
    return pc.replace_substring_regex(text, r"[^\p{L}\p{M}\p{N}\s]|\p{Han}", r" \0 ").to_pylist()


def _count_words(texts: list[str], terms: dict[str, int] | None) -> tuple[Any, np.ndarray]:
    return _counts(texts, terms, tokenizer=str.split, token_pattern=None, ngram_range=(1, 2))


def _count_letters(texts: list[str], terms: dict[str, int] | None) -> tuple[Any, np.ndarray]:
    """Each different word is cut into its runs once, and not wherever it stands."""
    words_in_texts, words = _counts([*texts, "-"], None, analyzer=str.split)  # the vectoriser refuses to find no word
    runs_in_words, runs = _counts(words, terms, analyzer="char_wb", ngram_range=(2, 4))
    return words_in_texts[:-1] @ runs_in_words, runs


def _counts(texts: Any, terms: dict[str, int] | None, **settings: Any) -> tuple[Any, np.ndarray]:
    """With the names of the columns, unless the `terms` give them."""
    from sklearn.feature_extraction.text import CountVectorizer

    vectoriser = CountVectorizer(vocabulary=terms, lowercase=False, dtype=np.float32, **settings)
    counts = vectoriser.fit_transform(texts)
    return counts, np.empty(0) if terms else vectoriser.get_feature_names_out()
