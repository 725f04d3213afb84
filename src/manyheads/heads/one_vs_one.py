"""One yes-or-no model for each pair of classes."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from manyheads.errors import InputError
from manyheads.heads.coupling import couple
from manyheads.heads.multi_class import MultiClassHead
from manyheads.losses.rules import BinaryCrossEntropy
from manyheads.losses.targets import TargetReader
from manyheads.losses.tasks import PairTask, Task
from manyheads.memory import widened

MAX_CLASSES = 2_000
# Grouping rows by class costs about as much for each class as this many multiplications.
_COST_OF_A_GROUP = 2**21


class OneVsOneHead(MultiClassHead):
    """K(K − 1)/2 logistic regressions in one matrix, for the pairs (0, 1), (0, 2), … (1, 2), ….

    For a pair a < b, a score above 0 is a vote for a, and any other a vote for b. The prediction is the class with
    the most votes or, with `decision="coupling"`, the most probable one.
    """

    def __init__(self, *args: Any, decision: Literal["votes", "coupling"] = "votes", **kwargs: Any) -> None:
        if decision not in ("votes", "coupling"):
            raise InputError(f"decision is {decision!r}; choose 'votes' or 'coupling'.")
        super().__init__(*args, **kwargs)
        self.decision = decision

    @staticmethod
    def count_scores(num_classes: int) -> int:
        pairs = math.comb(num_classes, 2)
        if num_classes > MAX_CLASSES:
            raise InputError(
                f"one-vs-one on {num_classes:,} classes needs {pairs:,} pairs; the limit is {MAX_CLASSES:,} classes. "
                "Use softmax or one-vs-rest."
            )
        return pairs

    @staticmethod
    def count_classes(num_scores: int) -> int:
        num_classes = (1 + math.isqrt(1 + 8 * num_scores)) // 2
        if math.comb(num_classes, 2) != num_scores:
            raise InputError(f"{num_scores} scores are not one for each pair; K classes need K(K − 1)/2.")
        return num_classes

    @property
    def pairs(self) -> Tensor:
        """(2, M): the first and the second class of each score."""
        classes = torch.arange(self.num_classes, device=self.weight.device)
        starts = classes * (2 * self.num_classes - classes - 1) // 2
        scores = torch.arange(self.num_scores, device=self.weight.device)
        first = torch.zeros_like(scores).scatter(0, starts[1:-1], 1).cumsum(0)
        return torch.stack([first, scores - starts[first] + first + 1])

    def votes(self, features: Tensor) -> Tensor:
        """(..., K): how many of its K − 1 contests each class wins."""
        return self.read(features, self._votes)

    def read_target(self, target: Any, reader: TargetReader) -> Task:
        reader.refuse("pos_weight", "neither class of a pair is the positive one; use class_weight.")
        target, weight = reader.classes(target)
        if target.is_floating_point():
            raise InputError("one-vs-one needs each row's class to choose its pairs; give indices, not probabilities.")
        return PairTask(BinaryCrossEntropy(reader.smoothing()), target, weight, self.num_classes)

    def evidence(self, tempered: Tensor) -> Tensor:
        return couple(tempered, self.pairs, self.num_classes)

    def preference(self, scores: Tensor) -> Tensor:
        return self._votes(scores) if self.decision == "votes" else super().preference(scores)

    def templates(self) -> Tensor:
        (first, second), weight = self.pairs, self.weight.detach()
        totals = weight.new_zeros(self.num_classes, self.in_features)
        return totals.index_add(0, first, weight).index_add(0, second, -weight) / (self.num_classes - 1)

    def settings(self) -> dict[str, Any]:
        return {"decision": self.decision}

    @property
    def reading_bytes(self) -> int:
        return 4 * 8 * self.num_classes**2  # coupling holds a few K × K tables of float64

    def _votes(self, scores: Tensor) -> Tensor:
        first, second = self.pairs
        # Bayes' rule within each pair: new priors move its log-odds.
        bar = self.temperature * (self.prior_shift[second] - self.prior_shift[first])
        wins = (widened(scores) > bar).float()
        none = wins.new_zeros(*wins.shape[:-1], self.num_classes)
        won, lost = (none.scatter_add(-1, side.expand_as(wins), wins) for side in (first, second))
        # Class k comes second in k pairs, and wins those that the first class does not.
        return (won - lost).long() + torch.arange(self.num_classes, device=scores.device)

    def _takes_plain_route(self, rows: int) -> bool:
        """The plain route scores every pair, which pays only while that is less work than grouping the rows."""
        cheap = rows * self.num_scores * self.in_features <= _COST_OF_A_GROUP * self.num_classes
        return (cheap or torch.compiler.is_compiling()) and super()._takes_plain_route(rows)
