"""One call of `fit` or `fit_path`: its checked input, and what it leaves in the head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyheads.devices import float64_device
from manyheads.errors import ConvergenceWarning, DataWarning, InputError, listed, warn
from manyheads.heads.base import Head
from manyheads.heads.fitted import PINNED_SCORE, is_unfittable
from manyheads.heads.linear import first_parameter, why_not_plain
from manyheads.losses.protocol import is_solvable
from manyheads.losses.targets import LossOptions
from manyheads.losses.tasks import Task
from manyheads.matrix import Matrix, as_tensor
from manyheads.memory import MIB, checked_budget
from manyheads.progress import Lines
from manyheads.ranks import Ranks
from manyheads.scored import labelled_rows
from manyheads.solver.bases import MergedColumns
from manyheads.solver.objective import Setup
from manyheads.solver.path import RegularizationPath, Reporter, Solution
from manyheads.solver.problem import Problem
from manyheads.solver.search import Trials, folded_rows
from manyheads.solver.stopping import Goal
from manyheads.solver.targets import training_priors

_CPU_BUDGET, _GPU_BUDGET = 1024 * MIB, 8192 * MIB
_FEATURE_SHARE = 3 / 4  # of the budget
_PINS_SHARE = 0.1  # of the tolerance
_SEARCH_TOL = 1e-3  # enough to rank penalties that are half a decade apart


@dataclass(frozen=True)
class Request:
    """The arguments of `fit`, as they were given."""

    l2: Any
    tol: float
    max_iterations: int
    memory_budget: int | None
    distributed: Any
    progress: Reporter | None
    class_names: Sequence[Any] | None
    loss_options: LossOptions
    validation: tuple[Any, ...] | None = None
    groups: Any = None
    seed: int = 0
    folds: Any = None
    is_path: bool = False


class Job:
    def __init__(self, head: Head, features: Any, target: Any, request: Request) -> None:
        if not isinstance(head, Head):
            raise InputError(f"{type(head).__name__} is no head; give one, such as mh.SoftmaxHead.from_linear(layer).")
        self.head, self.request = head, request
        self._device = device = float64_device(first_parameter(head).device)
        self.ranks = Ranks.chosen(request.distributed, device)
        with self.ranks.failing_together():
            _check_head(head)
            _check_limits(request, head.num_classes)
            self.penalties = _checked_penalties(request)
            default_budget = _CPU_BUDGET if device.type == "cpu" else _GPU_BUDGET
            self.budget = checked_budget(default_budget if request.memory_budget is None else request.memory_budget)
            matrix, self.task = labelled_rows(head, features, target, **request.loss_options)
            _check_loss(self.task)
            self._merged = MergedColumns.of(matrix, head.out_features, self.budget) if self.ranks.count == 1 else None
            self.features = self._prepared(matrix)
            self._validation = self._checked_validation()
            self._groups = _checked_groups(request.groups, len(self.task))
            self._folds = _checked_folds(request, len(self.task))
        if self.ranks.count > 1:
            self.ranks.check_same(self._shared_settings())
        self.report = request.progress or (Lines(10, "manyheads: ") if self.ranks.index == 0 else lambda _: None)
        self.problem = self._problem(self.task)

    def path(self) -> RegularizationPath:
        return RegularizationPath(self.problem, Goal(self.request.tol, self.request.max_iterations), self.report)

    def trials(self) -> Trials:
        """The fits that judge a penalty: one on all rows if validation rows are given, else one for each fold."""
        if self._validation:
            features, task = self._validation
            if not self.ranks.total(task.weight.sum()):
                raise InputError("validation has no rows that count; give some, or leave it out.")
            rows = torch.arange(len(task), device=task.weight.device)
            return Trials([(self._trial_path(self.problem), rows)], features, task, 0)
        paths = [
            (self._trial_path(self._problem(replace(self.task, weight=self.task.weight.index_fill(0, held, 0)))), held)
            for held in folded_rows(self.task, self.ranks, self.request.seed, self._groups, self._folds)
        ]
        return Trials(paths, self.features, self.task, len(paths))

    def finish(self, solutions: list[Solution]) -> list[Solution]:
        """Warn of whatever is amiss, and then, since a warning can be an error, put the last solution into the head.
        Returns the solutions in the user's columns."""
        if self._merged:
            solutions = [replace(one, weight=self._merged.expand(one.weight)) for one in solutions]
        head, priors = self.head, training_priors(self.task, self.ranks)
        if self.problem.has_pinned_scores:
            names = range(head.num_classes) if self.request.class_names is None else self.request.class_names
            named = listed([names[index] for index in is_unfittable(priors, head.multilabel).nonzero()[:, 0].tolist()])
            message = (
                f"{'labels always 0 or always 1' if head.multilabel else 'classes without rows'} in training: {named}."
            )
            solutions = [self._with_trainable_pins(one) for one in solutions]
            warn(DataWarning(f"{message} Their scores are pinned; the others are fitted as usual."), stacklevel=3)
        for solution in solutions:
            if not solution.converged:
                warn(ConvergenceWarning(self._shortfall(solution)), stacklevel=3)
        head.weight.copy_(solutions[-1].weight.to(head.weight.dtype))
        if head.bias is not None:
            head.bias.copy_(solutions[-1].bias.to(head.bias.dtype))
        head.forget_fitted()
        head.record_fitted(priors=priors)
        return solutions

    def _with_trainable_pins(self, solution: Solution) -> Solution:
        """The solver's pins are too far out for gradient steps ever to bring back. A bias of ∓b adds at most exp(−b)
        to the objective, so each is drawn in until they add a small share of the tolerance."""
        is_pinned = solution.bias.abs() == PINNED_SCORE
        allowed = _PINS_SHARE * self.request.tol * solution.objective / max(1, int(is_pinned.sum()))
        size = -math.log(max(allowed, torch.finfo(torch.float32).tiny))
        return replace(solution, bias=torch.where(is_pinned, max(1.0, size) * solution.bias.sign(), solution.bias))

    def _checked_validation(self) -> tuple[Matrix, Task] | None:
        validation = self.request.validation
        if validation is None:
            return None
        if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
            raise InputError("give validation as (features, target) or (features, target, sample_weight).")
        options = self.request.loss_options | {"sample_weight": validation[2] if len(validation) == 3 else None}
        features, task = labelled_rows(self.head, validation[0], validation[1], **options)
        features.check_finite("validation features")
        return self._prepared(features), task

    def _prepared(self, features: Matrix) -> Matrix:
        """Features from another device are moved once if they fit the budget. Otherwise each pass moves them."""
        features = self._merged.merge(features) if self._merged else features
        if features.table.device != self._device and features.nbytes <= _FEATURE_SHARE * self.budget:
            if self.ranks.count == 1:  # several must plan alike, so each keeps the whole budget
                self.budget -= features.nbytes
            features = features.to(self._device)
        return features

    def _shared_settings(self) -> dict[str, Any]:
        """What decides the order and the size of the messages between the ranks."""
        return {
            "the head": repr(self.head),
            "l2": [self.request.is_path, is_search(self.request.l2), *self.penalties],
            "tol": float(self.request.tol),
            "max_iterations": int(self.request.max_iterations),
            "memory_budget": self.budget,
            "whether the features are sparse": self.features.sparse,
            "whether validation is given": self._validation is not None,
        }

    def _problem(self, task: Task) -> Problem:
        return Problem(
            self.features, task, Setup(self.head.out_features, self.head.bias is not None, self.ranks, self.budget)
        )

    def _trial_path(self, problem: Problem) -> RegularizationPath:
        return RegularizationPath(
            problem, Goal(_SEARCH_TOL, self.request.max_iterations, needs_proof=False), self.report
        )

    def _shortfall(self, solution: Solution) -> str:
        if solution.status == "separable":
            return "the rows are separable, so with l2=0 there is no finite optimum. Give l2 a positive value."
        remedy = "Raise max_iterations or l2." if solution.status == "out of iterations" else "Raise tol or l2."
        return (
            f"the fit with l2={solution.l2:g} did not converge: {solution.status} after {solution.iterations} "
            f"iterations, at an estimated gap of {solution.gap:.1e} where {self.request.tol:g} was asked. {remedy}"
        )


def is_search(l2: Any) -> bool:
    return isinstance(l2, str) or _is_list(l2)


def _is_list(l2: Any) -> bool:
    return isinstance(l2, list | tuple) or getattr(l2, "ndim", 0) == 1


def _check_head(head: Head) -> None:
    if reason := why_not_plain(head):
        raise InputError(
            f"mh.fit solves for a weight and a bias, and this head's scores may not come from those alone: {reason}. "
            "Fit a plain head and adapt it afterwards, or train this one by gradient steps: head.loss, or fit=sgd."
        )
    if head.weight.is_meta:
        raise InputError("this head is on the meta device, and has no weights to set; call head.to_empty(device=...).")


def _check_loss(task: Task) -> None:
    if not is_solvable(task.loss):
        raise InputError(
            f"mh.fit needs a convex loss with its derivatives written out, and {type(task.loss).__name__} is no "
            "SolvableLoss. Train this head by gradient steps: head.loss, or fit=sgd."
        )


def _check_limits(request: Request, num_classes: int) -> None:
    if not (0 < request.tol < 1 and request.max_iterations >= 1):
        raise InputError(
            f"tol is {request.tol} and max_iterations {request.max_iterations}; "
            "give a tol above 0 and below 1, and at least 1 iteration."
        )
    if request.class_names is not None and len(request.class_names) != num_classes:
        raise InputError(f"class_names has {len(request.class_names)} names; give one for each of {num_classes}.")


def _checked_penalties(request: Request) -> list[float]:
    """Those that are given: none for "auto"."""
    l2 = request.l2
    if request.is_path and not _is_list(l2):
        raise InputError(f"l2 is {l2!r}; fit_path takes a list of penalties, such as [1e-2, 1e-3, 1e-4].")
    if isinstance(l2, str) and l2 == "auto":
        return []
    penalties = list(l2) if _is_list(l2) else [l2]
    for penalty in penalties or [l2]:
        if isinstance(penalty, str | bool) or not hasattr(penalty, "__float__") or not 0 <= float(penalty) < math.inf:
            raise InputError(f"l2 is {penalty!r}; give a number that is 0 or more, or 'auto'.")
    return [float(penalty) for penalty in penalties]


def _checked_groups(groups: Any, rows: int) -> Tensor | None:
    if groups is None:
        return None
    names = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    names = names.astype(str) if names.dtype == object else names  # which may hold None beside text
    indices = torch.from_numpy(np.unique(names, return_inverse=True)[1].ravel())
    if len(indices) != rows:
        raise InputError(f"groups has {len(indices)} entries for {rows} rows; give one for each row.")
    return indices


def _checked_folds(request: Request, rows: int) -> int | Tensor | None:
    if request.folds is None:
        return None
    if request.validation is not None or not is_search(request.l2):
        raise InputError(
            'folds are for choosing l2 with no validation rows; give l2="auto" or a list, and folds alone.'
        )
    folds = as_tensor(request.folds, "folds").cpu()
    is_whole = not folds.is_floating_point() and folds.dtype != torch.bool
    if not is_whole or (folds < 2 if folds.ndim == 0 else folds.numel() != rows):
        raise InputError(
            f"folds is {request.folds!r:.60}; give a count from 2, or a whole number for each of {rows} rows."
        )
    return folds.flatten() if folds.ndim else int(folds)
