"""Each group's whole Hessian as its preconditioner, where that is small enough to afford. The steps are then Newton's.

Blocks for single scores cannot see that two classes which overlap each other may move together freely.
"""

import torch
from torch import Tensor
from torch.nn import functional

from manyheads._utils.matrix import Rows, rows_within, select_columns, slices, take_rows
from manyheads._utils.products import product
from manyheads.losses.tasks import EVERY
from manyheads.solver.blocks import DenseBlock
from manyheads.solver.objective import Objective
from manyheads.solver.preconditioner import cholesky

_WORKING_BYTES = 2**23
# The share of the diagonal that is added, for each parameter over each drawn row, for the directions a sample misses.
_SHRINKAGE = 0.01
_CEILING = 4  # times the importance at which a row is usually sure to be drawn


class HessianEstimator:
    """Rides along with one evaluation, and sums h ⊗ zzᵀ over the rows, or over about `draws` of them.

    z is a centred row with its 1. For a softmax, h is diag(p) − ppᵀ. If `columns` are given, z has only those.
    """

    def __init__(self, objective: Objective, draws: int, columns: Rows = EVERY) -> None:
        self._objective, self._draws, self._columns = objective, draws, columns
        self._is_sampled = draws < objective.rows
        self.centre = objective.reader.moments.centre[columns] * objective.has_bias
        self._size = len(self.centre) + 1
        group_size = objective.num_scores // objective.groups * self._size
        shape = (objective.groups, group_size, group_size)
        self._hessians = torch.zeros(shape, dtype=torch.float64, device=objective.device)
        if self._is_sampled:
            self._generator = torch.Generator(objective.device).manual_seed(objective.passes)

    def observe(self, block: DenseBlock, scores: Tensor) -> None:
        objective = self._objective
        curvature = objective.loss.curvature(scores, block.target)
        factors = scores.T.softmax(0).T if objective.loss.coupled else curvature
        rows, weight = self._draw(block, curvature) if self._is_sampled else (EVERY, block.weight)
        factors = take_rows(factors, rows)
        if weight is not None:
            factors = factors * (weight.sqrt() if objective.loss.coupled else weight)
        if not isinstance(block.score_indices, slice):
            places = take_rows(block.by_row(torch.arange(objective.num_scores, device=objective.device)), rows)
            factors = factors.new_zeros(len(factors), objective.num_scores).scatter_(1, places, factors)
        features, row_bytes = take_rows(block.features, rows), objective.num_scores * self._size * factors.itemsize
        features = select_columns(features, self._columns) if isinstance(self._columns, Tensor) else features
        for run in slices(len(factors), rows_within(min(_WORKING_BYTES, objective.budget // 16), row_bytes)):
            part = self._vectors(take_rows(features, run))
            if objective.num_scores == 1:  # which needs no second table
                spread = part.mul_(factors[run].T.sqrt())
            else:
                spread = (factors[run].T.contiguous()[:, None] * part).flatten(0, 1)
            self._hessians += product(spread, spread if objective.loss.coupled else part).view_as(self._hessians)

    def hessians(self) -> Tensor:
        """(groups, P, P), with the L2 penalty's."""
        objective, hessians = self._objective, self._hessians
        objective.ranks.sum(hessians)
        hessians /= objective.rows
        if objective.loss.coupled:
            # So far these are the sums of p[k]·p[l]·zzᵀ. A class's own block is taken as the sum of its others, since
            # p(1 − p) has no digits left in a row that is all but certain.
            pairs = hessians.view(2 * [objective.num_scores, self._size]).neg_()
            own = pairs.diagonal(dim1=0, dim2=2).zero_()
            own.copy_(-pairs.sum(2).permute(1, 2, 0))
        diagonal = hessians.diagonal(dim1=1, dim2=2).view(-1, self._size)
        if self._is_sampled:
            usual = diagonal[:, -1:] * objective.reader.moments.variance[self._columns]
            diagonal[:, :-1] += _SHRINKAGE * hessians.shape[1] / self._draws * usual
        diagonal[:, :-1] += objective.l2
        return hessians

    def preconditioner(self, gradient: Tensor) -> "HessianPreconditioner":
        objective, hessians = self._objective, self.hessians()
        diagonal = hessians.diagonal(dim1=1, dim2=2).view(-1, self._size)
        if objective.loss.coupled:
            pairs = hessians.view(2 * [objective.num_scores, self._size])
            # Moving all classes together changes no loss. No step goes that way, so any curvature will do for it.
            pairs.diagonal(dim1=1, dim2=3).add_(diagonal.where(objective.free[:, None], torch.inf).amin(0))
        if len(objective.pinned):
            diagonal[objective.pinned] += 1
        return HessianPreconditioner(objective, cholesky(hessians, torch.finfo(objective.dtype).eps), self.centre)

    def _draw(self, block: DenseBlock, curvature: Tensor) -> tuple[Rows, Tensor]:
        """The block's share of the draws, and their weights, by priority sampling (Duffield, Lund and Thorup, 2007):
        no row is drawn twice, and one that matters much is drawn for sure."""
        weight = curvature.new_ones(len(curvature), 1) if block.weight is None else block.weight
        count = -(-self._draws * len(curvature) // self._objective.rows)
        if count >= len(curvature):
            return EVERY, weight
        importance = self._importance(curvature.sum(1).mul_(weight[:, 0]), block.rows, count)
        uniform = torch.empty_like(importance).uniform_(generator=self._generator).clamp_(min=1e-9)
        priorities = importance / uniform
        # NumPy selects them four times as fast as `topk` does on a CPU, and puts the lowest of them first.
        rows = torch.from_numpy(priorities.cpu().numpy().argpartition(-count)[-count:]).to(priorities.device)
        chance = (importance[rows] / priorities[rows[0]]).nan_to_num_(1).clamp_(1e-30, 1)
        return rows, weight[rows] / chance[:, None]

    def _importance(self, curvature: Tensor, rows: Rows, count: int) -> Tensor:
        """Curvature × leverage, under a ceiling. Thousands of rows can be unusual, as where 99999 stands for a missing
        value, and those must leave draws for the others."""
        reader = self._objective.reader
        importance, usual_sum = curvature * reader.leverage[rows], curvature.sum() * (reader.dense_width + 1)
        ceiling = _CEILING * usual_sum / count
        # The ceiling falls by as much as the rows under it ask for more than all draws.
        crowding = (importance.clamp(max=ceiling).sum() / usual_sum).nan_to_num_(1).clamp_(min=1)
        return importance.clamp_(max=ceiling / crowding)

    def _vectors(self, features: Tensor) -> Tensor:
        """(P, n): the vectors z, laid out as the product is quickest."""
        vectors = torch.empty(self._size, features.shape[0], dtype=features.dtype, device=features.device)
        vectors[-1] = self._objective.has_bias
        torch.sub(features.to_dense().T, self.centre.to(features.dtype)[:, None], out=vectors[:-1])
        return vectors


class HessianPreconditioner:
    """The coordinates in which each group's Hessian is the identity."""

    is_damped = False

    def __init__(self, objective: Objective, factors: Tensor, centre: Tensor) -> None:
        self._objective, self._factors, self._centre = objective, factors, centre

    def whiten(self, gradient: Tensor) -> Tensor:
        centred = self._objective.project(gradient).double()
        centred = centred - functional.pad(self._centre, (0, 1)) * centred[:, -1:]
        solved = torch.linalg.solve_triangular(self._factors, centred.view(len(self._factors), -1, 1), upper=False)
        return solved[..., 0].to(gradient.dtype)

    def unwhiten(self, step: Tensor) -> Tensor:
        move = torch.linalg.solve_triangular(self._factors.mT, step.double()[..., None], upper=True)
        move = move.reshape(self._objective.num_scores, -1)
        move[:, -1] -= move[:, :-1] @ self._centre
        return self._objective.project(move).to(step.dtype)
