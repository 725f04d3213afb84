"""From the settings to encoded splits. Rows are set aside first, so that they steer nothing."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from manyheads._utils.keys import spelled
from manyheads._utils.matrix import Matrix, select_columns, side_by_side, stacked
from manyheads._utils.progress import Reporter
from manyheads._utils.ranks import chosen_device
from manyheads.data.dataset import Dataset, Split
from manyheads.data.labels import warn_of_a_sorted_file
from manyheads.data.splits import Splits, draw_folds, make_splits, row_hashes
from manyheads.decisions.conformal import check_enough_rows, rows_needed
from manyheads.errors import InputError, collected_warnings
from manyheads.io.table import Source, Table, text_of
from manyheads.pipeline.assemble import head_class
from manyheads.pipeline.pretrained import Encoders
from manyheads.pipeline.read import Read, read_files
from manyheads.pipeline.settings import FileSettings, TrainSettings, build
from manyheads.pipeline.tables import TrainingTable, Understood
from manyheads.preprocessing.content import Vector, Words
from manyheads.preprocessing.inputs import ArrayInputs, Inputs, differ_in_scale
from manyheads.preprocessing.schema import Schema
from manyheads.preprocessing.terms import Term

_CONFORMAL_SHARE, _CONFORMAL_ROWS = 0.15, 10_000


@dataclass
class Data:
    name: str
    classes: list[Any]
    splits: Splits
    inputs: Inputs
    origins: dict[str, Table]  # of the training rows, and of any validation and test rows that were given apart
    notes: list[str]
    checksums: dict[str, str]
    outcomes: dict[str, str] = field(default_factory=dict)  # what became of each column of a table
    identifiers: list[str] = field(default_factory=list)  # the columns of text that were left out
    tables: dict[str, list[Table]] = field(default_factory=dict)  # the rows of each split, file by file

    def values(self, name: str, rows: Tensor) -> Tensor:
        """Of the schema's sources, in some rows of a split, given in rising order."""
        assert isinstance(self.inputs, Schema)
        parts, start = [], 0
        for table in self.tables[name]:
            own = rows[(start <= rows) & (rows < start + len(table))] - start
            parts += [self.inputs.values(table.subset(own.numpy()))] if len(own) else []
            start += len(table)
        return torch.from_numpy(np.concatenate(parts))

    def use_terms(self, terms: list[Term]) -> None:
        """Encode all splits anew. Texts, images and vectors come last, and keep the features that they have."""
        schema = self.inputs
        assert isinstance(schema, Schema)
        plain = [term for term in terms if not isinstance(term, Vector | Words)]
        kept = [np.arange(span.start, span.stop) for term, span in schema.spans() if isinstance(term, Vector | Words)]
        for name, split in self.splits.parts.items():
            rest = [select_columns(split.features.take(), torch.from_numpy(np.concatenate(kept)))] if kept else []
            split.features = None  # so that the old and the new are never held together
            with collected_warnings():  # which were given the first time
                features = _encoded(replace(schema, columns=plain), self.tables[name], name)
            split.features = Matrix(side_by_side([features.table, *rest])) if rest else features
        self.inputs = replace(schema, columns=terms).with_profile(self.splits.train.features)

    def origins_of(self, name: str, split: Split) -> tuple[Table, np.ndarray]:
        """Of the rows of a split, with their places among all that were given."""
        own = name if name in self.origins else "train"
        positions = split.positions(torch.arange(len(split))).numpy()
        earlier = list(self.origins)[: list(self.origins).index(own)]
        return self.origins[own].subset(positions), positions + sum(len(self.origins[one]) for one in earlier)


def prepare(settings: TrainSettings, report: Reporter) -> Data:
    torch.manual_seed(settings.seed)
    multilabel = head_class(settings).multilabel
    with Encoders(settings.encoder, chosen_device(settings.device), report) as encoders:
        report("Reading the data")
        is_file = isinstance(settings.data, FileSettings)
        read = (
            read_files(settings.data, multilabel)
            if isinstance(settings.data, FileSettings)
            else _build(settings, multilabel)
        )
        pa.default_memory_pool().release_unused()  # the text of the files
        dataset = read.dataset
        splits = _split(dataset, settings)
        inputs = dataset.inputs or ArrayInputs(None)
        data = Data(dataset.name, dataset.classes, splits, inputs, read.origins, read.notes, read.checksums)
        if read.table:
            report("Encoding the columns")
            understood = _encode(data, read.table, dataset.train, encoders)
            encoders.check_used(understood.schema.encoders, understood.readings)
        else:
            data.inputs = dataset.inputs or _as_they_are(splits.train.features)
            encoders.check_used({}, {})
            network = settings.backbone.network
            is_ours = network is None or str(network["_target_"]).startswith("manyheads.")
            if is_file and settings.fit.kind == "sgd" and is_ours and differ_in_scale(splits.train.features):
                _standardise(data)
    if is_file and dataset.test and (seen := _count_test_rows_seen(data.splits)):
        data.notes.append(f"{seen:,} of the {len(dataset.test):,} test rows also occur in the training data.")
    if splits.train.times is not None:
        data.notes.append(_periods(data, read.table and read.table.time))
    data.checksums = data.checksums or {f"{name} rows": _checksum(split) for name, split in data.splits.parts.items()}
    return data


def _build(settings: TrainSettings, multilabel: bool) -> Read:
    node: Any = settings.data
    if not isinstance(dataset := build(node, seed=settings.seed, multilabel=multilabel), Dataset):
        raise InputError(f"{node['_target_']} returned {type(dataset).__name__}, not a Dataset.")
    given = {name: split for name in ("train", "val", "test") if (split := getattr(dataset, name))}
    numbers = {name: split.positions(torch.arange(len(split))).numpy() for name, split in given.items()}
    origins = {name: Table.numbered(Source(dataset.name), [], [], rows) for name, rows in numbers.items()}
    parts: Any = {name: replace(split, origin=None) for name, split in given.items()}
    return Read(replace(dataset, **parts), origins)


def _split(dataset: Dataset, settings: TrainSettings) -> Splits:
    _check_the_head_suits(dataset, settings)
    if settings.folds and dataset.val:
        raise InputError("folds cross-validates the training rows, and validation rows are given too. Give only one.")
    if settings.folds and dataset.train.times is not None:
        raise InputError(
            f"folds would fit on later rows than it scores, which {spelled('data.time')} rules out. Give only one."
        )
    splits = make_splits(dataset, settings.seed, conformal_fraction=_conformal_share(settings, dataset))
    if splits.val is None:
        splits.folds = draw_folds(splits.train, settings.seed, settings.folds, settings.val_fraction)
    if settings.coverage:
        classes = splits.conformal.target if splits.conformal else splits.train.target[:0]
        check_enough_rows(classes, dataset.classes, settings.coverage, settings.coverage_per_class)
    return splits


def _encode(data: Data, table: TrainingTable, whole: Split, encoders: Encoders) -> Understood:
    understood = schema, data.outcomes, _ = table.understand(data.splits.train.features, encoders.for_kind)
    if whole.target.ndim == 1:
        warn_of_a_sorted_file(whole.features, whole.target.numpy(), schema.names)
    encoded: dict[str, Any] = {}
    for name, split in data.splits.parts.items():
        data.tables[name] = table.files.get(name, [split.features])
        encoded[name] = replace(split, features=_encoded(schema, data.tables[name], name))
    data.splits = replace(data.splits, **encoded)
    data.inputs, data.identifiers = schema.with_profile(data.splits.train.features), understood.identifiers
    return understood


def _encoded(schema: Schema, tables: list[Table], name: str) -> Matrix:
    parts = []
    for rows in tables:  # each file has its own dialect
        with schema.encoding(is_training=name == "train") as encode:
            parts.append(encode(rows))
    return parts[0] if len(parts) == 1 else stacked(parts)


def _as_they_are(features: Matrix) -> ArrayInputs:
    are_indices = not features.table.is_floating_point()
    if features.row_shape:
        return ArrayInputs(None, row_shape=list(features.row_shape), are_indices=are_indices)
    return ArrayInputs(features.width, are_indices=are_indices)


def _standardise(data: Data) -> None:
    deviation, mean = torch.std_mean(data.splits.train.features.take().double(), 0)
    data.inputs = ArrayInputs(len(mean), mean=mean.tolist(), scale=deviation.where(deviation > 0, 1).tolist())
    for split in data.splits.parts.values():
        split.features = data.inputs.encode(split.features.take())
    data.notes.append("The columns differ in scale, so they are standardised.")


def _count_test_rows_seen(splits: Splits) -> int:
    """Those whose features stand in a row that was fitted or calibrated on."""
    seen = np.concatenate([row_hashes(split.features) for name, split in splits.parts.items() if name != "test"])
    return int(np.isin(row_hashes(splits.test.features), seen).sum()) if splits.test else 0


def _periods(data: Data, column: Any) -> str:
    """The first and the last time of each split that was drawn, as the user spelled them."""
    periods = []
    for name, split in data.splits.without_folds().parts.items():
        if split.times is not None:
            rows = [int(split.times.argmin()), int(split.times.argmax())]
            ends = [f"{time:.10g}" for time in split.times[rows].tolist()]
            if column:
                ends = text_of(*data.origins_of(name, split)[0].subset(rows).columns([column])).to_pylist()
            periods.append(f"{name} {' to '.join(ends)}")
    return f"Split by time: {'; '.join(periods)}."


def _checksum(split: Split) -> str:
    """For rows that came from no file: of their encoded features, target and weights."""
    digest = hashlib.sha256(row_hashes(split.features).data)
    for part in (split.target, *([] if split.weight is None else [split.weight])):
        digest.update(part.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _check_the_head_suits(dataset: Dataset, settings: TrainSettings) -> None:
    head = head_class(settings)
    target = dataset.train.target
    if settings.coverage and head.multilabel:
        raise InputError("coverage is for heads that pick one class; a multi-label head has thresholds instead.")
    if head.multilabel and target.ndim == 1:
        raise InputError(
            f"{head.__name__} needs rows with any number of labels, and {dataset.name} has one class a row. "
            "Use method=softmax, ovr or ovo, or data=toy2d_tags."
        )
    if not head.multilabel and target.ndim > 1:
        raise InputError(
            f"{head.__name__} needs one class index a row, and a row of {dataset.name} has several labels. "
            "Use method=multilabel, or for class probabilities, mh.fit."
        )
    if len(dataset.classes) < (1 if head.multilabel else 2):
        raise InputError(f"{dataset.name} has the classes {dataset.classes}; there is nothing to tell apart.")
    head.count_scores(len(dataset.classes))


def _conformal_share(settings: TrainSettings, dataset: Dataset) -> float:
    """15% of the rows, or 10,000 if that is fewer; but more, up to a half, where the coverage needs them."""
    if not settings.coverage:
        return 0
    rows = len(dataset.train) * (1 if dataset.test else 1 - dataset.test_fraction)
    counts = dataset.train.target.bincount() * rows / len(dataset.train)
    scarcest = float(counts[counts > 0].min()) if settings.coverage_per_class else rows
    needed = (rows_needed(settings.coverage) + 2) / scarcest
    return min(0.5, max(needed, min(_CONFORMAL_SHARE, _CONFORMAL_ROWS / rows)))
