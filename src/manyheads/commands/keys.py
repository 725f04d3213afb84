"""The keys of each command, as Hydra's defaults and as help. They come from the typed settings."""

import json
from dataclasses import dataclass
from typing import Any

from manyheads._utils.keys import NUMBER, TEXT, Keys, Rule, key
from manyheads.errors import InputError
from manyheads.io.options import ParseOptions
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
