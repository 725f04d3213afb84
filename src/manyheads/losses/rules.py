"""What a loss must define, the two built-in ones, and a loss of scores that are first capped or tempered."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional

from manyheads._utils.products import soft_capped
from manyheads.errors import InputError

# exp(-60) is far below anything that counts, and far above the denormal numbers that slow some processors down.
SMALLEST_EXPONENT = -60.0


class Loss(Protocol):
    """A loss on scores. Its value is all that training needs, at any batch size: autograd finds the gradient.

    Examples:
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


@dataclass(frozen=True)
class CrossEntropy:
    """−Σ y·log softmax(s), for scores (n, K) and a target of class indices (n,) or probabilities (n, K).

    Args:
        smoothing: The share of each target that is spread evenly over the classes.

    Examples:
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
        scores.sub_(scores.amax(-1, keepdim=True))
        if target.is_floating_point():
            return self._differentiate_soft_(scores, target, scale)
        # torch indexes a table of few classes twice as fast from this side.
        by_class, places = scores.T, target[None]
        own = by_class.gather(0, places).T
        terms = self._negative_log_likelihood(scores, target) if self.smoothing else -own
        own, scores = exp_(own), exp_(scores)
        # The other classes are summed apart, so that a row which is almost surely right keeps its precision.
        others = by_class.scatter_(0, places, torch.zeros_like(own).T).sum(0)[:, None]
        denominator = own + others
        by_class.scatter_(0, places, (self.smoothing * denominator - others if self.smoothing else -others).T)
        scores.mul_(denominator.reciprocal_() if scale is None else scale / denominator)
        if self.smoothing:
            scores.sub_((1 if scale is None else scale) * (self.smoothing / scores.shape[-1]))
        return own.sub_(1).add_(others).log1p_().add_(terms)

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

    def _differentiate_soft_(self, shifted: Tensor, target: Tensor, scale: Tensor | None) -> Tensor:
        terms = self._negative_log_likelihood(shifted, target)  # but for the logarithm of the softmax's denominator
        probs, denominator = self._smoothed(target.to(shifted.dtype)), exp_(shifted).sum(-1, keepdim=True)
        mass = probs.sum(-1, keepdim=True)
        shifted.mul_(mass / denominator).sub_(probs)
        if scale is not None:
            shifted.mul_(scale)
        return terms + mass * denominator.log()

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

    Examples:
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
            negated_margin = scores.mul_(sign).clamp_(min=SMALLEST_EXPONENT)
            terms = _softplus(negated_margin)
            negated_margin.sigmoid_().mul_(sign)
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
