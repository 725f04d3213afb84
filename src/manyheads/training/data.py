"""Batches as slices of tensors. A DataLoader would collate them row by row, at many times the cost."""

from collections.abc import Iterator

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor

from manyheads.data.dataset import Split
from manyheads.memory import slices

_VALIDATION_BATCH = 512


def epoch_seed(seed: int, trainer: Trainer | None) -> int:
    """It depends on the epoch alone, so that a resumed run draws what an unbroken one would."""
    return seed * 100_003 + (trainer.current_epoch if trainer else 0)


class SplitsDataModule(LightningDataModule):
    """Several processes share each batch between them, with no row repeated, so `batch_size` is the global one."""

    def __init__(
        self,
        train: Split,
        val: Split | None = None,
        *,
        batch_size: int = 128,
        seed: int = 0,
        dtype: torch.dtype | None = None,
        folds: Tensor | None = None,
    ) -> None:
        """With a `dtype`, the rows are made ready for a backbone of that type. With the `folds` of the training
        rows, those are the validation rows too, and each batch ends in their folds."""
        super().__init__()
        self.dtype, self.folds = dtype, folds
        self.train, self.val, self.batch_size, self.seed = train, val, batch_size, seed

    def train_dataloader(self) -> "_Batches":
        return _Batches(self, self.train, self.batch_size, shuffled=True)

    def val_dataloader(self) -> "_Batches | list[None]":
        val = self.val if self.folds is None else self.train
        return _Batches(self, val, _VALIDATION_BATCH, shuffled=False) if val else []


class _Batches:
    def __init__(self, owner: SplitsDataModule, split: Split, size: int, shuffled: bool) -> None:
        self._owner, self._split, self._shuffled = owner, split, shuffled
        self._runs = slices(len(split), size)

    def __len__(self) -> int:
        return len(self._runs)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        trainer, split = self._owner.trainer, self._split
        rank, ranks = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        order = torch.arange(len(split))
        if self._shuffled:
            generator = torch.Generator().manual_seed(epoch_seed(self._owner.seed, trainer))
            order = torch.randperm(len(split), generator=generator)
        for run in self._runs:
            rows = order[run][rank::ranks]
            weight = () if split.weight is None else (split.weight[rows],)
            folds = () if self._owner.folds is None else (self._owner.folds[rows],)
            features, dtype = split.features.take(rows), self._owner.dtype
            yield (
                features if dtype is None else split.features.for_backbone(features, dtype),
                split.target[rows],
                *weight,
                *folds,
            )
