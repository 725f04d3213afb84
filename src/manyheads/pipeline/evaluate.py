"""A saved model, measured on new labelled rows as they stream by."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from manyheads._utils.progress import Reporter
from manyheads.data.dataset import Split
from manyheads.data.labels import MAX_CLASSES, Labels, places_of
from manyheads.data.rows import Roles, Rows, as_input, read_rows
from manyheads.errors import DataWarning, InputError, collected_warnings, listed, warn
from manyheads.io.formats import is_table_name
from manyheads.io.layout import Layout
from manyheads.model import Model
from manyheads.pipeline.pretrained import reporting
from manyheads.pipeline.result import Measurement, Result, description_of, verdict
from manyheads.pipeline.settings import EvaluateSettings
from manyheads.preprocessing.schema import Schema
from manyheads.preprocessing.terms import Profile


def evaluate_model(
    model: Model, settings: EvaluateSettings, report: Reporter, write: Callable[[Any], None] | None
) -> Result:
    """`write` is given each table of predictions."""
    given, roles = as_input(settings.input), _roles(model, settings)
    if isinstance(given, list) and given and all(isinstance(one, str | Path) and is_table_name(one) for one in given):
        raise InputError(f"the data is a list of {len(given)} files; evaluate one at a time.")
    name = str(given) if isinstance(given, Path) else "the data"
    evaluation = _Evaluation(model, write)
    with collected_warnings() as warnings, reporting(model, report), model.inputs.encoding() as encode:
        for rows in read_rows({name: given}, roles, settings, model.inputs):
            evaluation.add(rows, encode)
            report(f"Measured {evaluation.measurement.rows:,} rows")
        evaluation.check(name)
    return evaluation.result(Path(name).name, roles.usual["weight"], warnings)


def _roles(model: Model, settings: EvaluateSettings) -> Roles:
    layout = getattr(model.inputs, "layout", Layout())
    target = (layout.targets or None) if settings.target is None else settings.target
    if target is None and isinstance(model.inputs, Schema):
        raise InputError("this model does not know the name of its label column; give it as target.")
    target = target[0] if target is layout.targets and len(target) == 1 else target
    given = {"target": target} | {
        role: one for role in ("weight", "group") if (one := getattr(settings, role)) is not None
    }
    return Roles(
        given,
        model.head.multilabel,
        classes=model.classes,
        tag_separator=layout.tag_separator,
        usual={"weight": layout.weight, "group": layout.group},
    )


class _Evaluation:
    """A class that the model never saw is numbered after its own, and its rows are mistakes. A label of a multi-label
    row that it never saw is only counted."""

    def __init__(self, model: Model, write: Callable[[Any], None] | None) -> None:
        self._model, self._write, self.measurement = model, write, Measurement(model)
        self._unknown: Counter[str] = Counter()
        self._groups: dict[Any, int] = {}
        self._profile: Profile | None = None
        self._notes: list[str] = []
        self._unlabelled = self._known_labels = 0
        self._is_weighted = False

    def add(self, rows: Rows, encode: Callable[[Any], Any]) -> None:
        self._notes, self._unlabelled = list(rows.table.source.notes), self._unlabelled + len(rows.unlabelled)
        if rows.labels is None or (rows.weight is not None and not rows.weight.any()):
            return
        features = encode(rows.table if rows.array is None else rows.array)
        if rows.array is not None and rows.kept is not None:
            features = features.subset(torch.from_numpy(rows.kept))
        split = Split(features, self._target(rows.labels, len(features)), rows.weight)  # type: ignore[arg-type]
        if rows.groups is not None:  # a row with none is alone
            names = (object() if name is None else name for name in rows.groups.to_pylist())
            split.groups = torch.tensor([self._groups.setdefault(name, len(self._groups)) for name in names])
        counted = torch.arange(len(split)) if split.weight is None else split.weight.nonzero()[:, 0]
        self._is_weighted = split.weight is not None
        if getattr(self._model.inputs, "profile", None):
            profile = Profile.of(features.subset(counted))
            self._profile = profile if self._profile is None else self._profile + profile
        features.check_finite(rows.table.source.name, first_row=int(rows.table.rows[0]))
        # Labels that the model never saw may be of any type, so the file of predictions has text.
        blocks, names = self._model.encoded_scoring(features).blocks(counted), pa.array(map(str, self._classes()))
        predictions = self.measurement.add(split, rows.table, blocks, names)
        if self._write:
            self._write(predictions.for_a_file())

    def check(self, name: str) -> None:
        if not self.measurement.rows:
            raise InputError(f"{name} has no rows with a label to measure. Images need a folder for each class.")
        if not (unknown := [label for label, _ in self._unknown.most_common()]):
            return
        if not self._known_labels:
            raise InputError(
                f"{name} has the labels {listed(unknown)}, and the model has {listed(self._model.classes)}. "
                "Make them agree, or name another target."
            )
        fate = "Those are left out of the figures" if self._model.head.multilabel else "Those rows count as mistakes"
        warn(DataWarning(f"{self._unknown.total():,} labels are none that the model knows: {listed(unknown)}. {fate}."))

    def result(self, name: str, usual_weight: str | None, warnings: list[Warning]) -> Result:
        model, notes, (evaluation, mistakes) = self._model, self._notes, self.measurement.conclude()
        figures = evaluation.figures
        if self._unknown:
            figures["unknown_labels"] = dict(self._unknown)
        if self._unlabelled:
            figures["unlabelled_rows"] = self._unlabelled
            notes.append(f"Left out {self._unlabelled:,} rows that have no label.")
        if usual_weight and not self._is_weighted:
            notes.append(f"There is no column {usual_weight!r}, so each row counts once.")
        if self._profile is not None and isinstance(model.inputs, Schema):
            figures["moved_columns"] = model.inputs.drifted_columns(self._profile)
        metrics = description_of(model) | {
            "data": name,
            "classes": self._classes(),
            "rows": {"test": self.measurement.rows},
            "is_weighted": self._is_weighted,
            "notes": notes,
            "test": figures,
            "warnings": list(map(str, warnings)),
        }
        return Result(model, metrics | {"verdict": verdict(figures, metrics)}, warnings, evaluation, mistakes)

    def _classes(self) -> list[Any]:
        return self._model.classes if self._model.head.multilabel else [*self._model.classes, *self._unknown]

    def _target(self, labels: Labels, rows: int) -> Tensor:
        classes = self._model.classes
        places, counts = places_of(labels, classes), np.bincount(labels.indices, minlength=len(labels.names))
        new = np.flatnonzero((places < 0) & (counts > 0))
        self._known_labels += int(counts[places >= 0].sum())
        self._unknown.update({str(labels.names[index]): int(counts[index]) for index in new})
        if len(self._unknown) > MAX_CLASSES:
            raise InputError(f"there are over {MAX_CLASSES:,} labels that the model does not know. Check the target.")
        if self._model.head.multilabel:
            places = np.where(places < 0, len(classes), places)  # one more column, which is then dropped
            return labels.target(rows, places, len(classes) + 1)[:, :-1]
        numbers = {name: number for number, name in enumerate(self._unknown, len(classes))}
        places[new] = [numbers[str(labels.names[index])] for index in new]
        return labels.target(rows, places, len(classes))
