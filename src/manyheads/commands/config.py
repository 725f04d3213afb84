"""Finding the configuration and composing it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from manyheads.commands.arguments import COMMANDS, GROUPS, TEXT_KEYS, Arguments, text_value
from manyheads.errors import InputError

CONF = Path(__file__).resolve().parents[1] / "conf"
_NEVER_SWEPT = {"out", "data.decimal", "data.separator"}
Config = dict[str, Any]
# What a choice implies for the command. Files that said so would not compose in a tree without that group.
_IMPLIED = {
    **{f"method={name}": {"fit": "sgd"} for name in ("cosine", "focal", "asymmetric")},
    **{f"backbone={name}": {"fit": "sgd"} for name in ("mlp", "cnn", "embedding")},
    "data=tokens": {"backbone": "embedding"},
    "experiment=four_classes": {"fit": "sgd", "data": "toy2d"},
}


def overrides_of(arguments: Arguments, config_dir: Path | None) -> list[str]:
    """In Hydra's grammar, which refuses or retypes ordinary text. The user's folder adds config groups."""
    overrides = [_protected(setting, arguments.sweep) for setting in arguments.settings]
    for file in config_dir.rglob("*.yaml") if config_dir else ():
        if config_dir and (CONF / file.relative_to(config_dir)).is_file():
            raise InputError(f"{file} has the name of a built-in config, which would hide it. Rename it.")
    return [*overrides, f"hydra.searchpath=[{quoted(f'file://{config_dir}')}]"] if config_dir else overrides


def quoted(text: str) -> str:
    """Text that Hydra will neither parse nor interpolate."""
    inert = re.sub(r"(\\*)\$\{", lambda found: 2 * found[1] + r"\${", text)
    return QuotedString(inert, Quote.single).with_quotes()


def _protected(setting: str, sweep: bool) -> str:
    key, _, value = setting.partition("=")
    name = key.lstrip("+")
    if name == "class_weight":
        return re.sub(r"""(?<!['"])\{[^}]*\}""", lambda braces: quoted(braces[0]), setting)
    if name not in TEXT_KEYS:
        return setting

    def spelled(text: str) -> str:
        if isinstance(own := text_value(name, text), list):
            return f"[{','.join(map(quoted, own))}]"
        return text if (name, text) == ("data.time", "null") else quoted(own)

    # Under -m a comma sweeps, unless it is inside brackets or quotes.
    swept = sweep and name not in _NEVER_SWEPT
    if swept and (choice := re.fullmatch(r"choice\((.*)\)", value, re.DOTALL)):
        value = re.sub(r",\s+", ",", choice[1])
    values = re.findall(r"""(?:^|,)("[^"]*"(?=,|$)|'[^']*'(?=,|$)|(?:\[[^\]]*\]|[^,])*)""", value) if swept else [value]
    return f"{key}={','.join(map(spelled, values))}"


def compose(overrides: list[str], sweep: bool = False) -> DictConfig:
    """The config, with Hydra's own part. For a sweep, that of its first job."""
    with plain_errors():
        parsed = OverridesParser.create().parse_overrides(overrides)
        if (swept := next((one for one in parsed if one.is_sweep_override()), None)) and not sweep:
            raise InputError(f"{swept.input_line} lists several values; add -m to sweep over them.")
        with initialised():
            config = hydra.compose("train", list(map(_first, parsed)), return_hydra_config=True)
    if (interval := next((one for one in parsed if one.is_interval_sweep()), None)) and is_a_grid(config):
        raise InputError(f"{interval.input_line} needs a sweeper that draws from it; add hydra/sweeper=optuna.")
    return config


def is_a_grid(config: DictConfig) -> bool:
    return config.hydra.runtime.choices["hydra/sweeper"] == "basic"


def _first(override: Override) -> str:
    if isinstance(interval := override.value(), IntervalSweep):
        return f"{override.get_key_element()}={interval.start}"
    if override.is_discrete_sweep():
        return f"{override.get_key_element()}={next(override.sweep_string_iterator())}"
    return str(override.input_line)


def register_keys() -> None:
    for name, keys in (("train", COMMANDS["train"]), *GROUPS.values()):
        ConfigStore.instance().store(name, keys.defaults(), group="keys")


@contextmanager
def initialised() -> Iterator[None]:
    """Hydra has one store for the process. What is put there leaves it again, or it would clash with users' files."""
    register_keys()
    store = ConfigStore.instance()
    names = ["train.yaml", *(path.name for path in CONF.iterdir() if path.is_dir())]
    before = {name: store.repo.pop(name) for name in names if name in store.repo}
    try:
        for file in CONF.rglob("*.yaml"):
            _register(file)
        with hydra.initialize(None, job_name="train", version_base="1.3"):
            yield
    finally:
        store.repo = {name: node for name, node in store.repo.items() if name not in names} | before


def _register(file: Path) -> None:
    """Give Hydra the file, with the choices that it implies."""
    group, node = None if file.parent == CONF else file.parent.name, OmegaConf.load(file)
    package = "_global_" if group == "experiment" else None
    if implied := _IMPLIED.get(f"{group}={file.stem}"):
        defaults = [{f"override /{name}": choice} for name, choice in implied.items()]
        node, package = OmegaConf.merge({"defaults": defaults}, node if package else {group: node}), "_global_"
    ConfigStore.instance().store(file.stem, node, group, package)


def resolved(config: DictConfig) -> Config:
    """Plain Python, resolved exactly once, so that users' text is never read as an interpolation."""
    with plain_errors():
        own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        return OmegaConf.to_container(own, resolve=True)  # type: ignore[return-value]


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        extra = ""
        if group.startswith("data"):
            extra = " For a file, write data=file data.path=FILE."
        elif "launcher" in group:
            extra = " The joblib and submitit launchers come with the [joblib] and [slurm] extras."
        elif "sweeper" in group:
            extra = " Optuna's comes with the [optuna] extra."
        raise InputError(
            f"there is no {group} {name!r}; choose one of {', '.join(error.options or [])}.{extra}"
        ) from error
    except (HydraException, OmegaConfBaseException) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        if cause.startswith("Could not override 'data."):
            cause += ": the keys of a file, such as data.path, need data=file"
        elif cause.startswith("Could not override 'fit."):
            cause += ": each fit has its own keys, and those of gradient training need fit=sgd"
        elif cause.endswith(":") and error.__cause__:
            cause += f" {error.__cause__}".splitlines()[0].rstrip(".")
        cause += f" in {override}" if (override := getattr(error, "override", None)) else ""
        raise InputError(f"{cause}. `manyheads train --help` lists the keys.") from error
