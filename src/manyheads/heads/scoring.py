"""The scores of any number of rows, a block at a time, and functions of them such as a prediction."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from manyheads._utils.devices import to_device
from manyheads._utils.matrix import Matrix, Rows, check_finite
from manyheads._utils.memory import rows_within, slices
from manyheads._utils.tracing import can_inspect, require
from manyheads.errors import InputError
from manyheads.heads.blocks import budget_of, check_blocks_are_safe, flat
from manyheads.heads.class_shards import ClassShard, all_rows
from manyheads.heads.linear import checked_features, first_parameter
from manyheads.heads.sharding import in_one_forward_pass, is_sharded

Reading = Callable[[Tensor], Tensor]  # a function of scores (..., M) that treats each row alone
_NAN_SCORES = "the scores hold NaN, so the weights or the features do, as after training that diverged."


@dataclass(frozen=True)
class Scoring:
    """Rows, and the way to their raw scores. A head and a `Model` each make one with `scoring`."""

    head: Any
    features: Matrix
    score: Callable[[Tensor], Tensor]  # of rows that were taken from the features
    block_rows: int
    device: torch.device  # on which `score` reads them
    shape: tuple[int, ...]  # of the rows, before they were flattened
    target: Any = None  # as `head.loss` takes it

    def blocks(
        self, rows: Tensor | None = None, first_row: int = 0, check: bool = True
    ) -> Iterator[tuple[Any, Tensor]]:
        """Some of the `rows`, or a slice of all, with their scores. There is one block even of no rows. A message about
        a NaN counts the rows from `first_row`."""
        for run in slices(len(self.features if rows is None else rows), self.block_rows) or [slice(0, 0)]:
            own: Rows = run if rows is None else rows[run]
            features = to_device(self.features.take(own), self.device)
            if check:
                check_finite(features, slice(first_row + run.start, None) if rows is None else own)
            with torch.no_grad():
                scores = self.score(features)
            yield own, _checked(scores, features) if check else scores

    def read(self, function: Reading, check: bool = True) -> Tensor:
        """`function` of the scores of all rows, (N, ...)."""
        for run, scores in self.blocks(check=check):
            part = function(scores).detach()
            if run.start == 0:
                whole = part.new_empty(len(self.features), *part.shape[1:])
            whole[run] = part
        return whole


def scoring_of(head: Any, features: Any, target: Any = None) -> Scoring:
    if isinstance(features, Matrix):
        checked_features(features.table, head.in_features)
        shape: tuple[int, ...] = (len(features),)
    else:
        features = checked_features(features, head.in_features)
        shape = features.shape[:-1]
    score, device = partial(whole_scores, head), first_parameter(head).device
    return Scoring(head, Matrix.of(features), score, block_rows(head), device, shape, target)


def whole_scores(head: Any, features: Tensor) -> Tensor:
    """`head(features)`, with the scores of all ranks if the weight is sharded over the classes."""
    return read_scores(head, features, Tensor.detach) if is_sharded(first_parameter(head)) else head(features)


def block_rows(head: Any) -> int:
    """How many rows can be scored and read at once."""
    return rows_within(budget_of(head), head._bytes_per_row())


def read_scores(
    head: Any, features: Any, function: Reading, of_shard: Callable[[ClassShard, Tensor], Tensor] | None = None
) -> Tensor:
    """`function(head(features))` with no gradient, within the memory budget. A traced graph takes the batch whole.

    If the weight is sharded over the classes, each block's scores are gathered, unless `of_shard` can do without.
    """
    features = checked_features(features, head.in_features)
    if not is_sharded(first_parameter(head)):
        return _read(head, features, function) if can_inspect(features) else function(head(features).detach())

    def read(whole: Any, rows: Tensor) -> Tensor:
        if not is_sharded(first_parameter(whole)):
            return _read(whole, rows, function)
        shard = ClassShard(whole)
        join = of_shard or (lambda _, scores: function(shard.side_by_side(scores, shard.sizes)))
        return _read(shard.head, shard.shared(rows), partial(join, shard), block_rows(whole))

    with torch.no_grad():
        return in_one_forward_pass(head, read, all_rows(head, features))


def _read(head: Any, features: Tensor, function: Reading, most: int | None = None) -> Tensor:
    """It never waits for CUDA."""
    shape, most, device = features.shape[:-1], most or block_rows(head), first_parameter(head).device
    with torch.set_grad_enabled(False):
        if shape.numel() <= most:
            scores = head(features if features.device == device else to_device(features, device))
            scores = _checked(scores, features, may_wait=False)
            if len(shape) == 1:
                return function(scores)
            whole = function(scores.reshape(-1, scores.shape[-1]))
        else:
            check_blocks_are_safe(head, features)
            scoring = Scoring(head, Matrix(flat(features)), head, most, device, shape)
            if device.type == "cuda":
                whole = scoring.read(lambda scores: function(_checked(scores, features, may_wait=False)), check=False)
            else:
                whole = scoring.read(function)
    return whole.reshape(shape + whole.shape[1:])


def _checked(scores: Tensor, features: Tensor, may_wait: bool = True) -> Tensor:
    """An infinite score is allowed, since it can rule a class out."""
    if scores.is_cuda and not may_wait:
        require(~scores.isnan().any(), _NAN_SCORES, may_wait)
    elif not math.isfinite(scores.sum()):
        check_finite(flat(features.detach()), slice(0, None))
        if scores.isnan().any():
            raise InputError(f"{_NAN_SCORES} Load or train the weights again, with a lower learning rate.")
    return scores
