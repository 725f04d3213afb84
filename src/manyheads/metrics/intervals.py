"""95% confidence intervals."""

import math

_Z = 1.959964


def share_interval(share: float, rows: float) -> tuple[float, float]:
    """Wilson's, which stays within 0 and 1, and does not shrink to a point where all rows agree."""
    pull = _Z**2 / rows
    middle = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(max(0.0, share * (1 - share)) * pull + pull**2 / 4) / (1 + pull)
    return max(0.0, min(share, middle - reach)), min(1.0, max(share, middle + reach))


def loss_interval(mean: float, variance: float) -> tuple[float, float]:
    """Normal on a log scale, since a few large losses skew their mean."""
    factor = math.exp(_Z * math.sqrt(variance) / mean) if mean > 0 else 1.0
    return mean / factor, mean * factor


def widening(groups: int) -> float:
    """Of a variance that is estimated from few groups, by Student's distribution."""
    from scipy.special import stdtrit

    return groups / (groups - 1) * (float(stdtrit(groups - 1, 0.975)) / _Z) ** 2 if groups > 1 else 1.0
