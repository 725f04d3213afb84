"""How much may be held at once, and how rows are cut into blocks that respect it."""

import ctypes
import mmap

import torch

from manyheads.errors import InputError

MIB = 2**20
_HUGE_PAGE = 2 * MIB
ALIGNED_ENTRIES = 8  # which are 16 bytes in half precision
_GPU_TILE = 128


def score_budget(weight: torch.Tensor, chosen: int | None = None) -> int:
    """Bytes of scores that a head may hold. A GPU needs taller blocks to keep its products efficient."""
    if chosen is None:
        return 128 * MIB if weight.is_cpu else 1024 * MIB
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


def aligned_slices(count: int, most: int, device: torch.device) -> list[slice]:
    """As `slices`. On a GPU they are cut at round places, as its quick products need."""
    if device.type == "cpu" or most < ALIGNED_ENTRIES or count <= most:
        return slices(count, most)
    unit = _GPU_TILE if most >= ALIGNED_ENTRIES * _GPU_TILE else ALIGNED_ENTRIES
    return [slice(unit * run.start, min(count, unit * run.stop)) for run in slices(-(-count // unit), most // unit)]


def empty_table(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """As `torch.empty`. Under Linux it asks for huge pages, as NumPy does, which are mapped five times as fast."""
    table = torch.empty(shape, dtype=dtype, device=device)
    if table.is_cpu and table.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -table.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(table.data_ptr() + skipped), ctypes.c_size_t(table.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return table


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def upcast(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in float32, or in float64 if it is that already."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.to(at_least_float32(tensor.dtype))
