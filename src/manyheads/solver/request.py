"""The arguments of a fit, checked, and the problem that they state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyheads._utils.devices import float64_device
from manyheads._utils.matrix import MIB, Matrix, as_tensor, checked_budget
from manyheads._utils.progress import Lines
from manyheads._utils.ranks import Ranks
from manyheads.errors import InputError
from manyheads.heads.base import Head
from manyheads.heads.linear import first_parameter, why_not_plain
from manyheads.heads.scored import labelled_rows
from manyheads.losses.rules import is_solvable
from manyheads.losses.targets import IGNORE_INDEX
from manyheads.losses.tasks import Task
from manyheads.solver.objective import Setup
from manyheads.solver.path import Reporter
from manyheads.solver.problem import Penalty, Problem

_CPU_BUDGET, _GPU_BUDGET = 1024 * MIB, 8192 * MIB
_FEATURE_SHARE, _COPIED_SHARE = 3 / 4, 1 / 4  # of the budget


class LabelledRows(NamedTuple):
    features: Matrix
    task: Task
    groups: Tensor | None


@dataclass
class Request:
    """The fields are the arguments of `fit`."""

    head: Head
    features: Any
    target: Any
    l2: Any = "auto"
    l1: Any = 0.0
    validation: tuple[Any, ...] | None = None
    folds: Any = None
    groups: Any = None
    seed: int = 0
    tol: float = 1e-4
    max_iterations: int = 1000
    warm_start: bool = False
    memory_budget: int | None = None
    distributed: Any = None
    progress: Reporter | None = None
    class_names: Sequence[Any] | None = None
    sample_weight: Any = None
    class_weight: Any = None
    pos_weight: Any = None
    label_smoothing: float = 0.0
    ignore_index: int = IGNORE_INDEX

    def __post_init__(self) -> None:
        head = self.head
        if not isinstance(head, Head):
            raise InputError(f"{type(head).__name__} is no head; give one, such as mh.SoftmaxHead.from_linear(layer).")
        self._device = float64_device(first_parameter(head).device)
        self.ranks = Ranks.chosen(self.distributed, self._device)
        with self.ranks.failing_together():
            _check_head(head)
            self._check_limits()
            self.penalties = _checked_penalties(self.l2, self.l1)
            usual = _CPU_BUDGET if self._device.type == "cpu" else _GPU_BUDGET
            self._budget = checked_budget(usual if self.memory_budget is None else self.memory_budget)
            self.rows = self._checked_rows(self.features, self.target, self.sample_weight, self.groups)
            self.validation_rows = self._checked_validation()
            self.folds = self._checked_folds()
        if self.ranks.count > 1:
            self.ranks.check_same(self._shared_settings())
        self.report = self.progress or (Lines(10, "manyheads: ") if self.ranks.index == 0 else lambda _: None)
        setup = Setup(head.out_features, head.bias is not None, self.ranks, self._budget)
        self.problem = Problem(self.rows.features, self.rows.task, setup)

    @property
    def searched(self) -> str:
        """The name of the penalty that has several candidates, if either has."""
        return "l1" if is_auto(self.l1) or is_list(self.l1) else "l2"

    @property
    def is_auto(self) -> bool:
        return is_auto(getattr(self, self.searched))

    @property
    def holds_rows_out(self) -> bool:
        is_given = self.validation is not None or self.folds is not None
        return is_given or self.is_auto or is_list(getattr(self, self.searched))

    def _check_limits(self) -> None:
        if not (0 < self.tol < 1 and self.max_iterations >= 1):
            raise InputError(
                f"tol is {self.tol} and max_iterations {self.max_iterations}; "
                "give a tol above 0 and below 1, and at least 1 iteration."
            )
        if self.class_names is not None and len(self.class_names) != (count := self.head.num_classes):
            raise InputError(f"class_names has {len(self.class_names)} names; give one for each of {count}.")

    def _checked_rows(self, features: Any, target: Any, weight: Any = None, groups: Any = None) -> LabelledRows:
        features, task = labelled_rows(
            self.head,
            features,
            target,
            sample_weight=weight,
            class_weight=self.class_weight,
            pos_weight=self.pos_weight,
            label_smoothing=self.label_smoothing,
            ignore_index=self.ignore_index,
        )
        if not is_solvable(task.loss):
            raise InputError(
                f"mh.fit needs a convex loss with its derivatives written out, and {type(task.loss).__name__} is no "
                "SolvableLoss. Train this head by gradient steps: head.loss, or fit=sgd."
            )
        # Features from another device are moved once if they fit the budget. Otherwise each pass moves them.
        if features.table.device != self._device and features.nbytes <= _FEATURE_SHARE * self._budget:
            if self.ranks.count == 1:  # several must plan alike, so each keeps the whole budget
                self._budget -= features.nbytes
            features = features.to(self._device)
        if features.nbytes <= _COPIED_SHARE * self._budget:
            features = features.in_row_order()
        return LabelledRows(features, task, None if groups is None else _checked_groups(groups, len(task)))

    def _checked_validation(self) -> LabelledRows | None:
        if self.validation is None:
            return None
        if not isinstance(self.validation, tuple | list) or not 2 <= len(self.validation) <= 4:
            raise InputError("give validation as (features, target), to which sample_weight and groups may be added.")
        rows = self._checked_rows(*self.validation)
        rows.features.check_finite("validation features")
        return rows

    def _checked_folds(self) -> int | Tensor | None:
        if self.folds is None:
            return None
        if self.validation is not None:
            raise InputError("folds holds out training rows, and validation rows are given too. Give only one.")
        folds, rows = as_tensor(self.folds, "folds").cpu(), len(self.rows.task)
        is_whole = not folds.is_floating_point() and folds.dtype != torch.bool
        if not is_whole or (folds < 2 if folds.ndim == 0 else folds.numel() != rows):
            raise InputError(
                f"folds is {self.folds!r:.60}; give a count from 2, or a whole number for each of {rows} rows."
            )
        return folds.flatten() if folds.ndim else int(folds)

    def _shared_settings(self) -> dict[str, Any]:
        """What decides the order and the size of the messages between the ranks."""
        return {
            "the head": repr(self.head),
            "l2": [is_auto(self.l2), self.holds_rows_out, *(penalty.l2 for penalty in self.penalties)],
            "l1": [is_auto(self.l1), *(penalty.l1 for penalty in self.penalties)],
            "tol": float(self.tol),
            "max_iterations": int(self.max_iterations),
            "warm_start": bool(self.warm_start),
            "memory_budget": self._budget,
            "whether the features are sparse": self.rows.features.sparse,
            "whether validation is given": self.validation is not None,
        }


def is_auto(penalty: Any) -> bool:
    return isinstance(penalty, str) and penalty == "auto"


def is_list(penalty: Any) -> bool:
    return isinstance(penalty, list | tuple) or getattr(penalty, "ndim", 0) == 1


def _check_head(head: Head) -> None:
    if reason := why_not_plain(head):
        raise InputError(
            f"mh.fit solves for a weight and a bias, and this head's scores may not come from those alone: {reason}. "
            "Fit a plain head and adapt it afterwards, or train this one by gradient steps: head.loss, or fit=sgd."
        )
    if head.weight.is_meta:
        raise InputError("this head is on the meta device, and has no weights to set; call head.to_empty(device=...).")


def _checked_penalties(l2: Any, l1: Any) -> list[Penalty]:
    """With 0 in place of "auto". Two lists are taken in pairs."""
    l2s, l1s = _checked_numbers("l2", l2), _checked_numbers("l1", l1)
    if len(l2s) > 1 and (is_auto(l1) or len(l1s) not in (1, len(l2s))):
        raise InputError(
            f"l2 has {len(l2s)} values and l1 is {l1!r:.60}; give as many of each, or one number for either."
        )
    count = max(len(l2s), len(l1s))
    return list(map(Penalty, l2s * (count // len(l2s)), l1s * (count // len(l1s))))


def _checked_numbers(name: str, given: Any) -> list[float]:
    numbers = [0.0] if is_auto(given) else list(given) if is_list(given) else [given]
    for number in numbers or [given]:
        if isinstance(number, str | bool) or not hasattr(number, "__float__") or not 0 <= float(number) < math.inf:
            raise InputError(f"{name} is {number!r}; give a number that is 0 or more, or 'auto'.")
    return [float(number) for number in numbers]


def _checked_groups(groups: Any, rows: int) -> Tensor:
    names = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    names = names.astype(str) if names.dtype == object else names  # which may hold None beside text
    indices = torch.from_numpy(np.unique(names, return_inverse=True)[1].ravel())
    if len(indices) != rows:
        raise InputError(f"groups has {len(indices)} entries for {rows} rows; give one for each row.")
    return indices
