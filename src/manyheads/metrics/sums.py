"""What the metrics of classes and of labels share. Both take a head's predictor and its raw scores, because
torchmetrics would otherwise guess, batch by batch, whether it was given logits. A row counts by its weight.

Their memory is bounded. Most metrics are sums. Those that rank the rows, and the intervals, come from a random sample,
which holds all rows unless they are very many.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from manyheads._utils.folds import group_sums
from manyheads.heads.predictor import Predictor
from manyheads.metrics.ranking import ThresholdCurve, loss_interval, share_interval, widening

BINS = 10
MOST_MISTAKES = 24
MOST_SAMPLED_ROWS, MOST_SAMPLED_PROBABILITIES = 2**20, 2**24
_SEED = 982_451_653  # of the sample. Under a common one, its keys would follow rows that were drawn with the same.
_CURVE_LEVELS = 200
_MOST_GROUPS = 2**24  # which float32 tells apart
_RANKED = ("roc_auc", "average_precision", "mean_average_precision")  # which rest on the sample alone
_SUMS = ("rows", "weight", "accuracy", "log_loss", "brier", "answered", "answered_accuracy")


@dataclass
class Evaluation:
    figures: dict[str, Any]  # plain JSON
    # The most confident first: (row, true, predicted, confidence), and for labels (row, label, predicted, confidence).
    mistakes: list[tuple[Any, ...]]
    # Each is (2, n): the share of rows that are answered, from the surest on, and the accuracy of those answers;
    answered_curve: Tensor
    # of the positive class or the commonest labels, recall and precision;
    curves: dict[int, Tensor] = field(default_factory=dict)
    # and of the positive class, the false and the true positive rate.
    roc_curve: Tensor | None = None


class Outcomes(NamedTuple):
    """How each row was answered."""

    weight: Tensor
    is_right: Tensor
    confidence: Tensor
    log_loss: Tensor
    details: Tensor  # (n, ...): whatever else a subclass wants in the sample


class Term(NamedTuple):
    """A metric is the sum of its terms. If it is a share of 0 or 1, its interval rests on so many `rows`."""

    metric: str
    value: Tensor
    rows: int


class HeadMetrics(Metric):
    full_state_update = False
    sums: Tensor
    bins: Tensor  # (3, BINS): the weight of the probabilities in each, their sum, and the weight that came true
    sample: list[Tensor]  # for each row: its stratum, a random key, its group and its outcomes
    strata: Tensor  # (2,): their rows. Each is sampled alone, so that a rare class keeps all of its own.
    mistakes: list[Tensor]  # rows of the numbers that `Evaluation` lists

    def __init__(self, num_classes: int, is_shared: bool, sampled_classes: int) -> None:
        super().__init__(compute_with_cache=False, sync_on_compute=is_shared)
        self.num_classes = num_classes
        self.add_state("sums", torch.zeros(len(_SUMS), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("bins", torch.zeros(3, BINS, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("sample", [], dist_reduce_fx="cat")
        self.add_state("mistakes", [], dist_reduce_fx="cat")
        self.add_state("strata", torch.zeros(2, dtype=torch.int64), dist_reduce_fx="sum")
        self._capacity = max(1, min(MOST_SAMPLED_ROWS, MOST_SAMPLED_PROBABILITIES // max(1, sampled_classes)))
        self._generator, self._new_rows = torch.Generator().manual_seed(_SEED), 0

    def worst_mistakes(self) -> list[tuple[Any, ...]]:
        """So far. Rows are counted in the order in which they came."""
        worst = _most_confident(dim_zero_cat(self.mistakes))
        return as_rows(*worst[:, :3].long().T, worst[:, 3])

    def intervals(self, figures: dict[str, Any]) -> dict[str, list[float]]:
        """At 95%, by the infinitesimal jackknife: a metric's variance is the sum of each group's squared influence
        on it. A row's influence is the metric's derivative in the logarithm of the row's weight."""
        influences: dict[str, Tensor] = {}
        fewest: dict[str, int] = {}
        with torch.inference_mode(False), torch.enable_grad():
            sample = Outcomes._make(part.clone() for part in self._sampled())
            weight = sample.weight.requires_grad_()
            for name, value, rows in self._terms(sample):
                (slope,) = torch.autograd.grad(value, weight)
                influences[name], fewest[name] = influences.get(name, 0) + slope * weight.detach(), rows
        kept = self._within_capacity().cpu()
        unsampled, groups = 1 - self._sampled_shares(kept), kept[:, 2].unique(return_inverse=True)[1]
        count = int(groups.max()) + 1
        variances = {}
        for name, influence in influences.items():
            of_sampling = 0 if name in _RANKED else influence.square() @ unsampled  # which a sum over all rows lacks
            variance = max(0.0, float(group_sums(influence, groups).square().sum() - of_sampling))
            variances[name] = variance * (widening(count) if count < len(groups) else 1)
        intervals = {"log_loss": loss_interval(figures["log_loss"], variances.pop("log_loss"))}
        for name, variance in variances.items():
            spread = figures[name] * (1 - figures[name])
            rows_worth = spread / variance if min(spread, variance) > 1e-20 else min(count, fewest[name])
            intervals[name] = share_interval(figures[name], rows_worth)
        return {name: list(interval) for name, interval in intervals.items()}

    @abstractmethod
    def _terms(self, sample: Outcomes) -> Iterator[Term]:
        """The metrics that get an interval, as functions of the weights."""
        yield Term("accuracy", mean(sample.is_right, sample.weight), len(sample.weight))
        yield Term("log_loss", mean(sample.log_loss, sample.weight), len(sample.weight))

    def _add(
        self,
        predictor: Predictor,
        outcomes: Outcomes,
        brier: Tensor,
        mistakes: list[Tensor],
        stratum: Tensor,
        groups: Tensor | None,
    ) -> None:
        """`mistakes` are three columns that tell what was wrong in each row, if it was."""
        weight, is_right = outcomes.weight, outcomes.is_right
        rows = self.sums[0] + torch.arange(len(weight), device=weight.device)
        described = torch.stack([column.double() for column in (rows, *mistakes)], 1)
        self.mistakes = [_most_confident(torch.cat([*self.mistakes, described[~is_right]]))]

        answered = torch.full_like(weight, torch.nan)
        if predictor.has_unsure:
            answered = ~predictor.is_too_low(outcomes.confidence)
        values = (torch.ones_like(weight), is_right, outcomes.log_loss, brier, answered, answered * is_right)
        self.sums[0] += len(weight)
        self.sums[1:] += torch.stack([value.double() for value in values]) @ weight

        keys = torch.rand(len(weight), generator=self._generator, device="cpu").to(weight.device)
        groups = (rows if groups is None else groups).to(weight.device).remainder(_MOST_GROUPS).float()
        self.sample.append(torch.column_stack([stratum.float(), keys, groups, *(part.float() for part in outcomes)]))
        self.strata += torch.stack([(~stratum).sum(), stratum.sum()])
        self._new_rows += len(weight)
        if self._new_rows > self._capacity / 2:
            self.sample, self._new_rows = [self._within_capacity()], 0

    def _bin(self, probs: Tensor, outcomes: Tensor, weight: Tensor) -> None:
        place = (probs * BINS).long().clamp(0, BINS - 1)
        self.bins.index_add_(1, place, torch.stack([torch.ones_like(probs), probs, outcomes]).double() * weight)

    def _within_capacity(self) -> Tensor:
        """Of each stratum, the rows with the largest keys."""
        sample = dim_zero_cat(self.sample)
        if len(sample) <= self._capacity:
            return sample
        parts = [sample[sample[:, 0] == stratum] for stratum in range(2)]
        return torch.cat([part[part[:, 1].topk(min(len(part), self._capacity)).indices] for part in parts])

    def _sampled_shares(self, sample: Tensor) -> Tensor:
        """For each row, the share of its stratum that is in the sample."""
        stratum = sample[:, 0].long()
        return (stratum.bincount(minlength=2).double() / self.strata.cpu())[stratum]

    def _sampled(self) -> Outcomes:
        """Each row also bears the weight of those that it stands for."""
        sample = self._within_capacity().cpu()
        weight = sample[:, 3].double() / self._sampled_shares(sample)
        return Outcomes(weight, sample[:, 4], sample[:, 5], sample[:, 6], sample[:, 7:])

    def _evaluation(self, sample: Outcomes) -> Evaluation:
        """With the metrics that classes and labels have in common."""
        sums = dict(zip(_SUMS, self.sums.cpu(), strict=True))
        count, confidence, outcomes = self.bins[:, self.bins[0] > 0]
        figures: dict[str, Any] = {
            "rows": int(sums["rows"]),
            **{name: float(sums[name] / sums["weight"]) for name in ("accuracy", "log_loss", "brier")},
            "calibration_error": float((confidence - outcomes).abs().sum() / count.sum()),
            "reliability": {
                "count": as_counts(count),
                "confidence": (confidence / count).tolist(),
                "frequency": (outcomes / count).tolist(),
            },
        }
        if len(sample.weight) < figures["rows"]:
            figures["sampled_rows"] = len(sample.weight)
        if not sums["answered"].isnan():
            figures["answered"] = float(sums["answered"] / sums["weight"])
        if sums["answered"] > 0:
            figures["answered_accuracy"] = float(sums["answered_accuracy"] / sums["answered"])
        cuts = ThresholdCurve.of(sample.confidence, sample.is_right, sample.weight)
        return Evaluation(
            figures,
            self.worst_mistakes(),
            thinned(cuts.predicted_positives / cuts.predicted_positives[-1:], cuts.precision),
        )


def row_weights(scores: Tensor, weight: Tensor | None) -> Tensor:
    return scores.new_ones(len(scores), dtype=torch.float64) if weight is None else weight.to(scores.device).double()


def mean(values: Tensor, weight: Tensor) -> Tensor:
    return values.double() @ weight / weight.sum()


def as_counts(totals: Tensor) -> Any:
    """Sums of weights, as whole numbers where they all are."""
    return (totals.long() if (totals == totals.round()).all() else totals).tolist()


def mean_ratio(numerators: Tensor, denominators: Tensor) -> Tensor:
    """Over the classes that have a denominator."""
    exists = denominators > 0
    return (numerators[exists] / denominators[exists]).sum() / max(1, int(exists.sum()))


def f1_metrics(true_positives: Tensor, predictions: Tensor, support: Tensor, skips_the_absent: bool) -> dict[str, Any]:
    """As in scikit-learn, a class that is neither present nor predicted is left out of the mean, and such a label
    counts as 0."""
    f1 = 2 * true_positives / (predictions + support)
    shares = {"precision": true_positives / predictions, "recall": true_positives / support, "f1": f1}
    per_class = {name: share.nan_to_num(0).tolist() for name, share in shares.items()}
    return {
        "macro_f1": float((f1 if skips_the_absent else f1.nan_to_num(0)).nanmean().nan_to_num(0)),
        "per_class": per_class | {"support": as_counts(support)},
    }


def thinned(x: Tensor, y: Tensor) -> Tensor:
    """(2, n): a curve whose x rises to 1, with both ends of its step at each of a few levels."""
    x, levels = x.contiguous(), torch.linspace(0, 1, _CURVE_LEVELS, dtype=x.dtype, device="cpu")
    ends = torch.cat([torch.searchsorted(x, levels), torch.searchsorted(x, levels, right=True) - 1])
    return torch.stack([x, y])[:, ends.clamp(0, len(x) - 1).unique()]


def largest(values: Tensor, count: int) -> Tensor:
    return values.argsort(descending=True, stable=True)[:count]


def as_rows(*columns: Tensor) -> list[tuple[Any, ...]]:
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _most_confident(mistakes: Tensor) -> Tensor:
    return mistakes[largest(mistakes[:, 3], MOST_MISTAKES)]
