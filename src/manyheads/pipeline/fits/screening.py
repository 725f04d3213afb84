"""Which curves and pairs are worth a trial, by score tests on the residuals of a model that lacks them.

For a feature u and residuals r, (Σ r·u)² / Σ (r·u)² is about 1 by chance, and needs no fit.
"""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyheads._utils.matrix import rows_within, slices
from manyheads._utils.products import product
from manyheads.preprocessing.categories import Categories
from manyheads.preprocessing.curves import Curve, Levels, Logarithm, Pair, Ramps, count_levels, knots_of
from manyheads.preprocessing.quantities import Number
from manyheads.preprocessing.terms import unused_name

_FEWEST_KNOTS, _MOST_KNOTS, _ROWS_PER_KNOT = 12, 24, 50
_MOST_PAIRED, _TESTED_LEVELS = 40, 6  # the columns that may be in a pair, and the levels of each in the test
_PAIR_SIDE, _LONGEST_PAIR_SIDE = 8, 20  # levels. Beside a column that has few, the other gets more.
_SHORTEST_PAIR_SIDE, _FEWEST_PAIRS = 4, 8  # where room is short
_MOST_DIRECTIONS = 6  # of the residuals of many classes
_LEAST_EXCESS = 1.5  # of a pair's statistic over chance, in standard deviations
_BLOCK_ENTRIES, _SAMPLE_ROWS = 2**20, 5000

Source = Number | Categories


def curves_for(sources: Sequence[Source], values: Tensor, residuals: Tensor, room: int) -> list[Logarithm | Curve]:
    """Of `room` features at most. If that is too few for all numbers, those that beat chance by most get one."""
    places = [place for place, source in enumerate(sources) if isinstance(source, Number)]
    knots = max(_FEWEST_KNOTS, min(_MOST_KNOTS, len(values) // _ROWS_PER_KNOT, room // max(1, len(places))))
    if len(places) * knots > room:
        statistics = _bends(sources[: len(places)], values, residuals)
        scores = min(residuals.shape[1], _MOST_DIRECTIONS)
        by_chance = 2 * scores + 4 * math.sqrt(scores) + 3 * math.log(len(places))
        places = [place for place in statistics.argsort(descending=True).tolist() if statistics[place] > by_chance]
    terms: list[Logarithm | Curve] = []
    for place in places:
        number, own = sources[place], values[:, place].numpy()
        assert isinstance(number, Number)
        if (curve := Curve.learn(number.name, own, knots)).width > 1:
            terms += filter(None, [Logarithm.learn(number, own), curve])
        if sum(term.width for term in terms) >= room:
            break
    return terms


class PairScreen:
    """The coarse levels of some columns, and the score test of each two's products."""

    def __init__(
        self, sources: Sequence[Source], values: Tensor, importance: dict[str, float], taken: set[str]
    ) -> None:
        """The names of all columns are `taken`."""
        self._taken = taken
        self._sources, self._sample = sources, values[:: 1 + len(values) // _SAMPLE_ROWS]
        ranked = sorted(range(len(sources)), key=lambda place: -importance[sources[place].name])[:_MOST_PAIRED]
        self._columns = {
            sources[place].name: (sources[place], values[:, place].sort().values) for place in sorted(ranked)
        }
        levels = {name: _levels(*column, _TESTED_LEVELS) for name, column in self._columns.items()}
        self._levels = {name: own for name, own in levels.items() if own and count_levels(own)}
        sizes = list(map(count_levels, self._levels.values()))
        whitened = [_whitened(part) for part in Ramps(sources, list(self._levels.items()))(values).split(sizes, 1)]
        self._basis = torch.cat([values[:, :0].float(), *whitened], 1)
        owners = torch.arange(len(sizes)).repeat_interleave(torch.tensor([part.shape[1] for part in whitened]).long())
        self._owners = (owners == torch.arange(len(sizes))[:, None]).float()

    def excess(self, residuals: Tensor) -> Tensor:
        """(columns, columns): by how many standard deviations each two's statistic exceeds chance."""
        basis, squares = self._basis.T.contiguous(), self._basis.T.square().contiguous()
        directions, statistics = _main_directions(residuals), torch.zeros(len(basis), len(basis))
        for own in directions.T:
            variance = product(squares * own.square(), squares)
            statistics += (product(basis * own, basis).square() / variance).nan_to_num_(0, 0)
        freedom = self._owners.sum(1)[:, None] * self._owners.sum(1) * directions.shape[1]
        return ((self._owners @ statistics @ self._owners.T - freedom) / (2 * freedom).sqrt()).nan_to_num_(0)

    def best(self, excess: Tensor, most: int, room: int, must_beat_chance: bool) -> list[Pair]:
        """Each is scaled by its excess, so that the one penalty holds the doubtful ones closer to 0."""
        names, table, pairs = list(self._levels), excess.tolist(), []
        tested = [(table[one][other], [names[one], names[other]]) for one, other in combinations(range(len(names)), 2)]
        ranked = sorted(tested, reverse=True)[:most]
        side = max(_SHORTEST_PAIR_SIDE, min(_PAIR_SIDE, math.isqrt(max(0, room) // _FEWEST_PAIRS)))
        for own, between in ranked:
            scale = round(math.sqrt(max(own, 1) / max(ranked[0][0], 1)), 3)
            levels = self._fine_levels(between, side)
            means = Ramps(self._sources, list(zip(between, levels, strict=True)))(self._sample).mean(0)
            pair = Pair(
                unused_name(" × ".join(between), self._taken),
                between,
                levels,
                means.double().round(decimals=4).tolist(),
                scale,
            )
            room -= pair.width
            if room >= 0 and (own > _LEAST_EXCESS or not must_beat_chance):
                pairs.append(pair)
        return pairs

    def _fine_levels(self, between: list[str], side: int) -> list[Levels]:
        fewer, more = sorted(between, key=lambda name: count_levels(self._levels[name]))
        levels = {fewer: _levels(*self._columns[fewer], side)}
        levels[more] = _levels(*self._columns[more], min(_LONGEST_PAIR_SIDE, side**2 // count_levels(levels[fewer])))
        return [levels[name] for name in between]


def _bends(numbers: Sequence[Any], values: Tensor, residuals: Tensor) -> Tensor:
    """Each number's statistic for a V and for a step, at its mean."""
    directions, statistics = _main_directions(residuals), []
    means, scales = torch.tensor([(number.mean, number.scale) for number in numbers], dtype=torch.float64).T
    for run in slices(len(numbers), rows_within(_BLOCK_ENTRIES, len(values))):
        standard = ((values[:, run] - means[run]) / scales[run]).float().nan_to_num_(0).clamp_(-3, 3)
        shapes = (shape - shape.mean(0) for shape in (standard.abs(), (3 * standard).clamp_(-1, 1)))
        own = ((directions.T @ shape).square() / (directions.T.square() @ shape.square()) for shape in shapes)
        statistics.append(torch.cat(list(own)).nan_to_num_(0).sum(0))
    return torch.cat(statistics)


def _levels(source: Source, ordered: Tensor, most: int) -> Levels:
    if isinstance(source, Categories):
        return source.values[: 1 if source.width == 2 else most]
    values = ordered[~ordered.isnan()].numpy()
    knots = knots_of(values, most) if len(values) else values
    if 0 < len(knots) <= most:
        knots = np.union1d(knots, knots_of(np.unique(values), most + 2 - len(knots)))
    return knots.tolist()


def _whitened(features: Tensor) -> Tensor:
    centred = features - features.mean(0)
    variances, axes = torch.linalg.eigh((centred.T @ centred / len(centred)).double())
    return centred @ (axes / variances.sqrt())[:, variances > 1e-5].float()


def _main_directions(residuals: Tensor) -> Tensor:
    variances, axes = torch.linalg.eigh((residuals.T @ residuals).double())
    return residuals @ axes[:, variances > 1e-4 * variances[-1]][:, -_MOST_DIRECTIONS:].float()
