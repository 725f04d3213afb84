"""A run from start to end: read, split, encode, fit, calibrate, measure."""

import hashlib
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyheads._utils.matrix import Matrix, as_dense
from manyheads._utils.ranks import chosen_device
from manyheads.data.splits import Splits
from manyheads.decisions.conformal import conformalize_scored
from manyheads.errors import InputError, collected_warnings
from manyheads.heads import OneVsRestHead
from manyheads.metrics.measure import MOST_POINTS, Plane
from manyheads.model import Model
from manyheads.model.explanation import Explainer, is_additive, owners_of
from manyheads.pipeline.assemble import backbone_arguments, build_model, first_rows, loss_options, why_not_copyable
from manyheads.pipeline.decide import check_validation, decide, recentred
from manyheads.pipeline.fits.exact import fit_exact
from manyheads.pipeline.folder import RECORD, Record, check_same_data, write_json
from manyheads.pipeline.loggers import log_final_metrics, logging_run
from manyheads.pipeline.prepare import Data, prepare
from manyheads.pipeline.result import Fitted, HeldOut, RunContext, Trained, description_of, verdict
from manyheads.pipeline.settings import TrainSettings
from manyheads.preprocessing.inference import chosen_part
from manyheads.preprocessing.inputs import TokenInputs
from manyheads.preprocessing.schema import Schema
from manyheads.preprocessing.terms import Profile

_MOST_PARAMETERS_TO_COPY = 5_000_000
MOST_DRAWN_CLASSES, _IMPORTANCE_ROWS = 10, 2000
_TABLES = ("per_class", "confusion_matrix", "most_confused", "intervals")


def train_model(settings: TrainSettings, context: RunContext, record: Record, earlier: Record | None) -> Trained | None:
    """The data must be that of the `earlier` record, if there is one. Only the first rank gets a result."""
    device = chosen_device(settings.device)
    with ExitStack() as stack:
        warnings = stack.enter_context(collected_warnings())
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        data = prepare(settings, context.report)
        check_same_data(earlier or {}, data.checksums)
        offered = backbone_arguments(data.classes, data.splits, data.inputs)
        record = record | {"checksums": data.checksums, "backbone_is_given": offered}
        if context.folder and context.ranks.index == 0:
            write_json(context.folder / RECORD, record)

        torch.manual_seed(settings.seed)
        model = build_model(settings, data.classes, data.splits, data.inputs)
        if not _cross_validates(model, data.splits, settings):
            data.splits = data.splits.without_folds()
        check_validation(settings, data.splits)
        logger = stack.enter_context(logging_run(settings, context.folder, record["settings"]))
        fitted = _fit(model.to(device), data, settings, context, logger)
        if context.ranks.index > 0:
            return None

        context.report("Calibrating and measuring")
        if settings.calibrate and fitted.held_out:
            fitted.held_out = recentred(model.head, fitted.held_out)
        held_out, metrics = _held_out(model.eval(), data, fitted), _facts(data, fitted, settings)
        metrics |= {"kept_columns": _kept_columns(model)} if fitted.l1 else {}
        metrics |= _calibrate(model, held_out, data.splits.val is None, settings)
        if data.splits.test and isinstance(model.inputs, Schema):
            metrics["test"] = {"moved_columns": model.inputs.drifted_columns(Profile.of(data.splits.test.features))}
        if isinstance(model.inputs, Schema) and is_additive(model):
            some = torch.arange(0, len(data.splits.train), 1 + len(data.splits.train) // _IMPORTANCE_ROWS)
            importance = Explainer(model).importance(data.splits.train.features.subset(some))
            model.inputs = replace(model.inputs, importance=importance)
        held_out = {name: rows.without_features(model) for name, rows in held_out.items()}
        result = Trained(model, metrics, warnings, sample=_sample(model, data), record=record, held_out=held_out)
        result = measured(result)
        if logger:
            log_final_metrics(logger, record["settings"], result.metrics)
    result.metrics["warnings"] = list(map(str, warnings))
    return result


def measured(result: Trained) -> Trained:
    """Under the model's present calibration."""
    model, outcomes = result.model, {name: rows.measured(result.model) for name, rows in result.held_out.items()}
    metrics = description_of(model)
    metrics |= {name: value for name, value in result.metrics.items() if name not in metrics}
    shown = [stage for stage in ("val", "test") if stage in outcomes]
    for stage in shown:
        drift = {name: value for name, value in metrics.get(stage, {}).items() if name == "moved_columns"}
        outcomes[stage][0].figures |= drift
        metrics[stage] = outcomes[stage][0].figures
    if "val" in outcomes:  # so that a sweep can tell whether its runs were judged on the same rows
        rows = np.sort(result.held_out["val"].order[outcomes["val"][2].rows])
        metrics["validation_checksum"] = hashlib.sha256(rows.data).hexdigest()
    if isinstance(model.head, OneVsRestHead) and result.sample and not isinstance(model.inputs, TokenInputs):
        metrics["plane"] = Plane.of(model.encoded_scoring(Matrix.of(result.sample[0])), None, None).shares()
    evaluation, mistakes, _ = outcomes[shown[-1]] if shown else (None, [], None)
    metrics["verdict"] = evaluation and verdict(evaluation.figures, metrics)
    predictions = {name: outcome[2] for name, outcome in outcomes.items()}
    return replace(result, metrics=metrics, evaluation=evaluation, mistakes=mistakes, predictions=predictions)


def _cross_validates(model: Model, splits: Splits, settings: TrainSettings) -> bool:
    """Whether the folds stay among the training rows. Gradient training then needs a copy of the model for each."""
    if settings.fit.kind != "sgd":
        return True
    trained = [*model.head.parameters(), *(model.backbone.parameters() if model.backbone else ())]
    is_small = sum(parameter.numel() for parameter in trained) <= _MOST_PARAMETERS_TO_COPY
    if not (settings.folds or (is_small and splits.folds is not None and splits.folds.max() > 0)):
        return False
    cause = model.backbone and why_not_copyable(model.backbone, first_rows(model.backbone, splits.train))
    if cause and settings.folds:
        raise InputError(f"folds needs copies of the backbone, and there can be none: {cause}. Leave folds out.")
    return not cause


def _fit(model: Model, data: Data, settings: TrainSettings, context: RunContext, logger: Any) -> Fitted:
    """Lightning is imported before the clock starts."""
    options = loss_options(settings, model, data.splits.train)
    if settings.fit.kind == "exact":
        start, fitted = time.perf_counter(), fit_exact(model, data, options, settings, context)
    elif settings.fit.kind == "sgd":
        from manyheads.pipeline.fits.trainer import fit_sgd

        start, fitted = time.perf_counter(), fit_sgd(model, data.splits, options, settings, context, logger)
    else:
        from manyheads.pipeline.fits.finetune import fit_finetune

        start, fitted = time.perf_counter(), fit_finetune(model, data, options, settings, context, logger)
    fitted.details = {"kind": settings.fit.kind, "seconds": time.perf_counter() - start} | fitted.details
    return fitted


def _held_out(model: Model, data: Data, fitted: Fitted) -> dict[str, HeldOut]:
    splits = data.splits
    parts = {"val": (splits.val or splits.train, fitted.held_out)}
    for name, split in (("conformal", splits.conformal), ("test", splits.test)):
        if split:  # the rank of a conformal row counts, whatever its weight
            weight = split.weight if name == "test" else None
            parts[name] = (split, model.score(split.features, split.target, sample_weight=weight))
    return {
        name: HeldOut(split, scored, *data.origins_of(name, split)) for name, (split, scored) in parts.items() if scored
    }


def _calibrate(
    model: Model, held_out: dict[str, HeldOut], was_refitted: bool, settings: TrainSettings
) -> dict[str, Any]:
    """Returns the metrics from before. Test rows are only ever measured."""
    val, conformal, test = map(held_out.get, ("val", "conformal", "test"))
    before = {}
    if val and test and settings.calibrate:
        figures = test.measured(model)[0].figures
        before["test_before_calibration"] = {name: figure for name, figure in figures.items() if name not in _TABLES}
    decide(model, val, was_refitted, settings)
    if conformal and settings.coverage:
        conformalize_scored(model.head, conformal.scored, settings.coverage, settings.coverage_per_class)
    return before


def _facts(data: Data, fitted: Fitted, settings: TrainSettings) -> dict[str, Any]:
    parts = data.splits.parts
    return {
        "data": data.name,
        "seed": settings.seed,
        "rows": {name: len(split) for name, split in parts.items()},
        "is_weighted": any(split.weight is not None for split in parts.values()),
        "has_class_weights": settings.class_weight is not None,
        "l2": fitted.l2,
        "l1": fitted.l1,
        "fit": fitted.details,
        "columns": _outcomes(data),
        "identifiers": data.identifiers,
        "notes": data.notes,
    }


def _outcomes(data: Data) -> dict[str, str]:
    """What became of each column, now that the fit has chosen among the terms."""
    outcomes = dict(data.outcomes)
    for term in getattr(data.inputs, "columns", []):
        if more := chosen_part(term):
            outcomes[term.name] = f"{outcomes[term.name]}; {more}" if term.name in outcomes else more
    return outcomes


def _kept_columns(model: Model) -> list[str]:
    owners = np.repeat(*owners_of(model.inputs, model.head.in_features))
    return list(dict.fromkeys(owners[model.head.weight.any(0).cpu().numpy()].tolist()))


def _sample(model: Model, data: Data) -> tuple[Tensor, Tensor] | None:
    """Points for a picture of the plane, or a context of words."""
    train, inputs = data.splits.train, model.inputs
    if isinstance(inputs, TokenInputs):
        rows = torch.arange(len(train))[2:3]
    elif (
        inputs.width == 2
        and len(getattr(inputs, "names", None) or "xy") == 2
        and len(model.classes) <= MOST_DRAWN_CLASSES
    ):
        rows = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))[:MOST_POINTS]
    else:
        return None
    return as_dense(train.features.take(rows)), as_dense(train.target)[rows]
