"""Losses that are made from another loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from manyheads.losses.affine import soft_capped
from manyheads.losses.parts import differentiate_
from manyheads.losses.protocol import Loss, row_shape
from manyheads.losses.rules import exp_


@dataclass(frozen=True)
class Composed:
    """`loss` of `function(scores)`, for a differentiable function that treats each row alone."""

    function: Callable[[Tensor], Tensor]
    loss: Loss

    @property
    def row_shape(self) -> tuple[int, ...]:
        return row_shape(self.loss)

    def pointwise(self, scores: Tensor, target: Tensor) -> Tensor:
        return self.loss.pointwise(self.function(scores), target)

    def differentiate_(self, scores: Tensor, target: Tensor, scale: Tensor) -> Tensor:
        with torch.enable_grad():
            inner = self.function(leaf := scores.detach().requires_grad_())
        terms = differentiate_(self.loss, inner_gradient := inner.detach().clone(), target, scale)
        scores.copy_(torch.autograd.grad(inner, leaf, inner_gradient)[0])
        return terms


@dataclass(frozen=True)
class Elementwise(ABC):
    """`loss` of the scores after the same step is done to each, so that it serves any part of a row too."""

    loss: Loss

    @abstractmethod
    def changed(self, scores: Tensor) -> Tensor: ...

    @property
    def row_shape(self) -> tuple[int, ...]:
        return row_shape(self.loss)

    def pointwise(self, scores: Tensor, target: Tensor) -> Tensor:
        return self.loss.pointwise(self.changed(scores), target)


@dataclass(frozen=True)
class Tempered(Elementwise):
    temperature: float

    def changed(self, scores: Tensor) -> Tensor:
        return scores / self.temperature

    def differentiate_(self, scores: Tensor, target: Tensor, scale: Tensor) -> Tensor:
        return differentiate_(self.loss, scores.div_(self.temperature), target, scale / self.temperature)


@dataclass(frozen=True)
class SoftCapped(Elementwise):
    cap: float

    def changed(self, scores: Tensor) -> Tensor:
        return soft_capped(scores, self.cap)

    def differentiate_(self, scores: Tensor, target: Tensor, scale: Tensor) -> Tensor:
        tanh = scores.div_(self.cap).tanh_()
        terms = differentiate_(self.loss, gradient := self.cap * tanh, target, scale)
        torch.addcmul(gradient, gradient, tanh.square_(), value=-1, out=scores)  # the slope of tanh is 1 − tanh²
        return terms


@dataclass(frozen=True)
class WithZLoss:
    """`loss` + strength × logsumexp(scores)², which keeps a softmax's normaliser near 1."""

    loss: Loss
    strength: float

    def pointwise(self, scores: Tensor, target: Tensor) -> Tensor:
        terms = self.loss.pointwise(scores, target).sum(-1, keepdim=True)
        return terms + self.penalty(scores.logsumexp(-1, keepdim=True))

    def differentiate_(self, scores: Tensor, target: Tensor, scale: Tensor) -> Tensor:
        best = scores.amax(-1, keepdim=True)
        weights = exp_(scores - best)
        total = weights.sum(-1, keepdim=True)
        log_normalizer = best + total.log()
        terms = differentiate_(self.loss, scores, target, scale).sum(-1, keepdim=True)
        factor = 2 * self.strength * log_normalizer / total
        scores.addcmul_(weights, factor * scale)
        return terms + self.penalty(log_normalizer)

    def penalty(self, log_normalizer: Tensor) -> Tensor:
        return self.strength * log_normalizer.square()
