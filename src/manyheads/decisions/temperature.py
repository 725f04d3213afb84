"""Temperature scaling: one number that makes a head as confident as it is right."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from manyheads._utils.folds import RowLosses
from manyheads.heads.base import Head
from manyheads.heads.predictor import Predictor
from manyheads.heads.scored import Scored, ScoredBlock, count_scored, for_each_row, held_out_rows, is_pinned, is_unseen
from manyheads.losses.rules import one_hot

_LOG_RANGE = 6.0  # on either side of the temperature that brings the scores to a size of 1
_HOTTEST_WITH_PINS = math.exp(6)  # at which a pinned class still has no probability to speak of
_FLOAT64_SCORES = 2**26  # the loss is flat near its minimum, so it gets float64 unless that would be slow
_TOLERANCE = {torch.float64: 1e-5, torch.float32: 1e-3}  # of log T; any closer, float32 shows only its rounding
# Errors are few below this many, and this share of the rows.
_FEW_ERRORS, _FEW_ERRORS_SHARE = 5, 0.2
# Weights that were fitted by log loss are roughly calibrated: log T has Student's distribution of this scale.
_PRIOR_SCALE, _PRIOR_DEGREES = 0.2, 3


def calibrate(head: Any, features: Any, target: Any, *, sample_weight: Any = None) -> float:
    """Set `head.temperature` to the one with the least log loss on these held-out rows.

    New priors, thresholds and a conformal cut-off are dropped, since they were fitted to other probabilities.

    Args:
        head: Any head, or a `Model`. It is changed in place.
        features: (..., D), of rows that the weights were not fitted on. For a model, raw rows.
        target: As in `head.loss`. For a model, the labels, or the name of their column.
        sample_weight: (...), one weight for each row.

    Returns:
        The temperature.

    Examples:
        >>> head, features = mh.SoftmaxHead(16, 5), torch.randn(200, 16)
        >>> mh.calibrate(head, features, torch.randint(5, (200,))) > 1  # these weights know nothing
        True
    """
    scoring = head.scoring(features, target)
    return calibrate_scored(scoring.head, held_out_rows(scoring, sample_weight=sample_weight))


def calibrate_scored(head: Head, held_out: Scored, needs_evidence: bool = False, groups: Tensor | None = None) -> float:
    """If it `needs_evidence`, as for weights that were just fitted, the temperature leaves 1 only as far as the rows
    insist, and only for a gain that exceeds its noise."""
    rows, raw = count_scored(held_out), head.predictor(before="temperature")
    weight_of_a_row = sum(float(block.weight.sum()) for block in held_out) / rows
    smoothing = _smoothing(sum(_count_errors(raw, block) for block in held_out), rows)
    dtype = torch.float64 if rows * head.out_features < _FLOAT64_SCORES else torch.float32

    @cache
    def loss(log_temperature: float, smoothing: float) -> float:
        total = sum(_log_loss(raw, block, math.exp(log_temperature), smoothing, dtype) for block in held_out)
        return total / weight_of_a_row + (_prior_loss(log_temperature) if needs_evidence else 0)

    best = _minimise(lambda candidate: loss(candidate, smoothing), *_log_range(held_out), _TOLERANCE[dtype])
    # Smoothing alone is no reason to soften a head that these rows show to be too timid.
    if smoothing and abs(best) < _LOG_RANGE and loss(0.0, 0.0) <= loss(best, 0.0):
        best = 0.0
    if needs_evidence:
        tempered, plain = (_row_losses(raw, held_out, temperature, groups) for temperature in (math.exp(best), 1.0))
        best = best if tempered.are_better(plain) else 0.0
    head.record_fitted(temperature=math.exp(best))
    return float(head.temperature)


def at_predicted_shares(head: Head, held_out: Scored) -> Scored:
    """The rows of a later period, weighted so that each class is as common as the head expects. A class that is merely
    rarer for a while would otherwise pass for a want of confidence."""
    raw, blocks = head.predictor(before="temperature"), list(held_out)
    truths = [one.target if head.multilabel else one_hot(one.target, head.num_classes).float() for one in blocks]
    expected = sum(block.weight.double() @ raw.probabilities(block.scores).double() for block in blocks)
    found = sum(block.weight.double() @ truth.clamp(0, 1).double() for block, truth in zip(blocks, truths, strict=True))
    ratios = torch.div(expected, found).nan_to_num(1, 1).float()
    if head.multilabel:
        return [
            block._replace(pos_weight=ratios * (1 if block.pos_weight is None else block.pos_weight))
            for block in blocks
        ]
    return [block._replace(weight=block.weight * ratios[block.target]) for block in blocks]


def _row_losses(raw: Predictor, held_out: Scored, temperature: float, groups: Tensor | None) -> RowLosses:
    tempered = raw.head.predictor(raw.calibration._replace(temperature=temperature))

    def read(block: ScoredBlock) -> tuple[Tensor, ...]:
        losses = tempered.log_losses(block.scores, block.target).masked_fill(is_unseen(raw, block), 0)
        return block.rows.cpu(), block.row_totals(losses).cpu(), block.weight.double().cpu()

    rows, losses, weight = for_each_row(held_out, read)
    return RowLosses(losses, weight, None if groups is None else groups[rows])


def _smoothing(errors: int, rows: int) -> float:
    """The share of each row that goes to the answer that came second.

    Rows that are all right would send the temperature to 0, and a few errors hold it hardly better. By Laplace's rule
    of succession, one more row in n + 2 is wrong. That allowance fades as real errors take its place.
    """
    return max(0, 1 - errors / min(_FEW_ERRORS, _FEW_ERRORS_SHARE * rows)) / (rows + 2)


def _prior_loss(log_temperature: float) -> float:
    return (_PRIOR_DEGREES + 1) / 2 * math.log1p((log_temperature / _PRIOR_SCALE) ** 2 / _PRIOR_DEGREES)


def _log_range(held_out: Scored) -> tuple[float, float]:
    """The least and the largest log temperature to try. They follow the size of the scores."""
    scores = next(iter(held_out)).scores
    pinned = is_pinned(scores)
    free = scores[:, ~pinned]
    sizes = (free - free.median()).abs()
    middle = math.log(float(sizes[sizes > 0].median())) if sizes.any() else 0.0
    lowest, highest = middle - _LOG_RANGE, middle + _LOG_RANGE
    return lowest, max(lowest + 2, min(highest, math.log(_HOTTEST_WITH_PINS))) if pinned.any() else highest


def _minimise(loss: Callable[[float], float], lowest: float, highest: float, tolerance: float) -> float:
    """Walk downhill from mild scores until the loss turns, then close in by Brent's method. Far out, coupled
    probabilities level off, and a search of the whole range could stray onto that plateau."""
    from scipy.optimize import minimize_scalar

    here = min(lowest + _LOG_RANGE + 1, highest - 1)
    level = loss(here)
    for stride in (1.0, -1.0):
        while lowest + 0.5 < here + stride < highest - 0.5 and (onward := loss(here + stride)) < level:
            here, level = here + stride, onward
    found = minimize_scalar(loss, bounds=(here - 1, here + 1), method="bounded", options={"xatol": tolerance})
    return float(found.x)


def _log_loss(raw: Predictor, block: ScoredBlock, temperature: float, smoothing: float, dtype: torch.dtype) -> float:
    scores, tempered = block.scores.to(dtype), raw.head.predictor(raw.calibration._replace(temperature=temperature))
    losses = tempered.log_losses(scores, block.target).masked_fill(is_unseen(raw, block), 0)
    if smoothing:
        runner_up = _runner_up(raw, block)
        unseen = is_unseen(raw, block._replace(target=runner_up))
        losses = losses.lerp(tempered.log_losses(scores, runner_up).masked_fill(unseen, 0), smoothing)
    return float(block.total(losses))


def _count_errors(raw: Predictor, block: ScoredBlock) -> int:
    if block.target.is_floating_point() and ((block.target > 0) & (block.target < 1)).any():
        return len(block.rows)  # a soft target asks for no certainty
    own = raw.log_losses(block.scores, block.target)
    second = raw.log_losses(block.scores, _runner_up(raw, block))
    return int(((own > second) & ~is_unseen(raw, block)).sum())


def _runner_up(raw: Predictor, block: ScoredBlock) -> Tensor:
    """The likeliest answer other than the target, in the form of a target."""
    if raw.head.multilabel:
        return torch.where(block.target < 0, block.target, 1 - block.target)
    classes = block.target if block.target.ndim == 1 else block.target.argmax(-1)
    return raw.logits(block.scores).scatter(-1, classes[:, None], -math.inf).argmax(-1)
