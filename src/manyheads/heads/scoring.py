"""The scores of any number of rows, a block at a time, and functions of them such as a prediction."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from manyheads._utils.devices import can_inspect, require, to_device
from manyheads._utils.matrix import Matrix, Rows, as_csr, check_finite, is_sparse, rows_within, score_budget, slices
from manyheads.errors import InputError
from manyheads.heads.linear import HeadLinear, checked_features, first_parameter, why_not_fusable
from manyheads.heads.sharding import ClassShard, all_rows, in_one_forward_pass, is_sharded
from manyheads.losses.recomputed import Replay

# Tables of the size of the scores that autograd holds at once: the scores, one made from them, and a gradient.
_DENSE_TABLES = 3
_PROBE_LENGTH = 3  # in each leading dimension
_ROUNDING_STEPS = 8
Reading = Callable[[Tensor], Tensor]  # a function of scores (..., M) that treats each row alone
_NAN_SCORES = "the scores hold NaN, so the weights or the features do, as after training that diverged."


def table_bytes(head: HeadLinear, rows: int) -> int:
    return rows * head.out_features * max(4, first_parameter(head).dtype.itemsize)


def budget_of(head: HeadLinear) -> int:
    return score_budget(first_parameter(head), head.memory_budget)


def fits_whole(head: HeadLinear, rows: int, features: Tensor | None = None) -> bool:
    return has_room(rows * head.out_features, first_parameter(head), head.memory_budget, features)


def has_room(scores: int, weight: Tensor, budget: int | None, features: Tensor | None) -> bool:
    """Whether plain autograd can hold so many scores of this weight, which it takes in float32 at least. Blocks of a
    feature map would take a copy of it, so its scores may have that room too."""
    room = score_budget(weight, budget)
    if features is not None and features.ndim > 2 and not is_sparse(features) and features.stride(-1) != 1:
        room += features.numel() * features.dtype.itemsize
    return _DENSE_TABLES * scores * max(4, weight.dtype.itemsize) <= room


def flat(features: Tensor) -> Tensor:
    """(N, D) from (..., D)."""
    return as_csr(features) if is_sparse(features) else features.reshape(-1, features.shape[-1])


@torch.no_grad()
def check_blocks_are_safe(head: nn.Module, features: Tensor) -> None:
    """Blocks are flat, and hold only some of the rows. See on a few rows that neither changes their scores."""
    if why_not_fusable(head) is None or is_sparse(features):
        return
    sample = to_device(
        features.detach()[(slice(_PROBE_LENGTH),) * (features.ndim - 1)], first_parameter(head).device
    ).contiguous()
    replay, rows = Replay(head, sample.device), flat(sample)

    def scores_of(features: Tensor) -> Tensor:
        with replay.rng_state.repeated():
            return flat(replay(features))

    scores = scores_of(rows)
    if not _agree(scores[:1], scores_of(torch.cat([rows[:1], 3 * rows[1:] + 1]))[:1]):
        fault = "mixes the rows of a batch, as batch normalisation does"
    elif sample.ndim > 2 and not _agree(scores, scores_of(sample)):
        fault = "gives a row other scores once the leading dimensions are flattened"
    else:
        return
    raise InputError(
        f"this head {fault}, so it cannot score a batch in blocks. Move that step out of the head, "
        f"or raise memory_budget until the scores of {features.shape[:-1].numel():,} rows fit."
    )


def _agree(scores: Tensor, others: Tensor) -> bool:
    tolerance = _ROUNDING_STEPS * torch.finfo(scores.dtype).eps
    scale = float(scores.nan_to_num(0, 0, 0).abs().median())
    return torch.allclose(scores, others, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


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
