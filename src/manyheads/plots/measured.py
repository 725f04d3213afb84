"""Drawing what was measured into given axes: confusion, reliability and ROC curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from torch import Tensor

from manyheads.plots.style import (
    BLUE,
    FAINT,
    INK,
    ORANGE,
    PALETTE,
    is_laid_out,
    percent,
    plain_log_ticks,
    shares_axes,
    short,
)

MOST_NAMED_CLASSES, MOST_CONFUSED_CLASSES, MOST_LABELS = 80, 30, 30
_FEWEST_IN_A_BIN = 10
_OUTCOMES = ["Found", "Missed", "False\nalarms", "Rightly\nabsent"]


def confusion_figure(matrix: list[Any], classes: list[str]) -> Figure:
    figure = Figure(figsize=confusion_size(matrix, classes))
    draw_confusion(figure.subplots(), matrix, classes)
    return figure


def confusion_size(matrix: list[Any], classes: list[str]) -> tuple[float, float]:
    """In inches."""
    counts, _, names = _shown_part(matrix, classes)
    margin = 0.008 * _font_size(len(names)) * max(map(len, names))
    if np.ndim(matrix[0]) == 2:
        return 4.2 + margin, 1.2 + 0.3 * len(counts)
    side = min(8.0, 2.2 + 0.32 * len(counts)) + margin
    return side + 0.9, side


def draw_confusion(axes: Axes, matrix: list[Any], classes: list[str]) -> None:
    """Of a matrix (K, K), or of labels' (K, 2, 2). Each cell is shaded by its share of the rows with that truth."""
    counts, shares, names = _shown_part(matrix, classes)
    size, font, is_of_labels = len(names), _font_size(len(names)), np.ndim(matrix[0]) == 2
    image = axes.imshow(
        shares, "Blues", PowerNorm(0.45, 0, 1), aspect="auto" if is_of_labels else "equal", interpolation="none"
    )
    axes.set_yticks(range(size), names, fontsize=font, parse_math=False)
    if is_of_labels:
        axes.set_xticks(range(len(_OUTCOMES)), _OUTCOMES, fontsize=font)
        axes.axvline(1.5, color="white", linewidth=4)
    else:
        tilt: Any = {"rotation": 45 if size <= 20 else 90, "ha": "right", "rotation_mode": "anchor"}
        tilt = {} if max(map(len, names)) <= 3 and size <= 20 else tilt
        axes.set_xticks(
            range(size), names, fontsize=font, va="center" if size > 20 else "top", parse_math=False, **tilt
        )
        axes.set(xlabel="Predicted class", ylabel="True class")
    axes.tick_params(length=0)
    axes.spines[:].set(visible=True, color=FAINT)
    for row, column in zip(*counts.nonzero(), strict=True) if size <= MOST_CONFUSED_CLASSES else ():
        count, colour = counts[row, column], "white" if shares[row, column] > 0.35 else INK
        text = f"{count:.0f}" if count == round(count) or count >= 100 else f"{count:.3g}"
        axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=font - 0.5)
    bar: Any = axes.figure.colorbar(image, ax=axes, shrink=0.6, format=percent(), ticks=[0, 0.05, 0.25, 0.5, 1])
    bar.set_label("Share of the rows with, or without" if is_of_labels else "Share of the true class")
    bar.outline.set(visible=False)


def draw_reliability(axes: Axes, curves: dict[str, dict[str, Any]]) -> None:
    """Each curve is the figures of some rows, by its name. The rows in each bin are shown in a strip below."""
    shares_axes(axes, "", "How often it came true")
    axes.plot([0, 1], [0, 1], color=FAINT, zorder=0)
    below = is_laid_out(axes)
    counts = axes.inset_axes((0, -0.29, 1, 0.24) if below else (0.62, 0.14, 0.34, 0.18), sharex=axes if below else None)
    for place, ((name, figures), colour) in enumerate(zip(curves.items(), [ORANGE, BLUE][-len(curves) :], strict=True)):
        bins = {key: np.array(values) for key, values in figures["reliability"].items()}
        points, solid = np.stack([bins["confidence"], bins["frequency"]]), bins["count"] >= _FEWEST_IN_A_BIN
        # An unclipped line with no points would otherwise squeeze the layout.
        dots: Any = {"color": colour, "markersize": 4, "clip_on": False, "in_layout": False}
        axes.plot(*points[:, solid], "o-", label=f"{name}: error {figures['calibration_error']:.1%}", **dots)
        axes.plot(*points[:, ~solid], "o", markerfacecolor="white", **dots)
        width = 0.08 / len(curves)
        starts = (bins["confidence"] * 10).clip(0, 9).astype(int) / 10 + 0.01 + place * width
        counts.bar(starts, bins["count"], width, align="edge", color=colour)
    axes.legend(loc="upper left")
    axes.tick_params(labelbottom=not below)
    (counts if below else axes).set_xlabel("Probability given")
    counts.xaxis.set_major_formatter(percent())
    counts.set(xlim=(0, 1), ylabel="Count", yscale="log", ylim=(0.5, None))
    plain_log_ticks(counts.yaxis, "{:,.0f}")


def draw_roc(axes: Axes, curves: Sequence[tuple[str, Tensor, float]]) -> None:
    """Each is a name, the false and true positive rates (2, n), and the area under those."""
    shares_axes(axes, "False positive rate", "Recall")
    axes.plot([0, 1], [0, 1], color=FAINT, zorder=0)
    lines = [
        axes.plot(*curve.numpy(), color=colour, clip_on=False, label=f"{short(name, 18)}: AUC {area:.3f}")[0]
        for (name, curve, area), colour in zip(curves, PALETTE, strict=False)
    ]
    axes.legend(lines, [str(line.get_label()) for line in lines], loc="lower right")


def _shown_part(matrix: list[Any], classes: list[str]) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The counts, their shares and the rows' names: of many labels the commonest, of many classes the most confused."""
    counts = np.array(matrix)
    shares = counts / counts.sum(-1, keepdims=True).clip(1e-30)
    kept = list(range(len(counts)))
    if counts.ndim == 3:
        kept = sorted(np.argsort(-counts[:, 1].sum(1), kind="stable")[:MOST_LABELS].tolist())
        counts, shares = (table[kept].reshape(-1, 4)[:, ::-1] for table in (counts, shares))
    elif len(counts) > MOST_NAMED_CLASSES:
        errors = counts * (1 - np.eye(len(counts), dtype=int))
        pairs = np.column_stack(np.unravel_index(np.argsort(-errors, None, kind="stable")[:900], errors.shape))
        kept = sorted(list(dict.fromkeys(pairs.ravel().tolist()))[:MOST_CONFUSED_CLASSES])
        counts, shares = counts[np.ix_(kept, kept)], shares[np.ix_(kept, kept)]
    return counts, shares, [short(classes[index]) for index in kept]


def _font_size(names: int) -> float:
    return 9 if names <= 20 else 7.5 if names <= 40 else 6
