"""A task lays a target against a head's scores: which scores a row touches, and what it wants of them.

Every route to the loss, and the solver, read a head through its task, and know nothing else about it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from manyheads._utils.devices import can_read, lies_within, version_of
from manyheads._utils.matrix import Rows, aligned_slices, dense_rows, slices, take_rows, upcast
from manyheads.errors import InputError
from manyheads.losses.rules import Loss, one_hot, row_totals, shaped

EVERY = slice(None)
_FREE_PADDING = 4096  # rows, which cost a GPU less than another block would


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

    Examples:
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
        return lies_within(self.weight, 1, 1)

    @property
    def can_skip_weights(self) -> bool:
        """Whether a look that costs nothing shows that the weights change neither the loss nor any gradient."""
        return can_read(self.weight) and not self.weight.requires_grad and self.is_unweighted

    def shaped(self, **steps: Any) -> Self:
        """The same task, under a loss with these fields of `Shaped`."""
        return replace(self, loss=shaped(self.loss, **steps))

    def compact_target(self, rows: Rows) -> Tensor:
        """What the loss wants of these rows. A table of it may be of booleans, or in half precision."""
        return take_rows(self.target, rows)

    def loss_target(self, rows: Rows) -> Tensor:
        """The same, in the type that the loss reads."""
        return expanded(self.compact_target(rows))

    def block_target(self, rows: Rows) -> Callable[[slice], Tensor]:
        """What gives `compact_target` for each part of these rows."""
        if isinstance(rows, slice):
            return lambda part: self.compact_target(slice(rows.start + part.start, rows.start + part.stop))
        return lambda part: self.compact_target(rows[part])

    def dense_target(self, rows: Rows) -> Tensor:
        """The target of these rows as it was given, but never sparse."""
        return take_rows(self.target, rows)

    def select_scores(self, scores: Tensor, rows: Rows) -> Tensor:
        """From all scores (n, M) of these rows, those that count: (n, width)."""
        return scores

    def row_losses(self, scores: Tensor, rows: Rows | None = None) -> Tensor:
        """(n,): the weighted loss of these rows, or of all, from their scores (n, M). This defines the loss."""
        rows = EVERY if rows is None else rows  # torch 2.11 cannot compile a slice that is a default
        terms = self.loss.pointwise(upcast(self.select_scores(scores, rows)), self.loss_target(rows))
        losses = row_totals(self.loss, terms, scores.shape[0])
        return losses if self.can_skip_weights else weighted(losses, take_rows(self.weight, rows))

    def blocks(self, most: int, batched: bool = False, gather_below: float = 1.0) -> list[Block]:
        """Blocks of at most `most` rows that cover each row with a weight once. If they may be `batched`, they are
        fewer, which suits a GPU."""
        return [Block(rows) for rows in self.counted_rows(most, gather_below)]

    def counted_rows(self, most: int, gather_below: float = 1.0) -> list[Rows]:
        """The rows with no weight are left out if less than the share `gather_below` has one."""
        device = self.weight.device
        if not (self.weight.is_meta or self.can_skip_weights):
            counted = self.weight.nonzero()[:, 0]
            if len(counted) < gather_below * len(self):
                return [counted[run] for run in aligned_slices(len(counted), most, device)]
        return list(aligned_slices(len(self), most, device))

    def versions(self) -> list[int]:
        """They change when what the task reads is changed in place."""
        return [version_of(tensor) for tensor in self._sources()]

    def check_unchanged(self, versions: list[int]) -> None:
        """Before backward reads it all again."""
        if self.versions() != versions:
            raise InputError(
                "the target or the teacher was changed in place before backward, which needs it again where a batch "
                "is too large to keep its scores. Change it after backward, or pass a copy."
            )

    def _sources(self) -> list[Tensor]:
        return [self.target]


class OneHotTask(Task):
    """Each class against the rest: the loss reads a class index as a row of K − 1 zeros and a one.

    Examples:
        >>> from manyheads.losses.rules import BinaryCrossEntropy
        >>> OneHotTask(BinaryCrossEntropy(), torch.tensor([2]), torch.ones(1), 3).loss_target(slice(None))
        tensor([[0., 0., 1.]])
    """

    def compact_target(self, rows: Rows) -> Tensor:
        target = take_rows(self.target, rows)
        return target if target.is_floating_point() else one_hot(target, self.num_classes)


class LabelTask(Task):
    """Each label on its own. A sparse target is made dense only a few rows at a time."""

    def compact_target(self, rows: Rows) -> Tensor:
        table = dense_rows(self.target, rows)
        return table if table.is_floating_point() else table.bool()

    def dense_target(self, rows: Rows) -> Tensor:
        return self.loss_target(rows)


def expanded(target: Tensor) -> Tensor:
    """A compact target in float32 at least, unless it holds indices."""
    if target.dtype == torch.bool:
        return target.float()
    return upcast(target) if target.is_floating_point() else target


def weighted(losses: Tensor, weight: Tensor) -> Tensor:
    """Row losses times their weights, where a weight of 0 cancels even an infinite loss."""
    weight = weight if losses.ndim == 1 else weight[:, None]
    cancelled = weight == 0
    if weight.requires_grad:  # its gradient is the loss, so a finite one stays
        cancelled = cancelled & ~losses.isfinite()
    return losses.masked_fill(cancelled, 0) * weight.to(losses.dtype)


def mean_of(total: Tensor, denominator: Tensor | float) -> Tensor:
    """A denominator of 0 means that no row counts, and the total is 0 too."""
    if not isinstance(denominator, Tensor):
        return total / (denominator or 1)
    if denominator.ndim or not denominator.is_cpu:  # one number on the host can go into any device's kernel
        denominator = denominator.to(total.device)
    return total / denominator.to(total.dtype).masked_fill(denominator == 0, 1)


class _ClassRun(NamedTuple):
    """Some of one class's rows, among all rows sorted by class."""

    length: int
    start: int
    place: int  # of the class, among those that have rows


def _batches(runs: list[_ClassRun], most: int, width: int) -> list[list[_ClassRun]]:
    """Runs of like length together, the longest first, such that padding does little more than double the rows.
    The `width` weight vectors of a run take as much memory as that many rows."""
    batches: list[list[_ClassRun]] = []
    rows = 0
    for run in sorted(runs, reverse=True):
        longest, count = (batches[-1][0].length, len(batches[-1]) + 1) if batches else (0, 0)
        if not batches or count * max(longest, width) > most or count * longest > 2 * rows + _FREE_PADDING:
            batches.append([])
            rows = 0
        batches[-1].append(run)
        rows += run.length
    return batches


class PairTask(Task):
    """A row touches only the K − 1 pairs that hold its class, so rows are grouped by class."""

    @property
    def width(self) -> int:
        return self.num_classes - 1

    def compact_target(self, rows: Rows) -> Tensor:
        return self._places() >= take_rows(self.target, rows)[:, None]

    def select_scores(self, scores: Tensor, rows: Rows) -> Tensor:
        return scores.gather(-1, self._pairs_of(take_rows(self.target, rows)))

    def blocks(self, most: int, batched: bool = False, gather_below: float = 1.0) -> list[Block]:
        counted = self.weight.nonzero()[:, 0]
        classes, order = self.target[counted].sort(stable=True)
        present, sizes = classes.unique_consecutive(return_counts=True)
        rows, pairs, runs, first = counted[order], self._pairs_of(present), [], 0
        for place, size in enumerate(sizes.tolist()):
            runs += [_ClassRun(run.stop - run.start, first + run.start, place) for run in slices(size, most)]
            first += size
        if not batched:
            return [Block(rows[run.start : run.start + run.length], pairs[run.place]) for run in runs]
        blocks = []
        for batch in _batches(runs, most, self.width):
            lengths, starts, places = torch.tensor(batch, device=rows.device).T
            steps = torch.arange(batch[0].length, device=rows.device)
            is_padding = steps >= lengths[:, None]
            padded = rows[starts[:, None] + steps.where(~is_padding, 0)]
            blocks.append(Block(padded.flatten(), pairs[places].flatten(), len(batch), is_padding.flatten()))
        return blocks

    def _places(self) -> Tensor:
        return torch.arange(self.width, device=self.target.device)

    def _pairs_of(self, classes: Tensor) -> Tensor:
        """(n, K − 1): the index of each pair that holds the class, in the order of the other class."""
        own = classes[:, None]
        other = torch.where(self._places() < own, self._places(), self._places() + 1)
        first, second = torch.minimum(own, other), torch.maximum(own, other)
        return first * (2 * self.num_classes - first - 1) // 2 + second - first - 1
