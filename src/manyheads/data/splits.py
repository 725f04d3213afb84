"""The splits of a data set. Rows are set aside first, so that they steer nothing."""

from dataclasses import dataclass, replace

import torch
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
from manyheads.data.dataset import Dataset, Split
from manyheads.errors import DataWarning, InputError, warn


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
