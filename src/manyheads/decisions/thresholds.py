"""For each label, the probability above which saying yes gives the best F1."""

from typing import Any

import torch
from torch import Tensor

from manyheads.heads.base import Head
from manyheads.heads.fitted import check_applies
from manyheads.heads.predictor import Predictor
from manyheads.memory import rows_within, slices
from manyheads.scored import Scored, held_out_rows

FEWEST_POSITIVES = 10
_MOST_ENTRIES = 2**23


def tune_thresholds(
    head: Any, features: Any, target: Any, *, min_positives: int = FEWEST_POSITIVES, sample_weight: Any = None
) -> Tensor:
    """Set `head.thresholds` to each label's best F1 cut on these held-out rows, and return them.

    Labels with fewer than `min_positives` positive rows share one cut: the best for those labels together or, if
    even together they have too few, for all labels together.

    Args:
        head: A multi-label head, or a `Model` with one. It is changed in place.
        features: (..., D). For a model, raw rows.
        target: Labels (..., K), or `LabelIndices`. For a model, also lists of names, or the name of their column.
        min_positives: The fewest positive rows on which a label gets a cut of its own.
        sample_weight: (...), one weight for each row.

    Returns:
        The thresholds, (K,).

    Example:
        >>> head, features = mh.MultiLabelHead(16, 3), torch.randn(200, 16)
        >>> mh.tune_thresholds(head, features, features[:, :3] > 1).shape
        torch.Size([3])
    """
    scoring = head.scoring(features, target)
    check_applies(scoring.head, "thresholds")
    return tune_thresholds_scored(scoring.head, held_out_rows(scoring, sample_weight=sample_weight), min_positives)


def tune_thresholds_scored(head: Head, held_out: Scored, min_positives: int = FEWEST_POSITIVES) -> Tensor:
    predictor = head.predictor(before="thresholds")
    thresholds = next(iter(held_out)).scores.new_empty(head.num_classes)
    positives = torch.stack([(block.target > 0.5).sum(0) for block in held_out]).sum(0)
    rare = positives < max(1, min_positives)
    pooled = rare if positives[rare].sum() >= max(1, min_positives) else torch.ones_like(rare)
    rows = sum(len(block.rows) for block in held_out)
    pool, pool_positives = thresholds.new_empty(3, 0), thresholds.new_zeros(1)
    for labels in slices(head.num_classes, rows_within(_MOST_ENTRIES, rows)):
        entries = _entries(predictor, held_out, labels).to(thresholds.dtype)
        thresholds[labels] = _best_cuts(entries, entries[1].sum(-1))
        if rare.any():
            pool = torch.cat([pool, entries[:, pooled[labels]].flatten(1)], 1)
            pool_positives += entries[1, pooled[labels]].sum()
            if pool.shape[1] > _MOST_ENTRIES:  # no cut worth having lies below so many
                pool = pool[:, pool[0].topk(_MOST_ENTRIES, sorted=False).indices]
    if rare.any():
        thresholds[rare] = _best_cuts(pool[:, None], pool_positives) if pool_positives else 0.5
    head.record_fitted(thresholds=thresholds)
    return head.thresholds.clone()


def _entries(predictor: Predictor, held_out: Scored, labels: slice) -> Tensor:
    """(3, labels, rows): the probability, the weight as a positive, and the weight as a prediction."""
    parts = []
    for block in held_out:
        target, weight = block.target[:, labels], block.weight[:, None]
        probs = predictor.probabilities(block.scores)[:, labels]
        parts.append(torch.stack([probs, weight.where(target > 0.5, 0), weight.where(target >= 0, 0)]).mT)
    return torch.cat(parts, -1)


def _best_cuts(entries: Tensor, positives: Tensor) -> Tensor:
    """F1 is 2·true_positives / (predicted + positives). Sorting gives it for every cut at once."""
    probs, order = entries[0].sort(descending=True)
    true_positives, predicted = (weights.gather(-1, order).double().cumsum(-1) for weights in entries[1:])
    below = torch.cat([probs[:, 1:], torch.zeros_like(probs[:, :1])], -1)
    f1 = (2 * true_positives / (predicted + positives[:, None])).nan_to_num(0).masked_fill(probs == below, -1)
    best = f1.argmax(-1, keepdim=True)
    last_in, first_out = probs.gather(-1, best)[:, 0], below.gather(-1, best)[:, 0]
    halfway = (last_in + first_out) / 2
    return torch.where(halfway < last_in, halfway, first_out)
