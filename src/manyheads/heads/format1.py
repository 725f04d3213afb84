"""The fitted values of a state dict in model format 1, brought to today's form.

That format has no fingerprint. It saves every value, set or not, and beside the cut-offs a `witness`: a digest of the
head as it was when they were set.
"""

import math

import torch
from torch import Tensor

WITNESS = "witness"
_TOLERANCE = 0.02  # which lets a cast to bfloat16 pass


def migrated(saved: dict[str, Tensor], weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
    """Without the witness. Cut-offs that it shows to be stale get a basis that nothing matches."""
    values = {name: value for name, value in saved.items() if name != WITNESS}
    if not saved["cutoffs"].isnan().any() and _has_changed(saved, weight, bias):
        values["cutoff_basis"] = torch.full((1 + len(saved["cutoffs"]),), math.nan, device=saved["cutoffs"].device)
    return values


def _has_changed(saved: dict[str, Tensor], weight: Tensor, bias: Tensor | None) -> bool:
    """The digest: each score's weights summed under a fixed pattern of signs, the bias, shift and temperature."""
    witness = saved[WITNESS].float()
    weight = weight.detach().to(witness)
    signs = 1 - 2 * (torch.arange(weight.shape[1], device=weight.device) ** 2 % 1009 % 2)
    sums = weight @ signs.to(weight)
    parts = (
        sums,
        torch.zeros_like(sums) if bias is None else bias.detach(),
        saved["prior_shift"],
        saved["temperature"],
    )
    digest = torch.cat([part.to(witness).reshape(-1) for part in parts])
    if digest.shape != witness.shape:
        return True
    slack = _TOLERANCE * witness.abs() + 1e-6
    slack[: len(weight)] += _TOLERANCE * weight.norm(dim=1)
    return bool(((digest - witness).abs() > slack).any())
