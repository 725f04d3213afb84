"""What training and evaluation both put into metrics.json."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from manyheads.backbones import BACKBONES
from manyheads.errors import ConvergenceWarning, DataWarning
from manyheads.heads import HEADS
from manyheads.model import Model


def description_of(model: Model) -> dict[str, Any]:
    predictor = model.predictor()
    description = {
        "method": _name_of(model.head, HEADS),
        "backbone": None if model.backbone is None else _name_of(model.backbone, BACKBONES),
        "classes": model.classes,
        "features": model.inputs.width,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "temperature": float(model.head.temperature),
    }
    if model.head.multilabel:
        description["thresholds"] = model.head.thresholds.tolist()
    if model.positive is not None:
        description |= {"positive": model.positive, "threshold": model.threshold}
    if (least := predictor.calibration.min_confidence) is not None:
        description["min_confidence"] = float(least)
    return description


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """The list is filled at the end, with each message once."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        for category in (DataWarning, ConvergenceWarning):
            warnings.simplefilter("always", category)
        yield messages
    messages += dict.fromkeys(str(warning.message) for warning in caught)


def _name_of(module: nn.Module, built_in: dict[str, Any]) -> str:
    return next((name for name, kind in built_in.items() if type(module) is kind), type(module).__name__)
