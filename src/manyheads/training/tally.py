"""The running measurement of one validation or test loader."""

from typing import Any

from torch import Tensor
from torch.utils.data import DistributedSampler
from torchmetrics import SumMetric

from manyheads.heads import Head
from manyheads.losses.tasks import Task
from manyheads.matrix import Matrix
from manyheads.memory import slices, widened
from manyheads.scored import LARGEST_LOG_LOSS, ScoredBlock
from manyheads.training.metrics import ClassMetrics, LabelMetrics


class Tally:
    def __init__(self, head: Head, loader: Any) -> None:
        self._head = head
        self.metrics = (LabelMetrics if head.multilabel else ClassMetrics)(head.num_classes).to(head.weight.device)
        self._loss, self._weight = (SumMetric(nan_strategy="disable").to(head.weight.device) for _ in range(2))
        # A DistributedSampler evens the ranks out by repeating rows at the end. Those must not count twice.
        sampler, self._rows_left = getattr(loader, "sampler", None), None
        if isinstance(sampler, DistributedSampler):
            self._rows_left = len(range(sampler.rank, len(loader.dataset), sampler.num_replicas))

    def add(self, features: Tensor, task: Task) -> None:
        counted = task.weight.view(features.shape[:-1]).clone()
        if self._rows_left is not None:
            counted[max(0, self._rows_left) :] = 0
            self._rows_left -= len(counted)
        matrix, all_rows = Matrix.of(features), counted.view(-1).nonzero()[:, 0]
        for run in slices(len(all_rows), self._head.block_rows) or [slice(0, 0)]:
            rows = all_rows[run]
            scores = widened(self._head(matrix.take(rows)))
            self.add_scored(ScoredBlock(rows, scores, task.truth(rows), task.weight[rows], task.label_weight))

    def add_scored(self, block: ScoredBlock) -> None:
        self.metrics.update(self._head, block.scores, block.truth)
        self._loss.update(block.total(self._head.log_losses(block.scores, block.truth).clamp(max=LARGEST_LOG_LOSS)))
        self._weight.update(block.weight)

    def weighted_loss(self) -> float:
        return float(self._loss.compute() / self._weight.compute())
