"""The running measurement of one validation or test loader."""

from typing import Any

from torch import Tensor
from torch.utils.data import DistributedSampler
from torchmetrics import SumMetric

from manyheads.devices import float64_device
from manyheads.heads.base import Head
from manyheads.heads.linear import first_parameter
from manyheads.losses.tasks import Task
from manyheads.metrics.measure import metrics_for
from manyheads.scored import LARGEST_LOG_LOSS, ScoredBlock, with_float64


class MetricAccumulator:
    def __init__(self, head: Head, loader: Any, is_shared: bool) -> None:
        """If the loader `is_shared` among ranks, their figures are joined."""
        self._predictor, device = head.predictor(), float64_device(first_parameter(head).device)
        self.metrics = metrics_for(head, is_shared)
        self._loss, self._weight = (
            SumMetric(nan_strategy="disable", sync_on_compute=is_shared).to(device) for _ in range(2)
        )
        # A DistributedSampler evens the ranks out by repeating rows at the end. Those must not count twice.
        sampler, self._rows_left = getattr(loader, "sampler", None), None
        if isinstance(sampler, DistributedSampler):
            self._rows_left = len(range(sampler.rank, len(loader.dataset), sampler.num_replicas))

    def add(self, head: Head, features: Tensor, task: Task) -> None:
        """The `head` that scores these rows may be a copy of the one that reads the scores."""
        task = with_float64(task)
        counted = task.weight.view(features.shape[:-1]).clone()
        if self._rows_left is not None:
            counted[max(0, self._rows_left) :] = 0
            self._rows_left -= len(counted)
        # A model that has diverged is measured all the same, and its loss of NaN tells of it.
        for rows, scores in head.scoring(features).blocks(counted.view(-1).nonzero()[:, 0], check=False):
            self._add_scored(ScoredBlock.of(task, rows, scores))

    def _add_scored(self, block: ScoredBlock) -> None:
        self.metrics.update(self._predictor, block.scores, block.target)
        self._loss.update(
            block.total(self._predictor.log_losses(block.scores, block.target).clamp(max=LARGEST_LOG_LOSS))
        )
        self._weight.update(block.weight)

    def weighted_loss(self) -> float:
        return float(self._loss.compute() / self._weight.compute())
