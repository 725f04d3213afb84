"""What a loss must define, and what it may add to be faster or to be solved exactly."""

from typing import ClassVar, Protocol, TypeGuard

import torch
from torch import Tensor

from manyheads.errors import InputError


class Loss(Protocol):
    """A loss on scores. Its value is all that training needs, at any batch size: autograd finds the gradient.

    Example:
        >>> class Hinge:
        ...     def pointwise(self, scores, target):
        ...         return (1 - (2 * target - 1) * scores).relu()
    """

    def pointwise(self, scores: Tensor, target: Tensor) -> Tensor:
        """Terms (n, t) for scores (n, m). A row's loss is the sum of its terms, and depends on no other row."""


class FusedLoss(Loss, Protocol):
    """A loss that writes its gradient over the scores, which is quicker than autograd."""

    def differentiate_(self, scores: Tensor, target: Tensor, scale: Tensor | None) -> Tensor:
        """Return `pointwise(scores, target)`, and overwrite the scores with their gradient times `scale` (n, 1)."""


class SolvableLoss(FusedLoss, Protocol):
    """A convex loss that `fit` can minimise."""

    coupled: ClassVar[bool]  # whether a row's scores share one term, as in a softmax, or have a term each

    def curvature(self, scores: Tensor, target: Tensor) -> Tensor:
        """(n, m): the second derivative in each score."""

    def target_weights(self, target: Tensor, weight: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Two weights (m,) for each score. With no features, its best bias is the logarithm of their ratio."""


def row_shape(loss: Loss) -> tuple[int, ...]:
    """Of a row's value. A loss that sets `row_shape = (t,)` keeps its t terms apart, and is given a scale for each."""
    return getattr(loss, "row_shape", ())


def row_totals(loss: Loss, terms: Tensor, rows: int) -> Tensor:
    """(rows, *row_shape), from what `pointwise` gave."""
    if terms.ndim != 2 or terms.shape[0] != rows:
        raise InputError(
            f"a loss's pointwise gave shape {tuple(terms.shape)} for {rows} rows; "
            "return (rows, 1) or (rows, scores), with no sum or mean over the rows."
        )
    return terms if row_shape(loss) else terms.sum(-1)


def differentiate_(loss: Loss, scores: Tensor, target: Tensor, scale: Tensor) -> Tensor:
    """As `FusedLoss.differentiate_`, for any loss."""
    if is_fused(loss):
        return loss.differentiate_(scores, target, scale)
    with torch.enable_grad():
        terms = loss.pointwise((leaf := scores.detach().requires_grad_()).clone(), target)
    scores.copy_(torch.autograd.grad(terms, leaf, scale.expand_as(terms))[0])
    return terms.detach()


def is_fused(loss: Loss) -> TypeGuard[FusedLoss]:
    return _defines(loss, "differentiate_")


def is_solvable(loss: Loss) -> TypeGuard[SolvableLoss]:
    return hasattr(loss, "coupled") and all(
        _defines(loss, name) for name in ("differentiate_", "curvature", "target_weights")
    )


def _defines(loss: Loss, method: str) -> bool:
    """A derivative that is inherited from above the class that defines `pointwise` is that of another function."""
    for owner in (loss, *type(loss).__mro__):
        members = getattr(owner, "__dict__", {})
        if method in members:
            return True
        if "pointwise" in members:
            return False
    return False
