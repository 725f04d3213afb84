"""The plots that only a report has: of the course of the fit, of all thresholds, and of weights as images."""

import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import image
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from manyheads.plots.drawing import draw_roc
from manyheads.plots.style import BLUE, FAINT, MUTED, ORANGE, data_url, plain_log_ticks, shares_axes, short

_SIZE = (4.4, 3.9)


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


def precision_recall_figure(curves: dict[int, Tensor], labels: list[str], per_class: Any, cuts: list[float]) -> Figure:
    figure, panels = panels_figure(len(curves), 1.55 if len(curves) > 4 else 2.3)
    for axes, (label, curve) in zip(panels, curves.items(), strict=True):
        axes.plot(*curve.numpy(), color=BLUE, linewidth=1.2, clip_on=False)
        axes.plot(per_class["recall"][label], per_class["precision"][label], "o", color=ORANGE, clip_on=False)
        axes.set_title(f"{short(labels[label], 16)}\nthreshold {cuts[label]:.2f}", fontsize=8.5)
        axes.set(xlim=(0, 1), ylim=(0, 1), xticks=[0, 1], yticks=[0, 1])
    figure.supxlabel("Recall", fontsize=9)
    figure.supylabel("Precision", fontsize=9)
    return figure


def roc_figure(curve: Tensor, measured: dict[str, Any], positive: int, name: str) -> Figure:
    figure = Figure(figsize=_SIZE)
    draw_roc(axes := figure.subplots(), [(name, curve, measured["roc_auc"])])
    negatives = np.delete(measured["confusion_matrix"], positive, 0) if "confusion_matrix" in measured else None
    if negatives is not None:
        _mark(axes, negatives[:, positive].sum() / negatives.sum(), measured["recall"], "The model's threshold")
    lines = axes.lines[1:]
    axes.legend(lines, [str(line.get_label()) for line in lines], loc="lower right")
    return figure


def positive_class_figure(curve: Tensor, measured: dict[str, Any], positive: int) -> Figure:
    figure, axes = _shares_figure("Recall", "Precision")
    support = measured["per_class"]["support"]
    axes.axhline(support[positive] / sum(support), color=FAINT, zorder=0)
    axes.plot(*curve.numpy(), color=BLUE, clip_on=False, label=f"Average precision {measured['average_precision']:.3f}")
    if measured["precision"]:
        _mark(axes, measured["recall"], measured["precision"], "The model's threshold")
    axes.legend(loc="lower left")
    return figure


def answered_figure(curve: Tensor, measured: dict[str, Any]) -> Figure:
    figure, axes = _shares_figure("Share of the rows that is answered", "Accuracy of the answers")
    axes.plot(*curve.numpy(), color=BLUE, clip_on=False)
    # The first few answers can all be wrong by chance, and must not set the scale.
    lowest = float(curve[1, curve[0] >= 0.02].min())
    axes.set_ylim(max(0, min(0.95, lowest - 0.15 * (1 - lowest))), 1)
    axes.lines[0].set_clip_on(bool(curve[1].min() < lowest))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if "answered_accuracy" in measured:
        _mark(axes, measured["answered"], measured["answered_accuracy"], "The model's threshold")
        axes.legend(loc="lower left")
    return figure


def _shares_figure(x_label: str, y_label: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=_SIZE)
    return figure, shares_axes(figure.subplots(), x_label, y_label)


def _mark(axes: Any, x: float, y: float, label: str) -> None:
    axes.plot(x, y, "o", color=ORANGE, markersize=7, clip_on=False, label=label)


def weights_figure(prototypes: Tensor, shape: list[int], classes: list[str]) -> Figure:
    columns = min(len(classes), 10)
    rows = math.ceil(len(classes) / columns)
    figure = Figure(figsize=(min(9.0, 1.6 * columns), (min(9.0, 1.6 * columns) / columns + 0.3) * rows))
    reach = float(prototypes.abs().quantile(0.995))
    for place, (weights, name) in enumerate(zip(prototypes.cpu(), classes, strict=True)):
        axes = figure.add_subplot(rows, columns, place + 1, title=short(name, 14))
        axes.imshow(weights.view(shape).numpy(), cmap="RdBu", vmin=-reach, vmax=reach, interpolation="none")
        axes.set_axis_off()
    return figure


def picture_url(pixels: Tensor, shape: list[int]) -> str:
    image.imsave(content := io.BytesIO(), pixels.view(shape).numpy(), cmap="gray_r", vmin=0, vmax=1, format="png")
    return data_url(content.getvalue())


def photo_url(photo: Any) -> str:
    photo.save(content := io.BytesIO(), "png")
    return data_url(content.getvalue())
