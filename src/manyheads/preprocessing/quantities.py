"""Columns of numbers, dates and durations as features."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pyarrow as pa

from manyheads.errors import InputError
from manyheads.io.cells import is_text, matches, text_of
from manyheads.io.dialect import Dialect
from manyheads.io.numbers import unit_of
from manyheads.io.table import Column, Quantities
from manyheads.preprocessing.drift import Profile, drift_of_a_number
from manyheads.preprocessing.terms import Finding, all_missing

_FARTHEST = 1e6  # deviations from the mean; any farther and a score could overflow
_FEWEST_STRAYS_TO_REFUSE, _FEWEST_MISSING_TO_MARK = 6, 10
_ROUNDING = 1e-12  # of a value, within which another is the same
# A value is an outlier beyond so many times the upper quartile of the distances from the median. For normal values that
# is 9 deviations. The bounds lie so many deviations outside the other values.
_OUTLIER, _MARGIN = 8, 2


@dataclass(frozen=True)
class Number:
    """Held within bounds and standardised, with the mean where it is missing. If that is common, a second feature
    says where. The defaults stand for what an earlier format did not keep."""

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

    @classmethod
    def learn(cls, name: str, quantities: Quantities) -> "Number":
        kind, values, stray, spelling, unit = quantities
        present = values[~np.isnan(values)]
        median = float(np.quantile(present, 0.5, method="lower"))
        # Distances of 0 set no scale, so that a column which is mostly one value keeps its others.
        distances = np.abs(present - median)
        varying = distances[distances > _ROUNDING * abs(median)]
        mean, scale, bounds = median, 1.0, (median, median)
        if len(varying):
            reach = float(np.quantile(varying, 0.75, method="lower"))
            inliers = (present[distances / _OUTLIER <= reach] - median) / reach  # in which unit squares cannot overflow
            low, high = inliers.min() - _MARGIN * inliers.std(), inliers.max() + _MARGIN * inliers.std()
            bounds = (float(median + reach * low), float(median + reach * high))
            held = (present.clip(*bounds) - median) / reach
            mean, scale = median + reach * float(held.mean()), reach * float(held.std())
        marks_missing = len(values) - len(present) >= (_FEWEST_MISSING_TO_MARK if len(varying) else 1)
        seen = (float(present.min()), float(present.max()))
        return cls(name, kind, mean, scale, marks_missing, bounds, seen, bool(stray.any()), spelling, unit, True)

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


def is_constant(quantities: Quantities) -> bool:
    """Up to rounding."""
    values = quantities.values
    return bool(np.ptp(values) <= _ROUNDING * abs(values[0]))


class Numbers:
    """All of a schema's numbers at once, since a table may have thousands. They read values (n, count)."""

    def __init__(self, terms: list[Number]) -> None:
        anything = (-math.inf, math.inf)
        self.terms = terms
        self._mean, self._scale = np.array([[term.mean, term.scale] for term in terms]).reshape(-1, 2).T
        self._low, self._high = np.array([term.bounds or anything for term in terms]).reshape(-1, 2).T
        least, largest = np.array([term.seen or anything for term in terms]).reshape(-1, 2).T
        self._known = np.minimum(self._low, least), np.maximum(self._high, largest)
        self.marked = np.array([term.marks_missing for term in terms], dtype=bool)
        self.are_plain = np.array([term.kind == "number" and term.unit != "%" for term in terms], dtype=bool)

    def standardised(self, values: np.ndarray) -> np.ndarray:
        standard = (values.clip(self._low, self._high) - self._mean) / self._scale
        return np.where(np.isnan(values), 0, standard.clip(-_FARTHEST, _FARTHEST))

    def are_far(self, values: np.ndarray) -> np.ndarray:
        return (values < self._known[0]) | (values > self._known[1])
