"""Batches as slices of tensors. A DataLoader would collate them row by row, at many times the cost."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor

from manyheads._utils.matrix import slices, upcast
from manyheads.data.dataset import Dataset, Split
from manyheads.data.splits import Splits, draw_folds, make_splits
from manyheads.errors import InputError

_EVALUATION_BATCH = 512


def epoch_seed(seed: int, trainer: Trainer | None) -> int:
    """It depends on the epoch alone, so that a run that resumes at an epoch's end draws what an unbroken one would."""
    return seed * 100_003 + (trainer.current_epoch if trainer else 0)


class DataModule(LightningDataModule):
    """Serves a `Dataset` in batches of (features, target), or of (features, target, weight) if it has weights.

    Validation and test rows that it lacks are held out of its training rows, as `manyheads train` would hold them out.
    Predictions are of the test rows. Several processes share each batch between them, with no row repeated.

    Args:
        dataset: A built-in one, or your own.
        batch_size: The most rows in a training batch, over all processes.
        val_fraction: The share of the training rows to validate on, if the data set has no such rows. 0 keeps them all.
        seed: Of the rows that are held out, and of the order of the batches.

    Attributes:
        classes: The K names.

    Examples:
        >>> from manyheads.data import toy2d
        >>> from manyheads.training import DataModule
        >>> features, target = next(iter(DataModule(toy2d(), batch_size=32).train_dataloader()))
        >>> features.shape, target.shape
        (torch.Size([32, 2]), torch.Size([32]))
    """

    def __init__(
        self, dataset: Dataset | Splits, batch_size: int = 128, *, val_fraction: float | None = None, seed: int = 0
    ) -> None:
        super().__init__()
        if not (isinstance(batch_size, int) and batch_size > 0):
            raise InputError(f"batch_size is {batch_size!r}; give a whole number from 1.")
        self.batch_size, self.seed, self.classes = batch_size, seed, getattr(dataset, "classes", None)
        # A run gives the splits that it has drawn. If they have folds, the training rows are the validation rows too.
        self.splits = dataset if isinstance(dataset, Splits) else _split(dataset, val_fraction, seed)

    def train_dataloader(self) -> Any:
        return self._loader("train")

    def val_dataloader(self) -> Any:
        return self._loader("val")

    def test_dataloader(self) -> Any:
        return self._loader("test")

    def predict_dataloader(self) -> Any:
        return self._loader("test")

    def _loader(self, stage: str) -> Any:
        split = self.splits.train if stage == "val" and self.splits.folds is not None else getattr(self.splits, stage)
        return _Batches(self, stage, split) if split else []

    def _most_rows(self, stage: str) -> int:
        return self.batch_size if stage == "train" else max(self.batch_size, _EVALUATION_BATCH)

    def _rows_of_batches(self, stage: str, split: Split, generator: torch.Generator) -> list[Tensor]:
        order = torch.randperm(len(split), generator=generator) if stage == "train" else torch.arange(len(split))
        return [order[run] for run in slices(len(split), self._most_rows(stage))]

    def _batch(self, stage: str, split: Split, rows: Tensor) -> Any:
        features = split.features.take(rows)
        weight = () if split.weight is None else (upcast(split.weight[rows]),)
        folds = () if self.splits.folds is None or stage == "test" else (self.splits.folds[rows],)
        return split.features.for_backbone(features, self._dtype()), split.target[rows], *weight, *folds

    def _dtype(self) -> torch.dtype:
        """That of the weights which read the features. Arrays often have another."""
        weights = self.trainer.lightning_module.parameters() if self.trainer else ()
        return next((one.dtype for one in weights if one.is_floating_point()), torch.get_default_dtype())


class _Batches:
    def __init__(self, owner: DataModule, stage: str, split: Split) -> None:
        self._owner, self._stage, self._split = owner, stage, split
        self._passes = itertools.count()  # which stand in for the epochs where there is no Trainer to ask

    def __len__(self) -> int:
        return len(slices(len(self._split), self._owner._most_rows(self._stage)))

    def __iter__(self) -> Iterator[Any]:
        """It is a generator, because a resumed Trainer asks for the iterator before it knows its epoch."""
        owner, trainer = self._owner, self._owner.trainer
        rank, ranks = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        generator = torch.Generator().manual_seed(
            epoch_seed(owner.seed, trainer) + (0 if trainer else next(self._passes))
        )
        for rows in owner._rows_of_batches(self._stage, self._split, generator):
            yield owner._batch(self._stage, self._split, rows[rank::ranks])


def _split(dataset: Dataset, val_fraction: float | None, seed: int) -> Splits:
    if not isinstance(dataset, Dataset):
        raise InputError(
            f"dataset is a {type(dataset).__name__}; give a manyheads.data.Dataset, such as toy2d(). "
            "For a data set of torch's, give the Trainer a DataLoader."
        )
    if val_fraction is not None and not 0 <= val_fraction <= 0.5:
        raise InputError(f"val_fraction is {val_fraction}; give a share from 0 to 0.5.")
    splits = make_splits(dataset, seed)
    if splits.val is None:
        splits.folds = draw_folds(splits.train, seed, None, val_fraction)
    return splits.without_folds()
