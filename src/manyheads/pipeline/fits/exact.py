"""`fit=exact`. Under torchrun, each process fits on its share of the rows."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, distributed

from manyheads.data.dataset import Split
from manyheads.data.splits import Splits
from manyheads.errors import DataWarning, collected_warnings, warn
from manyheads.folds import NEVER_HELD_OUT
from manyheads.losses.targets import LossOptions
from manyheads.memory import MIB
from manyheads.model import Model
from manyheads.pipeline.fits.selection import Trial, best_scales, blocks_of, scale_of_each_feature, scaled
from manyheads.pipeline.result import Fitted, RunContext
from manyheads.pipeline.settings import ExactSettings, TrainSettings
from manyheads.preprocessing.drift import Profile
from manyheads.ranks import Ranks
from manyheads.scored import Scored, ScoredBlock
from manyheads.solver.fit import FitResult, fit

_NEAR_PENALTIES = (16, 4, 1, 1 / 4)  # a step in one block's scale is worth a factor of 16 at most
_VALIDATION_BY_FOLDS = {0: "from the validation file", 1: "held out, then fitted on as well"}


def fit_exact(
    model: Model, splits: Splits, options: LossOptions, settings: TrainSettings, context: RunContext
) -> Fitted:
    ranks = context.ranks
    if settings.trainer.devices != 1:
        message = "trainer.devices is for fit=sgd. To share an exact fit, start it with torchrun."
        warn(DataWarning(message))
    if settings.l2 == "auto" and blocks_of(model.inputs) and (splits.val or splits.folds is not None):
        result, scales = _fit_in_blocks(model, splits, options, settings, context)
    else:
        # A list of one candidate, so that there are held-out scores.
        l2 = "auto" if settings.l2 == "auto" else [settings.l2]
        result, scales = _fit(model, splits, l2, options, settings, context), {}
    details = {name: getattr(result, name) for name in ("converged", "status", "iterations", "objective")}
    details |= {"block_scales": scales} if scales else {}
    if not (search := result.search):
        return Fitted(result.l2, details, None)
    source = _VALIDATION_BY_FOLDS.get(search.folds, f"by {search.folds}-fold cross-validation")
    details |= {"validation": source, "penalties": search.penalties, "log_losses": search.log_losses}
    if ranks.count == 1:
        return Fitted(result.l2, details, search.held_out)
    own_rows = _own_rows(splits.val or splits.train, ranks)
    return Fitted(result.l2, details, _gathered(search.held_out, own_rows, ranks, model.head.weight.device))


def _fit(
    model: Model, splits: Splits, l2: Any, options: LossOptions, settings: TrainSettings, context: RunContext
) -> FitResult:
    exact, ranks = settings.fit if isinstance(settings.fit, ExactSettings) else ExactSettings(), context.ranks
    train, val = _share(splits.train, ranks), splits.val and _share(splits.val, ranks)
    weighted: Any = options | {"sample_weight": train.weight}
    return fit(
        model.head,
        train.features,
        train.target,
        l2=l2,
        validation=None if val is None else (val.features, val.target, val.weight),
        folds=None if splits.val else _own_folds(splits, ranks),
        tol=exact.tol,
        max_iterations=exact.max_iterations,
        memory_budget=None if exact.memory_mb is None else int(exact.memory_mb * MIB),
        distributed=ranks.count > 1,
        progress=context.report if ranks.index == 0 else lambda _: None,
        class_names=model.classes,
        **weighted,
    )


def _fit_in_blocks(
    model: Model, splits: Splits, options: LossOptions, settings: TrainSettings, context: RunContext
) -> tuple[FitResult, dict[str, float]]:
    def fit_scaled(scales: dict[str, float], near: float | None) -> FitResult:
        each = scale_of_each_feature(model.inputs, scales)
        train = replace(splits.train, features=scaled(splits.train.features, each))
        val = splits.val and replace(splits.val, features=scaled(splits.val.features, each))
        l2 = "auto" if near is None else [near * factor for factor in _NEAR_PENALTIES]
        return _fit(model, replace(splits, train=train, val=val), l2, options, settings, context)

    def judge(scales: dict[str, float], near: float | None) -> Trial:
        with collected_warnings():  # the last fit tells what there is to tell
            result = fit_scaled(scales, near)
        return Trial(min(result.search.log_losses) if result.search else 0.0, result.l2)

    scales = best_scales(model.inputs, Profile.of(splits.train.features), judge)
    result, priors = fit_scaled(scales, None), model.head.priors
    with torch.no_grad():
        model.head.weight.mul_(scale_of_each_feature(model.inputs, scales).to(model.head.weight))
    model.head.record_fitted(priors=priors)
    return result, scales


def _own_rows(split: Split, ranks: Ranks) -> Tensor:
    owner = torch.arange(len(split)) * ranks.count // len(split) if split.groups is None else split.groups % ranks.count
    return (owner == ranks.index).nonzero()[:, 0]


def _own_folds(splits: Splits, ranks: Ranks) -> Tensor:
    folds = torch.full((len(splits.train),), NEVER_HELD_OUT) if splits.folds is None else splits.folds
    return folds[_own_rows(splits.train, ranks)]


def _share(split: Split, ranks: Ranks) -> Split:
    return split if ranks.count == 1 else split.subset(_own_rows(split, ranks))


def _gathered(own: Scored, own_rows: Tensor, ranks: Ranks, device: torch.device) -> Scored:
    """On the first rank: the blocks of all, with their rows numbered as in the whole split."""
    blocks = [_moved(block._replace(rows=own_rows[block.rows.cpu()]), torch.device("cpu")) for block in own]
    parts: Any = [None] * ranks.count if ranks.index == 0 else None
    distributed.gather_object(blocks, parts)
    return [_moved(block, device) for part in parts or [] for block in part]


def _moved(block: ScoredBlock, device: torch.device) -> ScoredBlock:
    return ScoredBlock._make(None if tensor is None else tensor.to(device) for tensor in block)
