"""A linear map and its loss that never hold more scores than a budget.

`bounded_loss` equals this plain expression, or its sum, and has the same gradients:

    task.weight * task.rule.terms(task.touched(linear(features, weight, bias)), task.wanted(EVERY)).sum(-1)
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from manyheads.errors import InputError
from manyheads.losses.affine import product_dtype
from manyheads.losses.tasks import Task, add_rows
from manyheads.matrix import Rows, is_sparse, take_rows
from manyheads.memory import at_least_float32, rows_within, slices

_CPU_CACHE_BYTES = 2**21
Gradients = list[Tensor | None]


def bounded_loss(
    features: Tensor, weight: Tensor, bias: Tensor | None, task: Task, budget: int, summed: bool
) -> Tensor:
    """The weighted loss of each row of `features` (N, D), or their sum."""
    if torch.is_grad_enabled() and (task.target.requires_grad or task.weight.requires_grad):
        raise InputError(
            "the target or its weights need a gradient, which only the plain loss gives. "
            "Detach them, or raise head.memory_budget until the scores fit."
        )
    dtype = product_dtype(weight)
    sweep = _Sweep(task, at_least_float32(dtype) if is_sparse(features) else dtype, budget)
    if not torch.is_grad_enabled():
        losses, _ = sweep.run(features, weight, bias, (False, False, False), task.weight)
        return losses.sum() if summed else losses
    # float16 gradients underflow unless they are multiplied by the loss scale, which is known only in backward.
    if summed and sweep.dtype != torch.float16:
        return _SummedLoss.apply(features, weight, bias, sweep)
    losses = _RowLosses.apply(features, weight, bias, sweep)
    return losses.sum() if summed else losses


@dataclass(frozen=True)
class _Sweep:
    """One walk over the blocks of rows: scores, losses, then the gradients that are asked for."""

    task: Task
    dtype: torch.dtype
    budget: int

    def run(
        self, features: Tensor, weight: Tensor, bias: Tensor | None, needs: tuple[bool, ...], row_scale: Tensor
    ) -> tuple[Tensor, Gradients]:
        """Each row's weighted loss, and the gradients of Σ row_scale × unweighted loss."""
        wide = at_least_float32(self.dtype)
        losses = torch.zeros(len(self.task), dtype=wide, device=weight.device)
        gradients = [
            torch.zeros(tensor.shape, dtype=wide, device=weight.device) if needed and tensor is not None else None
            for tensor, needed in zip((features, weight, bias), needs, strict=False)
        ]
        features_gradient, weight_gradient, bias_gradient = gradients
        # An eighth of the budget is left for the rule's working copies.
        height = min(len(self.task), rows_within(self.budget * 7 // 8, self.task.width * self.dtype.itemsize))
        table = torch.empty(height, self.task.width, dtype=self.dtype, device=weight.device)
        weight, row_scale = weight.to(self.dtype), row_scale.to(wide)
        with torch.autocast(weight.device.type, enabled=False):
            for rows, touched in self.task.blocks(max(1, height)):
                inputs, weights = take_rows(features, rows).to(self.dtype), take_rows(weight, touched)
                scores = table[: len(inputs)]
                if bias is None:
                    torch.mm(inputs, weights.T, out=scores)
                else:
                    torch.addmm(take_rows(bias, touched).to(self.dtype), inputs, weights.T, out=scores)
                self._read(scores, rows, losses, row_scale if any(needs) else None)
                if features_gradient is not None:
                    add_rows(features_gradient, rows, scores @ weights)
                if weight_gradient is not None:
                    self._add_product(weight_gradient, touched, scores.T, inputs)
                if bias_gradient is not None:
                    add_rows(bias_gradient, touched, scores.sum(0))
        return weighted(losses, self.task.weight), gradients

    def _read(self, scores: Tensor, rows: Rows, losses: Tensor, row_scale: Tensor | None) -> None:
        """Record the losses and, given a scale for each row, overwrite the scores with their gradient.

        A few rows at a time, so that the rule's working copies are small and, on a CPU, stay in the cache.
        """
        working = self.budget // 48 if scores.is_cuda else min(self.budget // 48, _CPU_CACHE_BYTES)
        for run in slices(len(scores), rows_within(working, scores.shape[1] * losses.itemsize)):
            these = slice(rows.start + run.start, rows.start + run.stop) if isinstance(rows, slice) else rows[run]
            part, wanted = scores[run].to(losses.dtype), self.task.wanted(these)
            if row_scale is None:
                terms = self.task.rule.terms(part, wanted)
            else:
                terms = self.task.rule.differentiate(part, wanted, row_scale[these, None])
                if part.dtype != scores.dtype:
                    scores[run] = part
            losses[these] = terms.sum(-1)

    def _add_product(self, total: Tensor, rows: Rows, left: Tensor, right: Tensor) -> None:
        """`total[rows] += left @ right`, with no temporary as large as `total`."""
        if not isinstance(rows, slice):
            add_rows(total, rows, left @ right)
        elif total.dtype == left.dtype:
            total.addmm_(left, right)
        else:
            for run in slices(len(total), rows_within(self.budget // 8, right.shape[1] * right.itemsize)):
                total[run] += left[run] @ right


def weighted(losses: Tensor, weight: Tensor) -> Tensor:
    """Row losses times their weights, where a weight of 0 silences even an infinite loss."""
    return losses.masked_fill((weight == 0) & ~losses.isfinite(), 0) * weight.to(losses.dtype)


class _SummedLoss(torch.autograd.Function):
    """The sum's gradients are known but for one factor, so they are found on the way: three products in all."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, sweep: _Sweep) -> Tensor:
        losses, gradients = sweep.run(features, weight, bias, ctx.needs_input_grad, sweep.task.weight)
        ctx.save_for_backward(*gradients)
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in (features, weight, bias)]
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (
            None if gradient is None else torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=dtype))
            for gradient, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        )
        return *scaled, None


class _RowLosses(torch.autograd.Function):
    """Each row gets its own factor in backward, so the scores are computed again there."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, sweep: _Sweep) -> Tensor:
        ctx.save_for_backward(features, weight, bias)
        ctx.sweep = sweep
        return sweep.run(features, weight, bias, (False, False, False), sweep.task.weight)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        _, gradients = ctx.sweep.run(*ctx.saved_tensors, ctx.needs_input_grad, factors * ctx.sweep.task.weight)
        return *gradients, None
