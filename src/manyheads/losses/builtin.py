"""torch's own fused losses, for the targets and options under which they equal a head's task.

A task needs a few dozen small operators, which on a small batch take longer than the loss does. Each function here
returns None for whatever it does not cover, and the task then takes over.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from manyheads._utils.devices import can_read, lies_within
from manyheads._utils.matrix import is_plain, upcast
from manyheads.losses.rules import one_hot, smoothed
from manyheads.losses.targets import LossOptions, TargetReader
from manyheads.losses.tasks import mean_of

Method = TypeVar("Method", bound=Callable[..., Any])

# torch's binary loss of a sure negative is the difference of two large numbers. Over so many labels the errors add up.
_MANY_LABELS = 128


class BuiltinLoss(NamedTuple):
    reduced: Callable[[Tensor, str], Tensor]  # of logits (N, K), under a reduction of torch's
    is_counted: Tensor | None  # (N,), or None if every row is known to count

    def of(self, logits: Tensor, reduction: str, denominator: Tensor | float | None) -> Tensor:
        """Of logits (..., K), under a reduction of ours, whose mean is 0 if no row counts."""
        rows = logits if logits.ndim == 2 else logits.reshape(-1, logits.shape[-1])
        if self.is_counted is not None and can_read(rows) and not math.isfinite(rows.detach().sum()):
            rows = rows.where(self.is_counted[:, None], 0)  # so that an ignored row reaches no gradient
        if reduction == "none":
            return self.reduced(rows, "none").view(logits.shape[:-1])
        if denominator is not None:
            return mean_of(self.reduced(rows, "sum"), denominator)
        if reduction == "sum" or self.is_counted is None:
            return self.reduced(rows, reduction)
        return self.reduced(rows, "sum") / self.is_counted.sum().clamp_(min=1)


Builtin = Callable[[Tensor, TargetReader], BuiltinLoss | None]
_BUILTINS: dict[Any, Builtin] = {}


def equals(builtin: Builtin) -> Callable[[Method], Method]:
    """Marks a head's `read_target` as equal to this loss. One that overrides it has no such mark."""

    def mark(read_target: Method) -> Method:
        _BUILTINS[read_target] = builtin
        return read_target

    return mark


def builtin_loss(
    head: Any, target: Any, shape: tuple[int, ...], like: Tensor, options: LossOptions
) -> BuiltinLoss | None:
    """For logits of this `shape`, on the device of `like`. The target must be a dense tensor there. Its rows must
    all weigh the same, and nothing in it or in the options may need a gradient."""
    builtin = _BUILTINS.get(getattr(head.read_target, "__func__", None))
    if builtin is None or not is_plain(target) or target.requires_grad or options.get("sample_weight") is not None:
        return None
    for weight in (options.get("class_weight"), options.get("pos_weight")):
        if weight is not None and getattr(weight, "requires_grad", False):
            return None
    if 0 in shape or (device := target.device) != like.device:
        return None
    return builtin(target, TargetReader(shape[:-1], shape[-1], device, options, "dense"))


def cross_entropy(target: Tensor, reader: TargetReader) -> BuiltinLoss | None:
    """Of class indices."""
    if target.dtype != torch.long or target.shape != reader.shape or reader.has("pos_weight"):
        return None
    indices = target if target.ndim == 1 else target.flatten()
    smoothing, ignore_index = reader.smoothing(), reader.ignore_index
    # On CUDA, torch's kernel checks the indices itself.
    is_counted = indices != ignore_index if indices.is_cuda else reader.counted_classes(indices)
    weight = reader.class_weight() if reader.has("class_weight") else None
    # torch weights each smoothed term by its own class, and makes NaN of an infinite loss at a weight of 0.
    if weight is not None and (smoothing or is_counted is not None or not weight.all()):
        return None

    def reduced(logits: Tensor, reduction: str) -> Tensor:
        logits = upcast(logits)
        own = None if weight is None else weight.to(logits.dtype)
        return functional.cross_entropy(
            logits, indices, own, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing
        )

    return BuiltinLoss(reduced, is_counted)


def one_vs_rest(target: Tensor, reader: TargetReader) -> BuiltinLoss | None:
    """Of class indices."""
    if target.dtype != torch.long or target.shape != reader.shape or not _suits_the_binary_loss(reader):
        return None
    is_counted = reader.counted_classes(indices := target.flatten())
    labels = one_hot(indices if is_counted is None else indices * is_counted, reader.num_classes)
    is_known = None if is_counted is None else is_counted[:, None]
    return BuiltinLoss(_binary_loss(labels, is_known, reader, outcomes=reader.num_classes), is_counted)


def binary_cross_entropy(target: Tensor, reader: TargetReader) -> BuiltinLoss | None:
    """Of a table of labels."""
    if target.shape != (*reader.shape, reader.num_classes) or not _suits_the_binary_loss(reader):
        return None
    labels = target if target.ndim == 2 else target.reshape(-1, reader.num_classes)
    if labels.dtype == torch.bool or (not labels.is_cuda and lies_within(labels, 0, 1)):
        return BuiltinLoss(_binary_loss(labels, None, reader, outcomes=2), None)
    labels, is_known = reader.known_labels(labels)
    return BuiltinLoss(_binary_loss(labels, is_known, reader, outcomes=2), is_known.any(-1))


def _suits_the_binary_loss(reader: TargetReader) -> bool:
    """Of many labels, the negatives become positives, which `pos_weight` and smoothing do not allow."""
    is_symmetric = not (reader.has("pos_weight") or reader.smoothing())
    return not reader.has("class_weight") and (is_symmetric or reader.num_classes < _MANY_LABELS)


def _binary_loss(
    labels: Tensor, is_known: Tensor | None, reader: TargetReader, outcomes: int
) -> Callable[[Tensor, str], Tensor]:
    """Smoothing moves each label towards 1 / `outcomes`."""
    smoothing, pos_weight = reader.smoothing(), reader.pos_weight() if reader.has("pos_weight") else None

    def reduced(logits: Tensor, reduction: str) -> Tensor:
        logits = upcast(logits)
        dtype = logits.dtype
        probs = labels if labels.dtype == dtype else labels.to(dtype)
        probs = smoothed(probs, smoothing, outcomes) if smoothing else probs
        if logits.shape[1] >= _MANY_LABELS:
            logits, probs = -logits, 1 - probs
        own = None if pos_weight is None else pos_weight.to(dtype)
        # torch's mean is over the labels too. A weight undoes that sooner than one more step in the graph would.
        weight = _number(logits.shape[1], dtype) if reduction == "mean" else is_known
        loss_of = functional.binary_cross_entropy_with_logits
        if reduction == "none":
            return loss_of(_finite(logits, is_known), probs, weight, reduction="none", pos_weight=own).sum(-1)
        if not logits.is_cuda:
            loss = loss_of(logits, probs, weight, reduction=reduction, pos_weight=own)
            if not math.isnan(loss.item()):
                return loss
        return loss_of(_finite(logits, is_known), probs, weight, reduction=reduction, pos_weight=own)

    return reduced


@cache
def _number(value: int, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):  # since autograd keeps it
        return torch.tensor(value, dtype=dtype, device="cpu")


def _finite(logits: Tensor, is_known: Tensor | None) -> Tensor:
    """torch's binary loss makes NaN of an infinite logit, and keeps a NaN that has a weight of 0."""
    limits = torch.finfo(logits.dtype)
    return (logits if is_known is None else logits.where(is_known, 0)).clamp(limits.min, limits.max)
