"""Move a trained head to other class frequencies by Bayes' rule, and estimate those from unlabelled rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from manyheads._utils.devices import as_float64, float64_device
from manyheads._utils.matrix import as_tensor, at_least_float32
from manyheads.errors import ConvergenceWarning, InputError, warn
from manyheads.heads.base import Head
from manyheads.heads.fitted import is_unfittable
from manyheads.heads.linear import first_parameter
from manyheads.heads.scoring import budget_of

_SMALLEST_PRIOR = 1e-15
_MOST_ROUNDS = 5_000
_SETTLED = 1e-7  # the largest change of a prior in the last round


def set_priors(head: Any, priors: Any, *, trained_on: Any = None) -> None:
    """Make the head's probabilities those of a world in which the classes have other frequencies.

    Thresholds and a conformal cut-off are dropped, since they were fitted to other probabilities.

    Args:
        head: Any head, or a `Model`. It is changed in place.
        priors: (K,), shares or counts of the classes, in their order. For labels, the share of rows that have each.
        trained_on: (K,), the same for the training rows. `mh.fit` records them; give them after your own training.

    Examples:
        >>> head = mh.SoftmaxHead(16, 2)
        >>> mh.set_priors(head, [0.99, 0.01], trained_on=[0.5, 0.5])
    """
    head = head._own_head()
    new, old = _checked(head, priors, "priors"), _training_priors(head, trained_on)
    head.record_fitted(priors=old, prior_shift=_prior_shift(new, old, head.multilabel))


def estimate_priors(head: Any, features: Any, *, trained_on: Any = None) -> Tensor:
    """The class frequencies that make these unlabelled rows most likely, by expectation-maximisation (Saerens,
    Latinne and Decaestecker, 2002).

    Args:
        head: Any head, or a `Model`. Calibrate it first: the estimate is only as good as its probabilities.
        features: (..., D). For a model, raw rows.
        trained_on: As in `set_priors`.

    Returns:
        (K,), ready for `set_priors`.

    Examples:
        >>> head, features = mh.SoftmaxHead(1, 2), torch.randn(500, 1)
        >>> _ = mh.fit(head, features, features[:, 0] + torch.randn(500) > 0)
        >>> bool(mh.estimate_priors(head, features + 0.5)[1] > 0.6)
        True
    """
    scoring = head.scoring(features)
    head, rows = scoring.head, len(scoring.features)
    predictor, old = head.predictor(before="prior_shift"), _training_priors(head, trained_on)
    if not rows:
        raise InputError("features has no rows to estimate priors from.")

    def logits() -> Iterator[Tensor]:
        in_float64 = replace(scoring, block_rows=max(1, scoring.block_rows // 2))
        return (predictor.logits(as_float64(scores)) for _, scores in in_float64.blocks())

    fits = rows * head.num_classes * torch.float64.itemsize <= budget_of(head)
    kept, priors = list(logits()) if fits else None, old
    for _ in range(_MOST_ROUNDS):
        shift = _prior_shift(priors, old, head.multilabel)
        totals = sum((predictor.activation(block + shift).sum(0) for block in kept or logits()), torch.zeros_like(old))
        before, priors = priors, totals / rows
        if (priors - before).abs().max() < _SETTLED:
            break
    else:
        message = "the priors are still moving, because the head hardly tells some classes apart; treat them as rough."
        warn(ConvergenceWarning(message), stacklevel=2)
    like = first_parameter(head)
    return priors.to(at_least_float32(like.dtype)).to(like.device)


def _training_priors(head: Head, given: Any) -> Tensor:
    if given is not None:
        return _checked(head, given, "trained_on")
    if (priors := head.priors).isnan().any():
        raise InputError("this head does not know the class frequencies that it was trained on; give trained_on=.")
    return as_float64(priors)


def _checked(head: Head, values: Any, name: str) -> Tensor:
    priors = as_tensor(values, name).to(float64_device(first_parameter(head).device)).double()
    if priors.shape != (head.num_classes,):
        raise InputError(f"{name} has shape {tuple(priors.shape)}; give one number for each of {head.num_classes}.")
    if head.multilabel:
        valid, remedy = (priors >= 0) & (priors <= 1), "shares from 0 to 1"
    else:
        valid, remedy = (
            (priors >= 0) & priors.isfinite() & (priors.sum() > 0),
            "shares or counts that are not negative, and not all 0",
        )
    if not valid.all():
        raise InputError(f"{name} holds {float(priors[~valid][0])}; give {remedy}.")
    return priors if head.multilabel else priors / priors.sum()


def _prior_shift(new: Tensor, old: Tensor, multilabel: bool) -> Tensor:
    """What moves the logits from `old` priors to `new`. What training never saw cannot be moved."""
    if multilabel:
        shift = new.logit(_SMALLEST_PRIOR) - old.logit(_SMALLEST_PRIOR)
    else:
        shift = (new.clamp(min=_SMALLEST_PRIOR) / old).log()
    return shift.masked_fill(is_unfittable(old, multilabel), 0)
