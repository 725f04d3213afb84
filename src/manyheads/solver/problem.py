"""The rows and the task of a fit, in the forms that the solvers take.

Under l2 alone, the weights lie in the span of the rows, since any other direction adds penalty and changes no score.
So wide features are fitted in a smaller orthonormal basis that holds that span.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from manyheads._utils.matrix import Matrix, upcast
from manyheads._utils.products import product
from manyheads.losses.rules import BinaryCrossEntropy, CrossEntropy
from manyheads.losses.tasks import Task
from manyheads.solver.blocks import exceeds_float32
from manyheads.solver.objective import Objective, Setup, as_one_logit, joined_logits, split_logit
from manyheads.solver.preconditioner import cholesky
from manyheads.solver.small import SmallObjective

# A problem is small up to so many entries and multiplications in a product. Below the last, float64 costs no time.
_SMALL_ENTRIES, _SMALL_PRODUCT, _TINY_PRODUCT = 2**20, 2**25, 2**17
_WEIGHT_COST = 256  # in multiplications, of all that a step does to one weight
# The entries that Newton's method holds at once, for each entry of the features and for each score of a row.
_NEWTON_FEATURE_COPIES, _NEWTON_SCORE_COPIES = 4, 24
_LEAST_SAVING = 0.1  # of the columns
_FEATURE_SHARE = 1 / 4  # of the budget, for features that are copied
_MOST_ROWS, _FEWEST_COLUMNS = 2048, 1024  # between which a Gram matrix saves time


class Basis(Protocol):
    is_exact: ClassVar[bool]  # or else only as good as rounding left it

    @property
    def features(self) -> Matrix:
        """The rows in this basis."""

    def expand(self, weight: Tensor) -> Tensor:
        """The weights (M, D) of the user's columns, for those in this basis."""

    def reduce(self, weight: Tensor) -> Tensor:
        """The other way."""


def smaller_basis(features: Matrix, setup: Setup) -> Basis | None:
    if setup.ranks.count > 1 or features.nbytes > _FEATURE_SHARE * setup.budget:
        return None
    if features.sparse:
        # It pays where the weights outnumber the entries, so that they take most of a step's time.
        pays = setup.num_scores * features.width >= len(features) * features.row_entries
        return MergedColumns.of(features) if pays and features.table.is_cpu else None
    is_wide = features.width >= max(2 * len(features), _FEWEST_COLUMNS)
    return RowSpace.of(features) if is_wide and 0 < len(features) <= _MOST_ROWS else None


@dataclass(frozen=True)
class RowSpace:
    """If the Gram matrix XXᵀ is LLᵀ, the rows of L⁻¹X are such a basis, and X is L in it."""

    is_exact: ClassVar[bool] = False
    rows: Tensor
    factor: Tensor  # L, in float64
    features: Matrix

    @classmethod
    def of(cls, features: Matrix) -> "RowSpace | None":
        rows = features.take().float()
        gram = product(rows, rows).double()
        if not gram.isfinite().all():
            return None
        factor = cholesky(gram, torch.finfo(rows.dtype).eps / 16)
        return cls(rows, factor, Matrix(factor.float().contiguous()))

    def expand(self, weight: Tensor) -> Tensor:
        of_rows = torch.linalg.solve_triangular(self.factor, weight.to(self.factor), upper=False, left=False)
        return product(of_rows.float().contiguous(), self.rows.T).to(weight)

    def reduce(self, weight: Tensor) -> Tensor:
        scores = product(weight.to(self.rows), self.rows).double()
        return torch.linalg.solve_triangular(self.factor.T, scores, upper=True, left=False).to(weight)


@dataclass(frozen=True)
class MergedColumns:
    """Of sparse features. An empty column is dropped, and the columns that only one row has, such as its rare words,
    become one, which holds their length. Column j goes into column `places[j]`, times `factors[j]`."""

    is_exact: ClassVar[bool] = True
    places: Tensor
    factors: Tensor
    features: Matrix

    @classmethod
    def of(cls, features: Matrix) -> "MergedColumns | None":
        from scipy.sparse import csr_array

        features.check_finite()  # while a message can still name the user's column
        table = features.take()
        columns, values = table.col_indices().numpy(), upcast(table.values()).numpy()
        counts = np.bincount(columns, minlength=features.width)
        is_shared = counts > 1
        places, factors = np.where(is_shared, is_shared.cumsum() - 1, 0), is_shared.astype(np.float64)

        lone = np.flatnonzero((counts[columns] == 1) & (values != 0))
        rows = np.searchsorted(table.crow_indices().numpy(), lone, side="right") - 1
        _, firsts, owners = np.unique(rows, return_index=True, return_inverse=True)
        lengths = np.hypot.reduceat(np.abs(values[lone], dtype=np.float64), firsts)
        shared = int(is_shared.sum())
        places[columns[lone]], factors[columns[lone]] = shared + owners, values[lone] / lengths[owners]
        width = shared + len(lengths)
        if not 0 < width <= (1 - _LEAST_SAVING) * features.width:
            return None
        entries = (values * factors[columns]).astype(values.dtype), places[columns].astype(columns.dtype)
        merged = csr_array((*entries, table.crow_indices().numpy().copy()), shape=(len(features), width))
        merged.sum_duplicates()
        return cls(torch.from_numpy(places), torch.from_numpy(factors), Matrix.of(merged))

    def expand(self, weight: Tensor) -> Tensor:
        return weight.index_select(1, self.places.to(weight.device)).mul_(self.factors.to(weight))

    def reduce(self, weight: Tensor) -> Tensor:
        merged = weight.new_zeros(len(weight), self.features.width)
        return merged.index_add_(1, self.places.to(weight.device), weight * self.factors.to(weight))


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
