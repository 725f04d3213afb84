"""The k largest values of each row, where ties go to the lowest index. torch's `topk` breaks them in no set order."""

import math

import torch
from torch import Tensor

from manyheads._utils.tracing import can_read, is_eager

_FEWEST_IN_A_GROUP = 16


def best_first(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The values and the indices, each (..., k), of the largest in (..., K). NaN counts as the largest."""
    width = values.shape[-1]
    if is_eager() and (length := math.isqrt(width // k)) >= _FEWEST_IN_A_GROUP:
        return _among_the_best_groups(values, k, length)
    if k == 1:
        return values.max(-1, keepdim=True)
    if can_read(values):
        best, indices = values.topk(min(k + 1, width))
        if (best[..., :-1] > best[..., 1:]).all():
            return best[..., :k], indices[..., :k]
    # `topk` only finds the cut, and the lowest indices fill the last places.
    cut = values.topk(k).values[..., -1:]
    earliness = torch.arange(width, 0, -1, device=values.device, dtype=torch.int32)
    priority = torch.where((values > cut) | values.isnan(), earliness + width, torch.where(values == cut, earliness, 0))
    indices = priority.topk(k).indices
    best, order = values.gather(-1, indices).sort(descending=True, stable=True)
    return best, indices.gather(-1, order)


def _among_the_best_groups(values: Tensor, k: int, length: int) -> tuple[Tensor, Tensor]:
    """Cut a row into groups of this length. Its best k lie in the k groups with the best maxima, or in the few values
    that are left over. A maximum is many times quicker to find than a selection."""
    width = values.shape[-1]
    even = width - width % length
    maxima = values[..., :even].unflatten(-1, (-1, length)).amax(-1)
    groups = best_first(maxima, k)[1].sort().values
    members = torch.arange(length, device=values.device).add(groups[..., None], alpha=length).flatten(-2)
    left_over = torch.arange(even, width, device=values.device).expand(*values.shape[:-1], -1)
    candidates = torch.cat([members, left_over], -1)
    best, places = best_first(values.gather(-1, candidates), k)
    return best, candidates.gather(-1, places)
