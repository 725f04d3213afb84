"""The processes that share one fit, each holding some of the rows."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Ranks:
    count: int = 1
    index: int = 0

    @classmethod
    def current(cls) -> "Ranks":
        """The default process group, or this process alone if there is none."""
        if distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_world_size(), distributed.get_rank())
        return cls()

    def sum(self, *tensors: Tensor) -> None:
        """Replace each contiguous tensor with its sum over the ranks."""
        if self.count > 1:
            for tensor in tensors:
                distributed.all_reduce(tensor)

    def total(self, number: float | Tensor, device: torch.device) -> float:
        if self.count == 1:
            return float(number)
        tensor = torch.tensor([float(number)], dtype=torch.float64, device=device)
        self.sum(tensor)
        return float(tensor)
