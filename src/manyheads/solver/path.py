"""Solutions for one penalty after another, each started from a guess made of those before it."""

import math
from dataclasses import dataclass

from torch import Tensor

from manyheads.solver.minimise import Minimiser, Status
from manyheads.solver.objective import Objective
from manyheads.solver.progress import Reporter


@dataclass(frozen=True)
class Solution:
    weight: Tensor
    bias: Tensor  # zeros for a head that has none
    l2: float
    objective: float
    gap: float  # the estimated distance to the optimum, relative to the objective
    status: Status
    iterations: int
    passes: int  # over the rows

    @property
    def converged(self) -> bool:
        return self.status == "converged"


class Path:
    def __init__(self, objective: Objective, tol: float, max_iterations: int, report: Reporter) -> None:
        self.objective = objective
        self._minimiser = Minimiser(objective, tol, max_iterations, report)
        self._visited: list[tuple[float, Tensor]] = []

    def solve(self, l2: float, near: Solution | None = None) -> Solution:
        """`near` is a solution for the same penalty on other rows, to start from."""
        objective, passes = self.objective, self.objective.passes
        objective.l2 = l2
        outcome = self._minimiser.run(objective.start_from(near.weight, near.bias) if near else self._guess(l2))
        self._visited = [*self._visited[-1:], (l2, outcome.at)]
        weight, bias = objective.solution(outcome.at)
        return Solution(weight, bias, l2, *outcome[1:], objective.passes - passes)

    def _guess(self, l2: float) -> Tensor | None:
        """Weights move almost in a straight line with the logarithm of the penalty."""
        if len(self._visited) < 2:
            return self._visited[0][1] if self._visited else None
        (earlier_l2, earlier), (last_l2, last) = self._visited
        if not earlier_l2 > last_l2 > l2 > 0:
            return last
        onward = min(1.0, math.log(l2 / last_l2) / math.log(last_l2 / earlier_l2))
        return last + onward * (last - earlier.to(last.dtype))
