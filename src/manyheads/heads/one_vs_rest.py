"""One yes-or-no model for each class."""

from typing import Any

import torch
from torch import Tensor

from manyheads._utils.matrix import upcast
from manyheads.heads.multi_class import MultiClassHead
from manyheads.heads.predictor import Predictor, on_same_device
from manyheads.heads.scoring import read_scores
from manyheads.losses import builtin
from manyheads.losses.rules import BinaryCrossEntropy, log_sigmoid
from manyheads.losses.targets import TargetReader
from manyheads.losses.tasks import OneHotTask, Task


class OneVsRestHead(MultiClassHead):
    """K logistic regressions in one matrix. Their sigmoids are normalised to give probabilities.

    Args:
        in_features: D. Features have shape (..., D).
        num_classes: K. Scores and probabilities have shape (..., K).
        bias, device, dtype, memory_budget, logit_scale, softcap: As in `Head`.

    Examples:
        >>> head, features = mh.OneVsRestHead(16, 5), torch.randn(8, 16)
        >>> head.loss(features, torch.randint(5, (8,))).backward()
    """

    @builtin.equals(builtin.one_vs_rest)
    def read_target(self, target: Any, reader: TargetReader) -> Task:
        target, weight = reader.classes(target)
        crisp = not target.is_floating_point()
        loss = BinaryCrossEntropy(reader.smoothing(), 1 / self.num_classes, reader.pos_weight(), crisp)
        return OneHotTask(loss, target, weight, self.num_classes)

    def evidence(self, tempered: Tensor) -> Tensor:
        return log_sigmoid(tempered)

    def sigmoids(self, features: Tensor) -> Tensor:
        """(..., K) for features (..., D): each model's own, uncalibrated probability. They need not sum to 1.

        Examples:
            >>> mh.OneVsRestHead(16, 5).sigmoids(torch.randn(8, 16)).shape
            torch.Size([8, 5])
        """
        return read_scores(self, features, lambda scores: upcast(scores).sigmoid())

    def _decision_scores(self, scores: Tensor, predictor: Predictor) -> Tensor:
        """Large scores all have a sigmoid of 1, so they are compared as they are unless the priors have moved."""
        if predictor.calibration.prior_shift is not None:
            return predictor.logits(scores)
        pins = predictor.calibration.pins
        return scores if pins is None else scores.masked_fill(on_same_device(scores, pins) < 0, -torch.inf)
