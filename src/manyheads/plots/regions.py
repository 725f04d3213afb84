"""Decision regions of a model that reads two features."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.transforms import offset_copy

from manyheads.metrics.plane import Plane
from manyheads.plots.style import INK, MUTED, PALETTE, is_laid_out, short

REGIONS_SIZE = (5.2, 5.0)
_NOBODY = "#4a545e"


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
