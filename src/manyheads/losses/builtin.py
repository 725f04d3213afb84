"""torch's own fused losses, for the targets and options under which they equal a head's task.

A task needs a few dozen small operators, which on a small batch take longer than the loss does. Each function here
returns None for whatever it does not cover, bad input included, and the task then takes over.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from manyheads.losses.rules import one_hot, smoothed
from manyheads.losses.targets import TargetReader
from manyheads.memory import upcast
from manyheads.tracing import can_inspect, can_read, lies_within


class BuiltinLoss(NamedTuple):
    reduced: Callable[[Tensor, str], Tensor]  # of logits (N, K), under a reduction of torch's
    is_counted: Tensor | None  # (N,), or None if every row is known to count


def cross_entropy(target: Any, reader: TargetReader) -> BuiltinLoss | None:
    """Of class indices."""
    if reader.has("pos_weight") or not _is_ready(target, reader.shape, reader) or target.dtype != torch.long:
        return None
    indices, smoothing, ignore_index = target.flatten(), reader.smoothing(), reader.ignore_index

    def reduced(logits: Tensor, reduction: str) -> Tensor:
        return functional.cross_entropy(
            upcast(logits), indices, None, None, ignore_index, None, reduction, label_smoothing=smoothing
        )

    # On CUDA, torch's kernel checks the indices itself.
    return BuiltinLoss(reduced, indices != ignore_index if indices.is_cuda else reader.counted_classes(indices))


def one_vs_rest(target: Any, reader: TargetReader) -> BuiltinLoss | None:
    """Of class indices."""
    if not _is_ready(target, reader.shape, reader) or target.dtype != torch.long:
        return None
    is_counted = reader.counted_classes(indices := target.flatten())
    labels = one_hot(indices if is_counted is None else indices * is_counted, reader.num_classes)
    is_known = None if is_counted is None else is_counted[:, None]
    return BuiltinLoss(_binary_loss(labels, is_known, reader, reader.num_classes), is_counted)


def binary_cross_entropy(target: Any, reader: TargetReader) -> BuiltinLoss | None:
    """Of a dense table of labels."""
    if not _is_ready(target, (*reader.shape, reader.num_classes), reader):
        return None
    labels = target if target.ndim == 2 else target.reshape(-1, reader.num_classes)
    if labels.dtype == torch.bool or (can_read(labels) and lies_within(labels, 0, 1)):
        return BuiltinLoss(_binary_loss(labels, None, reader, 2), None)
    labels, is_known = reader.known_labels(labels)
    return BuiltinLoss(_binary_loss(labels, is_known, reader, 2), is_known.any(-1))


def _binary_loss(
    labels: Tensor, is_known: Tensor | None, reader: TargetReader, outcomes: int
) -> Callable[[Tensor, str], Tensor]:
    """Smoothing moves each label towards 1 / `outcomes`."""
    smoothing, pos_weight = reader.smoothing(), reader.pos_weight()

    def reduced(logits: Tensor, reduction: str) -> Tensor:
        logits = upcast(logits)
        if not (can_read(logits) and math.isfinite(logits.detach().sum())):  # torch makes NaN of an infinite logit
            logits = logits.clamp(torch.finfo(logits.dtype).min, torch.finfo(logits.dtype).max)
        probs = smoothed(labels if labels.dtype == logits.dtype else labels.to(logits.dtype), smoothing, outcomes)
        terms = functional.binary_cross_entropy_with_logits(
            logits,
            probs,
            is_known,
            reduction="none" if reduction == "none" else "sum",
            pos_weight=None if pos_weight is None else pos_weight.to(logits.dtype),
        )
        if reduction == "none":
            return terms.sum(-1)
        return terms / len(logits) if reduction == "mean" else terms

    return reduced


def _is_ready(target: Any, shape: tuple[int, ...], reader: TargetReader) -> bool:
    """Whether the target is a plain tensor of this shape on the head's device, and all rows weigh the same."""
    if (
        type(target) is not Tensor
        or not can_inspect(target)
        or reader.has("sample_weight")
        or reader.has("class_weight")
    ):
        return False
    is_plain = target.layout == torch.strided and target.device == reader.device and not target.requires_grad
    learns_an_option = getattr(reader.options.get("pos_weight"), "requires_grad", False)
    return is_plain and target.shape == shape and target.numel() > 0 and not learns_an_option
