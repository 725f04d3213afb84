"""From logits to the distribution that is drawn from: temperature, top-k, top-p, then min-p.

Each filter sets to 0 the weights (n, K) of the tokens that it leaves out.
No shape in top-p or min-p depends on a value, so they never wait for a GPU. On a CPU, which has no wait, top-p's do.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from manyheads._utils.devices import as_float64, float64_device, require
from manyheads._utils.matrix import as_tensor, rows_within, slices, take_rows, upcast
from manyheads._utils.products import best_first
from manyheads.errors import InputError

Setting = float | Tensor  # one number, or one for each row
_CPU_CACHE_TOKENS = 2**20
# A token that ties with a limit in exact arithmetic should not be decided by rounding.
_ROUNDING = 1e-6
_FEW_TOKENS = 256  # which are sorted sooner than binned


def token_probs(
    logits: Tensor,
    temperature: Setting = 1.0,
    *,
    top_k: int | Tensor | None = None,
    top_p: Setting | None = None,
    min_p: Setting | None = None,
) -> Tensor:
    """The distribution that `sample` draws from. The settings apply in this order, and ties go to the lowest index.

    Args:
        logits: (..., K). Each setting is one number, or one for each row: (...).
        temperature: Divides the logits. 0 picks the best token, and infinity makes all alike that are not −inf.
        top_k: Keeps exactly this many of the best tokens.
        top_p: Keeps the fewest best tokens that hold this share of what is left.
        min_p: Keeps the tokens that are at least this times as likely as the best.

    Returns:
        Probabilities (..., K), in float32 at least.

    Examples:
        >>> mh.token_probs(torch.tensor([1.0, 3.0, 3.0]), top_k=2)
        tensor([0.0000, 0.5000, 0.5000])
    """
    shaper = Shaper(logits, temperature, top_k, top_p, min_p)
    probs = shaper.best.new_empty(shaper.rows.shape)
    for run, weights in shaper.runs():
        probs[run] = weights.div_(weights.sum(-1, keepdim=True))
    if shaper.tokens is not None:
        probs = probs.new_zeros(probs.shape[0], shaper.shape[-1]).scatter_(-1, shaper.tokens, probs)
    return probs.view(shaper.shape).to(shaper.device)


class Shaper:
    """Checked logits and settings. `runs` gives each token's weight, a few rows at a time; the best weighs 1.

    Under one `top_k` for all rows, `rows` holds only the logits that it keeps, and `tokens` says whose they are.
    """

    def __init__(
        self, logits: Any, temperature: Setting, top_k: Any = None, top_p: Any = None, min_p: Any = None
    ) -> None:
        logits = as_tensor(logits, "logits").detach()
        self.device = logits.device  # of the results
        logits = logits.to(float64_device(logits.device))
        if logits.ndim == 0 or logits.shape[-1] == 0:
            raise InputError(f"logits have shape {tuple(logits.shape)}; give (..., K) with at least one token.")
        self.shape, self.rows = logits.shape, logits.reshape(-1, logits.shape[-1])
        self.tokens: Tensor | None = None
        temperature = self._checked("temperature", temperature, lambda t: t >= 0, "0 or more")
        top_k = math.inf if top_k is None else self._checked("top_k", top_k, _is_count, "a whole number from 1")
        self._top_k = self._limits(1 if _is_number(temperature) and temperature == 0 else top_k, temperature)
        self.best = upcast(self.rows.amax(-1, keepdim=True))
        self._check_logits()
        self._inverse_temperature = _inverse(temperature, self.best.dtype)
        self._top_p = self._min_p = None
        if top_p is not None:
            self._top_p = self.per_row("top_p", top_p, lambda p: (p > 0) & (p <= 1), "above 0 and at most 1")
        if min_p is not None:
            self._min_p = self.per_row("min_p", min_p, lambda p: (p >= 0) & (p <= 1), "from 0 to 1")

    def runs(self) -> Iterator[tuple[slice, Tensor]]:
        rows, inverse = self.rows, self._inverse_temperature
        is_whole = not rows.is_cpu or torch.compiler.is_compiling() or rows.numel() <= _CPU_CACHE_TOKENS
        for run in [slice(None)] if is_whole else slices(len(rows), rows_within(_CPU_CACHE_TOKENS, rows.shape[-1])):
            logits = take_rows(rows, run)
            weights = logits - take_rows(self.best, run)
            weights.mul_(inverse if isinstance(inverse, float) else inverse[run]).exp_()
            if self._top_k is not None:
                keep_top_k_(weights, logits, self._top_k[run])
            if self._top_p is not None:
                keep_top_p_(weights, logits, self._top_p[run])
            if self._min_p is not None:
                keep_min_p_(weights, self._min_p[run])
            yield run, weights

    def per_row(self, name: str, given: Any, valid: Callable[[Any], Any], expected: str) -> Tensor:
        """A setting as a float64 column, (rows, 1)."""
        return self._column(self._checked(name, given, valid, expected))

    def _column(self, setting: Setting) -> Tensor:
        if isinstance(setting, Tensor):
            return setting
        return self.rows.new_ones(self.rows.shape[0], 1, dtype=torch.float64) * setting

    def _checked(self, name: str, given: Any, valid: Callable[[Any], Any], expected: str) -> Setting:
        """A plain number stays one, and is checked with no wait for the device. Anything else becomes a column."""
        if _is_number(given):
            if not valid(given):
                raise InputError(f"{name} is {given:g}; it must be {expected}.")
            return given
        values = as_float64(as_tensor(given, name))
        if not valid(values).all():
            raise InputError(f"{name} is {float(values[~valid(values)][0]):g}; it must be {expected}.")
        if values.shape == (*self.shape[:-1], 1):
            values = values[..., 0]
        try:
            return values.to(self.rows.device).expand(self.shape[:-1]).reshape(-1, 1)
        except RuntimeError:
            raise InputError(
                f"{name} has shape {tuple(values.shape)}; give one, or one for each row: {tuple(self.shape[:-1])}."
            ) from None

    def _limits(self, top_k: Any, temperature: Setting) -> Tensor | None:
        """Apply a `top_k` that all rows share. Returns each row's own limit, if any remain to be applied."""
        if _is_number(top_k) and top_k < self.shape[-1]:
            self.rows, self.tokens = best_first(self.rows, int(top_k))
        is_greedy = temperature == 0 if isinstance(temperature, Tensor) else None
        if is_greedy is not None and is_greedy.any():
            top_k = self._column(top_k).masked_fill(is_greedy, 1)
        return None if _is_number(top_k) else top_k.clamp(max=self.rows.shape[-1]).long()

    def _check_logits(self) -> None:
        if torch.compiler.is_compiling():
            require(self.best.isfinite(), "a row of logits holds NaN or +inf, or is all -inf; give finite logits.")
        elif not math.isfinite(self.best.sum()) and not self.best.isfinite().all():
            row = int((~self.best.isfinite()).nonzero()[0, 0])
            best = float(self.best[row])
            fault = "hold NaN" if math.isnan(best) else "hold +inf" if best > 0 else "are all -inf"
            raise InputError(f"the logits of row {row} {fault}; give finite logits, with -inf for some tokens at most.")


def _inverse(temperature: Setting, dtype: torch.dtype) -> Setting:
    """It is neither 0 nor infinite, so that it makes no NaN of the best logit or of one at −inf."""
    limits = torch.finfo(dtype)
    if isinstance(temperature, Tensor):
        return temperature.abs().reciprocal().clamp(limits.tiny, limits.max).to(dtype)
    return max(limits.tiny, 1 / max(temperature, limits.tiny))


def _is_number(setting: Any) -> bool:
    return isinstance(setting, int | float)


def _is_count(values: Any) -> Any:
    return (values >= 1) & ((values == math.inf) | (values % 1 == 0))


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
