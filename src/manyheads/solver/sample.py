"""With many rows for each parameter, a few of them give nearly the optimum, its Hessian, and a proof of the gap.

Let those rows hold a share q of the weight. The loss of the other rows lies above its tangent at the present point, so
the objective lies above q × the sample's objective plus a linear term. What that has left to gain bounds what the
objective has. Such a bound is about 1/q times the truth, where that from l2 alone can be 100,000 times.
"""

import math
from dataclasses import dataclass, replace

from manyheads.solver.blocks import evenly_spread
from manyheads.solver.descent import Descent
from manyheads.solver.objective import Objective
from manyheads.solver.stopping import gap_bound

_USUAL_SHARE, _MOST_SHARE = 1 / 32, 1 / 8  # of the rows
_USUAL_MEMORY, _MOST_MEMORY = 1 / 16, 1 / 3  # of the budget
_ROWS_PER_PARAMETER, _FEWEST_ROWS, _MOST_PARAMETERS = 256, 8192, 512
_RAREST_ROWS_PER_FEATURE = 4
_MOST_STEPS = 8  # of a proof, which so costs less than a pass over all rows


@dataclass(frozen=True)
class Sample:
    objective: Objective
    share: float

    @classmethod
    def of(cls, whole: Objective) -> "Sample | None":
        """None unless a small share of the rows can stand for all."""
        parameters = whole.num_scores * (whole.width + 1)
        if parameters > _MOST_PARAMETERS or len(whole.pinned):
            return None
        rarest_share = max(float(whole.target_share.min()), 1 / whole.rows)
        rows_in_budget = whole.budget / ((whole.width + whole.num_scores) * whole.dtype.itemsize)
        count = max(
            _FEWEST_ROWS,
            _ROWS_PER_PARAMETER * parameters // whole.groups,
            int(_RAREST_ROWS_PER_FEATURE * whole.width / rarest_share),
            int(min(_USUAL_SHARE * whole.rows, _USUAL_MEMORY * rows_in_budget)),
        )
        if count > min(_MOST_SHARE * whole.rows, _MOST_MEMORY * rows_in_budget):
            return None
        rows = evenly_spread(len(whole.task), len(whole.task) * count // whole.rows, whole.device)
        share = whole.ranks.total(whole.task.weight[rows].sum()) / whole.rows
        return cls(objective, share) if (objective := whole.sample(rows)) else None

    def gap_bound(self, descent: Descent, enough: float) -> float:
        """The most that a descent on all rows has left to gain, or infinity unless that is shown to be `enough`."""
        sample, point = self.objective, descent.point
        # The bound will be about the predicted decrease over the share, so it is not tried sooner.
        if descent.predicted_decrease / self.share > enough or sample.dtype != point.at.dtype:
            return math.inf
        sample.use_tf32 = False
        start, slopes = sample.evaluate(point.at), point.gradient / self.share
        tilted = sample.tilted(slopes - start.gradient, point.at)
        lower = Descent(tilted, _MOST_STEPS, replace(start, gradient=slopes), descent.preconditioner)
        for _ in range(_MOST_STEPS):
            lower.step(0, None)
            gain = self.share * max(0, float(start.value.sum()) - lower.value)
            # A tilt can take a value below 0, where neither the steps nor their bound hold.
            if gain > enough or (lower.point.value < start.value / 2).any():
                break
            if (bound := gain + self.share * gap_bound(tilted, lower.point)) <= enough:
                return bound
        return math.inf
