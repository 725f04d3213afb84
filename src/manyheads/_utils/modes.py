"""Evaluation mode for a while."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock

from torch import nn

_LOCK = RLock()
_USERS: Counter[nn.Module] = Counter()  # threads may predict at once, and only the last may let a module train again
_MODES: dict[nn.Module, bool] = {}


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
