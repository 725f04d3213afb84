"""Figures of what was measured: confusion, reliability and the course of the fit."""

import math
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from manyheads.plots.style import BLUE, FAINT, INK, MUTED, ORANGE, percent, short
from manyheads.report.console import count

MOST_NAMED_CLASSES, MOST_CONFUSED_CLASSES, MOST_PANELS = 80, 30, 30
_FEWEST_IN_A_BIN = 10


def confusion_figure(matrix: list[list[int]], classes: list[str]) -> Figure:
    """Shaded by each count's share of its true class. Of very many classes, those most often confused are shown."""
    counts = np.array(matrix)
    shares = counts / counts.sum(1, keepdims=True).clip(1e-30)
    if len(classes) > MOST_NAMED_CLASSES:
        errors = counts * (1 - np.eye(len(counts), dtype=int))
        pairs = np.column_stack(np.unravel_index(np.argsort(-errors, None, kind="stable")[:900], errors.shape))
        kept = sorted(list(dict.fromkeys(pairs.ravel()))[:MOST_CONFUSED_CLASSES])
        counts, shares, classes = counts[np.ix_(kept, kept)], shares[np.ix_(kept, kept)], [classes[k] for k in kept]
    size, names = len(classes), [short(name) for name in classes]
    font, longest = 9 if size <= 20 else 7.5 if size <= 40 else 6, max(map(len, names))
    side = min(8.0, 2.2 + 0.32 * size) + 0.008 * font * longest
    figure = Figure(figsize=(side + 0.9, side))
    axes = figure.subplots()
    image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.45, 0, 1), interpolation="none")
    tilt: Any = (
        {}
        if longest <= 3 and size <= 20
        else {"rotation": 45 if size <= 20 else 90, "ha": "right", "rotation_mode": "anchor"}
    )
    axes.set_xticks(range(size), names, fontsize=font, va="center" if size > 20 else "top", **tilt)
    axes.set_yticks(range(size), names, fontsize=font)
    axes.set(xlabel="Predicted class", ylabel="True class")
    axes.tick_params(length=0)
    axes.spines[:].set(visible=True, color=FAINT)
    for row, column in zip(*counts.nonzero(), strict=True) if size <= MOST_CONFUSED_CLASSES else ():
        colour = "white" if shares[row, column] > 0.35 else INK
        axes.text(
            column, row, _in_a_cell(counts[row, column]), ha="center", va="center", color=colour, fontsize=font - 0.5
        )
    bar = figure.colorbar(image, shrink=min(0.7, 3 / side), format=percent(), ticks=[0, 0.05, 0.25, 0.5, 1])
    bar.set_label("Share of the true class")
    bar.outline.set(visible=False)
    return figure


def label_confusion_figure(matrices: list[Any], labels: list[str]) -> Figure:
    chosen = _most_frequent([sum(matrix[1]) for matrix in matrices])
    figure, panels = panels_figure(len(chosen), 1.55)
    for axes, label in zip(panels, chosen, strict=False):
        counts = np.array(matrices[label])
        shares = counts / counts.sum(1, keepdims=True).clip(1e-30)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
        for (row, column), rows in np.ndenumerate(counts):
            axes.text(
                column,
                row,
                _in_a_cell(rows),
                ha="center",
                va="center",
                color="white" if shares[row, column] > 0.55 else INK,
            )
        axes.set(xticks=[0, 1], yticks=[0, 1], xticklabels=["no", "yes"], yticklabels=["no", "yes"])
        axes.set_title(short(labels[label], 16), fontsize=9)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.supxlabel("Predicted", fontsize=9)
    figure.supylabel("True", fontsize=9)
    return figure


def reliability_figure(before: dict[str, Any] | None, after: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(4.4, 4.4))
    axes, counts = figure.subplots(2, sharex=True, height_ratios=[4, 1])
    axes.plot([0, 1], [0, 1], color=FAINT, zorder=0)
    curves = [("Before", before, ORANGE), ("After", after, BLUE)] if before else [("Uncalibrated", after, BLUE)]
    for place, (name, figures, colour) in enumerate(curves):
        bins = {key: np.array(values) for key, values in figures["reliability"].items()}
        label = f"{name}: error {figures['calibration_error']:.1%}"
        points, solid = np.stack([bins["confidence"], bins["frequency"]]), bins["count"] >= _FEWEST_IN_A_BIN
        # An unclipped line with no points would otherwise squeeze the layout.
        dots: Any = {"color": colour, "markersize": 4, "clip_on": False, "in_layout": False}
        axes.plot(*points[:, solid], "o-", label=label, **dots)
        axes.plot(*points[:, ~solid], "o", markerfacecolor="white", **dots)
        width = 0.08 / len(curves)
        counts.bar(
            (bins["confidence"] * 10).clip(0, 9).astype(int) / 10 + 0.01 + place * width,
            bins["count"],
            width,
            align="edge",
            color=colour,
        )
    axes.set(xlim=(0, 1), ylim=(0, 1), ylabel="How often it came true")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1.01), ncols=2, columnspacing=1)
    axes.yaxis.set_major_formatter(percent())
    counts.set(xlabel="Probability given", ylabel="Count", yscale="log", ylim=(0.5, None))
    counts.xaxis.set_major_formatter(percent())
    _plain_log_ticks(counts.yaxis, "{:,.0f}")
    return figure


def path_figure(penalties: list[float], log_losses: list[float], chosen: float) -> Figure:
    figure = Figure(figsize=(4.4, 4.4))
    axes = figure.subplots()
    axes.plot(penalties, log_losses, "o-", color=BLUE, markersize=4)
    least = log_losses[penalties.index(chosen)]
    axes.plot(chosen, least, "o", color=ORANGE, markersize=9, label=f"Chosen: {chosen:.2g}")
    axes.set(xscale="log", xlabel="Penalty l2", ylabel="Validation log loss", ylim=(0, None))
    _plain_log_ticks(axes.xaxis, "{:g}")
    axes.legend(loc="upper left")
    return figure


def learning_figure(history: list[dict[str, float]], kept_epoch: int) -> Figure:
    figure = Figure(figsize=(4.4, 4.4))
    axes = figure.subplots()
    for key, name, colour in (("train_loss", "Training loss", MUTED), ("val_loss", "Validation log loss", BLUE)):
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


def _in_a_cell(rows: Any) -> str:
    return count(rows.item()).replace(",", "")


def _most_frequent(support: list[int]) -> list[int]:
    return sorted(np.argsort(-np.array(support), kind="stable")[:MOST_PANELS].tolist())


def panels_figure(panels: int, side: float) -> tuple[Figure, list[Any]]:
    columns = min(panels, 6)
    rows = math.ceil(panels / columns)
    figure = Figure(figsize=(side * columns + 0.3, (side + 0.1) * rows + 0.3))
    figure.set_layout_engine("constrained", h_pad=0.1, w_pad=0.08)
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(panels)]


def _plain_log_ticks(axis: Any, template: str) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: template.format(value).replace("e-0", "e-")))
    axis.set_minor_formatter(NullFormatter())
