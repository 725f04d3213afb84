"""A change of coordinates in which the Hessian is close to the identity.

For each score it takes three steps. The features are centred on that score's curvature-weighted mean, which parts
the bias from the weights. The dense columns are turned onto principal axes that all scores share. Then the leading
axes, along which the scores differ most, get a dense Hessian block for each score, and all else a diagonal. The biases
of a softmax get a block of their own, since those of classes that are confused with each other move together.

With h the second derivative of a row's loss in one score, that score's Hessian is the mean of h·xxᵀ over the rows.
Near the optimum, h is large only for the few rows close to a border, so a sample drawn in proportion to it is good.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from manyheads._utils.matrix import rows_within, slices
from manyheads._utils.products import gram_matrices, product
from manyheads.solver.blocks import DenseBlock
from manyheads.solver.objective import Objective

_LEAST_TOTAL = 1e-20
LEAST_PROBABILITY = 1e-15  # so that no product of two is a denormal number, which is slow
_MOST_OVERLAPS = 512  # classes
DRAWS_PER_AXIS, AMPLE_DRAWS_PER_AXIS = 4, 16
# The share of each block that is taken from the shared diagonal, for the directions that a sample misses.
_SHRINKAGE = 0.005
_DIAGONAL_DAMPING = 3  # for separate scores, which overshoot more under a diagonal alone
_BIAS_SHRINKAGE = 0.02  # towards the diagonal, for sets of classes that overlap no others
_FLOAT32_RATIO = 1e5  # the widest ratio of eigenvalues that float32 resolves
_LEAST_VARIANCE = 0.1  # of a column in the sample, over its variance in all rows


@dataclass
class Curvature:
    total: Tensor  # (M,), the mean of h
    centre: Tensor  # (M, D), the h-weighted mean of the features; 0 if there is no bias to take it up
    variance: Tensor | None  # (M, D), their h-weighted variance, unless a sample stands in for all columns
    overlaps: Tensor | None  # (M, M), the mean of p[k]·p[l] for each two classes of a softmax, in float64
    # The sample, as (row, score) entries sorted by score. Each score's shares sum to about 1.
    draws: float
    rows: Tensor
    scores: Tensor
    shares: Tensor


class CurvatureSampler:
    """Rides along with one evaluation. It draws about `draws` rows for each score, and may sum the variances too."""

    def __init__(self, objective: Objective, draws: float, with_variance: bool) -> None:
        self._objective, self._draws = objective, draws
        device, ranks = objective.device, objective.ranks
        self._sums = torch.zeros(objective.num_scores, objective.width + 1, dtype=objective.dtype, device=device)
        self._squares = torch.zeros_like(self._sums[:, 1:]) if with_variance else None
        self._overlaps = None
        are_cheap = objective.num_scores <= min(objective.width, _MOST_OVERLAPS)
        if objective.loss.coupled and objective.has_bias and are_cheap:
            self._overlaps = self._sums.new_zeros(objective.num_scores, objective.num_scores, dtype=torch.float64)
        self._generator = torch.Generator(device).manual_seed(objective.passes * ranks.count + ranks.index)
        self._rows = torch.arange(len(objective.task), device=device)
        self._scores = torch.arange(objective.num_scores, device=device)
        self._drawn = [(self._rows[:0], self._scores[:0], self._sums[:0, 0], self._sums[:0, 0])]

    def observe(self, block: DenseBlock, scores: Tensor) -> None:
        curvature = self._objective.loss.curvature(scores, block.target)
        if block.weight is not None:
            curvature *= block.weight
        block.add_weighted_rows(self._sums, curvature)
        if self._squares is not None:
            block.add_weighted_squares(self._squares, curvature)
        if self._overlaps is not None:
            probs = scores.T.softmax(0).clamp_(min=LEAST_PROBABILITY)
            self._overlaps += product(probs if block.weight is None else probs * block.weight.T, probs)
        if not self._draws:
            return
        # Totals only grow, so drawing by the total so far keeps every entry that the final one would.
        uniform, bar = self._uniform(curvature), block.by_row(self._sums[:, -1] / self._draws)
        row, place = (curvature > uniform * bar).nonzero(as_tuple=True)
        rows, score_indices = self._rows[block.rows][row], block.by_row(self._scores)[row, place]
        self._drawn.append((rows, score_indices, curvature[row, place], uniform[row, place]))

    def result(self) -> Curvature:
        objective = self._objective
        objective.ranks.sum(*(sums for sums in (self._sums, self._squares, self._overlaps) if sums is not None))
        overlaps = None if self._overlaps is None else self._overlaps / objective.rows
        total = self._sums[:, -1].clamp(min=_LEAST_TOTAL)
        centre = self._sums[:, :-1] / total[:, None] if objective.has_bias else torch.zeros_like(self._sums[:, 1:])
        variance = None
        if self._squares is not None:
            mean_square = self._squares.div_(total[:, None])
            rounding = 16 * torch.finfo(total.dtype).eps * mean_square
            variance = torch.maximum(mean_square.addcmul_(centre, centre, value=-1), rounding)

        rows, scores, curvature, uniform = (torch.cat(parts) for parts in zip(*self._drawn, strict=True))
        shares = curvature / total[scores]
        chance = shares * self._draws
        kept = (chance > uniform).nonzero()[:, 0]
        kept = kept[scores[kept].argsort(stable=True)]
        # An entry that had a chance below 1 stands in for those that were not drawn.
        shares = shares[kept] / chance[kept].clamp_(max=1)
        sample = (self._draws, rows[kept], scores[kept], shares)
        return Curvature(total / objective.rows, centre, variance, overlaps, *sample)

    def _uniform(self, like: Tensor) -> Tensor:
        """Uniform numbers made from one for each row and column, which is far cheaper than one for each entry."""
        by_row, by_column = (like.new_empty(size).uniform_(generator=self._generator) for size in like.shape)
        return torch.add(by_row[:, None], by_column, out=torch.empty_like(like)).frac_()


@dataclass
class Axes:
    directions: Tensor  # (D, D), in columns, by falling variance
    variance: Tensor  # (D,), of the features along each
    length: Tensor  # (D,), the squared length of each, which is what the penalty sees

    @classmethod
    def of(cls, objective: Objective, curvature: Curvature) -> "Axes":
        """Axes along which both the features' covariance and the penalty are diagonal."""
        covariance = _covariance(objective, curvature)
        ridge = objective.l2 / curvature.total.mean()
        # Plain eigenvectors would lose a column that is much smaller than the others. A Cholesky factor does not
        # mind the scale of a column, so the features are whitened by one first.
        ridged = covariance.clone()
        ridged.diagonal().add_(ridge)
        factor = cholesky(ridged, torch.finfo(objective.dtype).eps)
        # The eigenvalues lie within this ratio. Where float32 resolves that, it takes half the time.
        if ridged.trace() < _FLOAT32_RATIO * ridge:
            factor = factor.to(objective.dtype)
        identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        directions = inverse.T @ torch.linalg.eigh(product(inverse, inverse)).eigenvectors
        length = directions.square().sum(0)
        variance = (1 - ridge * length).clamp(min=torch.finfo(objective.dtype).eps)
        return cls(*(part.to(objective.dtype).contiguous() for part in (directions, variance, length)))


class BlockPreconditioner:
    """If it `is_damped`, curvature is added in proportion to the gradient. Far from the optimum, a plain Newton step
    runs along the axes of small variance, overfits, and lands where the quadratic model is of no use."""

    def __init__(
        self,
        objective: Objective,
        curvature: Curvature,
        axes: Axes | None,
        leading: int,
        gradient: Tensor,
        is_damped: bool,
    ) -> None:
        self._objective, self._axes, self.is_damped = objective, axes, is_damped
        self._columns = objective.reader.dense_columns
        # With a last column of 0, so that it can be applied to a whole point.
        self._centre = functional.pad(curvature.centre, (0, 1))
        total = curvature.total[:, None]
        spread = (objective.reader.moments.variance + objective.l2 / total.mean()).to(objective.dtype)
        damping = torch.zeros_like(total)
        if is_damped:
            slopes = self._centred(gradient)[:, :-1].square_() @ spread.reciprocal().nan_to_num_(posinf=0)
            damping = slopes.sqrt_()[:, None]

        diagonal = torch.empty_like(self._centre)
        diagonal[:, -1:], of_weights = total, diagonal[:, :-1]
        if curvature.variance is not None:
            strength = 1 if objective.loss.coupled else _DIAGONAL_DAMPING
            torch.mul(total, curvature.variance, out=of_weights)
            of_weights.addcmul_(damping, spread, value=strength).add_(objective.l2)
        self._factors = None
        if axes is not None:
            ridge = objective.l2 * axes.length + damping * (spread[self._columns] @ axes.directions.square())
            of_weights[:, self._columns] = total * axes.variance + ridge
            if leading:
                blocks = _blocks(objective, curvature, axes.directions[:, :leading].contiguous())
                shrinkage = _SHRINKAGE * max(0, 1 - curvature.draws / (AMPLE_DRAWS_PER_AXIS * leading))
                blocks *= (1 - shrinkage) * total[..., None]
                shared = shrinkage * total * axes.variance[:leading]
                blocks.diagonal(dim1=1, dim2=2).add_(ridge[:, :leading] + shared)
                self._factors = cholesky(blocks, torch.finfo(blocks.dtype).eps)
                # A block's factor scales its axes, so the diagonal leaves them as they are.
                self._leading = slice(leading) if isinstance(self._columns, slice) else self._columns[:leading]
                of_weights[:, self._leading] = 1
        self._bias_whitener = None
        if curvature.overlaps is not None:
            self._bias_whitener, diagonal[:, -1] = _bias_whitener(curvature.overlaps, curvature.total), 1
        self._scale = diagonal.rsqrt_().nan_to_num_(posinf=0)

    def whiten(self, gradient: Tensor) -> Tensor:
        """A gradient (M, D + 1) in the new coordinates, (groups, P)."""
        whitened = self._centred(self._objective.project(gradient))
        if self._axes is not None:
            weights = whitened[:, :-1]
            weights[:, self._columns] = product(weights[:, self._columns], self._axes.directions.T)
            if self._factors is not None:
                weights[:, self._leading] = _solved(self._factors, weights[:, self._leading], upper=False)
        if self._bias_whitener is not None:
            whitened[:, -1] = self._bias_whitener @ whitened[:, -1]
        return whitened.mul_(self._scale).view(self._objective.groups, -1)

    def unwhiten(self, step: Tensor) -> Tensor:
        """A step (groups, P) in the objective's coordinates: the transpose of `whiten`."""
        move = step.view_as(self._scale) * self._scale
        if self._axes is not None:
            weights = move[:, :-1]
            if self._factors is not None:
                weights[:, self._leading] = _solved(self._factors.mT, weights[:, self._leading], upper=True)
            weights[:, self._columns] = product(weights[:, self._columns], self._axes.directions)
        if self._bias_whitener is not None:
            move[:, -1] = move[:, -1] @ self._bias_whitener
        move[:, -1].sub_(torch.linalg.vecdot(move, self._centre))
        return self._objective.project(move)

    def _centred(self, gradient: Tensor) -> Tensor:
        return torch.addcmul(gradient, self._centre, gradient[:, -1:], value=-1)


def _solved(factors: Tensor, vectors: Tensor, upper: bool) -> Tensor:
    return torch.linalg.solve_triangular(factors, vectors[..., None], upper=upper)[..., 0]


def _bias_whitener(overlaps: Tensor, total: Tensor) -> Tensor:
    """The inverse Cholesky factor of the biases' Hessian, which is the Laplacian of the overlaps."""
    between, own = overlaps.clone().fill_diagonal_(0), total.double()
    laplacian = between.sum(1).clamp(min=own).diag() - (1 - _BIAS_SHRINKAGE) * between
    # Moving all biases together changes nothing. No step goes that way, so it is given ordinary curvature.
    hessian = laplacian + own[:, None] * own / own.sum()
    identity = torch.eye(len(own), dtype=own.dtype, device=own.device)
    factor = cholesky(hessian, torch.finfo(own.dtype).eps)
    return torch.linalg.solve_triangular(factor, identity, upper=False).to(total.dtype)


def _covariance(objective: Objective, curvature: Curvature) -> Tensor:
    """The covariance of the dense columns about each score's centre, averaged over the scores, in float64."""
    reader, width = objective.reader, objective.reader.dense_width
    stride = max(1, len(curvature.rows) * objective.ranks.count // covariance_draws(objective))
    rows, scores, shares = curvature.rows[::stride], curvature.scores[::stride], curvature.shares[::stride]
    centres = curvature.centre[:, reader.dense_columns]
    covariance = torch.zeros(width, width, dtype=torch.float64, device=objective.device)
    for run in slices(len(rows), rows_within(objective.budget // 16, 8 * width)):
        sample = reader.read_dense(rows[run]).sub_(centres[scores[run]]).mul_(shares[run, None].sqrt())
        covariance += product(sample.T, sample.T)
    share = shares.sum().double()
    objective.ranks.sum(covariance, share)
    covariance /= share.clamp(min=1e-30)
    # A rare feature may be missing from the sample, and would then seem to have no curvature at all.
    covariance.diagonal().clamp_(min=_LEAST_VARIANCE * reader.moments.variance[reader.dense_columns])
    return covariance


def covariance_draws(objective: Objective) -> int:
    width = objective.reader.dense_width
    return min(DRAWS_PER_AXIS * max(width, min(4 * width, 1024)), 2 * objective.rows)


def _blocks(objective: Objective, curvature: Curvature, directions: Tensor) -> Tensor:
    """(M, r, r): each score's own covariance along r directions."""
    leading, size = directions.shape[1], directions.itemsize
    blocks = directions.new_empty(objective.num_scores, leading, leading)
    centres = curvature.centre[:, objective.reader.dense_columns] @ directions
    sizes = torch.bincount(curvature.scores, minlength=objective.num_scores)
    counts = sizes.tolist()
    # Scores share most of their rows, so those of many scores are projected together.
    first = 0
    for run in slices(objective.num_scores, rows_within(objective.budget // 8, max(counts) * leading * size)):
        entries = slice(first, first + sum(counts[run]))
        first = entries.stop
        rows, places = curvature.rows[entries].unique(return_inverse=True)
        projected = directions.new_empty(len(rows), leading)
        for part in slices(len(rows), rows_within(min(objective.budget // 16, 2**23), len(directions) * size)):
            projected[part] = product(objective.reader.read_dense(rows[part], reuse_buffer=True), directions.T)
        # Each score's sample is padded, with a share of 0, to the length of the longest.
        present = torch.arange(max(counts[run]), device=rows.device) < sizes[run, None]
        places = torch.zeros_like(present, dtype=torch.long).masked_scatter_(present, places)
        roots = directions.new_zeros(present.shape).masked_scatter_(present, curvature.shares[entries].sqrt())
        for part in slices(len(places), rows_within(2**21, places.shape[1] * leading * size)):
            sample = functional.embedding(places[part], projected).sub_(centres[run][part, None])
            sample *= roots[part, :, None]
            blocks[run][part] = gram_matrices(sample)
    objective.ranks.sum(blocks)
    return blocks


def cholesky(matrices: Tensor, precision: float) -> Tensor:
    """Factor matrices that are only as positive as rounding left them, raising their diagonals as far as needed."""
    diagonal = matrices.diagonal(dim1=-2, dim2=-1)
    diagonal.masked_fill_(diagonal == 0, 1)
    lift = 16 * precision
    while True:
        diagonal *= 1 + lift
        factors, failures = torch.linalg.cholesky_ex(matrices)
        if not failures.any() or lift > 1:
            return factors
        lift *= 10
