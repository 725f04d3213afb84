"""Handling other people's modules: their modes, a second handle on one, a subclass for one alone, and its batches.

Such a subclass has the name of the module's own class. A hook would not do: PEFT calls `forward` directly, and
transformers' Trainer reads its signature and the class's name.
"""

import inspect
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, wraps
from threading import RLock
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from manyheads.errors import InputError, listed

_LOCK = RLock()
_USERS: Counter[nn.Module] = Counter()  # threads may predict at once, and only the last may let a module train again
_MODES: dict[nn.Module, bool] = {}
Module = TypeVar("Module", bound=nn.Module)
Members = Callable[[Any], dict[str, Any]]  # a function at the top of a module, from the class to what the subclass adds
_TARGET_KEYS = ("target", "labels", "label")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode again, where `model.train()` would also wake a frozen BatchNorm."""
    modules = list(model.modules())
    with _LOCK:
        _MODES.update({module: module.training for module in modules if module not in _USERS})
        _USERS.update(modules)
        if any(module.training for module in modules):
            model.eval()
    try:
        yield
    finally:
        with _LOCK:
            _USERS.subtract(modules)
            for module in modules:  # parents come first, so the last word on each module is its own
                if not _USERS[module]:
                    del _USERS[module]
                    if module.training != (training := _MODES.pop(module)):
                        module.train(training)


def shallow_copy(module: Module, drops_hook: Callable[[Any], bool] = lambda hook: False) -> Module:
    """It shares the tensors and the submodules, and lacks the forward hooks that `drops_hook` picks."""
    copy = object.__new__(type(module))
    own = vars(copy)
    own.update(vars(module))
    own.update({name: dict(own[name]) for name in ("_parameters", "_buffers", "_modules")})
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        own[name] = OrderedDict((key, hook) for key, hook in own[name].items() if not drops_hook(hook))
    return copy


def copy_structure(module: Module, drops_hook: Callable[[Any], bool]) -> Module:
    """Each submodule is a copy too."""
    copy = shallow_copy(module, drops_hook)
    copy._modules.update(
        {name: copy_structure(one, drops_hook) for name, one in module._modules.items() if one is not None}
    )
    return copy


def with_replaced(module: Any, old: nn.Module, new: nn.Module) -> Any:
    """A copy of the module and of each part on the way to `old`."""
    if module is old:
        return new
    if not any(part is old for part in module.modules()):
        return module
    copy = shallow_copy(module)
    copy._modules.update({name: with_replaced(child, old, new) for name, child in module.named_children()})
    return copy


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


class _Keywords(dict[str, Any]):
    """The arguments of a backbone, where any other dict is its one argument."""


def as_tuple(batch: Any) -> Any:
    """(features, target) or (features, target, sample_weight)."""
    if not isinstance(batch, Mapping):
        if not (isinstance(batch, list | tuple) and len(batch) > 1):
            raise InputError(f"a batch is {batch!r:.40}…; give (features, target), or a dict with 'labels'.")
        return batch
    targets = [batch[key] for key in _TARGET_KEYS if key in batch]
    if len(targets) != 1:
        raise InputError(f"a batch has the keys {listed(list(batch))}; give just one of {listed(_TARGET_KEYS)}.")
    return (features_in(batch), targets[0], *([batch["sample_weight"]] if "sample_weight" in batch else []))


def weighted_batch(batch: Any) -> Any:
    """As `as_tuple`, for training. A third item must be unmistakable, since loaders often give ids there."""
    if isinstance(batch, list | tuple) and len(batch) > 2:
        third = batch[2]
        if len(batch) > 3 or not (
            isinstance(third, Tensor) and (third.is_floating_point() or third.dtype == torch.bool)
        ):
            raise InputError(
                f"a batch has {len(batch)} items, and the third is {getattr(third, 'dtype', type(third).__name__)}. "
                "Give (features, target), and leave out ids; row weights go third, as floats."
            )
    return as_tuple(batch)


def features_in(batch: Any) -> Any:
    """Of a batch that may have no target."""
    if not isinstance(batch, Mapping):
        return batch[0] if isinstance(batch, list | tuple) else batch
    if "features" in batch:
        return batch["features"]
    return _Keywords({key: value for key, value in batch.items() if key not in (*_TARGET_KEYS, "sample_weight")})


def embedded_by(backbone: Callable[..., Any] | None, features: Any) -> Tensor:
    if backbone is not None:
        features = backbone(**features) if isinstance(features, _Keywords) else backbone(features)
    if isinstance(features, Mapping):
        raise InputError(
            f"the features are a dict of {listed(list(features))}, and must be one tensor. "
            'Give a backbone that returns just that, or with no backbone, call it "features" in the batch.'
        )
    return features


def on_device(batch: Any, move: Callable[[Tensor], Tensor]) -> Any:
    """With `move` applied to each tensor in it."""
    if isinstance(batch, Mapping):
        moved = {key: on_device(value, move) for key, value in batch.items()}
        return _Keywords(moved) if isinstance(batch, _Keywords) else moved
    if type(batch) in (list, tuple):
        return type(batch)(on_device(part, move) for part in batch)
    return move(batch) if isinstance(batch, Tensor) else batch
