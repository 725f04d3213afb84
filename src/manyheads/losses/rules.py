"""The two losses on a table of scores, each with its first and second derivative.

A rule gives `terms`, whose sum over the last dimension is the loss of each row. Scores that share a term have to
be fitted together; scores with a term each are separate problems.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

# exp(-60) is far below anything that counts, and far above the denormal numbers that slow some processors down.
_SMALLEST_EXPONENT = -60.0


@dataclass(frozen=True)
class CrossEntropy:
    """−Σ y·log softmax(s), where `wanted` holds class indices (n,) or probabilities (n, K)."""

    smoothing: float = 0.0
    coupled: ClassVar[bool] = True

    def terms(self, scores: Tensor, wanted: Tensor) -> Tensor:
        """(n, 1), differentiable."""
        return self._terms(scores.log_softmax(-1), wanted)

    def terms_and_gradient(self, scores: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """The terms, and their gradient softmax(s) − y."""
        log_probs = scores.log_softmax(-1)
        terms = self._terms(log_probs, wanted)
        gradient = log_probs.clamp_(min=_SMALLEST_EXPONENT).exp_()
        if wanted.is_floating_point():
            smoothed = self._smoothed(wanted.to(scores.dtype))
            return terms, gradient.mul_(smoothed.sum(-1, keepdim=True)).sub_(smoothed)
        gradient.scatter_add_(-1, wanted[:, None], torch.full_like(terms, self.smoothing - 1))
        return terms, gradient.sub_(self.smoothing / scores.shape[-1]) if self.smoothing else gradient

    def curvature(self, scores: Tensor, wanted: Tensor) -> Tensor:
        """The second derivative in each score, p(1 − p)."""
        probs = scores.log_softmax(-1).clamp_(min=_SMALLEST_EXPONENT).exp_()
        return probs.addcmul_(probs, probs, value=-1)

    def masses(self, wanted: Tensor, weight: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """The weight that asks each score to be high, and the weight against which it is measured."""
        if wanted.is_floating_point():
            high = weight @ wanted.to(weight.dtype)
        else:
            high = weight.new_zeros(width).index_add_(0, wanted, weight)
        return self._smoothed(high / weight.sum()) * weight.sum(), weight.sum().expand(width)

    def _smoothed(self, probs: Tensor) -> Tensor:
        return probs * (1 - self.smoothing) + self.smoothing / probs.shape[-1]

    def _terms(self, log_probs: Tensor, wanted: Tensor) -> Tensor:
        if wanted.is_floating_point():
            smoothed = self._smoothed(wanted.to(log_probs.dtype))
            return -(smoothed * log_probs.masked_fill(smoothed == 0, 0)).sum(-1, keepdim=True)
        picked = log_probs.gather(-1, wanted[:, None])
        if self.smoothing:
            return -(1 - self.smoothing) * picked - self.smoothing * log_probs.mean(-1, keepdim=True)
        return -picked


@dataclass(frozen=True)
class BinaryCrossEntropy:
    """−pos_weight·y·log σ(s) − (1 − y)·log σ(−s) for each score. A negative `wanted` is ignored.

    Smoothing moves y towards `neutral`. `crisp` promises that every y is 0 or 1, which allows a cheaper formula.
    """

    smoothing: float = 0.0
    neutral: float = 0.5
    pos_weight: Tensor | None = None
    crisp: bool = True
    coupled: ClassVar[bool] = False

    def terms(self, scores: Tensor, wanted: Tensor) -> Tensor:
        """(n, m), differentiable."""
        if self._one_sided:
            return _softplus(scores * (1 - 2 * wanted))
        high, low = self._sides(wanted.to(scores.dtype))
        largest = torch.finfo(scores.dtype).max
        scores = scores.clamp(-largest, largest)  # so that a side of weight 0 gives 0, not 0 × infinity
        return high * _softplus(-scores) + low * _softplus(scores)

    def terms_and_gradient(self, scores: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """The terms, and their gradient σ(s) − y, in a form that keeps its precision where σ(s) is near 1."""
        if self._one_sided:
            sign = torch.rsub(wanted, 1, alpha=2)
            wrongness = (scores * sign).clamp_(min=_SMALLEST_EXPONENT)
            return _softplus(wrongness), wrongness.sigmoid_().mul_(sign)
        high, low = self._sides(wanted.to(scores.dtype))
        bounded = scores.clamp(_SMALLEST_EXPONENT, -_SMALLEST_EXPONENT)
        return self.terms(scores, wanted), low * bounded.sigmoid() - high * bounded.neg_().sigmoid_()

    def curvature(self, scores: Tensor, wanted: Tensor) -> Tensor:
        """The second derivative in each score, σ(s)σ(−s), weighted as the loss is."""
        smaller = scores.abs().neg_().clamp_(min=_SMALLEST_EXPONENT).sigmoid_()
        curvature = smaller.addcmul_(smaller, smaller, value=-1)
        return curvature if self._one_sided else curvature.mul_(torch.add(*self._sides(wanted.to(scores.dtype))))

    def masses(self, wanted: Tensor, weight: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """The weight that asks each score to be high, and the weight that asks it to be low."""
        wanted = wanted.to(weight.dtype)
        high, low = (wanted, 1 - wanted) if self._one_sided else self._sides(wanted)
        return weight @ high, weight @ low

    @property
    def _one_sided(self) -> bool:
        return self.crisp and not self.smoothing and self.pos_weight is None

    def _sides(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        known = wanted >= 0
        smoothed = wanted * (1 - self.smoothing) + self.smoothing * self.neutral
        high, low = smoothed * known, (1 - smoothed) * known
        return high if self.pos_weight is None else high * self.pos_weight.to(high.dtype), low


def log_sigmoid(values: Tensor) -> Tensor:
    """log σ(x), spelled out because the ONNX form of torch's own overflows near ±100."""
    negative = values < 0
    return torch.where(negative, values, 0) - torch.where(negative, values, -values).exp().log1p()


def _softplus(values: Tensor) -> Tensor:
    # torch turns to the straight line at 20 by default, which is too early for float64.
    return functional.softplus(values, threshold=40)


Rule = CrossEntropy | BinaryCrossEntropy
