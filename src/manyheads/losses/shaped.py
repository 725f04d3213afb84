"""A loss of scores that are first soft-capped, calibrated or tempered, and that may have a z-loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from manyheads.losses.affine import soft_capped
from manyheads.losses.protocol import Loss, differentiate_, row_shape
from manyheads.losses.rules import exp_


@dataclass(frozen=True)
class Shaped:
    """`loss` + z_loss × logsumexp², both of calibrate(softcap × tanh(scores / softcap)) / temperature.

    `calibrate` is any differentiable function that treats each row alone.
    """

    loss: Loss
    softcap: float | None = None
    calibrate: Callable[[Tensor], Tensor] | None = None
    temperature: float = 1.0
    z_loss: float = 0.0

    @classmethod
    def of(cls, loss: Loss) -> "Shaped":
        return loss if isinstance(loss, cls) else cls(loss)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return row_shape(self.loss)

    def pointwise(self, scores: Tensor, target: Tensor) -> Tensor:
        logits = soft_capped(scores, self.softcap)
        logits = logits if self.calibrate is None else self.calibrate(logits)
        logits = logits if self.temperature == 1 else logits / self.temperature
        terms = self.loss.pointwise(logits, target)
        return self.with_z_loss(terms, logits.logsumexp(-1, keepdim=True)) if self.z_loss else terms

    def with_z_loss(self, terms: Tensor, log_normalizer: Tensor) -> Tensor:
        return terms.sum(-1, keepdim=True) + self.z_loss * log_normalizer.square()

    def differentiate_(self, scores: Tensor, target: Tensor, scale: Tensor) -> Tensor:
        """Each step overwrites its input with the gradient of all that follows it."""
        if self.softcap is None:
            return self._differentiate_capped_(scores, target, scale)
        tanh = scores.div_(self.softcap).tanh_()
        terms = self._differentiate_capped_(gradient := self.softcap * tanh, target, scale)
        torch.addcmul(gradient, gradient, tanh.square_(), value=-1, out=scores)  # the slope of tanh is 1 − tanh²
        return terms

    def _differentiate_capped_(self, scores: Tensor, target: Tensor, scale: Tensor) -> Tensor:
        if self.calibrate is None:
            return self._differentiate_calibrated_(scores, target, scale)
        with torch.enable_grad():
            logits = self.calibrate(leaf := scores.detach().requires_grad_())
        terms = self._differentiate_calibrated_(gradient := logits.detach().clone(), target, scale)
        scores.copy_(torch.autograd.grad(logits, leaf, gradient)[0])
        return terms

    def _differentiate_calibrated_(self, logits: Tensor, target: Tensor, scale: Tensor) -> Tensor:
        if self.temperature != 1:
            logits, scale = logits.div_(self.temperature), scale / self.temperature
        if not self.z_loss:
            return differentiate_(self.loss, logits, target, scale)
        best = logits.amax(-1, keepdim=True)
        weights = exp_(logits - best)
        total = weights.sum(-1, keepdim=True)
        log_normalizer = best + total.log()
        terms = differentiate_(self.loss, logits, target, scale)
        logits.addcmul_(weights, 2 * self.z_loss * log_normalizer / total * scale)
        return self.with_z_loss(terms, log_normalizer)


def shaped(loss: Loss, /, **steps: Any) -> Loss:
    """The loss with these fields of `Shaped` set. If none changes anything, the bare loss."""
    result = replace(Shaped.of(loss), **steps)
    is_bare = result.softcap is None and result.calibrate is None and result.temperature == 1 and not result.z_loss
    return result.loss if is_bare else result
