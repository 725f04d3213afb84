"""How much a point can have left to gain, judged by its gradient and with no help from a preconditioner.

The penalty alone curves the objective by l2, so the weights have at most |gradient|² / 2·l2 left to gain.
"""

import math

import numpy as np
import torch

from manyheads.solver.objective import Objective, Point, on_host

_TINY = np.finfo(float).tiny
_BIAS_FLATNESS = 10  # how much less than its share of the objective a bias is taken to be curved


class AveragedBound:
    """A tighter `gap_bound` for the last points of a descent.

    The tangent of the loss at any point, plus the penalty, lies below the objective. So does any average of such
    models. The gradients of a descent zigzag, so their average is far shorter than the latest, and bounds the gap
    some steps sooner. The model is kept as its value and gradient at the latest point.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._model: Point | None = None

    def at(self, point: Point) -> float:
        """Take in a new point, and bound what it has left to gain."""
        self._model = point if self._model is None else self._averaged(self._moved(self._model, point.at), point)
        return float((point.value - self._model.value).sum()) + gap_bound(self._objective, self._model)

    def _moved(self, model: Point, at: torch.Tensor) -> Point:
        objective, move = self._objective, at - model.at
        rise = objective.dot(model.gradient, move)
        move[:, -1] = 0  # the biases have no penalty
        rise += objective.l2 / 2 * objective.dot(move, move)
        return Point(at, model.value + rise, move.mul_(objective.l2).add_(model.gradient))

    def _averaged(self, model: Point, point: Point) -> Point:
        """The mixture of the two with the highest minimum, in each group."""
        objective, difference = self._objective, model.gradient - point.gradient
        shortfall = np.maximum(point.value - model.value, 0) + objective.rounding * point.value
        pull = -objective.dot(point.gradient, difference) - objective.l2 * shortfall
        share = (pull / (objective.dot(difference, difference) + _TINY)).clip(0, 1)
        gradient = difference.mul_(torch.from_numpy(share[:, None]).to(difference)).add_(point.gradient)
        return Point(point.at, point.value - share * shortfall, gradient)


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
