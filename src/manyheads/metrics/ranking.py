"""What each threshold on a probability, or on its log-odds, takes. torchmetrics' own curves take no weights."""

from typing import NamedTuple

import torch
from torch import Tensor


class ThresholdCurve(NamedTuple):
    """One entry for each different probability, from the highest down. A cut takes the rows at or above it."""

    probability: Tensor
    rows: Tensor
    predicted_positives: Tensor  # their weight
    true_positives: Tensor  # the weight of those that are what the probability is of

    @classmethod
    def of(cls, probs: Tensor, is_hit: Tensor, weight: Tensor) -> "ThresholdCurve":
        probs, order = probs.sort(descending=True)
        weight = weight[order].double()
        ends = (probs != torch.cat([probs[1:], probs.new_full((1,), torch.nan)])).nonzero()[:, 0]  # of each run of ties
        return cls(probs[ends], ends + 1, weight.cumsum(0)[ends], (weight * is_hit[order]).cumsum(0)[ends])

    @property
    def precision(self) -> Tensor:
        return self.true_positives / self.predicted_positives

    @property
    def recall(self) -> Tensor:
        return self.true_positives / self.true_positives[-1]

    @property
    def has_both_outcomes(self) -> bool:
        return bool(0 < self.true_positives[-1] < self.predicted_positives[-1])

    def average_precision(self) -> Tensor:
        return self.recall.diff(prepend=self.true_positives.new_zeros(1)) @ self.precision

    def roc_curve(self) -> Tensor:
        """(2, n + 1): the false and the true positive rate, from (0, 0) on."""
        misses = self.predicted_positives - self.true_positives
        return torch.nn.functional.pad(torch.stack([misses / misses[-1], self.recall]), (1, 0))

    def roc_auc(self) -> Tensor:
        false_positives, true_positives = self.roc_curve()
        return torch.trapezoid(true_positives, false_positives)
