"""Newton's method for any objective, which takes an L1 penalty too.

While no weight changes its sign, that penalty is linear and the objective is smooth. So each step lets the weights move
that are not 0, and some whose slope exceeds l1, and minimises the quadratic model within their orthant. A weight that
would leave it stops at exactly 0. The model holds only the columns of those weights, so most of a step's cost follows
the number of columns that are kept.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from manyheads.solver.blocks import DenseBlock
from manyheads.solver.hessian import HessianEstimator
from manyheads.solver.objective import Objective, Point, on_host
from manyheads.solver.preconditioner import LEAST_PROBABILITY, cholesky
from manyheads.solver.stopping import Goal, Outcome, Status, Watcher, centred_slopes, gap_bound

_FEWEST_ENTERING = 32  # weights of a score that may leave 0 in one step; otherwise as many as it has
_SUFFICIENT_GAIN, _MOST_HALVINGS = 1e-3, 30
_PATIENCE = 6  # steps that bring neither a gain nor a lower bound
_MOST_FACES, _MOST_GRADIENTS = 8, 200  # in one step
_RESIDUAL_SHARE = 0.1  # of the slopes, at which the model counts as minimised
_KEPT_SHARE = 1 / 4  # of the budget
# In multiplications: the small operations of one conjugate gradient, and an entry that is read for few scores.
_FEWEST_DRAWS, _DRAWS_PER_WEIGHT, _ROW_COST = 4096, 48, 30
_SAMPLED_STEPS = 15  # after which a sample is taken to miss what matters
_CALL_COST, _ENTRY_COST, _USUAL_GRADIENTS = 1e7, 16, 4


class OrthantNewton:
    def __init__(self, objective: Objective, goal: Goal) -> None:
        self._objective, self._goal = objective, goal
        self._damping = np.ones(objective.groups)
        # With the Hessian: what a step would take without forming it. Only hard problems come here with no l1.
        self._products = _USUAL_GRADIENTS if objective.l1 else _MOST_GRADIENTS

    def run(self, start: Tensor | None, watch: Watcher, most: float, iteration: int) -> Outcome:
        """As `Minimiser.run`."""
        objective, goal = self._objective, self._goal
        point, self._iteration = objective.evaluate_finite(start, most), iteration
        is_trivial = bool(objective.free.sum() <= objective.loss.coupled)  # since there is only one class
        least_bound, idle_steps, predicted = math.inf, 0, math.inf
        while True:
            value = float(point.value.sum())
            bound = math.inf if 0.01 * value < predicted < math.inf else gap_bound(objective, point)
            gap = min(bound, 3 * abs(predicted)) / value if value else 0.0
            watch(iteration, value, gap)
            status: Status | None = None
            if bound <= goal.tol * value or (gap <= goal.tol and not goal.needs_proof) or is_trivial:
                status = "converged"
            elif iteration >= goal.max_iterations:
                status = "out of iterations"
            elif idle_steps >= _PATIENCE and objective.dtype == torch.float64:
                status = "stalled"
            if status:
                gap = gap if status == "converged" else gap_bound(objective, point) / value
                return Outcome(point.at, value, gap, status, iteration)
            if idle_steps >= _PATIENCE:
                objective.use_float64()
                point, idle_steps = objective.evaluate(point.at.double()), 0
            point, predicted = self._step(point)
            is_idle = value - point.value.sum() <= objective.rounding * value and not bound < 0.7 * least_bound
            least_bound, idle_steps = min(least_bound, bound), idle_steps + 1 if is_idle else 0
            iteration = self._iteration = iteration + 1

    def _step(self, point: Point) -> tuple[Point, float]:
        """The next point, and the gain that the model predicted."""
        objective = self._objective
        signs = self._signs(point) if objective.l1 else torch.zeros_like(point.at)
        is_free = (signs != 0) | (not objective.l1)
        is_free[:, -1] = objective.has_bias
        is_free &= objective.free[:, None]
        columns = is_free[:, :-1].any(0).nonzero()[:, 0]
        own = functional.pad(columns, (0, 1), value=objective.width)
        at, gradient, signs, is_free = (one.index_select(1, own) for one in (point.at, point.gradient, signs, is_free))
        model = self._model(point, columns, at)
        step, predicted = model.minimise(gradient, signs, is_free, self._damping / point.value.clip(1e-300))
        self._products = max(model.products, self._products)
        move, length = (
            objective.project(torch.zeros_like(point.at).index_copy_(1, own, step)),
            np.ones(objective.groups),
        )
        for _ in range(_MOST_HALVINGS):
            trial = objective.evaluate(point.at + move * torch.from_numpy(length[:, None]).to(move))
            allowed = point.value * (1 + objective.rounding) - _SUFFICIENT_GAIN * length * predicted
            if (is_accepted := trial.value <= allowed).all():
                self._damping = (self._damping / (4 * length**2 * model.length)).clip(1e-8, 1e12)
                return trial, float(predicted.sum())
            length[~is_accepted] /= 2
        return point, math.inf

    def _signs(self, point: Point) -> Tensor:
        """(M, D + 1): of the weights that may move, and 0 for the others and the biases."""
        objective, weights = self._objective, point.at[:, :-1]
        slopes, _ = centred_slopes(objective, point)
        excess = slopes.abs().sub_(objective.l1).clamp_(min=0).masked_fill_(weights != 0, 0)
        room = max(_FEWEST_ENTERING, int(weights.count_nonzero(1).max()))
        if room < objective.width:
            excess *= excess >= excess.topk(room, sorted=False).values.amin(1, keepdim=True)
        return functional.pad(weights.sign() - slopes.sign() * excess.sign(), (0, 1))

    def _model(self, point: Point, columns: Tensor, at: Tensor) -> "_Model":
        objective, size = self._objective, at.numel() // self._objective.groups
        entries = objective.entries * min(1, len(columns) / objective.reader.features.row_entries)
        product = _CALL_COST + 2 * entries * max(objective.task.width, _ENTRY_COST)
        draws = max(_FEWEST_DRAWS, _DRAWS_PER_WEIGHT * size)
        may_sample = objective.groups == 1 and self._iteration < _SAMPLED_STEPS
        draws = draws if may_sample and 2 * draws < objective.rows else objective.rows
        forming = objective.groups * (size + _ROW_COST) ** 2 * (draws + 8 * size) * objective.dtype.itemsize / 4
        if forming <= self._products * product and 4 * 8 * objective.groups * size**2 <= objective.budget:
            return _FormedModel(objective, columns, at, point, draws)
        return _ImplicitModel(objective, columns, at)


class _Model:
    """The objective's quadratic model in some columns, about a `centre` that parts the biases from the weights.
    Its vectors are (groups, P)."""

    centre: Tensor  # with a last column of 0
    diagonal: Tensor  # of the Hessian
    products = 0  # with the Hessian, in passes over the rows, so far

    def __init__(self, objective: Objective, columns: Tensor, at: Tensor) -> None:
        self._objective, self._columns, self._at = objective, columns, at

    def minimise(
        self, gradient: Tensor, signs: Tensor, is_free: Tensor, damping: np.ndarray
    ) -> tuple[Tensor, np.ndarray]:
        """A step (M, columns + 1) after which no weight has a sign other than its given one, and each group's gain.

        The diagonal is raised in proportion to the slopes, since the loss is flat along some directions, such as the
        same weight for every class, along which the penalty is not.
        """
        objective, dtype = self._objective, self.diagonal.dtype
        slopes = self._centred(gradient.to(dtype)).add_(signs, alpha=objective.l1)
        at, slopes, signs, is_free = map(self._flat, (self._at.to(dtype), slopes * is_free, signs, is_free))
        is_constant, is_free = (self.diagonal <= 0) & (signs != 0), is_free & (self.diagonal > 0)
        decrement = (slopes.square() / self.diagonal).where(is_free, 0).sum(1, keepdim=True)
        share = (decrement * torch.from_numpy(damping[:, None]).to(at)).sqrt_().mul_(0.1)
        self._ridge = share * self.diagonal

        step, residual, gain = -at * is_constant, slopes, torch.zeros_like(decrement)
        self.length = np.ones(len(at))  # to which the first direction was cut
        for face in range(_MOST_FACES):
            direction = self._solve(-residual * is_free, is_free)
            crosses = bool(((at + step + direction) * signs < 0).any())
            for _ in range(_MOST_HALVINGS):
                tried = (step + direction).where((at + step + direction) * signs >= 0, -at)
                after = slopes + self._times(tried)
                gained = -(tried * (slopes + after)).sum(1, keepdim=True) / 2
                if not crosses or not (is_worse := gained < gain * 0.999).any():
                    break
                direction = direction.where(~is_worse, direction / 3)
                self.length /= 1 + 2 * on_host(is_worse[:, 0]) * (face == 0)
            step, residual, gain = tried, after, gained
            if not crosses:
                break
            is_free = is_free & ((at + step != 0) | (signs == 0))
        return self._uncentred(step.nan_to_num_(0, 0, 0).view_as(self._at)).to(self._at.dtype), on_host(gain[:, 0])

    def _times(self, step: Tensor) -> Tensor:
        """By the raised Hessian."""
        raise NotImplementedError

    def _solve(self, target: Tensor, is_free: Tensor) -> Tensor:
        raise NotImplementedError

    def _flat(self, table: Tensor) -> Tensor:
        return table.reshape(self._objective.groups, -1)

    def _centred(self, gradient: Tensor) -> Tensor:
        return torch.addcmul(gradient, self.centre, gradient[:, -1:], value=-1)

    def _uncentred(self, step: Tensor) -> Tensor:
        move = step.clone()
        move[:, -1] -= (step * self.centre).sum(1)
        return move


class _FormedModel(_Model):
    def __init__(self, objective: Objective, columns: Tensor, at: Tensor, point: Point, draws: int) -> None:
        super().__init__(objective, columns, at)
        estimator = HessianEstimator(objective, draws, columns=columns)
        for block in objective.blocks:
            estimator.observe(block, block.scores(point.at))
        self._hessians, self.centre = estimator.hessians(), functional.pad(estimator.centre, (0, 1))
        self.diagonal = self._hessians.diagonal(dim1=1, dim2=2)

    def _times(self, step: Tensor) -> Tensor:
        return (self._hessians @ step[..., None])[..., 0].addcmul_(self._ridge, step)

    def _solve(self, target: Tensor, is_free: Tensor) -> Tensor:
        face = self._hessians * (is_free[:, None] & is_free[..., None])
        face.diagonal(dim1=1, dim2=2).add_(self._ridge.where(is_free, 1))
        return torch.cholesky_solve(target[..., None], cholesky(face, torch.finfo(self._objective.dtype).eps))[..., 0]


class _ImplicitModel(_Model):
    """It multiplies by the Hessian in a pass over the rows, and solves by conjugate gradients."""

    def __init__(self, objective: Objective, columns: Tensor, at: Tensor) -> None:
        super().__init__(objective, columns, at)
        entries = min(objective.entries, objective.rows * len(columns))
        held = (4 * entries if objective.reader.features.sparse else entries) + objective.rows * objective.task.width
        fits = held * objective.dtype.itemsize <= _KEPT_SHARE * objective.budget
        self._kept = list(self._curved_blocks()) if fits else None
        sums, squares = torch.zeros_like(at), torch.zeros_like(at[:, 1:])
        for block, factors in self._blocks():
            curvature = factors * (1 - factors) if objective.loss.coupled else factors
            curvature = curvature if block.weight is None else curvature * block.weight
            block.add_weighted_rows(sums, curvature)
            block.add_weighted_squares(squares, curvature)
        objective.ranks.sum(sums, squares)
        total = sums[:, -1:]
        centre = (sums[:, :-1] / total).nan_to_num_(0, 0, 0) * objective.has_bias
        variance = torch.maximum(squares - centre * sums[:, :-1], objective.rounding * squares)
        self._l2 = functional.pad(torch.full_like(at[0, 1:], objective.l2), (0, 1))
        self.centre = functional.pad(centre, (0, 1))
        self.diagonal = self._flat(torch.cat([variance, total], 1) / objective.rows + self._l2)

    def _blocks(self) -> Iterable[tuple[DenseBlock, Tensor]]:
        return self._curved_blocks() if self._kept is None else self._kept

    def _curved_blocks(self) -> Iterator[tuple[DenseBlock, Tensor]]:
        """Each with its curvature or, for a softmax, with its probabilities."""
        loss = self._objective.loss
        for block in self._objective.blocks:
            scores = (narrow := block.with_columns(self._columns)).scores(self._at)
            if loss.coupled:
                yield narrow, scores.softmax(1).clamp_(min=LEAST_PROBABILITY)
            else:
                yield narrow, loss.curvature(scores, block.target)

    def _times(self, step: Tensor) -> Tensor:
        objective, table, total = self._objective, step.view_as(self._at), torch.zeros_like(self._at)
        move, self.products = self._uncentred(table), self.products + 1
        for block, factors in self._blocks():
            change = block.scores(move).mul_(factors)
            if objective.loss.coupled:
                change.addcmul_(factors, change.sum(1, keepdim=True), value=-1)
            block.add_weighted_rows(total, change if block.weight is None else change.mul_(block.weight))
        objective.ranks.sum(total)
        objective.passes += 1
        return self._flat(self._centred(total.div_(objective.rows)).addcmul_(self._l2, table)).addcmul_(
            self._ridge, step
        )

    def _solve(self, target: Tensor, is_free: Tensor) -> Tensor:
        scale = (self.diagonal + self._ridge).reciprocal_().where(is_free, 0)
        solution, residual, direction = torch.zeros_like(target), target.clone(), target * scale
        size = (residual * direction).sum(1, keepdim=True)
        if not self.products:
            self._enough = _RESIDUAL_SHARE**2 * float(size.sum())
        while float(size.sum()) > self._enough and self.products < _MOST_GRADIENTS:
            curved = self._times(direction)
            length = (size / (direction * curved).sum(1, keepdim=True)).nan_to_num_(0, 0, 0).clamp_(min=0)
            solution.addcmul_(length, direction)
            scaled = residual.addcmul_(length, curved, value=-1) * scale
            size, before = (residual * scaled).sum(1, keepdim=True), size
            direction = scaled.addcmul_((size / before).nan_to_num_(0, 0, 0), direction)
        return solution
