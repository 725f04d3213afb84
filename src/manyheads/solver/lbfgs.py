"""L-BFGS for many separate problems at once, in the compact form of Byrd, Nocedal and Schnabel (1994).

The compact form reads the history twice an iteration, in two batched products, where the two-loop recursion would
take four small steps for each stored pair. Its triangular matrix R = triu(SᵀY) is kept as its inverse. Dropping the
oldest pair only drops a row and a column of that, so the pairs can lie in a ring, in any order.
"""

import numpy as np
import torch
from torch import Tensor

from manyheads.solver.objective import on_host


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
