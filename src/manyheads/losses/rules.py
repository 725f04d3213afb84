"""Cross-entropy and binary cross-entropy, each with all that `SolvableLoss` asks for."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

# exp(-60) is far below anything that counts, and far above the denormal numbers that slow some processors down.
SMALLEST_EXPONENT = -60.0


@dataclass(frozen=True)
class CrossEntropy:
    """−Σ y·log softmax(s), for scores (n, K) and a target of class indices (n,) or probabilities (n, K).

    Args:
        smoothing: The share of each target that is spread evenly over the classes.

    Example:
        >>> CrossEntropy().pointwise(torch.tensor([[1.0, 2.0, 3.0]]), torch.tensor([0]))
        tensor([[2.4076]])
    """

    smoothing: float = 0.0
    coupled: ClassVar[bool] = True

    def pointwise(self, scores: Tensor, target: Tensor) -> Tensor:
        """(n, 1), differentiable."""
        return self._negative_log_likelihood(scores.log_softmax(-1), target)

    def differentiate_(self, scores: Tensor, target: Tensor, scale: Tensor | None) -> Tensor:
        """Return the terms, and overwrite the scores with their gradient, softmax(s) − y, times `scale` (n, 1)."""
        scale = scores.new_ones(len(scores), 1) if scale is None else scale
        shifted = scores.sub_(scores.amax(-1, keepdim=True))
        terms = self._negative_log_likelihood(shifted, target)  # but for the logarithm of the softmax's denominator
        exp_(shifted)
        if target.is_floating_point():
            probs, denominator = self._smoothed(target.to(scores.dtype)), scores.sum(-1, keepdim=True)
            mass = probs.sum(-1, keepdim=True)
            scores.mul_(mass / denominator).sub_(probs).mul_(scale)
            return terms + mass * denominator.log()
        # The other classes are summed apart, so that a row which is almost surely right keeps its precision.
        own = scores.gather(-1, target[:, None])
        others = scores.scatter_(-1, target[:, None], 0).sum(-1, keepdim=True)
        scores.scatter_(-1, target[:, None], self.smoothing * (own + others) - others).mul_(scale / (own + others))
        if self.smoothing:
            scores.sub_(scale * (self.smoothing / scores.shape[-1]))
        return (own - 1).add_(others).log1p_().add_(terms)

    def curvature(self, scores: Tensor, target: Tensor) -> Tensor:
        """The second derivative in each score, p(1 − p)."""
        probs = exp_(scores - scores.amax(-1, keepdim=True))
        probs /= probs.sum(-1, keepdim=True)
        return probs.addcmul_(probs, probs, value=-1)

    def target_weights(self, target: Tensor, weight: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """The weight that asks each score to be high, and the weight against which it is measured."""
        if target.is_floating_point():
            high = weight @ target.to(weight.dtype)
        else:
            high = weight.new_zeros(width).index_add_(0, target, weight)
        return self._smoothed(high / weight.sum()) * weight.sum(), weight.sum().expand(width)

    def target_table(self, target: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        """(n, K): the factor of each class's −log p."""
        if not target.is_floating_point():
            target = target.new_zeros(len(target), width, dtype=dtype).scatter_(1, target[:, None], 1)
        return self._smoothed(target.to(dtype))

    def _smoothed(self, probs: Tensor) -> Tensor:
        return smoothed(probs, self.smoothing, probs.shape[-1])

    def _negative_log_likelihood(self, log_probs: Tensor, target: Tensor) -> Tensor:
        if target.is_floating_point():
            probs = self._smoothed(target.to(log_probs.dtype))
            return -(probs * log_probs.masked_fill(probs == 0, 0)).sum(-1, keepdim=True)
        picked = pick(log_probs, target)
        if self.smoothing:
            return -(1 - self.smoothing) * picked - self.smoothing * log_probs.mean(-1, keepdim=True)
        return -picked


@dataclass(frozen=True)
class BinaryCrossEntropy:
    """−pos_weight·y·log σ(s) − (1 − y)·log σ(−s) for each score, with scores and target (n, m).

    Args:
        smoothing: How far y is moved towards `neutral`.
        neutral: The y of a row that tells nothing.
        pos_weight: (m,), the weight of each score's positive term.
        crisp: Whether every y is 0 or 1, which allows a cheaper formula. Otherwise a negative y is ignored.

    Example:
        >>> BinaryCrossEntropy().pointwise(torch.tensor([[0.0, 2.0]]), torch.tensor([[1.0, 0.0]]))
        tensor([[0.6931, 2.1269]])
    """

    smoothing: float = 0.0
    neutral: float = 0.5
    pos_weight: Tensor | None = None
    crisp: bool = True
    coupled: ClassVar[bool] = False

    def pointwise(self, scores: Tensor, target: Tensor) -> Tensor:
        """(n, m), differentiable."""
        if self.is_one_sided:
            return _softplus(scores * (1 - 2 * target))
        high, low = self.sides(target.to(scores.dtype))
        largest = torch.finfo(scores.dtype).max
        scores = scores.clamp(-largest, largest)  # so that a side of weight 0 gives 0, not 0 × infinity
        return high * _softplus(-scores) + low * _softplus(scores)

    def differentiate_(self, scores: Tensor, target: Tensor, scale: Tensor | None) -> Tensor:
        """Return the terms, and overwrite the scores with their gradient, σ(s) − y, times `scale` (n, 1).

        Both are computed from the side on which they are small, so they keep their precision there.
        """
        if self.is_one_sided:
            sign = torch.rsub(target.to(scores.dtype), 1, alpha=2)
            negated_margin = scores * sign
            odds = exp_(torch.clamp(negated_margin, max=-SMALLEST_EXPONENT, out=scores))
            terms = torch.maximum(odds.log1p(), negated_margin, out=negated_margin)
            odds.div_(odds + 1).mul_(sign)
        else:
            terms, (high, low) = self.pointwise(scores, target), self.sides(target.to(scores.dtype))
            bounded = scores.clamp(SMALLEST_EXPONENT, -SMALLEST_EXPONENT)
            torch.sub(low * bounded.sigmoid(), high * bounded.neg().sigmoid_(), out=scores)
        if scale is not None:
            scores.mul_(scale)
        return terms

    def curvature(self, scores: Tensor, target: Tensor) -> Tensor:
        """The second derivative in each score, σ(s)σ(−s), weighted as the loss is."""
        smaller = scores.abs().neg_().clamp_(min=SMALLEST_EXPONENT).sigmoid_()
        curvature = smaller.addcmul_(smaller, smaller, value=-1)
        return curvature if self.is_one_sided else curvature.mul_(torch.add(*self.sides(target.to(scores.dtype))))

    def target_weights(self, target: Tensor, weight: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """The weight that asks each score to be high, and the weight that asks it to be low."""
        high, low = self.sides(target.to(weight.dtype))
        return weight @ high, weight @ low

    @property
    def is_one_sided(self) -> bool:
        return self.crisp and not self.smoothing and self.pos_weight is None

    def sides(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """Each (n, m): the factors of −log σ(s) and of −log σ(−s)."""
        if self.is_one_sided:
            return target, 1 - target
        ignored = target < 0
        probs = target * (1 - self.smoothing) + self.smoothing * self.neutral if self.smoothing else target
        high, low = probs.masked_fill(ignored, 0), (1 - probs).masked_fill(ignored, 0)
        return high if self.pos_weight is None else high * self.pos_weight.to(high.dtype), low


def smoothed(probs: Tensor, smoothing: float, num_classes: int) -> Tensor:
    """The probabilities of all classes or of some, with a share of each row spread evenly over all."""
    return probs * (1 - smoothing) + smoothing / num_classes if smoothing else probs


def one_hot(indices: Tensor, width: int) -> Tensor:
    """Booleans (..., width)."""
    if torch.compiler.is_compiling():  # the compiler fuses a comparison into its neighbours, and a scatter into nothing
        return indices[..., None] == torch.arange(width, device=indices.device)
    return indices.new_zeros(*indices.shape, width, dtype=torch.bool).scatter_(-1, indices[..., None], True)


def pick(table: Tensor, indices: Tensor) -> Tensor:
    """(n, 1): each row's entry at its index."""
    if torch.compiler.is_compiling():
        return table.where(one_hot(indices, table.shape[-1]), 0).sum(-1, keepdim=True)
    return table.gather(-1, indices[:, None])


def put(table: Tensor, indices: Tensor, values: Any) -> Tensor:
    """A copy in which each row has its entry of `values` (n, 1), or one number, at its index."""
    if torch.compiler.is_compiling():
        return torch.where(one_hot(indices, table.shape[-1]), values, table)
    return table.scatter(-1, indices[:, None], values)


def log_sigmoid(values: Tensor) -> Tensor:
    """log σ(x), spelled out because the ONNX form of torch's own overflows near ±100."""
    negative = values < 0
    return torch.where(negative, values, 0) - torch.where(negative, values, -values).exp().log1p()


def exp_(values: Tensor) -> Tensor:
    """exp in place, by way of exp2, which takes half the time on a CPU."""
    return values.clamp_(min=SMALLEST_EXPONENT).mul_(1 / math.log(2)).exp2_()


def _softplus(values: Tensor) -> Tensor:
    # torch turns to the straight line at 20 by default, which is too early for float64.
    return functional.softplus(values, threshold=40)
