"""A change of coordinates in which the Hessian is close to the identity.

For each score it takes three steps. The features are centred on that score's curvature-weighted mean, which parts
the bias from the weights. They are turned onto principal axes that all scores share. Then the leading axes, along
which the scores differ most, get a dense Hessian block for each score, and the others a diagonal. With no axes
(sparse or very wide features) there is only the diagonal; with all axes in the blocks, a bank takes Newton steps.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from manyheads.memory import rows_within, slices
from manyheads.solver.curvature import Curvature
from manyheads.solver.objective import Objective

DRAWS_PER_AXIS, AMPLE_DRAWS_PER_AXIS = 4, 16
# The share of each block that is taken from the shared diagonal, for the directions that a sample misses.
_SHRINKAGE = 0.04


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
        identity = torch.eye(objective.width, dtype=factor.dtype, device=factor.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        directions = inverse.T @ torch.linalg.eigh(inverse @ inverse.T).eigenvectors
        length = directions.square().sum(0)
        variance = (1 - ridge * length).clamp(min=torch.finfo(objective.dtype).eps)
        return cls(*(part.to(objective.dtype).contiguous() for part in (directions, variance, length)))


class Preconditioner:
    """If `damped`, curvature is added in proportion to the gradient. Far from the optimum, a plain Newton step runs
    along the axes of small variance, overfits, and lands where the quadratic model is of no use."""

    def __init__(
        self,
        objective: Objective,
        curvature: Curvature,
        axes: Axes | None,
        leading: int,
        gradient: Tensor,
        damped: bool,
    ) -> None:
        self._objective, self._centre, self._axes = objective, curvature.centre, axes
        total = curvature.total[:, None]
        self._bias_scale = curvature.total.rsqrt()

        spread = (objective.reader.variance + objective.l2 / total.mean()).to(objective.dtype)
        slope = self.centred(gradient).square_() @ spread.reciprocal().nan_to_num_(posinf=0)
        brake = damped * slope.sqrt_()[:, None]
        if axes is None:
            diagonal = (total * curvature.variance).addcmul_(brake, spread).add_(objective.l2)
        else:
            ridge = objective.l2 * axes.length + brake * (spread @ axes.directions.square())
            diagonal = total * axes.variance + ridge
        self._scale = diagonal.rsqrt_().nan_to_num_(posinf=0)

        self._factors = None
        if axes is not None and leading:
            blocks = _blocks(objective, curvature, axes.directions[:, :leading].contiguous())
            shrinkage = _SHRINKAGE * max(0, 1 - curvature.draws / (AMPLE_DRAWS_PER_AXIS * leading))
            blocks *= (1 - shrinkage) * total[..., None]
            blocks.diagonal(dim1=1, dim2=2).add_(ridge[:, :leading] + shrinkage * total * axes.variance[:leading])
            self._factors = cholesky(blocks, torch.finfo(blocks.dtype).eps)

    def whiten(self, gradient: Tensor) -> Tensor:
        """A gradient (M, D + 1) in the new coordinates, (groups, P)."""
        gradient = self._objective.confined(gradient)
        weights = self.centred(gradient)
        weights = self._scaled(weights if self._axes is None else weights @ self._axes.directions, transposed=False)
        bias = gradient[:, -1] * self._bias_scale
        return torch.cat([weights, bias[:, None]], 1).view(self._objective.groups, -1)

    def unwhiten(self, step: Tensor) -> Tensor:
        """A step (groups, P) in the objective's coordinates: the transpose of `whiten`."""
        step = step.view(len(self._centre), -1)
        weights = self._scaled(step[:, :-1], transposed=True)
        weights = weights if self._axes is None else weights @ self._axes.directions.T
        bias = step[:, -1] * self._bias_scale - torch.linalg.vecdot(weights, self._centre)
        return self._objective.confined(torch.cat([weights, bias[:, None]], 1))

    def centred(self, gradient: Tensor) -> Tensor:
        return torch.addcmul(gradient[:, :-1], self._centre, gradient[:, -1:], value=-1)

    def _scaled(self, vectors: Tensor, transposed: bool) -> Tensor:
        scaled = vectors * self._scale
        if self._factors is not None:
            factors, leading = self._factors.mT if transposed else self._factors, self._factors.shape[-1]
            solved = torch.linalg.solve_triangular(factors, vectors[:, :leading, None], upper=transposed)
            scaled[:, :leading] = solved[..., 0]
        return scaled


def _covariance(objective: Objective, curvature: Curvature) -> Tensor:
    """The covariance of the features about each score's centre, averaged over the scores, in float64."""
    stride = max(1, len(curvature.rows) * objective.ranks.count // (DRAWS_PER_AXIS * max(objective.width, 1024)))
    rows, scores, shares = curvature.rows[::stride], curvature.scores[::stride], curvature.shares[::stride]
    covariance = torch.zeros(objective.width, objective.width, dtype=torch.float64, device=objective.device)
    for run in slices(len(rows), rows_within(objective.budget // 16, 8 * objective.width)):
        sample = objective.reader.read(rows[run]).values.sub_(curvature.centre[scores[run]])
        sample *= shares[run, None].sqrt()
        covariance += sample.T @ sample
    share = shares.sum().double()
    objective.ranks.sum(covariance, share)
    covariance /= share.clamp(min=1e-30)
    # A rare feature may be missing from the sample, and would then seem to have no curvature at all.
    covariance.diagonal().clamp_(min=0.1 * objective.reader.variance)
    return covariance


def _blocks(objective: Objective, curvature: Curvature, directions: Tensor) -> Tensor:
    """(M, r, r): each score's own covariance along r directions."""
    leading, size = directions.shape[1], directions.itemsize
    blocks = directions.new_zeros(objective.num_scores, leading, leading)
    centres = curvature.centre @ directions
    sizes = torch.bincount(curvature.scores, minlength=objective.num_scores)
    counts = sizes.tolist()
    # Scores share most of their rows, so those of many scores are projected together.
    first = 0
    for run in slices(objective.num_scores, rows_within(objective.budget // 8, max(counts) * leading * size)):
        entries = slice(first, first + sum(counts[run]))
        first = entries.stop
        rows, places = curvature.rows[entries].unique(return_inverse=True)
        projected = directions.new_empty(len(rows), leading)
        for part in slices(len(rows), rows_within(min(objective.budget // 16, 2**23), objective.width * size)):
            torch.mm(objective.reader.read(rows[part], fleeting=True).values, directions, out=projected[part])
        # Each score's sample is padded, with a share of 0, to the length of the longest.
        present = torch.arange(max(counts[run]), device=rows.device) < sizes[run, None]
        places = torch.zeros_like(present, dtype=torch.long).masked_scatter_(present, places)
        roots = directions.new_zeros(present.shape).masked_scatter_(present, curvature.shares[entries].sqrt())
        for part in slices(len(places), rows_within(2**21, places.shape[1] * leading * size)):
            sample = functional.embedding(places[part], projected).sub_(centres[run][part, None])
            sample *= roots[part, :, None]
            torch.bmm(sample.mT, sample, out=blocks[run][part])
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
