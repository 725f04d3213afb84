"""The one error and the two warnings that manyheads raises on purpose."""

from collections.abc import Sequence


class InputError(ValueError):
    """Input that the user can mend. The message gives the offending value and the remedy."""


class DataWarning(UserWarning):
    """The data is usable, but holds something that its owner should know of."""


class ConvergenceWarning(UserWarning):
    """An exact fit ended short of the optimum."""


def listed(items: Sequence[object], most: int = 8) -> str:
    """Name the first few items in a message, and count the others."""
    named = ", ".join(repr(item) for item in items[:most])
    return named if len(items) <= most else f"{named} and {len(items) - most:,} more"
