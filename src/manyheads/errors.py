"""The one error and the two warnings that manyheads raises on purpose."""

from collections.abc import Sequence


class InputError(ValueError):
    """Input that the user can mend. The message gives the offending value and the remedy.

    Example:
        >>> mh.SoftmaxHead(16, 5).predict_top_k(torch.randn(16), 9)
        Traceback (most recent call last):
        manyheads.errors.InputError: k is 9; give a number from 1 to 5.
    """


class DataWarning(UserWarning):
    """The data is usable, but holds something that its owner should know of, such as a class with no rows.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=mh.DataWarning):
        ...     result = mh.fit(mh.SoftmaxHead(4, 3), torch.randn(20, 4), torch.arange(20) % 2)
    """


class ConvergenceWarning(UserWarning):
    """An exact fit ended short of the optimum.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=mh.ConvergenceWarning):
        ...     result = mh.fit(mh.SoftmaxHead(4, 2), torch.randn(20, 4), torch.arange(20) % 2)
    """


def cause_of(error: BaseException) -> str:
    """Another library's message as one short line, to stand inside a sentence of ours."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def listed(items: Sequence[object], most: int = 8) -> str:
    """Name the first few items in a message, and count the others."""
    named = ", ".join(repr(item) for item in items[:most])
    return named if len(items) <= most else f"{named} and {len(items) - most:,} more"
