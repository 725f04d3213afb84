"""Class probabilities from pair probabilities: method 2 of Wu, Lin and Weng (2004)."""

import torch
from torch import Tensor

from manyheads._utils.devices import as_float64, float64_device

# A pair's probability is kept 1e-13 from 0 and 1, which leaves float64 the digits to resolve the least likely class.
_LARGEST_LOG_ODDS = 30.0
_SMALLEST_PROBABILITY = 1e-16


def couple(log_odds: Tensor, pairs: Tensor, num_classes: int) -> Tensor:
    """Log-probabilities (..., K) from the log-odds (..., M) that the first class of each pair beats the second.

    With r[a, b] = P(a | a or b), p minimises Σ (r[b, a]·p[a] − r[a, b]·p[b])² = 2·pᵀQp subject to Σ p = 1.
    At the minimum Qp is constant, so p is the solution of (Q + 11ᵀ)p = 1, normalised.
    """
    first, second = pairs = pairs.to(float64_device(log_odds.device))
    contests = torch.arange(pairs.shape[1], device=pairs.device)
    place = contests.new_zeros(num_classes**2)
    place = place.scatter(0, first * num_classes + second, 1 + contests)
    place = place.scatter(0, second * num_classes + first, 1 + pairs.shape[1] + contests)

    bounded = as_float64(log_odds).clamp(-_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS)
    odds = bounded.exp()
    loses = 1 / (1 + odds)
    chances = torch.cat([torch.zeros_like(odds[..., :1]), odds * loses, loses], -1)
    beats = chances.gather(-1, place.expand(*odds.shape[:-1], -1)).unflatten(-1, (num_classes, num_classes))
    identity = torch.eye(num_classes, dtype=beats.dtype, device=beats.device)
    system = torch.addcmul(1 - beats * beats.mT, identity, beats.square().sum(-2, keepdim=True))

    solution = _solve_for_ones(system, identity)
    probs = solution / solution.sum(-1, keepdim=True)
    return probs.clamp(min=_SMALLEST_PROBABILITY).log().to(log_odds.dtype).to(log_odds.device)


def _solve_for_ones(system: Tensor, identity: Tensor) -> Tensor:
    ones = torch.ones_like(system[..., :1])
    if not torch.onnx.is_in_onnx_export():
        factor = torch.linalg.cholesky_ex(system).L
        halfway = torch.linalg.solve_triangular(factor, ones, upper=False)
        return torch.linalg.solve_triangular(factor.mT, halfway, upper=True)[..., 0]
    # ONNX has no linear solver. The system is positive definite, so Gauss-Jordan elimination needs no pivoting.
    table = torch.cat([system, ones], -1)
    for row in range(len(identity)):
        pivot = table[..., row : row + 1, :] / table[..., row : row + 1, row : row + 1]
        table = table - (table[..., row : row + 1] - identity[:, row : row + 1]) * pivot
    return table[..., -1]
