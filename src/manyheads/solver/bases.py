"""Fewer columns for the same optimum, where features are wide and sparse.

A column that is empty gets no weight. The weights of the columns that only one row has, such as its rare words, are
proportional to that row's values, since any other direction adds penalty and changes no score. So those columns are
one column, which holds their length.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from manyheads.matrix import Matrix, as_tensor
from manyheads.memory import upcast

_LEAST_SAVING = 0.1  # of the columns
_FEATURE_SHARE = 1 / 8  # of the budget, for features that are copied


@dataclass(frozen=True)
class MergedColumns:
    """Column j goes into column `places[j]` of `width`, times `factors[j]`."""

    places: np.ndarray
    factors: np.ndarray
    width: int

    @classmethod
    def of(cls, features: Matrix, num_scores: int, budget: int) -> "MergedColumns | None":
        """None unless the weights outnumber the entries, so that they take most of a step's time."""
        if not (features.sparse and features.table.is_cpu and features.nbytes <= _FEATURE_SHARE * budget):
            return None
        if num_scores * features.width < len(features) * features.row_entries:
            return None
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
        return cls(places, factors, width) if 0 < width <= (1 - _LEAST_SAVING) * features.width else None

    def merge(self, features: Matrix) -> Matrix:
        """The rows of the fit, or any others, in the merged columns. The result is sparse and on the host."""
        from scipy.sparse import csr_array

        table = upcast(features.take().cpu().to_sparse_csr())
        columns, values = table.col_indices().numpy(), table.values().numpy()
        scaled = (values * self.factors[columns]).astype(values.dtype)
        parts = (scaled, self.places[columns].astype(columns.dtype), table.crow_indices().numpy().copy())
        merged = csr_array(parts, shape=(len(features), self.width))
        merged.sum_duplicates()
        return replace(features, table=as_tensor(merged, "features"), chosen=None)

    def expand(self, weight: Tensor) -> Tensor:
        """The weights (M, D) of the user's columns, for those of the merged ones."""
        places, factors = (torch.from_numpy(part).to(weight.device) for part in (self.places, self.factors))
        return weight.index_select(1, places).mul_(factors.to(weight.dtype))
