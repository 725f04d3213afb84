"""The processes that share one fit, each holding some of the rows, and the device of each."""

import gc
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, distributed

from manyheads.errors import InputError

_LONGEST_MESSAGE = 1000  # characters


@dataclass(frozen=True)
class Ranks:
    count: int = 1
    index: int = 0
    group: Any = None  # None for the default process group
    device: torch.device | None = None  # that the group's backend can send from

    @classmethod
    def current(cls) -> "Ranks":
        """The default process group, or this process alone if there is none."""
        if distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_world_size(), distributed.get_rank())
        return cls()

    @classmethod
    def chosen(cls, choice: Any, device: torch.device) -> "Ranks":
        """From the argument `distributed`. No rank can tell whether the others will call too, so it must be said."""
        if choice is None and cls.current().count > 1:
            raise InputError(
                f"torch.distributed has {cls.current().count} ranks, so say who shares this fit: distributed=True if "
                "every rank makes this call with its own rows, distributed=False for this process alone, "
                "or a process group."
            )
        if choice is None or isinstance(choice, bool):
            return replace(cls.current(), device=device) if choice else cls()
        if not (distributed.is_available() and isinstance(choice, distributed.ProcessGroup)):
            raise InputError(f"distributed is {choice!r}; give True, False or a process group that holds this rank.")
        return cls(choice.size(), choice.rank(), choice, device)

    def sum(self, *tensors: Tensor) -> None:
        """Replace each contiguous tensor with its sum over the ranks."""
        if self.count > 1:
            for tensor in tensors:
                distributed.all_reduce(tensor, group=self.group)

    def total(self, number: float | Tensor) -> float:
        return float(number) if self.count == 1 else float(sum(self.gather(float(number))))

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, which is anything that JSON can hold."""
        if self.count == 1:
            return [value]
        text = torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device=self.device)
        longest = torch.tensor(len(text), device=self.device)
        distributed.all_reduce(longest, distributed.ReduceOp.MAX, self.group)
        padded = torch.nn.functional.pad(text, (0, int(longest) - len(text)), value=ord(" "))
        texts = [torch.empty_like(padded) for _ in range(self.count)]
        distributed.all_gather(texts, padded, self.group)
        return [json.loads(bytes(one.tolist())) for one in texts]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Around work that needs no other rank. If it fails on one, it raises on all, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            self.gather(str(error)[:_LONGEST_MESSAGE] or repr(error))
            raise
        for rank, message in enumerate(self.gather(None)):
            if message is not None:
                raise InputError(f"on rank {rank}: {message}")

    def check_same(self, settings: dict[str, Any]) -> None:
        first, *others = self.gather(settings)
        for rank, own in enumerate(others, 1):
            for name in first:
                if own[name] != first[name]:
                    raise InputError(
                        f"{name} is {first[name]!r} on rank 0 and {own[name]!r} on rank {rank}; "
                        "give every rank the same."
                    )


def chosen_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device is 'cuda', but torch finds no GPU. Use device=cpu, or install a CUDA build of torch.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


@contextmanager
def process_group(device: torch.device) -> Iterator[Ranks]:
    """Join the other processes that torchrun started, if it started this one.

    Nothing may hold the group at the end. Its threads would live on, and abort a process that is shutting down.
    """
    if distributed.is_torchelastic_launched():
        import_module("torch.distributed.nn")  # imported later, it would hold the group in its default arguments
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield replace(Ranks.current(), device=device)
    finally:
        if distributed.is_initialized():
            gc.collect()  # a finished DistributedDataParallel holds it too
            distributed.destroy_process_group()
