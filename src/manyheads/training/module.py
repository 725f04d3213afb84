"""A head, and optionally any backbone, as a LightningModule.

Under cross-validation, a copy of the model for each fold trains beside it, in step. So one loop
and one checkpoint serve all, and after each epoch every row is scored by a copy that has never learnt from it.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric, MetricCollection

from manyheads._utils.devices import to_device
from manyheads._utils.matrix import as_tensor, take_rows, upcast
from manyheads._utils.modules import embedded_by, evaluating, features_in, weighted_batch
from manyheads.errors import InputError
from manyheads.heads import Head
from manyheads.losses.targets import IGNORE_INDEX
from manyheads.metrics.sums import Evaluation
from manyheads.training.accumulator import MetricAccumulator, log_confusion_matrix
from manyheads.training.schedule import Interval, scheduler_config

_WEIGHTS = ("class_weight", "pos_weight")
_COPIES = "copies."


class ClassifierModule(LightningModule):
    """Minimises the objective of `manyheads.fit`, mean row loss + l2/2 × Σ head.weight², by gradient steps.

    A batch is (features, target), (features, target, sample_weight) or a dict. A dict has "target", "labels" or
    "label", any "sample_weight", and either "features" or the backbone's keyword arguments.

    It logs the head's loss, with no penalty, as "train_loss_step", and for each epoch as "train_loss", "val_loss" and
    "test_loss". After validation or test, `evaluations["val"]` or `evaluations["test"]` holds all that was measured,
    and the single numbers are logged as "val_accuracy" and so on. A second loader is "val1".

    Args:
        head: Any head. Training drops its temperature, priors, thresholds and conformal cut-off.
        backbone: A module from a batch's features to the head's. Its frozen parts stay in evaluation mode.
        l2: The penalty on the head's weight.
        optimizer: Called with the parameters. Adam by default.
        lr: In place of the optimizer's own learning rate. Lightning's `lr_find` sets it.
        backbone_lr: The backbone's own learning rate. The optimizer is then called with two groups.
        scheduler: Called with the optimizer: a `partial` of any scheduler. If it leaves the length of training open, as
            a function of `(optimizer, total_steps)` does, it is given that too.
        scheduler_interval: "epoch" or "step". One that is given the length steps after each batch by default, and
            `ReduceLROnPlateau` follows "val_loss" at the end of each epoch.
        metrics: Your own torchmetrics by name, which get probabilities (n, K) and targets in validation and test.
        predict_proba: Whether `trainer.predict` gives probabilities in place of predictions.
        class_weight, pos_weight, label_smoothing, ignore_index: As in `head.loss`.

    A checkpoint holds the arguments that are plain values. Give `load_from_checkpoint` the others again.

    Examples:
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
        optimizer: Callable[[Iterable[Any]], Optimizer] = torch.optim.Adam,
        lr: float | None = None,
        backbone_lr: float | None = None,
        scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        scheduler_interval: Interval | None = None,
        metrics: dict[str, Metric] | None = None,
        predict_proba: bool = False,
        class_weight: Any = None,
        pos_weight: Any = None,
        label_smoothing: float = 0.0,
        ignore_index: int = IGNORE_INDEX,
    ) -> None:
        super().__init__()
        if scheduler_interval not in (None, "epoch", "step"):
            raise InputError(f"scheduler_interval is {scheduler_interval!r}; choose 'epoch' or 'step'.")
        self.head, self.backbone, self.l2, self.lr, self.predict_proba = head, backbone, l2, lr, predict_proba
        self._optimizer, self._backbone_lr = optimizer, backbone_lr
        self._scheduler, self._scheduler_interval = scheduler, scheduler_interval
        self._metrics = _by_name(metrics)  # a plain dict, so that their states stay out of the module's
        self._loss_options: Any = {"label_smoothing": float(label_smoothing), "ignore_index": int(ignore_index)}
        for name, weight in zip(_WEIGHTS, (class_weight, pos_weight), strict=True):
            self._loss_options[name] = None if weight is None else as_tensor(weight, name).detach()
        self.evaluations: dict[str, Evaluation] = {}
        self.history: list[dict[str, float]] = []  # the logged numbers of each epoch
        self._frozen: list[nn.Module] = []  # the parts that were taken out of training mode
        self._losses: list[tuple[Tensor, int]] = []  # of each step of this epoch, with its rows
        self._accumulators: dict[str, MetricAccumulator] = {}
        self._copies_of_metrics: dict[Any, dict[str, Metric]] = {}  # kept, since one may remember its best epoch
        self._save_settings()

    def forward(self, features: Any) -> Tensor:
        return self.head(self.embed(features))

    def embed(self, features: Any) -> Tensor:
        return embedded_by(self.backbone, features)

    def configure_optimizers(self) -> Any:
        optimizer = self._optimizer(self._parameter_groups())
        if self._scheduler is None:
            return optimizer
        scheduler = scheduler_config(self._scheduler, self._scheduler_interval, optimizer, self.trainer)
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def on_fit_start(self) -> None:
        self._copies_of_metrics.clear()
        self.head.forget_fitted()
        for name in _WEIGHTS:  # once, since an upload in each step would wait for the device
            if (weight := self._loss_options[name]) is not None:
                self._loss_options[name] = to_device(weight, self.device)

    def on_train_epoch_start(self) -> None:
        """A frozen BatchNorm would go on changing its statistics. A part that has been thawed since trains again."""
        self._losses.clear()
        for module in self._frozen:
            module.training = True
        frozen = [part for part in self.modules() if _is_frozen(part) and not isinstance(part, Head)]
        self._frozen = list(dict.fromkeys(one for part in frozen for one in part.modules() if one.training))
        for module in self._frozen:
            module.training = False

    def training_step(self, batch: Any, index: int) -> Tensor:
        """Returns the objective."""
        batch = weighted_batch(batch)
        features = self.embed(batch[0])
        loss = self._loss(self.head, features, batch[1], self._options(batch))
        self._record(loss.detach(), features)
        return loss + self._penalty(self.head) if self.l2 else loss

    def on_train_epoch_end(self) -> None:
        if self._losses:
            losses, rows = zip(*self._losses, strict=True)
            shares = torch.tensor(rows, device=self.device) / max(1, sum(rows))
            self.log("train_loss", (torch.stack(losses) * shares).sum(), sync_dist=self.trainer.world_size > 1)
        logged = {name: float(value) for name, value in self.trainer.callback_metrics.items()}
        logged.pop("train_loss_step", None)
        self.history.append(logged | {"epoch": self.current_epoch + 1})

    def validation_step(self, batch: Any, index: int, dataloader_idx: int = 0) -> dict[str, Any]:
        """Returns the batch's "loss" and the head's "features". Of the "rows" that count, which are indices into the
        flattened batch, it has the "predictions" and, if they fit the head's budget, "probabilities" and "target"."""
        batch = weighted_batch(batch)
        return self._measure("val", dataloader_idx, self.head, self.embed(batch[0]), batch)

    def test_step(self, batch: Any, index: int, dataloader_idx: int = 0) -> dict[str, Any]:
        """As `validation_step`."""
        batch = weighted_batch(batch)
        return self._measure("test", dataloader_idx, self.head, self.embed(batch[0]), batch)

    def predict_step(self, batch: Any, index: int, dataloader_idx: int = 0) -> Tensor:
        features = self.embed(features_in(batch))
        return self.head.predict_proba(features) if self.predict_proba else self.head.predict(features)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]

    def _save_settings(self) -> None:
        """As plain values, because a checkpoint that holds others cannot be loaded with `weights_only`."""
        numbers = {"l2": self.l2, "lr": self.lr, "backbone_lr": self._backbone_lr}
        settings: dict[str, Any] = {name: None if value is None else float(value) for name, value in numbers.items()}
        settings |= {name: one.tolist() if isinstance(one, Tensor) else one for name, one in self._loss_options.items()}
        self.save_hyperparameters(*numbers, "scheduler_interval", "predict_proba", "label_smoothing", "ignore_index")
        self.hparams.update(settings)

    def _parameter_groups(self) -> Iterable[Any]:
        rate = {} if self.lr is None else {"lr": self.lr}
        if self._backbone_lr is None or self.backbone is None:
            return [{"params": list(self.parameters()), **rate}] if rate else self.parameters()
        of_heads = {one for module in self.modules() if isinstance(module, Head) for one in module.parameters()}
        heads, others = ([one for one in self.parameters() if (one in of_heads) == wanted] for wanted in (True, False))
        return [{"params": heads, **rate}, {"params": others, "lr": self._backbone_lr}]

    def _options(self, batch: Any) -> Any:
        return self._loss_options | {"sample_weight": batch[2]} if len(batch) > 2 else self._loss_options

    def _loss(self, head: Head, features: Tensor, target: Any, options: Any) -> Tensor:
        denominator = None
        if self._trainer is not None and self.trainer.world_size > 1:
            # DDP averages the ranks' gradients, so each divides by the mean weight of a rank, not by its own.
            own = head.task(target, features.shape[:-1], may_wait=False, **options).weight.sum()
            denominator = self.trainer.strategy.reduce(own, reduce_op="mean")
        return head.loss(features, target, denominator=denominator, **options)

    def _penalty(self, head: Head) -> Tensor | float:
        return self.l2 / 2 * upcast(head.weight).square().sum() if self.l2 else 0.0

    # A compiler would trace what follows anew at each step, since it keeps count.

    @torch.compiler.disable
    def _record(self, loss: Tensor, features: Tensor) -> None:
        self.head.forget_fitted()  # a callback may have calibrated since the last step
        if self._trainer is not None and self.trainer.training:
            self._losses.append((loss, features.shape[:-1].numel()))
            self.log("train_loss_step", loss, batch_size=1)

    @torch.compiler.disable
    def _measure(self, stage: str, loader_index: int, head: Head, features: Tensor, batch: Any) -> dict[str, Any]:
        trainer, name = self.trainer, f"{stage}{loader_index or ''}"
        if name not in self._accumulators:
            loaders = trainer.val_dataloaders if stage == "val" else trainer.test_dataloaders
            loaders = list(loaders.values()) if isinstance(loaders, dict) else loaders
            loader = (
                loaders[loader_index] if isinstance(loaders, list | tuple) and len(loaders) > loader_index else loaders
            )
            if (trainer.state.fn, name) not in self._copies_of_metrics:
                self._copies_of_metrics[trainer.state.fn, name] = copy.deepcopy(self._metrics)
            own = self._copies_of_metrics[trainer.state.fn, name]
            self._accumulators[name] = MetricAccumulator(self.head, loader, trainer.world_size > 1, own)
            _Conclude.put_first(trainer)
        task = head.task(batch[1], features.shape[:-1], **self._options(batch))
        return self._accumulators[name].add(head, features, task)

    def _conclude(self) -> None:
        accumulators, self._accumulators, trainer = self._accumulators, {}, self.trainer
        for name, accumulator in accumulators.items():
            self.evaluations[name] = accumulator.compute()
            figures = self.evaluations[name].figures
            logged = {f"{name}_{key}": value for key, value in figures.items() if isinstance(value, float)}
            self.log_dict(logged, sync_dist=trainer.world_size > 1)
            if "confusion_matrix" in figures and not trainer.sanity_checking:
                classes = getattr(getattr(trainer, "datamodule", None), "classes", None)
                log_confusion_matrix(trainer, f"{name}_confusion_matrix", figures["confusion_matrix"], classes)


class _Conclude(Callback):
    """Lightning calls a module's hook for the end of an epoch after those of the callbacks, which want its results."""

    @classmethod
    def put_first(cls, trainer: Any) -> None:
        if not any(isinstance(one, cls) for one in trainer.callbacks):
            trainer.callbacks = [cls(), *trainer.callbacks]

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, ClassifierModule):
            pl_module._conclude()

    on_test_epoch_end = on_validation_epoch_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(pl_module, ClassifierModule):
            pl_module._accumulators.clear()


def _by_name(metrics: Any) -> dict[str, Metric]:
    named = MetricCollection(metrics) if isinstance(metrics, Metric | list | tuple) else metrics or {}
    for name, metric in named.items():
        if not isinstance(metric, Metric) or name in ("loss", "weighted_log_loss", "confusion_matrix"):
            raise InputError(
                f"metrics has {name!r}: {metric!r:.40}; give a torchmetrics Metric, under a name of its own."
            )
    return dict(named.items())


def _is_frozen(module: nn.Module) -> bool:
    are_trained = [parameter.requires_grad for parameter in module.parameters()]
    return bool(are_trained) and not any(are_trained)


class _Copy(nn.Module):
    def __init__(self, head: Head, backbone: nn.Module | None) -> None:
        super().__init__()
        self.head, self.backbone = copy.deepcopy((head, backbone))

    def embed(self, features: Tensor) -> Tensor:
        return embedded_by(self.backbone, features)


class CrossValidatedModule(ClassifierModule):
    """The last part of a batch is each row's fold."""

    def __init__(self, head: Head, backbone: nn.Module | None, folds: int, **settings: Any) -> None:
        super().__init__(head, backbone, **settings)
        self.copies: Any = nn.ModuleList(_Copy(head, backbone) for _ in range(folds))

    def training_step(self, batch: Any, index: int) -> Tensor:
        *rows, folds = batch
        total = super().training_step(rows, index)
        for fold, one in enumerate(self.copies):
            total = total + self._loss_of_a_copy(one, rows, folds != fold) + self._penalty(one.head)
        return total

    def validation_step(self, batch: Any, index: int, dataloader_idx: int = 0) -> Any:
        *rows, folds = batch
        for fold, one in enumerate(self.copies):
            own = [take_rows(part, (folds == fold).nonzero()[:, 0]) for part in rows]
            if len(own[1]) or self.trainer.world_size > 1:  # a rank must report, even if it has no rows
                self._measure("val", dataloader_idx, one.head, one.embed(own[0]), own)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Each model by its own norm, as if it trained alone."""
        if not gradient_clip_val or gradient_clip_algorithm == "value":
            super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)
            return
        for one in (nn.ModuleList(filter(None, (self.head, self.backbone))), *self.copies):
            nn.utils.clip_grad_norm_(one.parameters(), gradient_clip_val)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """The copies lie apart, so that the checkpoint also opens as a `ClassifierModule`."""
        super().on_save_checkpoint(checkpoint)
        state = checkpoint["state_dict"]
        checkpoint["copies"] = {name: state.pop(name) for name in list(state) if name.startswith(_COPIES)}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        checkpoint["state_dict"].update(checkpoint["copies"])

    def _loss_of_a_copy(self, one: _Copy, rows: list[Tensor], is_own: Tensor) -> Tensor:
        """It sees only its own rows, since BatchNorm learns from any. Of fewer than two, that can make no statistics,
        and DDP needs a gradient even of none. It then takes the whole batch in evaluation mode, and counts its own."""
        if is_own.sum() > 1:
            own = [take_rows(part, is_own.nonzero()[:, 0]) for part in rows]
            return self._loss(one.head, one.embed(own[0]), own[1], self._options(own))
        options = self._options(rows)
        options = options | {"sample_weight": is_own * options.get("sample_weight", 1.0)}
        with evaluating(one):
            return self._loss(one.head, one.embed(rows[0]), rows[1], options)
