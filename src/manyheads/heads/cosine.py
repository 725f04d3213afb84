"""Scores that depend on angles alone, trained with ArcFace's margin (Deng et al. 2019)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from manyheads._utils.matrix import as_dense, upcast
from manyheads.errors import InputError
from manyheads.heads.linear import checked_positive
from manyheads.heads.softmax import SoftmaxHead
from manyheads.losses.rules import Loss, differentiate_, pick, put
from manyheads.losses.targets import TargetReader
from manyheads.losses.tasks import Task

_SHORTEST = 1e-12


@dataclass(frozen=True)
class AngularMargin:
    """`loss`, after each row's own score scale·cos θ has become scale·cos(θ + margin)."""

    loss: Loss
    scale: float
    margin: float

    def pointwise(self, scores: Tensor, target: Tensor) -> Tensor:
        return self.loss.pointwise(put(scores, target, self._lowered(pick(scores, target))), target)

    def differentiate_(self, scores: Tensor, target: Tensor, scale: Tensor) -> Tensor:
        own = target[:, None]
        with torch.enable_grad():
            lowered = self._lowered(leaf := scores.gather(-1, own).requires_grad_())
        terms = differentiate_(self.loss, scores.scatter_(-1, own, lowered.detach()), target, scale)
        scores.scatter_(-1, own, *torch.autograd.grad(lowered, leaf, scores.gather(-1, own)))
        return terms

    def _lowered(self, scores: Tensor) -> Tensor:
        cosine = scores / self.scale
        sine = (1 - cosine.square()).clamp(min=torch.finfo(scores.dtype).eps).sqrt()  # whose slope at 0 is infinite
        turned = cosine * math.cos(self.margin) - sine * math.sin(self.margin)
        # Past an angle of π the cosine would rise again, so there a constant is taken off instead.
        return self.scale * turned.where(cosine >= -math.cos(self.margin), cosine - self.margin * math.sin(self.margin))


class CosineHead(SoftmaxHead):
    """A softmax over scale × the cosine between the features and each class's weight. It trains by gradient steps.

    Args:
        in_features: D. Features have shape (..., D).
        num_classes: K. Scores and probabilities have shape (..., K).
        bias: Must be False.
        device, dtype, memory_budget: As in `Head`.
        scale: The score at an angle of 0.
        margin: In radians. In the loss alone, it is added to the angle between a row and its own class.

    Examples:
        >>> head, features = mh.CosineHead(16, 5, scale=30, margin=0.3), torch.randn(8, 16)
        >>> head.loss(features, torch.randint(5, (8,))).backward()
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scale: float = 64.0,
        margin: float = 0.5,
        memory_budget: int | None = None,
    ) -> None:
        if bias:
            raise InputError("a CosineHead compares directions, and has no bias; leave it out.")
        if not (isinstance(margin, int | float) and 0 <= margin <= math.pi / 2):
            raise InputError(f"margin is {margin!r}; give an angle in radians from 0 to π/2, such as 0.5 for 28.6°.")
        super().__init__(in_features, num_classes, False, device, dtype, memory_budget=memory_budget)
        self._scale, self.margin = checked_positive(scale, "scale"), margin

    @property
    def scale(self) -> float:
        """The score at an angle of 0.

        Examples:
            >>> mh.CosineHead(16, 5).scale
            64.0
        """
        return self._scale

    def read_target(self, target: Any, reader: TargetReader) -> Task:
        task = super().read_target(target, reader)
        if not self.margin:
            return task
        if task.target.is_floating_point():
            raise InputError("a margin needs each row's own class; give indices, not probabilities, or set margin=0.")
        return Task(AngularMargin(task.loss, self.scale, self.margin), task.target, task.weight, self.num_classes)

    def settings(self) -> dict[str, Any]:
        return {"scale": self.scale, "margin": self.margin}

    def _operands(self, features: Tensor) -> tuple[Tensor, Tensor, None]:
        if self.bias is not None:
            raise InputError("a CosineHead compares directions, and cannot use this layer's bias; give one without.")
        return self.scale * _unit(as_dense(features)), _unit(self.weight).to(self.weight.dtype), None

    def _wrap(self, layer: nn.Module) -> None:
        raise InputError("a CosineHead needs the layer's weight itself; merge its adapters and remove its hooks.")


def _unit(rows: Tensor) -> Tensor:
    """A row of zeros has no direction, and stays as it is. Dividing it by a tiny number would overflow its gradient."""
    lengths = torch.linalg.vector_norm(rows := upcast(rows), dim=-1, keepdim=True)
    return rows / lengths.masked_fill(lengths < _SHORTEST, 1)
