"""One yes-or-no model for each label, where a row may have any number of labels."""

from typing import Any

from torch import Tensor

from manyheads.heads.base import Head
from manyheads.losses.rules import BinaryCrossEntropy, log_sigmoid
from manyheads.losses.targets import TargetReader
from manyheads.losses.tasks import LabelTask, Task


class MultiLabelHead(Head):
    """K independent logistic regressions. A label is predicted where its probability is above its threshold."""

    multilabel = True
    thresholds: Tensor  # (K,), 0.5 until they are tuned or set

    def read_target(self, target: Any, reader: TargetReader) -> Task:
        reader.refuse("class_weight", "a multi-label row has no single class; use pos_weight or sample_weight.")
        table, weight, crisp = reader.labels(target)
        rule = BinaryCrossEntropy(reader.smoothing(), pos_weight=reader.pos_weight(), crisp=crisp)
        return LabelTask(rule, table, weight, self.num_classes)

    def log_odds(self, scores: Tensor, temperature: float | None = None) -> Tensor:
        return self.tempered(scores, temperature) + self.prior_shift

    def log_probabilities(self, scores: Tensor, temperature: float | None = None) -> Tensor:
        return log_sigmoid(self.log_odds(scores, temperature))

    def probabilities(self, scores: Tensor) -> Tensor:
        return self.log_odds(scores).sigmoid()

    def log_losses(self, scores: Tensor, target: Tensor, temperature: float | None = None) -> Tensor:
        return BinaryCrossEntropy(crisp=False).terms(self.log_odds(scores, temperature), target)

    def decide(self, scores: Tensor) -> Tensor:
        return self.probabilities(scores) > self.thresholds

    def fitted_shapes(self) -> dict[str, tuple[int, ...]]:
        return super().fitted_shapes() | {"thresholds": (self.num_classes,)}

    def forget_decisions(self) -> None:
        self.thresholds.fill_(0.5)
