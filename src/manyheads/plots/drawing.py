"""Drawing into given axes: confusion, reliability, ROC curves, decision regions and a column's effect."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, dates
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.transforms import offset_copy
from torch import Tensor

from manyheads.metrics.measure import Plane
from manyheads.model.explanation import Effect
from manyheads.plots.style import (
    BLUE,
    FAINT,
    INK,
    MUTED,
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
REGIONS_SIZE = (5.2, 5.0)
_NOBODY = "#4a545e"
EFFECT_SIZE = (4.4, 3.2)
_MOST_CLASSES, _MOST_BARS, _MOST_DOTS = 5, 12, 12
_LOG_RANGE = 50  # of a skewed column, above which it gets a logarithmic axis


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


def draw_regions(axes: Axes, plane: Plane, classes: list[str]) -> None:
    """Classes that are too many for colours that can be told apart get no legend."""
    is_named = len(classes) <= len(PALETTE)
    many = colormaps["turbo"](np.linspace(0.05, 0.95, len(classes)))[:, :3]
    colours = np.array([to_rgb(colour) for colour in PALETTE[: len(classes)]]) if is_named else many
    extras = (_draw_classes if plane.decided.ndim == 2 else _draw_labels)(axes, plane, colours)
    dots = [Line2D([], [], marker="o", linestyle="", color=tuple(colour)) for colour in colours if is_named]
    names = [short(name, 18) for name in classes if is_named]
    if dots or extras:
        below = offset_copy(axes.transAxes, axes.get_figure(root=True), y=-30, units="points")
        outside = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below, "frameon": False}
        place: Any = outside if is_laid_out(axes) else {"loc": "lower center", "fontsize": "x-small"}
        axes.legend(
            [*dots, *extras.values()], [*names, *extras], ncols=4, columnspacing=1.2, handletextpad=0.5, **place
        )
    across, up = [f"{short(name)} (standardised)" for name in plane.names] if plane.names else ["x₁", "x₂"]
    axes.set(xlabel=across, ylabel=up, xlim=plane.x[[0, -1]], ylim=plane.y[[0, -1]])
    axes.spines[:].set_visible(True)


def _draw_classes(axes: Any, plane: Plane, colours: np.ndarray) -> dict[str, Any]:
    shade, extras = 0.8 + 0.2 * colours[plane.decided], {}
    if plane.positives is not None:
        nobody, shares = plane.positives == 0, plane.shares()
        shade[nobody] = 0.72 * shade[nobody] + 0.28 * np.array(to_rgb(_NOBODY))
        several = axes.contourf(plane.x, plane.y, plane.positives, [1.5, np.inf], colors="none", hatches=["///"])
        several.set(edgecolor=MUTED, hatch_linewidth=0.4, linewidth=0)
        _draw_borders(axes, plane, "--", colours)
        extras = {
            f"no yes ({shares['no_yes']:.0%})": Patch(color=_NOBODY, alpha=0.35, linewidth=0),
            f"several ({shares['several_yes']:.0%})": Patch(
                facecolor="white", edgecolor=MUTED, hatch="////", linewidth=0
            ),
            "own border": Line2D([], [], color=INK, linestyle="--", linewidth=1.2),
        }
    _shade(axes, plane, shade)
    # A point with no class, which is −1, is grey.
    of_points = np.vstack([colours, to_rgb(MUTED)])[[-1] if plane.target is None else plane.target]
    axes.scatter(*plane.points.T, c=of_points, s=16, edgecolors="white", linewidths=0.5, zorder=3)
    return extras


def _draw_labels(axes: Any, plane: Plane, colours: np.ndarray) -> dict[str, Any]:
    """Each label tints its region, and a point wears one ring for each of its labels."""
    _shade(axes, plane, np.where(plane.decided[..., None], 0.8 + 0.2 * colours, 1).prod(2))
    present = np.zeros((len(plane.points), len(colours)), bool) if plane.target is None else plane.target > 0.5
    _draw_borders(axes, plane, "-", colours)
    axes.scatter(*plane.points[~present.any(1)].T, color=MUTED, s=10, marker="x", linewidths=0.7, zorder=3)
    inside = present[:, ::-1].cumsum(1)[:, ::-1]
    for label, colour in enumerate(colours):
        has = present[:, label]
        axes.scatter(*plane.points[has].T, color=colour, s=(1 + 2.6 * inside[has, label]) ** 2, linewidths=0, zorder=3)
    return {} if plane.target is None else {"no label": Line2D([], [], color=MUTED, marker="x", linestyle="")}


def _draw_borders(axes: Any, plane: Plane, style: str, colours: np.ndarray) -> None:
    """A line for each class, where its margin passes through 0."""
    assert plane.margins is not None
    for margin, colour in zip(np.moveaxis(plane.margins, -1, 0), colours, strict=True):
        if margin.min() < 0 < margin.max():
            axes.contour(plane.x, plane.y, margin, [0], colors=[colour], linestyles=style, linewidths=1.3)


def _shade(axes: Any, plane: Plane, shade: np.ndarray) -> None:
    axes.imshow(shade, origin="lower", extent=(*plane.x[[0, -1]], *plane.y[[0, -1]]), aspect="auto", zorder=0)


def explained_names(model: Any) -> list[str]:
    return list(map(str, model.classes if model.positive is None else [model.positive]))


def draw_effect(axes: Axes, column: str, effect: Effect, classes: list[str]) -> None:
    """Of many classes, those that the column moves most."""
    shown = np.sort(np.argsort(-np.ptp(effect.shares, axis=0), kind="stable")[:_MOST_CLASSES])
    label = f"Change in the log-odds of {short(classes[0], 18)}" if len(classes) == 1 else "Change in the logit"
    if effect.frequency is None:
        marks = _draw_curves(axes, effect, shown)
        axes.set(xlabel=short(column, 50) + (f" ({effect.unit})" if effect.unit else ""), ylabel=label)
    else:
        marks = _draw_bars(axes, effect, effect.frequency, shown)
        axes.set(xlabel=label, ylabel=short(column, 36))
    if len(classes) > 1:
        axes.legend(marks, [short(classes[index], 16) for index in shown], fontsize=8, frameon=True, edgecolor="none")


def _draw_curves(axes: Axes, effect: Effect, shown: np.ndarray) -> list[Any]:
    values = effect.values * (100 if effect.unit == "%" else 1)
    if effect.kind == "date":
        values = (values * 86_400).astype("datetime64[s]")
        axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(maxticks=7))
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    elif effect.is_skewed and 0 < values[0] < values[-1] / _LOG_RANGE:
        axes.set_xscale("log")
        plain_log_ticks(axes.xaxis, "{:,g}")
    lines = [axes.plot(values, effect.shares[:, index], color=PALETTE[place])[0] for place, index in enumerate(shown)]
    axes.axhline(0, color=FAINT, zorder=0)
    for line, index in zip(lines, shown, strict=True):
        line.set_marker("o" if len(values) <= _MOST_DOTS else "")
        if effect.of_missing is not None:
            axes.axhline(effect.of_missing[index], color=line.get_color(), linestyle=":")
    if effect.of_missing is not None:
        axes.set_title("Dotted: where it is missing", loc="right", fontsize=8)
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
