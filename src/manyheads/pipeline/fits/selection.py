"""How far each block of a table's features is scaled under their one penalty.

A text, an image and a vector are each a block, and all other columns together are one. A block that is scaled by s has
the penalty l2/s², so the scales are chosen by held-out log loss, as l2 is. They are then folded into the weights.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from manyheads.matrix import Matrix, csr
from manyheads.preprocessing.drift import Profile
from manyheads.preprocessing.inputs import PLAIN_BLOCK, Inputs

_STEP, _MOST_STEPS = 4, 4
_FIRST_PLAIN_SCALE = 0.1  # of a standardised column, beside a block whose total variance is 1
_GAIN, _LEAST_GAIN = 0.002, 5e-4  # of the log loss, and in nats


class Trial(NamedTuple):
    log_loss: float
    l2: float


def blocks_of(inputs: Inputs) -> dict[str, Tensor]:
    """The features of each, by its name; none if there is only one."""
    blocks = inputs.blocks()
    return {name: torch.tensor(features) for name, features in blocks.items()} if len(blocks) > 1 else {}


def best_scales(
    inputs: Inputs, profile: Profile, judge: Callable[[dict[str, float], float | None], Trial]
) -> dict[str, float]:
    """`judge` fits under some scales, at penalties near the one given, or at any."""
    variance = torch.from_numpy(profile.deviation**2)
    scales = {
        name: _FIRST_PLAIN_SCALE if name == PLAIN_BLOCK else 1 / math.sqrt(float(variance[features].sum()) or 1)
        for name, features in blocks_of(inputs).items()
    }
    best = judge(scales, None)
    # Only their ratios matter, so of two blocks one stays. Of more, each may be the one that does harm.
    for name in list(scales)[-1:] if len(scales) == 2 else list(scales):
        for factor in (_STEP, 1 / _STEP):
            before = best
            for _ in range(_MOST_STEPS):
                tried = scales | {name: scales[name] * factor}
                needed = best.log_loss - max(_GAIN * best.log_loss, _LEAST_GAIN)
                if needed <= 0 or (trial := judge(tried, best.l2)).log_loss > needed:
                    break
                scales, best = tried, trial
            if best is not before:
                break
    return scales


def scale_of_each_feature(inputs: Inputs, scales: dict[str, float]) -> Tensor:
    each = torch.ones(inputs.width or 0)
    for name, features in blocks_of(inputs).items():
        each[features] = scales[name]
    return each


def scaled(features: Matrix, scales: Tensor) -> Matrix:
    table = features.take()
    if not features.sparse:
        return replace(features, table=table * scales, chosen=None)
    values = table.values() * scales[table.col_indices()]
    return Matrix(csr(table.crow_indices(), table.col_indices(), values, features.width))
