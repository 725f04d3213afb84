"""Fewer columns for the same optimum. Under l2 alone, the weights lie in the span of the rows, since any other
direction adds penalty and changes no score. So the fit can be made in an orthonormal basis that holds that span."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from manyheads._utils.matrix import Matrix
from manyheads._utils.memory import upcast
from manyheads._utils.products import product
from manyheads.solver.objective import Setup
from manyheads.solver.preconditioner import cholesky

_LEAST_SAVING = 0.1  # of the columns
_FEATURE_SHARE = 1 / 4  # of the budget, for features that are copied
_MOST_ROWS, _FEWEST_COLUMNS = 2048, 1024  # between which a Gram matrix saves time


class Basis(Protocol):
    is_exact: ClassVar[bool]  # or else only as good as rounding left it

    @property
    def features(self) -> Matrix:
        """The rows in this basis."""

    def expand(self, weight: Tensor) -> Tensor:
        """The weights (M, D) of the user's columns, for those in this basis."""

    def reduce(self, weight: Tensor) -> Tensor:
        """The other way."""


def smaller_basis(features: Matrix, setup: Setup) -> Basis | None:
    if setup.ranks.count > 1 or features.nbytes > _FEATURE_SHARE * setup.budget:
        return None
    if features.sparse:
        # It pays where the weights outnumber the entries, so that they take most of a step's time.
        pays = setup.num_scores * features.width >= len(features) * features.row_entries
        return MergedColumns.of(features) if pays and features.table.is_cpu else None
    is_wide = features.width >= max(2 * len(features), _FEWEST_COLUMNS)
    return RowSpace.of(features) if is_wide and 0 < len(features) <= _MOST_ROWS else None


@dataclass(frozen=True)
class RowSpace:
    """If the Gram matrix XXᵀ is LLᵀ, the rows of L⁻¹X are such a basis, and X is L in it."""

    is_exact: ClassVar[bool] = False
    rows: Tensor
    factor: Tensor  # L, in float64
    features: Matrix

    @classmethod
    def of(cls, features: Matrix) -> "RowSpace | None":
        rows = features.take().float()
        gram = product(rows, rows).double()
        if not gram.isfinite().all():
            return None
        factor = cholesky(gram, torch.finfo(rows.dtype).eps / 16)
        return cls(rows, factor, Matrix(factor.float().contiguous()))

    def expand(self, weight: Tensor) -> Tensor:
        of_rows = torch.linalg.solve_triangular(self.factor, weight.to(self.factor), upper=False, left=False)
        return product(of_rows.float().contiguous(), self.rows.T).to(weight)

    def reduce(self, weight: Tensor) -> Tensor:
        scores = product(weight.to(self.rows), self.rows).double()
        return torch.linalg.solve_triangular(self.factor.T, scores, upper=True, left=False).to(weight)


@dataclass(frozen=True)
class MergedColumns:
    """Of sparse features. An empty column is dropped, and the columns that only one row has, such as its rare words,
    become one, which holds their length. Column j goes into column `places[j]`, times `factors[j]`."""

    is_exact: ClassVar[bool] = True
    places: Tensor
    factors: Tensor
    features: Matrix

    @classmethod
    def of(cls, features: Matrix) -> "MergedColumns | None":
        from scipy.sparse import csr_array

        features.check_finite()  # while a message can still name the user's column
        table = features.take()
        columns, values = table.col_indices().numpy(), upcast(table.values()).numpy()
        counts = np.bincount(columns, minlength=features.width)
        is_shared = counts > 1
        places, factors = np.where(is_shared, is_shared.cumsum() - 1, 0), is_shared.astype(np.float64)

        lone = np.flatnonzero((counts[columns] == 1) & (values != 0))
        rows = np.searchsorted(table.crow_indices().numpy(), lone, side="right") - 1
        _, firsts, owners = np.unique(rows, return_index=True, return_inverse=True)
        lengths = np.hypot.reduceat(np.abs(values[lone], dtype=np.float64), firsts)
        shared = int(is_shared.sum())
        places[columns[lone]], factors[columns[lone]] = shared + owners, values[lone] / lengths[owners]
        width = shared + len(lengths)
        if not 0 < width <= (1 - _LEAST_SAVING) * features.width:
            return None
        entries = (values * factors[columns]).astype(values.dtype), places[columns].astype(columns.dtype)
        merged = csr_array((*entries, table.crow_indices().numpy().copy()), shape=(len(features), width))
        merged.sum_duplicates()
        return cls(torch.from_numpy(places), torch.from_numpy(factors), Matrix.of(merged))

    def expand(self, weight: Tensor) -> Tensor:
        return weight.index_select(1, self.places.to(weight.device)).mul_(self.factors.to(weight))

    def reduce(self, weight: Tensor) -> Tensor:
        merged = weight.new_zeros(len(weight), self.features.width)
        return merged.index_add_(1, self.places.to(weight.device), weight * self.factors.to(weight))
