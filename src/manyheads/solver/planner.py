"""Chooses how strong a preconditioner to build, from the problem's shape and the memory budget.

A preconditioner may cost a fixed share of the passes that it will serve. Those spans grow, so an easy problem
never pays for a strong one, and a hard one soon gets it. Costs are counted in multiplications, never in seconds,
so that a fit can be repeated exactly.
"""

from torch import Tensor

from manyheads.solver.curvature import Survey
from manyheads.solver.newton import HessianSurvey, NewtonPreconditioner
from manyheads.solver.objective import Objective
from manyheads.solver.preconditioner import AMPLE_DRAWS_PER_AXIS, DRAWS_PER_AXIS, Axes, Preconditioner

_SHARE_OF_PASSES = 0.4
_ALWAYS_AFFORDABLE = 2**26
_OVERHEAD = 5e7  # of the small operations in any iteration
_EVERY_ROW = 1e15  # draws, which leave out only the rows that have no curvature to speak of
_AXES_COST = 12  # × D³


class Planner:
    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._axes: Axes | None = None
        self._axes_found_at = 0
        self._uses_axes, self._leading = False, 0
        self.at_full_strength = False  # so that a longer span would buy nothing
        # A thin product is bound by memory as if it had 32 columns, and an exponential costs many multiplications.
        width = objective.task.width
        self._pass_cost = 2 * objective.entries * max(width, 32) + 400 * objective.rows * width + _OVERHEAD

    def survey(self, span: int, at_start: bool) -> Survey | HessianSurvey:
        """Plan a preconditioner for the next `span` passes, and return the survey that it needs."""
        objective = self._objective
        allowance = max(_SHARE_OF_PASSES * span * self._pass_cost, _ALWAYS_AFFORDABLE)
        self._uses_axes = self._axes is not None or self._can_afford_axes()
        self.at_full_strength = self._uses_axes and objective.task.rule.coupled and self._can_afford_hessian(allowance)
        if self.at_full_strength:
            return HessianSurvey(objective)
        if not self._uses_axes:
            return Survey(objective, 0)
        # With no weights yet, every row is as curved as any other, and blocks would tell nothing new.
        sizes = [] if at_start else [*range(16, objective.width, 16), objective.width]
        self._leading = max((size for size in sizes if self._can_afford_blocks(size, allowance)), default=0)
        draws: float = DRAWS_PER_AXIS * self._leading
        if self._leading == objective.width:
            draws *= min(
                allowance / self._block_cost(self._leading), objective.budget / self._block_bytes(self._leading)
            )
            draws = _EVERY_ROW if draws >= objective.rows else min(draws, 2 * AMPLE_DRAWS_PER_AXIS * self._leading)
            self.at_full_strength = not objective.task.rule.coupled and draws >= AMPLE_DRAWS_PER_AXIS * self._leading
        return Survey(objective, max(draws, DRAWS_PER_AXIS * max(objective.width, 1024) / objective.num_scores))

    def build(
        self, survey: Survey | HessianSurvey, gradient: Tensor, damped: bool
    ) -> Preconditioner | NewtonPreconditioner:
        if isinstance(survey, HessianSurvey):
            return NewtonPreconditioner(self._objective, survey, gradient, damped)
        objective, curvature = self._objective, survey.result()
        since = (objective.passes - self._axes_found_at) * self._pass_cost
        stale = self._axes is None or self._axes.directions.dtype != objective.dtype
        if self._uses_axes and (stale or max(since / 10, _ALWAYS_AFFORDABLE) > self._axes_cost):
            self._axes, self._axes_found_at = Axes.of(objective, curvature), objective.passes
        return Preconditioner(objective, curvature, self._axes, self._leading, gradient, damped)

    @property
    def _axes_cost(self) -> int:
        return _AXES_COST * self._objective.width**3 + 4096 * self._objective.width**2

    def _can_afford_axes(self) -> bool:
        objective = self._objective
        if objective.reader.features.sparse or 6 * 8 * objective.width**2 > objective.budget:
            return False
        # Few fits end within 40 passes on a diagonal alone, so those may be spent in advance.
        return self._axes_cost <= max((40 + objective.passes) * self._pass_cost, 16 * _ALWAYS_AFFORDABLE)

    def _can_afford_hessian(self, allowance: float) -> bool:
        size = self._objective.num_scores * (self._objective.width + 1)
        return 2 * (self._objective.rows + size) * size**2 <= allowance and 4 * 8 * size**2 <= self._objective.budget

    def _can_afford_blocks(self, leading: int, allowance: float) -> bool:
        return self._block_cost(leading) <= allowance and self._block_bytes(leading) <= self._objective.budget

    def _block_cost(self, leading: int) -> float:
        objective, draws = self._objective, DRAWS_PER_AXIS * leading
        projection = min(objective.rows, objective.num_scores * draws) * objective.width * leading
        return projection + objective.num_scores * ((draws + leading) * leading**2 + 3e5)

    def _block_bytes(self, leading: int) -> int:
        """Old factors, new blocks and new factors, and the drawn entries, in half of the budget."""
        objective = self._objective
        return 2 * objective.num_scores * (3 * leading**2 * objective.dtype.itemsize + 256 * DRAWS_PER_AXIS * leading)
