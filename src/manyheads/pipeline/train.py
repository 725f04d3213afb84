"""A run from start to end: read, split, encode, fit, calibrate, measure."""

import hashlib
import time
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from manyheads.data.splits import Splits
from manyheads.decisions.conformal import conformalize_scored
from manyheads.errors import InputError
from manyheads.metrics.base import Evaluation
from manyheads.metrics.measure import measure
from manyheads.model import Model
from manyheads.pipeline.assemble import (
    backbone_arguments,
    build_model,
    count_test_rows_seen,
    first_rows,
    load_dataset,
    loss_options,
    split_dataset,
)
from manyheads.pipeline.copying import why_not_copyable
from manyheads.pipeline.decide import check_validation, decide
from manyheads.pipeline.describe import description_of, recorded_warnings
from manyheads.pipeline.devices import chosen_device
from manyheads.pipeline.encoders import Encoders
from manyheads.pipeline.fits.exact import fit_exact
from manyheads.pipeline.folder import RECORD, Record, check_same_data, write_json
from manyheads.pipeline.loggers import log_figures, logging_run
from manyheads.pipeline.measure import Predictions, ScoredSplit
from manyheads.pipeline.reading.checksums import rows_checksums
from manyheads.pipeline.reading.origins import Origins
from manyheads.pipeline.reading.times import periods
from manyheads.pipeline.report_data import ReportData
from manyheads.pipeline.result import Fitted, RunContext, Trained
from manyheads.pipeline.settings import FileSettings, TrainSettings
from manyheads.pipeline.verdict import verdict
from manyheads.preprocessing.profile import Profile
from manyheads.progress import Reporter

_MOST_PARAMETERS_TO_COPY = 5_000_000
_TABLES = ("per_class", "confusion_matrix", "most_confused", "intervals")


class Description(NamedTuple):
    """Of a data set, once its raw rows have been let go."""

    name: str
    classes: list[Any]
    notes: list[str]
    origins: dict[str, Origins]  # of the training rows, and of any validation and test rows that were given apart
    checksums: dict[str, str]
    tables: dict[str, Any]  # likewise, and whole, if the fit needs the raw rows


def train_model(settings: TrainSettings, context: RunContext, record: Record, earlier: Record | None) -> Trained | None:
    """The data must be that of the `earlier` record, if there is one. Only the first rank gets a result."""
    device = chosen_device(settings.device)
    with (
        recorded_warnings() as messages,
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        ExitStack() as stack,
    ):
        splits, data = read_data(settings, context.report)
        check_same_data(earlier or {}, data.checksums)
        record = record | {"checksums": data.checksums, "backbone_is_given": backbone_arguments(data.classes, splits)}
        if context.folder and context.ranks.index == 0:
            write_json(context.folder / RECORD, record)

        torch.manual_seed(settings.seed)
        model = build_model(settings, data.classes, splits)
        splits = splits if _cross_validates(model, splits, settings) else splits.without_folds()
        check_validation(settings, splits)
        logger = stack.enter_context(logging_run(settings, context.folder, record["settings"]))
        fitted, splits = _fit(model.to(device), splits, data, settings, context, logger)
        if context.ranks.index > 0:
            return None
        context.report("Calibrating and measuring")
        scored = _scored_splits(model.eval(), splits, fitted, data)
        evaluations = _calibrate_and_measure(model, scored, splits.val is None, settings)

    shown = next((stage for stage in ("test", "val") if stage in evaluations), None)
    evaluation = evaluations[shown] if shown else None
    report_data = ReportData.of(model, splits.train, (scored[shown], evaluations[shown]) if shown else None)
    metrics = description_of(model) | _facts(splits, data, fitted, settings) | {"warnings": messages}
    metrics |= {stage: one.figures for stage, one in evaluations.items()}
    metrics |= {"validation_checksum": _checksum(scored["val"])} if "val" in scored else {}
    metrics |= {"plane": report_data.plane.shares()} if report_data.plane and report_data.plane.shares() else {}
    metrics["verdict"] = verdict(evaluation.figures, metrics) if evaluation else None
    if logger:
        log_figures(logger, record["settings"], metrics)
    return Trained(model, metrics, evaluation, report_data, record, Predictions.of(model, scored))


def read_data(settings: TrainSettings, report: Reporter) -> tuple[Splits, Description]:
    torch.manual_seed(settings.seed)
    with Encoders(settings.encoder, chosen_device(settings.device), report) as encoders:
        dataset = load_dataset(settings, encoders)
        splits, notes = split_dataset(dataset, settings), list(dataset.notes)
        encoders.check_used(splits.inputs.encoders, splits.columns)
    if isinstance(settings.data, FileSettings) and dataset.test and (seen := count_test_rows_seen(splits)):
        notes.append(f"{seen:,} of the {len(dataset.test):,} test rows also occur in the training data.")
    if splits.train.times is not None:
        notes.append(
            periods(splits, dataset.origins.get("train", Origins()).table, getattr(settings.data, "time", None))
        )
    given = [name for name in ("train", "val", "test") if getattr(dataset, name)]
    origins = {name: dataset.origins.get(name, Origins()).for_model(splits.inputs) for name in given}
    tables = {name: one.table for name, one in dataset.origins.items() if settings.fit.kind == "finetune"}
    checksums = dataset.checksums or rows_checksums(splits)
    return splits, Description(dataset.name, dataset.classes, notes, origins, checksums, tables)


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


def _fit(
    model: Model, splits: Splits, data: Description, settings: TrainSettings, context: RunContext, logger: Any
) -> tuple[Fitted, Splits]:
    """With the splits, which fine-tuning encodes anew. Lightning is imported before the clock starts."""
    options = loss_options(settings, model, splits.train)
    if settings.fit.kind == "exact":
        start, fitted = time.perf_counter(), fit_exact(model, splits, options, settings, context)
    elif settings.fit.kind == "sgd":
        from manyheads.pipeline.fits.sgd import fit_sgd

        start, fitted = time.perf_counter(), fit_sgd(model, splits, options, settings, context, logger)
    else:
        from manyheads.pipeline.fits.finetune import fit_finetune

        start = time.perf_counter()
        fitted, splits = fit_finetune(model, splits, data.tables, options, settings, context, logger)
    fitted.details = {"kind": settings.fit.kind, "seconds": time.perf_counter() - start} | fitted.details
    return fitted, splits


def _scored_splits(model: Model, splits: Splits, fitted: Fitted, data: Description) -> dict[str, ScoredSplit]:
    """All rows that have been scored by a fit that did not see them."""
    parts = {"val": (splits.val or splits.train, fitted.held_out)}
    for name, split in (("conformal", splits.conformal), ("test", splits.test)):
        if split:  # the rank of a conformal row counts, whatever its weight
            weight = split.weight if name == "test" else None
            parts[name] = (split, model.score(split.features, split.target, sample_weight=weight))
    return {
        name: ScoredSplit(split, scored, data.origins.get(name, data.origins["train"]))
        for name, (split, scored) in parts.items()
        if scored
    }


def _calibrate_and_measure(
    model: Model, scored: dict[str, ScoredSplit], was_refitted: bool, settings: TrainSettings
) -> dict[str, Evaluation]:
    """Test rows are only ever measured."""
    val, conformal, test = map(scored.get, ("val", "conformal", "test"))

    def measured(rows: ScoredSplit) -> Evaluation:
        return measure(model.head, rows.scored, rows.split.weight, model.positive_index)

    evaluations = {}
    if val and test and settings.calibrate:
        evaluations["test_before_calibration"] = before = measured(test)
        before.figures = {name: figure for name, figure in before.figures.items() if name not in _TABLES}
    decide(model, val, was_refitted, settings)
    if val:
        evaluations["val"] = measured(val)
    if conformal and settings.coverage:
        conformalize_scored(model.head, conformal.scored, settings.coverage, settings.coverage_per_class)
    if test:
        evaluations["test"] = measured(test)
        if model.inputs.has_profile:
            evaluations["test"].figures["moved_columns"] = model.inputs.moved_columns(Profile.of(test.split.features))
    return evaluations


def _facts(splits: Splits, data: Description, fitted: Fitted, settings: TrainSettings) -> dict[str, Any]:
    return {
        "data": data.name,
        "seed": settings.seed,
        "rows": {name: len(split) for name, split in splits.parts.items()},
        "is_weighted": any(split.weight is not None for split in splits.parts.values()),
        "features": splits.train.features.width,
        "l2": fitted.l2,
        "fit": fitted.details,
        "columns": splits.columns,
        "notes": data.notes,
    }


def _checksum(val: ScoredSplit) -> str:
    """Of which rows these are, so that a sweep can tell whether its runs were judged on the same."""
    positions = val.split.positions(torch.cat([block.rows.cpu() for block in val.scored]))
    return hashlib.sha256(positions.sort().values.numpy().data).hexdigest()
