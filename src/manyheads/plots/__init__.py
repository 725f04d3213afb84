"""Plots of a head or a `Model`. Each draws into `ax`, or into a new pyplot figure, and returns the axes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from manyheads._utils.matrix import as_tensor
from manyheads.errors import InputError
from manyheads.heads.scored import for_each_row, held_out_rows
from manyheads.heads.scoring import Scoring
from manyheads.metrics.measure import LARGEST_MATRIX, Plane, measure
from manyheads.metrics.ranking import ThresholdCurve
from manyheads.metrics.sums import thinned
from manyheads.model.explanation import Explainer
from manyheads.plots.drawing import (
    EFFECT_SIZE,
    REGIONS_SIZE,
    confusion_size,
    draw_confusion,
    draw_effect,
    draw_regions,
    draw_reliability,
    draw_roc,
    explained_names,
)
from manyheads.plots.style import PALETTE, percent, short, styled
from manyheads.sampling import entropy_bits, token_probs

__all__ = ["confusion_matrix", "decision_regions", "effect", "reliability", "roc", "temperatures"]

_MOST_TOKENS = 10
_SIZE = (4.4, 4.2)


def decision_regions(
    model: Any, features: Any, target: Any = None, *, names: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """What is predicted over the plane of two features. For one-vs-rest, also where no model says yes and where
    several do.

    Args:
        model: A head, or a `Model`.
        features: (N, 2), which set the window and are drawn as points. For a `Model`, rows as `predict` takes them.
        target: As in `head.loss`, to colour the points by. For a `Model`, the labels, or the name of their column.
        names: Of the K classes. By default the model's own, or their indices.
        ax: Where to draw.

    Examples:
        >>> from manyheads import data, plots
        >>> head, rows = mh.OneVsRestHead(2, 4), data.toy2d().train
        >>> result = mh.fit(head, rows.features, rows.target, l2=0.001)
        >>> plots.decision_regions(head, rows.features, rows.target, names="ABCD").figure.savefig("regions.png")
    """
    scoring = _scoring(model, features, target)
    if scoring.features.width != 2 or not len(scoring.features):
        shape = (len(scoring.features), scoring.features.width)
        raise InputError(f"regions are drawn over two features, and these rows have the shape {shape} once encoded.")
    known = None
    if target is not None:
        task = scoring.head.task(scoring.target, scoring.shape)
        known = task.dense_target(slice(None))
        if not scoring.head.multilabel:
            known = (known if known.ndim == 1 else known.argmax(-1)).masked_fill(task.weight == 0, -1)
    plane = Plane.of(scoring, known, getattr(getattr(model, "inputs", None), "names", None))
    with _drawing(ax, REGIONS_SIZE) as axes:
        draw_regions(axes, plane, _names(model, scoring, names))
    return axes


def confusion_matrix(
    model: Any, features: Any, target: Any, *, names: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """The true classes in rows and the predicted ones in columns. For labels, each one's four outcomes.

    Args:
        model, target, names, ax: As in `decision_regions`.
        features: (..., D). For a `Model`, rows as `predict` takes them.

    Examples:
        >>> from manyheads import plots
        >>> axes = plots.confusion_matrix(mh.SoftmaxHead(16, 3), torch.randn(90, 16), torch.arange(90) % 3)
    """
    scoring = _scoring(model, features, target)
    if (matrix := _measured(model, scoring).get("confusion_matrix")) is None:
        raise InputError(
            f"a matrix is drawn for up to {LARGEST_MATRIX:,} classes; mh.evaluate lists the most confused."
        )
    classes = _names(model, scoring, names)
    with _drawing(ax, confusion_size(matrix, classes)) as axes:
        draw_confusion(axes, matrix, classes)
    return axes


def reliability(model: Any, features: Any, target: Any, *, ax: Axes | None = None) -> Axes:
    """How often the probabilities came true, against what they said, with the number of rows in each bin below.
    They are those of the positive one of two classes, of every label, or else of the predicted class.

    Args:
        model, features, target, ax: As in `confusion_matrix`.

    Examples:
        >>> from manyheads import plots
        >>> axes = plots.reliability(mh.SoftmaxHead(16, 3), torch.randn(90, 16), torch.arange(90) % 3)
    """
    figures = _measured(model, _scoring(model, features, target))
    with _drawing(ax, _SIZE) as axes:
        draw_reliability(axes, {"Calibration": figures})
    return axes


def roc(model: Any, features: Any, target: Any, *, names: Sequence[Any] | None = None, ax: Axes | None = None) -> Axes:
    """The ROC curve of the positive one of two classes. Of more, that of each of the commonest against the rest.

    Args:
        model, features, target, names, ax: As in `confusion_matrix`. The positive class of a head is class 1.

    Examples:
        >>> from manyheads import plots
        >>> axes = plots.roc(mh.SoftmaxHead(16, 2), torch.randn(90, 16), torch.arange(90) % 2)
    """
    scoring = _scoring(model, features, target)
    head, predictor, blocks = scoring.head, scoring.head.predictor(), held_out_rows(scoring)
    (target,) = for_each_row(blocks, lambda block: [block.target.cpu()])
    target = target.argmax(-1) if target.ndim == 2 and not head.multilabel else target
    if head.num_classes == 2 and not head.multilabel:
        shown = [getattr(model, "positive_index", 1)]
    else:
        rows = (target > 0.5).sum(0) if head.multilabel else target.bincount()
        shown = sorted(rows.argsort(descending=True, stable=True)[: len(PALETTE)].tolist())
    (log_odds,) = for_each_row(blocks, lambda block: [predictor.log_odds(block.scores)[:, shown].cpu()])
    classes, curves = _names(model, scoring, names), []
    for index, own in zip(shown, log_odds.T, strict=True):
        truth = target[:, index] if head.multilabel else (target == index).float()
        cuts = ThresholdCurve.of(own, truth > 0.5, (truth >= 0).double())
        if cuts.has_both_outcomes:
            curves.append((classes[index], thinned(*cuts.roc_curve()), float(cuts.roc_auc())))
    if not curves:
        raise InputError("a ROC curve needs rows with a class and rows without it, and these are all alike.")
    with _drawing(ax, _SIZE) as axes:
        draw_roc(axes, curves)
    return axes


def effect(model: Any, column: str, *, ax: Axes | None = None) -> Axes:
    """What a column of a table adds to the log-odds of the positive class, or else to each class's logit: a curve over
    a number in its own units, and bars for the commonest categories or the strongest words.

    Args:
        model: A `Model` of a table.
        column: Its name, as in `model.importance()`.
        ax: Where to draw.

    Examples:
        >>> from manyheads import plots
        >>> table = {"age": [20.5, 30.5, 50.5, 60.5] * 20, "retired": ["no", "no", "no", "yes"] * 20}
        >>> plots.effect(mh.train(table, target="retired").model, "age").get_xlabel()
        'age'
    """
    if not hasattr(model, "inputs"):
        raise InputError(f"model is a {type(model).__name__}; give an mh.Model of a table, such as run.model.")
    found = Explainer(model).effect(column)
    with _drawing(ax, EFFECT_SIZE) as axes:
        draw_effect(axes, column, found, explained_names(model))
    return axes


def temperatures(
    logits: Any,
    temperatures: Sequence[float] = (0.5, 1, 2),
    *,
    names: Sequence[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One distribution under several temperatures, as bars for its likeliest classes.

    Args:
        logits: (K,). For a head's calibrated ones, `head.log_probabilities(head(row))`.
        temperatures: As in `mh.token_probs`.
        names, ax: As in `decision_regions`.

    Examples:
        >>> from manyheads import plots
        >>> axes = plots.temperatures(torch.tensor([3.0, 2.2, -0.5]), [0.5, 1, 2], names=["day", "evening", "dog"])
    """
    logits = as_tensor(logits, "logits").detach().cpu().squeeze()
    if logits.ndim != 1 or not 0 < len(temperatures) <= len(PALETTE):
        raise InputError(
            f"there are logits of shape {tuple(logits.shape)} and {len(temperatures)} temperatures; "
            f"give one row of logits, and from 1 to {len(PALETTE)} temperatures."
        )
    tokens, best = _checked_names(names, len(logits)), logits.argsort(descending=True, stable=True)[:_MOST_TOKENS]
    distributions, width = [token_probs(logits, float(one)) for one in temperatures], 0.8 / len(temperatures)
    with _drawing(ax, (6.4, 3.4)) as axes:
        for place, (temperature, probs) in enumerate(zip(temperatures, distributions, strict=True)):
            starts, label = (
                np.arange(len(best)) - 0.4 + place * width,
                f"T = {temperature:g}: {entropy_bits(probs):.2f} bits",
            )
            axes.bar(starts, probs[best].tolist(), width, align="edge", color=PALETTE[place], label=label)
        axes.set_xticks(range(len(best)), [short(tokens[index], 10) for index in best.tolist()], parse_math=False)
        axes.set_ylabel("Probability")
        axes.yaxis.set_major_formatter(percent())
        axes.legend(loc="upper right")
    return axes


@contextmanager
def _drawing(ax: Axes | None, size: tuple[float, float]) -> Iterator[Axes]:
    """Axes that are given keep their own style. In any, a name such as $x$ stays text."""
    if ax is not None:
        with matplotlib.rc_context({"text.parse_math": False}):
            yield ax
        return
    from matplotlib import pyplot

    pyplot.get_backend()  # which is chosen once, and so not inside a style that is undone
    with styled():
        yield pyplot.figure(figsize=size).subplots()


def _scoring(model: Any, features: Any, target: Any) -> Scoring:
    if not hasattr(model, "scoring"):
        raise InputError(f"model is a {type(model).__name__}; give a head with its own features, or an mh.Model.")
    return model.scoring(features, target)


def _measured(model: Any, scoring: Scoring) -> dict[str, Any]:
    return measure(scoring.head, held_out_rows(scoring), None, getattr(model, "positive_index", 1)).figures


def _names(model: Any, scoring: Scoring, names: Sequence[Any] | None) -> list[str]:
    return _checked_names(getattr(model, "classes", None) if names is None else names, scoring.head.num_classes)


def _checked_names(names: Sequence[Any] | None, count: int) -> list[str]:
    if names is not None and len(names) != count:
        raise InputError(f"names has {len(names)} entries; give one for each of {count:,} classes.")
    return [str(name) for name in (range(count) if names is None else names)]
