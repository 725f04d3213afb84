"""Heads whose weights are spread over ranks: by `fully_shard`, which makes them whole only during a forward pass, or
over their classes by tensor parallelism."""

import sys
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from manyheads._utils.matrix import is_sparse, slices
from manyheads._utils.modules import Module, copy_structure
from manyheads.errors import InputError
from manyheads.heads.linear import HeadLinear, first_parameter, why_not_fusable
from manyheads.losses.tasks import Task

_FSDP, DTENSOR = "torch.distributed.fsdp", "torch.distributed.tensor"
_SAME_ROWS = 1e-4  # relative to the norm of the rows
_CPU_CHECKSUM_ENTRIES, _GPU_CHECKSUM_ENTRIES = 2**16, 2**22  # that are summed at once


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
    """A copy that never communicates: each sharded parameter is replaced by `plain` of it."""
    copy = _without_hooks(module, (_FSDP, DTENSOR))
    for part in copy.modules():
        part._parameters.update({name: plain(one) for name, one in part._parameters.items() if is_sharded(one)})  # type: ignore[arg-type, misc]
    return copy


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


def all_rows(head: nn.Module, features: Tensor) -> Tensor:
    """The features as a tensor-parallel plan hands them to the head, which under sequence parallelism gathers them."""
    if is_sharded(first_parameter(head)):
        for module in head.modules():
            for hook in module._forward_pre_hooks.values():
                if is_hook_of(hook, (DTENSOR,)):
                    _refuse_sparse(features)
                    features = hook(module, (features,))
    return gathered(features)


class ClassShard:
    """One rank's part of a head whose weight is a DTensor. `head` scores its `classes` with no communication."""

    def __init__(self, whole: HeadLinear) -> None:
        from torch.distributed.tensor import DTensor, Shard

        self._from_local, weight = DTensor.from_local, first_parameter(whole)
        assert isinstance(weight, DTensor)
        self._mesh, self._scores = weight.device_mesh, whole.out_features
        if any(getattr(one, "placements", None) != (Shard(0),) for one in whole.parameters()):
            raise InputError(
                f"this head's weight is a DTensor with the placements {weight.placements}. Shard all of its parameters "
                "over the classes alone, as ColwiseParallel does. Under FSDP, call it inside the sharded forward."
            )
        self.sizes = [len(part) for part in torch.empty(self._scores, device="meta").chunk(self._mesh.size())]
        if len(self.sizes) < self._mesh.size():
            raise InputError(
                f"{self._scores} classes leave one of {self._mesh.size()} ranks with none; use fewer ranks."
            )
        self.rank = self._mesh.get_local_rank()
        self.all_classes = [slice(*ends) for ends in pairwise(accumulate(self.sizes, initial=0))]
        self.classes = self.all_classes[self.rank]
        self.head: Any = unsharded(whole, DTensor.to_local)
        if reason := why_not_fusable(self.head):
            raise InputError(f"this head cannot be scored a shard of its classes at a time: {reason}. Remove that.")
        if isinstance(scale := self.head._logit_scale, Tensor):
            vars(self.head)["_logit_scale"] = self.replicated(gathered(scale))

    def shared(self, features: Tensor, task: Task | None = None) -> Tensor:
        """The features, such that their gradient is summed over the shards. They and the task must be the same on
        every rank, which a weight that only FSDP has sharded does not promise."""
        _refuse_sparse(features)
        parts = [features] if task is None else [features, task.weight, _target_by_row(task)]
        marks = self.stacked(torch.stack([_checksum(part.detach()) for part in parts]))
        differ = ((marks - marks[:1]).abs() > _SAME_ROWS * marks[:1, :, :1]).any()
        if not differ and task is not None and task.target.ndim == 1:  # the ranks now have equally many rows
            differ = (self.stacked(task.target) != task.target).any()
        if differ:
            raise InputError(
                "this weight is sharded over the classes, and its ranks were given different rows. Give them all the "
                "same features and target. Under FSDP, call the head inside the forward of the module that shards it."
            )
        return self.replicated(features)

    def stacked(self, own: Tensor) -> Tensor:
        """(ranks, ...) from each rank's (...), with gradients."""
        from torch.distributed.tensor import Shard

        return self._from_local(own[None], self._mesh, [Shard(0)]).full_tensor()

    def side_by_side(self, own: Tensor, widths: list[int]) -> Tensor:
        """(n, Σ widths) from each rank's (n, its width)."""
        padded = self.stacked(nn.functional.pad(own, (0, max(widths) - own.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(padded, widths, strict=True)], 1)

    def replicated(self, tensor: Tensor) -> Tensor:
        """What every rank uses for its own classes gets the sum of their gradients."""
        from torch.distributed.tensor import Partial, Replicate

        return self._from_local(tensor, self._mesh, [Replicate()]).to_local(grad_placements=[Partial()])


def _refuse_sparse(features: Tensor) -> None:
    if is_sparse(features):
        raise InputError("tensor parallelism takes no sparse features; pass features.to_dense().")


def _target_by_row(task: Task) -> Tensor:
    """(N,): a number for each row that depends on its whole target."""
    if task.target.ndim == 1:
        return task.target
    signs, most = _signs(0, task.num_classes, task.weight.device)[0], _entries_at_once(task.weight) // task.num_classes
    sums = [(task.dense_target(run).detach().float() * signs).sum(1) for run in slices(len(task), max(1, most))]
    return torch.cat(sums) if sums else task.weight


def _checksum(tensor: Tensor) -> Tensor:
    """The norm, and two sums that depend on each entry's place. Normalised features all have the same norm."""
    values, sums = tensor.flatten(), torch.zeros(3, dtype=torch.float32, device=tensor.device)
    for run in slices(len(values), _entries_at_once(values)):
        part = values[run].float().nan_to_num(0, 0, 0).asinh()  # so that one huge entry cannot hide the others
        sums += torch.stack([(part * factors).sum() for factors in (part, *_signs(run.start, run.stop, part.device))])
    return torch.cat([sums[:1].sqrt(), sums[1:]])


def _signs(start: int, stop: int, device: torch.device) -> list[Tensor]:
    """Two patterns of ±1 over these places, which look random and are the same on every rank."""
    places = torch.arange(start + 1, stop + 1, device=device)
    return [((places * multiplier >> 16) & 1) * 2.0 - 1 for multiplier in (2_654_435_761, 2_246_822_519)]


def _entries_at_once(tensor: Tensor) -> int:
    return _CPU_CHECKSUM_ENTRIES if tensor.is_cpu else _GPU_CHECKSUM_ENTRIES
