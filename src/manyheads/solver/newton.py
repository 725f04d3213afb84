"""Newton's method for a small problem. Its scores are kept, so a line search needs no pass over the rows.

The Newton system is solved by conjugate gradients, under each score's own Hessian where that is cheap, and otherwise
under its diagonal. For separate scores the first is exact.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from manyheads.solver.small import DenseRows, Operator, SmallObjective, dot, solver_of
from manyheads.solver.stopping import bound_from_slopes

# The multiplications that all scores' Hessians may take: more where they save the conjugate gradients altogether.
_SOFTMAX_HESSIANS, _EXACT_HESSIANS = 2**24, 2**26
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
        cost = len(objective.target_share) * (objective.count + size) * size**2
        self._can_afford_hessians = cost <= (_SOFTMAX_HESSIANS if objective.loss.coupled else _EXACT_HESSIANS)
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
        if not (self._can_afford_hessians and isinstance(self._rows, DenseRows)):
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
