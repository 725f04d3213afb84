"""Whether a model is any better than the frequencies of the classes and, if it is not, the likely cause."""

from typing import Any

from manyheads._utils.keys import spelled

_NO_GAIN = 0.99  # of the log loss that the frequencies alone give
_FEW_ROWS = 10  # for each class


def verdict(figures: dict[str, Any], metrics: dict[str, Any]) -> str | None:
    """By the log loss, which no threshold moves. `metrics` are those of a run or of an evaluation."""
    loss, baseline = figures["log_loss"], figures["baseline"]["log_loss"]
    if loss < _NO_GAIN * baseline or not baseline:
        return None
    what = "each label's frequency" if "micro_f1" in figures else "the frequencies of the classes"
    losses = f"log loss {loss:.3f}, against {baseline:.3f}"
    if not _tells_rows_apart(figures):
        return f"This model is no better than {what}: {losses}." + (f" {_cause(metrics)}" if "fit" in metrics else "")
    if metrics.get("has_class_weights") or loss < baseline:  # such weights give up the probabilities on purpose
        return None
    return (
        f"This model tells the classes apart, but its probabilities are off: {losses} for {what}. "
        "The classes may be rarer or commoner here than in training, for which see mh.set_priors."
    )


def _tells_rows_apart(figures: dict[str, Any]) -> bool:
    intervals = figures.get("intervals", {})
    if "roc_auc" in intervals:
        return intervals["roc_auc"][0] > 0.5
    if "micro_f1" in figures:
        return figures["balanced_accuracy"] > 0.6
    return intervals["balanced_accuracy"][0] > 1 / sum(map(bool, figures["per_class"]["support"]))


def _cause(metrics: dict[str, Any]) -> str:
    if texts := metrics["identifiers"]:
        remedy = f"If it is text, give {spelled('data.text')}."
        return f"What tells the rows apart may be in {texts[0]!r}, which was left out. {remedy}"
    if metrics["rows"]["train"] < _FEW_ROWS * len(metrics["classes"]):
        return "There are probably too few rows for so many classes."
    if metrics["fit"]["kind"] == "sgd":
        return "The features may say little about the label, or the learning rate may be amiss."
    return "The features say little about the label, or only in many at once, for which try backbone=mlp."
