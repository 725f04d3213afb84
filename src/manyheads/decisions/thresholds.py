"""Thresholds from held-out rows: each label's for the best F1, and those that meet a precision, recall or accuracy."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from manyheads._utils.folds import group_sums
from manyheads._utils.matrix import rows_within, slices
from manyheads.errors import DataWarning, InputError, warn
from manyheads.heads.base import Head
from manyheads.heads.fitted import check_applies
from manyheads.heads.predictor import Predictor
from manyheads.heads.scored import Scored, ScoredBlock, count_scored, for_each_row, held_out_rows, row_indices
from manyheads.metrics.ranking import ThresholdCurve, share_interval

FEWEST_POSITIVES = 10
_MOST_ENTRIES, _TERMS = 2**23, 5
_CHANCE_DEVIATIONS = 2  # since one of many labels will seem learnt by chance
_FEWEST_ROWS = 10  # above a cut. Fewer can all be right by luck.
_TOLERATED_SHORTFALL = 0.05
_ROUNDING = 1e-12


def tune_thresholds(
    head: Any, features: Any, target: Any, *, min_positives: int = FEWEST_POSITIVES, sample_weight: Any = None
) -> Tensor:
    """Set `head.thresholds` to each label's best F1 cut on these held-out rows, and return them.

    Labels with fewer than `min_positives` positive rows share one cut: the best for those labels together or, if
    even together they have too few, for all labels together.

    Args:
        head: A multi-label head, or a `Model` with one. It is changed in place.
        features: (..., D). For a model, raw rows.
        target: Labels (..., K), or `LabelIndices`. For a model, also lists of names, or the name of their column.
        min_positives: The fewest positive rows on which a label gets a cut of its own.
        sample_weight: (...), one weight for each row.

    Returns:
        The thresholds, (K,).

    Examples:
        >>> head, features = mh.MultiLabelHead(16, 3), torch.randn(200, 16)
        >>> mh.tune_thresholds(head, features, features[:, :3] > 1).shape
        torch.Size([3])
    """
    scoring = head.scoring(features, target)
    check_applies(scoring.head, "thresholds")
    return tune_thresholds_scored(scoring.head, held_out_rows(scoring, sample_weight=sample_weight), min_positives)


def tune_thresholds_scored(
    head: Head,
    held_out: Scored,
    min_positives: int = FEWEST_POSITIVES,
    needs_evidence: bool = False,
    groups: Tensor | None = None,
) -> Tensor:
    """If it `needs_evidence`, a label keeps 0.5 unless the rows show that it is learnt, and that its cut gains."""
    predictor = head.predictor(before="thresholds")
    thresholds = next(iter(held_out)).scores.new_empty(head.num_classes)
    positives = reduce(torch.add, ((block.target > 0.5).sum(0) for block in held_out))
    rare = positives < max(1, min_positives)
    pooled = rare if positives[rare].sum() >= max(1, min_positives) else torch.ones_like(rare)
    rows = count_scored(held_out)
    pool, pool_positives = thresholds.new_empty(3, 0), thresholds.new_zeros(1)
    for labels in slices(head.num_classes, rows_within(_MOST_ENTRIES, rows)):
        entries = _entries(predictor, held_out, labels).to(thresholds.dtype)
        thresholds[labels] = _best_cuts(entries, entries[1].sum(-1))
        if rare.any():
            pool = torch.cat([pool, entries[:, pooled[labels]].flatten(1)], 1)
            pool_positives += entries[1, pooled[labels]].sum()
            if pool.shape[1] > _MOST_ENTRIES:  # no cut worth having lies below so many
                pool = pool[:, pool[0].topk(_MOST_ENTRIES, sorted=False).indices]
    if rare.any():
        thresholds[rare] = _best_cuts(pool[:, None], pool_positives) if pool_positives else 0.5
    if needs_evidence:
        groups = None if groups is None else groups[row_indices(held_out)]
        thresholds = thresholds.where(_are_carried(predictor, held_out, thresholds, rare, groups), 0.5)
    head.record_fitted(thresholds=thresholds)
    return head.thresholds.clone()


def _are_carried(predictor: Predictor, held_out: Scored, cuts: Tensor, rare: Tensor, groups: Tensor | None) -> Tensor:
    """(K,) booleans. F1 alone is no evidence: for a label of mere noise, it is best to say yes to every row. The rare
    labels share their cut, and so their evidence."""
    carried, rows = torch.zeros_like(rare), count_scored(held_out)
    pooled = cuts.new_zeros(_TERMS, 1, rows, dtype=torch.float64)
    for labels in slices(len(cuts), rows_within(_MOST_ENTRIES // _TERMS, rows)):
        probs, positive, weight = _entries(predictor, held_out, labels).double()
        share = (positive.sum(1) / weight.sum(1)).nan_to_num(0)[:, None]
        losses = [-torch.where(positive > 0, one, 1 - one).clamp(min=1e-15).log() * weight for one in (share, probs)]
        said = [probs > cut for cut in (cuts[labels, None], 0.5)]
        f1_terms = [term for yes in said for term in (2 * positive * yes, positive + weight * yes)]
        terms = torch.stack([losses[0] - losses[1], *f1_terms])
        carried[labels] = _gains_exceed_noise(terms, groups)
        pooled += terms[:, rare[labels]].sum(1, keepdim=True)
    return carried.where(~rare, _gains_exceed_noise(pooled, groups))


def _gains_exceed_noise(terms: Tensor, groups: Tensor | None) -> Tensor:
    """For each label and row, `terms` has the gain in log loss over the label's frequency, and then the numerator and
    the denominator of F1, under the new cut and under the old."""
    gains, totals = terms[0], terms.sum(-1, keepdim=True)
    is_learnt = gains.sum(1) > _CHANCE_DEVIATIONS * group_sums(gains - gains.mean(1, keepdim=True), groups).norm(dim=1)
    f1 = (totals[1::2] / totals[2::2]).nan_to_num(0)
    new, old = ((terms[1::2] - f1 * terms[2::2]) / totals[2::2]).nan_to_num(0)  # each row's influence on it
    return is_learnt & ((f1[0] - f1[1])[:, 0] > group_sums(new - old, groups).norm(dim=1))


def _entries(predictor: Predictor, held_out: Scored, labels: slice) -> Tensor:
    """(3, labels, rows): the probability, the weight as a positive, and the weight as a prediction."""

    def read(block: ScoredBlock) -> tuple[Tensor, ...]:
        target, weight = block.target[:, labels], block.weight[:, None]
        probs = predictor.probabilities(block.scores)[:, labels]
        return probs, weight.where(target > 0.5, 0), weight.where(target >= 0, 0)

    return torch.stack([part.T for part in for_each_row(held_out, read)])


def _best_cuts(entries: Tensor, positives: Tensor) -> Tensor:
    """F1 is 2·true_positives / (predicted + positives). Sorting gives it for every cut at once."""
    probs, order = entries[0].sort(descending=True)
    true_positives, predicted = (weights.gather(-1, order).double().cumsum(-1) for weights in entries[1:])
    below = torch.cat([probs[:, 1:], torch.zeros_like(probs[:, :1])], -1)
    f1 = (2 * true_positives / (predicted + positives[:, None])).nan_to_num(0).masked_fill(probs == below, -1)
    best = f1.argmax(-1, keepdim=True)
    last_in, first_out = probs.gather(-1, best)[:, 0], below.gather(-1, best)[:, 0]
    halfway = (last_in + first_out) / 2
    return torch.where(halfway < last_in, halfway, first_out)


class Evidence(NamedTuple):
    """The same rows under one or two fits, and a target must hold under each. The first did not see them. The second is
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


def threshold_for_precision(predictor: Predictor, held_out: Evidence, positive: int, wanted: float) -> float:
    """The cut that finds the most positive rows at that precision."""
    candidates = _of_a_class(predictor, held_out, positive)
    meets = _meets(candidates, wanted, "min_precision")
    place = int((meets & (candidates.recall == candidates.recall[meets].max())).nonzero()[0])
    _warn_if_loose(wanted, int(candidates.rows[place]), "min_precision")
    return float(candidates.cut[place])


def threshold_for_recall(predictor: Predictor, held_out: Evidence, positive: int, wanted: float) -> float:
    """The highest cut that finds that share of the positive rows."""
    candidates = _of_a_class(predictor, held_out, positive)
    _warn_if_loose(wanted, sum(int((block.target == positive).sum()) for block in held_out.scorings[0]), "min_recall")
    return max(candidates.cut[candidates.recall >= wanted - _ROUNDING].tolist(), default=0.0)


def confidence_for_accuracy(predictor: Predictor, held_out: Evidence, wanted: float) -> float:
    """The least confidence from which on the predictions are that accurate; no less than any that was seen."""

    def outcomes(block: ScoredBlock) -> tuple[Tensor, Tensor]:
        predicted, target = predictor.decide(block.scores), block.target
        is_right = (
            predicted == target if predicted.ndim == 1 else ((predicted == (target > 0.5)) | (target < 0)).all(-1)
        )
        return predictor.confidence(block.scores), is_right

    candidates = _candidates(held_out, outcomes)
    place = int(_meets(candidates, wanted, "min_accuracy").nonzero()[-1])
    _warn_if_loose(wanted, int(candidates.rows[place]), "min_accuracy")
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
        rows, probs, is_hit = map(Tensor.cpu, for_each_row(scored, lambda block: (block.rows, *outcomes(block))))
        weight = torch.ones_like(probs) if held_out.weight is None else held_out.weight[rows]
        rankings.append(ThresholdCurve.of(probs.double(), is_hit, weight))
    probs = torch.cat([one.probability for one in rankings]).unique().flip(0)
    cuts, figures = (probs + torch.cat([probs[1:], probs.new_zeros(1)])) / 2, []
    for one in rankings:
        taken = torch.searchsorted(-one.probability, -probs, right=True)
        figures.append(torch.nn.functional.pad(torch.stack([one.rows, one.precision, one.recall]), (1, 0))[:, taken])
    rows, precision, recall = torch.stack(figures).amin(0)
    return _Candidates(cuts, rows.long(), precision, recall, float(probs[-1]), rankings[0].has_both_outcomes)


def _meets(candidates: _Candidates, wanted: float, key: str) -> Tensor:
    rows, reached = candidates.rows, candidates.precision.masked_fill(candidates.rows < _FEWEST_ROWS, -1)
    if reached.max() < 0:
        raise InputError(f"{key} needs {_FEWEST_ROWS} held-out rows, and there are {rows[-1]}. Give more rows.")
    if not (meets := reached >= wanted - _ROUNDING).any():
        best = int((reached == reached.max()).nonzero()[-1])
        raise InputError(
            f"{key}={wanted} cannot be met. The best is {math.floor(1000 * reached[best]) / 1000}, on "
            f"{rows[best]:,} of the {rows[-1]:,} held-out rows. Ask for no more than that."
        )
    return meets


def _warn_if_loose(wanted: float, rows: int, key: str) -> None:
    least, _ = share_interval(wanted, rows)
    if least < wanted - _TOLERATED_SHORTFALL:
        message = f"{key}={wanted} rests on {rows:,} held-out rows, so new rows may give as little as {least:.2f}."
        warn(DataWarning(message), stacklevel=2)
