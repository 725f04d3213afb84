"""One yes-or-no model for each pair of classes."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any, Literal

import torch
from torch import Tensor

from manyheads._utils.devices import as_float64, can_read, float64_device
from manyheads._utils.matrix import upcast
from manyheads.errors import InputError
from manyheads.heads.fitted import Calibration
from manyheads.heads.linear import first_parameter
from manyheads.heads.multi_class import MultiClassHead
from manyheads.heads.predictor import Predictor, on_same_device
from manyheads.heads.scoring import read_scores
from manyheads.losses.rules import BinaryCrossEntropy
from manyheads.losses.targets import TargetReader
from manyheads.losses.tasks import PairTask, Task

MAX_CLASSES = 2_000
# Grouping rows by class costs about as much for each class as this many multiplications.
_COST_OF_A_GROUP = 2**21
_COUPLING_TABLES = 4  # of K × K numbers in float64, for each row
# A pair's probability is kept 1e-13 from 0 and 1, which leaves float64 the digits to resolve the least likely class.
_LARGEST_LOG_ODDS = 30.0
_SMALLEST_PROBABILITY = 1e-16


class OneVsOneHead(MultiClassHead):
    """K(K − 1)/2 logistic regressions in one matrix, for the pairs (0, 1), (0, 2), … (1, 2), ….

    For a pair a < b, a score above 0 is a vote for a, and any other a vote for b. The probabilities come from
    pairwise coupling.

    Args:
        in_features: D. Features have shape (..., D).
        num_classes: K, at most 2,000. Scores have shape (..., K(K − 1)/2), and probabilities (..., K).
        bias, device, dtype, options: As in `Head`.
        decision: "votes" predicts the class with the most votes, and "coupling" the most probable one.

    Examples:
        >>> head, features = mh.OneVsOneHead(16, 5), torch.randn(8, 16)
        >>> head(features).shape, head.predict_proba(features).shape
        (torch.Size([8, 10]), torch.Size([8, 5]))
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        decision: Literal["votes", "coupling"] = "votes",
        **options: Any,
    ) -> None:
        if decision not in ("votes", "coupling"):
            raise InputError(f"decision is {decision!r}; choose 'votes' or 'coupling'.")
        super().__init__(in_features, num_classes, bias, device, dtype, **options)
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
        num_classes = (1 + int(math.sqrt(1 + 8 * num_scores))) // 2
        if num_classes * (num_classes - 1) != 2 * num_scores:
            raise InputError(f"{num_scores} scores are not one for each pair; K classes need K(K − 1)/2.")
        return num_classes

    @property
    def pairs(self) -> Tensor:
        """(2, M): the first and the second class of each score.

        Examples:
            >>> mh.OneVsOneHead(16, 3).pairs.T.tolist()
            [[0, 1], [0, 2], [1, 2]]
        """
        device = first_parameter(self).device
        classes, scores = torch.arange(self.num_classes, device=device), torch.arange(self.out_features, device=device)
        starts = classes * (2 * self.num_classes - classes - 1) // 2
        first = torch.zeros_like(scores).scatter(0, starts[1:-1], 1).cumsum(0)
        return torch.stack([first, scores - starts[first] + first + 1])

    def votes(self, features: Tensor) -> Tensor:
        """(..., K) for features (..., D): how many of its K − 1 contests each class wins.

        Examples:
            >>> mh.OneVsOneHead(16, 5).votes(torch.randn(16)).sum()
            tensor(10)
        """
        calibration = self.predictor().calibration
        return read_scores(self, features, lambda scores: self._votes(scores, calibration))

    def read_target(self, target: Any, reader: TargetReader) -> Task:
        reader.refuse("pos_weight", "neither class of a pair is the positive one; use class_weight.")
        target, weight = reader.classes(target)
        if target.is_floating_point():
            raise InputError("one-vs-one needs each row's class to choose its pairs; give indices, not probabilities.")
        return PairTask(BinaryCrossEntropy(reader.smoothing()), target, weight, self.num_classes)

    def evidence(self, tempered: Tensor) -> Tensor:
        return couple(tempered, self.pairs, self.num_classes)

    def settings(self) -> dict[str, Any]:
        return {"decision": self.decision}

    def score_names(self, classes: Sequence[Any]) -> list[Any]:
        return [f"{first} vs {second}" for first, second in combinations(classes, 2)]

    def _by_class(self, table: Tensor) -> Tensor:
        (first, second), totals = self.pairs, table.new_zeros(self.num_classes, table.shape[1])
        return totals.index_add(0, first, table).index_add(0, second, -table) / (self.num_classes - 1)

    def _with_more_classes(self, rows: Tensor, count: int, gap: float) -> Tensor:
        """An old pair moves on by `count` places for each class before its first. An old class beats a new one."""
        old, first = self.num_classes, self.pairs[0]
        grown = rows.new_zeros(self.count_scores(old + count), *rows.shape[1:])
        grown[: len(rows) + old * count] = gap
        return grown.index_copy(0, torch.arange(len(rows), device=rows.device) + first * count, rows)

    def _pinned(self, scores: Tensor, pins: Tensor) -> Tensor:
        first, second = pins[self.pairs]
        return scores + on_same_device(scores, first - second)

    def _decision_scores(self, scores: Tensor, predictor: Predictor) -> Tensor:
        return self._votes(scores, predictor.calibration) if self.decision == "votes" else predictor.logits(scores)

    def _votes(self, scores: Tensor, calibration: Calibration) -> Tensor:
        (first, second), shift = self.pairs, calibration.prior_shift
        scores = scores if calibration.pins is None else self._pinned(scores, calibration.pins)
        threshold: Any = 0
        if shift is not None:  # Bayes' rule within each pair: new priors move its log-odds
            threshold = (shift[second] - shift[first]) * (
                1 if calibration.temperature is None else calibration.temperature
            )
        wins = (upcast(scores) > on_same_device(scores, threshold)).float()
        none = wins.new_zeros(*wins.shape[:-1], self.num_classes)
        won, lost = (none.scatter_add(-1, side.to(wins.device).expand_as(wins), wins) for side in (first, second))
        # Class k comes second in k pairs, and wins those that the first class does not.
        return (won - lost).long() + torch.arange(self.num_classes, device=scores.device)

    def _bytes_per_row(self) -> int:
        return _COUPLING_TABLES * self.num_classes**2 * torch.float64.itemsize

    def _takes_dense_route(self, features: Tensor) -> bool:
        """The dense route scores every pair, which pays only while that is less work than grouping the rows. To
        group them, CUDA would have to be waited for."""
        cheap = features.numel() * self.out_features <= _COST_OF_A_GROUP * self.num_classes
        return (cheap or not can_read(first_parameter(self))) and super()._takes_dense_route(features)


def couple(log_odds: Tensor, pairs: Tensor, num_classes: int) -> Tensor:
    """Log-probabilities (..., K) from the log-odds (..., M) that the first class of each pair beats the second.

    This is method 2 of Wu, Lin and Weng (2004).
    With r[a, b] = P(a | a or b), p minimises Σ (r[b, a]·p[a] − r[a, b]·p[b])² = 2·pᵀQp subject to Σ p = 1.
    At the minimum Qp is constant, so p is the solution of (Q + 11ᵀ)p = 1, normalised.
    """
    first, second = pairs = pairs.to(float64_device(log_odds.device))
    contests = torch.arange(pairs.shape[1], device=pairs.device)
    place = contests.new_zeros(num_classes**2)
    place = place.scatter(0, first * num_classes + second, 1 + contests)
    place = place.scatter(0, second * num_classes + first, 1 + pairs.shape[1] + contests)

    bounded = as_float64(log_odds).clamp(-_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS)
    odds = bounded.exp()
    loses = 1 / (1 + odds)
    chances = torch.cat([torch.zeros_like(odds[..., :1]), odds * loses, loses], -1)
    beats = chances.gather(-1, place.expand(*odds.shape[:-1], -1)).unflatten(-1, (num_classes, num_classes))
    identity = torch.eye(num_classes, dtype=beats.dtype, device=beats.device)
    system = torch.addcmul(1 - beats * beats.mT, identity, beats.square().sum(-2, keepdim=True))

    solution = _solve_for_ones(system, identity)
    probs = solution / solution.sum(-1, keepdim=True)
    return probs.clamp(min=_SMALLEST_PROBABILITY).log().to(log_odds.dtype).to(log_odds.device)


def _solve_for_ones(system: Tensor, identity: Tensor) -> Tensor:
    ones = torch.ones_like(system[..., :1])
    if not torch.onnx.is_in_onnx_export():
        factor = torch.linalg.cholesky_ex(system).L
        halfway = torch.linalg.solve_triangular(factor, ones, upper=False)
        return torch.linalg.solve_triangular(factor.mT, halfway, upper=True)[..., 0]
    # ONNX has no linear solver. The system is positive definite, so Gauss-Jordan elimination needs no pivoting.
    table = torch.cat([system, ones], -1)
    for row in range(len(identity)):
        pivot = table[..., row : row + 1, :] / table[..., row : row + 1, row : row + 1]
        table = table - (table[..., row : row + 1] - identity[:, row : row + 1]) * pivot
    return table[..., -1]
