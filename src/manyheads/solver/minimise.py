"""When the descent gets a new preconditioner, when it needs more digits, and when it has arrived."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from manyheads.solver.descent import Descent
from manyheads.solver.objective import Objective
from manyheads.solver.planner import Planner
from manyheads.solver.progress import Progress, Reporter

Status = Literal["converged", "separable", "stalled", "out of iterations"]

_FIRST_SPAN, _NEAR_SPAN, _SPAN_GROWTH = 3.0, 6.0, 1.3  # iterations that one preconditioner serves
_NEAR = 0.02  # the relative gap below which the quadratic model holds, so that damping can stop
_LARGEST_MARGIN = 1e4
_PATIENCE = 15  # iterations with no gain, after which the precision is taken to be exhausted


class Outcome(NamedTuple):
    at: Tensor
    value: float
    gap: float
    status: Status
    iterations: int


class _Record:
    """The gains and promises of a descent so far."""

    def __init__(self, descent: Descent, warm: bool) -> None:
        self._caution = 2 if warm else 1  # a warm start has little left but in the flat directions
        self._gains, self._promises = [descent.promise], [descent.promise]

    def add(self, descent: Descent) -> None:
        self._gains.append(descent.gain)
        self._promises.append(descent.promise)

    def left(self) -> float:
        """An estimate, from above, of what is left to gain. The model alone is too hopeful where it has missed a
        flat direction. Such a descent creeps on for many iterations, so its last tenth counts too."""
        recent = 1 + len(self._gains) // 10
        model = max(3 * self._promises[-1], *self._promises[-1 - recent :])
        return self._caution * max(model, 0.5 * sum(self._gains[-recent:]))

    def tail(self) -> float:
        """What all later steps would gain if the gains kept falling as they have. It takes a few to see."""
        gains = [gain for gain in self._gains[1:] if gain > 0]
        if len(gains) < 4:
            return math.inf
        earlier, later = sum(gains[-4:-2]), sum(gains[-2:])
        rate = min(later / earlier, 0.95)
        return later * rate / (1 - rate)

    def will_reach(self, goal: float, steps: float) -> bool:
        """Whether the promise, falling at its present rate, gets to the goal within so many steps."""
        before, now = self._promises[-4:][0], self._promises[-1]
        return 0 <= now < before and now * (now / before) ** (steps / 3) <= goal

    def stalled(self, noise: float) -> bool:
        recent, before = self._promises[-_PATIENCE:], self._promises[:-_PATIENCE]
        return bool(before) and sum(self._gains[-_PATIENCE:]) <= noise and min(recent) >= 0.5 * min(before)


class Minimiser:
    """Minimises one objective, for one penalty after another."""

    def __init__(self, objective: Objective, tol: float, max_iterations: int, report: Reporter) -> None:
        self._objective, self._tol, self._max_iterations, self._report = objective, tol, max_iterations, report
        self._planner = Planner(objective)
        self._iteration = 0

    def run(self, start: Tensor | None) -> Outcome:
        """Descend from `start`, or from no weights, in the lowest precision that gets there."""
        objective, self._iteration = self._objective, 0
        objective.allow_tensor_cores()
        outcome = self._descend(start)
        while outcome.status == "stalled" or (outcome.status == "converged" and objective.rough):
            if not objective.sharpen():
                break
            outcome = self._descend(outcome.at)
        return outcome

    def _descend(self, start: Tensor | None) -> Outcome:
        objective, cold = self._objective, start is None
        span = _FIRST_SPAN if cold else _NEAR_SPAN
        descent = Descent(objective, self._planner, objective.start() if start is None else start, round(span), cold)
        record = _Record(descent, warm=not cold)
        while True:
            gap = record.left() / descent.value if descent.value > 0 else 0.0
            self._report(Progress(objective.l2, self._iteration, descent.value, gap))
            if status := self._verdict(descent, record, gap):
                return Outcome(descent.point.at, descent.value, gap, status, self._iteration)

            near = descent.promise <= _NEAR * descent.value
            if near and not descent.trusted:
                rebuild = descent.age >= 1
            else:
                ending = near and record.will_reach(self._tol * descent.value / 3, 0.75 * span)
                rebuild = descent.age + 1 >= span and not ending
            if rebuild and not self._planner.at_full_strength:
                span = max(span * _SPAN_GROWTH, _NEAR_SPAN if near else 0)
            negligible = self._tol * descent.value / (100 * _LARGEST_MARGIN * objective.groups)
            descent.step(negligible, round(span) if rebuild else 0, damped=not near)
            record.add(descent)
            self._iteration += 1

    def _verdict(self, descent: Descent, record: _Record, gap: float) -> Status | None:
        objective, goal = self._objective, self._tol * descent.value
        if objective.l2 == 0:
            separated = objective.separated(descent.point)
            if separated.any() and (descent.promises * ~separated).sum() <= goal / 10:
                return "separable"
        if descent.promise == 0:
            return "converged"
        if objective.dtype == torch.float32 and self._beyond_float32(descent, gap):
            return "stalled"
        if descent.trusted and descent.age > 0 and gap <= self._tol and self._surely_near(descent, record):
            return "converged"
        if record.stalled(noise=4 * torch.finfo(objective.dtype).eps * descent.value):
            arrived = objective.dtype == torch.float64 and 100 * descent.promise <= goal
            return "converged" if arrived else "stalled"
        return "out of iterations" if self._iteration >= self._max_iterations else None

    def _beyond_float32(self, descent: Descent, gap: float) -> bool:
        """Whether the gap asked for is lost in float32's rounding, or the problem too ill-conditioned for it."""
        if self._tol < 1e-6 and gap < 1e-3:
            return True
        return self._iteration >= 50 and self._iteration % 10 == 0 and descent.doubt() > 1e5

    def _surely_near(self, descent: Descent, record: _Record) -> bool:
        """Where the penalty is slight beside the curvature of the loss, a few rows can block a direction in which
        much is still to gain. So unless the bound settles it, the estimate must beat the goal by a margin."""
        goal, doubt = self._tol * descent.value, descent.doubt()
        # Where passes are cheap, or many have been spent already, a few more are worth the certainty.
        least = 100 if self._objective.small or self._iteration >= 60 else 1
        if least * (1 + doubt) * descent.promise <= goal:
            return True
        margin = min(max(math.sqrt(doubt) / 3, doubt / 100, least), _LARGEST_MARGIN)
        resting = descent.promise <= goal / (100 * _LARGEST_MARGIN)
        return margin * record.left() <= goal and (resting or 3 * record.tail() <= goal)
