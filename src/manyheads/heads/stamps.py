"""What was found out about a head's weights, kept for as long as nothing suggests that they have changed.

torch counts each change that it makes to a tensor in place, but for those of a fused optimiser, so any optimiser's step
counts as a change too. A write through `.data` is not counted either. Such a write is usually one to all entries, as
that of a moving average is, so on a CPU a few entries are compared as well.
"""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from manyheads._utils.matrix import is_plain
from manyheads._utils.tracing import is_eager, version_of
from manyheads.heads.fingerprint import adapter_strengths, tensors_of

Finding = TypeVar("Finding")
_SAMPLED_ENTRIES = 8


class _Stamp:
    def __init__(self, head: Any) -> None:
        weights = tensors_of(head)
        self.findings: dict[str, Any] = {}
        self._fitted, self._marks = head._fitted, _marks(head)
        self._samples = [_sample_of(tensor.detach()) for tensor in weights if tensor.is_cpu]
        self._sampled = [sample.tolist() for sample in self._samples]

    def holds(self, head: Any) -> bool:
        if self._fitted is not head._fitted or self._marks != _marks(head):
            return False
        return self._sampled == [sample.tolist() for sample in self._samples]


# They lie outside the heads, so that no copy of a head takes one along.
_STAMPS: "weakref.WeakKeyDictionary[nn.Module, _Stamp]" = weakref.WeakKeyDictionary()


def recalled(head: nn.Module, name: str, find: Callable[[], Finding]) -> Finding:
    """`find()`, or what it gave for the same weights and fitted values before."""
    if not is_eager():
        return find()
    if (stamp := _STAMPS.get(head)) is None or not stamp.holds(head):
        forget(head)
        # Sharded weights are gathered, which all ranks must do together. An inference tensor counts no changes.
        if not all(is_plain(tensor) and not tensor.is_inference() for tensor in tensors_of(head)):
            return find()
        _watch_optimizers()
        stamp = _Stamp(head)
    if name not in stamp.findings:
        with torch.inference_mode(False):  # since it may be used with gradients later
            stamp.findings[name] = find()
        _STAMPS[head] = stamp
    return stamp.findings[name]


def forget(head: nn.Module) -> None:
    _STAMPS.pop(head, None)


def _sample_of(tensor: Tensor) -> Tensor:
    """A view of a few entries, at an odd step, which does not stay in one column."""
    values = tensor.view(-1) if tensor.is_contiguous() else tensor[(0,) * (tensor.ndim - 1)]
    return values[:: len(values) // _SAMPLED_ENTRIES | 1]


def _marks(head: Any) -> list[Any]:
    """A new storage can have the address of one that was freed, so the storage itself is part of the mark."""
    marks: list[Any] = [version_of(value) for value in head._fitted.values()]
    for tensor in tensors_of(head):
        marks += (version_of(tensor), weakref.ref(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape)
    return marks + adapter_strengths(head) if head._modules else marks


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_forget_the_trainable)


def _forget_the_trainable(*_: Any) -> None:
    """An optimiser may step copies of the weights and write those back, so its own parameters say too little."""
    for reference in _STAMPS.keyrefs():
        if (head := reference()) is not None and any(
            one.requires_grad or one.grad is not None for one in head.parameters()
        ):
            forget(head)
