"""What is fitted after the weights: the steps in their order, and the values that a prediction applies.

Model format 1 has no fingerprint. It saves every value, set or not, and beside the cut-offs a `witness`: a digest of
the head as it was when they were set.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from manyheads.errors import InputError

# The logit of a class that has no finite best bias, such as one with no rows. It is exact in every type.
PINNED_SCORE = 8192.0
# The prior of a class from `add_classes`. Its sign tells it from a class that merely had no rows, and is saved with it.
ADDED_PRIOR = -0.0
FORMAT1_WITNESS = "witness"
_TOLERANCE = 0.02  # which lets a cast to bfloat16 pass


class Step(NamedTuple):
    default: float  # the value that changes nothing
    is_valid: Callable[[Tensor], Tensor]
    remedy: str
    per_class: bool = True

    def is_default(self, value: Tensor) -> bool:
        return bool((value.isnan() if math.isnan(self.default) else value == self.default).all())


# In the order in which they are fitted. Each is fitted to the probabilities that those before it give.
STEPS = {
    "priors": Step(math.nan, lambda p: ~((p < 0) | (p > 1)), "give shares from 0 to 1"),
    "temperature": Step(1.0, lambda t: (t > 0) & t.isfinite(), "give a finite number above 0", per_class=False),
    "prior_shift": Step(0.0, torch.isfinite, "give finite numbers"),
    "thresholds": Step(0.5, lambda t: (t >= 0) & (t <= 1), "give probabilities from 0 to 1"),
    "class_thresholds": Step(0.5, lambda t: (t >= 0) & (t <= 1), "give probabilities from 0 to 1"),
    "min_confidence": Step(math.nan, lambda c: ~((c < 0) | (c > 1)), "give a probability", per_class=False),
    "cutoffs": Step(math.nan, lambda c: ~(c > 0), "give log-probabilities"),
}
# `cutoff_basis` is the temperature and prior shift under which the cut-offs were set.
SAVED = (*STEPS, "cutoff_basis", "fingerprint")

_NOT_FOR_CLASSES = {"thresholds": "picks one class and has no thresholds; try mh.conformalize."}
_NOT_FOR_LABELS = {
    "cutoffs": "has thresholds, not prediction sets; use mh.tune_thresholds and predict.",
    "class_thresholds": "has a threshold for each label; set head.thresholds.",
}


class Calibration(NamedTuple):
    """The values that a prediction applies. The defaults change nothing."""

    temperature: Tensor | float | None = None
    prior_shift: Tensor | None = None  # (K,), added to the calibrated log-probabilities, or log-odds
    pins: Tensor | None = None  # (K,), added too: ∓`PINNED_SCORE` for a class that the exact fit had no rows for
    thresholds: Tensor | float = 0.5
    class_thresholds: Tensor | None = None  # (2,), summing to 1: the class that is above its own is predicted
    min_confidence: Tensor | None = None  # below which a prediction is unsure
    cutoffs: Tensor | None = None  # (K,), the least log-probability that puts a class in the prediction set
    cutoffs_hold: Tensor | bool = True  # false if the temperature was set by hand after them


def steps_between(first: str, before: str | None = None) -> list[str]:
    order = list(STEPS)
    return order[order.index(first) : None if before is None else order.index(before)]


def applies(head: Any, name: str) -> bool:
    return name not in (_NOT_FOR_LABELS if head.multilabel else _NOT_FOR_CLASSES)


def check_applies(head: Any, name: str) -> None:
    if not applies(head, name):
        raise InputError(f"{type(head).__name__} {(_NOT_FOR_CLASSES | _NOT_FOR_LABELS)[name]}")


def is_unfittable(priors: Tensor, multilabel: bool) -> Tensor:
    """(K,) booleans: the classes that have no finite best bias under these training priors."""
    return (priors == 0) | ((priors == 1) & multilabel)


def migrated_from_format1(saved: dict[str, Tensor], weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
    """Without the witness. Cut-offs that it shows to be stale get a basis that nothing matches."""
    values = {name: value for name, value in saved.items() if name != FORMAT1_WITNESS}
    if not saved["cutoffs"].isnan().any() and _has_changed(saved, weight, bias):
        values["cutoff_basis"] = torch.full((1 + len(saved["cutoffs"]),), math.nan, device=saved["cutoffs"].device)
    return values


def _has_changed(saved: dict[str, Tensor], weight: Tensor, bias: Tensor | None) -> bool:
    """The digest: each score's weights summed under a fixed pattern of signs, the bias, shift and temperature."""
    witness = saved[FORMAT1_WITNESS].float()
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
