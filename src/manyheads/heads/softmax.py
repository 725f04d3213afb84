"""One score for each class, all in competition."""

from typing import Any

from torch import Tensor

from manyheads.heads.multi_class import MultiClassHead
from manyheads.losses.rules import CrossEntropy
from manyheads.losses.targets import TargetReader
from manyheads.losses.tasks import Task
from manyheads.memory import widened


class SoftmaxHead(MultiClassHead):
    """p = softmax(Wx + b), trained by cross-entropy. The prediction is the largest score."""

    def read_target(self, target: Any, reader: TargetReader) -> Task:
        reader.refuse("pos_weight", "a softmax has no yes-or-no scores; use class_weight.")
        return Task(CrossEntropy(reader.smoothing()), *reader.classes(target), self.num_classes)

    def evidence(self, tempered: Tensor) -> Tensor:
        return tempered

    def preference(self, scores: Tensor) -> Tensor:
        return widened(scores) + self.temperature * self.prior_shift
