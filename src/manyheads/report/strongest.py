"""The strongest weights of a model whose features have names."""

from typing import NamedTuple

import numpy as np

from manyheads.model import Model
from manyheads.model.explanation import Explainer, is_additive
from manyheads.plots.effects import explained_names

_MOST = 16


class Weight(NamedTuple):
    feature: str
    of_class: str
    value: float
    length: float  # of its bar: a share of the longest


def strongest_weights(model: Model) -> list[Weight]:
    """Ranked by how much they move the scores, so that a category of a few rows does not lead."""
    names, profile = model.inputs.feature_names, getattr(model.inputs, "profile", None)
    if names is None or not is_additive(model):
        return []
    classes, weights = explained_names(model), Explainer(model).weight.numpy()
    effect = np.abs(weights) * (1 if profile is None else profile.deviation.astype(np.float32))
    bent = {term.name for term in getattr(model.inputs, "columns", []) if term.kind == "curve"}
    for column, span in getattr(model.inputs, "spans", list)():
        effect[:, span] *= column.has_telling_names and not (column.kind == "number" and column.name in bent)
    # Each feature stands once, for the class that it sways most.
    features = [feature for feature in np.argsort(-effect.max(0), kind="stable")[:_MOST] if effect[:, feature].any()]
    chosen = [(int(effect[:, feature].argmax()), feature) for feature in features]
    longest = max((abs(weights[place]) for place in chosen), default=1)
    return [
        Weight(
            names[feature],
            classes[row],
            float(weights[row, feature]),
            float(abs(weights[row, feature]) / longest),
        )
        for row, feature in chosen
    ]
