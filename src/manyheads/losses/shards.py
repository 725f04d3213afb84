"""A task whose classes are cut into shards: one for each rank, or several that one process takes in turn.

Each shard is a task of its own, which finds a few numbers for each row. Only those are joined.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from manyheads.errors import InputError
from manyheads.losses.protocol import Loss
from manyheads.losses.rules import CrossEntropy, smoothed
from manyheads.losses.shaped import Composed, Elementwise, WithZLoss
from manyheads.losses.statistics import SoftmaxStatistics, Statistics
from manyheads.losses.tasks import LabelTask, OneHotTask, Task, weighted
from manyheads.matrix import Rows, is_sparse, select_columns, take_rows
from manyheads.memory import upcast


@dataclass(frozen=True)
class _ColumnsTask(Task):
    """The loss reads the target's columns for `classes`, smoothed over all classes."""

    classes: slice
    smoothing: float

    @property
    def width(self) -> int:
        return self.classes.stop - self.classes.start

    def loss_target(self, rows: Rows) -> Tensor:
        target = take_rows(self.target, rows)
        own = torch.arange(self.classes.start, self.classes.stop, device=target.device)
        if target.ndim == 1:
            table = target[:, None] == own
        else:
            table = select_columns(target, own).to_dense() if is_sparse(target) else target[:, self.classes]
        if not self.smoothing:
            return upcast(table)
        return smoothed(table.double() if table.is_cpu else upcast(table), self.smoothing, self.num_classes)


class Shards:
    """`classes` are the runs of classes of all shards, in order."""

    def __init__(self, whole: Task, classes: list[slice]) -> None:
        if type(whole) not in (Task, OneHotTask, LabelTask):
            raise _refusal()
        self._whole, self._classes = whole, classes
        self._softmax = _softmax_in(whole.loss)
        self._smoothing = self._softmax.smoothing if isinstance(self._softmax, CrossEntropy) else 0.0
        self._reads_indices = self._softmax is not None and whole.target.ndim == 1 and not self._smoothing

    def task(self, index: int) -> Task:
        """Its rows have no weights, which `joined` applies."""
        whole, classes = self._whole, self._classes[index]
        loss, width = _shard_of(whole.loss, classes), classes.stop - classes.start
        is_counted = ((whole.weight != 0) | whole.weight.requires_grad).float()
        if self._reads_indices:  # a row whose class lies elsewhere is given a stand-in, which `joined` ignores
            return Task(loss, (whole.target - classes.start).clamp(0, width - 1), is_counted, width)
        return _ColumnsTask(loss, whole.target, is_counted, whole.num_classes, classes, self._smoothing)

    def joined(self, values: Tensor) -> Tensor:
        """The whole task's `row_losses`, from those of each shard: (shards, N, ...)."""
        if self._softmax is None:
            return weighted(values.sum(0), self._whole.weight)
        shards = Statistics.of(values)
        if self._reads_indices:
            target = self._whole.target[:, None]
            has_class = torch.stack([(target >= one.start) & (target < one.stop) for one in self._classes])
            of_own_class = shards.cross_entropy.where(has_class, 0)
            shards = shards._replace(cross_entropy=of_own_class, target_mass=has_class.to(values.dtype))
        return weighted(_value(self._whole.loss, _joined(shards)), self._whole.weight)


def is_quick_in_shards(task: Task) -> bool:
    """Whether it is a softmax of class indices, whose shards take no more work than the whole. A `Composed` loss is
    not, since its function may mix the scores of a row."""
    loss: Any = task.loss
    while isinstance(loss, Elementwise):
        loss = loss.loss
    loss = loss.loss if isinstance(loss, WithZLoss) else loss
    is_softmax = type(loss) is SoftmaxStatistics or (type(loss) is CrossEntropy and not loss.smoothing)
    return is_softmax and type(task) is Task and task.target.ndim == 1


def _softmax_in(loss: Loss) -> Loss | None:
    while isinstance(loss, Composed | Elementwise | WithZLoss):
        loss = loss.loss
    return loss if type(loss) in (CrossEntropy, SoftmaxStatistics) else None


def _shard_of(loss: Any, classes: slice) -> Loss:
    if type(loss) is CrossEntropy or (isinstance(loss, WithZLoss) and type(loss.loss) is CrossEntropy):
        return SoftmaxStatistics(with_entropy=False)
    if type(loss) is SoftmaxStatistics:
        return loss
    if isinstance(loss, Elementwise):
        return replace(loss, loss=_shard_of(loss.loss, classes))
    if isinstance(loss, Composed) and hasattr(loss.function, "of_classes"):
        return Composed(loss.function.of_classes(classes), _shard_of(loss.loss, classes))
    if getattr(loss, "coupled", True):
        raise _refusal()
    return loss if getattr(loss, "pos_weight", None) is None else replace(loss, pos_weight=loss.pos_weight[classes])


def _joined(shards: Statistics) -> Statistics:
    """A class's probability is that of its shard, times that of the class within the shard."""
    best, place = shards.log_normalizer.max(0, keepdim=True)
    shifted = (shards.log_normalizer - best).scatter(0, place, 0)  # or its gradient would be 1 − 1 + what counts
    # Their log_softmax, but with the others summed apart, so that a row which is almost surely right keeps its digits.
    log_shares = shifted - shifted.exp().scatter(0, place, 0).sum(0).log1p()
    return Statistics(
        (shards.cross_entropy - shards.target_mass * log_shares).sum(0),
        (log_shares.exp() * (shards.entropy - log_shares)).sum(0),
        shards.log_normalizer.logsumexp(0),
        shards.target_mass.sum(0),
    )


def _value(loss: Loss, whole: Statistics) -> Tensor:
    """What a softmax's loss makes of the statistics of all classes."""
    if isinstance(loss, Composed | Elementwise):
        return _value(loss.loss, whole)
    if isinstance(loss, WithZLoss):
        return (whole.cross_entropy + loss.penalty(whole.log_normalizer))[:, 0]
    return whole.columns() if isinstance(loss, SoftmaxStatistics) else whole.cross_entropy[:, 0]


def _refusal() -> InputError:
    return InputError(
        "this loss needs all classes of a row on one rank, and the head's weight is sharded over them. "
        "Leave this head out of the tensor-parallel plan."
    )
