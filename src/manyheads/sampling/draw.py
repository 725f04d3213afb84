"""Drawing a token in proportion to its weight, and the temperature at which that is as surprising as one wants."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from manyheads._utils.devices import as_float64, float64_device, uploaded
from manyheads._utils.matrix import take_rows
from manyheads.errors import InputError
from manyheads.sampling.shape import Setting, Shaper

_BLOCK = 256
_BITS = 24  # of each half of a uniform number, on a device with no float64
_LOG_RANGE, _HALVINGS = 40.0, 30


def sample(
    logits: Tensor,
    temperature: Setting = 1.0,
    *,
    top_k: int | Tensor | None = None,
    top_p: Setting | None = None,
    min_p: Setting | None = None,
    generator: torch.Generator | Sequence[torch.Generator] | None = None,
    return_log_prob: bool = False,
) -> Any:
    """Draw one token for each row, from `token_probs` with the same settings.

    Args:
        logits: (..., K).
        temperature, top_k, top_p, min_p: As in `token_probs`.
        generator: The source of the draws, by default torch's global one. Or a list with one for each row, whose
            token then does not depend on the rest of the batch.
        return_log_prob: Whether to return the logarithm of each token's probability too.

    Returns:
        The tokens (...), or a pair of those and their log-probabilities (...).

    Examples:
        >>> mh.sample(torch.tensor([[1.0, 3.0, 2.0]]), temperature=0.8, top_k=1)
        tensor([1])
    """
    shaper = Shaper(logits, temperature, top_k, top_p, min_p)
    rows, device = shaper.rows.shape[0], shaper.rows.device
    if isinstance(generator, Sequence):
        uniform = _uniform_of_each(rows, generator, device)
    else:
        uniform = uploaded(_uniform(rows, generator, device), device)
    parts = [_draw(weights, take_rows(uniform, run), return_log_prob) for run, weights in shaper.runs()]
    tokens, *others = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    tokens = tokens if shaper.tokens is None else shaper.tokens.gather(-1, tokens)
    results = [part.view(shaper.shape[:-1]).to(shaper.device) for part in (tokens, *others)]
    return tuple(results) if return_log_prob else results[0]


def _uniform(rows: int, generator: torch.Generator | None, device: torch.device) -> Tensor:
    """(rows, 2) in float64, from the generator's own device."""
    if generator is None:  # torch cannot trace the call that names one, even as None, for any number of rows
        return torch.rand(rows, 2, dtype=torch.float64, device=device)
    if float64_device(device := generator.device) == device:
        return torch.rand(rows, 2, dtype=torch.float64, generator=generator, device=device)
    high, low = as_float64(torch.randint(2**_BITS, (2, rows, 2), generator=generator, device=device))
    return (high + low / 2**_BITS) / 2**_BITS


def _uniform_of_each(rows: int, generators: Sequence[torch.Generator], device: torch.device) -> Tensor:
    if others := [one for one in generators if not isinstance(one, torch.Generator)]:
        raise InputError(f"generator holds {others[0]!r:.40}; give generators, as torch.Generator().manual_seed(7).")
    if len(generators) != rows:
        raise InputError(f"generator holds {len(generators)} items; give one torch.Generator for each of {rows} rows.")
    parts = [uploaded(_uniform(1, one, device), device) for one in generators]
    return torch.cat(parts) if parts else _uniform(0, None, device)


def _draw(weights: Tensor, uniform: Tensor, with_log_prob: bool) -> list[Tensor]:
    """Each row's token (n, 1), and then its log-probability if that is wanted."""
    tokens = _pick(weights, uniform[:, :1]) if weights.shape[-1] <= _BLOCK else _pick_by_blocks(weights, uniform)
    if not with_log_prob:
        return [tokens]
    return [tokens, weights.gather(-1, tokens).log() - weights.sum(-1, keepdim=True).log()]


def _pick_by_blocks(weights: Tensor, uniform: Tensor) -> Tensor:
    """Draw a block of tokens, then a token within it. Two short running sums in float64 lose no tail, and cost
    less than one long one."""
    size = weights.shape[-1]
    even = size - size % _BLOCK
    whole, rest = weights[:, :even].unflatten(-1, (-1, _BLOCK)), weights[:, even:]
    masses = torch.cat([whole.sum(-1), rest.sum(-1, keepdim=True)], -1)
    members = _pick(masses, uniform[:, :1]) * _BLOCK + torch.arange(_BLOCK, device=weights.device)
    inside = weights.gather(-1, members.clamp(max=size - 1)).masked_fill(members >= size, 0)
    return members.gather(-1, _pick(inside, uniform[:, 1:]))


def _pick(weights: Tensor, uniform: Tensor) -> Tensor:
    """The first index whose running sum passes uniform × total. It has a weight above 0, because uniform is below 1."""
    reached = weights.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(reached, uniform * reached[:, -1:], right=True)


def entropy_bits(probs: Tensor) -> Tensor:
    return torch.special.entr(probs).sum(-1) / math.log(2)


def temperature_for(
    logits: Tensor, *, entropy_bits: Setting | None = None, min_probability: Setting | None = None
) -> Tensor:
    """The temperature that gives each row an entropy, or gives its least likely token a probability.

    Args:
        logits: (..., K). Tokens at −inf do not count.
        entropy_bits, min_probability: Give one of the two, as one number or one for each row. A row whose ties or
            masked tokens keep it from that value gets as near as it can. An entropy that K tokens cannot have, or a
            probability that a row's tokens cannot all have, is an error.

    Returns:
        Temperatures (...).

    Examples:
        >>> mh.temperature_for(torch.tensor([3.0, 2.2, 1.6, 1.0, -0.5, -2.0]), min_probability=0.1)
        tensor(6.07...)
    """
    if (entropy_bits is None) == (min_probability is None):
        raise InputError("give either entropy_bits or min_probability.")
    shaper = Shaper(logits, 1.0)
    gaps = shaper.rows - shaper.best
    allowed = gaps.isfinite()
    tokens = allowed.sum(-1).double()
    if entropy_bits is not None:
        target = shaper.per_row("entropy_bits", entropy_bits, lambda bits: bits >= 0, "0 or more")[:, 0]
        _check_below("entropy_bits", target, torch.full_like(target, math.log2(shaper.shape[-1])))
        found = _bisect(gaps, target, lambda log_probs: -(log_probs.exp() * log_probs).nansum(-1) / math.log(2))
    else:
        target = shaper.per_row("min_probability", min_probability, lambda p: p >= 0, "0 or more")[:, 0]
        _check_below("min_probability", target, 1 / tokens)
        least = gaps.masked_fill(~allowed, 0).argmin(-1, keepdim=True)
        found = _bisect(gaps, target.log(), lambda log_probs: log_probs.gather(-1, least)[:, 0])
    return found.masked_fill(target == 0, 0).to(gaps.dtype).view(shaper.shape[:-1]).to(shaper.device)


def _check_below(name: str, target: Tensor, highest: Tensor) -> None:
    beyond = (target > 0) & (target >= highest * (1 - 1e-7))
    if beyond.any():
        row = int(beyond.nonzero()[0])
        raise InputError(
            f"no temperature gives {name}={float(target[row]):g} for row {row}; "
            f"ask for less than {float(highest[row]):.4g}."
        )


def _bisect(gaps: Tensor, target: Tensor, measure: Callable[[Tensor], Tensor]) -> Tensor:
    """Both measures rise with the temperature, so halving a range of its logarithm finds it, or the nearer end."""
    log_temperature, stride = torch.zeros_like(target), _LOG_RANGE
    for _ in range(_HALVINGS):
        stride /= 2
        too_cold = measure((gaps / log_temperature.exp().to(gaps.dtype)[:, None]).log_softmax(-1)) < target
        log_temperature += torch.where(too_cold, stride, -stride)
    return log_temperature.exp()
