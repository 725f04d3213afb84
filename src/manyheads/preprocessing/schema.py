"""What training understood of a table. It is saved with the model, and is all that later reading uses."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from manyheads._utils.matrix import Matrix
from manyheads.errors import InputError
from manyheads.io.dialect import Dialect
from manyheads.io.formats import existing_file
from manyheads.io.frames import given_columns, is_column
from manyheads.io.layout import Layout, without_empty_rows
from manyheads.io.options import ParseOptions
from manyheads.io.table import Quantities, Source, Table, loosely
from manyheads.preprocessing.categories import Categories, Codes
from manyheads.preprocessing.curves import DERIVED, Curve, Logarithm, Pair
from manyheads.preprocessing.drift import Profile
from manyheads.preprocessing.encoding import TableEncoder
from manyheads.preprocessing.inputs import Inputs
from manyheads.preprocessing.quantities import Number
from manyheads.preprocessing.terms import Findings, Term
from manyheads.preprocessing.vectors import Embedded, Vector
from manyheads.preprocessing.words import Words

_NO_OPTIONS = ParseOptions()
_KINDS: dict[str, Any] = {
    **dict.fromkeys(("number", "date", "duration"), Number),
    **dict.fromkeys(("text", "image"), Embedded),
    **{kind.kind: kind for kind in (Categories, Codes, Vector, Words, Logarithm, Curve, Pair)},
}


@dataclass(frozen=True)
class Schema(Inputs):
    kind: ClassVar[str] = "table"
    columns: list[Term]  # in the order of their features
    layout: Layout
    profile: Profile | None = field(default=None, compare=False)  # of the training rows; format 1 has none
    importance: dict[str, float] | None = field(default=None, compare=False)  # of each column, in those rows

    @classmethod
    def from_json(
        cls, pretrained: dict[str, Any], columns: list[Any], layout: Any = None, profile: Any = None, **others: Any
    ) -> "Schema":
        terms = [_term_from_json(column, pretrained) for column in columns]
        return cls(terms, Layout(**layout or {}), profile and Profile.from_json(**profile), **others)

    def to_json(self) -> dict[str, Any]:
        terms: list[Any] = self.columns
        columns = [{one.name: getattr(term, one.name) for one in fields(term) if one.compare} for term in terms]
        summaries = {"profile": self.profile and self.profile.to_json(), "importance": self.importance}
        return {"kind": self.kind, "columns": columns, "layout": asdict(self.layout)} | summaries

    @cached_property
    def names(self) -> list[str]:
        """Of the columns that it reads."""
        return list(dict.fromkeys(term.name for term in self.columns if not is_derived(term)))

    @cached_property
    def width(self) -> int:
        return sum(term.width for term in self.columns)

    @property
    def feature_names(self) -> list[str]:
        return [name for term in self.columns for name in term.feature_names]

    @property
    def encoders(self) -> dict[str, Any]:
        return {term.kind: term.encoder for term in self.columns if isinstance(term, Embedded)}

    @property
    def image_names(self) -> list[str]:
        return [term.name for term in self.columns if term.kind == "image"]

    def spans(self) -> list[tuple[Term, slice]]:
        """Each term with its features."""
        ends = accumulate(term.width for term in self.columns)
        return [(term, slice(end - term.width, end)) for term, end in zip(self.columns, ends, strict=True)]

    @property
    def sources(self) -> list[Number | Categories]:
        """The terms of whose values derived terms are made."""
        return self.encoder.sources

    def values(self, table: Table) -> np.ndarray:
        """(n, sources), as `NumericFeatures` reads them."""
        plain = replace(self, columns=[*self.sources])
        return plain.encoder.values(table, self._dialect(table))

    def with_profile(self, training: Matrix) -> Self:
        return replace(self, profile=Profile.of(training))

    def drifted_columns(self, profile: Profile) -> dict[str, str]:
        """Those that are far from what they were in training, in rows of this `profile`, each with a few words."""
        assert self.profile
        spans: Any = [(term, span) for term, span in self.spans() if hasattr(term, "drift")]
        drifts = [(term.name, term.drift(self.profile[span], profile[span])) for term, span in spans]
        return {name: words for name, words in drifts if words}

    def encode(self, rows: Any, **options: Any) -> Matrix:
        """A DataFrame or the like, or a file's path. An array's columns are in the order of training."""
        with self.encoding() as encode:
            return encode(self.table(rows, ParseOptions.of(options) if options else _NO_OPTIONS))

    def encode_numbers(self, values: np.ndarray) -> Matrix:
        """Of a schema of one number, date or duration, in the unit in which it is held."""
        quantities = {0: Quantities(self.columns[0].kind, values, np.zeros(len(values), dtype=bool))}
        table = replace(self._of_one_column(pa.array(values)), quantities=quantities)
        return self.encoder.encode(table, self._dialect(table), Findings(is_training=False))

    @contextmanager
    def encoding(self, is_training: bool = False) -> Iterator[Callable[[Any], Matrix]]:
        """For the batches of one file. Odd cells are counted, and warned of at the end."""
        findings = Findings(is_training)
        dialects: list[Dialect] = []

        def encode(table: Table) -> Matrix:
            if not dialects:
                dialects.append(self._dialect(table))
            return self.encoder.encode(table, dialects[0], findings)

        yield encode
        findings.warn()

    def columns_of(self, rows: Any, name: str) -> list[Any]:
        return self.table(rows, _NO_OPTIONS).columns([name])

    def table(self, rows: Any, options: ParseOptions) -> Table:
        if isinstance(rows, Table):
            return rows
        if len(self.names) == 1 and isinstance(self.columns[-1], Words | Embedded):
            if isinstance(rows, str) and not self.image_names and not os.path.exists(rows):
                raise InputError(f"there is no file {rows!r:.60}. If that is a text to classify, give it in a list.")
            if isinstance(rows, list | tuple) and all(isinstance(one, str) for one in rows):
                return self._of_one_column(pa.array(rows, pa.string()))
            if is_column(rows) and self.names[0] not in getattr(rows, "index", ()):  # a Series is otherwise one row
                return self._of_one_column(given_columns(rows, "the input")[0].cells)
        if isinstance(rows, str | os.PathLike):
            whole = Table.of_batches(list(self.read(existing_file(os.fspath(rows)), options)))
            return without_empty_rows(whole, len(self.names))
        return self.layout.table_of(rows, self.names, options)

    def read(self, path: Path, options: ParseOptions, others: Sequence[str] = ()) -> Iterator[Table]:
        """A file's rows in batches. It must have the `others` as well as the features."""
        kinds = {term.name: term.kind for term in self.columns if not (isinstance(term, Codes) or is_derived(term))}
        return self.layout.read(path, options, kinds, others)

    def _dialect(self, table: Table) -> Dialect:
        """Another separator is a sign of another country, which has another decimal mark."""
        is_alike = table.source.separator in (None, self.layout.separator)
        return Dialect(table, self._spellings if is_alike else self._orders_of_dates)

    def _of_one_column(self, cells: Any) -> Table:
        return Table.numbered(Source("the input"), self.names, [cells], np.arange(len(cells)))

    @cached_property
    def encoder(self) -> TableEncoder:
        return TableEncoder(self.spans(), self.names)

    @cached_property
    def _spellings(self) -> dict[str, str | None]:
        return {loosely(term.name): term.spelling for term in self.columns if isinstance(term, Number)}

    @property
    def _orders_of_dates(self) -> dict[str, str | None]:
        return {name: spelling for name, spelling in self._spellings.items() if spelling not in (".", ",")}


def is_derived(term: Term) -> bool:
    """Whether it reads other terms' values, and no column of its own."""
    return isinstance(term, DERIVED) or (isinstance(term, Number) and term.between is not None)


def _term_from_json(saved: dict[str, Any], pretrained: dict[str, Any]) -> Term:
    """Earlier formats kept `size` and `complete`, and had two names for a spelling."""
    kind, own = (
        _KINDS[saved["kind"]],
        {name: value for name, value in saved.items() if name not in ("size", "complete")},
    )
    if kind is Number:
        own.setdefault("spelling", own.pop("decimal", None) or own.pop("order", None))
        own.pop("order", None)
    own |= {name: tuple(own[name]) for name in ("bounds", "seen", "reach") if own.get(name)}
    return kind(**own, encoder=pretrained[saved["kind"]]) if kind is Embedded else kind(**own)
