"""A task whose classes are cut into shards: one for each rank, or several that one process takes in turn.

Each shard is a task of its own, which finds a few numbers for each row. Only those are joined.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from manyheads._utils.matrix import Rows, dense_rows, is_sparse, select_columns, upcast
from manyheads.errors import InputError
from manyheads.losses.rules import (
    SMALLEST_EXPONENT,
    BinaryCrossEntropy,
    CrossEntropy,
    Loss,
    Shaped,
    exp_,
    pick,
    put,
    shaped,
    smoothed,
)
from manyheads.losses.tasks import LabelTask, OneHotTask, Task, weighted

_LOWEST = -1e30  # which leaves room for the factors of a gradient


class Statistics(NamedTuple):
    """Each is (..., 1). The last two let the softmaxes of several shards of the classes be joined."""

    cross_entropy: Tensor  # with the target
    entropy: Tensor
    log_normalizer: Tensor
    target_mass: Tensor

    @classmethod
    def of(cls, columns: Tensor) -> "Statistics":
        return cls(*columns.split(1, -1))

    def columns(self) -> Tensor:
        return torch.cat(list(self), -1)


@dataclass(frozen=True)
class SoftmaxStatistics:
    """For logits (n, K), and class indices (n,) or probabilities (n, K). The entropy is 0 unless it is asked for."""

    with_entropy: bool
    coupled: ClassVar[bool] = True
    row_shape: ClassVar[tuple[int, ...]] = (len(Statistics._fields),)

    def pointwise(self, scores: Tensor, target: Tensor) -> Tensor:
        best = _best(scores)
        shifted = scores - best
        picked, mass = _picked(shifted, target)
        shifted = shifted.clamp(min=SMALLEST_EXPONENT)  # so that a logit of -inf adds 0 to the entropy, not NaN
        weights = shifted.exp() if shifted.requires_grad or not shifted.is_cpu else exp_(shifted.clone())
        weighted_sum = (weights * shifted).sum(-1, keepdim=True) if self.with_entropy else None
        others = weights if target.is_floating_point() else put(weights, target, 0)
        excess = _excess(others.sum(-1, keepdim=True), picked, target)
        return _columns(best, excess, weighted_sum, picked, mass)

    def differentiate_(self, scores: Tensor, target: Tensor, scale: Tensor) -> Tensor:
        """In a logit, the cross-entropy has the derivative mass·p − y, the entropy −p·(s − Σ p·s), and the log of the
        normaliser p."""
        factors, best = Statistics.of(scale), _best(scores)
        picked, mass = _picked(scores.sub_(best), target)
        shifted = scores.clamp(min=SMALLEST_EXPONENT) if self.with_entropy else scores
        weights = exp_(scores)
        weighted_sum = (weights * shifted).sum(-1, keepdim=True) if self.with_entropy else None
        if not target.is_floating_point():
            weights.scatter_(-1, target[:, None], 0)
        others = weights.sum(-1, keepdim=True)
        excess = _excess(others, picked, target)
        total = 1 + excess
        of_probs = (factors.cross_entropy * mass + factors.log_normalizer) / total
        if weighted_sum is not None:
            of_probs = shifted.sub_(weighted_sum / total).mul_(-factors.entropy / total).add_(of_probs)
        gradient = weights.mul_(of_probs)
        if target.is_floating_point():
            gradient.addcmul_(target.to(scores.dtype), factors.cross_entropy, value=-1)
        else:  # a row's gradients sum to that of its normaliser, which gives its own class's with no cancellation
            gradient.scatter_(-1, target[:, None], factors.log_normalizer - gradient.sum(-1, keepdim=True))
        return _columns(best, excess, weighted_sum, picked, mass)


@dataclass(frozen=True)
class SigmoidStatistics:
    """Of independent labels, each summed over them. There is no normaliser."""

    with_entropy: bool
    coupled: ClassVar[bool] = False
    row_shape: ClassVar[tuple[int, ...]] = (len(Statistics._fields),)

    def pointwise(self, scores: Tensor, target: Tensor) -> Tensor:
        cross_entropy = _binary_cross_entropy(scores, target if target.ndim == 2 else target[:, None])
        zeros = torch.zeros_like(cross_entropy)
        entropy = _binary_cross_entropy(scores, scores.sigmoid()) if self.with_entropy else zeros
        return Statistics(cross_entropy, entropy, zeros, zeros).columns()


@dataclass(frozen=True)
class SoftmaxDivergence:
    """KL(the teacher's softmax ‖ softmax(scores)), where the target holds a teacher's raw scores."""

    logits_of: Callable[[Tensor], Tensor]  # the teacher's, from its scores

    def pointwise(self, scores: Tensor, target: Tensor) -> Tensor:
        teacher = self.logits_of(target).log_softmax(-1)
        probs = teacher.exp()
        return (probs * (teacher - scores.log_softmax(-1)).masked_fill(probs == 0, 0)).sum(-1, keepdim=True)

    def differentiate_(self, scores: Tensor, target: Tensor, scale: Tensor) -> Tensor:
        logits = self.logits_of(target)
        teacher = (logits - _best(logits)).to(scores.dtype)
        # A class that the teacher rules out adds nothing, whatever the student gives it.
        gaps = (teacher - scores.sub_(_best(scores))).masked_fill_(teacher < SMALLEST_EXPONENT, 0)
        total, teacher_total = exp_(scores).sum(-1, keepdim=True), exp_(teacher).sum(-1, keepdim=True)
        scores.mul_(scale / total).addcmul_(teacher, scale / teacher_total, value=-1)
        return gaps.mul_(teacher).sum(-1, keepdim=True) / teacher_total + (total / teacher_total).log()


@dataclass(frozen=True)
class SigmoidDivergence:
    """KL(the teacher's sigmoids ‖ σ(scores)), summed over the labels."""

    logits_of: Callable[[Tensor], Tensor]

    def pointwise(self, scores: Tensor, target: Tensor) -> Tensor:
        logits = self.logits_of(target)
        probs = logits.sigmoid()
        return _binary_cross_entropy(scores, probs) - _binary_cross_entropy(logits, probs)


def _best(scores: Tensor) -> Tensor:
    """It is finite even for a shard whose classes are all ruled out."""
    return scores.detach().amax(-1, keepdim=True).clamp(min=_LOWEST)


def _picked(shifted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Σ y·s and Σ y."""
    if not target.is_floating_point():
        picked = pick(shifted, target)
        return picked, torch.ones_like(picked)
    target = target.to(shifted.dtype)
    return (target * shifted.masked_fill(target == 0, 0)).sum(-1, keepdim=True), target.sum(-1, keepdim=True)


def _excess(others: Tensor, picked: Tensor, target: Tensor) -> Tensor:
    """Σ exp(s − best) − 1. Where the target is a class, it is left out of `others`, so that a row which is almost
    surely right keeps its digits."""
    return (others - 1 if target.is_floating_point() else others + picked.expm1()).clamp(min=0)


def _columns(best: Tensor, excess: Tensor, weighted_sum: Tensor | None, picked: Tensor, mass: Tensor) -> Tensor:
    log_total = excess.log1p()
    entropy = torch.zeros_like(excess) if weighted_sum is None else log_total - weighted_sum / (1 + excess)
    return Statistics(mass * log_total - picked, entropy, best + log_total, mass).columns()


def _binary_cross_entropy(scores: Tensor, probs: Tensor) -> Tensor:
    return BinaryCrossEntropy(crisp=False).pointwise(scores, probs).sum(-1, keepdim=True)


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
