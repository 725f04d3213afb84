"""Figures that run through all thresholds, and mark the model's own."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from manyheads.plots.measured import draw_roc
from manyheads.plots.style import BLUE, FAINT, ORANGE, shares_axes, short
from manyheads.report.figures import panels_figure

_SIZE = (4.4, 3.9)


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
