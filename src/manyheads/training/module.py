"""A head, and optionally any backbone, as a LightningModule."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Unpack

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DistributedSampler

from manyheads.heads import Head
from manyheads.losses.targets import LossOptions
from manyheads.matrix import Matrix
from manyheads.memory import slices, widened
from manyheads.scored import ScoredBlock
from manyheads.training.metrics import ClassMetrics, Evaluation, LabelMetrics

_ADAM = partial(torch.optim.Adam, lr=1e-3)


class ClassifierModule(LightningModule):
    """Minimises the objective of `manyheads.fit`, mean row loss + l2/2 × Σ head.weight², by gradient steps.

    A batch is (features, target) or (features, target, sample_weight). `optimizer` is called with the parameters, and
    `scheduler` with the optimizer and the total number of steps. After validation or test, `evaluations["val"]` or
    `evaluations["test"]` holds all that was measured, and the single numbers are logged as "val_accuracy" and so on.
    """

    def __init__(
        self,
        head: Head,
        backbone: nn.Module | None = None,
        *,
        l2: float = 0.0,
        optimizer: Callable[[Iterable[nn.Parameter]], Optimizer] = _ADAM,
        scheduler: Callable[[Optimizer, int], LRScheduler] | None = None,
        **loss_options: Unpack[LossOptions],
    ) -> None:
        super().__init__()
        self.head, self.backbone, self.l2 = head, backbone, l2
        self._optimizer, self._scheduler, self._loss_options = optimizer, scheduler, loss_options
        self.evaluations: dict[str, Evaluation] = {}
        self.history: list[dict[str, float]] = []  # the logged numbers of each epoch
        self._losses: list[Tensor] = []
        # In a dict, so that casting the module leaves their counts alone.
        self._metrics: dict[str, Any] = {}
        self._rows_left: int | None = None

    def forward(self, features: Any) -> Tensor:
        return self.head(self.embed(features))

    def embed(self, features: Any) -> Tensor:
        return features if self.backbone is None else self.backbone(features)

    def configure_optimizers(self) -> Any:
        optimizer = self._optimizer(self.parameters())
        if self._scheduler is None:
            return optimizer
        scheduler = self._scheduler(optimizer, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_start(self) -> None:
        self.head.forget_fitted()

    def training_step(self, batch: Any, index: int) -> Tensor:
        features, target, *weight = batch
        options: Any = self._loss_options | ({"sample_weight": weight[0]} if weight else {})
        embedded, denominator = self.embed(features), None
        if self.trainer.world_size > 1:
            # DDP averages the ranks' gradients, so each divides by the mean weight of a rank, not by its own.
            own = self.head.task(target, embedded.shape[:-1], **options).weight.sum()
            denominator = self.trainer.strategy.reduce(own, reduce_op="mean")
        loss = self.head.loss(embedded, target, denominator=denominator, **options)
        self._losses.append(loss.detach())
        return loss + self.l2 / 2 * widened(self.head.weight).square().sum() if self.l2 else loss

    def on_train_epoch_end(self) -> None:
        if self._losses:
            self.log("train_loss", torch.stack(self._losses).mean(), sync_dist=self.trainer.world_size > 1)
            self._losses.clear()
        logged = {name: float(value) for name, value in self.trainer.callback_metrics.items()}
        self.history.append(logged | {"epoch": self.current_epoch + 1})

    def on_validation_epoch_start(self) -> None:
        self._begin("val", self.trainer.val_dataloaders)

    def validation_step(self, batch: Any, index: int) -> None:
        self._measure("val", batch)

    def on_validation_epoch_end(self) -> None:
        self._conclude("val")

    def on_test_epoch_start(self) -> None:
        self._begin("test", self.trainer.test_dataloaders)

    def test_step(self, batch: Any, index: int) -> None:
        self._measure("test", batch)

    def on_test_epoch_end(self) -> None:
        self._conclude("test")

    def predict_step(self, batch: Any, index: int) -> Tensor:
        return self.head.predict(self.embed(batch[0] if isinstance(batch, list | tuple) else batch))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]

    def _begin(self, stage: str, loader: Any) -> None:
        kind = LabelMetrics if self.head.multilabel else ClassMetrics
        self._metrics[stage] = kind(self.head.num_classes).to(self.device)
        # A DistributedSampler evens the ranks out by repeating rows at the end. Those must not count twice.
        sampler, self._rows_left = getattr(loader, "sampler", None), None
        if isinstance(sampler, DistributedSampler):
            self._rows_left = len(range(sampler.rank, len(loader.dataset), sampler.num_replicas))

    def _measure(self, stage: str, batch: Any) -> None:
        """A `ScoredBlock` brings scores from fits that did not see its rows."""
        if isinstance(batch, ScoredBlock):
            self._metrics[stage].update(self.head, batch.scores, batch.truth)
            return
        embedded = self.embed(batch[0])
        task = self.head.task(batch[1], embedded.shape[:-1], ignore_index=self._loss_options.get("ignore_index", -100))
        counted = task.weight.view(embedded.shape[:-1]).clone()
        if self._rows_left is not None:
            counted[max(0, self._rows_left) :] = 0
            self._rows_left -= len(counted)
        features, rows = Matrix.of(embedded), counted.view(-1).nonzero()[:, 0]
        for run in slices(len(rows), self.head.block_rows) or [slice(0, 0)]:
            self._metrics[stage].update(self.head, self.head(features.take(rows[run])), task.truth(rows[run]))

    def _conclude(self, stage: str) -> None:
        self.evaluations[stage] = evaluation = self._metrics.pop(stage).compute()
        numbers = {f"{stage}_{name}": value for name, value in evaluation.figures.items() if isinstance(value, float)}
        self.log_dict(numbers, sync_dist=self.trainer.world_size > 1)
