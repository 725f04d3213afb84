"""What each threshold on a ranking takes, and 95% intervals. torchmetrics' own curves take no weights."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_Z = 1.959964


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


def share_interval(share: float, rows: float) -> tuple[float, float]:
    """Wilson's, which stays within 0 and 1, and does not shrink to a point where all rows agree."""
    pull = _Z**2 / rows
    middle = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(max(0.0, share * (1 - share)) * pull + pull**2 / 4) / (1 + pull)
    return max(0.0, min(share, middle - reach)), min(1.0, max(share, middle + reach))


def loss_interval(mean: float, variance: float) -> tuple[float, float]:
    """Normal on a log scale, since a few large losses skew their mean."""
    factor = math.exp(_Z * math.sqrt(variance) / mean) if mean > 0 else 1.0
    return mean / factor, mean * factor


def widening(groups: int) -> float:
    """Of a variance that is estimated from few groups, by Student's distribution."""
    from scipy.special import stdtrit

    return groups / (groups - 1) * (float(stdtrit(groups - 1, 0.975)) / _Z) ** 2 if groups > 1 else 1.0
