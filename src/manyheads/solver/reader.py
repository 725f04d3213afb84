"""Features as the solver meets them: a block at a time, on its device, in the working precision."""

from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from manyheads._utils.devices import uploaded
from manyheads._utils.matrix import Matrix, Rows, select_columns
from manyheads._utils.memory import rows_within, slices
from manyheads._utils.ranks import Ranks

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

    def __init__(self, features: Matrix, weight: Tensor, ranks: Ranks, dtype: torch.dtype, can_shift: bool) -> None:
        self.features, self.device, self._ranks = features, weight.device, ranks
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
        unseen = variance.nanmedian().nan_to_num(0).clamp(min=_FLOAT32_VARIANCES[0]) / _FEWEST_SAMPLE_ROWS
        precision = torch.where(variance > 0, variance, unseen).reciprocal()
        centre, precision = centre.to(self.dtype), precision.to(self.dtype)
        leverage = centre.new_ones(len(self.features))
        most = rows_within(self._block_entries, self.dense_width)
        for run in slices(len(leverage), most):
            leverage[run].addmv_((self.read_dense(run) - centre).square_(), precision)
        return leverage.nan_to_num_(1).clamp_(max=torch.finfo(torch.float32).max ** 0.5)

    @cached_property
    def _dense_part(self) -> Matrix:
        return Matrix(select_columns(self.features.table, cast(Tensor, self.dense_columns)), self.features.chosen)

    @property
    def _block_entries(self) -> int:
        return _CPU_BLOCK_ENTRIES if self.device.type == "cpu" else _GPU_BLOCK_ENTRIES

    def sample_rows(self, most: int) -> Tensor:
        """Of those that count."""
        if self._weight.all():
            return evenly_spread(len(self._weight), most, self.device)
        counted = self._weight.nonzero()[:, 0]
        return counted[evenly_spread(len(counted), most, self.device)]

    def _choose_dense_columns(self) -> None:
        counts, squares = torch.zeros(2, self.features.width, dtype=torch.float64, device=self.device)
        entries = max(self._block_entries, 4 * self.features.width)  # since each block adds to all columns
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
