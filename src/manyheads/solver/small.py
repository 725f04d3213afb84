"""Newton's method for a small problem, whose time goes on the number of operations and not on their size.

All rows and scores (M, n) are held at once, on the host, so a line search needs no pass over the rows. Values are sums
over the rows, not means. The Newton system is solved by conjugate gradients, under each score's own Hessian where that
is cheap, and otherwise under its diagonal.

NumPy's calls cost a quarter of torch's, but its threads and torch's would stall each other. So NumPy does what it does
in one thread, and torch the rest.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from manyheads._utils.matrix import Matrix, Rows, csr, slices, take_rows
from manyheads._utils.products import product, sparse_product, sparse_transpose
from manyheads.losses.rules import BinaryCrossEntropy, SolvableLoss
from manyheads.losses.tasks import EVERY, Task
from manyheads.solver.blocks import PIVOT_ROWS
from manyheads.solver.preconditioner import LEAST_PROBABILITY
from manyheads.solver.stopping import bound_from_slopes

# Up to these sizes, the BLAS under NumPy starts no threads.
_ONE_THREAD_ENTRIES, _ONE_THREAD_MULTIPLICATIONS = 10_000, 2**18
_MOST_PARTS = 6

Operator = Callable[[np.ndarray], np.ndarray]
# The multiplications that all scores' Hessians may take: more where they save many conjugate gradients.
_CHEAP_HESSIANS, _AFFORDABLE_HESSIANS = 2**24, 2**26
# Wide data has directions that only the penalty curves. A full diagonal would mix those with the others.
_DIAGONAL_SHARE = 0.1
_MOST_STEPS, _MOST_PASSES = 30, 230
_RESIDUAL_SHARE = 0.3  # of the gradient, at which a Newton system counts as solved
# A step gains half of its slope on a parabola. One that gains much less is shortened, and much more, lengthened.
_GAIN_OF_A_LONG_STEP, _GAIN_OF_A_SHORT_STEP = 0.35, 0.55
_LENGTHENING, _LONGEST = 1.6, 8
_DAMPING_DECAY = 0.1
_SHORTEST = 1e-3
_ROUNDING_STEPS = 8


def dot(left: np.ndarray, right: np.ndarray) -> float:
    return float(np.vdot(left, right) if left.size <= _ONE_THREAD_ENTRIES else np.einsum("ij,ij->", left, right))


def array_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right`, which is quickest where both lie in row order. A product that is somewhat too large for a single
    thread of NumPy's is still quicker there, in parts."""
    parts, (depth, width) = -(-len(left) * right.size // _ONE_THREAD_MULTIPLICATIONS), right.shape
    if parts == 1:
        return left @ right
    if parts > _MOST_PARTS:
        return product(torch.from_numpy(left), torch.from_numpy(right.T)).numpy()
    if depth < width:
        return np.concatenate([left @ right[:, run] for run in slices(width, -(-width // parts))], 1)
    return functools.reduce(np.add, (left[:, run] @ right[run] for run in slices(depth, -(-depth // parts))))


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
        self._columns = np.ascontiguousarray(self.table.T)

    def scores(self, at: np.ndarray) -> np.ndarray:
        return array_product(at, self._columns)

    def weighted_sums(self, factors: np.ndarray) -> np.ndarray:
        """(M, D + 1): Σ factor × row, for factors (M, n)."""
        return array_product(factors, self.table)

    def weighted_squares(self, factors: np.ndarray) -> np.ndarray:
        return array_product(factors, self._squares)

    def hessians(self, curvature: np.ndarray) -> np.ndarray:
        """(M, D + 1, D + 1): Σ curvature × row × rowᵀ."""
        weighted = (curvature[:, None] * self._columns).reshape(-1, len(self.table))
        return array_product(weighted, self.table).reshape(len(curvature), -1, self.table.shape[1])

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


class Iterate(NamedTuple):
    at: np.ndarray
    scores: np.ndarray
    value: float
    residuals: np.ndarray  # the gradient of the loss in the scores


class Move(NamedTuple):
    """To be subtracted from a point and from its scores."""

    at: np.ndarray
    scores: np.ndarray


class NewtonSteps:
    def __init__(self, objective: SmallObjective, l2: float) -> None:
        self._objective, self._rows, self._l2 = objective, objective.rows, l2
        self._penalty, size = l2 * objective.count, objective.width + 1
        self._ridge = np.full(size, self._penalty, objective.dtype)
        self._ridge[-1] = 0
        self._hessians_cost = len(objective.target_share) * (objective.count + size) * size**2
        self._damping = 0.0  # Levenberg's: curvature that the model is given after a step that overshot
        self.passes = 0

    def points(self, at: np.ndarray, tol: float) -> Iterator[tuple[np.ndarray, float, float]]:
        """Each point on the way, with its mean objective and a bound on its relative gap."""
        point: Iterate | None = self._evaluate(at, self._rows.scores(at))
        for _ in range(_MOST_STEPS):
            if point is None or not 0 < point.value < math.inf or self.passes > _MOST_PASSES:
                return
            gradient = self._pass(point.residuals, point.at)
            enough = 2 * self._penalty * point.value * tol  # a squared gradient
            gap = tol * dot(gradient, gradient) / enough if enough else math.inf
            yield point.at, point.value / self._objective.count, self._gap(point, gradient) if gap <= tol else gap
            move = self._newton_move(point, gradient, enough / 2)
            point = self._search_line(point, move, slope=-dot(gradient, move.at))

    def _evaluate(self, at: np.ndarray, scores: np.ndarray) -> Iterate:
        loss, residuals = self._objective.differentiate(scores)
        return Iterate(at, scores, loss + dot(at * self._ridge, at) / 2, residuals)

    def _pass(self, factors: np.ndarray, at: np.ndarray) -> np.ndarray:
        """Σ factor × row, plus the penalty's gradient at `at`."""
        self.passes += 1
        return self._rows.weighted_sums(factors) + at * self._ridge

    def _gap(self, point: Iterate, gradient: np.ndarray) -> float:
        objective, value = self._objective, point.value / self._objective.count
        mean = gradient.astype(np.float64) / objective.count
        slopes = mean[:, :-1] if self._rows.centre is None else mean[:, :-1] - mean[:, -1:] * self._rows.centre
        share, values = objective.target_share, np.array(value / len(mean))
        return bound_from_slopes(dot(slopes, slopes), mean[:, -1], self._l2, self._rows.spread, share, values) / value

    def _newton_move(self, point: Iterate, gradient: np.ndarray, enough: float) -> Move:
        curvature, times_hessian = self._objective.curvature(point.scores)
        # Hessians spare separate scores all conjugate gradients. A softmax first tries whether a diagonal will do.
        saves_many = not self._objective.loss.coupled or self.passes > self._objective.width
        most = _AFFORDABLE_HESSIANS if saves_many else _CHEAP_HESSIANS
        if self._hessians_cost > most or not isinstance(self._rows, DenseRows):
            return self._solve(times_hessian, self._diagonal(curvature), gradient, enough)
        precondition = self._inverse(self._rows.hessians(curvature))
        if self._objective.loss.coupled:
            return self._solve(times_hessian, precondition, gradient, enough)
        exact = precondition(gradient)
        return Move(exact, self._rows.scores(exact))

    def _search_line(self, point: Iterate, move: Move, slope: float) -> Iterate | None:
        """A point some way along the move. None if no length gains."""

        def trial(length: float) -> Iterate:
            return self._evaluate(point.at - length * move.at, point.scores - length * move.scores)

        # The last steps, which bring the gradient within the bound, gain less than rounding can show.
        rounding = _ROUNDING_STEPS * float(np.finfo(self._objective.dtype).eps) * point.value
        length, best = 1.0, trial(1)
        while not best.value - rounding < point.value + _GAIN_OF_A_LONG_STEP * length * slope:
            if (length := length / 2) < _SHORTEST:
                return None
            best = trial(length)
        overshoot = (1 / length - 1) * -slope / max(dot(move.at, move.at), math.ulp(0)) if length < 1 else 0.0
        self._damping = self._damping * _DAMPING_DECAY + overshoot
        while 1 <= length < _LONGEST and best.value + rounding < point.value + _GAIN_OF_A_SHORT_STEP * length * slope:
            length *= _LENGTHENING
            best = min(best, trial(length), key=lambda found: found.value)
        return best

    def _solve(self, times_hessian: Operator, precondition: Operator, gradient: np.ndarray, enough: float) -> Move:
        """Roughly H⁻¹·gradient, by conjugate gradients. They end early once the squared residual is small `enough`."""
        at, residual = np.zeros_like(gradient), gradient.copy()
        scores = np.zeros((len(at), self._objective.count), at.dtype)
        direction = precondition(residual)
        size = first_size = dot(residual, direction)
        while size > _RESIDUAL_SHARE**2 * abs(first_size) and self.passes <= _MOST_PASSES:
            change = self._rows.scores(direction)
            curved = self._pass(times_hessian(change), direction)
            if self._damping:
                curved += self._damping * direction
            if not (curvature := dot(direction, curved)) > 0:
                break
            at += size / curvature * direction
            scores += size / curvature * change
            residual -= size / curvature * curved
            if dot(residual, residual) <= enough:
                break
            preconditioned = precondition(residual)
            size, before = dot(residual, preconditioned), size
            direction = preconditioned + size / before * direction
        return Move(at, scores)

    def _inverse(self, hessians: np.ndarray) -> Operator:
        np.einsum("mii->mi", hessians)[:] += self._ridge
        solve = solver_of(hessians)
        return lambda gradient: self._objective.project(solve(gradient))

    def _diagonal(self, curvature: np.ndarray) -> Operator:
        """About each score's curvature-weighted centre, which parts the bias from the weights."""
        sums = self._rows.weighted_sums(curvature)
        total = sums[:, -1:]
        centre = sums / total
        centre[:, -1] = 0
        variance = np.maximum(self._rows.weighted_squares(curvature) - centre * sums, 0)
        diagonal = _DIAGONAL_SHARE * variance + self._ridge
        diagonal[:, -1:] = total * _DIAGONAL_SHARE**0.5
        diagonal += self._damping

        def precondition(gradient: np.ndarray) -> np.ndarray:
            move = (gradient - centre * gradient[:, -1:]) / diagonal
            move[:, -1] -= np.einsum("md,md->m", move, centre)
            return self._objective.project(move)

        return precondition
