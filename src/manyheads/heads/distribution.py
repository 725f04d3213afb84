"""The tasks behind `log_prob`, `entropy` and `kl_div`, which read a head's scores as its probabilities do."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from manyheads.devices import to_device
from manyheads.errors import InputError
from manyheads.heads.blocks import check_blocks_are_safe, fits_whole, flat
from manyheads.heads.class_shards import all_rows
from manyheads.heads.linear import checked_features, first_parameter
from manyheads.heads.predictor import Predictor
from manyheads.heads.sharding import gathered, is_sharded, unsharded
from manyheads.losses.protocol import Loss
from manyheads.losses.replay import Replay
from manyheads.losses.shaped import Composed, Tempered
from manyheads.losses.targets import TargetReader
from manyheads.losses.tasks import Task
from manyheads.matrix import Rows, take_rows
from manyheads.memory import upcast
from manyheads.tracing import can_inspect

TABLES = 2  # times the memory of a loss, for the entropy's terms or the teacher's scores


@dataclass(frozen=True)
class Logits:
    """From raw scores to the calibrated logits, over one more temperature."""

    predictor: Predictor
    temperature: float

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, int | float) and 0 < self.temperature < math.inf):
            raise InputError(f"temperature is {self.temperature!r}; give one finite number above 0.")

    def __call__(self, scores: Tensor) -> Tensor:
        logits = upcast(scores) if self.predictor.logits_are_scores else self.predictor.logits(scores)
        return logits if self.temperature == 1 else logits / self.temperature

    def of_classes(self, classes: slice) -> "Logits":
        return replace(self, predictor=self.predictor.of_classes(classes))

    def before(self, loss: Loss) -> Loss:
        if not self.predictor.logits_are_scores:
            return Composed(self, loss)
        return loss if self.temperature == 1 else Tempered(loss, self.temperature)


@dataclass(frozen=True)
class TeacherTask(Task):
    """The target holds a teacher's features. The loss reads its logits, which are made for one block at a time."""

    score: Callable[[Tensor], Tensor]
    logits: Logits
    tables: ClassVar[int] = TABLES

    def loss_target(self, rows: Rows) -> Tensor:
        return self.block_target(rows)(slice(None))

    def _sources(self) -> list[Tensor]:
        return [self.target, *self.logits.predictor.head.parameters()]

    def block_target(self, rows: Rows) -> Callable[[slice], Tensor]:
        with torch.no_grad():
            scores = self.score(take_rows(self.target, rows))
        return lambda part: to_device(self.logits(scores[part]).detach(), self.weight.device)


def statistics_task(logits: Logits, target: Any, reader: TargetReader, with_entropy: bool) -> Task:
    """With no target, the cross-entropy means nothing."""
    predictor = logits.predictor
    loss, scores = logits.before(predictor.statistics(with_entropy)), predictor.head.out_features
    if target is not None:
        return predictor.read_task(loss, target, reader)
    weight = reader.every_row()
    return Task(loss, torch.zeros_like(weight, dtype=torch.long), weight, scores)


def divergence_task(logits: Logits, teacher: Any, features: Any, reader: TargetReader) -> Task:
    student = logits.predictor.head
    if not hasattr(teacher, "predictor"):
        raise InputError(f"teacher is a {type(teacher).__name__}; give a head, such as SoftmaxHead.from_linear(layer).")
    if (teacher.num_classes, teacher.multilabel) != (student.num_classes, student.multilabel):
        raise InputError(
            f"the teacher has {teacher.num_classes:,} {teacher.predictor_class.plural} and this head "
            f"{student.num_classes:,} {student.predictor_class.plural}; they must have the same."
        )
    features = all_rows(teacher, checked_features(features, teacher.in_features)).detach()
    if features.shape[:-1] != reader.shape:
        raise InputError(
            f"teacher_features have shape {tuple(features.shape)}; give one row for each of the head's: {reader.shape}."
        )
    teacher_logits, device = replace(logits, predictor=teacher.predictor()), first_parameter(teacher).device
    score = teacher
    if can_inspect(features):
        if is_sharded(first_parameter(teacher)):
            teacher = unsharded(teacher, lambda parameter: gathered(parameter.detach()))
        if not fits_whole(student, features.shape[:-1].numel() * TABLES):
            check_blocks_are_safe(teacher, features)
        score = Replay(teacher, device)  # which keeps today's autocast, for a walk that runs without or in backward
    loss, rows = logits.before(logits.predictor.divergence()), to_device(flat(features), device)
    return TeacherTask(loss, rows, reader.every_row(), student.out_features, score, teacher_logits)
