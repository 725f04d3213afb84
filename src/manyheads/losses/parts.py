"""A loss's terms and gradient for a few rows, by the quickest means that it has: compiled, written out, or autograd."""

import torch
from torch import Tensor

from manyheads.kernels import rows as kernels
from manyheads.losses.protocol import Loss, is_fused
from manyheads.losses.rules import BinaryCrossEntropy, CrossEntropy
from manyheads.losses.statistics import SoftmaxStatistics


def terms_of(loss: Loss, scores: Tensor, target: Tensor) -> Tensor:
    """As `loss.pointwise`, with no gradient. The terms of a row may be summed."""
    if hasattr(loss, "detached_terms"):  # a loss that is made from another, which may have a kernel
        return loss.detached_terms(scores, target)
    compiled = _compiled(loss, scores, target, None)
    return loss.pointwise(scores, target) if compiled is None else compiled


def differentiate_(loss: Loss, scores: Tensor, target: Tensor, scale: Tensor) -> Tensor:
    """As `FusedLoss.differentiate_`, for any loss."""
    if (compiled := _compiled(loss, scores, target, scale)) is not None:
        return compiled
    if is_fused(loss):
        return loss.differentiate_(scores, target, scale)
    with torch.enable_grad():
        terms = loss.pointwise((leaf := scores.detach().requires_grad_()).clone(), target)
    scores.copy_(torch.autograd.grad(terms, leaf, scale.expand_as(terms))[0])
    return terms.detach()


def makes_no_copies(loss: Loss, scores: Tensor, target: Tensor) -> bool:
    """Whether a kernel reads these scores beside class indices, so that it can take any number of rows at once."""
    is_softmax = type(loss) is SoftmaxStatistics or (type(loss) is CrossEntropy and not loss.smoothing)
    return is_softmax and target.ndim == 1 and not target.is_floating_point() and kernels.suit(scores)


def _compiled(loss: Loss, scores: Tensor, target: Tensor, scale: Tensor | None) -> Tensor | None:
    if type(loss) is BinaryCrossEntropy and loss.is_one_sided and kernels.suit(scores):
        return kernels.sigmoid_losses(scores, target, scale)
    if not makes_no_copies(loss, scores, target):
        return None
    if type(loss) is SoftmaxStatistics:
        return kernels.softmax_statistics(scores, target, scale)
    factors = None if scale is None else torch.nn.functional.pad(scale, (0, 3))  # the cross-entropy comes first of four
    return kernels.softmax_statistics(scores, target, factors)[:, :1]
