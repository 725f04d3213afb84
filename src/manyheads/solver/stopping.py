"""When a descent has arrived, and when it can get no further in its precision.

l2 alone curves the objective so much that the weights have at most |gradient|² / 2·l2 left to gain. A fit ends when
such a bound, which needs nothing from a preconditioner, meets the tolerance. Where l2 is so slight that rounding keeps
the bound out of reach, the estimate must beat the tolerance by a wide margin, and the gradient, measured against the
scale of each column, must agree.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from manyheads.solver.descent import Descent
from manyheads.solver.objective import Objective, Point, on_host

_TINY = np.finfo(float).tiny
_BIAS_FLATNESS = 10  # how much less than its share of the objective a bias is taken to be curved
Status = Literal["converged", "separable", "stalled", "out of iterations"]
Watcher = Callable[[int, float, float], None]  # of each iteration, value and gap

_WIDE_MARGIN, _GRADIENT_MARGIN = 1e4, 1e3
_RATE_STEPS = 6  # over which the rate of convergence is measured
_PATIENCE = 15  # iterations with no gain, after which the precision is taken to be exhausted
# Gaps below which rounding blurs the steps, and at which a tight tolerance moves on to float64.
_TF32_GAP, _FLOAT32_GAP, FLOAT32_TOL = 1e-2, 1e-3, 1e-6
_FLOAT32_ITERATIONS, _FLOAT32_CONDITION = 50, 1e5


def gap_bound(objective: Objective, point: Point) -> float:
    """The most that is left to gain."""
    if objective.l1:
        return _l1_gap_bound(objective, point)
    slopes, bias_slopes = centred_slopes(objective, point)
    squares, share = float(objective.dot(slopes, slopes).sum()), on_host(objective.target_share)
    spread, values = objective.reader.spread, _values_of_scores(objective, point)
    return bound_from_slopes(squares, bias_slopes, objective.l2, spread, share, values)


def _l1_gap_bound(objective: Objective, point: Point) -> float:
    """The same under l1, where a slope G counts only by its excess over l1.

    The tangent of the smooth part lies below it, so at most ⟨G, W⟩ + l1·|W|₁ + excess × |W*|₁ is left. And l1·|W*|₁ is
    less than the present value. With l2 as well, the shortest subgradient may bound the gap better.
    """
    (slopes, bias_slopes), weights, l1 = centred_slopes(objective, point), point.at[:, :-1], objective.l1
    share, values = on_host(objective.target_share), _values_of_scores(objective, point)
    signed = torch.add(slopes, weights.sign(), alpha=l1)
    # Setting a bias right changes a weight's slope by its own times a typical value of the column, at most.
    deviation = objective.reader.moments.variance.sqrt().to(slopes.dtype)
    excess = (
        torch.addr(slopes.abs(), point.gradient[:, -1].abs() * objective.has_bias, deviation).sub_(l1).clamp_(min=0)
    )
    largest = on_host(excess.reshape(objective.groups, -1).amax(1))
    bound = float((np.abs(objective.dot(signed, weights)) + largest * point.value / l1).sum())
    shortest = signed.where(weights != 0, excess)
    squares, spread = float(objective.dot(shortest, shortest).sum()), objective.reader.spread
    by_l2 = bound_from_slopes(squares, bias_slopes, objective.l2, spread, share, values)
    return min(bound + _bias_gain(bias_slopes, share, values), by_l2)


def bound_from_slopes(
    squares: float, bias_slopes: np.ndarray, l2: float, spread: float, target_share: np.ndarray, values: np.ndarray
) -> float:
    """By the penalty's curvature for the weights, and by a cautious one for the biases.

    `squares` is the squared gradient in the weights of centred features, and `spread` the mean squared distance of a
    row from their centre. `values` is each score's part of the objective.
    """
    # Setting a bias right changes its weights' gradient by its slope times a typical row, at most.
    squares += float(np.square(bias_slopes).sum()) * spread
    if squares == 0:
        return _bias_gain(bias_slopes, target_share, values)
    return squares / (2 * l2) + _bias_gain(bias_slopes, target_share, values) if l2 else math.inf


def scaled_gradient_gain(objective: Objective, point: Point) -> float:
    """The gain from moving each weight alone, if its column were curved as much as ordinary rows can curve it. An
    outlier curves it far more, but only for a short way, so that Newton's own model sees nothing left behind it."""
    slopes, bias_slopes = centred_slopes(objective, point)
    share, values = on_host(objective.target_share), _values_of_scores(objective, point)
    usual = torch.from_numpy(np.minimum(share, values)).to(objective.device)
    curvature = usual[:, None] * objective.reader.moments.variance + objective.l2
    gain = float((slopes.double().square() / curvature).nan_to_num_(0, 0).sum()) / 2
    return gain + _bias_gain(bias_slopes, share, values)


def centred_slopes(objective: Objective, point: Point) -> tuple[torch.Tensor, np.ndarray]:
    """The gradient in the weights of centred features, and in the biases."""
    gradient = objective.project(point.gradient)
    slopes, bias_slopes = gradient[:, :-1], gradient[:, -1]
    slopes = torch.addr(slopes, bias_slopes, objective.reader.moments.centre.to(slopes.dtype), alpha=-1)
    return slopes, on_host(bias_slopes)


def _bias_gain(slopes: np.ndarray, target_share: np.ndarray, values: np.ndarray) -> float:
    # A bias whose slope is near the share of its rows lies on a straight part of the loss, and any distance away.
    if (np.abs(slopes) > target_share / 2).any():
        return math.inf
    # It is curved by no more than about its share of the rows, or its part of the objective.
    curvature = np.minimum(target_share, values) / _BIAS_FLATNESS
    return float((slopes**2 / (2 * curvature + _TINY)).sum())


def _values_of_scores(objective: Objective, point: Point) -> np.ndarray:
    return point.value * objective.groups / objective.num_scores


class Goal(NamedTuple):
    """Where a descent may end. A trial fit, which only ranks a penalty, needs no proof that it got there."""

    tol: float
    max_iterations: int
    needs_proof: bool = True

    @property
    def negligible(self) -> float:
        """The relative gap below which no step is worth taking."""
        return self.tol / _WIDE_MARGIN


class Outcome(NamedTuple):
    at: Any  # the last point, a tensor or an array
    value: float
    gap: float
    status: Status
    iterations: int


class StoppingRule:
    """Follows one descent. `gap` is what it has left to gain, relative to its value. `bound` gives the most that a
    descent has left, and is told how little is enough."""

    def __init__(self, objective: Objective, goal: Goal, bound: Callable[[Descent, float], float]) -> None:
        self._objective, self._tol, self._bound = objective, goal.tol, bound
        self._margin = _WIDE_MARGIN if goal.needs_proof else 1
        self._gradient_margin = _GRADIENT_MARGIN if goal.needs_proof else 1
        self._gains: list[float] = []
        self._predictions: list[float] = []
        self.gap = math.inf

    def verdict(self, descent: Descent) -> Status | None:
        """To be asked once at each point."""
        objective, enough = self._objective, self._tol * descent.value
        self._gains.append(descent.gain if self._gains else descent.predicted_decrease)
        self._predictions.append(descent.predicted_decrease)
        if not math.isfinite(descent.value + descent.predicted_decrease):
            return "stalled"
        estimate = self._estimate()
        self.gap = estimate / descent.value if descent.value > 0 else 0.0
        if objective.l2 == 0 and self._is_separable(descent, enough):
            return "separable"
        if objective.use_tf32:
            return "stalled" if self.gap <= _TF32_GAP or descent.was_refused or self._has_stalled(descent) else None

        if descent.predicted_decrease <= enough and (bound := self._bound(descent, enough)) <= enough:
            self.gap = min(self.gap, bound / descent.value) if bound else 0.0
            return "converged"
        has_stalled = self._has_stalled(descent)
        is_far_below = descent.is_trusted and self._margin * estimate <= enough
        is_at_rounding = has_stalled and objective.dtype == torch.float64 and 100 * descent.predicted_decrease <= enough
        seems_done = is_far_below or is_at_rounding
        if seems_done and scaled_gradient_gain(objective, descent.point) <= enough / self._gradient_margin:
            return "converged"
        return "stalled" if has_stalled or self._is_beyond_float32(descent) else None

    def will_reach(self, enough: float, steps: float) -> bool:
        """Whether the predicted decrease, falling at its present rate, gets to `enough` within so many steps."""
        recent = self._predictions[-_RATE_STEPS - 1 :]
        before, now = max(recent), min(recent[-2:])
        return 0 <= now < before and now * (now / before) ** (steps / _RATE_STEPS) <= enough

    def _estimate(self) -> float:
        """The model alone is too hopeful where it has missed a flat direction. Such a descent creeps on for many
        iterations, so its last tenth counts too."""
        recent = 1 + len(self._gains) // 10
        return max(3 * self._predictions[-1], *self._predictions[-recent:], sum(self._gains[-recent:]) / 2)

    def _has_stalled(self, descent: Descent) -> bool:
        noise = 4 * torch.finfo(self._objective.dtype).eps * descent.value
        recent, before = self._predictions[-_PATIENCE:], self._predictions[:-_PATIENCE]
        return bool(before) and sum(self._gains[-_PATIENCE:]) <= noise and min(recent) >= min(before) / 2

    def _is_separable(self, descent: Descent, enough: float) -> bool:
        separated = self._objective.separated(descent.point)
        return bool(separated.any() and descent.predicted_decreases.sum(where=~separated) <= enough / 10)

    def _is_beyond_float32(self, descent: Descent) -> bool:
        """Whether the gap asked for is lost in float32's rounding, or the problem too ill-conditioned for it."""
        if self._objective.dtype != torch.float32:
            return False
        if self._tol < FLOAT32_TOL and self.gap < _FLOAT32_GAP:
            return True
        is_due = len(self._gains) >= _FLOAT32_ITERATIONS and len(self._gains) % 10 == 0
        return is_due and gap_bound(self._objective, descent.point) > _FLOAT32_CONDITION * descent.predicted_decrease
