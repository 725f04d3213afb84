"""Where the objective is curved: how much for each score, around which mean, and in which rows.

With h the second derivative of a row's loss in one score, that score's Hessian is the mean of h·xxᵀ over the rows.
Near the optimum, h is large only for the few rows close to a border, so a sample drawn in proportion to it is good.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from manyheads.losses.tasks import add_rows
from manyheads.solver.objective import LoadedBlock, Objective


@dataclass
class Curvature:
    total: Tensor  # (M,), the mean of h
    centre: Tensor  # (M, D), the h-weighted mean of the features; 0 if there is no bias to take it up
    variance: Tensor  # (M, D), their h-weighted variance; empty where a sample stands in for it
    # The sample, as (row, score) entries sorted by score. Each score's shares sum to about 1.
    draws: float
    rows: Tensor
    scores: Tensor
    shares: Tensor


class Survey:
    """Rides along with one evaluation. It draws about `draws` rows for each score or, given 0, finds the variances."""

    def __init__(self, objective: Objective, draws: float) -> None:
        self._objective, self._draws = objective, draws
        device, ranks = objective.device, objective.ranks
        self._total = torch.zeros(objective.num_scores, dtype=objective.dtype, device=device)
        self._first = self._total.new_zeros(objective.num_scores, objective.width)
        self._second = self._total.new_zeros(objective.num_scores, 0 if draws else objective.width)
        self._generator = torch.Generator(device).manual_seed(objective.passes * ranks.count + ranks.index)
        self._rows = torch.arange(len(objective.task), device=device)
        self._scores = torch.arange(objective.num_scores, device=device)
        self._drawn = [(self._rows[:0], self._scores[:0], self._total[:0], self._total[:0])]

    def observe(self, block: LoadedBlock, scores: Tensor) -> None:
        h = self._objective.task.rule.curvature(scores, block.wanted)
        if block.weight is not None:
            h *= block.weight
        add_rows(self._total, block.touched, h.sum(0))
        if self._objective.has_bias:
            add_rows(self._first, block.touched, block.features.summed_by(h))
        if not self._draws:
            add_rows(self._second, block.touched, block.features.squares_summed_by(h))
            return
        # Totals only grow, so drawing by the total so far keeps every entry that the final one would.
        luck = self._uniform(h)
        row, score = (h * (self._draws / self._total[block.touched]) > luck).nonzero(as_tuple=True)
        entry = (self._rows[block.rows][row], self._scores[block.touched][score], h[row, score], luck[row, score])
        self._drawn.append(entry)

    def result(self) -> Curvature:
        self._objective.ranks.sum(self._total, self._first, self._second)
        total = self._total.clamp(min=1e-20)
        centre, variance = self._first.div_(total[:, None]), self._second.div_(total[:, None])
        if not self._draws:
            variance = torch.maximum(variance - centre.square(), 16 * torch.finfo(total.dtype).eps * variance)
        rows, scores, h, luck = (torch.cat(parts) for parts in zip(*self._drawn, strict=True))
        shares = h / total[scores]
        kept = (shares * self._draws > luck).nonzero()[:, 0]
        kept = kept[scores[kept].argsort(stable=True)]
        # An entry that had a chance below 1 stands in for those that were not drawn.
        shares = shares[kept].clamp(min=1 / (self._draws or 1))
        return Curvature(total / self._objective.rows, centre, variance, self._draws, rows[kept], scores[kept], shares)

    def _uniform(self, like: Tensor) -> Tensor:
        """Uniform numbers made from one for each row and column, which is far cheaper than one for each entry."""
        by_row, by_column = (like.new_empty(size).uniform_(generator=self._generator) for size in like.shape)
        return (by_row[:, None] + by_column).frac_()
