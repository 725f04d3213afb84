"""All that a report tells differently of classes and of labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from manyheads.plots.measured import MOST_LABELS, MOST_NAMED_CLASSES

Rows = list[tuple[object, ...]]
_LARGEST_MATRIX, _MOST_PAIRS = 12, 10


@dataclass(frozen=True)
class ReportLayout:
    singular: str
    plural: str
    tiles: tuple[str, ...]  # the figures at the top of the page; the first is the headline
    names: dict[str, str]  # of the figures and stages that are called otherwise here
    lead: str  # the template of the page's first sentence
    confusion_hint: str  # for more classes than the figure can show
    most_in_figure: int
    most_in_a_narrow_figure: int  # one of more takes the page's width, and on a phone it scrolls
    confusion_table: Callable[[list[str], dict[str, Any]], tuple[Rows, int]]  # and how many of its columns are text
    mistake: Callable[[list[str], int, int], tuple[str, str]]  # what was true, and what was predicted


def _class_confusion(classes: list[str], measured: dict[str, Any]) -> tuple[Rows, int]:
    if len(classes) > _LARGEST_MATRIX:
        pairs = measured["most_confused"][:_MOST_PAIRS]
        rows: Rows = [(classes[pair["true"]], classes[pair["predicted"]], pair["count"]) for pair in pairs]
        return [("True class", "Taken for", "Rows"), *rows], 2
    parts = zip(classes, measured["confusion_matrix"], measured["per_class"]["recall"], strict=True)
    rows = [(name, *counts, f"{recall:.1%}") for name, counts, recall in parts]
    return [("True \\ predicted", *classes, "Recall"), *rows], 1


def _label_confusion(labels: list[str], measured: dict[str, Any]) -> tuple[Rows, int]:
    parts = zip(labels, measured["confusion_matrix"], measured["per_class"]["f1"], strict=True)
    rows: Rows = [
        (name, found, missed, false_alarms, absent, f"{f1:.3f}")
        for name, ((absent, false_alarms), (missed, found)), f1 in parts
    ]
    return [("Label", "Found", "Missed", "False alarms", "Rightly absent", "F1"), *rows], 1


def _class_mistake(classes: list[str], true: int, predicted: int) -> tuple[str, str]:
    return classes[true], classes[predicted]


def _label_mistake(labels: list[str], label: int, predicted: int) -> tuple[str, str]:
    present, absent = labels[label], f"not {labels[label]}"
    return (absent, present) if predicted else (present, absent)


CLASSES = ReportLayout(
    singular="class",
    plural="classes",
    tiles=("accuracy", "balanced_accuracy", "macro_f1", "log_loss"),
    names={},
    lead="lead_classes.html",
    confusion_hint="The matrix shows the 30 classes in the most confused pairs. The whole of it is in metrics.json.",
    most_in_figure=MOST_NAMED_CLASSES,
    most_in_a_narrow_figure=20,
    confusion_table=_class_confusion,
    mistake=_class_mistake,
)
LABELS = ReportLayout(
    singular="label",
    plural="labels",
    tiles=("macro_f1", "micro_f1", "mean_average_precision", "log_loss"),
    names={"accuracy": "Subset accuracy"},
    lead="lead_labels.html",
    confusion_hint="The 30 most frequent labels.",
    most_in_figure=MOST_LABELS,
    most_in_a_narrow_figure=4,
    confusion_table=_label_confusion,
    mistake=_label_mistake,
)
