"""A task lays a target against a head's scores: which scores a row touches, and what it wants of them.

Every route to the loss, and the solver, read a head through its task, and know nothing else about it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self, cast

import torch
from torch import Tensor

from manyheads.devices import float64_device
from manyheads.errors import InputError
from manyheads.folds import rarest_labels
from manyheads.losses.protocol import Loss, SolvableLoss, row_shape
from manyheads.losses.rules import BinaryCrossEntropy
from manyheads.losses.shaped import SoftCapped
from manyheads.matrix import Rows, is_sparse, select_columns, take_rows
from manyheads.memory import rows_within, slices, upcast
from manyheads.ranks import Ranks

EVERY = slice(None)
_CPU_TARGET_ENTRIES, _GPU_TARGET_ENTRIES = 2**17, 2**24  # of a table of targets that are made dense at once


class Block(NamedTuple):
    """Rows that count in the same scores. Or several batches of such rows, laid end to end, as are their scores."""

    rows: Rows
    score_indices: Rows = EVERY
    batches: int = 1
    is_padding: Tensor | None = None  # of batches: the rows that are repeated to give all the same length

    def split(self, tensor: Tensor) -> Tensor:
        """A tensor over the rows or the scores, with a leading dimension for the batches if there are any."""
        return tensor if self.is_padding is None else tensor.unflatten(0, (self.batches, -1))


@dataclass(frozen=True)
class Task:
    """Every row touches every score, and the loss reads the target as it is.

    Args:
        loss: The loss on the scores.
        target: Class indices (N,), or a table (N, K).
        weight: (N,), 0 for a row that is ignored.
        num_classes: K.

    Example:
        >>> from manyheads.losses.rules import CrossEntropy
        >>> task = Task(CrossEntropy(), torch.tensor([0, 1]), torch.tensor([1.0, 0.0]), 2)
        >>> task.row_losses(torch.zeros(2, 2))
        tensor([0.6931, 0.0000])
    """

    loss: Loss
    target: Tensor
    weight: Tensor
    num_classes: int
    tables: ClassVar[int] = 1  # of the size of the scores, that a block of rows needs

    def __len__(self) -> int:
        return len(self.weight)

    @property
    def width(self) -> int:
        """How many scores one row touches."""
        return self.num_classes

    @cached_property
    def is_unweighted(self) -> bool:
        return bool((self.weight == 1).all())

    def loss_target(self, rows: Rows) -> Tensor:
        """The target of these rows, in the form that the loss reads."""
        return take_rows(self.target, rows)

    def block_target(self, rows: Rows) -> Callable[[slice], Tensor]:
        """What gives `loss_target` for each part of these rows."""
        if isinstance(rows, slice):
            return lambda part: self.loss_target(slice(rows.start + part.start, rows.start + part.stop))
        return lambda part: self.loss_target(rows[part])

    def dense_target(self, rows: Rows) -> Tensor:
        """The target of these rows as it was given, but never sparse."""
        return take_rows(self.target, rows)

    def select_scores(self, scores: Tensor, rows: Rows) -> Tensor:
        """From all scores (n, M) of these rows, those that count: (n, width)."""
        return scores

    def row_losses(self, scores: Tensor, rows: Rows = EVERY) -> Tensor:
        """(n,): the weighted loss of these rows, from all of their scores (n, M). This defines the loss."""
        terms = self.loss.pointwise(upcast(self.select_scores(scores, rows)), self.loss_target(rows))
        return weighted(self.row_totals(terms, scores.shape[0]), take_rows(self.weight, rows))

    def row_totals(self, terms: Tensor, rows: int) -> Tensor:
        if terms.ndim != 2 or terms.shape[0] != rows:
            raise InputError(
                f"a loss's pointwise gave shape {tuple(terms.shape)} for {rows} rows; "
                "return (rows, 1) or (rows, scores), with no sum or mean over the rows."
            )
        return terms if row_shape(self.loss) else terms.sum(-1)

    def blocks(self, most: int, batched: bool = False, gather_below: float = 1.0) -> list[Block]:
        """Blocks of at most `most` rows that cover each row with a weight once. If they may be `batched`, they are
        fewer, which suits a GPU."""
        return [Block(rows) for rows in self.counted_rows(most, gather_below)]

    def counted_rows(self, most: int, gather_below: float = 1.0) -> list[Rows]:
        """The rows with no weight are left out if less than the share `gather_below` has one."""
        if not self.is_unweighted and self.weight.count_nonzero() < gather_below * len(self):
            counted = self.weight.nonzero()[:, 0]
            return [counted[run] for run in slices(len(counted), most)]
        return list(slices(len(self), most))

    def versions(self) -> list[int]:
        """They change when what the task reads is changed in place."""
        return [0 if tensor.is_inference() else tensor._version for tensor in self._sources()]

    def check_unchanged(self, versions: list[int]) -> None:
        """Before backward reads it all again."""
        if self.versions() != versions:
            raise InputError(
                "the target or the teacher was changed in place before backward, which needs it again where a batch "
                "is too large to keep its scores. Change it after backward, or pass a copy."
            )

    def _sources(self) -> list[Tensor]:
        return [self.target]

    def capped(self, softcap: float | None) -> Self:
        """The same task, of scores that have yet to be soft-capped."""
        return self if softcap is None else replace(self, loss=SoftCapped(self.loss, softcap))

    def side_weights(self, num_scores: int) -> Tensor:
        """(2, M): the `target_weights` of a solvable loss, summed over the rows."""
        loss, weight = cast(SolvableLoss, self.loss), self.weight.double()
        sides = weight.new_zeros(2, num_scores)
        for run in self._runs():
            sides += torch.stack(loss.target_weights(self.loss_target(run), weight[run], self.width)).nan_to_num_()
        return sides

    def class_totals(self) -> Tensor:
        """(K,): the weight of the rows in each class, or with each label."""
        if self.target.ndim == 1 and self.is_unweighted:
            return self.target.bincount(minlength=self.num_classes).double()
        weight = self.weight.double()
        if self.target.ndim == 1:
            return weight.new_zeros(self.num_classes).index_add_(0, self.target, weight)
        parts = (weight[run] @ self.loss_target(run).clamp(min=0).double() for run in self._runs())
        return sum(parts, weight.new_zeros(self.num_classes))

    def prior_weights(self) -> Tensor:
        """(2, K): the weight of each class, and that of which it is a share."""
        totals = self.class_totals()
        whole = totals.sum() if self.target.ndim == 1 else self.weight.double().sum()
        return torch.stack([totals, whole.expand_as(totals)])

    def priors(self, ranks: Ranks) -> Tensor:
        """(K,): each class's share of the weight, over the rows of all ranks."""
        sides = self.prior_weights()
        ranks.sum(sides)
        return (sides[0] / sides[1]).nan_to_num(0).clamp(max=1)

    @property
    def label_weight(self) -> Tensor | None:
        """(K,): how much more than an absent label a present one counts."""
        return None

    def strata(self) -> Tensor:
        """(N,): the class by which each row is stratified."""
        return self.target if self.target.ndim == 1 else self.target.argmax(-1)

    def of_scores(self, indices: Tensor) -> "Task | None":
        """The task of some scores alone, given in rising order. None unless each has all rows to itself."""
        return None

    def with_float64(self) -> Self:
        """On the nearest device that has float64, in which sums over many rows are taken."""
        device, loss = float64_device(self.weight.device), self.loss
        if device == self.weight.device:
            return self
        if isinstance(loss, BinaryCrossEntropy) and loss.pos_weight is not None:
            loss = replace(loss, pos_weight=loss.pos_weight.to(device))
        return replace(self, loss=loss, target=self.target.to(device), weight=self.weight.to(device))

    def reweighted(self, weight: Tensor) -> Self:
        return replace(self, weight=weight)

    @property
    def _entries_at_once(self) -> int:
        return _CPU_TARGET_ENTRIES if self.weight.is_cpu else _GPU_TARGET_ENTRIES

    def _runs(self) -> list[slice]:
        return slices(
            len(self), rows_within(self._entries_at_once, self.loss_target(slice(0, 0)).shape[1:].numel())
        ) or [EVERY]


class OneHotTask(Task):
    """Each class against the rest: the loss reads a class index as a row of K − 1 zeros and a one.

    Example:
        >>> OneHotTask(BinaryCrossEntropy(), torch.tensor([2]), torch.ones(1), 3).loss_target(slice(None))
        tensor([[0., 0., 1.]])
    """

    def loss_target(self, rows: Rows) -> Tensor:
        target = take_rows(self.target, rows)
        if target.is_floating_point():
            return target
        return target.new_zeros(len(target), self.num_classes, dtype=torch.float32).scatter_(-1, target[:, None], 1.0)

    def of_scores(self, indices: Tensor) -> Task | None:
        table = self.target[:, indices] if self.target.ndim == 2 else self.target[:, None] == indices
        return _binary_task(self, table, indices)


class LabelTask(Task):
    """Each label on its own. A sparse target is made dense only a few rows at a time."""

    def loss_target(self, rows: Rows) -> Tensor:
        target = take_rows(self.target, rows)
        target = target if target.dtype == torch.float64 else target.float()
        return target.to_dense() if is_sparse(target) else target

    def dense_target(self, rows: Rows) -> Tensor:
        return self.loss_target(rows)

    def of_scores(self, indices: Tensor) -> Task | None:
        table = select_columns(self.target, indices) if is_sparse(self.target) else self.target[:, indices]
        return _binary_task(self, table, indices)

    def prior_weights(self) -> Tensor:
        unsmoothed, weight = BinaryCrossEntropy(pos_weight=self.label_weight, crisp=False), self.weight.double()
        sides = weight.new_zeros(2, self.num_classes)
        for run in self._runs():
            sides += torch.stack(unsmoothed.target_weights(self.loss_target(run), weight[run], self.width))
        high, low = sides
        return torch.stack([high, high + low])

    @property
    def label_weight(self) -> Tensor | None:
        return getattr(self.loss, "pos_weight", None)

    def strata(self) -> Tensor:
        totals = self.class_totals()
        return torch.cat([rarest_labels(self.loss_target(run), totals) for run in self._runs()])


def _binary_task(whole: Task, table: Tensor, indices: Tensor) -> Task | None:
    if type(whole.loss) is not BinaryCrossEntropy:  # a loss of another kind may hold anything for each score
        return None
    pos_weight = None if whole.loss.pos_weight is None else whole.loss.pos_weight[indices]
    return LabelTask(replace(whole.loss, pos_weight=pos_weight), table, whole.weight, len(indices))


def weighted(losses: Tensor, weight: Tensor) -> Tensor:
    """Row losses times their weights, where a weight of 0 cancels even an infinite loss."""
    weight = weight if losses.ndim == 1 else weight[:, None]
    cancelled = weight == 0
    if weight.requires_grad:  # its gradient is the loss, so a finite one stays
        cancelled = cancelled & ~losses.isfinite()
    return losses.masked_fill(cancelled, 0) * weight.to(losses.dtype)


def add_rows(total: Tensor, rows: Rows, part: Tensor) -> None:
    """`total[rows] += part`."""
    if isinstance(rows, slice):
        take_rows(total, rows).add_(part)
    else:
        total.index_add_(0, rows, part.to(total.dtype))
