"""The loss of any module's scores in bounded memory: a block of rows at a time, each computed again in backward.

`recomputed_loss` equals `task.row_losses(module(features))`, and has the same derivatives in everything that they
depend on.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from manyheads._utils.matrix import Rows, at_least_float32, take_rows, upcast
from manyheads.errors import InputError
from manyheads.losses.tasks import Task


class RngState:
    """The state of the random generators now."""

    def __init__(self, device: torch.device) -> None:
        backend: Any = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
        self._device, self._backend = device, backend if backend and backend.is_available() else None
        self._states = self._current()

    @contextmanager
    def repeated(self) -> Iterator[None]:
        """Inside, the random generators start where they stood. Afterwards they go on as if nothing had been drawn."""
        before = self._current()
        self._set(*self._states)
        try:
            yield
        finally:
            self._set(*before)

    def _current(self) -> tuple[Tensor, Tensor | None]:
        return torch.get_rng_state(), self._backend.get_rng_state(self._device) if self._backend else None

    def _set(self, of_cpu: Tensor, of_device: Tensor | None) -> None:
        torch.set_rng_state(of_cpu)
        if self._backend:
            self._backend.set_rng_state(of_device, self._device)


class Replay:
    """Holds what the module's output depends on now: its tensors, autocast, and the state of the random generators.

    Each call starts from the buffers as they are now, and leaves the module's own untouched.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module, self._device, self.rng_state = module, device, RngState(device)
        self.parameters: dict[str, Tensor] = dict(module.named_parameters())
        self._buffers = {name: buffer.detach().clone() for name, buffer in module.named_buffers()}
        self._autocast = (torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type))

    def __call__(self, features: Tensor, parameters: Sequence[Tensor] | None = None) -> Tensor:
        """`parameters` stand in for the module's, in their order."""
        tensors = self.parameters if parameters is None else dict(zip(self.parameters, parameters, strict=True))
        buffers = {name: buffer.clone() for name, buffer in self._buffers.items()}
        with torch.autocast(self._device.type, *self._autocast, cache_enabled=False):
            return torch.func.functional_call(self._module, tensors | buffers, features)


def recomputed_loss(module: nn.Module, features: Tensor, task: Task, block_rows: int) -> Tensor:
    """The weighted loss of each row of `features` (N, D)."""
    # With no row that counts, the first still ties the result to the graph. A weight's own gradient needs every row.
    rows = task.counted_rows(block_rows, gather_below=0 if task.weight.requires_grad else 1) or [slice(0, 1)]
    blocks = _Blocks(Replay(module, features.device), task, rows)
    parameters = list(blocks.replay.parameters.values())
    if blocks.need_other_gradients(features):
        # Only autograd can find tensors that a hook or a loss took from elsewhere. It is the second choice, because
        # its nodes between the blocks fragment the heap, and it sums half-precision gradients as they are.
        losses = blocks.laid_out(
            checkpoint(blocks.losses, take_rows(features, own), parameters, index, use_reentrant=False)
            for index, own in enumerate(rows)
        )
    else:
        losses = _RecomputedLosses.apply(blocks, features, *parameters)
    # The one real call. It moves the state of spectral_norm on, and leaves a pruned weight attached to its graph.
    module(take_rows(features, slice(0, 1)))
    return losses


class _Blocks:
    """The loss of each block. A block that is scored a second time must get the same scores."""

    def __init__(self, replay: Replay, task: Task, rows: list[Rows]) -> None:
        self.replay, self.rows, self._task = replay, rows, task
        self._norms = torch.empty(len(task), device=task.weight.device)
        self._scored: set[int] = set()
        self._versions = task.versions()

    def need_other_gradients(self, features: Tensor) -> bool:
        """Whether the loss depends on a tensor that needs a gradient, beside the features and the parameters."""
        if not torch.is_grad_enabled():
            return False
        first, parameters = slice(0, 1), [parameter.detach() for parameter in self.replay.parameters.values()]
        with self.replay.rng_state.repeated():
            scores = self.replay(take_rows(features.detach(), first), parameters)
            return self._task.row_losses(scores, first).requires_grad

    def losses(self, features: Tensor, parameters: Sequence[Tensor], index: int) -> Tensor:
        self._task.check_unchanged(self._versions)
        scores, rows = self.replay(features, parameters), self.rows[index]
        norms = upcast(scores.detach()).norm(dim=-1).float()
        tolerance = 8 * max(torch.finfo(scores.dtype).eps, torch.finfo(norms.dtype).eps)
        if index not in self._scored:
            self._scored.add(index)
            self._norms[rows] = norms
        elif not torch.allclose(norms, self._norms[rows], rtol=tolerance, atol=0, equal_nan=True):
            raise InputError(
                "the head gave other scores in backward than in head.loss, where this batch was too large to keep "
                "them. Leave its hooks, adapters and mode as they are until backward, or raise memory_budget."
            )
        return self._task.row_losses(scores, rows)

    def laid_out(self, parts: Iterable[Tensor]) -> Tensor:
        """The losses of all rows, from those of each block."""
        for index, part in enumerate(parts):
            if index == 0:
                losses = part.new_zeros(len(self._task), *part.shape[1:])
            losses[self.rows[index]] = part
        return losses


class _RecomputedLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blocks: _Blocks, features: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(features, *parameters)
        ctx.blocks = blocks
        return blocks.laid_out(
            blocks.losses(take_rows(features.detach(), rows), parameters, index)
            for index, rows in enumerate(blocks.rows)
        )

    @staticmethod
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        blocks, needs, create_graph = ctx.blocks, ctx.needs_input_grad[1:], torch.is_grad_enabled()
        features, *parameters = ctx.saved_tensors
        totals = [
            torch.zeros(tensor.shape, dtype=at_least_float32(tensor.dtype), device=tensor.device) if needed else None
            for tensor, needed in zip((features, *parameters), needs, strict=True)
        ]
        with torch.enable_grad(), blocks.replay.rng_state.repeated():
            for index, rows in enumerate(blocks.rows):
                # The views are new nodes, so a weight that the features also depend on is not counted twice.
                block, *views = (
                    tensor.view_as(tensor) if needed else tensor
                    for tensor, needed in zip((take_rows(features, rows), *parameters), needs, strict=True)
                )
                found = torch.autograd.grad(
                    blocks.losses(block, views, index),
                    [view for view, needed in zip((block, *views), needs, strict=True) if needed],
                    factors[rows],
                    create_graph=create_graph,
                    allow_unused=True,
                )
                _add_gradients(totals, found, rows)
        return None, *totals


def _add_gradients(totals: list[Tensor | None], found: Sequence[Tensor | None], rows: Rows) -> None:
    """The first total is that of the features, of which a block has only its own rows."""
    places = [(total, rows if index == 0 else ...) for index, total in enumerate(totals) if total is not None]
    for (total, place), gradient in zip(places, found, strict=True):
        if gradient is not None:
            total[place] += gradient
