"""How a head goes through a batch whose scores would pass its memory budget: a block of rows at a time."""

import torch
from torch import Tensor, nn

from manyheads._utils.devices import to_device
from manyheads._utils.matrix import as_csr, is_sparse
from manyheads._utils.memory import score_budget
from manyheads.errors import InputError
from manyheads.heads.linear import HeadLinear, first_parameter, why_not_fusable
from manyheads.losses.replay import Replay

# Tables of the size of the scores that autograd holds at once: the scores, one made from them, and a gradient.
_DENSE_TABLES = 3
_PROBE_LENGTH = 3  # in each leading dimension
_ROUNDING_STEPS = 8


def table_bytes(head: HeadLinear, rows: int) -> int:
    return rows * head.out_features * max(4, first_parameter(head).dtype.itemsize)


def budget_of(head: HeadLinear) -> int:
    return score_budget(first_parameter(head), head.memory_budget)


def fits_whole(head: HeadLinear, rows: int, features: Tensor | None = None) -> bool:
    return has_room(rows * head.out_features, first_parameter(head), head.memory_budget, features)


def has_room(scores: int, weight: Tensor, budget: int | None, features: Tensor | None) -> bool:
    """Whether plain autograd can hold so many scores of this weight, which it takes in float32 at least. Blocks of a
    feature map would take a copy of it, so its scores may have that room too."""
    room = score_budget(weight, budget)
    if features is not None and features.ndim > 2 and not is_sparse(features) and features.stride(-1) != 1:
        room += features.numel() * features.dtype.itemsize
    return _DENSE_TABLES * scores * max(4, weight.dtype.itemsize) <= room


def flat(features: Tensor) -> Tensor:
    """(N, D) from (..., D)."""
    return as_csr(features) if is_sparse(features) else features.reshape(-1, features.shape[-1])


@torch.no_grad()
def check_blocks_are_safe(head: nn.Module, features: Tensor) -> None:
    """Blocks are flat, and hold only some of the rows. See on a few rows that neither changes their scores."""
    if why_not_fusable(head) is None or is_sparse(features):
        return
    sample = to_device(
        features.detach()[(slice(_PROBE_LENGTH),) * (features.ndim - 1)], first_parameter(head).device
    ).contiguous()
    replay, rows = Replay(head, sample.device), flat(sample)

    def scores_of(features: Tensor) -> Tensor:
        with replay.rng_state.repeated():
            return flat(replay(features))

    scores = scores_of(rows)
    if not _agree(scores[:1], scores_of(torch.cat([rows[:1], 3 * rows[1:] + 1]))[:1]):
        fault = "mixes the rows of a batch, as batch normalisation does"
    elif sample.ndim > 2 and not _agree(scores, scores_of(sample)):
        fault = "gives a row other scores once the leading dimensions are flattened"
    else:
        return
    raise InputError(
        f"this head {fault}, so it cannot score a batch in blocks. Move that step out of the head, "
        f"or raise memory_budget until the scores of {features.shape[:-1].numel():,} rows fit."
    )


def _agree(scores: Tensor, others: Tensor) -> bool:
    tolerance = _ROUNDING_STEPS * torch.finfo(scores.dtype).eps
    scale = float(scores.nan_to_num(0, 0, 0).abs().median())
    return torch.allclose(scores, others, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
