"""Temperature scaling: one number that makes a head as confident as it is right."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from manyheads.heads.base import PINNED_SCORE, Head
from manyheads.scored import Scored, ScoredBlock, score_rows

_LOG_BOUNDS = (-7.0, 6.0)  # at the upper one, a pinned class still has no probability to speak of


def calibrate(head: Head, features: Any, target: Any, *, sample_weight: Any = None) -> float:
    """Set `head.temperature` to the one with the least log loss on these held-out rows, and return it."""
    return calibrate_scored(head, score_rows(head, features, target, sample_weight=sample_weight))


def calibrate_scored(head: Head, held_out: Scored) -> float:
    head.prior_shift.zero_()
    rows = sum(len(block.rows) for block in held_out)
    # Rows that are all right would send the temperature to 0. By Laplace's rule of succession the next one is
    # wrong with chance 1/(n + 2), so that share of each row goes to the answer that came second.
    doubt = 1 / (rows + 2) if all(_all_right(head, block) for block in held_out) else 0.0

    # The loss is flat near its minimum, so it gets float64 unless there are so many scores that it would be slow.
    dtype = torch.float64 if rows * head.num_scores < 2**26 else torch.float32

    @cache
    def loss(log_temperature: float, doubt: float) -> float:
        return sum(_log_loss(head, block, math.exp(log_temperature), doubt, dtype) for block in held_out)

    candidates = (math.log(head.temperature), _minimise(lambda candidate: loss(candidate, doubt)))
    head.temperature.fill_(math.exp(min(candidates, key=lambda candidate: loss(candidate, 0.0))))
    head.forget_decisions()
    return float(head.temperature)


def _minimise(loss: Callable[[float], float]) -> float:
    """Walk downhill from a temperature of 1 until the loss turns, then close in by Brent's method. Far from 1,
    coupled probabilities level off, and a search of the whole range could stray onto that plateau."""
    from scipy.optimize import minimize_scalar

    here, level = 0.0, loss(0.0)
    for stride in (1.0, -1.0):
        while _LOG_BOUNDS[0] < here + stride < _LOG_BOUNDS[1] and (onward := loss(here + stride)) < level:
            here, level = here + stride, onward
    return float(minimize_scalar(loss, bounds=(here - 1, here + 1), method="bounded", options={"xatol": 1e-5}).x)


def _log_loss(head: Head, block: ScoredBlock, temperature: float, doubt: float, dtype: torch.dtype) -> float:
    scores = block.scores.to(dtype)
    losses = head.log_losses(scores, block.truth, temperature).masked_fill(_hopeless(head, block), 0)
    if doubt:
        second = head.log_losses(scores, _second_answer(head, block), temperature)
        losses = losses.lerp(second.masked_fill(second * temperature > PINNED_SCORE / 2, 0), doubt)
    return float(block.total(losses))


def _hopeless(head: Head, block: ScoredBlock) -> Tensor:
    """Where the truth is a class that training never saw. Its pinned score says nothing about confidence."""
    if not (block.scores[:1].abs() == PINNED_SCORE).any():  # a pinned score is the same in every row
        return block.scores.new_zeros((), dtype=torch.bool)
    return head.log_losses(block.scores, block.truth, 1.0) > PINNED_SCORE / 2


def _second_answer(head: Head, block: ScoredBlock) -> Tensor:
    if head.multilabel:
        return torch.where(block.truth < 0, block.truth, 1 - block.truth)
    truth = block.truth if block.truth.ndim == 1 else block.truth.argmax(-1)
    return head.log_probabilities(block.scores, 1.0).scatter(-1, truth[:, None], -math.inf).argmax(-1)


def _all_right(head: Head, block: ScoredBlock) -> bool:
    if block.truth.is_floating_point() and ((block.truth > 0) & (block.truth < 1)).any():
        return False  # a soft target asks for no certainty
    own, second = (head.log_losses(block.scores, answer, 1.0) for answer in (block.truth, _second_answer(head, block)))
    return bool(((own <= second) | _hopeless(head, block)).all())
