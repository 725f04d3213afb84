"""How much a point can have left to gain, judged by its gradient and with no help from a preconditioner.

The penalty alone curves the objective by l2, so the weights have at most |gradient|² / 2·l2 left to gain.
"""

import math

import numpy as np
import torch

from manyheads.solver.objective import Objective, Point, on_host

_TINY = np.finfo(float).tiny
_BIAS_FLATNESS = 10  # how much less than its share of the objective a bias is taken to be curved


def gap_bound(objective: Objective, point: Point) -> float:
    """The most that is left to gain."""
    slopes, bias_slopes = centred_slopes(objective, point)
    squares, share = float(objective.dot(slopes, slopes).sum()), on_host(objective.target_share)
    spread, values = objective.reader.spread, _values_of_scores(objective, point)
    return bound_from_slopes(squares, bias_slopes, objective.l2, spread, share, values)


def bound_from_slopes(
    squares: float, bias_slopes: np.ndarray, l2: float, spread: float, target_share: np.ndarray, values: np.ndarray
) -> float:
    """By the penalty's curvature for the weights, and by a cautious one for the biases.

    `squares` is the squared gradient in the weights of centred features, and `spread` the mean squared distance of a
    row from their centre. `values` is each score's part of the objective.
    """
    # Setting a bias right changes its weights' gradient by its slope times a typical row, at most.
    squares += float(np.square(bias_slopes).sum()) * spread
    if squares == 0:
        return _bias_gain(bias_slopes, target_share, values)
    return squares / (2 * l2) + _bias_gain(bias_slopes, target_share, values) if l2 else math.inf


def scaled_gradient_gain(objective: Objective, point: Point) -> float:
    """The gain from moving each weight alone, if its column were curved as much as ordinary rows can curve it. An
    outlier curves it far more, but only for a short way, so that Newton's own model sees nothing left behind it."""
    slopes, bias_slopes = centred_slopes(objective, point)
    share, values = on_host(objective.target_share), _values_of_scores(objective, point)
    usual = torch.from_numpy(np.minimum(share, values)).to(objective.device)
    curvature = usual[:, None] * objective.reader.moments.variance + objective.l2
    gain = float((slopes.double().square() / curvature).nan_to_num_(0, 0).sum()) / 2
    return gain + _bias_gain(bias_slopes, share, values)


def centred_slopes(objective: Objective, point: Point) -> tuple[torch.Tensor, np.ndarray]:
    """The gradient in the weights of centred features, and in the biases."""
    gradient = objective.project(point.gradient)
    slopes, bias_slopes = gradient[:, :-1], gradient[:, -1]
    slopes = torch.addr(slopes, bias_slopes, objective.reader.moments.centre.to(slopes.dtype), alpha=-1)
    return slopes, on_host(bias_slopes)


def _bias_gain(slopes: np.ndarray, target_share: np.ndarray, values: np.ndarray) -> float:
    # A bias whose slope is near the share of its rows lies on a straight part of the loss, and any distance away.
    if (np.abs(slopes) > target_share / 2).any():
        return math.inf
    # It is curved by no more than about its share of the rows, or its part of the objective.
    curvature = np.minimum(target_share, values) / _BIAS_FLATNESS
    return float((slopes**2 / (2 * curvature + _TINY)).sum())


def _values_of_scores(objective: Objective, point: Point) -> np.ndarray:
    return point.value * objective.groups / objective.num_scores
