"""Which rows are held out, and the one rule by which they choose between two models."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from manyheads._utils.ranks import Ranks

NEVER_HELD_OUT = -1
_FOLDS = 5
# All folds are fitted below so many rows, or so many outside the commonest class. Above, one held-out part says enough.
_CROSS_VALIDATE_BELOW, _FEWEST_MINORITY_ROWS = 5_000, 1_000
# That part is a fifth. It shrinks to a tenth while it keeps so many rows outside the commonest class.
_MOST_PARTS, _ENOUGH_MINORITY_ROWS = 10, 2_500
_MOST_HELD_OUT = 20_000
_HUGE_SHARE, _HUGE_RATIO = 0.3, 3  # of the rows, and to the median group. Such a group is never held out.


@dataclass(frozen=True)
class RowLosses:
    """A model's loss on each row (N,). A row that was not held out has no weight."""

    losses: Tensor
    weight: Tensor
    groups: Tensor | None = None  # or periods: indices of the rows that are no independent evidence
    ranks: Ranks = field(default_factory=Ranks)

    @cached_property
    def mean(self) -> float:
        return self.ranks.total(self.losses @ self.weight) / self.ranks.total(self.weight.sum())

    def are_better(self, simpler: "RowLosses") -> bool:
        """Whether the gain over the simpler model, on the same rows, exceeds its standard error."""
        gain = simpler.mean - self.mean
        deviations = (simpler.losses - self.losses - gain) * self.weight
        variance = self.ranks.total(group_sums(deviations, self.groups).square().sum())
        return gain > variance**0.5 / self.ranks.total(self.weight.sum())


def group_sums(values: Tensor, groups: Tensor | None) -> Tensor:
    """Over the last dimension, which is of the rows. With no groups, each row is one."""
    if groups is None or not len(groups):
        return values
    sums = values.new_zeros(*values.shape[:-1], int(groups.max()) + 1)
    return sums.index_add_(-1, groups.to(sums.device), values)


def default_folds(strata: Tensor, sizes: Tensor, seed: int, groups: Tensor | None) -> Tensor:
    """Each row's fold: one of five where rows are few, and otherwise 0 for the one part that is held out. A class with
    a single row or group is never held out. `sizes` counts the rows of each stratum, on all ranks together."""
    place, alone, unit_of_row = _line_up(strata, seed, groups)
    is_scarce = int(sizes.sum()) < _CROSS_VALIDATE_BELOW or _minority_rows(sizes) < _FEWEST_MINORITY_ROWS
    fold = place % (_FOLDS if is_scarce else count_parts(sizes))
    return fold.masked_fill(alone if is_scarce else alone | (fold > 0), NEVER_HELD_OUT)[unit_of_row]


def assign_folds(strata: Tensor, count: int, seed: int, groups: Tensor | None) -> Tensor:
    """Each row's fold, from 0 to count − 1."""
    place, _, unit_of_row = _line_up(strata, seed, groups)
    return (place % count)[unit_of_row]


def count_parts(sizes: Tensor) -> int:
    """The rows are cut into so many parts, if just one is to be held out."""
    by_evidence = min(_MOST_PARTS, _minority_rows(sizes) // _ENOUGH_MINORITY_ROWS)
    return max(_FOLDS, by_evidence, int(sizes.sum()) // max(_MOST_HELD_OUT, 2 * len(sizes)))


def hold_out(strata: Tensor, fraction: float, seed: int, groups: Tensor | None = None) -> Tensor:
    """Booleans that mark about `fraction`, at most a half, of each class's rows or groups."""
    place, alone, unit_of_row = _line_up(strata, seed, groups)
    # Of the first n units, so many are held out.
    due = (torch.arange(len(place) + 1, dtype=torch.float64, device="cpu") * fraction + 0.5).floor()
    return ((due.diff() > 0)[place] & ~alone)[unit_of_row]


def latest(times: Tensor, fraction: float) -> Tensor:
    """Booleans that mark the latest rows, as near to `fraction` as whole moments allow. None, if all share one."""
    moments, counts = times.unique(return_counts=True)
    if len(moments) < 2:
        return torch.zeros_like(times, dtype=torch.bool)
    rows_after = len(times) - counts.cumsum(0)[:-1]
    return times > moments[(rows_after - fraction * len(times)).abs().argmin()]


def rarest_labels(labels: Tensor, totals: Tensor) -> Tensor:
    """Strata for multi-label rows: each row's rarest label, which a split would most easily lose; K if it has none."""
    rarest = ((labels > 0.5) / totals.clamp(min=1e-30)).max(-1)
    return rarest.indices.masked_fill(rarest.values == 0, len(totals))


def _minority_rows(sizes: Tensor) -> int:
    return int(sizes.sum() - sizes.max())


def _line_up(strata: Tensor, seed: int, groups: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Order the units, rows or groups, by class and at random within it. Every n-th of them is then a fair sample.
    Returns the units' places, those that must not be held out, and each row's unit."""
    strata = strata.cpu()
    unit_of_row = torch.arange(len(strata), device="cpu")
    if groups is not None:
        names, unit_of_row = groups.cpu().unique(return_inverse=True)
        # A group counts for the rarest class in it.
        classes = len(sizes := strata.bincount())
        rarest = strata.new_zeros(len(names))
        strata = rarest.scatter_reduce(0, unit_of_row, sizes[strata] * classes + strata, "amin", include_self=False)
        strata %= max(1, classes)
    shuffled = torch.randperm(len(strata), generator=torch.Generator().manual_seed(seed), device="cpu")
    sizes = unit_of_row.bincount()
    is_huge = (sizes > _HUGE_SHARE * len(unit_of_row)) & (sizes > _HUGE_RATIO * sizes.double().median())
    order = shuffled[strata.masked_fill(is_huge, -1)[shuffled].argsort(stable=True)].roll(-int(is_huge.sum()))
    return order.argsort(), (strata.bincount()[strata] == 1) | is_huge, unit_of_row
