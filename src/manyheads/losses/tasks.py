"""A task lays a target against a head's scores: which scores a row touches, and what it wants of them.

The plain loss, the bounded loss and the solver all read a head through its task, and know nothing else about it.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from manyheads.folds import rarest_labels
from manyheads.losses.rules import Rule
from manyheads.matrix import Rows, is_sparse, take_rows
from manyheads.memory import slices

EVERY = slice(None)
# Below this share of rows that count, gathering them is cheaper than giving the others a weight of 0.
_GATHER_BELOW = 0.75


class Block(NamedTuple):
    """Rows that touch the same scores."""

    rows: Rows
    scores: Rows = EVERY


@dataclass(frozen=True)
class Task:
    """Every row touches every score, and the rule reads the target as it is."""

    rule: Rule
    target: Tensor
    weight: Tensor  # (N,), 0 for a row that is ignored
    num_classes: int

    def __len__(self) -> int:
        return len(self.weight)

    @property
    def width(self) -> int:
        """How many scores one row touches."""
        return self.num_classes

    def wanted(self, rows: Rows) -> Tensor:
        """The target of these rows, in the form that the rule reads."""
        return take_rows(self.target, rows)

    def truth(self, rows: Rows) -> Tensor:
        """The target of these rows as it was given, but never sparse."""
        return take_rows(self.target, rows)

    def touched(self, scores: Tensor) -> Tensor:
        """From all scores (N, M), those that count: (N, width)."""
        return scores

    def blocks(self, most: int) -> list[Block]:
        """Blocks of at most `most` rows that cover each row with a weight once."""
        counted = self.weight.nonzero()[:, 0]
        if len(counted) < _GATHER_BELOW * len(self):
            return [Block(counted[run]) for run in slices(len(counted), most)]
        return [Block(run) for run in slices(len(self), most)]

    def class_totals(self) -> Tensor:
        """(K,): the weight of the rows in each class, or with each label."""
        weight = self.weight.double()
        if self.target.ndim == 1:
            return weight.new_zeros(self.num_classes).index_add_(0, self.target, weight)
        parts = (weight[run] @ self.wanted(run).clamp(min=0).double() for run in self._runs())
        return sum(parts, weight.new_zeros(self.num_classes))

    def prior_masses(self) -> Tensor:
        """(2, K): the weight of each class, and that of which it is a share."""
        return torch.stack(torch.broadcast_tensors(self.class_totals(), self.weight.double().sum()))

    @property
    def label_weight(self) -> Tensor | None:
        """(K,): how much more than an absent label a present one counts."""
        return None

    def strata(self) -> Tensor:
        """(N,): the class by which each row is stratified."""
        return self.target if self.target.ndim == 1 else self.target.argmax(-1)

    def reweighted(self, weight: Tensor) -> Self:
        return replace(self, weight=weight)

    def _runs(self) -> list[slice]:
        return slices(len(self), max(1, 2**17 // self.num_classes)) or [EVERY]


class OneHotTask(Task):
    """Each class against the rest."""

    def wanted(self, rows: Rows) -> Tensor:
        target = take_rows(self.target, rows)
        if target.is_floating_point():
            return target
        return torch.zeros(len(target), self.num_classes, device=target.device).scatter_(-1, target[:, None], 1.0)


class LabelTask(Task):
    """Each label on its own. A sparse target is made dense only a few rows at a time."""

    def wanted(self, rows: Rows) -> Tensor:
        target = take_rows(self.target, rows)
        target = target if target.dtype == torch.float64 else target.float()
        return target.to_dense() if is_sparse(target) else target

    def truth(self, rows: Rows) -> Tensor:
        return self.wanted(rows)

    def prior_masses(self) -> Tensor:
        rule, weight = replace(self.rule, smoothing=0), self.weight.double()
        high, low = sum(torch.stack(rule.masses(self.wanted(run), weight[run], self.width)) for run in self._runs())  # type: ignore[misc]
        return torch.stack([high, high + low])

    @property
    def label_weight(self) -> Tensor | None:
        return getattr(self.rule, "pos_weight", None)

    def strata(self) -> Tensor:
        totals = self.class_totals()
        return torch.cat([rarest_labels(self.wanted(run), totals) for run in self._runs()])


class PairTask(Task):
    """A row touches only the K − 1 pairs that hold its class, so rows are grouped by class."""

    @property
    def width(self) -> int:
        return self.num_classes - 1

    def wanted(self, rows: Rows) -> Tensor:
        return (self._places() >= take_rows(self.target, rows)[:, None]).float()

    def touched(self, scores: Tensor) -> Tensor:
        return scores.gather(-1, self._pairs_of(self.target))

    def blocks(self, most: int) -> list[Block]:
        counted = self.weight.nonzero()[:, 0]
        classes, order = self.target[counted].sort(stable=True)
        present, sizes = classes.unique_consecutive(return_counts=True)
        return [
            Block(rows[run], pairs)
            for rows, pairs in zip(counted[order].split(sizes.tolist()), self._pairs_of(present), strict=True)
            for run in slices(len(rows), most)
        ]

    def _places(self) -> Tensor:
        return torch.arange(self.width, device=self.target.device)

    def _pairs_of(self, classes: Tensor) -> Tensor:
        """(n, K − 1): the index of each pair that holds the class, in the order of the other class."""
        own = classes[:, None]
        other = self._places() + (self._places() >= own)
        first, second = torch.minimum(own, other), torch.maximum(own, other)
        return first * (2 * self.num_classes - first - 1) // 2 + second - first - 1


def add_rows(total: Tensor, rows: Rows, part: Tensor) -> None:
    """`total[rows] += part`."""
    if isinstance(rows, slice):
        total[rows].add_(part)
    else:
        total.index_add_(0, rows, part.to(total.dtype))
