"""Change how one module behaves by giving it a subclass of its own class, under the same name.

A hook would not do. PEFT calls `forward` directly, and transformers' Trainer reads its signature and the class's name.
"""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

Members = Callable[[Any], dict[str, Any]]  # a function at the top of a module, from the class to what the subclass adds


def extend(module: Any, members: Members) -> None:
    """In place, and once. The module can still be copied and pickled."""
    if is_extended(module, members):
        return
    module.__class__ = _subclass(module.__class__, members)
    if "_old_forward" in vars(module):  # which accelerate's hooks call, in a model that has a device map
        module._old_forward = type(module).forward.__get__(module)


def is_extended(module: Any, members: Members) -> bool:
    return members in getattr(type(module), "_extensions", ())


def override_forward(parent: Any, forward: Callable[[Any, dict[str, Any]], Any]) -> Any:
    """A method with the signature of the parent's `forward`, which calls `forward(module, arguments by name)`."""
    names = list(inspect.signature(parent.forward).parameters)[1:]

    @wraps(parent.forward)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return forward(self, dict(zip(names, args, strict=False)) | kwargs)

    return method


@cache
def _subclass(parent: Any, members: Members) -> type:
    original, extensions = getattr(parent, "_original_class", parent), (*getattr(parent, "_extensions", ()), members)

    def reduce(self: Any, protocol: int) -> Any:
        return _unpickled, (original, extensions), self.__getstate__()

    names = {"__module__": parent.__module__, "__qualname__": parent.__qualname__}
    own = {"__reduce_ex__": reduce, "_original_class": original, "_extensions": extensions}
    return type(parent.__name__, (parent,), members(parent) | own | names)


def _unpickled(kind: Any, extensions: tuple[Members, ...]) -> Any:
    for members in extensions:
        kind = _subclass(kind, members)
    return object.__new__(kind)
