"""The keys of each command, and the command line as people type it."""

import csv
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from manyheads._utils.keys import NAMES, NUMBER, PATHS, TEXT, Keys, Rule, key
from manyheads.errors import InputError
from manyheads.io.formats import ParseOptions
from manyheads.pipeline import settings
from manyheads.pipeline.settings import Device


@dataclass(frozen=True, kw_only=True)
class RepeatSettings(Keys):
    run: str = key(None, "the folder of the run to repeat", TEXT)
    out: str = key(None, "a new folder", TEXT)


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Keys):
    model: str = key(None, "a run's model folder", TEXT)
    output: str = key(None, "ends in .onnx", TEXT)
    encoded: bool = key(False, "for a table: read encoded features, not its columns")
    overwrite: bool = key(False, "replace a file that is there")


@dataclass(frozen=True, kw_only=True)
class SampleSettings(Keys):
    temperature: float | None = key(None, "1 by default; 0 always takes the likeliest word", NUMBER)
    entropy_bits: float | None = key(None, "find, at each step, the temperature that gives this entropy", NUMBER)
    min_probability: float | None = key(None, "find the one that gives the least likely word this chance", NUMBER)
    top_k: float | None = key(None, "keep the k likeliest words", NUMBER)
    top_p: float | None = key(None, "keep the fewest words that hold this share of the probability", NUMBER)
    min_p: float | None = key(None, "keep the words that are at least this times as likely as the likeliest", NUMBER)
    seed: int = key(0, "of the draws", Rule("a whole number from 0", lambda seed: 0 <= seed < 2**63))
    draws: int = key(
        10_000,
        "in the six-word example, which is shown when there is no model",
        Rule("a whole number from 1 to 10,000,000", lambda count: 0 < count <= 10**7),
    )
    model: str | None = key(None, "from `manyheads train data=tokens`", TEXT)
    prompt: str | None = key(None, "the words to go on from", TEXT)
    length: int = key(30, "words to generate", Rule("a whole number from 1 to 100,000", lambda n: 0 < n <= 10**5))
    device: Device = key("auto", "or cpu, or cuda")

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(value is not None for value in (self.temperature, self.entropy_bits, self.min_probability)) > 1:
            raise InputError("temperature, entropy_bits and min_probability each set the temperature; give only one.")


COMMANDS: dict[str, type[Keys]] = {
    "train": settings.TrainSettings,
    "repeat": RepeatSettings,
    "evaluate": settings.EvaluateSettings,
    "predict": settings.PredictSettings,
    "sample": SampleSettings,
    "export": ExportSettings,
}
# By the choice in conf/ that takes its keys from them, under the name that follows `/keys/` there.
GROUPS: dict[str, tuple[str, type[Keys]]] = {
    "fit=exact": ("exact", settings.ExactSettings),
    "fit=sgd": ("sgd", settings.SGDSettings),
    "fit=finetune": ("finetune", settings.FinetuneSettings),
    "trainer=default": ("trainer", settings.TrainerSettings),
    "data=file": ("file", settings.FileSettings),
    "backbone=none": ("backbone", settings.BackboneSettings),
}


def keys_with(rule: Rule) -> set[str]:
    every = (*COMMANDS.values(), *(keys for _, keys in GROUPS.values()))
    return {keys.prefix + one.name for keys in every for one in keys.fields() if one.metadata["rule"] is rule}


def described(keys: type[Keys], given: dict[str, Any] | None = None) -> str:
    values = keys.defaults() | (given or {})
    defaults = {name: value if isinstance(value, str) else json.dumps(value) for name, value in values.items()}
    # The spelling of a file seldom needs to be said.
    fields = sorted(keys.fields(), key=lambda one: one.name in ParseOptions.defaults())
    return "".join(f"{keys.prefix}{one.name}: {defaults[one.name]}  # {one.metadata['about']}\n" for one in fields)


_LIST_KEYS = keys_with(NAMES) | keys_with(PATHS)
TEXT_KEYS = _LIST_KEYS | keys_with(TEXT) | {"data.root"}
_FLAGS_WITH_VALUES = {"--config-dir": "config_dir", "-cd": "config_dir", "--cfg": "show", "-c": "show"}
_FLAGS = {"--multirun": "sweep", "-m": "sweep", "--help": "help", "-h": "help"}


@dataclass
class Arguments:
    settings: list[str] = field(default_factory=list)
    sweep: bool = False
    help: bool = False
    config_dir: str | None = None
    show: str | None = None

    @classmethod
    def parse(cls, words: list[str]) -> "Arguments":
        """Flags may stand anywhere."""
        parsed, remaining = cls(), iter(words)
        for word in remaining:
            flag, _, value = word.partition("=")
            if word in _FLAGS:
                setattr(parsed, _FLAGS[word], True)
            elif flag in _FLAGS_WITH_VALUES:
                setattr(parsed, _FLAGS_WITH_VALUES[flag], value or next(remaining, ""))
            elif word.startswith("-") or not ("=" in word or word.startswith("~")):
                raise InputError(
                    f"cannot read {word!r}. Settings are written key=value; quote a value that has spaces."
                )
            else:
                parsed.settings.append(word)
        return parsed

    def values(self) -> dict[str, Any]:
        pairs = (setting.lstrip("+").partition("=") for setting in self.settings)
        return {name: text_value(name, value) if name in TEXT_KEYS else _typed(value) for name, _, value in pairs}


def text_value(name: str, text: str) -> str | list[str]:
    """Of one of the `TEXT_KEYS`."""
    if name in _LIST_KEYS and re.fullmatch(r"\[.*\]", text, re.DOTALL):
        return [_unquoted(item.strip()) for item in next(csv.reader([text[1:-1]], skipinitialspace=True), [])]
    return _unquoted(text)


def _unquoted(text: str) -> str:
    return text[1:-1] if re.fullmatch(r"""(["'])((?!\1).)*\1""", text, re.DOTALL) else text


def _typed(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False, "null": None}.get(text.lower(), _unquoted(text))
