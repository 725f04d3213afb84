"""How raw scores are read as probabilities and predictions: of one class for each row, or of any number of labels."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from manyheads._utils.devices import require
from manyheads._utils.matrix import upcast
from manyheads._utils.products import best_first
from manyheads.errors import InputError
from manyheads.heads.fitted import Calibration, check_applies
from manyheads.heads.linear import first_parameter
from manyheads.heads.sharding import ClassShard
from manyheads.losses.rules import BinaryCrossEntropy, log_sigmoid


class TopK(NamedTuple):
    probabilities: Tensor
    indices: Tensor


class Predictor(ABC):
    """Reads one head's raw scores (..., M) under one calibration, which was checked when the predictor was made."""

    def __init__(self, head: Any, calibration: Calibration) -> None:
        self.head, self.calibration = head, calibration

    def logits(self, scores: Tensor) -> Tensor:
        """(..., K): what `activation` turns into the probabilities, and what a change of priors is added to."""
        calibration, logits = self.calibration, upcast(scores)
        if calibration.temperature is not None:
            logits = logits / on_same_device(scores, calibration.temperature)
        if not self.head.multilabel:
            pins = calibration.pins
            logits = self.head.evidence(logits if pins is None else self.head._pinned(logits, pins))
        for shift in (calibration.prior_shift, calibration.pins):
            if shift is not None:
                logits = logits + on_same_device(scores, shift)
        return logits

    def probabilities(self, scores: Tensor) -> Tensor:
        return self.activation(self.logits(scores))

    @abstractmethod
    def activation(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def log_probabilities(self, scores: Tensor) -> Tensor: ...

    def log_odds(self, scores: Tensor) -> Tensor:
        """(..., K): they rank rows as the probabilities do, and still tell apart those that round to 1."""
        logits = self.logits(scores)
        if self.head.multilabel:
            return logits
        likeliest, log_probs = logits.argmax(-1, keepdim=True), logits.log_softmax(-1)
        others = log_probs.scatter(-1, likeliest, -torch.inf).logsumexp(-1, keepdim=True)
        return log_probs - log_probs.exp().neg_().log1p_().scatter_(-1, likeliest, others)

    @abstractmethod
    def log_losses(self, scores: Tensor, target: Tensor) -> Tensor:
        """−log of the probability given to the target: (n, 1) for classes, (n, K) for labels."""

    @abstractmethod
    def decide(self, scores: Tensor) -> Tensor:
        """Class indices (...), or booleans (..., K) for labels."""

    @abstractmethod
    def confidence(self, scores: Tensor) -> Tensor:
        """(...): the probability that the prediction is right."""

    @property
    def has_unsure(self) -> bool:
        return self.calibration.min_confidence is not None

    def is_too_low(self, confidence: Tensor) -> Tensor:
        """Booleans: the predictions that are unsure."""
        if self.calibration.min_confidence is None:
            raise InputError("this model marks no row as unsure; train it with min_accuracy.")
        return confidence < on_same_device(confidence, self.calibration.min_confidence)

    def unsure(self, scores: Tensor) -> Tensor:
        return self.is_too_low(self.confidence(scores))

    @property
    def has_sets(self) -> bool:
        return self.calibration.cutoffs is not None

    def sets(self, scores: Tensor) -> Tensor:
        """(..., K) booleans: the conformal prediction sets."""
        check_applies(self.head, "cutoffs")
        if self.calibration.cutoffs is None:
            raise InputError("this head has no conformal cut-off; call mh.conformalize after fitting and calibrating.")
        message = "this head has changed since its conformal cut-off was set; call mh.conformalize again."
        require(self.calibration.cutoffs_hold, message)
        return ~(self.log_probabilities(scores) < on_same_device(scores, self.calibration.cutoffs))

    def top_k(self, scores: Tensor, k: int) -> TopK:
        best, indices = best_first(self.log_probabilities(scores), k)
        return TopK(best.exp(), indices)

    def top_k_of_shards(self, shard: ClassShard, scores: Tensor, k: int) -> TopK:
        """From the scores (n, K of this rank). Only each rank's best k are exchanged."""
        logits = self.of_classes(shard.classes).logits(scores)
        widths = [min(k, size) for size in shard.sizes]
        own, indices = best_first(logits, min(k, logits.shape[1]))
        best, places = best_first(shard.side_by_side(own, widths), k)
        classes = shard.side_by_side(indices + shard.classes.start, widths).gather(-1, places)
        if self.head.multilabel:
            return TopK(best.sigmoid(), classes)
        return TopK((best - shard.stacked(logits.logsumexp(-1, keepdim=True)).logsumexp(0)).exp(), classes)

    def of_classes(self, classes: slice) -> Self:
        """A predictor whose `logits` reads the scores of these classes alone."""
        if not (self.head.multilabel or _has_separate_evidence(self.head, classes)):
            raise InputError(
                f"{type(self.head).__name__} needs all scores of a row on one rank, and its weight is sharded over "
                "them. Leave this head out of the tensor-parallel plan."
            )
        shift, pins = (
            one if one is None else one[classes] for one in (self.calibration.prior_shift, self.calibration.pins)
        )
        return type(self)(self.head, self.calibration._replace(prior_shift=shift, pins=pins))


class ClassPredictor(Predictor):
    """Probabilities that sum to 1, and one class for each row."""

    def activation(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def log_probabilities(self, scores: Tensor) -> Tensor:
        return self.logits(scores).log_softmax(-1)

    def log_losses(self, scores: Tensor, target: Tensor) -> Tensor:
        log_probs = self.log_probabilities(scores)
        if target.is_floating_point():
            return -(log_probs * target).sum(-1, keepdim=True)
        return -log_probs.gather(-1, target[:, None])

    def decide(self, scores: Tensor) -> Tensor:
        if (thresholds := self.calibration.class_thresholds) is not None:
            return (self.logits(scores) - on_same_device(scores, thresholds).log()).argmax(-1)
        return self.head._decision_scores(scores, self).argmax(-1)

    def confidence(self, scores: Tensor) -> Tensor:
        return self.log_probabilities(scores).gather(-1, self.decide(scores)[..., None])[..., 0].exp()


class LabelPredictor(Predictor):
    """An independent probability for each label, and a threshold above which it is predicted."""

    def activation(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def log_probabilities(self, scores: Tensor) -> Tensor:
        return log_sigmoid(self.logits(scores))

    def log_losses(self, scores: Tensor, target: Tensor) -> Tensor:
        return BinaryCrossEntropy(crisp=False).pointwise(self.logits(scores), target)

    def decide(self, scores: Tensor) -> Tensor:
        return self.probabilities(scores) > on_same_device(scores, self.calibration.thresholds)

    def confidence(self, scores: Tensor) -> Tensor:
        logits = self.logits(scores)
        return log_sigmoid(logits.where(self.decide(scores), -logits)).sum(-1).exp()


def on_same_device(scores: Tensor, value: Any) -> Any:
    """A fitted value on the device of the scores, which leave a device that has no float64."""
    return value.to(scores.device) if isinstance(value, Tensor) and value.device != scores.device else value


def _has_separate_evidence(head: Any, classes: slice) -> bool:
    """Whether a class's evidence comes from its own score alone."""
    if head.out_features != head.num_classes:
        return False
    probe = torch.linspace(-3, 3, head.out_features, device=first_parameter(head).device)[None]
    return torch.allclose(head.evidence(probe)[:, classes], head.evidence(probe[:, classes]), atol=1e-6)
