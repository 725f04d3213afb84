"""From features and a task to a value for each row, by whichever route suits the head and keeps to its budget."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from manyheads.errors import InputError
from manyheads.heads.blocks import budget_of, check_blocks_are_safe, fits_whole, flat, table_bytes
from manyheads.heads.class_shards import ClassShard, all_rows
from manyheads.heads.linear import HeadLinear, checked_features, first_parameter, why_not_fusable
from manyheads.heads.sharding import in_one_forward_pass, is_sharded
from manyheads.losses.fused import can_fuse, fused_loss
from manyheads.losses.recomputed import recomputed_loss
from manyheads.losses.shards import Shards
from manyheads.losses.tasks import Task
from manyheads.matrix import is_sparse
from manyheads.memory import at_least_float32, rows_within
from manyheads.tracing import can_inspect, in_transform

Reduction = Literal["mean", "sum", "none"]
TaskReader = Callable[[torch.Size], Task]  # which is given the leading shape of the features

_RECOMPUTED_TABLES = 8  # of the size of the scores, which leaves room for whatever a hook or an adapter makes
# A batch that fits the budget is still walked if that spares a product of so many multiplications.
_WORTH_DROPPING = 2**22


class RowValues(NamedTuple):
    values: Tensor  # (N, ...), times the weights. If a sum was allowed, that may stand in for them.
    weight: Tensor  # in the leading shape of the features

    def shaped(self) -> Tensor:
        return self.values.reshape(self.weight.shape + self.values.shape[1:])

    def reduced(self, reduction: Reduction, denominator: Tensor | float | None) -> Tensor:
        if reduction == "none":
            return self.shaped()
        if reduction == "sum":
            return self.values.sum()
        total = torch.as_tensor(self.weight.sum() if denominator is None else denominator).to(self.values)
        return self.values.sum() / total.masked_fill(total == 0, 1)


def check_reduction(reduction: str, denominator: Any) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"reduction is {reduction!r}; choose 'mean', 'sum' or 'none'.")
    if denominator is not None and reduction != "mean":
        raise InputError(f"denominator has no meaning with reduction={reduction!r}; use reduction='mean'.")


def row_values(
    head: HeadLinear, features: Any, read_task: TaskReader, is_small: Callable[[int], bool], summed: bool
) -> RowValues:
    """`task.row_losses(head(features))`. `is_small` says whether so many rows are best left to plain autograd."""
    features = checked_features(features, head.in_features)
    shape = features.shape[:-1]
    if features.is_meta or in_transform() or (is_small(shape.numel()) and not is_sharded(first_parameter(head))):
        task = read_task(shape)
        if not _has_rows_worth_dropping(head, task):
            return RowValues(_dense(head, _without_ignored(head, features, task), task), task.weight.reshape(shape))
        return _bounded(head, features, lambda shape: task, summed)
    # A compiler that traced the bounded route would be free to keep all of its blocks.
    route = torch.compiler.disable(_bounded) if torch.compiler.is_compiling() else _bounded
    return route(head, features, read_task, summed)


def _has_rows_worth_dropping(head: HeadLinear, task: Task) -> bool:
    row_cost = head.in_features * head.out_features
    if not can_inspect(task.weight) or len(task) * row_cost < _WORTH_DROPPING:
        return False
    ignored = int((task.weight == 0).sum())
    return 8 * ignored >= len(task) and ignored * row_cost >= _WORTH_DROPPING


def _without_ignored(head: HeadLinear, features: Tensor, task: Task) -> Tensor:
    """Ignored rows become zeros, so that a NaN among them reaches no gradient on any route. A hook may want them."""
    if not can_inspect(task.weight) or task.weight.requires_grad or (task.weight.is_cpu and task.is_unweighted):
        return features
    if is_sparse(features) or why_not_fusable(head):
        return features
    return features.masked_fill((task.weight == 0).reshape(*features.shape[:-1], 1), 0)


def _dense(head: HeadLinear, features: Tensor, task: Task) -> Tensor:
    scores = head(features)
    expected = (*features.shape[:-1], head.out_features)
    if scores.shape != expected:
        raise InputError(f"the head gave scores of shape {tuple(scores.shape)}; its forward must return {expected}.")
    return task.row_losses(scores.reshape(-1, scores.shape[-1]))


def _bounded(head: HeadLinear, features: Tensor, read_task: TaskReader, summed: bool) -> RowValues:
    features = all_rows(head, features)
    task = read_task(features.shape[:-1])
    values = in_one_forward_pass(head, lambda whole, x: _in_blocks(whole, x, task, summed), features)
    return RowValues(values, task.weight.reshape(features.shape[:-1]))


def _in_blocks(head: HeadLinear, features: Tensor, task: Task, summed: bool) -> Tensor:
    if is_sharded(first_parameter(head)):
        return _over_shards(ClassShard(head), features, task)
    features = _without_ignored(head, features, task)
    rows, budget = flat(features), budget_of(head)
    if why_not_fusable(head) is None and can_fuse(task, at_least_float32(first_parameter(head).dtype)):
        return fused_loss(*head._operands(rows), task.capped(head._softcap), budget, summed)
    if fits_whole(head, len(task) * task.tables):
        return _dense(head, features, task)
    check_blocks_are_safe(head, features)
    row_bytes = _RECOMPUTED_TABLES * task.tables * table_bytes(head, 1)
    return recomputed_loss(head, rows, task, rows_within(budget, row_bytes))


def _over_shards(shard: ClassShard, features: Tensor, task: Task) -> Tensor:
    if task.target.requires_grad:
        task = replace(task, target=shard.replicated(task.target))
    shards = Shards(task, shard.all_classes)
    own_task = shards.task(shard.rank)
    own = _in_blocks(shard.head, shard.shared(features, task), own_task, summed=False)
    if own.requires_grad:
        own.register_hook(_refuse_second_derivatives)
    return shards.joined(shard.stacked(own))


def _refuse_second_derivatives(gradient: Tensor) -> None:
    """DTensor's exchange between the ranks would drop them in silence."""
    if torch.is_grad_enabled():
        raise InputError("a head that is sharded over its classes has no second derivatives; leave out create_graph.")
