"""Targets and the options of a loss, checked once and put in the form that the losses read."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from manyheads.devices import to_device
from manyheads.errors import InputError
from manyheads.matrix import as_tensor, is_sparse
from manyheads.memory import upcast
from manyheads.tracing import can_inspect, has_values, holds, in_transform, require

IGNORE_INDEX = -100
_CHECKED_AT_ONCE = 2**22


class LabelIndices(NamedTuple):
    """A multi-label target given as each row's label indices, (..., L), padded with any negative number.

    Example:
        >>> head = mh.MultiLabelHead(16, 100_000)
        >>> loss = head.loss(torch.randn(2, 16), mh.LabelIndices(torch.tensor([[7, 99_999], [42, -1]])))
    """

    indices: Tensor


class LossOptions(TypedDict, total=False):
    """The keyword arguments that shape a loss, in `head.loss`, `fit` and `ClassifierModule` alike."""

    sample_weight: Any
    class_weight: Any
    pos_weight: Any
    label_smoothing: float
    ignore_index: int


@dataclass(frozen=True)
class TargetReader:
    """Reads the target and options for rows of leading shape `shape`, flattening them to N rows.

    A head's `read_target` is given one. It calls `classes` or `labels`, and then a method for each option that its
    loss honours.
    """

    shape: tuple[int, ...]
    num_classes: int
    device: torch.device
    options: LossOptions
    _read: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in self.options:
            if name not in LossOptions.__annotations__:
                raise TypeError(f"unknown option {name!r}; a loss takes {', '.join(LossOptions.__annotations__)}")

    def refuse(self, option: str, reason: str) -> None:
        if self.options.get(option) is not None:
            raise InputError(f"{option} has no meaning here: {reason}")

    def refuse_unread(self) -> None:
        """Refuse an option that was given, but that the head never asked for."""
        if self.options.get("label_smoothing") and "label_smoothing" not in self._read:
            self.refuse("label_smoothing", "this head's read_target does not call reader.smoothing(). Leave it out.")
        for option in ("class_weight", "pos_weight"):
            if option not in self._read:
                self.refuse(option, "this head's read_target does not read it. Leave it out.")

    def smoothing(self) -> float:
        """The option `label_smoothing`."""
        self._read.append("label_smoothing")
        smoothing = self.options.get("label_smoothing", 0.0)
        if not 0 <= smoothing <= 1:
            raise InputError(f"label_smoothing is {smoothing}; give a number from 0 to 1.")
        return smoothing

    def pos_weight(self) -> Tensor | None:
        """The option `pos_weight`, (K,)."""
        return self._weights("pos_weight", (self.num_classes,))

    def classes(self, target: Any) -> tuple[Tensor, Tensor]:
        """Class indices (N,) or, from floating-point targets, probabilities (N, K); and each row's weight."""
        target = to_device(as_tensor(target, "target"), self.device)
        target = target.to_dense()
        class_weight = self._weights("class_weight", (self.num_classes,))
        if target.is_floating_point():
            hint = "A floating-point target holds class probabilities; give class indices as integers."
            self._check_shape(target, (*self.shape, self.num_classes), hint)
            probs = upcast(target).reshape(-1, self.num_classes)
            _check(probs, (probs >= 0) & (probs <= 1), "target", "class probabilities lie from 0 to 1")
            if class_weight is None:
                return probs, self._row_weights(probs.new_ones(len(probs)))
            return probs, self._row_weights((probs * class_weight).sum(-1))
        self._check_shape(target, self.shape, "Give one class index for each row of features.")
        indices = target.reshape(-1).long()
        ignored = None
        if not self._all_count(indices):
            ignored = indices == self.options.get("ignore_index", IGNORE_INDEX)
            indices = indices.masked_fill(ignored, 0)
            remedy = f"this head's class indices run from 0 to {self.num_classes - 1}"
            _check(indices, (indices >= 0) & (indices < self.num_classes), "target", remedy)
        weight = torch.ones_like(indices, dtype=torch.float32) if class_weight is None else class_weight[indices]
        return indices, self._row_weights(weight if ignored is None else weight.masked_fill(ignored, 0))

    def labels(self, target: Any) -> tuple[Tensor, Tensor, bool]:
        """A dense or CSR table (N, K), negative where ignored; each row's weight; and whether all are 0 or 1."""
        if isinstance(target, LabelIndices):
            target = self._from_indices(as_tensor(target.indices, "target").to(self.device))
        else:
            target = to_device(as_tensor(target, "target"), self.device)
            hint = "Give a 0 or 1 for each label, or wrap padded label indices in mh.LabelIndices."
            self._check_shape(target, (*self.shape, self.num_classes), hint)
        table = _flat_csr(target) if is_sparse(target) else target.reshape(-1, self.num_classes)
        values = table.values() if is_sparse(table) else table
        counted = torch.ones(table.shape[0], device=self.device)
        if values.dtype == torch.bool or (can_inspect(values) and not values.requires_grad and _all_crisp(values)):
            return table, self._row_weights(counted), True
        if not is_sparse(table):
            ignored = upcast(table) == self.options.get("ignore_index", IGNORE_INDEX)
            table, values = upcast(table).masked_fill(ignored, -1), table.masked_fill(ignored, 0)
            counted = counted.masked_fill(ignored.all(-1), 0)
        remedy = "a label is 0, 1 or a probability (wrap label indices in mh.LabelIndices)"
        _check(values, (values >= 0) & (values <= 1), "target", remedy)
        return table, self._row_weights(counted), False

    def every_row(self) -> Tensor:
        """Each row's weight, where there is no target."""
        return self._row_weights(torch.ones(torch.Size(self.shape).numel(), device=self.device))

    def _all_count(self, indices: Tensor) -> bool:
        """Whether one quick look shows every index to be a class, and none to be ignored."""
        if not (can_inspect(indices) and indices.is_cpu and indices.numel()):
            return False
        least, most = map(int, indices.aminmax())
        ignores = least <= self.options.get("ignore_index", IGNORE_INDEX) <= most
        return least >= 0 and most < self.num_classes and not ignores

    def _from_indices(self, indices: Tensor) -> Tensor:
        if indices.is_floating_point() or indices.ndim == 0:
            raise InputError(
                f"label indices are {indices.dtype} of shape {tuple(indices.shape)}; give (..., L) integers."
            )
        self._check_shape(indices, (*self.shape, indices.shape[-1]), "Give one list of label indices for each row.")
        indices = indices.reshape(torch.Size(self.shape).numel(), indices.shape[-1]).long()
        _check(indices, indices < self.num_classes, "target", f"label indices run from 0 to {self.num_classes - 1}")
        if torch.compiler.is_compiling() or in_transform():  # where the whole table of scores is held too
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
        self._read.append(name)
        given = self.options.get(name)
        if given is None:
            return None
        weights = to_device(upcast(as_tensor(given, name)), self.device)
        if weights.shape != shape:
            raise InputError(f"{name} has shape {tuple(weights.shape)}; it must have shape {shape}.")
        _check(weights, (weights >= 0) & weights.isfinite(), name, "weights are finite and not negative")
        return weights

    @staticmethod
    def _check_shape(target: Tensor, shape: tuple[int, ...], hint: str) -> None:
        if target.shape != shape:
            raise InputError(f"target has shape {tuple(target.shape)}, where {shape} was expected. {hint}")


def _check(values: Tensor, valid: Tensor, name: str, remedy: str) -> None:
    if not has_values(values):
        require(valid, f"{name} holds a value that is out of range; {remedy}.")
    elif not holds(valid):
        offenders = torch.func.debug_unwrap(values.masked_fill(valid, 0))  # 0 is always valid
        raise InputError(f"{name} holds {offenders[offenders != 0][0].item()}; {remedy}.")


def _all_crisp(values: Tensor) -> bool:
    return all(((part == 0) | (part == 1)).all() for part in values.reshape(-1).split(_CHECKED_AT_ONCE))


def _flat_csr(target: Tensor) -> Tensor:
    entries = target.to_sparse_coo().coalesce()
    *leading, columns = entries.indices()
    rows = torch.zeros_like(columns)
    for index, size in zip(leading, target.shape, strict=False):
        rows = rows * size + index
    shape = (target.shape[:-1].numel(), target.shape[-1])
    flat = torch.sparse_coo_tensor(torch.stack([rows, columns]), entries.values(), shape, check_invariants=False)
    return flat.to_sparse_csr()
