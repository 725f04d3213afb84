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
    """For each row of logits (..., K), the temperature (...) that gives this entropy, or that gives the least
    likely token this probability. Tokens at −inf do not count. A value that no temperature reaches is an error."""
    if (entropy_bits is None) == (min_probability is None):
        raise InputError("give either entropy_bits or min_probability.")
    shaper = Shaper(logits, 1.0)
    gaps = shaper.rows - shaper.best
    allowed = gaps.isfinite()
    tokens, ties = allowed.sum(-1).double(), (gaps == 0).sum(-1).double()
    if entropy_bits is not None:
        wanted = shaper.per_row("entropy_bits", entropy_bits, lambda bits: bits >= 0, "0 or more")[:, 0]
        _check_reach("entropy_bits", wanted, ties.log2(), tokens.log2())
        found = _bisect(gaps, wanted, lambda log_probs: -(log_probs.exp() * log_probs).nansum(-1) / math.log(2))
    else:
        wanted = shaper.per_row("min_probability", min_probability, lambda p: p >= 0, "0 or more")[:, 0]
        _check_reach("min_probability", wanted, (ties == tokens) / tokens, 1 / tokens)
        least = gaps.masked_fill(~allowed, 0).argmin(-1, keepdim=True)
        found = _bisect(gaps, wanted.log(), lambda log_probs: log_probs.gather(-1, least)[:, 0])
    return found.masked_fill(wanted == 0, 0).to(gaps.dtype).view(shaper.shape[:-1])


def _check_reach(name: str, wanted: Tensor, coldest: Tensor, hottest: Tensor) -> None:
    beyond = (wanted > 0) & ((wanted < coldest) | (wanted >= hottest * (1 - 1e-7)))
    if beyond.any():
        row = int(beyond.nonzero()[0])
        raise InputError(
            f"no temperature gives {name}={float(wanted[row]):g} for row {row}; "
            f"ask for at least {float(coldest[row]):.4g} and less than {float(hottest[row]):.4g}."
        )


def _bisect(gaps: Tensor, wanted: Tensor, measure: Callable[[Tensor], Tensor]) -> Tensor:
    """Both measures rise with the temperature, so halving a range of its logarithm finds it."""
    log_temperature, stride = torch.zeros_like(wanted), _LOG_RANGE
    for _ in range(_HALVINGS):
        stride /= 2
        too_cold = measure((gaps / log_temperature.exp().to(gaps.dtype)[:, None]).log_softmax(-1)) < wanted
        log_temperature += stride * (2 * too_cold.double() - 1)
    return log_temperature.exp()
