"""A block's loss and its gradient as one kernel, which `torch.compile` makes from the loss's `pointwise`.

Eager operators each read and write the whole block, which on a GPU takes longer than the matrix products do. The
compiled kernel reads the scores, and writes their gradient over them.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from manyheads.errors import cause_of
from manyheads.losses.protocol import Loss, row_totals
from manyheads.losses.shaped import Shaped
from manyheads.losses.tasks import expanded
from manyheads.memory import upcast

# A kernel takes seconds to compile. From so many scores in a step, it saves a millisecond or more in each.
_FEWEST_SCORES = 2**26
_MOST_KERNELS = 64  # one for each loss, type and number of classes, where torch would stop at 8
_CHECKED_ROWS = 16
_ROUNDING_STEPS, _LEAST_TOLERANCE = 4, 1e-4

_failed: set[type] = set()  # the kinds of loss that stay eager
_unchecked: list[Any] = []  # graphs that were compiled and have yet to be checked


def is_worth_compiling(device: torch.device, scores: int) -> bool:
    return device.type == "cuda" and scores >= _FEWEST_SCORES


def compiled_losses_(
    loss: Loss, scores: Tensor, target: Tensor, scale: Tensor | None, start_again: Callable[[], Tensor]
) -> Tensor:
    """The rows' losses. Given a `scale`, the scores are overwritten with their gradient times that.

    `start_again` computes the scores anew, and does the same eagerly. It checks the first block of each new kernel.
    """
    try:
        losses = _run(loss, scores, target, scale)
    except Exception as error:  # a compiler can fail in any way
        _unchecked.clear()
        losses = start_again()  # first, since an error of the loss itself is no fault of the compiler
        _give_up(loss, f"failed ({cause_of(error)})")
        return losses
    if losses is None:  # the user has switched the compiler off
        _failed.add(_kind(loss))
        return start_again()
    if not _unchecked:
        return losses
    _unchecked.clear()
    sample = slice(None, None, max(1, len(scores) // _CHECKED_ROWS))
    gradient, expected = scores[sample].clone(), start_again()
    if not (_agree(losses, expected) and _agree(gradient, scores[sample])):
        _give_up(loss, "gave other numbers than eager mode")
    return expected


def can_compile(loss: Loss, rows: int) -> bool:
    """A single row would get a kernel of its own."""
    return rows > 1 and _kind(loss) not in _failed


def _block_losses_(loss: Loss, scores: Tensor, target: Tensor, scale: Tensor | None) -> Tensor | None:
    def losses_of(logits: Tensor) -> Tensor:
        return row_totals(loss, loss.pointwise(logits, expanded(target)), logits.shape[0])

    if not torch.compiler.is_compiling():
        return None  # run eagerly, what follows would make many copies of the whole block
    if scale is None:
        return losses_of(upcast(scores))
    losses, gradient_of = torch.func.vjp(losses_of, upcast(scores))[:2]
    scores.copy_(gradient_of(scale.view_as(losses))[0])
    return losses


def _run(loss: Loss, scores: Tensor, target: Tensor, scale: Tensor | None) -> Tensor | None:
    # Detached, they are no views, whose bases the compiler would watch too.
    operands = [None if tensor is None else tensor.detach() for tensor in (scores, target, scale)]
    for tensor in operands:
        if tensor is not None:  # one kernel serves any number of rows, and is tuned to its number of classes
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
            torch._dynamo.mark_static(tensor, list(range(1, tensor.ndim)))
    with torch._dynamo.config.patch(recompile_limit=_MOST_KERNELS), torch.no_grad():
        return _compiled()(loss, *operands)


@cache
def _compiled() -> Callable[..., Tensor | None]:
    return torch.compile(_block_losses_, fullgraph=True, backend=_inductor)


def _inductor(graph: Any, inputs: list[Any]) -> Any:
    _unchecked.append(graph)
    return torch._inductor.compile(graph, inputs)


def _agree(found: Tensor, expected: Tensor) -> bool:
    tolerance = max(_LEAST_TOLERANCE, _ROUNDING_STEPS * torch.finfo(found.dtype).eps)
    size = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected.to(found.dtype), rtol=tolerance, atol=_LEAST_TOLERANCE * size, equal_nan=True)


def _kind(loss: Loss) -> type:
    return type(Shaped.of(loss).loss)


def _give_up(loss: Loss, fault: str) -> None:
    _failed.add(_kind(loss))
    message = f"compiling the loss {fault}. It goes on without the compiler, with the same results but more slowly."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
