"""When a descent has arrived, and when it can get no further in its precision.

A fit ends when a bound that needs nothing from the preconditioner meets the tolerance. Where the penalty is so slight
that rounding keeps the bound out of reach, the estimate must beat the tolerance by a wide margin, and the gradient,
measured against the scale of each column, must agree.
"""

import math
from typing import Literal, NamedTuple

import torch

from manyheads.solver.bounds import gap_bound, scaled_gradient_gain
from manyheads.solver.descent import Descent
from manyheads.solver.objective import Objective

Status = Literal["converged", "separable", "stalled", "out of iterations"]

_WIDE_MARGIN, _GRADIENT_MARGIN = 1e4, 1e3
_RATE_STEPS = 6  # over which the rate of convergence is measured
_PATIENCE = 15  # iterations with no gain, after which the precision is taken to be exhausted
# Gaps below which rounding blurs the steps, and at which a tight tolerance moves on to float64.
_TF32_GAP, _FLOAT32_GAP, FLOAT32_TOL = 1e-2, 1e-3, 1e-6
_FLOAT32_ITERATIONS, _FLOAT32_CONDITION = 50, 1e5


class Goal(NamedTuple):
    """Where a descent may end. A trial fit, which only ranks a penalty, needs no proof that it got there."""

    tol: float
    max_iterations: int
    needs_proof: bool = True

    @property
    def negligible(self) -> float:
        """The relative gap below which no step is worth taking."""
        return self.tol / _WIDE_MARGIN


class StoppingRule:
    """Follows one descent. `gap` is what it has left to gain, relative to its value."""

    def __init__(self, objective: Objective, goal: Goal) -> None:
        self._objective, self._tol = objective, goal.tol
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

        if descent.predicted_decrease <= enough and (bound := gap_bound(objective, descent.point)) <= enough:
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
