"""`l2="auto"`: walk down a path of penalties, and keep the one with the least log loss on held-out rows."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from manyheads.folds import assign_folds
from manyheads.heads import Head
from manyheads.losses.affine import affine
from manyheads.losses.tasks import Task
from manyheads.matrix import Matrix
from manyheads.ranks import Ranks
from manyheads.scored import LARGEST_LOG_LOSS, Scored, ScoredRows
from manyheads.solver.objective import Objective
from manyheads.solver.path import Path, Solution

FOLDS = 5
CROSS_VALIDATE_BELOW = 5_000  # rows; above it, one held-out part says enough
_MOST_HELD_OUT = 20_000
_STEP = math.sqrt(10)
_MOST_STEPS = 48
_PATIENCE = 2


@dataclass(frozen=True)
class Search:
    penalties: list[float]
    log_losses: list[float]  # held out, one for each penalty
    folds: int  # 0 where the held-out rows were given
    held_out: Scored  # at the chosen penalty; each row is scored by a fit that did not see it


@dataclass(frozen=True)
class Trials:
    """Paths to fit, each with the rows of `features` that judge it."""

    paths: list[tuple[Path, Tensor]]
    features: Matrix
    task: Task
    folds: int


def folded_rows(task: Task, ranks: Ranks, seed: int, groups: Tensor | None) -> list[Tensor]:
    """The rows to hold out: five folds where rows are few, and otherwise one part."""
    device = task.weight.device
    counted = task.weight.nonzero()[:, 0]
    rows = int(ranks.total(len(counted), device))
    parts = max(FOLDS, rows // max(_MOST_HELD_OUT, 2 * task.num_classes))
    fold = assign_folds(task.strata()[counted], parts, seed, None if groups is None else groups[counted.cpu()])
    folds = [counted[(fold == index).to(device)] for index in range(FOLDS if rows < CROSS_VALIDATE_BELOW else 1)]
    return [held for held in folds if 0 < ranks.total(len(held), device) < rows]


def search_penalty(head: Head, whole: Objective, trials: Trials, given: list[float]) -> tuple[Search, Solution]:
    """The search, and one of its solutions at the chosen penalty. If penalties are `given`, just those are tried."""
    ladder = [10 * typical_variance(whole) / _STEP**step for step in range(_MOST_STEPS)]
    penalties: list[float] = []
    losses: list[float] = []
    idle = 0
    for l2 in sorted(set(given), reverse=True) or ladder:
        solutions = [path.solve(l2) for path, _ in trials.paths]
        parts = [
            (partial(affine, weight=one.weight, bias=one.bias.to(one.weight)), rows)
            for one, (_, rows) in zip(solutions, trials.paths, strict=True)
        ]
        scored = ScoredRows(head, trials.features, trials.task, parts)
        loss, least = _log_loss(head, scored, whole.ranks), min(losses, default=math.inf)
        if loss < least or not losses:
            best = scored, solutions[0]
        gained = loss < least - max(1e-3 * loss, 1e-4)
        idle = 0 if gained else idle + (not _silences_a_column(solutions[0], whole))
        penalties.append(l2)
        losses.append(loss)
        if idle == _PATIENCE and not given:
            break
    return Search(penalties, losses, trials.folds, best[0]), best[1]


def typical_variance(objective: Objective) -> float:
    """The scale against which a penalty is large or small."""
    variance = objective.reader.variance
    variance = variance[variance > 0]
    return float(variance.mean() if objective.reader.features.sparse else variance.median()) if len(variance) else 1.0


def _silences_a_column(solution: Solution, objective: Objective) -> bool:
    """Whether a column of small numbers has much to say that the penalty still holds back. A level or rising loss is
    then no sign of the end. At the optimum the loss's slope is −l2 × weight, and its curvature in a score is roughly
    that score's share of the objective."""
    slopes = (solution.l2 * solution.weight.double()).square().sum(0)
    gains = slopes / (2 * objective.reader.variance * solution.objective / objective.num_scores)
    by_chance = 25 * objective.num_scores / objective.rows
    return bool(gains.nan_to_num(0, 0).max() > max(0.01 * solution.objective, by_chance))


def _log_loss(head: Head, scored: Scored, ranks: Ranks) -> float:
    sums = torch.zeros(2, dtype=torch.float64, device=head.weight.device)
    for block in scored:
        losses = head.log_losses(block.scores, block.truth).clamp(max=LARGEST_LOG_LOSS)
        sums += torch.stack([block.total(losses), block.weight.double().sum()])
    ranks.sum(sums)
    return float(sums[0] / sums[1])
