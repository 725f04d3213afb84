"""The objective of a fit: the weighted mean of the row losses, plus l2/2 × the sum of squared weights.

A point is one tensor (M, D + 1), the weights with the bias as a last column. Scores that must be fitted together
form a group: all of a softmax, or each score of a bank by itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from manyheads.errors import InputError
from manyheads.heads.base import PINNED_SCORE, Head
from manyheads.losses.tasks import Block, Task, add_rows
from manyheads.matrix import Matrix, Rows, take_rows
from manyheads.memory import rows_within
from manyheads.ranks import Ranks
from manyheads.solver.reader import FeatureBlock, Reader

# Below this many multiplications in a pass, float64 costs no time that anyone would notice.
_SMALL_PROBLEM = 2**23
_CPU_SCORE_BYTES = 2**22
_CPU_FEATURE_BYTES = 3 * 2**22


class LoadedBlock(NamedTuple):
    rows: Rows
    touched: Rows
    features: FeatureBlock
    wanted: Tensor
    weight: Tensor | None  # (n, 1), or None where all rows weigh the same


Observer = Callable[[LoadedBlock, Tensor], None]


@dataclass
class Point:
    at: Tensor  # (M, D + 1)
    value: Tensor  # (groups,), float64
    gradient: Tensor  # (M, D + 1)


class Objective:
    def __init__(self, head: Head, features: Matrix, task: Task, ranks: Ranks, budget: int) -> None:
        self.device, self.ranks, self.budget = head.weight.device, ranks, budget
        self.num_scores, self.width, self.has_bias = head.num_scores, head.in_features, head.bias is not None
        self.groups = 1 if task.rule.coupled else head.num_scores
        self.l2, self.passes = 0.0, 0

        self.rows = int(ranks.total(task.weight.count_nonzero(), self.device))
        if self.rows == 0:
            raise InputError("there are no rows to fit: none were given, or all are ignored or have weight 0.")
        # Weights of mean 1 keep the residuals well inside float32's range.
        mean_weight = ranks.total(task.weight.double().sum(), self.device) / self.rows
        self.task = task.reweighted(task.weight.double() / mean_weight)
        self.entries = ranks.total(features.row_entries * len(features), self.device)

        self.small = max(self.entries * task.width, 64 * self.num_scores * self.width) < _SMALL_PROBLEM
        precise = self.small or features.table.dtype == torch.float64
        self.reader = Reader(features, self.device, torch.float64 if precise else torch.float32)
        self.reader.measure(self.task, ranks, self.has_bias, budget)
        if ranks.total(self.dtype == torch.float64, self.device):
            self.reader.dtype = torch.float64
        self.rough = False
        self._plan_blocks()
        self._pin_scores()

    @property
    def dtype(self) -> torch.dtype:
        return self.reader.dtype

    def allow_tensor_cores(self) -> None:
        self.rough = self.device.type == "cuda" and self.dtype == torch.float32

    def sharpen(self) -> bool:
        """Move up one precision, from TF32 to float32 to float64. False if there is none left."""
        if self.rough:
            self.rough = False
        elif self.dtype == torch.float32:
            self.reader.dtype = torch.float64
            self._plan_blocks()
        else:
            return False
        return True

    def start(self) -> Tensor:
        """The best point that has no weights."""
        at = torch.zeros(self.num_scores, self.width + 1, dtype=self.dtype, device=self.device)
        at[:, -1] = self._first_bias
        return at

    def start_from(self, weight: Tensor, bias: Tensor) -> Tensor:
        """The point nearest to another fit's solution. A score that was pinned there starts afresh."""
        bias = bias if self.reader.shift is None else bias + weight.double() @ self.reader.shift
        change = torch.cat([weight, bias[:, None]], 1).to(self.dtype) - self.start()
        return self.start() + self.confined(change * weight.any(1, keepdim=True))

    def evaluate(self, at: Tensor, observe: Observer | None = None) -> Point:
        """The value and gradient, in one pass over the rows. `observe` is shown each block on the way."""
        self.passes += 1
        losses = torch.zeros(self.groups, dtype=torch.float64, device=self.device)
        gradient = torch.zeros_like(at)
        with matmul_precision("tf32" if self.rough else "ieee"):
            for block in self._kept or map(self._load, self._blocks):
                own = take_rows(at, block.touched)
                scores = block.features.times(own[:, :-1], own[:, -1].contiguous())
                if observe:
                    observe(block, scores)
                terms, residuals = self.task.rule.differentiate(scores, block.wanted, block.weight), scores
                add_rows(losses, block.touched, (terms if block.weight is None else terms.mul_(block.weight)).sum(0))
                sums = torch.cat([block.features.summed_by(residuals), residuals.sum(0)[:, None]], 1)
                add_rows(gradient, block.touched, sums)
        self.ranks.sum(losses, gradient)
        weights = at[:, :-1]
        gradient.div_(self.rows)[:, :-1].add_(weights, alpha=self.l2)
        penalty = torch.linalg.vecdot(weights, weights).double().view(self.groups, -1).sum(1)
        return Point(at, losses / self.rows + self.l2 / 2 * penalty, gradient)

    def confined(self, change: Tensor) -> Tensor:
        """A gradient or a step, projected onto the directions in which the optimum lies."""
        if self.task.rule.coupled:
            # Adding one vector to every class changes no probability, so the optimum's classes sum to 0.
            change = change - self.free.to(change.dtype) @ change / max(1, self.num_scores - len(self.pinned))
        if len(self.pinned):
            change = change.index_fill(0, self.pinned, 0)
        return change if self.has_bias else functional.pad(change[:, :-1], (0, 1))

    def separated(self, point: Point) -> Tensor:
        """(groups,): where the loss is so low that every row is on the right side, so more weight is always better."""
        return (point.value * self.rows < 0.5 * self._least_mass) & (self._free_groups & (self.l2 == 0))

    def solution(self, at: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias for the features as they were given."""
        weight, bias = at[:, :-1].clone(), at[:, -1].double()
        if self.reader.shift is not None:
            bias = bias - weight.double() @ self.reader.shift
        return weight, bias

    def _plan_blocks(self) -> None:
        features, size = self.reader.features, self.dtype.itemsize
        score_bytes, feature_bytes = self.task.width * size, features.row_entries * size
        most = min(rows_within(self.budget // 32, score_bytes), rows_within(self.budget // 16, feature_bytes))
        if self.device.type == "cpu":
            # A block is read twice, so it should stay in the cache. But each adds to the whole gradient, and that
            # must not outweigh its products.
            cached = min(rows_within(_CPU_SCORE_BYTES, score_bytes), rows_within(_CPU_FEATURE_BYTES, feature_bytes))
            most = min(most, max(cached, 512 * self.width // features.row_entries))
        self._blocks = self.task.blocks(most)
        self._weight = None if (self.task.weight == 1).all() else self.task.weight.to(self.dtype)[:, None]
        # Blocks are costly to gather or, if sparse, to transpose. Small data is therefore loaded once.
        loaded = len(features) * (score_bytes + feature_bytes * (6 if features.sparse else 1))
        loaded += 8 * self.width * len(self._blocks) * features.sparse
        self._kept = (
            [self._load(block, fleeting=False) for block in self._blocks] if loaded <= self.budget // 16 else []
        )

    def _load(self, block: Block, fleeting: bool = True) -> LoadedBlock:
        weight = None if self._weight is None else take_rows(self._weight, block.rows)
        return LoadedBlock(*block, self.reader.read(block.rows, fleeting), self.task.wanted(block.rows), weight)

    def _pin_scores(self) -> None:
        """Find the scores that every row pulls one way. They have no finite best bias, and are left out of the fit."""
        high, low = torch.zeros(2, self.num_scores, dtype=torch.float64, device=self.device)
        for rows, touched in self._blocks:
            masses = self.task.rule.masses(self.task.wanted(rows), self.task.weight[rows], self.task.width)
            add_rows(high, touched, masses[0].nan_to_num())
            add_rows(low, touched, masses[1])
        self.ranks.sum(high, low)
        pinned = ((high == 0) | (low == 0)) & self.has_bias
        bias = (high.log() - low.log()).masked_fill(pinned, 0)
        if self.task.rule.coupled:
            bias -= bias.sum() / (~pinned).sum().clamp(min=1)
        bias = torch.where(pinned, PINNED_SCORE * (high - low).sign(), bias)
        self._first_bias = bias if self.has_bias else torch.zeros_like(bias)
        self.pinned, self.free = pinned.nonzero()[:, 0], ~pinned
        self._free_groups = (~pinned & (high + low > 0)).view(self.groups, -1).sum(1) > int(self.task.rule.coupled)
        lightest = self.task.weight.masked_fill(self.task.weight == 0, torch.inf).min() if len(self.task) else torch.inf
        self._least_mass = 1 / self.ranks.total(1 / lightest, self.device)


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Of float32 products on a GPU."""
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = precision
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
