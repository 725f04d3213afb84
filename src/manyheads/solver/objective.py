"""The objective of a fit: the weighted mean of the row losses, plus the penalties on the weights.

A point is one tensor (M, D + 1), the weights with the bias as a last column. Scores that must be fitted together
form a group: all of a softmax, or each yes-or-no score by itself. Numbers for each group are NumPy's, on the host.

A softmax of two classes is one logistic regression, on the difference of its scores. At the optimum the two weight
vectors are opposite, so each is half of the regression's, under half the l2.
"""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from manyheads._utils.devices import matmul_precision
from manyheads._utils.folds import rarest_labels
from manyheads._utils.matrix import Matrix, Rows, is_sparse, rows_within, slices, take_rows
from manyheads._utils.ranks import Ranks
from manyheads.errors import InputError
from manyheads.heads.fitted import PINNED_SCORE
from manyheads.heads.scored import label_weight
from manyheads.losses.rules import BinaryCrossEntropy, CrossEntropy, SolvableLoss
from manyheads.losses.tasks import EVERY, LabelTask, PairTask, Task
from manyheads.solver.blocks import DenseBlock, Loader, Reader

_ROUNDING_STEPS = 64

Observer = Callable[[DenseBlock, Tensor], None]
_CPU_ENTRIES, _GPU_ENTRIES = 2**17, 2**24  # of a table of targets that are made dense at once


class Setup(NamedTuple):
    """What the solver must know of a head, and of the means that it has."""

    num_scores: int
    has_bias: bool
    ranks: Ranks
    budget: int


@dataclass
class Point:
    at: Tensor  # (M, D + 1)
    value: np.ndarray  # (groups,)
    gradient: Tensor  # (M, D + 1), of all but the L1 penalty

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value.sum() + float(self.gradient.square().sum()))


class Objective:
    """`dtype` is the least precision to work in. A sample of another objective is in that one's coordinates."""

    def __init__(self, features: Matrix, task: Task, setup: Setup, dtype: torch.dtype, is_sample: bool = False) -> None:
        self.device, self.width = task.weight.device, features.width
        self.num_scores, self.has_bias, self.ranks, self.budget = setup
        self.loss = cast(SolvableLoss, task.loss)
        self.groups = 1 if self.loss.coupled else self.num_scores
        self.l2, self.l1, self.passes, self.use_tf32 = 0.0, 0.0, 0, False
        self._tilt: tuple[Tensor, Tensor] | None = None
        self.task = self._with_mean_weight_of_one(task)
        self.entries = self.ranks.total(features.row_entries * len(features))
        can_shift = self.has_bias and not is_sample
        self.reader = Reader(features, self.task.weight, self.ranks, self.budget, dtype, can_shift)
        self._first_dtype = self.reader.dtype
        self._plan_blocks()
        self._pin_scores()

    @property
    def dtype(self) -> torch.dtype:
        return self.reader.dtype

    @property
    def rounding(self) -> float:
        """The share of a value within which its change says nothing."""
        return _ROUNDING_STEPS * torch.finfo(self.dtype).eps

    def sample(self, rows: Tensor) -> "Objective | None":
        """The objective of some of the rows, in the same coordinates. None if they cannot stand for all."""
        task = replace(self.task, target=take_rows(self.task.target, rows), weight=self.task.weight[rows])
        setup = Setup(self.num_scores, self.has_bias, self.ranks, self.budget)
        features = self.reader.read(rows)
        is_finite = (features.values() if is_sparse(features) else features).sum().isfinite()
        if self.ranks.total(not is_finite) or not self.ranks.total(task.weight.any()):
            return None
        sample = Objective(Matrix(features), task, setup, self.dtype, is_sample=True)
        return None if len(sample.pinned) else sample

    def tilted(self, slopes: Tensor, origin: Tensor) -> "Objective":
        """This objective plus ⟨slopes, point − origin⟩."""
        tilted = copy.copy(self)
        tilted._tilt = slopes, origin
        return tilted

    def allow_tf32(self) -> None:
        self.use_tf32 = self.device.type == "cuda" and self.dtype == torch.float32

    def raise_precision(self) -> bool:
        """Move up one precision, from TF32 to float32 to float64. False if there is none left."""
        if self.use_tf32:
            self.use_tf32 = False
        elif self.dtype == torch.float32:
            self.use_float64()
        else:
            return False
        return True

    def use_float64(self) -> None:
        self._use(torch.float64)

    def use_first_precision(self) -> None:
        self._use(self._first_dtype)

    def start(self) -> Tensor:
        """The best point that has no weights."""
        return functional.pad(self._first_bias.to(self.dtype)[:, None], (self.width, 0))

    def start_from(self, weight: Tensor, bias: Tensor) -> Tensor:
        """The point nearest to another fit's solution. A score that was pinned there starts afresh."""
        bias = bias if self.reader.shift is None else bias + weight.double() @ self.reader.shift
        change = torch.cat([weight, bias[:, None]], 1).to(self.dtype) - self.start()
        return self.start() + self.project(change.where(weight.any(1, keepdim=True), 0))

    def solution(self, at: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias for the features as they were given."""
        weight, bias = at[:, :-1].clone(), at[:, -1].double()
        if self.reader.shift is not None:
            bias = bias - weight.double() @ self.reader.shift
        if self.loss.coupled and self.l1:
            bias = bias - bias[self.free].mean() * self.free
        return weight, bias

    def evaluate(self, at: Tensor, observe: Observer | None = None) -> Point:
        """The value and gradient, in one pass over the rows. `observe` is shown each block on the way."""
        self.passes += 1
        losses, gradient = at.new_zeros(self.groups, dtype=torch.float64), torch.zeros_like(at)
        with matmul_precision("tf32") if self.use_tf32 else nullcontext():
            for block in self.blocks:
                scores = block.scores(at)
                if observe:
                    observe(block, scores)
                terms = self.loss.differentiate_(scores, block.target, block.weight)
                block.add_sums(losses, terms if block.weight is None else terms.mul_(block.weight))
                block.add_weighted_rows(gradient, scores)
        self.ranks.sum(losses, gradient)
        weights = at[:, :-1]
        gradient.div_(self.rows)[:, :-1].add_(weights, alpha=self.l2)
        value = on_host(losses) / self.rows + self.l2 / 2 * self.dot(weights, weights)
        if self._tilt:
            slopes, origin = self._tilt
            value, gradient = value + self.dot(slopes, at - origin), gradient.add_(slopes)
        return Point(at, value + self.l1 * self.dot(weights, weights.sign()) if self.l1 else value, gradient)

    def evaluate_finite(self, start: Tensor | None, most: float) -> Point:
        """At `start` if its value is at `most` so high, and otherwise with no weights."""
        if start is not None and (point := self.evaluate(start)).value.sum() <= most and point.is_finite:
            return point
        while not (point := self.evaluate(self.start())).is_finite:
            self.recover_from_overflow()
        return point

    def recover_from_overflow(self) -> None:
        """Numbers that are not finite come from the features, or from an overflow that float64 may cure."""
        with self.ranks.failing_together():
            self.reader.features.check_finite()
        if self.dtype == torch.float64:
            raise InputError("features are too large to be squared, even in float64; rescale them to below 1e150.")
        self.use_float64()

    def dot(self, left: Tensor, right: Tensor) -> np.ndarray:
        """(groups,): the inner product within each group."""
        products = on_host(torch.linalg.vecdot(left, right))
        return products if len(products) == self.groups else products.sum(keepdims=True)

    def project(self, change: Tensor) -> Tensor:
        """A gradient or a step, projected onto the directions in which the optimum lies."""
        if self.loss.coupled and not self.l1:
            # Adding one vector to every class changes no probability, so under l2 the optimum's classes sum to 0.
            change = change - (change[self.free].mean(0).nan_to_num_(0) if len(self.pinned) else change.mean(0))
        if len(self.pinned):
            change = change.index_fill(0, self.pinned, 0)
        return change if self.has_bias else functional.pad(change[:, :-1], (0, 1))

    def separated(self, point: Point) -> np.ndarray:
        """(groups,): where the loss is so low that every row is on the right side."""
        weight = self.task.weight
        lightest = float(weight[weight > 0].min()) if weight.any() else np.inf
        least_weight = min(self.ranks.gather(lightest))
        free_scores = on_host((self.free & (self.target_share > 0)).view(self.groups, -1).sum(1))
        return (point.value * self.rows < 0.5 * least_weight) & (free_scores >= (2 if self.loss.coupled else 1))

    def _use(self, dtype: torch.dtype) -> None:
        if self.dtype != dtype:
            self.reader.dtype, self.use_tf32 = dtype, False
            self._plan_blocks()

    def _with_mean_weight_of_one(self, task: Task) -> Task:
        """Such weights keep the residuals well inside the range of float32."""
        self.rows = int(self.ranks.total(len(task) if task.is_unweighted else task.weight.count_nonzero()))
        if self.rows == 0:
            raise InputError("there are no rows to fit: none were given, or all are ignored or have weight 0.")
        self._is_unweighted = not self.ranks.total(not task.is_unweighted)
        if self._is_unweighted:
            return task
        weight = task.weight.double()
        return replace(task, weight=weight * (self.rows / self.ranks.total(weight.sum())))

    def _plan_blocks(self) -> None:
        self.blocks = Loader(self.reader, self.task, self.budget, self._is_unweighted)

    def _pin_scores(self) -> None:
        """Find the scores that every row pulls one way. They have no finite best bias, and are left out of the fit."""
        high, low = sides = side_weights(self.task, self.num_scores)
        self.ranks.sum(sides)
        pinned = ((high == 0) | (low == 0)) & self.has_bias
        self.pinned, self.free = pinned.nonzero()[:, 0], ~pinned
        # The weight of the rarer side, over all rows. No bias that is near its best is curved by more than that.
        self.target_share = torch.minimum(high, low) / self.rows
        bias = (high / low).log_().masked_fill_(pinned, 0)
        if self.loss.coupled:
            bias -= bias.sum() / max(1, self.num_scores - len(self.pinned))
        if len(self.pinned):
            bias = torch.where(pinned, PINNED_SCORE * (high - low).sign(), bias)
        self._first_bias = bias if self.has_bias else torch.zeros_like(bias)


def on_host(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy().astype(np.float64)


class OneLogitTask(Task):
    """The target holds class indices, and the one score is the log-odds of class 1."""

    @property
    def width(self) -> int:
        return 1

    def compact_target(self, rows: Rows) -> Tensor:
        return take_rows(self.target, rows)[:, None].float()


def as_one_logit(task: Task) -> Task | None:
    """The task of that regression, or None if this is no such softmax."""
    if type(task) is not Task or type(task.loss) is not CrossEntropy or task.num_classes != 2 or task.target.ndim != 1:
        return None
    return OneLogitTask(BinaryCrossEntropy(task.loss.smoothing), task.target, task.weight, 2)


def split_logit(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The two classes' weights (2, D) and biases (2,), from the regression's (1, D) and (1,)."""
    biases, is_pinned = torch.cat([-bias, bias]), abs(bias.item()) == PINNED_SCORE
    return torch.cat([-weight, weight]) / 2, biases.clamp(-PINNED_SCORE, 0) if is_pinned else biases / 2


def joined_logits(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return weight.diff(dim=0), bias.diff()


def class_totals(task: Task) -> Tensor:
    """(K,): the weight of the rows in each class, or with each label."""
    if task.target.ndim == 1 and task.is_unweighted:
        return task.target.bincount(minlength=task.num_classes).double()
    weight = task.weight.double()
    if task.target.ndim == 1:
        return weight.new_zeros(task.num_classes).index_add_(0, task.target, weight)
    parts = (weight[run] @ task.loss_target(run).clamp(min=0).double() for run in _runs(task))
    return sum(parts, weight.new_zeros(task.num_classes))


def prior_weights(task: Task) -> Tensor:
    """(2, K): the weight of each class, and that of which it is a share."""
    if isinstance(task, LabelTask):
        unsmoothed = BinaryCrossEntropy(pos_weight=label_weight(task), crisp=False)
        return side_weights(replace(task, loss=unsmoothed), task.num_classes).cumsum(0)
    totals = class_totals(task)
    whole = totals.sum() if task.target.ndim == 1 else task.weight.double().sum()
    return torch.stack([totals, whole.expand_as(totals)])


def training_priors(task: Task, ranks: Ranks) -> Tensor:
    """(K,): each class's share of the weight, over the rows of all ranks."""
    sides = prior_weights(task)
    ranks.sum(sides)
    return (sides[0] / sides[1]).nan_to_num(0).clamp(max=1)


def side_weights(task: Task, num_scores: int) -> Tensor:
    """(2, M): the `target_weights` of a solvable loss, summed over the rows."""
    loss, weight = cast(SolvableLoss, task.loss), task.weight.double()
    sides = weight.new_zeros(2, num_scores)
    if not isinstance(task, PairTask | OneLogitTask):
        for run in _runs(task):
            sides += torch.stack(loss.target_weights(task.loss_target(run), weight[run], task.width)).nan_to_num_()
        return sides
    # All rows of a class ask the same of the same scores, so each class is counted as one row.
    classes = replace(task, target=torch.arange(task.num_classes, device=weight.device))
    target = classes.loss_target(EVERY).view(1, -1)
    scores = classes.select_scores(torch.arange(num_scores, device=weight.device).expand(task.num_classes, -1), EVERY)
    of_one_row = torch.stack(loss.target_weights(target, weight.new_ones(1), target.shape[1]))
    return sides.index_add_(1, scores.flatten(), of_one_row * class_totals(task).repeat_interleave(task.width))


def strata_of(task: Task) -> Tensor:
    """(N,): the class by which each row is stratified."""
    if isinstance(task, LabelTask):
        totals = class_totals(task)
        return torch.cat([rarest_labels(task.loss_target(run), totals) for run in _runs(task)])
    return task.target if task.target.ndim == 1 else task.target.argmax(-1)


def _runs(task: Task) -> list[slice]:
    entries = _CPU_ENTRIES if task.weight.is_cpu else _GPU_ENTRIES
    return slices(len(task), rows_within(entries, task.compact_target(slice(0, 0)).shape[1:].numel())) or [EVERY]
