"""How raw scores are read as probabilities and predictions. Code outside `heads/` asks a predictor, never the kind."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from manyheads.errors import InputError
from manyheads.heads.blocks import table_bytes
from manyheads.heads.class_shards import ClassShard
from manyheads.heads.fitted import Calibration
from manyheads.losses.protocol import Loss
from manyheads.losses.statistics import SigmoidDivergence, SigmoidStatistics, SoftmaxDivergence, SoftmaxStatistics
from manyheads.losses.targets import LossOptions, TargetReader
from manyheads.losses.tasks import Task
from manyheads.memory import upcast

SMALLEST_PRIOR = 1e-15
_READING_TABLES = 4  # of the size of the scores, on the way to probabilities


class TopK(NamedTuple):
    probabilities: Tensor
    indices: Tensor


class Predictor(ABC):
    """Reads one head's raw scores (..., M) under one calibration, which was checked when the predictor was made."""

    plural: ClassVar[str]  # what the K outputs are called
    fewest_classes: ClassVar[int]
    target_ndim: ClassVar[int]  # of a target of whole numbers for N rows
    inapplicable: ClassVar[dict[str, str]]  # the fitted values that have no meaning here, each with its remedy
    unfittable: ClassVar[str]  # what is wrong with a class that has no finite best bias
    statistics: ClassVar[type[SoftmaxStatistics | SigmoidStatistics]]
    divergence: ClassVar[type[SoftmaxDivergence | SigmoidDivergence]]

    def __init__(self, head: Any, calibration: Calibration) -> None:
        self.head, self.calibration = head, calibration

    # Probabilities.

    @abstractmethod
    def logits(self, scores: Tensor) -> Tensor:
        """(..., K): what `activation` turns into the probabilities, and what a change of priors is added to."""

    @abstractmethod
    def activation(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def log_probabilities(self, scores: Tensor) -> Tensor: ...

    def probabilities(self, scores: Tensor) -> Tensor:
        return self.activation(self.logits(scores))

    @abstractmethod
    def log_losses(self, scores: Tensor, target: Tensor) -> Tensor:
        """−log of the probability given to the target: (n, 1) for classes, (n, K) for labels."""

    @property
    def logits_are_scores(self) -> bool:
        """Whether `logits` is known to change nothing, so that it can be skipped."""
        return False

    @abstractmethod
    def read_task(self, loss: Loss, target: Any, reader: TargetReader) -> Task:
        """A task in which `loss` reads all of a row's scores, beside its class or its labels."""

    @staticmethod
    @abstractmethod
    def probabilities_of_some(logits: Tensor, log_normalizer: Tensor) -> Tensor:
        """From some of a row's logits, and the logsumexp of all."""

    def of_classes(self, classes: slice) -> Self:
        """A predictor whose `logits` reads the scores of these classes alone."""
        shift = self.calibration.prior_shift
        return type(self)(self.head, self.calibration._replace(prior_shift=None if shift is None else shift[classes]))

    # Decisions.

    @abstractmethod
    def decide(self, scores: Tensor) -> Tensor:
        """Class indices (...), or booleans (..., K) for labels."""

    @staticmethod
    @abstractmethod
    def is_right(predicted: Tensor, target: Tensor) -> Tensor:
        """(n,) booleans, for what `decide` gave."""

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

    @abstractmethod
    def thresholds_for(self, threshold: float, positive: int | None) -> dict[str, Tensor]:
        """The part of a calibration under which the `positive` class, or each label, is predicted above `threshold`."""

    @abstractmethod
    def runner_up(self, scores: Tensor, target: Tensor) -> Tensor:
        """The likeliest answer other than the target, in the form of a target."""

    def top_k(self, scores: Tensor, k: int) -> TopK:
        best, indices = _best_first(self.log_probabilities(scores), k)
        return TopK(best.exp(), indices)

    def top_k_of_shards(self, shard: ClassShard, scores: Tensor, k: int) -> TopK:
        """From the scores (n, K of this rank). Only each rank's best k are exchanged."""
        logits = self.of_classes(shard.classes).logits(scores)
        widths = [min(k, size) for size in shard.sizes]
        own, indices = _best_first(logits, min(k, logits.shape[1]))
        best, places = _best_first(shard.side_by_side(own, widths), k)
        log_normalizer = shard.stacked(logits.logsumexp(-1, keepdim=True)).logsumexp(0)
        classes = shard.side_by_side(indices + shard.classes.start, widths).gather(-1, places)
        return TopK(self.probabilities_of_some(best, log_normalizer), classes)

    @property
    def has_sets(self) -> bool:
        return self.calibration.cutoffs is not None

    def sets(self, scores: Tensor) -> Tensor:
        """(..., K) booleans: the conformal prediction sets."""
        raise InputError(f"{type(self.head).__name__} {self.inapplicable['cutoffs']}")

    def binary_predictions(self, scores: Tensor) -> Tensor | None:
        """(..., K) booleans, if each class has a yes-or-no model that the prediction may overrule: which say yes."""
        return None

    def tuned_decisions(self) -> dict[str, list[float]]:
        """The values that turn probabilities into predictions, by name."""
        return {}

    # Priors.

    @staticmethod
    @abstractmethod
    def checked_priors(priors: Tensor, name: str) -> Tensor:
        """A user's frequencies (K,) as shares."""

    @staticmethod
    @abstractmethod
    def prior_shift(new: Tensor, old: Tensor) -> Tensor:
        """What moves the logits from `old` priors to `new`. What training never saw cannot be moved."""

    @staticmethod
    @abstractmethod
    def is_unfittable(priors: Tensor) -> Tensor:
        """(K,) booleans: the classes that have no finite best bias under these training priors."""

    @staticmethod
    @abstractmethod
    def balanced(task: Task) -> LossOptions:
        """The options of the loss under which all classes weigh alike."""

    @staticmethod
    @abstractmethod
    def weighted(weights: Tensor) -> LossOptions:
        """The options of the loss under which each class has its entry of `weights` (K,)."""

    # The head as a whole.

    def score_names(self, classes: Sequence[Any]) -> list[Any]:
        return list(classes)

    def class_prototypes(self) -> Tensor:
        """(K, D): the weights that speak for each class."""
        return self.head.weight.detach()

    def bytes_per_row(self) -> int:
        """The working memory that one row takes on its way from scores to probabilities."""
        return _READING_TABLES * table_bytes(self.head, 1)

    def _tempered(self, scores: Tensor) -> Tensor:
        return upcast(scores) / on_same_device(scores, self.calibration.temperature)

    def _shifted(self, logits: Tensor) -> Tensor:
        return (
            logits
            if self.calibration.prior_shift is None
            else logits + on_same_device(logits, self.calibration.prior_shift)
        )


def _best_first(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk` breaks ties at random, so it only finds the cut, and the lowest indices fill the last places."""
    cut, width = values.topk(k).values[..., -1:], values.shape[-1]
    earliness = torch.arange(width, 0, -1, device=values.device, dtype=torch.int32)
    priority = torch.where(values > cut, earliness + width, torch.where(values == cut, earliness, 0))
    indices = priority.topk(k).indices
    best, order = values.gather(-1, indices).sort(descending=True, stable=True)
    return best, indices.gather(-1, order)


def on_same_device(scores: Tensor, value: Any) -> Any:
    """A fitted value on the device of the scores, which leave a device that has no float64."""
    return value.to(scores.device) if isinstance(value, Tensor) else value


def check_priors(priors: Tensor, valid: Tensor, name: str, remedy: str) -> None:
    if not valid.all():
        raise InputError(f"{name} holds {float(priors[~valid][0])}; give {remedy}.")
