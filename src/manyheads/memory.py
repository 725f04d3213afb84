"""How much may be held at once, and how rows are cut into blocks that respect it."""

import torch

from manyheads.errors import InputError

MIB = 2**20


def score_budget(device: torch.device, chosen: int | None = None) -> int:
    """Bytes of scores that a head may hold. A GPU needs taller blocks to keep its products efficient."""
    if chosen is None:
        return 128 * MIB if device.type == "cpu" else 1024 * MIB
    return checked_budget(chosen)


def checked_budget(budget: int) -> int:
    if not budget > 0:
        raise InputError(f"memory_budget is {budget}; give a positive number of bytes, such as 2**28 for 256 MiB.")
    return int(budget)


def rows_within(budget: int, row_bytes: int) -> int:
    """How many rows fit the budget; one at least."""
    return max(1, budget // max(1, row_bytes))


def slices(count: int, most: int) -> list[slice]:
    """Cut range(count) into the fewest runs of at most `most`, all of about one length."""
    runs = -(-count // most)
    return [slice(count * run // runs, count * (run + 1) // runs) for run in range(runs)]


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in float32, or in float64 if it is that already."""
    return tensor.to(at_least_float32(tensor.dtype))
