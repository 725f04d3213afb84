"""Pictures of what a model has learnt: its weights as images."""

import io
import math
from typing import Any

from matplotlib import image
from matplotlib.figure import Figure
from torch import Tensor

from manyheads.plots.style import data_url, short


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
