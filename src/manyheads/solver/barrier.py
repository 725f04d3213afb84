"""Rows with outliers, which block long steps.

Such a row's scores move thousands of times as fast as the others'. Away from its border it has no curvature, so
Newton's model cannot see it, and a step runs far across. As in an interior-point method, the preconditioner therefore
gives it the curvature of a barrier, which keeps each step to about the row's distance from the border. The barrier's
strength follows what the fit has left to gain, so it fades at the end. The objective itself is untouched.
"""

import math

import numpy as np
import torch
from torch import Tensor

from manyheads.matrix import take_rows
from manyheads.solver.blocks import DenseBlock
from manyheads.solver.objective import Objective

_OUTLIER_LEVERAGE = 300  # times the median
_STRENGTH = 0.03  # over what is left to gain
_LARGEST_CURVATURE = 0.25  # of the logistic loss


class Barrier:
    def __init__(self, objective: Objective, left_to_gain: np.ndarray) -> None:
        """`left_to_gain` is of each group."""
        self._objective, self._left_to_gain, leverage = objective, left_to_gain, objective.reader.leverage
        self._is_outlier = leverage > _OUTLIER_LEVERAGE * leverage.median()
        self._count = objective.ranks.total(self._is_outlier.sum())
        self.has_rows = self._count > 0
        self.follow(left_to_gain)

    def follow(self, left_to_gain: np.ndarray) -> None:
        """Halfway, on a log scale. A strong barrier makes little seem left, so following at once would oscillate."""
        objective = self._objective
        self._left_to_gain = np.sqrt(left_to_gain * np.where(self._left_to_gain > 0, self._left_to_gain, left_to_gain))
        strength = _STRENGTH * self._left_to_gain * objective.rows / math.sqrt(max(1, self._count))
        self._strength = torch.from_numpy(strength).to(objective.device).expand(objective.num_scores)

    def curvature(self, block: DenseBlock, scores: Tensor) -> Tensor:
        """(n, m): the curvature to add. In a softmax, it is that between each class and the likeliest one."""
        distances = scores.amax(1, keepdim=True) - scores if self._objective.loss.coupled else scores.abs()
        distances.clamp_(min=1)
        # It need never be more than the curvature of a parabola that lies above the loss everywhere.
        added = (block.by_row(self._strength) / distances).clamp_(max=_LARGEST_CURVATURE).div_(distances)
        return added.where(take_rows(self._is_outlier, block.rows)[:, None], 0).to(scores.dtype)
