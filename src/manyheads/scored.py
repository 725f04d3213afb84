"""Rows together with their raw scores and their truth: what selection, calibration and evaluation read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from manyheads.errors import InputError
from manyheads.heads import Head
from manyheads.losses.targets import LossOptions
from manyheads.losses.tasks import Task
from manyheads.matrix import Matrix, as_tensor, check_finite
from manyheads.memory import rows_within, score_budget, slices, widened

# One row's log loss is cut off here, at a probability of 2e-16, so that a single row cannot decide a mean.
LARGEST_LOG_LOSS = 36.0
_MOST_FEATURE_BYTES = 2**25

Scorer = Callable[[Tensor], Tensor]


class ScoredBlock(NamedTuple):
    rows: Tensor
    scores: Tensor
    truth: Tensor  # class indices (n,), class probabilities (n, K), or labels (n, K) that are negative if unknown
    weight: Tensor
    pos_weight: Tensor | None = None  # of each label

    def total(self, log_losses: Tensor) -> Tensor:
        """Their sum in float64, weighted as the fit was."""
        if self.pos_weight is not None:
            log_losses = log_losses * (1 + (self.pos_weight - 1) * self.truth.clamp(min=0))
        return log_losses.sum(-1).double() @ self.weight.double()


Scored = Iterable[ScoredBlock]  # and it can be gone through more than once


class ScoredRows:
    """Each part is some rows and the model that scores them. Scores are kept if they fit the head's budget, and are
    otherwise computed afresh, a block at a time, whenever they are needed."""

    def __init__(
        self, head: Head, features: Matrix, task: Task, parts: Sequence[tuple[Scorer, Tensor]], most: int | None = None
    ) -> None:
        self._features, self._task, self._device = features, task, head.weight.device
        self._parts = [(scorer, rows[task.weight[rows] > 0]) for scorer, rows in parts]
        self._most = min(
            most or head.block_rows, head.block_rows, rows_within(_MOST_FEATURE_BYTES, 4 * features.row_entries)
        )
        fits = 8 * len(self) * head.num_scores <= score_budget(self._device, head.memory_budget)
        self._kept = list(self._score()) if fits else None

    def __len__(self) -> int:
        return sum(len(rows) for _, rows in self._parts)

    def __iter__(self) -> Iterator[ScoredBlock]:
        return self._score() if self._kept is None else iter(self._kept)

    def _score(self) -> Iterator[ScoredBlock]:
        for scorer, all_rows in self._parts:
            for run in slices(len(all_rows), self._most):
                rows = all_rows[run]
                features = self._features.take(rows).to(self._device)
                check_finite(features, rows)
                with torch.no_grad():
                    scores = widened(scorer(features))
                yield ScoredBlock(
                    rows, scores, self._task.truth(rows), self._task.weight[rows], self._task.label_weight
                )


def labelled_rows(head: Head, features: Any, target: Any, **options: Unpack[LossOptions]) -> tuple[Matrix, Task]:
    """Check features and a target against a head and against each other."""
    shape = (len(features),) if isinstance(features, Matrix) else tuple(as_tensor(features, "features").shape[:-1])
    matrix = Matrix.of(features)
    if matrix.width != head.in_features:
        raise InputError(f"features have {matrix.width} columns, but this head reads {head.in_features}.")
    return matrix, head.task(target, shape, **options)


def score_rows(head: Head, features: Any, target: Any, **options: Unpack[LossOptions]) -> ScoredRows:
    """Held-out rows, scored by the head itself."""
    matrix, task = labelled_rows(head, features, target, **options)
    scored = ScoredRows(head, matrix, task, [(head, torch.arange(len(task), device=head.weight.device))])
    if not len(scored):
        raise InputError("there are no held-out rows: none were given, or all are ignored or have weight 0.")
    return scored
