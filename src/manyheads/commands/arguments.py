"""The command line as people type it."""

import csv
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from manyheads._utils.keys import NAMES, PATHS, TEXT
from manyheads.commands.keys import keys_with
from manyheads.errors import InputError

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
