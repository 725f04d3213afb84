"""A head, and optionally any backbone, as a LightningModule."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from manyheads.batches import as_tuple, embedded_by, features_in
from manyheads.heads import Head
from manyheads.losses.targets import IGNORE_INDEX, LossOptions
from manyheads.matrix import as_tensor
from manyheads.memory import upcast
from manyheads.metrics.base import Evaluation
from manyheads.training.accumulator import MetricAccumulator

_ADAM = partial(torch.optim.Adam, lr=1e-3)


class ClassifierModule(LightningModule):
    """Minimises the objective of `manyheads.fit`, mean row loss + l2/2 × Σ head.weight², by gradient steps.

    A batch is (features, target), (features, target, sample_weight) or a dict. A dict has "target", "labels" or
    "label", any "sample_weight", and either "features" or the backbone's keyword arguments.

    After validation or test, `evaluations["val"]` or `evaluations["test"]` holds all that was measured, and the single
    numbers are logged as "val_accuracy" and so on. They count each row once; "val_loss" is the log loss under the
    training weights. A second loader is "val1".

    Args:
        head: Any head. Training drops its temperature, priors, thresholds and conformal cut-off.
        backbone: A module from a batch's features to the head's. Its frozen parts stay in evaluation mode.
        l2: The penalty on the head's weight.
        optimizer: Called with the parameters. Adam at 1e-3 by default.
        backbone_lr: The backbone's own learning rate. The optimizer is then called with two groups.
        scheduler: Called with the optimizer and the total number of steps. It steps after each batch. Or
            `ReduceLROnPlateau`, or a `partial` of that, which steps on "val_loss" at the end of an epoch.
        class_weight, pos_weight, label_smoothing, ignore_index: As in `head.loss`.

    A checkpoint holds `l2` and the options of the loss. Give `load_from_checkpoint` the others again.

    Example:
        >>> from manyheads.training import ClassifierModule
        >>> module = ClassifierModule(mh.SoftmaxHead(32, 5), torch.nn.Linear(16, 32), l2=1e-4, label_smoothing=0.1)
        >>> module(torch.randn(8, 16)).shape
        torch.Size([8, 5])
    """

    def __init__(
        self,
        head: Head,
        backbone: nn.Module | None = None,
        *,
        l2: float = 0.0,
        optimizer: Callable[[Iterable[Any]], Optimizer] = _ADAM,
        backbone_lr: float | None = None,
        scheduler: Callable[..., LRScheduler] | None = None,
        class_weight: Any = None,
        pos_weight: Any = None,
        label_smoothing: float = 0.0,
        ignore_index: int = IGNORE_INDEX,
    ) -> None:
        super().__init__()
        self.head, self.backbone, self.l2 = head, backbone, l2
        self._optimizer, self._scheduler, self._backbone_lr = optimizer, scheduler, backbone_lr
        self._frozen: list[nn.Module] = []  # the parts that were taken out of training mode
        # Tensors and plain numbers, because a checkpoint that holds NumPy values cannot be loaded with `weights_only`.
        self._loss_options = LossOptions(
            class_weight=None if class_weight is None else as_tensor(class_weight, "class_weight").detach(),
            pos_weight=None if pos_weight is None else as_tensor(pos_weight, "pos_weight").detach(),
            label_smoothing=float(label_smoothing),
            ignore_index=int(ignore_index),
        )
        self.evaluations: dict[str, Evaluation] = {}
        self.history: list[dict[str, float]] = []  # the logged numbers of each epoch
        self._losses: list[Tensor] = []
        self._accumulators: dict[str, MetricAccumulator] = {}

    def forward(self, features: Any) -> Tensor:
        return self.head(self.embed(features))

    def embed(self, features: Any) -> Tensor:
        return embedded_by(self.backbone, features)

    def configure_optimizers(self) -> Any:
        optimizer = self._optimizer(self._parameter_groups())
        if self._scheduler is None:
            return optimizer
        needs_no_steps = getattr(self._scheduler, "func", self._scheduler) is ReduceLROnPlateau  # or a partial of it
        steps = () if needs_no_steps else (int(self.trainer.estimated_stepping_batches),)
        scheduler = self._scheduler(optimizer, *steps)
        timing: dict[str, Any] = {"interval": "step"}
        if isinstance(scheduler, ReduceLROnPlateau) and self.trainer.enable_validation:
            epochs = self.trainer.check_val_every_n_epoch
            timing = {"monitor": "val_loss", "frequency": epochs or 1, "strict": epochs is not None}
        elif isinstance(scheduler, ReduceLROnPlateau):
            timing = {"monitor": "train_loss"}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **timing}}

    def on_fit_start(self) -> None:
        self.head.forget_fitted()

    def on_train_epoch_start(self) -> None:
        """A frozen BatchNorm would go on changing its statistics. A part that has been thawed since trains again."""
        for module in self._frozen:
            module.training = True
        frozen = [part for part in self.modules() if _is_frozen(part) and not isinstance(part, Head)]
        self._frozen = list(dict.fromkeys(one for part in frozen for one in part.modules() if one.training))
        for module in self._frozen:
            module.training = False

    def on_train_batch_start(self, batch: Any, index: int) -> None:
        self.head.forget_fitted()  # a callback may have calibrated since the last step

    def training_step(self, batch: Any, index: int) -> Tensor:
        batch = as_tuple(batch)
        loss = self._loss(self.head, self.embed(batch[0]), batch[1], self._options(batch))
        self._losses.append(loss.detach())
        return loss + self._penalty(self.head)

    def on_train_epoch_end(self) -> None:
        if self._losses:
            self.log("train_loss", torch.stack(self._losses).mean(), sync_dist=self.trainer.world_size > 1)
            self._losses.clear()
        logged = {name: float(value) for name, value in self.trainer.callback_metrics.items()}
        self.history.append(logged | {"epoch": self.current_epoch + 1})

    def validation_step(self, batch: Any, index: int, dataloader_idx: int = 0) -> None:
        self._measure("val", batch, self.trainer.val_dataloaders, dataloader_idx)

    def test_step(self, batch: Any, index: int, dataloader_idx: int = 0) -> None:
        self._measure("test", batch, self.trainer.test_dataloaders, dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        self._conclude()

    def on_test_epoch_end(self) -> None:
        self._conclude()

    def predict_step(self, batch: Any, index: int) -> Tensor:
        return self.head.predict(self.embed(features_in(batch)))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["history"] = self.history
        # Lightning hands these to the constructor, as far as that takes them. A subclass may have saved its own.
        settings = {"l2": float(self.l2), **self._loss_options}
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = settings | checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]

    def _parameter_groups(self) -> Iterable[Any]:
        if self._backbone_lr is None or self.backbone is None:
            return self.parameters()
        of_heads = {one for module in self.modules() if isinstance(module, Head) for one in module.parameters()}
        heads, others = ([one for one in self.parameters() if (one in of_heads) == wanted] for wanted in (True, False))
        return [{"params": heads}, {"params": others, "lr": self._backbone_lr}]

    def _options(self, batch: Any) -> Any:
        return self._loss_options | ({"sample_weight": batch[2]} if len(batch) > 2 else {})

    def _loss(self, head: Head, embedded: Tensor, target: Any, options: Any) -> Tensor:
        denominator = None
        if self.trainer.world_size > 1:
            # DDP averages the ranks' gradients, so each divides by the mean weight of a rank, not by its own.
            own = head.task(target, embedded.shape[:-1], **options).weight.sum()
            denominator = self.trainer.strategy.reduce(own, reduce_op="mean")
        return head.loss(embedded, target, denominator=denominator, **options)

    def _penalty(self, head: Head) -> Tensor | float:
        return self.l2 / 2 * upcast(head.weight).square().sum() if self.l2 else 0.0

    def _measure(self, stage: str, batch: Any, loaders: Any, loader_index: int) -> None:
        batch = as_tuple(batch)
        embedded = self.embed(batch[0])
        task = self.head.task(batch[1], embedded.shape[:-1], **self._options(batch))
        self._accumulator(stage, loaders, loader_index).add(self.head, embedded, task)

    def _accumulator(self, stage: str, loaders: Any, loader_index: int) -> MetricAccumulator:
        name = f"{stage}{loader_index or ''}"
        if name not in self._accumulators:
            loader = loaders[loader_index] if isinstance(loaders, list) else loaders
            self._accumulators[name] = MetricAccumulator(self.head, loader, is_shared=self.trainer.world_size > 1)
        return self._accumulators[name]

    def _conclude(self) -> None:
        for name, accumulator in self._accumulators.items():
            self.evaluations[name] = evaluation = accumulator.metrics.compute()
            numbers = evaluation.figures | {"loss": accumulator.weighted_loss()}
            logged = {f"{name}_{key}": value for key, value in numbers.items() if isinstance(value, float)}
            self.log_dict(logged, sync_dist=self.trainer.world_size > 1)
        self._accumulators.clear()


def _is_frozen(module: nn.Module) -> bool:
    are_trained = [parameter.requires_grad for parameter in module.parameters()]
    return bool(are_trained) and not any(are_trained)
