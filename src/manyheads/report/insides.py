"""Pictures of what a model has learnt: its weights as images, and its next word at several temperatures."""

import io
import math
from typing import Any

import torch
from matplotlib import image
from matplotlib.figure import Figure
from torch import Tensor

from manyheads.plots.style import BLUE, ORANGE, data_url, percent, short
from manyheads.sampling import entropy_bits, token_probs

TEMPERATURES = (0.5, 1.0, 2.0)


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


def temperature_figure(logits: Tensor, words: list[str]) -> Figure:
    figure = Figure(figsize=(9, 2.8))
    *bars, curve = figure.subplots(1, len(TEMPERATURES) + 1)
    best = logits.topk(min(10, len(words))).indices
    for axes, temperature in zip(bars, TEMPERATURES, strict=True):
        probs = token_probs(logits, temperature)
        axes.barh(range(len(best)), probs[best].tolist(), color=BLUE)
        axes.set_yticks(range(len(best)), [short(words[word], 14) if axes is bars[0] else "" for word in best.tolist()])
        axes.set(
            title=f"T = {temperature:g}: {entropy_bits(probs):.2f} bits", xlim=(0, 1), ylim=(len(best) - 0.4, -0.6)
        )
        axes.xaxis.set_major_formatter(percent())
    for temperatures, style, colour in (
        (torch.linspace(0.05, 4, 80), "-", BLUE),
        (torch.tensor(TEMPERATURES), "o", ORANGE),
    ):
        entropies = entropy_bits(token_probs(logits.expand(len(temperatures), -1), temperatures))
        curve.plot(temperatures.tolist(), entropies.tolist(), style, color=colour)
    curve.set(xlabel="Temperature", title="Entropy in bits", ylim=(0, math.log2(len(words))))
    return figure
