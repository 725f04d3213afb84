"""A block of rows, loaded for a pass: its two products with the weights, and where its sums belong.

A point holds the weights with the bias as a last column, so a row z is its features followed by a 1.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from manyheads.matrix import Rows, add_rows, csr, take_rows
from manyheads.products import product, sparse_product, sparse_transpose

# A softmax over so few classes is far quicker where the rows run along the memory.
_FEW_CLASSES = 32


@dataclass
class DenseBlock:
    features: Tensor  # (n, D)
    rows: Rows
    score_indices: Rows  # the m scores that these rows count in
    target: Tensor
    weight: Tensor | None  # (n, 1), or None where all rows weigh the same

    def scores(self, point: Tensor) -> Tensor:
        """(n, m)."""
        own = take_rows(point, self.score_indices)
        if self.target.ndim == 1 and len(own) <= _FEW_CLASSES:
            return product(own[:, :-1], self.features).add_(own[:, -1:]).T
        return product(self.features, own[:, :-1].contiguous()).add_(own[:, -1])

    def add_weighted_rows(self, total: Tensor, factors: Tensor) -> None:
        """For each score, add Σ factor × z to its row of `total` (M, D + 1). `factors` is (n, m)."""
        add_rows(total[:, :-1], self.score_indices, self._weighted_sums(factors, squared=False))
        self.add_sums(total[:, -1], factors)

    def add_weighted_squares(self, total: Tensor, factors: Tensor) -> None:
        """The same for the squares of the features, into `total` (M, D)."""
        add_rows(total, self.score_indices, self._weighted_sums(factors, squared=True))

    def add_sums(self, total: Tensor, table: Tensor) -> None:
        """Add each column of `table` (n, m) to its score's entry of `total` (M,)."""
        add_rows(total, self.score_indices, table.sum(0))

    def by_row(self, values: Tensor) -> Tensor:
        """(n, m): the entries of `values` (M,) that belong to each row's scores."""
        return take_rows(values, self.score_indices).expand(self.features.shape[0], -1)

    def _weighted_sums(self, factors: Tensor, squared: bool) -> Tensor:
        return product(factors.T, (self.features.square() if squared else self.features).T)


@dataclass
class BatchedBlock(DenseBlock):
    """Several runs of rows of one length, each with scores of its own. A GPU takes them in one product."""

    batches: int

    def scores(self, point: Tensor) -> Tensor:
        own = self._batched(point[self.score_indices])
        return torch.baddbmm(own[:, None, :, -1], self._batched(self.features), own[..., :-1].mT).flatten(0, 1)

    def add_sums(self, total: Tensor, table: Tensor) -> None:
        add_rows(total, self.score_indices, self._batched(table).sum(1).flatten())

    def by_row(self, values: Tensor) -> Tensor:
        own = self._batched(values[self.score_indices])
        return own[:, None].expand(-1, len(self.features) // self.batches, -1).flatten(0, 1)

    def _weighted_sums(self, factors: Tensor, squared: bool) -> Tensor:
        features = self._batched(self.features.square() if squared else self.features)
        return (self._batched(factors).mT @ features).flatten(0, 1)

    def _batched(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (self.batches, -1))


class SparseBlock(DenseBlock):
    """Its features are a CSR table."""

    def scores(self, point: Tensor) -> Tensor:
        own = take_rows(point, self.score_indices)
        return sparse_product(self.features, own[:, :-1].T).add_(own[:, -1])

    def _weighted_sums(self, factors: Tensor, squared: bool) -> Tensor:
        table = self._transposed
        if squared:
            table = csr(table.crow_indices(), table.col_indices(), table.values().square(), table.shape[1])
        return sparse_product(table, factors).T

    @cached_property
    def _transposed(self) -> Tensor:
        return sparse_transpose(self.features)
