"""The last layer of a classifier: heads, an exact fit, trustworthy probabilities and a sampler."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from manyheads.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Load torch with the first name that is used, so that `manyheads --help` does not wait for it."""
    if name == "__all__" or not name.startswith("_"):
        api = import_module("manyheads.api")
        if name in (*api.__all__, "__all__"):
            return globals().setdefault(name, getattr(api, name))
    raise AttributeError(f"module 'manyheads' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __getattr__("__all__")
