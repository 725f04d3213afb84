"""The tasks behind `log_prob`, `entropy` and `kl_div`, which read a head's scores as its probabilities do."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from manyheads._utils.devices import to_device
from manyheads._utils.matrix import Rows, take_rows
from manyheads._utils.tracing import can_inspect
from manyheads.errors import InputError
from manyheads.heads.blocks import check_blocks_are_safe, fits_whole, flat
from manyheads.heads.class_shards import all_rows
from manyheads.heads.linear import checked_features, first_parameter
from manyheads.heads.predictor import Predictor
from manyheads.heads.sharding import gathered, is_sharded, unsharded
from manyheads.losses.protocol import Loss
from manyheads.losses.replay import Replay
from manyheads.losses.shaped import shaped
from manyheads.losses.statistics import SigmoidDivergence, SigmoidStatistics, SoftmaxDivergence, SoftmaxStatistics
from manyheads.losses.targets import TargetReader
from manyheads.losses.tasks import LabelTask, Task

TABLES = 2  # times the memory of a loss, for the entropy's terms or the teacher's scores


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
