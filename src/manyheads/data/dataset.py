"""What a data set's loader returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from manyheads.data.inputs import Inputs
from manyheads.errors import InputError
from manyheads.matrix import Matrix, as_tensor


@dataclass
class Split:
    """Rows with their targets: class indices (N,), or labels (N, K) of 0 and 1.

    `features` is anything that `mh.fit` takes, or a table that is still to be encoded.
    """

    features: Any
    target: Tensor
    weight: Tensor | None = None
    groups: Tensor | None = None  # rows of one group are never split apart
    origin: Tensor | None = None  # each row's line or row number in its file

    def __post_init__(self) -> None:
        self.features = self.features if hasattr(self.features, "subset") else Matrix.of(self.features)
        self.target = as_tensor(self.target, "target")
        self.target = self.target.long() if self.target.ndim == 1 else self.target.bool()
        if len(self.features) != len(self.target):
            raise InputError(f"there are {len(self.features):,} rows of features but {len(self.target):,} targets.")

    def __len__(self) -> int:
        return len(self.target)

    def subset(self, rows: Tensor) -> "Split":
        rows = rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows
        weight, groups = (None if part is None else part[rows] for part in (self.weight, self.groups))
        origin = rows if self.origin is None else self.origin[rows]
        return Split(self.features.subset(rows), self.target[rows], weight, groups, origin)


@dataclass
class Dataset:
    classes: list[str]
    train: Split
    val: Split | None = None
    test: Split | None = None  # drawn from `train` if not given
    test_fraction: float = 0.2
    name: str = "data"
    inputs: Inputs | None = None  # how the features were encoded; by default they are used as they are
    # For a table: given the training rows, returns their encoding and what became of each column.
    learn_inputs: Callable[[Any], tuple[Inputs, dict[str, str]]] | None = None
    origin_name: str = "row"
    notes: list[str] = field(default_factory=list)
