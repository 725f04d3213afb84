"""Calls of a module that can be repeated later, with the same result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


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
