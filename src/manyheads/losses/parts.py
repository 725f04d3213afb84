"""A loss's terms and gradient for a few rows, by the quickest means that it has: written out, or autograd."""

import torch
from torch import Tensor

from manyheads.losses.protocol import Loss, is_fused


def differentiate_(loss: Loss, scores: Tensor, target: Tensor, scale: Tensor) -> Tensor:
    """As `FusedLoss.differentiate_`, for any loss."""
    if is_fused(loss):
        return loss.differentiate_(scores, target, scale)
    with torch.enable_grad():
        terms = loss.pointwise((leaf := scores.detach().requires_grad_()).clone(), target)
    scores.copy_(torch.autograd.grad(terms, leaf, scale.expand_as(terms))[0])
    return terms.detach()
