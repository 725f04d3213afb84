"""The directions in which a penalty may hold a fit back: each column, and each principal axis of the columns.

A column of small scale needs large weights, and so does the difference between two columns that are nearly equal.
"""

import math

import torch
from torch import Tensor

from manyheads.matrix import select_columns
from manyheads.memory import rows_within, slices
from manyheads.solver.objective import Objective
from manyheads.solver.reader import robust_moments

_MOST_AXES = 512
_ROWS_PER_COLUMN, _FEWEST_ROWS = 4, 2048  # of the sample
_MOST_REMEASURED_ROWS, _REMEASURED_SHARE = 2**17, 1 / 64  # the share is of the budget
_OUTLIER_DEVIATIONS = 16
_LEAST_EIGENVALUE = 1e-8  # of the correlations; below it, an axis is constant but for rounding
_SPECTRUM_ROWS, _SPECTRUM_ENTRIES = 256, 2**22
_NEARLY_ALWAYS = 0.95
_RESOLVED = 1e-12  # of the largest variance; a smaller one may be rounding


def variance_of_small_axes(objective: Objective) -> float:
    """The lower quartile of the variances along the principal axes of a few rows, which any width can afford."""
    reader = objective.reader
    sample = reader.read(reader.sample_rows(_SPECTRUM_ROWS))
    whole_variance = reader.moments.variance
    if reader.features.sparse:
        used = sample.col_indices().unique()
        used = used[:: 1 + len(used) * _SPECTRUM_ROWS // _SPECTRUM_ENTRIES]
        sample, whole_variance = select_columns(sample, used).to_dense(), whole_variance[used]
    centred = (sample - sample.mean(0)).double().nan_to_num_(0, 0, 0)
    # So few rows often miss the larger values of a column that is nearly always zero.
    is_rare = (sample == 0).double().mean(0) > _NEARLY_ALWAYS
    shortfall = (whole_variance / centred.square().mean(0)).nan_to_num_(1, 1).clamp_(min=1)
    centred *= shortfall.sqrt_().where(is_rare, 1)
    gram = centred @ centred.T if len(centred) < centred.shape[1] else centred.T @ centred
    own = math.inf
    if gram.any() and gram.isfinite().all():
        variances = torch.linalg.eigvalsh(gram) / len(sample)
        own = float(variances[variances > _RESOLVED * variances[-1]].quantile(0.25))
    return min(objective.ranks.gather(own))


class Directions:
    """`variance` is that of the features along each. Sparse features, and those wide for their rows, have no axes."""

    def __init__(self, objective: Objective) -> None:
        reader, width = objective.reader, objective.width
        centre, variance = reader.moments
        self._axes, self.variance = variance.new_zeros(width, 0), variance.clone()
        self._objective, self._is_rough = objective, torch.ones_like(variance, dtype=torch.bool)
        if reader.features.sparse or width > _MOST_AXES or objective.rows < _ROWS_PER_COLUMN * width:
            return
        scale = variance.rsqrt().nan_to_num_(posinf=0)
        sample = reader.read(reader.sample_rows(max(_FEWEST_ROWS, _ROWS_PER_COLUMN * width)))
        standardised = ((sample - centre) * scale).nan_to_num_(0).clamp_(-_OUTLIER_DEVIATIONS, _OUTLIER_DEVIATIONS)
        correlations = standardised.T @ standardised / objective.ranks.total(len(sample))
        objective.ranks.sum(correlations)
        values, vectors = torch.linalg.eigh(correlations)
        kept = values > _LEAST_EIGENVALUE
        axes = vectors[:, kept] * scale[:, None]
        lengths = axes.norm(dim=0)
        self._axes, self.variance = axes / lengths, torch.cat([variance, values[kept] / lengths**2])

    def remeasure(self, chosen: Tensor) -> None:
        """Take the variance of the chosen columns from far more rows. The reader's sample can put that of a column
        which is nearly always 0 a thousand times too low, and it would then pass for one of small scale."""
        objective, reader = self._objective, self._objective.reader
        columns = (chosen[: objective.width] & self._is_rough).nonzero()[:, 0]
        if reader.features.sparse or not len(columns):
            return
        self._is_rough[columns] = False
        entries = int(objective.budget * _REMEASURED_SHARE) // objective.dtype.itemsize
        rows = reader.sample_rows(_MOST_REMEASURED_ROWS)
        blocks = rows.split(rows_within(entries, objective.width))
        for run in slices(len(columns), rows_within(entries, min(objective.rows, _MOST_REMEASURED_ROWS))):
            values = torch.cat([reader.read(block)[:, columns[run]] for block in blocks])
            self.variance[columns[run]] = robust_moments(values, objective.ranks).variance

    def squares(self, table: Tensor) -> Tensor:
        """For weights or their gradient (M, D): the sum over the scores of the squared part along each direction."""
        table = table.double()
        return torch.cat([table.square().sum(0), (table @ self._axes).square().sum(0)])
