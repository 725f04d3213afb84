"""`fit` and `fit_path`: bring a head to the optimum of its objective."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from manyheads.devices import matmul_precision
from manyheads.errors import DataWarning, warn
from manyheads.heads import Head
from manyheads.losses.targets import IGNORE_INDEX, LossOptions
from manyheads.solver.path import Reporter, Solution
from manyheads.solver.request import Job, Request, is_search
from manyheads.solver.search import Search, search_penalty, typical_variance

if TYPE_CHECKING:  # not every build of torch has it
    from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class FitResult(Solution):
    """What `fit` found.

    Attributes:
        weight, bias: (M, D) and (M,), in the precision of the fit. The bias is 0 for a head that has none.
        l2: The penalty, as given or as chosen.
        objective: Its value at this solution.
        converged: Whether that is within `tol` of the optimum.
        status: "converged", "separable", "stalled" or "out of iterations".
        gap: The estimated distance to the optimum, relative to the objective.
        iterations, passes: Steps taken, and passes over the rows.
        search: If the penalty was chosen: its `penalties`, their held-out `log_losses`, and the `held_out` scores.

    Example:
        >>> result = mh.fit(mh.SoftmaxHead(4, 3), torch.randn(90, 4), torch.arange(90) % 3, l2=0.01)
        >>> result.status, result.weight.shape
        ('converged', torch.Size([3, 4]))
    """

    search: Search | None = None


def fit(
    head: Head,
    features: Any,
    target: Any,
    *,
    l2: float | Sequence[float] | Literal["auto"] = "auto",
    validation: tuple[Any, ...] | None = None,
    folds: Any = None,
    groups: Any = None,
    seed: int = 0,
    tol: float = 1e-4,
    max_iterations: int = 1000,
    memory_budget: int | None = None,
    distributed: "bool | ProcessGroup | None" = None,
    progress: Reporter | None = None,
    class_names: Sequence[Any] | None = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    pos_weight: Any = None,
    label_smoothing: float = 0.0,
    ignore_index: int = IGNORE_INDEX,
) -> FitResult:
    """Set the head's weights to the minimum of: mean row loss + l2/2 × Σ weight².

    The head's temperature, priors, thresholds and conformal cut-off are dropped. If the fit raises, the head is as
    it was. A head whose scores are not just its weight and bias, as with a hook or an adapter, is refused.

    Args:
        head: It is changed in place, and the work is done on its device.
        features: (..., D): a tensor, an array, a memory map or a sparse matrix, of any real type, on any device.
        target: As in `head.loss`.
        l2: A penalty. "auto", or a list to choose from, takes the one with the least held-out log loss.
        validation: (features, target) or (features, target, sample_weight) to choose by. Never fitted on.
        folds: Otherwise, the number of folds, or (...): each row's fold, negative for a row that is never held out.
        groups, seed: How held-out rows are drawn. Rows with the same entry in `groups` stay together.
        tol: The gap to the optimal objective, relative to it, at which to stop.
        max_iterations: For each penalty.
        memory_budget: Bytes of working memory. By default 1 GiB on a CPU and 8 GiB on a GPU.
        distributed: Needed where torch.distributed has several ranks. With True, or a process group, each rank
            passes its share of the rows and all get the same head. False keeps the fit to this process.
        progress: Called with a `Progress` after each iteration. By default a long fit writes a line now and then.
        class_names: What warnings call the classes.
        sample_weight, class_weight, pos_weight, label_smoothing, ignore_index: As in `head.loss`.

    Returns:
        A `FitResult`. Anything but `converged` also raises a `ConvergenceWarning`.

    Example:
        >>> target = torch.arange(300) % 3
        >>> features = torch.randn(300, 8) + 3 * torch.eye(8)[target]
        >>> mh.fit(mh.SoftmaxHead(8, 3), features, target).converged
        True
    """
    options = LossOptions(
        sample_weight=sample_weight,
        class_weight=class_weight,
        pos_weight=pos_weight,
        label_smoothing=label_smoothing,
        ignore_index=ignore_index,
    )
    held_out: Any = {"validation": validation, "folds": folds, "groups": groups, "seed": seed}
    request = Request(l2, tol, max_iterations, memory_budget, distributed, progress, class_names, options, **held_out)
    with _clear_of_the_callers_modes():
        job = Job(head, features, target, request)
        solution, search = _solve_best_penalty(job) if is_search(l2) else (job.path().solve(job.penalties[0]), None)
        (solution,) = job.finish([solution])
    return FitResult(**vars(solution), search=search)


def fit_path(
    head: Head,
    features: Any,
    target: Any,
    *,
    l2: Sequence[float],
    tol: float = 1e-4,
    max_iterations: int = 1000,
    memory_budget: int | None = None,
    distributed: "bool | ProcessGroup | None" = None,
    progress: Reporter | None = None,
    class_names: Sequence[Any] | None = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    pos_weight: Any = None,
    label_smoothing: float = 0.0,
    ignore_index: int = IGNORE_INDEX,
) -> list[FitResult]:
    """`fit` for each of several penalties, solved from the largest down, each from those before it.

    Args:
        l2: The penalties. The head is left at the last one given.
        head, features, target, and all others: As in `fit`.

    Returns:
        A `FitResult` for each penalty, in the order given, each with its own `weight` and `bias`.

    Example:
        >>> path = mh.fit_path(mh.SoftmaxHead(4, 3), torch.randn(90, 4), torch.arange(90) % 3, l2=[1.0, 0.1, 0.01])
        >>> [result.l2 for result in path]
        [1.0, 0.1, 0.01]
    """
    options = LossOptions(
        sample_weight=sample_weight,
        class_weight=class_weight,
        pos_weight=pos_weight,
        label_smoothing=label_smoothing,
        ignore_index=ignore_index,
    )
    request = Request(l2, tol, max_iterations, memory_budget, distributed, progress, class_names, options, is_path=True)
    with _clear_of_the_callers_modes():
        job = Job(head, features, target, request)
        path = job.path()
        by_penalty = {penalty: path.solve(penalty) for penalty in sorted(set(job.penalties), reverse=True)}
        solutions = job.finish([by_penalty[penalty] for penalty in job.penalties])
    return [FitResult(**vars(solution)) for solution in solutions]


def _solve_best_penalty(job: Job) -> tuple[Solution, Search | None]:
    whole, trials = job.problem.objective, job.trials()
    if not trials.paths:
        message = "no class has a row or group to spare, so nothing was held out to choose l2 or to validate on."
        warn(DataWarning(message), stacklevel=3)
        return job.path().solve(max(job.penalties, default=typical_variance(whole) / whole.rows)), None
    search, near = search_penalty(job.head, whole, trials, job.penalties)
    del trials
    return job.path().solve(near.l2, near), search


@contextmanager
def _clear_of_the_callers_modes() -> Iterator[None]:
    # The solver looks for overflows itself, and then raises the precision or names the cause.
    with np.errstate(all="ignore"), torch.no_grad(), matmul_precision("ieee"), ExitStack() as modes:
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                modes.enter_context(torch.autocast(device, enabled=False))
        yield
