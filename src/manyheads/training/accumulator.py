"""The running measurement of one validation or test loader."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer, loggers
from torch import Tensor
from torch.utils.data import DistributedSampler
from torchmetrics import Metric, SumMetric

from manyheads._utils.devices import float64_device
from manyheads.heads.base import Head
from manyheads.heads.linear import first_parameter
from manyheads.heads.scored import LARGEST_LOG_LOSS, ScoredBlock, with_float64
from manyheads.losses.targets import IGNORE_INDEX
from manyheads.losses.tasks import Task, mean_of
from manyheads.metrics.measure import metrics_for
from manyheads.metrics.sums import Evaluation

_SUMS = ("loss", "weighted_log_loss", "weight")
Sender = Callable[[Any, str, Any, int], Any]  # of the logger, the figure's name, the figure and the step


class MetricAccumulator:
    def __init__(self, head: Head, loader: Any, is_shared: bool, own: Mapping[str, Metric] | None = None) -> None:
        """If the loader `is_shared` among ranks, their figures are joined. The user's `own` metrics are reset."""
        self._predictor, device = head.predictor(), float64_device(first_parameter(head).device)
        self._metrics = metrics_for(head, is_shared)
        self._sums = {name: SumMetric(nan_strategy="disable", sync_on_compute=is_shared).to(device) for name in _SUMS}
        self._own = {name: metric.to(device) for name, metric in (own or {}).items()}
        for metric in self._own.values():
            metric.reset()
            for part in () if is_shared else _metrics_in(metric):  # other ranks may exist, and have no part in this
                part.distributed_available_fn = _never
        # A DistributedSampler evens the ranks out by repeating rows at the end. Those must not count twice.
        sampler, self._rows_left = getattr(loader, "sampler", None), None
        if isinstance(sampler, DistributedSampler):
            self._rows_left = len(range(sampler.rank, len(loader.dataset), sampler.num_replicas))

    def add(self, head: Head, features: Tensor, task: Task) -> dict[str, Any]:
        """Returns what a step does. The `head` that scores these rows may be a copy of the predictor's."""
        task = with_float64(task)
        weight = task.weight.view(features.shape[:-1]).clone()
        if self._rows_left is not None:
            weight[max(0, self._rows_left) :] = 0
            self._rows_left -= len(weight)
        rows, parts = weight.view(-1).nonzero()[:, 0], []
        # A model that has diverged is measured all the same, and its loss of NaN tells of it.
        for own, scores in head.scoring(features).blocks(rows, check=False):
            block = ScoredBlock.of(task, own, scores)
            parts.append((self._add_block(block, task), self._predictor.decide(block.scores)))
        losses, predictions = zip(*parts, strict=True)
        outputs = {"loss": mean_of(torch.stack(losses).sum(), weight.sum()), "features": features, "rows": rows}
        outputs["predictions"] = torch.cat(predictions)
        if len(parts) == 1:  # a table of more would pass the head's budget
            outputs |= {"probabilities": self._predictor.probabilities(block.scores), "target": block.target}
        return outputs

    def compute(self) -> Evaluation:
        """Its figures have the two weighted losses, and the user's metrics."""
        evaluation = self._metrics.compute()
        *losses, weight = (float(metric.compute()) for metric in self._sums.values())
        evaluation.figures |= {name: total / (weight or 1) for name, total in zip(_SUMS, losses, strict=False)}
        for name, metric in self._own.items():
            evaluation.figures |= _plain(name, metric.compute())
        return evaluation

    def _add_block(self, block: ScoredBlock, task: Task) -> Tensor:
        """Returns the sum of its weighted losses."""
        self._metrics.update(self._predictor, block.scores, block.target)
        log_losses = self._predictor.log_losses(block.scores, block.target).clamp(max=LARGEST_LOG_LOSS)
        loss = task.row_losses(block.scores, block.rows).sum()
        for metric, value in zip(self._sums.values(), (loss, block.total(log_losses), block.weight), strict=True):
            metric.update(value)
        if self._own and len(block.rows):
            probs = self._predictor.probabilities(block.scores)
            for own in self._own.values():
                own.update(*_as_it_reads_them(own, probs, block.target, self._predictor.head.multilabel))
        return loss


def _metrics_in(metric: Metric) -> list[Metric]:
    """Itself, and any that it wraps."""
    return [part for part in metric.modules() if isinstance(part, Metric)]


def _never() -> bool:
    return False


def _as_it_reads_them(metric: Metric, probs: Tensor, target: Tensor, multilabel: bool) -> tuple[Tensor, Tensor]:
    """torchmetrics takes whole numbers for targets, and for a binary metric the probability of class 1 alone."""
    if multilabel:
        ignore_index = getattr(metric, "ignore_index", None)
        return probs, (target > 0.5).long().masked_fill(
            target < 0, IGNORE_INDEX if ignore_index is None else ignore_index
        )
    is_binary = probs.shape[1] == 2 and any(
        kind.__name__.startswith("Binary") for part in _metrics_in(metric) for kind in type(part).__mro__
    )
    return probs[:, 1] if is_binary else probs, target.argmax(-1) if target.is_floating_point() else target


def _plain(name: str, value: Any) -> dict[str, Any]:
    """A dict's entries get names of their own."""
    if isinstance(value, Mapping):
        return {key: one for part, inner in value.items() for key, one in _plain(f"{name}_{part}", inner).items()}
    if isinstance(value, Tensor):
        return {name: float(value) if value.numel() == 1 else value.tolist()}
    return {name: value}


_SENDERS: dict[type, Sender] = {
    loggers.TensorBoardLogger: lambda logger, name, figure, step: logger.experiment.add_figure(
        name, figure, step, False
    ),
    loggers.WandbLogger: lambda logger, name, figure, step: logger.log_image(name, [figure], step),
    loggers.CometLogger: lambda logger, name, figure, step: logger.experiment.log_figure(name, figure, step=step),
    loggers.MLFlowLogger: lambda logger, name, figure, step: logger.experiment.log_figure(
        logger.run_id, figure, f"{name}/step_{step}.png"
    ),
}


def log_confusion_matrix(trainer: Trainer, name: str, matrix: list[Any], classes: Sequence[Any] | None) -> None:
    takers = [(one, send) for one in trainer.loggers for kind, send in _SENDERS.items() if isinstance(one, kind)]
    if not takers or not trainer.is_global_zero:
        return
    from manyheads.plots.drawing import confusion_figure  # matplotlib is slow to import
    from manyheads.plots.style import styled

    with styled():
        names = range(len(matrix)) if classes is None else classes
        figure = confusion_figure(matrix, [str(one) for one in names])
        for logger, send in takers:
            send(logger, name, figure, trainer.global_step)
