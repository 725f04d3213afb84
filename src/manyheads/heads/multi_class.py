"""What the heads that pick one class for each row share."""

import math
from abc import abstractmethod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from manyheads.errors import InputError
from manyheads.heads.base import Head
from manyheads.heads.linear import first_parameter
from manyheads.heads.predictor import SMALLEST_PRIOR, Predictor, check_priors, on_same_device
from manyheads.heads.scoring import read_scores
from manyheads.losses.protocol import Loss
from manyheads.losses.statistics import SoftmaxDivergence, SoftmaxStatistics
from manyheads.losses.targets import LossOptions, TargetReader
from manyheads.losses.tasks import Task
from manyheads.tracing import require


class ClassPredictor(Predictor):
    """Probabilities that sum to 1, one class for each row, and prediction sets."""

    plural = "classes"
    fewest_classes = 2
    target_ndim = 1
    inapplicable: ClassVar = {"thresholds": "picks one class and has no thresholds; try mh.conformalize."}
    unfittable = "without rows"
    statistics, divergence = SoftmaxStatistics, SoftmaxDivergence

    def logits(self, scores: Tensor) -> Tensor:
        return self._shifted(self.head.evidence(self._tempered(scores)))

    def activation(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def log_probabilities(self, scores: Tensor) -> Tensor:
        return self.logits(scores).log_softmax(-1)

    def log_losses(self, scores: Tensor, target: Tensor) -> Tensor:
        log_probs = self.log_probabilities(scores)
        if target.is_floating_point():
            return -(log_probs * target).sum(-1, keepdim=True)
        return -log_probs.gather(-1, target[:, None])

    def read_task(self, loss: Loss, target: Any, reader: TargetReader) -> Task:
        return Task(loss, *reader.classes(target), self.head.out_features)

    @staticmethod
    def probabilities_of_some(logits: Tensor, log_normalizer: Tensor) -> Tensor:
        return (logits - log_normalizer).exp()

    def of_classes(self, classes: slice) -> Self:
        head = self.head
        probe = torch.linspace(-3, 3, head.out_features, device=first_parameter(head).device)[None]
        is_separate = head.out_features == head.num_classes and torch.allclose(
            head.evidence(probe)[:, classes], head.evidence(probe[:, classes]), atol=1e-6
        )
        if not is_separate:
            raise InputError(
                f"{type(head).__name__} needs all scores of a row on one rank, and its weight is sharded over them. "
                "Leave this head out of the tensor-parallel plan."
            )
        return super().of_classes(classes)

    def decision_scores(self, scores: Tensor) -> Tensor:
        """(..., K): the prediction is the first class at which this is largest."""
        return self.logits(scores)

    def decide(self, scores: Tensor) -> Tensor:
        if (thresholds := self.calibration.class_thresholds) is not None:
            return (self.logits(scores) - on_same_device(scores, thresholds).log()).argmax(-1)
        return self.decision_scores(scores).argmax(-1)

    @staticmethod
    def is_right(predicted: Tensor, target: Tensor) -> Tensor:
        return predicted == target

    def confidence(self, scores: Tensor) -> Tensor:
        return self.log_probabilities(scores).gather(-1, self.decide(scores)[..., None])[..., 0].exp()

    def thresholds_for(self, threshold: float, positive: int | None) -> dict[str, Tensor]:
        if positive is None:
            raise InputError(
                f"threshold is for two classes or for labels, and this model picks one of {self.head.num_classes}."
            )
        pair = [1 - threshold, threshold] if positive else [threshold, 1 - threshold]
        return {"class_thresholds": torch.tensor(pair, dtype=torch.float32, device="cpu")}

    def runner_up(self, scores: Tensor, target: Tensor) -> Tensor:
        classes = target if target.ndim == 1 else target.argmax(-1)
        return self.logits(scores).scatter(-1, classes[:, None], -math.inf).argmax(-1)

    def sets(self, scores: Tensor) -> Tensor:
        cutoffs, hold = self.calibration.cutoffs, self.calibration.cutoffs_hold
        if cutoffs is None or hold is None:
            raise InputError("this head has no conformal cut-off; call mh.conformalize after fitting and calibrating.")
        require(hold, "this head has changed since its conformal cut-off was set; call mh.conformalize again.")
        return ~(self.log_probabilities(scores) < on_same_device(scores, cutoffs))

    @staticmethod
    def checked_priors(priors: Tensor, name: str) -> Tensor:
        valid = (priors >= 0) & priors.isfinite() & (priors.sum() > 0)
        check_priors(priors, valid, name, "shares or counts that are not negative, and not all 0")
        return priors / priors.sum()

    @staticmethod
    def prior_shift(new: Tensor, old: Tensor) -> Tensor:
        return (new.clamp(min=SMALLEST_PRIOR) / old).log().masked_fill(old == 0, 0)

    @staticmethod
    def is_unfittable(priors: Tensor) -> Tensor:
        return priors == 0

    @staticmethod
    def balanced(task: Task) -> LossOptions:
        totals = task.class_totals().float()
        return {"class_weight": torch.where(totals > 0, totals.sum() / totals / totals.count_nonzero(), 1)}

    @staticmethod
    def weighted(weights: Tensor) -> LossOptions:
        return {"class_weight": weights}


class MultiClassHead(Head):
    """The base of heads whose K probabilities sum to 1. It takes the arguments of `Head`.

    A subclass defines `read_target`, which chooses the loss, and `evidence`, which reads the scores.

    Example:
        >>> from manyheads.losses.rules import BinaryCrossEntropy
        >>> from manyheads.losses.tasks import OneHotTask
        >>> class OddsHead(mh.MultiClassHead):
        ...     def read_target(self, target, reader):
        ...         return OneHotTask(BinaryCrossEntropy(crisp=False), *reader.classes(target), self.num_classes)
        ...     def evidence(self, tempered):
        ...         return tempered
        >>> OddsHead(16, 5).predict_proba(torch.randn(8, 16)).shape
        torch.Size([8, 5])
    """

    multilabel = False
    predictor_class: ClassVar[type[Predictor]] = ClassPredictor

    @abstractmethod
    def evidence(self, tempered: Tensor) -> Tensor:
        """Log-probabilities (..., K), up to a constant, from `tempered`: the scores (..., M) over the temperature.

        Example:
            >>> mh.OneVsRestHead(16, 2).evidence(torch.zeros(2)).exp()
            tensor([0.5000, 0.5000])
        """

    def predict_set(self, features: Tensor) -> Tensor:
        """Booleans (..., K) for features (..., D): classes that hold the true one as often as `conformalize` was asked.

        Example:
            >>> head, features = mh.SoftmaxHead(16, 5), torch.randn(50, 16)
            >>> mh.conformalize(head, features, torch.randint(5, (50,)), coverage=0.9)
            >>> head.predict_set(features).shape
            torch.Size([50, 5])
        """
        return read_scores(self, features, self.predictor().sets)
