"""A finished run as names, facts and tables, for a terminal or a page. Users' text is never read as markup."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import jinja2
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from manyheads._utils.atomic import atomically
from manyheads.errors import listed
from manyheads.plots.drawing import MOST_LABELS, MOST_NAMED_CLASSES

Rows = list[tuple[object, ...]]
_LARGEST_MATRIX, _MOST_PAIRS = 12, 10


@dataclass(frozen=True)
class ReportLayout:
    singular: str
    plural: str
    tiles: tuple[str, ...]  # the metrics at the top of the page; the first is the headline
    names: dict[str, str]  # of the metrics and stages that are called otherwise here
    lead: str  # the template of the page's first sentence
    confusion_hint: str  # for more classes than the plot can show
    most_in_a_plot: int
    most_in_a_narrow_plot: int  # one of more takes the page's width, and on a phone it scrolls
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
    most_in_a_plot=MOST_NAMED_CLASSES,
    most_in_a_narrow_plot=20,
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
    most_in_a_plot=MOST_LABELS,
    most_in_a_narrow_plot=4,
    confusion_table=_label_confusion,
    mistake=_label_mistake,
)


if TYPE_CHECKING:  # so that the end of a sweep does not wait for torchmetrics
    from manyheads.pipeline.result import Result

METHOD_NAMES = {
    "softmax": "softmax",
    "ovr": "one-vs-rest",
    "ovo": "one-vs-one",
    "multilabel": "multi-label",
    "focal": "focal loss",
    "asymmetric": "asymmetric loss",
}
METRIC_NAMES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "top_5_accuracy": "Top-5 accuracy",
    "roc_auc": "ROC AUC",
    "macro_auc": "Macro AUC",
    "average_precision": "Average precision",
    "precision": "Precision",
    "recall": "Recall",
    "macro_f1": "Macro F1",
    "micro_f1": "Micro F1",
    "mean_average_precision": "Mean average precision",
    "log_loss": "Log loss",
    "brier": "Brier score",
    "calibration_error": "Calibration error",
    "answered": "Rows answered",
    "answered_accuracy": "Accuracy of the answers",
    "coverage": "Coverage of the sets",
    "mean_set_size": "Mean set size",
}
STAGE_NAMES = {"val": "Validation", "test_before_calibration": "Test, uncalibrated", "test": "Test"}
_PERCENTAGES = ("precision", "recall", "answered", "coverage", "calibration_error")
_TWO_CLASS_TILES = ("accuracy", "roc_auc", "average_precision", "log_loss")


def shown(metric: str, value: float | None) -> str:
    is_percentage = metric in _PERCENTAGES or metric.endswith("accuracy")
    return "" if value is None else f"{value:.2%}" if is_percentage else f"{value:.4f}"


class RunView:
    def __init__(self, result: "Result") -> None:
        self.metrics, self.model, self.evaluation = result.metrics, result.model, result.evaluation
        self.classes = [str(name) for name in result.metrics["classes"]]
        self.measured = result.evaluation.figures if result.evaluation else {}

    @property
    def layout(self) -> ReportLayout:
        return LABELS if self.model.head.multilabel else CLASSES

    @property
    def tiles(self) -> tuple[str, ...]:
        return _TWO_CLASS_TILES if "roc_auc" in self.measured else self.layout.tiles

    def interval(self, metric: str) -> str:
        return " to ".join(shown(metric, end) for end in self.measured.get("intervals", {}).get(metric, []))

    def name_of(self, key: str) -> str:
        """Of a metric or a stage."""
        if key == "test_before_calibration" and (
            "thresholds" in self.metrics or self.metrics.get("threshold", 0.5) != 0.5
        ):
            return "Test, uncalibrated, at 0.5"
        return (METRIC_NAMES | STAGE_NAMES | self.layout.names)[key]

    @property
    def title(self) -> str:
        metrics = self.metrics
        backbone = f" under the {metrics['backbone']} backbone" if metrics["backbone"] else ""
        return f"{METHOD_NAMES.get(metrics['method'], metrics['method'])} on {metrics['data']}{backbone}"

    @property
    def stage(self) -> str:
        return "test" if "test" in self.metrics else "validation"

    @property
    def metric_table(self) -> list[list[str]]:
        """A header, then a row for each metric, with a column for each stage and one for the last stage's interval."""
        stages = [stage for stage in STAGE_NAMES if stage in self.metrics]
        rows = [
            [self.name_of(key), *(shown(key, self.metrics[stage].get(key)) for stage in stages), self.interval(key)]
            for key in METRIC_NAMES
        ]
        return [["", *map(self.name_of, stages), "95% interval"], *(row for row in rows if any(row[1:]))]

    @property
    def facts(self) -> dict[str, str]:
        metrics = self.metrics
        rows = ", ".join(f"{count:,} {name}" for name, count in metrics["rows"].items())
        features = f"{metrics['features']:,} features; " if metrics["features"] else ""
        facts = {"Data": f"{rows} rows; {features}{len(self.model.classes):,} {self.layout.plural}"}
        facts |= (self._facts_of_the_fit() if "fit" in metrics else {}) | self._facts_of_the_decisions()
        if metrics["is_weighted"]:
            facts["Weights"] = "each row counts by its weight"
        if sampled := self.measured.get("sampled_rows"):
            facts["Sample"] = f"AUC, average precision and the intervals are from {sampled:,} {self.stage} rows"
        return facts

    def _facts_of_the_fit(self) -> dict[str, str]:
        metrics, fit = self.metrics, self.metrics["fit"]
        if fit["kind"] == "exact":
            ending = "converged" if fit["converged"] else f"NOT CONVERGED ({fit['status']})"
            course = f"exact, {ending} in {fit['seconds']:.1f} s"
        elif fit["kind"] == "finetune":
            kept = "the probe" if fit["kept"] == "probe" else f"epoch {fit['kept_epoch']}"
            losses = f"{fit['finetuned_log_loss']:.4f}, against the probe's {fit['probe_log_loss']:.4f}"
            course = f"finetune, {fit['epochs']} epochs in {fit['seconds']:.1f} s; {kept} is kept"
            course += f" (validation log loss {losses})"
        else:
            course = f"sgd, {fit['epochs']} epochs, of which epoch {fit['kept_epoch']} is kept; {fit['seconds']:.1f} s"
        tried = len(fit.get("penalties", []))
        choice = f", chosen from {tried} by validation log loss" if tried > 1 else ""
        lasso = f" and l1 = {metrics['l1']:.3g}" if metrics["l1"] else ""
        facts = {"Fit": course, "Penalty": f"l2 = {metrics['l2']:.3g}{lasso}{choice}"}
        if (columns := metrics.get("kept_columns")) is not None:
            facts["Columns kept"] = f"{len(columns):,}: {listed(columns, 40)}" if columns else "none"
        return facts | (
            {"Validation": f"{metrics['val']['rows']:,} rows, {fit['validation']}"} if "val" in metrics else {}
        )

    def _facts_of_the_decisions(self) -> dict[str, str]:
        metrics, facts = self.metrics, {}
        if metrics["temperature"] != 1:
            facts["Temperature"] = f"{metrics['temperature']:.3f}"
        if "positive" in metrics:
            facts["Positive class"] = (
                f"{metrics['positive']}, predicted above a probability of {metrics['threshold']:.4g}"
            )
        if "min_confidence" in metrics:
            facts["Unsure"] = f"where the prediction has a probability below {metrics['min_confidence']:.4g}"
        if by_class := self.measured.get("per_class", {}).get("coverage"):
            least, name = min(
                (share, name) for share, name in zip(by_class, self.classes, strict=True) if share is not None
            )
            facts["Least coverage"] = f"{least:.1%}, of the rows of {name}"
        return facts


def console(file: IO[str] | None = None) -> Console:
    """The terminal, or plain text into a `file`."""
    screen = Console(
        file=file,
        force_terminal=False if file else None,
        force_jupyter=False,
        markup=False,
        emoji=False,
        highlight=False,
    )
    screen.width = screen.width if screen.is_terminal else 200  # a log file has no edge to wrap at
    return screen


def plain(text: str) -> Text:
    """Text whose control characters cannot steer the terminal."""
    return Text("".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text))


def count(number: float) -> str:
    """Of rows, which need not be whole if they have weights."""
    return f"{number:,}" if isinstance(number, int) else f"{number:,.0f}" if number >= 1000 else f"{number:.3g}"


def table(rows: Sequence[Sequence[object]], left: int = 1) -> Table:
    """The first row is the header, and the first `left` columns are text."""
    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(rows[0]):
        shown.add_column(plain(str(name)), justify="left" if index < left else "right", overflow="fold")
    for row in rows[1:]:
        shown.add_row(*(plain(count(cell) if isinstance(cell, float) else str(cell)) for cell in row))
    return shown


def rendered(template: str, **content: Any) -> str:
    loader = jinja2.PackageLoader("manyheads.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"count": count, "percent": "{:.1%}".format, "share": "{:.3f}".format}
    return environment.get_template(template).render(content)


def write_page(path: Path, page: str) -> None:
    with atomically(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
