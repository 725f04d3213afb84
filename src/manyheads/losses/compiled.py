"""A block's loss and its gradient as one kernel, which `torch.compile` makes from the loss's `pointwise`.

Eager operators each read and write the whole block, which on a GPU takes longer than the matrix products do. The
compiled kernel reads the scores and writes their gradient. It writes to new memory: asked to write over the scores,
the compiler would still do that first, and then copy.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from manyheads._utils.matrix import upcast
from manyheads.errors import cause_of
from manyheads.losses.rules import Loss, Shaped, row_totals
from manyheads.losses.tasks import expanded

# A kernel takes seconds to compile. From so many scores in a step, it saves a millisecond or more in each.
_FEWEST_SCORES = 2**26
_MOST_KERNELS = 64  # one for each loss, type and number of classes, where torch would stop at 8
_CHECKED_ROWS = 8
_ROUNDING_STEPS, _LEAST_TOLERANCE = 2, 1e-4

# The rows' losses, and their gradient in the scores. It has no meaning unless there was a scale to multiply it by.
Differentiated = tuple[Tensor, Tensor]
Eager = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # the losses, with the gradient written over the scores

_failed: set[type] = set()  # the kinds of loss that stay eager
_unchecked: list[Any] = []  # the graphs that were compiled for the present block


def is_worth_compiling(device: torch.device, scores: int) -> bool:
    return device.type == "cuda" and scores >= _FEWEST_SCORES


def can_compile(loss: Loss, rows: int) -> bool:
    """A single row would get a kernel of its own."""
    return rows > 1 and _kind(loss) not in _failed


def compiled_losses(
    loss: Loss, scores: Tensor, target: Tensor, scale: Tensor | None, eager: Eager
) -> Differentiated | None:
    """None if the block is left to eager mode. Each new kernel is held to `eager` on some rows of its first block."""
    _unchecked.clear()
    try:
        found = run_kernel(loss, scores, target, scale)
    except Exception as error:  # a compiler can fail in any way
        _eager_sample(scores, target, scale, eager)  # an error of the loss itself is no fault of the compiler
        _give_up(loss, f"failed ({cause_of(error)})")
        return None
    if found is not None and _unchecked:
        sample, (losses, gradient) = _eager_sample(scores, target, scale, eager)
        size = 1.0 if scale is None else float(scale[sample].abs().max())
        if not (_agree(found[0][sample], losses, 1.0) and _agree(found[1][sample], gradient, size)):
            _give_up(loss, "gave other numbers than eager mode")
            return None
    return found


def run_kernel(loss: Loss, scores: Tensor, target: Tensor, scale: Tensor | None) -> Differentiated | None:
    """None if the user has switched the compiler off."""
    # Detached, they are no views, whose bases the compiler would watch too.
    operands: list[Any] = [None if tensor is None else tensor.detach() for tensor in (scores, target, scale)]
    for tensor in operands:
        if tensor is not None:  # one kernel serves any number of rows, and is tuned to its number of classes
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
            torch._dynamo.mark_static(tensor, list(range(1, tensor.ndim)))
    operands[0].requires_grad_(scale is not None)
    # `torch.func.vjp` would do without this setting, but refuses to run under activation checkpointing.
    with torch._dynamo.config.patch(trace_autograd_ops=True, recompile_limit=_MOST_KERNELS), torch.enable_grad():
        found = _compiled()(loss, *operands)
    return found and (found[0], scores if scale is None else found[1])


def _kernel(loss: Loss, scores: Tensor, target: Tensor, scale: Tensor | None) -> tuple[Tensor, ...] | None:
    if not torch.compiler.is_compiling():
        return None  # run eagerly, what follows would make many copies of the whole block
    losses = row_totals(loss, loss.pointwise(upcast(scores), expanded(target)), scores.shape[0])
    if scale is None:
        return (losses.detach(),)
    (gradient,) = torch.autograd.grad(losses, scores, scale.view_as(losses))
    # The stride of the scores keeps each row on a round address.
    laid_out = torch.empty_strided(scores.shape, scores.stride(), dtype=scores.dtype, device=scores.device)
    return losses.detach(), laid_out.copy_(gradient)


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(_kernel, fullgraph=True, backend=_inductor)


def _inductor(graph: Any, inputs: list[Any]) -> Any:
    _unchecked.append(graph)
    return torch._inductor.compile(graph, inputs)


def _eager_sample(scores: Tensor, target: Tensor, scale: Tensor | None, eager: Eager) -> tuple[slice, Differentiated]:
    sample = slice(None, None, max(1, len(scores) // _CHECKED_ROWS))
    gradient = scores[sample].clone()
    return sample, (eager(gradient, target[sample], None if scale is None else scale[sample]), gradient)


def _agree(found: Tensor, expected: Tensor, size: float) -> bool:
    """To within rounding, of each value or of the `size` that is usual for them."""
    tolerance = max(_LEAST_TOLERANCE, _ROUNDING_STEPS * torch.finfo(found.dtype).eps)
    return torch.allclose(found, expected.to(found.dtype), tolerance, _LEAST_TOLERANCE * size, equal_nan=True)


def _kind(loss: Loss) -> type:
    return type(Shaped.of(loss).loss)


def _give_up(loss: Loss, fault: str) -> None:
    _failed.add(_kind(loss))
    message = f"compiling the loss {fault}. It goes on without the compiler, with the same results but more slowly."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
