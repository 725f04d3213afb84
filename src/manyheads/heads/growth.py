"""More classes for a head that is trained already.

A new class starts out behind the old ones, by a gap that training soon closes. Until the weights change it is also
pinned, as a class is that the exact fit had no rows for, so the old probabilities stay as they are.
"""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from manyheads._utils.matrix import is_plain
from manyheads.errors import InputError
from manyheads.heads.fingerprint import fingerprint
from manyheads.heads.fitted import ADDED_PRIOR, STEPS

_GAP = 10.0  # in logits
# What the new classes get of each fitted value, where that is not its default. A cut-off of 0 keeps one out of any set.
_PADDING = {"priors": ADDED_PRIOR, "cutoffs": 0.0, "cutoff_basis": 0.0}


@torch.no_grad()
def add_classes(head: Any, count: int) -> None:
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 0:
        raise InputError(f"count is {count!r:.60}; give the number of classes to add.")
    if not all(is_plain(head._parameters.get(name)) for name in ("weight", "bias") if getattr(head, name) is not None):
        raise InputError("this head's weight is adapted, parametrized or sharded; add the classes before that.")
    head.predictor()  # which refuses a calibration that is stale
    if not count:
        return
    fitted = {name: one for name, one in head._fitted.items() if name not in ("pins", "fingerprint")}
    fitted["priors"], old = head.priors, {name: one for name, one in head._parameters.items() if one is not None}
    gaps = {"weight": 0.0, "bias": _GAP / (head._logit_scale or 1)}
    grown = {name: head._with_more_classes(old[name], int(count), gap) for name, gap in gaps.items() if name in old}
    for name, values in grown.items():
        setattr(head, name, nn.Parameter(values, old[name].requires_grad))
    head.out_features = len(head.weight)
    head.forget_fitted()
    if not head.weight.is_meta:
        padded = {name: _padded(name, value, int(count)) for name, value in fitted.items()}
        head._keep(head._copies(padded | {"fingerprint": fingerprint(head)}))
        head._find_pins()


def _padded(name: str, value: Tensor, count: int) -> Tensor:
    filling = _PADDING[name] if name in _PADDING else STEPS[name].default
    return torch.cat([value, value.new_full((count,), filling)]) if value.ndim else value
