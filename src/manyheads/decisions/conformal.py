"""Split conformal prediction: sets of classes that hold the true one with a promised frequency."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from manyheads.errors import InputError, listed
from manyheads.heads.base import Head
from manyheads.heads.fitted import check_applies
from manyheads.heads.scored import Scored, for_each_row, held_out_rows

# A row that ties with the cut-off must stay in although another batch size rounds its score another way.
_ROUNDING = 1e-5


def conformalize(head: Any, features: Any, target: Any, *, coverage: float = 0.9, per_class: bool = False) -> None:
    """Set the cut-off for `head.predict_set` from rows that fitting and calibration have never seen.

    A new row from the same source then has its class in its set with probability `coverage` or more. With
    `per_class`, that holds for the rows of each class.

    Args:
        head: A head that picks one class, or a `Model` with one. It is changed in place.
        features: (..., D). For a model, raw rows.
        target: Class indices (...). For a model, the labels, or the name of their column.
        coverage: Above 0 and below 1. Coverage 0.9 needs 9 rows, and 0.99 needs 99.
        per_class: Whether each class gets a cut-off of its own.

    Examples:
        >>> head, features = mh.SoftmaxHead(16, 5), torch.randn(200, 16)
        >>> mh.conformalize(head, features, torch.randint(5, (200,)), coverage=0.9)
        >>> head.predict_set(features[:3]).shape
        torch.Size([3, 5])
    """
    scoring = head.scoring(features, target)
    check_applies(scoring.head, "cutoffs")
    conformalize_scored(scoring.head, held_out_rows(scoring), coverage, per_class)


def conformalize_scored(head: Head, held_out: Scored, coverage: float, per_class: bool) -> None:
    predictor = head.predictor(before="cutoffs")
    if next(iter(held_out)).target.ndim != 1:
        raise InputError("conformalize needs each row's true class; give indices, not probabilities.")
    classes, losses = for_each_row(held_out, lambda one: (one.target, predictor.log_losses(one.scores, one.target)))
    check_enough_rows(classes, range(head.num_classes), coverage, per_class)
    log_probs = -losses[:, 0]
    groups = log_probs[classes.argsort()].split(classes.bincount().tolist()) if per_class else [log_probs]
    cutoffs = torch.stack([group.sort().values[_rank(len(group), coverage) - 1] for group in groups])
    head.record_fitted(cutoffs=cutoffs * (1 + _ROUNDING))


def check_enough_rows(classes: Tensor, names: Sequence[Any], coverage: float, per_class: bool) -> None:
    needed = rows_needed(coverage)
    if not per_class and len(classes) < needed:
        raise InputError(
            f"coverage {coverage} needs at least {needed} held-out rows, and there are {len(classes)}. "
            "Give more rows or ask for less coverage."
        )
    short = (classes.bincount(minlength=len(names)) < needed).nonzero()[:, 0].tolist()
    if per_class and short:
        raise InputError(
            f"coverage {coverage} for each class needs at least {needed} held-out rows of each, and these have fewer: "
            f"{listed([names[index] for index in short])}. Give more rows, or ask for less or for overall coverage."
        )


def rows_needed(coverage: float) -> int:
    return math.ceil(1 / _miss_rate(coverage)) - 1


def _rank(rows: int, coverage: float) -> int:
    """A new row's score falls below the k-th smallest of n with probability k/(n + 1)."""
    return math.floor((rows + 1) * _miss_rate(coverage))


def _miss_rate(coverage: float) -> Fraction:
    if isinstance(coverage, str) or not 0 < coverage < 1:
        raise InputError(f"coverage is {coverage!r}; give a share above 0 and below 1, such as 0.9.")
    return 1 - Fraction(float(coverage)).limit_denominator(10**9)  # in floats, 1 − 0.9 is less than 0.1
