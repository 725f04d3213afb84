"""Chooses how strong a preconditioner to build, from the problem's shape and the memory budget.

A preconditioner may cost a fixed share of the passes that it will serve. Those spans grow, so an easy problem
never pays for a strong one, and a hard one soon gets it. Costs are counted in multiplications, never in seconds,
so that a fit can be repeated exactly.
"""

import math
from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from manyheads.solver.blocks import DenseBlock
from manyheads.solver.hessian import HessianEstimator
from manyheads.solver.objective import Objective
from manyheads.solver.preconditioner import (
    AMPLE_DRAWS_PER_AXIS,
    DRAWS_PER_AXIS,
    Axes,
    BlockPreconditioner,
    Curvature,
    CurvatureSampler,
    covariance_draws,
)

_SHARE_OF_PASSES = 0.7
_ALWAYS_AFFORDABLE = 2**26
_ADVANCE = 40  # passes, which a diagonal preconditioner usually needs. So a better one may cost that much.
_EVERY_ROW = 1e15  # draws, which leave out only the rows that have no curvature to speak of
_SINGLE_SCORE_ADVANCE = 10  # passes, for its Hessian
_HESSIAN_SPAN = 3  # times its own cost, in passes, which a Hessian serves at most
_SHORTEST_HISTORY, _LONGEST_HISTORY = 3, 16
_HISTORY_SHARE = 1 / 4  # of the budget
_AXES_STEP = 16
_NEGLIGIBLE_CURVATURE = 0.05  # of the loss, over that of the penalty
_HESSIAN_DRAWS_PER_PARAMETER, _FEWEST_HESSIAN_DRAWS = 8, 2048
_CHEAP_DRAWS = 1 / 32  # of the rows

# Costs in multiplications.
_ITERATION_COST = 5e7  # of the small operations in any iteration
_THIN_PRODUCT = 24  # a product with fewer columns is bound by memory, as if it had so many
_SCORE_COST = 400  # of the exponential and all else that is done to one score
_WEIGHT_COST = 400  # of all that a step does to one weight
_PAIR_COST = 100  # for each weight, of one pair in the history
_DRAW_COST = 5000  # for each row, of choosing those for a Hessian
_CHOLESKY_COST = 3  # × D³
_SOLVE_COST = 200  # × D², for the two triangular solves of a step, which are bound by memory
_EIGH_COST = 12  # × D³
_FACTOR_COST = 3e5  # of one small Cholesky factor


class Preconditioner(Protocol):
    """A change of coordinates in which the Hessian is close to the identity."""

    is_damped: bool

    def whiten(self, gradient: Tensor) -> Tensor:
        """A gradient (M, D + 1) in the new coordinates, (groups, P)."""

    def unwhiten(self, step: Tensor) -> Tensor:
        """A step (groups, P) in the objective's coordinates."""


class Estimator(Protocol):
    """Is shown each block of one pass, and then gives the preconditioner at that point."""

    def observe(self, block: DenseBlock, scores: Tensor) -> None: ...

    def preconditioner(self, gradient: Tensor) -> Preconditioner: ...


class _BlockEstimator:
    def __init__(self, sampler: CurvatureSampler, build: Callable[[Curvature, Tensor], Preconditioner]) -> None:
        self.observe, self._sampler, self._build = sampler.observe, sampler, build

    def preconditioner(self, gradient: Tensor) -> Preconditioner:
        return self._build(self._sampler.result(), gradient)


class Planner:
    def __init__(self, objective: Objective) -> None:
        self._objective, self._width = objective, objective.reader.dense_width
        self._axes: Axes | None = None
        self._axes_found_at = 0
        self._largest_curvature = 0.0  # of any score, when it was last measured
        self.longest_span = math.inf  # beyond which a longer one would buy no stronger preconditioner
        scores = objective.task.width
        products = 2 * objective.entries * max(scores, _THIN_PRODUCT)
        self._pass_cost = products + _SCORE_COST * objective.rows * scores + _ITERATION_COST
        self._step_cost = self._pass_cost + _WEIGHT_COST * objective.num_scores * objective.width

    @property
    def history_length(self) -> int:
        """As many pairs as cost little beside a pass, and fit the budget."""
        objective = self._objective
        weights = objective.num_scores * (objective.width + 1)
        affordable = self._pass_cost / (_PAIR_COST * weights)
        fitting = _HISTORY_SHARE * objective.budget / (2 * weights * objective.dtype.itemsize)
        return int(max(_SHORTEST_HISTORY, min(_LONGEST_HISTORY, affordable, fitting)))

    def estimator(self, span: float, is_damped: bool, at_start: bool = False, is_hard: bool = False) -> Estimator:
        """Plan a preconditioner for the next `span` passes. A hard problem may spend more."""
        objective = self._objective
        allowance = max(_SHARE_OF_PASSES * span * self._step_cost, _ALWAYS_AFFORDABLE)
        advance = (_ADVANCE + objective.passes) * self._pass_cost
        # A single score has no use for shared axes, so it may spend more on its Hessian.
        is_single = objective.num_scores == 1 and not objective.reader.features.sparse
        if is_single:
            allowance = max(allowance, (_SINGLE_SCORE_ADVANCE + objective.passes) * self._pass_cost)
        if self._can_afford_hessian(advance if is_hard else allowance):
            # Among separate scores, one that a stale Hessian holds up would hold up all.
            patience = _HESSIAN_SPAN if objective.groups == 1 else 1
            self.longest_span = 1 + round(patience * self._hessian_cost / self._pass_cost)
            return HessianEstimator(objective, objective.rows if is_hard and is_single else self._hessian_draws)

        uses_axes = self._axes is not None or (not is_single and self._can_afford_axes(advance))
        leading, draws = 0, 0.0
        if uses_axes:
            # With no weights yet, every row is as curved as any other, and blocks would tell nothing new.
            leading, draws = (0, 0.0) if at_start else self._plan_blocks(allowance, span)
            draws = max(draws, covariance_draws(self._objective) / objective.num_scores)

        def build(curvature: Curvature, gradient: Tensor) -> Preconditioner:
            if uses_axes and self._are_axes_stale():
                self._axes, self._axes_found_at = Axes.of(objective, curvature), objective.passes
            self._largest_curvature = float(curvature.total.max())
            return BlockPreconditioner(objective, curvature, self._axes, leading, gradient, is_damped)

        with_variance = not uses_axes or self._width < objective.width
        return _BlockEstimator(CurvatureSampler(objective, draws, with_variance), build)

    def _plan_blocks(self, allowance: float, span: float) -> tuple[int, float]:
        """How many leading axes get blocks, and how many rows to draw for each score."""
        objective, sizes = self._objective, [*range(_AXES_STEP, self._width, _AXES_STEP), self._width]
        curved = self._count_curved_axes()
        useful = [size for size in sizes if curved and size < curved + _AXES_STEP]
        affordable = [size for size in useful if self._block_cost(size, span) <= allowance]
        leading = max((size for size in affordable if self._block_bytes(size) <= objective.budget), default=0)
        draws: float = DRAWS_PER_AXIS * leading
        if leading == self._width:
            draws *= min(allowance / self._block_cost(leading, span), objective.budget / self._block_bytes(leading))
            draws = _EVERY_ROW if draws >= objective.rows else min(draws, 2 * AMPLE_DRAWS_PER_AXIS * leading)
            if not objective.loss.coupled and draws >= AMPLE_DRAWS_PER_AXIS * leading:
                self.longest_span = span
        return leading, draws

    def _count_curved_axes(self) -> int:
        """Along the others, the penalty so outweighs the loss that a block would add nothing to the diagonal."""
        if self._axes is None:
            return self._width
        of_loss, of_penalty = self._largest_curvature * self._axes.variance, self._objective.l2 * self._axes.length
        return int((of_loss > _NEGLIGIBLE_CURVATURE * of_penalty).sum())

    @property
    def _group_size(self) -> int:
        objective = self._objective
        return objective.num_scores // objective.groups * (objective.width + 1)

    @property
    def _hessian_draws(self) -> int:
        """Separate scores are curved in different rows, so one sample cannot serve them all."""
        size, rows = self._group_size, self._objective.rows
        cheap = int(rows * min(_CHEAP_DRAWS, _DRAW_COST / 4 / size**2))  # beside the cost of choosing them
        draws = max(_FEWEST_HESSIAN_DRAWS, _HESSIAN_DRAWS_PER_PARAMETER * size, cheap)
        return draws if self._objective.groups == 1 and 2 * draws < rows else rows

    @property
    def _hessian_cost(self) -> float:
        size, objective = self._group_size, self._objective
        drawing = _DRAW_COST * objective.rows if self._hessian_draws < objective.rows else 0
        return drawing + objective.groups * (self._hessian_draws + size) * size**2 * objective.dtype.itemsize / 4

    def _can_afford_hessian(self, allowance: float) -> bool:
        objective = self._objective
        copies = 4 * objective.groups * self._group_size**2 * 8  # bytes: its parts, itself, and two factors
        return self._hessian_cost <= allowance and copies <= objective.budget

    @property
    def _axes_cost(self) -> int:
        return _EIGH_COST * self._width**3 + covariance_draws(self._objective) * self._width**2

    def _can_afford_axes(self, allowance: float) -> bool:
        copies = 6 * self._width**2 * 8  # bytes
        return 0 < copies <= self._objective.budget and self._axes_cost <= max(allowance, 16 * _ALWAYS_AFFORDABLE)

    def _are_axes_stale(self) -> bool:
        """They are found afresh as often as costs a tenth of the passes."""
        if self._axes is None or self._axes.directions.dtype != self._objective.dtype:
            return True
        return (self._objective.passes - self._axes_found_at) * self._pass_cost / 10 > self._axes_cost

    def _block_cost(self, leading: int, span: float) -> float:
        objective, draws = self._objective, DRAWS_PER_AXIS * leading
        projection = min(objective.rows, objective.num_scores * draws) * self._width * leading
        block = (draws + _CHOLESKY_COST * leading + _SOLVE_COST * span) * leading**2 + _FACTOR_COST
        return projection + objective.num_scores * block

    def _block_bytes(self, leading: int) -> int:
        """Old factors, new blocks and new factors, and the drawn entries, in half of the budget."""
        objective, entry_bytes = self._objective, 256
        blocks, entries = 3 * leading**2 * objective.dtype.itemsize, entry_bytes * DRAWS_PER_AXIS * leading
        return 2 * objective.num_scores * (blocks + entries)
