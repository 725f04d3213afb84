"""`manyheads train`: one job or a sweep, under Hydra's launcher."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from manyheads.commands.arguments import GROUPS, Arguments, described
from manyheads.commands.config import (
    CONF,
    compose,
    initialised,
    is_a_grid,
    overrides_of,
    plain_errors,
    quoted,
    resolved,
)
from manyheads.commands.jobs import run_job
from manyheads.errors import InputError, cause_of
from manyheads.pipeline.folder import RECORD, SWEEP_RECORD, check_free, locked
from manyheads.pipeline.settings import FileSettings, TrainSettings

_WRITES_NOTHING = ["hydra.run.dir=.", "hydra.output_subdir=null", "+hydra.job_logging.handlers.file.delay=true"]


def train(arguments: Arguments, config_dir: Path | None) -> None:
    overrides = overrides_of(arguments, config_dir)
    config = compose(overrides, arguments.sweep)
    if arguments.help:
        _print_keys(config)
    elif arguments.show is not None:
        print(OmegaConf.to_yaml(config.hydra if arguments.show == "hydra" else resolved(config)), end="")
    else:
        _run(config, overrides, arguments.sweep)


def _print_keys(config: DictConfig) -> None:
    print(f"## Your own file: manyheads train data=file data.path=FILE data.target=COLUMN\n{described(FileSettings)}")
    print(f"## Any run\n{described(TrainSettings)}")
    for group, name in config.hydra.runtime.choices.items():
        if (file := CONF / group / f"{name}.yaml").is_file() and (group, name) != ("data", "file"):
            others = ", ".join(sorted(other.stem for other in file.parent.glob("*.yaml")))
            typed = GROUPS.get(f"{group}={name}")
            print(f"## {group}={name}  (of {others})\n{described(typed[1]) if typed else file.read_text('utf-8')}")


def _run(config: DictConfig, overrides: list[str], is_sweep: bool) -> None:
    with plain_errors():
        folder = Path(str(OmegaConf.select(config, "hydra.sweep.dir" if is_sweep else "hydra.run.dir")))
    folder = folder.expanduser()
    if "${" in str(folder):
        raise InputError(f"out is {folder}, and Hydra cannot write to a folder with '${{' in its name. Choose another.")
    if not is_sweep and (config.hydra.mode == RunMode.MULTIRUN or not is_a_grid(config)):
        raise InputError("these settings ask for a sweep; add -m.")
    is_under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if is_under_torchrun and is_sweep:
        raise InputError("a sweep cannot run under torchrun; use trainer.devices, or the joblib or submitit launcher.")
    if is_under_torchrun and os.environ["RANK"] != "0":
        _launch([*overrides, *_WRITES_NOTHING], is_sweep=False)
        return
    try:
        with locked(folder):
            (_sweep if is_sweep else _single)(folder, overrides, config)
    except KeyboardInterrupt:
        if is_sweep and not is_a_grid(config):
            raise
        if any((folder / name).is_file() for name in (RECORD, SWEEP_RECORD)):
            raise KeyboardInterrupt(f"To go on, repeat the command with out={folder} resume=true") from None
        raise


def _single(folder: Path, overrides: list[str], config: DictConfig) -> None:
    """Hydra writes its config before the job starts. So the folder is checked first, and tidied after a refusal."""
    resume = TrainSettings.of(resolved(config)).resume
    check_free(folder, resume, others=[".hydra", "train.log"])
    try:
        own = [f"hydra.run.dir={quoted(str(folder))}", *(["hydra.output_subdir=null"] if resume else [])]
        _launch([*overrides, *own], is_sweep=False)
    finally:
        if not (folder / RECORD).is_file():
            shutil.rmtree(folder / ".hydra", ignore_errors=True)
            (folder / "train.log").unlink(missing_ok=True)


def _sweep(folder: Path, overrides: list[str], config: DictConfig) -> None:
    from manyheads.commands import sweep  # and with it the report

    if config.resume and not is_a_grid(config):
        raise InputError(
            "only a sweep over listed values can be resumed, since a sweeper draws others. Start a new one."
        )
    sweep.begin(folder, overrides, bool(config.resume))
    failure = None
    try:
        _launch([*overrides, f"hydra.sweep.dir={quoted(str(folder))}"], is_sweep=True)
    except KeyboardInterrupt:
        if not is_a_grid(config) and any(folder.glob("*/.hydra")):  # it cannot be resumed, so this is its end
            with suppress(InputError):
                sweep.conclude(folder, None)
        raise
    except Exception as error:
        failure = str(error) if isinstance(error, InputError) else f"the launcher failed: {cause_of(error)}."
    if not (failure or is_a_grid(config) or sweep.has_validation(folder)):
        failure = "no run has validation rows, so the sweeper had nothing to go by."
    # A launcher raises when one of its jobs is killed, and the others still deserve their comparison.
    if any(folder.glob("*/.hydra")):
        sweep.conclude(folder, failure)
    else:
        (folder / SWEEP_RECORD).unlink()
        raise InputError(failure or "the sweep has no jobs.")


def _launch(overrides: list[str], is_sweep: bool) -> None:
    """What `hydra.main` does, less its argument parser, which reads sys.argv and fails on Python 3.14."""
    mode = "MULTIRUN" if is_sweep else "RUN"
    with plain_errors(), initialised():
        hydra = GlobalHydra.instance().hydra
        assert hydra is not None
        (hydra.multirun if is_sweep else hydra.run)("train", run_job, [*overrides, f"hydra.mode={mode}"])
