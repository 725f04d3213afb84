"""From features and a target to a value for each row, by whichever route suits the head and keeps to its budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from manyheads._utils.devices import can_inspect, can_read, in_transform, to_device
from manyheads._utils.matrix import Rows, at_least_float32, is_plain, is_sparse, rows_within, take_rows
from manyheads.errors import InputError
from manyheads.heads.linear import HeadLinear, checked_features, first_parameter, why_not_fusable
from manyheads.heads.predictor import Predictor
from manyheads.heads.scoring import budget_of, check_blocks_are_safe, fits_whole, flat, has_room, table_bytes
from manyheads.heads.sharding import ClassShard, all_rows, gathered, in_one_forward_pass, is_sharded, unsharded
from manyheads.losses.builtin import builtin_loss
from manyheads.losses.fused import can_fuse, fused_loss
from manyheads.losses.recomputed import Replay, recomputed_loss
from manyheads.losses.rules import Loss, shaped
from manyheads.losses.shards import Shards, SigmoidDivergence, SigmoidStatistics, SoftmaxDivergence, SoftmaxStatistics
from manyheads.losses.targets import LossOptions, Route, TargetReader
from manyheads.losses.tasks import LabelTask, Task, mean_of

Reduction = Literal["mean", "sum", "none"]
TaskReader = Callable[[torch.Size, Route], Task]  # which is given the leading shape of the features

_RECOMPUTED_TABLES = 8  # of the size of the scores, which leaves room for whatever a hook or an adapter makes
# A batch that fits the budget is still walked if that spares a product of so many multiplications. A row is worth
# leaving out only if it has so many scores, since it takes a copy of the others' features.
_WORTH_DROPPING, _FEWEST_DROPPED_SCORES = 2**22, 256
TABLES = 2  # times the memory of a loss, for the entropy's terms or the teacher's scores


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


class Logits:
    """From raw scores to the calibrated logits, over one more temperature."""

    def __init__(self, predictor: Predictor, temperature: float) -> None:
        if not (isinstance(temperature, int | float) and 0 < temperature < math.inf):
            raise InputError(f"temperature is {temperature!r}; give one finite number above 0.")
        self.predictor, self.temperature = predictor, temperature

    def __call__(self, scores: Tensor) -> Tensor:
        logits = self.predictor.logits(scores)
        return logits if self.temperature == 1 else logits / self.temperature

    def of_classes(self, classes: slice) -> "Logits":
        return Logits(self.predictor.of_classes(classes), self.temperature)

    def before(self, loss: Loss) -> Loss:
        own = self.predictor.calibration
        is_uncalibrated = own.temperature is None and own.prior_shift is None and own.pins is None
        if is_uncalibrated and self.predictor.head._has_scores_for_logits():
            return shaped(loss, temperature=self.temperature)
        return shaped(loss, calibrate=self)


@dataclass(frozen=True)
class TeacherTask(Task):
    """The target holds a teacher's features. The loss reads its raw scores, which are made for one block at a time."""

    score: Callable[[Tensor], Tensor]
    teacher: Any
    tables: ClassVar[int] = TABLES

    def compact_target(self, rows: Rows) -> Tensor:
        """Rows of weight 0 get scores of 0, so that a NaN among them reaches no gradient."""
        scores = self._scores(rows)
        if self.can_skip_weights or self.weight.requires_grad:
            return scores
        return scores.masked_fill(take_rows(self.weight, rows)[:, None] == 0, 0)

    def block_target(self, rows: Rows) -> Callable[[slice], Tensor]:
        return self._scores(rows).__getitem__  # a block has no rows of weight 0

    def _scores(self, rows: Rows) -> Tensor:
        with torch.no_grad():
            return to_device(self.score(take_rows(self.target, rows)), self.weight.device)

    def _sources(self) -> list[Tensor]:
        return [self.target, *self.teacher.parameters()]


def statistics_task(logits: Logits, target: Any, reader: TargetReader, with_entropy: bool) -> Task:
    """With no target, the cross-entropy means nothing."""
    head = logits.predictor.head
    loss = logits.before(SigmoidStatistics(with_entropy) if head.multilabel else SoftmaxStatistics(with_entropy))
    if target is None:
        weight = reader.every_row()
        return Task(loss, torch.zeros_like(weight, dtype=torch.long), weight, head.out_features)
    if head.multilabel:
        table, weight, _ = reader.labels(target)
        return LabelTask(loss, table, weight, head.out_features)
    return Task(loss, *reader.classes(target), head.out_features)


def divergence_task(logits: Logits, teacher: Any, features: Any, reader: TargetReader) -> Task:
    student = logits.predictor.head
    if not hasattr(teacher, "predictor"):
        raise InputError(f"teacher is a {type(teacher).__name__}; give a head, such as SoftmaxHead.from_linear(layer).")
    if (teacher.num_classes, teacher.multilabel) != (student.num_classes, student.multilabel):
        raise InputError(
            f"the teacher has {_outputs(teacher)} and this head {_outputs(student)}; they must have the same."
        )
    features = all_rows(teacher, checked_features(features, teacher.in_features)).detach()
    if features.shape[:-1] != reader.shape:
        raise InputError(
            f"teacher_features have shape {tuple(features.shape)}; "
            f"give one row for each of the head's: {tuple(reader.shape)}."
        )
    teacher_logits, device = Logits(teacher.predictor(), logits.temperature), first_parameter(teacher).device
    score = teacher
    if can_inspect(features):
        if is_sharded(first_parameter(teacher)):
            score = unsharded(teacher, lambda parameter: gathered(parameter.detach()))
        if not fits_whole(student, features.shape[:-1].numel() * TABLES):
            check_blocks_are_safe(score, features)
        score = Replay(score, device)  # which keeps today's autocast, for a walk that runs without or in backward
    loss = logits.before((SigmoidDivergence if student.multilabel else SoftmaxDivergence)(teacher_logits))
    rows = to_device(flat(features), device)
    return TeacherTask(loss, rows, reader.every_row(), student.out_features, score, teacher)


def _outputs(head: Any) -> str:
    return f"{head.num_classes:,} {'labels' if head.multilabel else 'classes'}"
