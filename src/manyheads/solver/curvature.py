"""Where the objective is curved: how much for each score, around which mean, and in which rows.

With h the second derivative of a row's loss in one score, that score's Hessian is the mean of h·xxᵀ over the rows.
Near the optimum, h is large only for the few rows close to a border, so a sample drawn in proportion to it is good.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from manyheads._utils.products import product
from manyheads.solver.blocks import DenseBlock
from manyheads.solver.objective import Objective

_LEAST_TOTAL = 1e-20
LEAST_PROBABILITY = 1e-15  # so that no product of two is a denormal number, which is slow
_MOST_OVERLAPS = 512  # classes


@dataclass
class Curvature:
    total: Tensor  # (M,), the mean of h
    centre: Tensor  # (M, D), the h-weighted mean of the features; 0 if there is no bias to take it up
    variance: Tensor | None  # (M, D), their h-weighted variance, unless a sample stands in for all columns
    overlaps: Tensor | None  # (M, M), the mean of p[k]·p[l] for each two classes of a softmax, in float64
    # The sample, as (row, score) entries sorted by score. Each score's shares sum to about 1.
    draws: float
    rows: Tensor
    scores: Tensor
    shares: Tensor


class CurvatureSampler:
    """Rides along with one evaluation. It draws about `draws` rows for each score, and may sum the variances too."""

    def __init__(self, objective: Objective, draws: float, with_variance: bool) -> None:
        self._objective, self._draws = objective, draws
        device, ranks = objective.device, objective.ranks
        self._sums = torch.zeros(objective.num_scores, objective.width + 1, dtype=objective.dtype, device=device)
        self._squares = torch.zeros_like(self._sums[:, 1:]) if with_variance else None
        self._overlaps = None
        are_cheap = objective.num_scores <= min(objective.width, _MOST_OVERLAPS)
        if objective.loss.coupled and objective.has_bias and are_cheap:
            self._overlaps = self._sums.new_zeros(objective.num_scores, objective.num_scores, dtype=torch.float64)
        self._generator = torch.Generator(device).manual_seed(objective.passes * ranks.count + ranks.index)
        self._rows = torch.arange(len(objective.task), device=device)
        self._scores = torch.arange(objective.num_scores, device=device)
        self._drawn = [(self._rows[:0], self._scores[:0], self._sums[:0, 0], self._sums[:0, 0])]

    def observe(self, block: DenseBlock, scores: Tensor) -> None:
        curvature = self._objective.loss.curvature(scores, block.target)
        if block.weight is not None:
            curvature *= block.weight
        block.add_weighted_rows(self._sums, curvature)
        if self._squares is not None:
            block.add_weighted_squares(self._squares, curvature)
        if self._overlaps is not None:
            probs = scores.T.softmax(0).clamp_(min=LEAST_PROBABILITY)
            self._overlaps += product(probs if block.weight is None else probs * block.weight.T, probs)
        if not self._draws:
            return
        # Totals only grow, so drawing by the total so far keeps every entry that the final one would.
        uniform, bar = self._uniform(curvature), block.by_row(self._sums[:, -1] / self._draws)
        row, place = (curvature > uniform * bar).nonzero(as_tuple=True)
        rows, score_indices = self._rows[block.rows][row], block.by_row(self._scores)[row, place]
        self._drawn.append((rows, score_indices, curvature[row, place], uniform[row, place]))

    def result(self) -> Curvature:
        objective = self._objective
        objective.ranks.sum(*(sums for sums in (self._sums, self._squares, self._overlaps) if sums is not None))
        overlaps = None if self._overlaps is None else self._overlaps / objective.rows
        total = self._sums[:, -1].clamp(min=_LEAST_TOTAL)
        centre = self._sums[:, :-1] / total[:, None] if objective.has_bias else torch.zeros_like(self._sums[:, 1:])
        variance = None
        if self._squares is not None:
            mean_square = self._squares.div_(total[:, None])
            rounding = 16 * torch.finfo(total.dtype).eps * mean_square
            variance = torch.maximum(mean_square.addcmul_(centre, centre, value=-1), rounding)

        rows, scores, curvature, uniform = (torch.cat(parts) for parts in zip(*self._drawn, strict=True))
        shares = curvature / total[scores]
        chance = shares * self._draws
        kept = (chance > uniform).nonzero()[:, 0]
        kept = kept[scores[kept].argsort(stable=True)]
        # An entry that had a chance below 1 stands in for those that were not drawn.
        shares = shares[kept] / chance[kept].clamp_(max=1)
        sample = (self._draws, rows[kept], scores[kept], shares)
        return Curvature(total / objective.rows, centre, variance, overlaps, *sample)

    def _uniform(self, like: Tensor) -> Tensor:
        """Uniform numbers made from one for each row and column, which is far cheaper than one for each entry."""
        by_row, by_column = (like.new_empty(size).uniform_(generator=self._generator) for size in like.shape)
        return torch.add(by_row[:, None], by_column, out=torch.empty_like(like)).frac_()
