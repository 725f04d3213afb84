"""What a run fits after the weights, on held-out scores: the temperature, and then the cuts."""

from typing import Any

import torch

from manyheads.data.dataset import Split
from manyheads.data.labels import places_among
from manyheads.data.splits import Splits
from manyheads.decisions.temperature import at_predicted_shares, calibrate_scored
from manyheads.decisions.thresholds import (
    Evidence,
    confidence_for_accuracy,
    threshold_for_precision,
    threshold_for_recall,
    tune_thresholds_scored,
)
from manyheads.errors import DataWarning, InputError, collected_warnings, listed, warn
from manyheads.heads import Head, MultiLabelHead
from manyheads.heads.scored import Scored, for_each_row, row_indices
from manyheads.losses.rules import is_solvable
from manyheads.model import Model, usual_positive
from manyheads.pipeline.result import HeldOut
from manyheads.pipeline.settings import TrainSettings
from manyheads.solver.fit import fit

_TARGETS = ("min_precision", "min_recall", "min_accuracy")
_LEAST_SLOPE = 0.05


def positive_class(settings: TrainSettings, head: Head, classes: list[Any], train: Split) -> Any:
    """Of two: the one that is named, or else the usual one. None for any other model."""
    if len(classes) == 2 and not head.multilabel:
        if settings.positive is not None:
            return classes[class_indices([settings.positive], classes, "positive")[0]]
        return classes[usual_positive(classes, train.target.bincount(train.weight, 2))]
    keys = ["positive", "min_precision", "min_recall", *([] if head.multilabel else ["threshold"])]
    if key := next((key for key in keys if getattr(settings, key) is not None), None):
        kind = "labels" if head.multilabel else "classes"
        raise InputError(f"{key} is for a choice between two classes, and there are the {kind} {listed(classes)}.")
    return None


def class_indices(names: list[Any], classes: list[Any], key: str) -> list[int]:
    places = places_among(names, classes).tolist()
    if unknown := [name for name, place in zip(names, places, strict=True) if place < 0]:
        raise InputError(f"{key} names {listed(unknown)}; choose from {listed(classes, 30)}.")
    return places


def check_validation(settings: TrainSettings, splits: Splits) -> None:
    if splits.val:
        target = splits.val.target
    elif splits.folds is not None:
        target = splits.train.target[splits.folds >= 0]
    else:
        if key := next((key for key in _TARGETS if getattr(settings, key) is not None), None):
            raise InputError(f"{key} is chosen on validation rows, and this run has none. Give some, or more rows.")
        return
    if target.ndim == 1 and len(target.unique()) == 1:
        message = "the validation rows are all of one class, so the penalty and the temperature may be far off."
        warn(DataWarning(message))


def decide(model: Model, val: HeldOut | None, was_refitted: bool, settings: TrainSettings) -> None:
    """Each step reads the probabilities and the predictions that those before it give."""
    head = model.head
    if val and settings.calibrate:
        scored = val.scored if val.split.times is None else at_predicted_shares(head, val.scored)
        calibrate_scored(head, scored, needs_evidence=True, groups=val.split.units)
    if settings.threshold is not None:
        model.threshold = settings.threshold
    elif val and head.multilabel and settings.tune_thresholds:
        tune_thresholds_scored(head, val.scored, needs_evidence=True, groups=val.split.units)
    if val and any(getattr(settings, key) is not None for key in _TARGETS):
        scorings = [val.scored, _scored_by(model, val)] if was_refitted else [val.scored]
        _meet_targets(model, Evidence(scorings, val.split.weight), settings)


def recentred(head: Head, held_out: Scored) -> Scored:
    """A loss such as the asymmetric one moves all logits up, which no temperature undoes. So Platt's line is fitted
    through them, and its offset goes into the bias. Returns the rows with the scores that they then have."""
    first = next(iter(held_out))
    if not head.multilabel or head.bias is None or is_solvable(head.task(first.target, (len(first.rows),)).loss):
        return held_out
    blocks, line, priors = list(held_out), MultiLabelHead(1, 1), head.priors
    scores, target, weight = for_each_row(blocks, lambda one: (one.scores.cpu(), one.target.cpu(), one.weight.cpu()))
    weight = weight[:, None] * (target >= 0)
    with collected_warnings():
        options: Any = {"l2": 1 / target.numel(), "sample_weight": weight.flatten(), "distributed": False}
        found = fit(line, scores.reshape(-1, 1), target.clamp(min=0).reshape(-1, 1), **options)
    offset = float(found.bias / found.weight) if found.weight > _LEAST_SLOPE else 0.0
    with torch.no_grad():
        head.bias.add_(offset)
    head.record_fitted(priors=priors)
    return [block._replace(scores=block.scores + offset) for block in blocks]


def _scored_by(model: Model, val: HeldOut) -> Scored:
    is_held_out = torch.zeros(len(val.split)).index_fill_(0, row_indices(val.scored), 1)
    return model.score(val.split.features, val.split.target, sample_weight=is_held_out)


def _meet_targets(model: Model, held_out: Evidence, settings: TrainSettings) -> None:
    positive = model.positive_index
    if settings.min_precision is not None and positive is not None:
        model.threshold = threshold_for_precision(model.predictor(), held_out, positive, settings.min_precision)
    if settings.min_recall is not None and positive is not None:
        model.threshold = threshold_for_recall(model.predictor(), held_out, positive, settings.min_recall)
    if settings.min_accuracy is not None:
        least = confidence_for_accuracy(model.predictor(), held_out, settings.min_accuracy)
        model.head.record_fitted(min_confidence=torch.tensor(least))
