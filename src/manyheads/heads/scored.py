"""Rows together with their raw scores and their targets: what selection, calibration and evaluation read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from manyheads._utils.devices import float64_device
from manyheads._utils.matrix import Matrix, rows_within, upcast
from manyheads.errors import InputError
from manyheads.heads.base import Head
from manyheads.heads.fitted import PINNED_SCORE
from manyheads.heads.predictor import Predictor
from manyheads.heads.scoring import Scoring, budget_of, table_bytes
from manyheads.losses.rules import BinaryCrossEntropy
from manyheads.losses.targets import LossOptions
from manyheads.losses.tasks import LabelTask, Task

# One row's log loss is cut off here, at a probability of 2e-16, so that a single row cannot decide a mean.
LARGEST_LOG_LOSS = 36.0
_MOST_FEATURE_BYTES = 2**25
_REUSED_BYTES = 8 * 2**20  # the allocator reuses a table of this size, where a larger one is paged in afresh each time

Scorer = Callable[[Tensor], Tensor]


class ScoredBlock(NamedTuple):
    rows: Tensor
    scores: Tensor
    target: Tensor  # class indices (n,), class probabilities (n, K), or labels (n, K) that are negative if unknown
    weight: Tensor
    pos_weight: Tensor | None = None  # of each label

    @classmethod
    def of(cls, task: Task, rows: Tensor, scores: Tensor) -> "ScoredBlock":
        return cls(rows, upcast(scores).to(rows.device), task.dense_target(rows), task.weight[rows], label_weight(task))

    def total(self, log_losses: Tensor) -> Tensor:
        """Their sum in float64, weighted as the fit was."""
        return self.row_totals(log_losses) @ self.weight.double()

    def row_totals(self, log_losses: Tensor) -> Tensor:
        """(n,), in float64, with each label weighted as in the fit."""
        if self.pos_weight is not None:
            log_losses = log_losses * (1 + (self.pos_weight - 1) * self.target.clamp(min=0))
        return log_losses.sum(-1).double()


Scored = Iterable[ScoredBlock]  # and it can be gone through more than once


class ScoredRows:
    """Each part is some rows of the scoring's features, and the model that scores them. Scores are kept if they fit the
    head's budget, and are otherwise computed afresh, a block at a time, whenever they are needed. The blocks lie where
    there is float64."""

    def __init__(self, scoring: Scoring, task: Task, parts: Sequence[tuple[Scorer, Tensor]] | None = None) -> None:
        head, self._task = scoring.head, with_float64(task)
        weight = self._task.weight
        parts = [
            (scorer, rows.to(weight.device)) for scorer, rows in parts or [(scoring.score, torch.arange(len(task)))]
        ]
        self._parts = [(scorer, rows[weight[rows] > 0]) for scorer, rows in parts]
        most = min(scoring.block_rows, rows_within(_MOST_FEATURE_BYTES, 4 * scoring.features.row_entries))
        if scoring.device.type == "cpu":  # a block stays as large as the weights, which it has to read whole
            most = min(most, max(head.in_features, rows_within(_REUSED_BYTES, table_bytes(head, 1))))
        self._scoring = replace(scoring, block_rows=most, target=None)
        fits = len(self) * head.out_features * torch.float64.itemsize <= budget_of(head)
        self._kept = list(self._score()) if fits else None

    def __len__(self) -> int:
        return sum(len(rows) for _, rows in self._parts)

    def __iter__(self) -> Iterator[ScoredBlock]:
        return self._score() if self._kept is None else iter(self._kept)

    def apart_from_other_rows(self) -> Scored:
        """The same blocks, in a form that keeps no features alive but those that it must score again."""
        if self._kept is not None:
            return self._kept
        if len(self) < len(features := self._scoring.features):
            rows = torch.cat([rows for _, rows in self._parts]).to(features.table.device)
            places = rows.new_zeros(len(features)).index_copy_(0, rows, torch.arange(len(rows)).to(rows))
            self._scoring = replace(self._scoring, features=Matrix(features.take(rows), places))
        return self

    def _score(self) -> Iterator[ScoredBlock]:
        for scorer, rows in self._parts:
            if len(rows):
                for own, scores in replace(self._scoring, score=scorer).blocks(rows):
                    yield ScoredBlock.of(self._task, own, scores)


def count_scored(scored: Scored) -> int:
    return len(scored) if isinstance(scored, ScoredRows) else sum(len(block.rows) for block in scored)


def for_each_row(scored: Scored, read: Callable[[ScoredBlock], Sequence[Tensor]]) -> list[Tensor]:
    """The tensors (n, ...) that `read` gives for a block, for all rows. They are written into place, since small
    tensors that outlived their block would fragment the heap, at the cost of one block's scores for each."""
    wholes: list[Tensor] = []
    start = 0
    for parts in map(read, scored):
        wholes = wholes or [part.new_empty(count_scored(scored), *part.shape[1:]) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[start : start + len(part)] = part
        start += len(parts[0])
    return wholes


def row_indices(scored: Scored) -> Tensor:
    """On the CPU, in the order of the blocks."""
    return for_each_row(scored, lambda block: [block.rows.cpu()])[0]


def is_pinned(scores: Tensor) -> Tensor:
    """(M,): the scores that the solver has pinned, which are the same in every row."""
    return scores[0].abs() == PINNED_SCORE


def is_unseen(raw: Predictor, block: ScoredBlock) -> Tensor:
    """Where the target is a class that training never saw. Its pinned score says nothing about the fit."""
    if raw.calibration.pins is None and not is_pinned(block.scores).any():
        return block.scores.new_zeros((), dtype=torch.bool)
    return raw.log_losses(block.scores, block.target) > PINNED_SCORE / 2


def label_weight(task: Task) -> Tensor | None:
    """(K,): how much more than an absent label a present one counts."""
    return getattr(task.loss, "pos_weight", None) if isinstance(task, LabelTask) else None


def with_float64(task: Task) -> Task:
    """On the nearest device that has float64, in which sums over many rows are taken."""
    device, loss = float64_device(task.weight.device), task.loss
    if device == task.weight.device:
        return task
    if isinstance(loss, BinaryCrossEntropy) and loss.pos_weight is not None:
        loss = replace(loss, pos_weight=loss.pos_weight.to(device))
    return replace(task, loss=loss, target=task.target.to(device), weight=task.weight.to(device))


def labelled_rows(head: Head, features: Any, target: Any, **options: Unpack[LossOptions]) -> tuple[Matrix, Task]:
    """Check features and a target against a head and against each other."""
    scoring = head.scoring(features)
    return scoring.features, with_float64(head.task(target, scoring.shape, **options))


def score_rows(scoring: Scoring, **options: Unpack[LossOptions]) -> ScoredRows:
    """The rows that count, with the scoring's own target."""
    return ScoredRows(scoring, scoring.head.task(scoring.target, scoring.shape, **options))


def held_out_rows(scoring: Scoring, **options: Unpack[LossOptions]) -> Scored:
    if not len(scored := score_rows(scoring, **options)):
        raise InputError("there are no held-out rows: none were given, or all are ignored or have weight 0.")
    return scored
