"""Copies of a backbone that share nothing with it."""

import copy

import torch
from torch import Tensor, nn

from manyheads.errors import InputError, cause_of
from manyheads.modes import evaluating


def why_not_copyable(backbone: nn.Module, rows: Tensor) -> str | None:
    """`deepcopy` leaves functions as they are, so one that closes over the module goes on using the original."""
    try:
        twin = copy.deepcopy(backbone).cpu()
    except (RuntimeError, TypeError, ValueError) as error:
        return cause_of(error)
    if not all(parameter.is_leaf for parameter in twin.parameters()):
        return "its copy's parameters cannot be trained"
    originals = [one for one in backbone.parameters() if one.requires_grad and not nn.parameter.is_lazy(one)]
    with torch.enable_grad(), evaluating(twin):
        output = output_of(twin, rows)
        if originals and output.requires_grad:
            gradients = torch.autograd.grad(output.sum(), originals, allow_unused=True)
            if any(gradient is not None for gradient in gradients):
                return "a lambda or a hook in it refers to the module itself"
    return None


def output_of(backbone: nn.Module, rows: Tensor) -> Tensor:
    try:
        output = backbone(rows.cpu())
    except RuntimeError as error:
        raise InputError(f"the backbone cannot read rows of shape {tuple(rows.shape[1:])}: {error}") from error
    if getattr(output, "ndim", None) != 2:
        raise InputError(f"the backbone gives {getattr(output, 'shape', type(output))}; it must give (rows, features).")
    return output
