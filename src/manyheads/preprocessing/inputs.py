"""How a model turns what it is given into features. This is the preprocessing that is saved with it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from manyheads._utils.matrix import Matrix, as_dense, as_tensor, is_sparse
from manyheads.errors import InputError, listed

_SAMPLE_ROWS = 2000
_LIKE_RANGES = 5  # the ratio of the largest range of a column to the least
_FEWEST_ALIKE, _LIKE_THE_MEDIAN = 32, 3  # so many columns are alike if none has so many times the median range


@dataclass(frozen=True)
class Inputs(ABC):
    kind: ClassVar[str]

    @property
    @abstractmethod
    def width(self) -> int | None:
        """The number of features after encoding, if it is known."""

    @abstractmethod
    def encode(self, rows: Any) -> Matrix: ...

    @property
    def feature_names(self) -> list[str] | None:
        return None

    @property
    def encoders(self) -> dict[str, Any]:
        """The pretrained ones, by their kind."""
        return {}

    @contextmanager
    def encoding(self) -> Iterator[Callable[[Any], Matrix]]:
        """For the batches of one file."""
        yield self.encode

    def columns_of(self, rows: Any, name: str) -> list[Any]:
        """The column of that name, in a list."""
        raise InputError(f"this model reads no table, so {name!r} names nothing; give the labels themselves.")

    def example(self, dtype: torch.dtype) -> Tensor:
        """A few encoded rows, to trace and check an export with."""
        return torch.rand(5, self.width or 1, dtype=dtype, generator=torch.Generator().manual_seed(0))

    def standardised(self, features: Tensor) -> Tensor:
        """The part of the encoding that an exported graph does itself."""
        return features

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind} | asdict(self)

    def _matrix(self, rows: Tensor) -> Matrix:
        """Each row flattened, as it was for training."""
        if rows.ndim < 2 or self.width not in (None, math.prod(rows.shape[1:])):
            raise InputError(f"the input has shape {tuple(rows.shape)}; this model reads rows of {self.width} numbers.")
        matrix = Matrix.of(rows.flatten(1) if rows.ndim > 2 and not is_sparse(rows) else rows)
        return replace(matrix, row_shape=tuple(rows.shape[1:])) if self.width is None else matrix


@dataclass(frozen=True)
class ArrayInputs(Inputs):
    """Numbers, used as they are. If they have `names`, a DataFrame's columns are matched to those."""

    kind = "array"
    features: int | None
    libsvm_first_index: int = 1
    names: list[str] | None = None
    # For a backbone that takes rows as they are: their shape, and whether they are whole numbers, such as tokens.
    row_shape: list[int] | None = None
    are_indices: bool = False
    # Of each column, where gradient steps need them on one scale.
    mean: list[float] | None = None
    scale: list[float] | None = None

    @property
    def width(self) -> int | None:
        return self.features

    @property
    def feature_names(self) -> list[str] | None:
        return self.names

    def encode(self, rows: Any) -> Matrix:
        if self.names and hasattr(rows, "columns"):
            if missing := [name for name in self.names if name not in rows.columns]:
                raise InputError(f"the input has no column {listed(missing)}. The model was trained with them.")
            rows = np.asarray(rows[self.names], dtype=np.float64)
        rows = as_tensor(rows, "the input")
        if self.row_shape and rows.ndim != len(self.row_shape) + 1:
            raise InputError(
                f"the input has shape {tuple(rows.shape)}; this model was trained on rows of {tuple(self.row_shape)}."
            )
        return replace(matrix := self._matrix(rows), table=self.standardised(matrix.table))

    def standardised(self, features: Tensor) -> Tensor:
        if self.mean is None:
            return features
        mean, scale = torch.tensor([self.mean, self.scale], dtype=torch.float64, device="cpu").to(features.device)
        return ((as_dense(features) - mean) / scale).to(torch.promote_types(features.dtype, torch.float32))

    def example(self, dtype: torch.dtype) -> Tensor:
        rows = torch.rand(
            5, *self.row_shape or [self.width or 1], dtype=dtype, generator=torch.Generator().manual_seed(0)
        )
        return rows.round().long() if self.are_indices else rows


@dataclass(frozen=True)
class PixelInputs(Inputs):
    """Grey images, as whole numbers from 0 to 255 or as fractions from 0 to 1."""

    kind = "pixels"
    shape: list[int]

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def encode(self, rows: Any) -> Matrix:
        pixels = as_tensor(rows, "the input")
        brightest = 1 if pixels.is_floating_point() else 255
        if pixels.numel() and (pixels.min() < 0 or pixels.max() > brightest):
            raise InputError(
                f"the pixels run from {pixels.min():g} to {pixels.max():g}; "
                "give integers from 0 to 255, or floats from 0 to 1."
            )
        return self._matrix(pixels if brightest == 1 else pixels.float().div_(255))


@dataclass(frozen=True)
class TokenInputs(Inputs):
    """The indices of the last few words. The classes are the vocabulary."""

    kind = "tokens"
    context: int
    vocabulary_size: int

    @property
    def width(self) -> int:
        return self.context

    def encode(self, rows: Any) -> Matrix:
        tokens = as_tensor(rows, "the input")
        if tokens.is_floating_point() or ((tokens < 0) | (tokens >= self.vocabulary_size)).any():
            raise InputError(f"this model reads word indices, whole numbers from 0 to {self.vocabulary_size - 1}.")
        return self._matrix(tokens)

    def example(self, dtype: torch.dtype) -> Tensor:
        return torch.arange(5 * self.context).view(5, -1) % self.vocabulary_size


def differ_in_scale(features: Matrix) -> bool:
    """Whether an array's columns may be in different units. Pixels share one range, and an embedding's are alike."""
    if features.sparse or features.row_shape:
        return False
    sample = features.take(torch.arange(0, len(features), 1 + len(features) // _SAMPLE_ROWS)).double()
    low, high = sample.aminmax(dim=0)
    ranges = (high - low)[high > low].sort().values
    if not len(ranges) or ranges[-1] <= _LIKE_RANGES * ranges[0]:
        return False
    return not (len(ranges) >= _FEWEST_ALIKE and ranges[-1] <= _LIKE_THE_MEDIAN * ranges[len(ranges) // 2])
