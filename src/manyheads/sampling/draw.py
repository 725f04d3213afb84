"""Drawing a token in proportion to its weight."""

from typing import Any

import torch
from torch import Tensor

from manyheads.sampling.shape import Setting, Shaper

_BLOCK = 256


def sample(
    logits: Tensor,
    temperature: Setting = 1.0,
    *,
    top_k: int | Tensor | None = None,
    top_p: Setting | None = None,
    min_p: Setting | None = None,
    generator: torch.Generator | None = None,
    return_log_prob: bool = False,
) -> Any:
    """One token (...) for each row of logits (..., K), drawn from `token_probs` with the same settings.

    With `return_log_prob`, a pair: the tokens, and the logarithm of the probability that each had there.
    """
    shaper = Shaper(logits, temperature, top_k, top_p, min_p)
    rows, device = len(shaper.rows), shaper.rows.device
    luck_device = generator.device if generator else device
    luck = torch.rand(rows, 2, dtype=torch.float64, generator=generator, device=luck_device).to(device)
    tokens, log_probs = torch.empty(rows, dtype=torch.long, device=device), shaper.best.new_empty(rows)
    for run, weights in shaper.runs():
        tokens[run], log_probs[run] = _draw(weights, luck[run])
    tokens, log_probs = tokens.view(shaper.shape[:-1]), log_probs.view(shaper.shape[:-1])
    return (tokens, log_probs) if return_log_prob else tokens


def _draw(weights: Tensor, luck: Tensor) -> tuple[Tensor, Tensor]:
    """Draw a block of tokens, then a token within it. Two short running sums in float64 lose no tail, and cost
    less than one long one."""
    size = weights.shape[-1]
    length = min(size, _BLOCK)
    even = size - size % length
    whole, rest = weights[:, :even].unflatten(-1, (-1, length)), weights[:, even:]
    masses = torch.cat([whole.sum(-1), rest.sum(-1, keepdim=True)], -1)
    members = _pick(masses, luck[:, :1]) * length + torch.arange(length, device=weights.device)
    inside = weights.gather(-1, members.clamp(max=size - 1)) * (members < size)
    place = _pick(inside, luck[:, 1:])
    return members.gather(-1, place)[:, 0], inside.gather(-1, place)[:, 0].log() - masses.sum(-1).log()


def _pick(weights: Tensor, luck: Tensor) -> Tensor:
    """The first index whose running sum passes luck × total. It has a weight above 0, because luck is below 1."""
    reached = weights.double().cumsum(-1)
    return torch.searchsorted(reached, luck * reached[:, -1:], right=True)
