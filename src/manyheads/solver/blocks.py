"""A block of rows, loaded for a pass: its two products with the weights, and where its sums belong.

A point holds the weights with the bias as a last column, so a row z is its features followed by a 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from manyheads._utils.matrix import Rows, add_rows, csr, select_columns, take_rows
from manyheads._utils.memory import rows_within
from manyheads._utils.products import product, sparse_product, sparse_transpose
from manyheads.losses.tasks import Block, Task
from manyheads.solver.reader import Reader

# A softmax over so few classes is far quicker where the rows run along the memory.
_FEW_CLASSES = 32
_CPU_SCORE_BYTES, _CPU_FEATURE_BYTES = 2**22, 3 * 2**22  # of a block, which should stay in the cache
# Each block adds to the whole gradient, so it needs this many dense rows for its products to outweigh that.
_FEWEST_BLOCK_ROWS = 512
# Shares of the budget: for a block's scores, for its features, and for blocks that are kept between passes.
_SCORE_SHARE, _FEATURE_SHARE, _KEPT_SHARE = 1 / 32, 1 / 16, 1 / 8
# Below this share of rows that count, gathering them is cheaper than giving the others a weight of 0.
_GATHER_BELOW = 0.75


@dataclass
class DenseBlock:
    features: Tensor  # (n, D)
    rows: Rows
    score_indices: Rows  # the m scores that these rows count in
    target: Tensor
    weight: Tensor | None  # (n, 1), or None where all rows weigh the same

    def with_columns(self, columns: Tensor) -> Self:
        """Some of the columns, given in rising order."""
        return replace(self, features=select_columns(self.features, columns))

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

    def with_columns(self, columns: Tensor) -> Self:
        transposed = take_rows(self._transposed, columns)
        narrow = replace(self, features=sparse_transpose(transposed))
        narrow._transposed = transposed
        return narrow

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


class Loader:
    """The blocks of one pass, in the precision that the reader has now."""

    def __init__(self, reader: Reader, task: Task, budget: int, is_unweighted: bool) -> None:
        self._reader, self._task = reader, task
        features, size = reader.features, reader.dtype.itemsize
        self._score_bytes, self._feature_bytes = task.width * size, features.row_entries * size  # of one row
        batched = reader.device.type != "cpu" and not features.sparse
        self._blocks = task.blocks(self._most_rows(budget), batched, _GATHER_BELOW)
        self._weight = None if is_unweighted else task.weight.to(reader.dtype)[:, None]
        # Blocks are costly to gather, to cast or, if sparse, to transpose. So they are loaded once where they fit.
        self._keeps_blocks = self._bytes_to_keep() <= budget * _KEPT_SHARE
        self._kept: list[DenseBlock] = []

    def __len__(self) -> int:
        return len(self._blocks)

    def __iter__(self) -> Iterator[DenseBlock]:
        if self._keeps_blocks and not self._kept:
            self._kept = [self._load(block, is_kept=True) for block in self._blocks]
        return iter(self._kept) if self._kept else map(self._load, self._blocks)

    def _most_rows(self, budget: int) -> int:
        features = self._reader.features
        within_budget = self._rows_within(int(budget * _SCORE_SHARE), int(budget * _FEATURE_SHARE))
        if self._reader.device.type != "cpu":
            return within_budget
        # Features that are read in place gain less from the cache than from fewer blocks.
        is_copied = features.chosen is not None or not self._is_ready
        within_cache = self._rows_within(_CPU_SCORE_BYTES, _CPU_FEATURE_BYTES if is_copied else budget)
        return min(within_budget, max(within_cache, _FEWEST_BLOCK_ROWS * features.width // features.row_entries))

    def _rows_within(self, for_scores: int, for_features: int) -> int:
        return min(rows_within(for_scores, self._score_bytes), rows_within(for_features, self._feature_bytes))

    @property
    def _is_ready(self) -> bool:
        """Whether the features can be multiplied as they are stored."""
        reader, table = self._reader, self._reader.features.table
        return table.dtype == reader.dtype and table.device == reader.device and reader.shift is None

    def _bytes_to_keep(self) -> int:
        features = self._reader.features
        is_in_order = features.chosen is None and all(isinstance(block.rows, slice) for block in self._blocks)
        is_view = is_in_order and self._is_ready
        total = len(features) * (self._score_bytes + (0 if is_view else self._feature_bytes))
        if features.sparse:  # the transposes, with their indices
            total += 3 * len(features) * self._feature_bytes + 8 * features.width * len(self._blocks)
        return total

    def _load(self, block: Block, is_kept: bool = False) -> DenseBlock:
        features = self._reader.read(block.rows, reuse_buffer=not is_kept)
        weight = None if self._weight is None else take_rows(self._weight, block.rows)
        parts = (block.rows, block.score_indices, self._task.loss_target(block.rows))
        if self._reader.features.sparse:
            return SparseBlock(features, *parts, weight)
        if block.is_padding is not None:
            weight = (features.new_ones(()) if weight is None else weight).where(~block.is_padding[:, None], 0)
            return BatchedBlock(features, *parts, weight, block.batches)
        return DenseBlock(features, *parts, weight)
