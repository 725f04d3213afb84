"""The one way to measure, and the result of a run. That holds no features, and saving and reporting only read it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from manyheads._utils.keys import spelled
from manyheads._utils.matrix import Matrix, upcast
from manyheads._utils.progress import Reporter
from manyheads._utils.ranks import Ranks
from manyheads.backbones import BACKBONES
from manyheads.data.dataset import Split
from manyheads.heads import HEADS
from manyheads.heads.scored import Scored, ScoredRows
from manyheads.io.images import read_image
from manyheads.io.output import named, table_writer
from manyheads.io.table import LINES_PER_FILE, Table, is_plain, loosely, text_of
from manyheads.metrics.measure import metrics_for, with_intervals
from manyheads.metrics.sums import Evaluation
from manyheads.model import Model
from manyheads.preprocessing.content import image_paths
from manyheads.preprocessing.inputs import PixelInputs, TokenInputs

_OWN_NAMES = ("file", "row", "line", "index", "split", "label", "prediction", "p_label", "unsure", "weight")
_MOST_SHOWN_COLUMNS = 24
_PHOTO_SIZE = (160, 160)
_NO_GAIN = 0.99  # of the log loss that the frequencies alone give
_FEW_ROWS = 10  # for each class


class Mistake(NamedTuple):
    where: str
    true: int  # the class, or the label that is most wrong
    predicted: int
    confidence: float
    content: list[tuple[str, str]]  # of a table's row
    features: Tensor | None  # of an image or a context of words
    photo: Any  # a small Pillow image, of a table's first column of images


@dataclass(frozen=True)
class Predictions:
    table: Any  # of pyarrow
    index: Any  # of those rows, if they are a DataFrame's
    rows: np.ndarray  # their places among those that were given to be measured

    def frame(self) -> pd.DataFrame:
        frame = self.table.to_pandas(integer_object_nulls=True).set_index("row")
        for name in ("label", "prediction") if pa.types.is_list(self.table["label"].type) else ():
            frame[name] = self.table[name].to_pylist()
        return frame if self.index is None else frame.set_axis(self.index)

    def for_a_file(self) -> Any:
        """Ids become text, since two inputs may differ in their type. An index that says more than the row is added."""
        columns = {name: self.table[name] for name in self.table.column_names}
        columns |= {name: cells.cast(pa.string()) for name, cells in columns.items() if name not in _OWN_NAMES}
        if self.index is not None and not self.index.equals(pd.Index(self.table["row"].to_numpy())):
            columns["index"] = pa.array(map(str, self.index))
        return pa.table(columns).select(in_order(list(columns)))


class Measurement:
    """Under the model's present calibration. Rows may be added as they stream by."""

    def __init__(self, model: Model) -> None:
        self._model, self._predictor = model, model.predictor()
        self._metrics = metrics_for(model.head, positive=model.positive_index)
        self._mistakes: dict[int, Mistake] = {}  # the worst so far, by their place among the measured rows
        self.rows = 0

    def add(self, split: Split, origins: Table, blocks: Iterable[tuple[Tensor, Tensor]], names: Any) -> Predictions:
        """`blocks` are some rows of the split, with their raw scores. `names` may go on past the model's classes."""
        columns: dict[str, np.ndarray] = {}
        count, device, units = 0, self._metrics.device, split.units
        for rows, raw in blocks:
            rows, scores = rows.cpu(), upcast(raw).to(device)
            target, weight = split.target[rows].to(device), None if split.weight is None else split.weight[rows]
            self._metrics.update(self._predictor, scores, target, weight, None if units is None else units[rows])
            # Into whole columns, since small arrays that outlived their block would fragment the heap.
            for name, part in (self._answers(scores, target, weight) | {"rows": rows.numpy()}).items():
                if name not in columns:
                    columns[name] = np.empty((len(split), *part.shape[1:]), part.dtype)
                columns[name][count : count + len(rows)] = part
            count += len(rows)
        columns = {name: values[:count] for name, values in columns.items()}
        measured = columns.pop("rows")
        self._mistakes = {
            place: self._mistakes.get(place) or self._mistake(split, origins, int(measured[place - self.rows]), outcome)
            for place, *outcome in self._metrics.worst_mistakes()
        }
        self.rows += count
        origins = origins.subset(measured)
        answers = columns | {name: named(names, columns[name]) for name in ("label", "prediction")}
        return Predictions(pa.table(_places(origins) | self._ids(origins) | answers), origins.index, measured)

    def conclude(self) -> tuple[Evaluation, list[Mistake]]:
        return with_intervals(self._metrics), list(self._mistakes.values())

    def _answers(self, scores: Tensor, target: Tensor, weight: Tensor | None) -> dict[str, np.ndarray]:
        predictor, are_labels = self._predictor, target.ndim > 1
        known = target if are_labels else target.clamp(max=predictor.head.num_classes - 1)
        p_label = (
            predictor.log_losses(scores, known.to(scores.dtype) if are_labels else known).double().sum(-1).neg().exp()
        )
        columns = {
            "label": target > 0.5 if are_labels else target,
            "prediction": predictor.decide(scores),
            "p_label": p_label if are_labels else p_label * (known == target),
            "unsure": predictor.unsure(scores) if predictor.has_unsure else None,
            "weight": weight,
        }
        return {name: values.cpu().numpy() for name, values in columns.items() if values is not None}

    def _ids(self, origins: Table) -> dict[str, Any]:
        columns = origins.columns(_id_names(origins, self._model))
        return {f"{one.name} (input)" if one.name in _OWN_NAMES else one.name: one.cells for one in columns}

    def _mistake(self, split: Split, origins: Table, row: int, outcome: list[Any]) -> Mistake:
        inputs, own = self._model.inputs, shown_columns(origins.subset([row]), self._model)
        place = {name: cells[0].as_py() for name, cells in _places(own).items()}
        where = f"row {place['row'] if own.index is None else own.index[0]}"
        where = f"{place['file']}, {where}" if "file" in place else where
        where += f" (line {place['line']})" if place.get("line") else ""
        content = [(column.name, text_of(column)[0].as_py()) for column in map(own.column, range(len(own.names)))]
        features = split.features.take(slice(row, row + 1))[0].clone() if has_shown_features(self._model) else None
        photo = None
        for column in own.columns(own.present(getattr(inputs, "image_names", []))[:1]):
            if (path := image_paths(column)[0]) is not None:
                (photo := read_image(path)).thumbnail(_PHOTO_SIZE)
        true, predicted, confidence = outcome
        return Mistake(where, true, predicted, confidence, content, features, photo)


def description_of(model: Model) -> dict[str, Any]:
    """What training and evaluation both put into metrics.json."""

    def name_of(module: Any, built_in: dict[str, Any]) -> str:
        return next((name for name, kind in built_in.items() if type(module) is kind), type(module).__name__)

    description = {
        "method": name_of(model.head, HEADS),
        "backbone": None if model.backbone is None else name_of(model.backbone, BACKBONES),
        "classes": model.classes,
        "features": model.inputs.width or math.prod(getattr(model.inputs, "row_shape", None) or [0]),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "temperature": float(model.head.temperature),
    }
    if model.head.multilabel:
        description["thresholds"] = model.head.thresholds.tolist()
    if model.positive is not None:
        description |= {"positive": model.positive, "threshold": model.threshold}
    if (least := model.predictor().calibration.min_confidence) is not None:
        description["min_confidence"] = float(least)
    return description


def has_shown_features(model: Model) -> bool:
    """Whether a report shows a mistake by its features."""
    return isinstance(model.inputs, PixelInputs | TokenInputs)


def shown_columns(table: Table, model: Model) -> Table:
    """The ids, and the first few others but for the target."""
    ids = table.find(_id_names(table, model))
    targets = {loosely(name) for name in model.inputs.layout.targets} if hasattr(model.inputs, "layout") else set()
    others = (place for place, name in enumerate(table.names) if place not in ids and loosely(name) not in targets)
    plain = (column for column in map(table.column, others) if is_plain(column.cells))
    return table.with_columns([*map(table.column, ids), *islice(plain, _MOST_SHOWN_COLUMNS)])


def in_order(names: Sequence[str]) -> list[str]:
    """Of the columns of predictions. Ids stand between a row's place and its split."""
    return sorted(
        names, key=lambda name: _OWN_NAMES.index(name) if name in _OWN_NAMES else _OWN_NAMES.index("index") + 0.5
    )


def _id_names(table: Table, model: Model) -> list[str]:
    return table.present(model.inputs.layout.ids) if hasattr(model.inputs, "layout") else []


def _places(table: Table) -> dict[str, Any]:
    """The columns `file`, `row` and `line`, as far as they have a meaning."""
    sources = table.source.parts or [table.source]
    file, line = np.divmod(table.lines, LINES_PER_FILE)
    columns = {"file": pa.array([source.name for source in sources]).take(file)} if table.source.parts else {}
    columns["row"] = pa.array(table.rows)
    if (has_lines := np.array([source.has_lines for source in sources])).any():
        columns["line"] = pa.array(line, mask=~has_lines[file])
    return columns


class RunContext(NamedTuple):
    """Where a run keeps its checkpoints and logs, the processes that share it, and who is told of its progress."""

    folder: Path | None
    ranks: Ranks
    report: Reporter


@dataclass
class Fitted:
    l2: float
    details: dict[str, Any]  # for metrics.json
    # Rows scored by a fit that did not see them: of the validation split if there is one, else of the training split.
    held_out: Scored | None
    l1: float = 0.0


class HeldOut(NamedTuple):
    """A split, some of whose rows were scored by a fit that did not see them."""

    split: Split
    scored: Scored
    origins: Table
    order: np.ndarray  # of each row, among all that the run was given

    def without_features(self, model: Model) -> "HeldOut":
        """With no more than it takes to measure them again."""
        features = self.split.features if has_shown_features(model) else Matrix(torch.empty(len(self.split), 0))
        scored = self.scored.apart_from_other_rows() if isinstance(self.scored, ScoredRows) else self.scored
        return HeldOut(replace(self.split, features=features), scored, shown_columns(self.origins, model), self.order)

    def measured(self, model: Model) -> tuple[Evaluation, list[Mistake], Predictions]:
        measurement, blocks = Measurement(model), ((block.rows, block.scores) for block in self.scored)
        predictions = measurement.add(self.split, self.origins, blocks, pa.array(model.classes))
        return *measurement.conclude(), predictions


@dataclass(frozen=True)
class Result:
    model: Model
    metrics: dict[str, Any]  # the content of metrics.json
    warnings: list[Warning]
    evaluation: Evaluation | None = None  # of the test rows, or else of the validation rows
    mistakes: list[Mistake] = field(default_factory=list)
    sample: tuple[Tensor, Tensor] | None = None  # a few training rows with their target, where the report draws any


@dataclass(frozen=True, kw_only=True)
class Trained(Result):
    record: dict[str, Any]  # the content of run.json
    held_out: dict[str, HeldOut]
    predictions: dict[str, Predictions] = field(default_factory=dict)

    def predictions_frame(self) -> pd.DataFrame:
        if not self.predictions:
            return pd.DataFrame(columns=["split", "label", "prediction", "p_label"])
        joined = pd.concat(part.frame().assign(split=name) for name, part in self.predictions.items())
        return joined.iloc[self._order()][in_order(joined.columns)]

    def write_predictions(self, path: Path) -> None:
        parts = {name: part.for_a_file() for name, part in self.predictions.items()}
        if tables := [table.append_column("split", pa.repeat(name, len(table))) for name, table in parts.items()]:
            joined = pa.concat_tables(tables, promote_options="permissive")
            with table_writer(path) as write:
                write(joined.take(self._order()).select(in_order(joined.column_names)))

    def _order(self) -> np.ndarray:
        """That of the input. A row whose count was spread over the splits is listed for its first copy alone."""
        places = np.concatenate([self.held_out[name].order[part.rows] for name, part in self.predictions.items()])
        return np.unique(places, return_index=True)[1]


def verdict(measured: dict[str, Any], metrics: dict[str, Any]) -> str | None:
    """By the log loss, which no threshold moves. `metrics` are those of a run or of an evaluation."""
    loss, baseline = measured["log_loss"], measured["baseline"]["log_loss"]
    if loss < _NO_GAIN * baseline or not baseline:
        return None
    what = "each label's frequency" if "micro_f1" in measured else "the frequencies of the classes"
    losses = f"log loss {loss:.3f}, against {baseline:.3f}"
    if not _tells_rows_apart(measured):
        return f"This model is no better than {what}: {losses}." + (f" {_cause(metrics)}" if "fit" in metrics else "")
    if metrics.get("has_class_weights") or loss < baseline:  # such weights give up the probabilities on purpose
        return None
    return (
        f"This model tells the classes apart, but its probabilities are off: {losses} for {what}. "
        "The classes may be rarer or commoner here than in training, for which see mh.set_priors."
    )


def _tells_rows_apart(measured: dict[str, Any]) -> bool:
    intervals = measured.get("intervals", {})
    if "roc_auc" in intervals:
        return intervals["roc_auc"][0] > 0.5
    if "micro_f1" in measured:
        return measured["balanced_accuracy"] > 0.6
    return intervals["balanced_accuracy"][0] > 1 / sum(map(bool, measured["per_class"]["support"]))


def _cause(metrics: dict[str, Any]) -> str:
    if texts := metrics["identifiers"]:
        remedy = f"If it is text, give {spelled('data.text')}."
        return f"What tells the rows apart may be in {texts[0]!r}, which was left out. {remedy}"
    if metrics["rows"]["train"] < _FEW_ROWS * len(metrics["classes"]):
        return "There are probably too few rows for so many classes."
    if metrics["fit"]["kind"] == "sgd":
        return "The features may say little about the label, or the learning rate may be amiss."
    return "The features say little about the label, or only in many at once, for which try backbone=mlp."
