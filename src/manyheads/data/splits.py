"""The splits of a data set, and the duplicates that must stay on one side of each.

Rows are set aside first, so that they steer nothing. They are compared by keys: an integer for each, which equal rows
or equal cells share.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array, csgraph
from torch import Tensor

from manyheads._utils.folds import (
    NEVER_HELD_OUT,
    assign_folds,
    count_parts,
    default_folds,
    hold_out,
    latest,
    rarest_labels,
)
from manyheads._utils.matrix import Matrix, rows_within, slices
from manyheads.data.dataset import Dataset, Split
from manyheads.errors import DataWarning, InputError, warn

_BLOCK_ENTRIES, _SAMPLE_ROWS, _SAMPLE_COLUMNS = 2**20, 5000, 1024
_MIXER = np.int64(0x2545F4914F6CDD1D)
_BY_CHANCE, _NO_CHANCE = 0.1, 2.0**-32  # a share of the repeats, and the chance that two rows are equal
_OTHER_LABELS = 0.01  # the share of copies that may have another label
_MOST_COPIES = 20  # of a text, an image or a vector. One that stands more often is a category, or means none.


@dataclass
class Splits:
    train: Split
    val: Split | None
    conformal: Split | None
    test: Split | None
    folds: Tensor | None = None  # of each training row, where there are no validation rows

    @property
    def parts(self) -> dict[str, Split]:
        parts = {"train": self.train, "val": self.val, "conformal": self.conformal, "test": self.test}
        return {name: split for name, split in parts.items() if split}

    def without_folds(self) -> "Splits":
        """The first fold leaves the training rows, to be the validation rows."""
        if self.folds is None:
            return self
        held = self.folds == 0
        return replace(self, train=self.train.subset(~held), val=self.train.subset(held), folds=None)


def make_splits(dataset: Dataset, seed: int, *, conformal_fraction: float = 0) -> Splits:
    """Draw the splits that the data set does not bring."""
    train = dataset.train.as_matrix()
    val, test = (None if split is None else split.as_matrix() for split in (dataset.val, dataset.test))
    if train.target.ndim == 1 and (train.target < 0).any():
        raise InputError(f"{dataset.name} has the class index {int(train.target.min())}; leave unlabelled rows out.")
    if not 0 <= dataset.test_fraction <= 0.5:
        raise InputError(f"{dataset.name} has the test_fraction {dataset.test_fraction}; give a share from 0 to 0.5.")
    if test is None:
        train, test = _set_aside(train, dataset.test_fraction, seed)
    train, conformal = _set_aside(train, conformal_fraction, seed + 1)
    if not train:
        raise InputError(f"{dataset.name} has no rows to train on.")
    return Splits(train, val or None, conformal, test or None)


def draw_folds(train: Split, seed: int, count: int | None, fraction: float | None) -> Tensor | None:
    """Each training row's fold: one of `count`, or 0 for the `fraction` that is held out, or as `mh.fit` would draw
    them. They depend on neither the head nor the fit, so that all runs on the same data are judged on the same rows."""
    counted = torch.arange(len(train)) if train.weight is None else train.weight.nonzero()[:, 0]
    rows = train.subset(counted)
    strata = _strata(rows.target)
    if count:
        drawn = assign_folds(strata, count, seed, rows.groups)
    elif fraction is None and rows.times is None:
        drawn = default_folds(strata, strata.bincount(minlength=1), seed, rows.groups)
    else:
        share = 1 / count_parts(strata.bincount(minlength=1)) if fraction is None else fraction
        drawn = torch.where(_held_out(rows, share, seed), 0, NEVER_HELD_OUT)
    folds = torch.full((len(train),), NEVER_HELD_OUT).index_copy_(0, counted, drawn)
    return folds if len(drawn.unique()) > 1 else None


def _set_aside(split: Split, fraction: float, seed: int) -> tuple[Split, Split | None]:
    held = _held_out(split, fraction, seed)
    return (split.subset(~held), split.subset(held)) if held.any() else (split, None)


def _held_out(split: Split, fraction: float, seed: int) -> Tensor:
    if not fraction:
        return torch.zeros(len(split), dtype=torch.bool)
    if split.times is not None:
        if not (held := latest(split.times, fraction)).any():
            raise InputError(
                "the rows have too few different times to hold out the latest for the test, and then for validation. "
                "Give a finer time column, or a test file."
            )
        return held
    if not (held := hold_out(_strata(split.target), fraction, seed, split.groups)).any():
        units = "rows" if split.groups is None else "groups"
        warn(DataWarning(f"there are too few {units} of each class to hold out {fraction:.0%} of them."), stacklevel=2)
    elif split.groups is not None and not 0.5 < (share := float(held.double().mean())) / fraction < 2:
        warn(
            DataWarning(
                f"the groups differ so much in size that {share:.0%} of the rows are held out, not {fraction:.0%}."
            )
        )
    return held


def _strata(target: Tensor) -> Tensor:
    if target.ndim == 1:
        return target
    totals = sum(((part > 0.5).sum(0) for part in target.split(4096)), torch.zeros(target.shape[1]))
    return torch.cat([rarest_labels(part, totals) for part in target.split(4096)])


class Repeats(NamedTuple):
    keys: np.ndarray  # of the rows
    are_by_nature: bool = False  # so that they are no duplicates


class Agreement(NamedTuple):
    """The chance that two rows are equal in one column."""

    chance: float
    is_measured: bool = False  # whether the column holds fractions

    @classmethod
    def of(cls, values: np.ndarray, is_measured: bool) -> "Agreement":
        return cls(float(np.square(np.unique(values, return_counts=True)[1] / len(values)).sum()), is_measured)


def equal_in_all_columns(columns: Iterable[tuple[np.ndarray, bool]], target: Tensor) -> Repeats | None:
    """The keys of the rows, from those of each column's cells and whether it is measured. None if no two are equal."""
    keys, agreements = np.zeros(len(target), dtype=np.int64), []
    for count, (cells, is_measured) in enumerate(columns, 1):
        keys = keys * _MIXER + cells
        agreements.append(Agreement.of(cells[:: 1 + len(keys) // _SAMPLE_ROWS], is_measured))
        if count.bit_count() == 1 and len(np.unique(keys)) == len(keys):  # most tables are settled by a few columns
            return None
    return _repeats(keys, lambda: agreements, target)


def equal_rows(features: Matrix, target: Tensor) -> Repeats | None:
    def agreements() -> list[Agreement]:
        block = features.take(torch.arange(0, len(features), 1 + len(features) // _SAMPLE_ROWS))
        if features.sparse:
            filled = block.col_indices().unique(return_counts=True)[1].cpu().numpy() / len(block)
            return list(map(Agreement, filled**2 + (1 - filled) ** 2))
        columns = block[:, :: 1 + features.width // _SAMPLE_COLUMNS].cpu().double().numpy().T
        return [Agreement.of(values, has_fractions(values)) for values in columns]

    return _repeats(row_hashes(features), agreements, target)


def has_fractions(values: np.ndarray) -> bool:
    return bool((values % 1 > 0).any())


def sharing_content(cells: np.ndarray, is_filled: np.ndarray) -> Repeats:
    """The keys of the rows, from those of a column of texts, images or vectors."""
    _, keys, counts = np.unique(cells, return_inverse=True, return_counts=True)
    return Repeats(np.where((counts[keys] > _MOST_COPIES) | ~is_filled, len(keys) + np.arange(len(keys)), keys))


def connected(partitions: Sequence[np.ndarray]) -> np.ndarray:
    """A group for each row, such that rows which share a key in any of the `partitions` share their group."""
    rows = len(partitions[0])
    firsts = [np.unique(keys, return_index=True, return_inverse=True) for keys in partitions]
    ends = np.concatenate([first[inverse] for _, first, inverse in firsts])
    links = coo_array((np.ones(len(ends), dtype=bool), (np.arange(len(ends)) % rows, ends)), shape=(rows, rows))
    return csgraph.connected_components(links, directed=False)[1].astype(np.int64)


def row_hashes(features: Matrix) -> np.ndarray:
    """(N,): a sum of each entry's bits times its column's factor, which rounding cannot make differ between blocks."""
    factors = torch.from_numpy(np.random.default_rng(0).integers(2**62, size=features.width) * 2 + 1)
    hashes = torch.zeros(len(features), dtype=torch.int64, device="cpu")
    for run in slices(len(features), rows_within(_BLOCK_ENTRIES, features.row_entries)):
        block = features.take(run).cpu()
        bits = (block.values() if features.sparse else block).double().contiguous().view(torch.int64)
        bits = bits ^ (bits >> 29)  # since the low bits of a round number are all 0
        if features.sparse:
            sums = torch.cat([hashes[:0].new_zeros(1), (bits * factors[block.col_indices()]).cumsum(0)])
            hashes[run] = sums[block.crow_indices()].diff()
        else:
            hashes[run] = bits.mul_(factors).sum(1)
    return hashes.numpy()


def _repeats(keys: np.ndarray, agreements: Callable[[], list[Agreement]], target: Tensor) -> Repeats | None:
    """Rows repeat by nature if their columns are so coarse that chance explains it."""
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    if not (repeats := len(keys) - len(firsts)):
        return None
    columns, least = agreements(), _BY_CHANCE * repeats / math.comb(len(keys), 2)
    chance = math.prod(column.chance for column in columns)
    if repeats <= len(firsts):
        return Repeats(keys, chance >= least)
    # Where most rows are repeats, columns such as a shop's id and its name need not be independent. Measurements are,
    # and copies of them also share their label.
    differing = (target != target[firsts[places]]).reshape(len(keys), -1).any(1).sum()
    are_copies = (
        differing <= _OTHER_LABELS * repeats and math.prod(one.chance for one in columns if one.is_measured) < least
    )
    return Repeats(keys, chance >= _NO_CHANCE and not are_copies)
