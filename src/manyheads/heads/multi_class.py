"""What the heads that pick one class for each row share."""

from abc import abstractmethod

from torch import Tensor

from manyheads.heads.base import Head
from manyheads.heads.predictor import Predictor
from manyheads.heads.scoring import read_scores


class MultiClassHead(Head):
    """The base of heads whose K probabilities sum to 1. It takes the arguments of `Head`.

    A subclass defines `read_target`, which chooses the loss, and `evidence`, which reads the scores.

    Examples:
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

    @abstractmethod
    def evidence(self, tempered: Tensor) -> Tensor:
        """Log-probabilities (..., K), up to a constant, from `tempered`: the scores (..., M) over the temperature.

        Examples:
            >>> mh.OneVsRestHead(16, 2).evidence(torch.zeros(2)).exp()
            tensor([0.5000, 0.5000])
        """

    def predict_set(self, features: Tensor) -> Tensor:
        """Booleans (..., K) for features (..., D): classes that hold the true one as often as `conformalize` was asked.

        Examples:
            >>> head, features = mh.SoftmaxHead(16, 5), torch.randn(50, 16)
            >>> mh.conformalize(head, features, torch.randint(5, (50,)), coverage=0.9)
            >>> head.predict_set(features).shape
            torch.Size([50, 5])
        """
        return read_scores(self, features, self.predictor().sets)

    def _pinned(self, scores: Tensor, pins: Tensor) -> Tensor:
        """Scores (..., M) in which the pinned classes have no say about the others."""
        return scores

    def _decision_scores(self, scores: Tensor, predictor: Predictor) -> Tensor:
        """(..., K): the prediction is the first class at which this is largest."""
        return predictor.logits(scores)
