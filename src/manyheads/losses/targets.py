"""Targets and the options of a loss, checked once and put in the form that the losses read."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from manyheads.errors import InputError
from manyheads.matrix import as_tensor, is_sparse
from manyheads.memory import widened


class LabelIndices(NamedTuple):
    """A multi-label target given as each row's label indices, (..., L), padded with any negative number."""

    indices: Tensor


class LossOptions(TypedDict, total=False):
    """The keyword arguments that shape a loss, in `head.loss`, `fit` and `ClassifierModule` alike.

    sample_weight: (...), one weight for each row.
    class_weight: (K,); a row is weighted by its true class. Not for multi-label heads.
    pos_weight: (K,), the weight of each score's positive term. For one-vs-rest and multi-label heads.
    label_smoothing: the share of each target that is spread evenly.
    ignore_index: the target that leaves a row, or one label of a row, out of the loss. −100 by default.
    """

    sample_weight: Any
    class_weight: Any
    pos_weight: Any
    label_smoothing: float
    ignore_index: int


def can_inspect(tensor: Tensor) -> bool:
    """Whether the values may steer Python code: not while tracing, and not on the meta device."""
    return not (torch.compiler.is_compiling() or tensor.is_meta)


@dataclass(frozen=True)
class TargetReader:
    """Reads the target and options for rows of leading shape `shape`, flattening them to N rows."""

    shape: tuple[int, ...]
    num_classes: int
    device: torch.device
    options: LossOptions

    def __post_init__(self) -> None:
        for name in self.options:
            if name not in LossOptions.__annotations__:
                raise TypeError(f"unknown option {name!r}; a loss takes {', '.join(LossOptions.__annotations__)}")

    def refuse(self, option: str, reason: str) -> None:
        if self.options.get(option) is not None:
            raise InputError(f"{option} has no meaning here: {reason}")

    def smoothing(self) -> float:
        smoothing = self.options.get("label_smoothing", 0.0)
        if not 0 <= smoothing <= 1:
            raise InputError(f"label_smoothing is {smoothing}; give a number from 0 to 1.")
        return smoothing

    def pos_weight(self) -> Tensor | None:
        return self._weights("pos_weight", (self.num_classes,))

    def classes(self, target: Any) -> tuple[Tensor, Tensor]:
        """Class indices (N,) or, from floating-point targets, probabilities (N, K); and each row's weight."""
        target = as_tensor(target, "target").to(self.device)
        target = target.to_dense()
        class_weight = self._weights("class_weight", (self.num_classes,))
        if target.is_floating_point():
            hint = "A floating-point target holds class probabilities; give class indices as integers."
            self._check_shape(target, (*self.shape, self.num_classes), hint)
            probs = widened(target).reshape(-1, self.num_classes)
            _check(probs, (probs >= 0) & (probs <= 1), "target", "class probabilities lie from 0 to 1")
            if class_weight is None:
                return probs, self._row_weights(probs.new_ones(len(probs)))
            return probs, self._row_weights((probs * class_weight).sum(-1))
        self._check_shape(target, self.shape, "Give one class index for each row of features.")
        indices = target.reshape(-1).long()
        counted = indices != self.options.get("ignore_index", -100)
        indices = indices * counted
        remedy = f"this head's class indices run from 0 to {self.num_classes - 1}"
        _check(indices, (indices >= 0) & (indices < self.num_classes), "target", remedy)
        return indices, self._row_weights(counted.float() if class_weight is None else counted * class_weight[indices])

    def labels(self, target: Any) -> tuple[Tensor, Tensor, bool]:
        """A dense or CSR table (N, K), negative where ignored; each row's weight; and whether all are 0 or 1."""
        if isinstance(target, LabelIndices):
            target = self._from_indices(as_tensor(target.indices, "target").to(self.device))
        else:
            target = as_tensor(target, "target").to(self.device)
            hint = "Give a 0 or 1 for each label, or wrap padded label indices in mh.LabelIndices."
            self._check_shape(target, (*self.shape, self.num_classes), hint)
        table = _flat_csr(target) if is_sparse(target) else target.reshape(-1, self.num_classes)
        values = table.values() if is_sparse(table) else table
        counted = torch.ones(table.shape[0], device=self.device)
        if values.dtype == torch.bool or (can_inspect(values) and not values.requires_grad and _all_crisp(values)):
            return table, self._row_weights(counted), True
        if not is_sparse(table):
            ignored = widened(table) == self.options.get("ignore_index", -100)
            table, values = widened(table).masked_fill(ignored, -1), table.masked_fill(ignored, 0)
            counted = counted * ~ignored.all(-1)
        remedy = "a label is 0, 1 or a probability (wrap label indices in mh.LabelIndices)"
        _check(values, (values >= 0) & (values <= 1), "target", remedy)
        return table, self._row_weights(counted), False

    def _from_indices(self, indices: Tensor) -> Tensor:
        if indices.is_floating_point() or indices.ndim == 0:
            raise InputError(
                f"label indices are {indices.dtype} of shape {tuple(indices.shape)}; give (..., L) integers."
            )
        self._check_shape(indices, (*self.shape, indices.shape[-1]), "Give one list of label indices for each row.")
        indices = indices.reshape(torch.Size(self.shape).numel(), indices.shape[-1]).long()
        _check(indices, indices < self.num_classes, "target", f"label indices run from 0 to {self.num_classes - 1}")
        if torch.compiler.is_compiling():  # which happens only where a table of scores fits too
            table = torch.zeros(len(indices), self.num_classes + 1, dtype=torch.bool, device=self.device)
            return table.scatter(1, indices.clamp(min=-1) + 1, True)[:, 1:]
        rows, places = (indices >= 0).nonzero(as_tuple=True)
        entries, size = torch.stack([rows, indices[rows, places]]), (len(indices), self.num_classes)
        # Booleans add up to True, so a label that is listed twice counts once.
        return torch.sparse_coo_tensor(entries, torch.ones_like(rows, dtype=torch.bool), size, check_invariants=False)

    def _row_weights(self, weight: Tensor) -> Tensor:
        sample_weight = self._weights("sample_weight", self.shape)
        return weight if sample_weight is None else weight * sample_weight.reshape(-1)

    def _weights(self, name: str, shape: tuple[int, ...]) -> Tensor | None:
        given = self.options.get(name)
        if given is None:
            return None
        weights = widened(as_tensor(given, name)).to(self.device)
        if weights.shape != shape:
            raise InputError(f"{name} has shape {tuple(weights.shape)}; it must have shape {shape}.")
        _check(weights, (weights >= 0) & weights.isfinite(), name, "weights are finite and not negative")
        return weights

    @staticmethod
    def _check_shape(target: Tensor, shape: tuple[int, ...], hint: str) -> None:
        if target.shape != shape:
            raise InputError(f"target has shape {tuple(target.shape)}, where {shape} was expected. {hint}")


def _check(values: Tensor, valid: Tensor, name: str, remedy: str) -> None:
    if can_inspect(values) and not valid.all():
        raise InputError(f"{name} holds {values[~valid][0].item()}; {remedy}.")


def _all_crisp(values: Tensor) -> bool:
    return all(((part == 0) | (part == 1)).all() for part in values.reshape(-1).split(2**22))


def _flat_csr(target: Tensor) -> Tensor:
    entries = target.to_sparse_coo().coalesce()
    *leading, columns = entries.indices()
    rows = torch.zeros_like(columns)
    for index, size in zip(leading, target.shape, strict=False):
        rows = rows * size + index
    shape = (target.shape[:-1].numel(), target.shape[-1])
    flat = torch.sparse_coo_tensor(torch.stack([rows, columns]), entries.values(), shape, check_invariants=False)
    return flat.to_sparse_csr()
