"""Columns of numbers, dates and durations as features."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pyarrow as pa

from manyheads.errors import InputError
from manyheads.io.dialect import Dialect
from manyheads.io.spellings import unit_of
from manyheads.io.table import Column, Quantities, is_text, matches, text_of
from manyheads.preprocessing.terms import Finding, Profile, all_missing, drift_of_a_number

_FEWEST_STRAYS_TO_REFUSE, _FEWEST_MISSING_TO_MARK = 6, 10
_ROUNDING = 1e-12  # of a value, within which another is the same
# The usual range leaves out a few rows at each end. The bounds lie outside it by a share of its width. A value is wild
# if it lies outside the bounds by so many times their own width.
_BOUNDS, _WILD = 0.5, 4.75


@dataclass(frozen=True)
class Number:
    """Standardised, with the mean where it is missing. If that is common, a second feature says where.

    A wild cell must decide nothing, so a value is held within `bounds`. But amounts grow, so one within `reach` counts
    as it is. The reach ends at a bound beyond which training had a tail, since the fit has learnt that tail as it was
    held. The defaults stand for what an earlier format did not keep.
    """

    has_telling_names: ClassVar[bool] = True
    name: str
    kind: str  # "number", "date" or "duration"
    mean: float
    scale: float
    marks_missing: bool
    bounds: tuple[float, float] | None = None
    seen: tuple[float, float] | None = None  # the least and the largest value in training
    had_strays: bool = False
    spelling: str | None = None
    unit: str | None = None
    reads_bounds: bool = False  # whether <5 counts as 5, and not as missing
    between: list[str] | None = None  # the two columns of dates whose difference it is, in days
    reach: tuple[float, float] | None = None

    @classmethod
    def learn(cls, name: str, quantities: Quantities) -> "Number":
        kind, values, stray, spelling, unit = quantities
        present = values[~np.isnan(values)]
        median = float(np.quantile(present, 0.5, method="lower"))
        # The median counts once, so that a column which is mostly one value keeps its others.
        varying = np.sort(present[np.abs(present - median) > _ROUNDING * abs(median)])
        mean, scale, bounds = median, 1.0, (median, median)
        if len(varying):
            spare = min(len(varying) // 10, 2 + len(varying) // 100)
            low, high = min(median, float(varying[spare])), max(median, float(varying[-1 - spare]))
            bounds = low - _BOUNDS * (high - low), high + _BOUNDS * (high - low)
            held = (present.clip(*bounds) - median) / (high - low)  # in which unit squares cannot overflow
            mean, scale = median + (high - low) * float(held.mean()), (high - low) * float(held.std())
        marks_missing = len(values) - len(present) >= (_FEWEST_MISSING_TO_MARK if len(varying) else 1)
        seen = (float(present.min()), float(present.max()))
        tame = tame_range(bounds)
        kept = present[(tame[0] <= present) & (present <= tame[1])]
        reach = (bounds[0] if kept.min() < bounds[0] else tame[0], bounds[1] if kept.max() > bounds[1] else tame[1])
        learnt = cls(name, kind, mean, scale, marks_missing, bounds, seen, bool(stray.any()), spelling, unit, True)
        return replace(learnt, reach=reach)

    @property
    def known_range(self) -> tuple[float, float]:
        """Beyond it, a value is worth a warning."""
        tame = tame_range(self.bounds) if self.bounds and self.reach else self.bounds
        (low, high), (least, largest) = (ends or (-math.inf, math.inf) for ends in (tame, self.seen))
        return min(low, least), max(high, largest)

    @property
    def width(self) -> int:
        return 1 + self.marks_missing

    @property
    def feature_names(self) -> list[str]:
        return [self.name, f"{self.name} is missing"][: self.width]

    def parse(self, column: Column, dialect: Dialect) -> Column:
        """With its quantities, unless it holds something else than training did."""
        if column.quantities:
            return column
        if self.kind == "number":
            self._check_unit(column)
        quantities = dialect.parse(column, self.kind, self.unit or "")
        stray, has_value = quantities.stray, ~np.isnan(quantities.values)
        is_mostly_stray = (stray & ~has_value).sum() >= max(_FEWEST_STRAYS_TO_REFUSE, 2 * has_value.sum() + 1)
        is_of_another_type = stray.any() and not (has_value.any() or is_text(column.cells) or self.kind == "number")
        if (is_mostly_stray and not self.had_strays) or is_of_another_type:
            what = f"is not a {self.kind}, nor are most cells there. The model needs a {self.kind} in this column."
            raise InputError(column.complaint(stray, what))
        values = quantities.values if self.reads_bounds else np.where(stray, np.nan, quantities.values)
        return replace(column, quantities=quantities._replace(values=values))

    def findings(self, column: Column, is_far: np.ndarray) -> list[Finding]:
        assert column.quantities
        stray, missing = column.quantities.stray, np.isnan(column.quantities.values)
        far = "is far outside the training range", "Such a cell counts as one near the end of that range."
        return [
            Finding(
                column, stray & missing, f"is not a {self.kind}", "Such a cell counts as missing, or as a category."
            ),
            Finding(column, is_far, *far, is_new=True),
            all_missing(column, missing & ~stray, self.marks_missing),
        ]

    def drift(self, then: Profile, now: Profile) -> str | None:
        return drift_of_a_number(then, now, lambda standard: self.shown(self.mean + self.scale * standard))

    def shown(self, value: float) -> str:
        if self.kind == "date":
            return str(np.datetime64(int(value), "D"))
        value = round(value, 3 - math.floor(math.log10(self.scale))) + 0.0  # without rounding errors, or a minus on 0
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"

    def _check_unit(self, column: Column) -> None:
        """A number with no unit is taken to be in that of training. But a bare 12 could be 12% or 1,200%."""
        is_temporal = pa.types.is_temporal(column.cells.type)
        unit = str(column.cells.type) if is_temporal else unit_of(column)
        if self.unit is None or unit == self.unit:
            return
        is_bare_share = self.unit == "%" and matches(text_of(column), r"^[^%]*[1-9][^%]*$").any()
        if is_temporal or (unit and self.unit) or unit == "%" or is_bare_share:
            raise InputError(
                f"{column.source.name}: the unit of column {column.name!r} is {unit or 'none'}, and in training it was "
                f"{self.unit or 'none'}. Write it as in training."
            )


def tame_range(bounds: tuple[float, float]) -> tuple[float, float]:
    """Beyond it, a value is wild."""
    low, high = bounds
    return low - _WILD * (high - low), high + _WILD * (high - low)


def is_constant(quantities: Quantities) -> bool:
    """Up to rounding."""
    values = quantities.values
    return bool(np.ptp(values) <= _ROUNDING * abs(values[0]))
