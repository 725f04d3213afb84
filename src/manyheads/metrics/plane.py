"""A model's answers over a grid in the plane of two features."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from manyheads._utils.matrix import Matrix, as_dense
from manyheads.heads import OneVsRestHead
from manyheads.heads.scoring import Scoring

_STEPS, MOST_POINTS = 500, 600


@dataclass(frozen=True)
class Plane:
    """The grid lies around some rows. Its tables are (rows, columns, ...)."""

    names: list[str] | None  # of the two features, if they are a table's columns
    x: np.ndarray
    y: np.ndarray
    points: np.ndarray  # (n, 2), a sample of the rows
    target: np.ndarray | None
    decided: np.ndarray
    margins: np.ndarray | None  # for each class or label that has a border of its own: 0 on that border

    @classmethod
    def of(cls, scoring: Scoring, target: Tensor | None, names: list[str] | None) -> "Plane":
        """`target` has a class index or the labels of each of the scoring's rows."""
        head, predictor, features = scoring.head, scoring.head.predictor(), scoring.features
        shown = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))[:MOST_POINTS]
        points = as_dense(features.take(shown)).cpu().double().numpy()
        low, high = points.min(0), points.max(0)
        margin = np.where(high > low, 0.1 * (high - low), 1)
        x, y = np.linspace(low - margin, high + margin, _STEPS).T
        grid = replace(scoring, features=Matrix.of(np.stack(np.meshgrid(x, y), -1)))

        def on_grid(values: Tensor) -> np.ndarray:
            return values.unflatten(0, (_STEPS, _STEPS)).cpu().numpy()

        margins = None
        if head.multilabel:
            margins = on_grid(grid.read(predictor.probabilities) - predictor.calibration.thresholds)
        elif isinstance(head, OneVsRestHead):
            margins = on_grid(grid.read(Tensor.float))
        own = None if target is None else target.cpu()[shown].numpy()
        return cls(names, x, y, points, own, on_grid(grid.read(predictor.decide)), margins)

    @property
    def positives(self) -> np.ndarray | None:
        """How many yes-or-no models say yes, where the prediction may overrule them."""
        return None if self.margins is None or self.decided.ndim == 3 else (self.margins > 0).sum(-1)

    def shares(self) -> dict[str, float]:
        """The shares of the plane in which no yes-or-no model says yes, and in which several do."""
        if (positives := self.positives) is None:
            return {}
        return {"no_yes": float((positives == 0).mean()), "several_yes": float((positives > 1).mean())}
