"""A second handle on a module, whose parts can be swapped with no effect on the first."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def shallow_copy(module: Module, drops_hook: Callable[[Any], bool] = lambda hook: False) -> Module:
    """It shares the tensors and the submodules, and lacks the forward hooks that `drops_hook` picks."""
    twin = object.__new__(type(module))
    own = vars(twin)
    own.update(vars(module))
    own.update({name: dict(own[name]) for name in ("_parameters", "_buffers", "_modules")})
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        own[name] = OrderedDict((key, hook) for key, hook in own[name].items() if not drops_hook(hook))
    return twin


def copy_structure(module: Module, drops_hook: Callable[[Any], bool]) -> Module:
    """Each submodule is a twin too."""
    twin = shallow_copy(module, drops_hook)
    twin._modules.update(
        {name: copy_structure(one, drops_hook) for name, one in module._modules.items() if one is not None}
    )
    return twin


def with_replaced(module: Any, old: nn.Module, new: nn.Module) -> Any:
    """A twin of the module and of each part on the way to `old`."""
    if module is old:
        return new
    if not any(part is old for part in module.modules()):
        return module
    twin = shallow_copy(module)
    twin._modules.update({name: with_replaced(child, old, new) for name, child in module.named_children()})
    return twin
