"""Thresholds that meet a demand on held-out rows: one class's precision or recall, or an accuracy of the answers."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from manyheads.errors import DataWarning, InputError, warn
from manyheads.heads.predictor import Predictor
from manyheads.heads.scored import Scored, ScoredBlock
from manyheads.metrics.intervals import share_interval
from manyheads.metrics.ranking import ThresholdCurve

_FEWEST_ROWS = 10  # above a cut. Fewer can all be right by luck.
_TOLERATED_SHORTFALL = 0.05
_ROUNDING = 1e-12


class Evidence(NamedTuple):
    """The same rows under one or two fits, and a demand must hold under each. The first did not see them. The second is
    the refit that is kept: rows that are alike get one score from it, and all fall on one side of a cut."""

    scorings: list[Scored]
    weight: Tensor | None  # of all rows, without class weights


class _Candidates(NamedTuple):
    """Of each cut, from the highest down, with the worst that any scoring gives."""

    cut: Tensor
    rows: Tensor
    precision: Tensor
    recall: Tensor
    lowest_probability: float
    has_both_outcomes: bool


def threshold_for_precision(predictor: Predictor, held_out: Evidence, positive: int, demand: float) -> float:
    """The cut that finds the most positive rows at that precision."""
    candidates = _of_a_class(predictor, held_out, positive)
    meets = _meets(candidates, demand, "min_precision")
    place = int((meets & (candidates.recall == candidates.recall[meets].max())).nonzero()[0])
    _warn_if_loose(demand, int(candidates.rows[place]), "min_precision")
    return float(candidates.cut[place])


def threshold_for_recall(predictor: Predictor, held_out: Evidence, positive: int, demand: float) -> float:
    """The highest cut that finds that share of the positive rows."""
    candidates = _of_a_class(predictor, held_out, positive)
    _warn_if_loose(demand, sum(int((block.target == positive).sum()) for block in held_out.scorings[0]), "min_recall")
    return max(candidates.cut[candidates.recall >= demand - _ROUNDING].tolist(), default=0.0)


def confidence_for_accuracy(predictor: Predictor, held_out: Evidence, demand: float) -> float:
    """The least confidence from which on the predictions are that accurate; no less than any that was seen."""

    def outcomes(block: ScoredBlock) -> tuple[Tensor, Tensor]:
        predicted, target = predictor.decide(block.scores), block.target
        is_right = (
            predicted == target if predicted.ndim == 1 else ((predicted == (target > 0.5)) | (target < 0)).all(-1)
        )
        return predictor.confidence(block.scores), is_right

    candidates = _candidates(held_out, outcomes)
    place = int(_meets(candidates, demand, "min_accuracy").nonzero()[-1])
    _warn_if_loose(demand, int(candidates.rows[place]), "min_accuracy")
    return max(float(candidates.cut[place]), candidates.lowest_probability)


def _of_a_class(predictor: Predictor, held_out: Evidence, positive: int) -> _Candidates:
    def outcomes(block: ScoredBlock) -> tuple[Tensor, Tensor]:
        return predictor.probabilities(block.scores)[:, positive], block.target == positive

    candidates = _candidates(held_out, outcomes)
    if not candidates.has_both_outcomes:
        raise InputError(
            "the held-out rows lack one of the two classes, so no threshold can be chosen. Give threshold=."
        )
    return candidates


def _candidates(held_out: Evidence, outcomes: Callable[[ScoredBlock], tuple[Tensor, Tensor]]) -> _Candidates:
    """A cut lies halfway between two neighbouring probabilities."""
    rankings = []
    for scored in held_out.scorings:
        blocks = [(block.rows, *outcomes(block)) for block in scored]
        rows, probs, is_hit = (torch.cat(parts).cpu() for parts in zip(*blocks, strict=True))
        weight = torch.ones_like(probs) if held_out.weight is None else held_out.weight[rows]
        rankings.append(ThresholdCurve.of(probs.double(), is_hit, weight))
    probs = torch.cat([one.probability for one in rankings]).unique().flip(0)
    cuts, figures = (probs + torch.cat([probs[1:], probs.new_zeros(1)])) / 2, []
    for one in rankings:
        taken = torch.searchsorted(-one.probability, -probs, right=True)
        figures.append(torch.nn.functional.pad(torch.stack([one.rows, one.precision, one.recall]), (1, 0))[:, taken])
    rows, precision, recall = torch.stack(figures).amin(0)
    return _Candidates(cuts, rows.long(), precision, recall, float(probs[-1]), rankings[0].has_both_outcomes)


def _meets(candidates: _Candidates, demand: float, key: str) -> Tensor:
    rows, reached = candidates.rows, candidates.precision.masked_fill(candidates.rows < _FEWEST_ROWS, -1)
    if reached.max() < 0:
        raise InputError(f"{key} needs {_FEWEST_ROWS} held-out rows, and there are {rows[-1]}. Give more rows.")
    if not (meets := reached >= demand - _ROUNDING).any():
        best = int((reached == reached.max()).nonzero()[-1])
        raise InputError(
            f"{key}={demand} cannot be met. The best is {math.floor(1000 * reached[best]) / 1000}, on "
            f"{rows[best]:,} of the {rows[-1]:,} held-out rows. Ask for no more than that."
        )
    return meets


def _warn_if_loose(demand: float, rows: int, key: str) -> None:
    least, _ = share_interval(demand, rows)
    if least < demand - _TOLERATED_SHORTFALL:
        message = f"{key}={demand} rests on {rows:,} held-out rows, so new rows may give as little as {least:.2f}."
        warn(DataWarning(message), stacklevel=2)
