"""A task whose classes are cut into shards: one for each rank, or several that one process takes in turn.

Each shard is a task of its own, which finds a few numbers for each row. Only those are joined.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from manyheads._utils.matrix import Rows, dense_rows, is_sparse, select_columns
from manyheads._utils.memory import upcast
from manyheads.errors import InputError
from manyheads.losses.protocol import Loss
from manyheads.losses.rules import CrossEntropy, smoothed
from manyheads.losses.shaped import Shaped, shaped
from manyheads.losses.statistics import SoftmaxStatistics, Statistics
from manyheads.losses.tasks import LabelTask, OneHotTask, Task, weighted


@dataclass(frozen=True)
class _ColumnsTask(Task):
    """The loss reads the target's columns for `classes`, smoothed over all classes."""

    classes: slice
    smoothing: float

    @property
    def width(self) -> int:
        return self.classes.stop - self.classes.start

    def compact_target(self, rows: Rows) -> Tensor:
        table = dense_rows(self._own_columns, rows)
        if table.ndim == 1:
            table = table[:, None] == self._own_classes
        if not self.smoothing:
            return table if table.is_floating_point() else table.bool()
        return smoothed(table.double() if table.is_cpu else upcast(table), self.smoothing, self.num_classes)

    @property
    def _own_classes(self) -> Tensor:
        return torch.arange(self.classes.start, self.classes.stop, device=self.target.device)

    @cached_property
    def _own_columns(self) -> Tensor:
        if is_sparse(self.target):
            return select_columns(self.target, self._own_classes)
        return self.target if self.target.ndim == 1 else self.target[:, self.classes]


class Shards:
    """`classes` are the runs of classes of all shards, in order."""

    def __init__(self, whole: Task, classes: list[slice]) -> None:
        if type(whole) not in (Task, OneHotTask, LabelTask):
            raise _refusal()
        self._whole, self._classes = whole, classes
        self._loss = Shaped.of(whole.loss)
        inner = self._loss.loss
        self._is_softmax = type(inner) in (CrossEntropy, SoftmaxStatistics)
        self._smoothing = inner.smoothing if type(inner) is CrossEntropy else 0.0
        self._reads_indices = self._is_softmax and whole.target.ndim == 1 and not self._smoothing

    def task(self, index: int) -> Task:
        """Its rows have no weights, which `joined` applies."""
        whole, classes = self._whole, self._classes[index]
        loss, width = _shard_of(self._loss, classes), classes.stop - classes.start
        is_counted = ((whole.weight != 0) | whole.weight.requires_grad).float()
        if self._reads_indices:  # a row whose class lies elsewhere is given a stand-in, which `joined` ignores
            return Task(loss, (whole.target - classes.start).clamp(0, width - 1), is_counted, width)
        return _ColumnsTask(loss, whole.target, is_counted, whole.num_classes, classes, self._smoothing)

    def joined(self, values: Tensor) -> Tensor:
        """The whole task's `row_losses`, from those of each shard: (shards, N, ...)."""
        if not self._is_softmax:
            return weighted(values.sum(0), self._whole.weight)
        shards = Statistics.of(values)
        if self._reads_indices:
            target = self._whole.target[:, None]
            has_class = torch.stack([(target >= one.start) & (target < one.stop) for one in self._classes])
            of_own_class = shards.cross_entropy.where(has_class, 0)
            shards = shards._replace(cross_entropy=of_own_class, target_mass=has_class.to(values.dtype))
        return weighted(_value(self._loss, _joined(shards)), self._whole.weight)


def is_quick_in_shards(task: Task) -> bool:
    """Whether it is a softmax of class indices, whose shards take no more work than the whole. A calibrated one is
    not, since its calibration may mix the scores of a row."""
    loss = Shaped.of(task.loss)
    is_softmax = type(loss.loss) is SoftmaxStatistics or (type(loss.loss) is CrossEntropy and not loss.loss.smoothing)
    return is_softmax and loss.calibrate is None and type(task) is Task and task.target.ndim == 1


def _shard_of(whole: Shaped, classes: slice) -> Loss:
    """It has no z-loss, which is of the joined normaliser."""
    inner: Any = whole.loss
    calibrate: Any = whole.calibrate
    if type(inner) is CrossEntropy:
        inner = SoftmaxStatistics(with_entropy=False)
    elif type(inner) is not SoftmaxStatistics and (getattr(inner, "coupled", True) or whole.z_loss):
        raise _refusal()
    if getattr(inner, "pos_weight", None) is not None:
        inner = replace(inner, pos_weight=inner.pos_weight[classes])
    return shaped(whole, loss=inner, calibrate=calibrate and calibrate.of_classes(classes), z_loss=0.0)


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


def _value(loss: Shaped, whole: Statistics) -> Tensor:
    """What a softmax's loss makes of the statistics of all classes."""
    if isinstance(loss.loss, SoftmaxStatistics):
        return whole.columns()
    return (loss.with_z_loss(whole.cross_entropy, whole.log_normalizer) if loss.z_loss else whole.cross_entropy)[:, 0]


def _refusal() -> InputError:
    return InputError(
        "this loss needs all classes of a row on one rank, and the head's weight is sharded over them. "
        "Leave this head out of the tensor-parallel plan."
    )
