"""The map from features to scores."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from manyheads._utils.matrix import csr, is_sparse
from manyheads._utils.memory import upcast
from manyheads._utils.products import linear

_FEW_ENTRIES = 8  # times fewer than the columns


def affine(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear`, for features of any type, and for sparse ones."""
    if not is_sparse(features):
        return linear(features if features.dtype == weight.dtype else features.to(product_dtype(weight)), weight, bias)
    dtype = product_dtype(weight)
    if _has_few_entries(features):
        # torch's product would copy the whole weight, of which a few texts touch little.
        columns, weight = features.col_indices(), weight.index_select(1, features.col_indices())
        features = csr(features.crow_indices(), torch.arange(len(columns)).to(columns), features.values(), len(columns))
    weight = upcast(weight)  # there are no sparse products in half precision
    with without_autocast(weight.device):
        scores = torch.sparse.mm(features.to(weight.dtype), weight.T)
    return (scores if bias is None else scores + bias).to(dtype)


def _has_few_entries(features: Tensor) -> bool:
    is_plain_csr = features.layout == torch.sparse_csr and not features.requires_grad
    return is_plain_csr and 0 < _FEW_ENTRIES * len(features.values()) < features.shape[1]


def soft_capped(scores: Tensor, cap: float | None, in_place: bool = False) -> Tensor:
    """Held smoothly within ±cap."""
    if cap is None:
        return scores
    return scores.div_(cap).tanh_().mul_(cap) if in_place else cap * (scores / cap).tanh()


def product_dtype(weight: Tensor) -> torch.dtype:
    """The type in which `linear` would multiply by this weight."""
    device = weight.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and weight.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return weight.dtype


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)
