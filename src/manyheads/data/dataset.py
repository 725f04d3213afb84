"""What a data set's loader returns."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from manyheads._utils.matrix import as_tensor
from manyheads.errors import InputError
from manyheads.preprocessing.inputs import ArrayInputs, Inputs

_PERIODS = 100


@dataclass
class Split:
    """Rows with their targets: what a `Dataset` is made of.

    Args:
        features: (N, ...), as a tensor, an array or a sparse matrix. They are kept as a tensor.
        target: Class indices (N,), or a table (N, K) as `head.loss` takes it, which is kept as given.
        weight: (N,), each row's weight.
        groups: (N,) integers. Rows of one group are never split apart.
        origin: (N,), the number by which each row is reported. By default they count from 0.
        times: (N,) numbers. If there are any, the rows that are held out are the latest.

    Examples:
        >>> from manyheads.data import Split
        >>> len(Split(torch.randn(6, 2), [0, 1, 0, 1, 0, 1]))
        6
    """

    features: Any
    target: Tensor
    weight: Tensor | None = None
    groups: Tensor | None = None
    origin: Tensor | None = None
    times: Tensor | None = None

    def __post_init__(self) -> None:
        self.features = self.features if hasattr(self.features, "subset") else as_tensor(self.features, "features")
        self.target = as_tensor(self.target, "target")
        self.weight, self.groups, self.origin, self.times = (
            None if part is None else as_tensor(part, "each part of a Split")
            for part in (self.weight, self.groups, self.origin, self.times)
        )
        if self.target.ndim == 1:
            if (fractions := self.target[self.target != self.target.long()]).numel():
                raise InputError(f"target holds {float(fractions[0]):g}; class indices are whole numbers.")
            self.target = self.target.long()
        if len(self.features) != len(self.target):
            raise InputError(f"there are {len(self.features):,} rows of features but {len(self.target):,} targets.")

    def __len__(self) -> int:
        return len(self.target)

    @property
    def units(self) -> Tensor | None:
        """(N,): the same index for rows that are no independent evidence, as those of one group or one period."""
        if self.times is None:
            return self.groups
        return torch.searchsorted(self.times.sort().values, self.times.contiguous()) * _PERIODS // max(1, len(self))

    def as_matrix(self) -> "Split":
        """With features whose subsets copy nothing, as a run holds them."""
        return (
            replace(self, features=ArrayInputs(None).encode(self.features))
            if isinstance(self.features, Tensor)
            else self
        )

    def positions(self, rows: Tensor) -> Tensor:
        """Of some rows, in the input that they came from."""
        return rows if self.origin is None else self.origin[rows]

    def subset(self, rows: Tensor) -> "Split":
        rows = rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows
        parts = (self.weight, self.groups, self.times)
        weight, groups, times = (None if part is None else part[rows] for part in parts)
        return Split(
            self.as_matrix().features.subset(rows), self.target[rows], weight, groups, self.positions(rows), times
        )


@dataclass
class Dataset:
    """What a data set of your own returns to `manyheads train`. `mh.train` takes one too.

    Args:
        classes: The K names.
        train, val, test: The rows. Validation and test rows that are not given are drawn from `train`.
        test_fraction: The share of `train` to draw for the test.
        name: What the report calls it.

    Examples:
        >>> from manyheads.data import Dataset, Split
        >>> Dataset(["left", "right"], Split(torch.randn(6, 2), [0, 1, 0, 1, 0, 1])).classes
        ['left', 'right']
    """

    classes: list[Any]
    train: Split
    val: Split | None = None
    test: Split | None = None
    test_fraction: float = 0.2
    name: str = "data"
    inputs: Inputs | None = None  # how the features were encoded; by default they are used as they are
