"""The rows as the solver meets them: a block at a time, on its device, in the working precision."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from manyheads._utils.devices import uploaded
from manyheads._utils.matrix import Matrix, Rows, add_rows, csr, rows_within, select_columns, slices, take_rows
from manyheads._utils.products import product, sparse_product, sparse_transpose
from manyheads._utils.ranks import Ranks
from manyheads.losses.tasks import Block, Task

PIVOT_ROWS = 15
_OUTLIER = 30  # times the geometric mean of a column's deviations, which is 16 deviations of a normal distribution
# A column whose mean is this many deviations from 0 loses too many digits in a product, so it is centred first.
_FAR_FROM_ZERO = 30
_FLOAT32_VARIANCES = (1e-24, 1e24)  # beyond which sums of squares leave its range
_SAMPLE_ENTRIES, _FEWEST_SAMPLE_ROWS = 2**17, 512
# Of sparse features, so many columns at most are treated as dense, if this share of their entries is not 0.
_MOST_DENSE_COLUMNS, _LEAST_DENSITY = 256, 0.1
_LEAST_DENSE_SHARE = 0.3  # of the sum of all squares
_CPU_BLOCK_ENTRIES, _GPU_BLOCK_ENTRIES = 2**17, 2**24
_CPU_SQUARES = 2**20  # entries that are squared at once
_LEVERAGE_PROBES, _LEVERAGE_BYTES = 8, 2**24
# A softmax over so few classes is far quicker where the rows run along the memory.
_FEW_CLASSES = 32
# Of a block, which should stay in the cache. Features that are read in place gain less from that than a copy does.
_CPU_SCORE_BYTES, _CPU_COPIED_BYTES, _CPU_IN_PLACE_BYTES = 2**22, 3 * 2**22, 2**25
# Each block adds to the whole gradient, so it needs this many dense rows for its products to outweigh that.
_FEWEST_BLOCK_ROWS = 512
# Shares of the budget: for a block's scores, for its features, and for blocks that are kept between passes.
_SCORE_SHARE, _FEATURE_SHARE, _KEPT_SHARE = 1 / 32, 1 / 16, 1 / 8
# Below this share of rows that count, gathering them is cheaper than giving the others a weight of 0.
_GATHER_BELOW = 0.75


class Moments(NamedTuple):
    centre: Tensor  # (D,), float64
    variance: Tensor


def _pivot(sample: Tensor, ranks: Ranks) -> Tensor:
    """(D,): a point among the rows, which is the same on all ranks."""
    few = sample[:: max(1, len(sample) // PIVOT_ROWS)]
    # CUDA has no deterministic `median` along an axis, and NumPy sorts short columns five times as fast as torch.
    ordered = torch.from_numpy(np.sort(few.T.contiguous().cpu().numpy())).to(few.device)
    median = ordered[:, (len(few) - 1) // 2].nan_to_num(0, 0, 0) if len(few) else few.new_zeros(few.shape[1])
    ranks.sum(median)
    return median / ranks.total(len(sample) > 0)


def robust_moments(sample: Tensor, ranks: Ranks) -> Moments:
    """Deviations are taken from a median, and clipped. Those that are 0 do not set the scale, so the rare ones of a
    one-hot column are no outliers."""
    middle = _pivot(sample, ranks)
    deviations = (sample - middle).nan_to_num_(0, 0, 0)
    sizes = deviations.abs()
    logs, count = (sizes + (sizes == 0)).log_().sum(0), sizes.sign().sum(0)
    ranks.sum(logs, count)
    limit = _OUTLIER * (logs / count.clamp(min=1)).exp()
    # In units of the limit, the squares cannot leave the range of float32.
    clipped = deviations.div_(limit).clamp_(-1, 1)
    sums = torch.stack([clipped.sum(0), clipped.square_().sum(0)]).double()
    ranks.sum(sums)
    mean, mean_square = sums / ranks.total(len(sample))
    return Moments(middle + mean * limit, (mean_square - mean.square()).clamp_(min=0) * limit.double().square())


class Reader:
    """Hands out rows of the features, less `shift`.

    The preconditioner models the correlations of the *dense columns*: all columns, or the fullest of sparse features.
    """

    def __init__(
        self, features: Matrix, weight: Tensor, ranks: Ranks, budget: int, dtype: torch.dtype, can_shift: bool
    ) -> None:
        self.features, self.device, self._ranks, self._budget = features, weight.device, ranks, budget
        self._exceeds_float32 = exceeds_float32(features, ranks)
        self.dtype = torch.float64 if self._exceeds_float32 else dtype  # for the moments
        self._weight, self._buffer = weight, features.table.new_empty(0, layout=torch.strided)
        self.shift: Tensor | None = None
        self.dense_columns: Rows = slice(None)
        if features.sparse:
            self._choose_dense_columns()
        self._protect_from_rounding(dtype, can_shift and not features.sparse)

    @property
    def dense_width(self) -> int:
        return self.features.width if isinstance(self.dense_columns, slice) else len(self.dense_columns)

    def read(self, rows: Rows, reuse_buffer: bool = False) -> Tensor:
        """With `reuse_buffer`, the rows are valid only until the next such call. On a CPU, a gather into fresh pages
        takes twice as long."""
        table, out = self.features.table, None
        if reuse_buffer and isinstance(rows, Tensor) and not self.features.sparse and table.is_cpu:
            if len(self._buffer) < len(rows):
                self._buffer = table.new_empty(len(rows) * 9 // 8, self.features.width)
            out = self._buffer[: len(rows)]
        # Moved before it is cast, so that half precision crosses the bus as it is.
        values = uploaded(self.features.take(rows, out), self.device)
        if self.shift is not None:
            exact = torch.float64 if self._exceeds_float32 else self.dtype
            values = values.to(exact) - self.shift.to(exact)
        return values.to(self.dtype)

    def read_dense(self, rows: Rows, reuse_buffer: bool = False) -> Tensor:
        """The dense columns of these rows."""
        if not self.features.sparse:
            return self.read(rows, reuse_buffer)
        return uploaded(self._dense_part.take(rows), self.device).to(self.dtype).to_dense()

    @cached_property
    def moments(self) -> Moments:
        """Of all columns, after the shift. Those of the dense columns are from a sample, and ignore outliers."""
        affordable = _SAMPLE_ENTRIES // max(1, self.dense_width)
        # With few rows and very many columns, the usual sample would take longer than the fit.
        fewest = min(_FEWEST_SAMPLE_ROWS, max(PIVOT_ROWS, 4 * affordable, len(self.features) // 32))
        rows = self.sample_rows(max(fewest, affordable))
        if not self.features.sparse:
            return robust_moments(self.read(rows), self._ranks)
        centre, variance = torch.zeros_like(self._mean_squares), self._mean_squares.clone()
        if self.dense_width:
            centre[self.dense_columns], variance[self.dense_columns] = robust_moments(
                self.read_dense(rows), self._ranks
            )
        return Moments(centre, variance)

    @cached_property
    def spread(self) -> float:
        """The mean squared distance of a row from the centre."""
        return float(self.moments.variance.sum())

    @cached_property
    def mean_square(self) -> float:
        """The mean squared length of a row, after the shift."""
        return self.spread + float(self.moments.centre.square().sum())

    @cached_property
    def leverage(self) -> Tensor:
        """(N,): 1 + each row's squared distance from the centre, in deviations of the dense columns. A row with a
        rare category or an outlier curves the objective far more than others, so a sample must not miss it."""
        if not self.dense_width:
            return torch.ones(len(self.features), dtype=self.dtype, device=self.device)
        centre, variance = (part[self.dense_columns] for part in self.moments)
        # A column that is constant in the sample counts as if one of its rows held a typical value.
        typical = variance.where(variance > 0, torch.nan).nanmedian().nan_to_num(0)
        unseen = typical.clamp(min=_FLOAT32_VARIANCES[0]) / _FEWEST_SAMPLE_ROWS
        scale = (torch.where(variance > 0, variance, unseen) * _LEVERAGE_PROBES).rsqrt()
        # Random signs keep a squared length on average, and that of a single large entry exactly.
        signs = torch.randint(2, (_LEVERAGE_PROBES, len(scale)), generator=torch.Generator().manual_seed(0)) * 2 - 1
        probes = signs.to(scale) * scale
        probes, offsets = probes.to(self.dtype), (probes @ centre).to(self.dtype)[:, None]
        leverage = probes.new_empty(len(self.features))
        row_bytes = (self.dense_width + _LEVERAGE_PROBES) * self.dtype.itemsize
        for run in slices(len(leverage), rows_within(min(_LEVERAGE_BYTES, self._budget // 16), row_bytes)):
            leverage[run] = product(probes, self.read_dense(run)).sub_(offsets).square_().sum(0).add_(1)
        return leverage.nan_to_num_(1).clamp_(max=torch.finfo(torch.float32).max ** 0.5)

    @cached_property
    def _dense_part(self) -> Matrix:
        return Matrix(select_columns(self.features.table, cast(Tensor, self.dense_columns)), self.features.chosen)

    def sample_rows(self, most: int) -> Tensor:
        """Of those that count."""
        if self._weight.all():
            return evenly_spread(len(self._weight), most, self.device)
        counted = self._weight.nonzero()[:, 0]
        return counted[evenly_spread(len(counted), most, self.device)]

    def _choose_dense_columns(self) -> None:
        counts, squares = torch.zeros(2, self.features.width, dtype=torch.float64, device=self.device)
        usual = _CPU_BLOCK_ENTRIES if self.device.type == "cpu" else _GPU_BLOCK_ENTRIES
        entries = max(usual, 4 * self.features.width)  # since each block adds to all columns
        for run in slices(len(self.features), rows_within(entries, self.features.row_entries)):
            block = uploaded(self.features.take(run), self.device)
            counts += block.col_indices().bincount(minlength=len(counts))
            squares.index_add_(0, block.col_indices(), block.values().double().square())
        self._ranks.sum(counts, squares)
        rows = self._ranks.total(len(self.features))
        self._mean_squares = squares.nan_to_num_(0) / rows
        fullest = counts.topk(min(_MOST_DENSE_COLUMNS, len(counts)))
        columns = fullest.indices[fullest.values >= _LEAST_DENSITY * rows].sort().values
        # The commonest words of a text are full too, but hold too little of the whole for their correlations to matter.
        matter = self._mean_squares[columns].sum() >= _LEAST_DENSE_SHARE * self._mean_squares.sum()
        self.dense_columns = columns if matter else columns[:0]

    def _protect_from_rounding(self, dtype: torch.dtype, can_shift: bool) -> None:
        centre, variance = self.moments
        far = centre.square() > _FAR_FROM_ZERO**2 * variance
        least, most = _FLOAT32_VARIANCES
        is_beyond = (variance > most) | ((variance > 0) & (variance < least))
        if can_shift and far.any():
            self.shift = centre.where(far, 0).to(self.dtype).double()
            self.moments = Moments(centre - self.shift, variance)
        self.dtype = torch.float64 if is_beyond.any() or (far.any() and not can_shift) else dtype


def exceeds_float32(features: Matrix, ranks: Ranks) -> bool:
    """Whether their type holds digits that float32 does not."""
    return bool(ranks.total(features.table.dtype in (torch.float64, torch.int64, torch.int32)))


def evenly_spread(rows: int, most: int, device: torch.device) -> Tensor:
    """The indices of at most `most` rows, one from each of that many equal runs. Its place within the run follows the
    golden ratio, so that rows whose classes take turns are not all taken from one class."""
    count = min(rows, most)
    runs = torch.arange(count, device=device)
    starts, ends = runs * rows // max(1, count), (runs + 1) * rows // max(1, count)
    return starts + (runs * 40_503 % 2**16) * (ends - starts) // 2**16


@dataclass
class DenseBlock:
    features: Tensor  # (n, D)
    rows: Rows
    score_indices: Rows  # the m scores that these rows count in
    target: Tensor
    weight: Tensor | None  # (n, 1), or None where all rows weigh the same

    def with_columns(self, columns: Tensor) -> Self:
        """Some of the columns, given in rising order."""
        return replace(self, features=select_columns(self.features, columns))

    def scores(self, point: Tensor) -> Tensor:
        """(n, m)."""
        own = take_rows(point, self.score_indices)
        weight, bias = own[:, :-1].contiguous(), own[:, -1]
        if self.target.ndim > 1 or len(own) > _FEW_CLASSES:
            return product(self.features, weight).add_(bias)
        # oneDNN, which takes float32, is quicker with the rows on the left, and MKL with them on the right.
        by_class = product(self.features, weight).T if own.dtype == torch.float32 else product(weight, self.features)
        return torch.add(by_class, bias[:, None], out=by_class.new_empty(by_class.shape)).T

    def add_weighted_rows(self, total: Tensor, factors: Tensor) -> None:
        """For each score, add Σ factor × z to its row of `total` (M, D + 1). `factors` is (n, m)."""
        add_rows(total[:, :-1], self.score_indices, self._weighted_sums(factors, squared=False))
        self.add_sums(total[:, -1], factors)

    def add_weighted_squares(self, total: Tensor, factors: Tensor) -> None:
        """The same for the squares of the features, into `total` (M, D)."""
        add_rows(total, self.score_indices, self._weighted_sums(factors, squared=True))

    def add_sums(self, total: Tensor, table: Tensor) -> None:
        """Add each column of `table` (n, m) to its score's entry of `total` (M,)."""
        add_rows(total, self.score_indices, table.sum(0))

    def by_row(self, values: Tensor) -> Tensor:
        """(n, m): the entries of `values` (M,) that belong to each row's scores."""
        return take_rows(values, self.score_indices).expand(self.features.shape[0], -1)

    def _weighted_sums(self, factors: Tensor, squared: bool) -> Tensor:
        table = self.features
        if not squared:
            return product(factors.T, table.T)
        # The squares of a few rows stay in the cache, where those of a whole block would need fresh pages.
        most = max(_FEWEST_BLOCK_ROWS, _CPU_SQUARES // max(1, table.shape[1])) if table.is_cpu else len(table)
        parts = (product(factors[run].T, table[run].square().T) for run in slices(len(table), most))
        return reduce(Tensor.add_, parts)


@dataclass
class BatchedBlock(DenseBlock):
    """Several runs of rows of one length, each with scores of its own. A GPU takes them in one product."""

    batches: int

    def scores(self, point: Tensor) -> Tensor:
        own = self._batched(point[self.score_indices])
        return torch.baddbmm(own[:, None, :, -1], self._batched(self.features), own[..., :-1].mT).flatten(0, 1)

    def add_sums(self, total: Tensor, table: Tensor) -> None:
        add_rows(total, self.score_indices, self._batched(table).sum(1).flatten())

    def by_row(self, values: Tensor) -> Tensor:
        own = self._batched(values[self.score_indices])
        return own[:, None].expand(-1, len(self.features) // self.batches, -1).flatten(0, 1)

    def _weighted_sums(self, factors: Tensor, squared: bool) -> Tensor:
        features = self._batched(self.features.square() if squared else self.features)
        return (self._batched(factors).mT @ features).flatten(0, 1)

    def _batched(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (self.batches, -1))


class SparseBlock(DenseBlock):
    """Its features are a CSR table."""

    def with_columns(self, columns: Tensor) -> Self:
        transposed = take_rows(self._transposed, columns)
        narrow = replace(self, features=sparse_transpose(transposed))
        narrow._transposed = transposed
        return narrow

    def scores(self, point: Tensor) -> Tensor:
        own = take_rows(point, self.score_indices)
        return sparse_product(self.features, own[:, :-1].T).add_(own[:, -1])

    def _weighted_sums(self, factors: Tensor, squared: bool) -> Tensor:
        table = self._transposed
        if squared:
            table = csr(table.crow_indices(), table.col_indices(), table.values().square(), table.shape[1])
        return sparse_product(table, factors).T

    @cached_property
    def _transposed(self) -> Tensor:
        return sparse_transpose(self.features)


class Loader:
    """The blocks of one pass, in the precision that the reader has now."""

    def __init__(self, reader: Reader, task: Task, budget: int, is_unweighted: bool) -> None:
        self._reader, self._task = reader, task
        features, size = reader.features, reader.dtype.itemsize
        self._score_bytes, self._feature_bytes = task.width * size, features.row_entries * size  # of one row
        batched = reader.device.type != "cpu" and not features.sparse
        self._blocks = task.blocks(self._most_rows(budget), batched, _GATHER_BELOW)
        self._weight = None if is_unweighted else task.weight.to(reader.dtype)[:, None]
        # Blocks are costly to gather, to cast or, if sparse, to transpose. So they are loaded once where they fit.
        self._keeps_blocks = self._bytes_to_keep() <= budget * _KEPT_SHARE
        self._kept: list[DenseBlock] = []

    def __len__(self) -> int:
        return len(self._blocks)

    def __iter__(self) -> Iterator[DenseBlock]:
        if self._keeps_blocks and not self._kept:
            self._kept = [self._load(block, is_kept=True) for block in self._blocks]
        return iter(self._kept) if self._kept else map(self._load, self._blocks)

    def _most_rows(self, budget: int) -> int:
        features = self._reader.features
        within_budget = self._rows_within(int(budget * _SCORE_SHARE), int(budget * _FEATURE_SHARE))
        if self._reader.device.type != "cpu":
            return within_budget
        is_copied = features.chosen is not None or not self._is_ready
        within_cache = self._rows_within(_CPU_SCORE_BYTES, _CPU_COPIED_BYTES if is_copied else _CPU_IN_PLACE_BYTES)
        return min(within_budget, max(within_cache, _FEWEST_BLOCK_ROWS * features.width // features.row_entries))

    def _rows_within(self, for_scores: int, for_features: int) -> int:
        return min(rows_within(for_scores, self._score_bytes), rows_within(for_features, self._feature_bytes))

    @property
    def _is_ready(self) -> bool:
        """Whether the features can be multiplied as they are stored."""
        reader, table = self._reader, self._reader.features.table
        return table.dtype == reader.dtype and table.device == reader.device and reader.shift is None

    def _bytes_to_keep(self) -> int:
        features = self._reader.features
        is_in_order = features.chosen is None and all(isinstance(block.rows, slice) for block in self._blocks)
        is_view = is_in_order and self._is_ready
        total = len(features) * (self._score_bytes + (0 if is_view else self._feature_bytes))
        if features.sparse:  # the transposes, with their indices
            total += 3 * len(features) * self._feature_bytes + 8 * features.width * len(self._blocks)
        return total

    def _load(self, block: Block, is_kept: bool = False) -> DenseBlock:
        features = self._reader.read(block.rows, reuse_buffer=not is_kept)
        weight = None if self._weight is None else take_rows(self._weight, block.rows)
        parts = (block.rows, block.score_indices, self._task.loss_target(block.rows))
        if self._reader.features.sparse:
            return SparseBlock(features, *parts, weight)
        if block.is_padding is not None:
            weight = (features.new_ones(()) if weight is None else weight).where(~block.is_padding[:, None], 0)
            return BatchedBlock(features, *parts, weight, block.batches)
        return DenseBlock(features, *parts, weight)
