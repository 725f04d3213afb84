"""Rows together with their raw scores and their targets: what selection, calibration and evaluation read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from manyheads.devices import to_device
from manyheads.errors import InputError
from manyheads.heads.base import PINNED_SCORE, Head
from manyheads.heads.blocks import budget_of, table_bytes
from manyheads.heads.linear import checked_features, first_parameter
from manyheads.heads.predictor import Predictor
from manyheads.heads.scoring import block_rows
from manyheads.losses.targets import LossOptions
from manyheads.losses.tasks import Task
from manyheads.matrix import Matrix, check_finite
from manyheads.memory import rows_within, slices, upcast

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

    def total(self, log_losses: Tensor) -> Tensor:
        """Their sum in float64, weighted as the fit was."""
        if self.pos_weight is not None:
            log_losses = log_losses * (1 + (self.pos_weight - 1) * self.target.clamp(min=0))
        return log_losses.sum(-1).double() @ self.weight.double()


Scored = Iterable[ScoredBlock]  # and it can be gone through more than once


class ScoredRows:
    """Each part is some rows and the model that scores them. Scores are kept if they fit the head's budget, and are
    otherwise computed afresh, a block at a time, whenever they are needed. The models read features on `device`, which
    is the task's unless given. The blocks lie where there is float64."""

    def __init__(
        self,
        head: Head,
        features: Matrix,
        task: Task,
        parts: Sequence[tuple[Scorer, Tensor]],
        most: int | None = None,
        device: torch.device | None = None,
    ) -> None:
        self._features, self._task, self._device = features, task.with_float64(), device or task.weight.device
        parts = [(scorer, rows.to(self._task.weight.device)) for scorer, rows in parts]
        self._parts = [(scorer, rows[self._task.weight[rows] > 0]) for scorer, rows in parts]
        self._most = min(most or block_rows(head), rows_within(_MOST_FEATURE_BYTES, 4 * features.row_entries))
        if self._device.type == "cpu":  # a block stays as large as the weights, which it has to read whole
            self._most = min(self._most, max(head.in_features, rows_within(_REUSED_BYTES, table_bytes(head, 1))))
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
        if len(self) < len(self._features):
            rows = torch.cat([rows for _, rows in self._parts]).to(self._features.table.device)
            places = rows.new_zeros(len(self._features)).index_copy_(0, rows, torch.arange(len(rows)).to(rows))
            self._features = Matrix(self._features.take(rows), places)
        return self

    def _score(self) -> Iterator[ScoredBlock]:
        for scorer, all_rows in self._parts:
            for run in slices(len(all_rows), self._most):
                rows = all_rows[run]
                features = to_device(self._features.take(rows), self._device)
                check_finite(features, rows)
                with torch.no_grad():
                    scores = upcast(scorer(features)).to(rows.device)
                yield ScoredBlock(
                    rows, scores, self._task.dense_target(rows), self._task.weight[rows], self._task.label_weight
                )


def is_pinned(scores: Tensor) -> Tensor:
    """(M,). A pinned score is the same in every row."""
    return scores[0].abs() == PINNED_SCORE


def is_unseen(raw: Predictor, block: ScoredBlock) -> Tensor:
    """Where the target is a class that training never saw. Its pinned score says nothing about the fit."""
    if not is_pinned(block.scores).any():
        return block.scores.new_zeros((), dtype=torch.bool)
    return raw.log_losses(block.scores, block.target) > PINNED_SCORE / 2


def labelled_rows(head: Head, features: Any, target: Any, **options: Unpack[LossOptions]) -> tuple[Matrix, Task]:
    """Check features and a target against a head and against each other."""
    shape: tuple[int, ...]
    if isinstance(features, Matrix):
        checked_features(features.table, head.in_features)
        shape = (len(features),)
    else:
        features = checked_features(features, head.in_features)
        shape = features.shape[:-1]
    return Matrix.of(features), head.task(target, shape, **options).with_float64()


def head_of(owner: Any) -> Head:
    """Of a head or a `Model`."""
    return owner.head if hasattr(owner, "score_raw") else owner


def score_rows(owner: Any, features: Any, target: Any, **options: Unpack[LossOptions]) -> Scored:
    """Held-out rows, scored by a head, or raw ones with their labels, scored by a `Model`."""
    if hasattr(owner, "score_raw"):
        scored = owner.score_raw(features, target, **options)
    else:
        matrix, task = labelled_rows(owner, features, target, **options)
        scored = ScoredRows(
            owner, matrix, task, [(owner, torch.arange(len(task)))], device=first_parameter(owner).device
        )
    if not len(scored):
        raise InputError("there are no held-out rows: none were given, or all are ignored or have weight 0.")
    return scored
