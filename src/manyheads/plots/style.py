"""One look for all figures, and the two forms in which they leave: PNG files and inline SVG."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter

from manyheads.errors import ignoring

INK, MUTED, FAINT, BLUE, ORANGE = "#1f2933", "#616e7c", "#d9dee3", "#2166ac", "#d9731a"
PALETTE = [BLUE, ORANGE, "#2a9d6f", "#b5369a", "#c9a400", "#4fb3d9", "#8c564b", "#7a5cc7", "#d1495b", "#6b7b33"]
_CJK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei", "Arial Unicode MS")


@contextmanager
def styled() -> Iterator[None]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    settings: Any = {
        "font.family": ["DejaVu Sans", *(name for name in _CJK_FONTS if name in installed), "sans-serif"],
        "font.size": 9,
        "text.parse_math": False,  # a class may be called $x$
        "svg.fonttype": "none",  # the browser then sets the text, in any script
        "svg.hashsalt": "manyheads",
        "figure.constrained_layout.use": True,
        "savefig.bbox": "tight",
        "savefig.pad_inches": 0.04,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": MUTED,
        "axes.titlesize": 10,
        "legend.frameon": False,
    }
    settings |= dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK)
    with matplotlib.rc_context(settings), ignoring("Glyph .* missing"):
        yield


def is_laid_out(axes: Any) -> bool:
    """Whether the figure makes room for what is drawn outside the axes. One from a bare `subplots()` cuts it off."""
    return axes.get_figure(root=True).get_layout_engine() is not None


def short(name: str, most: int = 26) -> str:
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    return name if len(name) <= most else name[: most - 1] + "…"


def percent() -> PercentFormatter:
    return PercentFormatter(1, decimals=0)


def shares_axes(axes: Axes, x_label: str, y_label: str) -> Axes:
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel=x_label, ylabel=y_label)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(percent())
    return axes


def plain_log_ticks(axis: Any, template: str) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: template.format(value).replace("e-0", "e-")))
    axis.set_minor_formatter(NullFormatter())


def as_png(figure: Figure) -> bytes:
    figure.savefig(content := io.BytesIO(), format="png", dpi=130)
    return content.getvalue()


def as_svg(figure: Figure) -> str:
    figure.savefig(
        content := io.StringIO(), format="svg", dpi=130, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return "<svg" + content.getvalue().partition("<svg")[2]


def data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
