"""Settings as typed dataclasses. A field is one key of the command, with its default, its help and its check."""

import difflib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import Field, dataclass, field, fields
from types import UnionType
from typing import Any, ClassVar, Literal, NamedTuple, Self, Union, get_args, get_origin

from manyheads.errors import InputError


class Rule(NamedTuple):
    """What a value must be beyond its type. Numbers are held to `holds`."""

    expected: str
    holds: Callable[[Any], bool] = lambda _: True


COUNT = Rule("a whole number from 1", lambda count: count > 0)
POSITIVE = Rule("a positive number", lambda number: 0 < number < math.inf)
SHARE = Rule("a share from 0 to 1", lambda share: 0 <= share <= 1)
UP_TO_HALF = Rule("a share from 0 to 0.5", lambda share: 0 <= share <= 0.5)
NUMBER = Rule("a number")
# The command takes the values of these three as they are typed.
TEXT = Rule("a name or a path")
PATHS = Rule("a path, or several in brackets")
NAMES = Rule("a column's name, or several in brackets")


_IS_COMMAND = ContextVar("is_command", default=False)
_KEYWORDS = {"data.path": "data", "data.val_path": "validation", "data.test_path": "test"}


@contextmanager
def as_command() -> Iterator[None]:
    """Messages then name the command's keys, and otherwise the keywords of Python."""
    token = _IS_COMMAND.set(True)
    try:
        yield
    finally:
        _IS_COMMAND.reset(token)


def spelled(name: str, value: Any = None) -> str:
    """A key of the command, with any value, as this user would write it."""
    if _IS_COMMAND.get():
        return name if value is None else f"{name}={str(value).lower() if isinstance(value, bool) else value}"
    keyword = _KEYWORDS.get(name, name.removeprefix("data."))
    return keyword if value is None else f"{keyword}={value!r}"


def key(default: Any, about: str, rule: Rule | None = None) -> Any:
    metadata = {"about": about, "rule": rule, "default": default}
    return field(default_factory=lambda: dict(default) if isinstance(default, dict) else default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Keys:
    prefix: ClassVar[str] = ""  # of the keys in the command, such as "fit."

    def __post_init__(self) -> None:
        for one in self.fields():
            value, rule = _plain(getattr(self, one.name)), one.metadata["rule"]
            object.__setattr__(self, one.name, value)
            is_number = isinstance(value, int | float)
            if not _has_type(value, one.type) or (is_number and rule and not rule.holds(value)):
                shown = "not set" if value is None else f"{value!r:.60}"
                raise InputError(f"{self.key(one.name)} is {shown}; give {_expected(one)}.")

    @classmethod
    def key(cls, name: str, value: Any = None) -> str:
        return spelled(cls.prefix + name, value)

    @classmethod
    def fields(cls) -> list[Field[Any]]:
        return [one for one in fields(cls) if "about" in one.metadata]

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {one.name: one.metadata["default"] for one in cls.fields()}

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """A dict that is given for a key whose default is one changes only the entries that it names."""
        names, defaults = [one.name for one in fields(cls)], cls.defaults()
        for name in given.keys() - set(names):
            close = difflib.get_close_matches(name, names, 1)
            remedy = f"Did you mean {cls.key(close[0])}?" if close else f"The keys there are {', '.join(names)}."
            raise InputError(f"there is no setting {cls.key(name)}. {remedy}")
        merged = {
            name: defaults[name] | value
            for name, value in given.items()
            if isinstance(value, dict) and isinstance(defaults.get(name), dict)
        }
        return cls(**{**given, **merged})


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _has_type(value: Any, kind: Any) -> bool:
    if get_origin(kind) in (Union, UnionType):
        return any(_has_type(value, part) for part in get_args(kind))
    if get_origin(kind) is Literal:
        return isinstance(value, str) and value in get_args(kind)
    if kind is Any or isinstance(value, bool):
        return kind in (Any, bool)
    return isinstance(value, int | float if kind is float else get_origin(kind) or kind)


def _expected(one: Field[Any]) -> str:
    if rule := one.metadata["rule"]:
        return rule.expected
    choices = [
        name for part in (one.type, *get_args(one.type)) if get_origin(part) is Literal for name in get_args(part)
    ]
    return " or ".join([*choices, *(["true", "false"] if bool in (one.type, *get_args(one.type)) else [])])


def names_in(value: Any) -> list[str]:
    """Of a key that takes one column or several."""
    if value is None:
        return []
    return [str(value)] if isinstance(value, str | int) else [str(name) for name in value]
