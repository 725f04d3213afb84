"""The metrics of a head that picks one class, and of a multi-label head."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from manyheads._utils.devices import float64_device
from manyheads._utils.matrix import Matrix, as_dense
from manyheads.heads import Head, OneVsRestHead
from manyheads.heads.linear import first_parameter
from manyheads.heads.predictor import Predictor
from manyheads.heads.scored import LARGEST_LOG_LOSS, Scored
from manyheads.heads.scoring import Scoring
from manyheads.metrics.ranking import ThresholdCurve
from manyheads.metrics.sums import (
    Evaluation,
    HeadMetrics,
    Outcomes,
    Term,
    as_counts,
    f1_metrics,
    largest,
    mean_ratio,
    row_weights,
    thinned,
)

LARGEST_MATRIX = 1_000  # classes; above it there is no AUC, and the most confused pairs stand in for the matrix
_MOST_PAIRS, _TOP, _MOST_BLOCKS = 20, 5, 64
MOST_CURVES = 30
_STEPS, MOST_POINTS = 500, 600


class ClassMetrics(HeadMetrics):
    """A target past the head's classes is one that it does not know, and has given the probability 0. Of two classes,
    `positive` is by default the one with fewer rows."""

    # For each cell of the confusion matrix that has rows: its index, their weight, and the sums by weight of
    # whether the class is among the likeliest, whether it is in the prediction set, and the size of that set.
    cells: list[Tensor]

    def __init__(self, num_classes: int, is_shared: bool = False, positive: int | None = None) -> None:
        self._sampled_classes = num_classes if num_classes <= LARGEST_MATRIX else 0
        super().__init__(num_classes, is_shared, self._sampled_classes)
        self.add_state("cells", [], dist_reduce_fx="cat")
        self._positive = positive

    def update(
        self,
        predictor: Predictor,
        scores: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> None:
        # A soft target has its own log loss. For the other metrics, its likeliest class counts.
        soft, weight = target if target.is_floating_point() else None, row_weights(scores, weight)
        target = target.long() if soft is None else soft.argmax(-1)
        is_known, column = target < self.num_classes, target.clamp(max=self.num_classes - 1)[:, None]
        log_probs, predicted = predictor.log_probabilities(scores), predictor.decide(scores)
        of_target = log_probs.gather(1, column)[:, 0].where(is_known, -torch.inf)
        losses = -(of_target if soft is None else (soft * log_probs).sum(1))
        is_in_top = (log_probs >= of_target[:, None]).sum(1) <= _TOP
        probs = log_probs.exp_()
        confidence, is_right = probs.gather(1, predicted[:, None])[:, 0], predicted == target
        details = torch.column_stack(
            [target, predicted, predictor.log_odds(scores) if self._sampled_classes else probs[:, :0]]
        )
        if self.num_classes == 2:
            self._bin(probs[:, 1], target == 1, weight)
        else:
            self._bin(confidence, is_right, weight)
        brier = (probs.square_().sum(1) - 2 * of_target.exp() + 1) / (2 if self.num_classes == 2 else 1)
        outcomes = Outcomes(weight, is_right, confidence, losses.clamp(max=LARGEST_LOG_LOSS), details)
        self._add(
            predictor, outcomes, brier, [target, predicted, confidence], (target == 1) & (self.num_classes == 2), groups
        )

        covered = size = torch.full_like(weight, torch.nan)
        if predictor.has_sets:
            sets = predictor.sets(scores)
            covered, size = sets.gather(1, column)[:, 0] & is_known, sets.sum(1)
        sums = [weight, *(weight * part for part in (is_in_top, covered, size))]
        self.cells.append(_merged(torch.stack([(target * self.num_classes + predicted).double(), *sums], 1)))
        if len(self.cells) > _MOST_BLOCKS:
            self.cells = [_merged(torch.cat(self.cells))]

    def compute(self) -> Evaluation:
        index, weight, in_top, covered, size = _merged(dim_zero_cat(self.cells)).cpu().T.contiguous()
        target, predicted = index.long() // self.num_classes, index.long() % self.num_classes
        true_positives, predictions, support = self._totals(target, predicted, weight)
        evaluation = self._evaluation(sample := self._sampled())
        figures, shares = evaluation.figures, support / support.sum()
        figures |= {
            "balanced_accuracy": float(mean_ratio(true_positives, support)),
            **f1_metrics(true_positives, predictions, support, skips_the_absent=True),
            "baseline": {"accuracy": float(shares.max()), "log_loss": float(torch.special.entr(shares).sum())},
            **_confusion(target, predicted, weight, len(support)),
        }
        if self.num_classes == 2:
            self._add_the_positive_class(evaluation, sample)
        elif areas := [float(cuts.roc_auc()) for cuts in self._cuts_of_each_class(sample) if cuts.has_both_outcomes]:
            figures["macro_auc"] = sum(areas) / len(areas)
        if self.num_classes > _TOP:
            figures["top_5_accuracy"] = float(in_top.sum() / weight.sum())
        if not covered.isnan().any():
            figures["coverage"] = float(covered.sum() / weight.sum())
            figures["mean_set_size"] = float(size.sum() / weight.sum())
            covered_by_class = covered.new_zeros(len(support)).index_add_(0, target, covered)
            by_class = zip(covered_by_class.tolist(), support.tolist(), strict=True)
            figures["per_class"]["coverage"] = [part / whole if whole else None for part, whole in by_class]
        return evaluation

    def _terms(self, sample: Outcomes) -> Iterator[Term]:
        yield from super()._terms(sample)
        target, predicted = sample.details[:, :2].long().T
        true_positives, predictions, support = self._totals(target, predicted, sample.weight)
        yield Term("balanced_accuracy", mean_ratio(true_positives, support), len(target))
        true_positives, predictions, support = self._totals(target, predicted, sample.weight)
        yield Term("macro_f1", mean_ratio(2 * true_positives, predictions + support), len(target))
        if self.num_classes == 2 and self._cuts(sample, positive := self._positive_index()).has_both_outcomes:
            rows = int(min((target == positive).sum(), (target != positive).sum()))
            yield Term("roc_auc", self._cuts(sample, positive).roc_auc(), rows)
            yield Term("average_precision", self._cuts(sample, positive).average_precision(), rows)

    def _totals(self, target: Tensor, predicted: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weight of each class's true positives, predictions and rows."""
        none = weight.new_zeros(max(self.num_classes, int(target.max()) + 1))
        true_positives = none.index_add(0, target, weight * (target == predicted))
        return true_positives, none.index_add(0, predicted, weight), none.index_add(0, target, weight)

    def _add_the_positive_class(self, evaluation: Evaluation, sample: Outcomes) -> None:
        figures, positive = evaluation.figures, self._positive_index()
        if positive == 0:  # the bins are those of class 1
            bins = {name: values[::-1] for name, values in figures["reliability"].items()}
            figures["reliability"] = bins | {
                name: [1 - one for one in bins[name]] for name in ("confidence", "frequency")
            }
        figures |= {name: figures["per_class"][name][positive] for name in ("precision", "recall")}
        if (cuts := self._cuts(sample, positive)).has_both_outcomes:
            figures |= {"roc_auc": float(cuts.roc_auc()), "average_precision": float(cuts.average_precision())}
            evaluation.curves = {positive: thinned(cuts.recall, cuts.precision)}
            evaluation.roc_curve = thinned(*cuts.roc_curve())

    def _positive_index(self) -> int:
        first, second = self.strata
        return int(second <= first) if self._positive is None else self._positive

    def _cuts_of_each_class(self, sample: Outcomes) -> Iterator[ThresholdCurve]:
        return (self._cuts(sample, index) for index in range(self._sampled_classes))

    @staticmethod
    def _cuts(sample: Outcomes, index: int) -> ThresholdCurve:
        return ThresholdCurve.of(sample.details[:, 2 + index], sample.details[:, 0] == index, sample.weight)


def _merged(cells: Tensor) -> Tensor:
    """With one row for each index."""
    indices, places = cells[:, 0].unique(return_inverse=True)
    sums = cells.new_zeros(len(indices), cells.shape[1] - 1).index_add_(0, places, cells[:, 1:])
    return torch.column_stack([indices, sums])


def _confusion(target: Tensor, predicted: Tensor, weight: Tensor, classes: int) -> dict[str, Any]:
    wrong = (target != predicted).nonzero()[:, 0]
    most = wrong[largest(weight[wrong], _MOST_PAIRS)]
    pairs = zip(target[most].tolist(), predicted[most].tolist(), as_counts(weight[most]), strict=True)
    figures: dict[str, Any] = {
        "most_confused": [{"true": true, "predicted": taken_for, "count": count} for true, taken_for, count in pairs]
    }
    if classes <= LARGEST_MATRIX:
        figures["confusion_matrix"] = as_counts(
            weight.new_zeros(classes, classes).index_put_((target, predicted), weight)
        )
    return figures


class LabelMetrics(HeadMetrics):
    """A row is right if all its labels are. The sample holds its K log-odds, and K cells of the `matrices`."""

    matrices: Tensor  # (K, 2, 2): true 0 and 1 in rows, predicted in columns

    def __init__(self, num_classes: int, is_shared: bool = False, positive: int | None = None) -> None:
        super().__init__(num_classes, is_shared, num_classes)
        self.add_state("matrices", torch.zeros(num_classes, 2, 2, dtype=torch.float64), dist_reduce_fx="sum")

    def update(
        self,
        predictor: Predictor,
        scores: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> None:
        """A negative target is unknown, and counts for nothing."""
        target, weight = target.float(), row_weights(scores, weight)
        known, actual = target >= 0, (target > 0.5).long().masked_fill(target < 0, -1)
        probs, predicted = predictor.probabilities(scores), predictor.decide(scores)
        cells, entry_weights = 2 * actual + predicted, weight[:, None].expand_as(known)[known]
        starts = 4 * torch.arange(self.num_classes, device=scores.device)
        self.matrices.view(-1).index_add_(0, (starts + cells)[known], entry_weights)
        self._bin(probs[known], actual[known], entry_weights)

        wrong, error = (predicted != actual) & known, (probs - target).abs().masked_fill(~known, 0)
        worst = error.masked_fill(~wrong, -1).max(1)
        answer = predicted.gather(1, worst.indices[:, None])[:, 0]
        log_losses = predictor.log_losses(scores, target).clamp(max=LARGEST_LOG_LOSS).sum(1)
        details = torch.cat([predictor.log_odds(scores), cells], 1)
        outcomes = Outcomes(weight, ~wrong.any(1), predictor.confidence(scores), log_losses, details)
        self._add(
            predictor,
            outcomes,
            error.square().sum(1),
            [worst.indices, answer, worst.values],
            torch.zeros_like(answer),
            groups,
        )

    def compute(self) -> Evaluation:
        matrices, evaluation = self.matrices.cpu(), self._evaluation(sample := self._sampled())
        true_positives, predictions, support = matrices[:, 1, 1], matrices[:, :, 1].sum(1), matrices[:, 1].sum(1)
        commonest, precisions = largest(support, MOST_CURVES).tolist(), {}
        for index in self._present(sample):
            precisions[index] = float((cuts := self._cuts(sample, index)).average_precision())
            if index in commonest:
                evaluation.curves[index] = thinned(cuts.recall, cuts.precision)
        shares = matrices.sum(2) / matrices.sum((1, 2))[:, None]
        evaluation.figures |= {
            "balanced_accuracy": float((matrices.diagonal(dim1=1, dim2=2) / matrices.sum(2)).nanmean(1).nanmean()),
            "micro_f1": float((2 * true_positives.sum() / (predictions + support).sum()).nan_to_num(0)),
            "mean_average_precision": sum(precisions.values()) / max(1, len(precisions)),
            **f1_metrics(true_positives, predictions, support, skips_the_absent=False),
            "baseline": {"log_loss": float(torch.special.entr(shares).nansum())},
            "confusion_matrix": as_counts(matrices),
        }
        evaluation.figures["per_class"]["average_precision"] = list(map(precisions.get, range(self.num_classes)))
        return evaluation

    def _terms(self, sample: Outcomes) -> Iterator[Term]:
        yield from super()._terms(sample)
        cells, weight, rows = sample.details[:, self.num_classes :], sample.weight, len(sample.weight)
        # F1 is twice the true positives, over the labels that are true plus those that are predicted.
        found, named = 2 * (cells == 3).char(), (cells > 0).char() + (cells == 3).char()
        if named.any():
            yield Term("micro_f1", (weight @ found.sum(1).double()) / (weight @ named.sum(1).double()), rows)
        for index in named.any(0).nonzero()[:, 0]:
            f1 = (weight @ found[:, index].double()) / (weight @ named[:, index].double())
            yield Term("macro_f1", f1 / self.num_classes, rows)
        for label in (present := self._present(sample)):
            yield Term("mean_average_precision", self._cuts(sample, label).average_precision() / len(present), rows)

    def _present(self, sample: Outcomes) -> list[int]:
        return (sample.details[:, self.num_classes :] >= 2).any(0).nonzero()[:, 0].tolist()

    def _cuts(self, sample: Outcomes, label: int) -> ThresholdCurve:
        probs, cells = sample.details[:, label], sample.details[:, self.num_classes + label]
        known = cells >= 0
        return ThresholdCurve.of(probs[known], cells[known] >= 2, sample.weight[known])


def metrics_for(head: Head, is_shared: bool = False, positive: int | None = None) -> HeadMetrics:
    metrics = (LabelMetrics if head.multilabel else ClassMetrics)(head.num_classes, is_shared, positive)
    return metrics.to(float64_device(first_parameter(head).device))


def with_intervals(metrics: HeadMetrics) -> Evaluation:
    evaluation = metrics.compute()
    evaluation.figures["intervals"] = metrics.intervals(evaluation.figures)
    return evaluation


def measure(head: Head, scored: Scored, weight: Tensor | None, positive: int | None) -> Evaluation:
    """Under the head's present calibration. `weight` is of all rows of the split; class weights have no part in it."""
    predictor, metrics, blocks = head.predictor(), metrics_for(head, positive=positive), []
    for block in scored:
        blocks.append(block.rows.cpu())
        metrics.update(predictor, block.scores, block.target, None if weight is None else weight[blocks[-1]])
    evaluation, rows = with_intervals(metrics), torch.cat(blocks)
    evaluation.mistakes = [(int(rows[place]), *mistake) for place, *mistake in evaluation.mistakes]
    return evaluation


@dataclass(frozen=True)
class Plane:
    """The grid lies around some rows. Its tables are (rows, columns, ...)."""

    names: list[str] | None  # of the two features, if they are a table's columns
    x: np.ndarray
    y: np.ndarray
    points: np.ndarray  # (n, 2), a sample of the rows
    target: np.ndarray | None
    decided: np.ndarray
    margins: np.ndarray | None  # for each class or label that has a border of its own: 0 on that border

    @classmethod
    def of(cls, scoring: Scoring, target: Tensor | None, names: list[str] | None) -> "Plane":
        """`target` has a class index or the labels of each of the scoring's rows."""
        head, predictor, features = scoring.head, scoring.head.predictor(), scoring.features
        shown = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))[:MOST_POINTS]
        points = as_dense(features.take(shown)).cpu().double().numpy()
        low, high = points.min(0), points.max(0)
        margin = np.where(high > low, 0.1 * (high - low), 1)
        x, y = np.linspace(low - margin, high + margin, _STEPS).T
        grid = replace(scoring, features=Matrix.of(np.stack(np.meshgrid(x, y), -1)))

        def on_grid(values: Tensor) -> np.ndarray:
            return values.unflatten(0, (_STEPS, _STEPS)).cpu().numpy()

        margins = None
        if head.multilabel:
            margins = on_grid(grid.read(predictor.probabilities) - predictor.calibration.thresholds)
        elif isinstance(head, OneVsRestHead):
            margins = on_grid(grid.read(Tensor.float))
        own = None if target is None else target.cpu()[shown].numpy()
        return cls(names, x, y, points, own, on_grid(grid.read(predictor.decide)), margins)

    @property
    def positives(self) -> np.ndarray | None:
        """How many yes-or-no models say yes, where the prediction may overrule them."""
        return None if self.margins is None or self.decided.ndim == 3 else (self.margins > 0).sum(-1)

    def shares(self) -> dict[str, float]:
        """The shares of the plane in which no yes-or-no model says yes, and in which several do."""
        if (positives := self.positives) is None:
            return {}
        return {"no_yes": float((positives == 0).mean()), "several_yes": float((positives > 1).mean())}
