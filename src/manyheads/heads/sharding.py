"""Heads under `fully_shard`, whose weights are whole only during a forward pass."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from manyheads._utils.twins import Module, copy_structure

_FSDP, DTENSOR = "torch.distributed.fsdp", "torch.distributed.tensor"


def is_sharded(tensor: Tensor) -> bool:
    # These modules are slow to import, and nothing can be of their types until somebody else has done so.
    return DTENSOR in sys.modules and isinstance(tensor, sys.modules[DTENSOR].DTensor)


def gathered(tensor: Any) -> Tensor:
    """The whole of a tensor. If it is sharded, every rank must ask."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def in_one_forward_pass(head: Module, work: Callable[[Module, Tensor], Tensor], features: Tensor) -> Tensor:
    """`work(head, features)`, which may call the head any number of times.

    FSDP communicates in each call, so ranks with more blocks of rows would wait for the others for ever. It is
    therefore shown all of `work` as one forward pass, inside which the head is called without its hooks.
    """
    if _FSDP not in sys.modules:
        return work(head, features)
    sharded = [module for module in head.modules() if isinstance(module, sys.modules[_FSDP].FSDPModule)]
    return _inside(sharded, lambda x: work(_without_hooks(head, (_FSDP,)) if sharded else head, x), features)


def unsharded(module: Module, plain: Callable[[Any], Tensor]) -> Module:
    """A twin that never communicates: each sharded parameter is replaced by `plain` of it."""
    twin = _without_hooks(module, (_FSDP, DTENSOR))
    for part in twin.modules():
        part._parameters.update({name: plain(one) for name, one in part._parameters.items() if is_sharded(one)})  # type: ignore[arg-type, misc]
    return twin


def is_hook_of(hook: Any, packages: tuple[str, ...]) -> bool:
    return getattr(hook, "__module__", "").startswith(packages)


def _inside(sharded: list[nn.Module], work: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    """`work(features)` as a forward pass of each of these modules, from the outermost in."""
    if not sharded:
        return work(features)
    attributes = vars(sharded[0])
    attributes["_forward_pass"] = lambda x: _inside(sharded[1:], work, x)
    try:
        sys.modules[_FSDP].register_fsdp_forward_method(sharded[0], "_forward_pass")
        return attributes["_forward_pass"](features)
    finally:
        del attributes["_forward_pass"]


def _without_hooks(module: Module, packages: tuple[str, ...]) -> Module:
    return copy_structure(module, lambda hook: is_hook_of(hook, packages))
