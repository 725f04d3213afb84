"""The steps of preconditioned L-BFGS, with one pass over the rows for each.

Each group tries its full step. One that overshoots stays where it was and tries a shorter step in the next pass,
while the others go on, so no pass is spent on a line search and no table of scores is kept.

L-BFGS for many separate problems at once, in the compact form of Byrd, Nocedal and Schnabel (1994).

The compact form reads the history twice an iteration, in two batched products, where the two-loop recursion would
take four small steps for each stored pair. Its triangular matrix R = triu(SᵀY) is kept as its inverse. Dropping the
oldest pair only drops a row and a column of that, so the pairs can lie in a ring, in any order.
"""

import numpy as np
import torch
from torch import Tensor

from manyheads.solver.objective import Objective, Point, on_host
from manyheads.solver.planner import Estimator, Preconditioner

_SUFFICIENT_GAIN = 1e-4  # Armijo's constant
_SHRINK_RANGE, _REGROWTH = (0.01, 0.5), 10  # of a step's length, after it is turned down and after it is taken
_NEAR = 0.02  # of the value
_BLOCKED = 0.003  # the length of step at which something other than the curvature is in the way
_STRAIGHT = 0.99  # a step that gains this share of what its slope promised has met no curvature
_SAME_PLACE = 1.1  # the fall in value within which the curvature is taken to be much the same


class History:
    """The last few steps s, and the changes y that they made in the gradient, for each of G problems of size P."""

    def __init__(self, length: int, like: Tensor) -> None:
        groups, size = like.shape
        self._length, self._count = length, 0
        self._vectors = like.new_empty(groups, length, 2, size)
        self._r_inverse, self._y_y = np.zeros((2, groups, length, length))
        self._s_y = np.zeros((groups, length, 1))
        self._dots = np.zeros((groups, length, 2, 1))  # of the pairs with the latest gradient
        self._scale = np.ones((groups, 1, 1))  # of the identity that the updates start from

    def clear(self) -> None:
        if self._count:
            self._count = 0
            self._r_inverse.fill(0)
            self._scale.fill(1)

    def direction(self, gradient: Tensor, gradient_before: Tensor, step: Tensor) -> Tensor:
        """Remember the latest step and the change that it made, and return −H⁻¹·gradient."""
        newest = self._count % self._length
        self._count += 1
        held = min(self._count, self._length)
        self._vectors[:, newest, 0] = step
        change = torch.sub(gradient, gradient_before, out=self._vectors[:, newest, 1])
        vectors = self._vectors[:, :held].flatten(1, 2)
        # The products with the change follow from those with the two gradients, except for the newest pair's.
        dots = on_host(gradient[:, None].bmm(vectors.mT)).reshape(-1, held, 2, 1)
        with_change = dots - self._dots[:, :held]
        with_change[:, newest] = on_host(change[:, None].bmm(self._vectors[:, newest].mT)).mT
        self._dots[:, :held] = dots
        self._remember(newest, s_y=with_change[:, :, 0], y_y=with_change[:, :, 1])

        r_inverse, y_y, scale = self._r_inverse[:, :held, :held], self._y_y[:, :held, :held], self._scale
        alpha = r_inverse @ dots[:, :, 0]
        beta = r_inverse.mT @ (self._s_y[:, :held] * alpha + scale * (y_y @ alpha - dots[:, :, 1]))
        mixture = np.concatenate([np.concatenate([-beta, scale * alpha], 2).reshape(-1, 1, 2 * held), -scale], 2)
        factors = torch.from_numpy(mixture).to(gradient)
        return (gradient[:, None] * factors[..., -1:]).baddbmm_(factors[..., :-1], vectors)[:, 0]

    def _remember(self, newest: int, s_y: np.ndarray, y_y: np.ndarray) -> None:
        """Each is (G, held, 1): the products of the held steps, or changes, with the newest change."""
        held = s_y.shape[1]
        curvature, square = s_y[:, newest, None], y_y[:, newest, None]
        # A pair with no curvature, such as that of a step which was turned down, is ignored.
        usable = (curvature > 0) & (square > 0)
        reciprocal = np.divide(1, curvature, out=np.zeros_like(curvature), where=usable)
        np.divide(curvature, square, out=self._scale, where=usable)

        r_inverse = self._r_inverse[:, :held, :held]
        r_inverse[:, newest] = r_inverse[:, :, newest] = 0
        r_inverse[:, :, newest, None] = -(r_inverse @ s_y) * reciprocal
        r_inverse[:, newest, newest] = reciprocal[:, 0, 0]
        self._y_y[:, newest, :held] = self._y_y[:, :held, newest] = y_y[..., 0]
        self._s_y[:, newest] = curvature[:, 0]


class Descent:
    """`value` is the objective at `point`, `gain` what the last step took off it, and `predicted_decrease` what
    the quadratic model sees left to gain."""

    predicted_decreases: np.ndarray  # of each group
    _gradient: Tensor  # in the preconditioner's coordinates, as is the direction
    _direction: Tensor

    def __init__(self, objective: Objective, pairs: int, start: Point, preconditioner: Preconditioner) -> None:
        self._objective, self.point = objective, start
        self._length = np.ones(objective.groups)
        self._history = History(pairs, start.at.view(objective.groups, -1))
        self.was_refused = False
        self._adopt(preconditioner)
        self._take_stock(0.0)

    @property
    def is_trusted(self) -> bool:
        """Whether the predicted decrease holds. Curvature that is damped, or from far away, can hide what is left."""
        return not self.preconditioner.is_damped and self._value_when_built <= _SAME_PLACE * self.value

    @property
    def is_near(self) -> bool:
        """Whether the quadratic model holds, so that damping can stop."""
        return self.predicted_decrease <= _NEAR * self.value

    @property
    def is_blocked(self) -> bool:
        """Whether a group that has much of what is left to gain can take only the shortest of steps."""
        return bool(self.predicted_decreases.sum(where=self._length < _BLOCKED) > self.predicted_decrease / 2)

    @property
    def left_to_gain(self) -> np.ndarray:
        return np.minimum(self.predicted_decreases, self.point.value).clip(min=0)

    def step(self, negligible: float, estimator: Estimator | None) -> None:
        """Try one step. With an `estimator`, a new preconditioner is built on the way.

        A group with a `negligible` gap rests: its steps would teach the history only rounding noise.
        """
        objective, before = self._objective, self.point
        is_resting = self.predicted_decreases <= negligible
        if is_resting.any():
            is_resting &= objective.dot(before.gradient, before.gradient) <= 2 * objective.l2 * negligible
        # No loss falls below 0, so a model that predicts more than the value is wrong by at least so much.
        is_wrong = self.predicted_decreases * self._length > 2 * before.value
        np.divide(2 * before.value, self.predicted_decreases, out=self._length, where=is_wrong)
        length = np.where(is_resting, 0, self._length)
        step = self._direction if (length == 1).all() else self._direction * self._column(length)
        move = self.preconditioner.unwhiten(step)
        trial = objective.evaluate(before.at + move, estimator.observe if estimator else None)

        slope, gain = -2 * self.predicted_decreases * length, before.value - trial.value
        if (hidden := (np.abs(gain) <= objective.rounding * before.value) & (length > 0)).any():
            # Where rounding hides the change in value, the slopes at both ends still show it.
            gain = np.where(hidden, -(slope + objective.dot(trial.gradient, move)) / 2, gain)
        accepted = (gain >= -_SUFFICIENT_GAIN * slope) | (length == 0)
        self.was_refused = not accepted.all()
        is_on_a_line = gain >= -_STRAIGHT * slope  # so the step was far too short
        grown = np.minimum(1, self._length * np.where(is_on_a_line, 1 / _SHRINK_RANGE[0], _REGROWTH))
        if self.was_refused:
            shrink = _shrink_factor(slope, objective.dot(trial.gradient, move), gain)
            self._length = np.where(accepted, grown, self._length * shrink)
            refused = torch.from_numpy(np.flatnonzero(~accepted)).to(objective.device)
            for new, old in ((trial.at, before.at), (trial.gradient, before.gradient)):
                new.view_as(step)[refused] = old.view_as(step)[refused]
            trial.value, step[refused] = np.where(accepted, trial.value, before.value), 0
        else:
            self._length = grown
        self.point = trial

        # The curvature at a point that was turned down is no guide. A few such groups can wait for the next one.
        if estimator and 2 * self.predicted_decreases.sum(where=~accepted) <= self.predicted_decrease:
            self._adopt(estimator.preconditioner(trial.gradient))
        else:
            gradient = self.preconditioner.whiten(trial.gradient)
            self._direction = self._history.direction(gradient, self._gradient, step)
            self._gradient = gradient
            self.age += 1
        self._take_stock(float(gain.sum(where=accepted)))

    def _adopt(self, preconditioner: Preconditioner) -> None:
        self.preconditioner, self._value_when_built, self.age = preconditioner, float(self.point.value.sum()), 0
        self._history.clear()
        self._gradient = preconditioner.whiten(self.point.gradient)
        self._direction = -self._gradient

    def _take_stock(self, gain: float) -> None:
        self.predicted_decreases = self._objective.dot(self._gradient, self._direction) / -2
        self.predicted_decrease = float(self.predicted_decreases.sum())
        self.value, self.gain = float(self.point.value.sum()), gain

    def _column(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values[:, None]).to(self._direction)


def _shrink_factor(slope: np.ndarray, slope_after: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """How far along a step that overshot to try next. A smooth loss is like a parabola. A row with an outlier makes
    a kink, which lies where the tangents at both ends meet; the parabola would stop far short of it."""
    parabola = slope / (slope + gain) / 2
    kink = (slope_after + gain) / (slope_after - slope)
    shortest, longest = _SHRINK_RANGE
    return np.nan_to_num(np.maximum(parabola, kink * longest), nan=shortest).clip(shortest, longest)
