"""Targets and the options of a loss, checked once and put in the form that the losses read."""

import math
from typing import Any, Literal, NamedTuple, TypedDict

import torch
from torch import Tensor

from manyheads._utils.devices import can_inspect, has_values, holds, lies_within, require, to_device
from manyheads._utils.matrix import as_dense, as_tensor, csr, is_sparse, upcast
from manyheads.errors import InputError

IGNORE_INDEX = -100
_CHECKED_AT_ONCE = 2**22
_SLACK = 0.05  # by which a probability may pass 0 or 1, as a sum in half precision can

Route = Literal["dense", "bounded"]


class LabelIndices(NamedTuple):
    """A multi-label target given as each row's label indices, (..., L), padded with any negative number.

    Examples:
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


_OPTION_NAMES = tuple(LossOptions.__annotations__)


def check_option_names(options: LossOptions) -> None:
    for name in options:
        if name not in _OPTION_NAMES:
            raise TypeError(f"unknown option {name!r}; a loss takes {', '.join(_OPTION_NAMES)}")


class TargetReader:
    """Reads the target and options for rows of leading shape `shape`, flattening them to N rows.

    A head's `read_target` is given one. It calls `classes` or `labels`, and then a method for each option that its
    loss honours.

    For a training step, which has a `route`, CUDA is not waited for, so a bad value fails on the device.
    """

    def __init__(
        self, shape: tuple[int, ...], num_classes: int, device: torch.device, options: LossOptions, route: Route | None
    ) -> None:
        self.shape, self.num_classes, self.device, self.options = shape, num_classes, device, options
        self.ignore_index = options.get("ignore_index", IGNORE_INDEX)
        self._route = route
        self._read: list[str] = []

    def has(self, option: str) -> bool:
        return self.options.get(option) is not None

    def refuse(self, option: str, reason: str) -> None:
        if self.has(option):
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

    def class_weight(self) -> Tensor | None:
        """The option `class_weight`, (K,), which `classes` applies."""
        return self._weights("class_weight", (self.num_classes,))

    def pos_weight(self) -> Tensor | None:
        """The option `pos_weight`, (K,)."""
        return self._weights("pos_weight", (self.num_classes,))

    def classes(self, target: Any) -> tuple[Tensor, Tensor]:
        """Class indices (N,) or, from floating-point targets, probabilities (N, K); and each row's weight."""
        target = as_dense(to_device(as_tensor(target, "target"), self.device))
        class_weight = self.class_weight()
        if target.is_floating_point():
            hint = "A floating-point target holds class probabilities; give class indices as integers."
            self._check_shape(target, (*self.shape, self.num_classes), hint)
            probs = upcast(target).reshape(-1, self.num_classes)
            if not self._is_table_of_probabilities(probs):
                self._check_range(probs, -_SLACK, 1 + _SLACK, "target", "class probabilities lie from 0 to 1")
                probs = probs.clamp(min=0)
            if class_weight is None:
                return probs, self.every_row()
            return probs, self._row_weights((probs * class_weight).sum(-1))
        self._check_shape(target, self.shape, "Give one class index for each row of features.")
        indices = target.reshape(-1).long()
        if (is_counted := self.counted_classes(indices)) is None:
            return indices, self.every_row() if class_weight is None else self._row_weights(class_weight[indices])
        indices = indices * is_counted
        return indices, self._row_weights(
            is_counted.float() if class_weight is None else class_weight[indices] * is_counted
        )

    def labels(self, target: Any) -> tuple[Tensor, Tensor, bool]:
        """A dense or CSR table (N, K), negative where ignored; each row's weight; and whether all are 0 or 1."""
        if isinstance(target, LabelIndices):
            return self._from_indices(as_tensor(target.indices, "target").to(self.device)), self.every_row(), True
        target = to_device(as_tensor(target, "target"), self.device)
        hint = "Give a 0 or 1 for each label, or wrap padded label indices in mh.LabelIndices."
        self._check_shape(target, (*self.shape, self.num_classes), hint)
        table = _flat_csr(target) if is_sparse(target) else target.reshape(-1, self.num_classes)
        values = table.values() if is_sparse(table) else table
        if values.dtype == torch.bool or self._is_table_of_probabilities(values):
            is_worth_a_look = self._can_look_at(values) and not values.requires_grad
            return table, self.every_row(), not values.is_floating_point() or (is_worth_a_look and _all_crisp(values))
        if is_sparse(table):
            probs = self._label_probabilities(values)
            return csr(table.crow_indices(), table.col_indices(), probs, self.num_classes), self.every_row(), False
        probs, is_known = self.known_labels(table)
        return probs.where(is_known, -1), self._row_weights(is_known.any(-1).float()), False

    def every_row(self) -> Tensor:
        """Each row's weight, where the target has no part in it."""
        return self._row_weights(torch.ones(math.prod(self.shape), dtype=torch.float32, device=self.device))

    def counted_classes(self, indices: Tensor) -> Tensor | None:
        """Booleans (N,) for the class indices that are not ignored, or None if a look shows that none is."""
        last, ignore_index = self.num_classes - 1, self.ignore_index
        if self._can_look_at(indices) and not 0 <= ignore_index <= last and lies_within(indices, 0, last):
            return None
        is_counted = indices != ignore_index
        self._check_range(indices * is_counted, 0, last, "target", f"this head's class indices run from 0 to {last}")
        return is_counted

    def known_labels(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """Each (N, K): the probabilities of a dense table, with 0 where a label is ignored; and where it is not."""
        is_known = (table := upcast(table)) != self.ignore_index
        return self._label_probabilities(table * is_known), is_known

    def _label_probabilities(self, values: Tensor) -> Tensor:
        remedy = "a label is 0, 1 or a probability (wrap label indices in mh.LabelIndices)"
        self._check_range(values, -_SLACK, 1 + _SLACK, "target", remedy)
        return upcast(values).clamp(0, 1)

    def _can_look_at(self, values: Tensor) -> bool:
        return (self._route is None or not values.is_cuda) and can_inspect(values)

    def _is_table_of_probabilities(self, table: Tensor) -> bool:
        """On the bounded route, a look is worth a wait, since it spares a copy as large as all of the scores."""
        may_look = self._can_look_at(table) or (self._route == "bounded" and can_inspect(table))
        return may_look and lies_within(table, 0, 1)

    def _from_indices(self, indices: Tensor) -> Tensor:
        if indices.is_floating_point() or indices.ndim == 0:
            raise InputError(
                f"label indices are {indices.dtype} of shape {tuple(indices.shape)}; give (..., L) integers."
            )
        self._check_shape(indices, (*self.shape, indices.shape[-1]), "Give one list of label indices for each row.")
        rows, length, last = math.prod(self.shape), indices.shape[-1], self.num_classes - 1
        indices = indices.reshape(rows, length).long()
        columns = indices.clamp(min=0)
        self._check_range(columns, 0, last, "target", f"label indices run from 0 to {last}")
        if self._route == "dense" or not can_inspect(indices):  # where the whole table of scores is held too
            table = torch.zeros(rows, self.num_classes + 1, dtype=torch.bool, device=self.device)
            return table.scatter(1, indices.clamp(min=-1) + 1, True)[:, 1:]
        # The padding stays, as entries that are False: a GPU would have to be waited for to count it.
        starts = length * torch.arange(rows + 1, device=self.device)
        return csr(starts, columns.flatten(), (indices >= 0).flatten(), self.num_classes)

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
            raise InputError(f"{name} has shape {tuple(weights.shape)}; it must have shape {tuple(shape)}.")
        self._check_range(weights, 0, torch.finfo(weights.dtype).max, name, "weights are finite and not negative")
        return weights

    def _check_range(self, values: Tensor, low: float, high: float, name: str, remedy: str) -> None:
        if self._can_look_at(values) and lies_within(values, low, high):
            return
        valid = values.clamp(low, high) == values
        if not has_values(values) or (self._route is not None and values.is_cuda):
            require(valid, f"{name} holds a value that is out of range; {remedy}.", may_wait=False)
        elif not holds(valid):
            offenders = torch.func.debug_unwrap(values.masked_fill(valid, 0))  # 0 is always valid
            raise InputError(f"{name} holds {offenders[offenders != 0][0].item():.10g}; {remedy}.")

    @staticmethod
    def _check_shape(target: Tensor, shape: tuple[int, ...], hint: str) -> None:
        if target.shape != shape:
            raise InputError(f"target has shape {tuple(target.shape)}, where {tuple(shape)} was expected. {hint}")


def _all_crisp(values: Tensor) -> bool:
    return all(((part == 0) | (part == 1)).all() for part in values.reshape(-1).split(_CHECKED_AT_ONCE))


def _flat_csr(target: Tensor) -> Tensor:
    if target.layout == torch.sparse_csr and target.ndim == 2:
        return target
    entries = target.to_sparse_coo().coalesce()
    *leading, columns = entries.indices()
    rows = torch.zeros_like(columns)
    for index, size in zip(leading, target.shape, strict=False):
        rows = rows * size + index
    shape = (target.shape[:-1].numel(), target.shape[-1])
    flat = torch.sparse_coo_tensor(torch.stack([rows, columns]), entries.values(), shape, check_invariants=False)
    return flat.to_sparse_csr()
