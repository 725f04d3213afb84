"""From a table's rows to the features of all its terms, side by side."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse

from manyheads.io.dialect import Dialect
from manyheads.io.frames import FrameCells
from manyheads.io.table import Column, Table
from manyheads.matrix import Matrix
from manyheads.memory import rows_within, slices
from manyheads.preprocessing.quantities import Number, Numbers
from manyheads.preprocessing.terms import Finding, Findings, Term
from manyheads.preprocessing.vectors import Vector

_MOST_DENSE_CATEGORIES = 256
_CELLS_AT_ONCE = 2**22
_MISSING_COLUMNS = "The model was trained with them, so add them; cells may be empty."


class TableEncoder:
    """It encodes in parts: first all numbers together, and then each other term. Each part has its `places`."""

    def __init__(self, spans: list[tuple[Term, slice]]) -> None:
        self._names = list(dict.fromkeys(term.name for term, _ in spans))
        self._width = spans[-1][1].stop
        self._numbers = Numbers([term for term, _ in spans if isinstance(term, Number)])
        self._number_of = {term.name: term for term in self._numbers.terms}
        self._others: list[Any] = [term for term, _ in spans if not isinstance(term, Number)]
        starts = np.array([span.start for term, span in spans if isinstance(term, Number)], dtype=np.int64)
        self._places = [np.concatenate([starts, starts[self._numbers.marked] + 1])]
        self._places += [np.arange(span.start, span.stop) for term, span in spans if not isinstance(term, Number)]
        mostly_zeros = sum(term.width for term in self._others if not isinstance(term, Vector))
        self._is_sparse = mostly_zeros > _MOST_DENSE_CATEGORIES
        self._block_rows = rows_within(_CELLS_AT_ONCE, self._width - mostly_zeros + len(self._others))

    def encode(self, table: Table, dialect: Dialect, findings: Findings) -> Matrix:
        places = dict(zip(self._names, table.find(self._names, _MISSING_COLUMNS), strict=True))
        runs = slices(len(table), self._block_rows)
        blocks = [table] if len(runs) == 1 else (table.subset(np.arange(run.start, run.stop)) for run in runs)
        encoded = (self._parts(block, places, dialect, findings) for block in blocks)
        if self._is_sparse and runs:
            return Matrix.of(_stacked(sparse.vstack, list(map(self._in_their_places, encoded))))
        features = np.empty((len(table), self._width), dtype=np.float32)
        for run, parts in zip(runs, encoded, strict=True):
            for own, part in zip(self._places, parts, strict=True):
                features[run, own] = part.toarray() if sparse.issparse(part) else part
        return Matrix.of(features)

    def _parts(self, table: Table, places: dict[str, int], dialect: Dialect, findings: Findings) -> list[Any]:
        @cache
        def column(name: str) -> Column:
            own = table.column(places[name])
            return self._number_of[name].parse(own, dialect) if name in self._number_of else own

        numbers, found = self._encoded_numbers(table, places, column)
        others = [term.encode(column(term.name)) for term in self._others]
        findings.add_batch([*found, *(finding for one in others for finding in one.findings)])
        return [numbers, *(one.features for one in others)]

    def _encoded_numbers(
        self, table: Table, places: dict[str, int], column: Callable[[str], Any]
    ) -> tuple[np.ndarray, list[Finding]]:
        numbers, terms = self._numbers, self._numbers.terms
        values, need_parsing = np.empty((len(table), len(terms)), order="F"), np.ones(len(terms), dtype=bool)
        if not terms:
            return values, []
        if isinstance(table.cells, FrameCells):  # whose plain numbers can be taken all at once
            own = np.array([places[term.name] for term in terms])
            are_plain = table.cells.are_numbers[own] & numbers.are_plain
            frame = table.cells.frame if table.chosen is None else table.cells.frame.take(table.chosen)
            values[:, are_plain] = frame.take(own[are_plain], axis=1).to_numpy(np.float64)
            need_parsing = ~are_plain | np.isinf(values).any(0)
        for place in np.flatnonzero(need_parsing):
            values[:, place] = column(terms[place].name).quantities.values
        missing, are_far = np.isnan(values), numbers.are_far(values)
        odd = np.flatnonzero(are_far.any(0) | missing.all(0) | (need_parsing & missing.any(0)))
        found = [one for place in odd for one in terms[place].findings(column(terms[place].name), are_far[:, place])]
        return np.hstack([numbers.standardised(values), missing[:, numbers.marked]]), found

    def _in_their_places(self, parts: list[Any]) -> Any:
        parts = [
            one if sparse.issparse(one) else sparse.csr_array(one, dtype=np.float32) for one in parts if one.shape[1]
        ]
        joined = _stacked(sparse.hstack, parts)
        if self._numbers.terms:
            joined.indices = np.concatenate(self._places).astype(joined.indices.dtype)[joined.indices]
            joined = sparse.csr_array((joined.data, joined.indices, joined.indptr), joined.shape).sorted_indices()
        return joined


def _stacked(stack: Callable[..., Any], parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else stack(parts, "csr")
