"""The rows and the task of a fit, and which of the two solvers can take them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from manyheads.losses.rules import BinaryCrossEntropy, CrossEntropy
from manyheads.losses.tasks import Task
from manyheads.matrix import Matrix
from manyheads.solver import targets as one_logit
from manyheads.solver.objective import Objective, Setup
from manyheads.solver.small import SmallObjective

# A problem is small up to so many entries and multiplications in a product. Below the last, float64 costs no time.
_SMALL_ENTRIES, _SMALL_PRODUCT, _TINY_PRODUCT = 2**20, 2**25, 2**17
_WEIGHT_COST = 256  # in multiplications, of all that a step does to one weight
# The entries that Newton's method holds at once, for each entry of the features and for each score of a row.
_NEWTON_FEATURE_COPIES, _NEWTON_SCORE_COPIES = 4, 24


@dataclass(frozen=True)
class Parameters:
    weight: Tensor  # (M, D)
    bias: Tensor  # (M,), in float64; zeros for a head that has none


class Problem:
    """Each solver's objective is built when it is first needed. A softmax of two classes is given to both as one
    logit, so `penalty` and `parameters` translate between the head's terms and the objectives'."""

    def __init__(self, features: Matrix, task: Task, setup: Setup) -> None:
        reduced = one_logit.as_one_logit(task)
        self._is_one_logit = reduced is not None
        self._features, self._task = features, task if reduced is None else reduced
        self._setup = setup._replace(num_scores=1) if self._is_one_logit else setup
        self.device, ranks = task.weight.device, setup.ranks

        rows, scores = ranks.total(len(features)), self._task.width
        entries = ranks.total(features.row_entries * len(features))
        work = max(entries * scores, _WEIGHT_COST * self._setup.num_scores * features.width)
        held = _NEWTON_FEATURE_COPIES * entries + _NEWTON_SCORE_COPIES * rows * scores
        fits = held * torch.float64.itemsize <= setup.budget
        self._is_small = entries <= _SMALL_ENTRIES and work <= _SMALL_PRODUCT and fits
        is_tiny = self._is_small and work <= _TINY_PRODUCT
        self._dtype = torch.float64 if is_tiny or ranks.total(features.table.dtype == torch.float64) else torch.float32

    @cached_property
    def objective(self) -> Objective:
        return Objective(self._features, self._task, self._setup, self._dtype)

    @cached_property
    def small(self) -> SmallObjective | None:
        """None unless the problem is small, and so plain that every score has a finite best bias."""
        task, setup = self._task, self._setup
        is_built_in = type(task.loss) in (CrossEntropy, BinaryCrossEntropy) and task.width == setup.num_scores
        if not (self._is_small and is_built_in and setup.has_bias and setup.ranks.count == 1):
            return None
        if not (len(task) if task.is_unweighted else task.weight.any()):
            return None
        small = SmallObjective(self._features, task, self._dtype)
        return small if small.target_share.all() else None

    @property
    def has_pinned_scores(self) -> bool:
        return self.small is None and len(self.objective.pinned) > 0

    def penalty(self, l2: float) -> float:
        """The objectives' l2 for the head's."""
        return l2 / 2 if self._is_one_logit else l2

    def reduced(self, parameters: Parameters) -> tuple[Tensor, Tensor]:
        """The objectives' weight and bias for the head's."""
        weight, bias = parameters.weight, parameters.bias
        return one_logit.joined(weight, bias) if self._is_one_logit else (weight, bias)

    def parameters(self, weight: Tensor, bias: Tensor) -> Parameters:
        """The head's weight and bias for the objectives'."""
        if self._is_one_logit:
            weight, bias = one_logit.split(weight, bias, self.has_pinned_scores)
        return Parameters(weight.to(self.device), bias.to(self.device))
