"""A few bytes that tell whether a module's weights have changed, where a copy, a move or a cast is no change.

Version counters miss edits through `.data`, and a tolerance would miss small steps. So each tensor is hashed exactly,
once for each value that casts to half precision and back can give it. It is unchanged while it has one of those hashes.

Hashing is slow, so its verdict is kept under a stamp for as long as nothing suggests that the weights have changed.
torch counts each change that it makes to a tensor in place, but for those of a fused optimiser, so any optimiser's step
counts as a change too. A write through `.data` is not counted either. Such a write is usually one to all entries, as
that of a moving average is, so on a CPU a few entries are compared as well.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from manyheads._utils.devices import is_eager, version_of
from manyheads._utils.matrix import is_plain
from manyheads.heads.sharding import gathered

_CPU_CHUNK, _GPU_CHUNK = 2**17, 2**24  # entries that are hashed at once
_SMALL_TENSOR = 2**12  # entries
_ROUNDINGS, _HASH_BYTES = 6, 4
Finding = TypeVar("Finding")
_SAMPLED_ENTRIES = 8


def fingerprint(head: nn.Module) -> Tensor:
    """(tensors, 6, 4) bytes. As bytes, the hashes survive a cast of a whole state dict too."""
    return _hashes(_weights_of(head), every_rounding=True).view(torch.uint8).view(-1, _ROUNDINGS, _HASH_BYTES)


def matches(head: nn.Module, known: Tensor) -> Tensor:
    """A boolean with no dimensions: whether the head has the weights of the `known` fingerprint."""
    if known.shape != (len(tensors := _weights_of(head)), _ROUNDINGS, _HASH_BYTES):
        return torch.zeros((), dtype=torch.bool, device=known.device)
    return (_hashes(tensors, every_rounding=False).to(known.device) == known.view(torch.int32)[..., 0]).any(-1).all()


def tensors_of(head: nn.Module) -> list[Tensor]:
    """Every tensor that the scores can depend on: those of adapters and pruning too."""
    tensors = []
    for module in head.modules() if head._modules else (head,):
        # A replica of DataParallel keeps its parameters under another name.
        own = {**vars(module).get("_former_parameters", module._parameters), **module._buffers}
        tensors += [own[name] for name in sorted(own) if own[name] is not None]
    return tensors


def adapter_strengths(head: nn.Module) -> list[list[float]]:
    """For each layer of PEFT's, which switches and scales its adapters with no change to a tensor."""
    return [_strengths(module) for module in head.modules() if "_active_adapter" in vars(module)]


def _strengths(layer: Any) -> list[float]:
    active = [] if layer.disable_adapters else layer.active_adapters
    scaling = getattr(layer, "scaling", {})
    return [float(number) for name in active for number in (scaling.get(name, 1), *map(ord, name))]


def _weights_of(head: nn.Module) -> list[Tensor]:
    return tensors_of(head) + [torch.tensor(strengths, device="cpu") for strengths in adapter_strengths(head)]


def _hashes(tensors: Sequence[Tensor], every_rounding: bool) -> Tensor:
    """(tensors, 6) or (tensors, 1). Zeros add nothing to a hash, so small tensors are padded and hashed together."""
    flat = [gathered(tensor).detach().reshape(-1).to(tensors[0].device) for tensor in tensors]
    if max(one.shape[0] for one in flat) <= _SMALL_TENSOR and is_eager():
        return _hash(nn.utils.rnn.pad_sequence([one.float() for one in flat], batch_first=True), every_rounding)
    return torch.cat([_hash(one[None], every_rounding) for one in flat])


def _roundings(values: Tensor) -> Tensor:
    """No further chain of casts gives another value."""
    half, bfloat = values.half(), values.bfloat16()
    rounded = (values, half, bfloat, half.bfloat16(), bfloat.half(), half.bfloat16().half())
    return torch.stack(rounded, 1)  # which widens them


def _hash(rows: Tensor, every_rounding: bool) -> Tensor:
    """Σ (2i + 1) × bits[i] of each row, modulo 2³²: one hash, or one for each rounding."""
    length = rows.shape[1]
    chunk = length if torch.compiler.is_compiling() else _CPU_CHUNK if rows.is_cpu else _GPU_CHUNK
    odd = torch.arange(1, 2 * min(chunk, length) + 1, 2, dtype=torch.int32, device=rows.device)
    total = odd.new_zeros(())
    for part in rows.split(max(1, chunk), 1):
        values = part.float()
        bits = (_roundings(values) if every_rounding else values[:, None]).view(torch.int32)
        # The high bits are folded down, since in a product modulo 2³² two changes of sign would cancel.
        total = total + (bits >> 15).bitwise_xor_(bits).mul_(odd[: part.shape[1]]).sum(-1, dtype=torch.int32)
        odd += 2 * part.shape[1]
    return total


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
        forget_findings(head)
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


def forget_findings(head: nn.Module) -> None:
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
            forget_findings(head)
