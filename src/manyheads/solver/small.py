"""The objective of a small problem, whose time goes on the number of operations and not on their size.

All rows and scores are held at once, on the host, in NumPy, with the scores as (M, n).
A point is an array (M, D + 1), and values are sums over the rows, not means.

Linear algebra on small arrays. NumPy's calls cost a quarter of torch's, but its threads and torch's would stall
each other. So NumPy does what it does in one thread, and torch the rest.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor

from manyheads._utils.matrix import Matrix, Rows, csr, take_rows
from manyheads._utils.memory import slices
from manyheads._utils.products import product, sparse_product, sparse_transpose
from manyheads.losses.protocol import SolvableLoss
from manyheads.losses.rules import BinaryCrossEntropy
from manyheads.losses.tasks import EVERY, Task
from manyheads.solver.curvature import LEAST_PROBABILITY
from manyheads.solver.reader import PIVOT_ROWS

# Up to these sizes, the BLAS under NumPy starts no threads.
_ONE_THREAD_ENTRIES, _ONE_THREAD_MULTIPLICATIONS = 10_000, 2**18
_MOST_PARTS = 3

Operator = Callable[[np.ndarray], np.ndarray]


def dot(left: np.ndarray, right: np.ndarray) -> float:
    return float(np.vdot(left, right) if left.size <= _ONE_THREAD_ENTRIES else np.einsum("ij,ij->", left, right))


def array_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right.T`. One that is just too large for a single thread of NumPy's is still quicker there, in parts."""
    parts = -(-len(left) * right.size // _ONE_THREAD_MULTIPLICATIONS)
    if parts == 1:
        return left @ right.T
    if parts > _MOST_PARTS:
        return product(torch.from_numpy(left), torch.from_numpy(right)).numpy()
    depth = left.shape[1]
    return functools.reduce(np.add, (left[:, run] @ right[:, run].T for run in slices(depth, -(-depth // parts))))


def solver_of(matrices: np.ndarray) -> Operator:
    """For positive definite matrices (M, P, P), what takes vectors (M, P) to the solutions."""
    if matrices[0].size >= _ONE_THREAD_ENTRIES or len(matrices) > 1:
        factors = torch.linalg.cholesky_ex(torch.from_numpy(matrices)).L
        return lambda vectors: torch.cholesky_solve(torch.from_numpy(vectors[..., None]), factors).numpy()[..., 0]

    def solve(vectors: np.ndarray) -> np.ndarray:
        try:
            return np.linalg.solve(matrices[0], vectors[0])[None]
        except np.linalg.LinAlgError:
            return np.full_like(vectors, np.nan)

    return solve


class DenseRows:
    """`table` (n, D + 1) holds each row less `shift`, and then a 1 for the bias."""

    def __init__(self, features: Tensor, dtype: np.dtype[np.floating]) -> None:
        values = features.numpy()
        few = values[:: max(1, len(values) // PIVOT_ROWS)]
        self.shift = np.sort(few, 0)[len(few) // 2]  # a median, which an outlier cannot drag along
        self.table = np.ones((len(values), values.shape[1] + 1), dtype)
        centred = np.subtract(values, self.shift, out=self.table[:, :-1])
        self.spread = dot(centred, centred) / len(values)
        self.centre = None

    def scores(self, at: np.ndarray) -> np.ndarray:
        return array_product(at, self.table)

    def weighted_sums(self, factors: np.ndarray) -> np.ndarray:
        """(M, D + 1): Σ factor × row, for factors (M, n)."""
        return array_product(factors, self.table.T)

    def weighted_squares(self, factors: np.ndarray) -> np.ndarray:
        return array_product(factors, self._squares.T)

    def hessians(self, curvature: np.ndarray) -> np.ndarray:
        """(M, D + 1, D + 1): Σ curvature × row × rowᵀ."""
        weighted = (curvature[:, None] * self._columns).reshape(-1, len(self.table))
        return array_product(weighted, self.table.T).reshape(len(curvature), -1, self.table.shape[1])

    @cached_property
    def _columns(self) -> np.ndarray:
        return np.ascontiguousarray(self.table.T)

    @cached_property
    def _squares(self) -> np.ndarray:
        return np.square(self.table)


class SparseRows:
    """As `DenseRows`, but they cannot be shifted. `centre` is their mean."""

    def __init__(self, features: Tensor) -> None:
        self._table, self._transposed = features, sparse_transpose(features)
        parts = (self._transposed.crow_indices(), self._transposed.col_indices(), self._transposed.values().square())
        self._squares = csr(*parts, features.shape[0])
        self.shift = None
        shares = np.full((1, features.shape[0]), 1 / features.shape[0], features.values().numpy().dtype)
        self.centre = self.weighted_sums(shares)[:, :-1]
        self.spread = float(self.weighted_squares(shares)[:, :-1].sum())

    def scores(self, at: np.ndarray) -> np.ndarray:
        return np.add(sparse_product(self._table, torch.from_numpy(at[:, :-1].T)).numpy().T, at[:, -1:], order="C")

    def weighted_sums(self, factors: np.ndarray) -> np.ndarray:
        return self._summed(self._transposed, factors)

    def weighted_squares(self, factors: np.ndarray) -> np.ndarray:
        return self._summed(self._squares, factors)

    @staticmethod
    def _summed(table: Tensor, factors: np.ndarray) -> np.ndarray:
        sums = np.empty((len(factors), table.shape[0] + 1), factors.dtype)
        sums[:, :-1], sums[:, -1] = sparse_product(table, torch.from_numpy(factors.T)).numpy().T, factors.sum(1)
        return sums


class SmallObjective:
    """The rows that count, with a mean weight of 1."""

    def __init__(self, features: Matrix, task: Task, dtype: torch.dtype) -> None:
        counted: Rows = EVERY if task.is_unweighted else task.weight.nonzero()[:, 0]
        self.dtype: np.dtype[np.floating] = np.dtype(np.float64 if dtype == torch.float64 else np.float32)
        table = features.take(counted).cpu()
        exact = dtype if table.is_floating_point() and table.dtype != torch.float64 else torch.float64
        self.rows = SparseRows(table.to(dtype)) if features.sparse else DenseRows(table.to(exact), self.dtype)
        self.count, self.width = table.shape
        self.loss, target = cast(SolvableLoss, task.loss), task.loss_target(counted).cpu()
        if isinstance(self.loss, BinaryCrossEntropy) and self.loss.pos_weight is not None:
            self.loss = replace(self.loss, pos_weight=self.loss.pos_weight.cpu())
        self._target = target if target.ndim == 1 else target.to(dtype).T.contiguous().T
        weight = take_rows(task.weight, counted).cpu().double()
        self._weight = None if task.is_unweighted else (weight := weight / weight.mean()).to(dtype)[:, None]
        self._sides = [side.numpy() for side in self.loss.target_weights(target, weight, task.width)]
        self.target_share = np.minimum(*self._sides) / self.count

    def differentiate(self, scores: np.ndarray) -> tuple[float, np.ndarray]:
        """The summed loss, and its gradient in the scores."""
        gradient = scores.copy()
        terms = self.loss.differentiate_(torch.from_numpy(gradient.T), self._target, self._weight)
        return float((terms if self._weight is None else terms.mul_(self._weight)).numpy().sum()), gradient

    def curvature(self, scores: np.ndarray) -> tuple[np.ndarray, Operator]:
        """The diagonal of the Hessian in the scores, and what multiplies by the whole of it."""
        weight = 1 if self._weight is None else self._weight.numpy().T
        if not self.loss.coupled:
            diagonal = self.loss.curvature(torch.from_numpy(scores.T), self._target).numpy().T * weight
            return diagonal, lambda change: change * diagonal
        probs = torch.from_numpy(scores).softmax(0).clamp_(min=LEAST_PROBABILITY).numpy()
        weighted = probs * weight
        return weighted * (1 - probs), lambda change: (change - np.einsum("kn,kn->n", probs, change)) * weighted

    def start(self) -> np.ndarray:
        """The best point that has no weights."""
        high, low = self._sides
        at = np.zeros((len(high), self.width + 1), self.dtype)
        at[:, -1] = np.log(high / low)
        return self.project(at)

    def start_from(self, weight: Tensor, bias: Tensor) -> np.ndarray:
        """The point of another fit's solution. A score that was pinned there starts afresh."""
        weights = weight.cpu().numpy()
        at = np.column_stack([weights, bias.cpu().numpy() + self._shift_of_scores(weights)]).astype(self.dtype)
        return self.project(np.where(weights.any(1, keepdims=True), at, self.start()))

    def solution(self, at: np.ndarray) -> tuple[Tensor, Tensor]:
        """The weight and bias for the features as they were given."""
        weight, bias = at[:, :-1].copy(), at[:, -1].astype(np.float64)
        return torch.from_numpy(weight), torch.from_numpy(bias - self._shift_of_scores(weight))

    def project(self, change: np.ndarray) -> np.ndarray:
        """In place. Adding one vector to every class of a softmax changes nothing, so the optimum's sum to 0."""
        if self.loss.coupled:
            change -= change.sum(0) / len(change)
        return change

    def _shift_of_scores(self, weight: np.ndarray) -> np.ndarray | float:
        return 0.0 if self.rows.shift is None else np.einsum("md,d->m", weight, self.rows.shift, dtype=np.float64)
