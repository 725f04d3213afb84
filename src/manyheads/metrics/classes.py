"""The figures of a head that picks one class."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from manyheads.heads.predictor import Predictor
from manyheads.heads.scored import LARGEST_LOG_LOSS
from manyheads.metrics.ranking import ThresholdCurve
from manyheads.metrics.sums import (
    Evaluation,
    HeadMetrics,
    Outcomes,
    Term,
    as_counts,
    f1_figures,
    largest,
    mean_ratio,
    row_weights,
    thinned,
)

LARGEST_MATRIX = 1_000  # classes; above it there is no AUC, and the most confused pairs stand in for the matrix
_MOST_PAIRS, _TOP, _MOST_BLOCKS = 20, 5, 64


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
        # A soft target has its own log loss. For the other figures, its likeliest class counts.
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
            **f1_figures(true_positives, predictions, support, skips_the_absent=True),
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
