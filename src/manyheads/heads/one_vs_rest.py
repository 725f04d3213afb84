"""One yes-or-no model for each class."""

from typing import Any

import torch
from torch import Tensor

from manyheads.heads.multi_class import MultiClassHead
from manyheads.losses.rules import BinaryCrossEntropy, log_sigmoid
from manyheads.losses.targets import TargetReader
from manyheads.losses.tasks import OneHotTask, Task
from manyheads.memory import widened


class OneVsRestHead(MultiClassHead):
    """K logistic regressions in one matrix. Their sigmoids are normalised to give probabilities."""

    def read_target(self, target: Any, reader: TargetReader) -> Task:
        target, weight = reader.classes(target)
        crisp = not target.is_floating_point()
        rule = BinaryCrossEntropy(reader.smoothing(), 1 / self.num_classes, reader.pos_weight(), crisp)
        return OneHotTask(rule, target, weight, self.num_classes)

    def sigmoids(self, features: Tensor) -> Tensor:
        """(..., K): each model's own, uncalibrated probability. They need not sum to 1, and all may say no."""
        return self.read(features, lambda scores: widened(scores).sigmoid())

    def claims(self, scores: Tensor) -> Tensor:
        return scores > 0

    def evidence(self, tempered: Tensor) -> Tensor:
        return log_sigmoid(tempered)

    def preference(self, scores: Tensor) -> Tensor:
        # Large scores all have a sigmoid of 1, so they are compared as they are unless the priors have moved.
        moved = (self.prior_shift != 0).any()
        return torch.where(moved, self.evidence(self.tempered(scores)) + self.prior_shift, scores)
