"""Solutions for one penalty after another, each started from a guess made of those before it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from manyheads.solver.minimise import Minimiser
from manyheads.solver.objective import Objective
from manyheads.solver.orthant import OrthantNewton
from manyheads.solver.problem import Basis, Parameters, Penalty, Problem
from manyheads.solver.small import NewtonSteps
from manyheads.solver.stopping import FLOAT32_TOL, Goal, Outcome, Status, gap_bound

# Times the objective that a solution had on its own rows. Under a slight penalty, it can be far off on new ones.
_POOR_START = 10
# Rounding features to float32 changes a gradient by 3e-8 of a row's length at most. Under an l2 above this share of the
# mean squared length, that changes the objective by less than 1e-6.
_LEAST_FLOAT32_PENALTY = 1e-9


class Progress(NamedTuple):
    l2: float
    iteration: int
    objective: float
    gap: float  # the estimated distance to the optimum, relative to the objective

    def __str__(self) -> str:
        penalty = f" with l2={self.l2:.2g}" if self.l2 else ""
        share = abs(math.log10(min(1, max(self.gap, 1e-4)))) / 4
        return f"Fitting{penalty}: about {share:.0%} of the way"


Reporter = Callable[[Progress], None]


@dataclass(frozen=True)
class Solution(Parameters):
    l2: float
    l1: float
    objective: float
    gap: float
    status: Status
    iterations: int
    passes: int  # over the rows

    @property
    def converged(self) -> bool:
        """Whether the objective is within `tol` of the optimum."""
        return self.status == "converged"

    @property
    def penalty(self) -> Penalty:
        """Both penalties together."""
        return Penalty(self.l2, self.l1)


class RegularizationPath:
    """Gives each penalty to the quickest method that can take it. Whatever that does not finish goes to L-BFGS."""

    def __init__(self, problem: Problem, goal: Goal, report: Reporter, may_change_basis: bool = True) -> None:
        self._problem, self._goal, self._report, self._may_change_basis = problem, goal, report, may_change_basis
        self._visited: list[Solution] = []

    def solve(self, penalty: Penalty, near: Parameters | None = None) -> Solution:
        """`near` is a solution for other rows or a nearby penalty, or any weights, to start from."""
        start, most = near or self._guess(penalty), math.inf
        if near:  # the row's count of scores is more than the loss with no weights
            most = _POOR_START * near.objective if isinstance(near, Solution) else self._problem.task.width
        if penalty.l1:
            solution = self._descend(penalty, start, most)
        elif self._may_change_basis and (basis := self._problem.basis):
            solution = self._solve_in(basis, penalty, near)
        else:
            solution = self._take_newton_steps(penalty, start, most) or self._descend(penalty, start, most)
        self._visited = [*self._visited[-1:], solution]
        return solution

    def _solve_in(self, basis: Basis, penalty: Penalty, near: Parameters | None) -> Solution:
        found = self._path_in_basis.solve(penalty, near and replace(near, weight=basis.reduce(near.weight)))
        found = replace(found, weight=basis.expand(found.weight))
        if basis.is_exact:
            return found
        objective = self._objective_under(penalty)
        point = objective.evaluate(objective.start_from(*self._problem.reduced(found)))
        if gap_bound(objective, point) <= self._goal.tol * (value := float(point.value.sum())) < math.inf:
            return replace(found, objective=value, status="converged", passes=found.passes + 1)
        return self._go_on_from(found, self._problem.task.width)

    def _take_newton_steps(self, penalty: Penalty, start: Parameters | None, most: float) -> Solution | None:
        problem, small = self._problem, self._problem.small(needs_float64=False)
        if small and small.dtype != np.float64 and self._needs_float64(penalty, small.rows.spread):
            small = problem.small(needs_float64=True)
        if small is None or penalty.l2 == 0:
            return None
        # In float32, the kept scores drift from those of the weights by more than a tight tolerance allows.
        tol = self._goal.tol if small.dtype == np.float64 else max(self._goal.tol, FLOAT32_TOL)
        first = small.start() if start is None else small.start_from(*problem.reduced(start))
        steps, last = NewtonSteps(small, problem.penalty(penalty).l2), None
        for iteration, (at, value, gap) in enumerate(steps.points(first, tol)):
            self._report(Progress(penalty.l2, iteration, value, gap))
            last = Outcome(at, value, gap, "converged" if gap <= tol == self._goal.tol else "stalled", iteration)
            if gap <= tol or iteration >= self._goal.max_iterations:
                break
        if last is None or not (last.iterations or last.status == "converged"):
            return None
        found = self._solution(small.solution(last.at), penalty, last, steps.passes)
        return found if found.converged else self._go_on_from(found, most)

    def _go_on_from(self, found: Solution, most: float) -> Solution:
        rest = self._descend(found.penalty, found, most, found.iterations)
        return replace(rest, passes=found.passes + rest.passes)

    def _descend(self, penalty: Penalty, start: Parameters | None, most: float, iteration: int = 0) -> Solution:
        objective = self._objective_under(penalty)
        at, passes = None if start is None else objective.start_from(*self._problem.reduced(start)), objective.passes
        method = OrthantNewton(objective, self._goal) if penalty.l1 else self._minimiser
        report = self._report  # the minimiser keeps its watcher, and a cycle through `self` would keep the features
        outcome = method.run(at, lambda *state: report(Progress(penalty.l2, *state)), most, iteration)
        return self._solution(objective.solution(outcome.at), penalty, outcome, objective.passes - passes)

    def _objective_under(self, penalty: Penalty) -> Objective:
        objective = self._problem.objective
        objective.l2, objective.l1 = self._problem.penalty(penalty)
        if self._needs_float64(penalty, objective.reader.mean_square):
            objective.use_float64()
        elif self._visited and penalty > self._visited[-1].penalty:  # it may not need the digits of the last
            objective.use_first_precision()
        return objective

    def _needs_float64(self, penalty: Penalty, mean_square: float) -> bool:
        """Features in float64 are rounded to float32 where that cannot change the verdict."""
        is_delicate = self._goal.tol < 10 * FLOAT32_TOL or not penalty.l2 > _LEAST_FLOAT32_PENALTY * mean_square
        return self._problem.exceeds_float32 and is_delicate

    def _solution(self, found: tuple[Tensor, Tensor], penalty: Penalty, outcome: Outcome, passes: int) -> Solution:
        parameters = self._problem.parameters(*found)
        return Solution(parameters.weight, parameters.bias, penalty.l2, penalty.l1, *outcome[1:], passes)

    @cached_property
    def _minimiser(self) -> Minimiser:
        return Minimiser(self._problem.objective, self._goal)

    @cached_property
    def _path_in_basis(self) -> "RegularizationPath":
        problem, basis = self._problem, self._problem.basis
        assert basis
        goal = self._goal if basis.is_exact else Goal(self._goal.tol / 2, self._goal.max_iterations)
        return RegularizationPath(Problem(basis.features, problem.task, problem.setup), goal, self._report, False)

    def _guess(self, penalty: Penalty) -> Parameters | None:
        """Under l2 alone, weights move almost in a straight line with its logarithm."""
        if len(self._visited) < 2 or penalty.l1:
            return self._visited[-1] if self._visited else None
        earlier, last = self._visited
        if not earlier.l2 > last.l2 > penalty.l2 > 0:
            return last
        onward = min(1.0, math.log(penalty.l2 / last.l2) / math.log(last.l2 / earlier.l2))
        weight = last.weight + onward * (last.weight - earlier.weight.to(last.weight.dtype))
        return Parameters(weight, last.bias + onward * (last.bias - earlier.bias))
