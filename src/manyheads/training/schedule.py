"""Learning-rate schedules: the default one, and any other in the form that Lightning takes."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from manyheads.errors import InputError, listed
from manyheads.training.data import DataModule

Interval = Literal["step", "epoch"]
_LENGTHS = ("total_steps", "num_training_steps", "T_max")  # what torch and transformers call the length of training


def warm_cosine(optimizer: Optimizer, total_steps: int, warmup: float = 0.05) -> LambdaLR:
    """Rise in a straight line over the first `warmup` of the steps, and fall to 0 along a cosine.

    Args:
        optimizer: Whose rates it sets.
        total_steps: The length of training.
        warmup: A share of that.

    Examples:
        >>> from manyheads.training import ClassifierModule, warm_cosine
        >>> module = ClassifierModule(mh.SoftmaxHead(16, 5), scheduler=warm_cosine)
    """

    def factor(step: int) -> float:
        return min(1, (step + 1) / max(1, warmup * total_steps)) * (1 + math.cos(math.pi * step / total_steps)) / 2

    return LambdaLR(optimizer, factor)


def scheduler_config(
    make: Callable[..., Any], interval: Interval | None, optimizer: Optimizer, trainer: Trainer
) -> Any:
    """A scheduler that is given the length of training steps after each batch, unless told otherwise."""
    parameters = inspect.signature(make).parameters
    own = parameters.get("optimizer") or next(iter(parameters.values()))
    others = [one for one in parameters.values() if one is not own]
    length = _length_parameter(make, others)
    if missing := [one.name for one in others if _is_required(one) and one is not length]:
        raise InputError(f"scheduler needs {listed(missing)}; give that too, as in partial(StepLR, step_size=2).")
    # A `partial` that names an earlier argument leaves the later ones to be given by name.
    named: dict[str, Any]
    positional, named = ([], {own.name: optimizer}) if own.kind is own.KEYWORD_ONLY else ([optimizer], {})
    if length is not None:
        named[length.name] = _length_of_training(trainer, interval or "step")
    had_several_rates = _has_several_rates(optimizer, "lr")
    scheduler = make(*positional, **named)
    if had_several_rates and not _has_several_rates(optimizer, "initial_lr"):
        raise InputError(
            f"{type(scheduler).__name__} sets one rate for the head and the backbone, which undoes backbone_lr; "
            "give it a rate for each, as in max_lr=[0.1, 0.001]."
        )
    if isinstance(scheduler, ReduceLROnPlateau):
        if scheduler.mode != "min" or interval == "step":
            raise InputError("ReduceLROnPlateau follows the loss after each epoch; leave out mode and the interval.")
        return {"scheduler": scheduler, **_timing_of_a_plateau(trainer)}
    if interval is None and length is None:
        raise InputError(
            f"{type(scheduler).__name__} could count epochs or steps; give scheduler_interval='epoch' or 'step'."
        )
    return {"scheduler": scheduler, "interval": interval or "step"}


def _has_several_rates(optimizer: Optimizer, name: str) -> bool:
    return len({float(group.get(name, group["lr"]) or 0) for group in optimizer.param_groups}) > 1


def _length_parameter(make: Callable[..., Any], after_the_optimizer: list[inspect.Parameter]) -> Any:
    """The one that is still to be given the length of training, if any."""
    given = {name for name, value in getattr(make, "keywords", {}).items() if value is not None}
    if {"epochs", "steps_per_epoch"} <= given:  # which is the length too, to OneCycleLR
        return None
    candidates = [one for one in after_the_optimizer if one.name not in given]
    if by_name := [one for one in candidates if one.name in _LENGTHS]:
        return by_name[0]
    if not candidates or (second := candidates[0]) is not after_the_optimizer[0]:
        return None
    # A function of the user's own may call it anything. A library's second argument means what its name says.
    function = make.func if isinstance(make, partial) else make
    is_own = inspect.isroutine(function) and not function.__module__.startswith(("torch.", "transformers."))
    return second if second.name == "total_iters" or (is_own and _is_required(second)) else None


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind not in (
        parameter.VAR_POSITIONAL,
        parameter.VAR_KEYWORD,
    )


def _length_of_training(trainer: Trainer, interval: Interval) -> int:
    length = trainer.estimated_stepping_batches if interval == "step" else trainer.max_epochs
    if length is None or not 0 <= length < math.inf:
        limit = "max_steps" if interval == "step" else "max_epochs"
        raise InputError(f"the scheduler needs the length of training, which is open; give the Trainer {limit}.")
    return int(length)


def _timing_of_a_plateau(trainer: Trainer) -> dict[str, Any]:
    data = getattr(trainer, "datamodule", None)
    if not trainer.enable_validation or (isinstance(data, DataModule) and not data.val_dataloader()):
        return {"monitor": "train_loss"}
    epochs = trainer.check_val_every_n_epoch
    return {"monitor": "val_loss", "frequency": epochs or 1, "strict": epochs is not None}
