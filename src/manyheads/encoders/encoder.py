"""What the encoders of texts and of images share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from manyheads._utils.modes import evaluating
from manyheads._utils.products import onednn_linear
from manyheads.encoders.cache import Cache
from manyheads.errors import InputError


class Pretrained(nn.Module, ABC):
    """An item is a text, or an image's path."""

    kind: ClassVar[str]
    fingerprint: str  # of the files that it was opened from

    def __init__(self, network: Any, name: str) -> None:
        super().__init__()
        self.network, self.name = network, name
        self._cache = Cache()
        self._report: Callable[[str], None] | None = None

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """For fine-tuning."""
        with self._quick_layers():
            return self.pooled(batch)

    @abstractmethod
    def batch(self, items: Sequence[Any]) -> dict[str, Any]:
        """What `pooled` reads."""

    @abstractmethod
    def pooled(self, batch: dict[str, Any]) -> Tensor:
        """(n, width)."""

    @abstractmethod
    def encoded(self, items: Sequence[Any]) -> Iterator[tuple[Sequence[int], Tensor]]:
        """The places of some of the items, with their vectors, until all are done."""

    @abstractmethod
    def key(self, item: Any) -> bytes:
        """A hash of its content."""

    @abstractmethod
    def example(self) -> dict[str, Any]:
        """A batch."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def settings(self) -> dict[str, Any]:
        """What `opened` needs beside the saved files."""
        return {"name": self.name}

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def width(self) -> int:
        return self.example_vector().shape[1]

    def example_vector(self) -> Tensor:
        with torch.no_grad(), evaluating(self):
            batch = {
                name: part.to(self.device) if isinstance(part, Tensor) else part
                for name, part in self.example().items()
            }
            return self.pooled(batch)

    def embed(self, items: Sequence[Any]) -> np.ndarray:
        """(n, width), for one or more items. Each different one is encoded once."""
        keys = [self.key(item) for item in items]
        vectors = self._cache.read(list(set(keys)))
        new = {key: item for key, item in zip(keys, items, strict=True) if key not in vectors}
        new_keys, done = list(new), 0
        with torch.inference_mode(), evaluating(self), self._quick_layers():
            for places, encoded in self.encoded(list(new.values())):
                if not encoded.isfinite().all():
                    raise InputError(f"the encoder {self.name} gives NaN or infinity. Use it in float32, or another.")
                own_keys, own = [new_keys[place] for place in places], encoded.float().cpu().numpy()
                self._cache.write(own_keys, own)
                vectors |= zip(own_keys, own, strict=True)
                if self._report:
                    self._report(f"Encoding {self.kind}s: {(done := done + len(places)):,} of {len(new):,}")
        return np.stack([vectors[key] for key in keys])

    @contextmanager
    def at_work(self, report: Callable[[str], None], is_cached: bool) -> Iterator[None]:
        """While their vectors are cached, the weights must be those of its files."""
        self._cache, self._report = Cache.of(self.fingerprint) if is_cached else Cache(), report
        try:
            yield
        finally:
            self._cache, self._report = Cache(), None

    def _quick_layers(self) -> Any:
        return _QuickLinear() if self.device.type == "cpu" else nullcontext()


class _QuickLinear(TorchFunctionMode):
    """A network's linear layers by our own choice of kernel, which on some CPUs is far quicker than torch's."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and not kwargs:
            return onednn_linear(*args)
        return function(*args, **kwargs or {})
