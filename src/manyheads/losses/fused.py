"""A linear map and its loss in three matrix products, never holding more scores than a budget.

`fused_loss` equals this plain expression, or its sum, and has the same derivatives:

    task.row_losses(linear(features, weight, bias))
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from manyheads._utils.matrix import (
    ALIGNED_ENTRIES,
    Rows,
    add_rows,
    aligned_slices,
    at_least_float32,
    count_rows,
    empty_table,
    is_sparse,
    rows_within,
    slices,
    take_rows,
    upcast,
)
from manyheads._utils.products import add_product, affine, matmul, product_dtype, without_autocast, write_product
from manyheads.losses.compiled import Differentiated, can_compile, compiled_losses, is_worth_compiling
from manyheads.losses.recomputed import RngState
from manyheads.losses.rules import differentiate_, is_fused, row_shape, row_totals
from manyheads.losses.shards import Shards, is_quick_in_shards
from manyheads.losses.tasks import EVERY, Block, Task, expanded, weighted

# Each block of rows reads the whole weight, so short blocks take up to twice as long as those of so many rows.
_TALL_BLOCK = 1024
# A shard keeps a few numbers for each row. This many features for each shard keep those smaller than the features.
_FEATURES_PER_SHARD = 32
_FEWEST_SHARD_CLASSES = 1024
_CPU_CACHE_BYTES = 2**21
# The working copies that a loss makes of a part of the scores: the cross-entropy of class indices, a softmax's
# statistics, another loss whose gradient is written out, and one that is left to autograd.
_SOFTMAX_COPIES, _STATISTICS_COPIES, _FUSED_COPIES, _AUTOGRAD_COPIES = 1, 3, 6, 20
_VALUE_COPIES = 5  # of any of the first three, where only its value is wanted
_CPU_WORKING_SHARE, _GPU_WORKING_SHARE = 1 / 4, 1 / 2  # of the budget, for those copies. A GPU wants few parts.

Operands = tuple[Tensor, Tensor, Tensor | None]  # the features, the weight and the bias


class Gradients(NamedTuple):
    """None for each that is not needed."""

    features: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


@dataclass(frozen=True)
class Walk:
    """The task is that of the weight's rows `classes`. Products are taken in `dtype`."""

    task: Task
    dtype: torch.dtype
    budget: int
    is_batched: bool  # as in `Task.blocks`
    is_compiled: bool
    classes: slice = field(default_factory=lambda: EVERY)

    @cached_property
    def block_rows(self) -> int:
        row_bytes = self._stride * self.dtype.itemsize
        most = rows_within(self.budget - self._working_bytes, self.task.tables * row_bytes)
        if not self.is_compiled:
            return most
        target = self.task.compact_target(slice(0, 0))  # a kernel holds it whole, beside the scores and their gradient
        return min(most, rows_within(self.budget, 2 * row_bytes + target.shape[1:].numel() * target.itemsize))

    @property
    def table_entries(self) -> int:
        """The scores of the longest block."""
        return self._stride * max((count_rows(block.rows, len(self.task)) for block in self._blocks), default=0)

    def run(self, operands: Operands, table: Tensor, totals: Gradients, factors: Tensor) -> Tensor:
        """Each row's weighted loss. The gradients of Σ factors (N, ...) × those are added to the `totals`.

        `table` is flat, and has room for `table_entries`.
        """
        task, wide, operands = self.task, at_least_float32(self.dtype), self._own_part(*operands)
        losses = torch.zeros(len(task), *row_shape(task.loss), dtype=wide, device=table.device)
        scale = weighted(factors, task.weight).to(wide)
        scale = scale[:, None] if scale.ndim == 1 else scale
        for block in self._blocks:
            losses[block.rows] = self._run_block(block, operands, table, totals, take_rows(scale, block.rows))
        return weighted(losses, task.weight)

    def by_autograd(self, operands: Operands) -> Tensor:
        """The same losses, with a graph that holds the whole table of scores."""
        return self.task.row_losses(affine(*self._own_part(*operands)))

    def _run_block(self, block: Block, operands: Operands, table: Tensor, totals: Gradients, scale: Tensor) -> Tensor:
        (features, weight, bias), rows, indices = operands, block.rows, block.score_indices
        inputs, weights = block.split(take_rows(features, rows).to(self.dtype)), block.split(take_rows(weight, indices))
        biases = None if bias is None else block.split(take_rows(bias, indices))
        scores = table[: len(scale) * self._stride].view(-1, self._stride)[:, : self.task.width]
        if block.is_padding is not None:
            scale = scale.masked_fill(block.is_padding[:, None], 0)

        _affine_into(block.split(scores), inputs, weights, biases)
        losses, gradient = self._losses_(scores, rows, scale if any(one is not None for one in totals) else None)
        gradient = block.split(gradient)
        if totals.features is not None:
            add_rows(totals.features, rows, matmul(gradient, weights).flatten(0, -2))
        if totals.weight is not None and isinstance(indices, slice):
            add_product(totals.weight[self.classes], gradient.T, inputs)
        elif totals.weight is not None:
            add_rows(totals.weight, indices, (gradient.mT @ inputs).flatten(0, -2))
        if totals.bias is not None:
            add_rows(totals.bias[self.classes], indices, gradient.sum(-2).flatten())
        return losses

    def _losses_(self, scores: Tensor, rows: Rows, scale: Tensor | None) -> Differentiated:
        """The rows' losses, and their gradient times the `scale`, which may be written over the scores."""
        loss, target_of = self.task.loss, self.task.block_target(rows)
        if self.is_compiled and can_compile(loss, len(scores)):
            found = compiled_losses(loss, scores, target_of(slice(0, len(scores))), scale, self._eager_losses_)
            if found is not None:
                return found
        # A few rows at a time, so that the loss's working copies are small and, on a CPU, stay in the cache.
        copies = max(self._copies, _VALUE_COPIES) if scale is None else self._copies
        most = rows_within(self._working_bytes, copies * scores.shape[1] * at_least_float32(self.dtype).itemsize)
        # Into one whole, since small parts that outlived the working copies would fragment the heap.
        losses = scores.new_empty(len(scores), *row_shape(loss), dtype=at_least_float32(scores.dtype))
        for run in slices(len(scores), most):
            losses[run] = self._eager_losses_(scores[run], target_of(run), None if scale is None else scale[run])
        return losses, scores

    def _eager_losses_(self, scores: Tensor, target: Tensor, scale: Tensor | None) -> Tensor:
        loss, wide, target = self.task.loss, upcast(scores), expanded(target)
        if scale is None:
            return row_totals(loss, loss.pointwise(wide, target), len(scores)).to(wide.dtype)
        # Any graph is used at once, so activation checkpointing around the head must not take it over.
        with saved_tensors_hooks(Tensor.detach, lambda kept: kept):
            terms = differentiate_(loss, wide, target, scale)
        if wide is not scores:
            scores.copy_(wide)
        return row_totals(loss, terms, len(scores)).to(wide.dtype)

    def _own_part(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Operands:
        own_bias = None if bias is None else bias[self.classes].to(self.dtype)
        return features, weight[self.classes].to(self.dtype), own_bias

    @cached_property
    def _blocks(self) -> list[Block]:
        return self.task.blocks(self.block_rows, self.is_batched)

    @property
    def _stride(self) -> int:
        """Of a row of scores. A GPU's quick products need each row to start on a round address."""
        return self.task.width + (-self.task.width % ALIGNED_ENTRIES if self.is_batched else 0)

    @cached_property
    def _copies(self) -> int:
        if not is_fused(self.task.loss):
            return _AUTOGRAD_COPIES
        if not getattr(self.task.loss, "coupled", False) or self.task.compact_target(slice(0, 0)).ndim > 1:
            return _FUSED_COPIES
        return _STATISTICS_COPIES if row_shape(self.task.loss) else _SOFTMAX_COPIES

    @cached_property
    def _working_bytes(self) -> int:
        """The part of the budget that the table of scores leaves free."""
        if self.task.weight.is_cpu:
            return min(int(self.budget * _CPU_WORKING_SHARE), self._copies * _CPU_CACHE_BYTES)
        return int(self.budget * _GPU_WORKING_SHARE)


def _affine_into(scores: Tensor, inputs: Tensor, weights: Tensor, bias: Tensor | None) -> None:
    if inputs.ndim == 2:
        write_product(scores, inputs, weights, bias)
    else:  # batches
        batches = torch.bmm(inputs, weights.mT)
        scores.copy_(batches if bias is None else batches.add_(bias[:, None]))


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
