"""A run's report.html, and its pictures as files."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from manyheads import plots
from manyheads._utils.atomic import atomically
from manyheads._utils.matrix import Matrix
from manyheads.metrics.measure import Plane
from manyheads.metrics.sums import Evaluation
from manyheads.model import Model
from manyheads.model.explanation import Explainer, is_additive
from manyheads.pipeline.result import Mistake, Result
from manyheads.plots.drawing import (
    EFFECT_SIZE,
    REGIONS_SIZE,
    confusion_figure,
    draw_effect,
    draw_regions,
    draw_reliability,
    explained_names,
)
from manyheads.plots.style import as_png, as_svg, short, styled
from manyheads.preprocessing.inputs import PixelInputs, TokenInputs
from manyheads.report import charts
from manyheads.report.view import METHOD_NAMES, RunView, rendered, shown, write_page

_MOST_TABLE_ROWS, _MOST_COLUMNS, _MOST_EFFECTS = 1_000, 10, 4
_PICTURE_FILES = {"confusion": "confusion_matrix.png", "regions": "decision_regions.png"}
_MOST = 16


class RunPage(NamedTuple):
    html: str
    pictures: dict[str, bytes]  # by the names of their files

    def write(self, folder: Path) -> None:
        for name, content in self.pictures.items():
            with atomically(folder / name) as draft:
                draft.write_bytes(content)
        write_page(folder / "report.html", self.html)


def run_page(result: Result) -> RunPage:
    view = RunView(result)
    content: dict[str, Any] = {"view": view, "metrics": result.metrics, "shown": shown}
    content["weights"] = strongest_weights(result.model)
    if result.evaluation:
        content["result"] = measured = result.evaluation.figures
        content["per_class"] = _per_class(view, measured)
        content["mistakes"] = [_mistake(view, mistake) for mistake in result.mistakes]
    if result.sample and isinstance(result.model.inputs, TokenInputs):
        content["prompt"] = _words(view, result.sample[0][0])
    importance = result.model.importance() if getattr(result.model.inputs, "importance", None) else None
    content["importance"] = [] if importance is None else list(importance[importance > 0][:_MOST_COLUMNS].items())
    with styled():
        drawn = _plots(view, result.sample)
        content["effects"] = [as_svg(figure) for figure in _effects(result.model, content["importance"])]
        pictures = {file: as_png(drawn[name]) for name, file in _PICTURE_FILES.items() if name in drawn}
        svg = {name: as_svg(figure) for name, figure in drawn.items()}
    return RunPage(rendered("run.html", svg=svg, **content), pictures)


def _plots(view: RunView, sample: tuple[Tensor, Tensor] | None) -> dict[str, Figure]:
    metrics, model, fit, drawn = view.metrics, view.model, view.metrics.get("fit", {}), {}
    if view.evaluation:
        measured = view.evaluation.figures
        if "confusion_matrix" in measured:
            drawn["confusion"] = confusion_figure(measured["confusion_matrix"], view.classes)
        before = metrics.get("test_before_calibration")
        curves = {"Before": before, "After": measured} if before else {"Uncalibrated": measured}
        drawn["reliability"] = charts.figure_of((4.4, 4.4), partial(draw_reliability, curves=curves))
        drawn |= _threshold_plots(view, view.evaluation)
    if len(fit.get("penalties", [])) > 1 and min(fit["penalties"]) > 0:
        name = "l1" if metrics["l1"] in fit["penalties"] else "l2"
        drawn["path"] = charts.path_figure(fit["penalties"], fit["log_losses"], name, metrics[name])
    if fit.get("history"):
        drawn["learning"] = charts.learning_figure(fit["history"], fit["kept_epoch"])
    if sample and not isinstance(model.inputs, TokenInputs):
        plane = Plane.of(model.encoded_scoring(Matrix.of(sample[0])), sample[1], getattr(model.inputs, "names", None))
        title = METHOD_NAMES.get(metrics["method"], metrics["method"])
        drawn["regions"] = charts.figure_of(REGIONS_SIZE, partial(draw_regions, plane=plane, classes=view.classes))
        drawn["regions"].axes[0].set_title(title)
    if isinstance(model.inputs, PixelInputs) and not model.backbone:
        prototypes = model.head.class_prototypes()
        drawn["weights"] = charts.weights_figure(prototypes, model.inputs.shape, view.classes)
    if sample and isinstance(model.inputs, TokenInputs):
        next_word = model.read(Matrix.of(sample[0]), model.head.log_probabilities)[0]
        drawn["temperatures"] = charts.figure_of(
            (8, 3), lambda axes: plots.temperatures(next_word, names=view.classes, ax=axes)
        )
    return drawn


def _effects(model: Model, importance: list[tuple[str, float]]) -> list[Figure]:
    if not importance:
        return []
    explainer, classes = Explainer(model), explained_names(model)
    names = [name for name, _ in importance if explainer.has_an_effect(name)][:_MOST_EFFECTS]
    draws = [partial(draw_effect, column=name, effect=explainer.effect(name), classes=classes) for name in names]
    return [charts.figure_of(EFFECT_SIZE, draw) for draw in draws]


def _threshold_plots(view: RunView, evaluation: Evaluation) -> dict[str, Figure]:
    measured, drawn = evaluation.figures, {}
    if measured["accuracy"] < 1:
        drawn["answered"] = charts.answered_figure(evaluation.answered_curve, measured)
    if evaluation.roc_curve is not None:
        ((positive, curve),) = evaluation.curves.items()
        drawn["roc"] = charts.roc_figure(evaluation.roc_curve, measured, positive, view.classes[positive])
        drawn["positive_class"] = charts.positive_class_figure(curve, measured, positive)
    elif evaluation.curves:
        details = (view.classes, measured["per_class"], view.metrics["thresholds"])
        drawn["precision_recall"] = charts.precision_recall_figure(evaluation.curves, *details)
    return drawn


def _per_class(view: RunView, measured: dict[str, Any]) -> list[dict[str, Any]]:
    """Of many classes, the weakest come first. Those that never came up are left out."""
    columns = measured["per_class"] | {"name": view.classes}
    columns |= {"threshold": view.metrics["thresholds"]} if "thresholds" in view.metrics else {}
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    if len(rows) > 12:
        rows = sorted((row for row in rows if row["support"]), key=lambda row: (row["f1"], -row["support"]))
    return rows[:_MOST_TABLE_ROWS]


def _mistake(view: RunView, mistake: Mistake) -> dict[str, Any]:
    inputs, entry = view.model.inputs, mistake._asdict()
    entry["content"] = [(short(name, 40), short(cell, 200)) for name, cell in mistake.content if cell]
    entry["true"], entry["predicted"] = view.layout.mistake(view.classes, mistake.true, mistake.predicted)
    entry["photo"] = mistake.photo and charts.photo_url(mistake.photo)
    if mistake.features is not None and isinstance(inputs, PixelInputs):
        entry["picture"] = charts.picture_url(mistake.features, inputs.shape)
    if mistake.features is not None and isinstance(inputs, TokenInputs):
        context = _words(view, mistake.features)
        entry["where"] = f"after “{context}”" if context else "at the start"
    return entry


def _words(view: RunView, tokens: Tensor) -> str:
    return " ".join(view.classes[token] for token in tokens.tolist()).lstrip(". ")


class Weight(NamedTuple):
    feature: str
    of_class: str
    value: float
    length: float  # of its bar: a share of the longest


def strongest_weights(model: Model) -> list[Weight]:
    """Ranked by how much they move the scores, so that a category of a few rows does not lead."""
    names, profile = model.inputs.feature_names, getattr(model.inputs, "profile", None)
    if names is None or not is_additive(model):
        return []
    classes, weights = explained_names(model), Explainer(model).weight.numpy()
    effect = np.abs(weights) * (1 if profile is None else profile.deviation.astype(np.float32))
    bent = {term.name for term in getattr(model.inputs, "columns", []) if term.kind == "curve"}
    for column, span in getattr(model.inputs, "spans", list)():
        effect[:, span] *= column.has_telling_names and not (column.kind == "number" and column.name in bent)
    # Each feature stands once, for the class that it sways most.
    features = [feature for feature in np.argsort(-effect.max(0), kind="stable")[:_MOST] if effect[:, feature].any()]
    chosen = [(int(effect[:, feature].argmax()), feature) for feature in features]
    longest = max((abs(weights[place]) for place in chosen), default=1)
    return [
        Weight(
            names[feature],
            classes[row],
            float(weights[row, feature]),
            float(abs(weights[row, feature]) / longest),
        )
        for row, feature in chosen
    ]
