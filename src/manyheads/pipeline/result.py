"""What the steps of a run hand on. A result holds none of the features, and saving and reporting only read it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from manyheads._utils.matrix import Matrix
from manyheads._utils.progress import Reporter
from manyheads._utils.ranks import Ranks
from manyheads.data.dataset import Split
from manyheads.heads.scored import Scored, ScoredRows
from manyheads.io.output import table_writer
from manyheads.io.table import Table
from manyheads.metrics.sums import Evaluation
from manyheads.model import Model
from manyheads.pipeline.measure import Measurement, Mistake, Predictions, has_shown_features, in_order, shown_columns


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
        """That of the input, from which several splits may have been drawn."""
        return np.concatenate(
            [self.held_out[name].order[part.rows] for name, part in self.predictions.items()]
        ).argsort()
