"""What training understood of a table. It is saved with the model, and is all that later reading uses."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
from scipy import sparse
from torch import Tensor

from manyheads._utils.matrix import LEAST_DENSITY, Matrix, rows_within, slices
from manyheads.errors import InputError
from manyheads.io.dialect import Dialect
from manyheads.io.formats import ParseOptions, existing_file
from manyheads.io.frames import FrameCells, given_columns, is_column
from manyheads.io.layout import Layout, without_empty_rows
from manyheads.io.table import Column, Quantities, Source, Table, loosely
from manyheads.preprocessing.categories import Categories, Codes
from manyheads.preprocessing.content import Embedded, Vector, Words
from manyheads.preprocessing.curves import DERIVED, Curve, Logarithm, NumericFeatures, Pair
from manyheads.preprocessing.inputs import Inputs
from manyheads.preprocessing.quantities import Number
from manyheads.preprocessing.terms import Finding, Findings, Profile, Term

_NO_OPTIONS = ParseOptions()
_MOST_DENSE_CATEGORIES = 256
_CELLS_AT_ONCE, _CELLS_IN_THE_CACHE = 2**22, 2**18
_MISSING_COLUMNS = "The model was trained with them, so add them; cells may be empty."


_KINDS: dict[str, Any] = {
    **dict.fromkeys(("number", "date", "duration"), Number),
    **dict.fromkeys(("text", "image"), Embedded),
    **{kind.kind: kind for kind in (Categories, Codes, Vector, Words, Logarithm, Curve, Pair)},
}


class TableEncoder:
    """It encodes in parts: first all numbers and derived terms together, since a table may have thousands, and then
    each other term. Each part has its `places` among the features."""

    def __init__(self, spans: list[tuple[Term, slice]], names: list[str]) -> None:
        terms, span_of = [term for term, _ in spans], {id(term): span for term, span in spans}
        self._names, self._width = names, spans[-1][1].stop
        self._numbers = numbers = [term for term in terms if isinstance(term, Number)]
        self.others: list[Any] = [term for term in terms if not isinstance(term, Number | DERIVED)]
        self.sources: list[Number | Categories] = [
            *numbers,
            *(term for term in self.others if isinstance(term, Categories)),
        ]
        self.numeric = NumericFeatures(self.sources, terms)
        self._place_of = {number.name: place for place, number in enumerate(numbers)}
        self._are_plain = np.array([number.kind == "number" and number.unit != "%" for number in numbers], dtype=bool)
        self._known = np.array([number.known_range for number in numbers]).reshape(-1, 2).T

        def places(term: Term) -> np.ndarray:
            return np.arange(span_of[id(term)].start, span_of[id(term)].stop)

        starts = np.array([span_of[id(number)].start for number in numbers], dtype=np.int64)
        marks = starts[[number.marks_missing for number in numbers]] + 1
        self.places = [np.concatenate([starts, marks, *map(places, self.numeric.derived)]), *map(places, self.others)]
        mostly_zeros = sum(term.width for term in self.others if not isinstance(term, Vector))
        self._is_sparse = mostly_zeros > max(_MOST_DENSE_CATEGORIES, (1 - LEAST_DENSITY) * self._width)
        self._block_rows = rows_within(_CELLS_AT_ONCE, self._width - mostly_zeros + len(self.others))

    def encode(self, table: Table, dialect: Dialect, findings: Findings) -> Matrix:
        blocks: Iterator[tuple[slice, list[Any]]] = (
            (run, [self._numeric_features(values), *others])
            for run, values, others in self._read(table, dialect, findings)
        )
        if self._is_sparse and len(table):
            return Matrix.of(_stacked(sparse.vstack, [self._in_their_places(parts) for _, parts in blocks]))
        features = np.zeros((len(table), self._width), dtype=np.float32)
        for run, parts in blocks:
            for own, part in zip(self.places, parts, strict=True):
                if sparse.issparse(part):
                    features[run][np.arange(part.shape[0]).repeat(np.diff(part.indptr)), own[part.indices]] = part.data
                else:
                    torch.from_numpy(features[run]).index_copy_(1, torch.from_numpy(own), torch.from_numpy(part))
        return Matrix.of(features)

    def values(self, table: Table, dialect: Dialect) -> np.ndarray:
        """(n, sources): what `NumericFeatures` reads."""
        return np.concatenate([values for _, values, _ in self._read(table, dialect, Findings(is_training=True))])

    def dense_features(self, values: Tensor) -> Tensor:
        """All features, in torch, from `values`. The other terms must be categories, or codes with no words."""
        place_of = {source.name: place for place, source in enumerate(self.sources)}
        parts = [self.numeric(values.masked_fill(values.isinf(), torch.nan))]
        for term in self.others:
            levels = torch.tensor(
                range(term.width) if isinstance(term, Categories) else term.values, dtype=values.dtype
            )
            parts.append((values[:, place_of[term.name], None] == levels).float())
        return torch.cat(parts, 1).index_select(1, torch.from_numpy(np.concatenate(self.places).argsort()))

    def _read(
        self, table: Table, dialect: Dialect, findings: Findings
    ) -> Iterator[tuple[slice, np.ndarray, list[Any]]]:
        """Each block of rows, with its values and the features of the other terms."""
        places = dict(zip(self._names, table.find(self._names, _MISSING_COLUMNS), strict=True))
        for run in (runs := slices(len(table), self._block_rows)):
            block = table if len(runs) == 1 else table.subset(np.arange(run.start, run.stop))
            yield run, *self._read_block(block, places, dialect, findings)

    def _read_block(
        self, table: Table, places: dict[str, int], dialect: Dialect, findings: Findings
    ) -> tuple[np.ndarray, list[Any]]:
        @cache
        def column(name: str) -> Column:
            own = table.column(places[name])
            return self._numbers[self._place_of[name]].parse(own, dialect) if name in self._place_of else own

        values = np.full((len(table), len(self.sources)), -1.0, order="F")
        found = self._read_numbers(values[:, : len(self._numbers)], table, places, column) if self._numbers else []
        others = [term.encode(column(term.name)) for term in self.others]
        findings.add_batch([*found, *(finding for one in others for finding in one.findings)])
        one_hots = [one.features for one, term in zip(others, self.others, strict=True) if isinstance(term, Categories)]
        for place, one_hot in enumerate(one_hots, len(self._numbers)):
            values[one_hot.indptr[1:] > one_hot.indptr[:-1], place] = one_hot.indices
        return values, [one.features for one in others]

    def _read_numbers(
        self, values: np.ndarray, table: Table, places: dict[str, int], column: Callable[[str], Any]
    ) -> list[Finding]:
        numbers, need_parsing = self._numbers, np.ones(len(self._numbers), dtype=bool)
        if isinstance(table.cells, FrameCells):  # whose plain numbers can be taken all at once
            own = np.array([places.get(number.name, 0) for number in numbers])
            are_plain = table.cells.are_numbers[own] & self._are_plain
            frame = table.cells.frame if table.chosen is None else table.cells.frame.take(table.chosen)
            values[:, are_plain] = frame.take(own[are_plain], axis=1).to_numpy(np.float64)
            need_parsing = ~are_plain | np.isinf(values).any(0)
        for place in np.flatnonzero(need_parsing):
            ends = [column(name).quantities.values for name in numbers[place].between or [numbers[place].name]]
            values[:, place] = ends[0] - ends[1] if len(ends) == 2 else ends[0]
        missing, are_far = np.isnan(values), (values < self._known[0]) | (values > self._known[1])
        odd = np.flatnonzero(are_far.any(0) | missing.all(0) | (need_parsing & missing.any(0)))
        own_cells = [(numbers[place], are_far[:, place]) for place in odd if not numbers[place].between]
        return [finding for number, is_far in own_cells for finding in number.findings(column(number.name), is_far)]

    def _numeric_features(self, values: np.ndarray) -> np.ndarray:
        if not len(self.places[0]):
            return values[:, :0].astype(np.float32)
        blocks = torch.from_numpy(values).split(rows_within(_CELLS_IN_THE_CACHE, len(self.places[0])))
        return torch.cat([self.numeric(block.contiguous()) for block in blocks]).numpy()

    def _in_their_places(self, parts: list[Any]) -> Any:
        parts = [
            one if sparse.issparse(one) else sparse.csr_array(one, dtype=np.float32) for one in parts if one.shape[1]
        ]
        joined = _stacked(sparse.hstack, parts)
        if len(self.places[0]):
            joined.indices = np.concatenate(self.places).astype(joined.indices.dtype)[joined.indices]
            joined = sparse.csr_array((joined.data, joined.indices, joined.indptr), joined.shape).sorted_indices()
        return joined


def _stacked(stack: Callable[..., Any], parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else stack(parts, "csr")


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
