"""The figures of a multi-label head."""

from collections.abc import Iterator

import torch
from torch import Tensor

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
    row_weights,
    thinned,
)

MOST_CURVES = 30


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
            **f1_figures(true_positives, predictions, support, skips_the_absent=False),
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
