"""Lightning's Trainer, set up from the settings, for both fits that take gradient steps."""

import logging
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
from manyheads.errors import InputError, ignoring
from manyheads.heads.linear import first_parameter
from manyheads.losses.targets import LossOptions
from manyheads.model import Model
from manyheads.pipeline.folder import LAST_CHECKPOINT
from manyheads.pipeline.nodes import bound, build
from manyheads.pipeline.result import RunContext
from manyheads.pipeline.settings import Node, SGDSettings, TrainSettings
from manyheads.solver.targets import training_priors
from manyheads.training import ClassifierModule
from manyheads.training.data import epoch_seed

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
