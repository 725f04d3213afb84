"""Lightning's Trainer without its adverts, on the devices that the run was given."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from manyheads.ranks import Ranks

_LOGGERS = [logging.getLogger(name) for name in ("lightning", "lightning.pytorch", "lightning.fabric")]


def silence_lightning() -> None:
    for logger in _LOGGERS:
        logger.setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    for start in ("Checkpoint directory", "Experiment logs directory", "GPU available but not used", ".*LeafSpec"):
        warnings.filterwarnings("ignore", start)


@contextmanager
def silenced_lightning() -> Iterator[None]:
    """The levels are put back for the user's own trainers. The run's record of warnings puts back the filters."""
    levels = [logger.level for logger in _LOGGERS]
    silence_lightning()
    try:
        yield
    finally:
        for logger, level in zip(_LOGGERS, levels, strict=True):
            logger.setLevel(level)


def quiet_trainer(**settings: Any) -> Trainer:
    quiet: dict[str, Any] = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    return Trainer(**quiet | settings)


def placement(device: torch.device, devices: int, ranks: Ranks, may_skip_parameters: bool) -> dict[str, Any]:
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
