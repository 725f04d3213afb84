"""Where a descent starts, when it gets a new preconditioner, and when it needs more digits."""

import math
from functools import cached_property

from torch import Tensor

from manyheads.solver.descent import Descent
from manyheads.solver.hessian import HessianEstimator
from manyheads.solver.objective import Objective
from manyheads.solver.orthant import OrthantNewton
from manyheads.solver.planner import Planner
from manyheads.solver.sample import Sample
from manyheads.solver.stopping import Goal, Outcome, StoppingRule, Watcher, gap_bound

_FIRST_SPAN, _NEAR_SPAN, _SPAN_GROWTH = 3.0, 14.0, 1.5  # iterations that one preconditioner serves
_HARD_AFTER, _NEWTON_AFTER = 50, 400  # iterations. On wide features, each of Newton's takes hundreds of passes.
_SAMPLE_GOAL = Goal(1e-3, 30, needs_proof=False)


class Minimiser:
    """Minimises one objective, for one penalty after another."""

    def __init__(self, objective: Objective, goal: Goal) -> None:
        self._objective, self._goal = objective, goal
        self._planner = Planner(objective)
        self._iteration = 0

    @property
    def _is_hard(self) -> bool:
        """Whether the preconditioner may cost more."""
        return self._iteration >= _HARD_AFTER

    def run(self, start: Tensor | None, watch: Watcher, most: float = math.inf, iteration: int = 0) -> Outcome:
        """Descend in the lowest precision that gets there: from `start` if its value is at `most` so high, and
        otherwise from no weights. Iterations are counted on from `iteration`."""
        objective, self._watch, self._iteration = self._objective, watch, iteration
        self._may_try_newton = objective.l2 > 0
        objective.allow_tf32()
        descent = (self._start_from_a_sample() if start is None else None) or self._start_at(start)
        if start is not None and descent.value > most:
            start, descent = None, self._start_at(None)
        outcome = self._descend(descent, is_cold=start is None)
        while outcome.status == "stalled" and objective.raise_precision():
            start = outcome.at if math.isfinite(outcome.value) else None
            outcome = self._descend(self._start_at(start), is_cold=start is None)
        return outcome

    def _start_at(self, start: Tensor | None) -> Descent:
        objective, is_cold = self._objective, start is None
        span = _FIRST_SPAN if is_cold else _NEAR_SPAN
        estimator = self._planner.estimator(span, is_damped=is_cold, at_start=is_cold, is_hard=self._is_hard)
        point = objective.evaluate(objective.start() if start is None else start.to(objective.dtype), estimator.observe)
        if not point.is_finite:
            objective.recover_from_overflow()
            return self._start_at(start)
        return Descent(objective, self._planner.history_length, point, estimator.preconditioner(point.gradient))

    def _start_from_a_sample(self) -> Descent | None:
        objective = self._objective
        if not (found := self._sample_under_the_penalty()):
            return None
        sample = found.objective
        outcome = Minimiser(sample, _SAMPLE_GOAL).run(None, lambda *_: None)
        if outcome.status != "converged" or sample.dtype != objective.dtype:
            return None
        point = objective.evaluate(outcome.at)
        # Outliers that the sample missed can make its optimum a poor start.
        if not point.value.sum() <= 2 * outcome.value:
            return None
        estimator = HessianEstimator(sample, sample.rows)
        preconditioner = estimator.preconditioner(sample.evaluate(outcome.at, estimator.observe).gradient)
        return Descent(objective, self._planner.history_length, point, preconditioner)

    @cached_property
    def _sample(self) -> Sample | None:
        return Sample.of(self._objective)

    def _sample_under_the_penalty(self) -> Sample | None:
        if not (self._objective.l2 and self._sample):
            return None
        self._sample.objective.l2 = self._objective.l2
        return self._sample

    def _gap_bound(self, descent: Descent, enough: float) -> float:
        bound = gap_bound(self._objective, descent.point)
        if bound > enough and self._goal.needs_proof and (sample := self._sample_under_the_penalty()):
            return sample.gap_bound(descent, enough)
        return bound

    def _descend(self, descent: Descent, is_cold: bool) -> Outcome:
        objective, planner = self._objective, self._planner
        rule, span = StoppingRule(objective, self._goal, self._gap_bound), _FIRST_SPAN if is_cold else _NEAR_SPAN
        while True:
            status = rule.verdict(descent)
            self._watch(self._iteration, descent.value, rule.gap)
            if status or self._iteration >= self._goal.max_iterations:
                status = status or "out of iterations"
                return Outcome(descent.point.at, descent.value, rule.gap, status, self._iteration)
            if self._may_try_newton and (descent.is_blocked or self._iteration >= _NEWTON_AFTER):
                self._may_try_newton = False
                return self._take_newton_steps(descent.point.at)

            estimator = None
            if self._is_due(descent, rule, lifetime=min(span, planner.longest_span)):
                longer = max(span * _SPAN_GROWTH, _NEAR_SPAN if descent.is_near else 0)
                span = max(span, min(longer, planner.longest_span))
                estimator = planner.estimator(span, is_damped=not descent.is_near, is_hard=self._is_hard)
            descent.step(self._goal.negligible * descent.value / objective.groups, estimator)
            self._iteration += 1

    def _take_newton_steps(self, at: Tensor) -> Outcome:
        """The curvature of a row with an outlier changes with each step, so L-BFGS cannot learn it."""
        self._objective.use_float64()
        outcome = OrthantNewton(self._objective, self._goal).run(at.double(), self._watch, math.inf, self._iteration)
        if outcome.status != "stalled":
            return outcome
        self._iteration = outcome.iterations  # the bound is out of reach, so the stopping rule has the last word
        return self._descend(self._start_at(outcome.at), is_cold=False)

    def _is_due(self, descent: Descent, rule: StoppingRule, lifetime: float) -> bool:
        """Whether the next step is to bring a new preconditioner."""
        if descent.is_near and not descent.is_trusted:
            return descent.age >= min(1, lifetime - 1)
        near_enough = self._goal.tol * descent.value / 10
        ends_soon = descent.is_near and not self._is_hard and rule.will_reach(near_enough, lifetime)
        return descent.age + 1 >= lifetime and not ends_soon
