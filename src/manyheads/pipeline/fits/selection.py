"""Which terms a table's model gets, and the penalty of each block of them.

The blocks are the plain columns, the curves, the codes, the pairs, and each text, image and vector. They are added one
after another, and a walk finds the penalty of each. Of all that it tried, the simplest wins that is within noise of the
best. A block that is scaled by s has the penalty l2/s², so one `fit` serves all. The scales end up in the weights.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from manyheads._utils.folds import NEVER_HELD_OUT, RowLosses
from manyheads._utils.matrix import Matrix, as_dense, scaled, side_by_side
from manyheads._utils.products import affine
from manyheads.heads import Head
from manyheads.heads.fitted import Calibration
from manyheads.heads.scored import Scored
from manyheads.losses.rules import one_hot
from manyheads.preprocessing.terms import Term
from manyheads.solver.fit import cross_validate
from manyheads.solver.problem import Parameters, Penalty

_STEP, _MOST_STEPS = 2, 6  # of a block's scale
_LEAST_GAIN, _SMALL_LOSS = 1e-3, 0.1  # a share of the log loss, which counts as at least so much
_NEGLIGIBLE = 1 / 64  # of its first scale, for a block that must stay although it has shown no gain


class Block(NamedTuple):
    terms: list[Term]
    features: list[Tensor]  # the same for all folds, or each fold's own
    scale: float = 1.0


@dataclass(frozen=True)
class Candidate:
    """Some blocks, with what the fit of each fold made of them."""

    blocks: dict[str, Block]
    penalty: Penalty
    losses: RowLosses
    held_out: list[Scored]
    weights: list[dict[str, Tensor]]  # of each block's features before they were scaled
    biases: list[Tensor]


class Selection:
    """`folds` has each row's. `options` are those of `fit`, and `head_for` makes a head of some width."""

    def __init__(
        self, target: Tensor, folds: Tensor, head_for: Callable[[int], Head], penalties: dict[str, Any], **options: Any
    ) -> None:
        self._target, self._head_for, self._penalties, self._options = target, head_for, penalties, options
        self._folds, self._names = folds, folds[folds >= 0].unique().tolist()
        self._walks = penalties == {"l2": "auto", "l1": 0}  # a penalty that the user gave is that of every feature

    def first(self, name: str, block: Block) -> Candidate:
        return self._judged({name: block}, None, self._penalties)

    def with_block(self, before: Candidate, name: str, block: Block, variance: float, is_optional: bool) -> Candidate:
        """The walk starts where the penalty expects so much `variance` of each weight."""
        if not self._walks:
            added = self._judged(before.blocks | {name: block}, before)
            if is_optional and not (added.losses.mean < _needed(before) and added.losses.are_better(before.losses)):
                return before
            is_searched = self._penalties != before.penalty._asdict() and all(
                len(one.features) == 1 for one in added.blocks.values()
            )
            return self._judged(added.blocks, None, self._penalties) if is_searched else added
        block = block._replace(scale=math.sqrt(variance * before.penalty.l2 * len(self._target)))
        tried = self._walk(self._judged(before.blocks | {name: block}, before), name, before.losses.mean)
        if is_optional and min(one.losses.mean for one in tried) > _needed(before):
            return before
        if not is_optional:
            before = replace(before, blocks=before.blocks | {name: block._replace(scale=block.scale * _NEGLIGIBLE)})
        return simplest([before, *tried])

    def rescaled(self, before: Candidate, name: str) -> Candidate:
        """The best penalty of a block changes with those that are added after it."""
        return simplest(self._walk(before, name, math.inf)) if self._walks else before

    def residuals(self, candidate: Candidate) -> list[Tensor]:
        """(N, K) for each fold: the weighted errors of its probabilities, and 0 in the rows that it holds out."""
        head, residuals = self._head_for(1), []
        options = {name: self._options[name] for name in ("sample_weight", "class_weight") if name in self._options}
        task = head.task(self._target.to(head.weight.device), (len(self._target),), **options)
        truth = as_dense(self._target).cpu()
        truth = (one_hot(truth, head.num_classes) if truth.ndim == 1 else truth).float()
        for place, (name, weights) in enumerate(zip(self._names, candidate.weights, strict=True)):
            features = (_of_fold(candidate.blocks[own], place) for own in weights)
            parts = (
                affine(one, weight.to("cpu", one.dtype), None)
                for one, weight in zip(features, weights.values(), strict=True)
            )
            probs = head.predictor(Calibration()).probabilities(sum(parts, candidate.biases[place].cpu().float()))
            weight = task.weight.cpu() * (self._folds != name)
            residuals.append(((truth - probs) * (truth >= 0) * weight[:, None]).float())
        return residuals

    def _walk(self, start: Candidate, name: str, loss_without: float) -> list[Candidate]:
        """Up or else down, while the loss falls. They are returned from the least scale to the largest."""
        tried = [start]
        for factor in (_STEP, 1 / _STEP) if start.losses.mean < loss_without else (1 / _STEP**2,):
            last = start
            for _ in range(_MOST_STEPS):
                block = last.blocks[name]
                tried.append(self._judged(last.blocks | {name: block._replace(scale=block.scale * factor)}, last))
                if tried[-1].losses.mean > min(_needed(last), loss_without):
                    break
                last = tried[-1]
            if last is not start:
                break
        return sorted(tried, key=lambda candidate: candidate.blocks[name].scale)

    def _judged(self, blocks: dict[str, Block], near: Candidate | None, search: Any = None) -> Candidate:
        """Under the penalties to `search`, or else under those of `near`."""
        is_alike = all(len(block.features) == 1 for block in blocks.values())
        penalties = search or cast(Candidate, near).penalty._asdict()
        trials, weights = [], []
        for places in [range(len(self._names))] if is_alike else [[place] for place in range(len(self._names))]:
            parts = {name: _of_fold(block, places[0]) for name, block in blocks.items()}
            features = side_by_side([scaled(part, blocks[name].scale) for name, part in parts.items()])
            folds = (
                self._folds if is_alike else self._folds.where(self._folds == self._names[places[0]], NEVER_HELD_OUT)
            )
            starts = [_start(near, place, blocks) for place in places] if near else []
            head = self._head_for(features.shape[1])
            trial = cross_validate(
                head, Matrix(features), self._target, starts, folds=folds, **penalties, **self._options
            )
            assert trial
            trials.append(trial)
            for solution in trial.solutions:
                own = zip(parts, solution.weight.split([part.shape[1] for part in parts.values()], 1), strict=True)
                weights.append({name: weight * blocks[name].scale for name, weight in own})
        sums: Any = {name: sum(getattr(trial.losses, name) for trial in trials) for name in ("losses", "weight")}
        held_out = [trial.search.held_out for trial in trials]
        biases = [solution.bias for trial in trials for solution in trial.solutions]
        return Candidate(blocks, trials[0].penalty, replace(trials[0].losses, **sums), held_out, weights, biases)


def simplest(candidates: Sequence[Candidate]) -> Candidate:
    """The first whose held-out loss is within noise of the least."""
    best = min(candidates, key=lambda candidate: candidate.losses.mean)
    return next(candidate for candidate in candidates if not best.losses.are_better(candidate.losses))


def _needed(candidate: Candidate) -> float:
    """The loss below which a gain is worth a further fit, or further features."""
    return candidate.losses.mean - _LEAST_GAIN * max(candidate.losses.mean, _SMALL_LOSS)


def _of_fold(block: Block, place: int) -> Tensor:
    return block.features[place % len(block.features)]


def _start(near: Candidate, place: int, blocks: dict[str, Block]) -> Parameters:
    weights, bias = near.weights[place], near.biases[place]
    parts = [
        weights[name] / block.scale
        if name in weights
        else bias.new_zeros(len(bias), _of_fold(block, place).shape[1]).float()
        for name, block in blocks.items()
    ]
    return Parameters(torch.cat(parts, 1), bias)
