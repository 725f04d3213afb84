"""The Lightning logger of a run. An exact fit has one only if it is asked for, since importing Lightning is slow."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from manyheads.errors import DataWarning, InputError, cause_of, ignoring, warn
from manyheads.pipeline.settings import TrainerSettings, TrainSettings, build, is_built

_CSV_LOGGER = "lightning.pytorch.loggers.CSVLogger"
_DEFAULTS = TrainerSettings.defaults()["logger"]


@contextmanager
def logging_run(settings: TrainSettings, folder: Path | None, recorded: dict[str, Any]) -> Iterator[Any]:
    """The logger, or None. It is given the `recorded` settings at once, so that one that is amiss costs no fit."""
    try:
        logger = _built(settings, folder)
        if logger and _takes_metrics_with_the_settings(logger):
            getattr(logger, "hparams", {}).update(_parameters(recorded))  # which it writes to a file only once
        elif logger:
            with ignoring("Experiment logs directory"):  # a resumed run logs its earlier epochs again
                logger.log_hyperparams(_parameters(recorded))
    except InputError:
        raise
    except Exception as error:  # each tracker has its own
        raise InputError(
            f"trainer.logger cannot be started ({cause_of(error)}). Check its package and its arguments."
        ) from error
    try:
        yield logger
    except BaseException:
        if logger:
            with suppress(Exception):
                logger.finalize("failed")
        raise


def log_final_metrics(logger: Any, recorded: dict[str, Any], metrics: dict[str, Any]) -> None:
    """A logger that fails now must not cost the run."""
    final = {f"final_{name}": float(metrics[name]) for name in ("l2", "temperature", "threshold") if name in metrics}
    for stage in metrics.keys() & {"val", "test"}:
        final |= {f"final_{stage}_{name}": value for name, value in metrics[stage].items() if isinstance(value, float)}
    try:
        if _takes_metrics_with_the_settings(logger):
            logger.log_hyperparams(_parameters(recorded), final)
        else:
            logger.log_metrics(final, step=0)
        logger.finalize("success")
    except Exception as error:
        warn(DataWarning(f"trainer.logger did not take the final metrics ({cause_of(error)})."))


def _built(settings: TrainSettings, folder: Path | None) -> Any:
    node = settings.trainer.logger
    if node is None or (node == _DEFAULTS and (settings.fit.kind == "exact" or folder is None)):
        return None
    node = node | {"_target_": node["_target_"] or _CSV_LOGGER}
    # Their defaults are for the CSV logger and TensorBoard's. MLflow's has neither argument.
    folders = {name: node.pop(name) for name in ("name", "version") if node[name] == _DEFAULTS[name]}
    if folder is None and not is_built(node) and "save_dir" not in node:
        raise InputError("trainer.logger has nowhere to write; give out, its save_dir, or a logger that is built.")
    logger = build(node, save_dir=str(folder), **folders)
    if not hasattr(logger, "log_hyperparams"):
        raise InputError(f"trainer.logger is {logger!r:.60}; give one of Lightning's loggers.")
    return logger


def _takes_metrics_with_the_settings(logger: Any) -> bool:
    """TensorBoard's table of settings shows only the metrics that came with them."""
    return "metrics" in inspect.signature(logger.log_hyperparams).parameters


def _parameters(recorded: dict[str, Any]) -> dict[str, Any]:
    """Class names must not become keys, of which MLflow allows few spellings."""
    weights = recorded["class_weight"]
    return recorded | {
        "class_weight": json.dumps(weights, ensure_ascii=False) if isinstance(weights, dict) else weights
    }
