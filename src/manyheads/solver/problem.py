"""The rows and the task of a fit, in the forms that the solvers take."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from manyheads._utils.matrix import Matrix
from manyheads.losses.rules import BinaryCrossEntropy, CrossEntropy
from manyheads.losses.tasks import Task
from manyheads.solver.bases import Basis, smaller_basis
from manyheads.solver.objective import Objective, Setup
from manyheads.solver.reader import exceeds_float32
from manyheads.solver.small import SmallObjective
from manyheads.solver.targets import as_one_logit, joined_logits, split_logit

# A problem is small up to so many entries and multiplications in a product. Below the last, float64 costs no time.
_SMALL_ENTRIES, _SMALL_PRODUCT, _TINY_PRODUCT = 2**20, 2**25, 2**17
_WEIGHT_COST = 256  # in multiplications, of all that a step does to one weight
# The entries that Newton's method holds at once, for each entry of the features and for each score of a row.
_NEWTON_FEATURE_COPIES, _NEWTON_SCORE_COPIES = 4, 24


class Penalty(NamedTuple):
    """l2/2 × Σ weight² + l1 × Σ |weight|."""

    l2: float
    l1: float = 0.0

    def __str__(self) -> str:
        return " and ".join(f"{name}={value:g}" for name, value in self._asdict().items() if value) or "l2=0"


@dataclass(frozen=True)
class Parameters:
    weight: Tensor  # (M, D)
    bias: Tensor  # (M,), in float64; zeros for a head that has none


class Problem:
    """Each solver's objective is built when it is first needed. A softmax of two classes is given to them as one
    logit, so `penalty`, `reduced` and `parameters` translate between the head's terms and the objectives'."""

    def __init__(self, features: Matrix, task: Task, setup: Setup, whole: "Problem | None" = None) -> None:
        """`whole` is the problem of the same features, from which this one leaves rows out."""
        self.features, self.task, self.setup, self._whole = features, task, setup, whole
        one_logit = as_one_logit(task)
        self._is_one_logit = one_logit is not None
        self._task, self._setup = (task, setup) if one_logit is None else (one_logit, setup._replace(num_scores=1))
        ranks = setup.ranks

        rows, scores = ranks.total(len(features)), self._task.width
        entries = ranks.total(features.row_entries * len(features))
        work = max(entries * scores, _WEIGHT_COST * self._setup.num_scores * features.width)
        held = _NEWTON_FEATURE_COPIES * entries + _NEWTON_SCORE_COPIES * rows * scores
        fits = held * torch.float64.itemsize <= setup.budget
        self._is_small = entries <= _SMALL_ENTRIES and work <= _SMALL_PRODUCT and fits
        self._dtype = torch.float64 if self._is_small and work <= _TINY_PRODUCT else torch.float32
        self.exceeds_float32 = exceeds_float32(features, ranks)
        self._small: dict[torch.dtype, SmallObjective] = {}

    def without(self, rows: Tensor) -> "Problem":
        return Problem(
            self.features, replace(self.task, weight=self.task.weight.index_fill(0, rows, 0)), self.setup, self
        )

    @cached_property
    def basis(self) -> Basis | None:
        return self._whole.basis if self._whole else smaller_basis(self.features, self.setup)

    @cached_property
    def objective(self) -> Objective:
        return Objective(self.features, self._task, self._setup, self._dtype)

    def small(self, needs_float64: bool) -> SmallObjective | None:
        """None unless the problem is small, and so plain that every score has a finite best bias."""
        task, setup, dtype = self._task, self._setup, torch.float64 if needs_float64 else self._dtype
        is_built_in = type(task.loss) in (CrossEntropy, BinaryCrossEntropy) and task.width == setup.num_scores
        if not (self._is_small and is_built_in and setup.has_bias and setup.ranks.count == 1):
            return None
        if not (len(task) if task.is_unweighted else task.weight.any()):
            return None
        if dtype not in self._small:
            self._small[dtype] = SmallObjective(self.features, task, dtype)
        return self._small[dtype] if self._small[dtype].target_share.all() else None

    def penalty(self, penalty: Penalty) -> Penalty:
        """The objectives' for the head's."""
        return Penalty(penalty.l2 / 2, penalty.l1) if self._is_one_logit else penalty

    def reduced(self, parameters: Parameters) -> tuple[Tensor, Tensor]:
        """The objectives' weight and bias for the head's."""
        weight, bias = parameters.weight, parameters.bias
        return joined_logits(weight, bias) if self._is_one_logit else (weight, bias)

    def parameters(self, weight: Tensor, bias: Tensor) -> Parameters:
        """The head's weight and bias for the objectives'."""
        weight, bias = split_logit(weight, bias) if self._is_one_logit else (weight, bias)
        device = self.task.weight.device
        return Parameters(weight.to(device, torch.float64 if self.exceeds_float32 else None), bias.to(device))
