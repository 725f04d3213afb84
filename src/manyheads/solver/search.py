"""The choice of a penalty: the largest whose log loss on held-out rows is within noise of the least.

A level loss is not always the end of the search. A column of small scale needs large weights, and so does the
difference between two columns that are nearly equal. So each column and each principal axis is tested first.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from manyheads._utils.folds import RowLosses, assign_folds, default_folds
from manyheads._utils.matrix import select_columns
from manyheads._utils.products import affine, product
from manyheads.errors import DataWarning, InputError, warn
from manyheads.heads.fitted import Calibration
from manyheads.heads.scored import LARGEST_LOG_LOSS, Scored, ScoredRows, is_unseen
from manyheads.heads.scoring import Scoring, block_rows
from manyheads.solver.objective import Objective, strata_of
from manyheads.solver.path import RegularizationPath, Solution
from manyheads.solver.problem import Parameters, Penalty
from manyheads.solver.request import Request
from manyheads.solver.stopping import Goal, centred_slopes

_STEPS, _MOST_STEPS = {"l2": 10, "l1": math.sqrt(10)}, 40
# Times a column's scale, over the rows. Below it, separable rows would gain a little at each step for ever.
_LEAST_USUAL = {"l2": 3e-4, "l1": 1e-2}
_TRIAL_TOL = 1e-3  # enough to rank penalties that are half a decade apart
_PATIENCE = 2  # steps with a level loss
# Shares of the least loss: one that counts as a gain, one that shows overfitting, and one that nothing will make good.
_GAIN, _RISE, _STEEP_RISE = 1e-3, 2e-3, 0.5
_CLEAR_GAIN, _CLEAR_RISE = 0.05, 0.01
_LEAST_GAIN = 2e-4  # of the first loss, so that separable rows do not lead on for ever
_MOST_AXES = 512
_ROWS_PER_COLUMN, _FEWEST_ROWS = 4, 2048  # of the sample
_HELD_BACK_GAIN = 0.005  # of the loss
_OUTLIER_DEVIATIONS = 16
_LEAST_EIGENVALUE = 1e-8  # of the correlations; below it, an axis is constant but for rounding
_SPECTRUM_ROWS, _SPECTRUM_ENTRIES = 256, 2**22
_NEARLY_ALWAYS = 0.95
_RESOLVED = 1e-12  # of the largest variance; a smaller one may be rounding


@dataclass(frozen=True)
class Search:
    penalties: list[float]  # from the largest down: of l1 if that is chosen, and otherwise of l2
    log_losses: list[float]  # held out, one for each penalty
    folds: int  # 0 where the held-out rows were given
    held_out: Scored  # at the chosen penalty; each row is scored by a fit that did not see it


@dataclass(frozen=True)
class Trial:
    """The chosen penalty, with each fold's solution and the held-out losses under it."""

    search: Search
    penalty: Penalty
    solutions: list[Solution]
    losses: RowLosses


def choose_penalty(request: Request, near: Sequence[Parameters] = ()) -> Trial | None:
    """None if no row can be held out."""
    search = _PenaltySearch(request)
    if not search.paths:
        message = (
            "no class has a row or group to spare, so nothing was held out to choose the penalty or to validate on."
        )
        warn(DataWarning(message), stacklevel=3)
        return None
    if request.is_auto:
        search.walk_down()
        search.walk_up()
        search.refine()
    else:
        for place, penalty in enumerate(sorted(set(request.penalties), reverse=True)):
            search.judge(penalty, () if place else near)
    return search.result()


def usual_penalty(request: Request) -> Penalty:
    """Where none is chosen: the largest that was given, or scikit-learn's default for standardised columns."""
    if not request.is_auto:
        return max(request.penalties)
    whole = request.problem.objective
    variance = _typical_variance(whole)
    value = (variance if request.searched == "l2" else math.sqrt(variance)) / whole.rows
    return request.penalties[0]._replace(**{request.searched: value})


def _typical_variance(objective: Objective) -> float:
    """The scale against which a penalty is large or small."""
    variance = objective.reader.moments.variance
    variance = variance[variance > 0]
    return float(variance.mean() if objective.reader.features.sparse else variance.median()) if len(variance) else 1.0


def _held_out_rows(request: Request) -> list[Tensor]:
    """Those of each fold."""
    (_, task, groups), folds, ranks, seed = request.rows, request.folds, request.ranks, request.seed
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


class _Contender(NamedTuple):
    solutions: list[Solution]
    losses: RowLosses


class _PenaltySearch:
    """The penalties tried so far, of which those that may yet be chosen keep their solutions.

    l2 matters once it is less than the curvature of the loss: a column's variance times the share of rows in a class.
    Above that lies a plateau, which is long where classes are rare or many, and on which no walk may end. It reaches
    down to the smaller principal axes, since a few large factors can make every column look large.
    """

    def __init__(self, request: Request) -> None:
        self._request, self._name, self._step = request, request.searched, _STEPS[request.searched]
        self._rows = request.validation_rows or request.rows
        if request.validation_rows:
            if not request.ranks.total(self._rows.task.weight.sum()):
                raise InputError("validation has no rows that count; give some, or leave it out.")
            self._held = [torch.arange(len(self._rows.task), device=self._rows.task.weight.device)]
            self._problems = [request.problem]
        else:
            self._held = _held_out_rows(request)
            self._problems = list(map(request.problem.without, self._held))
        goal = Goal(_TRIAL_TOL, request.max_iterations, needs_proof=False)
        self.paths = [RegularizationPath(problem, goal, request.report) for problem in self._problems]
        self._losses: dict[Penalty, float] = {}
        self._contenders: dict[Penalty, _Contender] = {}

    def judge(self, penalty: Penalty, near: Sequence[Parameters] = ()) -> _Contender:
        solutions = [path.solve(penalty, start) for path, start in zip_longest(self.paths, near)]
        tried = _Contender(solutions, self._row_losses(self._scored(solutions)))
        self._losses[penalty], self._contenders[penalty] = tried.losses.mean, tried
        best = self._contenders[self._best].losses
        self._contenders = {
            other: contender
            for other, contender in self._contenders.items()
            if other == self._best or (other > self._best and not best.are_better(contender.losses))
        }
        return tried

    def result(self) -> Trial:
        penalty, tried = max(self._contenders), sorted(self._losses, reverse=True)
        solutions, losses = self._contenders[penalty]
        values, folds = (
            [getattr(one, self._name) for one in tried],
            0 if self._request.validation_rows else len(self.paths),
        )
        held_out = self._scored(solutions).apart_from_other_rows()
        return Trial(Search(values, [self._losses[one] for one in tried], folds, held_out), penalty, solutions, losses)

    def walk_down(self) -> None:
        """From where the penalty outweighs all columns together, until the loss rises or stays level."""
        if self._name == "l1":
            value, plateau_end = self._largest_slope() or 1.0, math.inf
        else:
            value = self._share * (self._whole.reader.spread or 1.0)
            plateau_end = self._share * self._small_variance / self._step
        scale = self._small_variance if self._name == "l2" else math.sqrt(self._small_variance)
        level_steps, least_usual = 0, _LEAST_USUAL[self._name] * scale / self._whole.rows
        for _ in range(_MOST_STEPS):
            least = self._least
            (solution, *_), losses = self.judge(self._penalty(value))
            if value < least_usual and not self._is_clear_gain(losses.mean, least) and not self._holds_back(solution):
                return
            if self._is_gain(losses.mean, least):
                level_steps = 0
            elif losses.mean > (1 + _STEEP_RISE) * least and value <= plateau_end:
                return
            elif (value <= plateau_end or self._has_turned(losses.mean)) and not self._holds_back(solution):
                level_steps += 1
                if level_steps == _PATIENCE or losses.mean > (1 + _RISE) * least:
                    return
            value /= self._step

    def walk_up(self) -> None:
        """Heavy tails and rows of mere noise can make a larger l2 better than the first."""
        first, level_steps = max(self._losses), 0
        if self._name == "l1" or self._least < (1 - _CLEAR_GAIN) * self._losses[first]:
            return
        while level_steps < _PATIENCE and len(self._losses) < 2 * _MOST_STEPS:
            least, larger = self._least, self._penalty(max(self._losses).l2 * self._step)
            loss = self.judge(larger, self._contenders[max(self._contenders)].solutions).losses.mean
            level_steps = 0 if self._is_gain(loss, least) else level_steps + 1

    def refine(self) -> None:
        """Half a step from the chosen penalty: upwards, unless it is the best and has its better neighbour below."""
        chosen, losses = max(self._contenders), self._losses
        above = min((other for other in losses if other > chosen), default=chosen)
        below = max((other for other in losses if other < chosen), default=chosen)
        half_step = self._step ** (-0.5 if chosen == self._best and losses[below] < losses[above] else 0.5)
        self.judge(self._penalty(getattr(chosen, self._name) * half_step), self._contenders[chosen].solutions)

    def _penalty(self, value: float) -> Penalty:
        return self._request.penalties[0]._replace(**{self._name: value})

    @property
    def _whole(self) -> Objective:
        return self._request.problem.objective

    @cached_property
    def _share(self) -> float:
        shares = self._whole.target_share[self._whole.target_share > 0]
        return float(shares.median()) if len(shares) else 1.0

    @cached_property
    def _axes(self) -> Tensor:
        return principal_axes(self._whole)

    @cached_property
    def _small_variance(self) -> float:
        return min(_typical_variance(self._whole), variance_of_small_axes(self._whole))

    @property
    def _best(self) -> Penalty:
        return min(self._losses, key=self._losses.__getitem__)

    @property
    def _least(self) -> float:
        return min(self._losses.values(), default=math.inf)

    def _has_turned(self, loss: float) -> bool:
        """Whether it has clearly fallen, and then clearly risen."""
        return self._least < min(loss / (1 + _CLEAR_RISE), (1 - _CLEAR_GAIN) * next(iter(self._losses.values())))

    def _is_clear_gain(self, loss: float, least: float) -> bool:
        return loss < least - _CLEAR_RISE * next(iter(self._losses.values()))

    def _is_gain(self, loss: float, least: float) -> bool:
        return loss < least - max(_GAIN * loss, _LEAST_GAIN * next(iter(self._losses.values())))

    def _holds_back(self, solution: Solution) -> bool:
        """Whether the penalty still keeps a useful direction from the fit. A level or rising loss is then no end."""
        problem, below = self._problems[0], solution.l2 if self._name == "l2" else math.inf
        at = problem.objective.start_from(*problem.reduced(solution))
        return is_held_back(problem.objective, at, self._axes, below)

    def _largest_slope(self) -> float:
        """The least l1 under which all weights are 0."""
        whole = self._whole
        return float(centred_slopes(whole, whole.evaluate(whole.start()))[0].abs().max())

    def _scored(self, solutions: list[Solution]) -> ScoredRows:
        head, (features, task, _) = self._request.head, self._rows
        scorers = [partial(affine, weight=one.weight, bias=one.bias.to(one.weight)) for one in solutions]
        scoring = Scoring(head, features, scorers[0], block_rows(head), task.weight.device, (len(task),))
        return ScoredRows(scoring, task, list(zip(scorers, self._held, strict=True)))

    def _row_losses(self, scored: Scored) -> RowLosses:
        predictor, (_, task, groups) = self._request.head.predictor(Calibration()), self._rows
        losses, weight = task.weight.new_zeros(2, len(task), dtype=torch.float64)
        for block in scored:
            own = predictor.log_losses(block.scores, block.target).clamp(max=LARGEST_LOG_LOSS)
            own = own.masked_fill(is_unseen(predictor, block), 0)  # the same under every penalty
            losses[block.rows], weight[block.rows] = block.row_totals(own), block.weight.double()
        return RowLosses(losses, weight, groups, self._request.ranks)


def variance_of_small_axes(objective: Objective) -> float:
    """The lower quartile of the variances along the principal axes of a few rows, which any width can afford."""
    reader = objective.reader
    sample = reader.read(reader.sample_rows(_SPECTRUM_ROWS))
    whole_variance = reader.moments.variance
    if reader.features.sparse:
        used = sample.col_indices().unique()
        used = used[:: 1 + len(used) * _SPECTRUM_ROWS // _SPECTRUM_ENTRIES]
        sample, whole_variance = select_columns(sample, used).to_dense(), whole_variance[used]
    centred = (sample - sample.mean(0)).double().nan_to_num_(0, 0, 0)
    # So few rows often miss the larger values of a column that is nearly always zero.
    is_rare = (sample == 0).double().mean(0) > _NEARLY_ALWAYS
    shortfall = (whole_variance / centred.square().mean(0)).nan_to_num_(1, 1).clamp_(min=1)
    centred *= shortfall.sqrt_().where(is_rare, 1)
    gram = centred @ centred.T if len(centred) < centred.shape[1] else centred.T @ centred
    own = math.inf
    if gram.any() and gram.isfinite().all():
        variances = torch.linalg.eigvalsh(gram) / len(sample)
        own = float(variances[variances > _RESOLVED * variances[-1]].quantile(0.25))
    return min(objective.ranks.gather(own))


def principal_axes(objective: Objective) -> Tensor:
    """(D, axes), of length 1. Sparse features, and those that are wide for their rows, have none."""
    reader, width = objective.reader, objective.width
    centre, variance = reader.moments
    if reader.features.sparse or width > _MOST_AXES or objective.rows < _ROWS_PER_COLUMN * width:
        return variance.new_zeros(width, 0)
    scale = variance.rsqrt().nan_to_num_(posinf=0)
    sample = reader.read(reader.sample_rows(max(_FEWEST_ROWS, _ROWS_PER_COLUMN * width)))
    standardised = ((sample - centre) * scale).nan_to_num_(0).clamp_(-_OUTLIER_DEVIATIONS, _OUTLIER_DEVIATIONS)
    correlations = standardised.T @ standardised / objective.ranks.total(len(sample))
    objective.ranks.sum(correlations)
    values, vectors = torch.linalg.eigh(correlations)
    axes = vectors[:, values > _LEAST_EIGENVALUE] * scale[:, None]
    return axes / axes.norm(dim=0)


def is_held_back(objective: Objective, at: Tensor, axes: Tensor, below: float) -> bool:
    """Whether a direction whose curvature is `below` so much has a steeper slope than chance would give it.

    This is a score test. A row counts by its curvature, or by its squared residual if that is larger, so that a few
    rows with a rare value cannot pass it.
    """
    scores, centre = objective.num_scores, objective.reader.moments.centre
    slopes, curvature = at.new_zeros(2, scores, objective.width + axes.shape[1] + 1)
    loss = at.new_zeros(1)
    for block in objective.blocks:
        residuals = block.scores(at)
        second = objective.loss.curvature(residuals, block.target)
        terms = objective.loss.differentiate_(residuals, block.target, block.weight)
        weight = 1 if block.weight is None else block.weight
        if not objective.reader.features.sparse:
            centred = block.features - centre.to(at) * objective.has_bias
            block = replace(block, features=torch.cat([centred, product(centred, axes.T.to(at))], 1))
        block.add_weighted_rows(slopes, residuals)
        block.add_weighted_squares(curvature[:, :-1], torch.maximum(second * weight, residuals.square()))
        loss += (terms * weight).sum()
    objective.ranks.sum(slopes, curvature, loss)
    statistics = (slopes.square() / curvature).nan_to_num_(0, 0).where(curvature < below * objective.rows, 0)
    by_chance = scores + 6 * math.sqrt(2 * scores) + 20  # far out in a chi-squared distribution
    return bool(statistics.sum(0).max() > max(by_chance, 2 * _HELD_BACK_GAIN * float(loss)))
