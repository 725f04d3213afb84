"""A softmax of two classes is one logistic regression, on the difference of its scores.

At the optimum the two weight vectors are opposite, so each is half of the regression's, under half the penalty.
"""

import torch
from torch import Tensor

from manyheads.heads.fitted import PINNED_SCORE
from manyheads.losses.rules import BinaryCrossEntropy, CrossEntropy
from manyheads.losses.tasks import Task
from manyheads.matrix import Rows, take_rows


class OneLogitTask(Task):
    """The target holds class indices, and the one score is the log-odds of class 1."""

    @property
    def width(self) -> int:
        return 1

    def compact_target(self, rows: Rows) -> Tensor:
        return take_rows(self.target, rows)[:, None].float()


def as_one_logit(task: Task) -> Task | None:
    """The task of that regression, or None if this is no such softmax."""
    if type(task) is not Task or type(task.loss) is not CrossEntropy or task.num_classes != 2 or task.target.ndim != 1:
        return None
    return OneLogitTask(BinaryCrossEntropy(task.loss.smoothing), task.target, task.weight, 2)


def split(weight: Tensor, bias: Tensor, is_pinned: bool) -> tuple[Tensor, Tensor]:
    """The two classes' weights (2, D) and biases (2,), from the regression's (1, D) and (1,)."""
    biases = torch.cat([-bias, bias])
    return torch.cat([-weight, weight]) / 2, biases.clamp(-PINNED_SCORE, 0) if is_pinned else biases / 2


def joined(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return weight.diff(dim=0), bias.diff()
