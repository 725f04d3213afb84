"""A table's encoders as a backbone, and batches of the raw texts and images that they read."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from manyheads.data.dataset import Split
from manyheads.io.table import Table
from manyheads.preprocessing.schema import Schema
from manyheads.preprocessing.vectors import Embedded
from manyheads.training.data import DataModule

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

    def forward(self, encoded: Tensor, raw: dict[str, tuple[Tensor, dict[str, Any]]]) -> Tensor:
        """`raw` has, for each column, the rows in which it is filled, and their batch."""
        features = encoded.clone()
        for name, (rows, batch) in raw.items():
            kind, span = self._spans[name]
            features[rows, span] = self.encoders[kind](batch).to(features.dtype)
        return features


class RawDataModule(DataModule):
    def __init__(self, schema: Schema, splits: Any, tables: dict[str, Table], batch_size: int, seed: int) -> None:
        """`tables` has the rows of "train" and of "val"."""
        super().__init__(splits, batch_size, seed=seed)
        embedded = [column for column in schema.columns if isinstance(column, Embedded)]
        self._items = {
            stage: [(column, column.items(tables[stage].columns([column.name])[0])) for column in embedded]
            for stage in ("train", "val")
        }

    def _most_rows(self, stage: str) -> int:
        return self.batch_size

    def _rows_of_batches(self, stage: str, split: Split, generator: torch.Generator) -> list[Tensor]:
        """Texts of like length share a batch, which halves the padding."""
        lengths = torch.zeros(len(split))
        for column, items in self._items[stage]:
            if column.kind == "text":
                lengths += torch.tensor([0 if item is None else len(item) for item in items])
        pools = torch.randperm(len(split), generator=generator).split(_BATCHES_SORTED_TOGETHER * self.batch_size)
        batches = torch.cat([pool[lengths[pool].argsort(stable=True)] for pool in pools]).split(self.batch_size)
        return [batches[place] for place in torch.randperm(len(batches), generator=generator).tolist()]

    def _batch(self, stage: str, split: Split, rows: Tensor) -> dict[str, Any]:
        raw = {}
        for column, items in self._items[stage]:
            filled = {place: items[row] for place, row in enumerate(rows.tolist()) if items[row] is not None}
            if filled:
                raw[column.name] = (torch.tensor(list(filled)), column.encoder.batch(list(filled.values())))
        batch = {"encoded": split.features.take(rows).to_dense(), "raw": raw, "target": split.target[rows]}
        return batch | ({} if split.weight is None else {"sample_weight": split.weight[rows]})
