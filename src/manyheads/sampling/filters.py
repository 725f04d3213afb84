"""Top-k, top-p and min-p, each of which sets to 0 the weights (n, K) of the tokens that it leaves out.

No shape in top-p or min-p depends on a value, so they never wait for a GPU. On a CPU, which has no wait, top-p's do.
"""

import math

import torch
from torch import Tensor

# A token that ties with a limit in exact arithmetic should not be decided by rounding.
_ROUNDING = 1e-6
_FEW_TOKENS = 256  # which are sorted sooner than binned


def keep_top_k_(weights: Tensor, logits: Tensor, k: Tensor) -> None:
    """`k` (n, 1) is each row's own, and at most K."""
    is_limited = k < logits.shape[-1]
    if not (largest := int((k * is_limited).max()) if len(k) else 0):
        return
    best = logits.topk(largest).values
    cut = best.gather(-1, k.clamp(max=largest) - 1).masked_fill(~is_limited, -math.inf)
    places_for_ties = k - (best > cut).sum(-1, keepdim=True)
    is_tie = logits == cut
    is_late = is_tie.cumsum(-1, dtype=torch.int32) > places_for_ties.int()
    weights.masked_fill_((logits < cut) | (is_tie & is_late), 0)


def keep_top_p_(weights: Tensor, logits: Tensor, top_p: Tensor) -> None:
    if not weights.is_cpu or weights.shape[-1] <= _FEW_TOKENS:
        _keep_top_p_by_sorting_(weights, logits, top_p)
    elif torch.compiler.is_compiling():
        _binned_operator(weights, logits, top_p)
    else:
        _keep_top_p_by_bins_(weights, logits, top_p)


def keep_min_p_(weights: Tensor, min_p: Tensor) -> None:
    weights *= weights >= (min_p * (1 - _ROUNDING)).to(weights.dtype)


def _keep_top_p_by_sorting_(weights: Tensor, logits: Tensor, top_p: Tensor) -> None:
    order = logits.argsort(dim=-1, descending=True, stable=True)
    ranked = weights.gather(-1, order)
    reached = ranked.double().cumsum(-1)
    is_late = (reached - ranked >= reached[:, -1:] * top_p * (1 - _ROUNDING)) & (top_p < 1)
    weights.scatter_(-1, order, ranked.masked_fill(is_late, 0))


def _keep_top_p_by_bins_(weights: Tensor, logits: Tensor, top_p: Tensor) -> None:
    """The leading bits of a positive float order it, so they sort tokens into bins without comparing any. The mass
    in each bin shows the one in which the cut falls, and only its tokens need sorting."""
    dropped_bits = max(17, 32 - weights.shape[-1].bit_length())  # 8,000 bins, or fewer than there are tokens
    bins = (weights.float().view(torch.int32) >> dropped_bits).long()
    best_bin = 0x3F800000 >> dropped_bits  # that of a weight of 1
    mass = top_p.new_zeros(len(weights), best_bin + 1).scatter_add_(-1, bins, weights.double())
    reached = mass.flip(-1).cumsum(-1)
    goal = reached[:, -1:] * top_p * (1 - _ROUNDING)
    full_bins = torch.searchsorted(reached, goal)
    goal -= reached.gather(-1, (full_bins - 1).clamp(min=0)).masked_fill(full_bins == 0, 0)
    cut = (best_bin - full_bins).masked_fill(top_p == 1, -1)

    weights *= bins >= cut
    row, token = (bins == cut).nonzero(as_tuple=True)
    order = logits[row, token].argsort(descending=True, stable=True)
    order = order[row[order].argsort(stable=True)]
    row, token = row[order], token[order]
    too_late = _sum_before(weights[row, token].double(), row) >= goal[row, 0]
    weights[row[too_late], token[too_late]] = 0


# A compiled graph holds it as one step, and so never sees its shapes.
_binned_operator = torch.library.custom_op("manyheads::keep_top_p_", _keep_top_p_by_bins_, mutates_args=["weights"])


def _sum_before(values: Tensor, row: Tensor) -> Tensor:
    """For entries that are sorted by row: the sum of those before each in its own row."""
    before = values.cumsum(0) - values
    return before - before[torch.searchsorted(row.contiguous(), row.contiguous())]
