"""A finished run as names, facts and tables of text."""

from typing import TYPE_CHECKING

from manyheads.errors import listed
from manyheads.report.layouts import CLASSES, LABELS, ReportLayout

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
FIGURE_NAMES = {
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


def shown(figure: str, value: float | None) -> str:
    is_percentage = figure in _PERCENTAGES or figure.endswith("accuracy")
    return "" if value is None else f"{value:.2%}" if is_percentage else f"{value:.4f}"


class RunView:
    def __init__(self, result: "Result") -> None:
        self.metrics, self.model, self.evaluation = result.metrics, result.model, result.evaluation
        self.classes = [str(name) for name in result.metrics["classes"]]
        self.figures = result.evaluation.figures if result.evaluation else {}

    @property
    def layout(self) -> ReportLayout:
        return LABELS if self.model.head.multilabel else CLASSES

    @property
    def tiles(self) -> tuple[str, ...]:
        return _TWO_CLASS_TILES if "roc_auc" in self.figures else self.layout.tiles

    def interval(self, figure: str) -> str:
        return " to ".join(shown(figure, end) for end in self.figures.get("intervals", {}).get(figure, []))

    def name_of(self, key: str) -> str:
        """Of a figure or a stage."""
        if key == "test_before_calibration" and (
            "thresholds" in self.metrics or self.metrics.get("threshold", 0.5) != 0.5
        ):
            return "Test, uncalibrated, at 0.5"
        return (FIGURE_NAMES | STAGE_NAMES | self.layout.names)[key]

    @property
    def title(self) -> str:
        metrics = self.metrics
        backbone = f" under the {metrics['backbone']} backbone" if metrics["backbone"] else ""
        return f"{METHOD_NAMES.get(metrics['method'], metrics['method'])} on {metrics['data']}{backbone}"

    @property
    def stage(self) -> str:
        return "test" if "test" in self.metrics else "validation"

    @property
    def figure_table(self) -> list[list[str]]:
        """A header, then a row for each figure, with a column for each stage and one for the last stage's interval."""
        stages = [stage for stage in STAGE_NAMES if stage in self.metrics]
        rows = [
            [self.name_of(key), *(shown(key, self.metrics[stage].get(key)) for stage in stages), self.interval(key)]
            for key in FIGURE_NAMES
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
        if sampled := self.figures.get("sampled_rows"):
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
        if by_class := self.figures.get("per_class", {}).get("coverage"):
            least, name = min(
                (share, name) for share, name in zip(by_class, self.classes, strict=True) if share is not None
            )
            facts["Least coverage"] = f"{least:.1%}, of the rows of {name}"
        return facts
