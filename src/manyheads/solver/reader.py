"""Features as the solver meets them: a block at a time, on the head's device, in the working precision."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from manyheads.errors import InputError
from manyheads.losses.tasks import Task
from manyheads.matrix import Matrix, Rows, check_finite, csr
from manyheads.memory import rows_within, slices
from manyheads.ranks import Ranks

# A column whose mean is this many deviations from 0 loses too many digits in a product, so it is centred first.
_FAR_FROM_ZERO = 30
_CACHE_BYTES = 2**22


@dataclass(frozen=True)
class DenseBlock:
    values: Tensor

    def times(self, weight: Tensor, bias: Tensor) -> Tensor:
        """X Wᵀ + b."""
        rows, width = self.values.shape
        thin = len(weight) <= 128 and self.values.numel() >= 2**18 and self.values.is_contiguous()
        if not thin or self.values.is_cuda or self.values.dtype != torch.float32:
            return functional.linear(self.values, weight, bias)
        # The same product as a 1 × 1 convolution runs in oneDNN, which is quicker than the BLAS for few outputs.
        image = self.values.view(1, rows, 1, width).permute(0, 3, 1, 2)
        return functional.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(rows, -1)

    def summed_by(self, factors: Tensor) -> Tensor:
        """Fᵀ X: for each column of `factors`, the sum of the rows weighted by it."""
        rows, lanes = len(factors), torch.get_num_threads()
        if factors.is_cuda or factors.shape[1] > 128 or rows < 256 * lanes or not self.values.is_contiguous():
            return factors.T @ self.values
        # The BLAS shares a product with so few outputs badly among threads, so each gets a run of rows instead.
        even = rows - rows % lanes
        runs = torch.bmm(factors[:even].unflatten(0, (lanes, -1)).mT, self.values[:even].unflatten(0, (lanes, -1)))
        return runs.sum(0).addmm_(factors[even:].T, self.values[even:])

    def squares_summed_by(self, factors: Tensor) -> Tensor:
        return DenseBlock(self.values.square()).summed_by(factors)


@dataclass(frozen=True)
class SparseBlock:
    """CSR rows. A bag of embeddings is the same product as torch's sparse one, and quicker."""

    values: Tensor

    def times(self, weight: Tensor, bias: Tensor) -> Tensor:
        return _sparse_product(self.values, weight.T).add_(bias)

    def summed_by(self, factors: Tensor) -> Tensor:
        return _sparse_product(self._transposed, factors).T

    def squares_summed_by(self, factors: Tensor) -> Tensor:
        table = self._transposed
        squares = csr(table.crow_indices(), table.col_indices(), table.values().square(), table.shape[1])
        return _sparse_product(squares, factors).T

    @cached_property
    def _transposed(self) -> Tensor:
        return self.values.to_sparse_csc().t()


def _sparse_product(table: Tensor, dense: Tensor) -> Tensor:
    return functional.embedding_bag(
        table.col_indices(),
        dense.contiguous(),
        table.crow_indices(),
        mode="sum",
        per_sample_weights=table.values(),
        include_last_offset=True,
    )


FeatureBlock = DenseBlock | SparseBlock


@dataclass
class Reader:
    """Hands out blocks of the features, less `shift`. `variance` is that of each column over the weighted rows."""

    features: Matrix
    device: torch.device
    dtype: torch.dtype
    mean: Tensor = field(init=False)
    variance: Tensor = field(init=False)
    shift: Tensor | None = None
    _room: Tensor = field(default_factory=lambda: torch.empty(0))

    def read(self, rows: Rows, fleeting: bool = False) -> FeatureBlock:
        """A `fleeting` block is valid only until the next such one. They share their memory, because on a CPU a
        gather into fresh pages takes twice as long."""
        table, room = self.features.table, None
        if fleeting and isinstance(rows, Tensor) and not self.features.sparse and not table.is_cuda:
            if len(self._room) < len(rows):
                self._room = table.new_empty(len(rows) * 9 // 8, self.features.width)
            room = self._room[: len(rows)]
        # Moved before it is cast, so that half precision crosses the bus as it is.
        values = self.features.take(rows, room).to(self.device).to(self.dtype)
        if self.features.sparse:
            return SparseBlock(values)
        return DenseBlock(values if self.shift is None else values - self.shift.to(self.dtype))

    def measure(self, task: Task, ranks: Ranks, can_shift: bool, budget: int) -> None:
        """Find the columns' moments, refuse NaN, and protect the columns that float32 would get wrong."""
        mean, variance = self._moments(task, ranks, budget)
        far = mean.square() > _FAR_FROM_ZERO**2 * variance
        extreme = (variance > 1e24) | ((variance > 0) & (variance < 1e-24))
        if self.dtype != torch.float64 and (extreme.any() or (far.any() and (self.features.sparse or not can_shift))):
            self.dtype = torch.float64
        if far.any() and can_shift and not self.features.sparse:
            self.shift = (mean * far).to(self.dtype).double()
            mean = mean - self.shift
        self.mean, self.variance = mean, variance

    def _moments(self, task: Task, ranks: Ranks, budget: int) -> tuple[Tensor, Tensor]:
        """Sums are taken about a row of the data, since squares about 0 would swamp a small variance."""
        width, weight = self.features.width, task.weight.double()
        origin, first, second = torch.zeros(3, width, dtype=torch.float64, device=self.device)
        if not self.features.sparse and weight.any():
            origin = self.read(weight.argmax()[None]).values[0].double().nan_to_num(0, 0, 0)
        block_bytes = min(budget // 8, _CACHE_BYTES) if self.device.type == "cpu" else budget // 8
        for run in slices(len(task), rows_within(block_bytes, self.features.row_entries * self.dtype.itemsize)):
            block, factors = self.read(run), weight[run, None].to(self.dtype)
            about = block if self.features.sparse else DenseBlock(block.values - origin.to(self.dtype))
            first += about.summed_by(factors)[0]
            second += about.squares_summed_by(factors)[0]
        if not (first + second).isfinite().all():
            return self._moments_after_overflow(task, ranks, budget)

        own = weight.sum()
        total, mean = own.clone(), origin * own + first
        ranks.sum(total, mean)
        mean /= total
        variance = second + 2 * (origin - mean) * first + own * (origin - mean).square()
        ranks.sum(variance)
        return mean, (variance / total).clamp_(min=0)

    def _moments_after_overflow(self, task: Task, ranks: Ranks, budget: int) -> tuple[Tensor, Tensor]:
        for run in slices(len(task), rows_within(budget // 8, self.features.row_entries * 8)):
            check_finite(self.features.take(run), run if self.features.chosen is None else self.features.chosen[run])
        if self.dtype == torch.float64:
            raise InputError("features are too large to be squared, even in float64; rescale them to below 1e150.")
        self.dtype = torch.float64
        return self._moments(task, ranks, budget)
