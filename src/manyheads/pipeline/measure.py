"""The one way to measure: the metrics of some rows, each one's prediction, and the worst mistakes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from torch import Tensor

from manyheads._utils.memory import upcast
from manyheads.backbones import BACKBONES
from manyheads.data.dataset import Split
from manyheads.heads import HEADS
from manyheads.io.cells import is_plain, text_of
from manyheads.io.images import read_image
from manyheads.io.output import named
from manyheads.io.table import LINES_PER_FILE, Table, loosely
from manyheads.metrics.measure import metrics_for, with_intervals
from manyheads.metrics.sums import Evaluation
from manyheads.model import Model
from manyheads.preprocessing.inputs import PixelInputs, TokenInputs
from manyheads.preprocessing.vectors import image_paths

_OWN_NAMES = ("file", "row", "line", "index", "split", "label", "prediction", "p_label", "unsure", "weight")
_MOST_SHOWN_COLUMNS = 24
_PHOTO_SIZE = (160, 160)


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
