"""Figures of the course of the fit, and the frames of the others."""

import math
from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from manyheads.plots.style import BLUE, MUTED, ORANGE, plain_log_ticks


def figure_of(size: tuple[float, float], draw: Callable[[Axes], Any]) -> Figure:
    figure = Figure(figsize=size)
    draw(figure.subplots())
    return figure


def path_figure(penalties: list[float], log_losses: list[float], name: str, chosen: float) -> Figure:
    figure = Figure(figsize=(4.4, 4.4))
    axes = figure.subplots()
    axes.plot(penalties, log_losses, "o-", color=BLUE, markersize=4)
    least = log_losses[penalties.index(chosen)]
    axes.plot(chosen, least, "o", color=ORANGE, markersize=9, label=f"Chosen: {chosen:.2g}")
    axes.set(xscale="log", xlabel=f"Penalty {name}", ylabel="Validation log loss", ylim=(0, None))
    plain_log_ticks(axes.xaxis, "{:g}")
    axes.legend(loc="upper left")
    return figure


def learning_figure(history: list[dict[str, float]], kept_epoch: int) -> Figure:
    figure = Figure(figsize=(4.4, 4.4))
    axes = figure.subplots()
    for key, name, colour in (("train_loss", "Training", MUTED), ("val_loss", "Validation", BLUE)):
        if points := [(epoch["epoch"], epoch[key]) for epoch in history if key in epoch]:
            axes.plot(
                *zip(*points, strict=True),
                color=colour,
                label=name,
                marker="o" if len(points) < 30 else None,
                markersize=3,
            )
    axes.axvline(kept_epoch, color=ORANGE, linestyle=":", label=f"Kept: epoch {kept_epoch}")
    axes.set(xlabel="Epoch", ylabel="Loss", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.legend()
    return figure


def panels_figure(panels: int, side: float) -> tuple[Figure, list[Any]]:
    columns = min(panels, 6)
    rows = math.ceil(panels / columns)
    figure = Figure(figsize=(side * columns + 0.3, (side + 0.1) * rows + 0.3))
    figure.set_layout_engine("constrained", h_pad=0.1, w_pad=0.08)
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(panels)]
