"""The centre and the variance of each column, as they would be without its outliers."""

from typing import NamedTuple

import torch
from torch import Tensor

from manyheads.ranks import Ranks

PIVOT_ROWS = 15
_OUTLIER = 30  # times the geometric mean of a column's deviations, which is 16 deviations of a normal distribution


class Moments(NamedTuple):
    centre: Tensor  # (D,), float64
    variance: Tensor


def _pivot(sample: Tensor, ranks: Ranks) -> Tensor:
    """(D,): a point among the rows, which is the same on all ranks."""
    few = sample[:: max(1, len(sample) // PIVOT_ROWS)]
    # By sorting, since CUDA has no deterministic `median` along an axis.
    median = few.sort(0).values[(len(few) - 1) // 2].nan_to_num(0, 0, 0) if len(few) else few.new_zeros(few.shape[1])
    ranks.sum(median)
    return median / ranks.total(len(sample) > 0)


def robust_moments(sample: Tensor, ranks: Ranks) -> Moments:
    """Deviations are taken from a median, and clipped. Those that are 0 do not set the scale, so the rare ones of a
    one-hot column are no outliers."""
    middle = _pivot(sample, ranks)
    deviations = (sample - middle).nan_to_num_(0, 0, 0)
    sizes = deviations.abs()
    logs, count = (sizes + (sizes == 0)).log_().sum(0), sizes.sign().sum(0)
    ranks.sum(logs, count)
    limit = _OUTLIER * (logs / count.clamp(min=1)).exp()
    # In units of the limit, the squares cannot leave the range of float32.
    clipped = deviations.div_(limit).clamp_(-1, 1)
    sums = torch.stack([clipped.sum(0), clipped.square_().sum(0)]).double()
    ranks.sum(sums)
    mean, mean_square = sums / ranks.total(len(sample))
    return Moments(middle + mean * limit, (mean_square - mean.square()).clamp_(min=0) * limit.double().square())
