"""Heads under tensor parallelism: every rank has all rows, and the weights of some of the classes."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from manyheads.errors import InputError
from manyheads.heads.linear import HeadLinear, first_parameter, why_not_fusable
from manyheads.heads.sharding import DTENSOR, gathered, is_hook_of, is_sharded, unsharded
from manyheads.matrix import is_sparse

_SAME_ROWS = 1e-4  # relative to the norm of the rows
_CPU_CHECKSUM_ENTRIES, _GPU_CHECKSUM_ENTRIES = 2**16, 2**22  # that are summed at once


def all_rows(head: nn.Module, features: Tensor) -> Tensor:
    """The features as a tensor-parallel plan hands them to the head, which under sequence parallelism gathers them."""
    if is_sharded(first_parameter(head)):
        for module in head.modules():
            for hook in module._forward_pre_hooks.values():
                if is_hook_of(hook, (DTENSOR,)):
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
            vars(self.head)["_logit_scale"] = self._replicated(gathered(scale))

    def shared(self, features: Tensor, *others: Tensor) -> Tensor:
        """The features, such that their gradient is summed over the shards. They and the `others` must be the same on
        every rank, which a weight that only FSDP has sharded does not promise."""
        entries = features.detach().to_sparse_coo().coalesce() if is_sparse(features) else None
        parts = (features,) if entries is None else (entries.indices(), entries.values())
        marks = self.stacked(torch.stack([_checksum(one.detach()) for one in (*parts, *others)]))
        if ((marks - marks[:1]).abs() > _SAME_ROWS * marks[:1, :, :1]).any():
            raise InputError(
                "this weight is sharded over the classes, and its ranks were given different rows. Give them all the "
                "same features and target. Under FSDP, call the head inside the forward of the module that shards it."
            )
        return self._replicated(features)

    def stacked(self, own: Tensor) -> Tensor:
        """(ranks, ...) from each rank's (...), with gradients."""
        from torch.distributed.tensor import Shard

        return self._from_local(own[None], self._mesh, [Shard(0)]).full_tensor()

    def side_by_side(self, own: Tensor, widths: list[int]) -> Tensor:
        """(n, Σ widths) from each rank's (n, its width)."""
        padded = self.stacked(nn.functional.pad(own, (0, max(widths) - own.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(padded, widths, strict=True)], 1)

    def _replicated(self, tensor: Tensor) -> Tensor:
        """What every rank uses for its own classes gets the sum of their gradients."""
        from torch.distributed.tensor import Partial, Replicate

        return self._from_local(tensor, self._mesh, [Replicate()]).to_local(grad_placements=[Partial()])


def _checksum(tensor: Tensor) -> Tensor:
    """The norm, and two sums that depend on each entry's place. Normalised features all have the same norm."""
    values = tensor.flatten()
    size, sums = _CPU_CHECKSUM_ENTRIES if values.is_cpu else _GPU_CHECKSUM_ENTRIES, values.new_zeros(3).float()
    for start in range(0, len(values), size):
        part = values[start : start + size].float().nan_to_num(0, 0, 0)
        places = torch.arange(start + 1, start + 1 + len(part), device=part.device)
        signs = (((places * multiplier >> 16) & 1) * 2.0 - 1 for multiplier in (2_654_435_761, 2_246_822_519))
        sums += torch.stack([(part * factors).sum() for factors in (part, *signs)])
    return torch.cat([sums[:1].sqrt(), sums[1:]])
