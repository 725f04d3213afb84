"""A linear map and its loss in three matrix products, never holding more scores than a budget.

`fused_loss` equals this plain expression, or its sum, and has the same derivatives:

    task.row_losses(linear(features, weight, bias))
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from manyheads._utils.matrix import is_sparse
from manyheads._utils.memory import aligned_slices, at_least_float32, empty_table
from manyheads.losses.affine import product_dtype, without_autocast
from manyheads.losses.compiled import is_worth_compiling
from manyheads.losses.replay import RngState
from manyheads.losses.shards import Shards, is_quick_in_shards
from manyheads.losses.tasks import Task
from manyheads.losses.walk import Gradients, Operands, Walk

# Each block of rows reads the whole weight, so short blocks take up to twice as long as those of so many rows.
_TALL_BLOCK = 1024
# A shard keeps a few numbers for each row. This many features for each shard keep those smaller than the features.
_FEATURES_PER_SHARD = 32
_FEWEST_SHARD_CLASSES = 1024


def can_fuse(task: Task, dtype: torch.dtype) -> bool:
    """Whether the scores are all that needs a gradient in the loss."""
    if not torch.is_grad_enabled():
        return True
    first = slice(0, min(1, len(task)))
    with RngState(task.weight.device).repeated():
        scores = torch.zeros(first.stop, task.width, dtype=dtype, device=task.weight.device)
        terms = task.loss.pointwise(scores, task.loss_target(first))
    return not (terms.requires_grad or task.weight.requires_grad)


def fused_loss(features: Tensor, weight: Tensor, bias: Tensor | None, task: Task, budget: int, summed: bool) -> Tensor:
    """The weighted loss of each row of `features` (N, D), or their sum."""
    dtype = product_dtype(weight)
    is_batched = not weight.is_cpu and not is_sparse(features)
    is_compiled = is_worth_compiling(weight.device, len(task) * task.width)
    walk = Walk(task, at_least_float32(dtype) if is_sparse(features) else dtype, budget, is_batched, is_compiled)
    # float16 gradients underflow unless they are multiplied by the loss scale, which is known only in backward.
    if summed and torch.is_grad_enabled() and walk.dtype != torch.float16:
        return _Losses.apply(features, weight, bias, task, [walk], True)
    if len(classes := _shards_for_tall_blocks(walk, features)) > 1:
        shards = Shards(task, classes)
        walks = [replace(walk, task=shards.task(index), classes=own) for index, own in enumerate(classes)]
        losses = shards.joined(_Losses.apply(features, weight, bias, task, walks, False))
    else:
        losses = _Losses.apply(features, weight, bias, task, [walk], False)[0]
    return losses.sum() if summed else losses


def _shards_for_tall_blocks(walk: Walk, features: Tensor) -> list[slice]:
    """If gradients wait for backward, the softmax's normaliser is known by then. A block then need not hold all classes
    of its rows, and so can hold more rows."""
    task, count = walk.task, 1
    if is_quick_in_shards(task) and not is_sparse(features):
        # A kernel is compiled for each width of a shard, so there the width must not follow the size of the batch.
        wanted = math.ceil((_TALL_BLOCK if walk.is_compiled else min(_TALL_BLOCK, len(task))) / walk.block_rows)
        count = max(1, min(wanted, features.shape[1] // _FEATURES_PER_SHARD, task.width // _FEWEST_SHARD_CLASSES))
    return aligned_slices(task.width, math.ceil(task.width / count), features.device)


class _Losses(torch.autograd.Function):
    """The rows' losses in each walk, (walks, N, ...), or if `summed`, their sum. The walks are those of the `task`.

    The sum's gradients are known but for one factor, so they are found on the way: three products in all. A factor for
    each row is known only in backward, which therefore computes the scores again.
    """

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, task: Task, walks: list[Walk], summed: bool
    ) -> Tensor:
        ctx.save_for_backward(*(inputs := (features, weight, bias)))
        ctx.task, ctx.walks, ctx.rng_state, ctx.versions = task, walks, RngState(weight.device), task.versions()
        gradients = _zero_gradients(inputs, ctx.needs_input_grad, walks[0].dtype) if summed else Gradients()
        losses = _run(walks, inputs, gradients, torch.ones_like(task.weight).expand(len(walks), -1))
        ctx.gradients = gradients if summed else None
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        inputs, walks, needs = ctx.saved_tensors, ctx.walks, ctx.needs_input_grad
        # They are handed over, which spares a copy of the weight's. A second backward finds them again.
        found, ctx.gradients = ctx.gradients, None
        if found is not None and not torch.is_grad_enabled():
            return *map(partial(_scaled, factor=factors), found, inputs), None, None, None
        ctx.task.check_unchanged(ctx.versions)
        factors = factors if factors.ndim else factors.expand(len(walks), len(ctx.task))
        with ctx.rng_state.repeated():
            if torch.is_grad_enabled():
                return *_differentiable_gradients(inputs, needs, walks, factors), None, None, None
            gradients = _zero_gradients(inputs, needs, walks[0].dtype)
            _run(walks, inputs, gradients, factors)
        return *gradients, None, None, None


def _run(walks: list[Walk], inputs: Operands, totals: Gradients, factors: Tensor) -> Tensor:
    table = empty_table((max(walk.table_entries for walk in walks),), walks[0].dtype, factors.device)
    with without_autocast(table.device):
        return torch.stack([walk.run(inputs, table, totals, own) for walk, own in zip(walks, factors, strict=True)])


def _scaled(gradient: Tensor | None, like: Any, factor: Tensor) -> Tensor | None:
    """In the type of the input, by the same pass."""
    if gradient is None:
        return None
    return torch.mul(
        gradient, factor, out=gradient if gradient.dtype == like.dtype else torch.empty_like(gradient, dtype=like.dtype)
    )


def _zero_gradients(inputs: tuple[Any, ...], needs: tuple[bool, ...], dtype: torch.dtype) -> Gradients:
    return Gradients._make(
        empty_table(tensor.shape, at_least_float32(dtype), tensor.device).zero_() if needed else None
        for tensor, needed in zip(inputs, needs, strict=False)
    )


def _differentiable_gradients(
    inputs: tuple[Any, ...], needs: tuple[bool, ...], walks: list[Walk], factors: Tensor
) -> Gradients:
    """For `create_graph=True`."""
    # The views are new nodes, so a weight that the features also depend on is not counted twice.
    views: Any = [one.view_as(one) if needed else one for one, needed in zip(inputs, needs, strict=False)]
    with without_autocast(factors.device):
        losses = torch.stack([walk.by_autograd(views) for walk in walks])
    leaves = [view for view, needed in zip(views, needs, strict=False) if needed]
    found = iter(torch.autograd.grad(losses, leaves, factors, create_graph=True))
    return Gradients._make(next(found) if needed else None for needed in needs[: len(views)])
