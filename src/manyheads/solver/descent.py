"""The steps of preconditioned L-BFGS, with one pass over the rows for each.

Each group tries its full step. One that overshoots stays where it was and tries a shorter step in the next pass,
while the others go on, so no pass is spent on a line search and no table of scores is kept.
"""

import math

import torch
from torch import Tensor

from manyheads.solver.curvature import Survey
from manyheads.solver.lbfgs import History
from manyheads.solver.newton import HessianSurvey
from manyheads.solver.objective import Objective
from manyheads.solver.planner import Planner

_LONGEST_HISTORY = 8
_SUFFICIENT_GAIN = 1e-4  # Armijo's constant


class Descent:
    """`value` is the objective at `point`, `gain` what the last step took off it, and `promise` what the quadratic
    model sees left to gain."""

    promises: Tensor  # of each group
    _gradient: Tensor  # in the preconditioner's coordinates, as is the direction
    _direction: Tensor

    def __init__(self, objective: Objective, planner: Planner, start: Tensor, span: int, damped: bool) -> None:
        self._objective, self._planner = objective, planner
        start = start.to(objective.dtype)
        self._length = torch.ones(objective.groups, dtype=torch.float64, device=objective.device)
        remembered = min(_LONGEST_HISTORY, max(3, objective.budget // 4 // (2 * start.nbytes)))
        self._history = History(4 * remembered if objective.small else remembered, start.view(objective.groups, -1))
        survey = planner.survey(span, at_start=damped)
        self.point = objective.evaluate(start, survey.observe)
        self._precondition(survey, damped)
        self._take_stock(torch.zeros_like(self._length))

    def step(self, negligible: float, new_span: int = 0, damped: bool = False) -> None:
        """Try one step. With `new_span`, a preconditioner for that many steps is built on the way.

        A group whose promise is `negligible` rests, since its steps would teach the history only rounding noise.
        """
        objective, before, groups = self._objective, self.point, self._objective.groups
        length = self._length * (self.promises > negligible)
        step = self._direction * length[:, None].to(objective.dtype)
        move = self._preconditioner.unwhiten(step)
        survey = self._planner.survey(new_span, at_start=False) if new_span else None
        trial = objective.evaluate(before.at + move, survey.observe if survey else None)

        slope = -2 * self.promises * length
        slope_after = torch.linalg.vecdot(trial.gradient.view(groups, -1), move.view(groups, -1)).double()
        gain = before.value - trial.value
        # Where rounding hides the change in value, the slopes at both ends still show it.
        hidden = gain.abs() <= 64 * torch.finfo(objective.dtype).eps * before.value
        gain = torch.where(hidden, -(slope + slope_after) / 2, gain)
        accepted = gain >= -_SUFFICIENT_GAIN * slope
        shorter = (slope / (slope + gain) / 2).nan_to_num(0).clamp(0.1, 0.5)  # the low point of a parabola
        self._length = (self._length * torch.where(accepted, 10, shorter)).clamp(max=1)
        refused = (~accepted).expand(objective.num_scores).nonzero()[:, 0]
        if len(refused):
            trial.at[refused], trial.gradient[refused] = before.at[refused], before.gradient[refused]
            trial.value = torch.where(accepted, trial.value, before.value)
            step.view_as(trial.at)[refused] = 0
        self.point = trial

        if survey:
            self._precondition(survey, damped)
        else:
            gradient = self._preconditioner.whiten(trial.gradient)
            self._direction = self._history.direction(gradient, step, gradient - self._gradient)
            self._gradient = gradient
            self.age += 1
        self._take_stock(gain.masked_fill(~accepted, 0))

    @property
    def trusted(self) -> bool:
        """Whether `promise` can be believed. Curvature that is damped, or from far away, can hide what is left."""
        return not self._damped and self._value_when_built <= 1.1 * self.value

    def doubt(self) -> float:
        """How many times the promise could be left. The penalty alone curves the objective by l2, so the weights
        have at most |gradient|² / 2·l2 to gain."""
        if self._objective.l2 == 0:
            return math.inf
        slopes = self._preconditioner.centred(self._objective.confined(self.point.gradient))
        return float(torch.linalg.vecdot(slopes, slopes).sum()) / (2 * self._objective.l2 * abs(self.promise))

    def _precondition(self, survey: Survey | HessianSurvey, damped: bool) -> None:
        self._preconditioner = self._planner.build(survey, self.point.gradient, damped)
        self._damped, self._value_when_built, self.age = damped, float(self.point.value.sum()), 0
        self._history.clear()
        self._gradient = self._preconditioner.whiten(self.point.gradient)
        self._direction = self._history.direction(self._gradient)

    def _take_stock(self, gains: Tensor) -> None:
        self.promises = -torch.linalg.vecdot(self._gradient, self._direction).double() / 2
        self.value, self.promise, self.gain = torch.stack([self.point.value, self.promises, gains]).sum(1).tolist()
