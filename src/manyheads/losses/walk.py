"""One walk over the blocks of a task's rows: scores, then losses, then gradients, within a budget."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from manyheads.losses.affine import affine
from manyheads.losses.parts import differentiate_
from manyheads.losses.protocol import is_fused, row_shape
from manyheads.losses.tasks import EVERY, Block, Task, add_rows, weighted
from manyheads.matrix import Rows, count_rows, is_sparse, take_rows
from manyheads.memory import at_least_float32, rows_within, slices

_CPU_CACHE_BYTES = 2**21
# On a CPU, products of this many classes are up to 1.3 times as fast as one product of tens of thousands.
_CPU_PRODUCT_CLASSES = 2048
# The working copies that a loss makes of a part of the scores: the cross-entropy of class indices, a softmax's
# statistics, another loss whose gradient is written out, and one that is left to autograd.
_SOFTMAX_COPIES, _STATISTICS_COPIES, _FUSED_COPIES, _AUTOGRAD_COPIES = 1, 3, 6, 16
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
    classes: slice = field(default_factory=lambda: EVERY)

    @cached_property
    def block_rows(self) -> int:
        return rows_within(self.budget - self._working_bytes, self.task.tables * self.task.width * self.dtype.itemsize)

    @property
    def table_entries(self) -> int:
        """The scores of the longest block."""
        return self.task.width * max((count_rows(block.rows, len(self.task)) for block in self._blocks), default=0)

    def run(self, operands: Operands, table: Tensor, totals: Gradients, factors: Tensor) -> Tensor:
        """Each row's weighted loss. The gradients of Σ factors (N, ...) × those are added to the `totals`.

        `table` is flat, and has room for `table_entries`.
        """
        task, wide = self.task, at_least_float32(self.dtype)
        features, weight, bias = self._own_part(*operands)
        losses = torch.zeros(len(task), *row_shape(task.loss), dtype=wide, device=weight.device)
        row_scale = weighted(factors, task.weight).to(wide)
        row_scale = row_scale[:, None] if row_scale.ndim == 1 else row_scale
        needs_gradients = any(total is not None for total in totals)
        # The graph of a part is used at once, so activation checkpointing around the head must not take it over.
        with torch.autocast(weight.device.type, enabled=False), saved_tensors_hooks(Tensor.detach, lambda kept: kept):
            for block in self._blocks:
                rows, indices = block.rows, block.score_indices
                inputs, weights = take_rows(features, rows).to(self.dtype), take_rows(weight, indices)
                flat_scores, scale = table[: len(inputs) * task.width].view(-1, task.width), take_rows(row_scale, rows)
                if block.is_padding is not None:
                    scale = scale.masked_fill(block.is_padding[:, None], 0)
                inputs, weights, scores = block.split(inputs), block.split(weights), block.split(flat_scores)
                _affine_into(scores, inputs, weights, None if bias is None else block.split(take_rows(bias, indices)))
                losses[rows] = self._apply_loss(flat_scores, rows, scale if needs_gradients else None)
                if totals.features is not None:
                    add_rows(totals.features, rows, (scores @ weights).flatten(0, -2))
                if totals.weight is not None:
                    self._add_product(totals.weight[self.classes], indices, scores.mT, inputs)
                if totals.bias is not None:
                    add_rows(totals.bias[self.classes], indices, scores.sum(-2).flatten())
        return weighted(losses, task.weight)

    def by_autograd(self, operands: Operands) -> Tensor:
        """The same losses, with a graph that holds the whole table of scores."""
        with torch.autocast(self.task.weight.device.type, enabled=False):
            return self.task.row_losses(affine(*self._own_part(*operands)))

    @cached_property
    def _blocks(self) -> list[Block]:
        return self.task.blocks(self.block_rows, self.is_batched)

    def _own_part(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Operands:
        own_bias = None if bias is None else bias[self.classes].to(self.dtype)
        return features, weight[self.classes].to(self.dtype), own_bias

    def _apply_loss(self, scores: Tensor, rows: Rows, scale: Tensor | None) -> Tensor:
        """The rows' losses. Given a scale for each row, the scores are overwritten with their gradient.

        A few rows at a time, so that the loss's working copies are small and, on a CPU, stay in the cache.
        """
        loss, target_of, wide, losses = self.task.loss, self.task.block_target(rows), at_least_float32(scores.dtype), []
        most = rows_within(self._working_bytes, self._copies * scores.shape[1] * wide.itemsize)
        for run in slices(len(scores), most):
            part, target = scores[run].to(wide), target_of(run)
            if scale is None:
                terms = loss.pointwise(part, target)
            else:
                terms = differentiate_(loss, part, target, scale[run])
                if part.dtype != scores.dtype:
                    scores[run] = part
            losses.append(self.task.row_totals(terms, len(part)).to(wide))
        return torch.cat(losses)

    @cached_property
    def _copies(self) -> int:
        if not is_fused(self.task.loss):
            return _AUTOGRAD_COPIES
        if not getattr(self.task.loss, "coupled", False) or self.task.loss_target(slice(0, 0)).ndim > 1:
            return _FUSED_COPIES
        return _STATISTICS_COPIES if row_shape(self.task.loss) else _SOFTMAX_COPIES

    @cached_property
    def _working_bytes(self) -> int:
        """The part of the budget that the table of scores leaves free."""
        if self.task.weight.is_cpu:
            return min(int(self.budget * _CPU_WORKING_SHARE), self._copies * _CPU_CACHE_BYTES)
        return int(self.budget * _GPU_WORKING_SHARE)

    def _add_product(self, total: Tensor, rows: Rows, left: Tensor, right: Tensor) -> None:
        """`total[rows] += left @ right`, with no temporary as large as `total`."""
        if not isinstance(rows, slice):
            add_rows(total, rows, (left @ right).flatten(0, -2))
        elif total.dtype == left.dtype:
            total.addmm_(left, right)
        else:
            for run in slices(len(total), rows_within(self._working_bytes, right.shape[1] * right.itemsize)):
                total[run] += left[run] @ right


def _affine_into(scores: Tensor, inputs: Tensor, weights: Tensor, bias: Tensor | None) -> None:
    if inputs.ndim == 3:  # batches
        torch.bmm(inputs, weights.mT, out=scores)
        if bias is not None:
            scores += bias[:, None]
        return
    step = _CPU_PRODUCT_CLASSES if scores.is_cpu and not is_sparse(inputs) else len(weights)
    for start in range(0, len(weights), step):  # not `slices`, whose odd lengths can make a product slower
        run = slice(start, start + step)
        if bias is None:
            torch.mm(inputs, weights[run].T, out=scores[:, run])
        else:
            torch.addmm(bias[run], inputs, weights[run].T, out=scores[:, run])
