"""`fit` and `fit_path`: bring a head to the optimum of its objective."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Unpack

import numpy as np
import torch

from manyheads.errors import ConvergenceWarning, DataWarning, InputError, listed
from manyheads.heads import Head
from manyheads.losses.targets import LossOptions
from manyheads.losses.tasks import Task
from manyheads.memory import MIB, checked_budget
from manyheads.ranks import Ranks
from manyheads.scored import labelled_rows
from manyheads.solver.objective import Objective, matmul_precision
from manyheads.solver.path import Path, Solution
from manyheads.solver.progress import Reporter, occasional_lines
from manyheads.solver.search import Search, Trials, folded_rows, search_penalty, typical_variance

_SEARCH_TOL = 1e-3  # enough to rank penalties that are half a decade apart


class FitOptions(LossOptions, total=False):
    """The keyword arguments of `fit` and `fit_path`, beside those of the loss.

    tol: the relative gap to the optimal objective at which to stop. 1e-4 by default.
    max_iterations: for each penalty. 1,000 by default.
    memory_budget: bytes of working memory. By default 1 GiB on a CPU and 8 GiB on a GPU.
    distributed: False keeps the fit to this process although torch.distributed is initialised.
    progress: called with a `Progress` after each iteration. By default a long fit writes a line now and then.
    class_names: what warnings call the classes.
    """

    tol: float
    max_iterations: int
    memory_budget: int | None
    distributed: bool
    progress: Reporter
    class_names: Sequence[Any]


@dataclass(frozen=True)
class FitResult(Solution):
    search: Search | None = None  # how l2="auto" chose


def fit(
    head: Head,
    features: Any,
    target: Any,
    *,
    l2: float | Sequence[float] | Literal["auto"] = "auto",
    validation: tuple[Any, ...] | None = None,
    groups: Any = None,
    seed: int = 0,
    **options: Unpack[FitOptions],
) -> FitResult:
    """Set the head's weights to the minimum of: mean row loss + l2/2 × Σ weight².

    `features` (..., D) may be a tensor, an array, a memory map or a sparse matrix, on any device; the work is done
    on the head's. Under `torch.distributed`, each rank passes its share of the rows and all get the same head.

    l2="auto", or a list to choose from, takes the penalty with the least held-out log loss, then fits all rows. The
    held-out rows are `validation`, as (features, target) or (features, target, sample_weight), or else are drawn by
    `seed` with `groups` kept whole.
    The head's temperature, priors, thresholds and conformal cut-off are reset.
    """
    searches = isinstance(l2, str) or _is_list(l2)
    given = [] if isinstance(l2, str) and l2 == "auto" else _checked_penalties(l2)
    with _fitting(head, features, target, options) as job:
        if not searches:
            return job.finish([job.path().solve(given[0])])[0]
        trials = job.validated_trials(*validation) if validation else job.folded_trials(groups, seed)
        if not trials.paths:
            message = "no class has a row or group to spare, so nothing was held out to choose l2 or to validate on."
            warnings.warn(message, DataWarning, stacklevel=2)
            unjudged = max(given, default=typical_variance(job.objective) / job.objective.rows)
            return job.finish([job.path().solve(unjudged)])[0]
        search, near = search_penalty(head, job.objective, trials, given)
        del trials
        return job.finish([job.path().solve(near.l2, near)], search)[0]


def fit_path(
    head: Head, features: Any, target: Any, *, l2: Sequence[float], **options: Unpack[FitOptions]
) -> list[FitResult]:
    """One result for each penalty, in the order given, each with its own `weight` and `bias`.

    They are solved from the largest penalty down, each from those before it. The head is left at the last one given.
    """
    if not _is_list(l2):
        raise InputError(f"l2 is {l2!r}; fit_path takes a list of penalties, such as [1e-2, 1e-3, 1e-4].")
    penalties = _checked_penalties(l2)
    with _fitting(head, features, target, options) as job:
        path = job.path()
        solutions = {penalty: path.solve(penalty) for penalty in sorted(set(penalties), reverse=True)}
        return job.finish([solutions[penalty] for penalty in penalties])


class _Job:
    """One call's head, rows and settings."""

    def __init__(self, head: Head, features: Any, target: Any, options: FitOptions) -> None:
        self.head, device = head, head.weight.device
        self.tol, self.max_iterations = options.get("tol", 1e-4), options.get("max_iterations", 1000)
        if not (0 < self.tol < 1 and self.max_iterations >= 1):
            raise InputError(
                f"tol is {self.tol} and max_iterations {self.max_iterations}; "
                "give a tol above 0 and below 1, and at least 1 iteration."
            )
        budget = options.get("memory_budget")
        self.budget = (1024 if device.type == "cpu" else 8192) * MIB if budget is None else checked_budget(budget)
        self.ranks = Ranks.current() if options.get("distributed", True) else Ranks()
        self.report = options.get("progress") or (occasional_lines() if self.ranks.index == 0 else lambda _: None)
        self.names = options.get("class_names", range(head.num_classes))
        own = FitOptions.__annotations__.keys() - LossOptions.__annotations__.keys()
        self.loss_options: Any = {name: value for name, value in options.items() if name not in own}
        self.features, self.task = labelled_rows(head, features, target, **self.loss_options)
        self.objective = self._objective(self.task)

    def path(self) -> Path:
        return Path(self.objective, self.tol, self.max_iterations, self.report)

    def validated_trials(self, features: Any, target: Any, sample_weight: Any = None) -> Trials:
        options = self.loss_options | {"sample_weight": sample_weight}
        matrix, task = labelled_rows(self.head, features, target, **options)
        if not self.ranks.total(task.weight.sum(), task.weight.device):
            raise InputError("validation has no rows that count; give some, or leave it out.")
        rows = torch.arange(len(task), device=task.weight.device)
        return Trials([(self._trial_path(self.objective), rows)], matrix, task, 0)

    def folded_trials(self, groups: Any, seed: int) -> Trials:
        if groups is not None:
            names = groups.cpu() if isinstance(groups, torch.Tensor) else groups
            groups = torch.from_numpy(np.unique(np.asarray(names), return_inverse=True)[1].ravel())
            if len(groups) != len(self.task):
                raise InputError(f"groups has {len(groups)} entries for {len(self.task)} rows; give one for each row.")
        paths = [
            (self._trial_path(self._objective(self.task.reweighted(self.task.weight.index_fill(0, held, 0)))), held)
            for held in folded_rows(self.task, self.ranks, seed, groups)
        ]
        return Trials(paths, self.features, self.task, len(paths))

    def finish(self, solutions: list[Solution], search: Search | None = None) -> list[FitResult]:
        """Put the last solution into the head, and say aloud whatever is amiss."""
        head = self.head
        head.weight.copy_(solutions[-1].weight)
        if head.bias is not None:
            head.bias.copy_(solutions[-1].bias)
        totals, out_of = masses = self.task.prior_masses()
        self.ranks.sum(masses)
        head.priors.copy_((totals / out_of).nan_to_num(0))

        if len(self.objective.pinned):
            pinned = self.objective.pinned if head.multilabel else (totals == 0).nonzero()[:, 0]
            fault = "always 0 or always 1" if head.multilabel else "without rows"
            kind, named = "labels" if head.multilabel else "classes", listed([self.names[k] for k in pinned.tolist()])
            message = f"{kind} {fault} in training: {named}. Their scores are pinned; the others are fitted as usual."
            warnings.warn(message, DataWarning, stacklevel=3)
        for solution in solutions:
            if not solution.converged:
                warnings.warn(self._complaint(solution), ConvergenceWarning, stacklevel=3)
        return [FitResult(**vars(solution), search=search) for solution in solutions]

    def _objective(self, task: Task) -> Objective:
        return Objective(self.head, self.features, task, self.ranks, self.budget)

    def _trial_path(self, objective: Objective) -> Path:
        return Path(objective, _SEARCH_TOL, self.max_iterations, self.report)

    def _complaint(self, solution: Solution) -> str:
        if solution.status == "separable":
            return "the rows are separable, so with l2=0 there is no finite optimum. Give l2 a positive value."
        remedy = "Raise max_iterations or l2." if solution.status == "out of iterations" else "Raise tol or l2."
        return (
            f"the fit with l2={solution.l2:g} did not converge: {solution.status} after {solution.iterations} "
            f"iterations, at an estimated gap of {solution.gap:.1e} where {self.tol:g} was asked. {remedy}"
        )


@contextmanager
def _fitting(head: Head, features: Any, target: Any, options: FitOptions) -> Iterator[_Job]:
    """A job that runs clear of the caller's autograd, autocast and TF32 settings, and of the head's old calibration."""
    with torch.no_grad(), torch.autocast(head.weight.device.type, enabled=False), matmul_precision("ieee"):
        job, fitted = _Job(head, features, target, options), [buffer.clone() for buffer in head.buffers()]
        head.forget_fitted()
        try:
            yield job
        except (InputError, KeyboardInterrupt):  # the weights are still the old ones
            for buffer, before in zip(head.buffers(), fitted, strict=True):
                buffer.copy_(before)
            raise


def _is_list(l2: Any) -> bool:
    return isinstance(l2, list | tuple) or getattr(l2, "ndim", 0) == 1


def _checked_penalties(l2: Any) -> list[float]:
    penalties = list(l2) if _is_list(l2) else [l2]
    for penalty in penalties or [l2]:
        if isinstance(penalty, str | bool) or not hasattr(penalty, "__float__") or not 0 <= float(penalty) < math.inf:
            raise InputError(f"l2 is {penalty!r}; give a number that is 0 or more, or 'auto'.")
    return [float(penalty) for penalty in penalties]
