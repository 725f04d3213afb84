"""A few numbers about the distribution that a row's logits give. Each has a gradient of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from manyheads.losses.rules import SMALLEST_EXPONENT, BinaryCrossEntropy, exp_, pick, put

_LOWEST = -1e30  # which leaves room for the factors of a gradient


class Statistics(NamedTuple):
    """Each is (..., 1). The last two let the softmaxes of several shards of the classes be joined."""

    cross_entropy: Tensor  # with the target
    entropy: Tensor
    log_normalizer: Tensor
    target_mass: Tensor

    @classmethod
    def of(cls, columns: Tensor) -> "Statistics":
        return cls(*columns.split(1, -1))

    def columns(self) -> Tensor:
        return torch.cat(list(self), -1)


@dataclass(frozen=True)
class SoftmaxStatistics:
    """For logits (n, K), and class indices (n,) or probabilities (n, K). The entropy is 0 unless it is asked for."""

    with_entropy: bool
    coupled: ClassVar[bool] = True
    row_shape: ClassVar[tuple[int, ...]] = (len(Statistics._fields),)

    def pointwise(self, scores: Tensor, target: Tensor) -> Tensor:
        best = _best(scores)
        shifted = scores - best
        picked, mass = _picked(shifted, target)
        shifted = shifted.clamp(min=SMALLEST_EXPONENT)  # so that a logit of -inf adds 0 to the entropy, not NaN
        weights = shifted.exp() if shifted.requires_grad or not shifted.is_cpu else exp_(shifted.clone())
        weighted_sum = (weights * shifted).sum(-1, keepdim=True) if self.with_entropy else None
        others = weights if target.is_floating_point() else put(weights, target, 0)
        excess = _excess(others.sum(-1, keepdim=True), picked, target)
        return _columns(best, excess, weighted_sum, picked, mass)

    def differentiate_(self, scores: Tensor, target: Tensor, scale: Tensor) -> Tensor:
        """In a logit, the cross-entropy has the derivative mass·p − y, the entropy −p·(s − Σ p·s), and the log of the
        normaliser p."""
        factors, best = Statistics.of(scale), _best(scores)
        picked, mass = _picked(scores.sub_(best), target)
        shifted = scores.clamp(min=SMALLEST_EXPONENT) if self.with_entropy else scores
        weights = exp_(scores)
        weighted_sum = (weights * shifted).sum(-1, keepdim=True) if self.with_entropy else None
        if not target.is_floating_point():
            weights.scatter_(-1, target[:, None], 0)
        others = weights.sum(-1, keepdim=True)
        excess = _excess(others, picked, target)
        total = 1 + excess
        of_probs = (factors.cross_entropy * mass + factors.log_normalizer) / total
        if weighted_sum is not None:
            of_probs = shifted.sub_(weighted_sum / total).mul_(-factors.entropy / total).add_(of_probs)
        gradient = weights.mul_(of_probs)
        if target.is_floating_point():
            gradient.addcmul_(target.to(scores.dtype), factors.cross_entropy, value=-1)
        else:  # a row's gradients sum to that of its normaliser, which gives its own class's with no cancellation
            gradient.scatter_(-1, target[:, None], factors.log_normalizer - gradient.sum(-1, keepdim=True))
        return _columns(best, excess, weighted_sum, picked, mass)


@dataclass(frozen=True)
class SigmoidStatistics:
    """Of independent labels, each summed over them. There is no normaliser."""

    with_entropy: bool
    coupled: ClassVar[bool] = False
    row_shape: ClassVar[tuple[int, ...]] = (len(Statistics._fields),)

    def pointwise(self, scores: Tensor, target: Tensor) -> Tensor:
        cross_entropy = _binary_cross_entropy(scores, target if target.ndim == 2 else target[:, None])
        zeros = torch.zeros_like(cross_entropy)
        entropy = _binary_cross_entropy(scores, scores.sigmoid()) if self.with_entropy else zeros
        return Statistics(cross_entropy, entropy, zeros, zeros).columns()


@dataclass(frozen=True)
class SoftmaxDivergence:
    """KL(the teacher's softmax ‖ softmax(scores)), where the target holds a teacher's raw scores."""

    logits_of: Callable[[Tensor], Tensor]  # the teacher's, from its scores

    def pointwise(self, scores: Tensor, target: Tensor) -> Tensor:
        teacher = self.logits_of(target).log_softmax(-1)
        probs = teacher.exp()
        return (probs * (teacher - scores.log_softmax(-1)).masked_fill(probs == 0, 0)).sum(-1, keepdim=True)

    def differentiate_(self, scores: Tensor, target: Tensor, scale: Tensor) -> Tensor:
        logits = self.logits_of(target)
        teacher = (logits - _best(logits)).to(scores.dtype)
        # A class that the teacher rules out adds nothing, whatever the student gives it.
        gaps = (teacher - scores.sub_(_best(scores))).masked_fill_(teacher < SMALLEST_EXPONENT, 0)
        total, teacher_total = exp_(scores).sum(-1, keepdim=True), exp_(teacher).sum(-1, keepdim=True)
        scores.mul_(scale / total).addcmul_(teacher, scale / teacher_total, value=-1)
        return gaps.mul_(teacher).sum(-1, keepdim=True) / teacher_total + (total / teacher_total).log()


@dataclass(frozen=True)
class SigmoidDivergence:
    """KL(the teacher's sigmoids ‖ σ(scores)), summed over the labels."""

    logits_of: Callable[[Tensor], Tensor]

    def pointwise(self, scores: Tensor, target: Tensor) -> Tensor:
        logits = self.logits_of(target)
        probs = logits.sigmoid()
        return _binary_cross_entropy(scores, probs) - _binary_cross_entropy(logits, probs)


def _best(scores: Tensor) -> Tensor:
    """It is finite even for a shard whose classes are all ruled out."""
    return scores.detach().amax(-1, keepdim=True).clamp(min=_LOWEST)


def _picked(shifted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Σ y·s and Σ y."""
    if not target.is_floating_point():
        picked = pick(shifted, target)
        return picked, torch.ones_like(picked)
    target = target.to(shifted.dtype)
    return (target * shifted.masked_fill(target == 0, 0)).sum(-1, keepdim=True), target.sum(-1, keepdim=True)


def _excess(others: Tensor, picked: Tensor, target: Tensor) -> Tensor:
    """Σ exp(s − best) − 1. Where the target is a class, it is left out of `others`, so that a row which is almost
    surely right keeps its digits."""
    return (others - 1 if target.is_floating_point() else others + picked.expm1()).clamp(min=0)


def _columns(best: Tensor, excess: Tensor, weighted_sum: Tensor | None, picked: Tensor, mass: Tensor) -> Tensor:
    log_total = excess.log1p()
    entropy = torch.zeros_like(excess) if weighted_sum is None else log_total - weighted_sum / (1 + excess)
    return Statistics(mass * log_total - picked, entropy, best + log_total, mass).columns()


def _binary_cross_entropy(scores: Tensor, probs: Tensor) -> Tensor:
    return BinaryCrossEntropy(crisp=False).pointwise(scores, probs).sum(-1, keepdim=True)
