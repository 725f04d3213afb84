"""What a fit says about itself while it runs."""

import math
from collections.abc import Callable
from typing import NamedTuple


class Progress(NamedTuple):
    l2: float
    iteration: int
    objective: float
    gap: float  # the estimated distance to the optimum, relative to the objective

    def __str__(self) -> str:
        share = math.log(min(1, max(self.gap, 1e-4))) / math.log(1e-4)
        return f"Fitting with l2={self.l2:.2g}: about {share:.0%} of the way"


Reporter = Callable[[Progress], None]
