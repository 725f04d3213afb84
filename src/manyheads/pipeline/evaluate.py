"""A saved model, measured on new labelled rows as they stream by."""

import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from manyheads.data.classes import MAX_CLASSES, places_of
from manyheads.errors import DataWarning, InputError, listed
from manyheads.memory import upcast
from manyheads.metrics.base import Evaluation
from manyheads.metrics.measure import metrics_for, with_intervals
from manyheads.model import Model
from manyheads.modes import evaluating
from manyheads.pipeline.describe import description_of, recorded_warnings
from manyheads.pipeline.encoders import reporting
from manyheads.pipeline.measure import answers, for_a_file, placed
from manyheads.pipeline.reading.labelled_batches import Batch, labelled_batches
from manyheads.pipeline.report_data import Mistake, ReportData
from manyheads.pipeline.result import Result
from manyheads.pipeline.settings import EvaluateSettings
from manyheads.pipeline.verdict import shortfall
from manyheads.preprocessing.profile import Profile
from manyheads.progress import Reporter


def evaluate_model(
    model: Model, settings: EvaluateSettings, report: Reporter, write: Callable[[Any], None] | None
) -> Result:
    """`write` is given each table of predictions."""
    name = Path(settings.input).name if isinstance(settings.input, str) else "the data"
    measurement = _Measurement(model, write)
    with recorded_warnings() as messages, evaluating(model), torch.no_grad(), reporting(model, report):
        for batch in labelled_batches(model, settings):
            measurement.add(batch)
            report(f"{measurement.rows:,} rows")
        evaluation = measurement.conclude(name)
    metrics = description_of(model) | {
        "data": name,
        "classes": measurement.classes(),
        "rows": {"test": measurement.rows},
        "is_weighted": measurement.is_weighted,
        "notes": measurement.notes(),
        "test": evaluation.figures,
        "warnings": messages,
    }
    metrics["verdict"] = shortfall(evaluation.figures, metrics)
    mistakes = [measurement.mistakes[row] for row, *_ in evaluation.mistakes]
    return Result(model, metrics, evaluation, ReportData(mistakes))


class _Measurement:
    """A class that the model never saw is numbered after its own, and its rows are mistakes. A label of a multi-label
    row that it never saw is only counted."""

    def __init__(self, model: Model, write: Callable[[Any], None] | None) -> None:
        self._model, self._write, self._predictor = model, write, model.predictor()
        self._metrics = metrics_for(model.head, positive=model.positive_index)
        self._unknown: Counter[str] = Counter()
        self._profile: Profile | None = None
        self._file_notes: tuple[str, ...] = ()
        self._unlabelled = self._known_labels = self.rows = 0
        self.is_weighted = False
        self.mistakes: dict[int, Mistake] = {}  # the worst so far, by their place among the measured rows

    def add(self, batch: Batch) -> None:
        self._file_notes, self._unlabelled = batch.notes, self._unlabelled + batch.unlabelled
        self.is_weighted = batch.weight is not None
        counted = torch.arange(len(batch.features)) if batch.weight is None else batch.weight.nonzero()[:, 0]
        if not len(counted):
            return
        target, features = self._target(batch)[counted], batch.features.subset(counted)
        weight, positions = None if batch.weight is None else batch.weight[counted], batch.positions[counted.numpy()]
        if self._model.inputs.has_profile:
            self._profile = Profile.of(features) if self._profile is None else self._profile + Profile.of(features)
        # Labels that the model never saw may be of any type, so the file of predictions has text.
        names = pa.array(map(str, self.classes())) if self._write else None
        for run, raw in self._model.encoded_scoring(features).blocks(first_row=-batch.origins.starts[0]):
            scores = upcast(raw).to(self._metrics.device)
            rows = (scores, target[run].to(scores.device), None if weight is None else weight[run])
            self._metrics.update(self._predictor, *rows)
            if self._write:
                table = placed(answers(self._predictor, names, *rows), batch.origins, positions[run])
                index = batch.origins.index[positions[run]] if batch.origins.has_telling_index else None
                self._write(for_a_file(table, index))

        def described(row: int, *mistake: Any) -> Mistake:
            own = row - self.rows
            return Mistake.of(self._model, batch.origins, int(positions[own]), features, own, *mistake)

        worst = self._metrics.worst_mistakes()
        self.mistakes = {row: self.mistakes[row] if row < self.rows else described(row, *rest) for row, *rest in worst}
        self.rows += len(features)

    def classes(self) -> list[Any]:
        return self._model.classes if self._model.head.multilabel else [*self._model.classes, *self._unknown]

    def notes(self) -> list[str]:
        left_out = [f"Left out {self._unlabelled:,} rows that have no label."] if self._unlabelled else []
        weight = getattr(getattr(self._model.inputs, "layout", None), "weight", None)
        unweighted = (
            [f"There is no column {weight!r}, so each row counts once."] if weight and not self.is_weighted else []
        )
        return [*self._file_notes, *left_out, *unweighted]

    def conclude(self, name: str) -> Evaluation:
        if not self.rows:
            raise InputError(f"{name} has no rows with a label to measure. Images need a folder for each class.")
        unknown = [label for label, _ in self._unknown.most_common()]
        if unknown and not self._known_labels:
            raise InputError(
                f"{name} has the labels {listed(unknown)}, and the model has {listed(self._model.classes)}. "
                "Make them agree, or name another target."
            )
        evaluation = with_intervals(self._metrics)
        if unknown:
            evaluation.figures["unknown_labels"] = dict(self._unknown)
            fate = (
                "Those are left out of the figures" if self._model.head.multilabel else "Those rows count as mistakes"
            )
            message = f"{self._unknown.total():,} labels are none that the model knows: {listed(unknown)}. {fate}."
            warnings.warn(message, DataWarning, stacklevel=1)
        if self._unlabelled:
            evaluation.figures["unlabelled_rows"] = self._unlabelled
        if self._profile is not None:
            evaluation.figures["moved_columns"] = self._model.inputs.moved_columns(self._profile)
        return evaluation

    def _target(self, batch: Batch) -> Tensor:
        labels, classes = batch.labels, self._model.classes
        places, counts = places_of(labels, classes), np.bincount(labels.indices, minlength=len(labels.names))
        new = np.flatnonzero((places < 0) & (counts > 0))
        self._known_labels += int(counts[places >= 0].sum())
        self._unknown.update({str(labels.names[index]): int(counts[index]) for index in new})
        if len(self._unknown) > MAX_CLASSES:
            raise InputError(f"there are over {MAX_CLASSES:,} labels that the model does not know. Check the target.")
        if self._model.head.multilabel:
            places = np.where(places < 0, len(classes), places)  # one more column, which is then dropped
            return labels.target(len(batch.features), places, len(classes) + 1)[:, :-1]
        numbers = {name: number for number, name in enumerate(self._unknown, len(classes))}
        places[new] = [numbers[str(labels.names[index])] for index in new]
        return labels.target(len(batch.features), places, len(classes))
