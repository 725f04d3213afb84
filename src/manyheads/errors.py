"""The one error and the two warnings that manyheads raises on purpose."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

_COLLECTED: ContextVar[list[Warning] | None] = ContextVar("collected", default=None)


class InputError(ValueError):
    """Input that the user can mend. The message gives the offending value and the remedy.

    Examples:
        >>> mh.SoftmaxHead(16, 5).predict_top_k(torch.randn(16), 9)
        Traceback (most recent call last):
        manyheads.errors.InputError: k is 9; give a number from 1 to 5.
    """


class DataWarning(UserWarning):
    """The data is usable, but holds something that its owner should know of, such as a class with no rows.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=mh.DataWarning):
        ...     result = mh.fit(mh.SoftmaxHead(4, 3), torch.randn(20, 4), torch.arange(20) % 2)
    """


class ConvergenceWarning(UserWarning):
    """An exact fit ended short of the optimum.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=mh.ConvergenceWarning):
        ...     result = mh.fit(mh.SoftmaxHead(4, 2), torch.randn(20, 4), torch.arange(20) % 2)
    """


def warn(warning: Warning, stacklevel: int = 1) -> None:
    """Raise it as a warning or, inside `collected_warnings`, add it to those."""
    if (collected := _COLLECTED.get()) is None:
        warnings.warn(warning, stacklevel=stacklevel + 1)
    elif warning.args not in (one.args for one in collected):
        collected.append(warning)


@contextmanager
def collected_warnings() -> Iterator[list[Warning]]:
    """Our own, each once. `warnings.catch_warnings` would also take those of other libraries and other threads."""
    collected: list[Warning] = []
    token = _COLLECTED.set(collected)
    try:
        yield collected
    finally:
        _COLLECTED.reset(token)


@contextmanager
def ignoring(message: str = ".*", category: type[Warning] = Warning) -> Iterator[None]:
    """Another library's warning. Only this filter is taken back, so threads cannot restore each other's."""
    warnings.filterwarnings("ignore", message, category)
    own = warnings.filters[0]
    try:
        yield
    finally:
        with suppress(ValueError):
            warnings.filters.remove(own)  # type: ignore[attr-defined]


def cause_of(error: BaseException) -> str:
    """Another library's message as one short line, to stand inside a sentence of ours."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def listed(items: Sequence[object], most: int = 8) -> str:
    """Name the first few items in a message, and count the others."""
    named = ", ".join(repr(item) for item in items[:most])
    return named if len(items) <= most else f"{named} and {len(items) - most:,} more"
