"""Whether a model is any better than always naming the commonest class and, if it is not, the likely cause."""

import math
from typing import Any

from manyheads.keys import spelled

_NO_GAIN = 0.95  # of the log loss that the frequencies alone give
_TELLING_AUC = 0.6
_FEW_ROWS = 10  # for each class


def verdict(figures: dict[str, Any], metrics: dict[str, Any]) -> str | None:
    if not (message := shortfall(figures, metrics)):
        return None
    is_lopsided = figures["baseline"].get("accuracy", 0) > 1.2 / len(metrics["classes"]) and (
        _knows_something(figures) or figures["balanced_accuracy"] > 1 / len(metrics["classes"]) + 0.2
    )
    if is_lopsided:
        better = "ROC AUC, and choose a threshold" if "roc_auc" in figures else "balanced accuracy or log loss"
        return f"{message} One class is so common that accuracy says little; judge by {better}."
    return f"{message} {_cause(metrics)}"


def shortfall(figures: dict[str, Any], metrics: dict[str, Any]) -> str | None:
    baseline = figures["baseline"]
    if "accuracy" not in baseline:
        is_better = figures["log_loss"] < 0.99 * baseline["log_loss"]
        return None if is_better else "This model is no better than each label's frequency."
    share = baseline["accuracy"]
    by_chance = 0 if _knows_something(figures) else 2 * math.sqrt(share * (1 - share) / figures["rows"])
    least, _ = figures.get("intervals", {}).get("accuracy", (0, 0))
    if figures["accuracy"] > share + by_chance + 1e-9 or least > share or share == 1:
        return None
    if metrics.get("threshold", 0.5) != 0.5 and _knows_something(figures):  # such a cut gives up accuracy on purpose
        return None
    return (
        f"This model is no better than always naming the commonest class: {figures['accuracy']:.1%} right, "
        f"against {share:.1%}."
    )


def _knows_something(figures: dict[str, Any]) -> bool:
    least_auc, _ = figures.get("intervals", {}).get("roc_auc", (0, 0))
    return figures["log_loss"] < _NO_GAIN * figures["baseline"]["log_loss"] or least_auc > _TELLING_AUC


def _cause(metrics: dict[str, Any]) -> str:
    if texts := metrics["identifiers"]:
        remedy = f"If it is text, give {spelled('data.text')}."
        return f"What tells the rows apart may be in {texts[0]!r}, which was left out. {remedy}"
    if metrics["rows"]["train"] < _FEW_ROWS * len(metrics["classes"]):
        return "There are probably too few rows for so many classes."
    if metrics["fit"]["kind"] == "sgd":
        return "The features may say little about the label, or the learning rate may be amiss."
    return "The features say little about the label, or only in combination, for which try backbone=mlp."
