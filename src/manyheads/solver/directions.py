"""The directions in which a penalty may hold a fit back: each column, and each principal axis of the columns.

A column of small scale needs large weights, and so does the difference between two columns that are nearly equal.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from manyheads._utils.matrix import select_columns
from manyheads._utils.products import product
from manyheads.solver.objective import Objective

_MOST_AXES = 512
_ROWS_PER_COLUMN, _FEWEST_ROWS = 4, 2048  # of the sample
_LEAST_GAIN = 0.005  # of the loss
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


def principal_axes(objective: Objective) -> Tensor:
    """(D, axes), of length 1. Sparse features, and those that are wide for their rows, have none."""
    reader, width = objective.reader, objective.width
    centre, variance = reader.moments
    if reader.features.sparse or width > _MOST_AXES or objective.rows < _ROWS_PER_COLUMN * width:
        return variance.new_zeros(width, 0)
    scale = variance.rsqrt().nan_to_num_(posinf=0)
    sample = reader.read(reader.sample_rows(max(_FEWEST_ROWS, _ROWS_PER_COLUMN * width)))
    standardised = ((sample - centre) * scale).nan_to_num_(0).clamp_(-_OUTLIER_DEVIATIONS, _OUTLIER_DEVIATIONS)
    correlations = standardised.T @ standardised / objective.ranks.total(len(sample))
    objective.ranks.sum(correlations)
    values, vectors = torch.linalg.eigh(correlations)
    axes = vectors[:, values > _LEAST_EIGENVALUE] * scale[:, None]
    return axes / axes.norm(dim=0)


def is_held_back(objective: Objective, at: Tensor, axes: Tensor, below: float) -> bool:
    """Whether a direction whose curvature is `below` so much has a steeper slope than chance would give it.

    This is a score test. A row counts by its curvature, or by its squared residual if that is larger, so that a few
    rows with a rare value cannot pass it.
    """
    scores, centre = objective.num_scores, objective.reader.moments.centre
    slopes, curvature = at.new_zeros(2, scores, objective.width + axes.shape[1] + 1)
    loss = at.new_zeros(1)
    for block in objective.blocks:
        residuals = block.scores(at)
        second = objective.loss.curvature(residuals, block.target)
        terms = objective.loss.differentiate_(residuals, block.target, block.weight)
        weight = 1 if block.weight is None else block.weight
        if not objective.reader.features.sparse:
            centred = block.features - centre.to(at) * objective.has_bias
            block = replace(block, features=torch.cat([centred, product(centred, axes.T.to(at))], 1))
        block.add_weighted_rows(slopes, residuals)
        block.add_weighted_squares(curvature[:, :-1], torch.maximum(second * weight, residuals.square()))
        loss += (terms * weight).sum()
    objective.ranks.sum(slopes, curvature, loss)
    statistics = (slopes.square() / curvature).nan_to_num_(0, 0).where(curvature < below * objective.rows, 0)
    by_chance = scores + 6 * math.sqrt(2 * scores) + 20  # far out in a chi-squared distribution
    return bool(statistics.sum(0).max() > max(by_chance, 2 * _LEAST_GAIN * float(loss)))
