"""Move a trained head to other class frequencies by Bayes' rule, and estimate those from unlabelled rows."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from manyheads.errors import ConvergenceWarning, InputError
from manyheads.heads import Head
from manyheads.matrix import Matrix, as_tensor
from manyheads.memory import score_budget, slices

_TINY = 1e-15
_MOST_ROUNDS = 5_000


def set_priors(head: Head, priors: Any, *, trained_on: Any = None) -> None:
    """Make the head's probabilities those of a world in which the classes have frequencies `priors`, (K,).

    Counts will do for classes; for labels, give the share of rows that have each. `mh.fit` records the frequencies
    that it was trained on. For a head trained in your own loop, give them as `trained_on`.
    """
    new = _checked(head, priors, "priors")
    old = _training_priors(head, trained_on)
    head.priors.copy_(old)
    head.prior_shift.copy_(_shift(head, new, old))
    head.forget_decisions()


def estimate_priors(head: Head, features: Any, *, trained_on: Any = None) -> Tensor:
    """The class frequencies (K,) that make these unlabelled rows most likely, by expectation-maximisation (Saerens,
    Latinne and Decaestecker, 2002). The head is not changed. Calibrate it first: the estimate is only as good."""
    old = _training_priors(head, trained_on)
    matrix, device = Matrix.of(features), head.weight.device
    if not len(matrix):
        raise InputError("features has no rows to estimate priors from.")

    def evidence() -> Iterator[Tensor]:
        """Log-probabilities, or log-odds, at the training priors."""
        for run in slices(len(matrix), max(1, head.block_rows // 2)):
            log_probs = head.read(matrix.take(run), lambda scores: head.log_probabilities(scores.double()))
            yield (log_probs.exp_().logit_(_TINY) if head.multilabel else log_probs).sub_(head.prior_shift)

    fits = 8 * len(matrix) * head.num_classes <= score_budget(device, head.memory_budget)
    kept, priors = list(evidence()) if fits else None, old
    for _ in range(_MOST_ROUNDS):
        moved = (block + _shift(head, priors, old) for block in kept or evidence())
        totals = sum((block.sigmoid_() if head.multilabel else block.softmax(-1)).sum(0) for block in moved)
        before, priors = priors, torch.as_tensor(totals) / len(matrix)
        if (priors - before).abs().max() < 1e-7:
            break
    else:
        message = "the priors are still moving, because the head hardly tells some classes apart; treat them as rough."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return priors.to(head.priors.dtype)


def _shift(head: Head, new: Tensor, old: Tensor) -> Tensor:
    """log(new/old), or the same in odds for labels. What training never saw, or always saw, cannot be moved."""
    if head.multilabel:
        return (new.logit(_TINY) - old.logit(_TINY)).masked_fill((old == 0) | (old == 1), 0)
    return (new.clamp(min=_TINY) / old).log().masked_fill(old == 0, 0)


def _training_priors(head: Head, given: Any) -> Tensor:
    if given is not None:
        return _checked(head, given, "trained_on")
    if head.priors.isnan().any():
        raise InputError("this head does not know the class frequencies that it was trained on; give trained_on=.")
    return head.priors.double()


def _checked(head: Head, values: Any, name: str) -> Tensor:
    priors = as_tensor(values, name).to(head.priors.device, torch.float64)
    if priors.shape != (head.num_classes,):
        raise InputError(f"{name} has shape {tuple(priors.shape)}; give one number for each of {head.num_classes}.")
    valid = (priors >= 0) & (priors <= 1 if head.multilabel else priors.isfinite() & (priors.sum() > 0))
    if not valid.all():
        wanted = "shares from 0 to 1" if head.multilabel else "shares or counts that are not negative, and not all 0"
        raise InputError(f"{name} holds {float(priors[~valid][0])}; give {wanted}.")
    return priors if head.multilabel else priors / priors.sum()
