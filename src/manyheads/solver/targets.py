"""What a fit reads off a task's target before it looks at any feature: totals, priors and strata.

A softmax of two classes is one logistic regression, on the difference of its scores.

At the optimum the two weight vectors are opposite, so each is half of the regression's, under half the penalty.
"""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from manyheads._utils.folds import rarest_labels
from manyheads._utils.matrix import Rows, take_rows
from manyheads._utils.memory import rows_within, slices
from manyheads._utils.ranks import Ranks
from manyheads.heads.fitted import PINNED_SCORE
from manyheads.heads.scored import label_weight
from manyheads.losses.pairs import PairTask
from manyheads.losses.protocol import SolvableLoss
from manyheads.losses.rules import BinaryCrossEntropy, CrossEntropy
from manyheads.losses.tasks import EVERY, LabelTask, Task

_CPU_ENTRIES, _GPU_ENTRIES = 2**17, 2**24  # of a table of targets that are made dense at once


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


def split_logit(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The two classes' weights (2, D) and biases (2,), from the regression's (1, D) and (1,)."""
    biases, is_pinned = torch.cat([-bias, bias]), abs(bias.item()) == PINNED_SCORE
    return torch.cat([-weight, weight]) / 2, biases.clamp(-PINNED_SCORE, 0) if is_pinned else biases / 2


def joined_logits(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return weight.diff(dim=0), bias.diff()


def class_totals(task: Task) -> Tensor:
    """(K,): the weight of the rows in each class, or with each label."""
    if task.target.ndim == 1 and task.is_unweighted:
        return task.target.bincount(minlength=task.num_classes).double()
    weight = task.weight.double()
    if task.target.ndim == 1:
        return weight.new_zeros(task.num_classes).index_add_(0, task.target, weight)
    parts = (weight[run] @ task.loss_target(run).clamp(min=0).double() for run in _runs(task))
    return sum(parts, weight.new_zeros(task.num_classes))


def prior_weights(task: Task) -> Tensor:
    """(2, K): the weight of each class, and that of which it is a share."""
    if isinstance(task, LabelTask):
        unsmoothed = BinaryCrossEntropy(pos_weight=label_weight(task), crisp=False)
        return side_weights(replace(task, loss=unsmoothed), task.num_classes).cumsum(0)
    totals = class_totals(task)
    whole = totals.sum() if task.target.ndim == 1 else task.weight.double().sum()
    return torch.stack([totals, whole.expand_as(totals)])


def training_priors(task: Task, ranks: Ranks) -> Tensor:
    """(K,): each class's share of the weight, over the rows of all ranks."""
    sides = prior_weights(task)
    ranks.sum(sides)
    return (sides[0] / sides[1]).nan_to_num(0).clamp(max=1)


def side_weights(task: Task, num_scores: int) -> Tensor:
    """(2, M): the `target_weights` of a solvable loss, summed over the rows."""
    loss, weight = cast(SolvableLoss, task.loss), task.weight.double()
    sides = weight.new_zeros(2, num_scores)
    if not isinstance(task, PairTask | OneLogitTask):
        for run in _runs(task):
            sides += torch.stack(loss.target_weights(task.loss_target(run), weight[run], task.width)).nan_to_num_()
        return sides
    # All rows of a class ask the same of the same scores, so each class is counted as one row.
    classes = replace(task, target=torch.arange(task.num_classes, device=weight.device))
    target = classes.loss_target(EVERY).view(1, -1)
    scores = classes.select_scores(torch.arange(num_scores, device=weight.device).expand(task.num_classes, -1), EVERY)
    of_one_row = torch.stack(loss.target_weights(target, weight.new_ones(1), target.shape[1]))
    return sides.index_add_(1, scores.flatten(), of_one_row * class_totals(task).repeat_interleave(task.width))


def strata_of(task: Task) -> Tensor:
    """(N,): the class by which each row is stratified."""
    if isinstance(task, LabelTask):
        totals = class_totals(task)
        return torch.cat([rarest_labels(task.loss_target(run), totals) for run in _runs(task)])
    return task.target if task.target.ndim == 1 else task.target.argmax(-1)


def _runs(task: Task) -> list[slice]:
    entries = _CPU_ENTRIES if task.weight.is_cpu else _GPU_ENTRIES
    return slices(len(task), rows_within(entries, task.compact_target(slice(0, 0)).shape[1:].numel())) or [EVERY]
