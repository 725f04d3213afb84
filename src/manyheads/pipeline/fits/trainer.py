"""`fit=sgd`, and the Trainer that it shares with `fit=finetune`."""

import logging
import math
import os
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from manyheads._utils.atomic import writing
from manyheads._utils.progress import Lines, Reporter
from manyheads._utils.ranks import Ranks
from manyheads.backbones import BACKBONES
from manyheads.data.dataset import Split
from manyheads.data.splits import Splits
from manyheads.errors import InputError, ignoring
from manyheads.heads.linear import first_parameter
from manyheads.heads.scored import Scored, ScoredRows
from manyheads.losses.targets import LossOptions
from manyheads.model import Model
from manyheads.pipeline.folder import LAST_CHECKPOINT
from manyheads.pipeline.result import Fitted, RunContext
from manyheads.pipeline.settings import Node, SGDSettings, TrainSettings, bound, build
from manyheads.solver.objective import training_priors
from manyheads.training import ClassifierModule, DataModule
from manyheads.training.data import epoch_seed
from manyheads.training.module import CrossValidatedModule

_HEAD_RATE, _BACKBONE_RATE = 0.02, 0.002
DEFAULT_L2 = 1e-5
_MIN_BATCH, _MAX_BATCH = 8, 128
_MIN_EPOCHS, _MAX_EPOCHS = 12, 100
# What the defaults aim at, within those limits.
_STEPS_PER_EPOCH = 16
_TOTAL_STEPS = 1500


_LOGGERS = [logging.getLogger(name) for name in ("lightning", "lightning.pytorch", "lightning.fabric")]
_QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
_MONITORED = "val_weighted_log_loss"  # by which the best epoch is chosen, as the exact fit chooses its penalty


def module_settings(sgd: SGDSettings, rate: float) -> dict[str, Any]:
    scheduler = sgd.scheduler and partial(_scheduler, sgd.scheduler)
    return {"optimizer": bound(sgd.optimizer | {"lr": rate}), "scheduler": scheduler}


def run_trainer(
    module: ClassifierModule,
    data: LightningDataModule,
    epochs: int,
    validates: bool,
    settings: TrainSettings,
    context: RunContext,
    logger: Any,
) -> dict[str, Any]:
    """On the first rank, the module is left at its best epoch, and the course of training is returned."""
    sgd, like = settings.fit, first_parameter(module.head)
    assert isinstance(sgd, SGDSettings)
    device, dtype = like.device, like.dtype
    is_users_own = module.backbone is not None and type(module.backbone) not in BACKBONES.values()
    module.cpu()  # Lightning moves it, after any spawn: each process would otherwise open the first GPU too
    with ExitStack() as stack:
        stack.enter_context(_silenced_lightning())
        # The best epoch is kept in a checkpoint, so a run that has no folder borrows one.
        folder = context.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = Path(context.ranks.gather(str(folder))[0])
        where = _placement(device, settings.trainer.devices, context.ranks, is_users_own)
        arguments = {"max_epochs": epochs, "logger": logger or False, **where}
        trainer = _trainer(settings, sgd, arguments, folder, validates, context.report)
        last = folder / LAST_CHECKPOINT
        resumed = _restore(module, last) if settings.resume and last.is_file() else None
        if resumed and isinstance(logger, CSVLogger):
            _log_again(logger, resumed["history"], resumed["global_step"])
        try:
            if not (resumed and resumed["has_ended"]):
                with writing(last):
                    trainer.fit(module, data, ckpt_path=last if resumed else None, weights_only=True)
        except SystemExit as stop:  # which is how Lightning ends on Ctrl-C and, with status 0, on SIGTERM
            raise KeyboardInterrupt from stop
        if context.ranks.index > 0:
            return {}
        module.to(device, dtype)
        history = kept = _restore(module, last)["history"]
        if (best := last.with_stem("best")).is_file():
            kept = _restore(module, best)["history"]

    if not all(parameter.isfinite().all() for parameter in module.parameters()):
        raise InputError("training diverged. Lower fit.optimizer.lr or backbone.lr, or scale the features.")
    return {"epochs": len(history), "kept_epoch": len(kept), "validation": "never fitted on", "history": history}


def record_priors(model: Model, train: Split, options: LossOptions) -> None:
    task = model.head.task(train.target, (len(train),), **options | {"sample_weight": train.weight})
    model.head.record_fitted(priors=training_priors(task, Ranks()))


def _trainer(
    settings: TrainSettings,
    sgd: SGDSettings,
    arguments: dict[str, Any],
    folder: Path,
    validates: bool,
    report: Reporter,
) -> Trainer:
    arguments = {**_QUIET, "precision": settings.trainer.precision, **settings.trainer.others, **arguments}
    # Checkpoints lie at the ends of epochs, because Lightning repeats and skips rows when it resumes inside one.
    # The last has a callback of its own: beside a monitor, it would go stale once the loss stops improving.
    checkpoint = partial(
        ModelCheckpoint, (folder / LAST_CHECKPOINT).parent, save_on_train_epoch_end=True, enable_version_counter=False
    )
    callbacks: list[Callback] = [
        _Epochs(
            settings.seed, Lines() if arguments["strategy"].startswith("ddp_spawn") and settings.progress else report
        ),
        checkpoint("last", every_n_epochs=sgd.checkpoint_every),
    ]
    if validates:
        every = arguments.get("check_val_every_n_epoch", 1)
        callbacks.append(checkpoint("best", monitor=_MONITORED, every_n_epochs=every))
        callbacks += [EarlyStopping(_MONITORED, patience=sgd.patience)] if sgd.patience else []
    else:
        arguments["limit_val_batches"] = 0
    callbacks += arguments.pop("callbacks", [])
    try:
        return Trainer(**arguments, callbacks=callbacks, use_distributed_sampler=False)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise InputError(f"the trainer settings are refused: {error}") from error


@contextmanager
def _silenced_lightning() -> Iterator[None]:
    """All is put back for the user's own trainers."""
    with ExitStack() as stack:
        for logger in _LOGGERS:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        stack.enter_context(ignoring(category=PossibleUserWarning))
        stack.enter_context(ignoring("Checkpoint directory|Experiment logs directory|GPU available but|.*LeafSpec"))
        yield


def _placement(device: torch.device, devices: int, ranks: Ranks, may_skip_parameters: bool) -> dict[str, Any]:
    ending = "_find_unused_parameters_true" if may_skip_parameters else ""
    if ranks.count > 1:  # torchrun has started the processes already
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        return {
            "accelerator": device.type,
            "strategy": f"ddp{ending}",
            "devices": devices,
            "num_nodes": ranks.count // devices,
        }
    # Plain "ddp" would run the command line again, and so a whole sweep, in each process.
    strategy = f"ddp_spawn{ending}" if devices > 1 else "auto"
    return {"accelerator": device.type, "strategy": strategy, "devices": devices, "plugins": [LightningEnvironment()]}


def _scheduler(node: Node, optimizer: Any, steps: int) -> Any:
    return build(node, optimizer=optimizer, total_steps=steps, T_max=steps, total_iters=steps)


def _restore(module: ClassifierModule, path: Path) -> dict[str, Any]:
    """Load a checkpoint's weights, and return its history, its number of steps, and whether training had ended."""
    try:
        checkpoint = torch.load(path, "cpu", weights_only=True)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"])
        return {name: checkpoint[name] for name in ("history", "global_step", "has_ended")}
    except (RuntimeError, KeyError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is damaged, or is of another model. Delete it, and the run starts over.") from error


def _log_again(logger: CSVLogger, history: list[dict[str, Any]], steps: int) -> None:
    """The CSV logger deletes its file when it starts, so a resumed run gives it the earlier epochs once more."""
    for epoch, figures in enumerate(history):
        logger.log_metrics(figures | {"epoch": epoch}, step=steps * (epoch + 1) // len(history) - 1)
    logger.save()


class _Epochs(Callback):
    """Seeds each epoch, so that a resumed run equals an unbroken one, and shows progress. The checkpoint at the start
    is the one that an interruption of the first epoch leaves."""

    def __init__(self, seed: int, report: Reporter) -> None:
        self._seed, self._report, self._has_ended = seed, report, False
        self._silence = ExitStack()

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._silence.enter_context(_silenced_lightning())  # again, for a process that was spawned

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._silence.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self._silence.close()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.global_step == 0:
            self._save(trainer)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        torch.manual_seed(epoch_seed(self._seed, trainer) * trainer.world_size + trainer.global_rank)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        if index % 20 == 0 and trainer.is_global_zero:
            loss = trainer.callback_metrics.get(_MONITORED)
            share = index / trainer.num_training_batches
            message = f"epoch {trainer.current_epoch + 1} of {trainer.max_epochs}, {share:.0%}"
            self._report(message if loss is None else f"{message}: validation log loss {loss:.4f}")

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["has_ended"] = self._has_ended

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._has_ended = True
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        folder = Path(getattr(trainer.checkpoint_callback, "dirpath", ""))
        trainer.save_checkpoint(folder / Path(LAST_CHECKPOINT).name, weights_only=False)


def fit_sgd(
    model: Model, splits: Splits, options: LossOptions, settings: TrainSettings, context: RunContext, logger: Any
) -> Fitted:
    sgd, train, head = settings.fit, splits.train, model.head
    assert isinstance(sgd, SGDSettings)
    batch_size = sgd.batch_size or _default_batch_size(len(train))
    epochs = settings.trainer.max_epochs or _default_epochs(len(train), batch_size)
    rate = sgd.optimizer["lr"] or settings.backbone.lr or _default_rate(model)
    l2 = DEFAULT_L2 if settings.l2 == "auto" else settings.l2
    arguments: Any = {"l2": l2, "backbone_lr": settings.backbone.lr, **module_settings(sgd, rate), **options}
    folds = 0 if splits.folds is None else int(splits.folds.max()) + 1
    kind = partial(CrossValidatedModule, folds=folds) if folds else ClassifierModule
    module, data = kind(head, model.backbone, **arguments), DataModule(splits, batch_size, seed=settings.seed)
    data.classes = model.classes
    details = run_trainer(module, data, epochs, bool(splits.val or folds), settings, context, logger)
    if context.ranks.index > 0:
        return Fitted(l2, {}, None)

    record_priors(model, train, options)
    if isinstance(module, CrossValidatedModule):
        details["validation"] = f"by {folds}-fold cross-validation"
        return Fitted(l2, details, _out_of_fold(model, module, splits, options))
    if not (val := splits.val):
        return Fitted(l2, details, None)
    return Fitted(l2, details, model.score(val.features, val.target, **options | {"sample_weight": val.weight}))


def _out_of_fold(model: Model, module: CrossValidatedModule, splits: Splits, options: LossOptions) -> Scored:
    features, folds = splits.train.features, splits.folds
    assert folds is not None
    task = model.head.task(splits.train.target, (len(features),), **options | {"sample_weight": splits.train.weight})
    copies = [Model(one.head, model.classes, backbone=one.backbone) for one in module.copies]
    parts = [(one.encoded_scoring(features).score, (folds == fold).nonzero()[:, 0]) for fold, one in enumerate(copies)]
    return ScoredRows(model.encoded_scoring(features), task, parts)


def _default_rate(model: Model) -> float:
    return _HEAD_RATE if model.backbone is None else getattr(model.backbone, "learning_rate", _BACKBONE_RATE)


def _default_batch_size(rows: int) -> int:
    return min(_MAX_BATCH, max(_MIN_BATCH, rows // _STEPS_PER_EPOCH))


def _default_epochs(rows: int, batch_size: int) -> int:
    return min(_MAX_EPOCHS, max(_MIN_EPOCHS, math.ceil(_TOTAL_STEPS * batch_size / rows)))
