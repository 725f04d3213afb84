"""The temperature at which a distribution is as surprising as one wants."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from manyheads.errors import InputError
from manyheads.sampling.shape import Setting, Shaper

_LOG_RANGE, _HALVINGS = 40.0, 30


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

    Example:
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
