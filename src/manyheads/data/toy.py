"""Two data sets in the plane, drawn afresh from a seed."""

import torch

from manyheads.data.dataset import Dataset, Split
from manyheads.errors import InputError

CENTRES = {"A": (-2.5, 0.0), "B": (2.5, 0.0), "C": (0.0, 2.8), "D": (0.0, 0.6)}
# Each tag holds the side of a line to which its normal points: (normal x, normal y, offset).
TAG_BORDERS = {"east": (1.0, 0.2, -0.8), "north": (-0.2, 1.0, -0.8), "west": (-0.8, 0.6, -1.2)}


def toy2d(seed: int = 0, train_per_class: int = 50, test_per_class: int = 1000, spread: float = 0.7) -> Dataset:
    """Four Gaussians. D lies between the others, so no line parts it from the rest.

    Args:
        seed: Of the draw.
        train_per_class, test_per_class: Rows.
        spread: The standard deviation of each class.

    Examples:
        >>> from manyheads.data import toy2d
        >>> rows = toy2d().train
        >>> torch.utils.data.TensorDataset(rows.features, rows.target)[0][0].shape
        torch.Size([2])
    """
    _check_sizes(spread, train_per_class=train_per_class, test_per_class=test_per_class)
    generator = torch.Generator().manual_seed(seed)
    centres = torch.tensor(list(CENTRES.values()))

    def draw(per_class: int) -> Split:
        target = torch.arange(len(centres)).repeat_interleave(per_class)
        return Split(centres[target] + spread * torch.randn(len(target), 2, generator=generator), target)

    return Dataset(list(CENTRES), draw(train_per_class), test=draw(test_per_class), name="toy2d")


def toy2d_tags(seed: int = 0, train_rows: int = 400, test_rows: int = 4000, spread: float = 0.3) -> Dataset:
    """Three half-planes that overlap and have blurred edges, so that a point has no tag, one or several.

    Args:
        seed: Of the draw.
        train_rows, test_rows: How many.
        spread: The blur of each tag's edge.

    Examples:
        >>> from manyheads.data import toy2d_tags
        >>> toy2d_tags().train.target.shape
        torch.Size([400, 3])
    """
    _check_sizes(spread, train_rows=train_rows, test_rows=test_rows)
    generator = torch.Generator().manual_seed(seed)
    borders = torch.tensor(list(TAG_BORDERS.values()))

    def draw(rows: int) -> Split:
        points = 8 * torch.rand(rows, 2, generator=generator) - 4
        blur = spread * torch.randn(rows, len(borders), generator=generator)
        return Split(points, points @ borders[:, :2].T + borders[:, 2] + blur > 0)

    return Dataset(list(TAG_BORDERS), draw(train_rows), test=draw(test_rows), name="toy2d_tags")


def _check_sizes(spread: float, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or not 1 <= size <= 10**7:
            raise InputError(f"data.{name} is {size!r}; give a whole number from 1 to 10,000,000.")
    if isinstance(spread, str) or not 0 <= spread < torch.inf:
        raise InputError(f"data.spread is {spread!r}; give a number that is 0 or more.")
