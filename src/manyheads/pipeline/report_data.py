"""What a report shows of the rows themselves, taken while they are still at hand."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyheads.data.dataset import Split
from manyheads.io.images import read_image
from manyheads.matrix import Matrix, as_dense
from manyheads.metrics.base import Evaluation
from manyheads.metrics.plane import Plane
from manyheads.model import Model
from manyheads.pipeline.measure import ScoredSplit
from manyheads.pipeline.reading.origins import Origins
from manyheads.preprocessing.embedded import image_paths
from manyheads.preprocessing.inputs import ArrayInputs, PixelInputs, TokenInputs

MOST_DRAWN_CLASSES = 10
_PHOTO_SIZE = (160, 160)


class Mistake(NamedTuple):
    where: str
    true: int  # the class, or the label that is most wrong
    predicted: int
    confidence: float
    content: list[tuple[str, str]]  # of a table's row
    features: Tensor | None  # of an image or a context of words
    photo: Any  # a small Pillow image, of a table's first column of images

    @classmethod
    def of(cls, model: Model, origins: Origins, position: int, features: Matrix, row: int, *outcome: Any) -> "Mistake":
        """It is at `position` in its input, and in `row` of the `features`. The metrics give its `outcome`."""
        true, predicted, confidence = outcome
        is_shown = isinstance(model.inputs, PixelInputs | TokenInputs)
        shown = features.take(slice(row, row + 1))[0].clone() if is_shown else None
        return cls(
            origins.where(position),
            true,
            predicted,
            confidence,
            origins.content(position),
            shown,
            _photo(model, origins, position),
        )


@dataclass(frozen=True)
class ReportData:
    mistakes: list[Mistake]
    plane: Plane | None = None
    context: Tensor | None = None  # of a model of words: one row, and the log-probabilities of the word after it
    next_word: Tensor | None = None

    @classmethod
    def of(cls, model: Model, train: Split, measured: tuple[ScoredSplit, Evaluation] | None) -> "ReportData":
        context = next_word = None
        if isinstance(model.inputs, TokenInputs):
            context = train.features.take(slice(2, 3))[0].clone()
            next_word = torch.from_numpy(model.read(Matrix.of(context[None]), model.head.log_probabilities))[0]
        return cls(_mistakes(model, *measured) if measured else [], _plane(model, train), context, next_word)


def _photo(model: Model, origins: Origins, position: int) -> Any:
    names = [column.name for column in getattr(model.inputs, "columns", []) if column.kind == "image"]
    if origins.table is None or not names or not origins.table.has(names[0]):
        return None
    (path,) = image_paths(origins.table.subset(np.array([position])).columns(names[:1])[0])
    if photo := path and read_image(path):
        photo.thumbnail(_PHOTO_SIZE)
    return photo


def _mistakes(model: Model, rows: ScoredSplit, evaluation: Evaluation) -> list[Mistake]:
    split = rows.split
    return [
        Mistake.of(model, rows.origins, int(split.positions(torch.tensor(row))), split.features, row, *outcome)
        for row, *outcome in evaluation.mistakes
    ]


def _plane(model: Model, train: Split) -> Plane | None:
    names = getattr(model.inputs, "names", None)
    has_two_axes = model.inputs.width == 2 and (isinstance(model.inputs, ArrayInputs) or len(names or []) == 2)
    if not has_two_axes or len(model.classes) > MOST_DRAWN_CLASSES:
        return None
    return Plane.of(model.encoded_scoring(train.features), as_dense(train.target), names)
