"""A term turns a column into features, and holds all that training learnt for that. A column may have several."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from manyheads._utils.matrix import Matrix, rows_within, slices
from manyheads.errors import DataWarning, listed, warn
from manyheads.io.table import Column

_BY_CHANCE = 4  # standard errors
_FAR_MEAN, _FAR_SPREAD, _FAR_SHARE = 0.5, 2, 0.2  # in standard deviations; as a factor; of the rows
_FAR_LENGTH = 3  # as a factor
_FEWEST_TEXTS = 100
_BLOCK_ENTRIES = 2**20
_FEWEST_ROWS_TO_MISS = 20  # below which a column that is often missing may be so throughout by chance


@dataclass(frozen=True, eq=False)
class Profile:
    """A summary of encoded rows."""

    rows: int
    sums: np.ndarray  # (4, D): of each feature's values, their squares, their fourth powers, and whether they are not 0

    @classmethod
    def of(cls, features: Matrix) -> "Profile":
        sums = np.zeros((4, features.width))
        for run in slices(len(features), rows_within(_BLOCK_ENTRIES, features.row_entries)):
            block = features.take(run).cpu()
            values = (block.values() if features.sparse else block).double().numpy()
            for total, part in zip(sums, (values, squares := values**2, squares**2, values != 0), strict=True):
                total += np.bincount(block.col_indices(), part, features.width) if features.sparse else part.sum(0)
        return cls(len(features), sums)

    @classmethod
    def from_json(cls, rows: int, sums: list[list[float]]) -> "Profile":
        return cls(rows, np.array(sums, dtype=float))

    def to_json(self) -> dict[str, Any]:
        return {"rows": self.rows, "sums": [[float(f"{value:.9g}") for value in row] for row in self.sums]}

    def __add__(self, other: "Profile") -> "Profile":
        return Profile(self.rows + other.rows, self.sums + other.sums)

    def __getitem__(self, features: slice) -> "Profile":
        return Profile(self.rows, self.sums[:, features])

    @property
    def mean(self) -> np.ndarray:
        return self.sums[0] / self.rows

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt((self.sums[1] / self.rows - self.mean**2).clip(0))

    @property
    def zeros(self) -> np.ndarray:
        """Their share of the rows."""
        return 1 - self.sums[3] / self.rows

    @property
    def kurtosis(self) -> np.ndarray:
        """Of a feature whose mean is 0."""
        return self.sums[2] * self.rows / (self.sums[1] ** 2).clip(1e-300)


def drift_of_a_number(then: Profile, now: Profile, shown: Callable[[float], str]) -> str | None:
    """The profiles are of a standardised feature, which is 0 where the number is missing."""
    if abs(now.zeros[0] - then.zeros[0]) > max(_FAR_SHARE, _noise(then, now) / 2):
        return f"{now.zeros[0]:.0%} are missing, against {then.zeros[0]:.0%} in training"
    # A few rows decide the mean and the spread of a column that is seldom other than 0, or has a heavy tail.
    tail_noise = _noise(then, now) * math.sqrt(max(1, then.kurtosis[0] - 1))
    if abs(now.mean[0] - then.mean[0]) > max(_FAR_MEAN, _noise(then, now), _noise(then, now) * tail_noise / _BY_CHANCE):
        return f"after clipping, the mean is {shown(now.mean[0])}, against {shown(then.mean[0])} in training"
    ratio = now.deviation[0] / then.deviation[0] if then.deviation[0] else 1
    if ratio > _FAR_SPREAD and ratio**2 > 1 + 2 * tail_noise:
        return f"it varies {ratio:.1f} times as much as in training"
    return "it has all but stopped varying" if ratio < _FAR_SPREAD**-2 and tail_noise < 1 else None


def drift_of_categories(then: Profile, now: Profile, names: list[str]) -> str | None:
    """By the share of the rows that would have to change their category."""
    old, new = (np.append(profile.mean, max(0, 1 - profile.mean.sum())) for profile in (then, now))
    # Of many categories, each is a little off by chance.
    expected = math.sqrt(2 / math.pi * (1 / then.rows + 1 / now.rows)) * np.sqrt(old * (1 - old)).sum() / 2
    if np.abs(new - old).sum() / 2 - expected <= max(_FAR_SHARE, _noise(then, now) / 2):
        return None
    most = int((new - old).argmax())
    subject = (
        "are of no known category" if most == len(names) else f"are {names[most]!r}" if names[most] else "are missing"
    )
    return f"{new[most]:.0%} {subject}, against {old[most]:.0%} in training"


def drift_of_a_vector(then: Profile, now: Profile) -> str | None:
    spread, distance = np.linalg.norm(then.deviation), np.linalg.norm(now.mean - then.mean)
    if not spread or distance <= spread * max(_FAR_MEAN, _noise(then, now)):
        return None
    return f"the mean has moved by {distance / spread:.1f} times the spread of training"


def drift_of_words(then: Profile, now: Profile) -> str | None:
    old, new = ((1 - profile.zeros).sum() for profile in (then, now))
    if now.rows < _FEWEST_TEXTS or old / _FAR_LENGTH <= new <= old * _FAR_LENGTH:
        return drift_of_a_vector(then, now)
    return f"a text has {new:.1f} known words and pairs, against {old:.1f} in training"


def _noise(then: Profile, now: Profile) -> float:
    """How far two means of a standardised feature may differ by chance. Two shares differ by half of it at most."""
    return _BY_CHANCE * math.sqrt(1 / then.rows + 1 / now.rows)


class Term(Protocol):
    has_telling_names: ClassVar[bool]  # of its features, so that their weights are worth a look

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> str: ...

    @property
    def width(self) -> int: ...

    @property
    def feature_names(self) -> list[str]: ...


class Finding(NamedTuple):
    """Cells that were not taken at their word: `what` they are, and the `consequence`."""

    column: Column
    where: np.ndarray
    what: str
    consequence: str
    is_new: bool = False  # whether it says that training had no such cell


class Encoded(NamedTuple):
    features: Any  # (n, width), dense or sparse
    findings: list[Finding]


def unused_name(name: str, taken: set[str]) -> str:
    """For a derived term, which must not pass for a column."""
    return unused_name(f"{name} (derived)", taken) if name in taken else name


def all_missing(column: Column, missing: np.ndarray, is_usual: bool) -> Finding:
    is_odd = missing.all() and not (is_usual and len(column) < _FEWEST_ROWS_TO_MISS)
    what = "is missing, and so is the whole column"
    return Finding(column, missing & is_odd, what, "The model has to do without it.", is_new=True)


class Findings:
    """Counts findings over the batches of a file, for one warning of each kind."""

    def __init__(self, is_training: bool) -> None:
        self.is_training = is_training
        self._first: dict[str, str] = {}
        self._columns: dict[str, dict[str, None]] = {}
        self._rows: Counter[str] = Counter()

    def add_batch(self, findings: list[Finding]) -> None:
        rows: dict[str, Any] = {}
        for column, where, what, consequence, is_new in findings:
            if where.any() and not (is_new and self.is_training):
                self._first.setdefault(what, f"{column.complaint(where, what)}. {consequence}")
                self._columns.setdefault(what, {})[column.name] = None
                rows[what] = rows.get(what, False) | where
        self._rows.update({what: int(where.sum()) for what, where in rows.items()})

    def warn(self) -> None:
        for what, first in self._first.items():
            rows = f"{self._rows[what]:,} {'row has' if self._rows[what] == 1 else 'rows have'}"
            warn(DataWarning(f"{first} {rows} one, in {listed(list(self._columns[what]), 4)}."), stacklevel=4)
