"""The default learning-rate schedule."""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def warm_cosine(optimizer: Optimizer, total_steps: int, warmup: float = 0.05) -> LambdaLR:
    """Rise in a straight line over the first `warmup` of the steps, and fall to 0 along a cosine."""

    def factor(step: int) -> float:
        return min(1, (step + 1) / max(1, warmup * total_steps)) * (1 + math.cos(math.pi * step / total_steps)) / 2

    return LambdaLR(optimizer, factor)
