"""Rows of features wherever they live: a tensor, an array, a memory map or a sparse matrix. And how they are cut into
blocks that respect a budget of memory."""

import ctypes
import mmap
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from manyheads.errors import InputError, ignoring

MIB = 2**20
_HUGE_PAGE = 2 * MIB
ALIGNED_ENTRIES = 8  # which are 16 bytes in half precision
_GPU_TILE = 128
Rows = slice | Tensor
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
LEAST_DENSITY = 0.2  # below which a table is held sparse
_CHECKED_AT_ONCE, _TRANSPOSED_AT_ONCE = 2**22, 2**18  # entries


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


# torch announces, once a process, that its CSR tensors are in beta. That is nothing a user can act on.
warnings.filterwarnings("ignore", message="Sparse CSR tensor support is in beta")


def as_tensor(values: Any, what: str) -> Tensor:
    """View a tensor, an array, a SciPy sparse matrix or nested lists as a tensor, with no copy where possible."""
    if isinstance(values, Tensor):
        return values
    if hasattr(values, "tocsr"):
        sparse = values.tocsr()
        if not sparse.has_canonical_format:
            sparse = sparse.copy()
            sparse.sum_duplicates()
        starts, columns, entries = (as_tensor(part, what) for part in (sparse.indptr, sparse.indices, sparse.data))
        return csr(starts, columns, entries, sparse.shape[1])
    try:
        array = values.astype(float).filled(np.nan) if np.ma.is_masked(values) else np.asarray(values)
        if array.dtype == object and hasattr(values, "columns"):  # a DataFrame that mixes booleans and numbers
            array = values.to_numpy(np.float64, na_value=np.nan)
        if not array.dtype.isnative or any(step < 0 or step % max(1, array.itemsize) for step in array.strides):
            array = np.ascontiguousarray(array, dtype=array.dtype.newbyteorder("="))
        with nullcontext() if array.flags.writeable else ignoring("The given NumPy array is not writable"):
            return torch.from_numpy(array)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be a rectangular array of numbers; got {values!r:.60}.") from error


def csr(starts: Tensor, columns: Tensor, values: Tensor, width: int) -> Tensor:
    return torch.sparse_csr_tensor(starts, columns, values, (len(starts) - 1, width), check_invariants=False)


def as_csr(features: Tensor) -> Tensor:
    if features.ndim != 2:
        raise InputError(f"sparse features have shape {tuple(features.shape)}; give them as rows by columns.")
    if features.dense_dim() or features.layout in (torch.sparse_bsr, torch.sparse_bsc):
        raise InputError("these sparse features are stored in dense blocks; give them as plain COO, CSR or CSC.")
    return features.to_sparse_csr()


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided


def is_plain(tensor: Any) -> TypeGuard[Tensor]:
    """Whether it is dense, and of no subclass that could change what an operator does, as sharding does."""
    return type(tensor) in _PLAIN_TYPES and tensor.layout == torch.strided


def as_dense(tensor: Tensor) -> Tensor:
    """`vmap` fails on `to_dense` of a tensor that is dense already."""
    return tensor.to_dense() if is_sparse(tensor) else tensor


def is_every(rows: Rows) -> bool:
    return isinstance(rows, slice) and rows.start is None and rows.stop is None


def take_rows(table: Tensor, rows: Rows) -> Tensor:
    """`table[rows]`, for CSR tensors too."""
    if is_every(rows):
        return table
    if not is_sparse(table):
        return table[rows] if isinstance(rows, slice) else table.index_select(0, rows.to(table.device))
    starts = table.crow_indices()
    entries: Rows
    if isinstance(rows, slice):
        first, last, _ = rows.indices(table.shape[0])
        entries = slice(int(starts[first]), int(starts[last]))
        new_starts = starts[first : last + 1] - starts[first]
    else:
        rows = rows.to(table.device)
        lengths = starts[rows + 1] - starts[rows]
        new_starts = torch.cat([starts[:1], lengths.cumsum(0, dtype=starts.dtype)])
        entries = (starts[rows] - new_starts[:-1]).repeat_interleave(lengths)
        entries += torch.arange(len(entries), device=table.device)
    return csr(new_starts, table.col_indices()[entries], table.values()[entries], table.shape[1])


def dense_rows(table: Tensor, rows: Rows) -> Tensor:
    """`table[rows].to_dense()`, for rows that are all different. A CSR table may hold an entry twice, or as 0."""
    if not is_sparse(table):
        return take_rows(table, rows)
    if table.is_cpu:
        table, rows = take_rows(table, rows), slice(None)
    # To cut out some rows, a GPU would have to be waited for. So the entries of the others go to a spare last place.
    (total, width), count, values = table.shape, count_rows(rows, table.shape[0]), table.values()
    new_row = torch.full((total,), count, device=table.device)
    new_row[rows] = torch.arange(count, device=table.device)
    entry_rows = new_row.repeat_interleave(table.crow_indices().diff(), output_size=len(values))
    places = (entry_rows * width + table.col_indices()).masked_fill_(
        (entry_rows == count) | (values == 0), count * width
    )
    return values.new_zeros(count * width + 1).scatter_(0, places, values)[:-1].view(count, width)


def add_rows(total: Tensor, rows: Rows, part: Tensor) -> None:
    """`total[rows] += part`."""
    if isinstance(rows, slice):
        take_rows(total, rows).add_(part)
    else:
        total.index_add_(0, rows, part.to(total.dtype))


def count_rows(rows: Rows, total: int) -> int:
    return len(range(total)[rows]) if isinstance(rows, slice) else len(rows)


def select_columns(table: Tensor, columns: Tensor) -> Tensor:
    """`table[:, columns]`, for CSR tables too, and for different columns in rising order."""
    if not is_sparse(table):
        return table if len(columns) == table.shape[1] else table.gather(1, columns.expand(len(table), -1))
    indices, columns = table.col_indices(), columns.to(table.device)
    places = indices.new_full((table.shape[1],), -1)
    places[columns] = torch.arange(len(columns), dtype=indices.dtype, device=indices.device)
    new_indices = places.index_select(0, indices)
    kept = (new_indices >= 0).nonzero()[:, 0]
    starts = torch.searchsorted(kept, table.crow_indices().long()).to(indices.dtype)
    return csr(starts, new_indices[kept], table.values()[kept], len(columns))


@dataclass(frozen=True)
class Matrix:
    """An N × D table, or some of its rows. Choosing rows copies nothing until they are taken."""

    table: Tensor
    chosen: Tensor | None = None
    row_shape: tuple[int, ...] | None = None  # for a backbone whose rows are not flat

    @classmethod
    def of(cls, features: Any) -> "Matrix":
        """Wrap features of shape (..., D), with the leading dimensions flattened."""
        if isinstance(features, Matrix):
            return features
        table = as_tensor(features, "features").detach()
        if table.ndim < 2 or table.is_complex():
            raise InputError(
                f"features have shape {tuple(table.shape)} and type {table.dtype}; give real numbers, rows by columns."
            )
        return cls(as_csr(table) if is_sparse(table) else table.flatten(0, -2))

    def __len__(self) -> int:
        return self.table.shape[0] if self.chosen is None else len(self.chosen)

    @property
    def width(self) -> int:
        return self.table.shape[1]

    @property
    def sparse(self) -> bool:
        return is_sparse(self.table)

    @property
    def row_entries(self) -> int:
        """How many numbers a row holds, on average."""
        return self.table.values().numel() // max(1, self.table.shape[0]) + 1 if self.sparse else self.width

    @property
    def nbytes(self) -> int:
        entry_bytes = self.table.dtype.itemsize + (self.table.col_indices().itemsize if self.sparse else 0)
        return len(self) * self.row_entries * entry_bytes

    def to(self, device: torch.device) -> "Matrix":
        """Of a subset, only its own rows are moved."""
        return replace(self, table=self.take().to(device), chosen=None)

    def in_row_order(self) -> "Matrix":
        """A copy if the table lies in memory column by column, as a DataFrame's does. Its rows are slow to take."""
        if self.sparse or self.table.stride(1) <= 1:
            return self
        table = empty_table(self.table.shape, self.table.dtype, self.table.device)
        for run in slices(len(table), rows_within(_TRANSPOSED_AT_ONCE, self.width)):
            table[None, run] = self.table[None, run]  # torch transposes a matrix in one thread, and a batch in all
        return replace(self, table=table)

    def subset(self, rows: Tensor) -> "Matrix":
        rows = rows.to(self.table.device)
        return replace(self, chosen=rows if self.chosen is None else self.chosen[rows])

    def take(self, rows: Rows = slice(None), out: Tensor | None = None) -> Tensor:
        """`out` receives dense rows that are given by their indices."""
        if self.chosen is not None:
            rows = self.chosen[rows if isinstance(rows, slice) else rows.to(self.chosen.device)]
        if out is not None and isinstance(rows, Tensor):
            return torch.index_select(self.table, 0, rows.to(out.device), out=out)
        return take_rows(self.table, rows)

    def for_backbone(self, block: Tensor, dtype: torch.dtype) -> Tensor:
        """Rows that were taken, in their own shape and, unless they are whole numbers, in the backbone's type."""
        block = block.to(dtype) if block.is_floating_point() else block
        return as_dense(block).unflatten(1, self.row_shape) if self.row_shape else block

    def check_finite(self, source: str = "features", first_row: int = 0) -> None:
        for run in slices(len(self), rows_within(_CHECKED_AT_ONCE, self.row_entries)):
            rows = torch.arange(run.start, run.stop) if self.chosen is None else self.chosen[run]
            check_finite(self.take(run), first_row + rows, source)


def stacked(parts: list[Matrix]) -> Matrix:
    """The rows of all, one after another."""
    tables = [part.take().to_sparse_coo() if part.sparse else part.take() for part in parts]
    return replace(Matrix.of(torch.cat(tables)), row_shape=parts[0].row_shape)


def check_finite(block: Tensor, rows: Rows, source: str = "features") -> None:
    """Refuse a block that holds NaN or infinity. `rows` says where in the whole the block lies."""
    values = block.values() if is_sparse(block) else block
    if not values.is_floating_point() or values.sum().isfinite() or values.isfinite().all():
        return
    entries = (block if is_sparse(block) else block.masked_fill(block.isfinite(), 0)).to_sparse_coo()
    first = int((~entries.values().isfinite()).nonzero()[0])
    row, column = entries.indices()[:, first].tolist()
    row = (rows.start or 0) + row if isinstance(rows, slice) else int(rows[row])
    raise InputError(
        f"{source}: row {row}, column {column} (counted from 0) is {float(entries.values()[first])}. "
        "Fill in or drop the values that are NaN or infinite."
    )


def scaled(table: Tensor, scales: Tensor | float) -> Tensor:
    """Each column times its scale, or all times one."""
    if not is_sparse(table):
        return table * scales
    own = scales[table.col_indices()] if isinstance(scales, Tensor) else scales
    return csr(table.crow_indices(), table.col_indices(), table.values() * own, table.shape[1])


def side_by_side(tables: list[Tensor]) -> Tensor:
    """The columns of all. They are dense unless most entries are known to be 0."""
    from scipy import sparse

    held = sum((table.values() if is_sparse(table) else table).numel() for table in tables)
    if held >= LEAST_DENSITY * sum(table.numel() for table in tables):
        return torch.cat([as_dense(table) for table in tables], 1)
    tables = [table.to_sparse_csr() for table in tables]
    parts = [
        sparse.csr_array((one.values(), one.col_indices(), one.crow_indices()), tuple(one.shape)) for one in tables
    ]
    return as_tensor(sparse.hstack(parts, "csr"), "features")
