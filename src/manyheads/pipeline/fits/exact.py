"""`fit=exact`. Under torchrun, each process fits on its share of the rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from manyheads._utils.folds import NEVER_HELD_OUT
from manyheads._utils.matrix import MIB, Matrix, scaled
from manyheads._utils.ranks import Ranks
from manyheads.data.dataset import Split
from manyheads.data.splits import Splits
from manyheads.errors import DataWarning, warn
from manyheads.heads.scored import Scored, ScoredBlock
from manyheads.losses.targets import LossOptions
from manyheads.model import Model
from manyheads.pipeline.assemble import with_width
from manyheads.pipeline.fits.candidates import Choice, Evidence, choose_scales, choose_terms, has_a_choice
from manyheads.pipeline.prepare import Data
from manyheads.pipeline.result import Fitted, RunContext
from manyheads.pipeline.settings import ExactSettings, FileSettings, TrainSettings, is_built
from manyheads.preprocessing.inputs import differ_in_scale
from manyheads.preprocessing.schema import Schema
from manyheads.solver.fit import FitResult, fit

_VALIDATION_BY_FOLDS = {0: "from the validation file", 1: "held out, then fitted on as well"}


def fit_exact(model: Model, data: Data, options: LossOptions, settings: TrainSettings, context: RunContext) -> Fitted:
    """It may give the model, and the data with it, other terms."""
    ranks = context.ranks
    if settings.trainer.devices != 1:
        warn(DataWarning("trainer.devices is for fit=sgd. To share an exact fit, start it with torchrun."))
    choice = _choose(model, data, options, settings, context)
    if choice:
        result = _fit_as_chosen(model, data, choice, options, settings, context)
    else:
        result = _fit(model, data.splits, options, settings, context, l2=settings.l2, l1=settings.l1)
    details = {name: getattr(result, name) for name in ("converged", "status", "iterations", "objective")}
    details |= {"block_scales": choice.block_scales} if choice and len(choice.block_scales) > 1 else {}
    held_out: Scored | None = choice.held_out if choice else None
    if search := result.search:
        details |= {} if choice else {"penalties": search.penalties, "log_losses": search.log_losses}
        own_rows, device = _own_rows(data.splits.val or data.splits.train, ranks), model.head.weight.device
        held_out = search.held_out if ranks.count == 1 else _gathered(search.held_out, own_rows, ranks, device)
    if held_out is not None:
        folds = 0 if data.splits.folds is None else int(data.splits.folds.max()) + 1
        details["validation"] = _VALIDATION_BY_FOLDS.get(folds, f"by {folds}-fold cross-validation")
    return Fitted(result.l2, details, held_out, result.l1)


def _choose(
    model: Model, data: Data, options: LossOptions, settings: TrainSettings, context: RunContext
) -> Choice | None:
    """The first rank chooses for all."""
    splits, inputs = data.splits, model.inputs
    may_add = settings.fit.kind == "exact" and not is_built(settings.method)
    if isinstance(inputs, Schema):
        is_open = has_a_choice(inputs, may_add)
    else:
        is_auto = settings.l2 == "auto" and isinstance(settings.data, FileSettings)
        is_open = is_auto and differ_in_scale(splits.train.features)
    if not (is_open and (splits.val or splits.folds is not None)):
        return None
    chosen: list[Choice | None] = [None]
    if context.ranks.index == 0:
        evidence, head_for = Evidence(splits, options, settings.seed), partial(with_width, model.head)
        selection = evidence.selection(head_for, settings, **_limits(settings), progress=context.report)
        if not isinstance(inputs, Schema):
            chosen[0] = choose_scales(evidence, selection, settings)
        else:
            needs_values = may_add and inputs.sources
            values = torch.cat([data.values(*part) for part in evidence.rows.items()]) if needs_values else None
            chosen[0] = choose_terms(inputs, evidence, selection, values, settings)
    if context.ranks.count > 1:
        distributed.broadcast_object_list(chosen)
    return chosen[0]


def _fit_as_chosen(
    model: Model, data: Data, choice: Choice, options: LossOptions, settings: TrainSettings, context: RunContext
) -> FitResult:
    if isinstance(model.inputs, Schema) and list(map(id, choice.terms)) != list(map(id, model.inputs.columns)):
        data.use_terms(choice.terms)
        model.inputs, model.head = data.inputs, with_width(model.head, len(choice.scales))
    head = model.head
    splits = data.splits if choice.held_out is None else replace(data.splits, val=None, folds=None)
    with torch.no_grad(), _scaled(splits, choice.scales, in_place=isinstance(model.inputs, Schema)) as own:
        head.weight.copy_(choice.start.weight)
        if head.bias is not None:
            head.bias.copy_(choice.start.bias)
        result = _fit(model, own, options, settings, context, **choice.penalty._asdict(), warm_start=True)
        if result.search:  # since its features are about to change
            result = replace(result, search=replace(result.search, held_out=list(result.search.held_out)))
        priors = head.priors
        head.weight.mul_(choice.scales.to(head.weight))
    head.record_fitted(priors=priors)
    return result


@contextmanager
def _scaled(splits: Splits, scales: Tensor, in_place: bool) -> Iterator[Splits]:
    """The training and validation rows. A table's features are ours, and may be too large to copy."""
    parts = {name: split for name in ("train", "val") if (split := getattr(splits, name))}
    if (scales == 1).all():
        yield splits
    elif in_place and not any(split.features.sparse or split.features.chosen is not None for split in parts.values()):
        for split in parts.values():
            split.features.table.mul_(scales)
        yield splits
        for split in parts.values():
            split.features.table.div_(scales)
    else:
        own: Any = {
            name: replace(one, features=Matrix(scaled(one.features.take(), scales))) for name, one in parts.items()
        }
        yield replace(splits, **own)


def _fit(
    model: Model, splits: Splits, options: LossOptions, settings: TrainSettings, context: RunContext, **more: Any
) -> FitResult:
    ranks = context.ranks
    train, val = _share(splits.train, ranks), splits.val and _share(splits.val, ranks)
    if val is not None:
        more["validation"] = (val.features, val.target, val.weight, val.units)
    elif not more.get("warm_start") or splits.folds is not None:
        more |= {"folds": _own_folds(splits, ranks), "groups": train.units}
    arguments: Any = _limits(settings) | options | {"sample_weight": train.weight} | more
    return fit(
        model.head,
        train.features,
        train.target,
        distributed=ranks.count > 1,
        progress=context.report if ranks.index == 0 else lambda _: None,
        class_names=model.classes,
        **arguments,
    )


def _limits(settings: TrainSettings) -> dict[str, Any]:
    exact = settings.fit if isinstance(settings.fit, ExactSettings) else ExactSettings()
    budget = None if exact.memory_mb is None else int(exact.memory_mb * MIB)
    return {"tol": exact.tol, "max_iterations": exact.max_iterations, "memory_budget": budget}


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
    blocks = [_to_device(block._replace(rows=own_rows[block.rows.cpu()]), torch.device("cpu")) for block in own]
    parts: Any = [None] * ranks.count if ranks.index == 0 else None
    distributed.gather_object(blocks, parts)
    return [_to_device(block, device) for part in parts or [] for block in part]


def _to_device(block: ScoredBlock, device: torch.device) -> ScoredBlock:
    return ScoredBlock._make(None if tensor is None else tensor.to(device) for tensor in block)
