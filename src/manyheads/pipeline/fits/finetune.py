"""`fit=finetune`: the exact probe first, and then its encoder and its head together, by gradient steps."""

import copy
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from manyheads.data.dataset import Split
from manyheads.decisions.temperature import calibrate_scored
from manyheads.errors import InputError
from manyheads.heads.scored import Scored
from manyheads.io.table import Table
from manyheads.losses.targets import LossOptions
from manyheads.metrics.measure import measure
from manyheads.model import Model
from manyheads.pipeline.fits.exact import fit_exact
from manyheads.pipeline.fits.trainer import module_settings, record_priors, run_trainer
from manyheads.pipeline.prepare import Data
from manyheads.pipeline.pretrained import reporting
from manyheads.pipeline.result import Fitted, RunContext
from manyheads.pipeline.settings import SGDSettings, TrainSettings
from manyheads.preprocessing.content import Embedded
from manyheads.preprocessing.schema import Schema
from manyheads.training import ClassifierModule
from manyheads.training.data import DataModule

_BATCH_SIZE, _EPOCHS = 32, 4
_HEAD_RATE, _ENCODER_RATES = 1e-3, {"text": 5e-5, "image": 1e-5}
_BATCHES_SORTED_TOGETHER = 16


def fit_finetune(
    model: Model, data: Data, options: LossOptions, settings: TrainSettings, context: RunContext, logger: Any
) -> Fitted:
    """It leaves the data's splits as the model that is kept encodes them."""
    schema, parted, tuning = model.inputs, data.splits.without_folds(), settings.fit
    assert isinstance(tuning, SGDSettings)
    if not (isinstance(schema, Schema) and schema.encoders):
        raise InputError("fit=finetune trains an encoder, and this run has none. Give one with encoder=.")
    if context.ranks.count > 1 or settings.trainer.devices > 1:
        raise InputError("fit=finetune runs in one process. Start it without torchrun or trainer.devices.")
    if not parted.val:
        raise InputError("fit=finetune needs validation rows to compare with the probe, and this run has none.")
    raw = {name: data.origins_of(name, split)[0] for name, split in parted.parts.items()}

    probe = fit_exact(model, replace(data, splits=parted), options, settings, context)
    probe_loss = _calibrated_log_loss(model, probe.held_out, parted.val)
    pretrained = {name: tensor.cpu().clone() for name, tensor in model.encoders.state_dict().items()}
    encoder_rate = settings.backbone.lr or min(_ENCODER_RATES[kind] for kind in schema.encoders)
    arguments: Any = module_settings(tuning, tuning.optimizer["lr"] or _HEAD_RATE) | options
    # The probe's penalty, but for blocks of features, each of which had its own.
    l2 = 0.0 if "block_scales" in probe.details else probe.l2
    module = ClassifierModule(model.head, EncodingBackbone(schema), l2=l2, backbone_lr=encoder_rate, **arguments)
    batches = RawDataModule(schema, parted, raw, tuning.batch_size or _BATCH_SIZE, settings.seed)
    batches.classes = model.classes
    details = run_trainer(
        module.train(), batches, settings.trainer.max_epochs or _EPOCHS, True, settings, context, logger
    )
    record_priors(model.eval(), parted.train, options)

    with reporting(model, context.report):
        val = replace(parted.val, features=schema.encode(raw["val"]))
        held_out = model.score(val.features, val.target, **options | {"sample_weight": val.weight})
        losses = {"probe_log_loss": probe_loss, "finetuned_log_loss": _calibrated_log_loss(model, held_out, val)}
        if losses["finetuned_log_loss"] < probe_loss:
            others: Any = {
                name: replace(split, features=schema.encode(raw[name]))
                for name, split in parted.parts.items()
                if name != "val"
            }
            data.splits = replace(parted, val=val, **others)
            model.inputs = schema.with_profile(data.splits.train.features)
            return Fitted(probe.l2, details | losses | {"kept": "finetuned"}, held_out)
    model.encoders.load_state_dict(pretrained)
    probe = fit_exact(model, data, options, settings, context)  # which can now have all training rows
    return replace(probe, details=details | probe.details | losses | {"kept": "probe"})


def _calibrated_log_loss(model: Model, held_out: Scored | None, val: Split) -> float:
    """A fine-tuned network is too sure of itself. The temperature mends that, so it must not count against it."""
    assert held_out is not None
    head = copy.deepcopy(model.head)
    calibrate_scored(head, held_out, needs_evidence=True, groups=val.units)
    return measure(head, held_out, val.weight, model.positive_index).figures["log_loss"]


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
