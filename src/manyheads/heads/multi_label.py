"""One yes-or-no model for each label, where a row may have any number of labels."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from manyheads.heads.base import Head
from manyheads.heads.calibrated import fitted_state
from manyheads.heads.predictor import SMALLEST_PRIOR, Predictor, check_priors, on_same_device
from manyheads.losses.protocol import Loss
from manyheads.losses.rules import BinaryCrossEntropy, log_sigmoid
from manyheads.losses.statistics import SigmoidDivergence, SigmoidStatistics
from manyheads.losses.targets import LossOptions, TargetReader
from manyheads.losses.tasks import LabelTask, Task


class LabelPredictor(Predictor):
    """An independent probability for each label, and a threshold above which it is predicted."""

    plural = "labels"
    fewest_classes = 1
    target_ndim = 2
    inapplicable: ClassVar = {
        "cutoffs": "has thresholds, not prediction sets; use mh.tune_thresholds and predict.",
        "class_thresholds": "has a threshold for each label; set head.thresholds.",
    }
    unfittable = "always 0 or always 1"
    statistics, divergence = SigmoidStatistics, SigmoidDivergence

    def logits(self, scores: Tensor) -> Tensor:
        return self._shifted(self._tempered(scores))

    def activation(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def log_probabilities(self, scores: Tensor) -> Tensor:
        return log_sigmoid(self.logits(scores))

    def log_losses(self, scores: Tensor, target: Tensor) -> Tensor:
        return BinaryCrossEntropy(crisp=False).pointwise(self.logits(scores), target)

    def read_task(self, loss: Loss, target: Any, reader: TargetReader) -> Task:
        table, weight, _ = reader.labels(target)
        return LabelTask(loss, table, weight, self.head.num_classes)

    @staticmethod
    def probabilities_of_some(logits: Tensor, log_normalizer: Tensor) -> Tensor:
        return logits.sigmoid()

    def decide(self, scores: Tensor) -> Tensor:
        return self.probabilities(scores) > on_same_device(scores, self.calibration.thresholds)

    @staticmethod
    def is_right(predicted: Tensor, target: Tensor) -> Tensor:
        return ((predicted == (target > 0.5)) | (target < 0)).all(-1)

    def confidence(self, scores: Tensor) -> Tensor:
        logits = self.logits(scores)
        return log_sigmoid(logits.where(self.decide(scores), -logits)).sum(-1).exp()

    def thresholds_for(self, threshold: float, positive: int | None) -> dict[str, Tensor]:
        return {"thresholds": torch.tensor(float(threshold), dtype=torch.float32, device="cpu")}

    def runner_up(self, scores: Tensor, target: Tensor) -> Tensor:
        return torch.where(target < 0, target, 1 - target)

    def tuned_decisions(self) -> dict[str, list[float]]:
        return {"thresholds": torch.as_tensor(self.calibration.thresholds).expand(self.head.num_classes).tolist()}

    @staticmethod
    def checked_priors(priors: Tensor, name: str) -> Tensor:
        check_priors(priors, (priors >= 0) & (priors <= 1), name, "shares from 0 to 1")
        return priors

    @staticmethod
    def prior_shift(new: Tensor, old: Tensor) -> Tensor:
        shift = new.logit(SMALLEST_PRIOR) - old.logit(SMALLEST_PRIOR)
        return shift.masked_fill(LabelPredictor.is_unfittable(old), 0)

    @staticmethod
    def is_unfittable(priors: Tensor) -> Tensor:
        return (priors == 0) | (priors == 1)

    @staticmethod
    def balanced(task: Task) -> LossOptions:
        positive, known = task.prior_weights().float()
        return {"pos_weight": torch.where((positive > 0) & (positive < known), known / positive - 1, 1)}

    @staticmethod
    def weighted(weights: Tensor) -> LossOptions:
        return {"pos_weight": weights}


class MultiLabelHead(Head):
    """K independent logistic regressions. A label is predicted where its probability is above its threshold.

    Args:
        in_features: D. Features have shape (..., D).
        num_classes: K, the number of labels. Scores, probabilities and predictions have shape (..., K).
        bias, device, dtype, memory_budget, logit_scale, softcap: As in `Head`.

    Example:
        >>> head, features = mh.MultiLabelHead(16, 3), torch.randn(2, 16)
        >>> head.loss(features, torch.tensor([[1, 0, 1], [0, 0, 0]])).backward()
        >>> head.predict(features).shape
        torch.Size([2, 3])
    """

    multilabel = True
    predictor_class = LabelPredictor

    @property
    def thresholds(self) -> Tensor:
        """(K,): the probability above which each label is predicted. 0.5 until they are tuned or set.

        Example:
            >>> head = mh.MultiLabelHead(16, 2)
            >>> head.thresholds = 0.3
            >>> head.thresholds[0] = 0.8
            >>> head.thresholds
            tensor([0.8000, 0.3000])
        """
        return fitted_state(self).editable("thresholds")

    def read_target(self, target: Any, reader: TargetReader) -> Task:
        reader.refuse("class_weight", "a multi-label row has no single class; use pos_weight or sample_weight.")
        table, weight, crisp = reader.labels(target)
        loss = BinaryCrossEntropy(reader.smoothing(), pos_weight=reader.pos_weight(), crisp=crisp)
        return LabelTask(loss, table, weight, self.num_classes)
