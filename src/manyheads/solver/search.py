"""`l2="auto"`: fit a falling series of penalties, and keep the one with the least log loss on held-out rows."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from manyheads.folds import assign_folds, default_folds
from manyheads.heads import Head
from manyheads.heads.fitted import Calibration
from manyheads.heads.scoring import Scoring, block_rows
from manyheads.losses.affine import affine
from manyheads.losses.tasks import Task
from manyheads.matrix import Matrix
from manyheads.ranks import Ranks
from manyheads.scored import LARGEST_LOG_LOSS, Scored, ScoredRows, is_unseen
from manyheads.solver.directions import Directions, variance_of_small_axes
from manyheads.solver.objective import Objective
from manyheads.solver.path import RegularizationPath, Solution
from manyheads.solver.targets import strata_of

_STEP, _MOST_STEPS = 10, 40
_PATIENCE = 2  # steps with a level loss
# Shares of the least loss: one that counts as a gain, one that shows overfitting, and one that nothing will make good.
_GAIN, _RISE, _STEEP_RISE = 1e-3, 2e-3, 0.5
_CLEAR_GAIN = 0.05  # over the first loss, after which no larger penalty is tried
_LEAST_GAIN = 2e-4  # of the first loss, so that separable rows do not lead on for ever
_LEAST_PENALTY = 3e-5  # times a column's variance, over the rows. Below it, only separable rows gain.
_LEAST_SCORE_VARIANCE = 0.1  # the variance that a direction gives the scores
_HELD_BACK_GAIN = 0.005  # of the objective


@dataclass(frozen=True)
class Search:
    penalties: list[float]  # from the largest down
    log_losses: list[float]  # held out, one for each penalty
    folds: int  # 0 where the held-out rows were given
    held_out: Scored  # at the chosen penalty; each row is scored by a fit that did not see it


@dataclass(frozen=True)
class Trials:
    """Paths to fit, each with the rows of `features` that judge it."""

    paths: list[tuple[RegularizationPath, Tensor]]
    features: Matrix
    task: Task
    folds: int


def folded_rows(task: Task, ranks: Ranks, seed: int, groups: Tensor | None, folds: int | Tensor | None) -> list[Tensor]:
    """The rows that each fit holds out. `folds` is their number, or each row's fold."""
    counted = task.weight.nonzero()[:, 0]
    strata, groups = strata_of(task)[counted], None if groups is None else groups[counted.cpu()]
    sizes = strata.bincount(minlength=task.num_classes + 1)
    ranks.sum(sizes)
    if isinstance(folds, Tensor):
        fold = folds[counted.cpu()]
    else:
        fold = assign_folds(strata, folds, seed, groups) if folds else default_folds(strata, sizes, seed, groups)
    names = sorted({name for own in ranks.gather(fold[fold >= 0].unique().tolist()) for name in own})
    parts = [counted[(fold == name).to(counted.device)] for name in names]
    return [held for held in parts if ranks.total(len(held)) < sizes.sum()]


def search_penalty(head: Head, whole: Objective, trials: Trials, given: list[float]) -> tuple[Search, Solution]:
    """The search, and one of its solutions at the chosen penalty. If penalties are `given`, just those are tried."""
    search = _PenaltySearch(head, whole, trials)
    for l2 in sorted(set(given), reverse=True):
        search.judge(l2)
    if not given:
        search.walk_down()
        search.walk_up()
        search.refine()
    penalties = sorted(search.losses, reverse=True)
    losses = [search.losses[l2] for l2 in penalties]
    return Search(penalties, losses, trials.folds, search.held_out.apart_from_other_rows()), search.best[0]


def typical_variance(objective: Objective) -> float:
    """The scale against which a penalty is large or small."""
    variance = objective.reader.moments.variance
    variance = variance[variance > 0]
    return float(variance.mean() if objective.reader.features.sparse else variance.median()) if len(variance) else 1.0


class _PenaltySearch:
    """The penalties tried so far, with the best one's solutions and held-out scores.

    A penalty matters once it is less than the curvature of the loss: a column's variance times the share of rows in a
    class. Above that lies a plateau, which is long where classes are rare or many, and on which no walk may end.
    It reaches down to the smaller principal axes, since a few large factors can make every column look large.
    """

    best: list[Solution]
    held_out: ScoredRows

    def __init__(self, head: Head, whole: Objective, trials: Trials) -> None:
        self._head, self._whole, self._trials = head, whole, trials
        self.losses: dict[float, float] = {}
        shares = whole.target_share[whole.target_share > 0]
        self._share = float(shares.median()) if len(shares) else 1.0

    def judge(self, l2: float, from_the_best: bool = False) -> Solution:
        trials, starts = self._trials, self.best if from_the_best else [None] * len(self._trials.paths)
        solutions = [path.solve(l2, near) for (path, _), near in zip(trials.paths, starts, strict=True)]
        parts = [
            (partial(affine, weight=one.weight, bias=one.bias.to(one.weight)), rows)
            for one, (_, rows) in zip(solutions, trials.paths, strict=True)
        ]
        scoring = Scoring(
            self._head,
            trials.features,
            parts[0][0],
            block_rows(self._head),
            trials.task.weight.device,
            (len(trials.task),),
        )
        scored = ScoredRows(scoring, trials.task, parts)
        loss = self._log_loss(scored)
        if not self.losses or loss < self._least:
            self.best, self.held_out = solutions, scored
        self.losses[l2] = loss
        return solutions[0]

    def walk_down(self) -> None:
        """From where the penalty outweighs all columns together, until the loss rises or stays level."""
        l2, plateau_end = self._share * (self._whole.reader.spread or 1.0), self._share * self._small_variance / _STEP
        level_steps = 0
        for _ in range(_MOST_STEPS):
            least = self._least
            solution, loss = self.judge(l2), self.losses[l2]
            if self._is_gain(loss, least):
                level_steps = 0
            elif l2 <= plateau_end and (loss > (1 + _STEEP_RISE) * least or not self._holds_back(solution)):
                level_steps += 1
                if level_steps == _PATIENCE or loss > (1 + _RISE) * least:
                    return
            l2 /= _STEP
            if l2 < self._least_penalty(solution) and not self._holds_back(solution):
                return

    def walk_up(self) -> None:
        """Heavy tails and rows of mere noise can make a larger penalty better than the first."""
        l2, level_steps = max(self.losses), 0
        if self._least < (1 - _CLEAR_GAIN) * self.losses[l2]:
            return
        while level_steps < _PATIENCE and len(self.losses) < 2 * _MOST_STEPS:
            l2, least = l2 * _STEP, self._least
            self.judge(l2, from_the_best=True)
            level_steps = 0 if self._is_gain(self.losses[l2], least) else level_steps + 1

    def refine(self) -> None:
        """Half a step from the best penalty, towards the better of its neighbours."""
        best = self.best[0].l2
        above = min((l2 for l2 in self.losses if l2 > best), default=best)
        below = max((l2 for l2 in self.losses if l2 < best), default=best)
        half_step = math.sqrt(_STEP if self.losses[above] < self.losses[below] else 1 / _STEP)
        self.judge(best * half_step, from_the_best=True)

    @cached_property
    def _directions(self) -> Directions:
        return Directions(self._whole)

    @cached_property
    def _small_variance(self) -> float:
        return min(typical_variance(self._whole), variance_of_small_axes(self._whole))

    @property
    def _least(self) -> float:
        return min(self.losses.values(), default=math.inf)

    def _is_gain(self, loss: float, least: float) -> bool:
        return loss < least - max(_GAIN * loss, _LEAST_GAIN * next(iter(self.losses.values())))

    def _least_penalty(self, solution: Solution) -> float:
        """It follows the scale of the smallest direction that moves the scores."""
        variance = self._directions.variance
        score_variance = self._directions.squares(solution.weight) * variance
        smallest = variance.where(score_variance > _LEAST_SCORE_VARIANCE, math.inf).min()
        return _LEAST_PENALTY * min(float(smallest), self._small_variance) / self._whole.rows

    def _holds_back(self, solution: Solution) -> bool:
        """Whether a direction of small scale still has a larger gradient than chance would give it. A level or
        rising loss is then no sign of the end."""
        slopes = self._trials.paths[0][0].loss_slopes()
        suspects = self._held_back(solution, slopes)
        if not suspects.any():
            return False
        self._directions.remeasure(suspects)
        return bool(self._held_back(solution, slopes).any())

    def _held_back(self, solution: Solution, slopes: Tensor) -> Tensor:
        scores, variance = len(slopes), self._directions.variance
        curvature = min(self._share, solution.objective / scores) * variance
        gains = self._directions.squares(slopes) / (2 * curvature)
        # By chance alone, 2 × rows × gain is chi-squared, with a degree of freedom for each score.
        by_chance = (scores + 6 * math.sqrt(2 * scores) + 20) / (2 * self._whole.rows)
        is_small = (curvature > 0) & (curvature < solution.l2)
        return is_small & (gains > max(_HELD_BACK_GAIN * solution.objective, by_chance))

    def _log_loss(self, scored: Scored) -> float:
        predictor = self._head.predictor(Calibration())
        sums = torch.zeros(2, dtype=torch.float64, device=self._whole.device)
        for block in scored:
            losses = predictor.log_losses(block.scores, block.target).clamp(max=LARGEST_LOG_LOSS)
            losses = losses.masked_fill(is_unseen(predictor, block), 0)  # the same under every penalty
            sums += torch.stack([block.total(losses), block.weight.double().sum()])
        self._whole.ranks.sum(sums)
        return float(sums[0] / sums[1])
