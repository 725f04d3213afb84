"""The encoders of a run: the one that was asked for, and that of images by default."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from manyheads._utils.keys import spelled
from manyheads._utils.progress import Reporter
from manyheads.errors import InputError
from manyheads.model import Model
from manyheads.preprocessing.inference import Reading

IMAGE_ENCODER = "facebook/dinov2-small"


class Encoders(ExitStack):
    """Each is opened when a column first needs it, and is cached until this context ends."""

    def __init__(self, name: str | None, device: torch.device, report: Reporter) -> None:
        super().__init__()
        self._device, self._report = device, report
        self._opened: dict[str, Any] = {}
        self._asked_for = None if name is None else self._open(name)

    def for_kind(self, kind: str) -> Any:
        """Of "text" or "image". Text has none unless one was asked for."""
        if kind == "image" and kind not in self._opened:
            self._open(IMAGE_ENCODER)
        return self._opened.get(kind)

    def check_used(self, used: dict[str, Any], readings: dict[str, Reading]) -> None:
        if (encoder := self._asked_for) is None or encoder.kind in used:
            return
        lost = [name for name, reading in readings.items() if reading is Reading.LOST_IMAGES]
        cause = f" Column {lost[0]!r} holds names of images that are not found from the table's folder." if lost else ""
        remedy = f"Name one with {spelled('data.text')}" if encoder.kind == "text" else "Give class folders, or paths"
        raise InputError(f"the encoder {encoder.name} reads {encoder.kind}s, and no column holds any.{cause} {remedy}.")

    def _open(self, name: str) -> Any:
        from manyheads.encoders.kinds import open_encoder

        self._report(f"Opening {name}")
        encoder = open_encoder(name)
        self._opened[encoder.kind] = encoder.to(self._device)
        self.enter_context(encoder.at_work(self._report, is_cached=True))
        return encoder


@contextmanager
def reporting(model: Model, report: Reporter) -> Iterator[None]:
    """Let the model's encoders tell of their progress. New rows are not cached."""
    with ExitStack() as stack:
        for encoder in model.encoders.values():
            stack.enter_context(encoder.at_work(report, is_cached=False))
        yield
