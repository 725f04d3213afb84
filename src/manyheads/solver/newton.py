"""The whole Hessian of a softmax as its preconditioner, where that is small enough to afford.

Blocks for single scores cannot see that two classes which overlap each other may move together freely.
"""

import torch
from torch import Tensor
from torch.nn import functional

from manyheads.memory import rows_within, slices
from manyheads.solver.objective import LoadedBlock, Objective
from manyheads.solver.preconditioner import cholesky


class HessianSurvey:
    """Rides along with one evaluation, and sums (diag(p) − ppᵀ) ⊗ zzᵀ, where z is a centred row and a 1."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.centre = objective.reader.mean * objective.has_bias
        shape = (objective.num_scores, objective.width + 1)
        self._across = self.centre.new_zeros(*shape, *shape)
        self._within = self.centre.new_zeros(*shape, shape[1])

    def observe(self, block: LoadedBlock, scores: Tensor) -> None:
        size = self._across.shape[0] * self._across.shape[1]
        for run in slices(len(scores), rows_within(min(self._objective.budget // 16, 2**22), 8 * size)):
            rows = functional.pad(block.features.values[run] - self.centre, (0, 1), value=self._objective.has_bias)
            if block.weight is not None:
                rows *= block.weight[run].sqrt()
            probs = scores[run].double().softmax(-1)
            spread = (probs[:, :, None] * rows[:, None]).flatten(1)
            self._across.view(size, size).addmm_(spread.T, spread, alpha=-1)
            self._within += ((probs * (1 - probs)).T[:, None] * rows.T) @ rows

    def result(self) -> Tensor:
        """(M, D + 1, M, D + 1)."""
        self._across.diagonal(dim1=0, dim2=2).copy_(self._within.permute(1, 2, 0))
        self._objective.ranks.sum(self._across)
        return self._across / self._objective.rows


class NewtonPreconditioner:
    """As `Preconditioner`, with one factor for all scores."""

    def __init__(self, objective: Objective, survey: HessianSurvey, gradient: Tensor, damped: bool) -> None:
        self._objective, self._centre = objective, survey.centre
        hessian = survey.result()
        size = hessian.shape[0] * hessian.shape[1]
        diagonal = hessian.view(size, size).diagonal().view(hessian.shape[:2])
        spread = objective.reader.variance + objective.l2 / diagonal[:, -1].mean().clamp(min=1e-20)
        slope = self.centred(gradient).square() @ spread.reciprocal().nan_to_num(posinf=0)
        diagonal[:, :-1] += objective.l2 + damped * slope.sqrt()[:, None] * spread
        # Moving all classes together changes no loss. No step goes that way, so any curvature will do for it.
        hessian.diagonal(dim1=1, dim2=3).add_(diagonal[objective.free].amin(0))
        diagonal[objective.pinned] += 1
        self._factor = cholesky(hessian.view(size, size), torch.finfo(hessian.dtype).eps)

    def whiten(self, gradient: Tensor) -> Tensor:
        gradient = self._objective.confined(gradient)
        column = torch.cat([self.centred(gradient), gradient[:, -1:]], 1).view(-1, 1)
        return torch.linalg.solve_triangular(self._factor, column, upper=False).view(1, -1).to(gradient.dtype)

    def unwhiten(self, step: Tensor) -> Tensor:
        move = torch.linalg.solve_triangular(self._factor.T, step.double().view(-1, 1), upper=True)
        move = move.view(self._objective.num_scores, -1)
        move[:, -1] -= move[:, :-1] @ self._centre
        return self._objective.confined(move).to(step.dtype)

    def centred(self, gradient: Tensor) -> Tensor:
        return gradient[:, :-1] - self._centre * gradient[:, -1:]
