"""The rows that were scored out of sample, each with its label and what the model made of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from torch import Tensor

from manyheads.data.dataset import Split
from manyheads.heads.predictor import Predictor
from manyheads.io.output import table_writer
from manyheads.model import Model
from manyheads.pipeline.reading.origins import Origins
from manyheads.scored import Scored

_OWN_NAMES = ("file", "row", "line", "index", "split", "label", "prediction", "p_label", "unsure", "weight")


class ScoredSplit(NamedTuple):
    split: Split
    scored: Scored
    origins: Origins


class _Input(NamedTuple):
    table: Any
    index: Any  # of those rows, if they are a DataFrame's
    has_telling_index: bool


@dataclass(frozen=True)
class Predictions:
    inputs: list[_Input]

    @classmethod
    def of(cls, model: Model, splits: dict[str, ScoredSplit]) -> "Predictions":
        """In the order of the input, from which several splits may have been drawn."""
        inputs = []
        for origins in {id(one.origins): one.origins for one in splits.values()}.values():
            parts = [
                _of_a_split(model, name, one.split, one.scored)
                for name, one in splits.items()
                if one.origins is origins
            ]
            positions, table = np.concatenate([rows for rows, _ in parts]), pa.concat_tables(part for _, part in parts)
            order = positions.argsort(kind="stable")
            index = None if origins.index is None else origins.index[positions[order]]
            inputs.append(
                _Input(placed(table.take(order), origins, positions[order]), index, origins.has_telling_index)
            )
        return cls(inputs)

    def frame(self) -> Any:
        frames = []
        for table, index, _ in self.inputs:
            frame = table.to_pandas(integer_object_nulls=True).set_index("row")
            for name in ("label", "prediction") if pa.types.is_list(table["label"].type) else ():
                frame[name] = table[name].to_pylist()
            frames.append(frame if index is None else frame.set_axis(index))
        joined = pd.concat(frames) if frames else pd.DataFrame(columns=["split", "label", "prediction", "p_label"])
        return joined[_in_order(joined.columns)]

    def write(self, path: Path) -> None:
        tables = [for_a_file(table, index if is_telling else None) for table, index, is_telling in self.inputs]
        if tables:
            joined = pa.concat_tables(tables, promote_options="permissive")
            with table_writer(path) as write:
                write(joined.select(_in_order(joined.column_names)))


def answers(predictor: Predictor, names: Any, scores: Tensor, target: Tensor, weight: Tensor | None) -> Any:
    """A table of these rows. `names` may go on past the model's classes, with labels that it does not know."""
    return _as_table(names, _answer_columns(predictor, scores, target, weight))


def _answer_columns(predictor: Predictor, scores: Tensor, target: Tensor, weight: Tensor | None) -> dict[str, Any]:
    known = target if target.ndim > 1 else target.clamp(max=predictor.head.num_classes - 1)
    p_label = predictor.log_losses(scores, known).double().sum(-1).neg().exp()
    columns = {
        "label": target > 0.5 if target.ndim > 1 else target,
        "prediction": predictor.decide(scores),
        "p_label": p_label if target.ndim > 1 else p_label * (known == target),
        "unsure": predictor.unsure(scores) if predictor.has_unsure else None,
        "weight": weight,
    }
    return {name: values.cpu().numpy() for name, values in columns.items() if values is not None}


def _as_table(names: Any, columns: dict[str, np.ndarray]) -> Any:
    return pa.table(columns | {name: named(names, columns[name]) for name in ("label", "prediction")})


def placed(table: Any, origins: Origins, positions: np.ndarray) -> Any:
    """With the columns in front that say which rows these are."""
    ids = {
        f"{name} (input)" if name in _OWN_NAMES else name: cells
        for name, cells in origins.id_columns(positions).items()
    }
    return pa.table(origins.places(positions) | ids | {name: table[name] for name in table.column_names})


def named(names: Any, chosen: np.ndarray) -> Any:
    """A name for each class index (n,), or a list of names for each row of booleans (n, K)."""
    if chosen.ndim == 1:
        return names.take(chosen)
    starts = np.append(0, chosen.sum(1).cumsum()).astype(np.int32)
    return pa.ListArray.from_arrays(starts, names.take(chosen.nonzero()[1]))


def _of_a_split(model: Model, name: str, split: Split, scored: Scored) -> tuple[np.ndarray, Any]:
    """Each block is copied into whole columns. Small arrays that outlived their block would fragment the heap."""
    predictor, count = model.predictor(), 0
    columns: dict[str, np.ndarray] = {}
    for block in scored:
        rows = block.rows.cpu()
        weight = None if split.weight is None else split.weight[rows]
        own = _answer_columns(predictor, block.scores, block.target, weight) | {
            "position": split.positions(rows).numpy()
        }
        columns = columns or {key: np.empty((len(split), *part.shape[1:]), part.dtype) for key, part in own.items()}
        for key, part in own.items():
            columns[key][count : count + len(rows)] = part
        count += len(rows)
    columns = {key: values[:count] for key, values in columns.items()}
    positions, table = columns.pop("position"), _as_table(pa.array(model.classes), columns)
    return positions, table.add_column(0, "split", pa.repeat(name, count))


def for_a_file(table: Any, index: Any) -> Any:
    """Ids become text, since two inputs may differ in their type. Any `index` is added."""
    columns = {
        name: table[name] if name in _OWN_NAMES else table[name].cast(pa.string()) for name in table.column_names
    }
    if index is not None:
        columns["index"] = pa.array(map(str, index))
    return pa.table(columns).select(_in_order(list(columns)))


def _in_order(names: Sequence[str]) -> list[str]:
    """Ids stand between a row's place and its split."""
    return sorted(names, key=lambda name: _OWN_NAMES.index(name) if name in _OWN_NAMES else _OWN_NAMES.index("index"))
