"""The strongest weights of a model whose features have names."""

from typing import NamedTuple

import numpy as np

from manyheads.model import Model

_MOST = 16


class Weight(NamedTuple):
    feature: str
    of_class: str
    value: float
    length: float  # of its bar: a share of the longest


def strongest_weights(model: Model) -> list[Weight]:
    """Ranked by how much they move the scores, so that a category of a few rows does not lead."""
    names, profile = model.inputs.feature_names, getattr(model.inputs, "profile", None)
    if names is None or model.backbone is not None:
        return []
    classes = list(range(len(model.classes))) if model.positive_index is None else [model.positive_index]
    weights = model.head.class_prototypes()[classes].float().cpu().numpy()
    effect = np.abs(weights) * (1 if profile is None else profile.deviation.astype(np.float32))
    for column, span in getattr(model.inputs, "spans", list)():
        effect[:, span] *= column.has_telling_names
    # Each feature stands once, for the class that it sways most.
    features = [feature for feature in np.argsort(-effect.max(0), kind="stable")[:_MOST] if effect[:, feature].any()]
    chosen = [(int(effect[:, feature].argmax()), feature) for feature in features]
    longest = max((abs(weights[place]) for place in chosen), default=1)
    return [
        Weight(
            names[feature],
            str(model.classes[classes[row]]),
            float(weights[row, feature]),
            float(abs(weights[row, feature]) / longest),
        )
        for row, feature in chosen
    ]
