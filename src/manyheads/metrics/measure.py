"""Measuring rows whose scores are at hand."""

import torch
from torch import Tensor

from manyheads._utils.devices import float64_device
from manyheads.heads import Head
from manyheads.heads.linear import first_parameter
from manyheads.heads.scored import Scored
from manyheads.metrics.classes import ClassMetrics
from manyheads.metrics.labels import LabelMetrics
from manyheads.metrics.sums import Evaluation, HeadMetrics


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
