"""Drawing what one column adds to a prediction."""

from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes

from manyheads.model.explanation import Effect
from manyheads.plots.style import BLUE, FAINT, ORANGE, PALETTE, plain_log_ticks, short

EFFECT_SIZE = (4.4, 3.2)
_MOST_CLASSES, _MOST_BARS = 5, 12
_LOG_RANGE = 50  # of a skewed column, above which it gets a logarithmic axis


def explained_names(model: Any) -> list[str]:
    return list(map(str, model.classes if model.positive is None else [model.positive]))


def draw_effect(axes: Axes, column: str, effect: Effect, classes: list[str]) -> None:
    """Of many classes, those that the column moves most."""
    shown = np.sort(np.argsort(-np.ptp(effect.shares, axis=0), kind="stable")[:_MOST_CLASSES])
    label = f"Change in the log-odds of {short(classes[0], 18)}" if len(classes) == 1 else "Change in the logit"
    if effect.frequency is None:
        marks = _draw_curves(axes, effect, shown)
        axes.set(xlabel=short(column, 50), ylabel=label)
    else:
        marks = _draw_bars(axes, effect, effect.frequency, shown)
        axes.set(xlabel=label, ylabel=short(column, 36))
    if len(classes) > 1:
        axes.legend(marks, [short(classes[index], 16) for index in shown], fontsize=8, frameon=True, edgecolor="none")


def _draw_curves(axes: Axes, effect: Effect, shown: np.ndarray) -> list[Any]:
    values = effect.values
    if effect.kind == "date":
        values = (values * 86_400).astype("datetime64[s]")
        axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(maxticks=7))
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    elif effect.is_skewed and 0 < values[0] < values[-1] / _LOG_RANGE:
        axes.set_xscale("log")
        plain_log_ticks(axes.xaxis, "{:,g}")
    lines = [axes.plot(values, effect.shares[:, index], color=PALETTE[place])[0] for place, index in enumerate(shown)]
    axes.axhline(0, color=FAINT, zorder=0)
    return lines


def _draw_bars(axes: Axes, effect: Effect, frequency: np.ndarray, shown: np.ndarray) -> list[Any]:
    shares = effect.shares[:, shown]
    weight = np.abs(shares).max(1) * frequency**0.5 if effect.kind == "words" else frequency
    rows = np.argsort(-weight, kind="stable")[:_MOST_BARS]
    rows, height, bars = rows[shares[rows, 0].argsort()], 0.8 / len(shown), []
    for place, own in enumerate(shares[rows].T):
        colour = PALETTE[place] if len(shown) > 1 else np.where(own > 0, BLUE, ORANGE)
        bars.append(axes.barh(np.arange(len(rows)) + 0.4 - (place + 0.5) * height, own, height, color=colour))
    axes.set_yticks(range(len(rows)), [short(effect.values[row], 22) for row in rows], parse_math=False)
    axes.axvline(0, color=FAINT, zorder=0)
    return bars
