"""From a table's rows to the features of all its terms, side by side."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from manyheads._utils.matrix import Matrix
from manyheads._utils.memory import rows_within, slices
from manyheads.io.dialect import Dialect
from manyheads.io.frames import FrameCells
from manyheads.io.table import Column, Table
from manyheads.preprocessing.categories import Categories
from manyheads.preprocessing.curves import DERIVED, NumericFeatures
from manyheads.preprocessing.quantities import Number
from manyheads.preprocessing.terms import Finding, Findings, Term
from manyheads.preprocessing.vectors import Vector

_MOST_DENSE_CATEGORIES, _LEAST_DENSITY = 256, 0.2
_CELLS_AT_ONCE, _CELLS_IN_THE_CACHE = 2**22, 2**18
_MISSING_COLUMNS = "The model was trained with them, so add them; cells may be empty."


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
        self._is_sparse = mostly_zeros > max(_MOST_DENSE_CATEGORIES, (1 - _LEAST_DENSITY) * self._width)
        self._block_rows = rows_within(_CELLS_AT_ONCE, self._width - mostly_zeros + len(self.others))

    def encode(self, table: Table, dialect: Dialect, findings: Findings) -> Matrix:
        blocks: Iterator[tuple[slice, list[Any]]] = (
            (run, [self._numeric_features(values, findings.is_training), *others])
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

    def _numeric_features(self, values: np.ndarray, is_training: bool) -> np.ndarray:
        if not len(self.places[0]):
            return values[:, :0].astype(np.float32)
        blocks = torch.from_numpy(values).split(rows_within(_CELLS_IN_THE_CACHE, len(self.places[0])))
        return torch.cat([self.numeric(block.contiguous(), is_training) for block in blocks]).numpy()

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
