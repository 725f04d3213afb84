"""A loader's batch, as a tuple or a dict, and how its features reach a backbone."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from manyheads.errors import InputError, listed

_TARGET_KEYS = ("target", "labels", "label")


class _Keywords(dict[str, Any]):
    """The arguments of a backbone, where any other dict is its one argument."""


def as_tuple(batch: Any) -> Any:
    """(features, target) or (features, target, sample_weight)."""
    if not isinstance(batch, Mapping):
        if not (isinstance(batch, list | tuple) and len(batch) > 1):
            raise InputError(f"a batch is {batch!r:.40}…; give (features, target), or a dict with 'labels'.")
        return batch
    targets = [batch[key] for key in _TARGET_KEYS if key in batch]
    if len(targets) != 1:
        raise InputError(f"a batch has the keys {listed(list(batch))}; give just one of {listed(_TARGET_KEYS)}.")
    return (features_in(batch), targets[0], *([batch["sample_weight"]] if "sample_weight" in batch else []))


def weighted_batch(batch: Any) -> Any:
    """As `as_tuple`, for training. A third item must be unmistakable, since loaders often give ids there."""
    if isinstance(batch, list | tuple) and len(batch) > 2:
        third = batch[2]
        if len(batch) > 3 or not (
            isinstance(third, Tensor) and (third.is_floating_point() or third.dtype == torch.bool)
        ):
            raise InputError(
                f"a batch has {len(batch)} items, and the third is {getattr(third, 'dtype', type(third).__name__)}. "
                "Give (features, target), and leave out ids; row weights go third, as floats."
            )
    return as_tuple(batch)


def features_in(batch: Any) -> Any:
    """Of a batch that may have no target."""
    if not isinstance(batch, Mapping):
        return batch[0] if isinstance(batch, list | tuple) else batch
    if "features" in batch:
        return batch["features"]
    return _Keywords({key: value for key, value in batch.items() if key not in (*_TARGET_KEYS, "sample_weight")})


def embedded_by(backbone: Callable[..., Any] | None, features: Any) -> Tensor:
    if backbone is not None:
        features = backbone(**features) if isinstance(features, _Keywords) else backbone(features)
    if isinstance(features, Mapping):
        raise InputError(
            f"the features are a dict of {listed(list(features))}, and must be one tensor. "
            'Give a backbone that returns just that, or with no backbone, call it "features" in the batch.'
        )
    return features


def on_device(batch: Any, move: Callable[[Tensor], Tensor]) -> Any:
    """With `move` applied to each tensor in it."""
    if isinstance(batch, Mapping):
        moved = {key: on_device(value, move) for key, value in batch.items()}
        return _Keywords(moved) if isinstance(batch, _Keywords) else moved
    if type(batch) in (list, tuple):
        return type(batch)(on_device(part, move) for part in batch)
    return move(batch) if isinstance(batch, Tensor) else batch
