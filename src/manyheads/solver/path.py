"""Solutions for one penalty after another, each started from a guess made of those before it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from manyheads.solver.minimise import Minimiser
from manyheads.solver.newton import NewtonSteps
from manyheads.solver.problem import Parameters, Problem
from manyheads.solver.stopping import FLOAT32_TOL, Goal, Status, centred_slopes

# Times the objective that a solution had on its own rows. Under a slight penalty, it can be far off on new ones.
_POOR_START = 10


class Progress(NamedTuple):
    l2: float
    iteration: int
    objective: float
    gap: float  # the estimated distance to the optimum, relative to the objective

    def __str__(self) -> str:
        share = math.log(min(1, max(self.gap, 1e-4))) / math.log(1e-4)
        return f"Fitting with l2={self.l2:.2g}: about {share:.0%} of the way"


Reporter = Callable[[Progress], None]


@dataclass(frozen=True)
class Solution(Parameters):
    l2: float
    objective: float
    gap: float  # the estimated distance to the optimum, relative to the objective
    status: Status
    iterations: int
    passes: int  # over the rows

    @property
    def converged(self) -> bool:
        """Whether the objective is within `tol` of the optimum."""
        return self.status == "converged"


class RegularizationPath:
    """A small problem is given to Newton's method first. Whatever that does not finish goes to the minimiser."""

    def __init__(self, problem: Problem, goal: Goal, report: Reporter) -> None:
        self._problem, self._goal, self._report = problem, goal, report
        self._visited: list[Solution] = []

    def solve(self, l2: float, near: Solution | None = None) -> Solution:
        """`near` is a solution for other rows or a nearby penalty, to start from."""
        start = near or self._guess(l2)
        solution = self._take_newton_steps(l2, start)
        if solution is not None and not solution.converged and solution.iterations:
            rest = self._descend(l2, solution, math.inf, solution.iterations)
            solution = replace(rest, passes=solution.passes + rest.passes)
        elif solution is None or not solution.converged:
            solution = self._descend(l2, start, _POOR_START * near.objective if near else math.inf, 0)
        self._visited = [*self._visited[-1:], solution]
        return solution

    def loss_slopes(self) -> Tensor:
        """(M, D): the gradient of the loss alone at the last solution, in the weights of centred features."""
        objective = self._problem.objective
        at = objective.start_from(*self._problem.reduced(self._visited[-1]))
        slopes, _ = centred_slopes(objective, objective.evaluate(at))
        return slopes - objective.l2 * at[:, :-1]

    def _take_newton_steps(self, l2: float, start: Parameters | None) -> Solution | None:
        problem, small = self._problem, self._problem.small
        if small is None or l2 == 0:
            return None
        # In float32, the kept scores drift from those of the weights by more than a tight tolerance allows.
        tol = self._goal.tol if small.dtype == np.float64 else max(self._goal.tol, FLOAT32_TOL)
        steps, last = NewtonSteps(small, problem.penalty(l2)), None
        first = small.start() if start is None else small.start_from(*problem.reduced(start))
        for iteration, (at, value, gap) in enumerate(steps.points(first, tol)):
            self._report(Progress(l2, iteration, value, gap))
            last = iteration, at, value, gap
            if gap <= tol or iteration >= self._goal.max_iterations:
                break
        if last is None:
            return None
        iteration, at, value, gap = last
        found = problem.parameters(*small.solution(at))
        status: Status = "converged" if gap <= tol == self._goal.tol else "stalled"
        return Solution(found.weight, found.bias, l2, value, gap, status, iteration, steps.passes)

    def _descend(self, l2: float, start: Parameters | None, most: float, iteration: int) -> Solution:
        problem, objective = self._problem, self._problem.objective
        objective.l2, passes = problem.penalty(l2), objective.passes
        if self._visited and l2 > self._visited[-1].l2:  # an easier problem, which may not need the digits of the last
            objective.use_first_precision()
        at = None if start is None else objective.start_from(*problem.reduced(start))
        outcome = self._minimiser.run(at, lambda *state: self._report(Progress(l2, *state)), most, iteration)
        found = problem.parameters(*objective.solution(outcome.at))
        return Solution(found.weight, found.bias, l2, *outcome[1:], objective.passes - passes)

    @cached_property
    def _minimiser(self) -> Minimiser:
        return Minimiser(self._problem.objective, self._goal)

    def _guess(self, l2: float) -> Parameters | None:
        """Weights move almost in a straight line with the logarithm of the penalty."""
        if len(self._visited) < 2:
            return self._visited[0] if self._visited else None
        earlier, last = self._visited
        if not earlier.l2 > last.l2 > l2 > 0:
            return last
        onward = min(1.0, math.log(l2 / last.l2) / math.log(last.l2 / earlier.l2))
        weight = last.weight + onward * (last.weight - earlier.weight.to(last.weight.dtype))
        return Parameters(weight, last.bias + onward * (last.bias - earlier.bias))
