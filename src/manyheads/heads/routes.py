"""From features and a target to a value for each row, by whichever route suits the head and keeps to its budget."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from manyheads._utils.matrix import is_plain, is_sparse
from manyheads._utils.memory import at_least_float32, rows_within
from manyheads._utils.tracing import can_inspect, can_read, in_transform
from manyheads.errors import InputError
from manyheads.heads.blocks import budget_of, check_blocks_are_safe, fits_whole, flat, has_room, table_bytes
from manyheads.heads.class_shards import ClassShard, all_rows
from manyheads.heads.linear import HeadLinear, first_parameter, why_not_fusable
from manyheads.heads.sharding import in_one_forward_pass, is_sharded
from manyheads.losses.builtin import builtin_loss
from manyheads.losses.fused import can_fuse, fused_loss
from manyheads.losses.recomputed import recomputed_loss
from manyheads.losses.shards import Shards
from manyheads.losses.targets import LossOptions, Route
from manyheads.losses.tasks import Task, mean_of

Reduction = Literal["mean", "sum", "none"]
TaskReader = Callable[[torch.Size, Route], Task]  # which is given the leading shape of the features

_RECOMPUTED_TABLES = 8  # of the size of the scores, which leaves room for whatever a hook or an adapter makes
# A batch that fits the budget is still walked if that spares a product of so many multiplications. A row is worth
# leaving out only if it has so many scores, since it takes a copy of the others' features.
_WORTH_DROPPING, _FEWEST_DROPPED_SCORES = 2**22, 256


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
        return mean_of(self.values.sum(), self.weight.sum() if denominator is None else denominator)


def check_reduction(reduction: str, denominator: Any) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"reduction is {reduction!r}; choose 'mean', 'sum' or 'none'.")
    if denominator is not None and reduction != "mean":
        raise InputError(f"denominator has no meaning with reduction={reduction!r}; use reduction='mean'.")


def ordinary_loss(
    head: HeadLinear, features: Any, target: Any, options: LossOptions, reduction: Reduction, denominator: Any
) -> Tensor | None:
    """The two calls that a head replaces, `linear` and torch's own loss. None unless the head has a weight of its own,
    is called eagerly, and has room for the logits."""
    weight = head._parameters.get("weight")
    if type(features) is not Tensor or not is_plain(weight) or weight.ndim != 2 or not can_inspect(features):
        return None
    (classes, width), given = weight.shape, tuple(features.shape)
    shape = (*given[:-1], classes)
    if given[-1:] != (width,) or not has_room(math.prod(shape), weight, head.memory_budget, features):
        return None
    if (builtin := builtin_loss(head, target, shape, weight, options)) is None:
        return None
    if builtin.is_counted is not None and _has_rows_worth_dropping(head, builtin.is_counted):
        return None
    return builtin.of(_logits(head, features, builtin.is_counted, shape), reduction, denominator)


def logit_values(task: Task, logits: Tensor) -> RowValues:
    return RowValues(task.row_losses(logits.reshape(-1, logits.shape[-1])), task.weight.reshape(logits.shape[:-1]))


def row_values(head: HeadLinear, features: Tensor, read_task: TaskReader, is_small: bool, summed: bool) -> RowValues:
    """`task.row_losses(head(features))`. A batch that `is_small` is best left to plain autograd."""
    if features.is_meta or in_transform() or (is_small and not is_sharded(first_parameter(head))):
        task = read_task(features.shape[:-1], "dense")
        is_counted = _counted_rows(task)
        if not _has_rows_worth_dropping(head, is_counted):
            return _dense(head, features, task, is_counted)
        return _bounded(head, features, lambda shape, route: task, summed)
    # A compiler that traced the bounded route would be free to keep all of its blocks.
    route = torch.compiler.disable(_bounded) if torch.compiler.is_compiling() else _bounded
    return route(head, features, read_task, summed)


def _has_rows_worth_dropping(head: HeadLinear, is_counted: Tensor | None) -> bool:
    if is_counted is None or not can_read(is_counted) or head.out_features < _FEWEST_DROPPED_SCORES:
        return False
    ignored = len(is_counted) - int(is_counted.sum())
    return 8 * ignored >= len(is_counted) and ignored * head.in_features * head.out_features >= _WORTH_DROPPING


def _logits(head: HeadLinear, features: Tensor, is_counted: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    logits = head(features if is_counted is None else _with_finite_ignored_rows(head, features, is_counted))
    if logits.shape != shape:
        raise InputError(f"the head gave scores of shape {tuple(logits.shape)}; its forward must return {shape}.")
    return logits


def _dense(head: HeadLinear, features: Tensor, task: Task, is_counted: Tensor | None) -> RowValues:
    return logit_values(task, _logits(head, features, is_counted, (*features.shape[:-1], head.out_features)))


def _counted_rows(task: Task) -> Tensor | None:
    """Booleans, or None if all rows count. They all do in the gradient of weights that are learnt."""
    return None if task.can_skip_weights or task.weight.requires_grad else task.weight != 0


def _with_finite_ignored_rows(head: HeadLinear, features: Tensor, is_counted: Tensor) -> Tensor:
    """A NaN in an ignored row must reach no gradient, as on the routes that leave such rows out."""
    if is_sparse(features) or (can_read(features) and math.isfinite(features.detach().sum())):
        return features
    stand_in: Any = features.nan_to_num(0, 0, 0) if why_not_fusable(head) else 0  # a hook may read the finite entries
    return features.where(is_counted.view(*features.shape[:-1], 1), stand_in)


def _bounded(head: HeadLinear, features: Tensor, read_task: TaskReader, summed: bool) -> RowValues:
    features = all_rows(head, features)
    task = read_task(features.shape[:-1], "bounded")
    values = in_one_forward_pass(head, lambda whole, x: _in_blocks(whole, x, task, summed), features)
    return RowValues(values, task.weight.reshape(features.shape[:-1]))


def _in_blocks(head: HeadLinear, features: Tensor, task: Task, summed: bool) -> Tensor:
    if is_sharded(first_parameter(head)):
        return _over_shards(ClassShard(head), features, task)
    if (is_counted := _counted_rows(task)) is not None:  # a scale that is learnt still sees every row
        features = _with_finite_ignored_rows(head, features, is_counted)
    budget = budget_of(head)
    if why_not_fusable(head) is None and can_fuse(task, at_least_float32(first_parameter(head).dtype)):
        return fused_loss(*head._operands(flat(features)), task.shaped(softcap=head._softcap), budget, summed)
    if fits_whole(head, len(task) * task.tables):
        return _dense(head, features, task, None).values
    check_blocks_are_safe(head, features)
    row_bytes = _RECOMPUTED_TABLES * task.tables * table_bytes(head, 1)
    return recomputed_loss(head, flat(features), task, rows_within(budget, row_bytes))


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
