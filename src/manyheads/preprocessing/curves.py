"""Terms that are made of other terms' values, so that an additive head can bend and two columns can act together.

Their features are ramps. Each rises from 0 to 1 between two knots, so a penalty on its weight is one on the rise of the
curve there, and no value can take a curve beyond its ends.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from manyheads.preprocessing.categories import Categories
from manyheads.preprocessing.quantities import Number, tame_range

_FEWEST_IN_A_TAIL, _TAIL_STEP = 5, 2  # rows; each knot further out leaves so many times fewer beyond it
_SKEWED = 1.2  # the mean over the median
_FARTHEST = 1e6  # deviations from the mean; any farther and a score could overflow

# A column's part in a pair: a number's knots, or some of a column's categories.
Levels = list[float] | list[str]


@dataclass(frozen=True)
class Curve:
    """Of the `Number` with its name. A missing value counts as that number's mean."""

    has_telling_names: ClassVar[bool] = False
    name: str
    knots: list[float]
    kind: str = "curve"

    @classmethod
    def learn(cls, name: str, values: np.ndarray, count: int) -> "Curve":
        """About `count` knots. Those of the different values reach into a column that is mostly one value."""
        ordered = np.sort(values[~np.isnan(values)])
        tail = (len(ordered) // count / _TAIL_STEP ** np.arange(1, 9)).astype(int)
        tail = tail[tail >= _FEWEST_IN_A_TAIL]
        different = np.unique(ordered)
        if len(different) <= count:
            return cls(name, different.tolist())
        knots = [knots_of(ordered, count // 2), knots_of(different, count // 2 + 1), ordered[tail], ordered[-1 - tail]]
        return cls(name, np.unique(np.concatenate(knots)).tolist())

    @property
    def width(self) -> int:
        return len(self.knots) - 1

    @property
    def feature_names(self) -> list[str]:
        return _level_names(self.name, self.knots)


@dataclass(frozen=True)
class Logarithm:
    """Of a skewed `Number` that is never negative, held within `bounds` and standardised."""

    has_telling_names: ClassVar[bool] = False
    width: ClassVar[int] = 1
    name: str
    bounds: tuple[float, float]
    mean: float
    scale: float
    kind: str = "logarithm"

    @classmethod
    def learn(cls, number: Number, values: np.ndarray) -> "Logarithm | None":
        positive = values[values > 0]
        if number.kind == "date" or not len(positive) or (values < 0).any() or not number.bounds:
            return None
        bounds = float(np.quantile(positive, 0.001)) / 2, tame_range(number.bounds)[1]
        if bounds[0] >= bounds[1] or positive.clip(*bounds).mean() < _SKEWED * np.median(positive):
            return None
        logs = np.log(values[~np.isnan(values)].clip(*bounds))
        return cls(number.name, bounds, float(logs.mean()), float(logs.std()))

    @property
    def feature_names(self) -> list[str]:
        return [f"log({self.name})"]


@dataclass(frozen=True)
class Pair:
    """The products of each level of one column with each of another's, times `scale`. The levels are taken less their
    `means`, which leaves what each column does on average to its own terms."""

    has_telling_names: ClassVar[bool] = False
    name: str
    between: list[str]
    levels: list[Levels]
    means: list[float]  # of the first column's levels, and then of the second's
    scale: float
    kind: str = "pair"

    @property
    def width(self) -> int:
        first, second = map(count_levels, self.levels)
        return first * second

    @property
    def feature_names(self) -> list[str]:
        return [" × ".join(names) for names in product(*map(_level_names, self.between, self.levels))]


DERIVED = Logarithm | Curve | Pair


def knots_of(ordered: np.ndarray, intervals: int) -> np.ndarray:
    return np.unique(ordered[np.linspace(0, len(ordered) - 1, intervals + 1).round().astype(int)])


def count_levels(levels: Levels) -> int:
    return len(levels) if isinstance(levels[0], str) else len(levels) - 1


def _level_names(name: str, levels: Any) -> list[str]:
    if isinstance(levels[0], str):
        return [f"{name}={value}" for value in levels]
    return [f"{name} from {low:.10g} to {high:.10g}" for low, high in pairwise(levels)]


class Ramps:
    """Of the columns of `values` (n, sources). A category's ramp is 1 at its index, and 0 at all others."""

    def __init__(self, sources: Sequence[Number | Categories], levels: Sequence[tuple[str, Any]]) -> None:
        place_of = {source.name: place for place, source in enumerate(sources)}
        ramps = []
        for name, own in levels:
            if isinstance(source := sources[place_of[name]], Number):
                ramps += [(place_of[name], low, high - low, np.inf, source.mean) for low, high in pairwise(own)]
            else:
                ramps += [(place_of[name], index - 1, 1, index, -1) for index in map(source.values.index, own)]
        columns, self._low, self._length, self._end, self._fill = _columns(ramps, 5)
        self._columns, self._has_categories = columns.long(), bool(self._end.isfinite().any())

    def __call__(self, values: Tensor) -> Tensor:
        values = values.index_select(1, self._columns)
        values = torch.where(values.isnan(), self._fill, values)
        ramps = ((values - self._low) / self._length).clamp(0, 1).float()
        return ramps * (values <= self._end) if self._has_categories else ramps


class _Products:
    def __init__(self, sources: Sequence[Number | Categories], pairs: Sequence[Pair]) -> None:
        sides = [side for pair in pairs for side in zip(pair.between, pair.levels, strict=True)]
        self._ramps, sizes = Ramps(sources, sides), [count_levels(levels) for _, levels in sides]
        self._means = torch.tensor([mean for pair in pairs for mean in pair.means], dtype=torch.float32)
        places = torch.arange(sum(sizes)).split(sizes)
        factors = [torch.cartesian_prod(*both) for both in zip(places[::2], places[1::2], strict=True)]
        self._first, self._second = torch.cat(factors).T.contiguous()
        self._scales = torch.cat([torch.full((pair.width,), pair.scale) for pair in pairs]).float()

    def __call__(self, values: Tensor) -> Tensor:
        levels = self._ramps(values) - self._means
        return levels.index_select(1, self._first) * levels.index_select(1, self._second) * self._scales


class NumericFeatures:
    """The features of numbers and derived terms, for `values` (n, sources) in float64: the numbers, NaN where they
    are missing, and then the index of each column's category. It is written in torch so that it can be exported.

    The features come in the order of `terms`: the numbers, their marks of a missing value, and each derived kind.
    """

    def __init__(self, sources: Sequence[Number | Categories], terms: Sequence[Any]) -> None:
        numbers, logs = [one for one in terms if type(one) is Number], [one for one in terms if type(one) is Logarithm]
        curves, pairs = [one for one in terms if type(one) is Curve], [one for one in terms if type(one) is Pair]
        self.derived: list[Any] = [*logs, *curves, *pairs]
        anything = (-np.inf, np.inf)
        self._count = len(numbers)
        self._mean, self._scale = _columns([(number.mean, number.scale) for number in numbers], 2)
        self._bounds = _columns([number.bounds or anything for number in numbers], 2)
        self._reach = _columns([number.reach or number.bounds or anything for number in numbers], 2)
        self._marked = torch.tensor([place for place, one in enumerate(numbers) if one.marks_missing], dtype=torch.long)
        place_of = {source.name: place for place, source in enumerate(sources)}
        self._logged = torch.tensor([place_of[log.name] for log in logs], dtype=torch.long)
        self._logs = _columns([(*log.bounds, log.mean, log.scale) for log in logs], 4)
        self._curves = Ramps(sources, [(curve.name, curve.knots) for curve in curves]) if curves else None
        self._products = _Products(sources, pairs) if pairs else None

    def __call__(self, values: Tensor) -> Tensor:
        parts = []
        if self._count:
            own, (low, high) = values[:, : self._count], self._reach
            held = torch.where((low <= own) & (own <= high), own, own.clamp(*self._bounds))
            parts.append(((held - self._mean) / self._scale).clamp(-_FARTHEST, _FARTHEST).masked_fill(own.isnan(), 0))
        if len(self._marked):
            parts.append(values.index_select(1, self._marked).isnan())
        if len(self._logged):
            (low, high, mean, scale), own = self._logs, values.index_select(1, self._logged)
            parts.append(((own.clamp(low, high).log() - mean) / scale).masked_fill(own.isnan(), 0))
        if self._curves:
            parts.append(self._curves(values))
        if self._products:
            parts.append(self._products(values))
        return torch.cat([part.float() for part in parts or [values[:, :0]]], 1)


def _columns(rows: Sequence[Sequence[float]], count: int) -> tuple[Tensor, ...]:
    return torch.from_numpy(np.array(rows, dtype=np.float64).reshape(-1, count).T.copy()).unbind()
