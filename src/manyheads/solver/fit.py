"""`fit` and `fit_path`: bring a head to the optimum of its objective."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from manyheads._utils.devices import matmul_precision
from manyheads._utils.matrix import as_dense
from manyheads.errors import ConvergenceWarning, DataWarning, InputError, listed, warn
from manyheads.heads import Head
from manyheads.heads.fitted import PINNED_SCORE, is_unfittable
from manyheads.losses.targets import IGNORE_INDEX
from manyheads.solver.objective import training_priors
from manyheads.solver.path import RegularizationPath, Reporter, Solution
from manyheads.solver.problem import Parameters
from manyheads.solver.request import Request, is_auto, is_list
from manyheads.solver.search import Search, Trial, choose_penalty, usual_penalty
from manyheads.solver.stopping import Goal

if TYPE_CHECKING:  # not every build of torch has it
    from torch.distributed import ProcessGroup

_PINS_SHARE = 0.1  # of the tolerance
_LARGEST_ROUNDING = 0.1  # of a logit, by the head's type


@dataclass(frozen=True)
class FitResult(Solution):
    """What `fit` found.

    Attributes:
        weight: (M, D), in the precision of the fit.
        bias: (M,), which is 0 for a head that has none.
        l2: As given or as chosen.
        l1: Likewise.
        objective: Its value at this solution.
        converged: Whether that is within `tol` of the optimum.
        status: "converged", "separable", "stalled" or "out of iterations".
        gap: The estimated distance to the optimum, relative to the objective.
        iterations: The steps that were taken.
        passes: Over the rows.
        search: If rows were held out: the `penalties` that were tried, their `log_losses`, and the `held_out` scores.

    Examples:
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
    l1: float | Sequence[float] | Literal["auto"] = 0.0,
    validation: tuple[Any, ...] | None = None,
    folds: Any = None,
    groups: Any = None,
    seed: int = 0,
    tol: float = 1e-4,
    max_iterations: int = 1000,
    warm_start: bool = False,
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
    """Set the head's weights to the minimum of: mean row loss + l2/2 × Σ weight² + l1 × Σ |weight|.

    The head's temperature, priors, thresholds and conformal cut-off are dropped. If the fit raises, the head is as
    it was. A head whose scores are not just its weight and bias, as with a hook or an adapter, is refused.

    Args:
        head: It is changed in place, and the work is done on its device.
        features: (..., D): a tensor, an array, a memory map or a sparse matrix, of any real type, on any device.
        target: As in `head.loss`.
        l2, l1: Each is a number, a list to choose from, or "auto". The choice is the largest penalty whose held-out log
            loss is within noise of the least. While l1 is chosen, an l2 of "auto" is 0. Two lists are taken in pairs.
        validation: (features, target) to choose by, perhaps followed by sample_weight and groups. Never fitted on.
        folds: Otherwise, the number of folds, or (...): each row's fold, negative for a row that is never held out.
        groups, seed: How held-out rows are drawn. Rows with the same entry in `groups` stay together.
        tol: The gap to the optimal objective, relative to it, at which to stop.
        max_iterations: For each penalty.
        warm_start: Whether a fit under a given penalty starts from the head's present weights.
        memory_budget: Bytes of working memory. By default 1 GiB on a CPU and 8 GiB on a GPU.
        distributed: Needed where torch.distributed has several ranks. With True, or a process group, each rank
            passes its share of the rows and all get the same head. False keeps the fit to this process.
        progress: Called with a `Progress` after each iteration. By default a long fit writes a line now and then.
        class_names: What warnings call the classes.
        sample_weight, class_weight, pos_weight, label_smoothing, ignore_index: As in `head.loss`.

    Returns:
        A `FitResult`. Anything but `converged` also raises a `ConvergenceWarning`.

    Examples:
        >>> target = torch.arange(300) % 3
        >>> features = torch.randn(300, 8) + 3 * torch.eye(8)[target]
        >>> mh.fit(mh.SoftmaxHead(8, 3), features, target).converged
        True
    """
    request = Request(**locals())
    with _without_grad_or_autocast():
        trial = choose_penalty(request) if request.holds_rows_out else None
        if trial:
            solution = _path(request).solve(trial.penalty, trial.solutions[0])
        else:
            solution = _path(request).solve(usual_penalty(request), _warm_start(request))
        (solution,) = _finish(request, [solution])
    return FitResult(**vars(solution), search=trial.search if trial else None)


def fit_path(
    head: Head,
    features: Any,
    target: Any,
    *,
    l2: float | Sequence[float] = 0.0,
    l1: float | Sequence[float] = 0.0,
    tol: float = 1e-4,
    max_iterations: int = 1000,
    warm_start: bool = False,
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
        l2, l1: The penalties: a list for either, or for both in pairs. The head is left at the last one given.
        head, features, target, and all others: As in `fit`.

    Returns:
        A `FitResult` for each penalty, in the order given, each with its own `weight` and `bias`.

    Examples:
        >>> path = mh.fit_path(mh.SoftmaxHead(4, 3), torch.randn(90, 4), torch.arange(90) % 3, l2=[1.0, 0.1, 0.01])
        >>> [result.l2 for result in path]
        [1.0, 0.1, 0.01]
    """
    request = Request(**locals())
    if is_auto(l2) or is_auto(l1) or not (is_list(l2) or is_list(l1)):
        raise InputError(f"l2 is {l2!r} and l1 {l1!r}; fit_path takes a list of penalties, such as [1e-2, 1e-3, 1e-4].")
    with _without_grad_or_autocast():
        path, (first, *others) = _path(request), sorted(set(request.penalties), reverse=True)
        solved = {first: path.solve(first, _warm_start(request))} | {penalty: path.solve(penalty) for penalty in others}
        solutions = _finish(request, [solved[penalty] for penalty in request.penalties])
    return [FitResult(**vars(solution)) for solution in solutions]


def cross_validate(
    head: Head, features: Any, target: Any, near: Sequence[Parameters] = (), **options: Any
) -> Trial | None:
    """The choice of the penalty as `fit` makes it, with no refit and no change to the head. None if no row can be
    held out. Each fold's first fit starts from its entry of `near`. The options are those of `fit`."""
    with _without_grad_or_autocast():
        return choose_penalty(Request(head, features, target, **options), near)


def _path(request: Request) -> RegularizationPath:
    return RegularizationPath(request.problem, Goal(request.tol, request.max_iterations), request.report)


def _warm_start(request: Request) -> Parameters | None:
    if not request.warm_start:
        return None
    head, device = request.head, request.rows.task.weight.device
    bias = head.weight.new_zeros(head.out_features) if head.bias is None else head.bias
    start = [part.detach().to(device).double().nan_to_num(0, 0, 0) for part in (head.weight, bias)]
    request.ranks.sum(*start)  # all must start at one point
    return Parameters(*(part / request.ranks.count for part in start))


def _finish(request: Request, solutions: list[Solution]) -> list[Solution]:
    """Warn of whatever is amiss, and then, since a warning can be an error, put the last solution into the head."""
    head, priors = request.head, training_priors(request.rows.task, request.ranks)
    _check_rounding(request, solutions[-1])
    if PINNED_SCORE in solutions[-1].bias.abs().tolist():
        names = range(head.num_classes) if request.class_names is None else request.class_names
        named = listed([names[index] for index in is_unfittable(priors, head.multilabel).nonzero()[:, 0].tolist()])
        what = "labels always 0 or always 1" if head.multilabel else "classes without rows"
        solutions = [_with_trainable_pins(solution, request.tol) for solution in solutions]
        message = f"{what} in training: {named}. Their scores are pinned; the others are fitted as usual."
        warn(DataWarning(message), stacklevel=3)
    for solution in solutions:
        if not solution.converged:
            warn(ConvergenceWarning(_shortfall(solution, request.tol)), stacklevel=3)
    head.weight.copy_(solutions[-1].weight.to(head.weight.dtype))
    if head.bias is not None:
        head.bias.copy_(solutions[-1].bias.to(head.bias.dtype))
    head.forget_fitted()
    head.record_fitted(priors=priors)
    return solutions


def _check_rounding(request: Request, solution: Solution) -> None:
    """A column far from 0, such as one of timestamps, has terms that cancel against the bias, and a weight may leave
    the range of a half-precision type. A row with an outlier has large terms too, so the least of two rows counts."""
    weight, dtype = solution.weight, request.head.weight.dtype
    rows = as_dense(request.rows.features.take(slice(2))).to(weight)
    errors = torch.maximum(
        weight.abs() * (torch.finfo(dtype).eps / 2), (weight.to(dtype).to(weight.dtype) - weight).abs_()
    )
    sizes = (rows.square() @ errors.square().T).nan_to_num_(math.inf).amax(1).tolist()
    if request.ranks.total(min(sizes, default=0) ** 0.5 > _LARGEST_ROUNDING):
        column = max(request.ranks.gather((rows.abs() * errors.amax(0)).argmax(1).tolist()))[0]
        raise InputError(
            f"column {column} lies so far from 0, or has such a scale, that a head in {dtype} cannot hold its weight. "
            "Standardise it, or make the head with dtype=torch.float64."
        )


def _with_trainable_pins(solution: Solution, tol: float) -> Solution:
    """The solver's pins are too far out for gradient steps ever to bring back. A bias of ∓b adds at most exp(−b) to
    the objective, so each is drawn in until they add a small share of the tolerance."""
    is_pinned = solution.bias.abs() == PINNED_SCORE
    allowed = _PINS_SHARE * tol * solution.objective / max(1, int(is_pinned.sum()))
    size = -math.log(max(allowed, torch.finfo(torch.float32).tiny))
    return replace(solution, bias=torch.where(is_pinned, max(1.0, size) * solution.bias.sign(), solution.bias))


def _shortfall(solution: Solution, tol: float) -> str:
    if solution.status == "separable":
        return "the rows are separable, so with l2=0 there is no finite optimum. Give l2 a positive value."
    limit = "max_iterations" if solution.status == "out of iterations" else "tol"
    return (
        f"the fit with {solution.penalty} did not converge: {solution.status} after {solution.iterations} iterations, "
        f"at an estimated gap of {solution.gap:.1e} where {tol:g} was asked. Raise {limit} or l2."
    )


@contextmanager
def _without_grad_or_autocast() -> Iterator[None]:
    # The solver looks for overflows itself, and then raises the precision or names the cause.
    with np.errstate(all="ignore"), torch.no_grad(), matmul_precision("ieee"), ExitStack() as modes:
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                modes.enter_context(torch.autocast(device, enabled=False))
        yield
