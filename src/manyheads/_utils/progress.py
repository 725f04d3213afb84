"""Progress on stderr: on a terminal, one line that keeps changing; in a log, a new line every few seconds."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Reporter = Callable[[object], None]


@contextmanager
def progress(is_on: bool, first: str = "Reading the data", live: bool = True) -> Iterator[Reporter]:
    from rich.console import Console
    from rich.text import Text

    screen = Console(stderr=True)
    if is_on and live and screen.is_terminal:
        with screen.status(first) as status:
            yield lambda message: status.update(Text(str(message)))
    else:
        yield lines(is_on)


def lines(is_on: bool) -> Reporter:
    return Lines() if is_on else _silent


def _silent(message: object) -> None:
    pass


class Lines:
    """Writes a message only every so many `seconds`, so that short work stays silent."""

    def __init__(self, seconds: float = 5, prefix: str = "") -> None:
        self._seconds, self._prefix, self._last = seconds, prefix, time.monotonic()

    def __call__(self, message: object) -> None:
        if time.monotonic() - self._last >= self._seconds:
            self._last = time.monotonic()
            print(f"{self._prefix}{message}", file=sys.stderr, flush=True)
