"""L-BFGS for many separate problems at once, in the compact form of Byrd, Nocedal and Schnabel (1994).

The compact form reads the history twice an iteration, in two batched products, where the two-loop recursion would
take four small steps for each stored pair.
"""

import torch
from torch import Tensor


class History:
    """The last few steps s, and the changes y that they made in the gradient, for each of G problems of size P."""

    def __init__(self, length: int, like: Tensor) -> None:
        groups, size = like.shape
        self._length = length
        self._vectors = like.new_empty(groups, length, 2, size)
        self._products = like.new_zeros(groups, length, 2, length, dtype=torch.float64)  # [i, :, j]: (s_i, y_i)·y_j
        self._scale = like.new_ones(groups, 1, 1, dtype=torch.float64)
        self._count = 0

    def clear(self) -> None:
        self._count = 0
        self._scale.fill_(1)

    def direction(self, gradient: Tensor, step: Tensor | None = None, change: Tensor | None = None) -> Tensor:
        """Remember the latest step and its change, if given, and return −H⁻¹·gradient."""
        if step is None or change is None:
            return -gradient
        newest = self._count % self._length
        self._count += 1
        held = min(self._count, self._length)
        self._vectors[:, newest, 0], self._vectors[:, newest, 1] = step, change
        vectors = self._vectors[:, :held].flatten(1, 2)
        dots = (torch.stack([gradient, change], 1) @ vectors.mT).double().unflatten(2, (held, 2))
        self._products[:, :held, :, newest] = dots[:, 1]
        self._products[:, newest, 1, :held] = dots[:, 1, :, 1]

        by_age = (torch.arange(held, device=gradient.device) + self._count) % held
        products = self._products[:, by_age][..., by_age]
        s_y, y_y = products[:, :, 0].triu(), products[:, :, 1]
        s_g, y_g = dots[:, 0, by_age, :, None].unbind(2)
        curvature = s_y.diagonal(dim1=1, dim2=2)[..., None].clone()
        # A pair with no curvature, such as that of a step which was turned down, is given no say.
        usable = (curvature > 0) & (y_y.diagonal(dim1=1, dim2=2)[..., None] > 0)
        s_y = s_y * usable * usable.mT + torch.diag_embed(~usable[..., 0])
        self._scale = torch.where(usable[:, -1:], curvature[:, -1:] / y_y[:, -1:, -1:], self._scale)

        alpha = torch.linalg.solve_triangular(s_y, s_g * usable, upper=True)
        pull = (curvature * alpha + self._scale * (y_y @ alpha - y_g)) * usable
        beta = torch.linalg.solve_triangular(s_y.mT, pull, upper=False)
        mix = torch.empty_like(dots[:, 0])
        mix[:, by_age] = torch.cat([-beta, self._scale * alpha], 2)
        start = gradient * -self._scale[:, 0].to(gradient.dtype)
        return start[:, None].baddbmm_(mix.flatten(1)[:, None].to(gradient.dtype), vectors)[:, 0]
