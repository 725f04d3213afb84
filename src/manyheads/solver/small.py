"""The objective of a small problem, whose time goes on the number of operations and not on their size.

All rows and scores are held at once, on the host, in NumPy, with the scores as (M, n).
A point is an array (M, D + 1), and values are sums over the rows, not means.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyheads.losses.rules import SMALLEST_EXPONENT, BinaryCrossEntropy, CrossEntropy
from manyheads.losses.tasks import EVERY, Task
from manyheads.matrix import Matrix, Rows, csr, take_rows
from manyheads.products import sparse_product, sparse_transpose
from manyheads.solver.arrays import Operator, array_product, dot
from manyheads.solver.moments import PIVOT_ROWS


class DenseRows:
    """`table` (n, D + 1) holds each row less `shift`, and then a 1 for the bias."""

    def __init__(self, features: Tensor) -> None:
        values = features.numpy()
        few = values[:: max(1, len(values) // PIVOT_ROWS)]
        self.shift = np.sort(few, 0)[len(few) // 2]  # a median, which an outlier cannot drag along
        self.table = np.ones((len(values), values.shape[1] + 1), values.dtype)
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


class Derivatives(NamedTuple):
    """Of the summed loss in the scores (M, n)."""

    gradient: np.ndarray
    curvature: np.ndarray  # the diagonal of the Hessian
    times_hessian: Operator


class SigmoidLoss:
    """Σ high × softplus(−s) + low × softplus(s). Each term is computed from the side on which it is small."""

    coupled = False

    def __init__(self, high: np.ndarray, low: np.ndarray) -> None:
        self._high, self._low, self._both = high, low, high + low
        self.side_weights = high.sum(1, dtype=np.float64), low.sum(1, dtype=np.float64)

    def evaluate(self, scores: np.ndarray) -> tuple[float, Callable[[], Derivatives]]:
        """The value, and a function that gives the derivatives, which a line search needs only once."""
        is_high, size = scores > 0, np.abs(scores)
        odds = np.exp(np.maximum(-size, SMALLEST_EXPONENT))
        against = np.where(is_high, self._low, self._high)

        def derivatives() -> Derivatives:
            likelier = 1 / (1 + odds)
            expected = self._both * odds * likelier
            curvature = expected * likelier
            gradient = np.where(is_high, against - expected, expected - against)
            return Derivatives(gradient, curvature, lambda change: change * curvature)

        return float((self._both * np.log1p(odds) + against * size).sum()), derivatives


class SoftmaxLoss:
    """−Σ target × log softmax(s), where a row's target sums to its weight."""

    coupled = True

    def __init__(self, target: np.ndarray) -> None:
        self._target, self._weight = target, target.sum(0)
        self._shares = target / np.maximum(self._weight, np.finfo(target.dtype).tiny)
        high = target.sum(1, dtype=np.float64)
        self.side_weights = high, np.full_like(high, high.sum())

    def evaluate(self, scores: np.ndarray) -> tuple[float, Callable[[], Derivatives]]:
        shifted = scores - scores.max(0)
        odds = np.exp(np.maximum(shifted, SMALLEST_EXPONENT))
        total = odds.sum(0, dtype=np.float64)  # in which a row that is almost surely right keeps its small loss

        def derivatives() -> Derivatives:
            probs = odds / total.astype(odds.dtype)
            weighted = probs * self._weight
            gradient = weighted - self._target
            # A row's gradient sums to 0, which gives its own class the digits that p − 1 has lost.
            gradient -= self._shares * gradient.sum(0)

            def times_hessian(change: np.ndarray) -> np.ndarray:
                return (change - np.einsum("kn,kn->n", probs, change)) * weighted

            return Derivatives(gradient, weighted * (1 - probs), times_hessian)

        return float((self._weight * np.log(total)).sum() - (self._target * shifted).sum()), derivatives


class SmallObjective:
    """The rows that count, with a mean weight of 1. The loss is one of the two built-in ones."""

    def __init__(self, features: Matrix, task: Task, dtype: torch.dtype) -> None:
        counted: Rows = EVERY if task.is_unweighted else task.weight.nonzero()[:, 0]
        table = features.take(counted).to("cpu", dtype)
        self.rows = SparseRows(table) if features.sparse else DenseRows(table)
        self.count, self.width = table.shape
        weight = None if task.is_unweighted else take_rows(task.weight, counted).cpu().double()

        def weighted(target: Tensor) -> np.ndarray:
            target = target.cpu() if weight is None else target.cpu() * (weight / weight.mean())[:, None]
            return np.ascontiguousarray(target.to(dtype).numpy().T)

        target = task.loss_target(counted)
        self.loss: SigmoidLoss | SoftmaxLoss
        if isinstance(task.loss, CrossEntropy):
            self.loss = SoftmaxLoss(weighted(task.loss.target_table(target, task.width, dtype)))
        elif isinstance(task.loss, BinaryCrossEntropy):
            self.loss = SigmoidLoss(*map(weighted, task.loss.sides(target.to(dtype))))
        self.dtype: np.dtype[np.floating] = np.dtype(np.float64 if dtype == torch.float64 else np.float32)
        self.target_share = np.minimum(*self.loss.side_weights) / self.count

    def start(self) -> np.ndarray:
        """The best point that has no weights."""
        high, low = self.loss.side_weights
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
