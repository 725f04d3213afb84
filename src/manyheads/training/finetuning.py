"""A table's encoders as a backbone, and batches of the raw texts and images that they read."""

from collections.abc import Iterator
from typing import Any, Self

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn

from manyheads.data.dataset import Split
from manyheads.io.table import Table
from manyheads.memory import slices
from manyheads.preprocessing.embedded import Embedded
from manyheads.preprocessing.schema import Schema
from manyheads.training.data import epoch_seed

_BATCHES_SORTED_TOGETHER = 16


class EncodingBackbone(nn.Module):
    """Encodes the texts and images of some rows afresh. Their other features stay."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.encoders = nn.ModuleDict(schema.encoders)
        self._spans = {column.name: (column.kind, span) for column, span in schema.spans()}

    def train(self, mode: bool = True) -> Self:
        """Batch normalisation keeps its statistics, since those of one batch give features that the probe never saw."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def forward(self, encoded: Tensor, raw: dict[str, tuple[Tensor, dict[str, Tensor]]]) -> Tensor:
        """`raw` has, for each column, the rows in which it is filled, and their batch."""
        features = encoded.clone()
        for name, (rows, batch) in raw.items():
            kind, span = self._spans[name]
            features[rows, span] = self.encoders[kind](batch).to(features.dtype)
        return features


class RawDataModule(LightningDataModule):
    def __init__(self, schema: Schema, splits: dict[str, tuple[Split, Table]], batch_size: int, seed: int) -> None:
        """`splits` has "train" and "val", each with the table of its rows."""
        super().__init__()
        self.schema, self.splits, self.batch_size, self.seed = schema, splits, batch_size, seed

    def train_dataloader(self) -> "_Batches":
        return _Batches(self, *self.splits["train"])

    def val_dataloader(self) -> "_Batches | list[None]":
        return _Batches(self, *self.splits["val"]) if "val" in self.splits else []


class _Batches:
    def __init__(self, owner: RawDataModule, split: Split, table: Table) -> None:
        self._owner, self._split = owner, split
        embedded = [column for column in owner.schema.columns if isinstance(column, Embedded)]
        self._items = [(column, column.items(table.columns([column.name])[0])[0]) for column in embedded]
        self._lengths = torch.zeros(len(split))
        for column, items in self._items:
            if column.kind == "text":
                self._lengths += torch.tensor([0 if item is None else len(item) for item in items])

    def __len__(self) -> int:
        return len(slices(len(self._split), self._owner.batch_size))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Texts of like length share a batch, which halves the padding. The order depends on the epoch alone.

        It is a generator, because a resumed Trainer asks for the iterator before it knows its epoch.
        """
        owner = self._owner
        generator = torch.Generator().manual_seed(epoch_seed(owner.seed, owner.trainer))
        pools = torch.randperm(len(self._split), generator=generator).split(_BATCHES_SORTED_TOGETHER * owner.batch_size)
        batches = torch.cat([pool[self._lengths[pool].argsort(stable=True)] for pool in pools]).split(owner.batch_size)
        for place in torch.randperm(len(batches), generator=generator).tolist():
            yield self._batch(batches[place])

    def _batch(self, rows: Tensor) -> dict[str, Any]:
        split, raw = self._split, {}
        for column, items in self._items:
            filled = {place: items[row] for place, row in enumerate(rows.tolist()) if items[row] is not None}
            if filled:
                raw[column.name] = (torch.tensor(list(filled)), column.encoder.batch(list(filled.values())))
        batch = {"encoded": split.features.take(rows).to_dense(), "raw": raw, "target": split.target[rows]}
        return batch | ({} if split.weight is None else {"sample_weight": split.weight[rows]})
